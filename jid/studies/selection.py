"""Term selection: the largest set of terms in which each stands clear of its own uncertainty."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from scipy.special import stdtrit

from jid.base.arrays import EPS, norm, ratio
from jid.base.system import DRAWS, LinearSystem
from jid.solver.bounds import BIAS_MARGIN, HIDDEN_MARGIN

# The chance that noise alone adds a term to an equation.
_FALSE_ALARM = 0.01
# A term that is this many standard errors from zero beside a rival is preferred to it.
_PREFERRED = 2.5
# The noise's size is known to about this share, and so is the bias that it causes.
_NOISE_DOUBT = 0.15
_PATIENCE = 5

Subset = tuple[int, ...]


def supported_terms(system: LinearSystem, target: int) -> list[int]:
    """The terms that the data support, with any rival that could stand in for one of them."""
    evidence = _Evidence(system, target)
    terms = len(system.terms)
    threshold = stdtrit(DRAWS, 1 - _FALSE_ALARM / (2 * terms))
    chosen: Subset = ()
    for subset in evidence.best_subsets():
        if not chosen or evidence.scores(subset).min() > threshold:
            chosen = subset
        near_enough = evidence.residual(subset) <= 2 * evidence.least_residual
        if near_enough and len(subset) >= len(chosen) + _PATIENCE:
            break
    if evidence.scores(chosen).min() <= threshold:
        return list(chosen)

    def is_rival(other: int) -> bool:
        doubted = np.flatnonzero(evidence.scores((*chosen, other))[:-1] < _PREFERRED)
        swaps = ((*chosen[:place], *chosen[place + 1 :], other) for place in doubted)
        return any(evidence.scores(swap)[-1] > threshold for swap in swaps)

    return [term for term in range(terms) if term in chosen or is_rival(term)]


class _Evidence:
    """One target's weighted columns and their errors, in units of each column's size."""

    def __init__(self, system: LinearSystem, target: int) -> None:
        system = jax.device_get(system.with_readings(()))
        self.terms, errors = len(system.terms), system.uncertainty
        own, weights = [*range(self.terms), self.terms + target], errors.weights[:, None]
        columns = np.column_stack(system.weighted())[:, own]
        sizes = norm(columns)
        self.columns = ratio(columns, sizes)
        self.triangle = np.linalg.qr(self.columns, mode="r")
        self.draws = ratio(weights * errors.draws[..., own], sizes)
        self.bound = ratio(norm(weights * errors.bound[:, own]), sizes) + 64 * EPS
        signed = np.zeros_like(errors.bound) if errors.deviation is None else errors.deviation
        self.deviation = ratio(weights * signed[:, own], sizes)

        everything = tuple(range(self.terms))
        self.least_residual = self.residual(everything)
        vector = np.r_[-self._inverse(everything) @ self.columns[:, -1], 1.0]
        noise = norm((self.draws @ vector).ravel()) / np.sqrt(max(len(self.draws), 1))
        unexplained = np.sqrt(max(self.least_residual**2 - (1.5 * noise) ** 2, 0.0))
        # Smooth error hides in the terms, as the bounds assume; a misfit's residual counts once.
        hidden = min(HIDDEN_MARGIN * unexplained, max(errors.allowance, unexplained / 2))
        self.systematic = hidden + BIAS_MARGIN * errors.bias

    def scores(self, subset: Subset) -> np.ndarray:
        """Each coefficient in standard errors, once every bias that it may have is taken off."""
        inverse = self._inverse(subset)
        coefficients, gains = inverse @ self.columns[:, -1], norm(inverse, axis=1)
        vector = np.zeros(self.terms + 1)
        vector[[*subset, -1]] = [*-coefficients, 1.0]
        errors = self.draws @ vector
        count = max(len(errors), 1)
        variance = np.sum((errors @ inverse.T) ** 2, axis=0) / count + (EPS * gains) ** 2
        # Noise in the terms pulls least squares by (GᵀG)⁻¹ δGᵀe.
        pulls = np.einsum("drk,dr->dk", self.draws[..., subset], errors) @ inverse @ inverse.T
        pull = pulls.sum(axis=0) / count
        variance += np.sum((pulls - pull) ** 2, axis=0) / count**2
        doubt = gains * (self.systematic + self.bound @ np.abs(vector))
        doubt += np.abs(inverse @ self.deviation @ vector) + _NOISE_DOUBT * np.abs(pull)
        return ratio(np.abs(coefficients - pull) - doubt, np.sqrt(variance))

    def best_subsets(self) -> Iterator[Subset]:
        """A subset of each size: grown by one or shrunk from all, whichever swaps make better."""
        shrunk = [tuple(range(self.terms))]
        while len(shrunk[-1]) > 1:
            inverse = self._inverse(shrunk[-1])
            losses = np.abs(ratio(inverse @ self.columns[:, -1], norm(inverse, axis=1)))
            shrunk.append(tuple(np.delete(shrunk[-1], losses.argmin())))
        subset: Subset = ()
        for other in reversed(shrunk):
            subset = min(map(self._swapped, (self._grown(subset), other)), key=self.residual)
            yield subset

    def residual(self, subset: Subset) -> float:
        return float(np.linalg.norm(self._outside(subset)[:, -1]))

    def _inverse(self, subset: Sequence[int]) -> np.ndarray:
        """The pseudo-inverse, with a ridge that gives dependent terms a vast gain."""
        padded = np.r_[self.columns[:, subset], 16 * EPS * np.eye(len(subset))]
        q, r = np.linalg.qr(padded)
        return np.linalg.solve(r, q[: len(self.columns)].T)

    def _outside(self, subset: Subset) -> np.ndarray:
        basis = np.linalg.qr(self.triangle[:, subset])[0]
        return self.triangle - basis @ (basis.T @ self.triangle)

    def _grown(self, subset: Subset) -> Subset:
        outside = self._outside(subset)
        sizes = np.linalg.norm(outside[:, :-1], axis=0)
        unit = ratio(outside[:, :-1], sizes * (sizes > self.bound[:-1]))
        left = np.linalg.norm(outside[:, -1:] - unit * (outside[:, -1] @ unit), axis=0)
        left[list(subset)] = np.inf
        return (*subset, int(left.argmin()))

    def _swapped(self, subset: Subset) -> Subset:
        while True:
            others = (self._grown(subset[:k] + subset[k + 1 :]) for k in range(len(subset)))
            best = min(others, key=self.residual)
            if self.residual(best) >= (1 - 1e-6) * self.residual(subset):
                return tuple(sorted(subset))
            subset = best
