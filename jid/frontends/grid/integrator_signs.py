"""The two errors of a time integrator that leave little residual: drift and bias."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.base.arrays import EPS, norm, ratio
from jid.base.linalg import left_inverse, triangle
from jid.base.quadrature import differentiate
from jid.frontends.grid.integration import AxisIntegral
from jid.frontends.grid.roughness import Roughness

_DRIFT_DEGREE = 3
_ROUGHNESS_MARGIN = 3.0
# Noise leaves a residual of at most this many times its own relative size.
_NOISE_GAIN = 100.0
_BIAS_PER_RESIDUAL = 10.0


class IntegratorSigns(NamedTuple):
    """The tested columns [G | b] of a record along one axis."""

    integral: AxisIntegral
    columns: Float[Array, "rows columns"]
    terms: int
    weights: Float[Array, " rows"]

    def drift(self, wavenumber: Array, roughness_per_bias: Array) -> Float[Array, "rows terms"]:
        """The trend of each term, less the share that survives as evidence.

        An integrator's error in a conserved quantity adds up over the cycles of a record. In a long
        one it outgrows any local error, and would pass for a new direction in the dictionary.
        """
        centred = 2 * self.integral.position / self.integral.tests.length - 1
        trends = self.integral(jnp.stack([centred**p for p in range(_DRIFT_DEGREE + 1)]), 0).T
        trends = ratio(trends, norm(trends))
        # The ridge keeps the fit defined when there are fewer rows than trends.
        ridge = np.sqrt(EPS) * jnp.eye(_DRIFT_DEGREE + 1)
        inverse = left_inverse(jnp.concatenate([self.weights[:, None] * trends, ridge]))
        shares = inverse[:, : len(trends)] * self.weights @ self.columns[:, : self.terms]
        # In a record of a cycle or two, the trend is the signal.
        survives = jnp.maximum((3 / wavenumber) ** 4, roughness_per_bias / wavenumber)
        return (1 - jnp.minimum(survives, 1.0)) * trends[:, 1:] @ shares[1:]

    def bias(self, moving: Sequence[Array], errors: Roughness) -> Float[Array, ""]:
        """What roughness or residual suggests, as far as the residual leaves room for it.

        A method's bias has the shape of a third or higher derivative of the `moving` fields. Linear
        dynamics absorb that whole, as a damping or a shift of frequency; otherwise a share of it
        stays in the residual.
        """
        position, bent = self.integral.position, jnp.stack(moving)
        for _ in range(2):
            bent = differentiate(bent, position, axis=1, width=9)
        both = self.weights[:, None] * jnp.column_stack([self.columns, self.integral(bent, 1).T])
        outside = norm(triangle(both)[self.terms :, self.terms :])
        targets, sizes = len(outside) - len(moving), norm(both)[self.terms :]
        residuals = ratio(outside, sizes)[:targets]
        residual = residuals.max()
        # Steps that keep pace with the samples leave a residual, but hardly any roughness.
        smooth = (residuals > _NOISE_GAIN * errors.white) & (residuals <= errors.allowance)
        suggested = jnp.maximum(errors.bias, _BIAS_PER_RESIDUAL * jnp.max(residuals * smooth))
        # The data's own error, differentiated twice more, is no sign that bias would show.
        magnified = _ROUGHNESS_MARGIN * residual * self.integral.tests.rates.max() ** 2
        slopes = norm(self.weights[:, None] * self.integral(jnp.stack(moving), 1).T)
        exposed = ratio(outside[targets:] - magnified * slopes, sizes[targets:]).min()
        return jnp.minimum(suggested, jnp.where(exposed > 0, ratio(residual, exposed), jnp.inf))
