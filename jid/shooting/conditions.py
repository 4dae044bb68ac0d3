"""`Conditions`: what sets each run apart. From them come a fit's dynamics, rows and unknowns."""

import math
import numbers
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jid.formula.dynamics import Dynamics
from jid.formula.expression import Expression, Name, Number
from jid.formula.extension import chosen, expression_in, extended, store_cue
from jid.formula.substitution import names_of
from jid.runtime.arrays import changed
from jid.runtime.messages import few
from jid.shooting.schedule import Table, scheduled
from jid.shooting.track import Recording
from jid.shooting.unknowns import Unknowns

# One number, or one for each run.
ByRun = float | Sequence[float | None] | np.ndarray
# The same, or expressions.
Stated = float | str | Sequence[float | str | None] | np.ndarray
# Names, or for each name the group of each run or the column that holds that.
PerRun = Sequence[str] | Mapping[str, str | Sequence[object]]
Steady = Mapping[str, float] | Sequence[Mapping[str, float] | None] | None
Range = tuple[float, float]
# As a user writes it. None leaves an end open.
Ends = Sequence[float | None]
# A number, NaN if it is unknown, or an expression.
_Entry = float | Expression


class Conditions(NamedTuple):
    """As in `estimate`.

    Attributes:
        held: The inputs that keep each value exactly until the next, with no noise.
        spare: Like `known`, but a name that turns out to have no use is passed over.
    """

    known: Mapping[str, Stated] | None = None
    per_run: PerRun = ()
    steady: Steady = None
    doses: Mapping[str, str] | None = None
    start_time: ByRun | None = None
    held: tuple[str, ...] = ()
    spare: Mapping[str, Stated] = {}

    def start_times(self, count: int) -> list[float]:
        """NaN for each run that was given none."""
        given = [None] * count if self.start_time is None else self.start_time
        return numbers_by_run(given, "start_time", count)


class Arrangement(NamedTuple):
    """The runs, ready for a fit. A *label* is `k` if all runs share it, and else such as `k[1]`.

    Attributes:
        named: The model's dynamics with every new name among the parameters, to check options by.
        given: For each name that is stated, its entry in each run.
        names: The labels of the unknowns.
        known, formulas: The numbers and the texts that were stated, by label.
        groups: For some names, what their label holds in each run.
        columns: The names whose values came from the data.
        amounts: For each state that gets doses, the column of those.
        unsettled: `(runs, slots)`: the starts that only say where the way to a steady state begins.
    """

    field: Dynamics
    named: Dynamics
    recordings: list[Recording]
    given: dict[str, list[_Entry]]
    names: tuple[str, ...]
    known: dict[str, float]
    formulas: dict[str, str]
    groups: dict[str, list[str]]
    columns: tuple[str, ...]
    amounts: dict[str, str]
    steady: list[dict[str, float] | None]
    unsettled: np.ndarray
    unknowns: Unknowns


def number(value: object, name: str) -> float:
    real = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not real or not math.isfinite(found := float(np.asarray(value))):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    return found


def checked_range(ends: Ends | Sequence[str], what: str) -> Range:
    try:
        pairs = zip(ends, (-math.inf, math.inf), strict=True)
        low, high = (endless if end is None else float(end) for end, endless in pairs)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low <= high or low == math.inf or high == -math.inf:
        raise ValueError(
            f"{what} must be (low, high) in that order, with None for no end, not {ends!r}."
        )
    return low, high


def by_run(value: Stated, name: str, count: int) -> list[object]:
    values = np.asarray(value, object)
    if values.ndim and len(values) != count:
        raise ValueError(f"Give {name} one number, or one for each of the {count} run(s).")
    return list(values) if values.ndim else [value if value is not None else math.nan] * count


def numbers_by_run(value: ByRun, name: str, count: int) -> list[float]:
    return [math.nan if x is None else number(x, name) for x in by_run(value, name, count)]


def stem(label: str) -> str:
    return label.partition("[")[0]


def doses_of(
    model: Dynamics, doses: Mapping[str, str] | None, columns: Collection[str]
) -> dict[int, tuple[str, Expression]]:
    """For each entry of the state that gets any, the column of amounts and what is added."""
    if not isinstance(doses or {}, Mapping):
        raise TypeError("doses must be a dict by state, such as {'gut': 'AMT'}.")
    found = {}
    for state, text in (doses or {}).items():
        if state not in model.states:
            raise ValueError(f"doses names {state!r}, but the states are {few(model.states)}.")
        added, taken = expression_in(model, str(text)), (*model.states, *model.parameters)
        if not (amounts := [n for n in names_of([added]) if n in columns and n not in taken]):
            raise ValueError(f"{text!r} names no column of doses; the data hold {few(columns)}.")
        if amounts[0] in (*model.inputs, *model.sensors):
            raise ValueError(f"{amounts[0]} holds doses, so it cannot be an input or a sensor too.")
        found[model.states.index(state)] = amounts[0], added
    return found


