"""The size of the splines along each axis, from how fast the data vary there."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from jid.formula.expression import Derivative, Name, nodes, shift_of
from jid.formula.formula import Formula
from jid.runtime.arrays import NumArray, changed, namespace, ratio, rms, stepped
from jid.runtime.backend import each, surely, while_loop
from jid.samples import sines
from jid.samples.channels import Channels
from jid.samples.families import degree_for
from jid.samples.line import Line
from jid.samples.plan import Scale
from jid.samples.quadrature import WIDEST
from jid.samples.splines import Splines
from jid.solver.margins import SAFETY

# Those of white and of correlated noise.
Variances = tuple[NumArray, NumArray]

# The solver's arrays hold 16 draws of each entry of [G | b].
_MOST_ENTRIES, _LEAST_ROWS = 600_000, 4_096
_MOST_PAIRS = 10_000
_SHORTEST_STRIDE, _SAMPLES_PER_BLOCK = 2, 3
# Radians to a cell. A series needs its harmonics to tell nonlinear terms apart, and gets finer
# tests still while noise stays this share of its derivative. A field has rows to spare.
_COARSEST, _FINEST, _AFFORDED = 1.25, 0.5, 3e-3
_FIELD = 1.2
# The share of a masked field in which there should be room for a whole spline.
_CLEAR_SHARE = 0.1
# A sinusoid's second difference is as large as its first when it turns by this angle in one lag.
_ANGLE = math.pi / 3
# The signal must add this share to the noise's power in a difference before it counts.
_SIGNIFICANT = 0.1


def moving_names(formula: Formula) -> set[str]:
    """The variables that the formula differentiates or, in discrete time, has in its targets."""
    found = (node for column in formula.columns for node in nodes(column))
    parts = [node for node in found if isinstance(node, Derivative)]
    targets = formula.columns[len(formula.terms) :] if formula.discrete else ()
    inside = (node for part in (*parts, *targets) for node in nodes(part))
    return {shift_of(node.name).variable for node in inside if isinstance(node, Name)}


def spline_scales(
    data: Channels, formula: Formula, noise: Mapping[str, Variances], least_lag: float = 0.0
) -> tuple[Scale, ...]:
    """`noise` is that of each channel. Traced data get room for the finest splines."""
    xp, dimension, paces, scales = namespace(data.lines[0].times), len(data.lines), [], []
    # A field's signal often fills only a corner of it.
    least = (sines.dictionary_count(len(formula.terms)) * dimension**2) ** (1 / dimension)
    for axis, (line, zeros) in enumerate(zip(data.lines, formula.orders, strict=True)):
        order, degree = max(zeros, 1), degree_for(zeros)
        lag, noisiness = pace(data, formula, noise, axis)
        lag = xp.maximum(lag, least_lag)
        if dimension == 1:
            angle = _COARSEST * (noisiness / _AFFORDED) ** (1 / (order + 0.5))
            stride, cells = lag * angle.clip(_FINEST, _COARSEST), least
        else:
            # The highest derivative of such a spline is strongest near the data's own frequency.
            stride = _FIELD * lag * math.sqrt(12 * order / (degree + 1))
            # Finer cells magnify the noise by the power of the order, but tell more terms apart.
            cells = min(max(least * 2 / order, len(formula.terms)), least)
        stride = xp.minimum(stride, line.usable.sum() / cells).clip(min=_SHORTEST_STRIDE)
        paces.append((lag, stride))
    lags, strides = zip(*paces, strict=True)
    shortened = _between_holes(data.missing, strides, list(map(degree_for, formula.orders)))
    for line, zeros, lag, stride in zip(data.lines, formula.orders, lags, shortened, strict=True):
        degree = degree_for(zeros)
        rows, block = line.size // _SHORTEST_STRIDE + degree, 1
        if xp is np:
            rows = max(int(Splines(line, stride, degree, zeros).count), 1)
            block = max(int(stride / _SAMPLES_PER_BLOCK), 1)
        scales.append(Scale(lag, stride, None, rows, line.size, block))
    budget = max(_MOST_ENTRIES // len(formula.columns), _LEAST_ROWS)
    for done, place in enumerate(np.argsort([scale.rows for scale in scales])):
        rows = min(scales[place].rows, int(budget ** (1 / (dimension - done))))
        scales[place], budget = changed(scales[place], rows=rows), budget // rows
    return tuple(scales)


def _between_holes(
    missing: NumArray | None, strides: Sequence[NumArray], degrees: Sequence[int]
) -> Sequence[NumArray] | NumArray:
    """The strides, shortened until a fair share of the splines touch no missing value."""
    if missing is None or surely(~missing.any()):
        return strides
    xp = namespace(missing, *strides)
    varies = xp.stack([xp.diff(missing, axis=axis).any() for axis in range(missing.ndim)])

    def crowded(strides: NumArray) -> NumArray:
        touched = missing
        for axis, size in enumerate(missing.shape):
            width = xp.minimum(strides[axis] * (degrees[axis] + 1) + WIDEST - 2, size).astype(int)
            starts = xp.arange(size) * (size - width) // max(size - 1, 1)
            sums = xp.cumsum(touched, axis, np.int32)
            ends = sums.take(starts + width - 1, axis)
            touched = (ends > sums.take(starts, axis)) | touched.take(starts, axis)
        room = (varies & (strides > _SHORTEST_STRIDE)).any()
        return room & ((~touched).mean() < _CLEAR_SHARE * (~missing).mean())

    def shorter(strides: NumArray) -> NumArray:
        return xp.where(varies, (0.8 * strides).clip(min=_SHORTEST_STRIDE), strides)

    return while_loop(crowded, shorter, xp.stack(strides))


def bulk_lag(data: Channels, formula: Formula) -> float:
    """The steps in which the fastest of some known series moves by its own spread: one radian."""
    found = [float(data.shape[0])]
    for name in moving_names(formula) & data.measured.keys():
        channel = data.measured[name]
        values = channel.values[(channel.line or data.lines[0]).usable]
        moved = (k for k in _lags(len(values), 1) if rms(values[k:] - values[:-k]) > values.std())
        found.append(next(moved, len(values)) * int(data.lines[0].usable.sum()) / len(values))
    return min(found)


def pace(
    data: Channels, formula: Formula, noise: Mapping[str, Variances], axis: int
) -> tuple[NumArray, NumArray]:
    """The common steps per radian at the RMS frequency of the fastest highest derivative.

    Second comes the noise in that derivative at that scale, as a share of its size.
    """
    line, order = data.lines[axis], max(formula.orders[axis], 1)
    xp, common = namespace(line.times), line.usable.sum()
    # An input may jump at every sample; the response is what sets the pace.
    names = [name for name in data.measured if name in moving_names(formula)] or data.measured

    def of(values: NumArray, clock: Line | None, variances: Variances) -> NumArray:
        others = tuple(slice(None, None, max(size // 24, 1)) for size in values.shape)
        kept = (*others[:axis], slice(None), *others[axis + 1 :])
        lines = values[kept] - values[kept].mean()
        lines = lines if data.holes is None else xp.where(data.holes[kept], np.nan, lines)
        lines, clock = xp.moveaxis(lines, axis, 0).reshape(line.size, -1), clock or line
        lag, noisiness = _pace(lines, clock, order, variances)
        return xp.stack([lag * common / clock.usable.sum(), noisiness])

    items = {n: (data.measured[n].values, data.measured[n].line, noise[n]) for n in names}
    paces = xp.stack([*each(of, items).values()] or [xp.stack([1.0 * common, 0.0])])
    return stepped(xp.fmax(paces[:, 0].min(), 0.1), 32), stepped(paces[:, 1].max(), 8)


def _pace(
    lines: NumArray, line: Line, order: int, variances: Variances
) -> tuple[NumArray, NumArray]:
    """At the first lag at which one more difference outgrows those of this `order`."""
    xp = namespace(lines)
    # An odd hop does not beat with a period of two or four samples.
    starts = xp.arange(0, line.size, lines.size // _MOST_PAIRS | 1)
    at_once = max(_MOST_PAIRS // (len(starts) * lines.shape[1]), 1) if xp is np else 1
    lags = _lags(line.size, order)
    groups = xp.asarray(np.pad(lags, (0, -len(lags) % at_once), "edge").reshape(-1, at_once))
    # White noise passes differences of these orders with these gains in power.
    gains = [math.comb(2 * k, k) for k in (order, order + 1)]
    noise, correlated = variances
    lower, upper = (noise * gain for gain in gains)

    def tried(state: tuple[NumArray, ...]) -> tuple[NumArray, ...]:
        lags = groups[state[0]]
        samples, inside = line.spaced(starts, lags[:, None], order + 1)
        values = lines.take(samples, axis=0)
        # Divided differences do not take uneven steps for a rough signal.
        low, high = (
            (line.spaced_weights(samples[:k], inside)[..., None] * values[:k]).sum(axis=0)
            for k in (order + 1, order + 2)
        )
        counted = inside[..., None] & ~xp.isnan(high)
        count = xp.maximum(counted.sum(axis=(1, 2)), 1)
        slope, bend = (
            gain * (xp.where(counted, rough**2, 0.0).sum(axis=(1, 2)) / count - noise)
            for gain, rough in zip(gains, (low, high), strict=True)
        )
        chance = xp.maximum(10 / xp.sqrt(count), _SIGNIFICANT)
        found = (slope > 0) & (
            bend >= xp.maximum(slope, upper * chance + SAFETY * gains[1] * correlated)
        )
        first = found.argmax()
        return state[0] + 1, found[first], lags[first], slope[first], bend[first]

    start = tuple(map(xp.asarray, (0, False, groups[0, 0], np.zeros(()), np.zeros(()))))
    _, found, lag, slope, bend = while_loop(lambda s: ~s[1] & (s[0] < len(groups)), tried, start)
    angle = xp.arccos(1 - ratio(bend, slope).clip(max=2.0) / 2)
    lag, noisiness = lag / angle, xp.sqrt(lower / slope / lag)
    slowest = ((line.last - line.first).max() + 1) / 2 / _ANGLE
    return xp.where(found, lag, slowest), xp.where(found, noisiness, 1.0)


@functools.lru_cache(64)
def _lags(size: int, order: int) -> np.ndarray:
    most = max((size - 1) / (order + 1), 1)
    return np.unique(np.geomspace(1, most, 4 * size.bit_length()).astype(int))
