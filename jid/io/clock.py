"""Which columns of a table tell the time, and what time they tell."""

import contextlib
import itertools
import re
from collections.abc import Iterator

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

# The time of each row, and the columns that tell it.
Told = tuple[np.ndarray, list[str]]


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


def times_in(table: Columns, name: str, options: ReadOptions) -> Told:
    clocks, numbers = _Clocks(table, name, options), table.numbers | table.counts
    if pair := clocks.in_two_columns():
        return pair
    own = clocks.decoded(name, options.time_format)
    if own is None and (options.time or options.time_format or name not in clocks.parts.values()):
        return numbers[name], [name]
    times, used = clocks.with_finer_parts(*clocks.with_clock(*clocks.with_date(own)))
    if own is None and (name not in used or len(used) < 2 or table[used[0]].is_unique):
        return numbers[name], [name]
    for row in np.flatnonzero(np.isnan(times) & table[name].notna()):
        cells = " ".join(str(table[column][row]).removesuffix(".0") for column in used)
        raise ValueError(
            f"{table.place(row)}: cannot read the time {cells[:40]!r}. Correct it, or give the "
            "layout of the times with --time-format."
        )
    period = SECONDS["hour"] if _NO_HOURS.match(options.time_format or "") else DAY
    return dates.since_first(dates.carried(times, period, clocks.hints.blocks)).round(9), used


class _Clocks:
    """A time is a sum: whole days, a clock within the day, and whatever finer parts those lack.

    The column `name` gives some of that, and `others` may give the rest.
    """

    def __init__(self, table: Columns, name: str, options: ReadOptions) -> None:
        self.table, self.name, self.options = table, name, options
        self.parts = _parts(table, options)
        self.others = [
            other
            for other in table.headers
            if other != name and not RUN.fullmatch(other)
            if (_STAMP.fullmatch(other) if other in table.numbers else holds_times(table[other]))
        ]
        examples = (str(table[other].dropna().iloc[:1].tolist()) for other in self.others)
        self.dated = bool({"day", "ordinal"} & {*self.parts}) or any(":" not in x for x in examples)
        given = [name and table.named(name) for name in (*options.run_columns, options.names)]
        blocks = blocks_in(table, given)
        self.hints = Hints(options.time_format, options.day_first, options.year, blocks)

    def decoded(self, column: str, layout: str | None = None) -> np.ndarray | None:
        table, header, cells = self.table, self.table.headers[column], self.table[column]
        hints = self.hints._replace(time_format=layout, blocks=self.hints.blocks[cells.notna()])
        if column in table.numbers:
            return of_digits(table.numbers[column].astype(float), header or column, hints)
        if not (holds_times(cells) or layout):
            raise ValueError(
                f"The column {column!r} holds neither numbers nor times that jid knows: give their "
                "layout, as in --time-format '%d.%m.%Y %H:%M'."
            )
        halved = layout not in (None, self.options.time_format)
        return elapsed(cells, header, hints, self.dated or halved or column != self.name)

    def in_two_columns(self) -> Told | None:
        """One layout may cover a date and a clock, of which one is beside the time column."""
        table, layout = self.table, self.options.time_format or ""
        if not (halves := _DATE_FIRST.fullmatch(layout) or _CLOCK_FIRST.fullmatch(layout)):
            return None
        pairs = [pair for pair in itertools.pairwise(table.headers) if self.name in pair]
        for date, clock in (each for pair in pairs for each in (pair, pair[::-1])):
            with contextlib.suppress(ValueError):
                days = self.decoded(date, halves["date"])
                seconds = self.decoded(clock, halves["clock"])
                if days is not None and seconds is not None:
                    times = pd.Series(days).ffill().to_numpy() + seconds
                    read = np.isnan(times) == table[clock].isna()
                    if read.all() and (np.isnan(days) == table[date].isna()).all():
                        return dates.since_first(times).round(9), [date, clock]
        return None

    def with_date(self, own: np.ndarray | None) -> Told:
        """The time column's `own` seconds, if it has any, with the days that they lack."""
        if own is not None and (own >= DAY).any():
            return own, [self.name]
        days = (told for told in self._stamps() if not splits(told[0], DAY))
        counts = () if own is None else self._counts()
        date, columns = next(itertools.chain(days, self._calendars(), counts), (0, []))
        if own is None:
            return 0.0 * self.table.numbers[self.name] + date, columns
        # A date may be written only where it changes.
        return own + pd.Series(date).ffill().to_numpy(), [*columns, self.name]

    def with_clock(self, times: np.ndarray, used: list[str]) -> Told:
        if not used or splits(times, DAY):
            return times, used
        for clock, columns in self._stamps():
            if splits(clock, DAY) and np.nanmax(clock) < DAY:
                return times + clock, [*used, *columns]
        if not self.options.time:
            _require_no_clock(self.table, [x for x in self.others if x not in used], self.name)
        return times, used

    def with_finer_parts(self, times: np.ndarray, used: list[str]) -> Told:
        for larger, part in itertools.pairwise(["day", *SECONDS]):
            if not (column := self.parts.get(part)) or splits(times, SECONDS.get(larger, DAY)):
                continue
            finer = times + SECONDS[part] * self.table.numbers[column]
            # Beside a clock, a name as short as ms is a reading's, unless it makes the steps even.
            refines = splits(times, DAY) and (len(column) > 3 or _evens(times, finer))
            if part == "hour" or not used or self.parts.get(larger) in used or refines:
                times, used = finer, [*used, column]
        return times, used

    def _stamps(self) -> Iterator[Told]:
        return ((x, [other]) for other in self.others if (x := self.decoded(other)) is not None)

    def _calendars(self) -> Iterator[Told]:
        for calendar in map(str.split, _CALENDARS.split(",")):
            if {*calendar} <= {*self.parts}:
                fields = {part: self.table.numbers[self.parts[part]] for part in calendar}
                days = dates.since_first(dates.days_of(fields, self.hints))
                yield DAY * days, [self.parts[part] for part in calendar]

    def _counts(self) -> Iterator[Told]:
        """Days that only a clock beside them shows to be such."""
        numbers = self.table.numbers
        for other in filter(DATE.fullmatch, self.others):
            if other in numbers and not splits(numbers[other]):
                yield DAY * dates.since_first(numbers[other].astype(float)), [other]
        for other, cells in self.table.others.items():
            if (days := weekdays_in(cells, self.hints)) is not None:
                yield days, [other]


def _evens(times: np.ndarray, finer: np.ndarray) -> bool:
    """Whether the `finer` times tell apart rows of one time, or are the more even."""
    steadier = np.diff(finer).std() < np.diff(times).std() / 2
    exact = median(abs(np.diff(finer, 2))) < 1e-6 < median(abs(np.diff(finer - times)))
    return bool(not np.diff(times).all() or steadier or exact)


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
