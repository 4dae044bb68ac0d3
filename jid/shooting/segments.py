"""Short segments of a track, integrated side by side from a state at the start of each."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np

from jid.formula.dynamics import Dynamics
from jid.integrate.forcing import Pieces, expanded, ramped
from jid.integrate.stepping import FLOOR, Control, Marched, Steps, march
from jid.runtime.arrays import EPS
from jid.shooting.laws import LEAST_SHARE, Laws, logarithm, scored
from jid.shooting.track import Track

_REPLAY_RTOL = 1e-8
# What a solution costs on the host, in the units of its work.
_CALL = 30_000


class Weighed(NamedTuple):
    """What the laws make of each sample, as in `laws.py`.

    Attributes:
        units: The miss that makes a linear residual of one.
        spread_slopes: In the layout of the residuals' slopes.
        excess: For each sensor, its deviance less its residuals' sum of squares.
    """

    means: np.ndarray
    deviations: np.ndarray
    units: np.ndarray
    spreads: np.ndarray
    spread_slopes: np.ndarray
    excess: np.ndarray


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
    weighed: Weighed | None = None

    @property
    def finite(self) -> bool:
        parts = (*self[:4], *(self.weighed[3:] if self.weighed else ()))
        return all(np.isfinite(part.sum()) for part in parts)


Run = TypeVar("Run", Solution, Marched)


class Segments:
    """A track cut into segments of `size` steps. `linked` ones go on in the next.

    `work` adds up that of all its solutions, as in `Marched`.
    """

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
        forcings, count = track.forcings[samples], len(field.forcings)
        if field.cues:
            forcings = np.concatenate([forcings, track.cues[samples, :, None] * [1, 0, 0, 0]], 2)
            forcings[~self.inside, count : count + 2] = 0.0
        self.steps = Steps(track.times[samples], lengths, forcings, observed)
        self.offsets, self.work = np.zeros((forcings.shape[2], 4)), 0.0

    def shifted(self, changes: np.ndarray) -> Self:
        """The same with a constant added to each forcing."""
        other = copy.copy(self)
        other.offsets = np.outer(np.pad(changes, (0, len(self.field.cues))), [1, 0, 0, 0])
        return other

    def beginnings(self, count: int) -> Self:
        """The first `count` samples of each."""
        other = copy.copy(self)
        other.steps = Steps(*(part[:, :count] for part in self.steps))
        return other

    def by_sample(self, residuals: np.ndarray) -> np.ndarray:
        """A column for each sensor, with NaN where it was not read."""
        return np.where(np.isnan(self.track.observed), np.nan, residuals[self.inside])

    def solve(
        self,
        nodes: np.ndarray,
        values: np.ndarray,
        control: Control,
        *,
        sensitive: bool = True,
        nudging: np.ndarray | None = None,
        free: np.ndarray | None = None,
    ) -> Solution:
        """There may be several times as many `nodes` as segments, for as many trials.

        Only the slopes by each segment's `free` starts and parameters are sure to be there.
        """
        lanes, wanted = np.arange(len(nodes)) % len(self.starts), None
        if free is not None and control.method == "stiff":
            wanted = np.where(free, np.arange(free.shape[1]), -1)[lanes]
        found = self.marched(nodes, values, control, sensitive, nudging, wanted)
        # The last axis holds a value, and then its derivatives.
        observed, weighed = self.steps.observed[lanes], None
        misses, deviations = np.split(found.sensors, [observed.shape[2]], axis=2)
        for sensor in self.track.logarithmic:
            # Unless a law is stated, the logarithm ends where a value is lost in the tolerance.
            readings = misses[:, :, sensor]
            share = LEAST_SHARE if self.track.lawful[sensor] else 0.01
            least = share * np.exp(np.nanmin(observed[..., sensor]))
            readings[..., 0], slopes = logarithm(readings[..., 0], least)
            readings[..., 1:] *= slopes[..., None]
        if self.track.laws:
            misses, weighed = _weighed(self.track.laws, observed, misses, deviations)
        else:
            misses *= -1
            misses[..., 0] += observed
        misses[np.isnan(observed)] = 0.0
        values_and_end = misses[..., 0].copy(), found.end[..., 0]
        slopes_and_links = misses[..., 1:], found.end[..., 1:]
        return Solution(*values_and_end, *slopes_and_links, found.effort, found.states, weighed)

    def closely(self, slots: np.ndarray, rtol: float, wanted: np.ndarray | None = None) -> Marched:
        """From each row of starts and parameters, when nothing is known of the states' sizes."""
        nodes, values = np.hsplit(slots, [len(self.field.states)])
        method = "stiff" if self.field.deviations else first_method(self.field)
        run = functools.partial(
            self.marched, nodes, values, sensitive=wanted is not None, wanted=wanted
        )
        sizes = np.full(nodes.shape[1], abs(nodes).max() or 1.0)
        for tolerance in (max(rtol, 1e-6), rtol):
            control = Control(tolerance, FLOOR**2 * tolerance * sizes, method, spare=50_000.0)
            found, method = patiently(run, control)
            reached = np.nan_to_num(abs(found.states), posinf=0.0).max(axis=(0, 1))
            sizes = np.where(reached > 0, reached / FLOOR, sizes)
        return found

    def marched(
        self,
        nodes: np.ndarray,
        values: np.ndarray,
        control: Control,
        sensitive: bool = True,
        nudging: np.ndarray | None = None,
        wanted: np.ndarray | None = None,
    ) -> Marched:
        """The sensors and any deviations as the model has them, at every row of each segment."""
        lanes, steps = np.arange(len(nodes)) % len(self.starts), self.steps
        if nudging is not None and (logged := list(self.track.logarithmic)):
            steps = steps._replace(observed=steps.observed.copy())
            steps.observed[..., logged] = np.exp(steps.observed[..., logged])
        if lags := self.field.lags(values.T):
            late = np.column_stack([np.broadcast_to(lag, len(lanes)) for lag in lags])
            steps = Steps(*(part[lanes] for part in steps))
            steps, samples = _with_knots(steps, self.runs[lanes], self._signals, late)
            lanes = np.arange(len(lanes))
        if self.offsets.any():
            steps = steps._replace(forcings=steps.forcings + self.offsets)
        given = self.field, steps, lanes, nodes, values, control
        found = march(*given, sensitive=sensitive, nudging=nudging, wanted=wanted)
        self.work += found.work + found.sensors.size + _CALL
        if not lags:
            return found
        kept = lanes[:, None], samples
        return found._replace(sensors=found.sensors[kept], states=found.states[kept])

    @functools.cached_property
    def _signals(self) -> list[list[Pieces | None]]:
        """Each run's forcings that may be late, with ramps."""
        track, lags = self.track, [lag for _, lag in self.field.sources]
        return [
            [ramped(*_pieces(t, cubics[:, k])) if lag else None for k, lag in enumerate(lags)]
            for t, cubics in zip(
                track.by_run(track.times), track.by_run(track.forcings), strict=True
            )
        ]


