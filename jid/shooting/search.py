"""Where a fit should start: many random starts, improved side by side on a thinned record.

Half of them are at first nudged towards the samples of each measured state. That is gradient
matching where all states are measured, and it makes oscillators and chaos follow the record, so
that the sum of squares has few minima.
"""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jid.integrate.stepping import FLOOR, LANES, Control
from jid.runtime.arrays import ratio
from jid.shooting.descent import Quadratics, next_damping, quadratics_of
from jid.shooting.levels import FIRST_NOISE, NoiseLevels, Proportion, favours_proportion
from jid.shooting.likelihood import NotConverged, Start
from jid.shooting.problem import Problem
from jid.shooting.segments import Segments, Solution, first_method
from jid.shooting.spectrum import persistence
from jid.shooting.starts import StartSampler
from jid.shooting.track import change_time, thinned

_MOST_ROUNDS, _TRIAL_STEPS, _MOST_STEPS = 6, 6, 40
_RTOL, _SPARE_STEPS, _PACE = 1e-5, 400.0, 6.0
# For the fit that follows: the least noise against a sensor's spread, and a tolerance that is fine
# enough to tell which unknowns are tied.
_LEAST_NOISE, _FINAL_RTOL = 1e-7, 1e-8
# The nudging, in units of the signals' own rate, and the fewest samples that it can follow.
_NUDGING, _NUDGED_SAMPLES = 3.0, 30
# A run that magnifies a change this many times cannot be searched for in one piece.
_UNSTABLE, _MANY_CHANGES = 300.0, 40.0
# Every other round first fits these shares of each run, which an oscillation cannot outlast.
_HORIZONS = (1 / 16, 1 / 4)
# The search ends once this many starts agree.
_AGREEING = 3
# A swap may need a third unknown to change by decades, so it gets a longer trial.
_MIRROR_STEPS = 18
# An alias makes whole cycles between samples, so it may take this many steps for each.
_ALIAS_PACE = 100.0


# It hears what share of a search is done.
Advance = Callable[[float], None]


def unheard(_: float) -> None:
    pass


class Ends(NamedTuple):
    """Where some descents ended, best first, with their sums of squares and their nudging."""

    points: np.ndarray
    costs: np.ndarray
    nudging: float


