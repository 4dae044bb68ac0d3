"""What to add to a polynomial term so that Gaussian noise leaves its mean as it was.

For y = u + ε with variance v, the Hermite polynomial Σⱼ (−v/2)ʲ n!/(j!(n − 2j)!) yⁿ⁻²ʲ has the
mean uⁿ. The noise in different variables is independent, so a monomial's factors go one by one.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

from jid.formula.expression import Call, Expression, Name, Number, Piece, nodes
from jid.formula.formula import Formula
from jid.runtime.arrays import NumArray
from jid.samples.rule import Fields, Rule, columns_of

# The factor of each monomial, by its power of each noisy variable.
Polynomial = dict[tuple[int, ...], Expression]

_MOST_MONOMIALS, _HIGHEST_POWER = 100, 12
_ONE = Number(1.0)


def unbiasing(
    rule: Rule, formula: Formula, values: Mapping[str, NumArray], variances: Mapping[str, NumArray]
) -> NumArray | float:
    """What to add to the raw [G | b], if some of the `values` have noise of these `variances`."""
    extras = {piece: correction(piece.integrand, tuple(variances)) for piece in formula.pieces}
    added = {p: Piece(p.orders, extra) for p, extra in extras.items() if extra is not None}
    if not added:
        return 0.0
    tested = rule.tested(_fields(rule, values, variances), list(added.values()))
    # A term that is not finite spoils its own raw column, and must spoil no other.
    return columns_of(formula, rule.xp.where(rule.xp.isfinite(tested), tested, 0.0), list(added))


def unbiased_fields(
    rule: Rule, values: Mapping[str, NumArray], variances: Mapping[str, NumArray]
) -> Fields:
    """Each integrand with that correction, for a caller who needs no raw columns."""
    fields = _fields(rule, values, variances)

    def corrected(integrand: Expression) -> NumArray:
        extra = correction(integrand, tuple(variances))
        return fields(integrand if extra is None else _plus(integrand, extra))

    return corrected


def _fields(
    rule: Rule, values: Mapping[str, NumArray], variances: Mapping[str, NumArray]
) -> Fields:
    return rule.fields(values, {variance_of(name): size for name, size in variances.items()})


def variance_of(name: str) -> Name:
    """A name that no formula can spell."""
    return Name(f"variance of {name}")


@functools.lru_cache(4_096)
def correction(expression: Expression, names: tuple[str, ...]) -> Expression | None:
    """In the noisy `names` and their variances. None if there is no bias, or no polynomial."""
    parts = []
    for powers, factor in (_expanded(expression, names) or {}).items():
        for drops in itertools.product(*(range(power // 2 + 1) for power in powers)):
            size, monomial = 1.0, []
            for name, n, j in zip(names, powers, drops, strict=True):
                size *= (-1 / 2) ** j * math.perm(n, 2 * j) / math.factorial(j)
                bases = (variance_of(name), j), (Name(name), n - 2 * j)
                monomial += [Call("^", (base, Number(float(k)))) for base, k in bases if k]
            if any(drops):
                parts.append(functools.reduce(_times, [Number(size), factor, *monomial]))
    return functools.reduce(_plus, parts) if parts else None


def _expanded(expression: Expression, names: Sequence[str]) -> Polynomial | None:
    noisy = set(map(Name, names))
    if noisy.isdisjoint(nodes(expression)):
        return {(0,) * len(names): expression}
    factors: list[Expression]
    match expression:
        case Name(name):
            return {tuple(int(name == other) for other in names): _ONE}
        case Call("+" | "-" as sign, (left, right)):
            right = right if sign == "+" else Call("*", (Number(-1.0), right))
            first, second = _expanded(left, names), _expanded(right, names)
            return first and second and _collected([*first.items(), *second.items()])
        case Call("*", (left, right)):
            factors = [left, right]
        case Call("/", (left, right)) if noisy.isdisjoint(nodes(right)):
            factors = [left, Call("/", (_ONE, right))]
        case Call("^", (base, Number(power))) if power in range(1, _HIGHEST_POWER + 1):
            factors = [base] * int(power)
        case _:
            return None
    return functools.reduce(_product, [_expanded(factor, names) for factor in factors])


def _product(first: Polynomial | None, second: Polynomial | None) -> Polynomial | None:
    if first is None or second is None or len(first) * len(second) > _MOST_MONOMIALS:
        return None
    pairs = itertools.product(first.items(), second.items())
    terms = [(tuple(map(sum, zip(p, q, strict=True))), _times(a, b)) for (p, a), (q, b) in pairs]
    return _collected(terms) if max(max(powers) for powers, _ in terms) <= _HIGHEST_POWER else None


def _collected(terms: Sequence[tuple[tuple[int, ...], Expression]]) -> Polynomial:
    polynomial: Polynomial = {}
    for powers, factor in terms:
        polynomial[powers] = _plus(polynomial[powers], factor) if powers in polynomial else factor
    return polynomial


def _plus(left: Expression, right: Expression) -> Expression:
    return Call("+", (left, right))


def _times(left: Expression, right: Expression) -> Expression:
    return right if left == _ONE else left if right == _ONE else Call("*", (left, right))
