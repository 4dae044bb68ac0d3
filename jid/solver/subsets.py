"""Least squares on subsets of a dictionary, with the errors of their coefficients."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jid.runtime.arrays import EPS, NumArray, norm, ratio
from jid.solver.bounds import beyond, loudness
from jid.solver.margins import ABSORBED, ALIKE, CHANCE, NOISE_ERROR, SAFETY
from jid.solver.scaling import scale
from jid.solver.system import LinearSystem

Subset = tuple[int, ...]

# The entries that are worked on at once.
MOST_ENTRIES = 1 << 18
# What is left of a unit column counts as rounding below this.
ROUNDING = 64 * EPS
# Past this gain, terms may differ by rounding alone.
_DEPENDENT = 1e12


class _Estimates(NamedTuple):
    """For each term: its coefficient's size, the bias that it may have, and its standard error."""

    sizes: np.ndarray
    biases: np.ndarray
    errors: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        return ratio(self.sizes - self.biases, self.errors)


class Reduced(NamedTuple):
    """A system's weighted columns and their errors, in units of the columns' sizes.

    The `columns`, `draws` and `deviation` are in a basis of the columns' span, so that a fit costs
    the same for any number of rows. The `grams` of the draws and of the deviation tell of the rest.
    """

    columns: np.ndarray
    draws: np.ndarray
    deviation: np.ndarray
    grams: np.ndarray
    bound: np.ndarray
    colour: float
    rows: float

    @classmethod
    def of(cls, system: LinearSystem) -> "Reduced":
        scaled = scale(system)
        basis, triangle = np.linalg.qr(scaled.columns)
        signed = scaled.deviation if len(scaled.deviation) else np.zeros_like(scaled.columns)
        both = np.concatenate([scaled.draws, signed[None]])
        inside, bound = basis.T @ both, np.asarray(scaled.bound)
        colour, rows = float(scaled.colour), float(scaled.rows)
        return cls(triangle, inside[:-1], inside[-1], both.mT @ both, bound, colour, rows)