def arranged(
    model: Dynamics,
    runs: Sequence[Table] | Sequence[Recording],
    conditions: Conditions,
    deviations: Sequence[Expression] = (),
    together: Collection[str] = (),
    anchored: bool = True,
) -> Arrangement:
    """A `Recording` is taken as it is. The unknowns that are `together` are not solved run by run.

    Unless they are `anchored`, the starts are left to the samples, and have no names.
    """
    tables = [run for run in runs if isinstance(run, Table)]
    recordings = [run for run in runs if isinstance(run, Recording)]
    count = len(tables) + sum(len(recording.stretches) for recording in recordings)
    columns = dict.fromkeys(name for table in tables for name in table.columns)
    doses = doses_of(model, conditions.doses, columns)
    amounts = {model.states[entry]: column for entry, (column, _) in doses.items()}
    own = {model.axis, *model.states, *model.inputs, *model.forcings, *amounts.values()}
    own |= {recall.name for recall in model.recalls}
    by_row = [
        n for n in names_of(deviations) if n in columns and n not in (*own, *model.parameters)
    ]
    wanted = names_of([*(added for _, added in doses.values()), *deviations])
    named, given, texts, constants = _entries(
        model, conditions, tables, count, wanted, own | set(by_row)
    )

    steady, held = _steady(model, conditions.steady, count), [*conditions.held, *by_row]
    starts = conditions.start_times(count)
    finite = np.concatenate([starts, *(table.times for table in tables)])
    span = float(np.ptp(finite[np.isfinite(finite)].tolist() or [0.0])) or 1.0
    for table, first, inputs in zip(tables, starts, steady, strict=False):
        recordings.append(scheduled(table, model, first, inputs, amounts.values(), held, span))

    formulas, selectors = _formulas(given, named.parameters)
    kept = {
        name: max(int(each.series[store_cue(name)].max()) for each in recordings) or 1
        for name, _, _ in model.recalls
    }
    settles = any(x is not None for x in steady) or any(np.isinf(x.times).any() for x in tables)
    cues = list(dict.fromkeys([*amounts.values(), *held]))
    field = extended(model, formulas, doses, deviations, kept, cues, settles)

    per_run = [conditions.per_run] if isinstance(conditions.per_run, str) else conditions.per_run
    listed = per_run if isinstance(per_run, Mapping) else dict.fromkeys(per_run)
    grouped = named.by_name(listed, "per_run")
    groups = {n: _groups(x, n, tables, count) for n, x in grouped.items() if x is not None}
    apart = {*model.starts, *grouped, *(n for n, x in given.items() if len(set(map(str, x))) > 1)}

    def label(name: str, run: int) -> str:
        if name in groups and given.get(name, [math.nan] * count)[run] is math.nan:
            return f"{name}[{groups[name][run]}]"
        return f"{name}[{run}]" if count > 1 and name in apart else name

    slots = (*field.starts, *field.parameters)
    uses: dict[str, list[tuple[int, int]]] = {}
    fixed, unsettled = np.zeros((count, len(slots))), np.zeros((count, len(slots)), bool)
    known: dict[str, float] = {}
    for name in (*field.parameters, *model.starts) if anchored else field.parameters:
        slot, entries = slots.index(name), selectors.get(name) or given.get(name)
        for run, entry in enumerate(entries or [math.nan] * count):
            source = name
            if isinstance(entry, Name) and _is_alias(entry, given, named.parameters):
                source, entry = entry.name, given.get(entry.name, [math.nan] * count)[run]
            if not isinstance(entry, float):
                continue
            if not math.isnan(entry):
                fixed[run, slot] = entry
                known |= {} if name in selectors else {label(source, run): entry}
            elif source in model.starts and steady[run] is not None:
                unsettled[run, slot] = True
            else:
                uses.setdefault(label(source, run), []).append((run, slot))
    names, unknowns = _unknowns(uses, fixed, together)
    stated = {label(name, run): text for (name, run), text in texts.items()}
    return Arrangement(
        *(field, named, recordings, given, names, known, stated, groups, constants, amounts),
        *(steady, unsettled, unknowns._replace(anchored=anchored)),
    )


