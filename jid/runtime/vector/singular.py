"""Singular values and right vectors of small square matrices, by the same steps in every lane."""

from collections.abc import Callable
from typing import Any

from jid.runtime.arrays import EPS
from jid.runtime.vector.arrays import Buffer, Kind, Lazy
from jid.runtime.vector.code import BOOL, FLOAT, INT, Code, Untranslatable, Variable, where
from jid.runtime.vector.reductions import merge_sort
from jid.runtime.vector.reflections import (
    NEGLIGIBLE_SQUARE,
    TILE,
    eliminate,
    sums,
    tiles,
    transposed,
    working,
)

_MOST_SWEEPS = 40
# Squares of singular values are sought from this share of their sum up, in so many halvings.
_LEAST_SQUARE, _HALVINGS = 1e-44, 54
_LEAST_PIVOT = 1e-150


def svd(code: Code, _: list[Any], x: Lazy, **params: Any) -> list[Any]:
    """The left vectors would be wrong at a zero value, so what needs them is left to XLA."""
    if x.shape != (x.shape[-1],) * 2 or params["subset_by_index"]:
        raise Untranslatable("this kind of SVD")
    return _with_vectors(code, x) if params["compute_uv"] else [_values(code, x)]


def _values(code: Code, x: Lazy) -> Lazy:
    """Bisection on the bidiagonal form, whose count of smaller values takes one pass."""
    size, varying, work = x.shape[0], x.kind.varying, working(x, x.kind.varying)
    for step in code.range(0, size):
        eliminate(work, step, step, x.shape)
        eliminate(work, step + 1, step, x.shape, lambda column, row: (row, column))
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
            [Variable(code, end, FLOAT, varying) for _ in tile] for end in (_LEAST_SQUARE, 2.0)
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
            values[place] = (total * where(low.value > _LEAST_SQUARE, low.value, 0.0)).intrinsic(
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


def _with_vectors(code: Code, x: Lazy) -> list[Any]:
    """Hestenes' method: pairs of columns, and the identity's, turn until all are orthogonal."""
    size, varying = x.shape[0], x.kind.varying
    work = working(transposed(x), varying)
    turns = working(Lazy(code, x.kind, lambda i, j: where(i == j, 1.0, 0.0)), varying)
    moved, sweeps = Variable(code, False, BOOL, varying), Variable(code, 0, INT, False)
    with code.repeat() as require:
        moved.value = False
        for first in code.range(0, size - 1):
            for second in code.range(first + 1, size):
                moved.value |= _rotate([work, turns], first, second, size)
        sweeps.value += 1
        require(moved.value & (sweeps.value < _MOST_SWEEPS))
    lengths, order = (
        Buffer(code, Kind((size,), FLOAT, varying)),
        Buffer(code, Kind((size,), INT, varying)),
    )
    for row in code.range(0, size):
        (square,) = sums(work, 0, size, lambda k, row=row: [(y := work[row, k]) * y], 1)
        lengths[row], order[row] = -square.intrinsic("sqrt"), row
    merge_sort(code, size, lambda step: [(lengths, step), (order, step)])
    values = Lazy(code, lengths.kind, lambda k: -lengths[k], 1)
    return [values, None, Lazy(code, x.kind, lambda i, j: turns[order[i], j], 4)]


def _rotate(arrays: list[Buffer], first: Any, second: Any, size: int) -> Any:
    """Make two rows of the first array orthogonal, and return whether they were not."""
    work = arrays[0]

    def products(step: Any) -> list[Any]:
        one, other = work[first, step], work[second, step]
        return [one * one, other * other, one * other]

    a, b, c = sums(work, 0, size, products, 3)
    skewed = (c * c > size * EPS**2 * a * b) & (a * b > NEGLIGIBLE_SQUARE)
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


RULES: dict[str, Callable[..., Any]] = {"svd": svd}
