"""Dates and clock times that are written as numbers: in one, as 202403 is, or in several."""

import re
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
_FIELDS = {
    **{"yyyy": "year", "yy": "year", "q": "quarter", "ww": "week", "ddd": "ordinal", "dd": "day"},
    **{"hh": "hour", "mm": "month", "ss": "second"},
}
_FIELD = "|".join(_FIELDS)
_SYNONYMS = {
    **{r"(?i)\bm(in|m)?s?\.s(ec|s)?s?\b": "mm.ss", r"(?i)\b(hr?s?|hours?)\.m(in|m)?s?\b": "hh.mm"},
    "%[YG]": "yyyy",
    **{"%y": "yy", "%[mM]": "mm", "%V": "ww", "%j": "ddd", "%d": "dd", "%H": "hh", "%S": "ss"},
}
_DATES = "yyyymmddhhmmss yyyymmddhhmm yyyymmddhh yyyymmdd yyyyddd yyyymm yyyyww yyyy.mm yyyy.q"
_CALENDAR = r"date|datum|month|week|quarter|period"
# What the numbers under a header may be, besides plain ones. The first header that fits counts.
_LAYOUTS = {
    "week": "yyyyww yyyy.ww yyyymmdd",
    _CALENDAR: f"{_DATES} yyyyq yymmdd ddmmyy mmddyy ddmmyyyy mmddyyyy mm.yyyy",
    r"[(\[](min\w*|h|hrs?|hours?)[)\]]": "mm.ss hh.mm",
    r"[(\[]\W*([mµμunp]?s|\w*sec\w*|d|days?|a|yr?|years?)[)\]]": "",
    "": f"{_DATES} hhmmss hhmm mm.ss hh.mm",
}


def layout_in(text: str) -> str:
    """The one that a header or a time format spells out, such as yyyymmdd or mm.ss; or none."""
    for pattern, spelling in _SYNONYMS.items():
        text = re.sub(pattern, spelling, text)
    found = re.search(rf"(?<![a-z])(?>{_FIELD})(?:\.?(?:{_FIELD}))+(?![a-z])", text.lower())
    return re.sub(r"ss\.s+", "ss", found[0]) if found else ""


def of_digits(column: np.ndarray, header: str, time_format: str | None) -> np.ndarray | None:
    """Seconds, if the numbers spell dates or clock times. None if they are plain numbers."""
    given = ~np.isnan(column)
    if time_format == "number" or not given.any():
        return None
    numbers, seconds = column[given], column.copy()
    layout = layout_in(time_format or header)
    if not (layout or time_format) and not (layout := _evident(numbers, header)):
        return None
    if (reading := _decoded(numbers, layout)) is None:
        raise ValueError(
            f"The times in {header!r} are not all {time_format or layout}: give their layout, "
            "or the word number, with --time-format."
        )
    seconds[given] = reading
    return seconds


