"""The trajectory and the unknowns that are likeliest under the noise.

Segments start on a guess of the trajectory and may miss each other. They are drawn together in
stages, so that a poor start, or chaos, never sends the whole trajectory astray.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from jid.formula.dynamics import Dynamics
from jid.integrate.stepping import FLOOR, Control
from jid.runtime.arrays import EPS, norm, rms
from jid.shooting.chain import Chain, CondensedChain, Step
from jid.shooting.descent import damped_inverse, damped_step, next_damping
from jid.shooting.levels import NoiseLevels
from jid.shooting.segments import Segments, Solution, patiently
from jid.shooting.spectrum import WINDOW
from jid.shooting.track import Track
from jid.shooting.unknowns import Unknowns
from jid.solver.margins import ALIKE

MOST_STEPS, _MOST_HALVINGS = 40, 12
_LEAST_SEGMENTS = 128
# The gaps in each stage, against the error with which one segment's own samples fix its state.
STAGES = (1.0, 0.1, 0.01, 0.0)
# In the end, gaps and integration error stay this share of the error of the mean of all samples.
_NEGLIGIBLE, _RIGID = 0.03, 1e-4
# Falls in χ² at which a stage, and the whole search, has converged. The least damping charges the
# second for changing an unknown by its own size.
_SETTLED, CONVERGED = 1.0, 1e-3
# A fall that is this share of the misfit may be lost in the kinks of a model that switches.
_TRIFLE = 3e-3
# The stiff method takes too many steps for more digits than this.
_FINEST_STIFF = 1e-11


class NotConverged(Exception):
    pass


class OutOfSteps(NotConverged):
    """The run may be sound, but even the stiff method could not follow it."""


FAILURES = NotConverged, np.linalg.LinAlgError


class Start(NamedTuple):
    """Where a fit begins: at this `point`, and along the guess in the `track`.

    `rtol` is the loosest tolerance that it may integrate to, however loud the noise.
    """

    field: Dynamics
    track: Track
    unknowns: Unknowns
    point: np.ndarray
    levels: NoiseLevels
    rtol: float
    method: str = "explicit"


class MultipleShooting:
    """The descent from a `Start`, and after `run` its result.

    With `whole` runs for segments it is single shooting, which is sturdier unless there is chaos.
    """

    def __init__(self, start: Start, whole: bool = False) -> None:
        self.field, self.track, self.unknowns, self.point, self.levels, _, self.method = start
        self.start, self.rigid, track = start, whole, start.track
        # Once its segments have done this much work, it gives up.
        self.most_work = np.inf
        self.counts = np.sum(~np.isnan(track.observed), axis=0)
        self.spare = self.counts * max(1 - self.fitted_count / self.counts.sum(), 0.1)
        size = min(track.stride, max(len(track.times) / _LEAST_SEGMENTS, 2), track.lengths.max())
        self.size = int(track.lengths.max()) if whole else 2 ** int(np.log2(max(size, 2)))
        self.segments = Segments(track, self.field, self.size)
        self.nodes = self.anchored(track.guess[self.segments.starts], self.point)
        self.noise, self.damping, self.disturbance = self.levels.first, CONVERGED, np.zeros(())
        # The surplus is counted from this, so that `left` stays near the residuals' sum of squares.
        self._offset, self._free = 0.0, self.unknowns.places[self.segments.runs] >= 0
        self._free[~(self.segments.first & self.unknowns.anchored), : self.nodes.shape[1]] = True
        # `(states, sensors)`: whether a sensor reads the variable to which an entry belongs.
        orders = [order for _, order in self.field.orders]
        self._read = self.field.measured[np.cumsum(orders) - orders].repeat(orders, axis=0)
        self._read[:, list(track.logarithmic)] = False
        # A hidden state that hardly moves in the guess may yet have to.
        sizes, least = abs(track.guess).max(axis=0), np.where(self._read.any(axis=1), 1e-6, 0.1)
        spreads = np.maximum(track.guess.std(axis=0), least * sizes)
        self.spreads = np.where(spreads > 0, spreads, 1.0)
        self.sizes = np.maximum(sizes, self.spreads)
        # In logarithms, the smallest reading says what is negligible.
        logs = track.observed[:, list(track.logarithmic)]
        decay = np.max(np.nanmax(logs, axis=0) - np.nanmin(logs, axis=0), initial=0.0)
        self.negligible = _NEGLIGIBLE * np.exp(-decay)

    def run(self, stages: Sequence[float] = STAGES, arrived: bool = False) -> Self:
        """If it has `arrived` at an optimum already, a descent that stalls is no failure."""
        self.stage = stages[0]
        self.solve()
        if self.track.laws:
            self.levels = self.levels.under_laws(self.track, self.units)
            self.noise = self._solved_for = self.levels.first
        try:
            return self.descend(stages)
        except NotConverged:
            if not arrived or not self.solution.finite:
                raise
        # The fall that the linear theory promises is out of reach, so profiles start from here.
        self.concluded().left = self._deviance(self.solution, self.point)
        return self

    def descend(self, stages: Sequence[float]) -> Self:
        for self.stage in stages:
            last = self.stage == stages[-1]
            for _ in range(MOST_STEPS):
                self._update_noise(last, stated=self.track.lawful)
                if (fall := self.improve(_SETTLED if self.stage else CONVERGED)) is None:
                    break
            else:
                if last and (fall or 0.0) >= max(_SETTLED, _TRIFLE * self.left):
                    raise NotConverged(f"it was still moving after {MOST_STEPS} steps")
        return self.concluded()

    def concluded(self) -> Self:
        """A law holds as stated for the descent. The errors take the level that is left."""
        if self.track.laws:
            self._update_noise(last=True)
            self.improve(np.inf)
        return self

    def run_disturbed(self) -> Self:
        """Leave the gaps open, at the size that the samples show: that of a disturbance."""
        self.stage, self.disturbance = STAGES[0], self.spreads / 10
        self.solve()
        for _ in range(MOST_STEPS):
            before = np.r_[self.noise, self.disturbance]
            self._update_noise(last=True)
            fall = self.improve(_SETTLED)
            gaps = self.solution.end - np.roll(self.nodes, -1, axis=0)
            self.disturbance = np.maximum(rms(gaps[self.segments.linked]), self.disturbance / 10)
            if fall is None and np.allclose(np.r_[self.noise, self.disturbance], before, 0.1, 0):
                break
        return self

    @property
    def disturbed(self) -> bool:
        return bool(self.disturbance.any())

    @property
    def fitted_count(self) -> int:
        """How many numbers the samples have to fix."""
        starts = 0 if self.unknowns.anchored else len(self.field.states) * len(self.track.lengths)
        return len(self.point) + starts

    @property
    def states(self) -> np.ndarray:
        return self.solution.states[self.segments.inside]

    @property
    def residuals(self) -> np.ndarray:
        """A column for each sensor, with NaN where it was not read."""
        return self.segments.by_sample(self.solution.residuals)

    @property
    def fitted(self) -> np.ndarray:
        """What the fit has for the `observed`."""
        if self.solution.weighed is None:
            return self.track.observed - self.residuals
        return self.segments.by_sample(self.solution.weighed.means)

    @property
    def units(self) -> np.ndarray:
        """For each sample, the miss that makes a residual of one."""
        weighed = self.solution.weighed
        return self.segments.by_sample(weighed.units if weighed else self.solution.residuals**0)

    @property
    def end(self) -> Start:
        """For another fit that begins where this one stands."""
        track = self.track._replace(guess=self.states)
        return self.start._replace(
            track=track, point=self.point, levels=self.levels, method=self.method
        )

    def under(self, track: Track) -> "MultipleShooting":
        """A new fit that starts from this finished one, with other values in its `track`."""
        start = self.end._replace(track=track._replace(guess=self.states))
        return MultipleShooting(start, self.rigid).run(STAGES[-1:] if self.rigid else STAGES)

    def rise_to(self, other: "MultipleShooting") -> float:
        """In χ², under this fit's noise."""
        after = self._deviance(other.solution, other.point)
        return float(self.as_chi_squared(after - self._deviance(self.solution, self.point)))

    def as_chi_squared(self, rises: np.ndarray | float) -> np.ndarray:
        """A worse fit with its own noise rises only by the logarithm of its sum of squares."""
        count = self.counts.sum()
        return np.asarray(count * np.expm1(rises / count) if self.unknowns.of_noise else rises)

    def in_segments(self) -> "MultipleShooting":
        """The same finished fit with links at which errors can enter, though none can give."""
        if not self.rigid and not self.track.laws:
            return self
        end, laws = self.end, self.track.laws and self.track.laws._replace(linear=True)
        other = MultipleShooting(end._replace(track=end.track._replace(laws=laws)))
        other.rigid, other.stage, other.noise, other.spare = self.rigid, 0.0, self.noise, self.spare
        other.solve()
        # What gaps there are come from rounding.
        other.solution = other.solution._replace(end=np.roll(other.nodes, -1, axis=0))
        other.improve(np.inf)
        return other

    def information_under(self, forcings: np.ndarray) -> np.ndarray:
        """That of its `chain`, at the same nodes and unknowns but under other `forcings`."""
        other = copy.copy(self)
        other.segments = Segments(self.track._replace(forcings=forcings), self.field, self.size)
        other.solve()
        other._link()
        return other.chain.information

    def simulated(self) -> np.ndarray:
        """A column for each sensor, whether it was read or not."""
        segments = Segments(self.track.blank(), self.field, self.size)
        return -self.shoot(self.nodes, self.point, segments).residuals[segments.inside]

    @property
    def scales(self) -> np.ndarray:
        """The noise in each entry of a node. For a hidden one, the best sensor's stands in."""
        usable = self._read | ~self._read.any(axis=1, keepdims=True)
        return self.spreads * np.where(usable, self.noise / self.levels.spreads, np.inf).min(axis=1)

    @property
    def control(self) -> Control:
        allowed = self.negligible * self.scales / np.sqrt(len(self.nodes)) / self.size
        finest = _FINEST_STIFF if self.method == "stiff" else 16 * EPS
        rtol = np.clip(np.min(allowed / self.sizes), finest, self.start.rtol)
        return Control(rtol, FLOOR * rtol * self.spreads, self.method)

    def anchored(self, nodes: np.ndarray, point: np.ndarray) -> np.ndarray:
        """The `nodes`, with any starts that are unknowns taken from the `point`."""
        starts = self.unknowns.of_runs(point)[self.segments.runs, : nodes.shape[1]]
        return np.where((self.segments.first & self.unknowns.anchored)[:, None], starts, nodes)

    def shoot(self, nodes: np.ndarray, point: np.ndarray, segments: Segments) -> Solution:
        return self._run(nodes, point, segments)(self.control)

    def _run(
        self, nodes: np.ndarray, point: np.ndarray, segments: Segments
    ) -> Callable[[Control], Solution]:
        if self.segments.work > self.most_work:
            raise OutOfSteps("the fit takes too long")
        values = self.unknowns.of_runs(point)[self.segments.runs, nodes.shape[1] :]
        return functools.partial(segments.solve, nodes, values, free=self._free)

    def solve(self) -> None:
        """Integrate the segments from where the fit stands."""
        run = self._run(self.nodes, self.point, self.segments)
        self.solution, self.method = patiently(run, self.control)
        self._solved_for = self.noise
        if self.solution.effort.max() > 1:
            raise OutOfSteps("the model needs too many steps between samples")
        if not self.solution.finite:
            raise NotConverged("the model, or its derivatives, blow up along the samples")

    def _update_noise(self, last: bool, stated: np.ndarray | bool = False) -> None:
        """Loose segments absorb some noise, so only in the `last` stage may the estimate fall."""
        levels = self.levels
        if last and len(self.counts) > 1 and self.counts.min() < WINDOW:
            self.spare = self._spare()
        found = levels.pooled(np.sum(self.solution.residuals**2, axis=(0, 1)), self.spare)
        if last:
            # Stated noise replaces the estimate, unless the residuals plainly show more.
            found = np.where(found < ALIKE * levels.stated, levels.stated, found)
        found = np.maximum(found, levels.least if last else levels.first)
        self.noise = np.where(stated, 1.0, found)
        if np.any(self.noise < self._solved_for / 4):
            self.solve()
        self._offset += self._surplus(self.solution, self.point)

    def _surplus(self, solution: Solution, point: np.ndarray) -> float:
        """What the laws and the priors add to the residuals' sum of squares."""
        excess = solution.weighed.excess @ self.noise**-2 if solution.weighed else 0.0
        return float(excess + self.unknowns.penalty(point)[0] - self._offset)

    def _deviance(self, solution: Solution, point: np.ndarray) -> float:
        squares = np.sum(norm(solution.residuals, (0, 1)) ** 2 / self.noise**2)
        return float(squares + self._surplus(solution, point))

    def _spare(self) -> np.ndarray:
        """Each sensor's samples, less as many as the unknowns absorb of them."""
        self._link()
        information, _, held = self.quadratic()
        slopes = self.chain.settle(self.chain.slopes, self.chain.ends)[2]
        slopes *= self.unknowns.sizes(self.point)[: len(held)]
        leverages = np.sum(slopes @ damped_inverse(information, CONVERGED, held) * slopes, axis=2)
        absorbed = leverages.reshape(-1, len(self.counts)).sum(axis=0)
        absorbed += (self.fitted_count - len(held)) * self.counts / self.counts.sum()
        return np.maximum(self.counts - absorbed, 0.1)

    def gaps(self, solution: Solution, nodes: np.ndarray) -> np.ndarray:
        gaps = (solution.end - np.roll(nodes, -1, axis=0)) / self.scales
        return np.where(self.segments.linked[:, None], gaps, 0.0)

    def quadratic(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The information and the gradient for relative changes, and what a limit holds."""
        gradient = self.chain.gradient
        sizes = self.unknowns.sizes(self.point)[: len(gradient)]
        held = self.unknowns.held(self.point, gradient)
        return self.chain.information * np.outer(sizes, sizes), gradient * sizes, held

    def _merit(self, solution: Solution, nodes: np.ndarray, step: Step) -> tuple[float, float]:
        """The gaps' part of an augmented Lagrangian, and what of that is their being off."""
        gaps = self.gaps(solution, nodes)
        weights = 1 / self.chain.slack.max(axis=0) ** 2 if self.disturbed else self.size
        off = float(np.sum(weights * (gaps - self.chain.slack**2 * step.multipliers) ** 2))
        return float(2 * np.sum(step.multipliers * gaps) + off), off

    def _link(self) -> None:
        scales, longest = self.scales, self.track.lengths.max()
        least = self.negligible * self.size / longest * (_RIGID if self.rigid else 1.0)
        slack = max(self.stage, least) / np.sqrt(self.size)
        slack += (16 * EPS * self.sizes + self.disturbance) / scales
        gaps = self.gaps(self.solution, self.nodes)
        solution, unknowns, point = self.solution, self.unknowns, self.point
        beside = unknowns.penalty(point)[1:], self._surplus(solution, point)
        given = self.segments, solution, unknowns, 1 / self.noise, scales, slack, gaps, *beside
        self.chain = CondensedChain(*given) if unknowns.own.size else Chain(*given)
        if isinstance(self.chain, CondensedChain):
            self.chain.condense(self.segments, unknowns, point, self.damping)

    def improve(self, enough: float, level: float | None = None) -> float | None:
        """Take a step that lowers the merit. Returns the fall that it promised, if not `enough`."""
        self._link()
        information, gradient, held = self.quadratic()
        sizes = self.unknowns.sizes(self.point)[: len(held)]

        def direction(damping: float) -> np.ndarray:
            step = damped_step(information, gradient, damping, held)
            # An unknown that rests on a limit may also be drawn through it by the others.
            blocked = self.unknowns.held(self.point, -step) & (step != 0)
            given = information, gradient, damping, held | blocked
            return damped_step(*given) if blocked.any() else step

        # What is left is judged without damping, so that a descent that stalls rules nothing out.
        step = self.chain.step(sizes * direction(CONVERGED))
        self.left = step.left
        promised = step.decrease + self._merit(self.solution, self.nodes, step)[1]
        if promised < (enough if level is None else max(enough, 0.3 * abs(self.left - level))):
            return None
        # Damping that is left from earlier steps must not pass for convergence.
        while self.damping > CONVERGED and -gradient @ direction(self.damping) < 10 * enough:
            self.damping = max(self.damping / 10, CONVERGED)
        for length in 0.5 ** np.arange(_MOST_HALVINGS):
            step = self.chain.step(sizes * (relative := direction(self.damping)))
            before, off = self._merit(self.solution, self.nodes, step)
            point = self.unknowns.moved(self.point, length * step.unknowns)
            nodes = self.anchored(self.nodes + length * step.nodes, point)
            tried, fall = self.shoot(nodes, point, self.segments), step.decrease + off
            before += self._deviance(self.solution, self.point) - self._deviance(tried, point)
            gain = (before - self._merit(tried, nodes, step)[0]) / fall if tried.finite else 0.0
            damping = next_damping(self.damping, relative, step.decrease, gain)
            self.damping = max(min(float(damping), np.trace(information)), CONVERGED)
            if gain >= 0.2 * length:
                self.nodes, self.point, self.solution = nodes, point, tried
                return fall
            if fall < 10 * enough:
                break
        # Rounding, or a jump in the model, hides a fall that is too small to matter.
        if fall < max(_SETTLED, _TRIFLE * self.left) or self.stage or level is not None:
            return None
        raise NotConverged("no step makes the trajectory fit better")
