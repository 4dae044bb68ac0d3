"""Telling an exact dependency from terms that are merely ill-conditioned."""

import numpy as np

# An exact dependency shows as a drop in the spectrum this much steeper than any before it.
_GAP = 30.0
_TYPICAL_DROP = 3.0


def has_gap(singular_values: np.ndarray, rank: np.ndarray | int, spare: int = 0) -> np.ndarray:
    """Whether the spectrum falls off a cliff past `rank`, rather than fading into the error.

    A homogeneous equation has one `spare` null vector, its answer, which is no deficiency.
    """
    values = np.maximum(np.asarray(singular_values), 1e-300)
    values = values[..., : values.shape[-1] - spare]
    # Unit columns put the largest singular value at one or above, unless G is zero.
    drops = np.concatenate([np.ones_like(values[..., :1]), values[..., :-1]], axis=-1) / values
    steepest = np.maximum.accumulate(np.maximum(drops, _TYPICAL_DROP), axis=-1)
    before = np.concatenate([np.full_like(drops[..., :1], _TYPICAL_DROP), steepest[..., :-1]], -1)
    missing = np.arange(values.shape[-1]) >= np.asarray(rank)[..., None]
    return np.any(missing & (drops / _GAP > before), axis=-1)
