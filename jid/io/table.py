"""A table with named columns, as a `Series` for each run."""

import re

import numpy as np
import pandas as pd

from jid.io.cells import EXACT
from jid.io.clock import advances, time_column, times_in, with_words_joined
from jid.io.grouping import Grouping, grouping_of, runs_in, subjects_in
from jid.io.names import INDEX, TIME_NAMES, matching, short_names
from jid.io.options import ReadOptions
from jid.io.series import Series
from jid.runtime.messages import few

_OWN_CLOCK = re.compile(r"(t|(?i:time|x_value))(\d+|_\w+)?")
_COUNTER = re.compile(
    r"(?i)(rec|record|sample|scan|row|line|point|frame|obs|seq|sequence|data_?point)?_?"
    r"(no|nr|num|number|id|idx|index|counter|i)?"
)
# Spectral solvers leave an imaginary part below this share of the real one.
_NEGLIGIBLE = 1e-4


def series_of(table: pd.DataFrame, options: ReadOptions) -> list[Series]:
    """The name of the table's index says what it counts, and `attrs` may hold the file's step."""
    step = options.dt or table.attrs.get("step")
    table, headers = _typed(table, options)
    table = with_words_joined(table)
    # The clocks of several channels are named alike: beside a time, t may be a temperature.
    stems = {k: match[1] for k, name in enumerate(table) if (match := _OWN_CLOCK.fullmatch(name))}
    starts = [k for k in stems if stems[k].lower() == stems.get(0, "").lower()]
    starts = [k for k in starts if advances(table.iloc[:, k])]
    chosen = options.time or options.dt or options.run or options.names or options.values
    if not chosen and starts[1:] and min(np.diff([-2, *starts, len(headers)])) > 1 > starts[0]:
        runs = runs_in(table, ["run"] if "run" in table else [])
        own = list(table.columns[starts])
        return [_series(_on_own_clocks(rows, own, options), label) for label, rows in runs.items()]

    def column(wanted: str) -> str:
        found = matching(wanted, list(headers)) or matching(wanted, list(headers.values()))
        if found is None:
            raise ValueError(f"There is no column {wanted!r}; there are {few(headers)}.")
        return found if found in headers else next(n for n in headers if headers[n] == found)

    time = column(options.time) if options.time else time_column(table, headers, step)
    times, clocks = None, [time]
    if time and not options.dt:
        times, clocks = times_in(table, time, headers, options)
    elif not options.dt and (table.iloc[:, 0] == np.arange(len(table))).all():
        clocks = [table.columns[0]]
    names, values = (name and column(name) for name in (options.names, options.values))
    given = Grouping([column(name) for name in options.run_columns], names, values)
    subjects = []
    if options.any_order and times is not None:
        subjects = subjects_in(table, times, clocks != [time] or table[time].dtype.kind != "f")
    table = table.drop(columns=clocks, errors="ignore")
    table = table.astype(dict.fromkeys(table.select_dtypes("integer"), float))
    free = [n for n in table.select_dtypes("floating") if n not in (*given.keys, names, values)]
    if any(headers.values()) and len(free) > 1:
        counters = {n for n in free if _keeps_count(table[n], headers[n], times)}
        table = table.drop(columns=list(counters - {*subjects}))
    keys, names, values = grouping_of(table, times, given, subjects)
    words = table[[n for n in table if n in keys or table[n].dtype.kind == "O"]]
    variables = table[names].dropna().unique() if names else ()
    found = []
    for label, rows in runs_in(table, keys).items():
        cells = {name: each.dropna().unique() for name, each in words.loc[rows.index].items()}
        traits = {n: each[0] if len(each) == 1 else None for n, each in cells.items() if len(each)}
        counted = pd.Series(np.arange(len(rows), dtype=float), rows.index)
        clock = counted * step if times is None else times[rows.index]
        if names:
            channels = dict(iter(rows[values].groupby(rows[names], observed=True)))
            parts = (channels.get(name, rows[values][:0]).to_frame(name) for name in variables)
            rows = _side_by_side([_by_time(clock[part.index], part) for part in parts])
        else:
            if not keys:
                _require_one_run(clock, rows, options.any_order)
            rows = _by_time(clock, rows)
        if not any(headers.values()):
            rows.columns = [f"x{k + 1}" for k in range(rows.shape[1])]
        found.append(_series(rows, label)._replace(traits=traits))
    return found


def real_parts(name: str, array: np.ndarray) -> dict[str, np.ndarray]:
    """A complex array is two variables, unless its imaginary part is only a solver's error."""
    if array.dtype.kind != "c":
        return {name: array}
    real, imaginary = (np.fmax.reduce(np.abs(p), None, initial=0) for p in (array.real, array.imag))
    if imaginary <= _NEGLIGIBLE * real:
        return {name: array.real}
    return {f"{name}_re": array.real, f"{name}_im": array.imag}


