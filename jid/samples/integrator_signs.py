"""The two errors of a time integrator that leave little residual: drift and bias."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jid.runtime.arrays import EPS, namespace, norm, ratio
from jid.runtime.linalg import left_inverse, triangle
from jid.samples.roughness import Roughness, bias_at

TRENDS = 4
_ROUGHNESS_MARGIN = 3.0
# Noise leaves a residual of at most this many times its own relative size.
_NOISE_GAIN = 100.0
_BIAS_PER_RESIDUAL = 10.0
# Step-size control can give the bias any shape, so a small residual rules out only so much of it.
_ALWAYS_HIDDEN = 0.1


def trends(progress: Any) -> list[Any]:
    """The shapes that a drift may take as `progress` goes from 0 to 1, the constant first."""
    return [(2 * progress - 1) ** power for power in range(TRENDS)]


def drift(G: Any, tested_trends: Any, weights: Any, wavenumber: Any, level: Any) -> Any:
    """The trend of each term, less the share that survives as evidence.

    An integrator's error in a conserved quantity adds up over the cycles of a record. In a long
    one it outgrows any local error, and would pass for a new direction in the dictionary.
    """
    xp, unit = namespace(G), ratio(tested_trends, norm(tested_trends))
    # The ridge keeps the fit defined when there are fewer rows than trends.
    padded = xp.concatenate([weights[:, None] * unit, np.sqrt(EPS) * np.eye(TRENDS)])
    inverse = left_inverse(padded)
    shares = inverse[:, : len(unit)] * weights @ G
    # In a record of a cycle or two, the trend is the signal.
    survives = xp.maximum((3 / wavenumber) ** 4, ratio(level, bias_at(level)) / wavenumber)
    return (1 - xp.minimum(survives, 1.0)) * unit[:, 1:] @ shares[1:]


class IntegratorSigns(NamedTuple):
    """The tested columns [G | b] of a record along one axis.

    `tested` has a column for the derivative of each row of an array; `slope` differentiates rows.
    """

    tested: Callable[[Any], Any]
    slope: Callable[[Any], Any]
    columns: Any
    terms: int
    weights: Any

    def bias(self, moving: Any, top_rate: Any, errors: Roughness) -> Any:
        """What roughness or residual suggests, as far as the residual leaves room for it.

        A method's bias has the shape of a third or higher derivative of the `moving` fields. Linear
        dynamics absorb that whole, as a damping or a shift of frequency; otherwise a share of it
        stays in the residual. The tests vary at `top_rate` at most.
        """
        xp, weights = namespace(self.columns), self.weights[:, None]
        bent = self.tested(self.slope(self.slope(moving)))
        both = weights * xp.column_stack([self.columns, bent])
        factor = triangle(both)
        outside = norm(factor[self.terms :, self.terms :])
        targets, sizes = len(outside) - len(moving), norm(both)[self.terms :]
        residuals = ratio(outside, sizes)[:targets]
        residual = residuals.max()
        # Steps that keep pace with the samples leave a residual, but hardly any roughness.
        smooth = (residuals > _NOISE_GAIN * errors.white) & (residuals <= errors.allowance)
        suggested = xp.maximum(errors.bias, _BIAS_PER_RESIDUAL * xp.max(residuals * smooth))
        # The data's own error, differentiated twice more, is no sign that bias would show.
        magnified = _ROUGHNESS_MARGIN * residual * top_rate**2
        slopes = norm(weights * self.tested(moving))
        exposed = ratio(outside[targets:] - magnified * slopes, sizes[targets:]).min()
        room = xp.where(exposed > 0, ratio(residual, exposed), np.inf)
        return xp.minimum(suggested, xp.maximum(room, _ALWAYS_HIDDEN * errors.bias))
