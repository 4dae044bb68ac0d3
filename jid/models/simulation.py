"""Running any model from a state that the user gives."""

from collections.abc import Callable, Mapping, Sequence

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jid.formula.dynamics import Dynamics, Forcings
from jid.formula.expression import Name, may_have_kinks
from jid.integrate.blocks import LONGEST, SEGMENT, Integrator, require_success
from jid.integrate.delays import march
from jid.integrate.discrete import iterate
from jid.integrate.flow import Flow
from jid.integrate.forcing import PiecewiseCubic, forcings_of
from jid.integrate.lobatto import STEPS
from jid.integrate.scheme import Scheme
from jid.models.prediction import Numbers as Numbers
from jid.models.prediction import Prediction, ordered_from, samples_of
from jid.models.prediction import Signal as Signal
from jid.runtime.arrays import is_traced, real_array, require_finite, whole_number
from jid.runtime.caching import jit
from jid.runtime.messages import few
from jid.runtime.serial import serial, serially
from jid.runtime.vector.primitive import vectorised
from jid.samples.signals import cubics
from jid.shooting.conditions import Conditions
from jid.shooting.rivals import on_host

RTOL, MOST_STEPS = 1e-10, 2**21
# A model crosses a jump at which it may stick in blocks of this share of the span.
_FINEST = 5e-6

State = Mapping[str, Signal] | Sequence[Signal] | ArrayLike


