"""The error in one variable, as far as its own samples show it.

High-order differences pass almost nothing of a smooth signal. When the samples are thinned by two,
what they pass of white noise stays the same, of an integrator's piecewise error grows about
sixfold, and of the signal about a thousandfold. That tells the three apart.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.ndimage import correlate1d

from jid.runtime.arrays import namespace, ratio, rms
from jid.samples.line import Line
from jid.samples.quadrature import Ruler

# A term with a jump is uncertain by its own differences of this order.
KINK_ORDER = 6
# The reference rule, against which a quadrature is measured, is better but not exact.
QUADRATURE_MARGIN = 2.0

_ORDER, _SHARPER = 10, 20
# Sizes by stride come from about this many samples at most.
_MOST_COUNTED = 50_000
# The sharper estimate must be this much lower, in power, for that not to be chance.
_SHARP_MARGIN = 4.0
# Roughness below this share of the spread is more likely an integrator's or a printer's than a
# sensor's, and is not trusted to average out.
_SENSOR = 1e-4
# The same for a loose integrator's bias, which can only widen the bounds.
_LOOSE = 3e-4
# Past these, what grows with the stride is the signal.
_COLOURED_GROWTH, _PIECEWISE_GROWTH, _LARGEST_PIECEWISE = 1.8, 16.0, 3e-3
# The residual that smooth error may leave, as multiples of piecewise roughness and of the bias.
_PIECEWISE_ALLOWANCE, _BIAS_ALLOWANCE, _LARGEST_ALLOWANCE = 1000.0, 10.0, 1e-2


class Roughness(NamedTuple):
    """Each sample's noise, and its size against the spread; the rest are as in `Uncertainty`.

    `noise` is the white noise that would do the same harm, which is `colour` times what shows.
    """

    noise: Any
    colour: Any
    white: Any
    level: Any
    bias: Any
    allowance: Any


def roughness(
    values: Any, rulers: Sequence[Ruler | Line], eps: Any, stated: Any, thin: Sequence[int] = ()
) -> Roughness:
    """The error of float64 `values` that were stored to a relative `eps`; `stated` may be zero.

    Being local, the noise estimate follows noise that grows with the signal, outliers, jumps and
    stretches that are sampled too coarsely. With `thin`, it is of every so-manieth sample along
    each axis. This serves NumPy arrays and traced ones alike.
    """
    xp = namespace(values)
    kept = tuple(slice(step // 2, None, step) for step in thin or [1] * values.ndim)
    spread = rms(values[kept] - values[kept].mean())
    local, inner, scales, colour = [], [], [], 1.0
    for axis, ruler in enumerate(rulers):
        lines = values[(*kept[:axis], slice(None), *kept[axis + 1 :])]
        near, typical = _local_size(lines, ruler, axis)
        sizes = ruler.by_stride(ratio(lines, spread), axis, _ORDER)
        local.append(near[(slice(None),) * axis + (kept[axis],)])
        inner.append(typical)
        scales.append(sizes if len(sizes) > 1 else xp.zeros(2))
        colour = colour * _colour(scales[-1], min(lines.size, _MOST_COUNTED))
    # White noise shows along every axis, and the signal least along the best resolved.
    seen, white = xp.stack(local)[xp.stack(inner).argmin()], ratio(xp.stack(inner).min(), spread)
    piecewise = xp.stack([_piecewise(sizes) for sizes in scales]).max()

    # Stated noise replaces the estimate, unless the samples plainly show more.
    stated = xp.broadcast_to(stated, values.shape)[kept]
    explained = rms(seen) < 1.5 * rms(stated)
    noise = xp.maximum(stated, xp.where(explained, 0.0, seen)) * colour
    level, loose = (
        piecewise + ~explained * white / (1 + (white / limit) ** 4) for limit in (_SENSOR, _LOOSE)
    )
    allowance = _PIECEWISE_ALLOWANCE * piecewise + _BIAS_ALLOWANCE * xp.maximum(
        bias_at(level), white
    )
    return Roughness(
        xp.maximum(noise, eps / 2 * xp.abs(values[kept])),
        colour,
        white,
        level,
        bias_at(loose),
        xp.minimum(allowance, _LARGEST_ALLOWANCE),
    )


def bias_at(level: Any) -> Any:
    """A method of order p leaves roughness hᵖ⁺¹ but bias hᵖ. The worst in common use has p = 2."""
    return namespace(level).minimum(level ** (2 / 3), 3000 * level)


def _local_size(values: Any, ruler: Ruler | Line, axis: int) -> tuple[Any, Any]:
    """The size of the differences near each sample, and their RMS away from the ends."""
    xp, order = namespace(values), min(_ORDER, values.shape[axis] // 3)
    rough = xp.moveaxis(ruler.differences(values, axis, order), axis, -1)
    unit = rms(rough)
    rough = ratio(rough, unit)
    power = inner = _smoothed(rough**2, order)
    ends = ruler.near_ends(_SHARPER // 2)
    if not ruler.near_ends(2 * _SHARPER - 1).all():
        # Further differences let less of a coarsely sampled signal through, but need more room.
        gain = math.sqrt(
            math.comb(2 * order, order) / math.comb(2 * (order + _SHARPER), order + _SHARPER)
        )
        taps = [(-1) ** k * math.comb(_SHARPER, k) * gain for k in range(_SHARPER + 1)]
        sharp = _SHARP_MARGIN * _smoothed(
            _filtered(rough, np.array(taps)) ** 2, order + _SHARPER // 2
        )
        edges = [(0, 0)] * (rough.ndim - 1) + [(_SHARPER // 2,) * 2]
        power = xp.where(ends, power, xp.minimum(power, xp.pad(sharp, edges)))
        inner = power * ~ends / np.mean(~ends)
    return xp.moveaxis(unit * xp.sqrt(power), -1, axis), unit * xp.sqrt(inner.mean())


def _filtered(values: Any, taps: np.ndarray) -> Any:
    count = values.shape[-1] - len(taps) + 1
    if isinstance(values, np.ndarray):
        return correlate1d(values, taps)[..., len(taps) // 2 :][..., :count]
    return sum(tap * values[..., i : i + count] for i, tap in enumerate(taps))


def _smoothed(values: Any, reach: int) -> Any:
    window = [1] * (values.ndim - 1) + [2 * reach + 1]
    if isinstance(values, np.ndarray):
        return correlate1d(values, np.full(window[-1], 1 / window[-1]))
    padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(reach, reach)], "symmetric")
    sums = jax.lax.reduce_window(padded, 0.0, jax.lax.add, window, [1] * values.ndim, "VALID")
    return sums / window[-1]


def _gentle(sizes: Any, growth: float) -> Any:
    """The strides up to which, and one past which, the sizes grow by less than `growth`."""
    return (sizes[1:] > growth * sizes[:-1]).cumsum() == 0


def _piecewise(sizes: Any) -> Any:
    """The size of the error that is smooth between samples, but not along the whole axis."""
    kept = _gentle(sizes, _PIECEWISE_GROWTH) & (sizes[1:] <= _LARGEST_PIECEWISE)
    return ((sizes[:-1] * kept).max() ** 2 - (2 * sizes[0]) ** 2).clip(min=0.0) ** 0.5


def _colour(sizes: Any, count: int) -> Any:
    """The white noise that has this noise's power at low wavenumbers, relative to what is seen.

    Variance that shows only from stride s on lies in 1/s of the band, so it counts s times.
    """
    strides = 2.0 ** np.arange(1, len(sizes) - 1)
    before, after = sizes[:-2] ** 2, sizes[1:-1] ** 2
    real = after > before * (1 + 2 * np.sqrt(8 * strides / count))
    counted = _gentle(sizes, _COLOURED_GROWTH)[1:] & ((~real).cumsum() == 0)
    return (1 + ratio((counted * strides * (after - before)).sum(), sizes[0] ** 2)) ** 0.5
