"""`refine` for a model with shifts in time: least squares on the error of its free run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from jid.fitting.descent import DIVERGED, PROBE, SHARES, descended, misses_of, trial_steps
from jid.fitting.explained import explains_all
from jid.formula.dynamics import Dynamics
from jid.integrate import discrete
from jid.models.equation import with_factor
from jid.models.fit import Fit
from jid.models.replay import MOST_STARTS, Replayed, along_samples, between_jumps
from jid.runtime.arrays import norm, ratio
from jid.samples.outliers import Outlier, tamed
from jid.samples.samples import Samples
from jid.shooting.descent import without_starts
from jid.shooting.spectrum import independent
from jid.shooting.track import Recording
from jid.solver.bounds import beyond
from jid.solver.jackknife import QUIETEST, free_run_factor
from jid.solver.margins import CHANCE, SAFETY
from jid.solver.nonlinear import Refinement

# As a share of an output's spread.
_LEAST_NOISE = 1e-10
# A run is chaotic if it magnifies the first of these shares of the coefficients to the second.
_NUDGE, _CHAOTIC = 1e-11, 1e-3
# As a share of an output's spread: the misses of a run that has lost the record.
_ASTRAY = 0.5
# The samples in each run, where a whole one will not do.
_SHORT = 4
_ITERATIONS, _SETTLED = 40, 1e-6


def by_output_error(
    fit: Fit, field: Dynamics, runs: Sequence[Samples], left_out: Sequence[Outlier]
) -> Fit:
    """Each output has a noise of its own. The bounds are the weak fit's, plus the move."""
    cleaned, outliers = tamed(runs, field.sensors)
    if outliers and explains_all(fit, runs, fit, cleaned, field.functions):
        cleaned, outliers = list(runs), []
    pieces = [piece for run in between_jumps(cleaned, fit.equations, field) for piece in run]
    weak, scales = np.asarray(field.values), np.concatenate([e.scales for e in fit.equations])
    run, notes = _OutputError(field, pieces, np.where(scales > 0, scales, 1.0), fit.timing), []
    short = _OutputError(field, pieces, run.scales, fit.timing, _SHORT * _step(pieces))
    values = short.best(weak).values if run.diverges(weak) else weak
    if run.diverges(values) or run.is_chaotic(values) or run.strays(values, short):
        run = short
        notes.append(
            f"A whole run strays or is chaotic, so this was fitted in runs of {_SHORT} samples."
        )
    whole = run is not short
    # The weak fit takes switches midway if it cannot place them. A free run may be able to.
    timings = (1, 0, -1) if fit.timing == 0 and not field.discrete else (fit.timing,)
    rivals = [_OutputError(field, pieces, run.scales, each, run.horizon) for each in timings]
    run, values, factor = _likeliest(rivals, values)
    moves = values - weak
    if field.inputs and whole and run.is_fed_back(values):
        # Feedback biases a free run. The weak fit's errors count that, so it tells how much.
        doubts = np.concatenate([each.standard_errors for each in fit.equations])
        doubts = np.hypot(moves, np.nan_to_num(doubts, posinf=0.0))
        factor = np.column_stack([factor, np.diag(beyond(doubts, SAFETY * norm(factor, axis=1)))])
    earlier = np.concatenate([each.error_bounds for each in fit.equations])
    both, equations = Refinement.of(moves, earlier, factor), []
    ends = np.cumsum([len(each.terms) for each in fit.equations])
    for each, end in zip(fit.equations, ends, strict=True):
        places = slice(end - len(each.terms), end)
        status, bounds = both.inherited(places, each.status)
        each = replace(each, coefficients=values[places], refined=True)
        equations.append(replace(each, status=status, error_bounds=bounds))
    if both.refuted:
        notes.append("The free run contradicts the weak fit, and its bounds.")
    return Fit(
        with_factor(equations, factor),
        lambda: [*notes, *fit.advice],
        field.functions,
        timing=run.timing,
        outliers=[*outliers, *left_out],
    )


