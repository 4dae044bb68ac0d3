"""`Equation`: one identified equation, and its text."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from jid.fitting.report import MOST_LISTED, listed, product, summed, wrapped
from jid.formula.expression import Expression
from jid.formula.parsing import Vocabulary
from jid.runtime.arrays import norm, ratio
from jid.solver.certificate import Status

POOR_RESIDUAL = 0.25
# A drawn model differs from the fit by at most about this share of the target, so that it runs.
_WIDEST = 0.1
# What the bounds were made of in files that hold no standard errors.
_ERRORS_IN_A_BOUND = 6.0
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
        factor: A matrix F whose F Fᵀ is the `covariance`. Its columns stand for independent errors,
            the same ones in each equation of a fit.
        scales: The coefficient at which each term would be as large as the target.
        refined: Whether these are maximum-likelihood estimates, from `refine`.
        pruned: Whether selection dropped terms. The bounds allow for them, but not the covariance.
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

    def to_dict(self) -> dict[str, Any]:
        """Returns plain JSON values, in which a number that does not exist is None."""
        uncertainty = {
            "standard_errors": list(map(_number, self.standard_errors)),
            "refined": self.refined,
        }
        return {
            "target": self.target,
            "terms": list(self.terms),
            "coefficients": [_number(value) for value in self.coefficients],
            "error_bounds": [_number(bound) for bound in self.error_bounds],
            "rank": self.rank,
            "status": str(self.status),
            "relations": self.relations.tolist(),
            "residual": _number(self.residual),
            **(uncertainty if np.isfinite(self.factor).any() else {}),
            **({"pruned": True} if self.pruned else {}),
        }

    def __str__(self) -> str:
        return _text(self)


def with_covariance(equations: Sequence[Equation], covariance: np.ndarray) -> list[Equation]:
    """The same equations with this joint covariance of all their coefficients, in order."""
    errors = np.sqrt(np.diag(covariance))
    strengths, directions = np.linalg.eigh(ratio(ratio(covariance, errors).T, errors))
    return with_factor(equations, errors[:, None] * directions * np.sqrt(strengths.clip(min=0)))


def with_factor(equations: Sequence[Equation], factor: np.ndarray) -> list[Equation]:
    """The same equations, each with its rows of a factor of the joint covariance."""
    parts = np.split(factor, np.cumsum([len(each.terms) for each in equations])[:-1])
    return [replace(each, factor=own) for each, own in zip(equations, parts, strict=True)]


def plausible_factor(equation: Equation) -> np.ndarray:
    """Its `factor`, held in check where the data leave a direction free, for drawing models."""
    if not np.isfinite(equation.factor).all():
        # An older file has only bounds.
        widest = _WIDEST * np.abs(equation.coefficients)
        bounds = equation.error_bounds
        return np.diag(np.where(np.isinf(bounds), widest, bounds / _ERRORS_IN_A_BOUND))
    scales = equation.scales[:, None]
    left, spreads, right = np.linalg.svd(ratio(equation.factor, scales), full_matrices=False)
    return scales * left * (spreads / np.hypot(1, spreads / _WIDEST)) @ right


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
    strength = np.abs(ratio(values, result.standard_errors))[used]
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
    if result.refined:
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
    elif parts and (result.residual < 2 * POOR_RESIDUAL or result.refined):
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