def _typed(table: pd.DataFrame, options: ReadOptions) -> tuple[pd.DataFrame, dict[str, str]]:
    """Floats, times and text under short names, and each name's header, which may be empty."""
    labelled = any(isinstance(header, str) for header in table.columns)
    given = [str(header) if labelled else "" for header in table.columns]
    columns, headers = dict[str, object](), dict[str, str]()
    for name, header, (_, cells) in zip(short_names(given), given, table.items(), strict=True):
        if isinstance(cells.dtype, pd.ArrowDtype):
            plain = cells.array.__arrow_array__().to_pandas(integer_object_nulls=True)
            cells = plain.set_axis(table.index)
        kind = pd.api.types.infer_dtype(cells)
        if kind == "integer" and cells.count() and abs(cells.dropna().iloc[-1]) > EXACT:
            parts = {name: cells.astype("Int64")}
        elif kind in ("boolean", "integer", "decimal", "floating", "mixed-integer-float"):
            narrow = getattr(cells.dtype, "numpy_dtype", cells.dtype)
            parts = {name: cells.mask(cells.isna()).astype(narrow if narrow.kind == "f" else float)}
        elif kind == "complex":
            parts = real_parts(name, cells.to_numpy())
        else:
            lists = kind == "mixed" and not cells.map(pd.api.types.is_scalar).all()
            parts = {} if lists else {name: cells}
        columns |= parts
        headers |= dict.fromkeys(parts, header)
    if not columns or table.empty:
        raise ValueError("The table is empty.")
    table = pd.DataFrame(columns, table.index)
    infinite = np.isinf(table.select_dtypes("floating"))
    for name in infinite.columns[infinite.any()]:
        # Where runs are read row by row, that time is a steady state's.
        is_time = options.time in (name, headers[name]) or any(
            x.fullmatch(name) for x in TIME_NAMES[:-1]
        )
        if options.any_order and is_time and table[name].min() > -np.inf:
            continue
        where = f"{table.index.name} {infinite[name].idxmax()}"
        raise ValueError(f"{where}, column {name!r} is infinite.")
    return table, headers


def _keeps_count(column: pd.Series, header: str, times: pd.Series | None) -> bool:
    """Whether both its name and its values show a column to count the rows or the time."""
    if INDEX.fullmatch(header):
        return not (column % 1 != 0).any()
    if header == "#" or _COUNTER.fullmatch(column.name):
        moving = column.is_unique or (times is not None and times.diff() != 0)
        return ((column.diff().abs() == 1) & moving).mean() > 0.8
    if times is None or not any(pattern.fullmatch(column.name) for pattern in TIME_NAMES):
        return False
    paces = (column.diff() / times.diff()).replace([np.inf, -np.inf], np.nan).dropna()
    return (
        len(paces) > 1
        and paces.median() > 0
        and (abs(paces / paces.median() - 1) < 0.2).mean() > 0.8
    )


def _on_own_clocks(table: pd.DataFrame, clocks: list[str], options: ReadOptions) -> pd.DataFrame:
    """As in `time, x, time, y`: each time column serves the columns up to the next."""
    starts = [table.columns.get_loc(name) for name in clocks]
    if any(table.iloc[:, start].dtype.kind != "f" for start in starts):
        raise ValueError("There are several columns of timestamps: choose one with --time.")
    parts = []
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        times, rows = table.iloc[:, start], table.iloc[:, start + 1 : end]
        _require_one_run(times, rows, options.any_order)
        parts.append(_by_time(times, rows))
    return _side_by_side(parts)


def _direction(times: pd.Series) -> int:
    return -1 if np.sign(times.diff()).sum() < 0 else 1


def _require_one_run(times: pd.Series, rows: pd.DataFrame, any_order: bool) -> None:
    """In `any_order` the time may go back, but not just where a setting such as a dose changes."""
    times = times.dropna()
    back = times.diff() * _direction(times) < 0
    if not back.any():
        return
    changes = rows.loc[times.index].select_dtypes("floating").ffill().diff().abs() > 0
    if not any_order or (changes.any() & ~changes[~back].any()).any():
        row = back.idxmax()
        raise ValueError(
            f"{times.index.name} {row}: the time goes back to {times[row]:g}. If the table holds "
            "several runs, name their column with --run; if these times are dates, give "
            "--time-format; else sort the rows."
        )


def _by_time(times: pd.Series, rows: pd.DataFrame) -> pd.DataFrame:
    """The numbers, sorted stably by an index of the times. Rows newest first are turned round."""
    values, timed = rows.select_dtypes("floating"), times.notna()
    if not values.shape[1]:
        raise ValueError("The table has no column of numbers besides the time.")
    if (untimed := ~timed & values.notna().any(axis=1)).any():
        raise ValueError(f"{times.index.name} {untimed.idxmax()} has values but no time.")
    way = _direction(times[timed])
    return values[timed].set_axis(times[timed].to_numpy()).iloc[::way].sort_index(kind="stable")


def _side_by_side(parts: list[pd.DataFrame]) -> pd.DataFrame:
    """Each part's first reading at a time shares a row, and so on."""
    numbered = [part.set_index(part.groupby(level=0).cumcount(), append=True) for part in parts]
    return pd.concat(numbered, axis=1).sort_index().droplevel(1)


def _series(rows: pd.DataFrame, label: str) -> Series:
    names = short_names([str(name).removesuffix(".0") for name in rows], ["t"])
    columns = (values.to_numpy() for _, values in rows.items())
    return Series(rows.index.to_numpy(), dict(zip(names, columns, strict=True)), label)
