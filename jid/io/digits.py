"""Dates and clock times that are written as one number, as 202403 is."""

import re

import numpy as np
import pandas as pd

from jid.io import dates
from jid.io.columns import splits
from jid.io.dates import DAY, SECONDS, Hints, carried, fits, unevenness
from jid.io.names import DATE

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
_YEARLESS = "dd.mm mm.dd"
_DATES = "yyyymmddhhmmss yyyymmddhhmm yyyymmddhh yyyymmdd yyyyddd yyyymm yyyyww yyyy.mm yyyy.q"
_CALENDAR = r"date|datum|month|week|quarter|period"
# What the numbers under a header may be, besides plain ones. The first header that fits counts.
_LAYOUTS = {
    "week": "yyyyww yyyy.ww yyyymmdd",
    _CALENDAR: f"{_DATES} yyyyq yymmdd ddmmyy mmddyy ddmmyyyy mmddyyyy mm.yyyy {_YEARLESS}",
    r"[(\[](min\w*|h|hrs?|hours?)[)\]]": "mm.ss hh.mm",
    r"[(\[]\W*([mµμunp]?s|\w*sec\w*|d|days?|a|yr?|years?)[)\]]": "",
    "": f"{_DATES} hhmmss hhmm mm.ss hh.mm {_YEARLESS}",
}


def layout_in(text: str) -> str:
    """The one that a header or a time format spells out, such as yyyymmdd or mm.ss; or none."""
    for pattern, spelling in _SYNONYMS.items():
        text = re.sub(pattern, spelling, text)
    found = re.search(rf"(?<![a-z])(?>{_FIELD})(?:\.?(?:{_FIELD}))+(?![a-z])", text.lower())
    return re.sub(r"ss\.s+", "ss", found[0]) if found else ""


def of_digits(column: np.ndarray, header: str, hints: Hints) -> np.ndarray | None:
    """Seconds, if the numbers spell dates or clock times. None if they are plain numbers."""
    given, time_format = ~np.isnan(column), hints.time_format
    if time_format == "number" or not given.any():
        return None
    numbers, seconds = column[given], column.copy()
    layout = layout_in(time_format or header)
    if not (layout or time_format) and hints.day_first is not None and DATE.search(header):
        layout = _YEARLESS.split()[not hints.day_first]
        layout = layout if splits(numbers) and _decoded(numbers, layout) is not None else ""
    if not (layout or time_format) and not (layout := _evident(numbers, header)):
        return None
    if (reading := _decoded(numbers, layout, hints)) is None:
        raise ValueError(
            f"The times in {header!r} are not all {time_format or layout}: give their layout, "
            "or the word number, with --time-format."
        )
    seconds[given] = reading
    return seconds


def clock_layout(numbers: np.ndarray) -> str:
    """That of a time of day which all these numbers fit, if they differ; or none."""
    if len(np.unique(numbers)) < 2:
        return ""
    layout = "hh.mm" if numbers.max() <= 24 else "hhmm" if numbers.max() <= 2_400 else "hhmmss"
    return "" if _decoded(numbers, layout) is None else layout


