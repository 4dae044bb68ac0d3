"""What a table's cells hold: numbers in any common spelling, times, nothing, or text."""

import re
from collections.abc import Iterable

import pandas as pd

MISSING = frozenset(
    {"", "nan", "-nan", "na", "n/a", "n.a.", "#n/a", "null", "none", "nat", "-", "--", "—", "?"}
)
_GROUPS = r"\d{1,3}(?:[%s '’\u00a0\u202f]\d{3})+"
_TAIL = r"(?:[eEdD][-+]?\d+)?"
# For each decimal mark, the numbers that it may spell, with or without groups of thousands.
_NUMBER = {
    mark: re.compile(
        rf"[-+−]?(?:(?:(?:\d+|{_GROUPS % other})(?:[{mark}]\d*)?|[{mark}]\d+){_TAIL}|(?i:inf))"
    )
    for mark, other in (".,", ",.")
}
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    rf"\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d{{4}}-\d\d|([a-z]+,? )?"
    rf"(\d\d?[a-z.]*[ -]{_MONTH}[ -]|{_MONTH} (\d\d?[a-z]*,? )?)\d{{2,4}}"
)
_CLOCK = r"\d+:\d\d(:\d\d)?([.,]\d+)?( ?[ap]m)?( ?(z|utc|gmt|[-+]\d\d:?\d\d))?"
_TIME = re.compile(rf"({_DATE})((t|,? +){_CLOCK})?|{_CLOCK}", re.IGNORECASE)
_WITH_UNIT = r"^([$€£¥]?) ?([-+−]?[\d.,]*\d) ?((?:[^\W\d]|[%°$€£])[^\s,;|]{0,11})?$"


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def is_time(cell: str) -> bool:
    return bool(_TIME.fullmatch(cell))


def is_value(cell: str) -> bool:
    return is_number(cell) or is_time(cell)


def has_unit(cell: str) -> bool:
    return bool(re.match(_WITH_UNIT, cell))


def is_text(cell: str) -> bool:
    return not (is_missing(cell) or is_value(cell))


def decimal_mark(cells: Iterable[str], separator: str) -> str:
    """The mark under which most of the numbers can be read."""
    numbers = [cell for cell in cells if is_number(cell) and re.search("[.,]", cell)]
    # 0,125 and 0.125 hold no thousands.
    read = {
        mark: sum(
            bool(pattern.fullmatch(cell)) and not re.match(rf"[-+−]?0[^{mark}\deEdD]", cell)
            for cell in numbers
        )
        for mark, pattern in _NUMBER.items()
    }
    if read["."] != read[","]:
        return max(read, key=read.__getitem__)
    commas = [cell for cell in numbers if "," in cell]
    if commas and (separator != ";" or len(commas) < len(numbers)):
        raise ValueError(
            f"{commas[0]!r} may hold a decimal comma or thousands: say which mark is the decimal "
            "one, with --decimal."
        )
    return "," if commas else "."


def numbers(cells: pd.Series, mark: str) -> pd.Series:
    """Stripped text as floats, less any unit that all cells share; NaN where it is no number."""
    parts = cells.dropna().str.extract(_WITH_UNIT).fillna("")
    if (parts[1] != "").all() and parts[0].nunique() == parts[2].nunique() == 1:
        cells = parts[1].reindex(cells.index)
    plain = cells.where(cells.str.fullmatch(_NUMBER[mark].pattern, na=False), "nan").astype(object)
    spelling = str.maketrans(f"{mark}−dD", ".-ee", ".,".replace(mark, "") + " '’\u00a0\u202f")
    return plain.str.translate(spelling).astype(float)
