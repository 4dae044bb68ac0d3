"""Where a fit should start: many random starts, improved side by side on a thinned record.

Half of them are at first drawn towards the samples of each measured state. That is gradient
matching where all states are measured, and it makes oscillators and chaos follow the record, so
that the sum of squares has few minima.
"""

import copy
from typing import NamedTuple

import numpy as np

from jid.integrate.stepping import FLOOR, LANES, Control
from jid.runtime.arrays import norm, ratio
from jid.shooting import residuals as series
from jid.shooting.chain import damped_inverse
from jid.shooting.likelihood import Noise, NotConverged
from jid.shooting.problem import PROPORTIONAL, Problem
from jid.shooting.segments import Segments, Solution
from jid.shooting.spectrum import persistence
from jid.shooting.starts import StartSampler
from jid.shooting.track import Track

_MOST_ROUNDS, _TRIAL_STEPS, _MOST_STEPS = 6, 6, 40
_RTOL, _SPARE_STEPS, _PACE = 1e-5, 400.0, 6.0
# The least noise against a sensor's spread: in the search, and in the end.
_FIRST_NOISE, _LEAST_NOISE = 1e-3, 1e-7
# No step changes an unknown by more e-folds than this.
_LONGEST_STEP = 2.0
# The pull, in units of the signals' own rate, and the fewest samples that it can follow.
_PULL, _PULL_SAMPLES = 3.0, 30
# A run that magnifies a change this many times cannot be searched for in one piece.
_TOUCHY, _MANY_CHANGES = 300.0, 40.0
# Every other round first fits these shares of each run, which an oscillation cannot outlast.
_HORIZONS = (1 / 16, 1 / 4)
# The rise in evidence, as −2 log, at which all positive sensors are taken to err in proportion.
_PREFERRED = 4.0
# The search ends once this many starts agree.
_AGREEING = 3
# A swap may need a third unknown to change by decades, so it gets a longer trial.
_MIRROR_STEPS = 18
# An alias makes whole cycles between samples, so it may take this many steps for each.
_ALIAS_PACE = 100.0


class Starts(NamedTuple):
    """Points, best first, with their sums of squares and their pull towards the samples."""

    points: np.ndarray
    costs: np.ndarray
    pull: float


