"""One Gauss–Newton step of multiple shooting, in time linear in the number of segments.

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


def newton_step(
    linearized: Linearization,
    gaps: np.ndarray,
    linked: np.ndarray,
    scales: np.ndarray,
    slack: np.ndarray,
) -> Step:
    """`gaps`, `slack` (τ) and the multipliers are in units of each state's `scales`."""
    count, size = gaps.shape
    units = np.r_[scales, np.ones(linearized.gradient.shape[1] - size)]
    nodes = linearized.normal[:, :size] * scales[:, None] * units
    ends = linearized.end * units / scales[:, None] * linked[:, None, None]
    border = np.concatenate([nodes[..., size:], ends[..., size:]], axis=1).reshape(
        2 * gaps.size, -1
    )
    right = -np.hstack([linearized.gradient[:, :size] * scales, gaps]).ravel()

    width, own = 2 * size - 1, np.arange(size)
    band, first = np.zeros((2 * width + 1, len(right))), 2 * size * np.arange(count)[:, None]

    def put(rows: np.ndarray, columns: np.ndarray, values: np.ndarray | float) -> None:
        band[width + rows - columns, columns] = band[width + columns - rows, rows] = values

    x, multiplier = first + own, first + size + own
    put(x[:, :, None], x[:, None], nodes[..., :size] + _RIDGE * np.eye(size))
    put(multiplier[:, :, None], x[:, None], ends[..., :size])
    put(multiplier, multiplier, -np.where(linked[:, None], slack**2, 1.0))
    put(multiplier[:-1], x[1:], -1.0 * linked[:-1, None])
    solved = solve_banded(
        (width, width), band, np.column_stack([right, border]), check_finite=False
    )

    direct = linearized.normal[:, size:, size:].sum(axis=0)
    information = direct - border.T @ solved[:, 1:]
    sizes = np.sqrt(np.maximum(np.diag(information), np.finfo(float).tiny))
    strengths, directions = np.linalg.eigh(
        (information + information.T) / 2 / np.outer(sizes, sizes)
    )
    directions /= sizes[:, None]
    covariance = directions / np.maximum(strengths, _RIDGE) @ directions.T
    change = -covariance @ (linearized.gradient[:, size:].sum(axis=0) + border.T @ solved[:, 0])
    moves, multipliers = np.split((solved[:, 0] - solved[:, 1:] @ change).reshape(count, -1), 2, 1)
    whole = np.column_stack([moves * scales, np.tile(change, (count, 1))])
    decrease = float(np.einsum("ki,kij,kj", whole, linearized.normal, whole))
    return Step(
        moves * scales, change, multipliers, decrease, covariance, strengths[0] < 10 * _RIDGE
    )
