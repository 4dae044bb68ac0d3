"""Term selection: the smallest set in which each term stands clear, and which no other beats."""

import functools
import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import stdtrit

from jid.base.arrays import EPS, norm, ratio
from jid.base.expression import Call, Derivative, Expression, Name, Number
from jid.base.linalg import host_triangle
from jid.base.parsing import read_terms
from jid.base.system import DRAWS, LinearSystem
from jid.solver.bounds import BIAS_MARGIN, HIDDEN_MARGIN

# The chance that noise alone adds a term to an equation.
_FALSE_ALARM = 0.01
# The χ² that one more factor or derivative in a term must gain.
_OCCAM = 4.0
# The χ² that each further free coefficient gains by chance, once the best have been sought out.
_TUNING = 8.0
# In standard errors: data that would separate two terms by less than the first cannot choose, and
# a term that is further than the second from zero beside a rival has beaten it.
_INSEPARABLE, _BEATEN = 1.2, 3.5
# The noise, and so the bias that it causes, is known to about this share.
_DOUBT = 0.15
# Known errors scatter over the rows: about this share of them lies along any one term.
_ALIGNED = 0.05
_PATIENCE, _MOST_PROPOSALS = 5, 12

Subset = tuple[int, ...]


class Selection(NamedTuple):
    """The terms to keep. A rival (kept, other) is a costlier term that would fit about as well."""

    terms: list[int]
    rivals: list[tuple[int, int]]


def select_terms(system: LinearSystem, target: int) -> Selection:
    """Where the data cannot choose between two terms at all, both are kept."""
    evidence, terms = _Evidence(system, target), len(system.terms)
    threshold = stdtrit(DRAWS, 1 - _FALSE_ALARM / (2 * terms))
    clear: list[Subset] = []
    for subsets in evidence.best_subsets():
        clear += [subset for subset in subsets if evidence.scores(subset).min() > threshold]
        clear = clear or subsets[:1]
        near_enough = evidence.residual(subsets[0]) <= 2 * evidence.least_residual
        if near_enough and len(subsets[0]) >= len(clear[-1]) + _PATIENCE:
            break

    def unbeaten(subset: Subset) -> bool:
        others = (other for other in clear if not set(other) <= set(subset))
        return all(evidence.advantage(other, subset) <= threshold for other in others)

    def preferred(first: Subset, second: Subset) -> Subset:
        gain = evidence.advantage(second, first) ** 2 - evidence.advantage(first, second) ** 2
        return second if gain > evidence.price(second) - evidence.price(first) else first

    sizes_up = (list(filter(unbeaten, group)) for _, group in itertools.groupby(clear, len))
    chosen = functools.reduce(
        preferred, next(filter(None, sizes_up), [min(clear, key=evidence.residual)])
    )
    kept, rivals, sizes = set(chosen), [], evidence.estimates(chosen).sizes
    for other in (term for term in range(terms) if term not in chosen):
        beside = evidence.estimates((*chosen, other))
        for place in np.flatnonzero(beside.scores[:-1] < _BEATEN).tolist():
            if evidence.scores((*chosen[:place], *chosen[place + 1 :], other))[-1] <= threshold:
                continue
            if sizes[place] - beside.doubts[place] < _INSEPARABLE * beside.errors[place]:
                kept.add(other)
            else:
                rivals.append((chosen[place], other))
    return Selection(sorted(kept), [pair for pair in rivals if pair[1] not in kept])


class _Estimates(NamedTuple):
    """For each term: its coefficient's size, the bias that it may have, and its standard error."""

    sizes: np.ndarray
    doubts: np.ndarray
    errors: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        return ratio(self.sizes - self.doubts, self.errors)


