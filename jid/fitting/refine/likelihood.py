"""The search for the trajectory and coefficients that are likeliest under Gaussian noise.

Segments start on the smoothed samples and may miss each other. They are drawn together in stages,
so that a poor start, or chaos, never sends the whole trajectory astray.
"""

from collections.abc import Mapping
from typing import Self

import numpy as np

from jid.fitting.refine.gauss_newton import Chain, Step
from jid.fitting.refine.shooting import Segments, Solution
from jid.fitting.refine.track import Track
from jid.formula.dynamics import Dynamics
from jid.runtime.arrays import EPS

_MOST_STEPS, _MOST_SUBSTEPS, _MOST_HALVINGS = 40, 64, 12
_LEAST_SEGMENTS = 128
# The gaps in each stage, against the error with which one segment's own samples fix its state.
_STAGES = (1.0, 0.1, 0.01, 0.0)
# In the end, gaps and integration error stay this share of the error of the mean of all samples.
_NEGLIGIBLE = 0.03
# The least noise that is assumed, against a variable's spread: at first, and in the end.
_FIRST_NOISE, _LEAST_NOISE = 1e-3, 1e-11
# Falls in χ² at which a stage, and the whole search, has converged.
_SETTLED, _CONVERGED = 1.0, 1e-3


class NotConverged(Exception):
    pass


