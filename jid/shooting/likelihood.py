"""The trajectory and the unknowns that are likeliest under Gaussian noise.

Segments start on a guess of the trajectory and may miss each other. They are drawn together in
stages, so that a poor start, or chaos, never sends the whole trajectory astray.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jid.formula.dynamics import Dynamics
from jid.integrate.stepping import FLOOR, Control
from jid.runtime.arrays import EPS, norm, ratio, rms
from jid.shooting.chain import Chain, Step, damped_inverse
from jid.shooting.segments import Segments, Solution
from jid.shooting.track import Track
from jid.shooting.unknowns import Unknowns

_MOST_STEPS, _MOST_HALVINGS = 40, 12
_LEAST_SEGMENTS = 128
# The gaps in each stage, against the error with which one segment's own samples fix its state.
STAGES = (1.0, 0.1, 0.01, 0.0)
# In the end, gaps and integration error stay this share of the error of the mean of all samples.
_NEGLIGIBLE, _RIGID = 0.03, 1e-4
# Falls in χ² at which a stage, and the whole search, has converged.
_SETTLED, _CONVERGED = 1.0, 1e-3
# The rise in χ² that the least damping charges for changing an unknown by its own size.
_LEAST_DAMPING = 1e-3
_TRIFLE = 3e-3
# Anchored runs are integrated at least this well, since that decides which unknowns are tied.
_RTOL = 1e-8


class NotConverged(Exception):
    pass


class OutOfSteps(NotConverged):
    """The run may be sound, but even the stiff method could not follow it."""


class Noise(NamedTuple):
    """What is assumed of each sensor's noise.

    Attributes:
        spreads: The spread of the sensor's signal.
        first, least: The least noise that is assumed, at first and in the end.
        stated, stated_inputs: What the user gave for the sensors and the forcings, or zero.
        groups: Sensors with one label share their noise or, if it is stated, its multiple.
    """

    spreads: np.ndarray
    first: np.ndarray
    least: np.ndarray
    stated: np.ndarray
    stated_inputs: np.ndarray
    groups: np.ndarray

    def pooled(self, squares: np.ndarray, counts: np.ndarray) -> np.ndarray:
        units = np.where(self.stated > 0, self.stated, 1.0)
        together = self.groups[:, None] == self.groups
        return np.sqrt(together @ (squares / units**2) / (together @ counts)) * units


class MultipleShooting:
    """The search from `point` and the track's guess, and after `run` its result.

    With `whole` runs for segments it is single shooting, which is sturdier unless there is chaos.
    """

    def __init__(
        self,
        track: Track,
        dynamics: Dynamics,
        unknowns: Unknowns,
        point: np.ndarray,
        assumed: Noise,
        method: str = "explicit",
        whole: bool = False,
    ) -> None:
        self.track, self.unknowns, self.point, self.assumed = track, unknowns, point, assumed
        self.rigid, self.counts = whole, np.sum(~np.isnan(track.observed), axis=0)
        self.fitted = len(point) + track.guess.shape[1] * len(track.lengths) * (
            not unknowns.anchored
        )
        size = min(track.stride, max(len(track.times) / _LEAST_SEGMENTS, 2), track.lengths.max())
        self.size, self.disturbance = 2 ** int(np.log2(max(size, 2))), np.zeros(())
        self.size = int(track.lengths.max()) if whole else self.size
        self.segments = Segments(track, dynamics, self.size)
        self.nodes = self._anchored(track.guess[self.segments.starts], point)
        self.noise, self.method, self.damping = assumed.first, method, _LEAST_DAMPING

        orders = [order for _, order in dynamics.orders]
        self.owner = np.repeat(np.arange(len(orders)), orders)
        self._measure(track.guess)

    def _measure(self, states: np.ndarray) -> None:
        """Take the scale of each node from these states at all samples."""
        anchored, sizes = self.unknowns.anchored, np.abs(states).max(axis=0)
        spreads = np.maximum(states.std(axis=0), (0.1 if anchored else 1e-6) * sizes)
        spreads = np.where(spreads > 0, spreads, 1.0)
        self.rounding = 16 * EPS * np.maximum(sizes, spreads)
        self.spreads = np.broadcast_to(spreads, self.nodes.shape)
        if anchored:
            # A gap that is small beside an epidemic's peak is not so beside its first case.
            parts = np.split(np.abs(states), np.cumsum(self.track.lengths)[:-1])
            reached = np.concatenate([np.maximum.accumulate(part) for part in parts])
            shares = ratio(reached[self.segments.starts], sizes).clip(min=1e-6)
            self.spreads = spreads * np.where(self.segments.first[:, None], 1.0, shares)

    def run(self, stages: Sequence[float] = STAGES) -> Self:
        self.stage = stages[0]
        self._solve()
        for self.stage in stages:
            self.last = self.stage == stages[-1]
            for _ in range(_MOST_STEPS):
                self._update_noise()
                # A hidden state could otherwise shrink until its gaps cost nothing.
                if self.unknowns.anchored:
                    self._measure(self.solution.states[self.segments.inside])
                if (fall := self._improve(_SETTLED if self.stage else _CONVERGED)) is None:
                    break
            else:
                if self.last and (fall or 0.0) >= max(_SETTLED, _TRIFLE * self.left):
                    raise NotConverged(f"it was still moving after {_MOST_STEPS} steps")
        return self

    def run_disturbed(self) -> Self:
        """Leave the gaps open, at the size that the samples show: that of a disturbance."""
        self.stage, self.last, self.disturbance = STAGES[0], True, self.spreads.max(axis=0) / 10
        self._solve()
        for _ in range(_MOST_STEPS):
            before = np.r_[self.noise, self.disturbance]
            self._update_noise()
            fall = self._improve(_SETTLED)
            gaps = self.solution.end - np.roll(self.nodes, -1, axis=0)
            self.disturbance = np.maximum(rms(gaps[self.segments.linked]), self.disturbance / 10)
            if fall is None and np.allclose(np.r_[self.noise, self.disturbance], before, 0.1, 0):
                break
        return self

    def under(self, forcings: np.ndarray) -> "MultipleShooting":
        """A new fit that starts from this finished one, with other `forcings` in its track."""
        guess, dynamics = self.solution.states[self.segments.inside], self.segments.dynamics
        own = self.track._replace(forcings=forcings, guess=guess), dynamics, self.unknowns
        other = MultipleShooting(*own, self.point, self.assumed, self.method, self.rigid)
        return other.run(STAGES[-1:] if self.rigid else STAGES)

    def in_segments(self) -> "MultipleShooting":
        """The same finished fit with links at which errors can enter, though none can give."""
        if not self.rigid:
            return self
        track = self.track._replace(guess=self.solution.states[self.segments.inside])
        dynamics = self.segments.dynamics
        other = MultipleShooting(
            track, dynamics, self.unknowns, self.point, self.assumed, self.method
        )
        other.rigid, other.stage, other.noise = True, 0.0, self.noise
        other._solve()
        # What gaps there are come from rounding.
        other.solution = other.solution._replace(end=np.roll(other.nodes, -1, axis=0))
        other._improve(np.inf)
        return other

    def profiled(
        self, place: int, value: float, level: float | None = None, afresh: np.ndarray | None = None
    ) -> Self:
        """A copy, fitted anew under the same noise with one unknown held at `value`.

        With a `level`, it stops once it is plain on which side of that its `left` will end.
        The unknowns that are marked `afresh` start small, and the rest where they are.
        """
        other = copy.copy(self)
        other.damping = _LEAST_DAMPING
        inverse = other._inverse(self.unknowns.held(self.point, self.chain.gradient))
        sizes, own = self.unknowns.sizes(self.point), np.arange(len(self.point)) == place
        units = self.unknowns.units[place]
        move = np.diff(np.arcsinh(np.r_[self.point[place], value] / units))[0] * sizes[place]
        change = np.where(own, move, move * ratio(inverse[place], inverse[place, place]))
        other.unknowns = self.unknowns.pinned(place, value)
        # The others follow as the linear theory says, or less if that leads nowhere.
        small = np.copysign(self.unknowns.units, self.point)
        start = self.point if afresh is None else np.where(afresh, small, self.point)
        for share in (1.0, 0.25, 0.0) if afresh is None else (0.0,):
            other.point = other.unknowns.moved(start, share * change)
            nodes = self.nodes + self.chain.step(share * change).nodes
            other.nodes = self._anchored(nodes, other.point)
            try:
                other._solve()
                break
            except NotConverged:
                if not share:
                    raise
        for _ in range(_MOST_STEPS):
            if other._improve(10 * _CONVERGED, level) is None:
                break
        return other

    @property
    def residuals(self) -> np.ndarray:
        """A column for each sensor, with NaN where it was not read."""
        found = self.solution.residuals[self.segments.inside]
        return np.where(np.isnan(self.track.observed), np.nan, found)

    def simulated(self) -> np.ndarray:
        """A column for each sensor, whether it was read or not."""
        blank = self.track._replace(observed=np.zeros_like(self.track.observed), logarithmic=())
        segments = Segments(blank, self.segments.dynamics, self.size)
        found = segments.solve(self.nodes, self._values(self.point), self._control)
        return -found.residuals[segments.inside]

    def pushes(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`(sources, segments, states)`: the gaps that a standard normal push leaves.

        The forcings come first, with noise of these `levels`, and then a disturbance in each
        equation. Second is the mean gap that each forcing's noise leaves through a curved term.
        """

        def gaps(changes: np.ndarray) -> np.ndarray:
            segments, values = self.segments.shifted(changes), self._values(self.point)
            moved = segments.solve(self.nodes, values, self._control).end - self.solution.end
            return np.nan_to_num(moved / np.roll(self._scales, -1, axis=0), posinf=0, neginf=0)

        shape = len(levels), *self.nodes.shape
        up, down = (np.reshape([gaps(own) for own in np.diag(s * levels)], shape) for s in (1, -1))
        highest = np.eye(len(self.owner))[np.diff(self.owner, append=-1) != 0]
        durations = self.segments.steps.lengths.sum(axis=1, keepdims=True)
        disturbances = highest[:, None] * np.sqrt(durations / durations.max())
        pushes = np.concatenate([(up - down) / (2 * np.sqrt(self.size)), disturbances])
        return pushes * self.segments.linked[:, None], (up + down) / 2

    @property
    def _scales(self) -> np.ndarray:
        """The noise in each entry of each node, or what stands for it where none is measured."""
        shares = self.noise / self.assumed.spreads
        return self.spreads * (shares.min() if self.unknowns.anchored else shares[self.owner])

    @property
    def _control(self) -> Control:
        allowed = _NEGLIGIBLE * self._scales.max(axis=0) / np.sqrt(len(self.nodes)) / self.size
        if not self.unknowns.anchored:
            return Control(0.0, allowed + self.rounding, self.method)
        rtol = np.clip(np.min(allowed / self.spreads.max(axis=0)), _RTOL / 1e4, _RTOL)
        rtol = max(rtol, _RTOL * 10 * bool(self.stage))
        return Control(rtol, FLOOR * rtol * self.spreads.max(axis=0), self.method)

    def _values(self, point: np.ndarray) -> np.ndarray:
        return self.unknowns.of_runs(point)[self.segments.runs, self.nodes.shape[1] :]

    def _anchored(self, nodes: np.ndarray, point: np.ndarray) -> np.ndarray:
        starts = self.unknowns.of_runs(point)[self.segments.runs, : nodes.shape[1]]
        return np.where((self.segments.first & self.unknowns.anchored)[:, None], starts, nodes)

    def _shoot(self, nodes: np.ndarray, point: np.ndarray) -> Solution:
        return self.segments.solve(nodes, self._values(point), self._control)

    def _solve(self) -> None:
        values = self._values(self.point)
        self.solution, control = self.segments.patiently(self.nodes, values, self._control)
        self.method, self._solved_for = control.method, self.noise
        if self.solution.effort.max() > 1:
            raise OutOfSteps("the model needs too many steps between samples")
        if not self.solution.finite:
            raise NotConverged("the model, or its derivatives, blow up along the samples")

    def _update_noise(self) -> None:
        """Loose segments absorb some noise, so only in the last stage may the estimate fall."""
        assumed = self.assumed
        free = self.counts * max(1 - self.fitted / self.counts.sum(), 0.1)
        found = assumed.pooled(np.sum(self.solution.residuals**2, axis=(0, 1)), free)
        if not self.last:
            self.noise = np.maximum(found, assumed.first)
        else:
            # Stated noise replaces the estimate, unless the residuals plainly show more.
            believed = np.where(found < 1.5 * assumed.stated, assumed.stated, found)
            self.noise = np.maximum(believed, assumed.least)
        if np.any(self.noise < self._solved_for / 4):
            self._solve()

    def _gaps(self, solution: Solution, nodes: np.ndarray) -> np.ndarray:
        gaps = (solution.end - np.roll(nodes, -1, axis=0)) / np.roll(self._scales, -1, axis=0)
        return np.where(self.segments.linked[:, None], gaps, 0.0)

    def _inverse(self, held: np.ndarray) -> np.ndarray:
        damping = self.damping / self.unknowns.sizes(self.point) ** 2
        return damped_inverse(self.chain.information, damping, held)

    def _merit(self, solution: Solution, nodes: np.ndarray, step: Step) -> tuple[float, float]:
        """An augmented Lagrangian, and the part of it that only says how far the gaps are off."""
        gaps = self._gaps(solution, nodes)
        weights = 1 / self.chain.slack.max(axis=0) ** 2 if self.disturbance.any() else self.size
        off = float(np.sum(weights * (gaps - self.chain.slack**2 * step.multipliers) ** 2))
        squares = np.sum(norm(solution.residuals, (0, 1)) ** 2 / self.noise**2)
        return float(squares + 2 * np.sum(step.multipliers * gaps) + off), off

    def _improve(self, enough: float, level: float | None = None) -> float | None:
        """Take a step that lowers the merit. Returns the fall that it promised, if not `enough`."""
        scales, longest = self._scales, self.track.lengths.max()
        rounding = np.roll(self.rounding / scales, -1, axis=0)
        least = _NEGLIGIBLE * self.size / longest * (_RIGID if self.rigid else 1.0)
        slack = max(self.stage, least) / np.sqrt(self.size) + rounding
        slack += self.disturbance / np.roll(scales, -1, axis=0)
        gaps = self._gaps(self.solution, self.nodes)
        self.chain = chain = Chain(
            self.segments, self.solution, self.unknowns, 1 / self.noise, scales, slack, gaps
        )
        held = self.unknowns.held(self.point, chain.gradient)
        # What is left is judged without damping, so that a descent that stalls rules nothing out.
        damping, self.damping = self.damping, _LEAST_DAMPING
        self.last_step = chain.step(-self._inverse(held) @ chain.gradient)
        self.left, self.damping = self.last_step.left, damping
        promised = (
            self.last_step.decrease + self._merit(self.solution, self.nodes, self.last_step)[1]
        )
        if promised < (enough if level is None else max(enough, 0.3 * abs(self.left - level))):
            return None
        # Damping that is left from earlier steps must not pass for convergence.
        while (
            self.damping > _LEAST_DAMPING
            and chain.gradient @ self._inverse(held) @ chain.gradient < 10 * enough
        ):
            self.damping = max(self.damping / 10, _LEAST_DAMPING)
        for halving in range(_MOST_HALVINGS):
            step = chain.step(-self._inverse(held) @ chain.gradient)
            before, off = self._merit(self.solution, self.nodes, step)
            fall, length = step.decrease + off, 0.5**halving
            point = self.unknowns.moved(self.point, length * step.unknowns)
            nodes = self._anchored(self.nodes + length * step.nodes, point)
            tried = self._shoot(nodes, point)
            if tried.finite and self._merit(tried, nodes, step)[0] <= before - 0.2 * length * fall:
                self.nodes, self.point, self.solution = nodes, point, tried
                self.damping = max(self.damping / (1 + 9 * (not halving)), _LEAST_DAMPING)
                return fall
            # The next try changes no unknown by as large a share of itself as this one did.
            relative = norm(step.unknowns / self.unknowns.sizes(self.point))
            wanted = max(4 * self.damping, float(ratio(0.1 * step.decrease, relative**2)))
            most = np.diag(chain.information) @ self.unknowns.sizes(self.point) ** 2
            self.damping = min(wanted, most) if self.unknowns.anchored else _LEAST_DAMPING
            if fall < 10 * enough:
                break
        # Rounding, or a jump in the model, hides a fall that is too small to matter.
        # So do the kinks of a model that switches, once the fall is a trifle beside the misfit.
        if fall < max(_SETTLED, _TRIFLE * self.left) or self.stage or level is not None:
            return None
        raise NotConverged("no step makes the trajectory fit better")