class StartSearch:
    """After `run`, `start` hands any point on to a fit of all the samples.

    It weighs each sensor evenly, whatever its law, and heeds no priors: that is for a `Race`.
    """

    levels: NoiseLevels

    def __init__(self, problem: Problem, random: np.random.Generator, effort: float = 1.0) -> None:
        self.problem, self.field, self.size = problem, problem.field, len(problem.field.states)
        self.duration = change_time(problem.track)
        self.sampler = StartSampler(problem, 1 / (2 * self.duration), random)
        self.typical, self.unknowns = self.sampler.magnitudes.typical, self.sampler.unknowns
        self.measured, self.pace = self.field.measured, _PACE
        # The residual rides along as one more unknown.
        self.select = np.pad(problem.unknowns.select, ((0, 0), (0, 1), (0, 1)))
        self.select[:, -1, -1] = 1.0
        self.method, self.exhausted = first_method(self.field), False
        self.tried, self.settled, self.effort, self.profiling = 0, False, effort, np.inf
        self._use(problem.proportional())
        followed = self.measured.any() and self.thin.lengths.max() >= _NUDGED_SAMPLES
        self.nudging = _NUDGING / (2 * self.duration) if followed else 0.0

    def run(self, advance: Advance = unheard) -> list[Ends]:
        """The best points of free runs and, if those do not explain the record, of nudged ones."""
        empty = np.zeros((0, len(self.problem.names)))
        free, nudged = Ends(empty, empty[:, 0], 0.0), Ends(empty, empty[:, 0], self.nudging)
        for turn in range(rounds := math.ceil(_MOST_ROUNDS * self.effort)):
            advance(turn / rounds)
            before = free.costs[:1].sum() or np.inf
            drawn = self.sampler.drawn(turn > 0, free.points[:1])
            self.tried += len(drawn) - len(free.points[: LANES // 2])
            if turn % 2:
                drawn = self._on_beginnings(drawn)
            if self.nudging:
                points = np.vstack([nudged.points[:_AGREEING], drawn[::2]])
                nudged = self._descend(points, self.nudging)
                drawn = np.vstack([nudged.points, drawn[1::2]])
                if self._is_settled(nudged) and self.is_unstable(nudged.points[0]):
                    self.settled = True
                    self._learn_noise(nudged)
                    return [self._descend(nudged.points, self.nudging)]
            kept = free.points[: LANES // 2]
            free = self._descend(np.vstack([kept, drawn[: len(drawn) - len(kept)]]), 0.0)
            if self.method != "stiff" and (self.exhausted or not len(free.points)):
                self.method = "stiff"
                free = self._descend(free.points if len(free.points) else drawn, 0.0)
            if not len(free.points):
                continue
            stalled = free.costs[0] > 0.99 * before and self._agreeing(free)
            for _ in range(2):
                if self._learn_noise(free):
                    free = self._descend(free.points, 0.0)
            free = self._in_proportion(free)
            self.settled = self._is_settled(free)
            if self.settled and turn + 1 >= self.effort:
                return [free]
            if stalled and turn + 1 >= 3 * self.effort:
                break
        if not (found := [ends for ends in (free, nudged) if len(ends.points)]):
            raise NotConverged("no start gave a run that stays finite")
        return found

    def mirrored(self, best: np.ndarray, nudging: float) -> np.ndarray:
        """Other points that fit nearly as well as the `best`, from changes of order and sign.

        Symmetries are the usual cause of a second solution, and random starts may miss it.
        """
        flips, swaps = self.sampler.mirrored(best)
        costs = self._linearised(np.vstack([best, flips]), nudging)[0].costs[1:]
        points = np.vstack([best, flips[np.argsort(costs)[: LANES // 2 - 1]], swaps[:LANES]])
        points = np.vstack([points, self.sampler.overtaken(best)[: LANES // 2]])
        return self.near(self._descend(points, nudging, trial=_MIRROR_STEPS, agreeing=1), 100.0)

    def aliased(self, best: np.ndarray, speedups: np.ndarray) -> np.ndarray:
        """Other points that fit nearly as well as the `best`, and move so many times as fast."""
        points = np.vstack([best, self.sampler.hastened(best, speedups)])
        other = copy.copy(self)
        other.pace = _ALIAS_PACE
        points = points[np.argsort(other._linearised(points, 0.0)[0].costs)[: 2 * LANES]]
        return self.near(other._descend(points, 0.0, trial=_MIRROR_STEPS), 100.0)

    def start(self, point: np.ndarray, nudging: float) -> Start:
        """Along the states that this point leads to."""
        track, thin, guess = self.track, self.thin, []
        runs = self._solve(point[None], nudging).states
        for times, kept, run in zip(
            track.by_run(track.times), thin.by_run(thin.times), runs, strict=True
        ):
            states = run[: len(kept)]
            if len(kept) < len(times):
                states = np.column_stack([np.interp(times, kept, y) for y in states.T])
            guess.append(states)
        stride = self.duration / track.step
        track = track._replace(guess=np.concatenate(guess), stride=stride)
        return Start(self.field, track, self.unknowns, point, self.levels, _FINAL_RTOL, self.method)

    def reached(self, ends: Ends) -> int:
        """How many starts came within one of the best log-likelihood."""
        return len(self.near(ends, 2.0))

    def near(self, ends: Ends, rise: float) -> np.ndarray:
        """The points whose χ² is within `rise` of the best."""
        return ends.points[ends.costs <= ends.costs[0] + rise * self._unit(ends.costs[0])]

    def is_unstable(self, point: np.ndarray) -> bool:
        """Whether a run magnifies a relative change in a start or a parameter many times.

        One burst of growth, as of an epidemic, does not count: it takes many turns.
        """
        if np.ptp(self.segments.steps.times, axis=1).max() <= _MANY_CHANGES * self.duration:
            return False
        slopes, sizes = self._solve(point[None], 0.0).slopes, abs(self.unknowns.of_runs(point))
        growth = abs(slopes * sizes[:, None, None] / self.levels.spreads[:, None]).max()
        return not growth <= _UNSTABLE

    def _on_beginnings(self, points: np.ndarray) -> np.ndarray:
        """The points after descents on ever longer beginnings of the runs."""
        other = copy.copy(self)
        for share in _HORIZONS:
            count = max(int(share * self.thin.lengths.max()), 3 * points.shape[1])
            if 2 * count > self.thin.lengths.max():
                break
            other.segments = self.segments.beginnings(count)
            found = other._descend(points, self.nudging).points
            points = np.vstack([found, points[len(found) :]])
        return points

    def _in_proportion(self, ends: Ends) -> Ends:
        """The same fitted in logarithms, if that is likelier."""
        kinds = Proportion.of(self.thin, self._residuals(ends), len(self.problem.names))
        if (chosen := self.problem.proportional(kinds.open)) == self.track.logarithmic:
            return ends
        other = copy.copy(self)
        other._use(chosen)
        found = other._descend(ends.points, 0.0)
        if not len(found.points):
            return ends
        other.levels = other.levels.learned(other._residuals(found))
        found = other._descend(found.points, 0.0)
        fall = self._evidence(ends) - other._evidence(found)
        if not favours_proportion(fall, other._residuals(found)):
            return ends
        vars(self).update(vars(other))
        return found

    def _evidence(self, ends: Ends) -> float:
        """−2 log of the likelihood, with the unknowns integrated out near the best point."""
        found, shared = self._linearised(ends.points[:1], 0.0)[0], self.unknowns.shared
        unit = self._unit(found.costs[0])
        information = found.squares[0, :, :-1, :-1] / unit
        blocks = information[:, :shared, :shared].sum(axis=0), information[:, shared:, shared:]
        volume = sum(np.linalg.slogdet(np.eye(x.shape[-1]) + x)[1].sum() for x in blocks)
        logged = np.nansum(self.thin.observed[:, list(self.track.logarithmic)])
        return float(self.counts @ np.log(unit * self.levels.first**2) + volume + 2 * logged)

    def _learn_noise(self, ends: Ends) -> bool:
        """Take the noise's kind and size from the best point. Returns whether they moved."""
        residuals, before = self._residuals(ends), self.levels.first
        shown = Proportion.of(self.thin, residuals, len(self.problem.names)).shown
        chosen = self.problem.proportional(shown)
        if changed := chosen != self.track.logarithmic:
            self._use(chosen)
            residuals = self._residuals(ends)
        self.levels = self.levels.learned(residuals)
        return changed or bool(np.ptp(np.log(self.levels.first / before)) > 0.3)

    def _use(self, logarithmic: tuple[int, ...]) -> None:
        self.track = self.problem.in_logarithms(logarithmic)._replace(laws=None)
        self.thin = thinned(self.track, self.duration)
        self.segments = Segments(self.thin, self.field, self.thin.lengths.max())
        self.levels = self.problem.levels(self.track, _LEAST_NOISE)
        self.counts = np.sum(~np.isnan(self.thin.observed), axis=0)

    def _solve(self, points: np.ndarray, nudging: float) -> Solution:
        starts, values, gains = self._lanes(points, nudging)
        free = self.unknowns.places >= 0
        return self.segments.solve(starts, values, self._control, nudging=gains, free=free)

    def _lanes(self, points: np.ndarray, nudging: float) -> tuple[np.ndarray, ...]:
        """The start, the parameters and the nudging of each run from each point."""
        slots = self.unknowns.of_runs(points).reshape(-1, len(self.typical))
        gain = nudging * ratio(self.measured, self.measured.sum(axis=1, keepdims=True))
        gain = gain[:, : gain.shape[1] * self.measured.any()]
        return *np.hsplit(slots, [self.size]), np.broadcast_to(gain, (len(slots), *gain.shape))

    @property
    def _control(self) -> Control:
        floor = FLOOR * _RTOL * self.typical[: self.size]
        return Control(_RTOL, floor, self.method, _SPARE_STEPS, self.pace)

    def _linearised(self, points: np.ndarray, nudging: float) -> tuple[Quadratics, np.ndarray]:
        """With each point's share of the steps."""
        solution, select = self._solve(points, nudging), self.select
        both = np.concatenate([solution.slopes, solution.residuals[..., None]], axis=3)
        both /= self.levels.first[:, None]
        both = both.reshape(len(points), len(select), -1, both.shape[3])
        # Runs that are solved for together make one block.
        shape = len(self.unknowns.columns), -1, select.shape[2]
        squares = select.reshape(shape).mT @ (both.mT @ both @ select).reshape(len(points), *shape)
        found = quadratics_of(squares, self.unknowns.sizes(points), self.unknowns)
        return found, solution.effort.reshape(len(points), -1).max(axis=1)

    def _descend(
        self,
        points: np.ndarray,
        nudging: float,
        trial: int = _TRIAL_STEPS,
        agreeing: int = _AGREEING,
    ) -> Ends:
        """Damped steps for all points at once. After a few, only the best go on."""
        points, (here, efforts) = points.copy(), self._linearised(points, nudging)
        damping, active, history = here.traces / 100, np.isfinite(here.costs), []
        for turn in range(_MOST_STEPS):
            history.append(costs := here.costs)
            if turn == trial:
                active[np.argsort(np.where(active, costs, np.inf))[LANES:]] = False
            steps = here.steps(damping, self.unknowns.held(points, here.gradients))
            falls = here.falls(steps)
            # A start stops once its steps are negligible.
            active &= falls > 0.05 * self._unit(costs)
            # Once the best is beyond doubt, the others must be closing in on it fast.
            level = costs.min() + 2 * self._unit(costs.min())
            if turn >= trial and np.sum(~active & (costs <= level)) >= agreeing:
                active &= (costs / history[-4]) ** 4 * costs < level
            if not len(moving := np.flatnonzero(active)):
                break
            changes = steps[moving] * self.unknowns.sizes(points[moving])
            tried = self.unknowns.moved(points[moving], changes)
            found, efforts[moving] = self._linearised(tried, nudging)
            gains = (costs[moving] - found.costs) / falls[moving]
            better = gains > 0
            points[moving[better]] = tried[better]
            here.squares[moving[better]] = found.squares[better]
            damping[moving] = next_damping(damping[moving], steps[moving], falls[moving], gains)
        costs = here.costs
        order = np.argsort(costs)[: min(np.isfinite(costs).sum(), LANES)]
        self.exhausted = bool(np.any(efforts[order[:_AGREEING]] > 0.7))
        return Ends(points[order], costs[order], nudging)

    def _unit(self, costs: np.ndarray) -> np.ndarray:
        """The change in the sum of squares that is one in χ², or that integration could make."""
        floor = np.min(FIRST_NOISE * self.levels.spreads / self.levels.first) ** 2
        return np.asarray(np.maximum(costs / self.counts.sum(), floor))

    def _agreeing(self, ends: Ends) -> bool:
        return len(ends.points) > 0 and len(self.near(ends, 2.0)) >= _AGREEING

    def _residuals(self, ends: Ends) -> np.ndarray:
        return self.segments.by_sample(self._solve(ends.points[:1], ends.nudging).residuals)

    def _is_settled(self, ends: Ends) -> bool:
        """Whether several starts agree on a point that leaves only noise."""
        if not self._agreeing(ends):
            return False
        left = self._residuals(ends)
        exact = np.sqrt(np.nanmean(left**2, axis=0)) < FIRST_NOISE * self.levels.spreads
        return bool(np.all(exact | (persistence(left) * np.sqrt(self.counts) < 2.5)))