def _entries(
    model: Dynamics,
    conditions: Conditions,
    tables: Sequence[Table],
    count: int,
    wanted: Sequence[str],
    own: Collection[str],
) -> tuple[Dynamics, dict[str, list[_Entry]], dict[tuple[str, int], str], tuple[str, ...]]:
    """`named` and `given`, the texts by name and run, and the `columns`, as in `Arrangement`."""
    known = conditions.known if isinstance(conditions.known, Mapping) else {}
    stated = {**conditions.spare, **known}
    stated = {str(name).replace(" ", ""): value for name, value in stated.items()}
    given, texts, columns = dict[str, list[_Entry]](), {}, []
    waiting, trees = list(dict.fromkeys([*model.unknowns, *wanted])), dict[str, Expression]()
    for name in waiting:
        if name in own:
            continue
        if (key := name.replace(" ", "")) in stated:
            given[name] = []
            for run, value in enumerate(by_run(stated[key], name, count)):
                if not isinstance(value, str):
                    given[name].append(math.nan if value is None else number(value, name))
                    continue
                tree = trees[value] = trees.get(value) or expression_in(model, value)
                given[name].append(number(tree.value, name) if isinstance(tree, Number) else tree)
                if not isinstance(tree, Number):
                    texts[name, run] = value
            parts = dict.fromkeys(x for x in given[name] if not isinstance(x, float))
            waiting += [new for new in names_of(parts) if new not in waiting]
        elif name not in model.unknowns and any(name in table.columns for table in tables):
            given[name] = [_constant(table, name) for table in tables]
            columns.append(name)
    new = (name for name in waiting if name not in own and name not in model.starts)
    named = changed(model, parameters=tuple(new))
    named.by_name(conditions.known, "known")
    return named, given, texts, tuple(columns)


def _constant(table: Table, name: str) -> float:
    values = np.unique(table.column(name)[~np.isnan(table.column(name))])
    if len(values) != 1:
        raise ValueError(f"The column {name} must hold one value for each run, to stand for one.")
    return float(values[0])


def _is_alias(entry: _Entry, given: Mapping[str, list[_Entry]], parameters: Sequence[str]) -> bool:
    """Whether it is only the name of a number or an unknown, which can fill the slot itself."""
    if not isinstance(entry, Name) or entry.name not in parameters:
        return False
    return all(isinstance(value, float) for value in given.get(entry.name, ()))


def _formulas(
    given: Mapping[str, list[_Entry]], parameters: Sequence[str]
) -> tuple[dict[str, Expression], dict[str, list[_Entry]]]:
    """One expression for each name that has any. Where runs differ, a known selector chooses."""
    formulas, selectors = {}, dict[str, list[_Entry]]()
    for name, entries in given.items():
        stated = (x for x in entries if not isinstance(x, float))
        options = Counter(x for x in stated if not _is_alias(x, given, parameters))
        if list(options.values()) == [len(entries)]:
            (formulas[name],) = options
        elif options:
            numbers = {option: place + 1.0 for place, option in enumerate(options)}
            formulas[name] = chosen(f"#which {name}", list(options), Name("#"))
            selectors[f"#which {name}"] = [numbers.get(x, 0.0) for x in entries]  # type: ignore[arg-type]
    return formulas, selectors


def _steady(model: Dynamics, steady: Steady, count: int) -> list[dict[str, float] | None]:
    runs = steady if isinstance(steady, list | tuple) else [steady] * count
    if len(runs) != count or not all(x is None or isinstance(x, Mapping) for x in runs):
        raise ValueError(
            "steady is a dict of inputs, as {'u': 0}, or has one or None for each run."
        )
    if stray := [name for inputs in runs for name in inputs or () if name not in model.inputs]:
        raise ValueError(f"steady names {stray[0]!r}, which is not among the model's inputs.")
    return [{n: number(x[n], n) for n in x} if isinstance(x, Mapping) else None for x in runs]


def _groups(
    given: str | Sequence[object], name: str, tables: Sequence[Table], count: int
) -> list[str]:
    if isinstance(given, str):
        return [f"{_constant(table, given):.15g}" for table in tables]
    if len(given) != count:
        raise ValueError(f"per_run must give {name} a group for each of the {count} run(s).")
    return list(map(str, given))


def _unknowns(
    uses: Mapping[str, list[tuple[int, int]]], fixed: np.ndarray, together: Collection[str]
) -> tuple[tuple[str, ...], Unknowns]:
    alone = [len({run for run, _ in x}) == 1 and stem(n) not in together for n, x in uses.items()]
    last = Unknowns.solved_by_run(np.array(alone, bool))
    names = tuple(np.array(list(uses))[np.argsort(last, kind="stable")].tolist())
    places = np.full(fixed.shape, -1)
    for place, name in enumerate(names):
        places[tuple(np.transpose(uses[name]))] = place
    limits = np.tile([-np.inf, np.inf], (len(names), 1))
    return names, Unknowns.of(places, fixed, limits, int(np.sum(~last)))
