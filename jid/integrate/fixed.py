"""The driver for steps that are fixed beforehand.

Fixed steps let reverse mode pass, and let a batch run as vector code with no lane waiting for
another. The sensitivities are the exact derivatives of the steps, so that a search cannot find
information in their error.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Generic, Literal, NamedTuple, TypeVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree

from jid.formula.dynamics import Dynamics, Forcings
from jid.formula.expression import Expression
from jid.integrate.forcing import polynomial, smooth_from
from jid.integrate.methods import CLASSICAL, Velocity, explicit_step, stiff_step, with_tangents
from jid.runtime.arrays import NumArray, ratio
from jid.runtime.caching import jit
from jid.runtime.serial import serial
from jid.runtime.vector.primitive import vectorised

Row = TypeVar("Row")
Carried = TypeVar("Carried")
Notes = TypeVar("Notes")
Scalars = tuple[Array, ...]

# Within a step, a delayed state is the polynomial through its values at these fractions. A kink
# between them gives that a fourth power, which the step's error estimate shows.
_FRACTIONS = (1 - np.cos(np.linspace(0, np.pi, 5))) / 2
# A step shorter than this share of the delay is too short to tell a slope.
_SLIVER = 1e-9


class Course(NamedTuple, Generic[Carried, Notes]):
    """Where a run ends, and what each step read and noted. Derivatives have a last axis more."""

    end: Carried
    tangents: Carried | None
    readings: PyTree
    slopes: PyTree
    notes: Notes


def march(
    take: Callable[[Row, Carried, PyTree], tuple[tuple[Carried, PyTree], Notes]],
    start: Carried,
    steps: Row,
    values: PyTree = (),
    seeds: tuple[Carried, PyTree] | None = None,
    fade: Float[NumArray, " steps"] | None = None,
) -> Course[Carried, Notes]:
    """`take(step, here, values)` for each row of `steps`, which gives `(there, readings), notes`.

    The `seeds` are the derivatives of the start and of the values by some unknowns. Each step may
    `fade` the sensitivities by a factor, as a fit of chaos has to.
    """
    tangents, by_values = seeds or (None, None)

    def advance(carry: PyTree, row: tuple[Row, NumArray | None]) -> tuple[PyTree, PyTree]:
        (here, tangents), (step, factor) = carry, row
        if seeds is None:
            (there, readings), notes = take(step, here, values)
            return (there, None), (readings, None, notes)
        (there, readings), (tangents, slopes), notes = with_tangents(
            partial(take, step), (here, values), (tangents, by_values), has_aux=True
        )
        if factor is not None:
            tangents = jax.tree.map(lambda tangent: factor * tangent, tangents)
        return (there, tangents), (readings, slopes, notes)

    last, stacks = jax.lax.scan(advance, (start, tangents), (steps, fade))
    return Course(*last, *stacks)


class Recall(NamedTuple):
    """Where each step finds its delayed states: at `places`, on the scale of the steps' `numbers`.

    A negative place lies before the run.
    """

    numbers: Int[NumArray, " steps"]
    places: Mapping[str, Float[NumArray, "steps points"]]

    @classmethod
    def of(cls, field: Dynamics, times: np.ndarray, lengths: np.ndarray) -> "Recall":
        """No step may be longer than a delay. Steps of no length may follow the others."""
        count, places = np.flatnonzero(lengths)[-1] + 1, {}
        nodes = np.r_[times[:count], times[count - 1] + lengths[count - 1]]
        numbers = np.minimum(np.arange(len(times)), count)
        for name, (variable, lag) in zip(field.forcings, field.sources, strict=True):
            if variable in field.inputs:
                continue
            if field.discrete:
                places[name] = numbers[:, None] + 1.0 - round(float(lag) / lengths[0])
            else:
                wanted = times[:, None] + lengths[:, None] * _FRACTIONS - float(lag)
                found = np.interp(wanted, nodes, np.arange(count + 1), left=-1.0)
                places[name] = np.minimum(found, numbers[:, None])
        return cls(numbers, places)

    @property
    def depth(self) -> int:
        """How many steps must be remembered, as a power of two so that runs share their code."""
        ages = [self.numbers - np.floor(place[:, 0]).clip(min=0) for place in self.places.values()]
        return 1 << int(np.max(ages, initial=0)).bit_length()


class FixedSteps(NamedTuple):
    """`forcings` holds some forcings' Taylor coefficients at the start of each step."""

    times: Float[NumArray, " steps"]
    lengths: Float[NumArray, " steps"]
    forcings: Mapping[str, Float[NumArray, "steps coefficients"]]
    recall: Recall | None = None


class Memory(NamedTuple):
    """The state and, in a ring, its polynomial in the fraction of each of the latest steps."""

    state: Scalars
    past: Float[Array, "depth coefficients states"] | None


class Noted(NamedTuple):
    """A step's first state, the watched expressions at both its ends, and its estimated error."""

    states: Float[Array, " states"]
    watched: Float[Array, "2 watched"]
    errors: Float[Array, " states"] | None


