"""Derivatives of sampled values: from a least-squares spline if they are noisy, else stencils."""

import numpy as np
from scipy.linalg import cho_solve_banded, cholesky_banded
from scipy.sparse import csr_array

from jid.samples.line import Line, along
from jid.samples.splines import Splines

STENCIL_WIDTH = 9
_DEGREE = 5
_FINEST, _RUNG = 3.0, 1.5
# What a degree of freedom must gain, in noise variances: more than the 2 that suits values.
_PRICE = 3.0
# The normal equations cannot resolve less, and such data need no smoothing.
_EXACT = 1e-11
_MOST_VALUES = 100_000


class Smoother:
    """The least-squares spline with `stride` steps to a cell, for any values on a line."""

    def __init__(self, line: Line, stride: float, degree: int = _DEGREE) -> None:
        self.splines = Splines(line, stride, degree)
        self._bases: dict[int, csr_array] = {0: self.splines.at_samples()}
        gram = self._bases[0].T @ self._bases[0]
        bands = [
            np.pad(gram.diagonal(k), (k, 0)) for k in range(min(degree, gram.shape[0] - 1), -1, -1)
        ]
        # Samples that nearly coincide could leave a function undetermined.
        bands[-1] *= 1 + 1e-14
        self._factor = cholesky_banded(bands)

    def __call__(self, values: np.ndarray, axis: int, order: int) -> np.ndarray:
        if order not in self._bases:
            self._bases[order] = self.splines.at_samples(order)
        offset = values.mean()
        tested = along(self._bases[0].T, np.moveaxis(values, axis, 0) - offset, 0)
        solved = cho_solve_banded(
            (self._factor, False), tested.reshape(len(tested), -1), check_finite=False
        )
        fitted = along(self._bases[order], solved.reshape(tested.shape), 0)
        return np.moveaxis(fitted if order else fitted + offset, 0, axis)


class Stencils:
    """The same interface for local polynomials, which pass through every value."""

    def __init__(self, line: Line, finer: bool) -> None:
        self._slopes = line.slopes(STENCIL_WIDTH + 2 * finer, spare=2 * (not finer))

    def __call__(self, values: np.ndarray, axis: int, order: int) -> np.ndarray:
        for _ in range(order):
            values = along(self._slopes, values - values.mean(), axis)
        return values


def differentiator(
    line: Line, stride: float | None, order: int, finer: bool = False
) -> Smoother | Stencils:
    """For derivatives up to `order`. The `finer` one has less bias, and so measures the other's."""
    if stride is None:
        return Stencils(line, finer)
    degree = min(max(_DEGREE, order + 3), line.lengths.min() - 1)
    return Smoother(line, stride / _RUNG if finer else stride, degree)


def smoothing_stride(line: Line, values: np.ndarray, axis: int = 0) -> float | None:
    """The cell size that best tells the values from their noise; None if they show no noise."""
    columns = np.moveaxis(values, axis, 0).reshape(len(line), -1)
    columns = columns[:, :: max(columns.size // _MOST_VALUES, 1)]
    if len(line) > _MOST_VALUES:
        line, columns = _excerpt(line, columns)
    spread = np.ptp(columns)
    if not 0 < spread < np.inf:
        return None
    columns = (columns - columns.mean()) / spread
    scores: dict[float, float] = {}
    stride = _FINEST
    while stride < _RUNG * line.lengths.max():
        smoother = Smoother(line, stride)
        share = smoother.splines.count / len(line)
        if share < 0.9:
            variance = np.mean((columns - smoother(columns, 0, 0)) ** 2) / (1 - share)
            if variance < _EXACT**2:
                return None
            scores[stride] = variance * (1 + (_PRICE - 1) * share)
            if scores[stride] > 1.5 * min(scores.values()):
                break
        stride *= _RUNG
    best = min(scores, key=scores.__getitem__, default=None)
    return None if best == min(scores, default=None) else best


def _excerpt(line: Line, columns: np.ndarray) -> tuple[Line, np.ndarray]:
    """Pieces from all along a long line."""
    pieces = 8
    block = np.arange(len(line)) * (pieces * (len(line) // _MOST_VALUES + 1)) // len(line)
    chosen = np.flatnonzero(block % (len(line) // _MOST_VALUES + 1) == 0)
    _, lengths = np.unique(block[chosen] + line.stretch[chosen], return_counts=True)
    chosen = chosen[np.repeat(lengths > _DEGREE + 1, lengths)]
    return Line(line.times[chosen], lengths[lengths > _DEGREE + 1]), columns[chosen]
