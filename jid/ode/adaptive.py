"""One trajectory with its own steps: a pure function, differentiable in both modes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Bool, Float, Int

from jid.ode.flow import Flow, State
from jid.ode.forcing import smooth_from
from jid.ode.lobatto import FRACTIONS, STEPS, Block
from jid.ode.scheme import Scheme
from jid.runtime.arrays import EPS, golden_fractions, is_traced, ratio

Total = TypeVar("Total")

_LARGEST_GROWTH, _LARGEST_CUT, _SAFETY = 3.0, 0.1, 0.85
# Blocks too short to shrink are accepted, as at a jump in the field. This many mean a singularity.
_MOST_FORCED = 200
_BLOCK_SHARE = 0.02
# Samples are recorded this many at a time.
SEGMENT = 64
# Integrals take in this many blocks at a time, since their sums go through memory each time.
_GROUP = 4


class Position(NamedTuple):
    """Where an integration stands."""

    t: Float[Array, ""]
    y: State
    length: Float[Array, ""]
    scale: State
    forced: Int[Array, ""]
    blocks: Int[Array, ""]
    failed: Bool[Array, ""]

    def short_of(self, end: Array) -> Array:
        return (self.t < end) & ~self.failed


class Nodes(NamedTuple):
    """Points of a trajectory, with their weights in an integral over time."""

    times: Float[Array, " nodes"]
    weights: Float[Array, " nodes"]
    states: Float[Array, "nodes states"]
    rates: Float[Array, "nodes states"]


class Integrator(NamedTuple):
    """Advances in blocks of steps, each as long as the tolerance allows.

    The error of each state is held against the largest size that the state has had, so that no
    absolute tolerance, and no choice of units, comes into it. No block passes a knot of a
    sampled forcing. A field that may stick at a jump crosses it in blocks no shorter than `finest`,
    a share of the span, whatever their error.
    """

    flow: Flow
    scheme: Scheme
    span: Float[Array, " 2"]
    max_steps: int
    finest: float = 0.0

    def start(self) -> Position:
        y, count = self.flow.start, jnp.zeros((), int)
        length = 1e-4 * (self.span[1] - self.span[0])
        scale = stop_gradient(jnp.abs(y))
        return Position(self.span[0], y, length, scale, count, count, ~jnp.isfinite(y).all())

    def integrate(
        self, end: Array, longest: Array, total: Total, add: Callable[[Total, Nodes], Total]
    ) -> tuple[Position, Total]:
        """From the start to `end`, folding the nodes of several blocks at a time into `total`."""

        def one(here: Position, _: None) -> tuple[Position, Nodes]:
            after, block, accepted = self._attempt(here, end, longest)
            # A refused block may not be finite, so it takes the place of its start.
            states = jnp.where(accepted, block.states, block.states[0])
            weights, rates = (jnp.where(accepted, own, 0.0) for own in (block.weights, block.rates))
            return after, Nodes(jnp.where(accepted, block.times, here.t), weights, states, rates)

        def several(here: Position, total: Total) -> tuple[Position, Total]:
            here, nodes = jax.lax.scan(one, here, length=_GROUP)
            return here, add(total, Nodes(*(own.reshape(-1, *own.shape[2:]) for own in nodes)))

        return self._until(end, several, (self.start(), total), self._max_blocks / _GROUP + 1)

    def record(
        self, times: Float[Array, " samples"], longest: Any = jnp.inf
    ) -> tuple[Float[Array, "samples states"], Array]:
        """The states at increasing `times` from the start of the span, and whether it failed."""

        def segment(here: Position, wanted: Array) -> tuple[Position, Array]:
            def fill(here: Position, states: Array) -> tuple[Position, Array]:
                here, block, accepted = self._attempt(here, wanted[-1], longest)
                reached = accepted & (wanted > block.times[0])[:, None]
                return here, jnp.where(reached, block.at(wanted, self.scheme.implicit), states)

            states = jnp.zeros((len(wanted), len(here.y)))
            return self._until(wanted[-1], fill, (here, states), self._max_blocks)

        size = min(SEGMENT, len(times) - 1)
        segments = jnp.pad(times[1:], (0, (1 - len(times)) % size), "edge").reshape(-1, size)
        first = self.start()
        last, states = jax.lax.scan(jax.checkpoint(segment, prevent_cse=False), first, segments)
        states = jnp.concatenate([first.y[None], states.reshape(-1, len(first.y))])
        return states[: len(times)], last.failed

    def _until(
        self, end: Array, turn: Callable[..., Any], carry: tuple[Position, Total], most: float
    ) -> tuple[Position, Total]:
        """Repeat `turn(*carry)` up to `end`, but at `most` so many times."""
        # Either way, the memory for a gradient is set by the checkpoints and not by the horizon.
        base = math.ceil(most ** (1 / 3) - 1e-9)
        loop: dict[str, Any] = {"kind": "bounded", "base": base, "max_steps": base**3 - 1}
        if self.scheme.reverse_only:
            loop = {"kind": "checkpointed", "checkpoints": base}
        position, total = eqxi.while_loop(
            lambda own: own[0].short_of(end), lambda own: turn(*own), carry, **loop
        )
        return position._replace(failed=position.failed | (position.t < end)), total

    def _attempt(self, here: Position, end: Array, longest: Array) -> tuple[Position, Block, Array]:
        """One block, and whether it was accepted. At the `end`, nothing changes."""
        flow, knot = smooth_from(here.t, self.flow)
        smooth, going = self._replace(flow=flow), here.short_of(end)
        block, error = smooth._block(here, jnp.minimum(end, knot), longest)
        after, accepted = smooth._control(here, stop_gradient(block), error)
        after = after._replace(y=jnp.where(accepted, block.states[-1], here.y))
        return jax.tree.map(partial(jnp.where, going), after, here), block, accepted & going

    @property
    def _max_blocks(self) -> int:
        return max(self.max_steps // STEPS, 8)

    def _shortest(self, t: Array) -> Array:
        length = self.span[1] - self.span[0]
        return jnp.maximum(64 * EPS * jnp.maximum(jnp.abs(t), 1e-6 * length), self.finest * length)

    def _block(self, here: Position, end: Array, longest: Array) -> tuple[Block, State]:
        length, left = jnp.minimum(here.length, longest), end - here.t
        # Two even blocks are better than a long one and a sliver. A finished lane idles safely.
        length = jnp.where(left < 2 * length, left / 2, length)
        stop = jnp.where(left <= jnp.minimum(here.length, longest), end, here.t + length)
        stop = jnp.where(left > 0, stop, here.t + self._shortest(here.t))
        times = stop_gradient((here.t + (stop - here.t) * FRACTIONS).at[-1].set(stop))
        # The nodes keep their places in the span, so that its ends can be differentiated.
        moved, span = self.span - stop_gradient(self.span), stop_gradient(self.span)
        times += moved[0] + (moved[1] - moved[0]) * (times - span[0]) / (span[1] - span[0])

        # Newton's absolute tolerance needs states of order one. Powers of two scale exactly.
        unit = jnp.ones_like(here.scale)
        if self.scheme.implicit:
            size = jnp.where(here.scale > 0, here.scale, here.scale.max())
            unit = jnp.ldexp(unit, jnp.frexp(size)[1])
        states, estimate = self.scheme.march(
            lambda t, z: self.flow.velocity(t, z * unit) / unit, times, here.y / unit
        )
        states = states * unit
        block = Block(times, states, jax.vmap(self.flow.velocity)(times, states))
        # In a stiff system the defect is the error times the stiffness, and says little.
        error = estimate * unit if self.scheme.implicit else jnp.abs(block.defect)
        return block, stop_gradient(error)

    def _control(self, here: Position, block: Block, error: State) -> tuple[Position, Array]:
        scale = jnp.maximum(here.scale, jnp.abs(block.states).max(axis=0))
        # An embedded estimate is that of a lower order, and has its own margin.
        share = 1.0 if self.scheme.implicit else _BLOCK_SHARE
        tolerance = share * self.scheme.rtol * scale + self._rounding(block)
        excess = jnp.max(jnp.where(error == 0, 0.0, error / tolerance))
        finite = jnp.isfinite(block.rates).all() & jnp.isfinite(scale).all() & ~jnp.isnan(excess)
        excess = jnp.where(finite, excess, jnp.inf)
        shortest = self._shortest(here.t)
        too_short = (excess > 1) & (here.length <= shortest)
        accepted = (excess <= 1) | (too_short & finite)

        factor = _SAFETY * excess ** (-1 / (self.scheme.order + 1))
        length = block.length * jnp.clip(factor, _LARGEST_CUT, _LARGEST_GROWTH)
        # A block cut short by the end of a segment says nothing against the length before it.
        length = jnp.where(factor > _LARGEST_GROWTH, jnp.maximum(length, here.length), length)
        forced, blocks = here.forced + too_short * (not self.finest), here.blocks + 1
        failed = (too_short & ~finite) | (forced > _MOST_FORCED) | (blocks > self._max_blocks)
        t, scale = (
            jnp.where(accepted, block.times[-1], here.t),
            jnp.where(accepted, scale, here.scale),
        )
        return Position(
            t, here.y, jnp.maximum(length, shortest), scale, forced, blocks, failed
        ), accepted

    def _rounding(self, block: Block) -> State:
        """The error that no step can remove: the field's answer to rounding in t and the state."""
        t, y = block.times[-1], block.states[-1]
        # Unequal shares, so that the terms of a difference such as x − y do not cancel.
        shares = 1 + golden_fractions(np.arange(1, len(y) + 1))
        _, change = jax.jvp(self.flow.velocity, (t, y), (t, y * shares))
        change = jnp.nan_to_num(jnp.abs(stop_gradient(change)), nan=0.0, posinf=0.0)
        if self.scheme.implicit:
            change = jnp.minimum(change, ratio(jnp.abs(y).max(), block.length))
        return 16 * EPS * (block.length * change + jnp.abs(t * block.rates[-1]))


def require_success(failed: Array, max_steps: int) -> None:
    if not is_traced(failed) and failed:
        raise RuntimeError(
            "The simulation failed: the state blew up, or it needs more than "
            f"max_steps={max_steps:,} (if it is stiff, try solver=diffrax.Kvaerno5())."
        )