class ModelStepper(eqx.Module):
    """The `take` of `march` for any model. Its readings are the sensors at the start of a step.

    A forcing comes from the `FixedSteps`, or else from the `signals`. For a delayed state, that is
    its past before the run; without one, the start has held for ever.

    Attributes:
        method: Of order 4, of order 2 for stiff models, or of order 5 with an error estimate.
        speeds: How fast each state changes at most. A switch then turns within one step.
    """

    field: Dynamics
    method: Literal["classical", "stiff", "checked"] = eqx.field(static=True, default="classical")
    signals: Forcings = eqx.field(default_factory=dict)
    speeds: Float[NumArray, " states"] | None = None
    watched: tuple[Expression, ...] = eqx.field(static=True, default=())

    def memory(self, start: Float[NumArray, " states *unknowns"], depth: int) -> Memory:
        """That of a run at its start, or the derivatives of that from those of the start."""
        if not self.field.state_delays:
            return Memory(tuple(start), None)
        piece = start[None] if self.field.discrete else jnp.stack([start, *[0 * start] * 3])
        return Memory(tuple(start), jnp.broadcast_to(piece, (depth, *piece.shape)))

    def __call__(
        self, step: FixedSteps, here: Memory, values: Scalars
    ) -> tuple[tuple[Memory, Array], Noted]:
        past, recalled = here.past, {}
        if past is not None and step.recall is not None:
            for name, places in step.recall.places.items():
                recalled[name] = _recalled(past, places, self._column(name))
        # Taking a step again is cheaper than storing all its stages. The past needs no storing.
        again = jax.checkpoint(partial(self._step), prevent_cse=False)
        state, piece, readings, noted = again(step, here.state, values, recalled)
        if past is not None and step.recall is not None:
            slot = step.recall.numbers % len(past)
            past = jax.lax.dynamic_update_index_in_dim(past, piece, slot, 0)
        return (Memory(state, past), readings), noted

    def _step(
        self, step: FixedSteps, state: Scalars, values: Scalars, recalled: dict[str, Array]
    ) -> tuple[Scalars, Array | None, Array, Noted]:
        t, length = jnp.asarray(step.times), jnp.asarray(step.lengths)
        blur = None if self.speeds is None else [*(length * self.speeds), length]
        field, forcings = self.field.with_values(values, blur), self._forcings(step, recalled)

        @jax.jit
        def rates(t: Array, state: Scalars) -> Scalars:
            return tuple(rate.astype(float) for rate in field.rates(t, state, forcings))

        def velocity(t: Array, y: Array) -> Array:
            return jnp.stack(rates(t, tuple(y)))

        y, piece, errors = jnp.stack(state), None, None
        if field.discrete:
            piece = jnp.where(length > 0, jnp.stack(field.successor(t + length, forcings)), y)[None]
            after = tuple(piece[0])
        elif self.method == "classical":
            after = explicit_step(CLASSICAL, rates, t, length, state, unrolled=True)[0]
        elif self.method == "stiff":
            after = tuple(stiff_step(velocity, t, length, y))
        else:
            new, errors = explicit_step(diffrax.Tsit5.tableau, velocity, t, length, y, True)
            after = tuple(new)
        if recalled and not field.discrete:
            piece = _hermite(velocity, t, length, y, jnp.stack(after))
        ends = (t, state), (t + length, after)
        watched = jnp.array([field.evaluate(self.watched, s, x, forcings) for s, x in ends], float)
        return after, piece, jnp.stack(field.observe(t, state, forcings)), Noted(y, watched, errors)

    def _forcings(self, step: FixedSteps, recalled: dict[str, Array]) -> Forcings:
        # Both ends of a step take the piece of a sampled signal that lies between them.
        forcings, _ = smooth_from(jnp.asarray(step.times + step.lengths / 2), dict(self.signals))
        for name, coefficients in step.forcings.items():
            forcings[name] = partial(polynomial, coefficients, step.times)

        def delayed(name: str, given: Callable[[Array], Array] | None, t: Array) -> Array:
            assert step.recall is not None
            places, shortest = step.recall.places[name], _SLIVER * self.field.state_delays[0]
            unit = jnp.where(step.lengths > shortest, step.lengths, np.inf)
            value = polynomial(recalled[name], 0.0, (t - step.times) / unit)
            if given is None:
                return value
            return jnp.where(places[len(places) // 2] < 0, given(t), value)

        return forcings | {name: partial(delayed, name, forcings.get(name)) for name in recalled}

    def _column(self, forcing: str) -> int:
        field = self.field
        return field.states.index(field.sources[field.forcings.index(forcing)].variable)


@serial
@jit
@vectorised
def path_of(
    stepper: ModelStepper, start: NumArray, steps: FixedSteps, depth: int
) -> tuple[Array, Array]:
    """The states from the start on, and the largest error of a step against each state's size."""
    memory = stepper.memory(jnp.asarray(start), depth)
    end, *_, notes = march(stepper, memory, steps, tuple(stepper.field.values))
    states = jnp.vstack([notes.states, jnp.stack(end.state)])
    errors = 0.0 if notes.errors is None else notes.errors
    return states, ratio(errors, abs(states).max(axis=0)).max()


def _recalled(past: Array, places: NumArray, column: int) -> Array:
    """The polynomial, in the fraction of a step, through one state's values at these places."""
    places = jnp.maximum(places, 0.0)
    numbers = jnp.ceil(places) - 1
    values = polynomial(past[numbers.astype(int) % len(past), :, column].T, numbers, places)
    return jnp.dot(np.linalg.inv(np.vander(_FRACTIONS[: len(values)], increasing=True)), values)


def _hermite(velocity: Velocity, t: Array, length: Array, before: Array, after: Array) -> Array:
    """The cubic in the fraction of a step, with the states and the rates at both its ends."""
    ends = jnp.stack([t, t + length]), jnp.stack([before, after])
    (left, right), change = length * jax.vmap(velocity)(*ends), after - before
    return jnp.stack([before, left, 3 * change - 2 * left - right, left + right - 2 * change])
