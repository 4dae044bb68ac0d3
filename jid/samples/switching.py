"""Series that are constant, or straight, between sudden changes: set inputs, and slow sensors."""

import numpy as np

from jid.runtime.arrays import (
    NumArray,
    SameArray,
    latest,
    mean_where,
    namespace,
    quantile_where,
    ratio,
)
from jid.samples.jumps import SINGLE

_MOST_MOVING = 0.6
# A quantised sensor also holds its value, but moves by steps far smaller than its range.
_MOST_JUMPS_IN_RANGE = 12.0
# Fourth differences have 35 times the power of first ones in white noise, and little if smooth.
_ROUGH = 15.0
_LEAST_STAIRS, _MOSTLY = 8, 0.8
_SHARP = 10.0


def is_switched(values: NumArray, declared: bool = False) -> bool:
    """Whether a known series rests between large jumps. A `declared` input need not rest."""
    values = values[~np.isnan(values)]
    steps = np.abs(np.diff(values))
    jumps = steps[steps > 0]
    if declared and is_staircase(values):
        return True
    if not jumps.size or np.ptp(values) > _MOST_JUMPS_IN_RANGE * np.median(jumps):
        return False
    if len(jumps) <= _MOST_MOVING * len(steps):
        return True
    declared &= len(values) > 4
    return declared and bool(np.mean(np.diff(values, 4) ** 2) > _ROUGH * np.mean(steps**2))


def is_staircase(values: NumArray) -> NumArray:
    """Whether a series rests after nearly every change."""
    steps, before = _changes(values)
    moves = namespace(steps).abs(steps) > 0
    rests = (steps == 0) & moves[before]
    return (moves.sum() >= _LEAST_STAIRS) & (rests.sum() >= _MOSTLY * moves.sum())


def is_rounded(values: NumArray) -> NumArray:
    """Whether a series mostly moves by one level at a time."""
    xp = namespace(values)
    sizes = xp.abs(_changes(xp.atleast_1d(values))[0])
    smallest = xp.where(sizes > 0, sizes, np.inf).min()
    return mean_where(sizes < 1.01 * smallest, sizes > 0) >= _MOSTLY


def corners(times: NumArray, values: NumArray) -> NumArray:
    """Where an input switches or turns: its slope changes far more than it mostly does."""
    xp, steps = namespace(times, values), namespace(times).diff(times)
    turns = xp.nan_to_num(abs(xp.diff(ratio(xp.diff(values), steps))))
    least = SINGLE * xp.nanmax(abs(values)) / abs(steps).mean()
    return xp.pad(turns > _SHARP * quantile_where(turns, turns == turns, _MOSTLY) + least, 1)


def without_repeats(values: SameArray) -> SameArray:
    """A sensor's staircase with NaN wherever it says nothing new; any other series as it is.

    A logger that repeats a slow channel is right just after each change. A coarse converter, which
    moves one level at a time, was then midway between two.
    """
    if not values.ndim:
        return values
    xp, steps = namespace(values), _changes(values)[0]
    moves = xp.abs(steps) > 0
    fresh = xp.where(moves, values - is_rounded(values) * xp.where(moves, steps, 0.0) / 2, np.nan)
    return xp.where(is_staircase(values), fresh, values)


def _changes(values: NumArray) -> tuple[NumArray, NumArray]:
    """Each value less the last known one before it, and where that one is."""
    xp = namespace(values)
    before = xp.pad(latest(~xp.isnan(values))[:-1], (1, 0))
    return values - values[before], before
