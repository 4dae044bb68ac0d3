"""The band, the sampling and the steps of a run, from the time scales of its model."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, Self

import numpy as np

from jid.experiment_design.rig import grid
from jid.experiment_design.rig.rig import MAX_SAMPLES, Rig
from jid.experiment_design.rig.rounding import switches
from jid.formula.dynamics import Dynamics
from jid.runtime.arrays import changed, stepped

MAX_STEPS = 50_000
# The band reaches this far past the fastest oscillation, so that a wave can be squared off to
# within 4 % of a square wave's effect. Past the cheap harmonics, it reaches half as far.
_OVERTONES = 8.0
_LEAST_HARMONICS, _CHEAP_HARMONICS, _MOST_HARMONICS = 48, 500, 2_000
# Steps follow a mode that decays up to this many times in the run; and the band, if it is free to.
_STEPPED, FLEETING = 200.0, 1e4
_SAMPLES_PER_CYCLE, _STEPS_PER_CYCLE, _ROUND_SAMPLES = 8, 6, 500
_FEWEST_SAMPLES, _LEAST_STEPS = 5, 128
# A step times a mode's rate: to follow an oscillation, to be stable, and to start a transient.
_ACCURATE, _STABLE, _FIRST = 0.35, 1.5, 0.05
# Implicit steps cost about this many explicit ones. They and switches need this much finer steps.
_IMPLICIT_COST, _FINER = 25.0, 3.0
# The times of a discrete law are read as fractions of its shortest shift, in up to this many parts.
_MOST_PARTS = 12


class ModeRates(NamedTuple):
    """The highest rates of the linearised model, along most of a run.

    They are those of its oscillations, of the modes that are not `FLEETING`, and of all.
    """

    oscillation: float
    lasting: float
    stiffest: float

    @classmethod
    def of(cls, jacobians: np.ndarray, duration: float) -> Self:
        finite = jacobians[np.isfinite(jacobians).all(axis=(1, 2))]
        poles = np.linalg.eigvals(finite) if len(finite) else np.zeros((1, 1))
        rates = abs(poles)
        kinds = (
            (abs(poles.imag) > abs(poles.real), 0.9),
            (rates * duration < FLEETING, 0.75),
            (1, 0.97),
        )
        found = [np.quantile((rates * kind).max(axis=1), share) for kind, share in kinds]
        return cls(*stepped(np.array(found), 16).tolist())


class Scales(NamedTuple):
    """`harmonics` are those of the duration, and `times` the even samples.

    Steps grow from the `first`. A `discrete` law has steps of its own, which nothing refines.
    """

    modes: ModeRates
    harmonics: range
    times: np.ndarray
    step: float
    first: float
    stiff: bool
    discrete: bool

    @classmethod
    def of(cls, rig: Rig, field: Dynamics, modes: ModeRates, driven: bool) -> Self:
        duration, cycles = rig.duration, rig.duration / (2 * math.pi)
        # A decay needs half the band, and half the steps, of an oscillation at the same rate.
        harmonics = _harmonics(
            rig, max(modes.oscillation, modes.lasting / 2) * cycles, modes.oscillation * cycles
        )
        followed = max(modes.oscillation, min(modes.lasting, _STEPPED / duration) / 2)
        step = min(
            [duration / max(_LEAST_STEPS, duration * followed / _ACCURATE), *field.state_delays]
        )
        if driven:
            played = rig.hold / 2 if rig.hold else duration / (_STEPS_PER_CYCLE * harmonics[-1])
            step = min(step, played)
        stiff = bool(step * modes.stiffest > _STABLE * _IMPLICIT_COST)
        step /= _FINER if stiff or switches(field) or (rig.sample_times and not driven) else 1.0
        if not stiff and step * modes.stiffest > _STABLE:
            step = _STABLE / modes.stiffest
        step = _discrete_step(rig, field) if field.discrete else step
        if duration > MAX_STEPS * step:
            raise ValueError(
                f"A run of {duration:g} needs {duration / step:.2g} steps to follow the model and "
                f"its inputs, and the limit is {MAX_STEPS:,}. Design a shorter run, and repeat it."
            )
        graded = bool(rig.sample_times) or step * modes.stiffest > 2 * _ACCURATE
        first = step / max(step * modes.stiffest / _FIRST, 1.0) if graded else step
        resolved = max(_OVERTONES * followed * cycles / 2, harmonics[-1] if driven else 0)
        times = np.linspace(0.0, duration, rig.samples or _samples(rig, resolved))
        return cls(modes, harmonics, times, step, first, stiff, field.discrete)

    def nodes(self, stops: Sequence[np.ndarray], finer: int = 1) -> np.ndarray:
        """Samples that are no denser than the steps are stepped onto."""
        duration = self.times[-1]
        if self.discrete:
            return np.linspace(0.0, duration, round(duration / self.step) + 1)
        stops = [*stops, self.times] if self.times[1] >= self.step else stops
        return grid.nodes_of(duration, self.step / finer, self.first / finer, stops)


def on_steps(rig: Rig, field: Dynamics) -> Rig:
    """By default, a discrete law is read at each of its steps, and its inputs change there."""
    if not field.discrete:
        return rig
    step = _discrete_step(rig, field)
    hold = rig.hold or (None if rig.band else step)
    return changed(rig, hold=hold, samples=rig.samples or round(rig.duration / step) + 1)


def _discrete_step(rig: Rig, field: Dynamics) -> float:
    """The longest that divides the law's shifts, the hold and the time between samples."""
    lags = [abs(float(lag)) for _, lag in field.sources if lag] or [rig.duration / _LEAST_STEPS]
    spans = [*lags, rig.hold or 0.0, rig.duration / (rig.samples - 1) if rig.samples else 0.0]
    shares = [Fraction(span / min(lags)).limit_denominator(_MOST_PARTS) for span in spans]
    step = min(lags) / math.lcm(*(share.denominator for share in shares))
    counts = np.array([*spans[len(lags) :], *field.state_delays, rig.duration]) / step
    if not np.allclose(counts, counts.round(), rtol=1e-6, atol=0) or counts[-1] < 2.5:
        raise ValueError(
            f"This law moves in steps of {step:g}. The duration must be three or more of those, "
            "and it, the hold and the time between samples must be whole numbers of them."
        )
    return rig.duration / round(counts[-1])