def _pieces(times: np.ndarray, cubics: np.ndarray) -> Pieces:
    """One for each time, after a piece for the past, in which the first row's value holds."""
    lasts = np.r_[np.diff(times) > 0, True]
    knots = times[lasts]
    past = knots[0] - (knots[1] - knots[0] if len(knots) > 1 else 1.0)
    return np.r_[past, knots], np.vstack([cubics[0] * [1, 0, 0, 0], cubics[lasts]])


def _weighed(
    laws: Laws, observed: np.ndarray, means: np.ndarray, scales: np.ndarray
) -> tuple[np.ndarray, Weighed]:
    """The residuals with their slopes, and the rest."""
    families, deviations = np.array(laws.families), abs(scales[..., 0])
    score = scored(families, observed, means[..., 0], deviations, laws.linear)
    misses = -score.weights[..., None] * means
    misses[..., 0] = score.residuals
    lawful = ~np.isnan(observed) & (families != "")
    slopes = -(score.stiffness / scales[..., 0])[..., None] * scales[..., 1:]
    slopes[~lawful] = 0.0
    excess = np.where(lawful, score.deviances - score.residuals**2, 0.0).sum(axis=(0, 1))
    spreads = np.where(lawful, score.spreads, 0.0)
    return misses, Weighed(means[..., 0], deviations, 1 / score.weights, spreads, slopes, excess)


