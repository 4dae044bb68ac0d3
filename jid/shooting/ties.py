"""Changes of the unknowns that no sensor sees, and the quantities that they leave alone."""

from typing import NamedTuple

import numpy as np

from jid.runtime.arrays import norm

# Integration leaves an exact tie between unknowns about this far from exact.
RESOLUTION = 1e-6
# A quantity takes part in a tie if its share in it is larger than this.
TIED = 1e-4


class Ties(NamedTuple):
    """`changes` are rows that are orthonormal in units of the `scales`."""

    changes: np.ndarray
    scales: np.ndarray

    def move(self, gradients: np.ndarray) -> np.ndarray:
        """For each row, whether a quantity with that gradient is undetermined."""
        return norm(self.changes @ gradients.T) > TIED * norm(gradients * self.scales, axis=1)
