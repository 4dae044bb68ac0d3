"""One trajectory in blocks of steps: a pure function, differentiable in both modes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from jid.integrate import adaptive
from jid.integrate.adaptive import Allowance, Gathered, Position, judged, next_stop
from jid.integrate.flow import Flow, State
from jid.integrate.forcing import smooth_from
from jid.integrate.lobatto import FRACTIONS, STEPS, LobattoBlock
from jid.integrate.scheme import Scheme
from jid.integrate.switches import Crossings, Switches, inside
from jid.runtime.arrays import EPS, changed, golden_fractions, is_traced, ratio
from jid.runtime.backend import if_any

# Blocks too short to shrink are accepted, as at a jump in the field. This many mean a singularity.
_MOST_FORCED = 200
_BLOCK_SHARE = 0.02
# Samples are recorded this many at a time.
SEGMENT = 64
# While they are, no block of a model is longer than this share of the span, or it may miss a pulse.
LONGEST = 0.05
# Blocks that end early at a switch may use up the budget only this many times more slowly than
# the time passes, and a batch may wait for its members so many times as long as one may take.
_SLACK = 4
# A block that is refused at a threshold tells where that lies, to about this share of its length.
_DOUBT = 1e-5
# A block that crosses a jump is shorter than this share of the span.
_BRIEF = 1e-4


class Handover(NamedTuple):
    """What a block leaves for the next. The `shift` is zero, and has the derivative of the time.

    A threshold lies between the two times of the `bracket`, so blocks end at both.
    """

    shift: Float[Array, ""]
    refused: Bool[Array, ""]
    bracket: Float[Array, " 2"]


Place = Position[Handover]


class Integrator(NamedTuple):
    """Advances in blocks of steps, each as long as the tolerance allows.

    A block ends where the field switches in time, and that end moves with the switch under
    differentiation. So does a brief block in which the state crosses a jump. A field that may stick
    at a jump in its state crosses it in blocks no shorter than `finest`, a share of the span,
    whatever their error.
    """

    flow: Flow
    scheme: Scheme
    span: Float[Array, " 2"]
    max_steps: int
    finest: float = 0.0

    def in_stretches(
        self,
        count: ArrayLike,
        end_of: Callable[[ArrayLike], Array],
        longest: ArrayLike,
        gathered: Gathered,
        take: Callable[[Gathered, Array, LobattoBlock, Array], Gathered],
        close: Callable[[Gathered, Array], tuple[Gathered, list[Array]]],
        rows: int = 1,
    ) -> tuple[Place, Gathered, list[Array]]:
        """As the driver's own, where `take(gathered, stretch, block, accepted)` sees each block."""

        def attempt(
            k: Array, here: Place, gathered: Gathered, end: Array
        ) -> tuple[Place, Gathered]:
            here, block, accepted = self._attempt(here, end, stop_gradient(longest))
            return here, take(gathered, k, block, accepted)

        def closed(
            k: Array, here: Place, gathered: Gathered
        ) -> tuple[Place, Gathered, list[Array]]:
            return here, *close(gathered, k)

        start, most = (self._start(), gathered), _SLACK * self._max_blocks
        last, gathered, totals = adaptive.in_stretches(
            start, count, end_of, attempt, closed, rows, most
        )
        failed = last.failed | (jnp.greater(count, 0) & (last.t < end_of(count - 1)))
        return last._replace(failed=failed), gathered, totals

    def record(
        self, times: Float[Array, " samples"], longest: float = np.inf
    ) -> tuple[Float[Array, "samples states"], Array]:
        """The states at increasing `times` from the start of the span, and whether it failed.

        No block is longer than the `longest` share of the span.
        """
        size, start = min(SEGMENT, len(times) - 1), self.flow.start
        segments = jnp.pad(times[1:], (0, (1 - len(times)) % size), "edge").reshape(-1, size)
        blank, count = jnp.zeros((size, len(start))), len(segments)

        def take(states: Array, stretch: Array, block: LobattoBlock, accepted: Array) -> Array:
            wanted = segments[stretch]
            reached = accepted & (wanted > block.times[0])[:, None]
            return jnp.where(reached, block.at(wanted, self.scheme.implicit), states)

        def close(states: Array, _: Array) -> tuple[Array, list[Array]]:
            return blank, [states]

        last, _, (states,) = self.in_stretches(
            count, lambda k: segments[k, -1], longest * self._duration, blank, take, close, count
        )
        return jnp.vstack([start, states.reshape(-1, len(start))])[: len(times)], last.failed

    def _start(self) -> Place:
        y, t, none = self.flow.start, stop_gradient(self.span[0]), jnp.zeros((), int)
        notes = Handover(self.span[0] - t, jnp.asarray(False), jnp.full(2, -jnp.inf))
        scale, failed = stop_gradient(jnp.abs(y)), ~jnp.isfinite(y).all()
        return Position(t, y, 1e-4 * self._duration, scale, none, none, failed, notes)

    def _attempt(
        self, here: Place, end: Array, longest: ArrayLike
    ) -> tuple[Place, LobattoBlock, Array]:
        """One block, and whether it was accepted. At the `end`, it is not."""
        flow, knot = smooth_from(here.t, self.flow)
        smooth, going, bracket = self._replace(flow=flow), here.short_of(end), here.notes.bracket
        end = jnp.minimum(end, jnp.where(bracket > here.t, bracket, jnp.inf).min())
        stop, shift = smooth._stop(here, stop_gradient(jnp.minimum(end, knot)), longest)
        block, error = smooth._block(here, stop, shift)
        scale, excess = smooth._excess(here, stop_gradient(block), error)
        most_forced = np.inf if self.finest else _MOST_FORCED
        allowed = Allowance(
            self.scheme.order + 1, self._shortest(here.t), self._max_blocks, most_forced
        )
        after, accepted = judged(here, stop, block.states[-1], scale, excess, allowed)
        notes = Handover(jnp.where(accepted, shift, here.notes.shift), ~accepted, bracket)
        after = after._replace(notes=notes)
        if Crossings(flow, kinks=True).exist():
            after = smooth._bracketed(here, after, stop_gradient(block), going & ~accepted)
        if (jumps := Crossings(flow, kinks=False)).exist():
            brief = going & accepted & (block.length < _BRIEF * self._duration)
            delay = if_any(
                brief, lambda: jnp.where(brief, jumps.delay(block), 0.0), lambda: jnp.zeros(())
            )
            gain = jnp.where(brief, stop_gradient(block.rates[0] - block.rates[-1]), 0.0) * delay
            after, block = after._replace(y=after.y + gain), changed(block, delay=delay)
        return after, block, accepted & going

    def _bracketed(self, here: Place, after: Place, block: LobattoBlock, refused: Array) -> Place:
        """A threshold that spoils a block gets a brief one of its own, and the rest stay long."""
        shortest, bracket = self._shortest(here.t), here.notes.bracket
        doubt = jnp.maximum(_DOUBT * block.length, shortest / 2)
        sought = refused & (block.length > 2 * shortest)
        crossings = Crossings(self.flow, kinks=True)
        nowhere = block.times[0], jnp.asarray(False)
        t, found = if_any(sought, lambda: crossings.first(block, doubt / 8), lambda: nowhere)
        found &= sought
        passed = ~refused & (block.times[-1] == bracket).any()
        bracket = jnp.where(found, t + doubt * np.array([-1, 1]), bracket)
        length = jnp.where(found | passed, here.length, after.length)
        return after._replace(length=length, notes=after.notes._replace(bracket=bracket))

    @property
    def _duration(self) -> Array:
        return stop_gradient(self.span[1] - self.span[0])

    @property
    def _max_blocks(self) -> int:
        return max(self.max_steps // STEPS, 8)

    def _shortest(self, t: Array) -> Array:
        rounding = 64 * EPS * jnp.maximum(jnp.abs(t), 1e-6 * self._duration)
        return jnp.maximum(rounding, self.finest * self._duration)

    def _stop(self, here: Place, end: Array, longest: ArrayLike) -> tuple[Array, Array]:
        """Where the next block ends, and the shift of that time. A finished lane idles safely."""
        idle = here.t + self._shortest(here.t)
        stop = stop_gradient(jnp.where(here.t < end, next_stop(here, end, longest), idle))
        # Other nodes keep their places in the span, so that its ends can be differentiated.
        moved, span = self.span - stop_gradient(self.span), stop_gradient(self.span)

        def with_span(t: Array) -> Array:
            return moved[0] + (moved[1] - moved[0]) * (t - span[0]) / self._duration

        if not (switches := Switches(self.flow)).exist():
            return stop, with_span(stop)
        start = stop_gradient(here.t)
        # A switch just past the stop ends this block, since the next would not see it.
        beyond = 2 * stop - inside(stop, start, stop)
        times = inside(start + (stop - start) * FRACTIONS, start, stop).at[-1].set(beyond)
        switch, found = switches.first(times)
        # Very many switches, as in a finely sampled forcing, count only where they spoil a block.
        affordable = (switch - start) * self._max_blocks > _SLACK * self._duration
        ends = found & (affordable | here.notes.refused)
        stop = jnp.where(ends, jnp.minimum(switch, stop), stop)
        moves = ends & (stop < span[1])
        return stop, jnp.where(moves, switches.shift(times[0], switch), with_span(stop))

    def _block(self, here: Place, stop: Array, shift: Array) -> tuple[LobattoBlock, State]:
        start, velocity = stop_gradient(here.t), self.flow.velocity
        times = (start + (stop - start) * FRACTIONS).at[-1].set(stop)
        times += here.notes.shift + (shift - here.notes.shift) * FRACTIONS
        clear = (
            partial(inside, start=start, stop=stop) if Switches(self.flow).exist() else jnp.asarray
        )

        # Newton's absolute tolerance needs states of order one. Powers of two scale exactly.
        unit = jnp.ones_like(here.scale)
        if self.scheme.implicit:
            size = jnp.where(here.scale > 0, here.scale, here.scale.max())
            unit = jnp.ldexp(unit, jnp.frexp(size)[1])
        states, estimate = self.scheme.march(
            lambda t, z: velocity(clear(t), z * unit) / unit,
            times,
            here.y / unit,
            self.flow.short,
        )
        states = states * unit
        block = LobattoBlock(times, clear(times), states, jax.vmap(velocity)(clear(times), states))
        # In a stiff system the defect is the error times the stiffness, and says little.
        error = estimate * unit if self.scheme.implicit else jnp.abs(block.defect)
        return block, stop_gradient(error)

    def _excess(self, here: Place, block: LobattoBlock, error: State) -> tuple[State, Array]:
        """The states' sizes so far, and the block's error over what it may be."""
        scale = jnp.maximum(here.scale, jnp.abs(block.states).max(axis=0))
        # An embedded estimate is that of a lower order, and has its own margin.
        share = 1.0 if self.scheme.implicit else _BLOCK_SHARE
        tolerance = share * self.scheme.rtol * scale + self._rounding(block)
        excess = jnp.max(jnp.where(error == 0, 0.0, error / tolerance))
        finite = jnp.isfinite(block.rates).all() & jnp.isfinite(scale).all()
        return scale, jnp.where(finite, excess, jnp.nan)

    def _rounding(self, block: LobattoBlock) -> State:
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
