"""Sums, relations and lists as wrapped text."""

import textwrap
from collections.abc import Sequence

import numpy as np

from jid.formula.formula import is_product

_WIDTH = 100
MOST_LISTED = 12
_LONGEST_RELATION = 8
# Lines break between terms only: this stands for the spaces inside one until they are wrapped.
_GLUE = "\0"


def relation(vector: np.ndarray, terms: Sequence[str]) -> str:
    """Such as `S + I + R = 1`: a constant goes to the right, or else the negative terms do."""
    used = [(terms[index], vector[index]) for index in np.flatnonzero(vector).tolist()]
    if len(used) > _LONGEST_RELATION:
        return f"a relation among {len(used)} terms"
    constant = {"1"} < {term for term, _ in used}
    moves = [term == "1" if constant else value < 0 for term, value in used]
    sides = list(zip(used, moves, strict=True))
    left = [product(f"{value:.3g}", term) for (term, value), moved in sides if not moved]
    right = [product(f"{-value:.3g}", term) for (term, value), moved in sides if moved]
    return f"{summed(left)} = {summed(right)}".replace(_GLUE, " ")


def listed(items: Sequence[str]) -> str:
    rest = len(items) - MOST_LISTED
    return ", ".join(items[:MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def product(number: str, term: str) -> str:
    factor = term if is_product(term) else f"({term})"
    if term == "1":
        return number
    return number.removesuffix("1") + factor if number in ("1", "-1") else f"{number}*{factor}"


def summed(parts: Sequence[str]) -> str:
    signed = [f"-{_GLUE}{p[1:]}" if p[0] == "-" else f"+{_GLUE}{p}" for p in parts[1:]]
    return " ".join([*parts[:1], *signed]) or "0"


def wrapped(text: str, lead: str) -> str:
    lines = textwrap.fill(
        text,
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * (len(lead) + 2 * (not lead.strip())),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines.replace(_GLUE, " ")
