"""`Race`: a long search under the full likelihood, for unknowns that may lie decades away.

Many descents run side by side. One gives up its place as soon as it is too slow to catch up with
the best. Its successor starts afresh, or from a good end with some unknowns drawn anew.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jid.integrate.stepping import FLOOR, Control
from jid.shooting.descent import Quadratics, next_damping
from jid.shooting.likelihood import NotConverged, Start
from jid.shooting.optimum import PROFILING
from jid.shooting.problem import Problem
from jid.shooting.search import Advance, Ends, StartSearch, unheard
from jid.shooting.surface import Surface

# The work of a search at the usual effort, as `Segments` counts it, and the share of that for one
# round of steps.
WORK, _ROUND = 1.5e9, 1 / 600
_NARROWEST, _WIDEST = 2, 32
_RTOL, _SPARE_STEPS, _PACE = 1e-4, 500.0, 15.0
# No step changes an unknown by more e-folds than this.
_LONGEST = 2.0
# A descent's pace is its fall over so many steps. It goes on while it would catch up with the best
# within this many times as long, and until it gains less than this.
_MEMORY, _PATIENCE, _NEGLIGIBLE = 6, 12.0, 0.005
_LONGEST_ROUGH, _LONGEST_DESCENT = 25, 400
# The search ends after this many starts, times the square of the unknowns that need integrating,
# have failed to gain this much.
_STARTS, _GAIN = 4.0, 0.5


class _Runners(NamedTuple):
    """The descents under way. The `history` holds each one's latest costs, the oldest first."""

    points: np.ndarray
    squares: np.ndarray
    damping: np.ndarray
    history: np.ndarray
    ages: np.ndarray
    rough: np.ndarray


# From how many places are free to new points, and which of those begin with a rough fit.
_Supply = Callable[[int], tuple[np.ndarray, np.ndarray]]


