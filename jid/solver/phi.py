"""φ, the determinant whose zeros are the inputs that identify nothing."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from jid.runtime.arrays import EPS, norm, require_x64
from jid.runtime.linalg import left_inverse, triangle
from jid.runtime.vector.primitive import vectorised
from jid.solver.system import LinearSystem, require_system


def phi(system: LinearSystem) -> Float[Array, ""]:
    """The determinant whose zeros are the inputs that do not identify a system.

    Args:
        system: One system; use `jax.vmap` for a batch.

    Returns:
        det G if G is square, √det(GᵀG) if it is tall, zero if it is wide; NaN for a failed trial.
    """
    require_x64()
    require_system(system, "phi")
    return functools.reduce(operator.mul, (_phi(p.G, p.valid) for p in system.parts()))


def log_phi(system: LinearSystem) -> Float[Array, ""]:
    """log |φ|, which never overflows. Its derivatives stay finite where G is singular.

    Args:
        system: One system; use `jax.vmap` for a batch.

    Returns:
        A number that grows as the data determine the coefficients better; NaN for a failed trial.
    """
    require_x64()
    require_system(system, "log_phi")
    return functools.reduce(operator.add, (_log_phi(p.G, p.valid) for p in system.parts()))


@jax.jit
@vectorised
def _phi(G: Array, valid: Array) -> Array:
    if len(G) == G.shape[1]:
        return jnp.where(valid, jnp.linalg.det(jnp.where(valid, G, 0.0)), jnp.nan)
    return jnp.exp(_log_phi(G, valid))


@jax.jit
@vectorised
def _log_phi(G: Array, valid: Array) -> Array:
    rows, terms = G.shape
    valid = valid & jnp.isfinite(G).all()
    G = jnp.where(valid, G, 0.0)
    norms = norm(stop_gradient(G))
    scales = jnp.where(norms > 0, norms, 1.0)
    # The ridge is below rounding, and only keeps the factor invertible.
    value = _log_volume(jnp.concatenate([G / scales, EPS / 16 * jnp.eye(terms)]))
    singular = (rows < terms) | (norms == 0).any()
    offset = jnp.where(valid, jnp.where(singular, -jnp.inf, jnp.log(scales).sum()), jnp.nan)
    return value + offset


@jax.custom_jvp
def _log_volume(matrix: Float[Array, "rows n"]) -> Float[Array, ""]:
    return jnp.log(jnp.abs(jnp.diag(triangle(matrix)))).sum()


@_log_volume.defjvp
def _log_volume_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # d ½ log det(AᵀA) = tr(A⁺ dA), which needs no derivative of a factorisation.
    (matrix,), (change,) = primals, tangents
    return _log_volume(matrix), jnp.sum(left_inverse(matrix).T * change)
