"""Short segments of a track, integrated side by side from a state at the start of each."""

import copy
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jid.formula.dynamics import Dynamics
from jid.integrate.forcing import Pieces, expanded, ramped
from jid.integrate.stepping import FLOOR, Control, Marched, Steps, march
from jid.runtime.arrays import EPS
from jid.shooting.track import Track

_REPLAY_RTOL = 1e-8


class Solution(NamedTuple):
    """For each segment: observed less simulated values, and its last state.

    `slopes` and `links` are the derivatives of those two by the node and by the parameters.
    """

    residuals: np.ndarray
    end: np.ndarray
    slopes: np.ndarray
    links: np.ndarray
    effort: np.ndarray
    states: np.ndarray

    @property
    def finite(self) -> bool:
        return all(np.isfinite(part.sum()) for part in self[:4])


class Segments:
    """A track cut into segments of `size` steps. `linked` ones go on in the next."""

    def __init__(self, track: Track, field: Dynamics, size: int) -> None:
        self.track, self.field, counts = track, field, -(-track.lengths // size)
        self.runs = np.repeat(np.arange(len(counts)), counts)
        turn = np.arange(len(self.runs)) - (np.cumsum(counts) - counts)[self.runs]
        self.starts = track.firsts[self.runs] + size * turn
        self.linked, self.first = turn + 1 < counts[self.runs], turn == 0
        last = (np.cumsum(track.lengths) - 1)[self.runs, None]
        samples = self.starts[:, None] + np.arange(size)
        self.inside, samples = samples <= last, np.minimum(samples, last)
        lengths = track.times[np.minimum(samples + 1, last)] - track.times[samples]
        observed = np.where(self.inside[..., None], track.observed[samples], np.nan)
        self.steps = Steps(track.times[samples], lengths, track.forcings[samples], observed)
        self.offsets = np.zeros((track.forcings.shape[1], 4))

    def shifted(self, changes: np.ndarray) -> Self:
        """The same with a constant added to each forcing."""
        other = copy.copy(self)
        other.offsets = np.outer(changes, [1, 0, 0, 0])
        return other

    def beginnings(self, count: int) -> Self:
        """The first `count` samples of each."""
        other = copy.copy(self)
        other.steps = Steps(*(part[:, :count] for part in self.steps))
        return other

    def by_sample(self, residuals: np.ndarray) -> np.ndarray:
        """A column for each sensor, with NaN where it was not read."""
        return np.where(np.isnan(self.track.observed), np.nan, residuals[self.inside])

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
        nudging: np.ndarray | None = None,
    ) -> Solution:
        """There may be several times as many `nodes` as segments, for as many trials."""
        lanes, steps = np.arange(len(nodes)) % len(self.starts), self.steps
        observed, logged = steps.observed[lanes], list(self.track.logarithmic)
        if nudging is not None and logged:
            steps = steps._replace(observed=steps.observed.copy())
            steps.observed[..., logged] = np.exp(steps.observed[..., logged])
        found = self._marched(steps, lanes, nodes, values, control, sensitive, nudging)
        # The last axis holds a value, and then its derivatives.
        misses = found.sensors
        for sensor in logged:
            # The logarithm goes on in a straight line where a value is lost in the tolerance.
            readings, least = misses[:, :, sensor], np.exp(np.nanmin(observed[..., sensor])) / 100
            kept = np.maximum(readings[..., 0], least)
            readings /= kept[..., None]
            readings[..., 0] += np.log(kept) - 1
        misses *= -1
        misses[..., 0] += observed
        misses[np.isnan(observed)] = 0.0
        values_and_end = misses[..., 0].copy(), found.end[..., 0]
        return Solution(
            *values_and_end, misses[..., 1:], found.end[..., 1:], found.effort, found.states
        )

    def _marched(
        self,
        steps: Steps,
        lanes: np.ndarray,
        nodes: np.ndarray,
        values: np.ndarray,
        control: Control,
        sensitive: bool,
        nudging: np.ndarray | None,
    ) -> Marched:
        if lags := self.field.lags(values.T):
            late = np.column_stack([np.broadcast_to(lag, len(lanes)) for lag in lags])
            steps = Steps(*(part[lanes] for part in steps))
            steps, samples = _with_knots(steps, self.runs[lanes], self._signals, late)
            lanes = np.arange(len(lanes))
        if self.offsets.any():
            steps = steps._replace(forcings=steps.forcings + self.offsets)
        found = march(
            self.field, steps, lanes, nodes, values, control, sensitive=sensitive, nudging=nudging
        )
        if not lags:
            return found
        kept = lanes[:, None], samples
        return found._replace(sensors=found.sensors[kept], states=found.states[kept])

    @functools.cached_property
    def _signals(self) -> list[list[Pieces]]:
        """Each run's forcings, with ramps in those that may be late."""
        track, lags = self.track, [lag for _, lag in self.field.sources]
        return [
            [ramped(t, cubics[:, k]) if lag else (t, cubics[:, k]) for k, lag in enumerate(lags)]
            for t, cubics in zip(
                track.by_run(track.times), track.by_run(track.forcings), strict=True
            )
        ]


