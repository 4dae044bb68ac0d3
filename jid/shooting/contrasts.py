"""The residual of a short record, too short for a spectrum, judged by its exact covariance.

Its contrasts are its parts along an orthonormal basis of what the fit cannot absorb.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from jid.runtime.arrays import norm, ratio
from jid.shooting.spectrum import ITERATIONS, Mixture, scored


class Contrasts(NamedTuple):
    """Their values, and the covariance that each source of unit variance gives them."""

    observed: np.ndarray
    expected: np.ndarray

    def likeliest(self, free: np.ndarray, least: np.ndarray, first: np.ndarray) -> Mixture:
        """By restricted likelihood, from the `first` variances; else as for a `Periodogram`."""
        found = (first - least) * free
        for turn in range(ITERATIONS):
            left, sources, _ = self._whitened(least + found)
            target = np.outer(left, left).ravel() - sources @ least
            found = scored(found, sources * free, target, turn)
        left, _, volume = self._whitened(least + found)
        return Mixture(least + found, found > 0, float(left @ left + volume))

    def errors(self, mixture: Mixture) -> np.ndarray:
        """The standard error of each variance, were it the only one unknown."""
        return np.asarray(ratio(np.sqrt(2), norm(self._whitened(mixture.variances)[1])))

    def _whitened(self, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The contrasts, a column for each source's covariance, and the log determinant."""
        strengths, directions = np.linalg.eigh(np.tensordot(variances, self.expected, 1))
        strengths = strengths.clip(min=1e-12 * strengths.max())
        unit = directions / np.sqrt(strengths)
        sources = (unit.T @ self.expected @ unit).reshape(len(variances), -1).T
        return self.observed @ unit, sources, float(np.log(strengths).sum())


def smoothness_chance(spare: np.ndarray, residuals: Sequence[np.ndarray]) -> float:
    """The chance that white noise leaves such smooth residuals, which come by sensor.

    `spare` is the basis of their contrasts. This is Durbin and Watson's test, by Imhof's integral.
    """
    steps = block_diag(*(np.diff(np.eye(len(series)), axis=0) for series in residuals))
    left = spare.T @ np.vstack(residuals)[:, 0]
    if len(left) < 2 or not left.any():
        return 1.0
    roughness = spare.T @ steps.T @ steps @ spare
    shifted = np.linalg.eigvalsh(roughness) - left @ roughness @ left / (left @ left)
    terms = np.geomspace(1e-8, 1e8, 400)[:, None] * shifted
    waves = np.sin(np.arctan(terms).sum(axis=1) / 2) / np.prod((1 + terms**2) ** 0.25, axis=1)
    return float(0.5 - waves.sum() * np.log(1e16) / 399 / np.pi)
