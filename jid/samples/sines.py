"""The paper's test functions sin(kπt/T), made fit for higher derivatives and fast signals."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.runtime.arrays import EPS, golden_fractions, namespace

PAPER_COUNT = 50
MAX_COUNT = 4_096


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
    xp = namespace(wavenumber)
    return xp.round(2 ** (xp.ceil(2 * xp.log2(xp.maximum(wavenumber, 1.0))) / 2))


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

    def tested(
        self, position: Float[Array, " n"], order: int | None = None
    ) -> list[Float[Array, "count n"]]:
        """φ, −φ′, φ″ and so on up to `order`: each takes the place of that many derivatives."""

        def up_to(order: int, at: Array) -> list[Array]:
            if order == 0:
                return [self._values(at)]
            lower, slopes = jax.jvp(lambda at: up_to(order - 1, at), (at,), (jnp.ones_like(at),))
            return [*lower, -slopes[-1]]

        return up_to(self.order if order is None else order, position)

    @property
    def wavenumbers(self) -> Float[Array, " count"]:
        """About the highest wavenumber in each function."""
        swept = self.sweep * np.resize(self._depths, self.count)
        return swept + np.arange(1, self.count + 1) + max(self.order - 1, 0)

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
        # Each group of functions is the one before it, turned by the same angle. That takes 3√count
        # sines per point in place of count; and XLA, given no loop, would take them at every use.
        group = len(self._depths)
        fine = np.arange(1, group + 1)[:, None]
        angle = jnp.pi * position / self.length
        _, height = _cosine_and_sine(angle)
        wobble, _ = _cosine_and_sine((1 + 2 * golden_fractions(fine)) * angle + fine)
        phase = angle * fine + self.sweep / 2 * self._depths[:, None] * height * wobble
        envelope = height ** max(self.order - 1, 0)
        across, up = _cosine_and_sine(group * angle)

        def turn(waves: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            cosine, sine = waves
            return (across * cosine - up * sine, up * cosine + across * sine), sine

        first = jax.tree.map(lambda wave: envelope * wave, _cosine_and_sine(phase))
        _, groups = jax.lax.scan(turn, first, length=max(math.ceil(self.count / group), 2))
        return groups.reshape(-1, len(position))[: self.count]


def _cosine_and_sine(angle: Array) -> tuple[Array, Array]:
    """XLA takes real sines for cheap and repeats them in each derivative; this it does once."""
    turn = jnp.exp(jax.lax.complex(jnp.zeros_like(angle), angle))
    return turn.real, turn.imag
