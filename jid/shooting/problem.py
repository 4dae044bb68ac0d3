"""`Problem`: a model, its recordings and what the user says of its unknowns, checked once."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from jid.formula.dynamics import Dynamics
from jid.formula.substitution import names_of
from jid.runtime.arrays import EPS
from jid.shooting import deviations
from jid.shooting.conditions import (
    Arrangement,
    ByRun,
    Conditions,
    Ends,
    Range,
    arranged,
    checked_range,
    doses_of,
    numbers_by_run,
    stem,
)
from jid.shooting.levels import NoiseLevels
from jid.shooting.priors import Distribution, Prior
from jid.shooting.schedule import Table, require_columns, with_plain_doses, with_plain_readings
from jid.shooting.track import Recording, Track, delayed, track_of
from jid.shooting.unknowns import Unknowns
from jid.solver.noise import Noise, NoiseOption, noise_by_name

Limits = Mapping[str, tuple[float | None, float | None]]
Priors = Mapping[str, str | Distribution | Prior]
# A clock that reads this many times the record's length is a calendar, whose zero is no start.
_CALENDAR = 10.0


class Problem(NamedTuple):
    """`names` are the unknowns: `k` if all runs share it, and `k[1]` if it is the second run's.

    Attributes:
        field: The model's dynamics, with all that the `conditions` add.
        tables: The runs as they were given, unless they came as `Recording`s.
        guess: NaN where there is none.
        noise: What the user said of any sensor or input.
        timing: What the inputs do between samples, as `hold` in `cubics`.
        hints: Likely sizes, by plain name, where nothing else tells them.
    """

    field: Dynamics
    tables: Sequence[Table]
    conditions: Conditions
    arrangement: Arrangement
    recordings: Sequence[Recording]
    track: Track
    unknowns: Unknowns
    guess: np.ndarray
    noise: dict[str, Noise]
    timing: int | None = None
    hints: Mapping[str, float] = {}

    @classmethod
    def of(
        cls,
        model: Dynamics,
        runs: Sequence[Table] | Sequence[Recording],
        conditions: Conditions,
        *,
        guess: Mapping[str, ByRun] | None = None,
        limits: Limits | None = None,
        priors: Priors | None = None,
        noise: NoiseOption = None,
        anchored: bool = True,
    ) -> Self:
        """Unless they are `anchored`, the starts are left to the samples, and have no names."""
        tables = [run for run in runs if isinstance(run, Table)]
        columns = dict.fromkeys(name for table in tables for name in table.columns)
        if len(tables) == len(runs):
            require_columns(tables, model)
            doses = doses_of(model, conditions.doses, columns).values()
            for amounts in dict.fromkeys(column for column, _ in doses):
                tables = with_plain_doses(tables, amounts, model.sensors)
            tables = with_plain_readings(tables, model)
        stated = noise_by_name(noise, (*model.sensors, *model.inputs), model.sensors)
        if any(each.size is not None and each.size.shape for each in stated.values()):
            raise ValueError("For a deviation at each sample, give noise the name of a column.")
        options = (x for x in (conditions.known, guess, limits, priors) if isinstance(x, Mapping))
        mentioned = {*columns, *(name for option in options for name in option)}
        stated = deviations.with_expressions(stated, model, mentioned)
        scales = deviations.deviations_of(stated, model)
        for table in tables:
            deviations.require_deviations(scales, model, table)
        found = arranged(model, tables or runs, conditions, scales, priors or (), anchored)

        field, track = found.field, track_of(found.recordings, found.field)
        beliefs = {n: Prior.of(x) for n, x in found.named.by_name(priors, "priors").items()}
        unknowns, first = _limited(model, found, guess, limits, beliefs)
        laws = deviations.laws_of(deviations.families_of(stated, model), field, unknowns)
        hints = {name: float(prior.quantiles([0.5])[0]) for name, prior in beliefs.items()}
        parts = found.recordings, track._replace(laws=laws), unknowns, first, stated
        problem = cls(field, tables, conditions, found, *parts, hints=hints)
        problem._check_starts(model)
        deviations.require_possible(stated, field, track)
        return problem

    @property
    def names(self) -> tuple[str, ...]:
        return self.arrangement.names

    @property
    def literal(self) -> bool:
        """Whether a likelihood was stated. Each sensor's readings then count as they were given."""
        return any(noise.family for noise in self.noise.values())

    def require_samples(self) -> None:
        counts = np.sum(~np.isnan(self.track.observed), axis=0) + self.track.lawful
        if counts.min() < 2:
            sensor = self.field.sensors[counts.argmin()]
            raise ValueError(f"The sensor {sensor} needs two samples or more.")

    def _check_starts(self, model: Dynamics) -> None:
        track, given = self.track, self.arrangement.given
        blank = np.isnan(track.observed[track.firsts]).all(axis=1)
        # A first row that repeats the known start was written down, not measured.
        for state, sensor in np.argwhere(model.measured):
            entries = given.get(model.starts[state], [math.nan] * len(blank))
            starts = [entry if isinstance(entry, float) else math.nan for entry in entries]
            repeats = track.firsts[track.observed[track.firsts, sensor] == starts]
            if not self.literal:
                track.observed[repeats, sensor] = np.nan
            blank |= np.isin(track.firsts, repeats)
        undated = np.isnan(self.conditions.start_times(len(blank)))
        for name in given.keys() & set(model.starts):
            stated = [entry is not math.nan for entry in given[name]]
            _require_plain_start(track, f"{name} is known", undated & ~blank & stated)
        # A steady state lasts until a dose, but an input may have changed before its first row.
        steady, amounts = self.arrangement.steady, self.arrangement.amounts.values()
        undated &= [inputs is not None for inputs in steady]
        for run, table in enumerate(self.tables):
            undated[run] &= not any(np.nan_to_num(table.column(name)[0]) for name in amounts)
        _require_plain_start(track, "The start is steady", undated)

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
        levels = NoiseLevels.of(track, self.stated, np.array(groups), least)
        return levels._replace(groups=self._with_shared_scales(levels.groups))

    def _with_shared_scales(self, groups: np.ndarray) -> np.ndarray:
        """Sensors whose deviations have the same unknowns are judged together."""
        if not self.unknowns.of_noise:
            return groups
        slots, groups = (*self.field.starts, *self.field.parameters), groups.copy()
        found: dict[frozenset[int], int] = {}
        for sensor, deviation in enumerate(self.field.deviations):
            used = self.unknowns.places[:, np.isin(slots, names_of([deviation]))]
            if shared := frozenset(self.unknowns.of_noise).intersection(used.ravel().tolist()):
                groups[sensor] = found.setdefault(shared, sensor)
        return groups

    def proportional(self, shown: np.ndarray | bool = False) -> tuple[int, ...]:
        """The sensors to fit in logarithms: as the user said, or else as residuals have `shown`.

        One with samples that are not positive, or that no tolerance tells from zero, keeps even
        weights. Its errors still allow for noise that grows with the reading.
        """
        sensors, observed = self.field.sensors, self.track.observed
        positive = np.nanmin(observed, axis=0) > np.sqrt(EPS) * np.nanmax(abs(observed), axis=0)
        said = [name in self.noise and self.noise[name].proportional for name in sensors]
        chosen = np.where([name in self.noise for name in sensors], said, shown)
        positive |= [name in self.noise and bool(self.noise[name].family) for name in sensors]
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
            if noise is not None and noise.size is not None and not noise.family:
                found[place] = float(noise.size) * (sizes[place] if noise.proportional else 1.0)
        return found


