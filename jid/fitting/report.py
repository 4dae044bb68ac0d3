"""Fits and relations as text."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jid.formula.formula import is_product
from jid.runtime.arrays import norm, ratio
from jid.solver.certificate import Status

if TYPE_CHECKING:
    from jid.fitting.fit import Equation, Fit

_WIDTH = 100
_MOST_DIGITS = 7
_POOR = 0.25
_MOST_LISTED = 12
_MOST_RELATIONS, _MOST_GUESSED, _LONGEST_RELATION = 6, 6, 8
# Lines break between terms only: this stands for the spaces inside one until they are wrapped.
_GLUE = "\0"


def fit(result: "Fit") -> str:
    lines = [equation(each) for each in result.equations]
    # Where the error is as large as the signal, any relation would hold.
    sound = [each for each in result.equations if not each.residual > _POOR]
    found = [relation(row, each.terms) for each in sound for row in each.relations]
    if found := list(dict.fromkeys(found)):
        lines += ["", "Relations that hold on these data, to within their error:"]
        lines += [_wrapped(text, "  ") for text in found[:_MOST_RELATIONS]]
        lines += [f"  and {len(found) - _MOST_RELATIONS} more"] * (len(found) > _MOST_RELATIONS)
    if advice := result.advice:
        lines += ["", "What to do next:", *(_wrapped(text, "  - ") for text in advice)]
    return "\n".join(lines)


class Shown(NamedTuple):
    """The digits of the terms to show, by place. They are only a guess unless they were `found`."""

    digits: dict[int, str]
    found: bool
    incomplete: bool


def shown_terms(result: "Equation") -> Shown:
    """The terms clear of their bounds or, if there are none, the strongest of the closest fit."""
    values, bounds = result.coefficients, result.error_bounds
    clear = np.flatnonzero(np.abs(values) > bounds).tolist()
    if clear:
        digits = {place: _digits(values[place], bounds[place]) for place in clear}
        return Shown(digits, True, bool(np.isinf(bounds).any()))
    used = np.flatnonzero(np.nan_to_num(values))
    strength = np.abs(ratio(values, norm(result.scatter, axis=1)))[used]
    strongest = np.sort(used[np.argsort(-strength)[:_MOST_GUESSED]]).tolist()
    return Shown(
        {place: f"{values[place]:.3g}" for place in strongest}, False, len(used) > len(strongest)
    )


def equation(result: "Equation") -> str:
    """The terms that the data support. One within its bound of zero is listed, not shown."""
    if result.status == Status.INVALID:
        return f"{result.target} = ?\n    invalid: the terms or the target are not finite"
    rows = list(zip(result.terms, result.coefficients, result.error_bounds, strict=True))
    shown = shown_terms(result)
    parts = [_part(digits, result.terms[place]) for place, digits in shown.digits.items()]
    notes = [f"{result.status}: rank {result.rank} of {len(rows)}, residual {result.residual:.1e}"]
    if result.standard_errors is not None:
        errors = [f"{result.terms[k]} ±{_up(result.standard_errors[k])}" for k in shown.digits]
        notes.append("standard errors: " + listed(errors))
    if result.status == Status.MISFIT:
        notes[0] += "; this is only the closest fit, with no bounds"
        return _block(f"{result.target} ≈ {_sum(parts + ['…'] * shown.incomplete)}", notes)

    unknown = [term for term, _, bound in rows if math.isinf(bound)]
    zero = [(term, bound) for term, value, bound in rows if abs(value) <= bound < math.inf]
    if shown.found:
        bounds = [f"{result.terms[k]} ±{_up(result.error_bounds[k])}" for k in shown.digits]
        notes.append("bounds: " + listed(bounds))
    elif parts and (result.residual < 2 * _POOR or result.standard_errors is not None):
        notes.insert(1, f"best guess, not a finding: {_sum(parts + ['…'] * shown.incomplete)}")
    if zero and (shown.found or len(zero) > _MOST_GUESSED):
        notes.append(
            f"zero to within ±{_up(max(b for _, b in zero))}: " + listed([t for t, _ in zero])
        )
    elif zero:
        notes.append("bounds: " + listed([f"{term} ±{_up(bound)}" for term, bound in zero]))
    if unknown:
        many = f"{len(unknown)} of the {len(rows)} terms"
        notes.append("undetermined: " + (many if len(unknown) > _MOST_LISTED else listed(unknown)))
    parts = parts * shown.found + ["(undetermined)"] * bool(unknown)
    return _block(f"{result.target} = {_sum(parts or ['(nothing clear of its bound)'])}", notes)


def relation(vector: np.ndarray, terms: Sequence[str]) -> str:
    """Such as `S + I + R = 1`: a constant goes to the right, or else the negative terms do."""
    used = [(terms[index], vector[index]) for index in np.flatnonzero(vector).tolist()]
    if len(used) > _LONGEST_RELATION:
        return f"a relation among {len(used)} terms"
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
