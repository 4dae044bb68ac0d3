"""Dates, clock times and durations in text, as seconds since a midnight."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from jid.io.columns import known, median
from jid.io.dates import (
    ANY_YEAR,
    DAY,
    RANGES,
    chosen_order,
    days_of,
    orders_for,
    runs_one_way,
    with_century,
)
from jid.io.names import MONTH, MONTH_NUMBERS
from jid.io.options import ReadOptions
from jid.runtime.messages import few

_STAMP = re.compile(
    r"^(?P<date>.*?)[T_, ]*(?<![\d:])(?P<first>\d+):(?P<middle>[0-5]?\d)(?::(?P<last>[0-5]?\d))?"
    r"(?:(?:[.,]|:(?=\d{3}))(?P<fraction>\d+))? ?(?:(?P<half>[AaPp])\.? ?[Mm]\b\.?)?"
    r" ?(?P<zone>[A-Z][A-Za-z_/]*(?: [A-Z][a-z]+)*)?"
    r"(?: ?(?P<offset>[-+]\d\d?):?(?P<part>\d\d)?(?: ?\[?[A-Z][A-Za-z_/]+\]?)?)?(?P<year> \d{4})?$"
)
_DAYS = r"(?:(\d+) days?)?"
# A week, a month or a quarter of a year, as in 2024-W09.
_PERIOD = re.compile(r"^([12]\d{3})(?:[- ]?([WMQ])|[-/])(\d\d?)$")
# A month with a day or a short year, as in Jan-20 or 20.01., after any day of the week.
_PAIR = re.compile(
    rf"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+)?({MONTH}|\d\d?)\W+({MONTH}|\d\d?)\.?$"
)
_SUMMER = re.compile(r"[A-Z]{1,2}DT|[CWEM]ES[TZ]|BST|.*(Daylight|Summer).*")
# The years of two digits, if a date ends or starts with them.
_SHORT_YEARS = r"^(\d\d?[-/. ]\w+[-/. ])(\d\d)()$", r"^()(\d\d)([-/.]\d\d[-/.]\d\d)$"


def holds_times(column: pd.Series) -> bool:
    if column.dtype.kind != "O" or not column.count():
        return column.dtype.kind in "mM"
    first = str(column.dropna().iloc[0]).strip()[:100]
    stamp = _STAMP.match(first)
    date = stamp["date"] + (stamp["year"] or "") if stamp else first
    if (stamp and re.fullmatch(_DAYS, date)) or _PERIOD.match(date) or _PAIR.match(date):
        return True
    if not re.search(r"\d[\WT]+\d|[a-z]{3}\W+\d\d|^\d{8}$", date, re.I):
        return False
    with warnings.catch_warnings(action="ignore"):
        return isinstance(pd.to_datetime(date, "coerce"), pd.Timestamp)


def elapsed(column: pd.Series, header: str, options: ReadOptions, dated: bool) -> np.ndarray:
    """NaN where a cell cannot be read. A `dated` clock has its dates in other columns."""
    if column.dtype.kind in "mM":
        return _seconds(column).to_numpy()
    text, layout = column.dropna().astype(str).astype(object).str.strip(), options.time_format
    if layout and "%" in layout:
        times = _by_layout(text, layout, options.year)
    elif period := _PERIOD.match(text.iloc[0]):
        weekly = re.search("week|ww", layout or header, re.I)
        kind = period[2] or ("W" if weekly else "M")
        year, number = (text.str.extract(_PERIOD)[group].astype(float) for group in (0, 2))
        field = {"W": "week", "M": "month", "Q": "quarter"}[kind]
        number = number.where(number.between(*RANGES[field], "left"))
        days = days_of({"year": year.to_numpy(), field: number.to_numpy()})
        times = pd.Series(DAY * days, text.index)
    elif (iso := _iso(text)) is not None:
        times = iso
    else:
        times = _in_parts(text, layout or header, options, dated)
    return times.reindex(column.index).to_numpy(float)


def _seconds(times: pd.Series) -> pd.Series:
    if not times.count():
        return pd.Series(np.nan, times.index)
    return (times - times.min().floor("D")).dt.total_seconds()


def _by_layout(text: pd.Series, layout: str, year: int | None) -> pd.Series:
    if re.search("%[yYGcx]", layout) or not re.search("%[mbB]", layout):
        return _seconds(pd.to_datetime(text, format=layout, utc=True, errors="coerce"))
    # A leap year has every date.
    stamps = pd.to_datetime("2000 " + text, format=f"%Y {layout}", utc=True, errors="coerce")
    fields = {"month": stamps.dt.month.to_numpy(float), "day": stamps.dt.day.to_numpy(float)}
    return _seconds(stamps) % DAY + DAY * days_of(fields, year)


def _iso(text: pd.Series) -> pd.Series | None:
    """The usual case, for which pandas is quick."""
    if not re.fullmatch(r"(\d{4}-\d\d|\d{8}T)[-+:.\dTZ ]*", text.iloc[0]):
        return None
    times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    return _seconds(times) if times.notna().all() else None


def _in_parts(text: pd.Series, hint: str, options: ReadOptions, dated: bool) -> pd.Series:
    parts = text.str.extract(_STAMP).astype(object)
    dates = parts["date"].fillna(text) + parts["year"].fillna("")
    undated = re.fullmatch(_DAYS, dates.iloc[0])
    first, middle, last = (parts[name].astype(float) for name in ("first", "middle", "last"))
    first = first.mask(parts["half"].notna(), first % 12 + 12 * parts["half"].isin([*"Pp"]))
    fraction = ("0." + parts["fraction"].fillna("0")).astype(float)
    clock = 3_600 * first + 60 * middle + last.fillna(0) + fraction
    if undated and not (dated or parts["half"].count()) and _in_minutes(parts, text.iloc[0], hint):
        clock = clock.mask(last.isna(), 60 * first + middle + fraction)
    if undated:
        days = dates.str.extract(f"^{_DAYS}$")[0].astype(float).mask(dates == "", 0)
        return DAY * days + clock - _offsets(parts, None)
    # A spreadsheet leaves out the clock at midnight.
    clock = clock.fillna(0)
    read = _pairs if _PAIR.match(dates.iloc[0]) else _dates
    days = read(dates, clock.to_numpy(), options)
    return _seconds(days) + clock - _offsets(parts, days + pd.to_timedelta(clock, "s"))


def _in_minutes(parts: pd.DataFrame, example: str, hint: str) -> bool:
    """Whether a clock in two parts counts minutes and seconds."""
    if unit := re.search(r"\b([hm])[a-z]*:[ms]", hint.lower()):
        return unit[1] == "m"
    if parts["last"].count() or parts["fraction"].count():
        return True
    if re.match("0+:", example):
        raise ValueError(
            f"A time such as {example!r} may be h:m or m:s: say which, with --time-format hh:mm "
            "or --time-format mm:ss."
        )
    return False


def _offsets(parts: pd.DataFrame, local: pd.Series | None) -> pd.Series | float:
    """How many seconds each time is ahead of UTC, give or take a constant."""
    if parts["offset"].count():
        hours, minutes = (parts[name].astype(float).fillna(0) for name in ("offset", "part"))
        return 3_600 * hours + 60 * np.copysign(minutes, hours)
    zones = list(parts["zone"].dropna().unique())
    summer = list(filter(_SUMMER.fullmatch, zones))
    if len(zones) == 1 and "/" in zones[0] and local is not None:
        try:
            there = local.dt.tz_localize(zones[0], ambiguous="infer")
        # The kinds of error depend on pandas' version.
        except Exception:
            raise ValueError(f"These are not all times in {zones[0]}: save them in UTC.") from None
        return (local - there.dt.tz_convert(None)).dt.total_seconds()
    if len(zones) > 1 and (len(zones), len(summer)) != (2, 1):
        raise ValueError(f"The times are in the zones {few(zones)}: save them in UTC.")
    return 3_600.0 * parts["zone"].isin(summer) if len(zones) > 1 else 0.0


def _pairs(text: pd.Series, clock: np.ndarray, options: ReadOptions) -> pd.Series:
    """The number beside a month is its year if it mostly stays while the month moves on."""
    example, words = text.iloc[0], text.str.lower().str.extract(_PAIR)
    names = [words[k].map(lambda word: MONTH_NUMBERS.get(str(word)[:3])) for k in words]
    first, second = (pd.to_numeric(words[k].mask(names[k].notna(), names[k])) for k in words)
    orders = [bool(k) for k in words if names[k].count()] or orders_for(options.day_first)
    pairs = [(second, first) if day_first else (first, second) for day_first in orders]
    pairs = [(x.where(x.between(1, 12)).to_numpy(float), y.to_numpy(float)) for x, y in pairs]
    months, numbers = pairs[0]
    steps = np.diff(pd.unique(known(12 * with_century(np.nan_to_num(numbers)) + months)))
    late, varies = np.nanmax(numbers) > 31, np.nanmax(numbers) > np.nanmin(numbers)
    monthly = median(abs(steps)) < 12 and (varies or names[0].count())
    if not np.isnan(months).any() and (late or monthly):
        if not (late or (runs_one_way(steps) and (abs(steps) <= 12).all())):
            raise ValueError(
                f"Dates such as {example!r} may hold a year or a day: say which, as in "
                "--time-format '%b-%y' or '%b-%d'."
            )
        days = days_of({"year": numbers, "month": months})
    else:
        fields = [{"month": x, "day": np.where(y >= 1, y, np.nan)} for x, y in pairs]
        readings = [days_of(each, ANY_YEAR) for each in fields]
        days = days_of(fields[chosen_order(readings, clock, example)], options.year)
    return pd.Series(pd.to_datetime(days, unit="D"), text.index)


def _dates(text: pd.Series, clock: np.ndarray, options: ReadOptions) -> pd.Series:
    example, day_first = text.iloc[0], options.day_first
    # Nobody puts the day between a leading year and the month.
    orders = [False] if example[:4].isdigit() else orders_for(day_first)
    readings = [_parsed(text, _SHORT_YEARS[0], order) for order in orders]
    found = readings[chosen_order([_seconds(x).to_numpy() / DAY for x in readings], clock, example)]
    if day_first is None and found.notna().all() and re.match(_SHORT_YEARS[1], example):
        turned = _parsed(text, _SHORT_YEARS[1], False)
        if turned.count() == len(text) and _seconds(turned).max() < _seconds(found).max():
            raise ValueError(
                f"Dates such as {example!r} may start with the year: if so, give --time-format, as "
                "in '%y-%m-%d'; if not, --day-first or --month-first."
            )
    return found


def _parsed(text: pd.Series, short_year: str, day_first: bool) -> pd.Series:
    places, distinct = pd.factorize(text)
    spelled = pd.Series(distinct, dtype=object)
    parts = spelled.str.extract(short_year).dropna()
    if len(parts):
        years = with_century(parts[1].to_numpy(int)).astype(str)
        spelled[parts.index] = parts[0] + years + parts[2]
    # pandas warns when the order is not as asked.
    with warnings.catch_warnings(action="ignore"):
        layout = guess_datetime_format(spelled[0], dayfirst=day_first) or "mixed"
        dates = pd.to_datetime(spelled, format=layout, dayfirst=day_first, errors="coerce")
    return dates.iloc[places].set_axis(text.index)
