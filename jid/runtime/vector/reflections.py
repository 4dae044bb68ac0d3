"""Householder's reflections on a working copy of a matrix, a tile of columns at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jid.runtime.vector.arrays import Buffer, Kind, Lazy
from jid.runtime.vector.code import BOOL, FLOAT, Code, Untranslatable, Variable, where
from jid.runtime.vector.elementary import maximum

# Past this many columns, LAPACK on one matrix at a time is faster.
_WIDEST = 128
# Columns are worked on this many at a time, so that their sums overlap.
TILE = 4
# A sum of squares between these has lost nothing to underflow or overflow.
LEAST_SQUARE, _LARGEST_SQUARE = 1e-290, 1e290
# XLA reads a smaller number as zero.
TINY = float(np.finfo(float).tiny)


def transposed(x: Lazy, wanted: bool = True) -> Lazy:
    return x.moved(x.shape[::-1], lambda i, j: (j, i)) if wanted else x


def require_small(x: Lazy) -> None:
    if x.kind.dtype.kind != "f" or min(x.shape) > _WIDEST:
        raise Untranslatable(f"a factorisation of {x.kind.dtype} in the shape {x.shape}")


def working(x: Lazy, varying: bool) -> Buffer:
    """A copy in doubles to write in, with rows and columns of zeros that fill the last tiles."""
    require_small(x)
    (rows, columns), code = x.shape, x.code
    work = Buffer(code, Kind((rows + TILE - 1, columns + TILE - 1), FLOAT, varying))
    for row in code.range(0, rows):
        for column in code.range(0, columns):
            work[row, column] = x[row, column].astype(FLOAT)
        for column in range(columns, work.shape[1]):
            work[row, column] = 0.0
    for row, column in code.indices((TILE - 1, work.shape[1])):
        work[rows + row, column] = 0.0
    return work


def tiles(code: Code, start: Any, stop: int) -> Iterator[list[Any]]:
    for first in code.range(start, stop, TILE):
        yield [first + k for k in range(TILE)]


def sums(work: Buffer, start: Any, stop: Any, terms: Any, count: int) -> Any:
    totals = [Variable(work.code, 0.0, FLOAT, work.kind.varying) for _ in range(count)]
    for step in work.code.range(start, stop):
        for total, term in zip(totals, terms(step), strict=True):
            total.value += term
    return [total.value for total in totals]


def reflector(work: Buffer, place: Callable[[Any], Any], start: Any, stop: int) -> Any:
    """Householder's τ for the entries from `start` on, which become β and the rest of v."""
    code, head = work.code, work[place(start)]
    (square,) = sums(work, start + 1, stop, lambda k: [(x := work[place(k)]) * x], 1)
    total = head * head + square
    size = Variable(code, total.intrinsic("sqrt"), FLOAT, work.kind.varying)
    nonzero = Variable(code, True, BOOL, work.kind.varying)
    with code.when(unsafe := (square < LEAST_SQUARE) | (total > _LARGEST_SQUARE)):
        peak = Variable(code, 0.0, FLOAT, work.kind.varying)
        for step in code.range(start + 1, stop):
            peak.value = maximum(abs(work[place(step)]), peak.value)
        nonzero.value = ~(peak.value < TINY)
        with code.when(unsafe & nonzero.value):
            unit = maximum(abs(head), peak.value)
            (square,) = sums(work, start, stop, lambda k: [(x := work[place(k)] / unit) * x], 1)
            size.value = where(unsafe, unit * square.intrinsic("sqrt"), size.value)
    length, needed = -size.value.intrinsic("copysign", head), nonzero.value
    scale = where(needed, 1.0 / (head - length), 0.0)
    for step in work.code.range(start + 1, stop):
        work[place(step)] *= scale
    work[place(start)] = where(needed, length, head)
    return where(needed, (length - head) / length, 0.0)


def reflect(
    work: Buffer,
    vector: Any,
    tau: Any,
    start: Any,
    stop: int,
    place: Any,
    tile: Any,
) -> None:
    """Apply I − τvvᵀ to a tile of columns, whose entries are at `place(step, column)`."""

    def products(step: Any) -> list[Any]:
        entry = vector(step)
        return [entry * work[place(step, own)] for own in tile]

    totals = sums(work, start + 1, stop, products, len(tile))
    shares = [tau * (total + work[place(start, c)]) for total, c in zip(totals, tile, strict=True)]
    for own, share in zip(tile, shares, strict=True):
        work[place(start, own)] -= share
    for step in work.code.range(start + 1, stop):
        entry = vector(step)
        for own, share in zip(tile, shares, strict=True):
            work[place(step, own)] -= share * entry


def upright(row: Any, column: Any) -> tuple[Any, Any]:
    return row, column


def eliminate(
    work: Buffer, top: Any, column: Any, shape: tuple[int, ...], place: Any = upright
) -> Any:
    """Clear a column below the row `top`, and return its τ. `place` may turn the matrix over."""
    tau = reflector(work, lambda row: place(row, column), top, shape[0])
    for tile in tiles(work.code, column + 1, shape[1]):
        reflect(work, lambda row: work[place(row, column)], tau, top, shape[0], place, tile)
    return tau


def eliminate_panel(work: Buffer, panel: list[Any], shape: tuple[int, ...]) -> list[Any]:
    """Clear a tile of columns below the diagonal, and return their τ.

    The other columns take all these reflections at once, and so pass through the cache only once.
    """
    code, rows, below, taus = work.code, shape[0], panel[-1] + 1, []
    for k, pivot in enumerate(panel):
        taus.append(reflector(work, functools.partial(upright, column=pivot), pivot, rows))
        if rest := panel[k + 1 :]:
            reflect(work, lambda row, j=pivot: work[row, j], taus[-1], pivot, rows, upright, rest)
    if shape[1] <= TILE:
        return taus
    pairs = list(itertools.combinations(range(TILE), 2))
    grid = list(itertools.product(range(TILE), repeat=2))

    def across(row: Any, tile: list[Any]) -> list[Any]:
        return [work[row, column] for column in tile]

    def totals(tile: list[Any], heads: list[list[Any]], which: list[Any]) -> dict[Any, Any]:
        """Products of the vectors with a tile, whose rows beside the panel are the `heads`."""

        def products(row: Any) -> list[Any]:
            vectors, columns = across(row, panel), across(row, tile)
            return [vectors[k] * columns[c] for k, c in which]

        found = zip(which, sums(work, below, rows, products, len(which)), strict=True)
        return {
            (k, c): sum((tops[i][k] * heads[i][c] for i in range(k, TILE)), total)
            for (k, c), total in found
        }

    tops = [
        [work[row, j] if k < i else code.constant(k == i, FLOAT) for k, j in enumerate(panel)]
        for i, row in enumerate(panel)
    ]
    overlaps = totals(panel, tops, pairs)
    for tile in tiles(code, below, shape[1]):
        shares = totals(tile, [across(row, tile) for row in panel], grid)
        for k, c in grid:
            earlier = (-overlaps[j, k] * shares[j, c] for j in range(k))
            shares[k, c] = taus[k] * sum(earlier, shares[k, c])

        def update(row: Any, vectors: list[Any], tile: Any = tile, shares: Any = shares) -> None:
            for c, column in enumerate(tile):
                moves = (-own * shares[k, c] for k, own in enumerate(vectors))
                work[row, column] = sum(moves, work[row, column])

        for i, row in enumerate(panel):
            update(row, tops[i][: i + 1])
        for row in code.range(below, rows):
            update(row, across(row, panel))
    return taus
