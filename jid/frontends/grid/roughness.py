"""The error in one variable, as far as its own samples show it.

High-order differences pass almost nothing of a smooth signal. When the samples are thinned by two,
what they pass of white noise stays the same, of an integrator's piecewise error grows about
sixfold, and of the signal about a thousandfold. That tells the three apart.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.base.arrays import norm, ratio
from jid.base.quadrature import differences, thinned_differences

_ORDER, _SHARPER = 10, 20
# The sharper estimate must be this much lower, in power, for that not to be chance.
_SHARP_MARGIN = 4.0
# Roughness below this share of the spread is more likely an integrator's or a printer's than a
# sensor's, and is not trusted to average out.
_SENSOR = 1e-4
# Past these, what grows with the stride is the signal.
_COLOURED_GROWTH, _PIECEWISE_GROWTH, _LARGEST_PIECEWISE = 1.8, 16.0, 3e-3
# The residual that smooth error may leave, as multiples of piecewise roughness and of the bias.
_PIECEWISE_ALLOWANCE, _BIAS_ALLOWANCE, _LARGEST_ALLOWANCE = 1000.0, 10.0, 1e-2


class Roughness(NamedTuple):
    """Each sample's noise, and its size against the spread; the rest are as in `Uncertainty`."""

    noise: Float[Array, "*grid"]
    white: Float[Array, ""]
    level: Float[Array, ""]
    bias: Float[Array, ""]
    allowance: Float[Array, ""]


def roughness(values: Array, coordinates: Sequence[Array], eps: Array, stated: Array) -> Roughness:
    """The error of float64 `values` that were stored to a relative `eps`; `stated` may be zero.

    Being local, the noise estimate follows noise that grows with the signal, outliers, jumps and
    stretches that are sampled too coarsely.
    """
    spread = rms(values - values.mean())
    axes = list(enumerate(coordinates))
    local, inner = map(jnp.stack, zip(*(_local_size(values, g, a) for a, g in axes), strict=True))
    scales = [_by_stride(ratio(values, spread), grid, axis) for axis, grid in axes]
    # White noise shows along every axis, and the signal least along the best resolved.
    seen, white = local[inner.argmin()], ratio(inner.min(), spread)
    piecewise = jnp.stack([_piecewise(sizes) for sizes in scales]).max()
    colour = math.prod(_colour(sizes, values.size) for sizes in scales)

    # Stated noise replaces the estimate, unless the samples plainly show more.
    explained = rms(seen) < 1.5 * rms(stated)
    noise = jnp.maximum(stated, jnp.where(explained, 0.0, seen)) * colour
    level = piecewise + ~explained * white / (1 + (white / _SENSOR) ** 4)
    bias = _bias(level)
    allowance = _PIECEWISE_ALLOWANCE * piecewise + _BIAS_ALLOWANCE * jnp.maximum(bias, white)
    return Roughness(
        jnp.maximum(noise, eps / 2 * jnp.abs(values)),
        white,
        level,
        bias,
        jnp.minimum(allowance, _LARGEST_ALLOWANCE),
    )


def rms(values: Array) -> Array:
    return norm(values.ravel()) / np.sqrt(values.size)


def _bias(level: Array) -> Array:
    """A method of order p leaves roughness hᵖ⁺¹ but bias hᵖ. The worst in common use has p = 2."""
    return jnp.minimum(level ** (2 / 3), 3000 * level)


def _local_size(values: Array, grid: Array, axis: int) -> tuple[Array, Array]:
    """The size of the differences near each sample, and their RMS away from the ends."""
    order = min(_ORDER, len(grid) // 3)
    rough = jnp.moveaxis(differences(values, grid, axis, order), axis, -1)
    unit = rms(rough)
    rough = ratio(rough, unit)
    power = _smoothed(rough**2, order)
    inner = power
    if len(grid) >= 4 * _SHARPER:
        # Further differences let less of a coarsely sampled signal through, but need more room.
        gain = math.sqrt(
            math.comb(2 * order, order) / math.comb(2 * (order + _SHARPER), order + _SHARPER)
        )
        taps = [(-1) ** k * math.comb(_SHARPER, k) * gain for k in range(_SHARPER + 1)]
        sharp = _SHARP_MARGIN * _smoothed(
            _filtered(rough, np.array(taps)) ** 2, order + _SHARPER // 2
        )
        edges = [(0, 0)] * (rough.ndim - 1) + [(_SHARPER // 2,) * 2]
        power = jnp.minimum(power, jnp.pad(sharp, edges, constant_values=jnp.inf))
        inner = power[..., _SHARPER // 2 : -_SHARPER // 2]
    return jnp.moveaxis(unit * jnp.sqrt(power), -1, axis), unit * jnp.sqrt(inner.mean())


def _filtered(values: Array, taps: np.ndarray) -> Array:
    count = values.shape[-1] - len(taps) + 1
    return jnp.asarray(sum(tap * values[..., i : i + count] for i, tap in enumerate(taps)))


def _smoothed(values: Array, reach: int) -> Array:
    padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(reach, reach)], "symmetric")
    window = [1] * (values.ndim - 1) + [2 * reach + 1]
    return (
        jax.lax.reduce_window(padded, 0.0, jax.lax.add, window, [1] * values.ndim, "VALID")
        / window[-1]
    )


def _by_stride(values: Array, grid: Array, axis: int) -> Float[Array, " strides"]:
    """The RMS difference on every sample, every second, every fourth, and so on."""
    strides = [2**power for power in range(32) if len(grid) // 2**power >= _ORDER + 4]
    if len(strides) < 2:
        return jnp.zeros(2)
    rough, members = thinned_differences(values, grid, axis, _ORDER, strides)
    squares = jnp.moveaxis(rough**2, axis, 0).reshape(len(members), -1).mean(axis=1)
    totals = jax.ops.segment_sum(jnp.c_[squares, jnp.ones_like(squares)], members, len(strides))
    return jnp.sqrt(totals[:, 0] / totals[:, 1])


def _gentle(sizes: Array, growth: float) -> Array:
    """The strides up to which, and one past which, the sizes grow by less than `growth`."""
    return jnp.cumsum(sizes[1:] > growth * sizes[:-1]) == 0


def _piecewise(sizes: Array) -> Float[Array, ""]:
    """The size of the error that is smooth between samples, but not along the whole axis."""
    kept = _gentle(sizes, _PIECEWISE_GROWTH) & (sizes[1:] <= _LARGEST_PIECEWISE)
    return jnp.sqrt(jnp.maximum(jnp.max(sizes[:-1] * kept) ** 2 - (2 * sizes[0]) ** 2, 0.0))


def _colour(sizes: Array, count: int) -> Float[Array, ""]:
    """The white noise that has this noise's power at low wavenumbers, relative to what is seen.

    Variance that shows only from stride s on lies in 1/s of the band, so it counts s times.
    """
    strides = 2.0 ** np.arange(1, len(sizes) - 1)
    before, after = sizes[:-2] ** 2, sizes[1:-1] ** 2
    real = after > before * (1 + 2 * np.sqrt(8 * strides / count))
    counted = _gentle(sizes, _COLOURED_GROWTH)[1:] & (jnp.cumsum(~real) == 0)
    return jnp.sqrt(1 + ratio(jnp.sum(counted * strides * (after - before)), sizes[0] ** 2))
