"""The errors of the linear fit G c = b, as differentiable functions of its system."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import block_diag
from jaxtyping import Bool, Float

from jid.experiment_design.criteria import CRITERIA
from jid.montecarlo.noise import target_noise
from jid.runtime.arrays import norm
from jid.runtime.linalg import left_inverse
from jid.solver.noise import Noise, NoiseOption, noise_by_name
from jid.solver.system import LinearSystem, Readings

# Unit columns are regularised by this ridge, and a direction that it alone holds errs by this much.
_RIDGE, _UNDETERMINED = 1e-9, 1e6
# Noise of no stated size is this share of the spread, or of the reading.
_SMALL = 1e-3


def criterion_of(name: str, system: LinearSystem) -> Array:
    """A criterion of G⁺. The condition number is the certificate's, whose rows are weighted."""
    parts = [part.weighted()[0] if name == "condition" else part.G for part in system.parts()]
    value = jnp.asarray(CRITERIA[name](block_diag(*map(_inverse, parts))))
    if name != "condition":
        return value
    # The ridge of a term that vanishes would pass for a column of its own.
    return jnp.where(is_determined(system), value, jnp.maximum(value, -np.log(_RIDGE)))


def is_determined(system: LinearSystem) -> Bool[Array, ""]:
    """Whether the data hold every direction more firmly than the ridge does."""
    parts = (stop_gradient(part.weighted()[0]) for part in system.parts())
    shares = [_RIDGE * _scales(G) @ abs(_inverse(G)).max(axis=1) for G in parts]
    return jnp.stack(shares).max() < 0.1


def predicted_variance(
    system: LinearSystem, noise: NoiseOption, spreads: Mapping[str, Array]
) -> Float[Array, "terms targets"]:
    """The variance that measurement noise gives each coefficient, to first order.

    A coefficient errs by a row of G⁺ times δb − δG c. Pulling that back to the readings gives its
    sensitivity to every sample exactly, where draws of the noise would be fitted by the search.
    The `spreads` of the readings, and of b under the name "", size the noise if nothing else does.
    """
    G, b = system.weighted()
    (rows, count), targets = G.shape, b.shape[1]
    # For each coefficient of each dictionary: its place, its row of G⁺, and its equation's (−c, 1).
    found = []
    for block in system.blocks or [(range(count), range(targets))]:
        terms, equations = map(np.array, block)
        inverse = _inverse(G[:, terms])
        solved = jnp.eye(count + targets)[count + equations]
        solved = solved.at[:, terms].set(-(inverse[:, :rows] @ b[:, equations]).T)
        i, j = np.indices((len(terms), len(equations))).reshape(2, -1)
        found.append((terms[i], equations[j], inverse[i], solved[j]))
    places, inverses = zip(*((each[:2], each[2]) for each in found), strict=True)
    term, target = np.hstack(places)
    gains = jnp.concatenate([inverse[:, :rows] for inverse in inverses])
    gains, vectors = gains * system.uncertainty.weights, jnp.concatenate([x[3] for x in found])
    held = norm(stop_gradient(b))[target] * _RIDGE * _UNDETERMINED
    ridge = jnp.concatenate([jnp.sum(inverse[:, rows:] ** 2, axis=1) for inverse in inverses])
    variance, first = ridge * jnp.where(held > 0, held, 1.0) ** 2, 0
    if not system.readings:
        if not isinstance(noise, Mapping):
            noise = _sized(Noise(None) if noise is None else Noise.of(noise), spreads.get("", 1.0))
        level = target_noise(system, noise).reshape(rows, -1)
        variance, first = variance + jnp.sum((gains * level.T[target]) ** 2, axis=1), rows
    for readings in system.readings:
        added, first = _through(readings, _levels(readings, noise, spreads), gains, vectors, first)
        variance += added
    if first < rows:
        # Data in hand that have no readings bring their own draws.
        draws = system.uncertainty.draws[:, first:]
        errors = jnp.einsum("kr,drc,kc->dk", gains[:, first:], draws, vectors)
        variance += jnp.sum(errors**2, axis=0) / max(len(draws), 1)
    return jnp.zeros((count, targets)).at[term, target].set(variance)


def _through(
    readings: Readings, levels: Mapping[str, Array], gains: Array, vectors: Array, first: int
) -> tuple[Array, int]:
    """The variances from one shot, whose rows begin at `first`, and where its rows end."""
    noisy = {name: jnp.asarray(readings.values[name], jnp.float64) for name in levels}
    columns, pull_back = jax.vjp(readings.columns, noisy)

    def variance(gain: Array, vector: Array) -> Array:
        (slopes,) = pull_back(jnp.outer(gain, vector))
        return jnp.asarray(sum(jnp.sum((levels[name] * slopes[name]) ** 2) for name in levels))

    last = first + len(columns)
    return jax.vmap(variance)(gains[:, first:last], vectors), last


def _levels(
    readings: Readings, noise: NoiseOption, spreads: Mapping[str, Array]
) -> dict[str, Array]:
    """`noise` overrides what the readings state, which still sizes a constant that has no size."""
    kinds = noise_by_name(noise, readings.values, readings.sensors)
    levels = {}
    for name, kind in (
        kinds or dict.fromkeys(readings.noise or readings.sensors, Noise(None))
    ).items():
        if kind.size is None and not kind.proportional and name in readings.noise:
            levels[name] = readings.noise[name]
        else:
            levels[name] = _sized(kind, spreads.get(name, 1.0)).deviation(readings.values[name])
    return levels


def _sized(noise: Noise, spread: Array | float) -> Noise:
    if noise.size is not None:
        return noise
    return Noise(jnp.asarray(_SMALL if noise.proportional else _SMALL * spread), noise.proportional)


def _scales(G: Array) -> Array:
    norms = norm(stop_gradient(G))
    return jnp.where(norms > 0, norms, _RIDGE)


def _inverse(G: Array) -> Float[Array, "terms padded"]:
    """G⁺, followed by the columns that belong to the ridge; finite even where G is singular."""
    scales = _scales(G)
    padded = jnp.concatenate([G / scales, _RIDGE * jnp.eye(len(scales))])
    return left_inverse(padded) / scales[:, None]