class MultipleShooting:
    """The search, and after `run` its result. Noise that is not `stated` is estimated."""

    def __init__(self, track: Track, dynamics: Dynamics, stated: Mapping[str, float]) -> None:
        self.track, samples = track, len(track.times)
        self.coefficients = np.concatenate(dynamics.coefficients)
        self.unknowns = len(self.coefficients) + track.guess.shape[1] * len(track.lengths)
        # Powers of two, so that records of like length share compiled code.
        size = min(track.stride, max(samples / _LEAST_SEGMENTS, 2), track.lengths.max())
        self.size = 2 ** int(np.log2(max(size, 2)))
        self.segments = Segments(track, dynamics, self.size)
        self.nodes, self.substeps = track.guess[self.segments.starts], 1

        orders = [order for _, order in dynamics.orders]
        seen, self.owner = np.cumsum([0, *orders])[:-1], np.repeat(np.arange(len(orders)), orders)
        sizes = np.abs(track.guess).max(axis=0)
        spreads = np.maximum(track.guess.std(axis=0), 1e-6 * sizes)
        self.spreads = np.where(spreads > 0, spreads, 1.0)
        self.rounding = 16 * EPS * np.maximum(sizes, self.spreads)
        self.relative = self.spreads / self.spreads[seen][self.owner]
        self.stated = np.array([stated.get(name, 0.0) for name, _ in dynamics.orders])
        self.stated_inputs = np.array([stated.get(name, 0.0) for name in dynamics.forcings])
        self.counts = np.sum(~np.isnan(track.observed), axis=0)
        rough = np.sqrt(np.nanmean((track.observed - track.guess[:, seen]) ** 2, axis=0))
        self.first_noise = np.maximum(rough, _FIRST_NOISE * self.spreads[seen])
        self.least_noise = np.maximum(_LEAST_NOISE * self.spreads, 1e3 * self.rounding)[seen]
        self.noise = self.first_noise

    def run(self) -> Self:
        solution = self._accurate_solution()
        for stage in _STAGES:
            for _ in range(_MOST_STEPS):
                self._update_noise(solution, last=not stage)
                solution = self._accurate_solution(solution)
                step, solution, fall = self._improve(solution, stage)
                if fall < (_SETTLED if stage else _CONVERGED):
                    break
            else:
                if not stage:
                    raise NotConverged(f"it was still moving after {_MOST_STEPS} steps")
        if step.singular:
            raise NotConverged("the trajectory does not determine every coefficient")
        self.solution, self.covariance = solution, step.covariance
        return self

    @property
    def residuals(self) -> np.ndarray:
        """A column for each governed variable, with NaN where it was not measured."""
        found = self.solution.residuals[self.segments.inside]
        return np.where(np.isnan(self.track.observed), np.nan, found)

    def pushes(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`(sources, segments, states)`: the gaps that a standard normal push leaves.

        The forcings come first, with noise of these `levels`, and then a disturbance in each
        equation. Second is the mean gap that each forcing's noise leaves through a curved term.
        """

        def gaps(changes: np.ndarray) -> np.ndarray:
            moved = self.segments.shifted(changes).shoot(
                self.nodes, self.coefficients, self.substeps
            )
            return np.nan_to_num((moved.end - self.solution.end) / self._scales, posinf=0, neginf=0)

        shape = len(levels), *self.nodes.shape
        up, down = (np.reshape([gaps(own) for own in np.diag(s * levels)], shape) for s in (1, -1))
        highest = np.eye(len(self.owner))[np.diff(self.owner, append=-1) != 0]
        durations = self.segments.steps.lengths.sum(axis=1, keepdims=True)
        disturbances = highest[:, None] * np.sqrt(durations / durations.max())
        pushes = np.concatenate([(up - down) / (2 * np.sqrt(self.size)), disturbances])
        return pushes * self.segments.linked[:, None], (up + down) / 2

    @property
    def _scales(self) -> np.ndarray:
        """The noise in each entry of the state, or what stands for it in a derivative."""
        return self.noise[self.owner] * self.relative

    def _update_noise(self, solution: Solution, last: bool) -> None:
        """Loose segments absorb some noise, so only in the last stage may the estimate fall."""
        free = self.counts * max(1 - self.unknowns / self.counts.sum(), 0.1)
        found = np.sqrt(np.sum(solution.residuals**2, axis=(0, 1)) / free)
        if not last:
            self.noise = np.maximum(found, self.first_noise)
        else:
            # Stated noise replaces the estimate, unless the residuals plainly show more.
            believed = np.where(found < 1.5 * self.stated, self.stated, found)
            self.noise = np.maximum(believed, self.least_noise)

    def _accurate_solution(self, solution: Solution | None = None) -> Solution:
        allowed = _NEGLIGIBLE * self._scales / np.sqrt(len(self.nodes)) + self.rounding
        while True:
            solution = solution or self.segments.shoot(self.nodes, self.coefficients, self.substeps)
            finite = np.isfinite(solution.end).all() and np.isfinite(solution.residuals).all()
            if finite and (
                np.all(solution.error.mean(axis=0) <= allowed) or self.substeps >= _MOST_SUBSTEPS
            ):
                return solution
            if self.substeps >= _MOST_SUBSTEPS:
                raise NotConverged("the model blows up, or is too stiff for the sampling")
            solution, self.substeps = None, 2 * self.substeps

    def _gaps(self, solution: Solution, nodes: np.ndarray) -> np.ndarray:
        gaps = (solution.end - np.roll(nodes, -1, axis=0)) / self._scales
        return np.where(self.segments.linked[:, None], gaps, 0.0)

    def _improve(self, solution: Solution, stage: float) -> tuple[Step, Solution, float]:
        """A step, shortened until an augmented Lagrangian falls, and the fall that it promised."""
        longest = self.track.lengths.max()
        tightest = _NEGLIGIBLE * np.sqrt(self.size) / longest + self.rounding / self._scales
        slack = np.maximum(stage / np.sqrt(self.size), tightest)
        linearized = self.segments.linearized(
            self.nodes, self.coefficients, self.substeps, 1 / self.noise
        )
        if not all(np.isfinite(part).all() for part in linearized):
            raise NotConverged("the model's derivatives are not finite along the samples")
        gaps = self._gaps(solution, self.nodes)
        self.chain = Chain(linearized, self.segments.linked, self._scales, slack)
        step = self.chain.step(gaps)
        wanted = slack**2 * step.multipliers

        def merit(solution: Solution, nodes: np.ndarray) -> float:
            gaps = self._gaps(solution, nodes)
            pull = 2 * step.multipliers * gaps + self.size * (gaps - wanted) ** 2
            return float(np.sum((solution.residuals / self.noise) ** 2) + pull.sum())

        before = merit(solution, self.nodes)
        fall = step.decrease + self.size * float(np.sum((gaps - wanted) ** 2))
        for length in 0.5 ** np.arange(_MOST_HALVINGS):
            nodes = self.nodes + length * step.nodes
            coefficients = self.coefficients + length * step.coefficients
            tried = self.segments.shoot(nodes, coefficients, self.substeps)
            if merit(tried, nodes) <= before - 0.2 * length * fall:
                self.nodes, self.coefficients = nodes, coefficients
                return step, tried, fall
        # Rounding, or a jump in the model, hides a fall that is too small to matter.
        if fall < _SETTLED or stage:
            return step, solution, 0.0
        raise NotConverged("no step makes the trajectory fit better")
