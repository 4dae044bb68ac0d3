"""How a sensor's noise varies along a record, as the residual of a fitted trajectory shows it.

Differences of the residual hold the noise, and little of the fit's own error.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.special import chdtri

from jid.runtime.arrays import norm, ratio, rms
from jid.runtime.linalg import triangle
from jid.shooting.spectrum import PRICE, WINDOW, Periodogram
from jid.solver.margins import CHANCE, FALSE_ALARM

# Where a sensor is quieter than this share of its usual noise, the fit's own error is what shows.
_QUIETEST = 0.1
# Neighbouring differences share a sample, so the mean of their squares varies as if they were
# fewer by this factor.
_SHARED = 1.5


class Unevenness(NamedTuple):
    """Each sample's noise against the sensor's usual: the `likeliest`, and the most `possible`.

    The usual noise has at least the variance `floor`, even if the residual as a whole shows less.
    """

    likeliest: np.ndarray
    possible: np.ndarray
    floor: float


def rough(residuals: np.ndarray) -> np.ndarray:
    """Differences along the first axis, which keep the variance of white noise."""
    steps = np.diff(residuals, axis=0) / np.sqrt(2)
    return np.concatenate([steps[:1], steps]) if len(steps) else residuals


def unevenness(
    residuals: np.ndarray, levels: np.ndarray, shown: np.ndarray, weights: np.ndarray, alarm: float
) -> Unevenness:
    """That of one sensor. Each column of `weights` holds the samples' shares in one unknown.

    Noise may grow with the reading, and a few large readings may then hold most of it. The fit
    absorbs much of some readings' noise. The two columns of `shown` hold the variances that remain
    of constant noise, and of noise of the size of the `levels`.
    """
    steps = rough(residuals)
    squares, counts = ratio(steps, rms(steps)) ** 2, np.full(len(steps), 1 / _SHARED)
    least, periodogram = np.array([_QUIETEST**2, 0.0]), Periodogram(squares, counts, shown)
    found, even = (periodogram.likeliest(np.array([True, grows]), least) for grows in (True, False))
    grows, growth = even.deviance - found.deviance > PRICE, shown[:, 1]
    constant, share = found.variances if grows else (1.0, 0.0)
    expected, variances = constant + share * growth, constant + share * levels**2
    unsure = ratio(1.0, np.sqrt(counts @ (growth / expected) ** 2 / 2))
    most = variances + (found.variances[1] - share + CHANCE * unsure) * levels**2

    excess, local = (squares / expected - 1) @ weights, 1.0
    if np.any(excess**2 > chdtri(1, alarm) * 2 * _SHARED * np.sum(weights**2, axis=0)):
        local = uniform_filter1d(squares / expected, WINDOW)
    likeliest, possible = np.sqrt(np.maximum(local * np.array([variances, most]), _QUIETEST**2))
    return Unevenness(likeliest, possible, float(rms(steps) ** 2) if grows else 0.0)


def mixing(columns: np.ndarray) -> np.ndarray:
    """A factor of the correlation between sensors with these `rough` residuals, if it shows."""
    unit, alone = ratio(columns, norm(columns)), np.eye(columns.shape[1])
    shared, pairs = unit.T @ unit * (1 - alone), max(np.sum(1 - alone) / 2, 1)
    linked = len(unit) * np.sum(shared**2) / (2 * _SHARED) > chdtri(pairs, FALSE_ALARM)
    return triangle(unit).T if linked else alone
