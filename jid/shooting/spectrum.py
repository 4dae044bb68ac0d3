"""The spectrum of a residual, and the mixture of known sources that explains it best."""

from typing import NamedTuple

import numpy as np
from scipy.fft import dct
from scipy.optimize import nnls
from scipy.special import chdtrc, fdtrc

from jid.runtime.arrays import EPS, norm, ratio
from jid.solver.margins import FALSE_ALARM

# The fall in deviance that admits a source to the standard errors: by chance, one time in 25.
PRICE = 3.0
# A local variance needs about this many samples, and no spectrum can be judged from fewer.
WINDOW = 48
# A band of frequencies spans this ratio, which resolves a resonance with a quality of ten.
_BAND = 1.1
ITERATIONS = 8
# The spans, in samples, over which an input's changes may leave a trace.
_LAGS = (1, 2, 4, 8, 16, 32)


class Bands:
    """The frequencies of a series of `count` samples, in groups that widen as they rise.

    Attributes:
        sizes: The frequencies in each band.
        shapes: `(bands, spectra)`: white, pink, rising, then gentle and steep low passes by
            octaves. A fit absorbs the lowest frequencies, so no shape lives there alone.
        corners, gentle: For each shape, the frequency up to which it does not fall, and whether
            it then falls as slowly as noise does that no filter has smoothed.
    """

    def __init__(self, count: int) -> None:
        ends = np.geomspace(1, count, int(np.log(count) / np.log(_BAND)) + 2)
        self.sizes = np.diff(np.unique(ends.round().astype(int)), prepend=0)
        self.starts = np.cumsum(self.sizes) - self.sizes
        waves = (self.starts + (self.sizes - 1) / 2)[:, None]
        octaves = 2 ** np.arange(1, np.log2(count))
        low = 1 / (1 + np.hstack([(waves / octaves) ** 2, (waves / octaves[2:]) ** 16]))
        rising = np.sin(np.pi / 2 * waves / count) ** 2
        self.shapes = np.hstack([waves >= 0, 1 / (1 + waves), rising, low])
        self.corners = np.r_[np.inf, 0.0, np.inf, octaves, octaves[2:]]
        self.gentle = np.arange(len(self.corners)) < 3 + len(octaves)

    def power(self, series: np.ndarray) -> np.ndarray:
        """The mean square in each band, over the columns of `series`."""
        squares = np.mean(dct(series, axis=0, norm="ortho") ** 2, axis=1)
        return np.add.reduceat(squares, self.starts) / self.sizes


class Mixture(NamedTuple):
    """A variance for each source, which of them were raised, and −2 log L."""

    variances: np.ndarray
    used: np.ndarray
    deviance: float

    def chance_against(self, other: "Mixture", counted: np.ndarray | bool = False) -> float:
        """That of the `other` doing so much better by luck, with its further `counted` sources."""
        further = np.sum(other.used & ~self.used & counted)
        return float(chdtrc(1 + further, max(self.deviance - other.deviance, 0.0)))