def _evident(numbers: np.ndarray, header: str) -> str:
    """The steps of a wrong reading leap wherever a minute, a day or a year ends."""
    layouts = next(layouts for name, layouts in _LAYOUTS.items() if re.search(name, header, re.I))
    distinct, firsts = np.unique(numbers, return_index=True)
    readings = {n: x for n in layouts.split() if (x := _decoded(numbers, n)) is not None}
    if "yyyymm" in readings:
        readings.pop("yyyyww", None)
    calendar, rows = re.search(_CALENDAR, header, re.I), np.sort(firsts)
    plain = np.diff(distinct)
    for layout in readings.keys() & _YEARLESS.split():
        # Only the order of the rows shows such dates, and any small decimals may pass for them.
        own, steps_in_rows = np.diff(readings[layout][rows]), np.diff(numbers[rows])
        likely = calendar or unevenness(own) < unevenness(steps_in_rows) / 10
        if likely and dates.runs_one_way(own) and unevenness(own / steps_in_rows):
            plain = steps_in_rows
        else:
            del readings[layout]
    if not readings:
        return ""
    steps = {name: np.diff(np.sort(carried(x, DAY)[firsts])) for name, x in readings.items()}
    best = min(steps, key=lambda layout: unevenness(steps[layout]))
    dated, uneven = "yy" in best or "dd" in best, unevenness(steps[best])
    rivals = [name for name in steps if unevenness(steps[name]) <= 2 * uneven]
    alone = all(np.allclose(steps[name], steps[best]) for name in rivals)
    # Many plain times near zero pass for clock times, so those need far steadier steps.
    weak = not dated and (numbers[0] < 1e4 or "." in best)
    steadier = uneven < unevenness(plain) / (10 if weak and "." not in best else 2)
    steadier &= "." not in best or splits(numbers)
    named = dated and "." not in best and calendar
    if alone and (steadier or named or best in ("yyyymmdd", "yyyymmddhhmm", "yyyymmddhhmmss")):
        return best
    # Numbers that keep pace with the dates count them rightly, in a unit of their own.
    paced = (plain > 1 - 1e-6).all() if "." in best else unevenness(steps[best] / plain) == 0
    paced &= not (best in _YEARLESS.split() and DATE.search(header))
    alike = paced if dated else np.allclose(plain, steps[best])
    # Uneven times have no leaps to see, but plain ones would not always stop short of 60.
    digits = (numbers * (100 if "." in best else 1)).round()
    ends = np.unique(digits[digits >= 100] % 100)
    avoiding = unevenness(plain) > 0 and len(ends) >= 12 and len(np.unique(ends // 10)) >= 5
    if steadier or named or not (alike or (weak and not avoiding)):
        layouts = " or ".join(map(str.upper, rivals))
        raise ValueError(
            f"The times in {header!r} may be plain numbers or {layouts}: say which, as in "
            f"--time {header!r} --time-format {best} (or --time-format number). With a clock in "
            "the next column, give both layouts, as in 'ddmmyy hhmmss'."
        )
    return ""


def _decoded(numbers: np.ndarray, layout: str, hints: Hints | None = None) -> np.ndarray | None:
    """Seconds, if all of the numbers fit the layout."""
    parts = re.findall(_FIELD, layout)
    digits = (numbers * 10 ** len(layout.partition(".")[2])).round(4) if "." in layout else numbers
    # A number has lost the zeros of a year such as 00, which only a stated layout puts back.
    if "yy" in layout and not hints and not 10 ** (len("".join(parts)) - 2) <= digits.min():
        return None
    fields = {}
    for place, part in reversed(list(enumerate(parts))):
        minutes = part == "mm" and (not re.search("yy|dd", layout) or "hh" in parts[:place])
        digits, field = divmod(digits, 10 ** len(part)) if place else (0, digits)
        fields["minute" if minutes else _FIELDS[part]] = field
        if (part == "yyyy" and field.min() < 1_800) or (part == "yy" and field.max() > 99):
            return None
    # Plain decimals pass for months and days too easily to guess that.
    if layout == "dd.mm" or (layout == "mm.dd" and hints):
        fields = _unpadded(fields, _FIELDS[parts[-1]])
    # A duration such as 75.30 has no end to its first field.
    open_ended = list(fields)[-1:] if layout in ("mm.ss", "hh.mm") else []
    if not fields or not all(fits(n, values, n in open_ended) for n, values in fields.items()):
        return None
    days = dates.since_first(dates.days_of(fields, hints))
    seconds = np.sum([SECONDS.get(name, 0) * x for name, x in fields.items()], axis=0) + DAY * days
    return None if np.isnan(seconds).any() else seconds.round(6)


def _unpadded(fields: dict[str, np.ndarray], last: str) -> dict[str, np.ndarray]:
    """As a number, 1.3 is 1.30. Where both are dates, the one nearer the rows around it counts."""
    padded = fields[last]
    if (padded < 10).any():
        return fields
    short = np.where(padded % 10, padded, padded / 10)
    doubtful = (short < padded) & (padded < dates.RANGES[last][1])
    places = [dates.place_in_year(fields | {last: each}) for each in (short, padded)]
    sure = pd.Series(places[0]).mask(doubtful)
    around = np.stack([sure.ffill(), sure.bfill()])
    sides = dates.direction(sure.dropna().to_numpy()) * np.array([[1], [-1]])
    gaps = [np.nansum((sides * (x - around) % dates.YEAR) ** 2, axis=0) for x in places]
    return fields | {last: np.where(doubtful & (gaps[1] <= gaps[0]), padded, short)}