def _with_knots(
    steps: Steps, runs: np.ndarray, signals: Sequence[Sequence[Pieces | None]], lags: np.ndarray
) -> tuple[Steps, np.ndarray]:
    """The `steps` of each lane with its late knots among them, and where its samples now are.

    `signals` holds each run's late forcings, and `lags` each lane's delay of each.
    """
    first, last = steps.times[:, :1], steps.times[:, -1:] + steps.lengths[:, -1:]
    groups = [
        (runs == run, column, *pieces)
        for run, forcings in enumerate(signals)
        for column, pieces in enumerate(forcings)
        if pieces is not None
    ]
    parts = [steps.times]
    for column, lag in enumerate(lags.T[..., None]):
        own = [(rows, knots) for rows, place, knots, _ in groups if place == column]
        ends = np.zeros((len(runs), 2), int)
        for rows, knots in own:
            ends[rows] = np.searchsorted(knots, (np.hstack([first, last]) - lag)[rows])
        places = ends[:, :1] + np.arange(np.ptp(ends, axis=1).max())
        late = np.zeros(places.shape)
        for rows, knots in own:
            late[rows] = knots.take(places[rows], mode="clip")
        parts.append(np.where(places < ends[:, 1:], late + lag, last).clip(first, last))
    order = np.argsort(times := np.hstack(parts), axis=1, kind="stable")
    times, count = np.take_along_axis(times, order, axis=1), steps.times.shape[1]
    lengths, samples = np.diff(times, append=last), np.argsort(order, axis=1)[:, :count]
    observed = np.full((*times.shape, steps.observed.shape[2]), np.nan)
    np.put_along_axis(observed, samples[..., None], steps.observed, axis=1)
    # All else goes on from the latest sample, but a knot is no row that could direct anything.
    latest = np.arange(len(runs))[:, None], np.maximum.accumulate(order * (order < count), axis=1)
    forcings = expanded(steps.forcings[latest], (times - steps.times[latest])[..., None])
    forcings[order >= count, lags.shape[1] : lags.shape[1] + 2] = 0.0
    for rows, column, knots, cubics in groups:
        then = times[rows] - lags[rows, column, None]
        piece = (np.searchsorted(knots, then + lengths[rows] / 2, "right") - 1).clip(min=0)
        forcings[rows, :, column] = expanded(cubics[piece], then - knots[piece])
    return Steps(times, lengths, forcings, observed), samples


def patiently(run: Callable[[Control], Run], control: Control) -> tuple[Run, str]:
    """By the stiff method if the `control`'s runs out of steps, and the method that served."""
    found = run(control)
    if found.effort.max() > 1 and control.method != "stiff":
        return run(control._replace(method="stiff")), "stiff"
    return found, control.method


def first_method(field: Dynamics) -> str:
    """Only the stiff method takes the long steps that show a state to have settled."""
    return "stiff" if field.settles else "explicit"


def readings_along(
    track: Track, field: Dynamics, states: np.ndarray, values: np.ndarray, size: int | None = None
) -> np.ndarray:
    """What each sensor would read at every sample, to about eight digits.

    The model starts from the next of the `states` in each run, or after every `size` samples.
    `values` holds the parameters for all of those, or for each.
    """
    segments = Segments(track.blank(), field, size or track.lengths.max())
    control = Control(_REPLAY_RTOL, FLOOR * _REPLAY_RTOL * np.abs(states).max(axis=0) + EPS**2)
    control = control._replace(method=first_method(field))
    nodes = states[segments.starts] if size else states
    values = np.broadcast_to(values, (len(nodes), values.shape[-1]))
    run = functools.partial(segments.solve, nodes, values, sensitive=False)
    return -patiently(run, control)[0].residuals[segments.inside]
