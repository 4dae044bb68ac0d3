"""Newton–Krylov for a preconditioned residual, differentiated through its root."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import bicgstab
from jaxtyping import Bool, Float

from jid.runtime.arrays import EPS

Vector = Float[Array, " unknowns"]

_MOST_TRIES, _MOST_KRYLOV = 40, 40
_SHORTEST_STEP, _CONTRACTION = 1 / 64, 0.25
# The share of the residual that a step's linear solve may leave.
_FORCING = 1e-6
# Relative residuals: from the first, one more step reaches rounding; past the second, it failed.
_CLOSE, _ACCEPTED = 1e-10, 1e-8


class _Iterate(NamedTuple):
    """`point` is the best so far; the next try is `point + length·step`."""

    point: Vector
    size: Array
    step: Vector
    length: Array
    tries: Array


def root(residual: Callable[[Vector], Vector], start: Vector) -> tuple[Vector, Bool[Array, ""]]:
    """A zero of `residual`, whose Jacobian is near the identity, and whether one was found."""
    solution, size = jax.lax.custom_root(residual, start, _search, _tangent_solve, has_aux=True)
    return solution, size <= _ACCEPTED * jnp.linalg.norm(jax.lax.stop_gradient(solution))


def _chord(residual: Callable[[Vector], Vector], start: Vector) -> _Iterate:
    """Steps that take the Jacobian for the identity. They cost a fifth of Newton's.

    The result's size is infinite if they slowed down before they reached rounding.
    """

    def attempt(carry: tuple[_Iterate, Array]) -> tuple[_Iterate, Array]:
        state, _ = carry
        point = state.point + state.step
        value = residual(point)
        size = jnp.linalg.norm(value)
        fast, length = size < _CONTRACTION * state.size, jnp.linalg.norm(point)
        # The step from here should shrink the residual as the last one did.
        done = (size <= _CLOSE * length) & (size**2 <= EPS / 2 * length * state.size)
        moved = state._replace(point=point, size=size, step=-value)
        stalled = state._replace(size=jnp.asarray(jnp.inf), step=jnp.zeros_like(point))
        return _either(fast, moved, stalled), fast & ~done

    first = _Iterate(
        start, jnp.asarray(jnp.inf), jnp.zeros_like(start), jnp.ones(()), jnp.asarray(0)
    )
    return jax.lax.while_loop(lambda carry: carry[1], attempt, (first, jnp.asarray(True)))[0]


def _either(condition: Array, first: _Iterate, second: _Iterate) -> _Iterate:
    return jax.tree.map(lambda one, other: jnp.where(condition, one, other), first, second)


def _search(residual: Callable[[Vector], Vector], start: Vector) -> tuple[Vector, Array]:
    def unfinished(state: _Iterate) -> Array:
        close = state.size <= _CLOSE * jnp.linalg.norm(state.point)
        return ~close & (state.length >= _SHORTEST_STEP) & (state.tries < _MOST_TRIES)

    def attempt(state: _Iterate) -> _Iterate:
        point = state.point + state.length * state.step
        value, jacobian = jax.linearize(residual, point)
        size = jnp.linalg.norm(value)
        better = size < (1 - 1e-4 * state.length) * state.size
        # A zero on the right ends the linear solve at once, for a step that is to be halved.
        right = jnp.where(better, -value, 0.0)
        step, _ = bicgstab(jacobian, right, tol=_FORCING, maxiter=_MOST_KRYLOV)
        accepted = _Iterate(point, size, step, jnp.ones(()), state.tries + 1)
        refused = state._replace(length=state.length / 2, tries=state.tries + 1)
        return _either(better, accepted, refused)

    last = jax.lax.while_loop(unfinished, attempt, _chord(residual, start))
    polish = (last.length == 1) & jnp.isfinite(last.step).all()
    return last.point + jnp.where(polish, last.step, 0.0), last.size


def _tangent_solve(jacobian: Callable[[Vector], Vector], right: Vector) -> Vector:
    def solve(operator: Callable[[Vector], Vector], vector: Vector) -> Vector:
        return bicgstab(operator, vector, tol=1e-12, maxiter=5 * _MOST_KRYLOV)[0]

    # On its own, bicgstab closes over its right-hand side, and so cannot be transposed here.
    return jax.lax.custom_linear_solve(jacobian, right, solve, solve)
