"""Derivatives of a certificate: true ones for its spectrum, and a refusal for its bounds."""

import functools
from typing import Any

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jid.runtime.arrays import is_traced, norm, ratio
from jid.runtime.backend import stop_gradient


def singular_values_of(values: Float[Array, " n"], matrix: Float[Array, "rows n"]) -> Array:
    """The known singular `values` of a matrix with unit columns, as a function of that matrix."""
    return _singular_values(values, matrix) if is_traced(matrix) else values


def without_derivative(values: Any, cause: Array, name: str) -> Array:
    """`values` depend on `cause`, but in a way that has no derivative.

    Reverse mode raises if it needs one. Forward mode cannot know what is needed, and gives NaN.
    """
    return _refusing(stop_gradient(values), cause, name) if is_traced(cause) else values


@jax.custom_jvp
def _singular_values(values: Array, matrix: Array) -> Array:
    return values


@_singular_values.defjvp
def _singular_values_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    def afresh(matrix: Array) -> Array:
        missing = max(matrix.shape[1] - len(matrix), 0)
        return jnp.pad(jnp.linalg.svdvals(ratio(matrix, norm(matrix))), (0, missing))

    return _singular_values(*primals), jax.jvp(afresh, primals[1:], tangents[1:])[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _refusing(values: Array, cause: Array, name: str) -> Array:
    return values


@_refusing.defjvp
def _refusing_jvp(name: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    message = (
        f"certificate.{name} has no derivative, because the data's error is estimated in steps. "
        "Differentiate the residual, the condition or jid.log_phi, or use jax.lax.stop_gradient."
    )
    unknown = jnp.full_like(primals[0], jnp.nan) * tangents[1].ravel()[0]
    return _refusing(*primals, name), eqxi.nondifferentiable_backward(unknown, msg=message)