@serially()
def simulate(
    field: Dynamics,
    start: State,
    times: Numbers,
    inputs: Mapping[str, Signal] | None,
    solver: diffrax.AbstractSolver | None,
    rtol: float,
    max_steps: int,
    timing: int | None = None,
) -> dict[str, Array]:
    """Each state and sensor. Samples of an input are joined as `timing` says in `cubics`."""
    scheme = Scheme(diffrax.Tsit5() if solver is None else solver, rtol)
    max_steps = whole_number(max_steps, "max_steps", 1, 10**9)
    clock, entries, inputs = _increasing(times, "times"), _entries(field, start), inputs or {}
    if set(inputs) != set(field.inputs):
        raise ValueError(f"inputs must give exactly: {few(field.inputs) or 'none'}.")
    if field.events or field.recalls:
        with on_host("A run with events, or with a sensor that looks back,"):
            values = np.r_[np.asarray(field.values), np.asarray(_state(entries))].tolist()
            known = dict(zip(field.unknowns, values, strict=True))
            conditions = Conditions(known, start_time=float(clock[0]))
            run = Prediction(field, clock, conditions, inputs, {}, timing=timing).run(
                np.zeros(0), rtol
            )
        return {name: jnp.asarray(values) for name, values in run.items()}
    signals = {}
    for name, given in inputs.items():
        lags = [0.0 if isinstance(lag, str) else lag for n, lag in field.sources if n == name]
        smooth = name in field.differentiated_inputs
        signals[name] = _signal(name, given, clock, smooth, -min(lags), timing)
    if field.discrete or field.state_delays:
        states = _with_a_past(field, entries, clock, signals, scheme.rtol, max_steps)
        return dict(zip(field.states, states.T, strict=True))

    forcings = forcings_of(field, signals)
    # Each knot of an input and each segment of the output ends a block, whatever the model needs.
    knots = sum(len(f.knots) for f in forcings.values() if isinstance(f, PiecewiseCubic))
    allowed = max_steps + 2 * STEPS * (knots + len(clock) // SEGMENT)
    finest = _FINEST if any(map(may_have_kinks, field.expressions)) else 0.0
    found, failed = _solve(field, _state(entries), forcings, scheme, clock, allowed, finest)
    require_success(failed, max_steps)
    return {name: found[name] for name in (*field.states, *field.sensors)}


@serially()
def at_values(field: Dynamics, values: Mapping[str, ArrayLike]) -> tuple[Dynamics, list[Array]]:
    """The dynamics and the start to `simulate`, from the value of each unknown."""
    given = values_by_name(field, values)
    if missing := [name for name in field.unknowns if name not in given]:
        raise ValueError(f"values lacks {few(missing)}.")
    valued = field.with_values([given[name] for name in field.parameters])
    return valued, [given[name] for name in field.starts]


def from_start(start: float | None, times: Numbers) -> tuple[Numbers, slice]:
    """The times to `simulate` if the starts hold at `start`, and which of them were asked for."""
    if start is None:
        return times, slice(None)
    if is_traced(times):
        # The times must increase, even if the first turns out to be the start.
        traced = jnp.asarray(times, float)
        lead = (traced[0] == start) * 1e-14 * (abs(start) + abs(traced[-1]))
        return jnp.r_[start - lead, traced], slice(1, None)
    clock = ordered_from(start, times)
    return (clock, slice(None)) if clock[0] == start else (np.r_[start, clock], slice(1, None))


def values_by_name(field: Dynamics, values: Mapping[str, ArrayLike]) -> dict[str, Array]:
    found = {n: real_array(v, n).astype(float) for n, v in field.by_name(values, "values").items()}
    for name, value in found.items():
        require_finite(value, name)
        if value.shape:
            raise ValueError(f"{name} must be one number; use jax.vmap for a batch.")
    return found


def _with_a_past(
    field: Dynamics,
    entries: list[Signal],
    times: Array,
    inputs: Forcings,
    rtol: float,
    max_steps: int,
) -> Array:
    if is_traced(times):
        raise TypeError("A model that looks back on its states needs known times, even under jit.")
    known, past = np.asarray(times), {}
    for name, value in zip(field.states, entries, strict=True):
        if not (callable(value) or isinstance(value, tuple)):
            if np.size(value) != 1:
                raise ValueError(
                    f"Give the past of {name} as a number, a function or (times, values)."
                )
            value = _state([value])[0]
        past[name] = _signal(name, value, known[:1])
    if field.discrete:
        states = iterate(field, known, {**inputs, **past})
    else:
        first = _state([signal(known[0]) for signal in past.values()])
        states = march(field, first, known, forcings_of(field, {**inputs, **past}), rtol, max_steps)
    if not is_traced(states) and not np.isfinite(states).all():
        raise RuntimeError("The run blew up, or left the domain of a term.")
    return states


@serial
@jit
@vectorised
def _solve(
    field: Dynamics,
    start: Array,
    forcings: Forcings,
    scheme: Scheme,
    times: Array,
    max_steps: int,
    finest: float,
) -> tuple[dict[str, Array], Array]:
    flow = Flow(field, start, forcings, {}, {}, field.names)
    integrator = Integrator(flow, scheme, times[np.array([0, -1])], max_steps, finest)
    states, failed = integrator.record(times, LONGEST)
    columns = list(jnp.where(failed, jnp.nan, states).T)
    found = dict(zip(field.states, columns, strict=True))
    if any(expression != Name(name) for name, expression in field.outputs):
        readings = jax.vmap(lambda t, y: field.observe(t, y, forcings))(times, columns)
        found |= dict(zip(field.sensors, readings, strict=True))
    return found, failed


def _entries(field: Dynamics, start: State) -> list[Signal]:
    entries: list[Signal] = []
    if isinstance(start, Mapping):
        given = {str(label).replace(" ", ""): value for label, value in start.items()}
        labels = [label.replace(" ", "") for label in field.states]
        if set(given) == set(labels):
            entries = [given[label] for label in labels]
    elif isinstance(start, list | tuple):
        entries = list(start)
    else:
        entries = [start] if callable(start) else list(jnp.atleast_1d(real_array(start, "start")))
    if len(entries) != len(field.states):
        raise ValueError(f"start must give one number for each of {few(field.states)}.")
    return entries


def _state(entries: Sequence[Signal]) -> Array:
    state = real_array(entries, "start").astype(float)
    if state.ndim != 1:
        raise ValueError("start must give one number for each state.")
    require_finite(state, "start")
    return state


def _increasing(times: object, what: str) -> Array:
    array = real_array(times, what)
    require_finite(array, what)
    if array.ndim != 1 or len(array) < 2 or (not is_traced(array) and np.diff(array).min() <= 0):
        raise ValueError(f"{what} must be two or more increasing numbers.")
    return real_array(array if is_traced(array) else np.asarray(array, float), what)


def _signal(
    name: str,
    given: Signal,
    times: Array | np.ndarray,
    smooth: bool = False,
    ahead: float = 0.0,
    timing: int | None = None,
) -> Callable[[Array], Array]:
    """Samples must reach so far `ahead` of the last of the `times`."""
    if callable(given):
        return given
    pair = samples_of(given, times)
    values = real_array(pair[1], f"Input {name!r}")
    require_finite(values, f"Input {name!r}", missing=values.ndim == 1)
    if not values.ndim:
        return PiecewiseCubic(jnp.asarray(times[:1]), jnp.r_[values, 0.0, 0.0, 0.0][None])
    clock = _increasing(pair[0], f"The times of {name!r}")
    if is_traced((clock, values, times)):
        raise TypeError(f"Under jit or grad, give the input {name!r} as a function of time.")
    known = np.asarray(clock)[~np.isnan(values)] if values.shape == clock.shape else np.zeros(0)
    first, last = np.asarray(times)[[0, -1]]
    if len(known) < 2 or known[0] > first or known[-1] < last + ahead:
        raise ValueError(f"Input {name!r} needs a value at each of its times, and must span all.")
    pieces = cubics(np.asarray(clock), np.asarray(values, float), smooth, timing)
    return PiecewiseCubic(clock, jnp.asarray(pieces))
