"""What a design minimises. Each criterion is a logarithm, so that steps need no tuning to scale."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from jid.montecarlo.noise import target_noise
from jid.runtime import linalg
from jid.runtime.arrays import norm
from jid.solver.phi import log_phi
from jid.solver.sensors import stated_noise
from jid.solver.system import LinearSystem

Criterion = Callable[[LinearSystem], Float[Array, ""]]

# Unit columns are regularised by this ridge, and a direction that it alone holds errs by this much.
_RIDGE, _UNDETERMINED = 1e-9, 1e6


def d_criterion(system: LinearSystem) -> Array:
    return -log_phi(system) / system.G.shape[1]


def a_criterion(system: LinearSystem) -> Array:
    return jnp.log(jnp.sum(_inverse(system.G) ** 2)) / 2


def e_criterion(system: LinearSystem) -> Array:
    return jnp.log(_largest_singular_value(_inverse(system.G)))


def condition_criterion(system: LinearSystem) -> Array:
    G, _ = system.weighted()
    squares = jnp.sum((G / _scales(G)) ** 2, axis=0)
    unit = G / _scales(G) / jnp.sqrt(jnp.where(squares > 0, squares, 1.0))
    largest = jnp.maximum(_largest_singular_value(unit.T), 1.0)
    return jnp.log(largest * _largest_singular_value(_inverse(unit)))


CRITERIA: dict[str, Criterion] = {
    "D": d_criterion,
    "A": a_criterion,
    "E": e_criterion,
    "condition": condition_criterion,
}


def predicted_variance(
    system: LinearSystem, noise: Any, fallback: Mapping[str, Array]
) -> Float[Array, "terms targets"]:
    """The variance that measurement noise gives each coefficient, to first order.

    A coefficient errs by a row of G⁺ times δb − δG c. Pulling that back to the readings gives its
    sensitivity to every sample exactly, where draws of the noise would be fitted by the search.
    `noise` overrides what the readings state; if neither says, `fallback` does, by name.
    """
    rows = len(system.G)
    G, b = system.weighted()
    inverse = _inverse(G)
    held = norm(stop_gradient(b)) * _RIDGE * _UNDETERMINED
    unknown = jnp.sum(inverse[:, rows:] ** 2, axis=1)[:, None] * jnp.where(held > 0, held, 1.0) ** 2
    gains = inverse[:, :rows] * system.uncertainty.weights
    if not system.readings:
        level = target_noise(system, fallback[""] if noise is None else noise).reshape(rows, -1)
        return unknown + gains**2 @ level**2

    vectors = jnp.concatenate([-inverse[:, :rows] @ b, jnp.eye(b.shape[1])])
    variance, first = unknown, 0
    for readings in system.readings:
        stated = stated_noise(noise, readings.values, readings.sensors) or readings.noise
        levels = stated or {name: fallback[name] for name in readings.sensors}
        noisy = {name: readings.values[name].astype(jnp.float64) for name in levels}
        columns, pull_back = jax.vjp(readings.columns, noisy)

        def of(gain: Array, vector: Array, pull_back: Any = pull_back, levels: Any = levels) -> Any:
            (slopes,) = pull_back(jnp.outer(gain, vector))
            return sum(jnp.sum((levels[name] * slopes[name]) ** 2) for name in levels)

        own = gains[:, first : first + len(columns)]
        variance += jax.vmap(jax.vmap(of, (None, 1)), (0, None))(own, vectors)
        first += len(columns)
    if first < rows:
        # Data in hand that have no readings bring their own draws.
        draws = system.uncertainty.draws[:, first:]
        variance += jnp.sum((gains[:, first:] @ (draws @ vectors)) ** 2, axis=0) / max(
            len(draws), 1
        )
    return variance


def _scales(G: Array) -> Array:
    norms = norm(stop_gradient(G))
    return jnp.where(norms > 0, norms, _RIDGE)


def _inverse(G: Array) -> Float[Array, "terms padded"]:
    """G⁺, followed by the columns that belong to the ridge; finite even where G is singular."""
    scales = _scales(G)
    padded = jnp.concatenate([G / scales, _RIDGE * jnp.eye(len(scales))])
    return linalg.left_inverse(padded) / scales[:, None]


def _largest_singular_value(wide: Array) -> Array:
    """With the singular vector held fixed, the gradient exists even when the value is repeated."""
    direction = linalg.right_vectors(linalg.triangle(stop_gradient(wide).T))[:, 0]
    return jnp.sqrt(jnp.sum((direction @ wide) ** 2) + jnp.finfo(float).tiny)
