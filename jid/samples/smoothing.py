"""Derivatives of sampled values: from a least-squares spline if they are noisy, else stencils."""

import numpy as np

from jid.runtime.arrays import NumArray, mean_where, namespace
from jid.runtime.backend import repeated
from jid.runtime.sparse import Operator, Projection, along, sparse
from jid.samples.line import MIN_SAMPLES, Line, line_of, long_enough
from jid.samples.quadrature import Quadrature, slope_weights
from jid.samples.splines import Splines

_STENCILS = Quadrature(9)
_DEGREE = 5
FINEST_STRIDE, _RUNG = 3.0, 1.5
# What a degree of freedom must gain, in noise variances: more than the 2 that suits values.
_PRICE = 3.0
# The normal equations cannot resolve less, and such data need no smoothing.
_EXACT = 1e-11
_MOST_VALUES, _EXCERPTS = 100_000, 8


class Smoother:
    """The least-squares spline with `stride` steps to a cell, and its derivatives up to `order`."""

    def __init__(self, line: Line, stride: float, order: int = 0) -> None:
        degree = min(max(_DEGREE, order + 3), MIN_SAMPLES - 1)
        splines = Splines(line, stride, degree)
        self.count = int(splines.count) if namespace(line.times) is np else line.size
        self._bases = {
            k: sparse(
                basis.swapaxes(0, 1), line.entries[None], splines.members, (line.size, self.count)
            )
            for k, basis in splines.at(np.zeros((1, 1)), range(order + 1)).items()
        }
        self._projection = Projection(self._bases[0], degree)

    def __call__(self, values: NumArray, axis: int, order: int) -> NumArray:
        offset = values.mean(axis=axis, keepdims=True)
        fitted = along(self._bases[order], along(self._projection, values - offset, axis), axis)
        return fitted if order else fitted + offset


class Stencils:
    """The same interface for local polynomials, which pass through every value."""

    def __init__(self, line: Line, finer: bool = False) -> None:
        def slopes(line: Line) -> Operator:
            samples, weights = line.stencils(_STENCILS.finer if finer else _STENCILS, slope_weights)
            return line.operator(samples, weights / (line.reach * line.unit))

        self._slopes = line.tabulated(slopes, -1)

    def __call__(self, values: NumArray, axis: int, order: int) -> NumArray:
        def slope(values: NumArray) -> NumArray:
            return along(self._slopes, values - values.mean(axis=axis, keepdims=True), axis)

        return repeated(slope, values, order)


def differentiator(
    line: Line, stride: float | None, order: int, finer: bool = False
) -> Smoother | Stencils:
    """For derivatives up to `order`. The `finer` one has less bias, and so measures the other's."""
    if stride is None:
        return Stencils(line, finer)
    return Smoother(line, stride / _RUNG if finer else stride, order)


def smoothing_stride(line: Line, values: NumArray, axis: int = 0) -> float | None:
    """The cell size that best tells known values from their noise; None if they show no noise."""
    columns = np.moveaxis(np.asarray(values), axis, 0).reshape(line.size, -1)
    columns = columns[:, :: max(columns.size // _MOST_VALUES, 1)]
    if (skipped := line.size // _MOST_VALUES) > 0:
        # Pieces from all along a long line.
        piece = line.entries * _EXCERPTS * (skipped + 1) // line.size
        chosen = np.flatnonzero(piece % (skipped + 1) == 0)
        labels = np.unique((piece + line.first)[chosen], return_inverse=True)[1]
        line = line_of(line.times[chosen], labels, long_enough(labels, line.usable[chosen]))
        columns = columns[chosen[line.source]]
    spread, usable = np.ptp(columns), line.usable[:, None]
    if not 0 < spread < np.inf or not usable.any():
        return None
    columns = (columns - columns.mean()) / spread
    scores: dict[float, float] = {}
    stride = FINEST_STRIDE
    while stride < _RUNG * (line.last - line.first + 1).max():
        smoother = Smoother(line, stride)
        share = smoother.count / usable.sum()
        if share < 0.9:
            variance = mean_where((columns - smoother(columns, 0, 0)) ** 2, usable) / (1 - share)
            if variance < _EXACT**2:
                return None
            scores[stride] = variance * (1 + (_PRICE - 1) * share)
            if scores[stride] > 1.5 * min(scores.values()):
                break
        stride *= _RUNG
    best = min(scores, key=scores.__getitem__, default=None)
    return None if best == min(scores, default=None) else best
