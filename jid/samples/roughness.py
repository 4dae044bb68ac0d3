"""The error in one variable, as far as its own samples show it.

High-order differences pass almost nothing of a smooth signal. When the samples are thinned by two,
what they pass of white noise stays the same, of an integrator's piecewise error grows about
sixfold, and of the signal about a thousandfold. That tells the three apart.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jid.runtime.arrays import EPS, NumArray, mean_where, namespace, norm, ratio
from jid.runtime.backend import correlate, surely
from jid.runtime.sparse import Operator, along
from jid.samples.line import Line
from jid.solver.bounds import beyond
from jid.solver.margins import (
    ALIKE,
    CHANCE,
    FEWEST,
    LARGEST_RIPPLE,
    LARGEST_SHELF,
    ORDER,
    RIPPLE_GROWTH,
    SAFETY,
    SHELF_GROWTH,
)

_SHARPER = 2 * ORDER
_MOST_STENCILS = 1 << 11
# Neighbouring differences are so alike that one in three of them fixes their size as well as all.
_OVERLAP, _FEWEST_THINNED = 3, 256
# So many squares share one logarithm.
_FACTORS = 4
# The most that differences magnify a tone, against white noise.
_TONE_GAIN = 2**ORDER / math.comb(2 * ORDER, ORDER) ** 0.5


class Roughness(NamedTuple):
    """Each sample's white `noise`, the size of `correlated` noise, and `Uncertainty`'s `colour`.

    `slope` is about how far the correlated noise moves in a step, and white noise of the size
    `density` would have as much in any band. The rest are sizes against the variable's spread: the
    `white` noise, unless stated noise explains it; an integrator's `ripple`; and the noise that is
    left if the record was `filtered`.
    """

    noise: NumArray
    correlated: NumArray
    slope: NumArray
    density: NumArray
    colour: NumArray
    white: NumArray
    ripple: NumArray
    filtered: NumArray

    def within(self, stated: NumArray) -> "Roughness":
        """With no more noise than a `stated` size may fall short of. Zero states nothing."""
        xp, noise = namespace(self.noise), self.noise
        # Outliers and jumps count for little in a geometric mean.
        usual = xp.exp(mean_where(xp.log(xp.where(noise > 0, noise, 1.0)), noise > 0))
        share = xp.minimum(ratio(SAFETY * stated, xp.hypot(usual, self.correlated)), 1.0)
        share = xp.where(stated > 0, share, 1.0)
        noise = xp.maximum(share * noise, xp.minimum(noise, stated))
        return self._replace(noise=noise, white=self.white * (share == 1))


class Differences:
    """The differences along one line, for any variables on it, each with `parallel` lines.

    If those are `complete`, they hold no NaN. Only the `calm` stencils span none of the samples
    that an input `switches` near.
    """

    def __init__(
        self,
        line: Line,
        parallel: int = 1,
        complete: bool = False,
        switches: NumArray | None = None,
        strides: np.ndarray | None = None,
    ) -> None:
        self._complete = complete
        self.line, self.order = line, min(ORDER, line.size // FEWEST)
        self.local = line.differences(self.order)
        doubling = 2 ** np.arange(max((line.size // (ORDER + 4)).bit_length(), 2))
        self.strides = doubling if strides is None else strides
        # Stencils overlap widely, and a few thousand of them fix a size well enough.
        room = np.maximum(line.size - ORDER * self.strides, 1)[:, None]
        self._stands_for = np.where(room > _FEWEST_THINNED, _OVERLAP, 1)
        hops = self._stands_for * (int(parallel**0.75) * room // _MOST_STENCILS | 1)
        starts = hops * np.arange(_FACTORS * np.ceil(room / hops / _FACTORS).max().astype(int))
        # They shift along the record, or they would meet a period of three at one phase alone.
        starts += self._stands_for * starts // room
        wanted, starts = starts < room, np.minimum(starts, room - 1)
        ends = starts + ORDER * self.strides[:, None]
        self.inside, self.calm = wanted & (ends <= line.last[starts]), None
        if switches is not None:
            before = switches.cumsum()
            self.calm = self.inside & (before[ends.clip(max=line.size - 1)] == before[starts])

        def strided(line: Line) -> Operator:
            samples, inside = line.spaced(starts, self.strides[:, None], ORDER)
            weights = line.spaced_weights(samples, inside)
            both = namespace(samples).broadcast_arrays(samples, weights)
            return line.operator(*(each.reshape(ORDER + 1, -1) for each in both))

        self.strided = line.tabulated(strided)

    def by_stride(self, lines: NumArray, stencils: NumArray) -> tuple[NumArray, NumArray, NumArray]:
        """The size of the differences on every sample, every second, and so on; NaN without room.

        First comes their RMS, then their geometric mean, in which spikes of the signal count for
        little, and last how many they stand for.
        """
        xp, squares = namespace(lines), along(self.strided, lines, -1) ** 2
        squares = squares.reshape(-1, *self.inside.shape) + EPS**2
        counted = stencils & ~xp.isnan(squares)
        total, count = xp.where(counted, squares, 0.0).sum(axis=(0, 2)), counted.sum(axis=(0, 2))
        factors = xp.where(counted, squares, 1.0).reshape(*squares.shape[:2], -1, _FACTORS)
        logs = xp.log(factors.prod(axis=-1)).sum(axis=(0, 2))
        longest = (self.line.last - self.line.first).max() + 1
        count = xp.where(longest // self.strides >= ORDER + 4, count, np.nan)
        # This is the mean logarithm of a squared standard normal.
        normal = -np.euler_gamma - np.log(2)
        return (
            xp.sqrt(total / count),
            xp.exp((logs / count - normal) / 2),
            count * self._stands_for[:, 0],
        )

    def near(self, lines: NumArray) -> tuple[NumArray, NumArray]:
        """The size of the differences near each sample, and their RMS away from the ends."""
        xp, order, line = namespace(lines), self.order, self.line
        rough, ends = along(self.local, lines, -1), line.near_ends(_SHARPER // 2)
        power = smoothed(rough**2, order, np.ones(line.size, bool) if self._complete else None)
        roomy = ~line.near_ends(2 * _SHARPER - 1).all()
        if line.size > 4 * _SHARPER - 2:
            # Further differences let less of a coarsely sampled signal through, but need more room.
            gain = math.comb(2 * order, order) / math.comb(2 * (order + _SHARPER), order + _SHARPER)
            taps = np.array([(-1) ** k * math.comb(_SHARPER, k) for k in range(_SHARPER + 1)])
            sharp = xp.where(ends, np.nan, correlate(rough, taps * gain**0.5) ** 2)
            # The sharper estimate must be well below the other, for that not to be chance.
            sharp = SAFETY**2 * smoothed(
                sharp, order + _SHARPER // 2, ~ends if self._complete else None
            )
            power = xp.where(roomy & ~ends, xp.fmin(power, sharp), power)
        power = xp.where(xp.isnan(lines), np.nan, power)
        return xp.sqrt(power), xp.sqrt(mean_where(power, ~xp.isnan(power) & ~(roomy & ends)))


def roughness(
    values: NumArray,
    axes: Sequence[Differences],
    eps: NumArray,
    stated: NumArray,
    state: NumArray,
    forcing: NumArray,
    thin: Sequence[int],
) -> Roughness:
    """The error of `values` that were stored to a relative `eps`; `stated` may be zero.

    Being local, the noise estimate follows noise that grows with the signal, outliers, jumps and
    stretches that are sampled too coarsely. It is of every `thin`-th sample along each axis, and is
    NaN where the values are. A `state` is differentiated, and a `forcing` drives one.
    """
    xp = namespace(values)
    kept = tuple(slice(step // 2, None, step) for step in thin)
    known = ~xp.isnan(values[kept])
    centre = mean_where(values[kept], known)
    spread = norm(xp.where(known, values[kept] - centre, 0.0).ravel()) / known.sum().clip(1) ** 0.5
    unit = xp.where(spread > 0, spread, 1.0)
    local, inner, rests, unwhite = [], [], [], []
    for axis, differences in enumerate(axes):
        lines = values[(*kept[:axis], slice(None), *kept[axis + 1 :])] - centre
        lines = xp.moveaxis(lines, axis, -1) / unit
        rests.append(_rests(lines))
        near, typical = differences.near(lines)
        local.append(xp.moveaxis(near[..., kept[axis]], -1, axis))
        inner.append(typical)
        samples = differences.line.usable.sum()
        given = samples, typical, forcing
        found = _unwhite(*differences.by_stride(lines, differences.inside), *given)
        if differences.calm is not None:
            # The kinks that switches put into a response would pass for colour, or for a ripple.
            calm = _unwhite(*differences.by_stride(lines, differences.calm), *given)
            found = xp.concatenate([calm[:2], found[2:]])
        unwhite.append(found)
    harm, ripple, filtered, *squares = xp.stack(unwhite).T
    # White noise shows along every axis, and the signal least along the best resolved.
    seen, white = xp.stack(local)[xp.stack(inner).argmin()], xp.stack(inner).min()
    seen = xp.where(xp.isnan(seen), white, seen)
    stated = xp.broadcast_to(stated, values.shape)[kept]

    # Stated noise replaces the estimate, unless the samples plainly show more.
    power, allowed = (mean_where(sizes**2, known) for sizes in (seen, stated / unit))
    explained = power < ALIKE**2 * allowed
    noise = xp.maximum(
        xp.maximum(stated, ~explained * spread * seen), eps / 2 * xp.abs(values[kept])
    )
    colour = xp.sqrt(1 + ALIKE**2 * ratio(harm.sum(), xp.where(explained, allowed, power)))
    # A state that rests between steps was rounded to the smallest. Differences show that error
    # only at the steps, but it is everywhere, and lasts a whole rest.
    moving, smallest = xp.stack(rests).T
    floor = state * (1 - moving.min() ** ORDER) * smallest.min() / 12**0.5
    share = ratio(floor, xp.maximum(floor, power**0.5))
    if axes[0].calm is None:
        # Between switches a response rests by itself, and so much room would hide a missing term.
        colour = xp.maximum(colour, share * ratio(1.0, moving.prod()) ** 0.5)
    noise = xp.maximum(noise, unit * floor)
    size, slope, density = (spread * each.max() ** 0.5 for each in squares)
    return Roughness(
        noise, size, slope, density, colour, ~explained * white, ripple.max(), filtered.max()
    )


def _rests(lines: NumArray) -> NumArray:
    """The share of samples that differ from the one before, and the smallest such step."""
    xp = namespace(lines)
    steps = xp.abs(lines[..., 1:] - lines[..., :-1])
    smallest = xp.where(steps > 0, steps, xp.nan_to_num(steps).max()).min()
    return xp.stack([mean_where(steps > 0, steps == steps), smallest])


def smoothed(values: NumArray, reach: int, known: NumArray | None = None) -> NumArray:
    """The running mean along the last axis of what is `known`, by default all that is not NaN."""
    xp, taps = namespace(values), np.ones(2 * reach + 1)
    known = ~xp.isnan(values) if known is None else known
    counted = np.ones(values.shape[-1]) if surely(known.all()) else 1.0 * known
    return correlate(xp.where(known, values, 0.0), taps) / correlate(counted, taps)


def _unwhite(
    sizes: NumArray,
    typical: NumArray,
    counts: NumArray,
    samples: NumArray,
    white: NumArray,
    forcing: NumArray,
) -> NumArray:
    """What the sizes by stride show besides the `white` noise and the signal.

    - An integrator's ripple grows gently from the first stride.
    - What a low-pass filter left grows steeply at first, and then gently.
    - Correlated noise levels off in a shelf. What it adds by stride s may lie in 1/s of the band,
      so it does the harm of white noise with s times its variance.

    The last two stay far below the signal, and are alike all along the record. After the harm, the
    ripple and the filter's come the squares of `Roughness`'s `correlated`, `slope` and `density`.
    """
    xp, strides = namespace(sizes), 2.0 ** np.arange(len(sizes) - 1)
    growth = sizes[1:] / sizes[:-1]
    gentle, level = growth <= RIPPLE_GROWTH, growth < SHELF_GROWTH
    even = ((sizes > LARGEST_SHELF).cumsum() == 0) & (sizes < ALIKE * typical)
    # A forcing's corners seem even once every stencil spans one, and they are no integrator's.
    even &= xp.logical_not(forcing) | ((~even).cumsum() == 0)
    later, sizes = (~gentle).cumsum() > 0, xp.nan_to_num(sizes)
    small = sizes[1:] <= LARGEST_RIPPLE
    ripple = xp.where(forcing, 0.0, beyond((sizes[:-1] * ~later * small).max(), SAFETY * sizes[0]))
    filtered = sizes[1:] * (gentle & later & even[1:] & even[:-1])
    added = (sizes[:-1] ** 2 - sizes[0] ** 2) * (level & even[:-1])
    added *= samples >= FEWEST * ORDER * strides
    # For white noise, the logarithm of the ratio of two sizes squared has this standard deviation.
    spread = 2 * math.comb(4 * ORDER, 2 * ORDER) ** 0.5 / math.comb(2 * ORDER, ORDER) / counts**0.5
    real = (added > sizes[0] ** 2 * xp.expm1(CHANCE * spread[:-1])).any()
    variances = xp.maximum(real * added, filtered**2)
    harm = SAFETY * strides * variances
    # A tone is no shelf. With three strides to its period, about half of it passes at every later
    # one. With about two it passes magnified, and at the next not at all.
    before = xp.concatenate([ALIKE * xp.asarray(white)[None], SHELF_GROWTH * sizes[:-2]])
    halved = (sizes[:-1] > before) & (xp.maximum(growth, 1 / growth) ** 2 < ALIKE) & even[:-1]
    magnified = ((sizes > _TONE_GAIN * LARGEST_SHELF).cumsum() == 0) & (sizes < ALIKE * typical)
    magnified = magnified[:-1] & (growth * SAFETY**2 < 1) & (sizes[:-1] > LARGEST_SHELF)
    tones = xp.maximum(SAFETY * halved, 1.0 * magnified) * sizes[:-1]
    variances = xp.maximum(variances, tones**2)
    squares = (gain * variances for gain in (1.0, (np.pi / strides) ** 2, SAFETY * strides))
    return xp.stack([harm.max(), ripple, filtered.max(), *(each.max() for each in squares)])
