"""The calendar: from the fields of dates, such as their months and days, to days."""

from collections.abc import Iterable, Mapping, Sequence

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
    """Since 1970, or NaN where there is no such date. `year` is the first, if no field gives it."""
    if "year" not in fields:
        return _without_years(fields, year)
    valid = np.all([(RANGES[n][0] <= x) & (x < RANGES[n][1]) for n, x in fields.items()], axis=0)
    valid &= (fields["year"] > 99) == (fields["year"] > 99).any()
    whole = {name: values[valid].astype(int) for name, values in fields.items()}
    months = whole.get("month", 3 * whole.get("quarter", 1) - 2)
    start = (12 * (_with_century(whole["year"]) - 1970) + months - 1).astype("datetime64[M]")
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


def _without_years(fields: Mapping[str, np.ndarray], year: int | None) -> np.ndarray:
    """A year begins where the dates start again. A 29 February or even steps show a leap year."""
    if "month" not in fields:
        return fields.get("ordinal", fields.get("day", 0 * next(iter(fields.values()))))
    places = 31 * fields["month"] + fields.get("day", 0)
    passed = since_first(carried(places, 12 * 31) - places) / (12 * 31)
    firsts = [year] if year else range(2001, 2005)
    readings = _fullest({str(x): days_of({**fields, "year": x + passed}) for x in firsts}).values()
    even = [days for days in readings if len({*np.diff(np.unique(known(days)))}) == 1]
    if year is None and _differ(even or readings):
        raise ValueError(
            "The dates have no year, so the length of February is not known: give the year of "
            "the earliest one with --year."
        )
    return next(iter(even or readings))


def readings_of(fields: Sequence[np.ndarray], orders: Iterable[str]) -> dict[str, np.ndarray]:
    """The days under each order of the fields, such as "day month year", that reads the most."""
    named = {order: dict(zip(order.split(), fields, strict=True)) for order in orders}
    return _fullest({order: days_of(each, ANY_YEAR) for order, each in named.items()})


def likeliest(readings: Mapping[str, np.ndarray], clock: np.ndarray | float, example: str) -> str:
    """The order in which the times run on. A short year comes first only if far closer."""
    orders = [n for n, x in readings.items() if runs_one_way(np.diff(known(DAY * x + clock)))]
    first, *others = orders or readings
    span = {order: np.fmax.reduce(since_first(days)) for order, days in readings.items()}
    others = [n for n in others if n != "year month day" or span[n] < span[first] / 2]
    if _differ(readings[order] for order in (first, *others)):
        third = ". For the year, give --time-format, as in '%y-%m-%d'" * (
            "year month day" in others
        )
        raise ValueError(
            f"Dates such as {example!r} may start with the day or the month: say which, with "
            f"--day-first or --month-first{third}."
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


def _with_century(years: np.ndarray) -> np.ndarray:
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
