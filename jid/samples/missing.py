"""A term that the dictionary lacks, found by trying products of its variables on the residual.

The residual's size tells little where the noise is overrated, as it is at an input's corners. But
no noise lines up with one such product, so the bounds must reach the fit that has it.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from jid.formula.expression import Call, Expression, Number, Piece
from jid.runtime.arrays import EPS, norm, ratio
from jid.samples.hindsight import Leftovers
from jid.samples.weak_form import SampleForm
from jid.solver.bounds import beyond
from jid.solver.margins import ALIKE, CHANCE, FEWEST, RICHER_DEGREE


def missing_term(form: SampleForm, left: Leftovers, noise: np.ndarray) -> np.ndarray:
    """As one of the `alternatives` in `Uncertainty`, or zeros. `noise` has its draws' residuals."""
    tested = _tested_products(form)
    weighted = left.weights * tested
    visible, whole = left.outside(weighted), norm(weighted)
    sizes = norm(visible)
    # What is in the dictionary already leaves only rounding.
    sizes *= sizes > 1e3 * EPS * whole
    directions = ratio(visible, sizes)
    explained = directions.T @ left.residuals
    rest = beyond(norm(left.residuals), abs(explained)) + EPS * norm(left.residuals)
    # The noise gives only the shape of what chance explains, and the residual its size.
    scores = ratio(abs(explained) * norm(noise, (0, 1)), rest * norm(directions.T @ noise))
    amounts = ratio(explained, sizes[:, None])
    # Of those that do about equally well, the best hidden moves the fit most.
    rivals = ALIKE * scores >= scores.max(axis=0)
    best = (rivals * abs(amounts) * whole[:, None]).argmax(axis=0), np.arange(scores.shape[1])
    real = 1 - (CHANCE + 1) ** 2 / np.maximum(scores[best], CHANCE + 1) ** 2
    term = tested[:, best[0]] * real * amounts[best]
    return np.pad(term, ((0, 0), (len(form.formula.terms), 0)))


def _tested_products(form: SampleForm) -> np.ndarray:
    """`(rows, products)`, from the lowest degree up. A few for each term reach the next degree."""
    formula, rule = form.formula, form.rule
    choices = (
        itertools.combinations_with_replacement(formula.explanatory, k)
        for k in range(RICHER_DEGREE + 1)
    )
    some = map(
        _product, itertools.islice(itertools.chain(*choices), FEWEST * (len(formula.terms) + 2))
    )
    tested = rule.tested(rule.fields(form.data.values), [Piece((0,), each) for each in some])
    return np.where(np.isfinite(tested).all(axis=0), tested, 0.0)


def _product(factors: Sequence[Expression]) -> Expression:
    if len(factors) < 2:
        return factors[0] if factors else Number(1.0)
    return Call("*", (_product(factors[:-1]), factors[-1]))
