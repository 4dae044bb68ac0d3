"""Running a model along a measured record, and scoring it."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jid.fitting.assemble import jumps
from jid.formula.dynamics import Dynamics
from jid.formula.expression import shift_of
from jid.integrate import discrete as maps
from jid.integrate.delays import march, shifted
from jid.integrate.discrete import Map
from jid.integrate.forcing import PiecewiseCubic
from jid.models.fit import Fit
from jid.runtime.compiling import is_outermost
from jid.samples.channels import overlap
from jid.samples.line import MIN_SAMPLES, cut
from jid.samples.samples import Samples
from jid.samples.signals import cubics, estimates
from jid.shooting.segments import Segments
from jid.shooting.track import track_of

_ERROR, _MOST_SUBSTEPS, _MOST_STEPS = 1e-6, 32, 2**24
# The times, and the observed and the simulated values of the governed variables.
Replayed = tuple[np.ndarray, np.ndarray, np.ndarray]


def replay(
    fit: Fit, field: Dynamics | Map, runs: Sequence[Any], horizon: float | None
) -> tuple[list[dict[str, np.ndarray]], dict[str, float]]:
    """The model along each run, anew from each of its jumps, and its relative errors."""
    names, empty = [name for name, _ in field.orders], np.zeros((0, len(field.orders)))
    parts = between_jumps(fit, field, runs)
    pieces = [piece for own in parts for piece in own]
    if isinstance(field, Map):
        found = iter([_of_map(field, piece, horizon) for piece in pieces])
    elif any(shift_of(name).by for name in field.forcings):
        found = iter([_of_delays(field, piece, horizon) for piece in pieces])
    else:
        found = iter(_of_ode(field, pieces, horizon))
    groups = ([(np.zeros(0), empty, empty), *(next(found) for _ in own)] for own in parts)
    each = [list(map(np.concatenate, zip(*own, strict=True))) for own in groups]
    times, observed, values = map(np.concatenate, zip(*each, strict=True))
    if not len(times):
        raise ValueError("Too few samples: no stretch without a gap outlasts the model's shifts.")
    with np.errstate(all="ignore"):
        squares = (np.nan_to_num(values, nan=np.inf, posinf=np.inf) - observed) ** 2
        errors = np.sqrt(np.nanmean(squares, axis=0)) / np.nanstd(observed, axis=0)
    columns = [dict(zip([field.axis, *names], [t, *own.T], strict=True)) for t, _, own in each]
    return columns, dict(zip(names, errors.tolist(), strict=True))


def check(field: Dynamics | Map, runs: Sequence[Any], horizon: float | None) -> None:
    if not is_outermost():
        raise TypeError("replay and score work on the host; under jit, vmap or grad, use simulate.")
    if horizon is not None and not 0 < horizon < math.inf:
        raise ValueError(f"horizon must be a positive time, not {horizon!r}.")
    for run in runs:
        if tuple(getattr(run, "axes", ())) != (field.axis,):
            raise ValueError(f"This needs jid.Samples along the one axis {field.axis!r}.")
        if missing := [name for name in _variables(field) if name not in run.variables]:
            raise ValueError(
                f"The data lack {', '.join(missing)}; they hold {', '.join(run.variables)}."
            )


def _variables(field: Dynamics | Map) -> list[str]:
    forcings = (shift_of(name).variable for name in field.forcings)
    return list(dict.fromkeys([*dict(field.orders), *forcings]))


def between_jumps(fit: Fit, field: Dynamics | Map, runs: Sequence[Any]) -> list[list[Any]]:
    """Each run in the pieces between the jumps of its states."""
    states = dict(field.orders)
    formulas = [f"{each.target} ~ {' + '.join(each.terms)}" for each in fit.equations]
    inputs = [name for name in _variables(field) if name not in states]
    found = zip(*(jumps(runs, own, field.functions, inputs) for own in formulas), strict=True)
    times = ([one[n] for one in own for n in one if n in states] for own in found)
    return [_pieces(run, own) if own else [run] for run, own in zip(runs, times, strict=True)]


def _pieces(run: Samples, ends: list[np.ndarray]) -> list[Samples]:
    ((axis, times),) = run.axes.items()
    cuts = np.searchsorted(times, np.unique(np.concatenate(ends)))
    variables = {name: np.asarray(values) for name, values in run.variables.items()}
    return [
        Samples({axis: times[own]}, {n: v[own] if v.ndim else v for n, v in variables.items()})
        for own in np.split(np.arange(len(times)), cuts)
        if len(own) >= MIN_SAMPLES
    ]


def _of_ode(field: Dynamics, runs: Sequence[Samples], horizon: float | None) -> list[Replayed]:
    track = track_of(runs, field)
    size = track.lengths.max()
    if horizon is not None:
        size = np.clip(round(horizon / np.median(np.diff(track.times))), 2, size)
    # Against zeros, the residuals are the model's own values, negated.
    segments = Segments(track._replace(observed=np.zeros_like(track.observed)), field, int(size))
    nodes, coefficients = track.guess[segments.starts], np.concatenate(field.coefficients)
    substeps, allowed = 1, _ERROR * track.guess.std(axis=0) * size / 100
    while True:
        solution = segments.shoot(nodes, coefficients, substeps)
        if np.all(solution.error <= allowed) or substeps >= _MOST_SUBSTEPS:
            break
        substeps *= 2
    values, owner = -solution.residuals[segments.inside], np.repeat(track.runs, track.lengths)
    own = (owner == run for run in range(len(runs)))
    return [(track.times[rows], track.observed[rows], values[rows]) for rows in own]


def _series(field: Dynamics | Map, run: Samples) -> tuple[np.ndarray, dict[str, np.ndarray], Any]:
    times, names = np.asarray(run.coordinates[0], float), _variables(field)
    series = {n: np.broadcast_to(np.asarray(run.variables[n], float), times.shape) for n in names}
    return times, series, np.column_stack([series[name] for name, _ in field.orders])


def _of_map(law: Map, run: Samples, horizon: float | None) -> Replayed:
    times, series, observed = _series(law, run)
    places, values = maps.along(law, times, series, horizon)
    return times[places], observed[places], values


def _of_delays(field: Dynamics, run: Samples, horizon: float | None) -> Replayed:
    """The smoothed samples are the past, so each stretch starts after its longest delay."""
    (times, series, observed), orders = _series(field, run), dict(field.orders)
    lines = [cut(times, known=~np.isnan(values)) for values in series.values()]
    stretches = overlap(times, np.zeros(len(times), int), lines)[0].stretches()
    shifts = dict(zip(field.forcings, map(shift_of, field.forcings), strict=True))
    reach = [0.0, *(shift.by for shift in shifts.values())]
    segments: list[np.ndarray] = []
    for first, last in (times[own[[0, -1]]] for own in stretches):
        rows = np.flatnonzero((times + min(reach) >= first) & (times + max(reach) <= last))
        turns = (times[rows] - times[rows[:1]]) // (horizon or np.inf)
        segments += [
            own for own in np.split(rows, np.flatnonzero(np.diff(turns)) + 1) if len(own) > 1
        ]
    if not segments:
        return times[:0], observed[:0], observed[:0]
    forcings = {}
    for name, (variable, _, by) in shifts.items():
        smooth = variable in orders or name in field.differentiated_forcings
        pieces = jnp.asarray(cubics(times, series[variable], smooth))
        forcings[name] = shifted(PiecewiseCubic(jnp.asarray(times), pieces), by)
    guess = np.hstack([estimates([(times, series[n])], k)[0][0] for n, k in orders.items()])
    seen, rows = np.cumsum([0, *orders.values()])[:-1], np.concatenate(segments)
    runs = [
        march(field, guess[own[0]], times[own], forcings, _ERROR, _MOST_STEPS) for own in segments
    ]
    return times[rows], observed[rows], np.concatenate(runs)[:, seen]
