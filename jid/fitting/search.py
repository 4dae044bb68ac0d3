"""A search for the subsets of some columns that fit another column best.

Within this file a subset is an integer, with a bit for each term.
"""

import functools
import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from jid.runtime.arrays import EPS
from jid.solver.subsets import MOST_ENTRIES, ROUNDING, Subset

# How many sets of each size the search keeps; its time grows in proportion.
_MOST_PROPOSALS = 12
# Up to this many terms, trying every subset is faster than a search.
_MOST_ENUMERATED = 13


def best_subsets(
    columns: np.ndarray, variance: float, penalties: np.ndarray
) -> Iterator[list[Subset]]:
    """The cheapest few of each size.

    The `columns` have unit length, and the last is to be fitted. A subset costs its squared
    residual over the `variance`, plus the `penalties` of its terms.
    """
    find = _of_all if len(penalties) <= _MOST_ENUMERATED else _searched
    return (list(map(_terms, subsets)) for subsets in find(columns, variance, penalties))


def _of_all(columns: np.ndarray, variance: float, penalties: np.ndarray) -> Iterator[list[int]]:
    """Each term in turn doubles the subsets: it is left out, or taken out of the later columns."""
    left, costs = columns.T[..., None], np.zeros(1)
    for penalty in penalties:
        term, later = left[0], left[1:]
        power = np.sum(term**2, axis=0)
        shares = np.sum(later * term, axis=1) / np.where(power > ROUNDING**2, power, np.inf)
        left = np.concatenate([later, later - shares[:, None] * term], axis=-1)
        costs = np.concatenate([costs, costs + penalty])
    ranked = np.argsort(costs + np.sum(left[0] ** 2, axis=0) / variance, kind="stable")
    sizes = np.bitwise_count(ranked)
    return (ranked[sizes == k + 1][:_MOST_PROPOSALS].tolist() for k in range(len(penalties)))


def _searched(columns: np.ndarray, variance: float, penalties: np.ndarray) -> Iterator[list[int]]:
    """By growing by one, shrinking from all, and swapping."""
    search, best = _Search(columns, variance, penalties), 0
    for size, shrunk in enumerate(reversed(list(_shrunk(columns))), start=1):
        # Two terms that cancel in part fit well together, though neither does alone.
        bases = [1 << term for term in range(len(penalties))] if size == 2 else [best]
        starts, costs = (bases, _one_fewer(shrunk)), search.costs[size]
        # One pass serves both starts.
        search.grow([*starts[0], *starts[1]])
        best = search.cheapest([search.swapped(search.grown(start)) for start in starts])
        yield heapq.nsmallest(_MOST_PROPOSALS, costs, key=costs.__getitem__)


class _Search:
    """`costs` has the subsets that were tried, by size."""

    def __init__(self, columns: np.ndarray, variance: float, penalties: np.ndarray) -> None:
        self.columns, self.variance, self.penalties = columns, variance, penalties
        self.costs: dict[int, dict[int, float]] = defaultdict(dict)
        self._grown: dict[int, int] = {}

    def cost(self, subset: int) -> float:
        return self.costs[subset.bit_count()][subset]

    def cheapest(self, subsets: Sequence[int]) -> int:
        return min(subsets, key=self.cost)

    def grown(self, bases: Sequence[int]) -> int:
        """The cheapest subset with one more term than one of these, which have the same size."""
        self.grow(bases)
        return self.cheapest([self._grown[base] for base in bases])

    def swapped(self, subset: int) -> int:
        while True:
            best, cost = self.grown(_one_fewer(subset)), self.cost(subset)
            if self.cost(best) >= cost - 1e-3 - 1e-9 * abs(cost):
                return subset
            subset = best

    def grow(self, bases: Sequence[int]) -> None:
        """Try each of these with the few further terms that leave the least residual."""
        new = [base for base in dict.fromkeys(bases) if base not in self._grown]
        step = max(MOST_ENTRIES // self.columns.size, 1)
        for some in (new[k : k + step] for k in range(0, len(new), step)):
            members = np.array(list(map(_terms, some)), int)
            squares = _squares_with_each(self.columns, members)
            squares[np.arange(len(some))[:, None], members] = np.inf
            penalties = self.penalties[members].sum(axis=1, keepdims=True) + self.penalties
            costs, tried = squares / self.variance + penalties, self.costs[members.shape[1] + 1]
            count = min(_MOST_PROPOSALS, len(self.penalties) - members.shape[1])
            proposals = np.argsort(squares, axis=1)[:, :count].tolist()
            for base, terms, every in zip(some, proposals, costs.tolist(), strict=True):
                tried.update({base | 1 << term: every[term] for term in terms})
                self._grown[base] = base | 1 << min(terms, key=every.__getitem__)


def _squares_with_each(columns: np.ndarray, members: np.ndarray) -> np.ndarray:
    """`(subsets, terms)`: the squared residual when one term joins each row of `members`."""
    (count, size), rows = members.shape, len(columns)
    # The ridge keeps a dependent member from taking away a direction of mere rounding.
    stacked = np.zeros((count, rows + size, size))
    stacked[:, :rows], stacked[:, rows:] = columns.T[members].mT, ROUNDING * np.eye(size)
    basis = np.linalg.qr(stacked)[0][:, :rows]
    outside = columns - basis @ (basis.mT @ columns)
    terms, target = outside[..., :-1], outside[..., -1:]
    powers = np.einsum("srt,srt->st", terms, terms)[:, None]
    left = target - terms * (target.mT @ terms / np.where(powers > ROUNDING**2, powers, np.inf))
    return np.einsum("srt,srt->st", left, left)


def _shrunk(columns: np.ndarray) -> Iterator[int]:
    """From all terms down to one, by dropping that which is missed least."""
    terms = columns.shape[1] - 1
    ridge = ROUNDING * np.eye(terms, terms + 1)
    upper = np.asarray(np.linalg.qr(np.vstack([columns, ridge]), mode="r"))[:terms]
    inverse, dropped, subset = np.linalg.inv(upper[:, :-1]), np.zeros(terms), (1 << terms) - 1
    while subset:
        yield subset
        powers = np.einsum("ij,ij->i", inverse, inverse) + EPS**2
        term = int(np.argmin((inverse @ upper[:, -1]) ** 2 / powers + dropped))
        # The rows of the others' pseudo-inverse lose their part along this term's.
        inverse -= (inverse @ inverse[term] / powers[term])[:, None] * inverse[term]
        dropped[term], subset = np.inf, subset ^ 1 << term


@functools.lru_cache(1 << 14)
def _terms(subset: int) -> Subset:
    return tuple([term for term in range(subset.bit_length()) if subset >> term & 1])


def _one_fewer(subset: int) -> list[int]:
    return [subset ^ 1 << term for term in _terms(subset)]
