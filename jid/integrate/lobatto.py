"""A block of steps that end on Gauss–Lobatto nodes: its integrals and its interpolant."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float
from numpy.polynomial import chebyshev, legendre
from scipy.special import roots_jacobi

STEPS = 8

_LEGENDRE = legendre.Legendre.basis(STEPS)
_NODES = np.r_[-1.0, roots_jacobi(STEPS - 1, 1, 1)[0], 1.0]
FRACTIONS = (_NODES + 1) / 2
WEIGHTS = 1 / (STEPS * (STEPS + 1) * _LEGENDRE(_NODES) ** 2)

_ENDS = np.r_[1.0, np.zeros(STEPS - 1), -1.0]

_DEGREE = 2 * STEPS + 1
_LAGRANGE = np.linalg.inv(chebyshev.chebvander(_NODES, STEPS))
_HERMITE = np.linalg.inv(
    np.vstack(
        [
            chebyshev.chebvander(_NODES, _DEGREE),
            chebyshev.chebval(_NODES, chebyshev.chebder(np.eye(_DEGREE + 1))).T,
        ]
    )
)


class LobattoBlock(eqx.Module):
    """The solution at the nodes. Sums against `weights` are integrals of order 16.

    The field is evaluated at the `clear_times`, which keep off a switch at either end. The `delay`
    is zero, and has the derivative of the time at which the rates jump inside the block.
    """

    times: Float[Array, " nodes"]
    clear_times: Float[Array, " nodes"]
    states: Float[Array, "nodes states"]
    rates: Float[Array, "nodes states"]
    delay: Float[Array, ""] | float = 0.0

    @property
    def length(self) -> Float[Array, ""]:
        return self.times[-1] - self.times[0]

    @property
    def weights(self) -> Float[Array, " nodes"]:
        return self.length * WEIGHTS + self.delay * _ENDS

    @property
    def defect(self) -> Float[Array, " states"]:
        """The change in the state less the integral of its rate: the solver's actual error."""
        return self.states[-1] - self.states[0] - self.weights @ self.rates

    def at(self, times: Float[Array, " n"], stiff: bool) -> Float[Array, "n states"]:
        """Interpolated states. A stiff system's rates magnify its errors, so they go unused."""
        changes = self.states - self.states[0]
        if stiff:
            series = _LAGRANGE @ changes
        else:
            series = _HERMITE @ jnp.concatenate([changes, self.rates * self.length / 2])
        x = 2 * (times - self.times[0]) / self.length - 1
        # A plain clip would halve the slope at the block's end.
        x = stop_gradient(x).clip(-1.0, 1.0) + (x - stop_gradient(x))
        return self.states[0] + chebyshev_basis(x, len(series), jnp.ones_like(x)) @ series

    def or_start(self, accepted: Array) -> "LobattoBlock":
        """A refused block may not be finite, so it stays at its start and at rest."""
        nodes = self.times, self.clear_times, self.states
        times, clear_times, states = (jnp.where(accepted, x, x[0]) for x in nodes)
        return LobattoBlock(
            times, clear_times, states, jnp.where(accepted, self.rates, 0.0), self.delay
        )


def chebyshev_basis(x: Float[Array, " n"], count: int, scales: Array) -> Float[Array, "n count"]:
    """The first polynomials at each point, times its scale."""
    basis, twice = [scales, scales * x], 2 * x
    while len(basis) < count:
        basis.append(twice * basis[-1] - basis[-2])
    return jnp.stack(basis, axis=-1)
