"""Running a model: from a state that the user gives, or along a measured record."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.fitting.refine.shooting import Segments
from jid.fitting.refine.track import track_of
from jid.formula.dynamics import Dynamics
from jid.formula.expression import may_have_kinks
from jid.runtime.arrays import is_traced, real_array, require_finite
from jid.samples.signals import cubics

# A model that may stick at a jump crosses it in steps of this share of the span.
_SHORTEST_AT_JUMPS, _SHORTEST = 1e-6, 1e-14
_LONGEST = 1e-2
_REPLAY_ERROR, _MOST_SUBSTEPS = 1e-6, 32


class _Sampled(eqx.Module):
    times: Array
    cubics: Array

    def __call__(self, t: Array) -> Array:
        piece = jnp.maximum(jnp.searchsorted(self.times, t, side="right") - 1, 0)
        return jnp.polyval(self.cubics[piece, ::-1], t - self.times[piece], unroll=4)


def simulate(
    field: Dynamics,
    start: Any,
    times: Any,
    inputs: Mapping[str, Any],
    *,
    solver: diffrax.AbstractSolver | None = None,
    rtol: float = 1e-10,
    max_steps: int = 1 << 21,
) -> dict[str, Array]:
    times = _increasing(times, "times")
    if set(inputs) != set(field.forcings):
        raise ValueError(
            f"inputs must give exactly the forcings: {', '.join(field.forcings) or 'none'}."
        )
    smooth = field.differentiated_forcings
    forcings = {name: _signal(name, value, times, name in smooth) for name, value in inputs.items()}
    solver = diffrax.Tsit5() if solver is None else solver
    states, solved = _solve(field, _state(field, start), times, forcings, solver, rtol, max_steps)
    if not is_traced(solved) and not solved:
        raise RuntimeError(
            f"The simulation failed: the state blew up, or it needs more than "
            f"max_steps={max_steps:,} (if it is stiff, try solver=diffrax.Kvaerno5())."
        )
    return dict(zip(field.states, states, strict=True))


@eqx.filter_jit
def _solve(
    field: Dynamics,
    start: Array,
    times: Array,
    forcings: Any,
    solver: Any,
    rtol: float,
    max_steps: int,
) -> tuple[list[Array], Array]:
    span = jax.lax.stop_gradient(times[-1] - times[0])
    kinked = any(may_have_kinks(term) for side in field.terms for term in side)
    # The state's own units set the absolute tolerance, even if it starts from rest.
    pushes = jax.vmap(lambda t: field(t, start, forcings))(jnp.linspace(times[0], times[-1], 17))
    size = jax.lax.stop_gradient(jnp.abs(start) + _LONGEST * span * jnp.abs(pushes).max(axis=0))
    sampled = [signal.times for signal in forcings.values() if isinstance(signal, _Sampled)]
    knots = [own[1:-1] for own in sampled if len(own) > 2]
    # A step may end a rounding error short of a knot, so with knots any length must do.
    shortest = span * _SHORTEST_AT_JUMPS if kinked else None if knots else span * _SHORTEST
    steps = diffrax.PIDController(
        rtol=rtol,
        atol=1e-3 * rtol * jnp.where(size > 0, size, jnp.where(size.max() > 0, size.max(), 1.0)),
        dtmin=shortest,
        dtmax=span * _LONGEST,
        force_dtmin=kinked,
    )
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        solver,
        times[0],
        times[-1],
        None,
        start,
        forcings,
        saveat=diffrax.SaveAt(ts=times),
        # No step passes over a sample of an input, where it may jump.
        stepsize_controller=diffrax.ClipStepSizeController(
            steps, jump_ts=jnp.sort(jnp.concatenate(knots))
        )
        if knots
        else steps,
        max_steps=max_steps + 4 * sum(map(len, knots)),
        throw=False,
    )
    solved = (solution.result == diffrax.RESULTS.successful) & jnp.isfinite(solution.ys).all()
    return list(jnp.where(solved, solution.ys, jnp.nan).T), solved


def replay(
    field: Dynamics, runs: Sequence[Any], horizon: float | None
) -> tuple[list[dict[str, np.ndarray]], dict[str, float]]:
    """The model along each run, and its relative RMS error in each variable."""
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
        shot = segments.shoot(nodes, coefficients, substeps)
        if np.all(shot.error <= allowed) or substeps >= _MOST_SUBSTEPS:
            break
        substeps *= 2
    values, names = -shot.residuals[segments.inside], [name for name, _ in field.orders]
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
        return _Sampled(times[:1], jnp.r_[values, 0.0, 0.0, 0.0][None])
    if is_traced((clock, values, times)):
        raise TypeError(f"Under jit or grad, give the input {name!r} as a function of time.")
    known = np.asarray(clock)[~np.isnan(values)] if values.shape == clock.shape else np.zeros(0)
    if len(known) < 2 or known[0] > np.asarray(times)[0] or known[-1] < np.asarray(times)[-1]:
        raise ValueError(f"Input {name!r} needs a value at each of its times, and must span all.")
    return _Sampled(
        clock, jnp.asarray(cubics(np.asarray(clock), np.asarray(values, float), smooth))
    )
