"""The error in one variable, as far as its own samples show it.

High-order differences pass almost nothing of a smooth signal. When the samples are thinned by two,
what they pass of white noise stays the same, of an integrator's piecewise error grows about
sixfold, and of the signal about a thousandfold. That tells the three apart.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jid.runtime.arrays import EPS, mean_where, namespace, norm, ratio
from jid.runtime.backend import correlate, surely, totals
from jid.runtime.sparse import along
from jid.samples.line import Line

_ORDER, _SHARPER = 10, 20
_MOST_STENCILS = 1 << 11
# The sharper estimate must be this much lower, in power, for that not to be chance.
_SHARP_MARGIN = 4.0
# From one stride to the next, an integrator's ripple and correlated noise grow by less than these
# factors, and they stay below these shares of the spread.
_RIPPLE_GROWTH, _LARGEST_RIPPLE = 16.0, 3e-3
_SHELF_GROWTH, _LARGEST_SHELF = 3.0, 0.15
# Two sizes from the same few samples may differ by this factor.
_ALIKE = 1.5


class Roughness(NamedTuple):
    """Each sample's white `noise`, and `colour` as in `Uncertainty`.

    `white`, unless stated noise explains it, and `ripple` are sizes against the variable's spread.
    """

    noise: Any
    colour: Any
    white: Any
    ripple: Any


class Differences:
    """The differences along one line, for any variables on it, each with `parallel` lines."""

    def __init__(self, line: Line, parallel: int = 1) -> None:
        self.line, self.order = line, min(_ORDER, line.size // 3)
        self.local = line.differences(self.order)
        self.strides = 2 ** np.arange(max((line.size // (_ORDER + 4)).bit_length(), 2))
        # Stencils overlap widely, and a few thousand of them fix a size well enough.
        room = np.maximum(line.size - _ORDER * self.strides, 1)
        hops = int(parallel**0.75) * room // _MOST_STENCILS | 1
        starts = [np.arange(0, end, hop) for end, hop in zip(room, hops, strict=True)]
        self.members = np.repeat(np.arange(len(starts)), list(map(len, starts)))
        lags = self.strides[self.members]
        *stencils, self.inside = line.spaced_differences(np.concatenate(starts), lags, _ORDER)
        self.strided = line.operator(*stencils)

    def by_stride(self, lines: Any) -> tuple[Any, Any, Any]:
        """The size of the differences on every sample, every second, and so on; NaN without room.

        First comes their RMS, then their geometric mean, in which spikes of the signal count for
        little, and last how many there are.
        """
        xp, squares = namespace(lines), along(self.strided, lines, -1) ** 2
        squares = squares.reshape(-1, len(self.members)) + EPS**2
        counted = self.inside & ~xp.isnan(squares)
        total, logs, count = (
            totals(xp.where(counted, each, 0.0).sum(axis=0), self.members, len(self.strides))
            for each in (squares, xp.log(squares), 1.0)
        )
        longest = (self.line.last - self.line.first).max() + 1
        count = xp.where(longest // self.strides >= _ORDER + 4, count, np.nan)
        # This is the mean logarithm of a squared standard normal.
        normal = -np.euler_gamma - np.log(2)
        return xp.sqrt(total / count), xp.exp((logs / count - normal) / 2), count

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
    values: Any, axes: Sequence[Differences], eps: Any, stated: Any, state: Any, thin: Sequence[int]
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
    spread = norm(xp.where(known, values[kept] - centre, 0.0).ravel()) / known.sum().clip(1) ** 0.5
    unit = xp.where(spread > 0, spread, 1.0)
    local, inner, ripples, correlated = [], [], [], 0.0
    for axis, differences in enumerate(axes):
        lines = values[(*kept[:axis], slice(None), *kept[axis + 1 :])] - centre
        lines = xp.moveaxis(lines, axis, -1) / unit
        near, typical = differences.near(lines)
        local.append(xp.moveaxis(near[..., kept[axis]], -1, axis))
        inner.append(typical)
        sizes, usual, counts = differences.by_stride(lines)
        ripples.append(_ripple(sizes))
        correlated += _correlated(sizes, usual, counts, differences.line.usable.sum())
    # White noise shows along every axis, and the signal least along the best resolved.
    seen, white = xp.stack(local)[xp.stack(inner).argmin()], xp.stack(inner).min()
    seen, stated = (
        xp.where(xp.isnan(seen), white, seen),
        xp.broadcast_to(stated, values.shape)[kept],
    )

    # Stated noise replaces the estimate, unless the samples plainly show more.
    power, allowed = (mean_where(own**2, known) for own in (seen, stated / unit))
    explained = power < _ALIKE**2 * allowed
    noise = xp.maximum(xp.maximum(stated, ~explained * spread * seen), eps / 2 * abs(values[kept]))
    colour = xp.sqrt(1 + _ALIKE**2 * ratio(correlated, xp.where(explained, allowed, power)))
    errors = Roughness(noise, colour, ~explained * white, xp.stack(ripples).max())
    return _quantised(errors, values, unit * power**0.5, state) if values.ndim == 1 else errors


def _quantised(errors: Roughness, values: Any, typical: Any, state: Any) -> Roughness:
    """The same, knowing that a `state` which rests between steps was rounded to the smallest.

    Differences show that error only at the steps, but it is everywhere, and lasts a whole rest.
    """
    xp = namespace(values)
    steps = abs(xp.diff(values))
    moving = mean_where(steps > 0, steps == steps)
    smallest = xp.where(steps > 0, steps, xp.nan_to_num(steps).max()).min()
    floor = state * (1 - moving) * smallest / 12**0.5
    share = ratio(floor, xp.maximum(floor, typical))
    colour = xp.maximum(errors.colour, share * ratio(1.0, moving) ** 0.5)
    return errors._replace(noise=xp.maximum(errors.noise, floor), colour=colour)


def smoothed(values: Any, reach: int) -> Any:
    """The running mean along the last axis of what is not NaN."""
    xp, taps = namespace(values), np.ones(2 * reach + 1)
    known = ~xp.isnan(values)
    counted = np.ones(values.shape[-1]) if surely(known.all()) else 1.0 * known
    return correlate(xp.where(known, values, 0.0), taps) / correlate(counted, taps)


def _ripple(sizes: Any) -> Any:
    """The size of the error that is smooth between samples, but not along the whole axis."""
    gentle = (~(sizes[1:] <= _RIPPLE_GROWTH * sizes[:-1])).cumsum() == 0
    kept, sizes = gentle & (sizes[1:] <= _LARGEST_RIPPLE), namespace(sizes).nan_to_num(sizes)
    return ((sizes[:-1] * kept).max() ** 2 - (2 * sizes[0]) ** 2).clip(min=0.0) ** 0.5


def _correlated(sizes: Any, typical: Any, counts: Any, samples: Any) -> Any:
    """The variance of the white noise that would do the most harm that correlated noise may.

    Such noise shows as a shelf, where the sizes level off far below the signal's, and are alike all
    along the record. What it adds to white noise by stride s may lie in 1/s of the band, and so
    counts s times.
    """
    xp, strides = namespace(sizes), 2.0 ** np.arange(len(sizes) - 1)
    small = ((sizes > _LARGEST_SHELF).cumsum() == 0) & (sizes < _ALIKE * typical)
    shelf = (
        small[:-1] & (sizes[1:] < _SHELF_GROWTH * sizes[:-1]) & (samples >= 3 * _ORDER * strides)
    )
    added = sizes[:-1] ** 2 - sizes[0] ** 2
    # For white noise this is four standard deviations of the ratio of two sizes squared.
    real = shelf & (added > sizes[0] ** 2 * xp.expm1(14 / xp.sqrt(counts[:-1])))
    return real.any() * xp.where(shelf, 2 * strides * added, 0.0).max(initial=0.0)
