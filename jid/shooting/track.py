"""`Track`: measured runs, laid out for shooting through them with a model's dynamics."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from jid.formula.dynamics import Dynamics
from jid.formula.events import REST
from jid.integrate.forcing import expanded
from jid.runtime.arrays import ratio
from jid.runtime.messages import few
from jid.runtime.sparse import along
from jid.samples.channels import overlap
from jid.samples.line import MIN_SAMPLES, cut
from jid.samples.outliers import wild
from jid.samples.samples import Samples
from jid.samples.signals import cubics, estimates
from jid.samples.switching import without_repeats
from jid.shooting.laws import Laws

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
    def of(cls, run: object, field: Dynamics) -> Self:
        """In one stretch."""
        if not isinstance(run, Samples) or run.axis_names != (field.axis,):
            raise ValueError(f"This needs jid.Samples along the one axis {field.axis!r}.")
        names, variables = (*field.sensors, *field.inputs), run.variables
        if missing := [name for name in names if name not in variables]:
            raise ValueError(f"The data lack {few(missing)}; they hold {few(variables)}.")
        times = np.asarray(run.coordinates[0], float)
        arrays = {name: np.asarray(variables[name], float) for name in names}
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

    def columns(self, names: Sequence[str]) -> np.ndarray:
        return np.reshape([self.series[name] for name in names], (len(names), len(self.times))).T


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
        cues: (samples, cues): as in `formula/events.py`.
        laws: The likelihood of the sensors for which that is stated in full, if any.
    """

    times: np.ndarray
    observed: np.ndarray
    forcings: np.ndarray
    lengths: np.ndarray
    guess: np.ndarray = np.zeros((0, 0))
    stride: float = 2.0
    logarithmic: tuple[int, ...] = ()
    lateness: tuple[float, ...] = ()
    cues: np.ndarray = np.zeros((0, 0))
    laws: Laws | None = None

    @property
    def step(self) -> float:
        """The usual time between two rows that are apart."""
        spans = np.diff(self.times)
        return float(np.median(spans[spans > 0])) if np.any(spans > 0) else 1.0

    @property
    def lawful(self) -> np.ndarray:
        """For each sensor, whether it has one of the `laws`."""
        return np.array(self.laws.families if self.laws else [""] * self.observed.shape[1]) != ""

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
        return np.vstack(
            [np.column_stack([wild(distinct(t), each) for each in run.T]) for t, run in runs]
        )

    def blank(self) -> Self:
        """With zeros for samples, so that the residuals are the model's values, negated."""
        return self._replace(observed=np.zeros_like(self.observed), logarithmic=(), laws=None)


def distinct(times: np.ndarray) -> np.ndarray:
    """The times, or the numbers of the rows if some share a time."""
    return times if np.diff(times).all() else np.arange(float(len(times)))


def track_of(recordings: Sequence[Recording], field: Dynamics, timing: int | None = None) -> Track:
    """`timing` is what an input does between samples, as `hold` in `cubics`."""
    if not (used := [recording for recording in recordings if recording.stretches]):
        raise ValueError(f"Too few samples: nowhere do the variables have {MIN_SAMPLES} in a row.")
    smooth, forcings = field.differentiated_inputs, []
    for times, series, _ in used:
        forcings.append(np.zeros((len(times), len(field.sources), 4)))
        for column, (name, _) in enumerate(field.sources):
            forcings[-1][:, column] = _input_cubics(times, series[name], name in smooth, timing)
        if field.settles:
            forcings[-1][series[REST] != 0, :, 1:] = 0.0
    return Track(
        times=_joined(used, [recording.times for recording in used]),
        observed=_joined(used, [recording.columns(field.sensors) for recording in used]),
        forcings=_joined(used, forcings),
        lengths=np.array([len(rows) for recording in used for rows in recording.stretches]),
        cues=_joined(used, [recording.columns(field.cues) for recording in used]),
    )


def _input_cubics(
    times: np.ndarray, values: np.ndarray, smooth: bool, timing: int | None
) -> np.ndarray:
    """An input steps where two rows of one time differ, and is joined apart on each side."""
    known, found = np.flatnonzero(~np.isnan(values)), np.zeros((len(times), 4))
    steps = known[1:][(np.diff(times[known]) == 0) & (np.diff(values[known]) != 0)]
    for rows in np.split(np.arange(len(times)), steps):
        read = rows[~np.isnan(values[rows])]
        if np.ptp(values[read]) == 0:
            found[rows, 0] = values[read[0]]
            continue
        knots, places = np.unique(times[rows], return_inverse=True)
        merged = np.full(len(knots), np.nan)
        merged[places[read - rows[0]]] = values[read]
        # A row that only holds a dose or a reading does not change what the input does.
        given = ~np.isnan(merged) | (timing not in (-1, 0))
        pieces, latest = cubics(knots[given], merged[given], smooth, timing), given.cumsum() - 1
        found[rows] = expanded(pieces[latest], knots - knots[given][latest])[places]
    return found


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
    runs = np.repeat(np.arange(len(track.lengths)), track.lengths)
    rows = np.flatnonzero(np.r_[(np.diff(track.times) != 0) | (np.diff(runs) != 0), True])
    if len(rows) < MIN_SAMPLES or not (line := cut(track.times[rows], runs[rows])).usable.any():
        return np.zeros(track.forcings.shape[1])
    rough = along(line.differences(_NOISE_ORDER), track.forcings[rows[line.source], :, 0], 0)
    return np.median(np.abs(rough[line.usable]), axis=0) / ndtri(0.75)


def change_time(track: Track) -> float:
    """The time in which the fastest signal of the longest run moves by about half its spread."""
    longest = track.lengths.argmax()
    clock, signals = track.by_run(track.times)[longest], track.by_run(track.observed)[longest]
    found = [(np.ptp(clock) or np.ptp(track.times) or 4.0) / 4]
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
    return float(min(filter(None, found)))


def thinned(track: Track, duration: float) -> Track:
    """Enough of the samples to follow changes of this `duration`, with inputs averaged between."""
    spans = np.diff(track.times, append=track.times[-1])
    every = int(min(len(spans) / _LEAST_KEPT, duration / _PER_CHANGE / track.step))
    if every < 2 or track.cues.size or not spans[:-1].all():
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
        cues=track.cues[rows],
    )