def _with_knots(
    steps: Steps, runs: np.ndarray, signals: Sequence[Sequence[Pieces]], lags: np.ndarray
) -> tuple[Steps, np.ndarray]:
    """The `steps` of each lane with its late knots among them, and where its samples now are.

    `signals` holds each run's forcings, and `lags` each lane's delay of each.
    """
    first, last = steps.times[:, :1], steps.times[:, -1:] + steps.lengths[:, -1:]
    groups, parts = [(runs == run, pieces) for run, pieces in enumerate(signals)], [steps.times]
    for column, lag in enumerate(lags.T[..., None]):
        if not lag.any():
            continue
        ends = np.zeros((len(runs), 2), int)
        for rows, pieces in groups:
            ends[rows] = np.searchsorted(pieces[column][0], (np.hstack([first, last]) - lag)[rows])
        places = ends[:, :1] + np.arange(np.ptp(ends, axis=1).max())
        late = np.zeros(places.shape)
        for rows, pieces in groups:
            late[rows] = pieces[column][0].take(places[rows], mode="clip")
        parts.append(np.where(places < ends[:, 1:], late + lag, last).clip(first, last))
    order = np.argsort(times := np.hstack(parts), axis=1, kind="stable")
    times, count = np.take_along_axis(times, order, axis=1), steps.times.shape[1]
    lengths, samples = np.diff(times, append=last), np.argsort(order, axis=1)[:, :count]
    observed = np.full((*times.shape, steps.observed.shape[2]), np.nan)
    np.put_along_axis(observed, samples[..., None], steps.observed, axis=1)
    forcings = np.zeros((*times.shape, lags.shape[1], 4))
    for rows, pieces in groups:
        for column, (knots, cubics) in enumerate(pieces):
            then = times[rows] - lags[rows, column, None]
            piece = (np.searchsorted(knots, then + lengths[rows] / 2, "right") - 1).clip(min=0)
            forcings[rows, :, column] = expanded(cubics[piece], then - knots[piece])
    return Steps(times, lengths, forcings, observed), samples


def readings_along(
    track: Track, field: Dynamics, states: np.ndarray, values: np.ndarray, size: int | None = None
) -> np.ndarray:
    """What each sensor would read at every sample, to about eight digits.

    The model starts from the next of the `states` in each run, or after every `size` samples.
    `values` holds the parameters for all of those, or for each.
    """
    segments = Segments(track.blank(), field, size or track.lengths.max())
    control = Control(_REPLAY_RTOL, FLOOR * _REPLAY_RTOL * np.abs(states).max(axis=0) + EPS**2)
    nodes = states[segments.starts] if size else states
    values = np.broadcast_to(values, (len(nodes), values.shape[-1]))
    solution, _ = segments.patiently(nodes, values, control, sensitive=False)
    return -solution.residuals[segments.inside]
