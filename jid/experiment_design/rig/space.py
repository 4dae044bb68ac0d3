"""`RunSpace`: all that a design chooses, as one vector: inputs, start, sample times and sensors."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import isotonic_regression

from jid.experiment_design.rig.allowances import Allowances
from jid.experiment_design.rig.grid import nearest
from jid.experiment_design.rig.rig import Rig
from jid.experiment_design.rig.scales import Scales
from jid.experiment_design.rig.waveforms import Levels, Multisine, Waveform
from jid.runtime.arrays import ratio

# A unit step of the search moves a sample time by about this many nodes.
_STRIDE = 10.0
# Readings that are best taken at once are set apart by this share of their time.
_APART = 1e-4


class RunSpace:
    """Starts and times run from −1 to 1, and a sensor is on or off.

    Attributes:
        inputs, start, timing, sensors: Where those lie in a vector.
        middle, half: Those of each start's range; NaN where it is the model's own.
        ladder: The times whose entries are evenly spaced. They follow the model's pace.
        readings: How many sample times are chosen.
    """

    def __init__(self, rig: Rig, allowances: Allowances, scales: Scales, sensors: int) -> None:
        self.waveforms: list[Waveform] = [
            Levels(allowed, rig.duration, rig.hold or rig.duration)
            if rig.hold or allowed.low == allowed.high
            else Multisine(allowed, rig.duration, scales.harmonics, not (rig.band and rig.band[0]))
            for allowed in allowances.inputs
        ]
        self.driven, self.discrete = allowances.driven, scales.discrete
        self.ladder, self.readings = scales.nodes([]), rig.sample_times or 0
        self.spacing, self.step = rig.spacing, self.ladder[1] * self.discrete
        if self.discrete:
            self.spacing = self.step * math.ceil(rig.spacing / self.step - 1e-9)
        if (self.readings - 1) * self.spacing > self.ladder[-1] * (1 + 1e-12):
            raise ValueError("The run has too few of the law's steps for this spacing.")
        self.middle, self.half = allowances.starts.mean(1), np.ptp(allowances.starts, axis=1) / 2
        # A discrete law has no time between its steps, so only an exchange moves a reading.
        stride = 0.0 if self.discrete else 2 * _STRIDE * math.sqrt(self.readings) / len(self.ladder)
        units = [waveform.units for waveform in self.waveforms]
        units += [
            np.where(self.half > 0, 1.0, 0.0),
            np.full(self.readings, stride),
            np.zeros(sensors),
        ]
        self.units, lengths = np.concatenate(units), list(map(len, units))
        ends = np.cumsum(lengths)
        *self.inputs, self.start, self.timing, self.sensors = map(slice, [0, *ends], ends)
        self.bounded = np.repeat([*(x.bounded for x in self.waveforms), True, True, False], lengths)

    def vectors(self, inputs: Sequence[np.ndarray], starts: np.ndarray) -> np.ndarray:
        """With even times, and every sensor on."""
        vectors = np.ones((len(starts), len(self.units)))
        vectors[:, : self.start.stop] = np.column_stack([*inputs, starts])
        vectors[:, self.timing] = self.placed(
            np.linspace(0, self.ladder[-1], self.readings + 1)[1:]
        )
        return vectors

    def tables(self, vectors: np.ndarray, dense: bool = False) -> list[np.ndarray]:
        pairs = zip(self.waveforms, self.inputs, strict=True)
        return [waveform.table(vectors[:, entries], dense) for waveform, entries in pairs]

    def starts(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(self.middle + self.half * vectors[:, self.start])

    def placed(self, times: np.ndarray) -> np.ndarray:
        times = self.ladder[nearest(self.ladder, times)] if self.discrete else times
        return np.asarray(np.interp(times, self.ladder, np.linspace(-1, 1, len(self.ladder))))

    def times(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sample times, and their derivatives by their entries."""
        rungs = len(self.ladder) - 1
        places = (vectors[:, self.timing] + 1) * rungs / 2
        if self.discrete:
            return self.ladder[places.round().astype(int)], 0 * places
        below = places.astype(int).clip(0, rungs - 1)
        spacing = np.diff(self.ladder)[below]
        return self.ladder[below] + (places - below) * spacing, spacing * rungs / 2

    def spaced(self, vectors: np.ndarray) -> np.ndarray:
        """With the nearest sample times that keep the spacing."""
        if not self.spacing:
            return vectors
        vectors = vectors.copy()
        vectors[:, self.timing] = self.placed(self._packed(self.times(vectors)[0]))
        return vectors

    def sliding(self, vectors: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """The `gradients`, with times that press against each other moving as one."""
        if not self.spacing or self.discrete:
            return gradients
        (times, slopes), found = self.times(vectors), gradients.copy()
        pulls = np.nan_to_num(gradients[:, self.timing] / slopes)
        short = ratio(_APART * self.spacing, abs(pulls).max(axis=1, keepdims=True))
        moves = self._packed(times) - self._packed(times - short * pulls)
        found[:, self.timing] = ratio(moves, short) * slopes
        return found

    def _packed(self, times: np.ndarray) -> np.ndarray:
        found, gaps = times.copy(), self.spacing * np.arange(self.readings)
        for row, order in zip(found, np.argsort(times), strict=True):
            # Less their gaps, the times need only be in order.
            packed = isotonic_regression(row[order] - gaps).x
            packed = self.step * np.round(packed / self.step) if self.discrete else packed
            row[order] = packed.clip(0, self.ladder[-1] - gaps[-1]) + gaps
        return found

    def within_limits(self, vectors: np.ndarray, enlarged: bool = False) -> np.ndarray:
        """Each input is scaled into its own limits, and the times are in order and distinct."""
        vectors = self.spaced(vectors).copy()
        for waveform, entries in zip(self.waveforms, self.inputs, strict=True):
            vectors[:, entries] = waveform.within_limits(vectors[:, entries], enlarged)
        if (times := np.sort(self.times(vectors)[0])).size and not (self.discrete or self.spacing):
            gaps = np.cumsum(_APART * np.maximum(times, self.ladder[1]), axis=1)
            gaps -= gaps[:, :1]
            times = np.maximum.accumulate(times - gaps, axis=1)
            times = np.minimum(times, self.ladder[-1] - gaps[:, -1:]) + gaps
        vectors[:, self.timing] = self.placed(times)
        return vectors
