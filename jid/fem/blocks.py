"""A sparse matrix on any mesh, factorised once so that JAX can solve with it by matrix products.

Reordered to a small bandwidth, the matrix is block tridiagonal with blocks of that size.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jaxtyping import Float, Int, PyTree
from scipy.sparse.csgraph import reverse_cuthill_mckee

MAX_ENTRIES = 50_000_000
_LEAST_BLOCK = 16


class BlockLU(eqx.Module):
    """With the Schur complements S of the diagonal blocks: S⁻¹, S⁻¹·lower and S⁻¹·upper."""

    order: Int[np.ndarray, " rows"]
    places: Int[np.ndarray, " rows"]
    inverses: Float[np.ndarray, "blocks size size"]
    lower: Float[np.ndarray, "blocks size size"]
    upper: Float[np.ndarray, "blocks size size"]

    def __init__(self, matrix: scipy.sparse.csr_array) -> None:
        self.order = reverse_cuthill_mckee(matrix)
        self.places = np.argsort(self.order)
        entries = matrix.tocoo()
        rows, columns = self.places[entries.row], self.places[entries.col]
        size = max(int(np.abs(rows - columns).max(initial=0)), _LEAST_BLOCK)
        count = -(-len(self.order) // size)
        if count * size**2 > MAX_ENTRIES:
            raise ValueError(
                f"This mesh is too large to solve on: its {len(self.order):,} unknowns times "
                f"their bandwidth of {size:,} pass {MAX_ENTRIES:,}."
            )
        bands = np.zeros((3, count, size, size))
        block = rows // size
        bands[columns // size - block + 1, block, rows % size, columns % size] = entries.data
        self.lower, self.inverses, self.upper = bands
        padding = np.arange(len(self.order) - (count - 1) * size, size)
        self.inverses[-1, padding, padding] = 1.0
        for k in range(count):
            # The first block has nothing below it, so what wraps around is multiplied by zero.
            inverse = np.linalg.inv(self.inverses[k] - self.lower[k] @ self.upper[k - 1])
            bands[:, k] = inverse @ self.lower[k], inverse, inverse @ self.upper[k]

    def solve(self, right: Float[Array, " rows"]) -> Float[Array, " rows"]:
        count, size, _ = self.inverses.shape
        blocks = jnp.pad(right[self.order], (0, count * size - len(right))).reshape(count, size)

        def down(before: Array, block: PyTree) -> tuple[Array, Array]:
            inverse, lower, given = block
            return (inverse @ given - lower @ before,) * 2

        def up(after: Array, block: PyTree) -> tuple[Array, Array]:
            upper, given = block
            return (given - upper @ after,) * 2

        _, half = jax.lax.scan(down, jnp.zeros(size), (self.inverses, self.lower, blocks))
        _, whole = jax.lax.scan(up, jnp.zeros(size), (self.upper, half), reverse=True)
        return whole.ravel()[self.places]
