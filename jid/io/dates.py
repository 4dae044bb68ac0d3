"""The calendar: from the fields of dates, such as their months and days, to days."""

from collections.abc import Mapping

import numpy as np

from jid.io.columns import known, splits

DAY = 86_400
SECONDS = {"hour": 3_600, "minute": 60, "second": 1, "millisecond": 1e-3}
# Each field lies from the first number to just below the second.
RANGES = {
    **{"year": (0, 2_200), "quarter": (1, 5), "month": (1, 13), "week": (1, 54), "day": (1, 32)},
    **{"ordinal": (1, 367), "hour": (0, 25), "minute": (0, 60), "second": (0, 60)},
    "millisecond": (0, 1_000),
}
# As a year, this allows any that has all of the dates.
ANY_YEAR = 0


def fits(field: str, values: np.ndarray, open_ended: bool = False) -> bool:
    low, high = RANGES[field]
    within = len(values) > 0 and low <= values.min() and (open_ended or values.max() < high)
    return within and ("second" in field or not splits(values))


def days_of(fields: Mapping[str, np.ndarray], year: int | None = None) -> np.ndarray:
    """Since the first, or NaN where there is no such date. With no `year`, any must do."""
    if "year" not in fields:
        return _without_years(fields, year) if "month" in fields else fields["ordinal"]
    found = np.sum(list(fields.values()), axis=0, dtype=float)
    given = ~np.isnan(found)
    whole = {name: values[given].astype(int) for name, values in fields.items()}
    months = whole.get("month", 3 * whole.get("quarter", 1) - 2)
    start = (12 * (with_century(whole["year"]) - 1970) + months - 1).astype("datetime64[M]")
    days = start.astype("datetime64[D]").astype(float)
    if "week" in whole:
        # Week 1 holds 4 January. It starts on a Monday, or for epidemiologists on a Sunday.
        both = [days + 3 - (days + 3 + first) % 7 + 7 * whole["week"] for first in (3, 4)]
        firsts = np.unique(days + whole["week"], return_index=True)[1]
        days = min(both, key=lambda each: unevenness(np.diff(np.sort(each[firsts]))))
    else:
        end = start + (1 if "day" in whole else 12)
        days += whole.get("day", whole.get("ordinal", 1)) - 1
        days[days >= end.astype("datetime64[D]").astype(float)] = np.nan
    found[given] = days
    return found - np.fmin.reduce(found)


def _without_years(fields: Mapping[str, np.ndarray], year: int | None) -> np.ndarray:
    """A year begins where the dates start again. A 29 February or even steps show a leap year."""
    places = 31 * fields["month"] + fields.get("day", 0)
    passed = (carried(places, 12 * 31) - places) / (12 * 31)
    firsts = [year] if year else range(2001, 2005)
    readings = [days_of({**fields, "year": x + passed - np.fmin.reduce(passed)}) for x in firsts]
    readings = [x for x in readings if len(known(x)) == max(map(len, map(known, readings)))]
    readings = [x for x in readings if len({*np.diff(np.unique(known(x)))}) == 1] or readings
    if year is None and np.nansum(np.ptp(readings, axis=0)):
        raise ValueError(
            "The dates have no year, so the length of February is not known: give the year of "
            "the earliest one with --year."
        )
    return readings[0]


def orders_for(day_first: bool | None) -> list[bool]:
    """Whether the day comes first, in each order that is allowed."""
    return [False, True] if day_first is None else [day_first]


def chosen_order(readings: list[np.ndarray], clock: np.ndarray | float, example: str) -> int:
    """Of days and months: the one that reads most dates, and then in which the times run on."""
    counts = [len(known(days)) for days in readings]
    fullest = [place for place, count in enumerate(counts) if count == max(counts)]
    steps = [np.diff(known(DAY * days + clock)) for days in readings]
    first, *others = [place for place in fullest if runs_one_way(steps[place])] or fullest
    if others and max(counts) == len(readings[0]) and (steps[first] != steps[others[0]]).any():
        raise ValueError(
            f"Dates such as {example!r} may start with the day or the month: "
            "say which, with --day-first or --month-first."
        )
    return first


def with_century(years: np.ndarray) -> np.ndarray:
    """Years of two digits get the centuries that bring them closest together."""
    if not len(years) or years.max() > 99:
        return years
    distinct = np.unique(years)
    first = distinct[np.diff(distinct, prepend=distinct[-1] - 100).argmax()]
    return np.where((years >= first) & (first > distinct[0]), 1_900, 2_000) + years


def carried(times: np.ndarray, period: float = DAY) -> np.ndarray:
    """Times that turn back only by most of a `period` have passed its end, such as midnight."""
    steps, later = np.diff(given := known(times)), times.copy()
    way = direction(given)
    if not (turns := way * steps < -period / 2).any() or np.ptp(given) >= period:
        return times
    later[~np.isnan(times)] += way * period * np.r_[0, turns.cumsum()]
    return later if runs_one_way(np.diff(known(later))) else times


def direction(times: np.ndarray) -> int:
    return -1 if np.nansum(np.sign(np.diff(times))) < 0 else 1


def runs_one_way(steps: np.ndarray) -> bool:
    return not ((steps < 0).any() and (steps > 0).any())


def unevenness(steps: np.ndarray) -> float:
    """Beyond that of the months."""
    return max(steps.std() / abs(steps.mean()) - 0.05, 0.0) if steps.any() else 0.0
