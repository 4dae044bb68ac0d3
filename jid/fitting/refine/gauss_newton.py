"""Multiple shooting made linear, and solved in time linear in the number of segments.

With the gaps g between segments held to a scale τ, the step d and multipliers λ solve
JᵀJ d + Cᵀλ = −Jᵀr and C d − τ²λ = −g. Ordered by segment this is banded, but for the coefficients,
which a Schur complement removes. Nothing is multiplied along the record, so chaos does no harm.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_banded

from jid.fitting.refine.shooting import Linearization

_RIDGE = 1e-13


class Step(NamedTuple):
    """`decrease` is what it would take off the sum of squares, were the problem linear."""

    nodes: np.ndarray
    coefficients: np.ndarray
    multipliers: np.ndarray
    decrease: float
    covariance: np.ndarray
    singular: bool


class Chain:
    """Linked segments. Gaps, `slack` (τ) and multipliers are in units of each state's `scales`.

    Attributes:
        slopes: `(segments, residuals, coefficients)`: the residuals' derivatives, at fixed nodes.
        ends: `(segments, states, coefficients)`: those of the gaps.
    """

    def __init__(
        self, linearized: Linearization, linked: np.ndarray, scales: np.ndarray, slack: np.ndarray
    ) -> None:
        count, size = len(linked), len(scales)
        units = np.r_[scales, np.ones(linearized.end.shape[2] - size)]
        self.linearized, self.linked, self.scales = linearized, linked, scales
        self.by_node, self.slopes = np.split(linearized.jacobian * units, [size], axis=2)
        links = linearized.end * units / scales[:, None] * linked[:, None, None]
        self.ends = links[..., size:]

        self.width, own = 2 * size - 1, np.arange(size)
        self.band = np.zeros((2 * self.width + 1, 2 * size * count))

        def put(rows: np.ndarray, columns: np.ndarray, values: np.ndarray | float) -> None:
            self.band[self.width + rows - columns, columns] = values
            self.band[self.width + columns - rows, rows] = values

        x = 2 * size * np.arange(count)[:, None] + own
        put(x[:, :, None], x[:, None], self.by_node.mT @ self.by_node + _RIDGE * np.eye(size))
        put(x[:, :, None] + size, x[:, None], links[..., :size])
        put(x + size, x + size, -np.where(linked[:, None], slack**2, 1.0))
        put(x[:-1] + size, x[1:], -1.0 * linked[:-1, None])

    def settle(self, residuals: np.ndarray, gaps: np.ndarray | float = 0.0) -> list[np.ndarray]:
        """The nodes' moves, the multipliers and what is left, for each case on the last axis."""
        pull = self.by_node.mT @ residuals
        right = -np.concatenate([pull, np.broadcast_to(gaps, pull.shape)], axis=1)
        flat = right.reshape(-1, right.shape[2])
        solved = solve_banded((self.width, self.width), self.band, flat, check_finite=False)
        moves, multipliers = np.split(solved.reshape(right.shape), 2, axis=1)
        return [moves, multipliers, residuals + self.by_node @ moves]

    def step(self, gaps: np.ndarray) -> Step:
        residuals = np.dstack([self.slopes, self.linearized.residuals])
        gaps = np.dstack([self.ends, gaps])
        moves, multipliers, left = self.settle(residuals, gaps)
        both = (self.slopes.mT @ left + self.ends.mT @ multipliers).sum(axis=0)
        information, gradient = both[:, :-1], both[:, -1]
        sizes = np.sqrt(np.maximum(np.diag(information), np.finfo(float).tiny))
        strengths, directions = np.linalg.eigh(
            (information + information.T) / 2 / np.outer(sizes, sizes)
        )
        directions /= sizes[:, None]
        covariance = directions / np.maximum(strengths, _RIDGE) @ directions.T
        shares = np.r_[-covariance @ gradient, 1.0]
        decrease = float(np.sum((left @ shares - self.linearized.residuals) ** 2))
        nodes, singular = moves @ shares * self.scales, strengths[0] < 10 * _RIDGE
        return Step(nodes, shares[:-1], multipliers @ shares, decrease, covariance, singular)
