"""`Problem`: a mechanism, its records and what the user says of its unknowns, checked once."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jid.io.read import as_runs
from jid.models.mechanism import Mechanism
from jid.samples.signals import cubics
from jid.shooting.track import Track, series_of
from jid.shooting.unknowns import Unknowns

CONSTANT, PROPORTIONAL = "constant", "proportional"
MAX_UNKNOWNS = 500


class Problem(NamedTuple):
    """`names` are the unknowns: `k` if all runs share it, and `k[1]` if it is the second run's.

    Attributes:
        track: The runs, with no guess of the states.
        known: The values given for names of the same kind.
        guess: NaN where there is none.
        stated: The noise that was given for each sensor and then each input, or zero.
        kinds: `CONSTANT` or `PROPORTIONAL` for each sensor, or None to let the residuals decide.
        timing: What the inputs do between samples, as `hold` in `cubics`.
        hints: Likely sizes, by plain name, where nothing else tells them.
    """

    model: Mechanism
    track: Track
    names: tuple[str, ...]
    known: dict[str, float]
    unknowns: Unknowns
    guess: np.ndarray
    stated: np.ndarray
    kinds: tuple[str | None, ...]
    runs: Sequence[Any]
    timing: int | None = None
    hints: Mapping[str, float] = {}

    @classmethod
    def of(
        cls,
        model: Mechanism,
        runs: Sequence[Any],
        known: Mapping[str, Any] | None,
        guess: Mapping[str, Any] | None,
        limits: Mapping[str, Any] | None,
        per_run: Sequence[str],
        noise: Any,
    ) -> Self:
        count, slots = len(runs), (*model.starts, *model.parameters)
        given, guessed = (
            {name: _each_run(value, name, count) for name, value in model.by_name(*own).items()}
            for own in ((known, "known"), (guess, "guess"))
        )
        ranges = {lag: (0.0, math.inf) for _, lag in model.field.sources if isinstance(lag, str)}
        ranges |= {n: _range(own, n) for n, own in model.by_name(limits, "limits").items()}
        apart = model.by_name(
            dict.fromkeys([per_run] if isinstance(per_run, str) else per_run), "per_run"
        )
        apart |= {name: None for name, own in given.items() if len(set(map(str, own))) > 1}
        places: dict[str, list[tuple[int, str]]] = {}
        fixed, values = np.zeros((count, len(slots))), {}
        for name in model.unknowns:
            for run in range(count):
                own = count > 1 and (name in apart or name in model.starts)
                label, value = (
                    f"{name}[{run}]" if own else name,
                    given.get(name, [math.nan] * count)[run],
                )
                if math.isnan(value):
                    places.setdefault(label, []).append((run, name))
                else:
                    fixed[run, slots.index(name)] = values[label] = value
        if len(places) > MAX_UNKNOWNS:
            raise ValueError(f"A fit may have {MAX_UNKNOWNS} unknowns at most, not {len(places)}.")
        select = np.zeros((count, len(slots), len(places)))
        low, high, first = (np.full(len(places), own) for own in (-np.inf, np.inf, np.nan))
        for column, uses in enumerate(places.values()):
            for run, name in uses:
                select[run, slots.index(name), column] = 1.0
            low[column], high[column] = ranges.get(name, (-np.inf, np.inf))
            first[column] = guessed.get(name, [math.nan] * count)[run]
        for name, (least, most) in ranges.items():
            for what, source in (("known value", given), ("guess", guessed)):
                if any(value < least or value > most for value in source.get(name, ())):
                    raise ValueError(f"The {what} of {name} lies outside its limits.")
        stated, kinds = _noise(model, noise)
        unknowns = Unknowns(select, fixed, low, high, np.ones(len(places)))
        track = _track(model, runs, unknowns, None)
        return cls(model, track, tuple(places), values, unknowns, first, stated, kinds, runs)

    def retimed(self, timing: int | None) -> Self:
        if timing == self.timing:
            return self
        track = _track(self.model, self.runs, self.unknowns, timing)
        return self._replace(track=track, timing=timing)

    def in_logarithms(self, sensors: Sequence[int]) -> Track:
        """The track in which these sensors' proportional noise is constant."""
        observed = self.track.observed.copy()
        for sensor in sensors:
            if np.any(observed[:, sensor] <= 0):
                raise ValueError(
                    f"Proportional noise needs positive samples, but "
                    f"{self.model.field.sensors[sensor]} has others. "
                    "Mark them as missing, or use constant noise."
                )
            observed[:, sensor] = np.log(observed[:, sensor])
        return self.track._replace(observed=observed, logarithmic=tuple(sensors))


