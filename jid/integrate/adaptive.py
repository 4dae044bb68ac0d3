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
from jaxtyping import Bool, Float, Int

from jid.runtime.loops import Stages, run_stages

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

    @property
    def blocks(self) -> Array:
        return self.attempts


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


class Progress(NamedTuple, Generic[Notes, Gathered]):
    """The number of a stretch of time, where the integration stands, and what it has gathered."""

    stretch: Int[Array, ""]
    here: Position[Notes]
    gathered: Gathered


def in_stretches(
    start: Position[Notes],
    gathered: Gathered,
    count: ArrayLike,
    end_of: Callable[[Progress[Notes, Gathered]], Array],
    attempt: Callable[[Progress[Notes, Gathered], Array], Progress[Notes, Gathered]],
    close: Callable[[Progress[Notes, Gathered]], tuple[Progress[Notes, Gathered], list[Array]]],
    rows: int,
    most: int,
) -> tuple[Progress[Notes, Gathered], list[Array]]:
    """Through `count` stretches, each by `attempt(progress, end)` until its end; and the totals.

    After each stretch, `close` gives arrays that are added to the totals' row of that number, or to
    the last of the `rows`. A member of a batch that waits for the others stays where it is. Reverse
    mode has room for the `most` attempts.
    """

    def going(now: Progress[Notes, Gathered]) -> Array:
        return now.stretch < count

    def unfinished(now: Progress[Notes, Gathered]) -> Array:
        return going(now) & now.here.short_of(end_of(now))

    def step(now: Progress[Notes, Gathered]) -> Progress[Notes, Gathered]:
        after = attempt(now, jnp.where(going(now), stop_gradient(end_of(now)), now.here.t))
        here = jax.tree.map(partial(jnp.where, unfinished(now)), after.here, now.here)
        return after._replace(here=here)

    def closed(now: Progress[Notes, Gathered]) -> tuple[Progress[Notes, Gathered], Array, list]:
        after, terms = close(now)
        return after._replace(stretch=now.stretch + 1), jnp.minimum(now.stretch, rows - 1), terms

    first = Progress(jnp.zeros((), int), start, gathered)
    return run_stages(Stages(going, unfinished, step, closed), first, rows, most + rows)
