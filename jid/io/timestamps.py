"""Dates and clock times as seconds since the first."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

_CLOCK = re.compile(r"\d+:\d\d(:\d\d)?([.,]\d+)?")
_DAY = 86_400


def is_clock(cells: pd.Series) -> bool:
    return bool(_CLOCK.fullmatch(cells.dropna().iloc[0]))


def seconds(column: pd.Series, day_first: bool | None) -> np.ndarray:
    """NaN where a cell is empty or cannot be read."""
    if column.dtype.kind in "mM":
        return (column - column.min()).dt.total_seconds().to_numpy()
    column = column.str.replace(r"(?<=:\d\d),", ".", regex=True)
    if is_clock(column):
        return _clock_seconds(column)
    first = column.dropna().iloc[0]
    if re.match(r"\d{4}-\d\d", first):
        return seconds(pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce"), None)
    # Nobody puts the day between a leading year and the month.
    orders = (
        [False]
        if re.match(r"\d{4}", first)
        else [False, True]
        if day_first is None
        else [day_first]
    )
    readings = [_dates(column, order) for order in orders]
    most = max(np.isfinite(each).sum() for each in readings)
    readings = [each for each in readings if np.isfinite(each).sum() == most]
    ordered = [
        each for each in readings if len(set(np.sign(np.diff(each[np.isfinite(each)]))) - {0}) < 2
    ]
    if len(ordered) == 2 and not np.array_equal(ordered[0], ordered[1], equal_nan=True):
        raise ValueError(
            f"Dates such as {first!r} may start with the day or the month: "
            "say which, with --day-first or --month-first."
        )
    return (ordered or readings)[0]


def _dates(column: pd.Series, day_first: bool) -> np.ndarray:
    # pandas guesses no format with a two-digit year, and warns when the order is not as asked.
    column = column.str.replace(r"^(\d\d?[-/.]\w+[-/.])(\d\d)\b", r"\g<1>20\2", regex=True)
    with warnings.catch_warnings(action="ignore"):
        layout = guess_datetime_format(column.dropna().iloc[0], dayfirst=day_first)
    dates = pd.to_datetime(
        column, format=layout or "mixed", dayfirst=day_first, utc=True, errors="coerce"
    )
    return seconds(dates, None)


def _clock_seconds(column: pd.Series) -> np.ndarray:
    """h:m:s, h:m, or m:s with a fraction. A clock that falls by most of a day passed midnight."""
    parts = column.str.extract(r"^(\d+):(\d\d(?:\.\d+)?)(?::(\d\d(?:\.\d+)?))?$").astype(float)
    in_minutes = parts[2].isna().all() and (parts[1] % 1 > 0).any()
    if parts[2].isna().all() and not in_minutes and parts[0].min() == 0 == parts[0].iloc[0]:
        raise ValueError(
            f"A time such as {column.dropna().iloc[-1]!r} may be h:m or m:s: "
            "write h:m:s, or use --dt."
        )
    total = (parts.fillna({2: 0.0}).to_numpy() @ [3600.0, 60.0, 1.0]) / (60 if in_minutes else 1)
    total += _DAY * np.cumsum(np.diff(total, prepend=total[0]) < -_DAY / 2)
    return total - np.nanmin(total)
