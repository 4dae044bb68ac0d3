"""What a fit may change, and within which limits."""

from typing import NamedTuple, Self

import numpy as np


class Unknowns(NamedTuple):
    """Each run's start and parameters are `fixed + select @ unknowns`.

    Attributes:
        select, fixed: `(runs, states + parameters, unknowns)`, and the same without the last axis.
        units: An unknown moves by factors while it is larger than this, and by sums otherwise. So
            it may cross decades in a few steps, and still change its sign.
        anchored: False if the starts are left to the samples, and are none of the unknowns.
    """

    select: np.ndarray
    fixed: np.ndarray
    low: np.ndarray
    high: np.ndarray
    units: np.ndarray
    anchored: bool = True

    def of_runs(self, point: np.ndarray) -> np.ndarray:
        return self.fixed + np.einsum("rku,...u->...rk", self.select, point)

    def sizes(self, point: np.ndarray) -> np.ndarray:
        return np.hypot(point, self.units)

    def moved(self, point: np.ndarray, step: np.ndarray) -> np.ndarray:
        bent = self.units * np.sinh(np.arcsinh(point / self.units) + step / self.sizes(point))
        return np.where(step == 0, point, bent).clip(self.low, self.high)

    def held(self, point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Which unknowns a descent would push through their limits."""
        return (point <= self.low) & (gradient >= 0) | (point >= self.high) & (gradient <= 0)

    def pinned(self, place: int, value: float) -> Self:
        low, high = self.low.copy(), self.high.copy()
        low[place] = high[place] = value
        return self._replace(low=low, high=high)
