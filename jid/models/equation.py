"""`Equation`: one identified equation, and its text."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import equinox as eqx
import numpy as np

from jid.formula.expression import Expression, shift_of
from jid.formula.orders import derivatives_in, highest_orders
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
MOST_DIGITS = 7
# Hiding and rounding may change an equation by a third of its residual, within these shares of the
# target. A law in discrete time has no least share, since its errors add up from step to step.
_UNSEEN, _MOST_CHANGE = 0.02, 0.05
# A coefficient counts as determined if its standard error is at most this share of it.
_DETERMINED = 0.25
_MEANINGS = {
    Status.MISFIT: "; this is the closest fit, and has no bounds",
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


def clear_terms(result: Equation) -> np.ndarray:
    """Which terms stand clear of their errors or bounds, or were selected."""
    least = np.fmin(result.error_bounds, _CLEAR * result.standard_errors)
    return (np.abs(result.coefficients) > least) | result.pruned


def shown_terms(result: Equation) -> dict[int, str]:
    """The places of the terms to print, with their rounded coefficients.

    Terms that are not clear are hidden, and the others rounded to their errors, only as far as the
    equation does as well that way. Terms that cancel each other may need more of both.
    """
    if result.status == Status.INVALID:
        return {}
    values, allowed = result.coefficients, _allowed_change(result)
    digits = np.array([_digits(result, place) for place in range(len(values))])
    shown = clear_terms(result)
    while True:
        printed = shown * np.array(list(map(_rounded, values, digits)))
        changes = ratio(abs(printed - values), result.scales) * ~(shown & (digits >= MOST_DIGITS))
        if not norm(changes) > allowed:
            return {int(k): f"{printed[k]:.{MOST_DIGITS}g}" for k in np.flatnonzero(shown)}
        worst = changes.argmax()
        digits[worst] += shown[worst]
        shown[worst] = True


def _allowed_change(result: Equation) -> float:
    shifted = any(shift_of(name).by for name in highest_orders(result.expressions))
    discrete = shifted and not derivatives_in(result.expressions)
    least = 10.0**-MOST_DIGITS if discrete else _UNSEEN
    return float(np.clip(np.nan_to_num(result.residual) / 3, least, _MOST_CHANGE))


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def _digits(result: Equation, place: int) -> int:
    """To the first digit of the standard error, or those of a round number that it may be."""
    value, error = result.coefficients[place], result.standard_errors[place]
    if math.isnan(error):
        error = min(result.error_bounds[place] / _ERRORS_IN_A_BOUND, abs(value) / 100)
    for digits in range(1, MOST_DIGITS):
        unit = 10.0 ** (exponent(value) + 1 - digits)
        near = abs(_rounded(value, digits) - value) <= _NEAR * error and unit >= _APART * error
        if near or (digits > 1 and unit <= error):
            return digits
    return MOST_DIGITS


def undetermined_terms(result: Equation, shown: Collection[int]) -> list[str]:
    """The hidden terms that have no bound, where others of the equation could have one."""
    if result.status == Status.MISFIT:
        return []
    pairs = enumerate(zip(result.terms, result.error_bounds, strict=True))
    return [term for place, (term, bound) in pairs if place not in shown and math.isinf(bound)]


def what_holds(result: Equation) -> str:
    """How much of its target an equation explains, and which coefficients are determined."""
    left = min(result.residual**2, 1.0)
    decimals = min(max(-1 - exponent(left), 0), MOST_DIGITS)
    text = f"The fit explains {100 * (1 - left):.{decimals}f} % of the power of {result.target}."
    shares = ratio(result.standard_errors, abs(result.coefficients))
    sharp = (shares <= _DETERMINED) & (result.coefficients != 0)
    if not sharp.any():
        return f"{text} No coefficient is determined to {100 * _DETERMINED:g} %."
    found = [f"{result.terms[k]} to {100 * shares[k]:.2g} %" for k in np.flatnonzero(sharp)]
    loose = [result.terms[k] for k in np.flatnonzero(~sharp)]
    text += f" By their standard errors, it determines the coefficients of {listed(found)}"
    return f"{text}, but not of {listed(loose)}." if loose else f"{text}."


def _text(result: Equation) -> str:
    """A term that the equation does as well without is listed, not shown."""
    if result.status == Status.INVALID:
        return f"{result.target} = ?\n    invalid: the terms or the target are not finite"
    shown, count = shown_terms(result), len(result.terms)
    parts = [product(number, result.terms[place]) for place, number in shown.items()]
    notes = [f"{result.status}: rank {result.rank} of {count}, residual {result.residual:.1e}"]
    notes[0] += _MEANINGS.get(result.status, "")
    others = [(t, result.error_bounds[k]) for k, t in enumerate(result.terms) if k not in shown]
    if zero := [(term, bound) for term, bound in others if math.isfinite(bound)]:
        notes.append(
            f"zero to within ±{_up(max(b for _, b in zero))}: " + listed([t for t, _ in zero])
        )
    if unknown := undetermined_terms(result, shown):
        many = f"{len(unknown)} of the {count} terms"
        notes.append("undetermined: " + (many if len(unknown) > MOST_LISTED else listed(unknown)))
        parts.append("(undetermined)")
    elif others and result.status == Status.MISFIT:
        notes.append("too small to matter: " + listed([term for term, _ in others]))
    sign = "≈" if result.status == Status.MISFIT else "="
    head = wrapped(f"{result.target} {sign} {summed(parts)}", "")
    return "\n".join([head, *_table(result, shown), *(wrapped(note, "    ") for note in notes)])


def _table(result: Equation, shown: Collection[int]) -> list[str]:
    rows = [("term", "estimate ± standard error", "bound")]
    for k in shown:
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
    return [f"    {a:{term}}  {b:{estimate}}  {c}" for a, b, c in rows if shown]


def _up(bound: float) -> str:
    """Two digits, rounded up: a printed bound must hold too."""
    if bound == 0:
        return "0"
    unit = 10.0 ** (exponent(bound) - 1)
    return f"{math.ceil(bound / unit) * unit:.2g}"
