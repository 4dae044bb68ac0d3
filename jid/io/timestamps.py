"""Dates, clock times and durations in text, as seconds since a midnight."""

import re

import numpy as np
import pandas as pd

from jid.io import dates
from jid.io.columns import known, median
from jid.io.dates import DAY, Hints
from jid.io.names import MONTH, MONTH_NUMBERS
from jid.runtime.messages import few

_STAMP = re.compile(
    r"^(?P<date>.*?)(?: -| at)?[T_, ]*(?<![\d:])(?P<first>\d+)"
    r"(?:[:h](?P<middle>[0-5]?\d)(?::(?P<last>[0-5]?\d))?|h|(?= ?[AP]M))"
    r"(?:(?:[.,]|:(?=\d{3}))(?P<fraction>\d+))? ?(?:(?P<half>[AaPp])\.? ?[Mm]\b\.?)?"
    r" ?(?P<zone>[A-Z][A-Za-z_/]*(?: [A-Z][a-z]+)*)?"
    r"(?: ?(?P<offset>[-+]\d\d?):?(?P<part>\d\d)?(?: ?\[?[A-Z][A-Za-z_/]+\]?)?)?(?P<year> \d{4})?$"
)
_DAYS = r"(?:(\d+) days?)?"
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_WEEKDAY = rf"^({'|'.join(_WEEKDAYS)})(?:\w*day|r?s?\.?)$"
_PERIODS = {"week": r"week|ww|\dw|\Ww\d", "quarter": r"quarter|qtr|\bq\b|\dq|\Wq\d", "month": ""}
# Two or three numbers or names of months, after any day of the week. W09 is a week, Q1 a quarter.
_FIELD = rf"({MONTH}|(?<=^\d{{4}})\d\d|[12]\d{{3}}|\d\d?(?!\d))(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"(?i)^(?:(?:{'|'.join(_WEEKDAYS)})[a-z]*\W+|q(?=\d))?{_FIELD}\W*(?:[wmq](?=\d))?{_FIELD}"
    rf"(?:\W*{_FIELD})?\.?$"
)
_ISO = re.compile(r"(\d{4}-\d\d-|\d{8}T)[-+:.\dTZ ]*")
_TIMELY = re.compile(r"(?i)dat|day|tag|week|month|year|time|^t$|^\d*$")
_SUMMER = re.compile(r"[A-Z]{1,2}DT|[CWEM]ES[TZ]|BST|.*(Daylight|Summer).*")


def holds_times(column: pd.Series) -> bool:
    if column.dtype.kind != "O" or not column.count():
        return column.dtype.kind in "mM"
    first = str(column.dropna().iloc[0]).strip()[:100]
    stamp = _STAMP.match(first)
    date = stamp["date"] + (stamp["year"] or "") if stamp else first
    clocked = stamp and (stamp["middle"] or stamp["half"])
    # Two small numbers may be a ratio or a range, unless the header speaks of time or is missing.
    doubted = re.fullmatch(r"\d\d?\W\d\d?", first) and not _TIMELY.search(str(column.name))
    dated = _DATE.match(date) and not (doubted or re.fullmatch(r"\d{,7}|\d{4}[.,]\d+", first))
    return bool(dated or _ISO.fullmatch(first) or (clocked and re.fullmatch(_DAYS, date)))


def elapsed(column: pd.Series, header: str, hints: Hints, dated: bool) -> np.ndarray:
    """NaN where a cell cannot be read. A `dated` clock has its dates in other columns."""
    if column.dtype.kind in "mM":
        return _seconds(column).to_numpy()
    text, layout = column.dropna().astype(str).astype(object).str.strip(), hints.time_format
    if layout and "%" in layout:
        return _by_layout(text, layout, hints).reindex(column.index).to_numpy(float)
    if re.search("(?i)quarter|week|month|yy", layout or header):
        # Economists write a period as 2020:1.
        text = text.str.replace(r"^(\d{4}):", r"\1-", regex=True)
    # For the usual spelling pandas is many times quicker.
    usual = text if _ISO.fullmatch(text.iloc[0]) else text[:0]
    times = _seconds(pd.to_datetime(usual, format="ISO8601", utc=True, errors="coerce"))
    if times.count() < len(text):
        times = _in_parts(text, layout or header, hints, dated)
    return times.reindex(column.index).to_numpy(float)


def weekdays_in(column: pd.Series, hints: Hints) -> np.ndarray | None:
    """Seconds since a Monday, if it holds only days of the week."""
    names = column.dropna().astype(str).str.lower().str.extract(_WEEKDAY)[0]
    if not 0 < names.count() == len(names):
        return None
    days = names.map(_WEEKDAYS.index).reindex(column.index).to_numpy(float)
    return DAY * dates.carried(days, 7, hints.blocks)


def _seconds(times: pd.Series) -> pd.Series:
    if not times.count():
        return pd.Series(np.nan, times.index)
    return (times - times.min().floor("D")).dt.total_seconds()


