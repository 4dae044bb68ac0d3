"""The error in one variable, as far as its own samples show it."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.base.arrays import norm, ratio
from jid.base.quadrature import differences

_ORDER = 10
# Roughness below this share of the spread is more likely an integrator's or a printer's than a
# sensor's, and is not trusted to average out.
_SENSOR = 1e-4
# Between its steps an integrator's error is smooth, so dense samples show little of it.
_FEWEST_STEPS = 10
_LARGEST_ALLOWANCE = 1e-2


class Roughness(NamedTuple):
    noise: Float[Array, "*grid"]
    spread: Float[Array, ""]
    level: Float[Array, ""]
    allowance: Float[Array, ""]


def roughness(values: Array, coordinates: Sequence[Array], stated: Array | None) -> Roughness:
    """Local noise from high-order differences, which smooth signals do not pass.

    Being local, the estimate follows noise that grows with the signal, outliers, jumps and
    stretches that are sampled too coarsely. `level` and `allowance` are as in `Uncertainty`.
    """
    rounding = float(jnp.finfo(values.dtype).eps) / 2 * jnp.abs(values.astype(jnp.float64))
    values = values.astype(jnp.float64)
    local = jnp.stack([_local_size(values, grid, axis) for axis, grid in enumerate(coordinates)])
    # White noise shows along every axis, and the signal least along the best resolved.
    estimate = local[jnp.argmin(norm(local.reshape(len(local), -1), axis=1))]
    estimate = jnp.maximum(estimate, rounding)
    spread = rms(values - values.mean())
    relative = ratio(rms(estimate), spread)
    level = relative / (1 + (relative / _SENSOR) ** 2)
    allowance = jnp.minimum(relative * (max(values.shape) / _FEWEST_STEPS) ** 2, _LARGEST_ALLOWANCE)
    if stated is None:
        return Roughness(estimate, spread, level, allowance)
    explained = rms(estimate) < 1.5 * rms(stated)
    return Roughness(jnp.maximum(stated, rounding), spread, level * ~explained, allowance)


def rms(values: Array) -> Array:
    return norm(values.ravel()) / np.sqrt(values.size)


def _local_size(values: Array, grid: Array, axis: int) -> Array:
    order = min(_ORDER, len(grid) // 3)
    rough = differences(values, grid, axis, order)
    unit = rms(rough)
    window = [2 * order + 1 if index == axis else 1 for index in range(values.ndim)]
    padded = jnp.pad(ratio(rough, unit) ** 2, [(size // 2,) * 2 for size in window], "symmetric")
    total = jax.lax.reduce_window(padded, 0.0, jax.lax.add, window, [1] * values.ndim, "VALID")
    return unit * jnp.sqrt(total / window[axis])
