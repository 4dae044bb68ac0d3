"""`Equation`: one identified equation, and its text."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import numpy as np

from jid.formula.expression import Expression
from jid.formula.parsing import Vocabulary
from jid.models.findings import held_in_check
from jid.models.text import (
    MOST_LISTED,
    Json,
    exponent,
    json_numbers,
    listed,
    plus_minus,
    product,
    summed,
    with_error,
    wrapped,
)
from jid.runtime.arrays import norm, ratio
from jid.solver.certificate import Status

# A drawn model differs from the fit by at most about this share of the target, so that it runs.
_WIDEST = 0.1
# What the bounds were made of in files that hold no standard errors.
_ERRORS_IN_A_BOUND = 6.0
# A term is shown from this many standard errors, which chance reaches once in a million.
_CLEAR = 5.0
# A round number stands for an estimate that is this many standard errors from it at most, if the
# next number as round is `_APART` of them away, so that chance seldom lands so near.
_NEAR, _APART = 3.5, 50.0
# As much as one line can be read with.
MOST_DIGITS, _MOST_GUESSED = 7, 6
_MEANINGS = {
    Status.MISFIT: "; this is only the closest fit",
    Status.SELECTED: "; a term that was left out may be real",
}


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
        factor: A matrix F whose F Fᵀ is the `covariance`. Its columns stand for independent errors,
            the same ones in each equation of a fit.
        scales: The coefficient at which each term would be as large as the target.
        refined: Whether these are maximum-likelihood estimates, from `refine`.
        pruned: Whether selection dropped terms. The bounds and the covariance allow for them.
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
    factor: np.ndarray = eqx.field(repr=False)
    scales: np.ndarray = eqx.field(repr=False)
    refined: bool = False
    pruned: bool = False

    @property
    def standard_errors(self) -> np.ndarray:
        """One for each coefficient, whatever the status; NaN if an older file held none."""
        # Rounding depends on the layout in memory, which a saved copy does not keep.
        return norm(np.ascontiguousarray(self.factor), axis=1)

    @property
    def covariance(self) -> np.ndarray:
        """That of the coefficients, `(terms, terms)`."""
        return self.factor @ self.factor.T

    @property
    def formula(self) -> str:
        """The text that would fit these terms again."""
        return f"{self.target} ~ {' + '.join(self.terms)}"

    def to_dict(self) -> Json:
        """Returns plain JSON values, in which a number that does not exist is None."""
        content = {
            "target": self.target,
            "terms": list(self.terms),
            "coefficients": json_numbers(self.coefficients),
            "error_bounds": json_numbers(self.error_bounds),
            "rank": self.rank,
            "status": str(self.status),
            "relations": self.relations.tolist(),
            "residual": json_numbers([self.residual])[0],
        }
        if np.isfinite(self.factor).any():
            content |= {
                "standard_errors": json_numbers(self.standard_errors),
                "refined": self.refined,
            }
        if self.pruned:
            content["pruned"] = True
        return content

    def __str__(self) -> str:
        return _text(self)


def with_factor(equations: Sequence[Equation], factor: np.ndarray) -> list[Equation]:
    """The same equations, each with its rows of a factor of the joint covariance."""
    parts = np.split(factor, np.cumsum([len(each.terms) for each in equations])[:-1])
    return [replace(each, factor=rows) for each, rows in zip(equations, parts, strict=True)]


def plausible_factor(equation: Equation) -> np.ndarray:
    """Its `factor`, held in check where the data leave a direction free, for drawing models."""
    if not np.isfinite(equation.factor).all():
        # An older file has only bounds.
        widest = _WIDEST * np.abs(equation.coefficients)
        bounds = equation.error_bounds
        return np.diag(np.where(np.isinf(bounds), widest, bounds / _ERRORS_IN_A_BOUND))
    return held_in_check(equation.factor, equation.scales, _WIDEST)


class Shown(NamedTuple):
    """The places of the terms to show. They are only a guess unless they were `found`."""

    places: list[int]
    found: bool
    approximate: bool
    incomplete: bool


def shown_terms(result: Equation) -> Shown:
    """The terms clear of their errors or bounds or, if none is, the strongest of the fit."""
    sizes, bounds = np.abs(result.coefficients), result.error_bounds
    chosen = result.pruned and result.status in (Status.CERTIFIED, Status.SELECTED)
    shown = (sizes > np.fmin(bounds, _CLEAR * result.standard_errors)) | chosen
    if not (found := bool(shown.any())):
        strength = np.nan_to_num(ratio(sizes, np.nan_to_num(result.standard_errors, nan=1.0)))
        shown[np.argsort(-strength)[:_MOST_GUESSED]] = True
        shown &= strength > 0
    unbounded = np.isinf(bounds) & (not chosen)
    return Shown(
        np.flatnonzero(shown).tolist(),
        found,
        not found or bool((unbounded & shown).any()),
        bool((~shown & (unbounded | (not found and sizes > 0))).any()),
    )


def rounded(result: Equation, place: int) -> str:
    """A coefficient to the first digit of its standard error, or a round number that it may be."""
    value, error = result.coefficients[place], result.standard_errors[place]
    if math.isnan(error):
        error = min(result.error_bounds[place] / _ERRORS_IN_A_BOUND, abs(value) / 100)
    for digits in range(1, MOST_DIGITS):
        text, unit = f"{value:.{digits}g}", 10.0 ** (exponent(value) + 1 - digits)
        near = abs(float(text) - value) <= _NEAR * error and unit >= _APART * error
        if near or (digits > 1 and unit <= error):
            return f"{float(text):.{MOST_DIGITS}g}"
    return f"{value:.{MOST_DIGITS}g}"


def _text(result: Equation) -> str:
    """The terms that the data support. One that could be zero is listed, not shown."""
    if result.status == Status.INVALID:
        return f"{result.target} = ?\n    invalid: the terms or the target are not finite"
    shown, count = shown_terms(result), len(result.terms)
    parts = [product(rounded(result, place), result.terms[place]) for place in shown.places]
    notes = [f"{result.status}: rank {result.rank} of {count}, residual {result.residual:.1e}"]
    notes[0] += _MEANINGS.get(result.status, "")
    others = [
        (t, result.error_bounds[k]) for k, t in enumerate(result.terms) if k not in shown.places
    ]
    if zero := [(term, bound) for term, bound in others if math.isfinite(bound)]:
        notes.append(
            f"zero to within ±{_up(max(b for _, b in zero))}: " + listed([t for t, _ in zero])
        )
    unknown = [term for term, bound in others if math.isinf(bound)]
    if unknown and result.status != Status.MISFIT:
        many = f"{len(unknown)} of the {count} terms"
        notes.append("undetermined: " + (many if len(unknown) > MOST_LISTED else listed(unknown)))
        parts = [*parts, "(undetermined)"] if shown.found else ["(undetermined)"]
    elif not shown.found:
        parts = ["(nothing clear of its error)"]
    elif shown.incomplete:
        parts.append("…")
    sign = "≈" if shown.approximate and shown.found else "="
    head = wrapped(f"{result.target} {sign} {summed(parts)}", "")
    return "\n".join([head, *_table(result, shown), *(wrapped(note, "    ") for note in notes)])


def _table(result: Equation, shown: Shown) -> list[str]:
    rows = [("term" if shown.found else "best guess", "estimate ± standard error", "bound")]
    for k in shown.places:
        value, error = result.coefficients[k], result.standard_errors[k]
        text = printed = f"{value:.12g}"
        if error > 0:
            digits, _, power = with_error(value, error)
            printed = f"{digits}e{power}" if power else digits
            text = plus_minus(value, error)
            if error < abs(value) * 10.0**-MOST_DIGITS:
                text = f"{printed} ± {error:.1e}"
        bound = result.error_bounds[k] + abs(float(printed) - value)
        rows.append((result.terms[k], text, f"±{_up(bound)}" if bound < math.inf else "none"))
    term, estimate = (max(len(row[column]) for row in rows) for column in (0, 1))
    return [f"    {a:{term}}  {b:{estimate}}  {c}" for a, b, c in rows if shown.places]


def _up(bound: float) -> str:
    """Two digits, rounded up: a printed bound must hold too."""
    if bound == 0:
        return "0"
    unit = 10.0 ** (exponent(bound) - 1)
    return f"{math.ceil(bound / unit) * unit:.2g}"
