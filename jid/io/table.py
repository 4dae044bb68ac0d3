"""A table with a row for each time, as `Samples`."""

import math
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from jid.io import cells, timestamps
from jid.io.names import matching, short_names
from jid.samples.samples import Samples

# Names of a time column, the surest first.
_TIME_NAMES = (
    "(?-i:t)",
    "time|times|zeit|temps|tiempo|tempo|tijd",
    "(elapsed|sim|rel)_?time|time_.*|t_(s|sec|ms|us|min|h)",
    "timestamps?|date_?time|date|datum|elapsed(_.*)?",
    "(milli|micro)?seconds?|secs?|ms|minutes?|hours?|days?|weeks?|months?|years?",
    # This is more often a temperature.
    "tt?",
)
_CLOCK_NAME = re.compile(r"(t|(?i:time))(\d+|_\w+)?")


class Clock(NamedTuple):
    """Where the times come from: the column `time`, the step `dt`, or else the likeliest column."""

    time: str | None = None
    dt: float | None = None
    day_first: bool | None = None


def samples_of(table: pd.DataFrame, clock: Clock, rows: str) -> Samples:
    """`rows` is what the table's index counts, for messages. Columns of text are left out."""
    if clock.time is not None and clock.dt is not None:
        raise ValueError("Give the time column or the step dt, not both.")
    if clock.dt is not None and not 0 < clock.dt < math.inf:
        raise ValueError(f"The step dt must be a positive number, not {clock.dt!r}.")
    labelled = all(isinstance(header, str) for header in table.columns)
    if labelled:
        table = table.loc[:, [not _is_row_number(header, own) for header, own in table.items()]]
    headers = [str(header) if labelled else f"x{k + 1}" for k, header in enumerate(table.columns)]
    table = table.set_axis(short_names(headers), axis=1)
    table = table.apply(
        lambda column: column.astype(float) if column.dtype.kind in "biu" else column
    )
    starts = [
        k for k, own in enumerate(table) if _CLOCK_NAME.fullmatch(own) and _advances(table[own])
    ]
    if (
        clock == Clock()
        and len(starts) > 1
        and starts[0] == 0
        and np.diff([*starts, len(headers)]).min() > 1
    ):
        return _on_own_clocks(table, starts, rows)
    name = _time_column(table, headers, clock, labelled)
    if name and clock.dt is None:
        times = _times(table, name, clock.day_first, rows)
    else:
        times = pd.Series(np.arange(len(table)) * float(clock.dt or 0), table.index)
    values = table.drop(columns=[name] if name else []).select_dtypes("floating")
    if values.empty:
        raise ValueError("The table has no column of numbers besides the time.")
    infinite = np.argwhere(np.isinf(values.to_numpy(float, na_value=np.nan)))
    if len(infinite):
        row, column = infinite[0]
        raise ValueError(
            f"{rows} {values.index[row]}, column {values.columns[column]!r} is infinite."
        )
    stamps, values = _in_order(times, values, rows)
    names = (
        short_names(values.columns, ["t"])
        if labelled
        else [f"x{k + 1}" for k in range(values.shape[1])]
    )
    arrays = [
        own.to_numpy(getattr(own.dtype, "numpy_dtype", own.dtype), na_value=np.nan)
        for _, own in values.items()
    ]
    return Samples({"t": stamps}, dict(zip(names, arrays, strict=True)))


def _on_own_clocks(table: pd.DataFrame, starts: list[int], rows: str) -> Samples:
    """As in `time, x, time, y`: each time column serves the columns up to the next."""
    if any(table.iloc[:, start].dtype.kind != "f" for start in starts):
        raise ValueError(
            "There are several columns of timestamps: give each as seconds, or use --time."
        )
    ends = zip(starts, [*starts[1:], None], strict=True)
    parts = [samples_of(table.iloc[:, a:b], Clock(table.columns[a]), rows) for a, b in ends]
    return Samples.from_channels(
        {n: (p.axes["t"], v) for p in parts for n, v in p.variables.items()}
    )


def _advances(column: pd.Series) -> bool:
    """A constant day is no clock. A real one may still have flaws."""
    if column.dtype.kind != "f":
        return _holds_times(column)
    signs = np.sign(np.diff(column.dropna()))
    return abs(signs.sum()) > 0.8 * np.abs(signs).sum() > 0.1 * len(signs)


