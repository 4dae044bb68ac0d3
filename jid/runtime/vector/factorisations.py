"""Factorisations of small matrices. Every lane takes the same steps, and none affects another."""

from collections.abc import Callable
from typing import Any

from jid.runtime.vector.arrays import Buffer, Kind, Lazy
from jid.runtime.vector.code import FLOAT, INT, Code, Untranslatable, Variable, where
from jid.runtime.vector.reflections import (
    TILE,
    eliminate_panel,
    reflect,
    sums,
    tiles,
    transposed,
    upright,
    working,
)


def geqrf(code: Code, outs: list[Kind], x: Lazy) -> list[Lazy]:
    work = working(x, x.kind.varying)
    taus = Buffer(code, Kind((min(x.shape) + TILE - 1,), FLOAT, x.kind.varying))
    for panel in tiles(code, 0, min(x.shape)):
        for pivot, tau in zip(panel, eliminate_panel(work, panel, x.shape), strict=True):
            taus[pivot] = tau
    return [work.moved(x.shape, upright), taus.moved((min(x.shape),), lambda k: (k,))]


def qr(code: Code, outs: list[Kind], x: Lazy, *, pivoting: bool, **_: Any) -> list[Lazy]:
    if pivoting:
        raise Untranslatable("a QR with pivots")
    (packed, taus), (rows, columns) = geqrf(code, outs, x), outs[0].shape
    unit = Lazy(code, outs[0], lambda i, j: where(i == j, 1.0, 0.0))
    basis = working(unit, x.kind.varying)
    for back in code.range(0, min(x.shape)):
        pivot = min(x.shape) - 1 - back
        for tile in tiles(code, pivot, columns):
            reflect(basis, lambda i, j=pivot: packed[i, j], taus[pivot], pivot, rows, upright, tile)
    zero = code.constant(0.0, FLOAT)
    upper = Lazy(code, outs[1], lambda i, j: where(i <= j, packed[i, j], zero), 1)
    return [basis.moved(outs[0].shape, upright), upper]


def triangular_solve(code: Code, out: Kind, a: Lazy, b: Lazy, **params: Any) -> Lazy:
    if len(a.shape) != 2:
        raise Untranslatable("a batch of triangular systems")
    right = not params["left_side"]
    flipped = params["transpose_a"] != right
    a, b = transposed(a.cheap(), flipped), transposed(b, right)
    work, size = working(b, out.varying), a.shape[0]

    def order(step: Any) -> Any:
        return step if params["lower"] != flipped else size - 1 - step

    for tile in tiles(code, 0, b.shape[1]):
        for step in code.range(0, size):
            row = order(step)

            def products(k: Any, row: Any = row, tile: Any = tile) -> list[Any]:
                entry = a[row, order(k)]
                return [entry * work[order(k), own] for own in tile]

            for own, total in zip(tile, sums(work, 0, step, products, TILE), strict=True):
                rest = work[row, own] - total
                work[row, own] = rest if params["unit_diagonal"] else rest / a[row, row]
    return transposed(work.moved(b.shape, upright), right)


def lu(code: Code, outs: list[Kind], x: Lazy) -> list[Lazy]:
    """With partial pivoting. Rows change places by selection, which needs no address per lane."""
    varying, work = x.kind.varying, working(x, x.kind.varying)
    (rows, columns), (pivots, order) = x.shape, (Buffer(code, out) for out in outs[1:])
    for row in code.range(0, rows):
        order[row] = code.alike([row], INT)[0].astype(outs[2].dtype)
    for step in code.range(0, min(x.shape)):
        best = Variable(code, abs(work[step, step]), FLOAT, varying)
        found = Variable(code, step, INT, varying)
        for row in code.range(step + 1, rows):
            better = abs(work[row, step]) > best.value
            best.value = where(better, abs(work[row, step]), best.value)
            found.value = where(better, row, found.value)
        pivots[step] = found.value.astype(outs[1].dtype)
        for row in code.range(step + 1, rows):
            swap = found.value == row
            _exchange(swap, order, step, row)
            for column in code.range(0, columns):
                _exchange(swap, work, (step, column), (row, column))
        for row in code.range(step + 1, rows):
            head = work[step, step]
            factor = work[row, step] = work[row, step] / where(head == 0, 1.0, head)
            for column in code.range(step + 1, columns):
                work[row, column] -= factor * work[step, column]
    return [work.moved(x.shape, upright), pivots, order]


def _exchange(swap: Any, array: Buffer, one: Any, other: Any) -> None:
    first, second = array[one], array[other]
    array[one], array[other] = where(swap, second, first), where(swap, first, second)


def lu_pivots_to_permutation(code: Code, out: Kind, pivots: Lazy, **_: Any) -> Lazy:
    if len(out.shape) != 1:
        raise Untranslatable("a batch of permutations")
    order = Buffer(code, out)
    for row in code.range(0, out.size):
        order[row] = code.alike([row], INT)[0].astype(out.dtype)
    for step in code.range(0, pivots.shape[0]):
        for row in code.range(step + 1, out.size):
            _exchange(pivots[step].astype(INT) == row, order, step, row)
    return order


RULES: dict[str, Callable[..., Any]] = {
    rule.__name__: rule for rule in (geqrf, qr, triangular_solve, lu, lu_pivots_to_permutation)
}
