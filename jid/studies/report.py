"""Fits and relations as text."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jid.base.formula import is_product
from jid.solver.certificate import Status

if TYPE_CHECKING:
    from jid.studies.fit import Equation, Fit

_WIDTH = 100
_MOST_DIGITS = 7
_MOST_LISTED = 12
_MOST_RELATIONS = 6
# Lines break between terms only: this stands for the spaces inside one until they are wrapped.
_GLUE = "\0"


def fit(result: "Fit") -> str:
    lines = [equation(each) for each in result.equations]
    found = [relation(row, each.terms) for each in result.equations for row in each.relations]
    if found := list(dict.fromkeys(found)):
        lines += ["", "Relations that hold on these data:"]
        lines += [_wrapped(text, "  ") for text in found[:_MOST_RELATIONS]]
        lines += [f"  and {len(found) - _MOST_RELATIONS} more"] * (len(found) > _MOST_RELATIONS)
    if advice := result.advice:
        lines += ["", "What to do next:", *(_wrapped(text, "  - ") for text in advice)]
    return "\n".join(lines)


def equation(result: "Equation") -> str:
    """The terms that the data support. One within its bound of zero is listed, not shown."""
    if result.status == Status.INVALID:
        return f"{result.target} = ?\n    invalid: the terms or the target are not finite"
    rows = list(zip(result.terms, result.coefficients, result.error_bounds, strict=True))
    summary = f"{result.status}: rank {result.rank} of {len(rows)}, residual {result.residual:.1e}"
    if result.status == Status.MISFIT:
        parts = [_part(f"{value:.3g}", term) for term, value, _ in rows if value != 0]
        notes = [summary + "; this is only the closest fit, with no bounds"]
        return _block(f"{result.target} ≈ {_sum(parts)}", notes)

    found = [(term, value, bound) for term, value, bound in rows if abs(value) > bound]
    unknown = [term for term, _, bound in rows if math.isinf(bound)]
    zero = [(term, bound) for term, value, bound in rows if abs(value) <= bound < math.inf]
    parts = [_part(_digits(value, bound), term) for term, value, bound in found]
    parts += ["(undetermined)"] * bool(unknown)
    parts += ["(nothing clear of its bound)"] * (not parts)
    notes = [summary]
    if found:
        notes.append("bounds: " + listed([f"{term} ±{_up(bound)}" for term, _, bound in found]))
    if zero:
        widest = _up(max(bound for _, bound in zero))
        notes.append(f"zero to within ±{widest}: " + listed([term for term, _ in zero]))
    if unknown:
        notes.append("undetermined: " + listed(unknown))
    return _block(f"{result.target} = {_sum(parts)}", notes)


def relation(vector: np.ndarray, terms: Sequence[str]) -> str:
    """Such as `S + I + R = 1`: a constant goes to the right, or else the negative terms do."""
    used = [(terms[index], vector[index]) for index in np.flatnonzero(vector).tolist()]
    constant = {"1"} < {term for term, _ in used}
    moves = [term == "1" if constant else value < 0 for term, value in used]
    sides = list(zip(used, moves, strict=True))
    left = [_part(f"{value:.3g}", term) for (term, value), moved in sides if not moved]
    right = [_part(f"{-value:.3g}", term) for (term, value), moved in sides if moved]
    return f"{_sum(left)} = {_sum(right)}".replace(_GLUE, " ")


def listed(items: Sequence[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def _digits(value: float, bound: float) -> str:
    known = math.log10(abs(value) / bound) if bound > 0 else _MOST_DIGITS
    return f"{value:.{min(int(known) + 2, _MOST_DIGITS)}g}"


def _up(bound: float) -> str:
    """Two digits, rounded up: a printed bound must hold too."""
    if bound == 0:
        return "0"
    unit = 10.0 ** (math.floor(math.log10(bound)) - 1)
    return f"{math.ceil(bound / unit) * unit:.2g}"


def _part(number: str, term: str) -> str:
    factor = term if is_product(term) else f"({term})"
    if term == "1":
        return number
    return number.removesuffix("1") + factor if number in ("1", "-1") else f"{number}*{factor}"


def _sum(parts: Sequence[str]) -> str:
    signed = [f"-{_GLUE}{p[1:]}" if p[0] == "-" else f"+{_GLUE}{p}" for p in parts[1:]]
    return " ".join([*parts[:1], *signed]) or "0"


def _block(head: str, notes: Sequence[str]) -> str:
    return "\n".join([_wrapped(head, ""), *(_wrapped(note, "    ") for note in notes)])


def _wrapped(text: str, lead: str) -> str:
    lines = textwrap.fill(
        text,
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * (len(lead) + 2 * (not lead.strip())),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines.replace(_GLUE, " ")
