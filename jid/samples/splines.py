"""B-splines on a `Line`, with knots at samples. SciPy's would need the knots to be known."""

import numpy as np

from jid.runtime.arrays import NumArray, namespace, ratio
from jid.runtime.backend import surely
from jid.samples.line import Line
from jid.samples.quadrature import WIDEST


class Splines:
    """About `stride` steps to a cell. Each function vanishes to the order `zeros` at every gap.

    Attributes:
        count: How many functions there are.
        members, present: `(degree + 1, samples)`: the numbers of those that live in the step after
            each sample, or before the last of a stretch; and which of them exist.
    """

    def __init__(self, line: Line, stride: NumArray | float, degree: int, zeros: int = 0) -> None:
        xp, self.line, self.degree = namespace(line.times), line, degree
        steps, fewer = (line.last - line.first).clip(min=1), degree - 2 * zeros
        most = xp.minimum(steps, steps + 1 - fewer).clip(min=1)
        cells = xp.minimum(xp.round(steps / stride).clip(min=max(1 - fewer, 1)), most).astype(int)
        counts = (cells + fewer).clip(min=0) * line.usable
        ends = xp.cumsum(counts * (line.entries == line.first))
        self._cell = (xp.minimum(line.entries - line.first + 1, steps) * cells - 1) // steps
        numbers = self._cell + np.arange(degree + 1)[:, None] - zeros
        self.count, self.present = ends[-1], (numbers >= 0) & (numbers < counts)
        self.members = (ends - counts + numbers) * self.present
        self._cells, self._steps = cells, steps

    def at(
        self,
        fractions: np.ndarray,
        orders: range,
        averaging: bool = False,
        chosen: NumArray | slice = slice(None),
    ) -> dict[int, NumArray]:
        """Derivatives `(degree + 1, fractions, samples)`, at a column of fractions of each step.

        `averaging` functions have an integral of one. This is the recursion of Cox and de Boor.
        """
        line, degree, xp = self.line, self.degree, namespace(self.line.times)
        offsets = line.position[self._knots(chosen)] - line.position[chosen]
        knots = (offsets * line.unit[chosen])[:, None]
        x = fractions * (line.steps * line.unit)[chosen]
        found = {0: xp.ones((1, *x.shape))}
        for level in range(1, degree + 1):
            left, right = knots[degree - level + 1 : degree + 1], knots[degree + 1 :][:level]
            inverse = ratio(1.0, right - left)
            shares = {order: inverse * values for order, values in found.items()}
            found = {0: _raised((right - x) * shares[0], (x - left) * shares[0])}
            for order, share in shares.items():
                if order + 1 + degree - level in orders:
                    found[order + 1] = level * _raised(-share, share)
        widths = knots[degree + 1 :] - knots[: degree + 1]
        scale = self.present[:, None, chosen] * (ratio(degree + 1.0, widths) if averaging else 1.0)
        return {order: scale * found[order] for order in orders}

    def kinds(self) -> tuple[np.ndarray | slice, np.ndarray | slice]:
        """Some samples, and for every sample the one among them around which all looks the same.

        Cells of even steps have two lengths, in a regular pattern, so there are few kinds.
        """
        line = self.line
        if not surely(line.even):
            return slice(None), slice(None)
        # Far from the ends of its stretch, only the knots around a sample matter.
        ends = np.minimum([line.entries - line.first, line.last - line.entries], 2 * WIDEST)
        starts = np.flatnonzero(np.diff(line.first + self._cell, prepend=-1))
        lengths = np.diff(self._knots(starts), axis=0)
        cells = np.unique([*lengths, line.first[starts]], axis=1, return_inverse=True)[1].ravel()
        counts = np.diff(starts, append=line.size)
        within, cells = line.entries - starts.repeat(counts), cells.repeat(counts)
        sizes = line.size, line.size, 2 * WIDEST + 1, 2 * WIDEST + 1
        return np.unique(np.ravel_multi_index([cells, within, *ends], sizes), True, True)[1:]

    def _knots(self, samples: NumArray | slice) -> NumArray:
        line, cells = self.line, self._cells[samples]
        offsets = np.arange(-self.degree, self.degree + 2)
        turns = (self._cell[samples] + offsets[:, None]).clip(0, cells)
        places = line.first[samples] + turns * self._steps[samples] // cells
        return namespace(line.times).minimum(places, line.last[samples])


def _raised(same: NumArray, following: NumArray) -> NumArray:
    """Each function of one degree gives a share to two neighbours of the next."""
    return namespace(same).concatenate([same[:1], same[1:] + following[:-1], following[-1:]])