def _is_row_number(header: str, column: pd.Series) -> bool:
    """pandas and R write their index under no name."""
    nameless = re.fullmatch(r"|Unnamed: \d+", header) and column.dtype.kind in "iuf"
    return bool(nameless and (np.diff(column) == 1).all())


def _holds_times(column: pd.Series) -> bool:
    present = column.dropna()
    if column.dtype.kind in "mM" or not len(present):
        return bool(len(present))
    return isinstance(present.iloc[0], str) and cells.is_time(present.iloc[0])


def _time_column(
    table: pd.DataFrame, headers: list[str], clock: Clock, labelled: bool
) -> str | None:
    names = list(table.columns)
    if clock.time is not None:
        header = matching(clock.time, headers)
        found = matching(clock.time, names) or (header and names[headers.index(header)])
        if not found:
            raise ValueError(f"There is no column {clock.time!r}; there are {', '.join(names)}.")
        return found

    guesses = [
        n
        for pattern in _TIME_NAMES
        for n in sorted(names, reverse=True)
        if re.fullmatch(pattern, n, re.I)
    ]
    guesses += [name for name in names if _holds_times(table[name])]
    guesses += names[:1] if clock.dt is None and (not labelled or not headers[0]) else []
    found = next((name for name in guesses if name == "t" or _advances(table[name])), None)
    if found is None and clock.dt is None:
        raise ValueError(
            f"No column looks like the time. Name one of {', '.join(names)} with --time, "
            "or give the step with --dt."
        )
    return found


def _times(table: pd.DataFrame, name: str, day_first: bool | None, rows: str) -> pd.Series:
    column = table[name]
    if column.dtype.kind == "f":
        if not column.between(18_000_101, 22_001_231).all() or (column % 1).any():
            return column
        dates = pd.to_datetime(column.astype(int).astype(str), format="%Y%m%d", errors="coerce")
        return (
            column
            if dates.isna().any()
            else pd.Series(timestamps.seconds(dates, None), table.index)
        )
    if not _holds_times(column):
        raise ValueError(f"The column {name!r} holds neither numbers nor times.")
    texts = [own for _, own in table.items() if own.dtype.kind not in "fmM" and _holds_times(own)]
    if len(texts) == 2 and column.dtype.kind not in "mM":
        date, time = sorted(texts, key=timestamps.is_clock)
        if timestamps.is_clock(time) and not date.str.contains(":").any():
            column = date + " " + time
    times = pd.Series(timestamps.seconds(column, day_first), table.index)
    if len(unread := column[times.isna() & column.notna()]):
        raise ValueError(f"{rows} {unread.index[0]}: cannot read the time {unread.iloc[0][:40]!r}.")
    return times


def _in_order(times: pd.Series, values: pd.DataFrame, rows: str) -> tuple[np.ndarray, pd.DataFrame]:
    """Rows newest first are turned round, and rows of one time that agree become one."""
    timeless = ~np.isfinite(times.to_numpy(float, na_value=np.nan))
    if (lost := timeless & values.notna().any(axis=1).to_numpy()).any():
        raise ValueError(f"{rows} {times.index[lost.argmax()]} has values but no time.")
    stamps, values = times.to_numpy()[~timeless], values[~timeless]
    if np.sign(np.diff(stamps)).sum() < 0:
        stamps, values = stamps[::-1], values[::-1]
    if len(back := np.flatnonzero(np.diff(stamps) < 0)):
        raise ValueError(
            f"{rows} {values.index[back[0] + 1]}: the time goes back from {stamps[back[0]]:g} to "
            f"{stamps[back[0] + 1]:g}. Sort the rows, or put each run in a file of its own."
        )
    if np.diff(stamps).all():
        return stamps, values
    groups = values.groupby(stamps)
    clash = (groups.transform("max") > values).any(axis=1).to_numpy()
    if clash.any():
        raise ValueError(
            f"{rows} {values.index[clash.argmax()]}: the time {stamps[clash.argmax()]:g} comes "
            "twice with different values. If the times were rounded, give the step with --dt."
        )
    return np.unique(stamps), groups.first()
