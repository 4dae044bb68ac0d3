"""`Problem`: a model, its recordings and what the user says of its unknowns, checked once."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from jid.formula.dynamics import Dynamics
from jid.runtime.arrays import EPS
from jid.shooting.levels import NoiseLevels
from jid.shooting.track import Recording, Track, delayed, track_of
from jid.shooting.unknowns import Unknowns
from jid.solver.noise import Noise, NoiseOption, noise_by_name

# One number, or one for each run.
ByRun = float | Sequence[float | None] | np.ndarray
Limits = Mapping[str, tuple[float | None, float | None]]
# A clock that reads this many times the record's length is a calendar, whose zero is no start.
_CALENDAR = 10.0


class Problem(NamedTuple):
    """`names` are the unknowns: `k` if all runs share it, and `k[1]` if it is the second run's.

    Attributes:
        known: The values given for names of the same kind.
        guess: NaN where there is none.
        noise: What the user said of any sensor or input.
        timing: What the inputs do between samples, as `hold` in `cubics`.
        hints: Likely sizes, by plain name, where nothing else tells them.
    """

    field: Dynamics
    recordings: Sequence[Recording]
    track: Track
    names: tuple[str, ...]
    known: dict[str, float]
    unknowns: Unknowns
    guess: np.ndarray
    noise: dict[str, Noise]
    timing: int | None = None
    hints: Mapping[str, float] = {}

    @classmethod
    def of(
        cls,
        field: Dynamics,
        recordings: Sequence[Recording],
        *,
        known: Mapping[str, ByRun] | None = None,
        guess: Mapping[str, ByRun] | None = None,
        limits: Limits | None = None,
        per_run: Sequence[str] = (),
        noise: NoiseOption = None,
        start_time: ByRun | None = None,
        anchored: bool = True,
    ) -> Self:
        """Unless they are `anchored`, the starts are left to the samples, and have no names."""
        if start_time is not None:
            recordings = _from_start(recordings, start_time, field)
        track, slots = track_of(recordings, field), (*field.starts, *field.parameters)
        count, unset = len(track.lengths), [math.nan] * len(track.lengths)
        given, guessed = (
            {name: _by_run(value, name, count) for name, value in field.by_name(*option).items()}
            for option in ((known, "known"), (guess, "guess"))
        )
        ranges = {lag: (0.0, math.inf) for _, lag in field.sources if isinstance(lag, str)}
        ranges |= {n: _range(ends, n) for n, ends in field.by_name(limits, "limits").items()}
        for name, (least, most) in ranges.items():
            for what, source in (("known value", given), ("guess", guessed)):
                if any(value < least or value > most for value in source.get(name, ())):
                    raise ValueError(f"The {what} of {name} lies outside its limits.")
        listed = dict.fromkeys([per_run] if isinstance(per_run, str) else per_run)
        apart = {*field.starts, *field.by_name(listed, "per_run")}
        apart |= {name for name, values in given.items() if len(set(map(str, values))) > 1}

        # For each unknown, the runs and the slots that it fills.
        uses: dict[str, list[tuple[int, int]]] = {}
        fixed, values = np.zeros((count, len(slots))), {}
        for name in field.unknowns if anchored else field.parameters:
            for run, value in enumerate(given.get(name, unset)):
                label = f"{name}[{run}]" if count > 1 and name in apart else name
                if math.isnan(value):
                    uses.setdefault(label, []).append((run, slots.index(name)))
                else:
                    fixed[run, slots.index(name)] = values[label] = value
        select = np.zeros((count, len(slots), len(uses)))
        low, high, first = np.zeros((3, len(uses)))
        for column, places in enumerate(uses.values()):
            for run, slot in places:
                select[run, slot, column] = 1.0
            low[column], high[column] = ranges.get(slots[slot], (-np.inf, np.inf))
            first[column] = guessed.get(slots[slot], unset)[run]

        blank = np.isnan(track.observed[track.firsts]).all(axis=1)
        # A first row that repeats the known start was written down, not measured.
        for state, sensor in np.argwhere(field.measured):
            starts = given.get(slots[state], unset)
            repeats = track.firsts[track.observed[track.firsts, sensor] == starts]
            track.observed[repeats, sensor] = np.nan
            blank |= np.isin(track.firsts, repeats)
        for name in given.keys() & set(field.starts) if start_time is None else ():
            _require_plain_start(track, name, ~blank & ~np.isnan(given[name]))
        counts = np.sum(~np.isnan(track.observed), axis=0)
        if counts.min() < 2:
            sensor = field.sensors[counts.argmin()]
            raise ValueError(f"The sensor {sensor} needs two samples or more.")
        names = dict.fromkeys(name for recording in recordings for name in recording.series)
        stated = noise_by_name(noise, names, field.sensors)
        if any(each.size is not None and each.size.shape for each in stated.values()):
            raise ValueError("A trajectory's fit takes one level of noise for each sensor.")
        unknowns = Unknowns(select, fixed, low, high, np.ones(len(uses)), anchored)
        return cls(field, recordings, track, tuple(uses), values, unknowns, first, stated)

    def retimed(self, timing: int | None) -> Self:
        return self if timing == self.timing else self.with_inputs(self.recordings, timing)

    def with_inputs(self, recordings: Sequence[Recording], timing: int | None) -> Self:
        """With those of other `recordings` at the same times."""
        track = track_of(recordings, self.field, timing)
        lateness = np.array(self.track.lateness[len(self.field.sensors) :])
        forcings = delayed(track, lateness) if lateness.any() else track.forcings
        track = self.track._replace(forcings=forcings)
        return self._replace(recordings=recordings, track=track, timing=timing)

    def without(self, samples: np.ndarray) -> Self:
        observed = np.where(samples, np.nan, self.track.observed)
        return self._replace(track=self.track._replace(observed=observed))

    def levels(self, track: Track, least: float) -> NoiseLevels:
        """Before any fit to this form of its track. `least` is a share of each sensor's spread."""
        said = [
            self.noise[name].shared if name in self.noise else "" for name in self.field.sensors
        ]
        groups = [said.index(label) if label else place for place, label in enumerate(said)]
        return NoiseLevels.of(track, self.stated, np.array(groups), least)

    def proportional(self, shown: np.ndarray | bool = False) -> tuple[int, ...]:
        """The sensors to fit in logarithms: as the user said, or else as residuals have `shown`.

        One with samples that are not positive, or that no tolerance tells from zero, keeps even
        weights. Its errors still allow for noise that grows with the reading.
        """
        sensors, observed = self.field.sensors, self.track.observed
        positive = np.nanmin(observed, axis=0) > np.sqrt(EPS) * np.nanmax(abs(observed), axis=0)
        said = [name in self.noise and self.noise[name].proportional for name in sensors]
        chosen = np.where([name in self.noise for name in sensors], said, shown)
        return tuple(np.flatnonzero(chosen & positive).tolist())

    def in_logarithms(self, sensors: tuple[int, ...]) -> Track:
        """The track in which these sensors' proportional noise is constant."""
        observed = self.track.observed.copy()
        observed[:, list(sensors)] = np.log(observed[:, list(sensors)])
        return self.track._replace(observed=observed, logarithmic=sensors)

    @property
    def stated(self) -> np.ndarray:
        """The noise that was given for each sensor, as it is fitted, or zero."""
        sizes = np.sqrt(np.nanmean(self.track.observed**2, axis=0))
        sizes[list(self.proportional())] = 1.0
        return self._stated(self.field.sensors, sizes)

    @property
    def stated_inputs(self) -> np.ndarray:
        sizes = np.sqrt(np.mean(self.track.forcings[..., 0] ** 2, axis=0))
        return self._stated([name for name, _ in self.field.sources], sizes)

    def _stated(self, names: Sequence[str], sizes: np.ndarray) -> np.ndarray:
        """A share is one of these `sizes`."""
        found = np.zeros(len(names))
        for place, noise in enumerate(map(self.noise.get, names)):
            if noise is not None and noise.size is not None:
                found[place] = float(noise.size) * (sizes[place] if noise.proportional else 1.0)
        return found