def runs_in(
    model: Mechanism, data: Any, time: str | None = None, dt: float | None = None
) -> list[Any]:
    return as_runs(data, [*model.observe, *model.inputs], time, dt)


def number(value: Any, name: str) -> float:
    real = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not real or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def _each_run(value: Any, name: str, count: int) -> list[float]:
    if isinstance(value, str) or not np.ndim(value):
        return [number(value, name)] * count
    if len(value) != count:
        raise ValueError(f"Give {name} one number, or one for each of the {count} run(s).")
    return [math.nan if own is None else number(own, name) for own in value]


def _range(ends: Any, name: str) -> tuple[float, float]:
    try:
        low, high = (
            s * math.inf if e is None else float(e) for s, e in zip((-1, 1), ends, strict=True)
        )
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high:
        raise ValueError(
            f"The limits of {name} must be (low, high) with low below high and None for no limit, "
            f"not {ends!r}."
        )
    return low, high


def _noise(model: Mechanism, noise: Any) -> tuple[np.ndarray, tuple[str | None, ...]]:
    names = [*model.observe, *model.inputs]
    given = noise if isinstance(noise, Mapping) else dict.fromkeys(model.observe, noise)
    stated, kinds = np.zeros(len(names)), dict.fromkeys(model.observe)
    for name, level in given.items():
        if name not in names:
            raise ValueError(f"noise names {name!r}; the names that exist are {', '.join(names)}.")
        if isinstance(level, str) and level in (CONSTANT, PROPORTIONAL) and name in kinds:
            kinds[name] = level
        elif level is not None:
            if isinstance(level, str) or number(level, "noise") < 0:
                raise ValueError(
                    f"noise must be a standard deviation, {CONSTANT!r} or {PROPORTIONAL!r}, "
                    f"not {level!r}."
                )
            stated[names.index(name)] = level
            kinds |= {name: CONSTANT} if name in kinds else {}
    columns = [*model.observe, *(name for name, _ in model.field.sources)]
    return stated[list(map(names.index, columns))], tuple(kinds.values())


def _track(model: Mechanism, runs: Sequence[Any], unknowns: Unknowns, timing: int | None) -> Track:
    field, parts, fixed, free = model.field, [], unknowns.fixed, unknowns.select.sum(axis=2) > 0
    held = {name for run in runs for name in getattr(run, "variables", ())}
    if missing := [name for name in field.sensors if name not in held]:
        raise ValueError(
            f"The data lack {', '.join(missing)}; they hold {', '.join(sorted(held))}. Say what is "
            "measured with observe={'column': 'expression'}."
        )
    for place, run in enumerate(runs):
        present = [name for name in field.sensors if name in run.variables]
        times, series = series_of(run, "t", [*present, *model.inputs])
        observed = np.column_stack([series.get(name, np.nan * times) for name in field.sensors])
        # A first row that repeats the known start was written down, not measured.
        for state, sensor in np.argwhere(field.measured):
            if not free[place, state] and observed[0, sensor] == fixed[place, state]:
                observed[0, sensor] = np.nan
        forcings = np.zeros((len(times), len(field.forcings), 4))
        for column, (name, _) in enumerate(field.sources):
            if np.isnan(series[name][0]) or np.sum(~np.isnan(series[name])) < 2:
                raise ValueError(
                    f"The input {name} needs a value at a run's first time, and later."
                )
            smooth = field.forcings[column] in field.differentiated_forcings
            forcings[:, column] = cubics(times, series[name], smooth, timing)
        parts.append((times, observed, forcings))
    times, observed, forcings = (np.concatenate(own) for own in zip(*parts, strict=True))
    counts = np.sum(~np.isnan(observed), axis=0)
    if counts.min() < 2:
        raise ValueError(f"The sensor {field.sensors[counts.argmin()]} needs two samples or more.")
    lengths = np.array([len(own[0]) for own in parts])
    blank = np.zeros((len(times), 0))
    return Track(times, observed, blank, forcings, lengths, np.arange(len(runs)), 2.0)
