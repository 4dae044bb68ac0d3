"""`refine` for a model with shifts in time: least squares on the error of its free run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jid.fitting.descent import DIVERGED, PROBE, SHARES, descended, misses_of, trial_steps
from jid.formula.dynamics import Dynamics
from jid.integrate import discrete
from jid.models.equation import with_factor
from jid.models.fit import Fit
from jid.models.replay import MOST_STARTS, Replayed, along_samples, between_jumps
from jid.runtime.arrays import norm, ratio
from jid.samples.outliers import tamed
from jid.samples.samples import Samples
from jid.shooting.track import Recording
from jid.solver.bounds import beyond
from jid.solver.jackknife import free_run_factor
from jid.solver.margins import CHANCE, SAFETY
from jid.solver.nonlinear import Refinement

# As a share of an output's spread.
_LEAST_NOISE = 1e-10
# A run is chaotic if it magnifies the first of these shares of the coefficients to the second.
_NUDGE, _CHAOTIC = 1e-11, 1e-3
# The samples in each run, where a whole one is chaotic or diverges.
_SHORT = 4
_ITERATIONS, _SETTLED = 40, 1e-6


def by_output_error(fit: Fit, field: Dynamics, runs: Sequence[Samples]) -> Fit:
    """Each output has a noise of its own. The bounds are the weak fit's, plus the move."""
    cleaned, outliers = tamed(runs, field.sensors)
    pieces = [piece for run in between_jumps(cleaned, fit.equations, field) for piece in run]
    weak, scales = np.asarray(field.values), np.concatenate([e.scales for e in fit.equations])
    run, notes = _OutputError(field, pieces, np.where(scales > 0, scales, 1.0), fit.timing), []
    short = _OutputError(field, pieces, run.scales, fit.timing, _SHORT * _step(pieces))
    values = short.fitted(weak)[0] if run.diverges(weak) else weak
    if run.diverges(values) or run.is_chaotic(values):
        run = short
        notes.append(
            f"A whole run diverges or is chaotic, so this was fitted in runs of {_SHORT} samples."
        )
    values, factor = run.fitted(values)
    moves = values - weak
    if field.inputs and run is not short and run.is_fed_back(values):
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
        timing=fit.timing,
        outliers=outliers,
    )


class _Trial(NamedTuple):
    """The coefficients and then the corrections, with the misses that they leave."""

    point: np.ndarray
    misses: np.ndarray
    loss: float


class _OutputError:
    """The unknowns are the coefficients, and corrections to the samples that a law starts from."""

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
        self.spreads = np.nanstd(observed, axis=0)
        laws = pieces if field.discrete else ()
        self.courses = [discrete.along(field, piece.times, piece.series, horizon) for piece in laws]
        # For each piece and step back, a correction to each output.
        depth = self.courses[0].depth if laws and field.state_delays and horizon is None else 0
        many = len(pieces) * depth * len(self.spreads) > MOST_STARTS
        self.corrected = len(pieces), 0 if many else depth, len(self.spreads)

    def diverges(self, values: np.ndarray) -> bool:
        return bool((abs(self._misses(values)) >= DIVERGED).any())

    def is_chaotic(self, values: np.ndarray) -> bool:
        change = self._misses(values * (1 + _NUDGE)) - self._misses(values)
        return bool(abs(change).max() > _CHAOTIC)

    def is_fed_back(self, values: np.ndarray) -> bool:
        """Whether an input answers the run's misses, at once or a step later."""
        place = int(np.argmax([len(piece.times) for piece in self.pieces]))
        piece, run = self.pieces[place], self._runs(values)[place]
        inputs = piece.columns(self.field.inputs)[np.searchsorted(piece.times, run.times)]
        misses, steps = (
            ratio(changes := np.nan_to_num(np.diff(series, axis=0)), norm(changes))
            for series in (run.observed - run.simulated, inputs)
        )
        links = np.array([misses.T @ steps, misses[:-1].T @ steps[1:]])
        return bool(np.any(abs(links) * np.sqrt(len(steps)) > SAFETY * CHANCE))

    def fitted(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients, and a factor of their covariance."""
        best = descended(self._trial(values), self._stepped, _ITERATIONS, _SETTLED)
        factor = free_run_factor(self._linearised(best), len(self.spreads))
        return best.point[: len(values)], factor[: len(values)]

    def _stepped(self, now: _Trial) -> tuple[_Trial, float]:
        """Each trial costs a run, so the first that gains is taken."""
        for step in SHARES[:, None] * trial_steps(self._linearised(now)):
            if (trial := self._trial(now.point + step)).loss < now.loss:
                break
        return trial, -np.inf

    def _linearised(self, now: _Trial) -> np.ndarray:
        """Weighted rows [J | r]."""
        probes = PROBE * np.r_[self.scales, np.ones(math.prod(self.corrected))]
        moved = (self._trial(now.point + move).misses for move in np.diag(probes))
        slopes = [(now.misses - each) / probe for each, probe in zip(moved, probes, strict=True)]
        weights = (abs(now.misses) < DIVERGED) / _noise(now.misses)
        return np.column_stack([(each * weights).ravel() for each in (*slopes, now.misses)])

    def _trial(self, point: np.ndarray) -> _Trial:
        """A correction is a miss too, of the sample that it corrects."""
        count, outputs = len(self.scales), len(self.spreads)
        point = np.pad(point, (0, count + math.prod(self.corrected) - len(point)))
        corrections = point[count:].reshape(self.corrected)
        own = -(corrections[..., None] * np.eye(outputs)).reshape(-1, outputs)
        misses = np.vstack([own, self._misses(point[:count], corrections)])
        return _Trial(point, misses, float(2 * np.log(_noise(misses)).sum()))

    def _misses(self, values: np.ndarray, corrections: np.ndarray | None = None) -> np.ndarray:
        """`(samples, outputs)`, as shares of the spreads."""
        _, observed, simulated = map(
            np.concatenate, zip(*self._runs(values, corrections), strict=True)
        )
        return misses_of(observed, simulated, self.spreads)

    def _runs(self, values: np.ndarray, corrections: np.ndarray | None = None) -> list[Replayed]:
        """Along each piece. A law starts from the samples as they are, but for the corrections."""
        field = self.field.with_values(values)
        if not field.discrete:
            return along_samples(field, [[x] for x in self.pieces], self.horizon, self.timing)
        runs = []
        for place, (piece, course) in enumerate(zip(self.pieces, self.courses, strict=True)):
            moves = np.zeros((np.sum(course.turns == 0), course.depth, len(self.spreads)))
            if corrections is not None and corrections.size:
                moves[:1] = corrections[place] * self.spreads
            states = course._replace(law=field).states(moves)
            runs.append(Replayed(course.times, piece.columns(field.sensors)[course.places], states))
        return runs


def _noise(misses: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.mean(misses**2, axis=0)) + _LEAST_NOISE)


def _step(pieces: Sequence[Recording]) -> float:
    return float(np.median(np.concatenate([np.diff(piece.times) for piece in pieces])))
