"""Multiple shooting made linear, and solved in time linear in the number of segments.

With the gaps g between segments held to a scale τ, the step d and multipliers λ solve
JᵀJ d + Cᵀλ = −Jᵀr and C d − τ²λ = −g. Ordered by segment this is banded, but for the unknowns,
which a Schur complement removes. Nothing is multiplied along the record, so chaos does no harm.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_banded

from jid.runtime.arrays import ratio
from jid.shooting.descent import RIDGE, damped_inverse
from jid.shooting.segments import Segments, Solution
from jid.shooting.unknowns import Unknowns, padded


class Step(NamedTuple):
    """In a linear problem, it takes `decrease` off the sum of squares, and ends at `left`."""

    nodes: np.ndarray
    unknowns: np.ndarray
    multipliers: np.ndarray
    decrease: float
    left: float


class Chain:
    """Linked segments. Gaps, `slack` (τ) and multipliers are in units of the states' `scales`.

    Attributes:
        slopes: `(segments, residuals, unknowns)`: the residuals' derivatives, at fixed nodes.
        ends: `(segments, states, unknowns)`: those of the gaps.
        information, gradient: Those of half the sum of squares, with the nodes fitted anew.
        prior: The gradient of half the priors' deviance, and the roots of their information.

    `surplus` is what the deviance has beside the residuals' sum of squares.
    """

    def __init__(
        self,
        segments: Segments,
        solution: Solution,
        unknowns: Unknowns,
        weights: np.ndarray,
        scales: np.ndarray,
        slack: np.ndarray,
        gaps: np.ndarray,
        prior: tuple[np.ndarray, np.ndarray],
        surplus: float,
    ) -> None:
        (count, size), linked = gaps.shape, segments.linked
        self.scales, self.slack = scales, slack * linked[:, None]
        # An anchored run's first node is no node of the chain: it is among the unknowns.
        anchors = (segments.first & unknowns.anchored)[:, None, None]
        select = unknowns.select[segments.runs]
        select[:, :size] *= anchors
        units, weights = scales * ~anchors, np.tile(weights, solution.slopes.shape[1])
        jacobian, rows = solution.slopes.reshape(count, len(weights), -1), len(weights)
        residuals = (solution.residuals.reshape(count, -1) * weights)[..., None]
        total, self.prior = np.sum(residuals**2) + surplus, prior
        if (weighed := solution.weighed) and weighed.spread_slopes.any():
            # The spreads follow the samples, as rows that only the descent sees.
            jacobian = np.hstack([jacobian, weighed.spread_slopes.reshape(jacobian.shape)])
            spreads = (weighed.spreads.reshape(count, -1) * weights)[..., None]
            residuals, weights = np.hstack([residuals, spreads]), np.tile(weights, 2)
        self.by_node, self.slopes = jacobian[..., :size] * units, jacobian @ select
        for part in (self.by_node, self.slopes):
            part *= weights[:, None]
        links = solution.links / scales[:, None] * linked[:, None, None]
        self.ends = links @ select

        self.width, entries = 2 * size - 1, np.arange(size)
        self.band = np.zeros((2 * self.width + 1, 2 * size * count))

        def put(rows: np.ndarray, columns: np.ndarray, values: np.ndarray | float) -> None:
            self.band[self.width + rows - columns, columns] = values
            self.band[self.width + columns - rows, rows] = values

        x = 2 * size * np.arange(count)[:, None] + entries
        self._gram = self.by_node.mT @ self.by_node
        put(x[:, :, None], x[:, None], self._gram + RIDGE * np.eye(size))
        put(x[:, :, None] + size, x[:, None], links[..., :size] * units)
        put(x + size, x + size, -np.where(linked[:, None], slack**2, 1.0))
        put(x[:-1] + size, x[1:], -1.0 * linked[:-1, None])

        # From here on, the residual is one more column, whose share in every step is one.
        flat = self.slopes.reshape(residuals.size, -1), residuals.reshape(-1, 1)
        self._squares = np.block([[one.T @ other for other in flat] for one in flat])
        shared = np.arange(len(prior[0]))
        self._squares[shared, shared] += prior[1] ** 2
        self._squares[shared, -1] = self._squares[-1, shared] = self._squares[shared, -1] + prior[0]
        self._squares[-1, -1] = total
        self._cross = np.dstack([self.by_node.mT @ self.slopes, self.by_node.mT @ residuals])
        self.moves, self.multipliers = self._solved(self._cross, np.dstack([self.ends, gaps]))
        by_nodes = self._cross[..., :-1].mT @ self.moves + self.ends.mT @ self.multipliers
        both = self._squares[:-1] + by_nodes.sum(axis=0)
        self.information, self.gradient = both[:, :-1], both[:, -1]
        self._rows = self.by_node, self.slopes, residuals
        self.by_node, self.slopes = self.by_node[:, :rows], self.slopes[:, :rows]

    def further_rows(self, moves: np.ndarray) -> np.ndarray:
        """[slopes | residuals] of the spreads and priors, if the nodes make these `moves`."""
        by_node, slopes, residuals = (part[:, self.slopes.shape[1] :] for part in self._rows)
        spreads = np.dstack([by_node @ moves + self._followed(slopes), residuals])
        gradient, roots = self.prior
        priors = np.column_stack([np.diag(roots), ratio(gradient, roots)])[roots > 0]
        return np.vstack([spreads.reshape(-1, len(roots) + 1), priors])

    def _followed(self, slopes: np.ndarray) -> np.ndarray:
        return slopes

    def settle(self, residuals: np.ndarray, gaps: np.ndarray | float = 0.0) -> list[np.ndarray]:
        """The nodes' moves, the multipliers and what is left, for each case on the last axis."""
        moves, multipliers = self.response(residuals, gaps)
        left = self.by_node @ moves
        left += residuals
        return [moves, multipliers, left]

    def response(self, residuals: np.ndarray, gaps: np.ndarray | float = 0.0) -> list[np.ndarray]:
        """The first two of those."""
        return self._solved(self.by_node.mT @ residuals, gaps)

    def step(self, change: np.ndarray) -> Step:
        """With this `change` in the unknowns."""
        shares = np.r_[change, 1.0]
        moves, multipliers = self.moves @ shares, self.multipliers @ shares
        of_nodes = np.einsum("ks,kst,kt", moves, self._gram, moves)
        decrease = of_nodes + 2 * np.sum(moves * (self._cross[..., :-1] @ change))
        decrease += change @ self._squares[:-1, :-1] @ change
        left = of_nodes + 2 * np.sum(moves * (self._cross @ shares))
        left += shares @ self._squares @ shares
        left += np.sum((self.slack * multipliers) ** 2)
        return Step(moves * self.scales, change, multipliers, max(decrease, 0.0), left)

    def _solved(self, gradients: np.ndarray, gaps: np.ndarray | float) -> list[np.ndarray]:
        right = -np.concatenate([gradients, np.broadcast_to(gaps, gradients.shape)], axis=1)
        flat = right.reshape(-1, right.shape[2])
        solved = solve_banded((self.width, self.width), self.band, flat, check_finite=False)
        return np.split(solved.reshape(right.shape), 2, axis=1)


