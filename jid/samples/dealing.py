"""Many draws of a series' noise for the price of two, by dealing its samples out like cards.

A draw has noise on one hand of the samples alone, and its response is scaled by √hands. The samples
of each round of the deal go to different hands, so the draws together count every sample in full,
and each has the covariance of the whole. This is a count sketch. There are two deals, with opposite
noise, so the sum of all draws is free of the noise's first order, and leaves its bias.
"""

from dataclasses import dataclass
from types import ModuleType

import numpy as np
from jax import Array
from scipy.sparse import csr_array

from jid.runtime.arrays import NumArray, changed, hashed, namespace
from jid.runtime.sparse import Blocks, Mirrored, Operator, for_traced
from jid.samples.tables import Tabulated

DEALS = 2


@dataclass(frozen=True)
class Deal:
    """Of `size` samples to `hands` hands, which is a power of two.

    It starts from both ends, so that each hand is its own mirror image, as the sines are.
    """

    size: int
    hands: int

    @property
    def order(self) -> np.ndarray:
        """Of the draws, so that the first few lie evenly apart: the bits of each hand, reversed."""
        bits = self.hands.bit_length() - 1
        hands = np.arange(self.hands).reshape([2] * bits).T.ravel()
        return (self.hands * np.arange(DEALS)[:, None] + hands).ravel()

    def draws(self, samples: NumArray) -> NumArray:
        """`(deals, …)`: the draw that each of these samples is in."""
        deals = np.arange(DEALS).reshape(-1, *[1] * samples.ndim)
        samples = namespace(samples).minimum(samples, self.size - 1 - samples)
        return (
            self.hands * deals + (samples + self._start(deals, samples // self.hands)) % self.hands
        )

    def of(self, matrix: Operator) -> Operator:
        """From the changes in the deals, end to end, to those in the rows of each draw."""
        if isinstance(matrix, Tabulated):
            return matrix.transformed(self.of)
        if isinstance(matrix, np.ndarray | Array):
            return self._of_dense(matrix)
        if isinstance(matrix, Mirrored):
            return self._of_mirrored(matrix)
        if not isinstance(matrix, csr_array | Blocks):
            return _Masked(matrix, self)
        height, starts = matrix.shape[0], self.size * np.arange(DEALS)
        shape = DEALS * self.hands * height, DEALS * self.size
        if isinstance(matrix, Blocks):
            rows = matrix.rows[:, None, None] + height * self.draws(matrix.columns)
            entries = namespace(rows).broadcast_to(matrix.blocks[:, None], rows.shape)
            columns = matrix.columns + starts[:, None, None]
            entries, rows = (each.reshape(len(rows), -1) for each in (entries, rows))
            return Blocks(entries[:, None], rows, columns.reshape(1, -1), shape)
        by_sample = matrix.tocsc()
        offsets = height * self.draws(np.arange(self.size)).repeat(np.diff(by_sample.indptr), 1)
        ends = by_sample.indptr[1:] + by_sample.nnz * np.arange(DEALS)[:, None]
        entries = np.tile(by_sample.data, DEALS), (by_sample.indices + offsets).ravel()
        return csr_array((*entries, np.r_[0, ends.ravel()]), shape[::-1]).T

    def _of_dense(self, matrix: NumArray) -> Operator:
        xp = namespace(matrix)
        left, samples = self._samples(xp)
        # The last round may pass the middle, and a sample that is just there comes twice.
        shares = (xp.sign(self.size - 1 - 2 * xp.concatenate([left, left[..., ::-1]], -1)) + 1) / 2
        return _Hands(xp.moveaxis(matrix[:, samples] * shares, 0, 2), self._places(samples))

    def _of_mirrored(self, matrix: Mirrored) -> Operator:
        (left, samples), half = self._samples(np), matrix.halves.shape[-1]
        halves = matrix.halves[..., left.clip(max=half - 1)] * (left < half)
        halves = namespace(halves).moveaxis(halves, (0, 1), (2, 3))
        return _Hands(changed(matrix, halves=halves), self._places(samples))

    def _samples(self, xp: ModuleType) -> tuple[NumArray, NumArray]:
        """`(deals, hands, …)`: those of each hand in the left half, and all of them."""
        deals, last = np.arange(DEALS)[:, None, None], self.size - 1
        rounds, hands = xp.arange(last // 2 // self.hands + 1), np.arange(self.hands)[:, None]
        left = self.hands * rounds + (hands - self._start(deals, rounds)) % self.hands
        return left, xp.concatenate([left, last - left[..., ::-1]], axis=-1).clip(0, last)

    def _places(self, samples: NumArray) -> NumArray:
        """Among the deals, laid end to end."""
        return self.size * np.arange(DEALS)[:, None, None] + samples

    def _start(self, deals: NumArray, rounds: NumArray) -> NumArray:
        """Each round starts at a random hand, so that no hand beats with a periodic signal."""
        return (hashed(DEALS * rounds + deals) % self.hands).astype(int)


@dataclass(frozen=True)
class _Hands:
    """The `columns` `(deals, hands, rows, samples)` meet the values at each hand's `places`."""

    columns: Operator
    places: NumArray

    def __matmul__(self, values: NumArray) -> NumArray:
        columns = self.columns if namespace(values) is np else for_traced(self.columns)
        return (columns @ values[self.places]).reshape(-1, values.shape[1])


@dataclass(frozen=True)
class _Masked:
    """For a matrix whose entries are not at hand. It saves nothing."""

    matrix: Operator
    deal: Deal

    def __matmul__(self, values: NumArray) -> NumArray:
        xp, (size, hands) = namespace(values), (self.deal.size, self.deal.hands)
        held = self.deal.draws(xp.arange(size)).T[..., None] % hands == np.arange(hands)
        apart = held[..., None] * values.reshape(DEALS, size, 1, -1).swapaxes(0, 1)
        found = (self.matrix @ apart.reshape(size, -1)).reshape(-1, DEALS * hands, values.shape[1])
        return found.swapaxes(0, 1).reshape(-1, values.shape[1])
