"""`Findings`: what any fit has found of a model's values, their covariance, and the noise."""

from typing import NamedTuple

import numpy as np

from jid.runtime.arrays import ratio


class Sensor(NamedTuple):
    """Its count of samples, the noise that was assumed, and the RMS of its residuals.

    Attributes:
        proportional: Whether those two are shares of the value.
        memory: The time over which the noise stays correlated; zero if it is white.
        explained: The share of its readings' variance that the fit explains, if that is known.
    """

    samples: int
    noise: float
    residual: float
    proportional: bool
    memory: float = 0.0
    explained: float | None = None


class Findings(NamedTuple):
    """For a run like the first of the fit. Arrays hold each start, and then each parameter.

    Attributes:
        values: NaN for a start that the fit does not give.
        estimated: Which of them the fit estimated and reported.
        units: What an error is relative to; zero for a value that has no known size.
        plausible: A matrix F such that values with the covariance F Fᵀ make a model that runs.
        covariance: What carries over to another run, with infinite variances where nothing does.
            None if an older file did not hold it.
    """

    values: np.ndarray
    estimated: np.ndarray
    units: np.ndarray
    plausible: np.ndarray
    covariance: np.ndarray | None
    sensors: dict[str, Sensor]


def held_in_check(factor: np.ndarray, sizes: np.ndarray, widest: float) -> np.ndarray:
    """A covariance's `factor`, with no direction wider than this share of the `sizes`."""
    left, spreads, right = np.linalg.svd(ratio(factor, sizes[:, None]), full_matrices=False)
    return np.asarray(sizes[:, None] * left * (spreads / np.hypot(1, spreads / widest)) @ right)
