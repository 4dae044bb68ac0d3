"""Sparse matrices made of small dense blocks: SciPy's if they are known, and JAX's if not."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array
from scipy.sparse import csr_array

from jid.runtime.arrays import namespace
from jid.runtime.backend import totals

# Anything with `shape`, and `@` for a vector or a matrix on its right.
Operator = Any

# Samples that nearly coincide could leave a function undetermined.
_RIDGE = 1e-14


def sparse(blocks: Any, rows: Any, columns: Any, shape: tuple[int, int]) -> Operator:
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


def dense(blocks: Any, rows: Any, columns: Any, shape: tuple[int, int]) -> Any:
    """The same as an array."""
    return totals(blocks, rows[:, None] * shape[1] + columns, math.prod(shape)).reshape(shape)


@dataclass(frozen=True)
class Blocks:
    blocks: Array
    rows: Array
    columns: Array
    shape: tuple[int, int]

    @property
    def T(self) -> "Blocks":
        return Blocks(self.blocks.swapaxes(0, 1), self.columns, self.rows, self.shape[::-1])

    def __matmul__(self, other: Array) -> Array:
        picked = other.reshape(len(other), -1).at[self.columns].get(mode="promise_in_bounds")
        products = sum(self.blocks[:, k, :, None] * own for k, own in enumerate(picked))
        flat = jnp.reshape(products, (self.rows.size, -1))
        sums = jax.ops.segment_sum(flat, self.rows.ravel(), self.shape[0])
        return sums.reshape(self.shape[0], *other.shape[1:])


def along(matrix: Operator, values: Any, axis: int) -> Any:
    """The matrix applied to one axis of an array."""
    xp, axis = namespace(values), axis % values.ndim
    before, size, after = values.shape[:axis], values.shape[axis], values.shape[axis + 1 :]
    if not isinstance(matrix, np.ndarray | Array):
        result = matrix @ xp.moveaxis(values, axis, 0).reshape(size, -1)
        return xp.moveaxis(result.reshape(-1, *before, *after), 0, axis)
    if after:
        return (matrix @ values.reshape(-1, size, math.prod(after))).reshape(*before, -1, *after)
    return (values.reshape(-1, size) @ matrix.T).reshape(*before, -1)


class Projection:
    """Least squares by the columns of a sparse `basis`, each of which meets `band` on each side."""

    def __init__(self, basis: Operator, band: int) -> None:
        self.basis, self.shape = basis, basis.shape[::-1]
        if isinstance(basis, csr_array):
            gram, band = basis.T @ basis, min(band, basis.shape[1] - 1)
            bands = [np.pad(gram.diagonal(k), (k, 0)) for k in range(band, -1, -1)]
            bands[-1] *= 1 + _RIDGE
            self.factor = scipy.linalg.cholesky_banded(bands), False

    def __matmul__(self, values: Any) -> Any:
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
