"""Singular values and eigenvalues of small matrices, by the same steps in every lane."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.runtime.arrays import EPS
from jid.runtime.vector.arrays import Buffer, Kind, Lazy, Rule
from jid.runtime.vector.bidiagonal import SCALE, singular_values
from jid.runtime.vector.code import Code
from jid.runtime.vector.elementary import maximum
from jid.runtime.vector.loops import batched, converted
from jid.runtime.vector.reflections import (
    LEAST_SQUARE,
    TINY,
    Reflections,
    require_small,
    sum_of_squares,
    sums,
    transposed,
)
from jid.runtime.vector.scalars import (
    BOOL,
    FLOAT,
    INT,
    Operand,
    Place,
    Scalar,
    Untranslatable,
    Variable,
    where,
)
from jid.runtime.vector.sorting import insertion_sort

_MOST_SWEEPS = 40


@batched(2)
def svd(
    code: Code,
    outs: list[Kind],
    x: Lazy,
    *,
    full_matrices: bool,
    compute_uv: bool,
    subset_by_index: tuple[int, int] | None,
    algorithm: object = None,
) -> list[Lazy]:
    """Every `algorithm` gives the same but for the vectors' signs. The results' shapes say whether
    they are full.
    """
    require_small(x)
    wide = x.shape[0] < x.shape[1]
    if subset_by_index:
        raise Untranslatable("a subset of the values")
    x = transposed(converted(x, FLOAT).cheap(), wide)
    # In units of the largest entry, no square overflows.
    unit = _largest(x)
    scale, finite, raised = 1.0 / unit, unit < math.inf, 1.0 if compute_uv else SCALE
    scaled = Lazy(code, x.kind, lambda *i: where(finite, x[i] * scale * raised, 0.0), 3)

    def restored(array: Lazy, factor: Operand) -> Lazy:
        factor = where(finite, factor, math.nan)
        product = Lazy(
            code, array.kind, lambda *i: array[i] * (1 / raised) * factor, array.cost + 1
        )
        return converted(product, outs[0].dtype)

    if not compute_uv:
        return [restored(singular_values(scaled), unit)]
    values, columns, right = _with_vectors(code, scaled)
    left = _orthonormal(columns, x.shape[0] if full_matrices else x.shape[1])
    left, right = (transposed(right), transposed(left)) if wide else (left, right)
    return [restored(values, unit), restored(left, 1.0), restored(right, 1.0)]


def eigh(
    x: Array,
    *,
    lower: bool,
    sort_eigenvalues: bool,
    subset_by_index: tuple[int, int] | None,
    algorithm: object = None,
) -> tuple[Array, Array]:
    """In JAX. After a shift past the largest eigenvalue, the singular vectors are eigenvectors."""
    if subset_by_index not in (None, (0, x.shape[-1])):
        raise Untranslatable("a subset of the values")
    x = x if lower else x.mT
    x = jnp.tril(x) + jnp.tril(x, -1).mT
    shift = abs(x).sum(axis=-1).max(axis=-1)[..., None, None] * np.eye(x.shape[-1], dtype=x.dtype)
    vectors = jnp.linalg.svd(shift - x)[2].mT
    # Rayleigh's quotients lose no digits to the shift, but may leave equal values out of order.
    values = jax.lax.cummax(jnp.sum(vectors * (x @ vectors), axis=-2), x.ndim - 2)
    return vectors, values


def _orthonormal(columns: Lazy, count: int) -> Lazy:
    """Orthogonal columns at unit length. Others stand in for any that are zero or missing."""
    found, last = Reflections(columns), columns.shape[1] - 1
    basis, packed = found.basis(count), found.packed

    def entry(row: Place, column: Place) -> Scalar:
        pivot = where(column < last, column, last)
        return where(packed[pivot, pivot] < 0, -basis[row, column], basis[row, column])

    return Lazy(columns.code, basis.kind, entry, 2)


def _largest(x: Lazy) -> Scalar:
    """The size of the largest entry, rounded down to a power of two. NaN counts as infinite."""
    peak = Variable(x.code, TINY, FLOAT, x.kind.varying)
    for index in x.code.indices(x.shape):
        peak.value = maximum(abs(x[index]), peak.value)
    return (peak.value.bits(INT) & (0x7FF << 52)).bits(FLOAT)


def _with_vectors(code: Code, x: Lazy) -> tuple[Lazy, Lazy, Lazy]:
    """Hestenes' method: pairs of columns, and the identity's, turn until all are orthogonal.

    Returns the values, the left vectors times those, and the right vectors as rows.
    """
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

    lengths, order = (Buffer(code, Kind((size,), dtype, varying)) for dtype in (FLOAT, INT))
    for column in code.range(0, size):
        square = sum_of_squares(work, (column,), 0, rows)
        lengths[column], order[column] = -square.intrinsic("sqrt"), column
    insertion_sort(size, lengths, order)
    return (
        Lazy(code, lengths.kind, lambda k: -lengths[k], 1),
        Lazy(code, x.kind, lambda i, j: work[order[j], i], 4),
        Lazy(code, x.kind._replace(shape=(size, size)), lambda i, j: work[order[i], rows + j], 4),
    )


def _rotate(work: Buffer, first: Place, second: Place, count: int) -> Scalar:
    """Make the first `count` entries of two rows orthogonal, and return whether they were not."""

    def products(step: Place) -> list[Scalar]:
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


RULES: dict[str, Rule] = {"svd": svd}
