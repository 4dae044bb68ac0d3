"""Least squares on subsets of a dictionary, and a search for the best subsets."""

import functools
import heapq
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jid.fitting.regression import Regression
from jid.formula.expression import Call, Derivative, Expression, Name, Number
from jid.runtime.arrays import EPS, norm, ratio
from jid.runtime.linalg import triangle

# The χ² that one more factor or derivative in a term must gain.
_PENALTY = 4.0
# The χ² that each further free coefficient gains by chance, once the best have been sought out.
_TUNING = 8.0
# The noise, and so the bias that it causes, is known to about this share.
_NOISE_ERROR = 0.15
# Known errors scatter over the rows: about this share of them lies along any one term.
_ALIGNED = 0.05
# The draws explain a residual up to this multiple of theirs, unless it is fainter than any sensor.
_LOUDER, _FAINTEST_NOISE = 1.5, 1e-9
# Correlated noise may be this many times as strong along a term as over all the rows.
_REDDEST = 2.0
# Spurious terms absorb this times r^⅔ of the target, where r is the residual that noise does not
# explain: 30 r for an accurate integrator, whose error is nearly a sum of terms, 3 r for a coarse
# one, and less than r for an approximate model of measured data.
_ABSORBED = 0.3
# How many sets of each size the search keeps; its time grows in proportion.
_MOST_PROPOSALS = 12

Subset = tuple[int, ...]


class _Estimates(NamedTuple):
    """For each term: its coefficient's size, the bias that it may have, and its standard error."""

    sizes: np.ndarray
    biases: np.ndarray
    errors: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        return ratio(self.sizes - self.biases, self.errors)


