"""Factorisations of small matrices. Every lane takes the same steps, and none affects another.

Sums of squares are not rescaled as LAPACK's are, so entries must lie within about 1e±150.
"""

from collections.abc import Callable, Iterator
from typing import Any

from jid.runtime.arrays import EPS
from jid.runtime.vector.arrays import Buffer, Kind, Lazy
from jid.runtime.vector.code import BOOL, FLOAT, INT, Code, Untranslatable, Variable, where
from jid.runtime.vector.reductions import insertion_sort

# Past this many columns, LAPACK on one matrix at a time is faster.
_WIDEST = 128
# Columns are worked on this many at a time, so that their sums overlap.
_TILE = 4
_NEGLIGIBLE_SQUARE = 1e-290
_MOST_SWEEPS = 40


def _working(x: Lazy, varying: bool, shape: tuple[int, ...] | None = None) -> Buffer:
    """A copy to write in, with columns of zeros that fill the last tile."""
    rows, columns = shape or x.shape
    if x.kind.dtype != FLOAT or len(x.shape) != 2 or min(x.shape) > _WIDEST:
        raise Untranslatable(f"a factorisation of shape {x.shape}")
    work = Buffer(x.code, Kind((rows, columns + _TILE - 1), FLOAT, varying))
    for row in x.code.range(0, rows):
        for column in x.code.range(0, columns):
            work[row, column] = x[row, column]
        for column in range(columns, columns + _TILE - 1):
            work[row, column] = 0.0
    return work


def _tiles(code: Code, start: Any, stop: int) -> Iterator[list[Any]]:
    for first in code.range(start, stop, _TILE):
        yield [first + k for k in range(_TILE)]


def _sums(work: Buffer, start: Any, stop: Any, terms: Any, count: int) -> Any:
    totals = [Variable(work.code, 0.0, FLOAT, work.kind.varying) for _ in range(count)]
    for step in work.code.range(start, stop):
        for total, term in zip(totals, terms(step), strict=True):
            total.value += term
    return [total.value for total in totals]


def _reflector(work: Buffer, place: Callable[[Any], Any], start: Any, stop: int) -> Any:
    """Householder's τ for the entries from `start` on, which become β and the rest of v."""
    (square,) = _sums(work, start + 1, stop, lambda k: [(x := work[place(k)]) * x], 1)
    head, needed = work[place(start)], ~(square <= _NEGLIGIBLE_SQUARE)
    length = -(head * head + square).intrinsic("sqrt").intrinsic("copysign", head)
    scale = where(needed, 1.0 / (head - length), 0.0)
    for step in work.code.range(start + 1, stop):
        work[place(step)] *= scale
    work[place(start)] = where(needed, length, head)
    return where(needed, (length - head) / length, 0.0)


