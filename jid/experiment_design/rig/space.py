"""`Space`: all that a design chooses, as one vector: inputs, start, sample times and sensors."""

import math
from collections.abc import Sequence

import numpy as np

from jid.experiment_design.rig.waveforms import Waveform

# A unit step of the search moves a sample time by about this many nodes.
_STRIDE = 10.0
# Readings that are best taken at once are set apart by this share of their time.
_APART = 1e-4
_AT_AN_END = 1e-5


class Space:
    """Starts and times run from −1 to 1, the times along a `ladder`. A sensor is on or off.

    Args:
        waveforms: One for each input.
        starts: `(states, 2)`, the range of each start; NaN where it is the model's own.
        ladder: Times whose spacing follows the model's.
        times, sensors: How many there are of each.
    """

    def __init__(
        self,
        waveforms: Sequence[Waveform],
        starts: np.ndarray,
        ladder: np.ndarray,
        times: int,
        sensors: int,
    ) -> None:
        self.waveforms, self.ladder = tuple(waveforms), ladder
        self.middle, self.half = starts.mean(axis=1), np.ptp(starts, axis=1) / 2
        units = [
            *(own.units for own in waveforms),
            1.0 * (self.half > 0),
            np.full(times, 2 * _STRIDE * math.sqrt(times) / len(ladder)),
            np.zeros(sensors),
        ]
        ends = np.cumsum([len(own) for own in units])
        *self.inputs, self.start, self.timing, self.sensors = map(slice, [0, *ends], ends)
        self.units = np.concatenate(units)
        bounded = [*(own.bounded for own in waveforms), True, True, False]
        self.bounded = np.repeat(bounded, np.diff(ends, prepend=0))

    @property
    def driven(self) -> bool:
        """Whether some input may vary."""
        return any(own.allowed.low < own.allowed.high for own in self.waveforms)

    def vectors(self, inputs: Sequence[np.ndarray], starts: np.ndarray) -> np.ndarray:
        """With even times, and every sensor on."""
        vectors = np.ones((len(starts), len(self.units)))
        vectors[:, : self.start.stop] = np.column_stack([*inputs, starts])
        count = self.timing.stop - self.timing.start
        vectors[:, self.timing] = self.placed(np.linspace(0, self.ladder[-1], count + 1)[1:])
        return vectors

    def tables(self, vectors: np.ndarray, dense: bool = False) -> list[np.ndarray]:
        pairs = zip(self.waveforms, self.inputs, strict=True)
        return [waveform.table(vectors[:, own], dense) for waveform, own in pairs]

    def starts(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(self.middle + self.half * vectors[:, self.start])

    def placed(self, times: np.ndarray) -> np.ndarray:
        return np.asarray(np.interp(times, self.ladder, np.linspace(-1, 1, len(self.ladder))))

    def times(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sample times, and their derivatives by their entries."""
        rungs = len(self.ladder) - 1
        places = (vectors[:, self.timing] + 1) * rungs / 2
        below = places.astype(int).clip(0, rungs - 1)
        spacing = np.diff(self.ladder)[below]
        return self.ladder[below] + (places - below) * spacing, spacing * rungs / 2

    def within_limits(self, vectors: np.ndarray, enlarged: bool = False) -> np.ndarray:
        """Each input is scaled into its own limits, and the times are in order and distinct."""
        vectors = np.where(
            self.bounded & (abs(vectors) > 1 - _AT_AN_END), np.sign(vectors), vectors
        )
        for waveform, own in zip(self.waveforms, self.inputs, strict=True):
            vectors[:, own] = waveform.within_limits(vectors[:, own], enlarged)
        if (times := np.sort(self.times(vectors)[0])).size:
            gaps = np.cumsum(_APART * np.maximum(times, self.ladder[1]), axis=1)
            gaps -= gaps[:, :1]
            times = np.maximum.accumulate(times - gaps, axis=1)
            vectors[:, self.timing] = self.placed(
                np.minimum(times, self.ladder[-1] - gaps[:, -1:]) + gaps
            )
        return vectors

    def towards(self, base: np.ndarray, vectors: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """With only these `shares` of how their inputs and starts differ from the `base`."""
        moved = np.arange(len(self.units)) < self.start.stop
        return np.where(moved, base + shares[:, None] * (vectors - base), vectors)
