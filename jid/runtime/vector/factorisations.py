"""Factorisations of small matrices. Every lane takes the same steps, and none affects another."""

import functools
import math
import operator

from jid.runtime.vector.arrays import Kind, Lazy, Rule
from jid.runtime.vector.code import Code
from jid.runtime.vector.loops import Loops, Writable, batched, converted
from jid.runtime.vector.reflections import Reflections, require_small, transposed
from jid.runtime.vector.scalars import (
    BOOL,
    FLOAT,
    INT,
    Place,
    Scalar,
    Untranslatable,
    Variable,
    where,
)
from jid.runtime.vector.sorting import exchange
from jid.runtime.vector.tiles import overlapping

# Substitution takes this many columns at a time, so that their sums overlap.
_TILE = 4
# With no more rows or columns than this, it is not worth looking for zeros.
_FEW = 20


@batched(2)
def geqrf(code: Code, outs: list[Kind], x: Lazy) -> list[Lazy]:
    found = Reflections(x)
    return [converted(array, x.kind.dtype) for array in (found.packed, found.taus)]


@batched(2)
def qr(
    code: Code,
    outs: list[Kind],
    x: Lazy,
    *,
    pivoting: bool,
    full_matrices: bool,
    use_magma: bool | None = None,
) -> list[Lazy]:
    """The shapes of the results say whether they are full, and MAGMA is for a GPU."""
    if pivoting:
        raise Untranslatable("a QR with pivots")
    found, zero = Reflections(x), code.constant(0.0, FLOAT)
    packed, kind = found.packed, outs[1]._replace(dtype=FLOAT)
    upper = Lazy(code, kind, lambda i, j: where(i <= j, packed[i, j], zero), 1)
    return [converted(array, x.kind.dtype) for array in (found.basis(outs[0].shape[1]), upper)]


