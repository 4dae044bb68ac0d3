"""A system with weighted rows and unit columns, so that no decision depends on units."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jid.runtime.arrays import EPS, is_traced, norm
from jid.solver.system import LinearSystem

_LEAST_ROWS, _MOST_PADDED = 64, 100_000
_BY_ROW = ("weights", "bound", "deviation", "drift", "target_noise")


class Scaled(eqx.Module):
    """[G | b] and its `Uncertainty` in those units. An invalid system is all zeros."""

    columns: Float[Array, "rows columns"]
    scales: Float[Array, " columns"]
    bound: Float[Array, " columns"]
    draws: Float[Array, "draws rows columns"]
    jacobian: Float[Array, "probes terms"]
    deviation: Float[Array, "some columns"]
    drift: Float[Array, "rows terms"] | None
    target_noise: Float[Array, "rows targets"] | None
    level: Float[Array, ""]
    bias: Float[Array, ""]
    allowance: Float[Array, ""]
    rows: Float[Array, ""]
    valid: Bool[Array, ""]

    @property
    def terms(self) -> int:
        return self.jacobian.shape[1]

    def noise(self, vectors: Float[Array, "columns n"]) -> Float[Array, " n"]:
        """The RMS norm of the random error in [G | b] v, for each column v."""
        power = jnp.sum((self.draws @ vectors) ** 2, (0, 1)) / max(len(self.draws), 1)
        if self.target_noise is not None:
            power += jnp.sum(self.target_noise**2, axis=0) @ vectors[self.terms :] ** 2
        return jnp.sqrt(power)


def padded(system: LinearSystem) -> LinearSystem:
    """A known system with rows of no weight added, so that few shapes need compiling."""
    system, rows = system.with_readings(()), len(system.G)
    if is_traced(system) or system.G.size > _MOST_PADDED:
        return system
    extra = max(2 ** (rows - 1).bit_length(), _LEAST_ROWS) - rows

    def pad(array: Array, axis: int = 0) -> np.ndarray:
        return np.pad(array, [(0, extra * (own == axis)) for own in range(array.ndim)])

    errors = system.uncertainty
    by_row = {name: jax.tree.map(pad, getattr(errors, name)) for name in _BY_ROW}
    errors = dataclasses.replace(errors, draws=pad(errors.draws, 1), **by_row)
    return eqx.tree_at(
        lambda s: (s.G, s.b, s.uncertainty), system, (pad(system.G), pad(system.b), errors)
    )


def scale(system: LinearSystem) -> Scaled:
    terms = system.G.shape[1]
    columns = jnp.column_stack([system.G, system.b])
    finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((columns, system.uncertainty))]
    valid = system.valid & jnp.stack(finite).all()
    # LAPACK iterates long on NaN, and a NaN in one lane would reach every gradient.
    columns, errors = jax.tree.map(
        lambda leaf: jnp.where(valid, leaf, 0.0), (columns, system.uncertainty)
    )
    weights = errors.weights[:, None]
    norms = norm(jax.lax.stop_gradient(weights * columns))
    bound = norm(weights * errors.bound)
    # A column that is smaller than its error by more than this is zero, whatever its digits say.
    scales = jnp.maximum(norms, EPS * bound)
    scales = jnp.where(scales > 0, scales, 1.0)
    rows = jnp.sum(errors.weights > 0, dtype=float)
    factorisation = EPS * (8 + 2 * jnp.sqrt(jnp.maximum(rows, terms)))
    deviation = columns[:0] if errors.deviation is None else weights * errors.deviation
    in_b = errors.target_noise
    return Scaled(
        columns=weights * columns / scales,
        scales=scales,
        bound=bound / scales + factorisation,
        draws=weights * errors.draws / scales,
        jacobian=errors.jacobian / scales[:terms],
        deviation=deviation / scales,
        drift=None if errors.drift is None else weights * errors.drift / scales[:terms],
        target_noise=None if in_b is None else weights * in_b / scales[terms:],
        level=errors.level,
        bias=errors.bias,
        allowance=errors.allowance,
        rows=rows,
        valid=valid,
    )
