"""Singular values and right vectors of small matrices, by the same steps in every lane."""

import math
from collections.abc import Callable
from typing import Any

from jid.runtime.arrays import EPS
from jid.runtime.vector.arrays import Buffer, Kind, Lazy
from jid.runtime.vector.code import BOOL, FLOAT, INT, Code, Scalar, Untranslatable, Variable, where
from jid.runtime.vector.elementary import maximum
from jid.runtime.vector.loops import Loops, batched, converted
from jid.runtime.vector.reflections import (
    LEAST_SQUARE,
    TILE,
    TINY,
    eliminate,
    require_small,
    sums,
    tiles,
    transposed,
    working,
)
from jid.runtime.vector.sorting import merge_sort

_MOST_SWEEPS = 40
# Squares of singular values are sought from this share of their sum up, in so many halvings.
_LEAST_SHARE, _HALVINGS = 1e-150, 57
_LEAST_PIVOT = 1e-200


@batched(2)
def svd(
    code: Code,
    outs: list[Kind],
    x: Lazy,
    *,
    full_matrices: bool,
    compute_uv: bool,
    subset_by_index: tuple[int, int] | None,
    algorithm: Any = None,
) -> list[Lazy | None]:
    """The left vectors would be wrong at a zero value, so what needs them is left to XLA.

    Every `algorithm` gives the same but for the vectors' signs, and `full_matrices` changes only
    the left vectors of a matrix that is not wide.
    """
    require_small(x)
    wide = x.shape[0] < x.shape[1]
    if subset_by_index or (wide and compute_uv):
        raise Untranslatable("this kind of SVD")
    x = transposed(converted(x, FLOAT).cheap(), wide)
    # In units of the largest entry, no square overflows.
    unit = _largest(x)
    scale, finite = 1.0 / unit, unit < math.inf
    scaled = Lazy(code, x.kind, lambda *i: where(finite, x[i] * scale, 0.0), 2)

    def restored(array: Lazy, factor: Any) -> Lazy:
        factor = where(finite, factor, math.nan)
        product = Lazy(code, array.kind, lambda *i: array[i] * factor, array.cost + 1)
        return converted(product, outs[0].dtype)

    if not compute_uv:
        return [restored(_values(code, scaled), unit)]
    values, vectors = _with_vectors(code, scaled)
    return [restored(values, unit), None, restored(vectors, 1.0)]


def _largest(x: Lazy) -> Scalar:
    """The size of the largest entry, rounded down to a power of two. NaN counts as infinite."""
    peak = Variable(x.code, TINY, FLOAT, x.kind.varying)
    for index in x.code.indices(x.shape):
        peak.value = maximum(abs(x[index]), peak.value)
    return (peak.value.bits(INT) & (0x7FF << 52)).bits(FLOAT)


def _values(code: Code, x: Lazy) -> Lazy:
    """Bisection on the bidiagonal form, whose count of smaller values takes one pass."""
    size, varying, work = x.shape[1], x.kind.varying, working(x, x.kind.varying)
    for step in code.range(0, size):
        eliminate(work, step, step, x.shape)
        eliminate(work, step + 1, step, x.shape[::-1], lambda column, row: (row, column))
    squares = Buffer(code, Kind((size, 2), FLOAT, varying))

    def in_row(row: Any) -> list[Any]:
        return [(entry := work[row, row + k]) * entry for k in (0, 1)]

    first, second = sums(work, 0, size, in_row, 2)
    total = first + second
    for row in code.range(0, size):
        for k, square in enumerate(in_row(row)):
            squares[row, k] = square / where(total == 0, 1.0, total)
    values = Buffer(code, Kind((size + TILE - 1,), FLOAT, varying))
    for tile in tiles(code, 0, size):
        lows, highs = (
            [Variable(code, end, FLOAT, varying) for _ in tile] for end in (_LEAST_SHARE, 2.0)
        )
        for _ in code.range(0, _HALVINGS):
            middles = [
                (a.value * b.value).intrinsic("sqrt") for a, b in zip(lows, highs, strict=True)
            ]
            counts = _counts_above(squares, middles)
            for place, low, high, middle, count in zip(
                tile, lows, highs, middles, counts, strict=True
            ):
                low.value = where(count > place, middle, low.value)
                high.value = where(count > place, high.value, middle)
        for place, low in zip(tile, lows, strict=True):
            values[place] = (total * where(low.value > _LEAST_SHARE, low.value, 0.0)).intrinsic(
                "sqrt"
            )
    return values.moved((size,), lambda place: (place,))


