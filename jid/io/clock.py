"""Which columns of a table tell the time, and what time they tell."""

import itertools
import re
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from jid.io.digits import DAY, SECONDS, carried, days_of, fits, of_digits
from jid.io.names import INDEX, TIME_NAMES
from jid.io.options import ReadOptions
from jid.io.timestamps import elapsed, holds_times
from jid.runtime.messages import few
from jid.samples.line import MIN_SAMPLES

_TEMPERATURE = re.compile(r"[°℃]|[(\[](deg)? ?[CKF][)\]]")
_DATE_OR_CLOCK = re.compile("date|datum|time|zeit|yyyymmdd|hhmm(ss)?", re.I)
# The names of a date's parts. Of two columns called mm, the first is the month.
_PARTS = {
    **{"year": "year|yr|yy|yyyy|jahr", "quarter": "quarter|qtr", "month": "month|mon?|mm|monat"},
    **{"week": "week|wk", "day": "day|dy|dd|tag", "ordinal": "doy|day_?of_?year|j?day|julian_?day"},
    **{"hour": "hour|hr|hh|stunde", "minute": "minute|min?|mn|mm(_2)?", "second": "second|sec|ss"},
    "millisecond": "ms|msec|millis|millitm|milliseconds?",
}
_MONTHS = {
    **{"jan": 1, "feb": 2, "mar": 3, "apr": 4, "may": 5, "jun": 6},
    **{"jul": 7, "aug": 8, "sep": 9, "oct": 10, "nov": 11, "dec": 12},
}
_CALENDARS = ("month day", "ordinal", "week", "month", "quarter")


def with_words_joined(table: pd.DataFrame) -> pd.DataFrame:
    """A month's name becomes its number, and a column of AM and PM joins the clock before it."""
    for before, name in itertools.pairwise(["", *table]):
        if table[name].dtype.kind != "O" or table[name].nunique() > 12 or not table[name].count():
            continue
        words = table[name].dropna().astype(str)
        months = words.str[:3].str.lower().map(_MONTHS)
        if (
            re.fullmatch(_PARTS["month"], name, re.I)
            and (months.notna() & words.str.isalpha()).all()
        ):
            table = table.assign(**{name: months.astype(float)})
        elif before in table and {*words.str.upper()} <= {"AM", "PM"}:
            clocks = table[before].astype(str)
            if clocks.str.contains(r"\d:\d\d$").any():
                table = table.assign(**{before: clocks + " " + words}).drop(columns=name)
    return table


def advances(column: pd.Series) -> bool:
    """A constant day is no clock. A real one may still have flaws."""
    if column.dtype.kind not in "fi":
        return holds_times(column)
    signs = np.sign(column.dropna().diff().dropna())
    return abs(signs.sum()) > 0.8 * np.abs(signs).sum() > 0.1 * len(signs)


def _is_even(steps: pd.Series) -> bool:
    """But for where a run starts again."""
    rising = steps[steps >= 0]
    return len(rising) > 0.8 * len(steps) and 0 < rising.max() < 1.01 * rising.min()


def time_column(table: pd.DataFrame, headers: Mapping[str, str], step: float | None) -> str:
    """With a `step` between the rows there need be none, and then the name is empty."""
    names = [n for n in sorted(table, reverse=True) if not _TEMPERATURE.search(headers[n])]
    ranks = [[n for n in names if pattern.fullmatch(n)] for pattern in TIME_NAMES]
    steps = {n: cells.diff().dropna() for n, cells in table.select_dtypes("floating").items()}
    # A word within a longer name is a weaker sign, and T is more often a temperature.
    vague = [n for n in ranks.pop() if n not in steps or steps[n].mean() > 0]
    even = [n for n, step in steps.items() if _is_even(step)]
    capital = [n for n in names if n == "T" and (even == [n] or re.search(r"\bm?s\b", headers[n]))]
    first, sure = table.columns[0], [name for rank in ranks for name in rank]
    guesses = [*sure, *vague, *capital, *(name for name in table if holds_times(table[name]))]
    if not headers[first] and first in steps:
        # A first column with no name is the time, unless it numbers the rows of named ones.
        numbering = any(headers.values()) and (steps[first] == 1).all()
        if np.isclose(steps[first].median(), step, 0.01, 0) if step else not numbering:
            guesses.append(first)
    found = [name for name in guesses if advances(table[name]) or (name == "t" and step)]
    # A t that is less even than a column beside it may be a temperature as well.
    odd = found[:1] == ["t"] and "t" in steps and steps["t"].std() > abs(steps["t"].mean()) / 4
    if odd and {*even} & {*sure} and not step:
        found = [name for name in found if name in even]
    elif odd and steps["t"].mean() < 0 and any(not INDEX.fullmatch(headers[n]) for n in even):
        found, sure, vague = found[:1] if step else [], [], []
    if step:
        return next(iter(found), "")
    # In a table of several runs the time need not run one way, nor need a part of a date.
    short, parts = len(table) < MIN_SAMPLES, list(_parts(table).values())
    found = found or [
        name
        for name in sure or vague
        if table[name].nunique() > 1 or short or (table[name] == np.inf).all()
    ]
    found = found or (parts if len(parts) > 2 else [])
    if not found or (found[0] not in sure and len({*found} & {*vague}) > 1):
        raise ValueError(
            f"No column is plainly the time. Name one of {few(table)} with --time, "
            "or give the step with --dt."
        )
    return found[0]