class _Evidence:
    """One target's weighted columns and their errors, in units of each column's size."""

    def __init__(self, system: LinearSystem, target: int) -> None:
        system = jax.device_get(system.with_readings(()))
        self.terms, errors = len(system.terms), system.uncertainty
        self.complexities = np.array([*map(_complexity, read_terms([system.terms], None)[1][0])])
        own, weights = [*range(self.terms), self.terms + target], errors.weights[:, None]
        columns = np.column_stack(system.weighted())[:, own]
        sizes = norm(columns)
        self.columns = ratio(columns, sizes)
        self.triangle = host_triangle(np.r_[self.columns, np.zeros((len(own),) * 2)])
        self.draws = ratio(weights * errors.draws[..., own], sizes)
        self.count = max(len(self.draws), 1)
        self.bound = ratio(norm(weights * errors.bound[:, own]), sizes) + 64 * EPS
        signed = np.zeros_like(errors.bound) if errors.deviation is None else errors.deviation
        self.deviation = ratio(weights * signed[:, own], sizes)

        self.costs: dict[Subset, float] = {}
        everything = tuple(range(self.terms))
        self.least_residual, vector = self.residual(everything), self._vector(everything)
        power = np.sum((self.draws @ vector) ** 2) / self.count
        unexplained = np.sqrt(max(self.least_residual**2 - 1.5**2 * power, 0))
        # Smooth error hides in the terms, as the bounds assume; a misfit's residual counts by half.
        hidden = min(HIDDEN_MARGIN * unexplained, max(errors.allowance, unexplained / 2))
        self.systematic = hidden + BIAS_MARGIN * errors.bias
        along = np.sum((self.draws @ vector @ self.columns[:, :-1]) ** 2) / self.count / self.terms
        self.variance = along + self.systematic**2 + (64 * EPS) ** 2

    def estimates(self, subset: Subset) -> _Estimates:
        return self._estimates(np.eye(self.terms + 1)[:, subset])

    def _estimates(self, mixes: np.ndarray) -> _Estimates:
        """For a fit to these combinations of the columns."""
        # The ridge gives dependent terms a vast gain.
        q, r = np.linalg.qr(np.r_[self.columns @ mixes, 16 * EPS * np.eye(mixes.shape[1])])
        inverse = np.linalg.solve(r, q[: len(self.columns)].T)
        coefficients = np.linalg.lstsq(self.triangle @ mixes, self.triangle[:, -1], 64 * EPS)[0]
        vector = np.eye(self.terms + 1)[-1] - mixes @ coefficients
        errors, gains = self.draws @ vector, norm(inverse, axis=1)
        # Noise in the terms pulls least squares by (GᵀG)⁻¹ δGᵀe.
        outside = errors - errors @ inverse.T @ (self.columns @ mixes).T
        pulls = (outside[:, None] @ self.draws)[:, 0] @ mixes @ inverse @ inverse.T
        pull = pulls.sum(axis=0) / self.count
        variance = (
            np.sum((errors @ inverse.T) ** 2, axis=0) / self.count
            + np.sum((pulls - pull) ** 2, axis=0) / self.count**2
            + (inverse @ self.deviation @ vector) ** 2
            + (_ALIGNED * gains * (self.bound @ np.abs(vector))) ** 2
        )
        doubts = gains * self.systematic + _DOUBT * np.abs(pull)
        return _Estimates(np.abs(coefficients - pull), doubts, np.sqrt(variance))

    def scores(self, subset: Subset) -> np.ndarray:
        return self.estimates(subset).scores

    def residual(self, subset: Subset) -> float:
        return float(np.linalg.norm(self.triangle @ self._vector(subset)))

    def advantage(self, subset: Subset, base: Subset) -> float:
        """The score of one subset's fit as a further term of another, less what tuning it gains.

        This is Davidson and MacKinnon's J test, which also compares sets that are not nested.
        """
        added = [term for term in subset if term not in base]
        mixes = np.eye(self.terms + 1)[:, [*base, -1]]
        mixes[:, -1] = 0.0
        mixes[added, -1] = self._vector(sorted({*subset, *base}))[added]
        score = max(self._estimates(ratio(mixes, norm(self.triangle @ mixes))).scores[-1], 0.0)
        return float(np.sqrt(max(score**2 - _TUNING * (len(added) - 1), 0.0)))

    def price(self, subset: Subset) -> float:
        return _OCCAM * float(self.complexities[list(subset)].sum())

    def best_subsets(self) -> Iterator[list[Subset]]:
        """The cheapest few of each size, from growing by one, shrinking from all, and swapping."""
        shrunk = [tuple(range(self.terms))]
        while len(shrunk[-1]) > 1:
            inverse = np.linalg.pinv(self.triangle[:, shrunk[-1]], rtol=0.0)
            losses = np.abs(ratio(inverse @ self.triangle[:, -1], norm(inverse, axis=1)))
            shrunk.append(tuple(np.delete(shrunk[-1], losses.argmin()).tolist()))
        subset: Subset = ()
        for other in reversed(shrunk):
            subset = min(map(self._swapped, (self._grown(subset), other)), key=self._cost)
            tried = (own for own in self.costs if len(own) == len(subset))
            yield heapq.nsmallest(_MOST_PROPOSALS, tried, key=self._cost)

    def _vector(self, subset: Sequence[int]) -> np.ndarray:
        """v with [G | b] v the residual of least squares on these terms."""
        vector = np.r_[np.zeros(self.terms), 1.0]
        fitted = np.linalg.lstsq(self.triangle[:, subset], self.triangle[:, -1], 64 * EPS)[0]
        vector[list(subset)] = -fitted
        return vector

    def _cost(self, subset: Subset) -> float:
        """χ², and the price of complexity."""
        subset = tuple(sorted(subset))
        if subset not in self.costs:
            self.costs[subset] = self.residual(subset) ** 2 / self.variance + self.price(subset)
        return self.costs[subset]

    def _grown(self, subset: Subset) -> Subset:
        basis = np.linalg.qr(self.triangle[:, subset])[0]
        outside = self.triangle - basis @ (basis.T @ self.triangle)
        sizes = np.linalg.norm(outside[:, :-1], axis=0)
        unit = ratio(outside[:, :-1], sizes * (sizes > 64 * EPS))
        left = np.linalg.norm(outside[:, -1:] - unit * (outside[:, -1] @ unit), axis=0)
        proposals = [term for term in np.argsort(left).tolist() if term not in subset]
        return min(((*subset, term) for term in proposals[:_MOST_PROPOSALS]), key=self._cost)

    def _swapped(self, subset: Subset) -> Subset:
        while True:
            others = (self._grown(subset[:k] + subset[k + 1 :]) for k in range(len(subset)))
            best, cost = min(others, key=self._cost), self._cost(subset)
            if self._cost(best) >= cost - 1e-3 - 1e-9 * abs(cost):
                return tuple(sorted(subset))
            subset = best


def _complexity(expression: Expression) -> float:
    """The factors of a term, with half for each derivative and each function."""
    match expression:
        case Name():
            return 1.0
        case Derivative(_, order, operand):
            return order / 2 + _complexity(operand)
        case Call("^", (base, Number(power))):
            return max(abs(power), 1.5) * _complexity(base)
        case Call(name, arguments):
            return name.isidentifier() / 2 + sum(map(_complexity, arguments))
    return 0.0
