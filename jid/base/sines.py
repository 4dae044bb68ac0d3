"""The paper's test functions sin(kπt/T), made fit for higher derivatives and fast signals."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.base.arrays import EPS

PAPER_COUNT = 50
MAX_COUNT = 4_096
_GOLDEN = (math.sqrt(5) - 1) / 2


def dictionary_count(terms: int) -> int:
    """Enough rows that the residual says something about the error."""
    return max(PAPER_COUNT, 2 * terms + 10)


def lowest_sines_suffice(count: int, wavenumbers: Array, shares: Array) -> Array:
    """Whether sin(θ) … sin(count·θ) see the dynamics.

    Each variable has a typical wavenumber, and a share of its variance below `count`. A signal
    that is somewhat faster is still seen if it is broadband, as chaos is.
    """
    fastest = wavenumbers.max(initial=0.0)
    broadband = (shares.max(initial=0.0) > 0.05) & (fastest <= 8 * count)
    return (fastest <= count / 2) | broadband


def reach_for(wavenumbers: Array) -> Array:
    """A wavenumber past the second harmonic, rounded so that small changes in data keep it."""
    return round_up(2.5 * wavenumbers.max(initial=1.0))


def round_up(wavenumber: Array) -> Array:
    return jnp.round(2 ** (jnp.ceil(2 * jnp.log2(jnp.maximum(wavenumber, 1.0))) / 2))


class Sines(eqx.Module):
    """φₖ = sinᵐ⁻¹θ · sin(kθ + sweep · ψₖ(θ)) for k = 1 … count, where θ = π·position/length.

    The envelope makes φₖ vanish to order m at both ends, so that m derivatives move onto it. A
    sweep spreads the functions over the wavenumbers up to about `sweep`, so that a fixed number of
    them sees a fast signal. With m ≤ 1 and no sweep they are the paper's.
    """

    length: Float[Array, ""]
    sweep: Float[Array, ""]
    count: int = eqx.field(static=True)
    order: int = eqx.field(static=True)

    def tested(self, position: Float[Array, " n"], order: int) -> Float[Array, "count n"]:
        """(−∂)ᵒʳᵈᵉʳ φ, which takes the place of a derivative of the integrand."""

        def by_parts(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
            return lambda at: -jax.jvp(function, (at,), (jnp.ones_like(at),))[1]

        function: Callable[[Array], Array] = self._values
        for _ in range(order):
            function = by_parts(function)
        return function(position)

    @property
    def wavenumbers(self) -> Float[Array, " count"]:
        """About the highest wavenumber in each function."""
        swept = self.sweep * np.resize(self._depths, self.count)
        return np.arange(1, self.count + 1) + max(self.order - 1, 0) + swept

    @property
    def rates(self) -> Float[Array, " count"]:
        return self.wavenumbers * jnp.pi / self.length

    @property
    def rounding(self) -> Float[Array, " count"]:
        """The relative rounding of a sum against each function: its phase grows with k."""
        return EPS * (2 + jnp.sqrt(self.wavenumbers))

    @property
    def _depths(self) -> np.ndarray:
        return np.linspace(0.0, 1.0, math.isqrt(self.count) + 1)

    def _values(self, position: Array) -> Array:
        # With k = coarse + fine, angle addition needs 2√count sines per point in place of count.
        group = len(self._depths)
        fine = np.arange(1, group + 1)[:, None]
        coarse = np.arange(0, self.count, group)[:, None, None]
        angle = jnp.pi * position / self.length
        wobble = jnp.cos((1 + 2 * (fine * _GOLDEN % 1)) * angle + fine) / 2
        phase = fine * angle + self.sweep * self._depths[:, None] * jnp.sin(angle) * wobble
        envelope = jnp.sin(angle) ** max(self.order - 1, 0)
        waves = jnp.sin(coarse * angle) * jnp.cos(phase) + jnp.cos(coarse * angle) * jnp.sin(phase)
        return envelope * waves.reshape(-1, len(position))[: self.count]
