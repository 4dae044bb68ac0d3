"""A fit that resists wild readings. Their neighbours accuse them, and the model decides."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from jid.samples.frozen import frozen
from jid.samples.outliers import Outlier, wild
from jid.shooting.deletion import nearby_noise, outlier_level
from jid.shooting.likelihood import FAILURES, MultipleShooting
from jid.shooting.optimum import DECISIVE, Optimum
from jid.shooting.problem import Problem
from jid.shooting.spectrum import WINDOW
from jid.shooting.timing import gain_by, with_best_timing
from jid.shooting.track import Track, distinct
from jid.solver.margins import CHANCE, FEWEST, SAFETY
from jid.solver.nonlinear import MISFIT

_MOST_ROUNDS = 4
Solver = Callable[[Problem], Optimum]


def resistant_fit(problem: Problem, method: Solver) -> Optimum:
    """By this `method`, under the best timing. An outlier's run counts the problem's recordings."""
    track, solve = problem.track, functools.partial(with_best_timing, solve=method)
    kept = _transients(track)
    left_out = np.zeros_like(kept) if problem.literal else track.suspects() & ~kept
    optimum, problem, outliers = _with_likelier_inputs(problem, left_out, solve)
    if problem.literal:
        return _with_wild_noted(optimum._replace(outliers=tuple(outliers)))
    cleared = kept
    for _ in range(_MOST_ROUNDS):
        cleared |= _explained(optimum.best, track.observed, left_out)
        if np.array_equal(found := (left_out | optimum.contradicted) & ~cleared, left_out):
            break
        optimum, left_out = solve(problem.without(found)), found
    optimum, left_out = _without_frozen(optimum, problem, left_out, solve)
    counts = [len(recording.stretches) for recording in problem.recordings]
    numbers = np.repeat(np.repeat(np.arange(len(counts)), counts), track.lengths)
    for row, sensor in np.argwhere(left_out):
        reading = float(track.times[row]), float(track.observed[row, sensor])
        outliers.append(Outlier(problem.field.sensors[sensor], int(numbers[row]), *reading))
    return optimum._replace(outliers=tuple(outliers))


def _transients(track: Track) -> np.ndarray:
    """The first readings that may be a fast phase. With none before them, nothing refutes that."""
    found = np.zeros(track.observed.shape, bool)
    for marks, run in zip(track.by_run(found), track.by_run(track.observed), strict=True):
        for sensor, values in enumerate(run.T):
            if len(known := np.flatnonzero(~np.isnan(values))) > FEWEST:
                first, rest = values[known[0]], values[known[1:]]
                low, high = np.quantile(rest, [0.05, 0.95])
                near = abs(first - rest[0]) <= CHANCE * (high - low)
                # A zero or a change of sign is how loggers mark a fault.
                marks[known[0], sensor] = near and first * rest[0] > 0
    return found


def _without_frozen(
    optimum: Optimum, problem: Problem, left_out: np.ndarray, solve: Solver
) -> tuple[Optimum, np.ndarray]:
    """A system may really rest, so those readings go only for a fit that is plainly better."""
    runs, driven = problem.track.by_run(problem.track.observed), bool(problem.field.inputs)
    stuck = np.vstack([np.column_stack([frozen(x, driven) for x in run.T]) for run in runs])
    if (stuck & ~left_out).any() and optimum.linearised.residual.white < MISFIT:
        with contextlib.suppress(*FAILURES):
            other = solve(problem.without(stuck | left_out))
            if other.linearised.residual.white > MISFIT or _is_closer(other.best, optimum.best):
                return other, stuck | left_out
    return optimum, left_out


def _is_closer(fit: MultipleShooting, other: MultipleShooting) -> bool:
    """Whether the noise of some sensor is plainly less, in the same units."""
    alike = fit.track.logarithmic == other.track.logarithmic
    return alike and bool(np.any(SAFETY * fit.noise < other.noise))


def _with_wild_noted(optimum: Optimum) -> Optimum:
    problem, notes = optimum.problem, list(optimum.notes)
    far = abs(optimum.best.residuals) > DECISIVE * optimum.best.noise
    for row, sensor in np.argwhere(optimum.contradicted & far)[:1]:
        notes.append(
            f"{problem.field.sensors[sensor]} = {problem.track.observed[row, sensor]:g} at "
            f"{problem.track.times[row]:g} lies far from the fit. It was kept, since the noise was "
            "stated in full. If it is wrong, mark it as missing."
        )
    return optimum._replace(notes=tuple(notes))


def _with_likelier_inputs(
    problem: Problem, left_out: np.ndarray, solve: Solver
) -> tuple[Optimum, Problem, list[Outlier]]:
    """An input's wild reading may be a real pulse, so the fit is tried with and without it."""
    recordings, outliers = [], []
    for number, recording in enumerate(problem.recordings):
        times, series = recording.times, dict(recording.series)
        for name in problem.field.inputs:
            values = series[name]
            if (odd := wild(distinct(times), values)).any():
                readings = zip(times[odd].tolist(), values[odd].tolist(), strict=True)
                outliers += [Outlier(name, number, *reading) for reading in readings]
                sound = ~odd & ~np.isnan(values)
                series[name] = np.where(odd, np.interp(times, times[sound], values[sound]), values)
        recordings.append(recording._replace(series=series))
    tamed = None
    if outliers:
        with contextlib.suppress(*FAILURES):
            other = problem.with_inputs(recordings, problem.timing)
            tamed = solve(other.without(left_out)), other, outliers
    try:
        optimum = solve(problem.without(left_out))
    except FAILURES:
        if tamed is None:
            raise
        return tamed
    if tamed is not None and gain_by(optimum.best, tamed[0].best) > 0:
        return tamed
    return optimum, problem, []


def _explained(fit: MultipleShooting, readings: np.ndarray, left_out: np.ndarray) -> np.ndarray:
    """Those of the samples that were left out which the fit predicts, or could take in."""
    found, observed = np.zeros_like(left_out), readings.copy()
    if not left_out.any():
        return found
    logged = list(fit.track.logarithmic)
    observed[:, logged] = np.log(observed[:, logged])
    simulated, residuals = fit.simulated(), fit.residuals
    simulated[:, logged] = np.log(simulated[:, logged])
    for row, sensor in np.argwhere(left_out & np.isfinite(observed)):
        miss = abs(observed[row, sensor] - simulated[row, sensor])
        around = slice(max(row - WINDOW, 0), row + WINDOW)
        nearby = nearby_noise(residuals[around, sensor], row - around.start)
        allowed = outlier_level(fit, sensor) * np.fmax(fit.noise[sensor], nearby)
        # In a short record, one sample may tell what no other does.
        if not miss <= allowed and fit.track.lengths.max() < WINDOW:
            more = fit.track.observed.copy()
            more[row, sensor] = observed[row, sensor]
            with contextlib.suppress(*FAILURES):
                other = fit.under(fit.track._replace(observed=more))
                miss = fit.noise[sensor] * np.sqrt(max(fit.rise_to(other), 0.0))
        found[row, sensor] = miss <= allowed
    return found