class _Trial(NamedTuple):
    """Coefficients, `(starts, depth, outputs)` corrections, and the misses that they leave."""

    values: np.ndarray
    corrections: np.ndarray
    misses: np.ndarray

    @property
    def noises(self) -> np.ndarray:
        sizes = np.sqrt(np.mean(self.misses**2, axis=0))
        return np.asarray(sizes + max(QUIETEST * sizes.max(), _LEAST_NOISE))

    @property
    def loss(self) -> float:
        return float(2 * np.log(self.noises).sum())


class _OutputError:
    """The unknowns are the coefficients, and corrections to the samples that a law starts from.

    A correction is a miss too, of the sample that it corrects. It stands before those of its run.
    """

    def __init__(
        self,
        field: Dynamics,
        pieces: Sequence[Recording],
        scales: np.ndarray,
        timing: int | None,
        horizon: float | None = None,
    ) -> None:
        self.field, self.pieces, self.scales, self.horizon = field, pieces, scales, horizon
        self.timing = timing
        observed = np.concatenate([piece.columns(field.sensors) for piece in pieces])
        self.spreads, laws = np.nanstd(observed, axis=0), pieces if field.discrete else ()
        self.courses = [discrete.along(field, piece.times, piece.series, horizon) for piece in laws]
        fresh = [course.turns == 0 for course in self.courses]
        self.starts = np.flatnonzero(np.concatenate(fresh) if laws else True)
        depth = self.courses[0].depth if laws and field.state_delays else 0
        depth *= depth * len(self.spreads) <= MOST_STARTS
        self.firsts = self.starts + depth * np.arange(len(self.starts))
        self.uncorrected = np.zeros((len(self.starts), depth, len(self.spreads)))

    def diverges(self, values: np.ndarray) -> bool:
        return bool((abs(self._trial(values, self.uncorrected).misses) >= DIVERGED).any())

    def is_chaotic(self, values: np.ndarray) -> bool:
        near, far = (
            self._trial(x, self.uncorrected).misses for x in (values, values * (1 + _NUDGE))
        )
        return bool(abs(far - near).max() > _CHAOTIC)

    def strays(self, values: np.ndarray, short: "_OutputError") -> bool:
        """Whether only `short` runs follow an undriven record, as when chaos passes for a cycle."""
        if self.field.inputs or self._trial(values, self.uncorrected).noises.max() < _ASTRAY:
            return False
        fitted, brief = self.best(values), short.best(values)
        return bool(np.any(fitted.noises > np.maximum(_ASTRAY, SAFETY * brief.noises)))

    def is_fed_back(self, values: np.ndarray) -> bool:
        """Whether an input answers the run's misses, at once or a step later."""
        place = int(np.argmax([len(piece.times) for piece in self.pieces]))
        piece, run = self.pieces[place], self._runs(values, self.uncorrected)[place]
        inputs = piece.columns(self.field.inputs)[np.searchsorted(piece.times, run.times)]
        misses, steps = (
            ratio(changes := np.nan_to_num(np.diff(series, axis=0)), norm(changes))
            for series in (run.observed - run.simulated, inputs)
        )
        links = np.array([misses.T @ steps, misses[:-1].T @ steps[1:]])
        return bool(np.any(abs(links) * np.sqrt(len(steps)) > SAFETY * CHANCE))

    def best(self, values: np.ndarray) -> _Trial:
        start = self._trial(values, self.uncorrected)
        return descended(start, self._stepped, _ITERATIONS, _SETTLED)

    def factor(self, best: _Trial) -> np.ndarray:
        """That of the coefficients' covariance."""
        return free_run_factor(self._linearised(best)[0], best.noises)

    def _stepped(self, now: _Trial) -> tuple[_Trial, float]:
        """Each trial costs a run, so the first that gains is taken."""
        columns, moves = self._linearised(now)
        for share, step in zip(SHARES, trial_steps(columns), strict=True):
            move = share * (moves @ np.r_[-step, 1.0]).reshape(now.corrections.shape)
            trial = self._trial(now.values + share * step, now.corrections + move)
            if self.horizon and move.size:
                trial = self._best_of_each_run(trial, now.corrections + move / 4, now.corrections)
            if trial.loss < now.loss:
                break
        return trial, -np.inf

    def _best_of_each_run(self, trial: _Trial, *others: np.ndarray) -> _Trial:
        """A few of many starts overshoot, and must not hold the rest back."""
        rivals = [trial, *(self._trial(trial.values, corrections) for corrections in others)]
        squares = np.array([np.sum((x.misses / trial.noises) ** 2, axis=1) for x in rivals])
        best = np.add.reduceat(squares, self.firsts, axis=1).argmin(axis=0)
        corrections = np.choose(best[:, None, None], [x.corrections for x in rivals])
        rows = best.repeat(np.diff(self.firsts, append=len(trial.misses)))[:, None]
        return _Trial(trial.values, corrections, np.choose(rows, [x.misses for x in rivals]))

    def _linearised(self, now: _Trial) -> tuple[np.ndarray, np.ndarray]:
        """As `without_starts`. One probe serves all the starts."""
        entry = now.corrections.shape[1:]
        moved = [self._trial(now.values + x, now.corrections) for x in np.diag(PROBE * self.scales)]
        for unit in np.eye(math.prod(entry)):
            moved.append(self._trial(now.values, now.corrections + PROBE * unit.reshape(entry)))
        probes = PROBE * np.r_[self.scales, np.ones(math.prod(entry))]
        slopes = [(now.misses - x.misses) / probe for x, probe in zip(moved, probes, strict=True)]
        weights = (abs(now.misses) < DIVERGED) / now.noises
        return without_starts(
            np.array([*slopes, now.misses]) * weights, len(now.values), self.firsts
        )

    def _trial(self, values: np.ndarray, corrections: np.ndarray) -> _Trial:
        runs = zip(*self._runs(values, corrections), strict=True)
        _, observed, simulated = map(np.concatenate, runs)
        own = -corrections[:, ::-1].reshape(-1, len(self.spreads))
        misses = misses_of(observed, simulated, self.spreads)
        misses = np.insert(misses, self.starts.repeat(corrections.shape[1]), own, axis=0)
        return _Trial(values, corrections, misses)

    def _runs(self, values: np.ndarray, corrections: np.ndarray) -> list[Replayed]:
        field = self.field.with_values(values)
        if not field.discrete:
            return along_samples(field, [[x] for x in self.pieces], self.horizon, self.timing)
        ends = np.cumsum([np.sum(course.turns == 0) for course in self.courses])
        parts, runs = np.split(corrections * self.spreads, ends[:-1]), []
        for piece, course, part in zip(self.pieces, self.courses, parts, strict=True):
            states = course._replace(law=field).states(part if part.size else None)
            runs.append(Replayed(course.times, piece.columns(field.sensors)[course.places], states))
        return runs


def _likeliest(
    rivals: Sequence[_OutputError], start: np.ndarray
) -> tuple[_OutputError, np.ndarray, np.ndarray]:
    """With its coefficients and their `factor`, which counts each other rival by its chance."""
    fits = [each.best(start) for each in rivals]
    place = int(np.argmin([fit.loss for fit in fits]))
    best = fits[place]
    samples = independent(np.where(best.misses == 0, np.nan, best.misses)).mean()
    chances = softmax([-samples * fit.loss / 2 for fit in fits])
    moves = np.transpose([fit.values - best.values for fit in fits]) * np.sqrt(chances)
    factor = np.column_stack([rivals[place].factor(best), np.delete(moves, place, axis=1)])
    return rivals[place], best.values, factor


def _step(pieces: Sequence[Recording]) -> float:
    return float(np.median(np.concatenate([np.diff(piece.times) for piece in pieces])))
