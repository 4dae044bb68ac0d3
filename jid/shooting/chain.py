"""Multiple shooting made linear, and solved in time linear in the number of segments.

With the gaps g between segments held to a scale τ, the step d and multipliers λ solve
JᵀJ d + Cᵀλ = −Jᵀr and C d − τ²λ = −g. Ordered by segment this is banded, but for the unknowns,
which a Schur complement removes. Nothing is multiplied along the record, so chaos does no harm.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_banded

from jid.shooting.descent import RIDGE
from jid.shooting.segments import Segments, Solution
from jid.shooting.unknowns import Unknowns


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
    ) -> None:
        (count, size), linked = gaps.shape, segments.linked
        self.scales, self.slack = scales, slack * linked[:, None]
        # An anchored run's first node is no node of the chain: it is among the unknowns.
        anchors = (segments.first & unknowns.anchored)[:, None, None]
        select = unknowns.select[segments.runs]
        select[:, :size] *= anchors
        units, weights = scales * ~anchors, np.tile(weights, solution.slopes.shape[1])
        jacobian = solution.slopes.reshape(count, len(weights), -1)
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

        x, self._gram = (
            2 * size * np.arange(count)[:, None] + entries,
            self.by_node.mT @ self.by_node,
        )
        put(x[:, :, None], x[:, None], self._gram + RIDGE * np.eye(size))
        put(x[:, :, None] + size, x[:, None], links[..., :size] * units)
        put(x + size, x + size, -np.where(linked[:, None], slack**2, 1.0))
        put(x[:-1] + size, x[1:], -1.0 * linked[:-1, None])

        # From here on, the residual is one more column, whose share in every step is one.
        residuals = (solution.residuals.reshape(count, -1) * weights)[..., None]
        flat = self.slopes.reshape(residuals.size, -1), residuals.reshape(-1, 1)
        self._squares = np.block([[one.T @ other for other in flat] for one in flat])
        self._cross = np.dstack([self.by_node.mT @ self.slopes, self.by_node.mT @ residuals])
        self.moves, self.multipliers = self._solved(self._cross, np.dstack([self.ends, gaps]))
        by_nodes = self._cross[..., :-1].mT @ self.moves + self.ends.mT @ self.multipliers
        both = self._squares[:-1] + by_nodes.sum(axis=0)
        self.information, self.gradient = both[:, :-1], both[:, -1]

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
