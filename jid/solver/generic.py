"""The rank that almost every draw of an analytic G has, and the unknowns that it determines.

A draw can only understate that rank, so the best draw decides. An unknown is determined if the
null space leaves it alone in every draw that reaches the rank.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jid.runtime.arrays import EPS, norm

# A singular value counts if it is this many times G's error.
_CLEAR = 30.0
# The rank is decided if this many draws reach it, and the best with this much to spare. The next
# singular value would otherwise be as likely to lie below the error by chance.
_WITNESSES, _GAP = 3, 1e4
# The largest share in a null vector that may be taken for none.
_NEGLIGIBLE = 1e-4


class Directions(NamedTuple):
    """G's singular values in units of its error, and its right singular vectors as rows."""

    clearance: np.ndarray
    vectors: np.ndarray

    def null(self, rank: int) -> np.ndarray:
        return self.vectors[rank:]

    def pivots(self, rank: int) -> list[int]:
        """As few unknowns as pin the null space down."""
        null = self.null(rank)
        # Of unknowns that serve equally well, the last is taken, whatever the rounding.
        null = null * (1 + _NEGLIGIBLE) ** np.arange(null.shape[1])
        return sorted(scipy.linalg.qr(null, pivoting=True)[2][: len(null)]) if len(null) else []


class GenericRank(NamedTuple):
    """`witnesses` are the draws that reach the rank, best first.

    A null vector of the first three is right to within `tolerance`.
    """

    rank: int
    determined: np.ndarray
    witnesses: list[int]
    tolerance: float
    decided: bool


def resolved(G: np.ndarray, error: np.ndarray) -> Directions:
    """For a G whose columns are in comparable units, and a signed estimate of its error."""
    count = G.shape[1]
    _, values, vectors = np.linalg.svd(np.vstack([G, np.zeros((count, count))]), False)
    level = norm(error.ravel()) + 4 * EPS * norm(G.ravel()) + np.finfo(float).tiny
    return Directions(values / level, vectors)


def generic_rank(draws: Sequence[Directions], count: int) -> GenericRank:
    ranks = np.array([np.sum(draw.clearance > _CLEAR) for draw in draws], int)
    rank = int(ranks.max(initial=0))
    margins = np.array([draw.clearance[rank - 1] if rank else np.inf for draw in draws])
    witnesses = [int(place) for place in np.argsort(-margins) if ranks[place] == rank]
    if rank == count or not witnesses:
        return GenericRank(rank, np.full(count, rank == count), witnesses, 0.0, rank == count)
    # G's error turns the null space by at most the reciprocal of the last clearance.
    doubts = _CLEAR / margins[witnesses]
    shares = np.array([norm(draws[place].null(rank)) for place in witnesses])
    determined = (shares <= doubts[:, None]).all(axis=0) & (shares[0] < _NEGLIGIBLE)
    decided = len(witnesses) >= _WITNESSES and margins.max() > _CLEAR * _GAP
    tolerance = float(np.clip(doubts[:_WITNESSES].max(), 1e-7, _NEGLIGIBLE))
    return GenericRank(
        rank, determined & (doubts[0] < 100 * _NEGLIGIBLE), witnesses, tolerance, bool(decided)
    )
