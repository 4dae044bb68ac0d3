"""Series that are constant from one jump to the next: switched inputs, and slow sensors."""

import numpy as np

_MOST_MOVING = 0.6
# A quantised sensor also holds its value, but moves by steps far smaller than its range.
_MOST_JUMPS_IN_RANGE = 12.0
# Fourth differences have 35 times the power of first ones in white noise, and little if smooth.
_ROUGH = 15.0
_LEAST_STAIRS, _MOSTLY = 8, 0.8


def is_switched(values: np.ndarray, declared: bool = False) -> bool:
    """Whether a series rests between large jumps. A `declared` input need not rest."""
    values = values[~np.isnan(values)]
    steps = np.abs(np.diff(values))
    jumps = steps[steps > 0]
    if declared and is_staircase(values):
        return True
    if not jumps.size or np.ptp(values) > _MOST_JUMPS_IN_RANGE * np.median(jumps):
        return False
    if len(jumps) <= _MOST_MOVING * len(steps):
        return True
    return declared and bool(np.mean(np.diff(values, 4) ** 2) > _ROUGH * np.mean(steps**2))


def is_staircase(values: np.ndarray) -> bool:
    """Whether a series rests after nearly every change."""
    moves = np.diff(values[~np.isnan(values)]) != 0
    return bool(
        moves.sum() >= _LEAST_STAIRS and np.sum(moves[:-1] & ~moves[1:]) >= _MOSTLY * moves.sum()
    )


def without_repeats(values: np.ndarray) -> np.ndarray:
    """A sensor's staircase with NaN wherever it says nothing new; any other series as it is.

    A logger that repeats a slow channel is right just after each change. A coarse converter, which
    moves one level at a time, was then midway between two.
    """
    if not values.ndim or not is_staircase(values):
        return values
    known = np.flatnonzero(~np.isnan(values))
    steps = np.diff(values[known])
    places, steps = known[1:][steps != 0], steps[steps != 0]
    one_level = np.mean(np.abs(steps) < 1.01 * np.abs(steps).min()) >= _MOSTLY
    fresh = np.full_like(values, np.nan)
    fresh[places] = values[places] - one_level * steps / 2
    return fresh
