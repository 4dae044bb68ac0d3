"""Levenberg and Marquardt's damped step, for one point or a batch.

Each unknown is in units of its own size, so the damping is the rise in the sum of squares that a
step is charged for changing an unknown by that much.
"""

import numpy as np

from jid.runtime.arrays import norm, ratio

RIDGE = 1e-13


def damped_inverse(
    information: np.ndarray, damping: np.ndarray | float, held: np.ndarray
) -> np.ndarray:
    """That of the `information` plus the `damping`, with the `held` unknowns left out."""
    identity = np.eye(information.shape[-1])
    matrix = (information + information.mT) / 2 + identity * np.asarray(damping)[..., None, None]
    sizes = np.sqrt(np.maximum(np.diagonal(matrix, 0, -2, -1), np.finfo(float).tiny))
    shares = ~held / sizes
    strengths, directions = np.linalg.eigh(matrix * shares[..., None] * shares[..., None, :])
    directions = directions * shares[..., None]
    return np.asarray(directions / np.maximum(strengths, RIDGE)[..., None, :] @ directions.mT)


def damped_step(
    information: np.ndarray, gradient: np.ndarray, damping: np.ndarray | float, held: np.ndarray
) -> np.ndarray:
    return -(damped_inverse(information, damping, held) @ gradient[..., None])[..., 0]


def next_damping(
    damping: np.ndarray | float,
    step: np.ndarray,
    fall: np.ndarray | float,
    gain: np.ndarray | float,
) -> np.ndarray:
    """After a `step` that gave the share `gain` of the `fall` that it promised.

    After a poor one, the damping rises at least so far that it shortens the next.
    """
    raised = np.maximum(4 * damping, ratio(0.1 * fall, norm(step, axis=-1) ** 2))
    return np.select([gain > 0.5, gain > 0.1], [damping / 8, damping / 1.5], raised)