def _reflect(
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

    totals = _sums(work, start + 1, stop, products, _TILE)
    shares = [tau * (total + work[place(start, c)]) for total, c in zip(totals, tile, strict=True)]
    for own, share in zip(tile, shares, strict=True):
        work[place(start, own)] -= share
    for step in work.code.range(start + 1, stop):
        entry = vector(step)
        for own, share in zip(tile, shares, strict=True):
            work[place(step, own)] -= share * entry


def _upright(row: Any, column: Any) -> tuple[Any, Any]:
    return row, column


def _eliminate(work: Buffer, pivot: Any, rows: int, columns: int) -> Any:
    """Clear one column below the diagonal, and return its τ."""
    tau = _reflector(work, lambda row: (row, pivot), pivot, rows)
    for tile in _tiles(work.code, pivot + 1, columns):
        _reflect(work, lambda row: work[row, pivot], tau, pivot, rows, _upright, tile)
    return tau


def geqrf(code: Code, outs: list[Kind], x: Lazy) -> list[Lazy]:
    work = _working(x, x.kind.varying)
    taus = Buffer(code, Kind((min(x.shape),), FLOAT, x.kind.varying))
    for pivot in code.range(0, min(x.shape)):
        taus[pivot] = _eliminate(work, pivot, *x.shape)
    return [work.moved(x.shape, _upright), taus]


def qr(code: Code, outs: list[Kind], x: Lazy, *, pivoting: bool, **_: Any) -> list[Lazy]:
    if pivoting:
        raise Untranslatable("a QR with pivots")
    (packed, taus), (rows, columns) = geqrf(code, outs, x), outs[0].shape
    unit = Lazy(code, outs[0], lambda i, j: where(i == j, 1.0, 0.0))
    basis = _working(unit, x.kind.varying)
    for back in code.range(0, min(x.shape)):
        pivot = min(x.shape) - 1 - back
        for tile in _tiles(code, pivot, columns):
            _reflect(
                basis, lambda i, j=pivot: packed[i, j], taus[pivot], pivot, rows, _upright, tile
            )
    zero = code.constant(0.0, FLOAT)
    upper = Lazy(code, outs[1], lambda i, j: where(i <= j, packed[i, j], zero), 1)
    return [basis.moved(outs[0].shape, _upright), upper]


def _transposed(x: Lazy, wanted: bool = True) -> Lazy:
    return x.moved(x.shape[::-1], lambda i, j: (j, i)) if wanted else x


def triangular_solve(code: Code, out: Kind, a: Lazy, b: Lazy, **params: Any) -> Lazy:
    if len(a.shape) != 2:
        raise Untranslatable("a batch of triangular systems")
    right = not params["left_side"]
    flipped = params["transpose_a"] != right
    a, b = _transposed(a.cheap(), flipped), _transposed(b, right)
    work, size = _working(b, out.varying), a.shape[0]

    def order(step: Any) -> Any:
        return step if params["lower"] != flipped else size - 1 - step

    for tile in _tiles(code, 0, b.shape[1]):
        for step in code.range(0, size):
            row = order(step)

            def products(k: Any, row: Any = row, tile: Any = tile) -> list[Any]:
                entry = a[row, order(k)]
                return [entry * work[order(k), own] for own in tile]

            for own, total in zip(tile, _sums(work, 0, step, products, _TILE), strict=True):
                rest = work[row, own] - total
                work[row, own] = rest if params["unit_diagonal"] else rest / a[row, row]
    return _transposed(work.moved(b.shape, _upright), right)


def lu(code: Code, outs: list[Kind], x: Lazy) -> list[Lazy]:
    """With partial pivoting. Rows change places by selection, which needs no address per lane."""
    varying, work = x.kind.varying, _working(x, x.kind.varying)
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
    return [work.moved(x.shape, _upright), pivots, order]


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


def svd(code: Code, outs: list[Any], x: Lazy, **params: Any) -> list[Any]:
    """Hestenes' method: pairs of rows are rotated until all are orthogonal.

    With the identity beside them, the columns of a matrix give its right vectors. The left ones
    would be wrong at a zero singular value, so a function that needs them is left to XLA.
    """
    size, varying, vectors = x.shape[-1], x.kind.varying, params["compute_uv"]
    if x.shape != (size, size) or params["subset_by_index"]:
        raise Untranslatable("this kind of SVD")
    width = size * (1 + vectors)
    work = _working(_transposed(x, vectors), varying)
    turns = (
        _working(Lazy(code, x.kind, lambda i, j: where(i == j, 1.0, 0.0)), varying)
        if width > size
        else None
    )
    moved, sweeps = Variable(code, False, BOOL, varying), Variable(code, 0, INT, False)
    with code.repeat() as require:
        moved.value = False
        for first in code.range(0, size - 1):
            for second in code.range(first + 1, size):
                moved.value |= _rotate([work, *filter(None, [turns])], first, second, size)
        sweeps.value += 1
        require(moved.value & (sweeps.value < _MOST_SWEEPS))
    lengths, order = (
        Buffer(code, Kind((size,), FLOAT, varying)),
        Buffer(code, Kind((size,), INT, varying)),
    )
    for row in code.range(0, size):
        (square,) = _sums(work, 0, size, lambda k, row=row: [(y := work[row, k]) * y], 1)
        lengths[row], order[row] = -square.intrinsic("sqrt"), row
    insertion_sort(code, size, lambda step: [(lengths, step), (order, step)])
    values = Lazy(code, lengths.kind, lambda k: -lengths[k], 1)
    if turns is None:
        return [values]
    return [values, None, Lazy(code, x.kind, lambda i, j: turns[order[i], j], 4)]


def _rotate(arrays: list[Buffer], first: Any, second: Any, size: int) -> Any:
    """Make two rows of the first array orthogonal, and return whether they were not."""
    work = arrays[0]

    def products(step: Any) -> list[Any]:
        one, other = work[first, step], work[second, step]
        return [one * one, other * other, one * other]

    a, b, c = _sums(work, 0, size, products, 3)
    skewed = (c * c > size * EPS**2 * a * b) & (a * b > _NEGLIGIBLE_SQUARE)
    with work.code.when(skewed):
        gap = b - a
        root = (gap * gap + 4.0 * c * c).intrinsic("sqrt").intrinsic("copysign", gap)
        tangent = where(skewed, 2.0 * c / (gap + root), 0.0)
        cosine = 1.0 / (1.0 + tangent * tangent).intrinsic("sqrt")
        sine = cosine * tangent
        for step in work.code.range(0, size):
            for array in arrays:
                one, other = array[first, step], array[second, step]
                array[first, step] = cosine * one - sine * other
                array[second, step] = sine * one + cosine * other
    return skewed


RULES: dict[str, Callable[..., Any]] = {
    rule.__name__: rule for rule in (geqrf, qr, triangular_solve, lu, lu_pivots_to_permutation, svd)
}
