"""Signals that a controller or a switch sets: constant from one jump to the next."""

import numpy as np

_MOST_MOVING = 0.6
# A quantised sensor also holds its value, but moves by steps far smaller than its range.
_MOST_JUMPS_IN_RANGE = 12.0
# Fourth differences have 35 times the power of first ones in white noise, and little if smooth.
_ROUGH = 15.0


def is_switched(values: np.ndarray, declared: bool = False) -> bool:
    """Whether a series rests between large jumps. A `declared` input need not rest."""
    values = values[~np.isnan(values)]
    steps = np.abs(np.diff(values))
    jumps = steps[steps > 0]
    if not jumps.size or np.ptp(values) > _MOST_JUMPS_IN_RANGE * np.median(jumps):
        return False
    if len(jumps) <= _MOST_MOVING * len(steps):
        return True
    return declared and bool(np.mean(np.diff(values, 4) ** 2) > _ROUGH * np.mean(steps**2))
