"""The covariance of a least-squares fit to a free run, whose misses may be correlated."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jid.runtime.arrays import norm, ratio
from jid.runtime.linalg import least_squares
from jid.solver.nonlinear import student_factor

_BLOCKS = 12
# No output counts as quieter than this share of the loudest. The error in an exact one's slopes,
# which are finite differences, would otherwise pass for information.
QUIETEST = 1e-4
# A miss is foretold from at most so many before it, by a filter that is refitted so many times.
_PAST, _REFITS = 8, 6
# No direction counts as weaker than this, and no block as holding more than the rest of one.
_WEAKEST, _LEAST_SPARE = 1e-12, 0.01


def free_run_factor(columns: np.ndarray, noises: np.ndarray) -> np.ndarray:
    """F, with F Fᵀ the covariance of the unknowns, from rows [J | r] by time and then by output.

    Each output's rows have been divided by one of the `noises`, a share of its spread.
    The fit absorbs much of a slow disturbance, so its own residual understates that. A fit to the
    whitened misses does not. The error is the way to that better fit, plus the better fit's own.
    """
    series = columns.reshape(-1, len(noises), columns.shape[1]).swapaxes(0, 1)
    floors = QUIETEST * noises.max() / noises
    past, move = min(_PAST, series.shape[1] // _BLOCKS), np.zeros(columns.shape[1] - 1)
    for _ in range(_REFITS):
        whitened = [
            _whitened(*pair, np.r_[-move, 1.0], past) for pair in zip(series, floors, strict=True)
        ]
        jacobian, residual = np.split(np.hstack(whitened).reshape(columns.shape), [-1], axis=1)
        move = least_squares(jacobian, residual[:, 0])
    return np.column_stack([_jackknife_factor(jacobian, residual[:, 0] - jacobian @ move), move])


def _whitened(rows: np.ndarray, floor: float, vector: np.ndarray, past: int) -> np.ndarray:
    """One output's rows, less what their `past` foretells of the misses, in units of the rest."""
    windows = sliding_window_view(np.pad(rows, ((past, 0), (0, 0))), past + 1, axis=0)
    used = np.asarray(rows.any(axis=1))
    misses = (vector @ windows)[used]
    taps = np.r_[-np.linalg.lstsq(misses[:, :-1], misses[:, -1])[0], 1.0]
    rest = np.hypot(ratio(norm(misses @ taps), used.sum() ** 0.5), floor)
    return np.asarray(used[:, None] * (windows @ taps) / rest)


def _jackknife_factor(jacobian: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """The same from blocks of rows.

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
