"""A PEtab problem in jid's own terms: equations, runs, and what is known of each run.

A value that conditions set before a run is a parameter that is known for each run. One that they
set later is an input if it is always a number, and otherwise a state that events change. Likewise,
a placeholder is an input if it is always a number, and otherwise a parameter that names another.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jid.formula.statements import plain_names
from jid.io.mathml import petab_text, spelled, unsupported
from jid.io.petab import Measurement, PetabFiles, PetabRun
from jid.io.sbml import names_behind
from jid.io.series import Series

# The input that holds the number of the change that is due in a row.
_CHANGE = "change__"


class Translated(NamedTuple):
    """As `Mechanism` and `estimate` take them. `known` may hold names that have no use."""

    equations: list[str]
    observe: dict[str, str]
    inputs: tuple[str, ...]
    noise: dict[str, str]
    runs: list[Series]
    known: dict[str, list[str | float | None]]
    steady: list[dict[str, float] | None]


def _number(text: str) -> float | None:
    try:
        return float(text.strip("()")) if not text.isidentifier() else None
    except ValueError:
        return None


def translated(files: PetabFiles) -> Translated:
    _require_targets(files)
    symbols, sensors = _Symbols(files), _Sensors(files)
    equations, known = symbols.equations()
    equations += sensors.equations
    texts = [*equations, *sensors.observe.values()]
    used = set(plain_names(text.replace("=", ",") for text in texts))
    inputs = tuple(n for n in (*symbols.stepped, _CHANGE, *sensors.columns) if n in used)
    runs, steady = [], list[dict[str, float] | None]()
    for place, run in enumerate(files.runs):
        rows, before = symbols.rows(run)
        rows = sorted([*rows, *sensors.rows[place]], key=lambda row: row["t"])
        names = (*inputs, *sensors.observe)
        columns = {name: np.array([row.get(name, math.nan) for row in rows]) for name in names}
        for name in inputs:
            columns[name][0] = np.nan_to_num(columns[name][0], nan=1.0)
        runs.append(Series(np.array([row["t"] for row in rows]), columns, run.label))
        steady.append(None if before is None else {n: x for n, x in before.items() if n in used})
    known |= sensors.known
    return Translated(equations, sensors.observe, inputs, sensors.noise, runs, known, steady)


def _require_targets(files: PetabFiles) -> None:
    """A condition may set a name of the model, or one that the tables use."""
    changes = [x for run in files.runs for each in run.periods for x in each.changes.items()]
    texts = {text for _, text in changes}
    texts |= {x for run in files.runs for each in run.measurements for x in each.overrides.values()}
    texts |= {text for each in files.observables.values() for text in (each.formula, each.noise)}
    used = {spelled(n, files.aliases) for n in names_behind(" ".join(texts), {})}
    if stray := {name for name, text in changes if text} - files.model.names - used:
        raise ValueError(f"A condition sets {min(stray)}, which no model or formula has.")


class _Symbols:
    """The part that each name of the model plays."""

    def __init__(self, files: PetabFiles) -> None:
        model, runs = files.model, files.runs
        self.files, self.model, self.changes = files, model, dict[str, int]()
        self.initial = {n: x for n, x in model.initial.items() if n not in files.parameters}
        self.targets = {n for run in runs for x in run.periods for n, v in x.changes.items() if v}
        if ruled := (self.targets | set(files.parameters)) & set(model.rules):
            raise unsupported(f"setting {min(ruled)}, which an assignment rule gives")
        self.moving = moving = {*model.rates, *(n for event in model.events for n in event.changes)}
        if moved := moving & set(files.parameters):
            raise unsupported(f"{min(moved)} in the parameter table, since the model changes it")
        later: dict[str, list[str]] = {n: [] for run in runs for x in self._later(run) for n in x}
        for run, name in ((run, name) for run in runs for name in later):
            later[name].append(self._first(run, name))
            later[name] += [changes[name] for changes in self._later(run) if name in changes]
        numeric = (n for n, texts in later.items() if None not in map(_number, texts))
        self.stepped = [name for name in numeric if name not in moving]
        self.states = moving | (set(later) - set(self.stepped))
        # A constant that starts from something that moves must keep that value.
        fixed = self.initial.keys() - {*model.rules, *self.stepped}
        while more := {name for name in fixed - self.states if self._varies(self.initial[name])}:
            self.states |= more
        for name, volume in model.volumes.items():
            if name not in model.rules and volume in model.rules and self._varies(volume):
                raise unsupported(f"the compartment {volume}, which an assignment rule resizes")

    def equations(self) -> tuple[list[str], dict[str, list[str | float | None]]]:
        """With what is known of each run."""
        model, runs, known = self.model, self.files.runs, dict[str, list[str | float | None]]()
        states = list(dict.fromkeys([*model.rates, *sorted(self.states)]))
        found = [f"dt({name}) = {model.rates.get(name, 0)}" for name in states]
        found += [f"{name} = {text}" for name, text in model.rules.items()]
        taken = {*states, *model.rules, *self.stepped}
        found += [f"{n} = {x}" for n, x in self.initial.items() if n not in taken | self.targets]
        for name in (*states, *sorted(self.targets - taken)):
            if (own := self.initial.get(name)) is not None:
                found.append(f"{name}__initial = {own}")
            texts = (x.periods[0].changes.get(name) or (own and f"{name}__initial") for x in runs)
            known[f"{name}(0)" if name in states else name] = list(texts)
        for run in runs:
            self.rows(run)
        found += [f"when {_CHANGE} == {number}: {text}" for text, number in self.changes.items()]
        for place, (trigger, changes, primed) in enumerate(model.events):
            if not primed:
                ready = f"ready__{place}"
                found += [f"dt({ready}) = 0", f"when not {trigger}: {ready} = 1"]
                trigger, known[f"{ready}(0)"] = f"{trigger} and {ready} > 0.5", [0.0] * len(runs)
            found.append(f"when {trigger}: {_assignments(changes.items())}")
        if not states:
            found.append("dt(none__) = 0")
            known["none__(0)"] = [0.0] * len(runs)
        return found, known

    def rows(self, run: PetabRun) -> tuple[list[dict[str, float]], dict[str, float] | None]:
        """The rows at which a run's periods begin, and the inputs before it if it settles first."""
        levels = {name: _number(self._first(run, name)) or 0.0 for name in self.stepped}
        rows = [levels | {"t": run.periods[0].time, _CHANGE: 0.0}]
        for period, changes in zip(run.periods[1:], self._later(run), strict=True):
            levels |= {name: _number(x) or 0.0 for name, x in changes.items() if name in levels}
            if text := _assignments(pair for pair in changes.items() if pair[0] not in levels):
                number = self.changes.setdefault(text, len(self.changes) + 1)
                rows.append(levels | {"t": period.time, _CHANGE: number})
            rows.append(levels | {"t": period.time, _CHANGE: 0.0})
        before = rows.pop(0) if math.isinf(rows[0]["t"]) else None
        if not all(each.time >= rows[0]["t"] for each in run.measurements):
            raise ValueError(f"The run {run.label!r} has a measurement before its start.")
        return rows, before

    def _first(self, run: PetabRun, name: str) -> str:
        return run.periods[0].changes.get(name) or self.initial.get(name, name)

    def _later(self, run: PetabRun) -> list[dict[str, str]]:
        """The changes of each period after the first, but for those that change nothing."""
        found, now = list[dict[str, str]](), dict[str, str]()
        for period in run.periods[1:]:
            found.append({})
            for name, text in period.changes.items():
                moves = name in self.moving or name in self.model.species
                if not text and (moves or name not in self.initial):
                    continue
                text, before = text or self.initial[name], now.get(name) or self._first(run, name)
                fixed = set(plain_names([text])) <= set(self.files.parameters) and text != "t"
                if moves or text != before or not fixed:
                    found[-1][name] = now[name] = text
        return found

    def _varies(self, text: str) -> bool:
        moving = {"t", *self.states, *self.stepped}
        return not moving.isdisjoint(names_behind(text, self.model.rules))


