"""`Equation`: one identified equation, and its text."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from jid.fitting.report import MOST_LISTED, listed, product, summed, wrapped
from jid.formula.expression import Expression
from jid.formula.parsing import Vocabulary
from jid.runtime.arrays import norm, ratio
from jid.solver.certificate import Status

POOR_RESIDUAL = 0.25
_MOST_DIGITS = 7
_MOST_GUESSED = 6


class Equation(eqx.Module):
    """target = Σ coefficients · terms, with its certificate. `fit["dt(x)"]` gives one.

    Attributes:
        target, terms: As the formula spells them, with `poly` written out.
        expressions, vocabulary: The parsed target, then the terms, and the names they were read by.
        coefficients: One for each term.
        error_bounds: How far each coefficient may be wrong; infinite where the data give no bound.
        rank: How many combinations of the terms the data determine.
        status: A `Status`.
        relations: Rows v with Σ v · terms = 0 on the data, one for each missing rank.
        residual: The part of the target that is left unexplained, relative to the target.
        scatter: A matrix S such that coefficients + S·ξ, for standard normal ξ, fit about as well.
        standard_errors: Those of maximum likelihood, after `refine`.
    """

    target: str = eqx.field(static=True)
    terms: tuple[str, ...] = eqx.field(static=True)
    expressions: tuple[Expression, ...] = eqx.field(static=True, repr=False)
    vocabulary: Vocabulary = eqx.field(static=True, repr=False)
    coefficients: np.ndarray
    error_bounds: np.ndarray
    rank: int
    status: Status
    relations: np.ndarray
    residual: float
    scatter: np.ndarray
    standard_errors: np.ndarray | None = None

    def to_dict(self) -> dict[str, Any]:
        """Returns plain JSON values, in which a number that does not exist is None."""
        errors = self.standard_errors
        return {
            "target": self.target,
            "terms": list(self.terms),
            "coefficients": [_number(value) for value in self.coefficients],
            "error_bounds": [_number(bound) for bound in self.error_bounds],
            "rank": self.rank,
            "status": str(self.status),
            "relations": self.relations.tolist(),
            "residual": _number(self.residual),
            **({} if errors is None else {"standard_errors": list(map(_number, errors))}),
        }

    def __str__(self) -> str:
        return _text(self)


class Shown(NamedTuple):
    """The digits of the terms to show, by place. They are only a guess unless they were `found`."""

    digits: dict[int, str]
    found: bool
    incomplete: bool


def shown_terms(result: Equation) -> Shown:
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


def _text(result: Equation) -> str:
    """The terms that the data support. One within its bound of zero is listed, not shown."""
    if result.status == Status.INVALID:
        return f"{result.target} = ?\n    invalid: the terms or the target are not finite"
    rows = list(zip(result.terms, result.coefficients, result.error_bounds, strict=True))
    shown = shown_terms(result)
    parts = [product(digits, result.terms[place]) for place, digits in shown.digits.items()]
    notes = [f"{result.status}: rank {result.rank} of {len(rows)}, residual {result.residual:.1e}"]
    if result.standard_errors is not None:
        errors = [f"{result.terms[k]} ±{_up(result.standard_errors[k])}" for k in shown.digits]
        notes.append("standard errors: " + listed(errors))
    if result.status == Status.MISFIT:
        notes[0] += "; this is only the closest fit, with no bounds"
        return _block(f"{result.target} ≈ {summed(parts + ['…'] * shown.incomplete)}", notes)

    unknown = [term for term, _, bound in rows if math.isinf(bound)]
    zero = [(term, bound) for term, value, bound in rows if abs(value) <= bound < math.inf]
    if shown.found:
        bounds = [f"{result.terms[k]} ±{_up(result.error_bounds[k])}" for k in shown.digits]
        notes.append("bounds: " + listed(bounds))
    elif parts and (result.residual < 2 * POOR_RESIDUAL or result.standard_errors is not None):
        notes.insert(1, f"best guess, not a finding: {summed(parts + ['…'] * shown.incomplete)}")
    if zero and (shown.found or len(zero) > _MOST_GUESSED):
        notes.append(
            f"zero to within ±{_up(max(b for _, b in zero))}: " + listed([t for t, _ in zero])
        )
    elif zero:
        notes.append("bounds: " + listed([f"{term} ±{_up(bound)}" for term, bound in zero]))
    if unknown:
        many = f"{len(unknown)} of the {len(rows)} terms"
        notes.append("undetermined: " + (many if len(unknown) > MOST_LISTED else listed(unknown)))
    parts = parts * shown.found + ["(undetermined)"] * bool(unknown)
    return _block(f"{result.target} = {summed(parts or ['(nothing clear of its bound)'])}", notes)


def _block(head: str, notes: Sequence[str]) -> str:
    return "\n".join([wrapped(head, ""), *(wrapped(note, "    ") for note in notes)])


def _digits(value: float, bound: float) -> str:
    known = math.log10(abs(value) / bound) if bound > 0 else _MOST_DIGITS
    return f"{value:.{min(int(known) + 2, _MOST_DIGITS)}g}"


def _up(bound: float) -> str:
    """Two digits, rounded up: a printed bound must hold too."""
    if bound == 0:
        return "0"
    unit = 10.0 ** (math.floor(math.log10(bound)) - 1)
    return f"{math.ceil(bound / unit) * unit:.2g}"


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
