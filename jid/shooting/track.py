"""`Track`: measured runs, laid out for shooting through them with a model's dynamics."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from jid.formula.dynamics import Dynamics
from jid.runtime.arrays import ratio
from jid.runtime.sparse import along
from jid.samples.channels import overlap
from jid.samples.line import MIN_SAMPLES, cut
from jid.samples.outliers import wild
from jid.samples.samples import Samples
from jid.samples.signals import cubics, estimates
from jid.samples.switching import without_repeats

# Differences of this order remove a signal that has a few samples in each turn.
_NOISE_ORDER = 6
# Thinning leaves at least this many samples in all, and this many while a signal changes by much.
_LEAST_KEPT, _PER_CHANGE = 200, 3


class Recording(NamedTuple):
    """A run's sensors and inputs, and the rows of each stretch that has a start of its own."""

    times: np.ndarray
    series: dict[str, np.ndarray]
    stretches: list[np.ndarray]

    @classmethod
    def of(cls, run: object, field: Dynamics, optional: Sequence[str] = ()) -> Self:
        """In one stretch. An `optional` sensor that the run lacks was never read."""
        if not isinstance(run, Samples) or run.axis_names != (field.axis,):
            raise ValueError(f"This needs jid.Samples along the one axis {field.axis!r}.")
        names, variables = (*field.sensors, *field.inputs), run.variables
        if missing := [name for name in names if name not in (*variables, *optional)]:
            raise ValueError(
                f"The data lack {', '.join(missing)}; they hold {', '.join(variables)}."
            )
        times = np.asarray(run.coordinates[0], float)
        arrays = {name: np.asarray(variables.get(name, np.nan), float) for name in names}
        series = {name: np.broadcast_to(array, times.shape) for name, array in arrays.items()}
        return cls(times, series, [np.arange(len(times))])

    def between_gaps(self, staircases: Sequence[str] = ()) -> Self:
        """In the stretches that every variable covers.

        Of each of the `staircases`, only the steps count, unless those are too few to fit.
        """
        steps = {name: without_repeats(self.series[name]) for name in staircases}
        if any(np.isnan(steps[name]).sum() > np.isnan(self.series[name]).sum() for name in steps):
            stepped = self._replace(series=self.series | steps).between_gaps()
            if stepped.stretches:
                return stepped
        lines = [cut(self.times, known=~np.isnan(values)) for values in self.series.values()]
        common, _ = overlap(self.times, np.zeros(len(self.times), int), lines)
        return self._replace(stretches=[np.arange(r[0], r[-1] + 1) for r in common.stretches()])

    def bridged(self, longest: float) -> Self:
        """With stretches joined, where no variable goes unread for this long between them."""
        stretches = self.stretches[:1]
        for rows in self.stretches[1:]:
            between = np.arange(stretches[-1][-1], rows[0] + 1)
            known = (between[~np.isnan(values[between])] for values in self.series.values())
            times = (self.times[np.r_[between[0], read, between[-1]]] for read in known)
            if all(np.diff(read).max() < longest for read in times):
                stretches[-1] = np.arange(stretches[-1][0], rows[-1] + 1)
            else:
                stretches.append(rows)
        return self._replace(stretches=stretches)

    def cut_at(self, moments: np.ndarray) -> list["Recording"]:
        """The parts between these times that are long enough to use."""
        parts = np.split(np.arange(len(self.times)), np.searchsorted(self.times, moments))
        return [
            Recording(
                self.times[rows], {n: v[rows] for n, v in self.series.items()}, [rows - rows[0]]
            )
            for rows in parts
            if len(rows) >= MIN_SAMPLES
        ]

    def from_time(self, start: float, inputs: Sequence[str]) -> Self:
        """In one stretch, with a row at this earlier time. Inputs keep their first values."""
        if start == self.times[0]:
            return self
        series = {n: np.r_[v[0] if n in inputs else np.nan, v] for n, v in self.series.items()}
        return type(self)(np.r_[start, self.times], series, [np.arange(len(self.times) + 1)])

    def columns(self, names: Sequence[str]) -> np.ndarray:
        return np.column_stack([self.series[name] for name in names])


