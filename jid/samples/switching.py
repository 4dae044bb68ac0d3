"""Series that are constant from one jump to the next: switched inputs, and slow sensors."""

import numpy as np

from jid.runtime.arrays import NumArray, SameArray, mean_where, namespace

_MOST_MOVING = 0.6
# A quantised sensor also holds its value, but moves by steps far smaller than its range.
_MOST_JUMPS_IN_RANGE = 12.0
# Fourth differences have 35 times the power of first ones in white noise, and little if smooth.
_ROUGH = 15.0
_LEAST_STAIRS, _MOSTLY = 8, 0.8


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
    latest = xp.maximum.accumulate(xp.arange(len(values)) * ~xp.isnan(values))
    before = xp.concatenate([latest[:1], latest[:-1]])
    return values - values[before], before