def _evident(numbers: np.ndarray, header: str) -> str:
    """The steps of a wrong reading leap wherever a minute, a day or a year ends."""
    layouts = next(layouts for name, layouts in _LAYOUTS.items() if re.search(name, header, re.I))
    distinct, firsts = np.unique(numbers, return_index=True)
    readings = {n: x for n in layouts.split() if (x := _decoded(numbers, n)) is not None}
    if "yyyymm" in readings:
        readings.pop("yyyyww", None)
    if not readings:
        return ""
    plain = np.diff(distinct)
    steps = {name: np.diff(np.sort(carried(times)[firsts])) for name, times in readings.items()}
    best = min(steps, key=lambda layout: _unevenness(steps[layout]))
    dated, uneven = "yy" in best, _unevenness(steps[best])
    rivals = [name for name in steps if _unevenness(steps[name]) <= 2 * uneven]
    alone = all(np.allclose(steps[name], steps[best]) for name in rivals)
    # Many plain times near zero pass for clock times, so those need far steadier steps.
    weak = not dated and (numbers[0] < 1e4 or "." in best)
    steadier = uneven < _unevenness(plain) / (10 if weak and "." not in best else 2)
    named = dated and "." not in best and re.search(_CALENDAR, header, re.I)
    if alone and (steadier or named or best in ("yyyymmdd", "yyyymmddhhmm", "yyyymmddhhmmss")):
        return best
    if not dated:
        alike = np.allclose(plain, steps[best])
    elif "." in best:
        alike = bool((plain > 1 - 1e-6).all())
    else:
        # Numbers that keep pace with the dates count them rightly, in a unit of their own.
        alike = _unevenness(steps[best] / plain) == 0
    # Uneven times have no leaps to see, but plain ones would not always stop short of 60.
    digits = (numbers * (100 if "." in best else 1)).round()
    ends = np.unique(digits[digits >= 100] % 100)
    avoiding = _unevenness(plain) > 0 and len(ends) >= 12 and len(np.unique(ends // 10)) >= 5
    if steadier or named or not (alike or (weak and not avoiding)):
        layouts = " or ".join(map(str.upper, rivals))
        raise ValueError(
            f"The times in {header!r} may be plain numbers or {layouts}: say which, as in "
            f"--time {header!r} --time-format {best} (or --time-format number)."
        )
    return ""


def _unevenness(steps: np.ndarray) -> float:
    """Beyond that of the months."""
    return max(steps.std() / steps.mean() - 0.05, 0.0) if steps.any() else 0.0


def _decoded(numbers: np.ndarray, layout: str) -> np.ndarray | None:
    """Seconds, if all of the numbers fit the layout."""
    parts = re.findall(_FIELD, layout)
    digits = (numbers * 10 ** len(layout.partition(".")[2])).round(4) if "." in layout else numbers
    if "yy" in layout and not 10 ** (len("".join(parts)) - 2) <= digits.min():
        return None
    fields = {}
    for place, part in reversed(list(enumerate(parts))):
        minutes = part == "mm" and ("yy" not in layout or "hh" in parts[:place])
        digits, field = divmod(digits, 10 ** len(part)) if place else (0, digits)
        fields["minute" if minutes else _FIELDS[part]] = field
        if (part == "yyyy" and field.min() < 1_800) or (part == "yy" and field.max() > 99):
            return None
    # A duration such as 75.30 has no end to its first field.
    open_ended = list(fields)[-1:] if layout in ("mm.ss", "hh.mm") else []
    if not fields or not all(fits(n, values, n in open_ended) for n, values in fields.items()):
        return None
    dates = days_of(fields) * DAY if "year" in fields else 0 * numbers
    seconds = dates + sum(SECONDS[name] * fields[name] for name in fields if name in SECONDS)
    return None if np.isnan(seconds).any() else seconds.round(6)


def fits(field: str, values: np.ndarray, open_ended: bool = False) -> bool:
    low, high = RANGES[field]
    within = len(values) > 0 and low <= values.min() and (open_ended or values.max() < high)
    return within and ("second" in field or not splits(values))


def days_of(fields: Mapping[str, np.ndarray]) -> np.ndarray:
    """Since the first, from a year and its parts. NaN where there is no such date."""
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
        days = min(both, key=lambda each: _unevenness(np.diff(np.sort(each[firsts]))))
    else:
        end = start + (1 if "day" in whole else 12)
        days += whole.get("day", whole.get("ordinal", 1)) - 1
        days[days >= end.astype("datetime64[D]").astype(float)] = np.nan
    found[given] = days
    return found - np.fmin.reduce(found)


def with_century(years: np.ndarray) -> np.ndarray:
    """Years of two digits get the centuries that bring them closest together."""
    if not len(years) or years.max() > 99:
        return years
    distinct = np.unique(years)
    first = distinct[np.diff(distinct, prepend=distinct[-1] - 100).argmax()]
    return np.where((years >= first) & (first > distinct[0]), 1_900, 2_000) + years


def carried(seconds: np.ndarray) -> np.ndarray:
    """A clock that only ever falls by most of a day has passed midnight."""
    times, later = known(seconds), seconds.copy()
    if not (len(times) and np.ptp(times) < DAY and (falls := np.diff(times) < -DAY / 2).any()):
        return seconds
    later[~np.isnan(seconds)] += DAY * np.r_[0, falls.cumsum()]
    return later if (np.diff(known(later)) >= 0).all() else seconds
