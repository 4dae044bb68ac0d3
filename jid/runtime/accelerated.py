"""Factorisations for a batch on a GPU, made only of routines that take the whole batch at once.

jaxlib loops over the matrices to form Q, for an SVD past 32 × 32, and for a QR with more than 128
rows for each matrix in the batch. Each function here is for one matrix, under `vmap`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from jid.runtime.arrays import EPS

LARGEST_BATCHED_SVD = 32
ROWS_PER_MATRIX = 128
_MOST_SWEEPS = 40
_WRITTEN_OUT = 16


def triangle(matrix: Float[Array, "rows n"], batch: int) -> Float[Array, "n n"]:
    """R, from the triangles of blocks of rows if the matrix is too tall for its batch."""
    width = matrix.shape[1]
    block = max(2 * ROWS_PER_MATRIX, 2 * width)
    while len(matrix) > max(ROWS_PER_MATRIX * batch, block):
        blocks = jnp.pad(matrix, ((0, -len(matrix) % block), (0, 0))).reshape(-1, block, width)
        matrix = plain_triangle(blocks).reshape(-1, width)
    return plain_triangle(matrix)


def plain_triangle(matrices: Float[Array, "*batch rows n"]) -> Float[Array, "*batch n n"]:
    """Missing rows count as zero. The mode "r" would put the forming of Q into the program."""
    width = matrices.shape[-1]
    factor = jnp.triu(jnp.linalg.qr(matrices, mode="raw")[0].mT[..., :width, :])
    return jnp.pad(factor, [*[(0, 0)] * (factor.ndim - 2), (0, width - factor.shape[-2]), (0, 0)])


def left_inverse(matrix: Float[Array, "rows n"], batch: int) -> Float[Array, "n rows"]:
    """Q is A R⁻¹, which loses orthogonality with the condition of A. A second pass restores it."""
    first = triangle(matrix, batch)
    rough = solve_triangular(first, matrix.T, trans="T")
    second = triangle(rough.T, batch)
    return solve_triangular(second @ first, solve_triangular(second, rough, trans="T"))


def solve_upper(upper: Float[Array, "n n"], right: Float[Array, "n k"], batch: int) -> Array:
    """A small system is written out, so that it fuses with its neighbours over the whole batch."""
    if len(upper) > _WRITTEN_OUT:
        return solve_triangular(upper, right)
    solved: dict[int, Array] = {}
    for row in reversed(range(len(upper))):
        known = sum(upper[row, column] * entry for column, entry in solved.items())
        solved[row] = (right[row] - known) / upper[row, row]
    return jnp.stack([*solved.values()][::-1])


def divide_by_upper(left: Float[Array, "k n"], upper: Float[Array, "n n"], batch: int) -> Array:
    """Read backwards, the transposed triangle is an upper one again."""
    return solve_upper(upper.T[::-1, ::-1], left.T[::-1], batch)[::-1].T


def singular_values(matrix: Float[Array, "n n"], batch: int) -> Float[Array, " n"]:
    if len(matrix) <= LARGEST_BATCHED_SVD or batch == 1:
        return jnp.linalg.svdvals(matrix)
    return _jacobi(matrix, jnp.zeros((len(matrix), 0)))[0]


def right_vectors(matrix: Float[Array, "n n"], batch: int) -> Float[Array, "n n"]:
    if len(matrix) <= LARGEST_BATCHED_SVD or batch == 1:
        return jnp.linalg.svd(matrix)[2].T
    return _jacobi(matrix, jnp.eye(len(matrix)))[1].T


def _jacobi(matrix: Array, companions: Array) -> tuple[Array, Array]:
    """Hestenes' method: rotate pairs of columns until all are orthogonal, n/2 pairs at a time.

    Returns their lengths, largest first, and the rows of `companions` after the same rotations.
    """
    size, peak = len(matrix), jnp.abs(matrix).max()
    peak = jnp.where(peak > 0, peak, 1.0)
    rows = jnp.pad(jnp.hstack([matrix.T / peak, companions]), ((0, size % 2), (0, 0)))
    half = len(rows) // 2
    # A round-robin tournament: one row stays, and the others move round it.
    ring = np.r_[1:half, len(rows) - 1 : half - 1 : -1]
    seats = np.arange(len(rows))
    seats[ring] = np.roll(ring, 1)

    def rotate(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, moved = state
        top, bottom = jnp.split(rows, 2)
        a, b, c = (
            jnp.sum(one[:, :size] * other[:, :size], axis=1, keepdims=True)
            for one, other in ((top, top), (bottom, bottom), (top, bottom))
        )
        # Against a column of mere rounding, nothing is worth a turn.
        skewed = (c**2 > size * EPS**2 * a * b) & (jnp.minimum(a, b) > EPS**4)
        ratio = (b - a) / jnp.where(skewed, 2 * c, 1.0)
        tangent = skewed * jnp.copysign(1.0, ratio) / (jnp.abs(ratio) + jnp.hypot(1.0, ratio))
        turned = jnp.vstack([top - tangent * bottom, bottom + tangent * top])
        cosine = jax.lax.rsqrt(1 + tangent**2)
        return (turned * jnp.tile(cosine, (2, 1)))[seats], moved | skewed.any()

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, moved = jax.lax.fori_loop(0, 2 * half - 1, rotate, (state[0], jnp.asarray(False)))
        return rows, moved, state[2] + 1

    start = rows, jnp.asarray(True), jnp.asarray(0)
    rows = jax.lax.while_loop(lambda s: s[1] & (s[2] < _MOST_SWEEPS), sweep, start)[0][:size]
    lengths = jnp.linalg.norm(rows[:, :size], axis=1)
    order = jnp.argsort(-lengths)
    return peak * lengths[order], rows[order, size:]