def number(value: object, name: str) -> float:
    real = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not real or not math.isfinite(found := float(np.asarray(value))):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    return found


def _by_run(value: ByRun, name: str, count: int) -> list[float]:
    values = np.asarray(value, object)
    if not values.ndim:
        return [number(value, name)] * count
    if len(values) != count:
        raise ValueError(f"Give {name} one number, or one for each of the {count} run(s).")
    return [math.nan if each is None else number(each, name) for each in values]


def _from_start(
    recordings: Sequence[Recording], start_time: ByRun, field: Dynamics
) -> list[Recording]:
    found, starts = [], _by_run(start_time, "start_time", len(recordings))
    for recording, start in zip(recordings, starts, strict=True):
        if start > (first := recording.times[0]):
            raise ValueError(
                f"start_time is {start:g}, but a run begins before that, at {first:g}. A model "
                "cannot explain rows before its start, so leave those out."
            )
        found.append(recording.from_time(first if math.isnan(start) else start, field.inputs))
    return found


def _require_plain_start(track: Track, name: str, given: np.ndarray) -> None:
    """An assay's first sample often comes after the dose that the user gave as its start."""
    firsts = track.times[track.firsts]
    late = firsts[given & (firsts > 0) & (firsts < _CALENDAR * np.ptp(track.times))]
    if len(late):
        raise ValueError(
            f"{name} is known, but a run's first row is at t = {late[0]:g}. Say when the starts "
            f"hold: give start_time=0, or start_time={late[0]:g} if they hold at that row."
        )


def _range(ends: tuple[float | None, float | None], name: str) -> tuple[float, float]:
    try:
        first, last = ends
        low = -math.inf if first is None else float(first)
        high = math.inf if last is None else float(last)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high:
        raise ValueError(
            f"The limits of {name} must be (low, high) with low below high and None for no limit, "
            f"not {ends!r}."
        )
    return low, high
