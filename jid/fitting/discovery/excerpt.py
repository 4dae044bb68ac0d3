"""`Excerpt`: a record on a grid of steps that suits free runs, with no more steps than needed."""

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.interpolate import PPoly

from jid.fitting.discovery.candidate import Candidate
from jid.samples.line import MIN_SAMPLES
from jid.samples.signals import cubics, estimates
from jid.samples.switching import is_switched
from jid.shooting.track import Recording, Track, change_time

HIGHEST_ORDER, MOST_LAGS, INPUT_DERIVATIVES = 4, 8, 2
# Thinning leaves this many samples while the fastest output moves by half its spread.
_PER_CHANGE = 4
# A short record is crossed in at least so many steps. No sample needs more than the second.
_LEAST_STEPS, _MOST_SUBSTEPS = 500, 8
# A record that is too long is represented by so many parts of it.
_PARTS = 4
# The longest delay, as a share of the longest piece, and much of an input's changes.
LONGEST_DELAY, _MUCH = 0.25, 0.4
# Steps may differ by this share, and still suit a law in discrete time.
_EVEN = 1e-4
# The inputs of another record may span this many times the range.
_WIDER = 1.3


class Passage(NamedTuple):
    """Some rows of a run, with no gap between them."""

    run: Recording
    rows: np.ndarray

    @property
    def times(self) -> np.ndarray:
        return self.run.times[self.rows]


class _Joining(NamedTuple):
    """An input, and how `cubics` joins its samples."""

    name: str
    smooth: bool
    hold: int | None


