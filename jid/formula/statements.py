"""The text of a mechanism, cut into equations and events, and parsed."""

import itertools
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from jid.formula.expression import Expression
from jid.formula.logic import WORDS
from jid.formula.parsing import Vocabulary, names_in, parse_term, shifted_names_in

_RESERVED = ("t", "pi", "piecewise", *WORDS)


class Statement(NamedTuple):
    """`left = right`; or `when trigger: left = right; left = right`."""

    trigger: str
    sides: list[tuple[str, str]]

    @property
    def texts(self) -> list[str]:
        return [self.trigger, *itertools.chain(*self.sides)]


def statement_of(text: str) -> Statement:
    if event := re.fullmatch(r"\s*when\b([^:]+):(.*)", text, re.DOTALL):
        return Statement(event[1], [_sides(part) for part in event[2].split(";") if part.strip()])
    return Statement("", [_sides(text)])


def plain_names(texts: Iterable[str]) -> list[str]:
    """Those that are not called, and are no part of the language."""
    return [n for n in names_in(" , ".join(texts).replace("==", ",")) if n not in _RESERVED]


def late_names(texts: Iterable[str], functions: Collection[str]) -> list[str]:
    """Those that are called as `x(t - 1)` is."""
    called = dict.fromkeys(shifted_names_in(" , ".join(texts)))
    return [name for name in called if name not in (*functions, "dt", *_RESERVED)]


def parsed(text: str, functions: Collection[str]) -> Expression:
    """It may hold any names, and may call the `functions`."""
    words = Vocabulary(("t",), plain_names([text]), functions, whole_sides=True)
    return parse_term(" ".join(text.split()), words)


def _sides(text: str) -> tuple[str, str]:
    depths = list(itertools.accumulate((char == "(") - (char == ")") for char in text))
    signs = [m.start() for m in re.finditer("(?<![<>=!])=(?!=)", text) if not depths[m.start()]]
    if depths and depths[-1]:
        raise ValueError(f"The parentheses do not match in {text.strip()[:80]!r}.")
    if "~" in text or len(signs) != 1:
        raise ValueError(
            f"Write {text[:80]!r} with '=' once and named parameters, as in 'dt(x) = -k*x'."
        )
    return text[: signs[0]], text[signs[0] + 1 :]
