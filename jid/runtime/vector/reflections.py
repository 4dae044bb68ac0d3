"""Householder's reflections, at any scale, and the QR that they make."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jid.runtime.vector.arrays import Buffer, Kind, Lazy
from jid.runtime.vector.elementary import maximum
from jid.runtime.vector.scalars import (
    BOOL,
    FLOAT,
    INT,
    Index,
    Operand,
    Place,
    Scalar,
    Untranslatable,
    Variable,
    where,
)
from jid.runtime.vector.tiles import registers

# Past this many columns, LAPACK on one matrix at a time is faster.
_WIDEST = 128
# So many reflections are applied together, to so many rows at a time.
_PANEL, _STRETCH = 4, 64
# A sum of squares between these has lost nothing to underflow or overflow.
LEAST_SQUARE, _LARGEST_SQUARE = 1e-290, 1e290
# XLA reads a smaller number as zero.
TINY = float(np.finfo(float).tiny)


def transposed(x: Lazy, wanted: bool = True) -> Lazy:
    return x.moved(x.shape[::-1], lambda i, j: (j, i)) if wanted else x


def require_small(x: Lazy) -> None:
    if x.kind.dtype.kind != "f" or min(x.shape) > _WIDEST:
        raise Untranslatable(f"a factorisation of {x.kind.dtype} in the shape {x.shape}")


def sums(
    work: Buffer, start: Place, stop: Place, terms: Callable[[Place], list[Scalar]], count: int
) -> list[Scalar]:
    totals = [Variable(work.code, 0.0, FLOAT, work.kind.varying) for _ in range(count)]
    for step in work.code.range(start, stop):
        for total, term in zip(totals, terms(step), strict=True):
            total.value += term
    return [total.value for total in totals]


def sum_of_squares(work: Buffer, line: Index, start: Place, stop: Place) -> Scalar:
    return sums(work, start, stop, lambda k: [(x := work[*line, k]) * x], 1)[0]


def reflector(work: Buffer, line: Index, start: Place, stop: Place) -> Scalar:
    """Householder's τ for a `line`'s entries from `start` on, which become β and the rest of v."""
    code, head = work.code, work[*line, start]
    square = sum_of_squares(work, line, start + 1, stop)
    total = head * head + square
    size = Variable(code, total.intrinsic("sqrt"), FLOAT, work.kind.varying)
    nonzero = Variable(code, True, BOOL, work.kind.varying)
    with code.when(unsafe := (square < LEAST_SQUARE) | (total > _LARGEST_SQUARE)):
        peak = Variable(code, 0.0, FLOAT, work.kind.varying)
        for step in code.range(start + 1, stop):
            peak.value = maximum(abs(work[*line, step]), peak.value)
        nonzero.value = ~(peak.value < TINY)
        with code.when(unsafe & nonzero.value):
            unit = maximum(abs(head), peak.value)
            (square,) = sums(work, start, stop, lambda k: [(x := work[*line, k] / unit) * x], 1)
            size.value = where(unsafe, unit * square.intrinsic("sqrt"), size.value)
    length, needed = -size.value.intrinsic("copysign", head), nonzero.value
    scale = where(needed, 1.0 / (head - length), 0.0)
    for step in work.code.range(start + 1, stop):
        work[*line, step] *= scale
    work[*line, start] = where(needed, length, head)
    return where(needed, (length - head) / length, 0.0)


class Reflections:
    """Householder's QR, by panels of columns. `packed` holds R, and the vectors below it."""

    def __init__(self, x: Lazy) -> None:
        self.code, self.shape, self.steps = x.code, x.shape, min(x.shape)
        self._work = _by_columns(x, x.kind.varying)
        self._taus = Buffer(x.code, self._work.kind._replace(shape=(self.steps + _PANEL,)))
        for first in self.code.range(0, self.steps, _PANEL):
            stop = self._end_of_panel(first)
            for k in self.code.range(0, _PANEL):
                assert isinstance(k, Scalar)
                self._taus[first + k] = reflector(self._work, (first + k,), first + k, stop)
                for count in range(1, _PANEL):
                    with self.code.when(k == _PANEL - 1 - count):
                        self._reflect_next(first + k, count, stop)
            if x.shape[1] > _PANEL:
                self._apply(first, stop, self._work, first + _PANEL, x.shape[1], range(_PANEL))

    @property
    def packed(self) -> Lazy:
        return self._work.moved(self.shape, lambda row, column: (column, row))

    @property
    def taus(self) -> Lazy:
        return self._taus.moved((self.steps,), lambda step: (step,))

    def basis(self, columns: int) -> Lazy:
        """The first `columns` of Q."""
        code, kind = self.code, self._work.kind._replace(shape=(self.shape[0], columns))
        unit = Lazy(code, kind, lambda i, j: code.alike([where(i == j, 1.0, 0.0)], FLOAT)[0])
        basis = _by_columns(unit, kind.varying)
        for back in code.range(0, self.steps, _PANEL):
            first = (self.steps - 1) // _PANEL * _PANEL - back
            order = range(_PANEL)[::-1]
            self._apply(first, self._end_of_panel(first), basis, first, columns, order)
        return basis.moved(kind.shape, lambda row, column: (column, row))

    def _end_of_panel(self, first: Place) -> Scalar:
        """Rows of zeros at its foot take no part, which saves the work on a ridge."""
        stop = Variable(self.code, self.shape[0], INT, False)
        with self.code.repeat() as require:
            require(stop.value > first + _PANEL)
            nonzero = (self._work[first + k, stop.value - 1] != 0 for k in range(_PANEL))
            require(~functools.reduce(operator.or_, nonzero).any())
            stop.value -= 1
        return stop.value

    def _reflect_next(self, pivot: Place, count: int, stop: Place) -> None:
        """Apply one reflection to the `count` columns after it in its panel."""
        work, tau, later = self._work, self._taus[pivot], [pivot + k + 1 for k in range(count)]

        def products(row: Place) -> list[Scalar]:
            entry = work[pivot, row]
            return [entry * work[column, row] for column in later]

        totals = zip(later, sums(work, pivot + 1, stop, products, len(later)), strict=True)
        shares = [(column, tau * (total + work[column, pivot])) for column, total in totals]
        for column, share in shares:
            work[column, pivot] -= share
        for row in self.code.range(pivot + 1, stop):
            entry = work[pivot, row]
            for column, share in shares:
                work[column, row] -= share * entry

    def _apply(
        self,
        first: Place,
        stop: Place,
        target: Buffer,
        start: Place,
        end: int,
        order: Sequence[int],
    ) -> None:
        """Reflect the columns from `start` to `end` by a whole panel, in this `order`.

        An entry is then written once for all of those reflections.
        """
        code, below = self.code, first + _PANEL
        count, per_vector = registers()
        width = min(count // (2 * _PANEL * per_vector), _PANEL)

        def vectors(row: Place) -> list[Scalar]:
            return [self._work[first + k, row] for k in range(_PANEL)]

        def tops(row: int) -> list[Operand]:
            """The vectors' entries in a row of the panel's own triangle, without the zeros."""
            return [*(self._work[first + k, first + row] for k in range(row)), 1.0]

        def crossed(row: Place) -> list[Scalar]:
            return [a * b for a, b in itertools.combinations(vectors(row), 2)]

        pairs = list(itertools.combinations(range(_PANEL), 2))
        overlaps = {}
        products = sums(target, below, stop, crossed, len(pairs))
        for (j, k), product in zip(pairs, products, strict=True):
            terms = (entries[j] * entries[k] for entries in map(tops, range(k, _PANEL)))
            overlaps[j, k] = overlaps[k, j] = sum(terms, product)

        def blocks() -> Iterator[tuple[list[Place], Place, Place]]:
            """A tile of columns and a stretch of rows, whose vectors stay in the cache."""
            for top in code.range(below, stop, _STRETCH):
                bottom = where(top + _STRETCH < stop, top + _STRETCH, stop)
                for left in code.range(start, end, width):
                    yield [left + k for k in range(width)], top, bottom

        shares = Buffer(code, target.kind._replace(shape=(target.shape[0], _PANEL)))
        for column in code.range(start, target.shape[0]):
            heads = [target[column, first + row] for row in range(_PANEL)]
            for k in range(_PANEL):
                terms = (tops(row)[k] * heads[row] for row in range(k + 1, _PANEL))
                shares[column, k] = sum(terms, heads[k])
        for tile, top, bottom in blocks():
            places = list(itertools.product(tile, range(_PANEL)))
            totals = [Variable(code, shares[place], FLOAT, shares.kind.varying) for place in places]
            for row in code.range(top, bottom):
                factors = itertools.product([target[column, row] for column in tile], vectors(row))
                for total, (entry, weight) in zip(totals, factors, strict=True):
                    total.value += entry * weight
            for place, total in zip(places, totals, strict=True):
                shares[place] = total.value
        for column in code.range(start, end):
            share: dict[int, Scalar] = {}
            for k in order:
                earlier = (-overlaps[j, k] * found for j, found in share.items())
                share[k] = shares[column, k] = self._taus[first + k] * sum(
                    earlier, shares[column, k]
                )
            for row in range(_PANEL):
                _subtract(
                    target, (column, first + row), tops(row), [share[k] for k in range(row + 1)]
                )
        for tile, top, bottom in blocks():
            held = [[shares[column, k] for k in range(_PANEL)] for column in tile]
            for row in code.range(top, bottom):
                weights = vectors(row)
                for column, amounts in zip(tile, held, strict=True):
                    _subtract(target, (column, row), weights, amounts)


def _subtract(
    target: Buffer, place: Index, weights: Sequence[Operand], shares: list[Scalar]
) -> None:
    target[place] = functools.reduce(
        operator.sub, map(operator.mul, weights, shares), target[place]
    )


def _by_columns(x: Lazy, varying: bool) -> Buffer:
    """A transposed copy in doubles to write in, with zeros around it that fill the last tiles."""
    require_small(x)
    (rows, columns), code = x.shape, x.code
    # With an odd length, the columns of a panel fall on different parts of the cache.
    work = Buffer(code, Kind((columns + _PANEL - 1, rows + _PANEL - 1 | 1), FLOAT, varying))
    for row in code.range(0, rows):
        for column in code.range(0, columns):
            work[column, row] = x[row, column].astype(FLOAT)
        for column in range(columns, work.shape[0]):
            work[column, row] = 0.0
    for column, row in code.indices((work.shape[0], _PANEL - 1)):
        work[column, rows + row] = 0.0
    return work
