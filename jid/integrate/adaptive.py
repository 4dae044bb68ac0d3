"""One trajectory with its own steps: a pure function, differentiable in both modes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Bool, Float, Int

from jid.integrate.flow import Flow, State
from jid.integrate.forcing import smooth_from
from jid.integrate.lobatto import FRACTIONS, STEPS, Block
from jid.integrate.scheme import Scheme
from jid.integrate.switches import Crossings, Switches, inside
from jid.runtime.arrays import EPS, changed, golden_fractions, is_traced, ratio
from jid.runtime.backend import if_any
from jid.runtime.loops import Stages, run_stages

Gathered = TypeVar("Gathered")

_LARGEST_GROWTH, _LARGEST_CUT, _SAFETY = 3.0, 0.1, 0.85
# Blocks too short to shrink are accepted, as at a jump in the field. This many mean a singularity.
_MOST_FORCED = 200
_BLOCK_SHARE = 0.02
# Samples are recorded this many at a time.
SEGMENT = 64
# Blocks that end early at a switch may use up the budget only this many times more slowly than
# the time passes, and a batch may wait for its members so many times as long as one may take.
_SLACK = 4
# A block that is refused at a threshold tells where that lies, to about this share of its length.
_DOUBT = 1e-5
# A block that crosses a jump is shorter than this share of the span.
_BRIEF = 1e-4


class Position(NamedTuple):
    """Where an integration stands. The `shift` is zero, and carries the derivative of `t`.

    A threshold lies between the two times of the `bracket`, so blocks end at both.
    """

    t: Float[Array, ""]
    shift: Float[Array, ""]
    y: State
    length: Float[Array, ""]
    scale: State
    forced: Int[Array, ""]
    blocks: Int[Array, ""]
    failed: Bool[Array, ""]
    refused: Bool[Array, ""]
    bracket: Float[Array, " 2"]

    def short_of(self, end: Array) -> Array:
        return (self.t < end) & ~self.failed


# The number of the stretch, where the integration stands, and what it has gathered.
_Progress = tuple[Array, Position, Gathered]


class Integrator(NamedTuple):
    """Advances in blocks of steps, each as long as the tolerance allows.

    The error of each state is held against the largest size that the state has had, so that no
    absolute tolerance, and no choice of units, comes into it. A block ends where the field
    switches in time, and that end moves with the switch under differentiation. So does a brief
    block in which the state crosses a jump. A field that may
    stick at a jump in its state crosses it in blocks no shorter than `finest`, a share of the span,
    whatever their error.
    """

    flow: Flow
    scheme: Scheme
    span: Float[Array, " 2"]
    max_steps: int
    finest: float = 0.0

    def in_stretches(
        self,
        count: Any,
        end_of: Callable[[Array], Array],
        longest: Any,
        gathered: Gathered,
        take: Callable[[Gathered, Array, Block, Array], Gathered],
        close: Callable[[Gathered, Array], tuple[Gathered, list[Array]]],
        rows: int,
    ) -> tuple[Position, Gathered, list[Array]]:
        """Through `count` stretches of time. Returns where it ends, what it gathered, and totals.

        `take(gathered, stretch, block, accepted)` sees every block. After each stretch, `close`
        gives arrays that are added to the totals' row of that number, or to the last of the `rows`.
        """

        def unfinished(state: _Progress[Gathered]) -> Array:
            return state[1].short_of(end_of(state[0])) & (state[0] < count)

        def step(state: _Progress[Gathered]) -> _Progress[Gathered]:
            stretch, here, gathered = state
            end = jnp.where(stretch < count, stop_gradient(end_of(stretch)), here.t)
            here, block, accepted = self._attempt(here, end, stop_gradient(longest))
            return stretch, here, take(gathered, stretch, block, accepted)

        def closed(state: _Progress[Gathered]) -> tuple[_Progress[Gathered], Array, list[Array]]:
            stretch, here, gathered = state
            gathered, terms = close(gathered, stretch)
            return (stretch + 1, here, gathered), jnp.minimum(stretch, rows - 1), terms

        stages = Stages(lambda state: state[0] < count, unfinished, step, closed)
        start, most = (
            (jnp.zeros((), int), self._start(), gathered),
            _SLACK * self._max_blocks + rows,
        )
        (_, last, gathered), totals = run_stages(stages, start, rows, most)
        failed = last.failed | ((count > 0) & (last.t < end_of(count - 1)))
        return last._replace(failed=failed), gathered, totals

    def record(
        self, times: Float[Array, " samples"], longest: Any = jnp.inf
    ) -> tuple[Float[Array, "samples states"], Array]:
        """The states at increasing `times` from the start of the span, and whether it failed."""
        size, start = min(SEGMENT, len(times) - 1), self.flow.start
        segments = jnp.pad(times[1:], (0, (1 - len(times)) % size), "edge").reshape(-1, size)
        blank, count = jnp.zeros((size, len(start))), len(segments)

        def take(states: Array, stretch: Array, block: Block, accepted: Array) -> Array:
            wanted = segments[stretch]
            reached = accepted & (wanted > block.times[0])[:, None]
            return jnp.where(reached, block.at(wanted, self.scheme.implicit), states)

        last, _, (states,) = self.in_stretches(
            count, lambda k: segments[k, -1], longest, blank, take, lambda x, _: (blank, [x]), count
        )
        return jnp.concatenate([start[None], states.reshape(-1, len(start))])[
            : len(times)
        ], last.failed

    def _start(self) -> Position:
        y, count, span = self.flow.start, jnp.zeros((), int), stop_gradient(self.span)
        return Position(
            t=span[0],
            shift=self.span[0] - span[0],
            y=y,
            length=1e-4 * (span[1] - span[0]),
            scale=stop_gradient(jnp.abs(y)),
            forced=count,
            blocks=count,
            failed=~jnp.isfinite(y).all(),
            refused=jnp.asarray(False),
            bracket=jnp.full(2, -jnp.inf),
        )

    def _attempt(self, here: Position, end: Array, longest: Array) -> tuple[Position, Block, Array]:
        """One block, and whether it was accepted. At the `end`, nothing changes."""
        flow, knot = smooth_from(here.t, self.flow)
        smooth, going = self._replace(flow=flow), here.short_of(end)
        end = jnp.minimum(end, jnp.where(here.bracket > here.t, here.bracket, jnp.inf).min())
        stop, shift = smooth._stop(here, stop_gradient(jnp.minimum(end, knot)), longest)
        block, error = smooth._block(here, stop, shift)
        after, accepted = smooth._control(here, stop_gradient(block), error)
        y = block.states[-1]
        if Crossings(flow, kinks=True).exist():
            after = smooth._bracketed(here, after, stop_gradient(block), going & ~accepted)
        if (jumps := Crossings(flow, kinks=False)).exist():
            brief = going & accepted & (block.length < _BRIEF * (self.span[1] - self.span[0]))
            delay = if_any(
                brief, lambda: jnp.where(brief, jumps.delay(block), 0.0), lambda: jnp.zeros(())
            )
            y += jnp.where(brief, stop_gradient(block.rates[0] - block.rates[-1]), 0.0) * delay
            block = changed(block, delay=delay)
        y, shift = jnp.where(accepted, y, here.y), jnp.where(accepted, shift, here.shift)
        after = after._replace(y=y, shift=shift)
        return jax.tree.map(partial(jnp.where, going), after, here), block, accepted & going

    def _bracketed(self, here: Position, after: Position, block: Block, refused: Array) -> Position:
        """A threshold that spoils a block gets a brief one of its own, and the rest stay long."""
        shortest = self._shortest(here.t)
        doubt, sought = (
            jnp.maximum(_DOUBT * block.length, shortest / 2),
            refused & (block.length > 2 * shortest),
        )
        crossings = Crossings(self.flow, kinks=True)
        nowhere = block.times[0], jnp.asarray(False)
        t, found = if_any(sought, lambda: crossings.first(block, doubt / 8), lambda: nowhere)
        found &= sought
        passed = ~refused & (block.times[-1] == here.bracket).any()
        return after._replace(
            bracket=jnp.where(found, t + doubt * np.array([-1, 1]), here.bracket),
            length=jnp.where(found | passed, here.length, after.length),
        )

    @property
    def _max_blocks(self) -> int:
        return max(self.max_steps // STEPS, 8)

    def _shortest(self, t: Array) -> Array:
        length = stop_gradient(self.span[1] - self.span[0])
        return jnp.maximum(64 * EPS * jnp.maximum(jnp.abs(t), 1e-6 * length), self.finest * length)

    def _stop(self, here: Position, end: Array, longest: Array) -> tuple[Array, Array]:
        """Where the next block ends, and the shift of that time."""
        length, left = jnp.minimum(here.length, longest), end - here.t
        # Two even blocks are better than a long one and a sliver. A finished lane idles safely.
        length = jnp.where(left < 2 * length, left / 2, length)
        stop = jnp.where(left <= jnp.minimum(here.length, longest), end, here.t + length)
        stop = stop_gradient(jnp.where(left > 0, stop, here.t + self._shortest(here.t)))
        # Other nodes keep their places in the span, so that its ends can be differentiated.
        moved, span = self.span - stop_gradient(self.span), stop_gradient(self.span)

        def with_span(t: Array) -> Array:
            return moved[0] + (moved[1] - moved[0]) * (t - span[0]) / (span[1] - span[0])

        if not (switches := Switches(self.flow)).exist():
            return stop, with_span(stop)
        start = stop_gradient(here.t)
        # A switch just past the stop ends this block, since the next would not see it.
        beyond = 2 * stop - inside(stop, start, stop)
        times = inside(start + (stop - start) * FRACTIONS, start, stop).at[-1].set(beyond)
        switch, found = switches.first(times)
        # Very many switches, as in a finely sampled forcing, count only where they spoil a block.
        affordable = (switch - start) * self._max_blocks > _SLACK * (span[1] - span[0])
        ends = found & (affordable | here.refused)
        stop = jnp.where(ends, jnp.minimum(switch, stop), stop)
        moves = ends & (stop < span[1])
        return stop, jnp.where(moves, switches.shift(times[0], switch), with_span(stop))

    def _block(self, here: Position, stop: Array, shift: Array) -> tuple[Block, State]:
        start, velocity = stop_gradient(here.t), self.flow.velocity
        times = (start + (stop - start) * FRACTIONS).at[-1].set(stop)
        times += here.shift + (shift - here.shift) * FRACTIONS
        clear = (
            partial(inside, start=start, stop=stop) if Switches(self.flow).exist() else jnp.asarray
        )

        # Newton's absolute tolerance needs states of order one. Powers of two scale exactly.
        unit = jnp.ones_like(here.scale)
        if self.scheme.implicit:
            size = jnp.where(here.scale > 0, here.scale, here.scale.max())
            unit = jnp.ldexp(unit, jnp.frexp(size)[1])
        states, estimate = self.scheme.march(
            lambda t, z: velocity(clear(t), z * unit) / unit, times, here.y / unit
        )
        states = states * unit
        block = Block(times, clear(times), states, jax.vmap(velocity)(clear(times), states))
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
        length = jnp.maximum(length, shortest)
        after = here._replace(t=t, length=length, scale=scale, forced=forced, blocks=blocks)
        return after._replace(failed=failed, refused=~accepted), accepted

    def _rounding(self, block: Block) -> State:
        """The error that no step can remove: the field's answer to rounding in t and the state."""
        t, y = block.clear_times[-1], block.states[-1]
        # Unequal shares, so that the terms of a difference such as x − y do not cancel.
        shares = 1 + golden_fractions(np.arange(1, len(y) + 1))
        _, change = jax.jvp(self.flow.velocity, (t, y), (t, y * shares))
        change = jnp.nan_to_num(jnp.abs(stop_gradient(change)), nan=0.0, posinf=0.0)
        if self.scheme.implicit:
            change = jnp.minimum(change, ratio(jnp.abs(y).max(), block.length))
        rate, narrow = jnp.abs(block.rates[-1]), self.flow.precision - EPS
        coarse = narrow * block.length * (change + rate) if narrow else 0.0
        return 16 * EPS * (block.length * change + jnp.abs(t) * rate) + coarse


def require_success(failed: Array, max_steps: int) -> None:
    if not is_traced(failed) and failed:
        raise RuntimeError(
            "The simulation failed: the state blew up, or it needs more than "
            f"max_steps={max_steps:,} (if it is stiff, try solver=diffrax.Kvaerno5())."
        )
