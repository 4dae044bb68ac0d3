"""Column headers as names that a formula can hold."""

import collections
import re
import unicodedata
from collections.abc import Collection, Sequence

_BRACKETS = re.compile(r"\(.*?\)|\[.*?\]|\{.*?\}|（.*?）")
# Names of a time column, the surest first.
TIME_NAMES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        "(?-i:t)",
        "time|times|zeit|temps|tiempo|tempo|tijd|tout|x_value|x_axis",
        "(elapsed|sim|rel)_?time|t(ime)?_(s|secs?|seconds|ms|us|ns|mins?|minutes|h|hrs?|hours|d|days)",
        "timestamps?|date_?time|date|datum|elapsed(_.*)?|yyyy_?(mm|ww).*|hhmm(ss)?|min_sec|mm_ss",
        "(milli|micro|nano)?seconds?|secs?|ms|minutes?|hours?|days?|weeks?|months?|quarter|years?|(?-i:tt)",
        "(.*_|run|up)?time(_?point|step|ms|stamp)?(_.*)?|millis|micros|mins?|hrs?|ts|epoch|clock"
        "|(year|epi|iso)_?(week|month)|(?-i:.*[a-z]Time.*|Time[A-Z].*)",
    )
]
DATE = re.compile("date|datum", re.IGNORECASE)
# The names of a date's parts. Of two columns called mm, the first is the month.
PARTS = {
    **{"year": "year|yr|yy|yyyy|jahr", "quarter": "quarter|qtr", "month": "month|mon?|mm|monat"},
    **{"week": "week|wk", "day": "day|dy|dd|tag", "ordinal": "doy|day_?of_?year|j?day|julian_?day"},
    **{"hour": "hour|hr|hh|stunde", "minute": "minute|min?|mn|mm(_2)?", "second": "second|sec|ss"},
    "millisecond": "ms|msec|millis|millitm|milliseconds?",
}
_MONTHS = "january february march april may june july august september october november december"
MONTH = "|".join(f"{name[:3]}(?:{name[3:]}|t)?(?![a-z])" for name in _MONTHS.split())
MONTH_NUMBERS = {name[:3]: number for number, name in enumerate(_MONTHS.split(), 1)}
RUN = re.compile(
    r"((bio|tech)\w*?)?(run|rep|replicate|repeat|trial|subject|subj|patient|participant|animal"
    r"|mouse|individual|id|experiment|exp|batch|well|trajectory|traj)s?_?(id|no|nr|num|number)?",
    re.IGNORECASE,
)
# What pandas and R call the index that they save.
INDEX = re.compile(r"|Unnamed: [\d.]+|[Ii]ndex|level_0|__index_level_0__|\.\.\.\d+")


def short_names(headers: Sequence[str], reserved: Collection[str] = ()) -> list[str]:
    """`algae (10^6 cells/ml)` is `algae`. Brackets stay only where they tell two columns apart."""
    short = [_word(_BRACKETS.sub(" ", header)) for header in headers]
    counts = collections.Counter(short)
    names: list[str] = []
    for place, (header, name) in enumerate(zip(headers, short, strict=True)):
        name = (name if name and counts[name] == 1 else _word(header)) or f"x{place + 1}"
        stem, copy = name, 1
        while name in names or name in reserved:
            copy += 1
            name = f"{stem}_{copy}"
        names.append(name)
    return names


def names_time(name: str, ranks: int = len(TIME_NAMES)) -> bool:
    """By one of the surest `ranks`."""
    return any(pattern.fullmatch(name) for pattern in TIME_NAMES[:ranks])


def matching(wanted: str, names: Sequence[str]) -> str | None:
    """That name, or else the only one that differs from it by case alone."""
    alike = [name for name in names if name.casefold() == wanted.casefold()]
    return wanted if wanted in names else alike[0] if len(alike) == 1 else None


def _word(text: str) -> str:
    word = re.sub(r"[\W_]+", "_", unicodedata.normalize("NFC", text)).strip("_")
    return f"x{word}" if word[:1].isdigit() else word
