"""One run of a model with its sensitivities, on steps that are fixed beforehand.

Fixed steps let reverse mode pass, and let a batch run as vector code. The sensitivities are the
exact derivatives of those steps, so that a search cannot find information in their error.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.formula.dynamics import Dynamics
from jid.formula.expression import Expression
from jid.integrate.scheme import explicit_step

Scalars = tuple[Array, ...]

_CLASSICAL = diffrax.ButcherTableau(
    c=np.array([0.5, 0.5, 1.0]),
    b_sol=np.array([1.0, 2.0, 2.0, 1.0]) / 6,
    b_error=np.zeros(4),
    a_lower=(np.array([0.5]), np.array([0.0, 0.5]), np.array([0.0, 0.0, 1.0])),
)


class Steps(NamedTuple):
    """`inputs` holds each input's first three Taylor coefficients at the start of each step."""

    times: Float[Any, " steps"]
    lengths: Float[Any, " steps"]
    inputs: Float[Any, "inputs steps 3"]


class Course(NamedTuple):
    """What holds at the start of each step. `watched` is there and at the step's end.

    `slopes` are the derivatives of the sensors by the unknowns, in units of the noise.
    """

    states: Float[Any, "steps states"]
    sensors: Float[Any, "steps sensors"]
    slopes: Float[Any, "steps sensors unknowns"]
    watched: Float[Any, "steps 2 limits"]


class Plant(eqx.Module):
    """A model, the expressions that its rig limits, and how it is to be stepped.

    Attributes:
        seeds: The derivative of each parameter by each unknown.
        noise: Each sensor's constant noise, and then its share of the reading.
        speeds: How fast each state changes at most. A switch turns within what one step covers.
        fade: The rate at which sensitivities are forgotten, as a fit of chaos has to.
    """

    field: Dynamics
    seeds: Float[Any, "parameters unknowns"]
    noise: Float[Any, "2 sensors"]
    speeds: Float[Any, " states"]
    fade: Float[Any, ""]
    watched: tuple[Expression, ...] = eqx.field(static=True)
    stiff: bool = eqx.field(static=True)

    def __call__(self, run: tuple[Array, Array, Array, Steps]) -> tuple[Any, Course]:
        """From a state, its sensitivities and the parameters: the last two, and the course."""
        start, tangents, values, steps = run

        def advance(carry: tuple[Scalars, Scalars], step: Steps) -> tuple[Any, Course]:
            def along(*moves: Any) -> Any:
                point = carry[0], tuple(values)
                return jax.jvp(functools.partial(self._step, step), point, moves, has_aux=True)

            (state, seen), (moved, slopes), watched = jax.vmap(along, out_axes=(None, 0, None))(
                carry[1], tuple(self.seeds)
            )
            seen, kept = jnp.stack(seen), 1 / (1 + self.fade * step.lengths)
            noise = jnp.sqrt(self.noise[0] ** 2 + (self.noise[1] * seen) ** 2)
            course = Course(jnp.stack(carry[0]), seen, jnp.stack(slopes) / noise[:, None], watched)
            return (state, tuple(kept * own for own in moved)), course

        rows = steps._replace(inputs=jnp.moveaxis(steps.inputs, 1, 0))
        # Taking a step again is cheaper than storing all its stages.
        again = jax.checkpoint(advance, prevent_cse=False)
        last, course = jax.lax.scan(again, (tuple(start), tuple(tangents)), rows)
        return tuple(map(jnp.stack, last)), course

    def _step(self, step: Steps, state: Scalars, values: Scalars) -> tuple[Any, Array]:
        t, length = step.times, step.lengths
        field = self.field.with_values(values, [*(length * self.speeds), length])
        forcings = {
            name: functools.partial(_quadratic, t, *own)
            for name, own in zip(field.forcings, step.inputs, strict=True)
        }

        @jax.jit
        def rates(t: Array, state: Scalars) -> Scalars:
            return tuple(own.astype(float) for own in field.rates(t, state, forcings))

        if self.stiff:
            new = _implicit_step(rates, t, length, state)
        else:
            new = explicit_step(_CLASSICAL, rates, t, length, state, unrolled=True)[0]
        ends = (t, state), (t + length, new)
        watched = jnp.array([field.evaluate(self.watched, *end, forcings) for end in ends], float)
        return (new, tuple(field.observe(t, state, forcings))), watched


class Point(NamedTuple):
    """A time, a state, the parameters, and inputs that are taken to be steady."""

    t: Any
    state: Any
    values: Any
    inputs: Any


class Linearised(eqx.Module):
    """The rates and their Jacobian at a point."""

    field: Dynamics

    def __call__(self, point: Point) -> tuple[Array, Array]:
        t, state, values, inputs = point
        field = self.field.with_values(list(values))
        forcings = {
            name: functools.partial(_quadratic, t, level, 0.0, 0.0)
            for name, level in zip(field.forcings, inputs, strict=True)
        }
        return field(t, state, forcings), jax.jacfwd(field, 1)(t, state, forcings)


def _quadratic(origin: Array, level: Array, slope: Any, bend: Any, t: Array) -> Array:
    return level + (t - origin) * (slope + (t - origin) * bend)


def _implicit_step(
    rates: Callable[[Array, Scalars], Scalars], t: Array, length: Array, state: Scalars
) -> Scalars:
    """Linearly implicit Euler, whole and in halves, extrapolated to the second order."""

    def velocity(t: Array, y: Array) -> Array:
        return jnp.stack(rates(t, tuple(y)))

    y, half, unit = jnp.stack(state), length / 2, np.eye(len(state))
    jacobian = jax.jacfwd(velocity, 1)(t, y)
    whole = jnp.linalg.inv(unit - length * jacobian) @ (length * velocity(t + length, y))
    damped = half * jnp.linalg.inv(unit - half * jacobian)
    first = damped @ velocity(t + half, y)
    return tuple(y + 2 * (first + damped @ velocity(t + length, y + first)) - whole)