class Periodogram(NamedTuple):
    """Mean squares of `counts` values each, and what each source of unit variance adds to them."""

    observed: np.ndarray
    counts: np.ndarray
    expected: np.ndarray

    def likeliest(self, free: np.ndarray, least: np.ndarray) -> Mixture:
        """By Whittle's likelihood. Only the `free` variances may rise above `least`."""
        observed, counts, expected = self
        known, found = expected @ least, np.zeros(len(least))
        model = observed + known + np.median(observed) + EPS
        for turn in range(ITERATIONS):
            weights = np.sqrt(counts) / model
            matrix = expected * free * weights[:, None]
            found = scored(found, matrix, weights * (observed - known), turn)
            model = known + expected @ found + EPS
        deviance = float(counts @ (observed / model + np.log(model)))
        return Mixture(least + found, found > 0, deviance)

    def errors(self, mixture: Mixture) -> np.ndarray:
        """The standard error of each variance, were it the only one unknown."""
        relative = self.expected / (self.expected @ mixture.variances + EPS)[:, None]
        return np.asarray(ratio(1.0, np.sqrt(self.counts @ relative**2 / 2)))

    def chance(self, mixture: Mixture) -> float:
        """That of its leaving so ragged a spectrum, as one with a sharp line is."""
        shares = (self.observed + EPS) / (self.expected @ mixture.variances + EPS)
        # Bartlett's correction, for bands of few frequencies.
        weights = self.counts**2 / (self.counts + 1 / 3)
        return float(chdtrc(np.count_nonzero(weights), weights @ (shares - 1 - np.log(shares))))

    def excess(self, variances: np.ndarray, bands: np.ndarray | bool = True) -> float:
        """The size of what these sources leave unexplained in some bands."""
        squares = (self.counts * bands) @ (self.observed - self.expected @ variances)
        return float(np.sqrt(max(squares, 0.0)))


def scored(found: np.ndarray, matrix: np.ndarray, target: np.ndarray, turn: int) -> np.ndarray:
    """After a step of Fisher's scoring, which may swing to and fro unless later ones are halved."""
    sizes = norm(matrix)
    step = ratio(nnls(ratio(matrix, sizes), target)[0], sizes) - found
    return np.asarray(found + (step / 2 if turn > 1 else step))


def band_edge(signal: np.ndarray) -> float:
    """The frequency below which it lies, with its second harmonics."""
    held = np.cumsum(np.r_[dct(signal)[1:] ** 2, 0.0])
    return 2.0 * (1 + int(np.argmax(held >= 0.99 * held[-1])))


def input_changes(inputs: np.ndarray) -> np.ndarray:
    """Each column's change over spans of several lengths."""
    return np.hstack([inputs - inputs[(np.arange(len(inputs)) - lag).clip(min=0)] for lag in _LAGS])


def follows(series: np.ndarray, inputs: np.ndarray) -> bool:
    """Whether it answers the changes of these inputs, as a fast lag that a model lacks would."""
    if not inputs.size or len(series) < 3:
        return False
    both = np.column_stack([input_changes(inputs), series])
    whitened = both[1:] - persistence(series[:, None]) * both[:-1]
    shapes, target = ratio(whitened[:, :-1], norm(whitened[:, :-1])), whitened[:, -1]
    weights, _, rank, _ = np.linalg.lstsq(shapes, target)
    explained, spare = np.sum((shapes @ weights) ** 2), len(target) - rank
    gain = ratio(explained * spare, rank * (target @ target - explained))
    return bool(fdtrc(rank, spare, gain) < FALSE_ALARM)


def has_noisy_tail(series: np.ndarray, edge: float) -> bool:
    """Whether both halves of a series are correlated beyond the frequency `edge`, as noise may be.

    Such a spectrum slopes there, and no faster than the inverse square of the frequency.
    """
    for half in np.array_split(series, 2):
        first, last = int(edge / 2) + 1, len(half)
        middle = int(np.sqrt(first * last))
        if middle < 2 * first:
            return False
        squares = dct(half) ** 2
        slope = ratio(squares[first:middle].mean(), squares[middle:].mean())
        if fdtrc(middle - first, last - middle, slope) > FALSE_ALARM or slope > (last / first) ** 2:
            return False
    return True


def persistence(residuals: np.ndarray) -> np.ndarray:
    """For each column, the correlation of neighbouring samples."""
    columns = (column[~np.isnan(column)] for column in residuals.T)
    return np.array([ratio(series[1:] @ series[:-1], series @ series) for series in columns])


def independent(residuals: np.ndarray) -> np.ndarray:
    """How many independent samples each column is worth."""
    share = persistence(residuals).clip(min=0.0)
    return np.asarray(np.sum(~np.isnan(residuals), axis=0) * (1 - share) / (1 + share))
