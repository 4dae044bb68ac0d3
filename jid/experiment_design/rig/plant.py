"""`Plant`: a model on its rig, stepped with its sensitivities by the driver for fixed steps."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from jid.formula.dynamics import Dynamics, Forcings
from jid.integrate.fixed import FixedSteps, Memory, ModelStepper, Noted, Scalars, march
from jid.integrate.forcing import polynomial
from jid.runtime.arrays import NumArray


class Trajectory(NamedTuple):
    """What holds at the start of each step. `watched` is there and at the step's end.

    `slopes` are the derivatives of the sensors by the unknowns, in units of the noise.
    """

    states: Float[np.ndarray, "*runs steps states"]
    sensors: Float[np.ndarray, "*runs steps sensors"]
    slopes: Float[np.ndarray, "*runs steps sensors unknowns"]
    watched: Float[np.ndarray, "*runs steps 2 limits"]


class Plant(eqx.Module):
    """An input's row for a step holds three Taylor coefficients. If a lag is unknown, it then holds
    the level just before the step.

    Attributes:
        seeds: The derivative of each start, and then of each parameter, by each unknown.
        noise: Each sensor's constant noise, and then its share of the reading.
        fade: The rate at which sensitivities are forgotten, as a fit of chaos has to.
    """

    stepper: ModelStepper
    seeds: Float[np.ndarray, "values unknowns"]
    noise: Float[np.ndarray, "2 sensors"]
    fade: Float[np.ndarray, ""]

    def begun(self, start: NumArray, depth: int) -> tuple[Memory, Memory]:
        """What the steps carry from this start, and its derivatives."""
        tangents = self.seeds[: len(start)]
        return self.stepper.memory(start, depth), self.stepper.memory(tangents, depth)

    def __call__(
        self, run: tuple[tuple[Memory, Memory], NumArray, FixedSteps]
    ) -> tuple[tuple[Memory, Memory | None], tuple[Array, ...]]:
        """From what is carried, the parameters and some steps: the same, and a `Trajectory`."""
        (start, tangents), values, steps = run
        seeds = tangents, tuple(self.seeds[len(start.state) :])
        fade = 1 / (1 + self.fade * steps.lengths)
        course = march(self._step, start, steps, tuple(values), seeds, fade)
        noise = jnp.sqrt(self.noise[0] ** 2 + (self.noise[1] * course.readings) ** 2)
        slopes, notes = course.slopes / noise[..., None], course.notes
        return (course.end, course.tangents), (notes.states, course.readings, slopes, notes.watched)

    def _step(
        self, step: FixedSteps, here: Memory, values: Scalars
    ) -> tuple[tuple[Memory, Array], Noted]:
        """An input that jumps δ later leaves the old rates in force for δ more."""
        field = self.stepper.field.with_values(values)
        t, state = jnp.asarray(step.times), here.state
        after = {name: row[:3] for name, row in step.forcings.items()}
        for lag in unknown_lags(field):
            late = [n for n, x in zip(field.forcings, field.sources, strict=True) if x.lag == lag]
            before = after | {n: jnp.r_[step.forcings[n][3], after[n][1:]] for n in late}
            old, new = (field.rates(t, here.state, _curves(t, rows)) for rows in (before, after))
            delay = values[field.parameters.index(lag)]
            delay = delay - stop_gradient(delay)
            state = tuple(x + delay * (a - b) for x, a, b in zip(state, old, new, strict=True))
        return self.stepper(step._replace(forcings=after), here._replace(state=state), values)


class LocalRates(eqx.Module):
    """The rates at a time, a state and steady inputs, and their Jacobian.

    A delayed state counts as a quarter of a cycle late, which is where it makes a model ring.
    """

    field: Dynamics

    def __call__(self, point: tuple[Array, Array, dict[str, Array]]) -> tuple[Array, Array, Array]:
        (t, state, levels), field = point, self.field

        def rates(state: Array, earlier: Array) -> Array:
            pairs = zip(field.forcings, field.sources, strict=True)
            past = {n: earlier[field.states.index(x)] for n, (x, _) in pairs if n not in levels}
            return field(t, state, _curves(t, {n: x[None] for n, x in (levels | past).items()}))

        by_state, by_past = jax.jacfwd(rates, (0, 1))(state, state)
        return rates(state, state), by_state, by_past


def unknown_lags(field: Dynamics) -> list[str]:
    return sorted({lag for _, lag in field.sources if isinstance(lag, str)})


def _curves(origin: NumArray, coefficients: Mapping[str, NumArray]) -> Forcings:
    return {name: partial(polynomial, row, origin) for name, row in coefficients.items()}
