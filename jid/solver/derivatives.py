"""Derivatives of a recovery: true ones for its fit and spectrum, and a refusal for its bounds."""

import functools
from collections.abc import Callable

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jid.runtime.arrays import NumArray, is_traced
from jid.runtime.backend import stop_gradient


def with_derivative(
    values: Array, afresh: Callable[..., Array], matrix: Array, *fixed: NumArray
) -> Array:
    """The known `values` of `afresh(matrix, *fixed)`, which runs only if it is differentiated."""
    return _known(afresh, values, matrix, fixed) if is_traced(matrix) else values


def without_derivative(values: Array, cause: Array, name: str) -> Array:
    """`values` depend on `cause`, but in a way that has no derivative.

    Reverse mode raises if it needs one. Forward mode cannot know what is needed, and gives NaN.
    """
    return _refusing(stop_gradient(values), cause, name) if is_traced(cause) else values


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _known(afresh: Callable[..., Array], values: Array, matrix: Array, fixed: PyTree) -> Array:
    return values


@_known.defjvp
def _known_jvp(
    afresh: Callable[..., Array], primals: PyTree, tangents: PyTree
) -> tuple[Array, Array]:
    _, matrix, fixed = primals
    change = jax.jvp(lambda moved: afresh(moved, *fixed), (matrix,), tangents[1:2])[1]
    return _known(afresh, *primals), change


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _refusing(values: Array, cause: Array, name: str) -> Array:
    return values


@_refusing.defjvp
def _refusing_jvp(name: str, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    message = (
        f"certificate.{name} has no derivative, because the data's error is estimated in steps. "
        "Differentiate the residual, the condition or jid.log_phi, or use jax.lax.stop_gradient."
    )
    unknown = jnp.full_like(primals[0], jnp.nan) * tangents[1].ravel()[0]
    return _refusing(*primals, name), eqxi.nondifferentiable_backward(unknown, msg=message)