def _harmonics(rig: Rig, followed: float, ringing: float) -> range:
    """`followed` and `ringing` count the cycles of a mode in the run."""
    if rig.hold:
        return range(1, max(int(min(rig.duration / rig.hold / 2, MAX_STEPS)), 1) + 1)
    nyquist = ((rig.samples or MAX_SAMPLES) - 2) // 2 if not rig.sample_times else MAX_SAMPLES
    if rig.band is None:
        top = np.clip(_OVERTONES * followed, _LEAST_HARMONICS, _CHEAP_HARMONICS)
        top = min(
            max(top, _OVERTONES * followed / 2), _MOST_HARMONICS, 2 * nyquist / _FEWEST_SAMPLES
        )
        return range(1, max(min(math.ceil(max(top, 1.25 * ringing)), nyquist), 1) + 1)
    low, high = (min(end * rig.duration, 1e15) for end in rig.band)
    harmonics = range(max(math.ceil(low - 1e-9), 1), math.floor(high + 1e-9) + 1)
    if not harmonics:
        raise ValueError(
            f"The band {rig.band[0]:g}:{rig.band[1]:g} holds no multiple of "
            f"{1 / rig.duration:.4g}, or one cycle in the run. Widen the band, or lengthen the run."
        )
    if harmonics[-1] > nyquist:
        raise ValueError(
            f"The band reaches {rig.band[1]:g}, but {rig.samples or MAX_SAMPLES:,} samples record "
            f"frequencies up to {nyquist / rig.duration:.4g} only."
        )
    return harmonics


def _samples(rig: Rig, cycles: float) -> int:
    """A round number of intervals, and a whole number of them in each hold if that can be."""
    intervals = math.ceil(max(_SAMPLES_PER_CYCLE * cycles / _ROUND_SAMPLES, 1)) * _ROUND_SAMPLES
    holds = rig.duration / (rig.hold or rig.duration)
    if math.isclose(holds, round(holds)):
        intervals = math.ceil(intervals / round(holds)) * round(holds)
    return min(intervals + 1, MAX_SAMPLES)
