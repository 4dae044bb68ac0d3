"""One lane of `stepping.py`: a run through a block of samples, with its sensitivities."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jid.formula.dynamics import Dynamics, Forcings
from jid.formula.events import REST, ROW
from jid.integrate import rosenbrock
from jid.integrate.adaptive import Allowance, Position, in_stretches, judged, next_stop
from jid.integrate.crossing import Extended, Thresholds
from jid.integrate.forcing import polynomial
from jid.integrate.instants import acted, after_events, fired, turned
from jid.integrate.methods import explicit_step, with_columns
from jid.runtime.arrays import EPS, NumArray, golden_fractions
from jid.runtime.caching import jit

# Each method's order of convergence, as its error estimate shows it.
_ORDERS = {"explicit": 5, "accurate": 8, "stiff": rosenbrock.ORDER}
# Once a lane has stuck to a switch on its state, as by dry friction, such switches turn within this
# many tolerances, so that the steps resolve the turn. Until then they are found to this many.
_BLUR, _SHARP = 300.0, 1e-3
# Beside a relative tolerance, the `floor` is this share of what a state's usual size would allow.
FLOOR = 1e-3
# A state that is to settle gets this many times its least wait, and the steps of so many samples.
_LONGEST_WAIT, _SETTLING = 1e12, 20.0
# A stiff run may begin with a change that takes only this share of the span to the next sample.
_FASTEST = 1e-10

Method = Callable[..., list[Array]]


class Budget(NamedTuple):
    """How many steps a lane may take so far, and whether it has stuck to a switch."""

    allowed: Float[Array, ""]
    stuck: Bool[Array, ""]


# Its time counts from the latest sample.
Lane = Position[Budget]


class Sample(NamedTuple):
    """One of a lane's `Steps`, or a block of them."""

    time: Array
    length: Array
    forcings: Array
    observed: Array


