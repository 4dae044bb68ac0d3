"""The matrix families, public as `jid.families`. A `shape` is n, or (m, n)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jid.matrices.custom import Linear, Span
from jid.matrices.family import MAX_COEFFICIENTS, MatrixFamily
from jid.matrices.patterns import Band, Circulant, Diagonals
from jid.runtime.arrays import jax_function, real_array, require_finite, require_x64, whole_number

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
    """A[i, j] = c[(i − j) mod n]: c is the first column."""
    return Circulant(_square(n), "circulant")


def hankel(shape: Shape) -> MatrixFamily:
    """A[i, j] = c[i + j]."""
    return Diagonals(_shape(shape), "hankel", flipped=False)


def toeplitz(shape: Shape) -> MatrixFamily:
    """A[i, j] = c[i − j + n − 1]: c runs from the top right corner to the bottom left."""
    return Diagonals(_shape(shape), "toeplitz", flipped=True)


def diagonal(shape: Shape) -> MatrixFamily:
    return Band(_shape(shape), "diagonal", 0, 0)


def banded(shape: Shape, lower: int, upper: int | None = None) -> MatrixFamily:
    """`lower` diagonals below the main one and `upper` above it (as many, by default)."""
    upper = lower if upper is None else upper
    return Band(_shape(shape), "banded", -_width(lower, "lower"), _width(upper, "upper"))


def dense(shape: Shape) -> MatrixFamily:
    rows, columns = _shape(shape)
    return Band((rows, columns), "dense", -rows, columns)


def symmetric(n: int, bandwidth: int | None = None) -> MatrixFamily:
    """c is the upper triangle, row by row, up to `bandwidth` diagonals above the main one."""
    highest = n if bandwidth is None else bandwidth
    return Band(_square(n), "symmetric", 0, _width(highest, "bandwidth"), mirror=1)


def skew_symmetric(n: int) -> MatrixFamily:
    """c is the upper triangle without the diagonal, row by row."""
    return Band(_square(whole_number(n, "n", 2, MAX_SIDE)), "skew", 1, n, mirror=-1)


def span(matrices: Any) -> MatrixFamily:
    """Σ cᵢ · matrices[i]."""
    if isinstance(matrices, list | tuple):
        matrices = [each.toarray() if scipy.sparse.issparse(each) else each for each in matrices]
    basis = real_array(matrices, "matrices")
    if basis.ndim != 3 or basis.size == 0:
        raise ValueError(f"matrices must be a list of matrices of one shape, not {basis.shape}.")
    require_finite(basis, "matrices")
    return Span((basis.shape[1], basis.shape[2]), basis)


def linear(function: Callable[[Array], Array], size: int) -> MatrixFamily:
    """The matrices `function(c)`, for a linear JAX function of `size` coefficients."""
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