def _counts_above(squares: Buffer, levels: list[Any]) -> list[Any]:
    """How many eigenvalues of BᵀB pass each level: the positive pivots of BᵀB less that level."""
    code, varying = squares.code, squares.kind.varying
    shifts = [Variable(code, -level, FLOAT, varying) for level in levels]
    counts = [Variable(code, 0, INT, varying) for _ in levels]
    for row in code.range(0, squares.shape[0]):
        diagonal, beside = squares[row, 0], squares[row, 1]
        for level, shift, count in zip(levels, shifts, counts, strict=True):
            # The levels dwarf this nudge, which only keeps a pivot from being exactly zero.
            pivot = diagonal + shift.value - _LEAST_PIVOT
            count.value = where(pivot > 0, count.value + 1, count.value)
            shift.value = shift.value / pivot * beside - level
    return [count.value for count in counts]


def _with_vectors(code: Code, x: Lazy) -> tuple[Lazy, Lazy]:
    """Hestenes' method: pairs of columns, and the identity's, turn until all are orthogonal."""
    (rows, size), varying = x.shape, x.kind.varying
    work = Buffer(code, Kind((size, rows + size), FLOAT, varying))
    for column in code.range(0, size):
        for row in code.range(0, rows):
            work[column, row] = x[row, column]
        for row in code.range(0, size):
            work[column, rows + row] = where(row == column, 1.0, 0.0)
    moved, sweeps = Variable(code, False, BOOL, varying), Variable(code, 0, INT, False)
    with code.repeat() as require:
        moved.value = False
        for first in code.range(0, size - 1):
            for second in code.range(first + 1, size):
                moved.value |= _rotate(work, first, second, rows)
        sweeps.value += 1
        require(moved.value & (sweeps.value < _MOST_SWEEPS))
    loops = Loops(code, 4 * size**2)
    lengths, order = (loops.array(Kind((size,), dtype, varying)) for dtype in (FLOAT, INT))
    for column in loops.range(0, size):
        (square,) = sums(work, 0, rows, lambda k, j=column: [(y := work[j, k]) * y], 1)
        lengths[column], order[column] = -square.intrinsic("sqrt"), column
    merge_sort(loops, size, lambda step: [(lengths, step), (order, step)])
    negated, ranks = loops.finished(lengths), loops.finished(order)
    return (
        Lazy(code, lengths.kind, lambda k: -negated[k], 1),
        Lazy(code, x.kind._replace(shape=(size, size)), lambda i, j: work[ranks[i], rows + j], 4),
    )


def _rotate(work: Buffer, first: Any, second: Any, count: int) -> Any:
    """Make the first `count` entries of two rows orthogonal, and return whether they were not."""

    def products(step: Any) -> list[Any]:
        one, other = work[first, step], work[second, step]
        return [one * one, other * other, one * other]

    a, b, c = sums(work, 0, count, products, 3)
    level = math.sqrt(count) * EPS * a.intrinsic("sqrt") * b.intrinsic("sqrt")
    skewed = (abs(c) > level) & (a > LEAST_SQUARE) & (b > LEAST_SQUARE)
    with work.code.when(skewed):
        scale = 1.0 / (a + b)
        gap, twice = (b - a) * scale, 2.0 * c * scale
        root = (gap * gap + twice * twice).intrinsic("sqrt").intrinsic("copysign", gap)
        tangent = where(skewed, twice / (gap + root), 0.0)
        cosine = 1.0 / (1.0 + tangent * tangent).intrinsic("sqrt")
        sine = cosine * tangent
        for step in work.code.range(0, work.shape[1]):
            one, other = work[first, step], work[second, step]
            work[first, step] = cosine * one - sine * other
            work[second, step] = sine * one + cosine * other
    return skewed


RULES: dict[str, Callable[..., Any]] = {"svd": svd}
