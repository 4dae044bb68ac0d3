"""Likelihoods that are stated in full, as least squares that have the same gradient.

A reading gives a residual for its mean, and a second one, its *spread*, for the logarithm of its
deviation. Their slopes make up Fisher's information, and the deviance itself judges each step.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, xlogy

from jid.solver.noise import COUNTS, LAPLACE

# Laplace's kink is rounded within this share of its scale, and a count's mean within this of zero.
_ROUNDED, _RARE = 0.003, 1e-6
# Under a stated likelihood, a logarithm holds down to this share of the least reading.
LEAST_SHARE = 1e-10


class Laws(NamedTuple):
    """For each sensor, its family or nothing, and whether its deviation has no unknowns.

    `linear` residuals are plain misses over their deviations. Those have a mean of zero and a
    variance of one, as the certificate needs, but a descent on them would miss the optimum.
    """

    families: tuple[str, ...]
    closed: tuple[bool, ...]
    linear: bool = False


class Scoring(NamedTuple):
    """A residual falls by `weights` times a rise in the mean, and a spread by `stiffness` times one
    in the logarithm of the deviation. The `deviances` are −2 log L, but for constants."""

    residuals: np.ndarray
    weights: np.ndarray
    spreads: np.ndarray
    stiffness: np.ndarray
    deviances: np.ndarray


def scored(
    families: np.ndarray,
    observed: np.ndarray,
    means: np.ndarray,
    deviations: np.ndarray,
    linear: bool = False,
) -> Scoring:
    """`families` names one for each entry of the last axis. A blank one is normal."""
    z, logs = (observed - means) / deviations, 2 * np.log(deviations)
    found = Scoring(z, 1 / deviations, (z**2 - 1) / 2**0.5, np.full(z.shape, 2**0.5), z**2 + logs)
    if (chosen := families == LAPLACE).any():
        size = np.hypot(z, _ROUNDED)
        share = 0.5**0.5 if linear else size**-0.5
        laplace = z * share, share / deviations, z**2 / size - 1, 1.0, 2 * size + logs
        found = Scoring(*(np.where(chosen, *pair) for pair in zip(laplace, found, strict=True)))
    if (chosen := families == COUNTS).any():
        counts = _of_counts(observed, means, linear)
        found = Scoring(*(np.where(chosen, *pair) for pair in zip(counts, found, strict=True)))
    return found


def _of_counts(counts: np.ndarray, means: np.ndarray, linear: bool) -> Scoring:
    """A negative mean is charged as a positive one, and is very unlikely to give any count."""
    size, none = np.hypot(means, _RARE), np.zeros(())
    positive = np.where(means > 0, (size + means) / 2, _RARE**2 / 2 / (size + abs(means)))
    halves = size - np.maximum(counts, _RARE) + xlogy(counts, counts / positive)
    roots = np.sign(counts - means) * np.sqrt(2 * halves.clip(min=0.0))
    plain = linear | (abs(roots) < 1e-3)
    weights = np.where(plain, size**-0.5, (counts - means) / (size * roots))
    return Scoring(
        np.where(plain, (counts - means) * weights, roots), weights, none, none, roots**2
    )


def log_densities(
    families: np.ndarray, observed: np.ndarray, means: np.ndarray, deviations: np.ndarray
) -> np.ndarray:
    """With all constants, and nothing rounded."""
    z = (observed - means) / deviations
    normal = -(z**2 + np.log(2 * np.pi * deviations**2)) / 2
    poisson = xlogy(observed, means.clip(min=0.0)) - means - gammaln(observed + 1)
    laplace = -abs(z) - np.log(2 * deviations)
    return np.select([families == LAPLACE, families == COUNTS], [laplace, poisson], normal)


def logarithm(values: np.ndarray, least: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """And its slope. It goes on in a straight line below the `least`."""
    kept = np.maximum(values, least)
    return np.log(kept) + (values / kept - 1), 1 / kept
