"""Which columns of a table tell the time, and what time they tell."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from jid.io import dates
from jid.io.columns import Columns, known, median, splits
from jid.io.dates import DAY, SECONDS, Hints, fits
from jid.io.digits import clock_layout, of_digits
from jid.io.grouping import blocks_in
from jid.io.names import DATE, INDEX, PARTS, RUN, TIME_NAMES
from jid.io.options import ReadOptions
from jid.io.timestamps import elapsed, holds_times, weekdays_in
from jid.runtime.messages import few
from jid.samples.line import MIN_SAMPLES

_TEMPERATURE = re.compile(r"[°℃]|[(\[](deg)? ?[CKF][)\]]")
_STAMP = re.compile("date|datum|time|zeit|yyyymmdd|hhmm(ss)?", re.I)
_CLOCK = re.compile("time|zeit", re.I)
_DATE_FIRST = re.compile(r"(?P<date>.+?)[ T,]+(?P<clock>(?:%[HI]|hh).*)")
_CLOCK_FIRST = re.compile(r"(?P<clock>(?:%[HI]|hh)\S*(?: %p)?) +(?P<date>.+)")
_NO_HOURS = re.compile(r"%?m+[:.]%?s", re.I)
# The parts that make a date, the surest first.
_CALENDARS = "year month day, year ordinal, year week, year month, year quarter, ordinal, month day"


def advances(table: Columns, name: str) -> bool:
    """A constant day is no clock. A real one may still have flaws."""
    if name in table.others:
        return holds_times(table.others[name])
    signs = known(np.sign(np.diff(known(table.counts.get(name, table.numbers[name])))))
    return abs(signs.sum()) > 0.8 * np.abs(signs).sum() > 0.1 * len(signs)


def _is_even(steps: np.ndarray) -> bool:
    """But for where a run starts again."""
    rising = steps[steps >= 0]
    return len(rising) > 0.8 * len(steps) and 0 < rising.max() < 1.01 * rising.min()


def time_column(table: Columns, step: float | None, options: ReadOptions) -> str:
    """With a `step` between the rows there need be none, and then the name is empty."""
    headers = table.headers
    names = [n for n in sorted(headers, reverse=True) if not _TEMPERATURE.search(headers[n])]
    ranks = [[n for n in names if pattern.fullmatch(n)] for pattern in TIME_NAMES]
    steps = {n: known(np.diff(table.counts.get(n, cells))) for n, cells in table.numbers.items()}
    # A word within a longer name is a weaker sign, and T is more often a temperature.
    vague = [n for n in ranks.pop() if n not in steps or steps[n].sum() > 0]
    even = [n for n, step in steps.items() if _is_even(step)]
    capital = [n for n in names if n == "T" and (even == [n] or re.search(r"\bm?s\b", headers[n]))]
    first, sure = next(iter(headers)), [name for rank in ranks for name in rank]
    guesses = [*sure, *vague, *capital, *table.others]
    if not headers[first] and first in steps:
        # A first column with no name is the time, unless it numbers the rows of named ones.
        numbering = table.labelled and (steps[first] == 1).all()
        if np.isclose(median(steps[first]), step, 0.01, 0) if step else not numbering:
            guesses.append(first)
    found = [name for name in guesses if advances(table, name) or (name == "t" and step)]
    # A t that is less even than a column beside it may be a temperature as well.
    own = steps["t"] if found[:1] == ["t"] and "t" in steps else np.zeros(0)
    odd = len(own) > 1 and own.std(ddof=1) > abs(own.mean()) / 4
    if odd and {*even} & {*sure} and not step:
        found = [name for name in found if name in even]
    elif odd and own.mean() < 0 and any(not INDEX.fullmatch(headers[n]) for n in even):
        found, sure, vague = found[:1] if step else [], [], []
    if step:
        return next(iter(found), "")
    # In a table of several runs the time need not run one way, nor need a part of a date.
    short, parts = len(table.rows) < MIN_SAMPLES, list(_parts(table, options).values())
    changing = (n for n in sure or vague if table[n].nunique() > 1 or (table[n] == np.inf).all())
    found = found or list(sure or vague if short else changing) or (parts if len(parts) > 2 else [])
    if not found or (found[0] not in sure and len({*found} & {*vague}) > 1):
        raise ValueError(
            f"No column is plainly the time. Name one of {few(headers)} with --time, "
            "or give the step with --dt."
        )
    return found[0]


def times_in(table: Columns, name: str, options: ReadOptions) -> tuple[np.ndarray, list[str]]:
    """The time of each row, and the columns that give it."""
    numbers, parts = table.numbers, _parts(table, options)
    others = [n for n in table.headers if n != name and not RUN.fullmatch(n)]
    others = [n for n in others if (_STAMP.fullmatch(n) if n in numbers else holds_times(table[n]))]
    examples = (str(table[other].dropna().iloc[:1].tolist()) for other in others)
    dated = bool({"day", "ordinal"} & {*parts}) or any(":" not in cell for cell in examples)
    given = [name and table.named(name) for name in (*options.run_columns, options.names)]
    hints = Hints(options.time_format, options.day_first, options.year, blocks_in(table, given))

    def decoded(other: str, layout: str | None = None) -> np.ndarray | None:
        header = table.headers[other]
        own = hints._replace(time_format=layout, blocks=hints.blocks[table[other].notna()])
        if other in numbers:
            return of_digits(numbers[other].astype(float), header or other, own)
        if not (holds_times(table[other]) or layout):
            raise ValueError(
                f"The column {other!r} holds neither numbers nor times that jid knows: give their "
                "layout, as in --time-format '%d.%m.%Y %H:%M'."
            )
        halved = layout not in (None, options.time_format)
        return elapsed(table[other], header, own, dated or halved or other != name)

    def stamps() -> Iterator[tuple[np.ndarray, list[str]]]:
        return ((seconds, [other]) for other in others if (seconds := decoded(other)) is not None)

    def calendars() -> Iterator[tuple[np.ndarray, list[str]]]:
        for calendar in (x for x in map(str.split, _CALENDARS.split(",")) if {*x} <= {*parts}):
            days = dates.days_of({part: numbers[parts[part]] for part in calendar}, hints)
            yield DAY * dates.since_first(days), [parts[part] for part in calendar]

    def counts() -> Iterator[tuple[np.ndarray, list[str]]]:
        """Days that only a clock beside them shows to be such."""
        for other in filter(DATE.fullmatch, others):
            if other in numbers and not splits(numbers[other]):
                yield DAY * dates.since_first(numbers[other].astype(float)), [other]
        for other, cells in table.others.items():
            if (days := weekdays_in(cells, hints)) is not None:
                yield days, [other]

    if pair := _in_two_columns(table, name, options.time_format or "", decoded):
        return pair
    own = decoded(name, options.time_format)
    if own is None and (options.time or options.time_format or name not in parts.values()):
        return (numbers | table.counts)[name], [name]
    # A time is a sum: whole days, a clock within the day, and whatever finer parts those lack.
    times, used = (0.0 * numbers[name], []) if own is None else (own, [name])
    if own is None or not (own >= DAY).any():
        days = (pair for pair in stamps() if not splits(pair[0], DAY))
        date, columns = next(itertools.chain(days, calendars(), counts() if used else ()), (0, []))
        # A date may be written only where it changes.
        date = pd.Series(date).ffill().to_numpy() if used and columns else date
        times, used = times + date, [*columns, *used]
    if used and not splits(times, DAY):
        clocks = (pair for pair in stamps() if splits(pair[0], DAY) and np.nanmax(pair[0]) < DAY)
        clock, columns = next(clocks, (0, []))
        times, used = times + clock, [*used, *columns]
    if used and not splits(times, DAY) and not options.time:
        _require_no_clock(table, [n for n in others if n not in used], name)
    for larger, part in itertools.pairwise(["day", *SECONDS]):
        if part not in parts or splits(times, SECONDS.get(larger, DAY)):
            continue
        # Beside a clock, a name as short as ms is a reading's, unless it makes the steps even.
        finer = times + SECONDS[part] * numbers[parts[part]]
        evens = not np.diff(times).all() or np.diff(finer).std() < np.diff(times).std() / 2
        evens |= median(abs(np.diff(finer, 2))) < 1e-6 < median(abs(np.diff(finer - times)))
        refines = splits(times, DAY) and (len(parts[part]) > 3 or evens)
        if part == "hour" or not used or parts.get(larger) in used or refines:
            times, used = finer, [*used, parts[part]]
    if own is None and (name not in used or len(used) < 2 or table[used[0]].is_unique):
        return (numbers | table.counts)[name], [name]
    for row in np.flatnonzero(np.isnan(times) & table[name].notna()):
        cells = " ".join(str(table[column][row]).removesuffix(".0") for column in used)
        raise ValueError(
            f"{table.place(row)}: cannot read the time {cells[:40]!r}. Correct it, or give the "
            "layout of the times with --time-format."
        )
    period = SECONDS["hour"] if _NO_HOURS.match(options.time_format or "") else DAY
    return dates.since_first(dates.carried(times, period, hints.blocks)).round(9), used


def _in_two_columns(
    table: Columns, name: str, layout: str, decoded: Callable[[str, str], np.ndarray | None]
) -> tuple[np.ndarray, list[str]] | None:
    """One layout may cover the time column and a neighbour, if one has the date and one a clock."""
    if not (halves := _DATE_FIRST.fullmatch(layout) or _CLOCK_FIRST.fullmatch(layout)):
        return None
    pairs = [pair for pair in itertools.pairwise(table.headers) if name in pair]
    for date, clock in (each for pair in pairs for each in (pair, pair[::-1])):
        with contextlib.suppress(ValueError):
            days, seconds = decoded(date, halves["date"]), decoded(clock, halves["clock"])
            if days is not None and seconds is not None:
                times = pd.Series(days).ffill().to_numpy() + seconds
                read = np.isnan(times) == table[clock].isna()
                if read.all() and (np.isnan(days) == table[date].isna()).all():
                    return dates.since_first(times).round(9), [date, clock]
    return None


def _require_no_clock(table: Columns, unused: list[str], date: str) -> None:
    """With one reading a day, no steps show whether 0900 beside the date is the time of day."""
    for name in filter(_CLOCK.fullmatch, unused):
        if name in table.numbers and (layout := clock_layout(known(table.numbers[name]))):
            raise ValueError(
                f"The column {name!r} may hold the time of day: say so with --time {name} "
                f"--time-format {layout}, or take the dates alone with --time {date}."
            )


def _parts(table: Columns, options: ReadOptions) -> dict[str, str]:
    """The column for each part of a date that has one."""
    if not table.labelled:
        return _parts_by_place(table, options.day_first)
    names, found = list(table.numbers), dict[str, str]()
    if "max" in map(str.lower, names):
        names = [name for name in names if name.lower() != "min"]
    for part, pattern in PARTS.items():
        for name in filter(re.compile(pattern, re.I).fullmatch, names):
            # Without a month, a day is one of a count. Without a year, mm is the minute.
            counted = part == "ordinal" and "year" not in found
            wanted = {"day": "month" in found, "month": "year" in found or name != "mm"}
            free = wanted.get(part, True) and name not in found.values()
            if free and fits(part, known(table.numbers[name]) + counted, counted):
                found.setdefault(part, name)
    return found


def _parts_by_place(table: Columns, day_first: bool | None) -> dict[str, str]:
    """Three columns that start or end with a year, and after them whatever tells the rows apart."""
    names = list(itertools.takewhile(table.numbers.__contains__, list(table.headers)[:-1]))
    fields = [table.numbers[name] for name in names[:3]]
    if len(fields) < 3 or any(map(splits, fields)) or max(fields[0][0], fields[2][0]) < 1_800:
        return {}
    readings = dates.readings_of(fields, dates.orders_for(fields[0], day_first))
    # Readings near 2000 may pass for years, but then the dates turn back or leap.
    steps = {order: np.diff(pd.unique(x), prepend=x[0]) for order, x in readings.items()}
    orders = [order for order, x in steps.items() if dates.runs_one_way(x) and abs(x).max() < 365]
    if not (readings := {order: readings[order] for order in orders}):
        return {}
    order = dates.likeliest(readings, 0, " ".join(f"{field[0]:g}" for field in fields))
    found = dict(zip(order.split(), names, strict=False))
    for part, name in zip(SECONDS, names[3:], strict=False):
        repeats = pd.DataFrame({n: table[n] for n in found.values()}).duplicated().mean() > 0.25
        if not (fits(part, table.numbers[name]) and (repeats or not table.numbers[name].any())):
            break
        found[part] = name
    return found