def _assignments(changes: Iterable[tuple[str, str]]) -> str:
    return "; ".join(f"{name} = {text}" for name, text in changes)


class _Sensors:
    """An observable takes a second sensor where one run gives its placeholders other names."""

    def __init__(self, files: PetabFiles) -> None:
        self.files, self.equations, self.columns = files, list[str](), list[str]()
        self.observe, self.noise = dict[str, str](), dict[str, str]()
        self.known: dict[str, list[str | float | None]] = {}
        self.rows: list[list[dict[str, float]]] = []
        measurements = (each for run in files.runs for each in run.measurements)
        overrides = ((x.observable, *pair) for x in measurements for pair in x.overrides.items())
        self.named = {(name, place) for name, place, text in overrides if _number(text) is None}
        for number, run in enumerate(files.runs):
            variants: dict[str, dict[str, int]] = {}
            by_time: dict[float, list[dict[str, float]]] = {}
            for each in run.measurements:
                names = [x for n, x in each.overrides.items() if (each.observable, n) in self.named]
                seen = variants.setdefault(each.observable, {})
                cells = self._cells(each, seen.setdefault(str(names), len(seen)), number)
                rows = by_time.setdefault(each.time, [])
                if (row := next((x for x in rows if x.keys().isdisjoint(cells)), None)) is None:
                    rows.append(row := {"t": each.time})
                row |= cells
            self.rows.append([row for rows in by_time.values() for row in rows])

    def _cells(self, measurement: Measurement, variant: int, run: int) -> dict[str, float]:
        name, _, value, overrides = measurement
        if not math.isfinite(value):
            raise ValueError(f"A measurement of {name} is not finite.")
        suffix = f"__{variant + 1}" * bool(variant)
        sensor, cells = spelled(name) + suffix, {spelled(name) + suffix: value}
        own = {n: f"{spelled(n).removesuffix(f'_{name}')}_{name}{suffix}" for n in overrides}
        for place, text in overrides.items():
            if (name, place) in self.named:
                self.known.setdefault(own[place], [1.0] * len(self.files.runs))[run] = text
            else:
                cells[own[place]] = _number(text) or 0.0
        if sensor not in self.observe:
            formula, noise, family, unit = self.files.observables[name]
            self.columns += list(cells)[1:]
            self.observe[sensor] = petab_text(formula, self.files.aliases | own)
            deviation = petab_text(noise, {name: self.observe[sensor]} | self.files.aliases | own)
            self.equations.append(f"{sensor}__noise = {unit!r}*{deviation}")
            self.noise[sensor] = f"{family}({sensor}__noise)"
        return cells
