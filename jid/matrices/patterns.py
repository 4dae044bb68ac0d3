"""Families in which each entry is a coefficient, its negative, or zero. No basis is stored."""

import abc

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jid.matrices.family import MatrixFamily


class Pattern(MatrixFamily):
    """A coefficient is named after one entry that it fills."""

    label: str = eqx.field(static=True)

    @abc.abstractmethod
    def _place(self, i: Array, j: Array) -> tuple[Int[Array, "m n"], Float[Array, "m n"] | float]:
        """The coefficient in each entry, and its factor there."""

    @abc.abstractmethod
    def _entries(self) -> list[tuple[int, int]]: ...

    @property
    def terms(self) -> tuple[str, ...]:
        return tuple(f"{self.label}[{i},{j}]" for i, j in self._entries())

    def _matrix(self, coefficients: Array) -> Array:
        index, factor = self._place(*jnp.indices(self.shape))
        return factor * coefficients[index]

    def _columns(self, probe: Array, left: bool) -> Array:
        i, j = jnp.indices(self.shape)
        index, factor = self._place(i, j)
        rows, inner = (j, i) if left else (i, j)
        blank = jnp.zeros((self.shape[left], self.size))
        return blank.at[rows, index].add(factor * probe[inner])


class Circulant(Pattern):
    @property
    def size(self) -> int:
        return self.shape[0]

    def _place(self, i: Array, j: Array) -> tuple[Array, float]:
        return (i - j) % self.size, 1.0

    def _entries(self) -> list[tuple[int, int]]:
        return [(i, 0) for i in range(self.size)]


class Diagonals(Pattern):
    """One coefficient for each anti-diagonal (Hankel) or, if `flipped`, diagonal (Toeplitz)."""

    flipped: bool = eqx.field(static=True)

    @property
    def size(self) -> int:
        return sum(self.shape) - 1

    def _place(self, i: Array, j: Array) -> tuple[Array, float]:
        return i + (self.shape[1] - 1 - j if self.flipped else j), 1.0

    def _entries(self) -> list[tuple[int, int]]:
        last = self.shape[1] - 1
        entries = [(max(k - last, 0), min(k, last)) for k in range(self.size)]
        return [(i, last - j if self.flipped else j) for i, j in entries]


class Band(Pattern):
    """Free entries on the diagonals `lowest` ≤ j − i ≤ `highest`, numbered row by row.

    A `mirror` of 1 or −1 repeats them below the diagonal, with that sign.
    """

    lowest: int = eqx.field(static=True)
    highest: int = eqx.field(static=True)
    mirror: int = eqx.field(static=True, default=0)

    @property
    def size(self) -> int:
        first, end = self._limits()
        return int(np.sum(end - first))

    @property
    def full(self) -> bool:
        """Whether every entry is free, as far as the mirror allows."""
        rows, columns = self.shape
        return self.highest >= columns - 1 and (self.mirror != 0 or self.lowest <= 1 - rows)

    def transposed(self) -> "Band":
        return Band(self.shape[::-1], self.label, -self.highest, -self.lowest)

    def windows(self) -> tuple[Int[np.ndarray, "m width"], Bool[np.ndarray, "m width"]]:
        """The columns of each row's coefficients, padded to one width, and which are its own."""
        first, end = self._limits()
        columns = first[:, None] + np.arange(np.max(end - first))
        return columns.clip(max=self.shape[1] - 1), columns < end[:, None]

    def _limits(self) -> np.ndarray:
        rows = np.arange(self.shape[0])
        return np.clip([rows + self.lowest, rows + self.highest + 1], 0, self.shape[1])

    def _place(self, i: Array, j: Array) -> tuple[Array, Array]:
        sign = jnp.where(j < i, self.mirror or 1.0, 1.0)
        if self.mirror:
            i, j = jnp.minimum(i, j), jnp.maximum(i, j)
        first, end = self._limits()
        inside = (j - i >= self.lowest) & (j - i <= self.highest)
        index = jnp.asarray(np.cumsum(end - first) - end)[i] + j
        return jnp.where(inside, index, 0), sign * inside

    def _entries(self) -> list[tuple[int, int]]:
        return [(i, j) for i, ends in enumerate(self._limits().T) for j in range(*ends)]
