"""Running a model from a state that the user gives."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.formula.dynamics import Dynamics
from jid.formula.expression import may_have_kinks, shift_of
from jid.integrate.adaptive import SEGMENT, Integrator, require_success
from jid.integrate.delays import march, shifted, state_delays
from jid.integrate.discrete import Map, iterate
from jid.integrate.flow import Flow
from jid.integrate.forcing import PiecewiseCubic
from jid.integrate.lobatto import STEPS
from jid.integrate.scheme import Scheme
from jid.runtime.arrays import is_traced, real_array, require_finite
from jid.runtime.caching import jit
from jid.runtime.serial import serial, serially
from jid.runtime.vector.primitive import vectorised
from jid.samples.signals import cubics

# As shares of the span: the blocks in which a model crosses a jump at which it may stick, and the
# longest, so that no pulse of an input is missed.
_FINEST, _LONGEST = 5e-6, 0.05


@serially()
def simulate(
    field: Dynamics | Map,
    start: Any,
    times: Any,
    inputs: Mapping[str, Any],
    scheme: Scheme,
    max_steps: int,
) -> dict[str, Array]:
    times = increasing(times, "times")
    if set(inputs) != set(forcings_of(field)):
        raise ValueError(
            f"inputs must give exactly the forcings: {', '.join(forcings_of(field)) or 'none'}."
        )
    if isinstance(field, Map) or state_delays(field):
        return _with_a_past(field, start, times, inputs, scheme, max_steps)
    forcings = _forcings(field, inputs, times, {})
    # Each knot of an input and each segment of the output ends a block, whatever the model needs.
    knots = sum(len(own.knots) for own in forcings.values() if isinstance(own, PiecewiseCubic))
    allowed = max_steps + 2 * STEPS * (knots + len(times) // SEGMENT)
    kinked = any(may_have_kinks(term) for side in field.terms for term in side)
    flow = Flow(field, _state(_entries(field, start)), forcings, {}, {}, field.names)
    states, failed = _solve(flow, scheme, times, allowed, _FINEST * kinked)
    require_success(failed, max_steps)
    return dict(zip(field.states, states, strict=True))


def forcings_of(field: Dynamics | Map) -> tuple[str, ...]:
    names = dict.fromkeys(shift_of(name).variable for name in field.forcings)
    return tuple(name for name in names if name not in dict(field.orders))


def _forcings(
    field: Dynamics, inputs: Mapping[str, Any], times: Array, past: Mapping[str, Any]
) -> dict[str, Any]:
    found, smooth = {}, field.differentiated_forcings
    for name in field.forcings:
        variable, _, by = shift_of(name)
        own = past.get(variable) or signal(variable, inputs[variable], times, name in smooth, by)
        found[name] = shifted(own, by)
    return found


def _with_a_past(
    field: Dynamics | Map,
    start: Any,
    times: Any,
    inputs: Mapping[str, Any],
    scheme: Scheme,
    max_steps: int,
) -> dict[str, Array]:
    if is_traced(times):
        raise TypeError("A model that looks back on its states needs known times, even under jit.")
    times, past = np.asarray(times), {}
    for name, value in zip(field.states, _entries(field, start), strict=True):
        if not (callable(value) or isinstance(value, tuple) or np.size(value) == 1):
            raise ValueError(f"Give the past of {name} as a number, a function or (times, values).")
        own = value if callable(value) or isinstance(value, tuple) else _state([value])[0]
        past[name] = signal(name, own, times[:1], False)
    if isinstance(field, Map):
        ahead = {name: -min(field.lags([name])) for name in inputs}
        signals = {n: signal(n, inputs[n], times, False, by) for n, by in ahead.items()}
        found = iterate(field, past, times, signals)
    else:
        first = _state([own(times[0]) for own in past.values()])
        forcings = _forcings(field, inputs, times, past)
        states = march(field, first, times, forcings, scheme.rtol, max_steps)
        found = dict(zip(field.states, states.T, strict=True))
    if not is_traced(found) and not np.isfinite(list(found.values())).all():
        raise RuntimeError("The run blew up, or left the domain of a term.")
    return found


@serial
@jit
@vectorised
def _solve(
    flow: Flow, scheme: Scheme, times: Array, max_steps: int, finest: float
) -> tuple[list[Array], Array]:
    integrator = Integrator(flow, scheme, times[np.array([0, -1])], max_steps, finest)
    states, failed = integrator.record(times, _LONGEST * (times[-1] - times[0]))
    return list(jnp.where(failed, jnp.nan, states).T), failed


def _entries(field: Dynamics | Map, start: Any) -> list[Any]:
    if isinstance(start, Mapping):
        given = {str(label).replace(" ", ""): value for label, value in start.items()}
        labels = [label.replace(" ", "") for label in field.states]
        start = [given[label] for label in labels] if set(given) == set(labels) else []
    entries = list(start) if isinstance(start, list | tuple) or np.ndim(start) else [start]
    if len(entries) != len(field.states):
        raise ValueError(f"start must give one number for each of {', '.join(field.states)}.")
    return entries


def _state(entries: list[Any]) -> Array:
    state = real_array(entries, "start").astype(float)
    if state.ndim != 1:
        raise ValueError("start must give one number for each state.")
    require_finite(state, "start")
    return state


def increasing(times: Any, what: str) -> Array:
    array = real_array(times, what)
    require_finite(array, what)
    if array.ndim != 1 or len(array) < 2 or (not is_traced(array) and np.diff(array).min() <= 0):
        raise ValueError(f"{what} must be two or more increasing numbers.")
    return real_array(array if is_traced(array) else np.asarray(array, float), what)


def signal(
    name: str, value: Any, times: Any, smooth: bool, by: float = 0.0, hold: int | None = None
) -> Any:
    if callable(value):
        return value
    clock, values = value if isinstance(value, tuple) and np.ndim(value[0]) else (times, value)
    values = real_array(values, f"Input {name!r}")
    require_finite(values, f"Input {name!r}", missing=values.ndim == 1)
    if not values.ndim:
        return PiecewiseCubic(times[:1], jnp.r_[values, 0.0, 0.0, 0.0][None])
    clock = increasing(clock, f"The times of {name!r}")
    if is_traced((clock, values, times)):
        raise TypeError(f"Under jit or grad, give the input {name!r} as a function of time.")
    known = np.asarray(clock)[~np.isnan(values)] if values.shape == clock.shape else np.zeros(0)
    if len(known) < 2 or known[0] > np.asarray(times)[0] or known[-1] < np.asarray(times)[-1] + by:
        raise ValueError(f"Input {name!r} needs a value at each of its times, and must span all.")
    pieces = cubics(np.asarray(clock), np.asarray(values, float), smooth, hold)
    return PiecewiseCubic(clock, jnp.asarray(pieces))
