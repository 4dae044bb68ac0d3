"""Sparse matrices made of small dense blocks: SciPy's if they are known, and JAX's if not."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array
from scipy.sparse import csr_array, issparse

from jid.runtime.arrays import NumArray, SameArray, namespace
from jid.runtime.backend import totals

# Anything with `@` for a vector or a matrix on its right.
Operator = Any

# Samples that nearly coincide could leave a function undetermined.
_RIDGE = 1e-14
# Rounding breaks a symmetry by less than this.
_SYMMETRIC = 1e-12


def sparse(blocks: NumArray, rows: NumArray, columns: NumArray, shape: tuple[int, int]) -> Operator:
    """The sum of the n blocks `(r, c, n)`, placed at the `rows` `(r, n)` and `columns` `(c, n)`."""
    if namespace(blocks, rows, columns) is jnp:
        return Blocks(blocks, rows, columns, shape)
    height, width, count = blocks.shape
    places = np.broadcast_to(columns.T[:, None], (count, height, width)).astype(np.int32, order="C")
    starts = np.arange(height * count + 1, dtype=np.int32)
    entries = blocks.transpose(2, 0, 1).ravel(), places.ravel(), width * starts
    apart = csr_array(entries, (height * count, shape[1]))
    if height == 1 and np.array_equal(rows[0], np.arange(shape[0])):
        return apart
    sums = np.ones(height * count), rows.T.astype(np.int32).ravel(), starts
    return csr_array(sums, (height * count, shape[0])).T.tocsr() @ apart


def dense(blocks: NumArray, rows: NumArray, columns: NumArray, shape: tuple[int, int]) -> NumArray:
    """The same as an array."""
    return totals(blocks, rows[:, None] * shape[1] + columns, math.prod(shape)).reshape(shape)


class Blocks(eqx.Module):
    blocks: NumArray
    rows: NumArray
    columns: NumArray
    shape: tuple[int, int] = eqx.field(static=True)

    @property
    def T(self) -> "Blocks":
        return Blocks(self.blocks.swapaxes(0, 1), self.columns, self.rows, self.shape[::-1])

    def __matmul__(self, other: Array) -> Array:
        picked = other.reshape(len(other), -1).at[self.columns].get(mode="promise_in_bounds")
        products = sum(self.blocks[:, k, :, None] * row for k, row in enumerate(picked))
        flat = jnp.reshape(products, (self.rows.size, -1))
        sums = jax.ops.segment_sum(flat, self.rows.ravel(), self.shape[0])
        return sums.reshape(self.shape[0], *other.shape[1:])


class Mirrored(eqx.Module):
    """A matrix whose rows are by turns even and odd about its middle, which halves a product.

    `halves` holds the left halves of the first, third, … rows, and then those of the others.
    """

    halves: NumArray
    rows: int = eqx.field(static=True)
    first_sign: int = eqx.field(static=True)

    @classmethod
    def of(cls, matrix: np.ndarray, order: int) -> "Mirrored":
        """It may be a stack of them."""
        *stacked, rows, size = matrix.shape
        left = np.zeros((*stacked, rows + rows % 2, (size + 1) // 2))
        left[..., :rows, :] = matrix[..., : (size + 1) // 2]
        # A middle sample meets itself.
        left[..., size // 2 :] /= 2
        return cls(np.stack([left[..., ::2, :], left[..., 1::2, :]], -3), rows, (-1) ** order)

    def __matmul__(self, values: Array) -> Array:
        half, signs = self.halves.shape[-1], self.first_sign * np.array([1.0, -1.0])[:, None, None]
        rows = values.mT[..., None, :, :]
        folded = rows[..., :half] + signs * rows[..., ::-1][..., :half]
        both = jnp.einsum("...prn,...pkn->...rpk", self.halves, folded)
        return both.reshape(*values.shape[:-2], -1, values.shape[-1])[..., : self.rows, :]


class _Rows(NamedTuple):
    """For traced values, a matrix with as many `weights` in each row, at its `columns`."""

    weights: NumArray
    columns: NumArray

    def __matmul__(self, values: Array) -> Array:
        picked = values.T.at[..., self.columns].get(mode="promise_in_bounds")
        return (picked * self.weights).sum(axis=-1).T


def by_rows(weights: NumArray, columns: NumArray, width: int) -> Operator:
    """The matrix of this `width` with a row for each of the n stencils `(c, n)`."""
    if namespace(weights, columns) is jnp:
        return _Rows(weights.T, columns.T)
    length, count = columns.shape
    starts = length * np.arange(count + 1, dtype=np.int32)
    return csr_array(
        (weights.T.ravel(), columns.T.astype(np.int32).ravel(), starts), (count, width)
    )


def for_traced(matrix: Operator) -> Operator:
    """A known matrix, or a stack of dense ones, in the form that is fastest on traced values."""
    if issparse(matrix):
        matrix = csr_array(matrix)
        lengths = np.diff(matrix.indptr)[:, None]
        places = np.arange(lengths.max())
        entries = np.minimum(matrix.indptr[:-1, None] + places, matrix.nnz - 1)
        return _Rows(matrix.data[entries] * (places < lengths), matrix.indices[entries])
    if isinstance(matrix, np.ndarray):
        turns = (-1.0) ** np.arange(matrix.shape[-2])[:, None]
        for order in (0, 1):
            odd = matrix - (-1) ** order * turns * matrix[..., ::-1]
            if abs(odd).max() < _SYMMETRIC * abs(matrix).max():
                return Mirrored.of(matrix, order)
    return matrix


def along(matrix: Operator, values: SameArray, axis: int) -> SameArray:
    """The matrix applied to one axis of an array."""
    xp, axis = namespace(values), axis % values.ndim
    before, size, after = values.shape[:axis], values.shape[axis], values.shape[axis + 1 :]
    if not isinstance(matrix, np.ndarray | Array):
        if not after:
            return (matrix @ values.reshape(-1, size).T).T.reshape(*before, -1)
        result = matrix @ xp.moveaxis(values, axis, 0).reshape(size, -1)
        return xp.moveaxis(result.reshape(-1, *before, *after), 0, axis)
    if after:
        return xp.reshape(
            matrix @ values.reshape(-1, size, math.prod(after)), (*before, -1, *after)
        )
    return xp.reshape(values.reshape(-1, size) @ matrix.T, (*before, -1))


class Projection:
    """Least squares by the columns of a sparse `basis`, each of which meets `band` on each side."""

    def __init__(self, basis: Operator, band: int) -> None:
        self.basis, self.shape = basis, basis.shape[::-1]
        if isinstance(basis, csr_array):
            gram, band = basis.T @ basis, min(band, basis.shape[1] - 1)
            bands = [np.pad(gram.diagonal(k), (k, 0)) for k in range(band, -1, -1)]
            bands[-1] *= 1 + _RIDGE
            self.factor = scipy.linalg.cholesky_banded(bands), False

    def __matmul__(self, values: SameArray) -> SameArray:
        basis, right = self.basis, self.basis.T @ values
        if isinstance(basis, csr_array):
            return scipy.linalg.cho_solve_banded(self.factor, right, check_finite=False)
        # JAX has no banded solver, but such a basis is well conditioned.
        sums = basis.T @ jnp.ones((basis.shape[0], 1))
        return jax.scipy.sparse.linalg.cg(
            lambda x: basis.T @ (basis @ x) + _RIDGE * sums * x,
            right,
            tol=_RIDGE,
            maxiter=1_000,
            M=lambda x: x / jnp.where(sums > 0, sums, 1.0),
        )[0]
