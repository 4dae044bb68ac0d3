"""A table with a row for each time, as `Samples`: which column is the time, and in what order."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from jid.io import timestamps
from jid.io.grouping import runs_in
from jid.io.names import matching, short_names
from jid.samples.samples import Samples

# Names of a time column, the surest first.
_TIME_NAMES = (
    "(?-i:t)",
    "time|times|zeit|temps|tiempo|tempo|tijd",
    "(elapsed|sim|rel)_?time|t(ime)?_(s|secs?|seconds|ms|us|mins?|minutes|h|hrs?|hours|d|days)",
    "timestamps?|date_?time|date|datum|elapsed(_.*)?|yyyymm.*|hhmmss",
    "(milli|micro)?seconds?|secs?|ms|minutes?|hours?|days?|weeks?|months?|years?|(?-i:tt)",
    "(.*_|run|up)?time(_?point|step|ms)?(_.*)?|millis|micros|mins?|hrs?|ts|epoch"
    "|(?-i:.*[a-z]Time.*|Time[A-Z].*)",
)
_DATE_OR_CLOCK = re.compile("date|datum|time|zeit|yyyymmdd|hhmm(ss)?", re.I)
_TEMPERATURE = re.compile(r"[°℃]|[(\[](deg)? ?[CKF][)\]]")
# What pandas and R call the index that they save.
_INDEX = re.compile(r"|Unnamed: [\d.]+|[Ii]ndex|level_0|__index_level_0__|\.\.\.\d+")
# A step is this many times the changes next to it.
_ABRUPT = 3.0


class Roles(NamedTuple):
    """The options of `read` that say what a table's columns are for."""

    time: str | None = None
    dt: float | None = None
    day_first: bool | None = None
    run: tuple[str, ...] = ()
    names: str | None = None
    values: str | None = None


def samples_of(table: pd.DataFrame, roles: Roles) -> list[Samples]:
    """One for each run. The name of the table's index says what it counts, for messages."""
    labelled = any(isinstance(header, str) for header in table.columns)
    given = [str(header) if labelled else f"x{k + 1}" for k, header in enumerate(table.columns)]
    headers = dict(zip(short_names(given), given, strict=True))
    table = table.set_axis(list(headers), axis=1)
    kinds = {name: pd.api.types.infer_dtype(cells) for name, cells in table.items()}
    table = table.astype({n: float for n in table if kinds[n] in ("boolean", "integer", "decimal")})
    starts = [
        k
        for k, name in enumerate(table)
        if re.fullmatch(r"(t|(?i:time))(\d+|_\w+)?", name) and _advances(table[name])
    ]
    if roles == Roles() and starts[1:] and min(np.diff([-2, *starts, len(given)])) > 1 > starts[0]:
        return [_on_own_clocks(table, starts)]

    def column(wanted: str) -> str:
        found = matching(wanted, list(headers)) or matching(wanted, given)
        if found is None:
            raise ValueError(f"There is no column {wanted!r}; there are {', '.join(headers)}.")
        return found if found in headers else list(headers)[given.index(found)]

    time = column(roles.time) if roles.time else _time_column(table, headers, roles, labelled)
    times, clocks = (None, [time]) if roles.dt else _times(table, time, headers, roles.day_first)
    indices = [n for n in table.select_dtypes(float) if _INDEX.fullmatch(headers[n])]
    unused = [*clocks, *(name for name in indices if not (table[name] % 1 != 0).any())]
    chosen = [wanted and column(wanted) for wanted in (roles.names, roles.values)]
    rest = table.drop(columns=unused, errors="ignore")
    found = []
    for label, rows in runs_in(rest, times, list(map(column, roles.run)), *chosen).items():
        rows = rows.select_dtypes("floating")
        if not labelled:
            rows.columns = [f"x{k + 1}" for k in range(rows.shape[1])]
        clock = pd.Series(np.arange(len(rows)), rows.index) * roles.dt if times is None else times
        try:
            found.append(_in_order(clock[rows.index], rows))
        except ValueError as error:
            raise ValueError(f"{label}{error}") from None
    return found


def _on_own_clocks(table: pd.DataFrame, starts: list[int]) -> Samples:
    """As in `time, x, time, y`: each time column serves the columns up to the next."""
    if any(table.iloc[:, start].dtype.kind != "f" for start in starts):
        raise ValueError("There are several columns of timestamps: choose one with --time.")
    ends = zip(starts, [*starts[1:], None], strict=True)
    parts = [_in_order(table.iloc[:, a], table.iloc[:, a + 1 : b]) for a, b in ends]
    return Samples.from_channels(
        {n: (p.axes["t"], v) for p in parts for n, v in p.variables.items()}
    )


def _advances(column: pd.Series) -> bool:
    """A constant day is no clock. A real one may still have flaws."""
    if column.dtype.kind != "f":
        return timestamps.holds_times(column)
    signs = np.sign(np.diff(column.dropna()))
    return abs(signs.sum()) > 0.8 * np.abs(signs).sum() > 0.1 * len(signs)


