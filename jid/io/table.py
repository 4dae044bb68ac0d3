"""A table with named columns, as a `Series` for each run."""

import itertools
import re

import numpy as np
import pandas as pd

from jid.io.clock import advances, time_column, times_in
from jid.io.columns import Columns, known, median, splits
from jid.io.dates import direction
from jid.io.grouping import Grouping, grouping_of, runs_in, subjects_in
from jid.io.names import INDEX, TIME_NAMES, names_time, short_names
from jid.io.options import ReadOptions
from jid.io.series import Series

_OWN_CLOCK = re.compile(r"(t|(?i:time|x_value))(\d+|_\w+)?")
_COUNTER = re.compile(
    r"(?i)(rec|record|sample|scan|row|line|point|frame|obs|seq|sequence|data_?point)?_?"
    r"(no|nr|num|number|id|idx|index|counter|i)?"
)
# Times that never fall, and the columns of readings at them.
Readings = tuple[np.ndarray, list[np.ndarray]]


# Times may repeat or be infinite, and then the ratios of their steps are not known.
@np.errstate(divide="ignore", invalid="ignore")
def series_of(frame: pd.DataFrame, options: ReadOptions) -> list[Series]:
    """The name of the frame's index says what it counts, and `attrs` may hold the file's step."""
    table, step = Columns(frame), options.dt or frame.attrs.get("step")
    _require_finite(table, options)
    chosen = options.time or options.dt or options.run or options.names or options.values
    if not chosen and (runs := _on_own_clocks(table, options)):
        return runs
    time = table.named(options.time) if options.time else time_column(table, step, options)
    times, clocks, first = None, [time], next(iter(table.headers))
    if time and not options.dt:
        times, clocks = times_in(table, time, options)
    elif not options.dt and (table[first] == np.arange(len(frame))).all():
        clocks = [first]
    names, values = (name and table.named(name) for name in (options.names, options.values))
    given = Grouping([table.named(name) for name in options.run_columns], names, values)
    subjects = []
    if options.any_order and times is not None:
        stamped = clocks != [time] or time in (*table.others, *table.counts)
        subjects = subjects_in(table, times, stamped)
    table.drop(clocks)
    free = [name for name in table.numbers if name not in (*given.keys, names, values)]
    if table.labelled and len(free) > 1:
        table.drop(n for n in free if n not in subjects and _keeps_count(table, n, times))
    keys, names, values = grouping_of(table, times, given, subjects)
    words = [*keys, *(name for name, cells in table.others.items() if cells.dtype.kind == "O")]
    found, headers = [], [name for name in table.numbers if name not in keys]
    codes, variables = pd.factorize(table[names]) if names else ((), headers)
    shown = [str(x).removesuffix(".0") if table.labelled else "" for x in variables]
    for label, rows in runs_in(table, keys).items():
        clock = step * np.arange(len(rows), dtype=float) if times is None else times[rows]
        if names and values:
            channels = (codes[rows] == code for code in range(len(variables)))
            run = _side_by_side([_by_time(table, rows[x], clock[x], [values]) for x in channels])
        else:
            if not keys:
                _require_one_run(table, rows, clock, headers, options.any_order)
            run = _by_time(table, rows, clock, headers)
        cells = {name: table[name].iloc[rows].dropna().unique() for name in words}
        traits = {n: each[0] if len(each) == 1 else None for n, each in cells.items() if len(each)}
        found.append(_series(run, shown, label)._replace(traits=traits))
    return found


def _require_finite(table: Columns, options: ReadOptions) -> None:
    for name, values in table.numbers.items():
        # Where runs are read row by row, an infinite time is a steady state's.
        timed = options.time in (name, table.headers[name]) or names_time(name, len(TIME_NAMES) - 1)
        infinite = np.isneginf(values) if options.any_order and timed else np.isinf(values)
        if infinite.any():
            raise ValueError(f"{table.place(infinite.argmax())}, column {name!r} is infinite.")


