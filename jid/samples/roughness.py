"""The error in one variable, as far as its own samples show it.

High-order differences pass almost nothing of a smooth signal. When the samples are thinned by two,
what they pass of white noise stays the same, of an integrator's piecewise error grows about
sixfold, and of the signal about a thousandfold. That tells the three apart.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jid.runtime.arrays import mean_where, namespace, norm, ratio
from jid.runtime.backend import correlate, surely, totals
from jid.runtime.sparse import along
from jid.samples.line import Line

# A term with a jump is uncertain by its own differences of this order.
KINK_ORDER = 6
# The reference rule, against which a quadrature is measured, is better but not exact.
QUADRATURE_MARGIN = 2.0

_ORDER, _SHARPER = 10, 20
# Sizes by stride come from about this many samples at most.
_MOST_COUNTED, _MOST_STENCILS = 50_000, 1 << 14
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


class Differences:
    """The differences along one line, for any number of variables on it."""

    def __init__(self, line: Line) -> None:
        self.line, self.order = line, min(_ORDER, line.size // 3)
        self.local = line.differences(self.order)
        self.strides = 2 ** np.arange(max((line.size // (_ORDER + 4)).bit_length(), 2))
        starts = []
        for stride in self.strides:
            # Stencils overlap by two thirds, and a few thousand of them fix an RMS well enough.
            own = np.arange(0, max(line.size - _ORDER * stride, 1), stride * (_ORDER // 3))
            starts.append(own[:: max(len(own) // _MOST_STENCILS, 1)])
        self.members = np.repeat(np.arange(len(starts)), list(map(len, starts)))
        lags = self.strides[self.members]
        *stencils, self.inside = line.spaced_differences(np.concatenate(starts), lags, _ORDER)
        self.strided = line.operator(*stencils)

    def by_stride(self, lines: Any) -> Any:
        """The RMS difference on every sample, every second, and so on; NaN without room for it."""
        xp, squares = namespace(lines), along(self.strided, lines, -1) ** 2
        counted = (self.inside & ~xp.isnan(squares)).reshape(-1, len(self.members))
        total, count = (
            totals(each.sum(axis=0), xp.asarray(self.members), len(self.strides))
            for each in (xp.where(counted, squares.reshape(counted.shape), 0.0), counted)
        )
        longest = (self.line.last - self.line.first).max() + 1
        return xp.where(longest // self.strides >= _ORDER + 4, xp.sqrt(total / count), np.nan)

    def near(self, lines: Any) -> tuple[Any, Any]:
        """The size of the differences near each sample, and their RMS away from the ends."""
        xp, order, line = namespace(lines), self.order, self.line
        rough, ends = along(self.local, lines, -1), line.near_ends(_SHARPER // 2)
        power, roomy = smoothed(rough**2, order), ~line.near_ends(2 * _SHARPER - 1).all()
        if line.size > 4 * _SHARPER - 2:
            # Further differences let less of a coarsely sampled signal through, but need more room.
            gain = math.comb(2 * order, order) / math.comb(2 * (order + _SHARPER), order + _SHARPER)
            taps = np.array([(-1) ** k * math.comb(_SHARPER, k) for k in range(_SHARPER + 1)])
            sharp = xp.where(ends, np.nan, correlate(rough, taps * gain**0.5) ** 2)
            sharp = _SHARP_MARGIN * smoothed(sharp, order + _SHARPER // 2)
            power = xp.where(roomy & ~ends, xp.fmin(power, sharp), power)
        power = xp.where(xp.isnan(lines), np.nan, power)
        return xp.sqrt(power), xp.sqrt(mean_where(power, ~xp.isnan(power) & ~(roomy & ends)))


def roughness(
    values: Any, axes: Sequence[Differences], eps: Any, stated: Any, thin: Sequence[int]
) -> Roughness:
    """The error of `values` that were stored to a relative `eps`; `stated` may be zero.

    Being local, the noise estimate follows noise that grows with the signal, outliers, jumps and
    stretches that are sampled too coarsely. It is of every `thin`-th sample along each axis, and is
    NaN where the values are.
    """
    xp = namespace(values)
    kept = tuple(slice(step // 2, None, step) for step in thin)
    known = ~xp.isnan(values[kept])
    centre = mean_where(values[kept], known)
    spread = _rms(values[kept] - centre, known)
    local, inner, scales, colour = [], [], [], 1.0
    for axis, differences in enumerate(axes):
        lines = values[(*kept[:axis], slice(None), *kept[axis + 1 :])] - centre
        lines = xp.moveaxis(lines, axis, -1) / xp.where(spread > 0, spread, 1.0)
        near, typical = differences.near(lines)
        local.append(xp.moveaxis(near[..., kept[axis]], -1, axis))
        inner.append(typical)
        scales.append(differences.by_stride(lines))
        colour = colour * _colour(scales[-1], (~xp.isnan(lines)).sum().clip(1, _MOST_COUNTED))
    # White noise shows along every axis, and the signal least along the best resolved.
    seen, white = xp.stack(local)[xp.stack(inner).argmin()], xp.stack(inner).min()
    seen = spread * xp.where(xp.isnan(seen), white, seen)
    piecewise = xp.stack([_piecewise(sizes) for sizes in scales]).max()

    # Stated noise replaces the estimate, unless the samples plainly show more.
    stated = xp.broadcast_to(stated, values.shape)[kept]
    explained = _rms(seen, known) < 1.5 * _rms(stated, known)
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


def smoothed(values: Any, reach: int) -> Any:
    """The running mean along the last axis of what is not NaN."""
    xp, taps = namespace(values), np.ones(2 * reach + 1)
    known = ~xp.isnan(values)
    counted = np.ones(values.shape[-1]) if surely(known.all()) else 1.0 * known
    return correlate(xp.where(known, values, 0.0), taps) / correlate(counted, taps)


def _rms(values: Any, known: Any) -> Any:
    return norm(namespace(values).where(known, values, 0.0).ravel()) / known.sum().clip(1) ** 0.5


def _gentle(sizes: Any, growth: float) -> Any:
    """The strides up to which, and one past which, the sizes grow by less than `growth`."""
    return (~(sizes[1:] <= growth * sizes[:-1])).cumsum() == 0


def _piecewise(sizes: Any) -> Any:
    """The size of the error that is smooth between samples, but not along the whole axis."""
    kept = _gentle(sizes, _PIECEWISE_GROWTH) & (sizes[1:] <= _LARGEST_PIECEWISE)
    sizes = namespace(sizes).nan_to_num(sizes)
    return ((sizes[:-1] * kept).max() ** 2 - (2 * sizes[0]) ** 2).clip(min=0.0) ** 0.5


def _colour(sizes: Any, count: Any) -> Any:
    """The white noise that has this noise's power at low wavenumbers, relative to what is seen.

    Variance that shows only from stride s on lies in 1/s of the band, so it counts s times.
    """
    strides = 2.0 ** np.arange(1, len(sizes) - 1)
    before, after = sizes[:-2] ** 2, sizes[1:-1] ** 2
    real = after > before * (1 + 2 * (8 * strides / count) ** 0.5)
    counted = _gentle(sizes, _COLOURED_GROWTH)[1:] & ((~real).cumsum() == 0)
    added = namespace(sizes).where(counted, strides * ratio(after - before, sizes[0] ** 2), 0.0)
    return (1 + added.sum()) ** 0.5