class Excerpt:
    """The pieces of a record, end to end. A *node* is where a step begins.

    Attributes:
        sampling: The usual time between the record's samples.
        pace: The time in which the fastest output moves by about half its spread.
        times, lengths, piece: For each node. The last step of a piece has no length.
        switched: Whether some input rests between jumps.
        sampled: The nodes at which the outputs were `observed`, with NaN where one was not.
        states: `(nodes, levels × outputs)`: each output's derivatives as the smoothed samples give
            them or, in discrete time, its earlier samples.
        stride: The samples over which the smoothing acts.
    """

    def __init__(
        self,
        runs: Sequence[Recording],
        outputs: Sequence[str],
        inputs: Sequence[str],
        most_steps: int,
        discrete: bool = False,
    ) -> None:
        self.outputs, self.inputs, self.discrete = tuple(outputs), tuple(inputs), discrete
        self.pace = self._pace(runs)
        if not discrete:
            runs = [run.bridged(self.pace) for run in runs]
        whole = [Passage(run, rows) for run in runs for rows in run.stretches]
        steps = np.concatenate([np.diff(piece.times) for piece in whole])
        observed = np.concatenate([self._read(piece)[1] for piece in whole])
        self.sampling, self.spreads = float(np.median(steps)), np.nanstd(observed, axis=0)
        counts = np.array([len(piece.rows) for piece in whole])
        spare = min(self.pace / self.sampling / _PER_CHANGE, counts.min() / MIN_SAMPLES)
        every = 1 if discrete else max(int(min(2 * counts.sum() / most_steps, spare)), 1)
        self.even = every == 1 and np.ptp(steps) <= _EVEN * self.sampling
        fine = max(min(self.pace / 2, steps.sum() / _LEAST_STEPS), self.sampling / _MOST_SUBSTEPS)
        usual = max(1.5 * every * self.sampling, steps.sum() / len(steps) * every)
        longest = np.inf if discrete else min(fine, usual)
        # Where the samples thin out, as during a long rest, they do not set the count of steps.
        most_samples = most_steps / np.ceil(every * self.sampling / longest).clip(min=1)
        pieces = _parts([Passage(run, rows[::every]) for run, rows in whole], int(most_samples))
        if not discrete:
            longest = max(longest, sum(np.ptp(piece.times) for piece in pieces) / most_steps / 2)
        self._lay_out(pieces, longest)
        self.switched = any(
            is_switched(run.series[n], declared=True) for run in runs for n in inputs
        )
        self._signals: dict[tuple[int, _Joining], PPoly] = {}
        self._forcings: dict[tuple[_Joining, float], np.ndarray] = {}

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.outputs, *self.inputs)

    @property
    def levels(self) -> int:
        """How many states an output may have."""
        return self.states.shape[1] // len(self.outputs)

    @property
    def input_levels(self) -> int:
        return 1 + (self.levels if self.discrete else INPUT_DERIVATIVES)

    @property
    def pace_in_samples(self) -> float:
        return self.pace / float(np.median(np.diff(self.times[self.sampled])))

    @functools.cached_property
    def reshuffled(self) -> "Excerpt":
        """The same with other inputs: each is reversed in time, and moved against the rest.

        It is also turned over and widened, so that it has levels that the record lacks.
        """
        other = copy.copy(self)
        other._signals, other._forcings, other._runs = {}, {}, []
        for run, nodes in self._runs:
            series = dict(run.series)
            for place, name in enumerate(self.inputs):
                start, span = run.times[0], np.ptp(run.times)
                times = run.times[-1] - run.times + place * span / (len(self.inputs) + 1)
                rows = np.searchsorted(run.times - start, times - span * (times > span))
                values = _at(run.times, run.times, series[name])[rows]
                middle = (values.min() + values.max()) / 2
                series[name] = middle - _WIDER * (values - middle)
            other._runs.append((run._replace(series=series), nodes))
        return other

    def cuts(self, horizon: float) -> np.ndarray:
        """Where runs start: in each piece, and again after about each `horizon`."""
        # The start of an ODE is fitted, which takes samples.
        found, shortest = list[int](), 3 if self.discrete else MIN_SAMPLES
        for nodes in np.split(self.sampled, np.flatnonzero(np.diff(self.piece[self.sampled])) + 1):
            count = min(np.ptp(self.times[nodes]) / horizon, len(nodes) / shortest)
            found += [part[0] for part in np.array_split(nodes, max(int(count), 1))]
        return np.array(found)

    def known(self, candidate: Candidate) -> np.ndarray:
        """Which readings exist, at times for which the record tells the late inputs.

        A delay must not hide the only step of a test, so that input is taken to have rested before.
        """
        unknown = np.max(np.where(self._rested, 0.0, candidate.delays), initial=0.0)
        return ~np.isnan(self.observed) & (self._elapsed[self.sampled, None] >= unknown)

    def forcings(self, candidate: Candidate) -> np.ndarray:
        """`(nodes, 3, inputs × levels)`: at the start, the middle and the end of each step."""
        found = [np.zeros((len(self.times), 3, 0))]
        for place, (name, delay) in enumerate(zip(self.inputs, candidate.delays, strict=True)):
            smooth = len(self.outputs) + place in candidate.differentiated
            key = _Joining(name, smooth, candidate.timing), delay
            if key not in self._forcings:
                if len(self._forcings) > 8 * len(self.inputs):
                    self._forcings.clear()
                self._forcings[key] = self._forcing(*key)
            found.append(self._forcings[key])
        return np.concatenate(found, axis=2)

    def _pace(self, runs: Sequence[Recording]) -> float:
        """Outputs that move that far in one step would look like noise to `change_time`."""
        pieces = [self._read(Passage(run, rows)) for run in runs for rows in run.stretches]
        times, observed = (np.concatenate(part) for part in zip(*pieces, strict=True))
        squares = np.diff(observed, axis=0) ** 2
        if np.any(np.nansum(squares - np.nanvar(observed, axis=0), axis=0) > 0):
            return float(np.median(np.diff(times))) / 2
        lengths = np.array([len(clock) for clock, _ in pieces])
        return change_time(Track(times, observed, np.zeros(0), lengths))

    def _read(self, piece: Passage) -> tuple[np.ndarray, np.ndarray]:
        return piece.times, piece.run.columns(self.outputs)[piece.rows]

    def _lay_out(self, pieces: list[Passage], longest: float) -> None:
        self.stride, levels = 1.0, HIGHEST_ORDER
        if self.discrete:
            levels = min(MOST_LAGS, max(min(len(piece.rows) for piece in pieces) // 8, 1))
            states = [_lagged(*self._read(piece), levels) for piece in pieces]
            pieces = [Passage(run, rows[levels - 1 :]) for run, rows in pieces]
        else:
            states, self.stride = _smoothed(list(map(self._read, pieces)), levels)
        grids: list[np.ndarray] = []
        sampled = []
        for place, piece in enumerate(pieces):
            marks = np.r_[0, np.ceil(np.diff(piece.times) / longest - 1e-6).clip(min=1).cumsum()]
            sampled.append(marks.astype(int) + sum(map(len, grids)))
            grids.append(np.interp(np.arange(marks[-1] + 1), marks, piece.times))
            states[place] = np.column_stack(
                [_at(grids[-1], piece.times, x) for x in states[place].T]
            )
        self.times, self.sampled = np.concatenate(grids), np.concatenate(sampled)
        self.lengths = np.concatenate([np.diff(grid, append=grid[-1]) for grid in grids])
        self.piece = np.repeat(np.arange(len(grids)), list(map(len, grids)))
        self.states = np.concatenate(states)
        self.observed = np.concatenate([self._read(piece)[1] for piece in pieces])
        self._elapsed = self.times - np.array([run.times[0] for run, _ in pieces])[self.piece]
        self._rested = [all(_steps_early(run.series[n]) for run, _ in pieces) for n in self.inputs]
        runs = {id(run): run for run, _ in pieces}
        owners = np.array([id(run) for run, _ in pieces])[self.piece]
        self._runs = [(run, np.flatnonzero(owners == key)) for key, run in runs.items()]

    def _forcing(self, joining: _Joining, delay: float) -> np.ndarray:
        found = np.zeros((len(self.times), 3, self.input_levels))
        for place, (run, nodes) in enumerate(self._runs):
            grid = self.times[nodes] - delay
            if self.discrete:
                times = grid[:, None] + self.sampling * (1 - np.arange(self.input_levels))
                found[nodes] = _at(times, run.times, run.series[joining.name])[:, None]
                continue
            if (place, joining) not in self._signals:
                self._signals[place, joining] = _signal(run, *joining)
            for level in range(self.input_levels if joining.smooth else 1):
                signal = self._signals[place, joining].derivative(level)
                found[nodes, :, level] = _stages(signal, grid)
        return found


def _parts(pieces: list[Passage], most: int) -> list[Passage]:
    """All of them, or else a few parts from all along the record, with this many samples in all."""
    ends = np.cumsum([len(piece.rows) for piece in pieces])
    if ends[-1] <= 1.25 * most:
        return pieces
    size, found = most // _PARTS, []
    firsts = np.linspace(0, ends[-1] - size, _PARTS).astype(int)
    for first, ((run, rows), end) in itertools.product(firsts, zip(pieces, ends, strict=True)):
        offset = first - end + len(rows)
        kept = rows[max(offset, 0) : max(offset + size, 0)]
        if len(kept) >= MIN_SAMPLES:
            found.append(Passage(run, kept))
    return found


def _steps_early(values: np.ndarray) -> bool:
    """Whether it rests at first, and yet changes much within the longest delay."""
    changes = np.nan_to_num(np.diff(values)) ** 2
    early = changes[: int(LONGEST_DELAY * len(changes))].sum()
    return bool(not changes[:2].any() and early >= _MUCH * changes.sum())


def _at(wanted: np.ndarray, times: np.ndarray, values: np.ndarray) -> np.ndarray:
    known = ~np.isnan(values)
    return np.interp(wanted, times[known], values[known]) if known.any() else 0 * wanted


def _lagged(times: np.ndarray, observed: np.ndarray, levels: int) -> np.ndarray:
    filled = np.column_stack([_at(times, times, values) for values in observed.T])
    return np.hstack([filled[levels - 1 - lag : len(filled) - lag] for lag in range(levels)])


def _smoothed(
    pieces: Sequence[tuple[np.ndarray, np.ndarray]], levels: int
) -> tuple[list[np.ndarray], float]:
    outputs = range(pieces[0][1].shape[1])
    found = [estimates([(times, y[:, j]) for times, y in pieces], levels) for j in outputs]
    by_piece = zip(*(jets for jets, _ in found), strict=True)
    states = [np.stack(jets, axis=2).reshape(len(jets[0]), -1) for jets in by_piece]
    return states, min(stride or 4.0 for _, stride in found)


def _signal(run: Recording, name: str, smooth: bool, hold: int | None) -> PPoly:
    """As a `Model` joins the samples. It keeps its first value before the first."""
    known = np.argmax(~np.isnan(run.series[name]))
    times, values = run.times[known:], run.series[name][known:]
    pieces, step = cubics(times, values, smooth, hold), times[1] - times[0]
    pieces = np.vstack([pieces[0] * [1, 0, 0, 0], pieces])
    return PPoly(pieces.T[::-1], np.r_[times[0] - step, times, times[-1] + step])


def _stages(signal: PPoly, grid: np.ndarray) -> np.ndarray:
    """Three values in each step, whose Simpson's rule has the signal's area and centroid.

    So a step may pass over samples and jumps.
    """
    lengths, once = np.diff(grid), signal.antiderivative()
    areas = once(grid)
    mean = np.diff(areas) / lengths
    moment = (areas[1:] + areas[:-1]) / 2 - np.diff(once.antiderivative()(grid)) / lengths
    ends = (signal(grid[:-1] + 1e-6 * lengths) + signal(grid[1:] - 1e-6 * lengths)) / 2
    rise = 6 * moment / lengths
    stages = np.column_stack([ends - rise, (3 * mean - ends) / 2, ends + rise])
    return np.vstack([stages, np.full(3, stages[-1, 2])])
