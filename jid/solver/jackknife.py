"""The covariance of a least-squares fit whose residual may be correlated, from blocks of rows."""

import numpy as np

from jid.runtime.arrays import norm, ratio
from jid.solver.nonlinear import student_factor

_BLOCKS = 12
# No direction counts as weaker than this, and no block as holding more than the rest of one.
_WEAKEST, _LEAST_SPARE = 1e-12, 0.01


def jackknife_factor(jacobian: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """F, with F Fᵀ the covariance of the unknowns. The rows are in order of time.

    Each block's pull on the unknowns is enlarged by what the fit itself took from it. So few blocks
    give a rough estimate, which is averaged with one of the same size that is alike in all
    directions.
    """
    sizes = norm(jacobian)
    basis, strengths, right = np.linalg.svd(ratio(jacobian, sizes), full_matrices=False)
    count, pulls = len(strengths), []
    for rows in np.array_split(np.arange(len(basis)), _BLOCKS):
        held, directions = np.linalg.eigh(basis[rows].T @ basis[rows])
        pull = residual[rows] @ basis[rows] @ directions
        pulls.append(directions @ (pull / np.sqrt(np.maximum(1 - held, _LEAST_SPARE))))
    freedom = max(int(np.count_nonzero(residual)) - count, 1)
    white = residual @ residual / freedom
    usual = max(np.sum(np.square(pulls)) / count, white)
    moves = np.linalg.qr(np.vstack([pulls, np.sqrt(usual) * np.eye(count)]), mode="r")
    gains = right.T / np.maximum(strengths, _WEAKEST) / np.where(sizes > 0, sizes, 1.0)[:, None]
    return np.asarray(gains @ np.asarray(moves).T * student_factor(freedom) / np.sqrt(2))
