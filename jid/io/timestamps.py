"""Dates, clock times and durations, as the time since some origin."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

DAY = pd.Timedelta(days=1)
# Dates and clock times that are written as one number, with the range of each layout.
_DIGITS = {
    "%Y%m%d%H%M%S": (18e12, 22e12),
    "%Y%m%d%H%M": (18e10, 22e10),
    "%Y%m%d%H": (18e8, 22e8),
    "%Y%m%d": (18e6, 22e6),
    "%Y%m": (18e4, 22e4),
    "%H%M%S": (0, 24e4),
    "%H%M": (0, 24e2),
}
_SPELLED = str.maketrans(
    {"%": "", "Y": "yyyy", "m": "mm", "d": "dd", "H": "hh", "M": "mm", "S": "ss"}
)


def holds_times(column: pd.Series) -> bool:
    if column.dtype.kind != "O" or not column.count():
        return column.dtype.kind in "mM"
    first = str(column.dropna().iloc[0])
    with warnings.catch_warnings(action="ignore"):
        dated = re.search(r"\d[\WT]+\d|[a-z]{3}\W+\d\d", first, re.I) and pd.to_datetime(
            first, "coerce"
        )
    return isinstance(dated, pd.Timestamp) or bool(re.match(r"(\d+ days?,? )?\d+:\d\d", first))


def elapsed(
    column: pd.Series, day_first: bool | None, dated: bool = False, header: str = ""
) -> pd.Series:
    """NaT where a cell cannot be read. A `dated` clock has a column of dates beside it."""
    if column.dtype.kind in "mM":
        return column if column.dtype.kind == "m" else column - column.min().floor("D")
    column = column.astype("string").str.replace(r"(?<=:\d\d),", ".", regex=True)
    first = column.dropna().iloc[0]
    if re.fullmatch(r"\d+:\d\d(\.\d+)?", first):
        unit = re.search(r"\b([hm])[a-z]*:[ms]", header.lower())
        in_minutes = unit[1] == "m" if unit else column.str.contains(".", regex=False).any()
        if not (unit or in_minutes or dated) and re.match("0+:", first):
            raise ValueError(
                f"A time such as {first!r} may be h:m or m:s: say which in the header, as in "
                "'time (mm:ss)', or use --dt."
            )
        column = "0:" + column if in_minutes else column + ":00"
    if re.fullmatch(r"(\d+ days?,? )?[\d:.]+", first) and ":" in first:
        return pd.to_timedelta(column, errors="coerce")
    if re.match(r"\d{4}-\d\d|\d{8}T", first):
        return elapsed(pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce"), None)
    # Nobody puts the day between a leading year and the month.
    open_order = day_first is None and not re.match(r"\d{4}", first)
    orders = [False, True] if open_order else [bool(day_first) and not first[:4].isdigit()]
    readings = [_dates(column, order) for order in orders]
    readings = [each for each in readings if each.count() == max(r.count() for r in readings)]
    ordered = [
        r for r in readings if r.dropna().diff().abs().sum() == r.max() - r.min()
    ] or readings
    if not ordered[0].equals(ordered[-1]) and ordered[0].count() == column.count():
        raise ValueError(
            f"Dates such as {first!r} may start with the day or the month: "
            "say which, with --day-first or --month-first."
        )
    return ordered[0]


def seconds(times: pd.Series) -> pd.Series:
    """Since the first. A clock that only falls by most of a day passed midnight."""
    if times.max() - times.min() < DAY:
        carried = times + DAY * (times.ffill().diff() < -DAY / 2).cumsum()
        times = carried if carried.dropna().is_monotonic_increasing else times
    return (times - times.min()).dt.total_seconds()


def of_numbers(column: pd.Series, header: str) -> pd.Series:
    """Times if the numbers spell dates or clock times, such as 202403 or 235930; else as is."""
    named, known = (
        re.search("yyyymm(dd)?(hh)?(mm)?(ss)?|hhmm(ss)?", header.lower()),
        column.dropna(),
    )
    for layout, (low, high) in _DIGITS.items() if named or not re.search(r"[(\[]", header) else ():
        spelled, clock = layout.translate(_SPELLED), not low
        if (named and named[0] != spelled) or not low <= known.min() <= known.max() < high:
            continue
        if clock and ((known % 100 >= 60).any() or not (named or known.max() >= 100)):
            continue
        digits = known.astype(int).astype(str).str.zfill(len(spelled))
        dates = pd.to_datetime(digits, format=layout, errors="coerce")
        if not dates.dt.strftime(layout).eq(digits).all() or (not clock and (known % 1).any()):
            continue
        read = elapsed(dates, None) + pd.to_timedelta((known % 1).round(6), unit="s")
        # Steps in the wrong reading leap wherever a minute, a day or a year ends.
        plain, timed = (
            np.diff(np.sort(times[~known.duplicated()])) for times in (known, seconds(read))
        )
        # Seconds since 1970 have ten digits too, and many plain times start near zero.
        small = known.iloc[0] < 1e4
        steadier = len(plain) and _spread(timed) < _spread(plain) / (10 if small else 2) - 1e-6
        if named or len(spelled) in (8, 12, 14) or (steadier and known.max() >= 24e2):
            return read.reindex(column.index)
        if clock and (steadier or not (small or np.allclose(plain, timed))):
            raise ValueError(
                f"The times in {header!r} may be plain numbers or HHMMSS: say which in the header, "
                "as in 'time (s)', 'time (hhmmss)' or 'time (hhmm)'."
            )
    return column


def _spread(steps: np.ndarray) -> float:
    return steps.std() / steps.mean()


def _dates(column: pd.Series, day_first: bool) -> pd.Series:
    # pandas guesses no format with a two-digit year, and warns when the order is not as asked.
    column = column.str.replace(r"^(\d\d?[-/.]\w+[-/.])(\d\d)\b", r"\g<1>20\2", regex=True)
    with warnings.catch_warnings(action="ignore"):
        layout = guess_datetime_format(column.dropna().iloc[0], dayfirst=day_first) or "mixed"
        dates = pd.to_datetime(column, format=layout, dayfirst=day_first, utc=True, errors="coerce")
    return elapsed(dates, None)
