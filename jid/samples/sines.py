"""The paper's test functions sin(kπt/T), made fit for higher derivatives and fast signals."""

import math

import equinox as eqx
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.runtime.arrays import EPS, NumArray, golden_fractions, namespace
from jid.runtime.backend import if_any

# A function's values, and those of its derivatives.
Jet = list[NumArray]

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


def reach_for(wavenumbers: NumArray) -> Array:
    """A wavenumber past the second harmonic, rounded so that small changes in data keep it."""
    return round_up(2.5 * wavenumbers.max(initial=1.0))


def round_up(wavenumber: NumArray) -> Array:
    xp = namespace(wavenumber)
    return xp.round(2 ** (xp.ceil(2 * xp.log2(xp.maximum(wavenumber, 1.0))) / 2))


class Sines(eqx.Module):
    """φₖ = sinᵐ⁻¹θ · sin(kθ + sweep · ψₖ(θ)) for k = 1 … count, where θ = π·position/length.

    The envelope makes φₖ vanish to order m at both ends, so that m derivatives move onto it. A
    sweep spreads the functions over the wavenumbers up to about `sweep`, so that a fixed number of
    them sees a fast signal. With m ≤ 1 and no sweep they are the paper's. Each ψₖ is odd about the
    middle, so that the functions are by turns even and odd there, with a sweep or without.
    """

    length: NumArray | float
    sweep: NumArray | float
    count: int = eqx.field(static=True)
    order: int = eqx.field(static=True)

    def tested(
        self, position: NumArray, stretch: tuple[NumArray, NumArray] | None = None
    ) -> list[NumArray]:
        """φ, −φ′, φ″ and so on, each `(count, n)`: it takes the place of that many derivatives.

        A `stretch` is the position within one, and its length. The envelope is then sinᵐ of that.
        """
        xp, rate, group = namespace(position), np.pi / self.length, len(self._depths)
        orders, fine = range(self.order + 1), np.arange(1, group + 1)[:, None]

        def wave(rate: NumArray | float, position: NumArray) -> Jet:
            # XLA takes real sines for cheap, and would repeat them at every use.
            turn = xp.exp(1j * (rate * position))
            return [(1j * rate) ** k * turn for k in orders]

        height, waves = [z.imag for z in wave(rate, position)], wave(fine * rate, position)

        def swept() -> Jet:
            wobble = wave((1 + 2 * golden_fractions(fine)) * rate, position - self.length / 2)
            shift = _product(height, [z.imag for z in wobble])
            depths = 0.5j * self.sweep * self._depths[:, None] * (-1.0) ** fine
            return _product(waves, _exponential([depths * each for each in shift]))

        waves = if_any(self.sweep != 0, swept, lambda: waves)
        if stretch is not None:
            height = [z.imag for z in wave(np.pi / stretch[1], stretch[0])]
        for _ in range(self.order - (stretch is None)):
            waves = _product(waves, height)
        # Each group of functions is the first, turned by an angle: 2√count sines in all.
        turns = wave(np.arange(0, self.count, group)[:, None, None] * rate, position)
        pairs = enumerate(_product(waves, turns))
        return [(-1) ** k * z.imag.reshape(-1, len(position))[: self.count] for k, z in pairs]

    @property
    def wavenumbers(self) -> Float[NumArray, " count"]:
        """About the highest wavenumber in each function."""
        swept = self.sweep * np.resize(self._depths, self.count)
        return swept + np.arange(1, self.count + 1) + max(self.order - 1, 0)

    @property
    def rates(self) -> Float[NumArray, " count"]:
        return self.wavenumbers * np.pi / self.length

    def weights(self, wavenumber: NumArray, terms: int) -> Float[NumArray, " count"]:
        """Noise in a differentiated column grows with the wavenumber, once past the signal's."""
        corner = namespace(wavenumber).maximum(wavenumber, terms)
        return 1 / namespace(corner).sqrt(1 + (self.wavenumbers / corner) ** 2) ** self.order

    @property
    def rounding(self) -> Float[NumArray, " count"]:
        """The relative rounding of a sum against each function: its phase grows with k."""
        return EPS * (2 + self.wavenumbers**0.5)

    @property
    def _depths(self) -> np.ndarray:
        return np.linspace(0.0, 1.0, math.isqrt(self.count) + 1)


def _product(first: Jet, second: Jet) -> Jet:
    """Leibniz's rule."""
    found = []
    for n in range(len(first)):
        products = [math.comb(n, k) * first[k] * second[n - k] for k in range(n + 1)]
        found.append(sum(products[1:], products[0]))
    return found


def _exponential(exponent: Jet) -> Jet:
    found = [namespace(exponent[0]).exp(exponent[0])]
    while len(found) < len(exponent):
        found.append(_product(found, exponent[1:])[-1])
    return found
