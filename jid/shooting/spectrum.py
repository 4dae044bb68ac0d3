"""The variances of known sources that make a residual's spectrum likeliest, by Whittle's method."""

from typing import NamedTuple

import numpy as np
from scipy.fft import dct
from scipy.optimize import nnls

from jid.runtime.arrays import EPS, norm, ratio

# A band of frequencies spans this ratio, which resolves a resonance with a quality of ten.
_BAND = 1.1
_ITERATIONS = 8


class Bands:
    """The frequencies of a series of `count` samples, in groups that widen as they rise.

    Attributes:
        sizes: The frequencies in each band.
        shapes: `(bands, spectra)`: white, pink, rising, then gentle and steep low passes by
            octaves. A fit absorbs the lowest frequencies, so no shape lives there alone.
    """

    def __init__(self, count: int) -> None:
        ends = np.geomspace(1, count, int(np.log(count) / np.log(_BAND)) + 2)
        self.sizes = np.diff(np.unique(ends.round().astype(int)), prepend=0)
        self.starts = np.cumsum(self.sizes) - self.sizes
        waves = (self.starts + (self.sizes - 1) / 2)[:, None]
        relative = waves / 2 ** np.arange(1, np.log2(count))
        low = 1 / (1 + np.hstack([relative**2, relative[:, 2:] ** 16]))
        rising = np.sin(np.pi / 2 * waves / count) ** 2
        self.shapes = np.hstack([waves >= 0, 1 / (1 + waves), rising, low])

    def power(self, series: np.ndarray) -> np.ndarray:
        """The mean square in each band, over the columns of `series`."""
        squares = np.mean(dct(series, axis=0, norm="ortho") ** 2, axis=1)
        return np.add.reduceat(squares, self.starts) / self.sizes


class Mixture(NamedTuple):
    """A variance for each source, which of them were raised, and −2 log L."""

    variances: np.ndarray
    used: np.ndarray
    deviance: float


def likeliest_mixture(
    observed: np.ndarray,
    counts: np.ndarray,
    expected: np.ndarray,
    free: np.ndarray,
    least: np.ndarray,
) -> Mixture:
    """observed ≈ expected @ variances, in which only the `free` ones may rise above `least`."""
    known, found = expected @ least, np.zeros(len(least))
    model = observed + known + np.median(observed) + EPS
    for turn in range(_ITERATIONS):
        weights = np.sqrt(counts) / model
        matrix = expected * free * weights[:, None]
        sizes = norm(matrix)
        step = ratio(nnls(ratio(matrix, sizes), weights * (observed - known))[0], sizes) - found
        # Fisher's scoring may swing between two answers, so its later steps are halved.
        found += step / (1 + (turn > 1))
        model = known + expected @ found + EPS
    deviance = float(counts @ (observed / model + np.log(model)))
    return Mixture(least + found, found > 0, deviance)


def persistence(residuals: np.ndarray) -> np.ndarray:
    """For each column, the correlation of neighbouring samples."""
    columns = (own[~np.isnan(own)] for own in residuals.T)
    return np.array([ratio(own[1:] @ own[:-1], own @ own) for own in columns])


def independent(residuals: np.ndarray) -> np.ndarray:
    """How many independent samples each column is worth."""
    share = persistence(residuals).clip(min=0.0)
    return np.asarray(np.sum(~np.isnan(residuals), axis=0) * (1 - share) / (1 + share))