def _by_layout(text: pd.Series, layout: str, hints: Hints) -> pd.Series:
    if re.search("%[aA]", layout) and not re.search("%[dejcx]", layout):
        clock = _seconds(pd.to_datetime(text, format=layout, utc=True, errors="coerce"))
        names = text.str.lower().str.extract(f"({'|'.join(_WEEKDAYS)})")[0]
        times = DAY * names.map(_WEEKDAYS.index, na_action="ignore").astype(float) + clock
        return pd.Series(dates.carried(times.to_numpy(), 7 * DAY, hints.blocks), text.index)
    if re.search("%[yYGcx]", layout) or not re.search("%[mbB]", layout):
        return _seconds(pd.to_datetime(text, format=layout, utc=True, errors="coerce"))
    # A leap year has every date.
    stamps = pd.to_datetime("2000 " + text, format=f"%Y {layout}", utc=True, errors="coerce")
    fields = {"month": stamps.dt.month.to_numpy(float), "day": stamps.dt.day.to_numpy(float)}
    return _seconds(stamps) % DAY + DAY * dates.since_first(dates.days_of(fields, hints))


def _in_parts(text: pd.Series, header: str, hints: Hints, dated: bool) -> pd.Series:
    parts = text.str.extract(_STAMP).astype(object)
    written = parts["date"].fillna(text) + parts["year"].fillna("")
    undated = re.fullmatch(_DAYS, written.iloc[0])
    first, middle, last = (parts[name].astype(float) for name in ("first", "middle", "last"))
    first = first.mask(parts["half"].notna(), first % 12 + 12 * parts["half"].isin([*"Pp"]))
    fraction = ("0." + parts["fraction"].fillna("0")).astype(float)
    clock = 3_600 * first + 60 * middle.fillna(0) + last.fillna(0) + fraction
    alone = undated and not (dated or parts["half"].count())
    if alone and _in_minutes(parts, text.iloc[0], header):
        clock = clock.mask(last.isna(), 60 * first + middle + fraction)
    if undated:
        days = written.str.extract(f"^{_DAYS}$")[0].astype(float).mask(written == "", 0)
        return DAY * days + clock - _offsets(parts, None)
    # A spreadsheet leaves out the clock at midnight.
    clock = clock.fillna(0)
    days = _days(written, clock.to_numpy(), header, hints)
    local = pd.to_datetime(DAY * days + clock, unit="s") if parts["zone"].count() else None
    return DAY * dates.since_first(days) + clock - _offsets(parts, local)


def _in_minutes(parts: pd.DataFrame, example: str, header: str) -> bool:
    """Whether a clock in two parts counts minutes and seconds."""
    if stated := re.search(r"\b([hm])[a-z]*:[ms]", header.lower()):
        return stated[1] == "m"
    if parts["last"].count() or parts["fraction"].count() or re.search(r"[(\[_]min", header):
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


def _days(text: pd.Series, clock: np.ndarray, header: str, hints: Hints) -> np.ndarray:
    """The first date shows how many fields there are, and which of them names the month."""
    places, distinct = pd.factorize(text.str.lower())
    words, example = pd.Series(distinct, dtype=object).str.extract(_DATE), text.iloc[0]
    count, named = max(2, words.iloc[0].count()), words.iloc[0].astype(str).str.match(MONTH)
    whole = words[words.count(axis=1) == count].reindex(words.index).astype(object)
    numbers = whole.map(lambda word: MONTH_NUMBERS.get(str(word)[:3]) or float(word))
    fields = [numbers[k].to_numpy(float)[places] for k in range(count)]
    day_first = named[1] if named.any() and hints.day_first is not None else hints.day_first
    # A season such as 2003/04 counts as its first year.
    if count == 2 and not named.any() and ((fields[1] - fields[0]) % 100 == 1).all():
        return dates.days_of({"year": fields[0]})
    # Under the header week, 09/03 is the day on which one begins.
    yearly = max(fields[0][0], fields[1][0]) > 99 or re.search("[qw]", distinct[0])
    if count == 3:
        orders = dates.orders_for(fields[0], day_first)
    elif (period := _period(f"{header} {example}")) != "month" and yearly and not named.any():
        orders = [f"year {period}" if fields[0][0] > 99 else f"{period} year"]
    elif fields[0][0] > 99:
        orders = ["year month"]
    elif _holds_years(fields[int(named[1])], fields[not named[1]], named[0], example):
        orders = ["year month" if named[1] else "month year"]
    else:
        orders = [x[:-5] for x in dates.orders_for(fields[0], day_first)[:2]]
    if named.any():
        orders = [x for x in orders if x.split()[named.argmax()] == "month"] or orders
    order = dates.likeliest(dates.readings_of(fields, orders), clock, example)
    return dates.days_of(dict(zip(order.split(), fields, strict=True)), hints)


def _period(text: str) -> str:
    return next(name for name, sign in _PERIODS.items() if re.search(sign, text, re.I))


def _holds_years(months: np.ndarray, numbers: np.ndarray, usual: bool, example: str) -> bool:
    """Whether the number beside a month stays while that moves on. Jan-20 is the `usual` form."""
    steps = np.diff(pd.unique(known(12 * numbers + months)))
    if (months > 12).any() or (numbers > 31).sum() > 1 or (numbers > 99).any():
        return not (months > 12).any()
    monthly = median(abs(steps)) < 12 and (usual or np.ptp(known(numbers)) > 0)
    if monthly and not (dates.runs_one_way(steps) and (abs(steps) <= 12).all()):
        raise ValueError(
            f"Dates such as {example!r} may hold a year or a day: say which, as in "
            "--time-format '%b-%y' or '%b-%d'."
        )
    return monthly
