"""Families of structured matrices, for `recover_matrix` and `MatrixExperiment`.

Each function returns a `MatrixFamily`, the matrices A(c) that are linear in some coefficients c.
A `shape` is n for n × n, or (m, n).

Example:
    >>> jid.families.hankel((2, 3)).matrix([1, 2, 3, 4]).tolist()
    [[1.0, 2.0, 3.0], [2.0, 3.0, 4.0]]
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jid.matrices.custom import Linear, Span
from jid.matrices.family import MAX_COEFFICIENTS, MatrixFamily
from jid.matrices.patterns import Band, Circulant, Diagonals
from jid.runtime.arrays import jax_function, real_array, require_finite, require_x64, whole_number
from jid.solver.system import Entries

__all__ = [
    "banded",
    "circulant",
    "dense",
    "diagonal",
    "hankel",
    "linear",
    "skew_symmetric",
    "span",
    "symmetric",
    "toeplitz",
]

Shape = int | tuple[int, int]
MAX_SIDE = 100_000_000


def circulant(n: int) -> MatrixFamily:
    """Returns the family of `n` × `n` with A[i, j] = c[(i − j) mod n]: c is the first column."""
    return Circulant(_square(n), "circulant")


def hankel(shape: Shape) -> MatrixFamily:
    """Returns the family of this `shape`, n or (m, n), with A[i, j] = c[i + j]."""
    return Diagonals(_shape(shape), "hankel", flipped=False)


def toeplitz(shape: Shape) -> MatrixFamily:
    """Returns the family of this `shape`, n or (m, n), with A[i, j] = c[i − j + n − 1].

    So c runs from the top right corner to the bottom left.
    """
    return Diagonals(_shape(shape), "toeplitz", flipped=True)


def diagonal(shape: Shape) -> MatrixFamily:
    """Returns the family of this `shape`, n or (m, n), in which c is the main diagonal."""
    return Band(_shape(shape), "diagonal", 0, 0)


def banded(shape: Shape, lower: int, upper: int | None = None) -> MatrixFamily:
    """Matrices that are zero outside a band around the main diagonal.

    Args:
        shape: n, or (m, n).
        lower, upper: How many diagonals lie below the main one, and above it (as many, by default).

    Returns:
        The family in which c is the band's entries, row by row.
    """
    upper = lower if upper is None else upper
    return Band(_shape(shape), "banded", -_width(lower, "lower"), _width(upper, "upper"))


def dense(shape: Shape) -> MatrixFamily:
    """Returns all matrices of this `shape`, n or (m, n): c is their entries, row by row."""
    rows, columns = _shape(shape)
    return Band((rows, columns), "dense", -rows, columns)


def symmetric(n: int, bandwidth: int | None = None) -> MatrixFamily:
    """Matrices that equal their transpose.

    Args:
        n: The number of rows.
        bandwidth: How many diagonals above the main one may be nonzero; by default all.

    Returns:
        The family in which c is that part of the upper triangle, row by row.
    """
    highest = n if bandwidth is None else bandwidth
    return Band(_square(n), "symmetric", 0, _width(highest, "bandwidth"), mirror=1)


def skew_symmetric(n: int) -> MatrixFamily:
    """Returns the family of `n` × `n` with Aᵀ = −A: c is the strict upper triangle, row by row."""
    return Band(_square(whole_number(n, "n", 2, MAX_SIDE)), "skew", 1, n, mirror=-1)


def span(matrices: Entries) -> MatrixFamily:
    """Returns the family Σ cᵢ · matrices[i], for dense or sparse `matrices` of one shape."""
    if isinstance(matrices, list | tuple):
        matrices = [each.toarray() if scipy.sparse.issparse(each) else each for each in matrices]
    basis = real_array(matrices, "matrices")
    if basis.ndim != 3 or basis.size == 0:
        raise ValueError(f"matrices must be a list of matrices of one shape, not {basis.shape}.")
    require_finite(basis, "matrices")
    return Span((basis.shape[1], basis.shape[2]), basis)


def linear(function: Callable[[Array], Array], size: int) -> MatrixFamily:
    """A family of your own, whose basis matrices need not be stored.

    Args:
        function: A linear JAX function from the coefficients to a matrix.
        size: How many coefficients it takes.

    Returns:
        The family of the matrices `function(c)`.

    Example:
        >>> family = jid.families.linear(lambda c: c[0] * jnp.eye(2) + c[1], 2)
        >>> family.matrix([2, 1]).tolist()
        [[3.0, 1.0], [1.0, 3.0]]
    """
    require_x64()
    size = whole_number(size, "size", 1, MAX_COEFFICIENTS)
    first, second = jnp.asarray(np.random.default_rng(0).normal(size=(2, size)))
    with jax_function("function"):
        jax.eval_shape(lambda c: function(c), first)
    members = [real_array(function(c), "function(c)") for c in (first, second, first - 3 * second)]
    if members[0].ndim != 2:
        raise ValueError(f"function(c) must be a matrix, not of shape {members[0].shape}.")
    scale = jnp.abs(members[0]) + 3 * jnp.abs(members[1])
    if not jnp.abs(members[0] - 3 * members[1] - members[2]).max() <= 1e-12 * scale.max():
        raise ValueError(
            "function must be linear in c, in 64-bit floats. "
            "Subtract the products of any constant part from yours."
        )
    return Linear((members[0].shape[0], members[0].shape[1]), function, size)


def _shape(shape: Shape) -> tuple[int, int]:
    sides = shape if isinstance(shape, tuple | list) and len(shape) == 2 else (shape, shape)
    rows, columns = (whole_number(side, "A side of the matrix", 1, MAX_SIDE) for side in sides)
    return rows, columns


def _square(n: int) -> tuple[int, int]:
    return _shape(whole_number(n, "n", 1, MAX_SIDE))


def _width(count: int, what: str) -> int:
    return whole_number(count, what, 0, MAX_SIDE)