class Race(StartSearch):
    """It goes on from a `plain` search, which need not have run. Its costs are deviances."""

    def __init__(self, plain: StartSearch, problem: Problem) -> None:
        """Its `problem` may have readings that the plain search lacked."""
        vars(self).update(vars(plain))
        self.plain, self.problem, self.random = plain, problem, self.sampler.random
        self._use(plain.track.logarithmic)
        self.levels = plain.levels
        self.method = self.method if plain.tried else "stiff"
        laws = self.problem.track.laws
        self.surface = Surface(self.segments, self.unknowns, laws, self.levels.first)
        self.ends, self.costs = np.zeros((0, len(self.problem.names))), np.zeros(0)
        self.width, self.profiling = _NARROWEST, PROFILING * self.effort

    def improved(self, ends: Ends) -> Ends:
        """Those of the plain search, under the full likelihood."""
        return self._descend(ends.points, ends.nudging)

    def run(self, advance: Advance = unheard) -> list[Ends]:
        began, best, since = self.segments.work, np.inf, 0
        patience = self.effort * _STARTS * max(np.sum(self.surface.reach == 1), 3) ** 2

        def supply(count: int) -> tuple[np.ndarray, np.ndarray]:
            nonlocal best, since
            if self.costs.min(initial=np.inf) < best - _GAIN:
                best, since = self.costs.min(), self.tried
            spent = (self.segments.work - began) / (WORK * self.effort)
            advance(done := max(spent, (self.tried - since) / max(patience, since)))
            if done >= 1:
                raise StopIteration
            self.tried += count
            return self._successors(count)

        self._race(supply, 0.0, self.costs.min(initial=np.inf))
        if not len(self.costs):
            raise NotConverged("no start gave a run that stays finite")
        return [self._ranked(0.0)]

    def start(self, point: np.ndarray, nudging: float) -> Start:
        start = super().start(point, nudging)
        return start._replace(track=start.track._replace(laws=self.problem.track.laws))

    def reached(self, ends: Ends) -> int:
        return min(int(np.sum(self.costs <= self.costs.min() + 2)), self.tried)

    def _successors(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        random, units = self.random, self.unknowns.units
        fresh = self._drawn(count)
        rough = (random.random(count) < 0.5) & bool(self.problem.track.laws)
        if len(self.costs) < 2 * self.width + 4:
            return fresh, rough
        order = np.argsort(self.costs)
        # Many ends of one optimum count as one.
        leaders = order[np.r_[True, np.diff(np.floor(self.costs[order] - self.costs.min())) > 0]]
        parents, mates = self.ends[leaders[(random.geometric(0.3, (2, count)) - 1) % len(leaders)]]
        shares, kinds = random.uniform(0.05, 0.5, (count, 1)), random.integers(0, 6, (count, 1))
        chosen = random.random(fresh.shape) < shares
        shaken = np.arcsinh(parents / units) + 6 * shares * random.normal(size=fresh.shape)
        options = [
            np.where(chosen, fresh, parents),
            np.where(chosen, fresh, parents),
            units * np.sinh(shaken),
            np.where(
                random.random(fresh.shape) < 0.5,
                mates,
                np.where(chosen & (shares < 0.2), fresh, parents),
            ),
        ]
        points = np.select([kinds == kind for kind in range(len(options))], options, fresh)
        rough &= (kinds[:, 0] >= len(options)) | (kinds[:, 0] == 0)
        return points.clip(self.unknowns.low, self.unknowns.high), rough

    def _drawn(self, count: int) -> np.ndarray:
        """Near the likely sizes, or else anywhere within limits that span decades."""
        random, unknowns = self.random, self.unknowns
        points = random.permutation(self.sampler.drawn(False, self.ends[:0]))[:count]
        wide = unknowns.logarithmic
        low, high = np.log(unknowns.low[wide]), np.log(unknowns.high[wide])
        anywhere = np.exp(random.uniform(low, high, (count, wide.sum())))
        points[:, wide] = np.where(random.random((count, 1)) < 0.3, anywhere, points[:, wide])
        return points

    def _descend(
        self, points: np.ndarray, nudging: float, trial: int = 0, agreeing: int = 0
    ) -> Ends:
        waiting, before, began = [points], len(self.costs), self.segments.work

        def supply(count: int) -> tuple[np.ndarray, np.ndarray]:
            if self.segments.work - began > self.profiling:
                raise StopIteration
            given, waiting[0] = np.split(waiting[0], [max(count, self.plain.tried and len(points))])
            return given, np.zeros(len(given), bool)

        self._race(supply, nudging, self.costs.min(initial=np.inf))
        if len(self.costs) == before:
            raise NotConverged("the likelihood is zero, or not finite, wherever a run is")
        return self._ranked(nudging, before)

    def _ranked(self, nudging: float, first: int = 0) -> Ends:
        order = first + np.argsort(self.costs[first:])
        return Ends(self.ends[order], self.costs[order], nudging)

    def _race(self, supply: _Supply, nudging: float, best: float) -> None:
        """Until the `supply` stops or runs dry. Every descent leaves its end in `ends`."""
        stopping, columns = 0, self.unknowns.columns
        count, side = self.ends.shape[1], columns.shape[1] + 1
        empty = np.zeros((0, len(columns), side, side)), np.zeros(0), np.zeros((0, _MEMORY + 1))
        runners = _Runners(np.zeros((0, count)), *empty, np.zeros(0, int), np.zeros(0, bool))
        warmed = runners.points
        while True:
            new, rough = runners.points[:0], runners.rough[:0]
            if (free := self.width - len(runners.points) - len(warmed)) > 0 and not stopping:
                try:
                    new, rough = supply(free)
                except StopIteration:
                    stopping = 1
            new, rough = np.vstack([warmed, new]), np.r_[np.zeros(len(warmed), bool), rough]
            if not len(runners.points) + len(new):
                return
            runners = self._stepped(runners, new, rough, nudging)
            costs, pace = runners.history[:, -1], runners.history[:, 0] - runners.history[:, -1]
            best = min(best, costs[~runners.rough].min(initial=np.inf))
            needed = np.where(runners.rough, 0.05 * abs(costs), (costs - best) / _PATIENCE)
            oldest = np.where(runners.rough, _LONGEST_ROUGH, _LONGEST_DESCENT)
            done = ~(pace > needed + _NEGLIGIBLE) | (runners.ages >= oldest) | np.isinf(costs)
            if stopping:
                # Only the leader may finish.
                stopping += 1
                done |= (costs > best) | runners.rough | (stopping > 5 * _MEMORY)
            ended = done & np.isfinite(costs)
            warmed = runners.points[ended & runners.rough & (not stopping)]
            self.ends = np.vstack([self.ends, runners.points[ended & ~runners.rough]])
            self.costs = np.r_[self.costs, costs[ended & ~runners.rough]]
            runners = _Runners(*(part[~done] for part in runners))

    def _stepped(
        self, runners: _Runners, new: np.ndarray, rough: np.ndarray, nudging: float
    ) -> _Runners:
        """After one step of each, and with the `new` points."""
        here, count = Quadratics(runners.squares, self.unknowns), len(runners.points)
        steps = self._steps(runners) if count else runners.points
        falls, sizes = here.falls(steps), self.unknowns.sizes(runners.points) * self.surface.reach
        tried = np.vstack([self.unknowns.moved(runners.points, steps * sizes), new])
        rough, before = np.r_[runners.rough, rough], self.segments.work
        tried, found = self.surface(tried, self._lanes(tried, nudging), self._control, rough)
        each = (self.segments.work - before) / len(tried)
        self.width = int(np.clip((self.width + _ROUND * WORK / each) / 2, _NARROWEST, _WIDEST))

        gains = np.where(falls > 0, (here.costs - found.costs[:count]) / falls, -1.0)
        worse = np.flatnonzero(~(found.costs[:count] < here.costs))
        tried[worse], found.squares[worse] = runners.points[worse], runners.squares[worse]
        damping = next_damping(runners.damping, steps, abs(falls), gains)
        # The first step is about as long as the longest.
        gradients = abs(found.gradients[count:] / self.surface.reach).max(axis=1, initial=0.0)
        damping = np.r_[damping, gradients / _LONGEST].clip(1e-6)
        history = np.vstack([runners.history[:, 1:], np.full((len(new), _MEMORY), np.inf)])
        history = np.column_stack([history, found.costs])
        ages = np.r_[runners.ages + 1, np.zeros(len(new), int)]
        return _Runners(tried, found.squares, damping, history, ages, rough)

    def _steps(self, runners: _Runners) -> np.ndarray:
        """An unknown that would pass a limit stops there, and the others allow for that."""
        unknowns, here = self.unknowns, Quadratics(runners.squares, self.unknowns)
        places, reach = np.arcsinh(runners.points / unknowns.units), self.surface.reach
        down, up = (
            ((np.arcsinh(end / unknowns.units) - places) / reach).clip(-_LONGEST, _LONGEST)
            for end in (unknowns.low, unknowns.high)
        )
        held, forced = unknowns.held(runners.points, here.gradients), np.zeros_like(places)
        steps = here.steps(runners.damping, held)
        for _ in range(2):
            beyond = (steps < down) | (steps > up)
            if not len(rows := np.flatnonzero(beyond.any(axis=1))):
                break
            held, forced = held | beyond, np.where(beyond, steps.clip(down, up), forced)
            moved = here._replace(squares=here.squares[rows]).after(forced[rows])
            steps[rows] = forced[rows] + moved.steps(runners.damping[rows], held[rows])
        return steps.clip(down, up)

    @property
    def _control(self) -> Control:
        if self.method != "stiff":
            return self.plain._control
        floor = FLOOR**2 * _RTOL * self.typical[: self.size]
        return Control(_RTOL, floor, "stiff", _SPARE_STEPS, max(_PACE, self.pace), strictness=0.0)

    def _linearised(self, points: np.ndarray, nudging: float) -> tuple[Quadratics, np.ndarray]:
        lanes, none = self._lanes(points, nudging), np.zeros(len(points), bool)
        return self.surface(points, lanes, self._control, none).quadratics, none

    def _unit(self, costs: np.ndarray) -> np.ndarray:
        return np.ones_like(costs)