class LaneStepper(eqx.Module):
    """One lane's model and `Control`.

    Attributes:
        gain: The rate of its nudging; empty if no sensor reads a state.
        direction: The change of the start and the parameters along which it differentiates. If
            that is empty, it has a column for each of them.
    """

    dynamics: Dynamics
    method: str = eqx.field(static=True)
    values: Float[Array, " parameters"]
    gain: Float[Array, "states sensors"]
    direction: Float[Array, " slots"]
    rtol: Float[Array, ""]
    pace: Float[Array, ""]
    substeps: Float[Array, ""]
    strictness: Float[Array, ""]
    floor: Float[Array, " states"]

    def through(self, start: Lane, block: Sample) -> tuple[Lane, list[Array]]:
        """Through a block of samples, with the sensors and the state at each."""
        count, lengths = len(block.time), block.length
        if self.dynamics.settles:
            waits = abs(block.forcings[:, self._place(REST), 0])
            lengths = jnp.where(waits > 0, _LONGEST_WAIT * waits, lengths)
        # A stretch leads up to a sample. The last leads past the block, and reads nothing new.
        ends, spans = jnp.pad(lengths, 1), jnp.pad(block.length, 1)

        def attempt(_: Array, here: Lane, left: Sample, end: Array) -> tuple[Lane, Sample]:
            return self._attempt(here, left, end), left

        def arrive(k: Array, here: Lane, _: Sample) -> tuple[Lane, Sample, list[Array]]:
            rows = (jax.lax.dynamic_index_in_dim(part, k, keepdims=False) for part in block)
            sample, state = Sample(*rows)._replace(length=spans[k + 1]), here.y[:, 0]
            if self.dynamics.actions or self.dynamics.events:
                here = self._directed(here, sample, k < count)
            here, sensors = self._read(here, sample)
            return here, sample, [sensors, state]

        first = start, Sample(*(part[0] for part in block))
        last, _, seen = in_stretches(first, count + 1, ends.__getitem__, attempt, arrive, count + 1)
        return last, [part[:count] for part in seen]

    def _directed(self, here: Lane, sample: Sample, new: Array) -> Lane:
        """After a row's actions, and the events that are due there."""
        if self.dynamics.actions:
            y = self._extended(acted, sample, here)(sample.time, here.y)
            here = here._replace(y=jnp.where(new, y, here.y))
        heeded = new & (sample.forcings[self._place(ROW), 0] > 0)
        here = self._after_events(here, sample, sample.time, heeded)
        return here._replace(scale=jnp.maximum(here.scale, abs(here.y[:, 0])))

    def _after_events(self, here: Lane, sample: Sample, t: Array, heeded: Array) -> Lane:
        if not self.dynamics.events:
            return here
        extended = functools.partial(self._extended, sample=sample, here=here)

        def delay(y: Array) -> Array:
            if not self._jumps(sample):
                return jnp.zeros(y.shape[1])
            rates = extended(Dynamics.rates)(t, y[:, :1])
            return self._thresholds(here._replace(y=y), sample, t, rates).delay

        most = 4 * len(self.dynamics.events)
        return here._replace(y=after_events(extended, delay, most, heeded, t, here.y))

    def _read(self, here: Lane, sample: Sample) -> tuple[Lane, Array]:
        """The lane as it leaves a sample, drawn towards it; and its sensors before."""
        sensors, y = self._extended(Dynamics.readings, sample, here)(sample.time, here.y), here.y
        if self.gain.size:
            is_value, count = np.arange(y.shape[1]) == 0, len(sample.observed)
            misses = jnp.where(is_value, sample.observed[:, None], 0.0) - sensors[:count]
            # The share of the miss that is made up rises to one with the span to the next sample.
            rate, drawn = self.gain * sample.length, (self.gain > 0) & ~jnp.isnan(sample.observed)
            shares = 1 - 1 / (1 + rate * (1 + rate / 2))
            y += jnp.where(drawn[..., None], shares[..., None] * misses, 0.0).sum(axis=1)
        earned = jnp.where(sample.length > 0, self.pace, 0.0)
        if self.dynamics.settles:
            earned = jnp.where(self.rest(sample) != 0, _SETTLING * self.pace, earned)
        allowed = here.notes.allowed + jnp.where(here.failed, 0.0, earned)
        after = here._replace(t=jnp.zeros(()), y=y, notes=Budget(allowed, here.notes.stuck))
        return after, jnp.where(here.failed, jnp.nan, sensors)

    def _attempt(self, here: Lane, sample: Sample, end: Array) -> Lane:
        velocity, levels = (
            self._extended(method, sample, here) for method in (Dynamics.rates, Dynamics.levels)
        )
        t, (allowed, stuck), span = sample.time + here.t, here.notes, self._span(sample)
        longest = span / self.substeps * (1 + 1e-9)
        if self.dynamics.settles:
            longest = jnp.maximum(longest, (self.rest(sample) != 0) * 2 * here.t)
        stop = next_stop(here, end, longest)
        if jumps := self._jumps(sample):
            nearby = self._thresholds(here, sample, t, rates := velocity(t, here.y))
            stop = jnp.minimum(stop, here.t + nearby.room)
        y, error = self._step(here, sample, t, stop - here.t)
        if jumps:
            # Rounded as the next step's start will be, so that no zero is passed twice.
            lapse, hops = sample.time + stop - t, nearby.hop > 0
            hopped, sticks = nearby.hopped(levels, velocity, t, lapse, here.y, rates)
            overrun = nearby.overrun(levels(t + lapse, y[:, :1])[:, 0], stop - here.t)
            y, stuck = jnp.where(hops, hopped, y), stuck | sticks
            error = jnp.where(hops, 0.0, jnp.where(overrun, jnp.inf, error))
        scale = jnp.maximum(here.scale, abs(y[:, 0]))
        shortest = 64 * EPS * (here.t + _FASTEST * span if self.method == "stiff" else span)
        allowance = Allowance(_ORDERS[self.method], shortest, allowed, forced=0)
        after, accepted = judged(here, stop, y, scale, self._excess(y, error, scale), allowance)
        after = after._replace(notes=Budget(allowed, stuck))
        # An event at a row's own time waits for that row's actions.
        after = self._after_events(after, sample, sample.time + stop, accepted & (stop < end))
        return self._settled(here, after, sample, end) if self.dynamics.settles else after

    def _settled(self, here: Lane, after: Lane, sample: Sample, end: Array) -> Lane:
        """A rest ends once a step that is as long as all before it changes nothing."""
        resting, size = self.rest(sample) != 0, abs(after.y[:, 0])
        still = self._excess(after.y, abs(after.y - here.y), size) <= 1
        done = resting & still & (after.t > jnp.maximum(2 * here.t, self._span(sample)))
        return after._replace(
            t=jnp.where(done, end, after.t),
            # Where the state began says nothing of its size.
            scale=jnp.where(done, size, after.scale),
            failed=after.failed | (resting & ~done & (after.t >= end)),
        )

    def _step(self, here: Lane, sample: Sample, t: Array, length: Array) -> tuple[Array, Array]:
        """The state after one step, and its error."""
        velocity, y = self._extended(Dynamics.rates, sample, here), here.y
        if self.method == "explicit":
            return explicit_step(diffrax.Tsit5.tableau, velocity, t, length, y, True, unrolled=True)
        if self.method == "accurate":
            return explicit_step(diffrax.Dopri8.tableau, velocity, t, length, y, True)

        def slopes(state: list[Array], values: list[Array]) -> rosenbrock.Entries:
            field, forcings = self.valued(values, here), self.forcings_in(sample)
            return rosenbrock.sparse_jacobian(
                lambda *x: field.rates(self.clock(sample, x[-1]), x[:-1], forcings), [*state, t]
            )

        point = list(y[:, 0]), list(self.values)
        if y.shape[1] == 1:
            return rosenbrock.rosenbrock_step([slopes(*point)], velocity, t, length, y)
        both = jax.jvp(slopes, point, (list(y[:, 1]), list(self.seeds(y)[:, 0])))
        return rosenbrock.rosenbrock_step(both, velocity, t, length, y)

    def _excess(self, y: Array, error: Array, scale: Array) -> Array:
        """The error over what it may be. A sensitivity counts for a doubling of its unknown."""
        width, sizes = y.shape[1], jnp.concatenate([scale, abs(self.values)])
        sizes = (sizes * self.direction).sum(keepdims=True) if self.direction.size else sizes
        units = jnp.concatenate([jnp.ones(1), sizes])[:width]
        reach = jnp.maximum(scale[:, None], abs(y) * units * (np.arange(width) > 0))
        weights = units * jnp.where(np.arange(width) > 0, self.strictness, 1.0)
        ratios = error * weights / (self.rtol * reach + self.floor[:, None])
        return jnp.where(jnp.isfinite(y + ratios), ratios, jnp.inf).max()

    def _jumps(self, sample: Sample) -> bool:
        field, forcings = self.dynamics.with_values(list(self.values)), self.forcings_in(sample)
        return bool(jax.eval_shape(lambda: field.levels(sample.time, list(self.floor), forcings)))

    def _thresholds(self, here: Lane, sample: Sample, t: Array, rates: Array) -> Thresholds:
        levels, sharp = self._extended(Dynamics.levels, sample, here), _SHARP * self._allowed(here)
        return Thresholds.at(levels, t, here.y, rates, self._span(sample), sharp, here.notes.stuck)

    def _allowed(self, here: Lane) -> Array:
        # Unequal shares, so that the terms of a difference such as x − y do not cancel.
        shares = 1 + golden_fractions(np.arange(1, len(here.y) + 1))
        floor = self.floor * jnp.where(self.rtol > 0, 1 / FLOOR, 1.0)
        return shares * (self.rtol * here.scale + floor)

    def _extended(self, method: Method, sample: Sample, here: Lane) -> Extended:
        return functools.partial(_with_columns, self, method, sample, here)

    def _place(self, cue: str) -> int:
        return len(self.dynamics.forcings) + self.dynamics.cues.index(cue)

    def _span(self, sample: Sample) -> Array:
        return sample.length + abs(self.rest(sample)) if self.dynamics.settles else sample.length

    def rest(self, sample: Sample) -> Array:
        return sample.forcings[self._place(REST), 0]

    def clock(self, sample: Sample, t: Array) -> Array:
        return jnp.where(self.rest(sample) < 0, sample.time, t) if self.dynamics.settles else t

    def valued(self, values: list[Array], here: Lane) -> Dynamics:
        blur = [*(_BLUR * here.notes.stuck * self._allowed(here)), jnp.zeros(())]
        return self.dynamics.with_values(values, blur)

    def seeds(self, y: Array) -> NumArray:
        """The change of the parameters in each column of derivatives."""
        if self.direction.size:
            return self.direction[len(y) :, None]
        return np.eye(len(self.values), y.shape[1] - 1, len(y))

    def forcings_in(self, sample: Sample) -> Forcings:
        field, cubics = self.dynamics, list(sample.forcings)
        cubics[len(field.forcings) :] = [cue[:1] for cue in cubics[len(field.forcings) :]]
        signals = (functools.partial(polynomial, cubic, sample.time) for cubic in cubics)
        return dict(zip((*field.forcings, *field.cues), signals, strict=True))


@jit
def _with_columns(
    stepper: LaneStepper, method: Method, sample: Sample, here: Lane, t: Array, y: Array
) -> Array:
    """A `method` of the dynamics, with as many derivatives as `y` has columns for.

    The stages of a step share this one trace.
    """

    def function(state: list[Array], values: list[Array]) -> list[Array]:
        sharp = method in (acted, fired, turned)
        field = stepper.dynamics.with_values(values) if sharp else stepper.valued(values, here)
        return method(field, stepper.clock(sample, t), state, stepper.forcings_in(sample))

    return with_columns(function, y, list(stepper.values), stepper.seeds(y))
