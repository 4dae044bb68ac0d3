"""The solver for X Aᵀ = P and Y A = Q, where every entry of A is free or mirrors another.

With the singular vectors of Y on its left and those of X on its right, A falls apart: entry (i, j)
is measured once with the strength of Y's direction i, and once with that of X's direction j.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from jid.runtime.arrays import EPS, ratio
from jid.runtime.linalg import decomposition
from jid.solver.margins import ROUNDINGS, SAFETY, UNDETERMINED_SIZE
from jid.solver.rank import CLEAR
from jid.solver.recover import Recovery
from jid.solver.structured.modes import ModalFit, certified, size_of

# Probes as rows, and their products. A side that was not probed has no rows.
Side = tuple[Float[Array, "probes length"], Float[Array, "probes other"]]


class _Directions(NamedTuple):
    """A side's singular values and vectors, and its products along each, times that value."""

    strengths: Float[Array, " length"]
    basis: Float[Array, "length length"]
    seen: Float[Array, "length other"]

    @classmethod
    def of(cls, probes: Array, products: Array) -> "_Directions":
        mixes, strengths, basis = decomposition(probes)
        seen, unseen = (mixes * strengths).T @ products, len(basis) - len(strengths)
        return cls(jnp.pad(strengths, (0, unseen)), basis, jnp.pad(seen, ((0, unseen), (0, 0))))


@functools.partial(jax.jit, static_argnames="mirror")
def solve_two_sided(
    right: Side, left: Side, mirror: int, rounding: float, noise: Array
) -> Recovery:
    """The entries of A, row by row, as `recover` would find them.

    If Aᵀ = `mirror` · A, only those on and above the diagonal that are not always zero.
    """
    valid = jnp.stack([jnp.isfinite(array).all() for array in (*right, *left)]).all()
    rows, shape = right[1].size + left[1].size, (left[0].shape[1], right[0].shape[1])
    column, target = size_of(right[0], left[0]), size_of(right[1], left[1])
    (X, P), (Y, Q) = (
        (jnp.where(valid, probes / column, 0.0), jnp.where(valid, products / target, 0.0))
        for probes, products in (right, left)
    )
    if mirror:
        # Each probe serves both sides, so the best fit by any matrix has the symmetry.
        X = Y = jnp.concatenate([X, Y]) / np.sqrt(2)
        P = jnp.concatenate([P, mirror * Q]) / np.sqrt(2)
        Q = mirror * P
    by_right = _Directions.of(*stop_gradient((X, P)))
    by_left = (
        by_right._replace(seen=mirror * by_right.seen)
        if mirror
        else _Directions.of(*stop_gradient((Y, Q)))
    )
    U, V = by_left.basis, by_right.basis
    power = by_left.strengths[:, None] ** 2 + by_right.strengths**2
    if mirror < 0:
        power = jnp.fill_diagonal(power, 0.0, inplace=False)
    error = rounding + EPS * (ROUNDINGS + SAFETY * np.sqrt(max(*shape, len(X), len(Y))))
    strongest = jnp.hypot(by_left.strengths[0], by_right.strengths[0])
    clearance = ratio(jnp.sqrt(power), error * strongest)
    inverse = ratio(jnp.ones(shape), power * (clearance > CLEAR))
    A = U @ (inverse * (by_left.seen @ V + (by_right.seen @ U).T)) @ V.T

    # Singular vectors have no derivative at repeated values; a step of the normal equations has.
    misses = P - X @ A.T, Q - Y @ A
    step = U @ (inverse * (U.T @ (misses[0].T @ X + Y.T @ misses[1]) @ V)) @ V.T
    size = jnp.linalg.norm(A)

    def spread(weights: Array) -> Array:
        """The length of each entry's share in the modes; with a mirror, a bound on it."""
        return jnp.sqrt(U**2 @ weights @ (V**2).T)

    free = np.triu_indices(shape[0], int(mirror < 0)) if mirror else ...
    dropped = (clearance <= CLEAR) & ~(np.eye(*shape, dtype=bool) & (mirror < 0))
    blur = 1 / jnp.min(clearance, where=clearance > CLEAR, initial=jnp.inf) + error
    shares = spread(dropped.astype(float))
    leaks = UNDETERMINED_SIZE * (shares + blur) * (1 + size) * dropped.any()
    fit = ModalFit(
        solution=(A + (step - stop_gradient(step)))[free].ravel(),
        clearance=clearance[free].ravel(),
        gains=spread(inverse)[free].ravel(),
        leaks=jnp.where(shares > blur, jnp.inf, leaks)[free].ravel(),
        residual=jnp.hypot(*(jnp.linalg.norm(stop_gradient(miss)) for miss in misses)),
        known=error * (1 + size),
    )
    return certified(fit, rows, noise / target, target / column, valid)