class SubsetFits:
    """Some weighted columns and their errors, in units of their sizes. The last is to be fitted."""

    def __init__(self, regression: Regression, own: list[int]) -> None:
        system = jax.device_get(regression.system)
        self.terms, errors = len(own) - 1, system.uncertainty
        parsed, weights = regression.parsed.columns, errors.weights[:, None]
        self.complexities = np.array([_complexity(parsed[term]) for term in own[:-1]])
        columns = np.column_stack(system.weighted())[:, own]
        sizes = norm(columns)
        self.columns = ratio(columns, sizes)
        self.triangle = triangle(self.columns)
        self.draws = ratio(weights * errors.draws.take(own, -1), sizes)
        self.count = max(len(self.draws), 1)
        self.bound = ratio(norm(weights * errors.bound[:, own]), sizes) + 64 * EPS
        signed = np.zeros_like(errors.bound) if errors.deviation is None else errors.deviation
        self.deviation = ratio(weights * signed[:, own], sizes)

        self.costs: dict[Subset, float] = {}
        # The search meets the same subsets many times.
        self._vector, self._grown = functools.cache(self._fitted), functools.cache(self._best_with)
        everything = tuple(range(self.terms))
        self.least_residual, vector = self.residual(everything), self._vector(everything)
        power = np.sum((self.draws @ vector) ** 2) / self.count
        colour = 1.0 if errors.colour is None else max(errors.colour, 1.0)
        # What correlated noise adds is strongest in the slow rows, where the terms are.
        louder = 1 + _REDDEST * (np.clip(ratio(self.least_residual, power**0.5), 1, colour) - 1)
        self.draws = louder * self.draws
        unexplained = np.sqrt(max(self.least_residual**2 - (_LOUDER * louder) ** 2 * power, 0))
        unexplained = max(unexplained, min(self.least_residual, _FAINTEST_NOISE))
        self.systematic = _ABSORBED * unexplained ** (2 / 3)
        along = np.sum((self.draws @ vector @ self.columns[:, :-1]) ** 2) / self.count / self.terms
        self.variance = along + self.systematic**2 + (64 * EPS) ** 2

    def estimates(self, subset: Subset) -> _Estimates:
        return self._estimates(np.eye(self.terms + 1)[:, subset])

    def _estimates(self, mixes: np.ndarray) -> _Estimates:
        """For a fit to these combinations of the columns."""
        mixed = self.columns @ mixes
        # The ridge gives dependent terms a vast gain.
        q, r = np.linalg.qr(np.vstack([mixed, 16 * EPS * np.eye(mixes.shape[1])]))
        inverse = np.linalg.solve(r, q[: len(self.columns)].T)
        coefficients = np.linalg.lstsq(self.triangle @ mixes, self.triangle[:, -1], 64 * EPS)[0]
        vector = np.eye(self.terms + 1)[-1] - mixes @ coefficients
        errors, gains = self.draws @ vector, norm(inverse, axis=1)
        # Noise in the terms biases least squares by (GᵀG)⁻¹ δGᵀe.
        outside = errors - errors @ inverse.T @ mixed.T
        attenuations = (outside[:, None] @ self.draws)[:, 0] @ mixes @ inverse @ inverse.T
        attenuation = attenuations.sum(axis=0) / self.count
        variance = (
            np.sum((errors @ inverse.T) ** 2, axis=0) / self.count
            + np.sum((attenuations - attenuation) ** 2, axis=0) / self.count**2
            + (inverse @ self.deviation @ vector) ** 2
            + (_ALIGNED * gains * (self.bound @ np.abs(vector))) ** 2
        )
        biases = gains * self.systematic + _NOISE_ERROR * np.abs(attenuation)
        return _Estimates(np.abs(coefficients - attenuation), biases, np.sqrt(variance))

    def scores(self, subset: Subset) -> np.ndarray:
        return self.estimates(subset).scores

    def residual(self, subset: Subset) -> float:
        return float(np.linalg.norm(self.triangle @ self._vector(subset)))

    def error(self, subset: Subset) -> float:
        """The residual that the data's error would leave, were this fit exact."""
        vector = self._vector(subset)
        noise = np.sqrt(np.sum((self.draws @ vector) ** 2) / self.count)
        return float(noise + self.bound @ np.abs(vector) + norm(self.deviation @ vector))

    def j_statistic(self, subset: Subset, base: Subset) -> float:
        """The score of one subset's fit as a further term of another, less what tuning it gains.

        This is Davidson and MacKinnon's J test, which also compares sets that are not nested.
        """
        added = [term for term in subset if term not in base]
        mixes = np.eye(self.terms + 1)[:, [*base, -1]]
        mixes[:, -1] = 0.0
        mixes[added, -1] = self._vector(tuple(sorted({*subset, *base})))[added]
        score = max(self._estimates(ratio(mixes, norm(self.triangle @ mixes))).scores[-1], 0.0)
        return float(np.sqrt(max(score**2 - _TUNING * (len(added) - 1), 0.0)))

    def penalty(self, subset: Subset) -> float:
        return _PENALTY * float(self.complexities[list(subset)].sum())

    def best_subsets(self) -> Iterator[list[Subset]]:
        """The cheapest few of each size, from growing by one, shrinking from all, and swapping."""
        shrunk = [tuple(range(self.terms))]
        while len(shrunk[-1]) > 1:
            inverse = np.linalg.pinv(self.triangle[:, shrunk[-1]], rtol=0.0)
            losses = np.abs(ratio(inverse @ self.triangle[:, -1], norm(inverse, axis=1)))
            shrunk.append(tuple(np.delete(shrunk[-1], losses.argmin()).tolist()))
        subset: Subset = ()
        for other in reversed(shrunk):
            # Two terms that cancel in part fit well together, though neither does alone.
            bases = [(term,) for term in range(self.terms)] if len(other) == 2 else [subset]
            grown = min(map(self._grown, bases), key=self._cost)
            subset = min(map(self._swapped, (grown, other)), key=self._cost)
            tried = (own for own in self.costs if len(own) == len(subset))
            yield heapq.nsmallest(_MOST_PROPOSALS, tried, key=self._cost)

    def _fitted(self, subset: Subset) -> np.ndarray:
        """v with [G | b] v the residual of least squares on these terms."""
        vector = np.zeros(self.terms + 1)
        fitted = np.linalg.lstsq(self.triangle[:, subset], self.triangle[:, -1], 64 * EPS)[0]
        vector[list(subset)], vector[-1] = -fitted, 1.0
        return vector

    def _cost(self, subset: Subset) -> float:
        """χ², and the penalty of complexity."""
        subset = tuple(sorted(subset))
        if subset not in self.costs:
            self.costs[subset] = self.residual(subset) ** 2 / self.variance + self.penalty(subset)
        return self.costs[subset]

    def _best_with(self, subset: Subset) -> Subset:
        """The cheapest subset with one more term."""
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