def whole_runs(runs: Sequence[object], field: Dynamics) -> list[Recording]:
    """Each in one stretch, however long its gaps. Some may lack a sensor, but not all."""
    held = {name for run in runs for name in getattr(run, "variables", ())}
    if missing := [name for name in field.sensors if name not in held]:
        raise ValueError(
            f"The data lack {', '.join(missing)}; they hold {', '.join(sorted(held))}. Say what is "
            "measured with observe={'column': 'expression'}."
        )
    recordings = [Recording.of(run, field, optional=field.sensors) for run in runs]
    for recording, name in itertools.product(recordings, field.inputs):
        known = ~np.isnan(recording.series[name])
        if not known[0] or known.sum() < 2:
            raise ValueError(f"The input {name} needs a value at a run's first time, and later.")
    return recordings


class Track(NamedTuple):
    """The stretches of all recordings, end to end. From here on, each is called a run.

    Attributes:
        observed: (samples, sensors); NaN where one was not read.
        forcings: (samples, forcings, 4): each one's cubic until the next sample.
        lengths: The samples in each run.
        guess: (samples, states): roughly where the state is.
        stride: The samples over which the state changes little.
        logarithmic: The columns of `observed` that hold logarithms.
        lateness: What was undone in each channel, as in `shifts.py`; empty if nothing was.
    """

    times: np.ndarray
    observed: np.ndarray
    forcings: np.ndarray
    lengths: np.ndarray
    guess: np.ndarray = np.zeros((0, 0))
    stride: float = 2.0
    logarithmic: tuple[int, ...] = ()
    lateness: tuple[float, ...] = ()

    @property
    def firsts(self) -> np.ndarray:
        """The row at which each run begins."""
        return np.cumsum(self.lengths) - self.lengths

    def by_run(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.split(rows, self.firsts[1:])

    def readings(self, values: np.ndarray) -> np.ndarray:
        """Columns like those of `observed`, with no logarithms."""
        found, logged = values.copy(), list(self.logarithmic)
        found[:, logged] = np.exp(values[:, logged])
        return found

    def suspects(self) -> np.ndarray:
        """Which of the `observed` look wild beside their neighbours."""
        runs = zip(self.by_run(self.times), self.by_run(self.observed), strict=True)
        return np.vstack([np.column_stack([wild(t, each) for each in run.T]) for t, run in runs])

    def blank(self) -> Self:
        """With zeros for samples, so that the residuals are the model's values, negated."""
        return self._replace(observed=np.zeros_like(self.observed), logarithmic=())


def track_of(recordings: Sequence[Recording], field: Dynamics, timing: int | None = None) -> Track:
    """`timing` is what an input does between samples, as `hold` in `cubics`."""
    if not (used := [recording for recording in recordings if recording.stretches]):
        raise ValueError(f"Too few samples: nowhere do the variables have {MIN_SAMPLES} in a row.")
    smooth, forcings = field.differentiated_inputs, []
    for times, series, _ in used:
        forcings.append(np.zeros((len(times), len(field.sources), 4)))
        for column, (name, _) in enumerate(field.sources):
            forcings[-1][:, column] = cubics(times, series[name], name in smooth, timing)
    return Track(
        times=_joined(used, [recording.times for recording in used]),
        observed=_joined(used, [recording.columns(field.sensors) for recording in used]),
        forcings=_joined(used, forcings),
        lengths=np.array([len(rows) for recording in used for rows in recording.stretches]),
    )


def delayed(track: Track, steps: np.ndarray) -> np.ndarray:
    """Its forcings, each so many steps later. A fraction of a step mixes two whole ones."""
    found, lasts = track.forcings.copy(), track.firsts + track.lengths - 1
    ends = (rows.repeat(track.lengths) for rows in (track.firsts, lasts))
    places = (np.arange(len(found))[:, None] - steps).clip(*(rows[:, None] for rows in ends))
    for column in np.flatnonzero(steps):
        below, above = (whole(places[:, column]).astype(int) for whole in (np.floor, np.ceil))
        share, cubics = (places[:, column] - below)[:, None], track.forcings[:, column]
        found[:, column] = (1 - share) * cubics[below] + share * cubics[above]
    return found


def with_smoothed_states(track: Track, recordings: Sequence[Recording], field: Dynamics) -> Track:
    """With the guess that the samples nearby suggest. Every variable must be a sensor."""
    used = [recording for recording in recordings if recording.stretches]
    smoothed = [
        estimates([(times, _tamed(times, series[name])) for times, series, _ in used], order)
        for name, order in field.orders
    ]
    guess = np.hstack([_joined(used, jets) for jets, _ in smoothed])
    for state in guess.T:
        if (unknown := np.isnan(state)).any():
            state[unknown] = np.interp(
                np.flatnonzero(unknown), np.flatnonzero(~unknown), state[~unknown]
            )
    return track._replace(guess=guess, stride=min(stride or 4.0 for _, stride in smoothed))


def _tamed(times: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.where(wild(times, values), np.nan, values)


def _joined(recordings: Sequence[Recording], arrays: Sequence[np.ndarray]) -> np.ndarray:
    pairs = zip(recordings, arrays, strict=True)
    return np.concatenate([array[np.concatenate(each.stretches)] for each, array in pairs])


def input_noise(track: Track) -> np.ndarray:
    """The white noise that each forcing's samples show. A median passes over its jumps."""
    if not track.forcings.size:
        return np.zeros(0)
    line = cut(track.times, np.repeat(np.arange(len(track.lengths)), track.lengths))
    rough = along(line.differences(_NOISE_ORDER), track.forcings[line.source, :, 0], 0)
    return np.median(np.abs(rough[line.usable]), axis=0) / ndtri(0.75)


def change_time(track: Track) -> float:
    """The time in which the fastest signal of the longest run moves by about half its spread."""
    longest = track.lengths.argmax()
    clock, signals = track.by_run(track.times)[longest], track.by_run(track.observed)[longest]
    found = [np.ptp(clock) / 4]
    for signal in signals.T:
        times, values = clock[~np.isnan(signal)], signal[~np.isnan(signal)]
        if len(values) < 4:
            continue
        noise = np.mean(np.diff(values, 3) ** 2) / 20
        for lag in np.unique(np.geomspace(1, len(values) - 1, 40).astype(int)):
            moved = np.mean((values[lag:] - values[:-lag]) ** 2) - 2 * noise
            if moved > (enough := values.var() / 4) > noise / 4:
                found.append(np.median(times[lag:] - times[:-lag]) * np.sqrt(enough / moved))
                break
    return float(min(found))


def thinned(track: Track, duration: float) -> Track:
    """Enough of the samples to follow changes of this `duration`, with inputs averaged between."""
    spans = np.diff(track.times, append=track.times[-1])
    every = int(min(len(spans) / _LEAST_KEPT, duration / _PER_CHANGE / np.median(spans)))
    if every < 2:
        return track
    lasts, seen = np.cumsum(track.lengths) - 1, ~np.isnan(track.observed)
    spans[lasts] = 0.0
    # A sensor that is read seldom keeps more of its samples.
    strides = np.maximum(every * seen.mean(axis=0), 1).astype(int)
    kept = (seen & (seen.cumsum(axis=0) % strides == 0)).any(axis=1)
    kept[np.r_[lasts, track.firsts]] = True
    rows, powers = np.flatnonzero(kept), np.arange(1, 5)
    areas = (track.forcings * (spans[:, None, None] ** powers / powers)).sum(axis=2)
    means = ratio(np.add.reduceat(areas, rows), np.add.reduceat(spans, rows)[:, None])
    forcings = np.pad(means[..., None], ((0, 0), (0, 0), (0, 3)))
    forcings[np.searchsorted(rows, lasts)] = track.forcings[lasts]
    return track._replace(
        times=track.times[rows],
        observed=track.observed[rows],
        forcings=forcings,
        lengths=np.add.reduceat(kept, track.firsts),
    )
