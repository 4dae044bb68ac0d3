"""Telling an exact dependency from terms that are merely ill-conditioned."""

from typing import Any

import numpy as np

from jid.runtime.arrays import namespace

# An exact dependency shows as a drop in the spectrum this much steeper than any before it.
_GAP = 30.0
_TYPICAL_DROP = 3.0


def has_gap(singular_values: Any, rank: Any, spare: int = 0) -> Any:
    """Whether the spectrum falls off a cliff past `rank`, rather than fading into the error.

    A homogeneous equation has one `spare` null vector, its answer, which is no deficiency.
    """
    xp = namespace(singular_values)
    values = xp.maximum(xp.asarray(singular_values), 1e-300)
    values = values[..., : values.shape[-1] - spare]
    # Unit columns put the largest singular value at one or above, unless G is zero.
    drops = xp.concatenate([xp.ones_like(values[..., :1]), values[..., :-1]], axis=-1) / values
    steepest = xp.maximum.accumulate(xp.maximum(drops, _TYPICAL_DROP), axis=-1)
    before = xp.concatenate([xp.full_like(drops[..., :1], _TYPICAL_DROP), steepest[..., :-1]], -1)
    missing = np.arange(values.shape[-1]) >= xp.asarray(rank)[..., None]
    return xp.any(missing & (drops / _GAP > before), axis=-1)
