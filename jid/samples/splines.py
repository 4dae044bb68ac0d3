"""B-splines on a `Line`, with knots at samples, as polynomials on each cell between two knots."""

import numpy as np
from numpy.polynomial.legendre import leggauss
from numpy.polynomial.polynomial import polyder
from scipy.sparse import csr_array

from jid.runtime.arrays import ratio
from jid.samples.line import Line
from jid.samples.quadrature import lagrange


class Splines:
    """About `stride` steps to a cell. Each function vanishes to the order `zeros` at every gap.

    A cell's polynomials are in its own coordinate, which runs from −1 to 1.
    """

    def __init__(self, line: Line, stride: float, degree: int, zeros: int = 0) -> None:
        self.line, self.degree = line, degree
        steps = line.lengths - 1
        cells = np.clip(np.round(steps / stride), max(2 * zeros - degree + 1, 1), steps).astype(int)
        owner = np.repeat(np.arange(len(cells)), cells)
        turn = np.arange(len(owner)) - (np.cumsum(cells) - cells)[owner]
        around = np.clip(turn[:, None] + np.arange(-degree, degree + 2), 0, cells[owner, None])
        knots = line.starts[owner, None] + around * steps[owner, None] // cells[owner, None]
        self.first, self.last = knots[:, degree], knots[:, degree + 1]
        self.halves = (line.position[self.last] - line.position[self.first]) / 2
        local = self._coordinate(np.arange(len(owner))[:, None], knots, 0.0)
        self.polynomials = _cox_de_boor(local, degree)

        counts = cells + degree - 2 * zeros
        members = turn[:, None] + np.arange(degree + 1) - zeros
        inside = (members >= 0) & (members < counts[owner, None])
        self.polynomials *= inside[..., None]
        self.members = (np.cumsum(counts) - counts)[owner, None] + members * inside
        self.count = int(counts.sum())
        self._from_moments: dict[int, csr_array] = {}

    def at_samples(self, order: int = 0) -> csr_array:
        """(samples, count): each function's derivative of this order, at each sample."""
        samples = np.arange(len(self.line))
        cell = np.searchsorted(self.first, samples, side="right") - 1
        x, coefficients = self._coordinate(cell, samples, 0.0)[:, None], self._derivative(order)
        values = np.zeros((len(samples), self.degree + 1))
        for power in reversed(range(coefficients.shape[2])):
            values *= x
            values += coefficients[cell, :, power]
        rows = np.arange(0, values.size + 1, self.degree + 1, dtype=np.int32)
        entries = values.ravel(), self.members.astype(np.int32)[cell].ravel(), rows
        return csr_array(entries, (len(samples), self.count))

    def from_moments(self, order: int) -> csr_array:
        """(count, moments): the integral against (−∂)ᵒʳᵈᵉʳ of each function, from `moments`."""
        if order not in self._from_moments:
            self._from_moments[order] = self._combinations(order)
        return self._from_moments[order]

    def _combinations(self, order: int) -> csr_array:
        coefficients = (-1) ** order * self._derivative(order)
        cells, _, powers = coefficients.shape
        columns = np.arange(cells)[:, None, None] + cells * np.arange(powers)
        rows, columns = np.broadcast_arrays(self.members[..., None], columns)
        entries = (
            coefficients.ravel(),
            (rows.ravel().astype(np.int32), columns.ravel().astype(np.int32)),
        )
        return csr_array(entries, (self.count, cells * (self.degree + 1)))

    def moments(self, width: int, spare: int) -> csr_array:
        """(powers × cells, samples): ∫ xᵏ · the interpolant through `width` nearby samples."""
        line, sizes = self.line, self.last - self.first
        abscissae, weights = leggauss((width + self.degree + 1) // 2)
        fractions = (abscissae + 1) / 2
        cells = np.repeat(np.arange(len(sizes)), sizes)
        anchors = np.arange(len(cells)) + line.stretch[self.first][cells]
        low = line.starts[line.stretch[self.first]]
        high = low + line.lengths[line.stretch[self.first]]
        low, high = (
            np.maximum(np.minimum(self.first - (width - 1) // 2, high - width), low),
            np.minimum(np.maximum(self.last + width // 2, low + width), high),
        )
        ends = np.cumsum(high - low)
        sums = np.zeros((self.degree + 1, ends[-1]))
        for places, stencils, basis in line.rules(
            anchors, width, lambda nodes: lagrange(nodes, fractions), spare
        ):
            cell, steps = cells[places, None], line.steps[anchors[places], None]
            x = self._coordinate(cell, anchors[places, None], steps * fractions)
            powers = np.cumprod([steps * weights / 2, *[x] * self.degree], axis=0)
            shares = powers.transpose(1, 0, 2) @ basis
            slots = stencils + (ends - high)[cell]
            start = slots.min()
            for total, share in zip(sums, shares.transpose(1, 0, 2), strict=True):
                added = np.bincount((slots - start).ravel(), share.ravel())
                total[start : start + len(added)] += added
        columns = (np.arange(ends[-1]) - np.repeat(ends - high, high - low)).astype(np.int32)
        rows = np.r_[0, (ends + ends[-1] * np.arange(len(sums))[:, None]).ravel()].astype(np.int32)
        return csr_array(
            (sums.ravel(), np.tile(columns, len(sums)), rows), (len(rows) - 1, len(line))
        )

    def _coordinate(
        self, cell: np.ndarray, sample: np.ndarray, past: np.ndarray | float
    ) -> np.ndarray:
        """A cell's coordinate at a time `past` a sample. Even steps are counted, not subtracted."""
        line, first = self.line, self.first[cell]
        if line.even:
            return 2 * (sample - first) / (self.last[cell] - first) + past / self.halves[cell] - 1
        return (line.position[sample] - line.position[first] + past) / self.halves[cell] - 1

    def _derivative(self, order: int) -> np.ndarray:
        return polyder(self.polynomials, order, axis=2) / self.halves[:, None, None] ** order


def _cox_de_boor(knots: np.ndarray, degree: int) -> np.ndarray:
    """(cells, functions, powers), for the functions that live between the middle two knots."""
    polynomials = np.ones((len(knots), 1, 1))
    for level in range(1, degree + 1):
        left = knots[:, degree - level + 1 : degree + 1, None]
        right = knots[:, degree + 1 : degree + level + 1, None]
        shares = ratio(polynomials, right - left)
        polynomials = np.zeros((len(knots), level + 1, level + 1))
        polynomials[:, :-1, :-1] += right * shares
        polynomials[:, :-1, 1:] -= shares
        polynomials[:, 1:, :-1] -= left * shares
        polynomials[:, 1:, 1:] += shares
    return polynomials