class CondensedChain(Chain):
    """The runs' own unknowns are fitted anew, as the nodes are. Only the shared ones remain.

    Attributes:
        follow: `(runs, own, shared + 1)`: how the former move with the latter, and by themselves.
        inverses: Their covariance in each run, if the shared ones were known.
    """

    def condense(
        self, segments: Segments, unknowns: Unknowns, point: np.ndarray, damping: float
    ) -> None:
        self.runs, self.own, self.shared = segments.runs, unknowns.own, unknowns.shared
        self._firsts, own = np.flatnonzero(segments.first), slice(self.shared, None)
        _, slopes, residuals = self._rows
        both = slopes.mT @ np.dstack([slopes, residuals])
        both += self._cross[..., :-1].mT @ self.moves + self.ends.mT @ self.multipliers
        both = np.add.reduceat(both, self._firsts)
        rest, gradient = np.r_[: self.shared, -1], padded(np.zeros_like(point))
        gradient[self.own] = both[:, own, -1]
        held = padded(unknowns.held(point, gradient[:-1]), True)[self.own]
        sizes = padded(unknowns.sizes(point), 1.0)[self.own]
        units = sizes[..., None] * sizes[:, None]
        self.inverses = (
            damped_inverse(both[:, own, self.shared : -1] * units, damping, held) * units
        )
        self.follow = -self.inverses @ both[:, own][..., rest]
        outer = both[:, : self.shared]
        reduced = (outer[..., rest] + outer[..., self.shared : -1] @ self.follow).sum(axis=0)
        self.information = reduced[:, :-1] + np.diag(self.prior[1] ** 2)
        self.gradient, self._count = reduced[:, -1] + self.prior[0], len(point)
        self._by_own = self.slopes[..., own], self.ends[..., own]
        self.slopes, self.ends = self._followed(self.slopes), self._followed(self.ends)

    def settle(self, residuals: np.ndarray, gaps: np.ndarray | float = 0.0) -> list[np.ndarray]:
        (moves, multipliers), (slopes, ends) = super().response(residuals, gaps), self._by_own
        left = self.by_node @ moves + residuals
        pulls = np.add.reduceat(slopes.mT @ left + ends.mT @ multipliers, self._firsts)
        change, own = -(self.inverses @ pulls)[self.runs], slice(self.shared, -1)
        more = self.moves[..., own] @ change
        left += self.by_node @ more + slopes @ change
        return [moves + more, multipliers + self.multipliers[..., own] @ change, left]

    def response(self, residuals: np.ndarray, gaps: np.ndarray | float = 0.0) -> list[np.ndarray]:
        return self.settle(residuals, gaps)[:2]

    def step(self, change: np.ndarray) -> Step:
        whole = np.r_[change, np.zeros(self._count + 1 - len(change))]
        whole[self.own] = own = self.follow @ np.r_[change, 1.0]
        shares = padded(np.hstack([np.tile(change, (len(own), 1)), own]), 1.0)[self.runs, :, None]
        moves, multipliers = self.moves @ shares, (self.multipliers @ shares)[..., 0]
        by_node, slopes, residuals = self._rows
        moved = by_node @ moves + slopes @ shares[:, :-1]
        decrease = np.sum(moved**2) + np.sum((self.prior[1] * change) ** 2)
        left = self._squares[-1, -1] + 2 * (np.sum(residuals * moved) + self.prior[0] @ change)
        left += decrease + np.sum((self.slack * multipliers) ** 2)
        return Step(moves[..., 0] * self.scales, whole[:-1], multipliers, decrease, left)

    def _followed(self, slopes: np.ndarray) -> np.ndarray:
        by_shared, by_own = np.split(slopes, [self.shared], axis=2)
        return np.asarray(by_shared + by_own @ self.follow[self.runs, :, :-1])
