"""Running a model: from a state that the user gives, or along a measured record."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.fitting.refine.shooting import Segments
from jid.fitting.refine.track import track_of
from jid.formula.dynamics import Dynamics
from jid.formula.expression import may_have_kinks
from jid.ode.adaptive import SEGMENT, Integrator, require_success
from jid.ode.flow import Flow
from jid.ode.forcing import PiecewiseCubic
from jid.ode.lobatto import STEPS
from jid.ode.scheme import Scheme
from jid.runtime.arrays import is_traced, real_array, require_finite
from jid.runtime.compiling import is_outermost
from jid.samples.signals import cubics

# As shares of the span: the blocks in which a model crosses a jump at which it may stick, and the
# longest, so that no pulse of an input is missed.
_FINEST, _LONGEST = 5e-6, 0.05
_REPLAY_ERROR, _MOST_SUBSTEPS = 1e-6, 32


def simulate(
    field: Dynamics,
    start: Any,
    times: Any,
    inputs: Mapping[str, Any],
    scheme: Scheme,
    max_steps: int,
) -> dict[str, Array]:
    times = _increasing(times, "times")
    if set(inputs) != set(field.forcings):
        raise ValueError(
            f"inputs must give exactly the forcings: {', '.join(field.forcings) or 'none'}."
        )
    smooth = field.differentiated_forcings
    forcings = {name: _signal(name, value, times, name in smooth) for name, value in inputs.items()}
    # Each knot of an input and each segment of the output ends a block, whatever the model needs.
    knots = sum(len(own.knots) for own in forcings.values() if isinstance(own, PiecewiseCubic))
    allowed = max_steps + 2 * STEPS * (knots + len(times) // SEGMENT)
    kinked = any(may_have_kinks(term) for side in field.terms for term in side)
    flow = Flow(field, _state(field, start), forcings, {}, {}, field.names)
    states, failed = _solve(flow, scheme, times, allowed, _FINEST * kinked)
    require_success(failed, max_steps)
    return dict(zip(field.states, states, strict=True))


@eqx.filter_jit
def _solve(
    flow: Flow, scheme: Scheme, times: Array, max_steps: int, finest: float
) -> tuple[list[Array], Array]:
    integrator = Integrator(flow, scheme, times[np.array([0, -1])], max_steps, finest)
    states, failed = integrator.record(times, _LONGEST * (times[-1] - times[0]))
    return list(jnp.where(failed, jnp.nan, states).T), failed


def replay(
    field: Dynamics, runs: Sequence[Any], horizon: float | None
) -> tuple[list[dict[str, np.ndarray]], dict[str, float]]:
    """The model along each run, and its relative RMS error in each variable."""
    if not is_outermost():
        raise TypeError("replay and score work on the host; under jit, vmap or grad, use simulate.")
    track = track_of(runs, field)
    size = track.lengths.max()
    if horizon is not None:
        if not 0 < horizon < math.inf:
            raise ValueError(f"horizon must be a positive time, not {horizon!r}.")
        size = np.clip(round(horizon / np.median(np.diff(track.times))), 2, size)
    # Against zeros, the residuals are the model's own values, negated.
    segments = Segments(track._replace(observed=np.zeros_like(track.observed)), field, int(size))
    nodes, coefficients = track.guess[segments.starts], np.concatenate(field.coefficients)
    substeps, allowed = 1, _REPLAY_ERROR * track.guess.std(axis=0) * size / 100
    while True:
        solution = segments.shoot(nodes, coefficients, substeps)
        if np.all(solution.error <= allowed) or substeps >= _MOST_SUBSTEPS:
            break
        substeps *= 2
    values, names = -solution.residuals[segments.inside], [name for name, _ in field.orders]
    with np.errstate(all="ignore"):
        squares = (np.nan_to_num(values, nan=np.inf, posinf=np.inf) - track.observed) ** 2
        errors = np.sqrt(np.nanmean(squares, axis=0)) / np.nanstd(track.observed, axis=0)
    owner = np.repeat(track.runs, track.lengths)
    columns = dict(zip([field.axis, *names], [track.times, *values.T], strict=True))
    each = [{name: v[owner == run] for name, v in columns.items()} for run in range(len(runs))]
    return each, dict(zip(names, errors.tolist(), strict=True))


def _state(field: Dynamics, start: Any) -> Array:
    if isinstance(start, Mapping):
        given = {str(label).replace(" ", ""): value for label, value in start.items()}
        labels = [label.replace(" ", "") for label in field.states]
        start = [given[label] for label in labels] if set(given) == set(labels) else []
    state = jnp.atleast_1d(real_array(start, "start")).astype(float)
    if state.shape != (len(field.states),):
        raise ValueError(f"start must give one number for each of {', '.join(field.states)}.")
    require_finite(state, "start")
    return state


def _increasing(times: Any, what: str) -> Array:
    array = real_array(times, what)
    require_finite(array, what)
    if array.ndim != 1 or len(array) < 2 or (not is_traced(array) and np.diff(array).min() <= 0):
        raise ValueError(f"{what} must be two or more increasing numbers.")
    return real_array(array if is_traced(array) else np.asarray(array, float), what)


def _signal(name: str, value: Any, times: Array, smooth: bool) -> Any:
    if callable(value):
        return value
    clock, values = value if isinstance(value, tuple) and np.ndim(value[0]) else (times, value)
    clock, values = (
        _increasing(clock, f"The times of {name!r}"),
        real_array(values, f"Input {name!r}"),
    )
    require_finite(values, f"Input {name!r}", missing=values.ndim == 1)
    if not values.ndim:
        return PiecewiseCubic(times[:1], jnp.r_[values, 0.0, 0.0, 0.0][None])
    if is_traced((clock, values, times)):
        raise TypeError(f"Under jit or grad, give the input {name!r} as a function of time.")
    known = np.asarray(clock)[~np.isnan(values)] if values.shape == clock.shape else np.zeros(0)
    if len(known) < 2 or known[0] > np.asarray(times)[0] or known[-1] < np.asarray(times)[-1]:
        raise ValueError(f"Input {name!r} needs a value at each of its times, and must span all.")
    pieces = cubics(np.asarray(clock), np.asarray(values, float), smooth)
    return PiecewiseCubic(clock, jnp.asarray(pieces))