def _keeps_count(table: Columns, name: str, times: np.ndarray | None) -> bool:
    """Whether both its name and its values show a column to count the rows or the time."""
    values, header = table.numbers[name], table.headers[name]
    if INDEX.fullmatch(header):
        return not splits(values) and not np.isnan(values).any()
    if header == "#" or _COUNTER.fullmatch(name):
        moving = table[name].is_unique or (times is not None and np.diff(times) != 0)
        return ((abs(np.diff(values)) == 1) & moving).sum() > 0.8 * len(values)
    if times is None or not names_time(name):
        return False
    paces = np.diff(values) / np.diff(times)
    usual = median(paces := paces[np.isfinite(paces)])
    return len(paces) > 1 and usual > 0 and (abs(paces / usual - 1) < 0.2).mean() > 0.8


def _on_own_clocks(table: Columns, options: ReadOptions) -> list[Series]:
    """As in `time, x, time, y`, where each time column serves the columns up to the next."""
    names = list(table.headers)
    # The clocks of several channels are named alike: beside a time, t may be a temperature.
    stems = [match[1].lower() if match else "" for match in map(_OWN_CLOCK.fullmatch, names)]
    starts = [k for k, stem in enumerate(stems) if stems[0] == stem != ""]
    starts = [k for k in starts if starts[1:] and advances(table, names[k])]
    spans = list(itertools.pairwise([*starts, len(names)]))
    if len(spans) < 2 or starts[0] or any(end - start < 2 for start, end in spans):
        return []
    if any(names[start] in (*table.others, *table.counts) for start in starts):
        raise ValueError("There are several columns of timestamps: choose one with --time.")
    numbers = table.numbers.keys() - {"run"}
    served = {names[k]: [n for n in names[k + 1 : end] if n in numbers] for k, end in spans}
    found = []
    for label, rows in runs_in(table, ["run"] if "run" in names else []).items():
        for clock, columns in served.items():
            _require_one_run(table, rows, table.numbers[clock][rows], columns, options.any_order)
        parts = [_by_time(table, rows, table.numbers[t][rows], served[t]) for t in served]
        found.append(_series(_side_by_side(parts), [*itertools.chain(*served.values())], label))
    return found


def _require_one_run(
    table: Columns, rows: np.ndarray, times: np.ndarray, names: list[str], any_order: bool
) -> None:
    """In `any_order` the time may go back, but not just where a setting such as a dose changes."""
    rows, times = rows[~np.isnan(times)], known(times)
    back = np.diff(times) * direction(times) < 0
    if not back.any():
        return
    changes = (abs(np.diff(table[name].iloc[rows].ffill())) > 0 for name in names)
    if not any_order or any(each.any() and not each[~back].any() for each in changes):
        place = back.argmax() + 1
        raise ValueError(
            f"{table.place(rows[place])}: the time goes back to {times[place]:g}. If the table "
            "holds several runs, name their column with --run; if these are dates, or "
            "minutes and seconds, give --time-format; else sort the rows."
        )


def _by_time(table: Columns, rows: np.ndarray, times: np.ndarray, names: list[str]) -> Readings:
    """Sorted stably. Rows that come newest first are turned round."""
    columns, timed = [table.numbers[n] for n in names if n in table.numbers], ~np.isnan(times)
    if not columns:
        raise ValueError("The table has no column of numbers besides the time.")
    for row in rows[~timed][~np.isnan([values[rows[~timed]] for values in columns]).all(axis=0)]:
        raise ValueError(f"{table.place(row)} has values but no time.")
    order = np.flatnonzero(timed)[:: direction(times[timed])]
    order = order[np.argsort(times[order], kind="stable")]
    return times[order], [values[rows[order]] for values in columns]


def _side_by_side(parts: list[Readings]) -> Readings:
    """Each part's first reading at a time shares a row, and so on."""
    turns = [(times, np.arange(len(times)) - np.searchsorted(times, times)) for times, _ in parts]
    frames = [pd.DataFrame(np.transpose(x[1]), list(n)) for x, n in zip(parts, turns, strict=True)]
    whole = pd.concat(frames, axis=1).sort_index().droplevel(1)
    return whole.index.to_numpy(), [values.to_numpy() for _, values in whole.items()]


def _series(readings: Readings, headers: list[str], label: str) -> Series:
    names = short_names(headers, ["t"])
    return Series(readings[0], dict(zip(names, readings[1], strict=True)), label)
