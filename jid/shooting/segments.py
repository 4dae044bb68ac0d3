"""Short segments of a track, integrated side by side from a state at the start of each."""

import copy
import functools
from typing import Any, NamedTuple

import numpy as np

from jid.formula.dynamics import Dynamics
from jid.formula.parametric import MAX_NAMES
from jid.integrate.delayed import Pieces, ramped, with_knots
from jid.integrate.stepping import FLOOR, Control, Marched, Steps, march
from jid.runtime.arrays import EPS
from jid.shooting.track import Track

_REPLAY_RTOL = 1e-8


class Solution(NamedTuple):
    """For each segment: observed less simulated values, its last state, and that one's error.

    `slopes` and `links` are the derivatives of the first two by the node and by the parameters.
    """

    residuals: np.ndarray
    end: np.ndarray
    error: np.ndarray
    slopes: np.ndarray
    links: np.ndarray
    effort: np.ndarray
    states: np.ndarray

    @property
    def finite(self) -> bool:
        return all(np.isfinite(part.sum()) for part in self[:5])


class Segments:
    """A track cut into segments of `size` steps. `linked` ones go on in the next."""

    def __init__(self, track: Track, dynamics: Dynamics, size: int) -> None:
        counts = -(-track.lengths // size)
        stretch = np.repeat(np.arange(len(counts)), counts)
        turn = np.arange(len(stretch)) - (np.cumsum(counts) - counts)[stretch]
        last = (np.cumsum(track.lengths) - 1)[stretch, None]
        self.starts = last[:, 0] + 1 - track.lengths[stretch] + size * turn
        self.linked, self.first = turn + 1 < counts[stretch], turn == 0
        samples = self.starts[:, None] + np.arange(size)
        self.inside, samples = samples <= last, np.minimum(samples, last)
        lengths = track.times[np.minimum(samples + 1, last)] - track.times[samples]
        observed = np.where(self.inside[..., None], track.observed[samples], np.nan)
        self.steps = Steps(track.times[samples], lengths, track.forcings[samples], observed)
        self.dynamics, self.runs, self.logarithmic = (
            dynamics,
            track.runs[stretch],
            track.logarithmic,
        )
        self.stretch, self.track, self.offsets = (
            stretch,
            track,
            np.zeros((track.forcings.shape[1], 4)),
        )

    def shifted(self, changes: np.ndarray) -> "Segments":
        """The same with a constant added to each forcing."""
        other = copy.copy(self)
        other.offsets = np.outer(changes, [1, 0, 0, 0])
        return other

    def beginnings(self, count: int) -> "Segments":
        """The first `count` samples of each."""
        other = copy.copy(self)
        other.steps = Steps(*(part[:, :count] for part in self.steps))
        return other

    def shoot(self, nodes: np.ndarray, coefficients: np.ndarray, substeps: int = 1) -> Solution:
        """Without derivatives, and to about eight digits."""
        floor = FLOOR * _REPLAY_RTOL * np.abs(nodes).max(axis=0) + EPS**2
        values = np.broadcast_to(coefficients, (len(nodes), coefficients.shape[-1]))
        control = Control(_REPLAY_RTOL, floor, substeps=substeps)
        return self.patiently(nodes, values, control, sensitive=False)[0]

    def patiently(
        self, nodes: np.ndarray, values: np.ndarray, control: Control, sensitive: bool = True
    ) -> tuple[Solution, Control]:
        """By the stiff method if the `control`'s runs out of steps, and the control that served."""
        solution = self.solve(nodes, values, control, sensitive=sensitive)
        if solution.effort.max() > 1 and control.method != "stiff":
            return self.patiently(nodes, values, control._replace(method="stiff"), sensitive)
        return solution, control

    def solve(
        self,
        nodes: np.ndarray,
        values: np.ndarray,
        control: Control,
        *,
        sensitive: bool = True,
        pull: np.ndarray | None = None,
    ) -> Solution:
        """There may be several times as many `nodes` as segments, for as many trials."""
        which, steps = np.arange(len(nodes)) % len(self.starts), self.steps
        if pull is not None and self.logarithmic:
            linear = np.isin(np.arange(steps.observed.shape[2]), self.logarithmic, invert=True)
            steps = steps._replace(
                observed=np.where(linear, steps.observed, np.exp(steps.observed))
            )
        found = self._marched(steps, which, nodes, values, control, sensitive, pull)
        both, observed = found.sensors, self.steps.observed[which]
        for sensor in self.logarithmic:
            # The logarithm goes on in a straight line where a value is lost in the tolerance.
            own, least = both[:, :, sensor], np.exp(np.nanmin(observed[..., sensor])) / 100
            kept = np.maximum(own[..., 0], least)
            own /= kept[..., None]
            own[..., 0] += np.log(kept) - 1
        both *= -1
        both[..., 0] += observed
        both[np.isnan(observed)] = 0.0
        return Solution(
            both[..., 0].copy(),
            found.end[..., 0],
            found.error,
            both[..., 1:],
            found.end[..., 1:],
            found.effort,
            found.states,
        )

    def _marched(self, steps: Steps, which: np.ndarray, *arguments: Any) -> Marched:
        nodes, values, control, sensitive, pull = arguments
        if lags := self._signals and self.dynamics.lags(values.T):
            late = np.column_stack([np.broadcast_to(lag, len(which)) for lag in lags])
            steps = Steps(*(part[which] for part in steps))
            steps, samples = with_knots(steps, self.stretch[which], self._signals, late)
            which = np.arange(len(which))
        if self.offsets.any():
            steps = steps._replace(forcings=steps.forcings + self.offsets)
        found = march(
            self.dynamics, steps, which, nodes, values, control, sensitive=sensitive, pull=pull
        )
        if not lags:
            return found
        kept = which[:, None], samples
        return found._replace(sensors=found.sensors[kept], states=found.states[kept])

    @functools.cached_property
    def _signals(self) -> list[list[Pieces]]:
        """Each stretch's forcings, with ramps in those that may be late."""
        track, lags = self.track, self.dynamics.lags(np.ones(MAX_NAMES))
        if not lags:
            return []
        parts = (np.split(a, np.cumsum(track.lengths)[:-1]) for a in (track.times, track.forcings))
        return [
            [ramped(t, own[:, k]) if lag else (t, own[:, k]) for k, lag in enumerate(lags)]
            for t, own in zip(*parts, strict=True)
        ]