def _limited(
    model: Dynamics,
    found: Arrangement,
    guess: Mapping[str, ByRun] | None,
    limits: Limits | None,
    priors: Mapping[str, Prior],
) -> tuple[Unknowns, np.ndarray]:
    """The unknowns with their limits and priors, and a guess of each or NaN."""
    field, unknowns, named = found.field, found.unknowns, found.named
    count, stems = len(unknowns.places), list(map(stem, found.names))
    guessed = {n: numbers_by_run(x, n, count) for n, x in named.by_name(guess, "guess").items()}
    slots = (*field.starts, *field.parameters)
    elsewhere = unknowns.places[:, ~np.isin(slots, deviations.noise_names(field))]
    of_noise = np.setdiff1d(np.arange(len(stems)), elsewhere).tolist()
    ranges = {lag: (0.0, math.inf) for _, lag in field.sources if isinstance(lag, str)}
    ranges |= {stems[k]: (0.0, math.inf) for k in of_noise if stems[k] not in model.parameters}
    ranges |= {n: _range(ends, n) for n, ends in named.by_name(limits, "limits").items()}
    for name, prior in priors.items():
        if name not in stems:
            raise ValueError(f"{name} has a prior, but it is not estimated.")
        (least, most), (low, high) = prior.quantiles([0, 1]), ranges.get(name, (-np.inf, np.inf))
        ranges[name] = _range((max(low, least), min(high, most)), f"{name} under its prior")
    for name, (least, most) in ranges.items():
        entries = found.given.get(name, [])
        if name in (limits or ()) and not all(isinstance(entry, float) for entry in entries):
            raise ValueError(f"{name} is an expression, so give limits to the names in that.")
        for what, values in (("known value", entries), ("guess", guessed.get(name, []))):
            if any(isinstance(x, float) and (x < least or x > most) for x in values):
                raise ValueError(f"The {what} of {name} lies outside its limits.")
    low, high = np.reshape([ranges.get(name, (-np.inf, np.inf)) for name in stems], (-1, 2)).T
    pairs = zip(stems, unknowns.first_uses[0], strict=True)
    first = np.array([guessed[name][run] if name in guessed else math.nan for name, run in pairs])
    fixed = unknowns.fixed.copy()
    for run, slot in np.argwhere(found.unsettled):
        fixed[run, slot] = guessed.get(slots[slot], [math.nan] * count)[run]
    beliefs = tuple((place, priors[name]) for place, name in enumerate(stems) if name in priors)
    limited = unknowns._replace(low=low, high=high, fixed=fixed, priors=beliefs)
    return limited._replace(of_noise=tuple(of_noise)), first


def _require_plain_start(track: Track, claim: str, given: np.ndarray) -> None:
    """An assay's first sample often comes after the dose that the user gave as its start."""
    firsts = track.times[track.firsts]
    late = firsts[given & (firsts > 0) & (firsts < _CALENDAR * (np.ptp(track.times) or np.inf))]
    if len(late):
        raise ValueError(
            f"{claim}, but a run's first row is at t = {late[0]:g}. Say when the starts "
            f"hold: give start_time=0, or start_time={late[0]:g} if they hold at that row."
        )


def _range(ends: Ends, name: str) -> Range:
    low, high = checked_range(ends, f"The limits of {name}")
    if low == high:
        raise ValueError(f"The limits of {name} leave it no room: give its value in known.")
    return low, high
