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
_TIME = re.compile(
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T,]+\d.*)?|\d{4}-\d\d|\d+:\d\d(:\d\d)?([.,]\d+)?( ?[ap]m)?"
    r"|(\w+,? )?(\d{1,2}\w*\.?[ -])?"
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?[ -]\d.*",
    re.IGNORECASE,
)


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def is_time(cell: str) -> bool:
    return bool(_TIME.fullmatch(cell))


def is_value(cell: str) -> bool:
    return is_number(cell) or is_time(cell)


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
    """Stripped text as floats; NaN where it is no number."""
    plain = cells.where(cells.str.fullmatch(_NUMBER[mark].pattern, na=False), "nan").astype(object)
    spelling = str.maketrans(f"{mark}−dD", ".-ee", ".,".replace(mark, "") + " '’\u00a0\u202f")
    return plain.str.translate(spelling).astype(float)