@batched(2)
def triangular_solve(
    code: Code,
    out: Kind,
    a: Lazy,
    b: Lazy,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Lazy:
    """By substitution, for a tile of columns at a time. A real matrix is its own conjugate."""
    require_small(a)
    flipped = transpose_a == left_side
    a, b = transposed(a.cheap(), flipped), transposed(b, not left_side)
    size, columns = b.shape
    loops = Loops(code, size * size * columns // 2)
    solved = loops.array(out._replace(shape=b.shape))
    reciprocals = loops.array(a.kind._replace(shape=(size,)))
    if not unit_diagonal:
        for row in loops.range(0, size):
            reciprocals[row] = 1.0 / a[row, row]

    def order(step: Place) -> Place:
        return step if lower != flipped else size - 1 - step

    def is_regular() -> Scalar:
        """Whether zero times any entry or reciprocal is zero, in every lane."""
        total = Variable(code, 0.0, out.dtype, a.kind.varying)
        for step in code.range(0, size):
            total.value += 0.0 if unit_diagonal else reciprocals[step]
            for earlier in code.range(0, step):
                total.value += a[order(step), order(earlier)]
        return ~(~(abs(total.value) < math.inf)).any()

    def zeros_ahead(tile: list[Place], regular: Scalar) -> Scalar:
        """They stay zeros, which saves two thirds of the work if `b` is a triangle too."""
        count = Variable(code, 0, INT, False)
        with code.repeat() as require:
            require(regular & (count.value < size))
            nonzero = (b[order(count.value), column] != 0 for column in tile)
            require(~functools.reduce(operator.or_, nonzero).any())
            count.value += 1
        return count.value

    regular = is_regular() if min(b.shape) > _FEW else None
    for tile in overlapping(loops, columns, 1 if loops.written_out else min(columns, _TILE)):
        first = 0 if regular is None else zeros_ahead(tile, regular)
        for step in loops.range(0, size):
            row = order(step)
            rests = [loops.variable(b[row, column], out) for column in tile]
            for earlier in map(order, loops.range(first, step)):
                entry = a[row, earlier]
                for column, rest in zip(tile, rests, strict=True):
                    rest.value -= entry * solved[earlier, column]
            for column, rest in zip(tile, rests, strict=True):
                solved[row, column] = rest.value if unit_diagonal else rest.value * reciprocals[row]
    return transposed(loops.finished(solved), not left_side)


@batched(2)
def cholesky(code: Code, out: Kind, x: Lazy) -> Lazy:
    """From the lower triangle. As in XLA, all is NaN unless the matrix is positive definite."""
    require_small(x)
    size = x.shape[0]
    loops = Loops(code, size**3 // 3)
    work, failed = loops.copy(x, out), loops.variable(False, out._replace(dtype=BOOL))
    for step in loops.range(0, size):
        failed.value |= work[step, step] <= 0
        work[step, step] = work[step, step].intrinsic("sqrt")
        reciprocal = 1.0 / work[step, step]
        for row in loops.range(step + 1, size):
            factor = work[row, step] = work[row, step] * reciprocal
            for column in loops.range(step + 1, row + 1):
                work[row, column] -= factor * work[column, step]
    for index in loops.indices(out.shape):
        work[index] = where(failed.value, math.nan, work[index])
    return loops.finished(work)


@batched(2)
def lu(code: Code, outs: list[Kind], x: Lazy) -> list[Lazy]:
    """With partial pivoting. Rows change places by selection, which needs no address per lane."""
    require_small(x)
    (rows, columns), steps = x.shape, min(x.shape)
    loops = Loops(code, rows * columns * steps // 2)
    work, (pivots, order) = loops.copy(x, outs[0]), (_counting(loops, out) for out in outs[1:])

    def pivot(step: Place) -> None:
        best = loops.variable(abs(work[step, step]), outs[0])
        found = loops.variable(step, outs[0]._replace(dtype=INT))
        for row in loops.range(step + 1, rows):
            better = abs(work[row, step]) > best.value
            best.value = where(better, abs(work[row, step]), best.value)
            found.value = where(better, row, found.value)
        pivots[step] = found.value.astype(outs[1].dtype)
        for row in loops.range(step + 1, rows):
            swap = found.value == row
            exchange(swap, order, step, row)
            for column in loops.range(0, columns):
                exchange(swap, work, (step, column), (row, column))

    for step in loops.range(0, min(steps, rows - 1)):
        # A mass matrix seldom needs a pivot, and the search would hold up all that follows.
        larger = loops.variable(False, outs[0]._replace(dtype=BOOL))
        for row in loops.range(step + 1, rows):
            larger.value |= abs(work[row, step]) > abs(work[step, step])
        with loops.when(larger.value, [work, pivots, order]):
            pivot(step)
        head = work[step, step]
        reciprocal = where(head == 0, 1.0, 1.0 / head)
        for row in loops.range(step + 1, rows):
            factor = work[row, step] = work[row, step] * reciprocal
            for column in loops.range(step + 1, columns):
                work[row, column] -= factor * work[step, column]
    return list(map(loops.finished, (work, pivots, order)))


def _counting(loops: Loops, kind: Kind) -> Writable:
    return loops.copy(Lazy(loops.code, kind, lambda k: loops.code.alike([k], INT)[0]), kind)


@batched(1)
def lu_pivots_to_permutation(code: Code, out: Kind, pivots: Lazy, *, permutation_size: int) -> Lazy:
    loops = Loops(code, 2 * permutation_size**2)
    order = _counting(loops, out)
    for step in loops.range(0, pivots.shape[0]):
        pivot = pivots[step].astype(INT)
        for row in loops.range(0, permutation_size):
            exchange(pivot == row, order, step, row)
    return loops.finished(order)


RULES: dict[str, Rule] = {
    rule.__name__: rule
    for rule in (geqrf, qr, triangular_solve, cholesky, lu, lu_pivots_to_permutation)
}
