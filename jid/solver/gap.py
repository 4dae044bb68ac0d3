"""Telling an exact dependency from terms that are merely ill-conditioned."""

import numpy as np
from jaxtyping import Bool

from jid.runtime.arrays import NumArray, namespace
from jid.solver.margins import CHANCE, GAP


def has_gap(
    singular_values: NumArray, rank: NumArray | int, spare: int = 0
) -> Bool[NumArray, "..."]:
    """Whether the spectrum falls off a cliff past `rank`, rather than fading into the error.

    A homogeneous equation has one `spare` null vector, its answer, which is no deficiency.
    """
    xp = namespace(singular_values)
    values = xp.maximum(xp.asarray(singular_values), 1e-300)
    values = values[..., : values.shape[-1] - spare]
    # Unit columns put the largest singular value at one or above, unless G is zero.
    drops = xp.concatenate([xp.ones_like(values[..., :1]), values[..., :-1]], axis=-1) / values
    # Even the values of independent columns differ by chance.
    steepest = xp.maximum.accumulate(xp.maximum(drops, CHANCE), axis=-1)
    before = xp.concatenate([xp.full_like(drops[..., :1], CHANCE), steepest[..., :-1]], -1)
    missing = np.arange(values.shape[-1]) >= xp.asarray(rank)[..., None]
    return xp.any(missing & (drops / GAP > before), axis=-1)
