"""What a design minimises. Each criterion is a logarithm, so that steps need no tuning to scale."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from jid.montecarlo.noise import target_noise
from jid.runtime import linalg
from jid.runtime.arrays import norm
from jid.solver.noise import stated_noise
from jid.solver.phi import log_phi
from jid.solver.system import LinearSystem

Criterion = Callable[[LinearSystem], Float[Array, ""]]

# Unit columns are regularised by this ridge, and a direction that it alone holds errs by this much.
_RIDGE, _UNDETERMINED = 1e-9, 1e6


def d_criterion(system: LinearSystem) -> Array:
    return -log_phi(system) / sum(len(part.terms) for part in system.parts())


def a_criterion(system: LinearSystem) -> Array:
    return jnp.log(sum(jnp.sum(_inverse(part.G) ** 2) for part in system.parts())) / 2


def e_criterion(system: LinearSystem) -> Array:
    return jnp.log(_largest_singular_value(_inverse(part.G) for part in system.parts()))


def condition_criterion(system: LinearSystem) -> Array:
    units = []
    for G, _ in (part.weighted() for part in system.parts()):
        squares = jnp.sum((G / _scales(G)) ** 2, axis=0)
        units.append(G / _scales(G) / jnp.sqrt(jnp.where(squares > 0, squares, 1.0)))
    largest = jnp.maximum(_largest_singular_value(unit.T for unit in units), 1.0)
    return jnp.log(largest * _largest_singular_value(map(_inverse, units)))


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
    G, b = system.weighted()
    (rows, count), targets = G.shape, b.shape[1]
    # For each coefficient of each dictionary: its place, its row of G⁺, and its equation's (−c, 1).
    found = []
    for block in system.blocks or [(range(count), range(targets))]:
        terms, own = map(np.array, block)
        inverse = _inverse(G[:, terms])
        solved = (
            jnp.eye(count + targets)[count + own]
            .at[:, terms]
            .set(-(inverse[:, :rows] @ b[:, own]).T)
        )
        i, j = np.indices((len(terms), len(own))).reshape(2, -1)
        found.append((terms[i], own[j], inverse[i], solved[j]))
    term, target = (np.concatenate([each[k] for each in found]) for k in (0, 1))
    gains = jnp.concatenate([each[2][:, :rows] for each in found]) * system.uncertainty.weights
    vectors = jnp.concatenate([each[3] for each in found])
    held = norm(stop_gradient(b))[target] * _RIDGE * _UNDETERMINED
    ridge = jnp.concatenate([jnp.sum(each[2][:, rows:] ** 2, axis=1) for each in found])
    variance, first = ridge * jnp.where(held > 0, held, 1.0) ** 2, 0
    if not system.readings:
        level = target_noise(system, fallback[""] if noise is None else noise).reshape(rows, -1)
        variance, first = variance + jnp.sum((gains * level.T[target]) ** 2, axis=1), rows

    for readings in system.readings:
        stated = stated_noise(noise, readings.values, readings.sensors) or readings.noise
        levels = stated or {name: fallback[name] for name in readings.sensors}
        noisy = {name: jnp.asarray(readings.values[name], jnp.float64) for name in levels}
        columns, pull_back = jax.vjp(readings.columns, noisy)

        def of(gain: Array, vector: Array, pull_back: Any = pull_back, levels: Any = levels) -> Any:
            (slopes,) = pull_back(jnp.outer(gain, vector))
            return sum(jnp.sum((levels[name] * slopes[name]) ** 2) for name in levels)

        variance += jax.vmap(of)(gains[:, first : first + len(columns)], vectors)
        first += len(columns)
    if first < rows:
        # Data in hand that have no readings bring their own draws.
        draws = system.uncertainty.draws[:, first:]
        errors = jnp.einsum("kr,drc,kc->dk", gains[:, first:], draws, vectors)
        variance += jnp.sum(errors**2, axis=0) / max(len(draws), 1)
    return jnp.zeros((count, targets)).at[term, target].set(variance)


def _scales(G: Array) -> Array:
    norms = norm(stop_gradient(G))
    return jnp.where(norms > 0, norms, _RIDGE)


def _inverse(G: Array) -> Float[Array, "terms padded"]:
    """G⁺, followed by the columns that belong to the ridge; finite even where G is singular."""
    scales = _scales(G)
    padded = jnp.concatenate([G / scales, _RIDGE * jnp.eye(len(scales))])
    return linalg.left_inverse(padded) / scales[:, None]


def _largest_singular_value(blocks: Iterable[Array]) -> Array:
    """With the singular vector held fixed, the gradient exists even when the value is repeated."""
    squares = []
    for wide in blocks:
        direction = linalg.right_vectors(linalg.triangle(stop_gradient(wide).T))[:, 0]
        squares.append(jnp.sum((direction @ wide) ** 2))
    return jnp.sqrt(jnp.stack(squares).max() + jnp.finfo(float).tiny)
