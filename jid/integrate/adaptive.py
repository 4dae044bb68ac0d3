"""The driver for steps that adapt: the loop, and the control of their length.

What one attempt takes is the caller's: a block of steps on quadrature nodes (`blocks.py`), or one
step with its sensitivities (`stepping.py`).
"""

from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, PyTree

from jid.runtime.loops import Leaves, Stages, run_stages

Notes = TypeVar("Notes")
Gathered = TypeVar("Gathered")

_LARGEST_GROWTH, _LARGEST_CUT, _SAFETY = 5.0, 0.1, 0.85


class Position(NamedTuple, Generic[Notes]):
    """Where an integration stands.

    Attributes:
        length: That of the next attempt, unless something cuts it short.
        scale: The largest size that each state has had. Errors are held against it, so that no
            choice of units comes into them.
        forced: How many attempts were too short to shrink, and were accepted whatever their error.
        notes: What else one attempt leaves for the next.
    """

    t: Float[Array, ""]
    y: Float[Array, " states *columns"]
    length: Float[Array, ""]
    scale: Float[Array, " states"]
    attempts: Int[Array, ""]
    forced: Int[Array, ""]
    failed: Bool[Array, ""]
    notes: Notes

    def short_of(self, end: Array) -> Array:
        return (self.t < end) & ~self.failed


class Allowance(NamedTuple):
    """The error falls as this `power` of the length. A run fails past either of the two counts."""

    power: int
    shortest: ArrayLike
    attempts: ArrayLike
    forced: float


def next_stop(here: Position[Notes], end: Array, longest: ArrayLike) -> Array:
    """Two even steps are better than a long one and a sliver."""
    wanted, left = jnp.minimum(here.length, longest), end - here.t
    return jnp.where(left <= wanted, end, here.t + jnp.minimum(wanted, left / 2))


def judged(
    here: Position[Notes], stop: Array, y: Array, scale: Array, excess: Array, allowed: Allowance
) -> tuple[Position[Notes], Array]:
    """The position after an attempt to reach `y` at `stop`, and whether it was accepted.

    The `excess` is its error over what that may be, or NaN if it did not stay finite.
    """
    finite = ~jnp.isnan(excess)
    excess = jnp.where(finite, excess, jnp.inf)
    too_short = (excess > 1) & (here.length <= allowed.shortest)
    accepted = (excess <= 1) | (too_short & finite)

    factor = _SAFETY * excess ** (-1 / allowed.power)
    length = (stop - here.t) * jnp.clip(factor, _LARGEST_CUT, _LARGEST_GROWTH)
    # An attempt that was cut short says nothing against the length before it.
    length = jnp.where(factor > _LARGEST_GROWTH, jnp.maximum(length, here.length), length)
    attempts, forced = here.attempts + 1, here.forced + too_short
    return Position(
        t=jnp.where(accepted, stop, here.t),
        y=jnp.where(accepted, y, here.y),
        length=jnp.maximum(length, allowed.shortest),
        scale=jnp.where(accepted, scale, here.scale),
        attempts=attempts,
        forced=forced,
        failed=(too_short & ~finite) | (forced > allowed.forced) | (attempts > allowed.attempts),
        notes=here.notes,
    ), accepted


def in_stretches(
    start: tuple[Position[Notes], Gathered],
    count: ArrayLike,
    end_of: Callable[[Array], Array],
    attempt: Callable[[Array, Position[Notes], Gathered, Array], tuple[Position[Notes], Gathered]],
    close: Callable[[Array, Position[Notes], Gathered], tuple[Position[Notes], Gathered, Leaves]],
    rows: int,
    most: int | None = None,
) -> tuple[Position[Notes], Gathered, Leaves]:
    """Through `count` stretches of time. Returns where it ends, what it gathered, and totals.

    It repeats `attempt(stretch, here, gathered, end)` until the stretch's end. Then `close` gives
    arrays that are added to the totals' row of that number, or to the last of the `rows`.

    Reverse mode needs room for the `most` attempts. Without that the loop compiles faster, and
    there must be as many `rows` as stretches.
    """

    def going(state: PyTree) -> Array:
        return state[0] < count

    def unfinished(state: PyTree) -> Array:
        return going(state) & state[1].short_of(end_of(state[0]))

    def step(state: PyTree) -> PyTree:
        stretch, here, gathered = state
        end = jnp.where(going(state), stop_gradient(end_of(stretch)), here.t)
        after, gathered = attempt(stretch, here, gathered, end)
        if most is not None:
            # A whole batch then takes each turn, and a member that waits must stay where it is.
            after = jax.tree.map(partial(jnp.where, unfinished(state)), after, here)
        return stretch, after, gathered

    def closed(state: PyTree) -> tuple[PyTree, Array, Leaves]:
        here, gathered, terms = close(*state)
        return (state[0] + 1, here, gathered), jnp.minimum(state[0], rows - 1), terms

    def whole(state: PyTree, nothing: None) -> tuple[PyTree, Leaves]:
        state, _, terms = closed(jax.lax.while_loop(unfinished, step, state))
        return state, terms

    first = jnp.zeros((), int), *start
    if most is None:
        (_, last, gathered), totals = jax.lax.scan(whole, first, length=rows)
    else:
        stages = Stages(going, unfinished, step, closed)
        (_, last, gathered), totals = run_stages(stages, first, rows, most + rows)
    return last, gathered, totals