def _time_column(table: pd.DataFrame, headers: dict[str, str], roles: Roles, named: bool) -> str:
    """With a step `dt` there need be none, and then the name is empty."""
    names = [n for n in sorted(table, reverse=True) if not _TEMPERATURE.search(headers[n])]
    ranks = [[n for n in names if re.fullmatch(pattern, n, re.I)] for pattern in _TIME_NAMES]
    steps = {n: cells.diff().dropna() for n, cells in table.select_dtypes("floating").items()}
    # A word within a longer name is a weaker sign, and T is more often a temperature.
    vague = [n for n in ranks.pop() if n not in steps or steps[n].mean() > 0]
    even = [n for n, step in steps.items() if 0 < step.max() < 1.01 * step.min()]
    capital = [n for n in names if n == "T" and (even == [n] or re.search(r"\bm?s\b", headers[n]))]
    first, sure = table.columns[0], [name for rank in ranks for name in rank]
    nameless = not named or (not headers[first] and first in steps and (steps[first] != 1).any())
    others = [name for name in table if timestamps.holds_times(table[name])]
    guesses = [*sure, *vague, *capital, *others]
    if nameless and not roles.dt:
        guesses.append(first)
    found = [name for name in guesses if _advances(table[name]) or (name == "t" and roles.dt)]
    # A t that is less even than a column beside it may be a temperature as well.
    odd = found[:1] == ["t"] and "t" in steps and steps["t"].std() > abs(steps["t"].mean()) / 4
    if odd and {*even} & {*sure} and not roles.dt:
        found = [name for name in found if name in even]
    elif odd and steps["t"].mean() < 0 and any(not _INDEX.fullmatch(headers[n]) for n in even):
        found, sure, vague = found[:1] if roles.dt else [], [], []
    # In a table of several runs, the time need not run one way.
    found = found or [n for n in sure or vague if table[n].nunique() > 1 and not roles.dt]
    doubtful = found and found[0] not in sure and len({*found} & {*vague}) > 1
    if not roles.dt and (doubtful or not found):
        raise ValueError(
            f"No column is plainly the time. Name one of {', '.join(table)} with --time, "
            "or give the step with --dt."
        )
    return next(iter(found), "")


def _times(
    table: pd.DataFrame, name: str, headers: dict[str, str], day_first: bool | None
) -> tuple[pd.Series, list[str]]:
    """The time of each row, and the columns that give it: one, or a date and a clock."""

    def decoded(name: str) -> pd.Series:
        cells = table[name]
        return timestamps.of_numbers(cells, headers[name]) if cells.dtype.kind == "f" else cells

    column = decoded(name)
    if column.dtype.kind == "f":
        return column, [name]
    if not timestamps.holds_times(column):
        raise ValueError(f"The column {name!r} holds neither numbers nor times.")
    others = [decoded(n) if _DATE_OR_CLOCK.fullmatch(n) else table[n] for n in table if n != name]
    both = [column, *filter(timestamps.holds_times, others)]
    paired = len(both) == 2 and not all(":" in str(cells.dropna().iloc[0]) for cells in both)
    paired |= len(both) == 2 and any(cells.dtype.kind in "mM" for cells in both)
    used = both if paired else [column]
    parts = [timestamps.elapsed(cells, day_first, paired, headers[cells.name]) for cells in used]
    # A date holds whole days, and the clock beside it less than one.
    dates = [part for part in parts if not (part % timestamps.DAY).any()]
    clocks = [t for t in parts if (t % timestamps.DAY).any() and t.max() < timestamps.DAY]
    times = dates[0] + clocks[0] if dates and clocks else parts[0]
    if len(unread := column[times.isna() & column.notna()]):
        where = f"{table.index.name} {unread.index[0]}"
        raise ValueError(f"{where}: cannot read the time {str(unread.iloc[0])[:40]!r}.")
    return timestamps.seconds(times), [cells.name for cells in both]


def _in_order(times: pd.Series, values: pd.DataFrame) -> Samples:
    """Rows newest first are turned round, and rows of one time become one."""
    values = values.select_dtypes("floating")

    def refuse(wrong: pd.Series, reason: str) -> None:
        if wrong.any():
            row = wrong.idxmax()
            raise ValueError(f"{times.index.name} {row}{reason.format(time=times[row])}")

    if values.empty:
        raise ValueError("The table has no column of numbers besides the time.")
    for name, column in values.items():
        refuse(np.isinf(column), f", column {name!r} is infinite.")
    timed = np.isfinite(times)
    refuse(~timed & values.notna().any(axis=1), " has values but no time.")
    way = -1 if np.sign(times[timed].diff()).sum() < 0 else 1
    times, values = times[timed].iloc[::way], values[timed].iloc[::way]
    advice = "If the table holds several runs, name their column with --run"
    refuse(times.diff() < 0, f": the time goes back to {{time:g}}. {advice}; else sort the rows.")
    if not times.is_unique:
        # Rows of one time may differ only across a step, and then the later one counts.
        groups, changes = values.groupby(times), values.ffill().diff().abs()
        clash = (groups.ffill().groupby(times).diff().abs() > 0).any(axis=1)
        around = np.fmax(changes.shift(1), changes.shift(-1))
        refuse(
            clash & ~(changes > _ABRUPT * around).any(axis=1),
            f": the time {{time:g}} comes twice with different values. {advice}; "
            "if the times were rounded, give the step with --dt.",
        )
        times, values = times.drop_duplicates(), groups.last()
    arrays = [
        column.to_numpy(getattr(column.dtype, "numpy_dtype", column.dtype), na_value=np.nan)
        for column in (times, *(values[name] for name in values))
    ]
    names = short_names(values.columns, ["t"])
    return Samples({"t": arrays[0]}, dict(zip(names, arrays[1:], strict=True)))