def times_in(
    table: pd.DataFrame, name: str, headers: Mapping[str, str], options: ReadOptions
) -> tuple[pd.Series, list[str]]:
    """The time of each row, and the columns that give it."""
    column, parts = table[name], _parts(table)
    others = [
        other
        for other, cells in table.drop(columns=name).items()
        if holds_times(cells) or (cells.dtype.kind == "f" and _DATE_OR_CLOCK.fullmatch(other))
    ]
    dated = bool({"day", "ordinal"} & {*parts}) or any(
        ":" not in str(table[other].dropna().iloc[:1].tolist()) for other in others
    )

    def decoded(other: str) -> pd.Series | None:
        cells, layout = table[other], options.time_format if other == name else None
        if cells.dtype.kind in "fi":
            return of_digits(cells.astype(float), headers[other] or other, layout)
        if not (holds_times(cells) or layout):
            raise ValueError(
                f"The column {other!r} holds neither numbers nor times that jid knows: give their "
                "layout, as in --time-format '%d.%m.%Y %H:%M'."
            )
        return elapsed(cells, headers[other], layout, options.day_first, dated or other != name)

    def stamps() -> Iterator[tuple[pd.Series, str]]:
        for other in others:
            if (seconds := decoded(other)) is not None:
                yield seconds, other

    own = decoded(name)
    if own is None and (options.time or options.time_format or name not in parts.values()):
        return _plain(column), [name]
    # A time is a sum: whole days, a clock within the day, and whatever finer parts those lack.
    times, used = (0.0 * column, []) if own is None else (own, [name])
    if own is None or (own.max() < DAY and (own % DAY).any()):
        dates = ((seconds, [other]) for seconds, other in stamps() if not (seconds % DAY).any())
        date, columns = next(dates, None) or _calendar(table, parts)
        times, used = times + date, [*columns, *used]
    if used and not (times % DAY).any():
        clocks = (pair for pair in stamps() if pair[0].max() < DAY and (pair[0] % DAY).any())
        if clock := next(clocks, None):
            times, used = times + clock[0], [*used, clock[1]]
    for larger, part in itertools.pairwise(["day", *SECONDS]):
        if part not in parts or (times % SECONDS.get(larger, DAY)).any():
            continue
        # Beside a clock, a name as short as ms is a reading's, unless the times repeat without it.
        refines = (times % DAY).any() and (len(parts[part]) > 3 or (times.diff() == 0).any())
        if part == "hour" or not used or parts.get(larger) in used or refines:
            times, used = times + SECONDS[part] * table[parts[part]], [*used, parts[part]]
    if own is None and (name not in used or len(used) < 2 or table[used[0]].is_unique):
        return _plain(column), [name]
    if len(unread := table.loc[times.isna() & column.notna(), used]):
        cells = " ".join(str(cell).removesuffix(".0") for cell in unread.iloc[0])
        raise ValueError(
            f"{table.index.name} {unread.index[0]}: cannot read the time {cells[:40]!r}. Correct "
            "it, or give the layout of the times with --time-format."
        )
    times = carried(times)
    return (times - times.min()).round(9), used


def _plain(column: pd.Series) -> pd.Series:
    """Counts that a float would round, such as nanoseconds since 1970, start from the first."""
    return (column - column.min()).astype(float) if column.dtype.kind == "i" else column


def _parts(table: pd.DataFrame) -> dict[str, str]:
    """The column for each part of a date that has one."""
    numbers, found = list(table.select_dtypes("floating")), dict[str, str]()
    if "max" in map(str.lower, numbers):
        numbers = [name for name in numbers if name.lower() != "min"]
    for part, pattern in _PARTS.items():
        for name in numbers:
            # Without a month, a day is one of a count. Without a year, mm is the minute.
            counted = part == "ordinal" and "year" not in found
            wanted = {"day": "month" in found, "month": "year" in found or name != "mm"}
            if wanted.get(part, True) and re.fullmatch(pattern, name, re.I):
                values = table[name] + counted
                if name not in found.values() and fits(part, values, counted):
                    found.setdefault(part, name)
    return found


def _calendar(table: pd.DataFrame, parts: Mapping[str, str]) -> tuple[pd.Series | float, list[str]]:
    """The seconds to each row's date, and the columns that give it."""
    for calendar in _CALENDARS if "year" in parts else ():
        if all(part in parts for part in calendar.split()):
            columns = {part: parts[part] for part in ("year", *calendar.split())}
            days = days_of({part: table[name] for part, name in columns.items()})
            return DAY * days, list(columns.values())
    if "ordinal" in parts:
        return DAY * table[parts["ordinal"]], [parts["ordinal"]]
    if "day" in parts and table[parts["month"]].nunique() > 1:
        raise ValueError(
            "The dates have a month and a day but no year: add it, or choose a column with --time."
        )
    return (
        (DAY * table[parts["day"]], [parts["month"], parts["day"]]) if "day" in parts else (0, [])
    )
