"""Derivatives of a recovery: true ones for its fit and spectrum, and a refusal for its bounds."""

import functools
from collections.abc import Callable

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jid.runtime.arrays import NumArray, is_traced
from jid.runtime.backend import stop_gradient


def with_derivative(
    values: NumArray, afresh: Callable[..., NumArray], matrix: NumArray, *fixed: NumArray
) -> NumArray:
    """The known `values` of `afresh(matrix, *fixed)`, which runs only if it is differentiated."""
    return _known(afresh, values, matrix, fixed) if is_traced(matrix) else values


def without_derivative(values: NumArray, cause: NumArray, name: str) -> NumArray:
    """`values` depend on `cause`, but in a way that has no derivative.

    Reverse mode raises if it needs one. Forward mode cannot know what is needed, and gives NaN.
    """
    return _refusing(stop_gradient(values), cause, name) if is_traced(cause) else values


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _known(
    afresh: Callable[..., NumArray], values: NumArray, matrix: NumArray, fixed: PyTree
) -> NumArray:
    return values


@_known.defjvp
def _known_jvp(
    afresh: Callable[..., NumArray], primals: PyTree, tangents: PyTree
) -> tuple[NumArray, NumArray]:
    _, matrix, fixed = primals
    change = jax.jvp(lambda moved: afresh(moved, *fixed), (matrix,), tangents[1:2])[1]
    return _known(afresh, *primals), change


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _refusing(values: NumArray, cause: NumArray, name: str) -> NumArray:
    return values


@_refusing.defjvp
def _refusing_jvp(name: str, primals: PyTree, tangents: PyTree) -> tuple[NumArray, NumArray]:
    message = (
        f"certificate.{name} has no derivative, because the data's error is estimated in steps. "
        "Differentiate the residual, the condition or jid.log_phi, or use jax.lax.stop_gradient."
    )
    unknown = jnp.full_like(primals[0], jnp.nan) * tangents[1].ravel()[0]
    return _refusing(*primals, name), eqxi.nondifferentiable_backward(unknown, msg=message)