class Search:
    """After `run`, it has the `track`, `unknowns`, `noise` and `method` to go on with."""

    def __init__(self, problem: Problem, random: np.random.Generator) -> None:
        self.problem, self.field = problem, problem.model.field
        track, self.size = problem.track, len(problem.model.states)
        self.duration = series.change_time(track)
        self.sampler = StartSampler(problem, 1 / (2 * self.duration), random)
        self.typical, self.unknowns = self.sampler.magnitudes.typical, self.sampler.unknowns
        self.measured, self.pace = self.field.measured, _PACE
        # The residual rides along as one more unknown.
        self.select = np.pad(problem.unknowns.select, ((0, 0), (0, 1), (0, 1)))
        self.select[:, -1, -1] = 1.0
        self.method, self.exhausted, self.sharing = "explicit", False, np.arange(len(problem.kinds))
        self._use([place for place, kind in enumerate(problem.kinds) if kind == PROPORTIONAL])
        followed = self.measured.any() and self.thin.lengths.max() >= _PULL_SAMPLES
        self.pull = _PULL / (2 * self.duration) * followed

    def run(self) -> list[Starts]:
        """The best points without a pull and, if those do not explain the record, with one."""
        empty = np.zeros((0, len(self.problem.names)))
        free, pulled = Starts(empty, empty[:, 0], 0.0), Starts(empty, empty[:, 0], self.pull)
        for turn in range(_MOST_ROUNDS):
            before = free.costs[:1].sum() or np.inf
            drawn = self.sampler.drawn(turn, free.points[:1])
            if turn % 2:
                drawn = self._on_beginnings(drawn)
            if self.pull:
                pulled = self._descend(
                    np.vstack([pulled.points[:_AGREEING], drawn[::2]]), self.pull
                )
                drawn = np.vstack([pulled.points, drawn[1::2]])
                if self._is_settled(pulled) and self.is_touchy(pulled.points[0]):
                    self._learn_noise(pulled)
                    return [self._descend(pulled.points, self.pull)]
            kept = free.points[: LANES // 2]
            free = self._descend(np.vstack([kept, drawn[: len(drawn) - len(kept)]]), 0.0)
            if self.method != "stiff" and (self.exhausted or not len(free.points)):
                self.method = "stiff"
                free = self._descend(free.points if len(free.points) else drawn, 0.0)
            if not len(free.points):
                continue
            level = free.costs[0] > 0.99 * before and self._agreeing(free) >= _AGREEING
            for _ in range(2):
                if self._learn_noise(free):
                    free = self._descend(free.points, 0.0, warm=True)
            free = self._in_proportion(free)
            if self._is_settled(free):
                return [free]
            if level and turn >= 2:
                break
        if not (found := [own for own in (free, pulled) if len(own.points)]):
            raise NotConverged("no start gave a run that stays finite")
        return found

    def mirrored(self, best: np.ndarray, pull: float) -> np.ndarray:
        """Other points that fit nearly as well as the `best`, from swaps and changes of sign.

        Symmetries are the usual cause of a second solution, and random starts may miss it.
        """
        flips, swaps = self.sampler.mirrored(best)
        costs = self._linearized(np.vstack([best, flips]), pull)[0][1:, -1, -1]
        points = np.vstack([best, flips[np.argsort(costs)[: LANES // 2 - 1]], swaps[:LANES]])
        return self.near(self._descend(points, pull, trial=_MIRROR_STEPS, agreeing=1), 100.0)

    def aliased(self, best: np.ndarray, speedups: np.ndarray) -> np.ndarray:
        """Other points that fit nearly as well as the `best`, and move so many times as fast."""
        points = np.vstack([best, self.sampler.hastened(best, speedups)])
        other = copy.copy(self)
        other.pace = _ALIAS_PACE
        points = points[np.argsort(other._linearized(points, 0.0)[0][:, -1, -1])[: 2 * LANES]]
        return self.near(other._descend(points, 0.0, trial=_MIRROR_STEPS), 100.0)

    def start(self, point: np.ndarray, pull: float) -> tuple[Track, Noise]:
        """The whole track with this point's states as its guess, and the noise to assume."""
        states = self._solve(point[None], pull).states
        ends = np.cumsum(self.track.lengths)[:-1], np.cumsum(self.thin.lengths)[:-1]
        parts = zip(
            np.split(self.track.times, ends[0]),
            np.split(self.thin.times, ends[1]),
            states,
            strict=True,
        )
        guess = np.concatenate(
            [
                np.column_stack([np.interp(times, own, state[: len(own)]) for state in run.T])
                for times, own, run in parts
            ]
        )
        stride = self.duration / np.median(np.diff(self.track.times))
        stated, inputs = np.split(self.problem.stated, [len(self.spreads)])
        least = _LEAST_NOISE * self.spreads
        noise = Noise(self.spreads, self.noise, least, stated, inputs, self.sharing)
        return self.track._replace(guess=guess, stride=stride), noise

    def _on_beginnings(self, points: np.ndarray) -> np.ndarray:
        """The points after descents on ever longer beginnings of the runs."""
        other = copy.copy(self)
        for share in _HORIZONS:
            count = max(int(share * self.thin.lengths.max()), 3 * points.shape[1])
            if 2 * count > self.thin.lengths.max():
                break
            other.segments = self.segments.beginnings(count)
            found = other._descend(points, self.pull).points
            points = np.vstack([found, points[len(found) :]])
        return points

    def _in_proportion(self, starts: Starts) -> Starts:
        """The same fitted in logarithms, if that is likelier.

        A fit to a few samples absorbs the errors of the largest, so its residuals cannot tell.
        """
        least, kinds = np.nanmin(self.problem.track.observed, axis=0), self.problem.kinds
        wide = (least > 0) & (np.nanmax(self.problem.track.observed, axis=0) > 4 * least)
        chosen = [k for k, kind in enumerate(kinds) if kind is None and wide[k]]
        if self.counts.max() > 10 * len(self.problem.names) or set(chosen) <= set(
            self.track.logarithmic
        ):
            return starts
        other = copy.copy(self)
        other._use(sorted({*chosen, *self.track.logarithmic}))
        found = other._descend(starts.points, 0.0, warm=True)
        if not len(found.points):
            return starts
        other._learn_size(found)
        found = other._descend(found.points, 0.0, warm=True)
        if other._evidence(found) > self._evidence(starts) - _PREFERRED:
            return starts
        vars(self).update(vars(other))
        return found

    def _evidence(self, starts: Starts) -> float:
        """−2 log of the likelihood, with the unknowns integrated out near the best point."""
        (squares,), _ = self._linearized(starts.points[:1], 0.0)
        unit, information = self._unit(squares[-1, -1]), squares[:-1, :-1]
        volume = np.linalg.slogdet(np.eye(len(information)) + information / unit)[1]
        logged = self.thin.observed[:, list(self.track.logarithmic)]
        return float(self.counts @ np.log(unit * self.noise**2) + volume + 2 * np.nansum(logged))

    def _use(self, logarithmic: list[int]) -> None:
        self.track = self.problem.in_logarithms(logarithmic)
        self.thin = series.thinned(self.track, self.duration)
        self.segments = Segments(self.thin, self.field, self.thin.lengths.max())
        self.noise = self.spreads = series.spreads(self.track.observed)
        self.counts = np.sum(~np.isnan(self.thin.observed), axis=0)

    def _solve(self, points: np.ndarray, pull: float) -> Solution:
        slots = self.unknowns.of_runs(points).reshape(-1, len(self.typical))
        floor = FLOOR * _RTOL * self.typical[: self.size]
        control = Control(_RTOL, floor, self.method, _SPARE_STEPS, self.pace)
        gain = pull * ratio(self.measured, self.measured.sum(axis=1, keepdims=True))
        gains = np.broadcast_to(gain, (len(slots), *gain.shape))
        return self.segments.solve(
            slots[:, : self.size], slots[:, self.size :], control, pull=gains
        )

    def _linearized(self, points: np.ndarray, pull: float) -> tuple[np.ndarray, np.ndarray]:
        """For each point, [J | r]ᵀ[J | r] for relative changes, and its share of the steps."""
        solution, select = self._solve(points, pull), self.select
        both = np.concatenate([solution.slopes, solution.residuals[..., None]], axis=3)
        both = (both / self.noise[:, None]).reshape(len(points), len(select), -1, both.shape[3])
        squares = (select.mT @ (both.mT @ both) @ select).sum(axis=1)
        sizes = np.column_stack([self.unknowns.sizes(points), np.ones(len(points))])
        squares *= sizes[:, None] * sizes[..., None]
        failed = ~np.isfinite(squares.sum(axis=(1, 2)))
        squares[failed] = np.diag(np.r_[np.ones(points.shape[1]), np.inf])
        return squares, solution.effort.reshape(len(points), -1).max(axis=1)

    def _descend(
        self,
        points: np.ndarray,
        pull: float,
        warm: bool = False,
        trial: int = _TRIAL_STEPS,
        agreeing: int = _AGREEING,
    ) -> Starts:
        """Levenberg–Marquardt steps for all points at once. After a few, only the best go on."""
        points, (squares, efforts) = points.copy(), self._linearized(points, pull)
        damping = np.trace(squares[:, :-1, :-1], axis1=1, axis2=2) * (1e-8 if warm else 1e-2)
        active = np.isfinite(squares[:, -1, -1])
        history = []
        for turn in range(_MOST_STEPS):
            history.append(costs := squares[:, -1, -1].copy())
            if turn == trial:
                active[np.argsort(np.where(active, costs, np.inf))[LANES:]] = False
            information, gradient = squares[:, :-1, :-1], squares[:, :-1, -1]
            held = self.unknowns.held(points, gradient)
            inverse = damped_inverse(information, np.outer(damping, np.ones(points.shape[1])), held)
            steps = -(inverse @ gradient[..., None])[..., 0]
            steps /= np.maximum(abs(steps).max(axis=1, keepdims=True) / _LONGEST_STEP, 1)
            falls = -np.sum(
                steps * (2 * gradient + (information @ steps[..., None])[..., 0]), axis=1
            )
            # A start stops once its steps are negligible, or could never catch up with the best.
            behind = (costs - costs.min()) / _MOST_STEPS / 2 * (turn > trial)
            active &= falls > np.maximum(0.05 * self._unit(costs), behind)
            # Once the best is beyond doubt, the others must be closing in on it fast.
            level = costs.min() + 2 * self._unit(costs.min())
            if turn >= trial and np.sum(~active & (costs <= level)) >= agreeing:
                active &= (costs / history[-4]) ** 4 * costs < level
            if not active.any():
                break
            own = np.flatnonzero(active)
            tried = self.unknowns.moved(points[own], (steps * self.unknowns.sizes(points))[own])
            found, efforts[own] = self._linearized(tried, pull)
            gains = (costs[own] - found[:, -1, -1]) / falls[own]
            better = gains > 0
            points[own[better]], squares[own[better]] = tried[better], found[better]
            least = 0.1 * falls[own] / norm(steps[own], axis=1) ** 2
            damping[own] = np.select(
                [gains > 0.5, gains > 0.1],
                [damping[own] / 8, damping[own] / 1.5],
                np.maximum(4 * damping[own], least),
            )
        costs = squares[:, -1, -1]
        order = np.argsort(costs)[: min(np.isfinite(costs).sum(), LANES)]
        self.exhausted = bool(np.any(efforts[order[:_AGREEING]] > 0.7))
        return Starts(points[order], costs[order], pull)

    def _unit(self, costs: np.ndarray) -> np.ndarray:
        """The change in the sum of squares that is one in χ², or that integration could make."""
        floor = np.min(_FIRST_NOISE * self.spreads / self.noise) ** 2
        return np.asarray(np.maximum(costs / self.counts.sum(), floor))

    def near(self, starts: Starts, rise: float) -> np.ndarray:
        """The points whose χ² is within `rise` of the best."""
        return starts.points[starts.costs <= starts.costs[0] + rise * self._unit(starts.costs[0])]

    def _agreeing(self, starts: Starts) -> int:
        return len(self.near(starts, 2.0))

    def _residuals(self, starts: Starts) -> np.ndarray:
        found = self._solve(starts.points[:1], starts.pull).residuals[self.segments.inside]
        return np.where(np.isnan(self.thin.observed), np.nan, found)

    def _is_settled(self, starts: Starts) -> bool:
        """Whether several starts agree on a point that leaves only noise."""
        if not len(starts.points) or self._agreeing(starts) < _AGREEING:
            return False
        left = self._residuals(starts)
        exact = np.sqrt(np.nanmean(left**2, axis=0)) < _FIRST_NOISE * self.spreads
        return bool(np.all(exact | (persistence(left) * np.sqrt(self.counts) < 2.5)))

    def is_touchy(self, point: np.ndarray) -> bool:
        """One burst of growth, as of an epidemic, does not count: it takes many turns."""
        turns = np.ptp(self.segments.steps.times, axis=1).max() / self.duration
        return bool(turns > _MANY_CHANGES and self.growth(point) > _TOUCHY)

    def growth(self, point: np.ndarray) -> float:
        """How many times a run magnifies a relative change in a start or a parameter."""
        slopes, sizes = self._solve(point[None], 0.0).slopes, abs(self.unknowns.of_runs(point))
        found = abs(slopes * sizes[:, None, None] / self.spreads[:, None]).max()
        return float(np.nan_to_num(found, nan=np.inf))

    def _learn_noise(self, starts: Starts) -> bool:
        """Take the noise's kind and size from the best point. Returns whether they moved."""
        left, before = self._residuals(starts), self.noise
        sensors, logarithmic = np.arange(len(before)), self.track.logarithmic
        logged = np.isin(sensors, logarithmic)
        observed, simulated = (
            np.where(logged, np.exp(own), own)
            for own in (self.thin.observed, self.thin.observed - left)
        )
        noisy = np.sqrt(np.nanmean(left**2, axis=0)) > _FIRST_NOISE * self.spreads / 10
        shown = series.is_proportional(observed, simulated) & noisy
        shown &= np.nanmin(self.problem.track.observed, axis=0) > 0
        # With few samples, only `_in_proportion` can tell.
        shown |= logged & (self.counts.max() <= 10 * len(self.problem.names))
        chosen = [
            place
            for place, kind in enumerate(self.problem.kinds)
            if kind == PROPORTIONAL or (kind is None and shown[place])
        ]
        if changed := tuple(chosen) != logarithmic:
            self._use(chosen)
        self._learn_size(starts)
        return changed or bool(np.ptp(np.log(self.noise / before)) > 0.3)

    def _learn_size(self, starts: Starts) -> None:
        left, before = self._residuals(starts), self.noise
        stated = self.problem.stated[: len(before)]
        kinds = np.isin(np.arange(len(before)), self.track.logarithmic) + 2 * (stated > 0)
        self.sharing = series.sharing(left / np.where(stated > 0, stated, 1.0), kinds)
        model = Noise(self.spreads, before, before, stated, stated[:0], self.sharing)
        found = model.pooled(np.nansum(left**2, axis=0), self.counts)
        self.noise = np.maximum(found, _FIRST_NOISE * self.spreads)
