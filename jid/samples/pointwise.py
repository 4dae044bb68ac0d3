"""How much of a series' roughness can be noise, if its equation holds at each sample.

Exact data may be as rough as noise, as in a chaotic map; only the residual tells.
"""

import itertools
from collections.abc import Mapping

import numpy as np

from jid.formula.expression import Name, shift_of
from jid.formula.formula import Formula
from jid.formula.substitution import names_of
from jid.runtime.arrays import EPS, NumArray, hashed, namespace, norm, ratio, signs, stepped
from jid.runtime.backend import stop_gradient
from jid.runtime.linalg import least_squares, left_inverse
from jid.runtime.sparse import along
from jid.samples.rule import Fields, Rule
from jid.solver.margins import CHANCE, HIDDEN, RICHER_DEGREE, RICHER_PAST

# The further columns are powers of each variable, products of up to three, and past values.
_MOST_FURTHER = 100


def possible_share(
    formula: Formula, rule: Rule, values: Mapping[str, NumArray], noise: Mapping[str, NumArray]
) -> NumArray:
    xp, terms, (line,) = rule.xp, len(formula.terms), rule.lines
    flips = signs(hashed(line.entries), np.arange(len(noise))[:, None] % 32)
    pairs = zip(noise.items(), flips, strict=True)
    moved = {name: values[name] + flip * xp.nan_to_num(size) for (name, size), flip in pairs}
    here, there = rule.fields(values), rule.fields({**values, **moved})
    exact, noisy = _columns(formula, here), _columns(formula, there)
    exact, noisy = (
        line.usable[:, None] * xp.nan_to_num(ratio(columns, norm(exact)))
        for columns in stop_gradient((exact, noisy))
    )

    def fitted(*further: NumArray) -> tuple[NumArray, NumArray]:
        """The coefficients, and the size of the residual before they were fitted to its noise."""
        G, b = xp.column_stack([exact[:, :terms], *further]), exact[:, terms:]
        G, count = line.usable[:, None] * G, G.shape[1]
        ridge = np.diag(np.where(np.arange(count) < terms, EPS, 1e-9))
        found = left_inverse(xp.concatenate([G, ridge]))[:, :-count] @ b
        spent = len(further) / line.usable.sum()
        return found, (norm(b - G @ found) + EPS) / (1 - spent).clip(min=EPS) ** 0.5

    (coefficients, residual), change = fitted(), noisy - exact
    response = norm(change[:, terms:] - change[:, :terms] @ coefficients)
    # What a richer law would explain is a missing term, not noise.
    present, past = stop_gradient(_further(formula, rule, here))
    shares = xp.fmin(residual, fitted(*present)[1]) / response
    if formula.discrete:
        # The past also tells of the noise in the terms, but not of that in the target.
        shares = xp.fmin(shares, fitted(*present, *past)[1] / norm(change[:, terms:]))
    # A disturbance passes through the dynamics, which may smooth it.
    chance = 1 + CHANCE / xp.sqrt(xp.maximum(line.usable.sum() - terms, 1))
    return stepped(xp.fmin(chance * shares.max(), HIDDEN if formula.discrete else 1.0), 8)


def proportional_errors(
    formula: Formula, rule: Rule, values: Mapping[str, NumArray], count: int
) -> np.ndarray:
    """As `biases` in `Uncertainty`: noise in proportion to a known target, where that is likelier.

    A few large readings then decide the fit, and it leaves too little of their noise to be seen.
    """
    (line,), terms = rule.lines, len(formula.terms)
    columns = np.asarray(_columns(formula, rule.fields(values)))
    G, b = np.split(columns[line.usable], [terms], axis=1)
    sizes = np.zeros((line.size, b.shape[1]))
    for place, y in enumerate(b.T):
        if len(y) > terms and abs(y).min() > EPS**2 * abs(y).max():
            scaled = G / abs(y)[:, None]
            share = norm(np.sign(y) - scaled @ least_squares(scaled, np.sign(y)))
            usual = share * np.exp(np.log(abs(y)).mean())
            if len(y) * np.log(norm(y - G @ least_squares(G, y)) / usual) > CHANCE**2 / 2:
                sizes[line.usable, place] = abs(y) * share / np.sqrt(len(y) - terms)
    bits = hashed(np.arange(sizes.size)).reshape(sizes.shape)
    draws = signs(bits, np.arange(count)[:, None, None] % 32) * sizes
    return np.pad(along(rule.tests[0][0], draws, 1), ((0, 0), (0, 0), (terms, 0)))


def _columns(formula: Formula, fields: Fields) -> NumArray:
    pieces = [fields(piece.integrand) for piece in formula.pieces]
    return formula.mix(namespace(*pieces).stack(pieces, axis=-1))


def _further(formula: Formula, rule: Rule, fields: Fields) -> tuple[list[NumArray], list[NumArray]]:
    """Polynomials in what the terms are made of, and the earlier values of that and the targets."""
    xp, (line,), count = rule.xp, rule.lines, len(formula.terms)
    given = [leaf for leaf in formula.explanatory if isinstance(leaf, Name)]
    wanted = [Name(name) for name in names_of(formula.columns[count:])]

    def unit(leaf: Name) -> NumArray:
        values = fields(leaf)
        return (ratio(values - values.min(), xp.ptp(values)) * 2 - 1).clip(-1.0, 1.0)

    def is_later(leaf: Name) -> bool:
        shift, targets = shift_of(leaf.name), [shift_of(target.name) for target in wanted]
        return any(shift.variable == other.variable and shift.by > other.by for other in targets)

    bases, most = list(map(unit, given)), min(_MOST_FURTHER, line.size // 6)
    products = (
        xp.prod(xp.stack([xp.ones(line.size), *factors]), axis=0)
        for degree in range(4)
        for factors in itertools.combinations_with_replacement(bases, degree)
    )
    powers = (xp.cos(k * xp.arccos(base)) for k in range(4, RICHER_DEGREE + 1) for base in bases)
    past = (
        unit(leaf)[xp.maximum(line.entries - lag, 0)]
        for lag in range(1, RICHER_PAST + 1)
        for leaf in (*wanted, *given)
        if not is_later(leaf)
    )
    present = itertools.chain(products, powers)
    return list(itertools.islice(present, most)), list(itertools.islice(past, most))
