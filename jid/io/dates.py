"""The calendar: from the fields of dates, such as their months and days, to days."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jid.io.columns import known, median, splits

DAY = 86_400
SECONDS = {"hour": 3_600, "minute": 60, "second": 1, "millisecond": 1e-3}
# Each field lies from the first number to just below the second.
RANGES = {
    **{"year": (0, 2_200), "quarter": (1, 5), "month": (1, 13), "week": (1, 54), "day": (1, 32)},
    **{"ordinal": (1, 367), "hour": (0, 25), "minute": (0, 60), "second": (0, 60)},
    "millisecond": (0, 1_000),
}
YEAR = 12 * 31


class Hints(NamedTuple):
    """The user's options, and for each cell the number of its run's or variable's block of rows."""

    time_format: str | None
    day_first: bool | None
    year: int | None
    blocks: np.ndarray


def fits(field: str, values: np.ndarray, open_ended: bool = False) -> bool:
    low, high = RANGES[field]
    within = len(values) > 0 and low <= values.min() and (open_ended or values.max() < high)
    return within and ("second" in field or not splits(values))


def days_of(fields: Mapping[str, np.ndarray], hints: Hints | None = None) -> np.ndarray:
    """Since 1970, or NaN where there is no such date. With no `hints`, any year that fits does."""
    if "year" not in fields:
        return _without_years(fields, hints)
    valid = np.all([(RANGES[n][0] <= x) & (x < RANGES[n][1]) for n, x in fields.items()], axis=0)
    valid &= (long := fields["year"] > 99) == long.any()
    whole = {name: values[valid].astype(int) for name, values in fields.items()}
    months = whole.get("month", 3 * whole.get("quarter", 1) - 2)
    # Years of two digits get the centuries that bring them closest together.
    if not (years := whole["year"]).max(initial=0) > 99:
        years = (years := _closest(years, 100)) + (1_900 if (years > 99).any() else 2_000)
    start = (12 * (years - 1970) + months - 1).astype("datetime64[M]")
    days, found = start.astype("datetime64[D]").astype(float), np.full(len(valid), np.nan)
    if "week" in whole:
        # Week 1 holds 4 January. It starts on a Monday, or for epidemiologists on a Sunday.
        both = [days - 4 - (days + 3 + first) % 7 + 7 * whole["week"] for first in (3, 4)]
        firsts = np.unique(days + whole["week"], return_index=True)[1]
        days = min(both, key=lambda each: unevenness(np.diff(np.sort(each[firsts]))))
    else:
        end = start + (1 if "day" in whole else 12)
        days += whole.get("day", whole.get("ordinal", 1)) - 1
        days[days >= end.astype("datetime64[D]").astype(float)] = np.nan
    found[valid] = days
    return found


def _without_years(fields: Mapping[str, np.ndarray], hints: Hints | None) -> np.ndarray:
    """A year begins where the dates start again. A 29 February or even steps show a leap year."""
    if "month" not in fields:
        return fields.get("ordinal", fields.get("day", 0 * next(iter(fields.values()))))
    places = place_in_year(fields)
    blocks = hints.blocks if hints else np.zeros(len(places), int)
    starts = places[np.searchsorted(blocks, blocks)]
    later = carried(places, YEAR, blocks) + _closest(starts, YEAR) - starts
    passed, year = since_first(later - places) / YEAR, hints and hints.year
    firsts = [year] if year else range(2001, 2005)
    readings = _fullest({str(x): days_of({**fields, "year": x + passed}) for x in firsts}).values()
    even = [days for days in readings if len({*np.diff(np.unique(known(days)))}) == 1]
    if hints and not year and _differ(even or readings):
        raise ValueError(
            "The dates have no year, so the length of February is not known: give the year of "
            "the earliest one with --year."
        )
    return next(iter(even or readings))


def place_in_year(fields: Mapping[str, np.ndarray]) -> np.ndarray:
    """As if every month had 31 days."""
    return np.asarray(31 * fields["month"] + fields.get("day", 0))


def readings_of(fields: Sequence[np.ndarray], orders: Iterable[str]) -> dict[str, np.ndarray]:
    """The days under each order of the fields, such as "day month year", that reads the most."""
    named = {order: dict(zip(order.split(), fields, strict=True)) for order in orders}
    return _fullest({order: days_of(each) for order, each in named.items()})


def likeliest(readings: Mapping[str, np.ndarray], clock: np.ndarray | float, example: str) -> str:
    """The order in which the times run on. A short year comes first only if far closer."""
    orders = [n for n, x in readings.items() if runs_one_way(np.diff(known(DAY * x + clock)))]
    first, *others = orders or readings
    span = {order: np.fmax.reduce(since_first(days)) for order, days in readings.items()}
    others = [n for n in others if n != "year month day" or span[n] < span[first] / 2]
    if _differ(readings[order] for order in (first, *others)):
        year = ". For the year, give --time-format, as in '%y-%m-%d'"
        raise ValueError(
            f"Dates such as {example!r} may start with the day or the month: say which, with "
            f"--day-first or --month-first{year if 'year month day' in others else ''}."
        )
    return first


def orders_for(first: np.ndarray, day_first: bool | None) -> list[str]:
    """For dates of three fields, by the `first`. Nobody writes the year, the day and the month."""
    orders = {False: "month day year", True: "day month year", None: "year month day"}
    return [*orders.values()] if day_first is None or (first > 99).any() else [orders[day_first]]


def _fullest(readings: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    most = max(len(known(days)) for days in readings.values())
    return {key: days for key, days in readings.items() if len(known(days)) == most}


def _differ(readings: Iterable[np.ndarray]) -> bool:
    return bool(np.nansum(np.ptp([since_first(days) for days in readings], axis=0)))


def since_first(times: np.ndarray) -> np.ndarray:
    return times - np.fmin.reduce(times)


def _closest(times: np.ndarray, period: float) -> np.ndarray:
    """Those before the widest gap move on by a `period`."""
    distinct = np.unique(times)
    gaps = np.diff(distinct, prepend=distinct[-1:] - period)
    return times + period * (times < distinct[gaps.argmax()]) if len(times) else times


def carried(times: np.ndarray, period: float, blocks: ArrayLike = (0,)) -> np.ndarray:
    """Times that turn back only by most of a `period` have passed its end, such as midnight."""
    later = times.copy()
    for block in np.split(np.arange(len(times)), np.flatnonzero(np.diff(blocks)) + 1):
        given = times[rows := block[~np.isnan(times[block])]]
        # If the only step back is over the period's end, the rows run forward.
        way = max(direction(given), direction(np.unwrap(given, period=period)))
        turns = np.r_[0, np.cumsum(way * np.diff(given) < -period / 2)]
        # Long steps back may as well be longer ones forward.
        if way < 0 and median(-np.diff(given) % period) > period / 4:
            continue
        if turns[-1] and np.ptp(given) < period:
            onward, near = given + way * period * turns, _closest(given, period)
            # Rows in no order show the end only if they lie close around it.
            unordered = near if np.ptp(near) < period / 4 else given
            later[rows] = onward if runs_one_way(np.diff(onward)) else unordered
    return later


def direction(times: np.ndarray) -> int:
    return -1 if np.nansum(np.sign(np.diff(times))) < 0 else 1


def runs_one_way(steps: np.ndarray) -> bool:
    return not ((steps < 0).any() and (steps > 0).any())


def unevenness(steps: np.ndarray) -> float:
    """Beyond that of the months."""
    return max(steps.std() / abs(steps.mean()) - 0.05, 0.0) if steps.any() else 0.0