class SubsetFits:
    """Fits of the column at the last of these `places` by subsets of the others.

    The methods take many subsets at once, and fill up the results for the shorter ones.
    """

    def __init__(self, whole: Reduced, places: list[int]) -> None:
        self.terms, self.draws = len(places) - 1, len(whole.draws)
        self.count, grams = max(self.draws, 1), whole.grams[:, places][..., places]
        self.columns, self.bound = whole.columns[:, places], whole.bound[places]
        self._rows = whole.rows
        self._deviation, self._deviation_gram = whole.deviation[:, places], grams[-1]

        vector = self._vectors([tuple(range(self.terms))])[0]
        self.least_residual = residual = norm(self.columns @ vector)
        white = np.sqrt(max(vector @ grams[:-1].sum(axis=0) @ vector / self.count, 0.0))
        # What correlated noise adds is strongest in the slow rows, where the terms are.
        louder = 1 + SAFETY * (loudness(residual, white, whole.colour) - 1)
        self._draws, self._grams = louder * whole.draws[..., places], louder**2 * grams[:-1]
        # No sensor's noise is fainter than √ε, so that much is an integrator's, whatever the draws.
        faint = np.minimum(residual, np.sqrt(EPS))
        unexplained = np.maximum(beyond(residual, ALIKE * louder * white), faint)
        self.systematic = ABSORBED * unexplained ** (2 / 3)
        along = np.sum((self._draws @ vector @ self.columns[:, :-1]) ** 2)
        self.variance = along / self.count / self.terms + self.systematic**2 + ROUNDING**2

    def estimates(self, subsets: Sequence[Subset]) -> _Estimates:
        return self._estimates(self._mixes(subsets))

    def least_scores(self, subsets: Sequence[Subset]) -> np.ndarray:
        mixes = self._mixes(subsets)
        return self._estimates(mixes).scores.min(axis=1, where=mixes.any(axis=1), initial=np.inf)

    def residuals(self, subsets: Sequence[Subset]) -> tuple[np.ndarray, np.ndarray]:
        """Those of the fits, and those that the data's error would leave, were each fit exact."""
        vectors = self._vectors(subsets)
        grams = np.stack([self._grams.sum(axis=0) / self.count, self._deviation_gram])
        sizes = np.sqrt(np.sum(vectors @ grams * vectors, axis=2).clip(min=0.0))
        errors = sizes.sum(axis=0) + np.abs(vectors) @ self.bound
        return np.linalg.norm(vectors @ self.columns.T, axis=1), errors

    def j_statistics(self, pairs: Sequence[tuple[Subset, Subset]]) -> np.ndarray:
        """The score of one subset's fit as a further term of another, less what tuning it gains.

        This is Davidson and MacKinnon's J test, which also compares sets that are not nested.
        """
        if len(pairs) > 1 and len(pairs) * (self.terms + 1) ** 2 > MOST_ENTRIES:
            halves = pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]
            return np.concatenate(list(map(self.j_statistics, halves)))
        unions = [tuple(sorted({*subset, *base})) for subset, base in pairs]
        bases = self._mixes([base for _, base in pairs])
        added = self._mixes(unions).any(axis=2) & ~bases.any(axis=2)
        mixes = np.concatenate([bases, (added * self._vectors(unions))[..., None]], axis=2)
        sizes = np.linalg.norm(self.columns @ mixes, axis=1, keepdims=True)
        scores = self._estimates(ratio(mixes, sizes)).scores[:, -1].clip(min=0.0)
        # Each further free coefficient gains by chance, once the best have been sought out.
        return np.sqrt((scores**2 - CHANCE**2 * (added.sum(axis=1) - 1)).clip(min=0.0))

    def _mixes(self, subsets: Sequence[Subset]) -> np.ndarray:
        """`(subsets, columns, terms)`: the matrix that picks the terms of each from the columns."""
        longest = max(map(len, subsets))
        places = np.array([subset + (-1,) * (longest - len(subset)) for subset in subsets])
        return 1.0 * (places[:, None] == np.arange(self.terms + 1)[:, None])

    def _vectors(self, subsets: Sequence[Subset]) -> np.ndarray:
        return self._fits(self._mixes(subsets))[0]

    def _fits(self, mixes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Least squares on these combinations X of the columns.

        First come the v with [G | b] v the residual, then the coefficients, then R⁻¹ for X = QR.
        """
        (count, _, width), (rows, target) = mixes.shape, (len(self.columns), self.columns[:, -1])
        stacked = np.zeros((count, rows + width, width + 1))
        stacked[:, :rows, :-1], stacked[:, :rows, -1] = self.columns @ mixes, target
        # The ridge gives dependent terms a vast gain.
        ridge = np.where(mixes.any(axis=1), 16 * EPS, 1.0)
        stacked[:, rows + np.arange(width), np.arange(width)] = ridge
        upper = np.asarray(np.linalg.qr(stacked, mode="r"))[:, :width]
        roots = np.linalg.inv(upper[..., :-1])
        coefficients = (roots @ upper[..., -1:])[..., 0]
        for place in np.flatnonzero(abs(roots).max(axis=(1, 2)) > _DEPENDENT):
            coefficients[place] = np.linalg.lstsq(stacked[place, :rows, :-1], target, ROUNDING)[0]
        vectors = -(mixes @ coefficients[..., None])[..., 0]
        vectors[:, -1] = 1.0
        return vectors, coefficients, roots

    def _estimates(self, mixes: np.ndarray) -> _Estimates:
        """For fits to these combinations of the columns."""
        vectors, coefficients, roots = self._fits(mixes)
        mixed, width = self.columns @ mixes, self.terms + 1
        inverses, gains = roots @ (mixed @ roots).mT, np.linalg.norm(roots, axis=2)

        def each_draw(matrices: NumArray) -> NumArray:
            products = vectors @ matrices.reshape(-1, width).T
            return products.reshape(len(vectors), *matrices.shape[:2])

        moves = each_draw(self._draws) @ inverses.mT
        # Noise in the terms biases least squares by (GᵀG)⁻¹ δGᵀe, for the e outside their span.
        absorbed = ((moves @ mixed.mT).swapaxes(0, 1) @ self._draws).swapaxes(0, 1)
        attenuations = (each_draw(self._grams) - absorbed) @ (mixes @ inverses @ inverses.mT)
        attenuation = attenuations.sum(axis=1) / self.count
        deviations = inverses @ (vectors @ self._deviation.T)[..., None]
        variance = (
            np.sum(moves**2, axis=1) / self.count
            + np.sum((attenuations - attenuation[:, None]) ** 2, axis=1) / self.count**2
            + deviations[..., 0] ** 2
            # Known errors, such as rounding, are spread evenly over the rows.
            + (gains * (np.abs(vectors) @ self.bound)[:, None]) ** 2 / self._rows
        )
        biases = gains * self.systematic + NOISE_ERROR * np.abs(attenuation)
        return _Estimates(np.abs(coefficients - attenuation), biases, np.sqrt(variance))
