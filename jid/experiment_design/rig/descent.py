"""L-BFGS from many starts in lockstep, with one evaluation of the whole batch for each step.

A line search would leave every other start waiting, so each has a trust radius. A step that fails
still shows the curvature, which is how the walls of a penalty are learnt.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

from jid.runtime.arrays import ratio

_MEMORY, _SUFFICIENT, _SETTLED = 12, 1e-4, 1e-9
_WIDER, _NARROWER = 2.0, 0.3


def descend(
    evaluate: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    points: np.ndarray,
    steps: int,
    radius: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The best points and their losses. `evaluate` gives an infinite loss where a run fails."""
    losses, gradients = evaluate(points)
    radii = np.full(len(points), radius)
    scales = ratio(radii, np.linalg.norm(gradients, axis=1))
    pairs: deque[tuple[np.ndarray, np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)
    for _ in range(steps):
        moves = -_divided_by_curvature(gradients, pairs, scales)
        lengths = np.linalg.norm(moves, axis=1)
        moves *= np.minimum(ratio(radii, lengths), 1.0)[:, None]
        lengths, promised = np.minimum(lengths, radii), np.vecdot(moves, gradients)
        if not np.any(promised < -_SETTLED):
            break
        tried, slopes = evaluate(points + moves)
        better, changes = tried < losses + _SUFFICIENT * promised, slopes - gradients
        curvatures = np.vecdot(moves, changes)
        curved = np.isfinite(tried) & (curvatures > 1e-10 * abs(promised))
        pairs.append((moves, changes, curved * ratio(1.0, curvatures)))
        flat = scales * np.where(better, _WIDER, 1.0)
        scales = np.where(curved & better, ratio(curvatures, np.vecdot(changes, changes)), flat)
        radii = np.where(better, np.maximum(radii, _WIDER * lengths), _NARROWER * lengths)
        points = points + better[:, None] * moves
        losses, gradients = np.where(better, tried, losses), gradients + better[:, None] * changes
    return points, losses


def _divided_by_curvature(gradients: np.ndarray, pairs: deque, scales: np.ndarray) -> np.ndarray:
    """The two-loop recursion. A pair whose third entry is zero has no effect."""
    result, shares = gradients.copy(), []
    for move, change, inverse in reversed(pairs):
        shares.append(inverse * np.vecdot(move, result))
        result -= shares[-1][:, None] * change
    result *= scales[:, None]
    for (move, change, inverse), share in zip(pairs, reversed(shares), strict=True):
        result += (share - inverse * np.vecdot(change, result))[:, None] * move
    return result
