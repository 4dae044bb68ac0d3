"""Levenberg and Marquardt's damped step, for one point or a batch.

Each unknown is in units of its own size, so the damping is the rise in the sum of squares that a
step is charged for changing an unknown by that much.
"""

from typing import NamedTuple, Self

import numpy as np

from jid.runtime.arrays import norm, ratio
from jid.shooting.unknowns import Unknowns, padded

RIDGE = 1e-13
_START_DAMPING = 1e-4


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


def without_starts(
    slopes: np.ndarray, count: int, firsts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rows [J | r] for `count` coefficients, without what the starts can make up.

    `slopes` is `(columns, samples, outputs)`: by each coefficient, then by each entry of a start,
    and last the misses. A run begins at each of the `firsts`. Second come the moves of the starts
    that make up for each column: `(runs, entries, columns)`.
    """
    flat, firsts = slopes.reshape(len(slopes), -1), firsts * slopes.shape[2]
    entries = np.arange(count, len(flat) - 1)
    columns, by_start, unit = np.delete(flat, entries, axis=0), flat[count:-1], np.eye(len(entries))
    if not len(entries):
        return columns.T, np.zeros((len(firsts), 0, len(columns)))
    products = np.stack([np.add.reduceat(row * flat, firsts, axis=1).T for row in by_start], axis=1)
    own = products[..., count:-1] * (1 + 1e-12 * unit) + _START_DAMPING * unit
    moves = np.linalg.solve(own, np.delete(products, entries, axis=2))
    lengths = np.diff(firsts, append=flat.shape[1])
    for row, move in zip(by_start, moves.transpose(1, 2, 0), strict=True):
        columns -= row * move.repeat(lengths, axis=1)
    return columns.T, moves


class Quadratics(NamedTuple):
    """For each point of a batch, [J | r]ᵀ[J | r] for relative changes, with a cost in its corner.

    `squares` has a block for each row of the unknowns' `columns`, and those add up.
    """

    squares: np.ndarray
    unknowns: Unknowns

    @property
    def costs(self) -> np.ndarray:
        return np.asarray(self.squares[..., -1, -1].sum(axis=1))

    @property
    def gradients(self) -> np.ndarray:
        by_block, shared = self.squares[..., :-1, -1], self.unknowns.shared
        return self._joined(by_block[..., :shared].sum(axis=1), by_block[..., shared:])

    @property
    def traces(self) -> np.ndarray:
        return np.asarray(np.trace(self.squares[..., :-1, :-1], axis1=2, axis2=3).sum(axis=1))

    def steps(self, damping: np.ndarray, held: np.ndarray) -> np.ndarray:
        squares, shared, own = self.squares, self.unknowns.shared, self.unknowns.own
        if not own.size:
            return damped_step(squares[:, 0, :-1, :-1], squares[:, 0, :-1, -1], damping, held)
        rest, inner = np.r_[:shared, -1], slice(shared, -1)
        still = padded(held, True)[:, own]
        inverses = damped_inverse(squares[..., inner, inner], damping[:, None], still)
        follow = -inverses @ squares[..., inner, :][..., rest]
        outer = squares[..., rest, :]
        reduced = (outer[..., rest] + outer[..., inner] @ follow).sum(axis=1)
        step = damped_step(reduced[:, :-1, :-1], reduced[:, :-1, -1], damping, held[:, :shared])
        return self._joined(step, (follow @ padded(step, 1.0)[:, None, :, None])[..., 0])

    def after(self, steps: np.ndarray) -> Self:
        """The same from where these `steps` lead. Only its last column is changed."""
        moves = padded(padded(steps)[:, self.unknowns.columns], 1.0)
        squares, last = self.squares.copy(), (self.squares @ moves[..., None])[..., 0]
        squares[..., -1], squares[..., -1, -1] = last, np.sum(last * moves, axis=-1)
        return self._replace(squares=squares)

    def falls(self, steps: np.ndarray) -> np.ndarray:
        """What these `steps` promise to take off the costs."""
        moves = padded(steps)[:, self.unknowns.columns]
        bent = (self.squares[..., :-1, :-1] @ moves[..., None])[..., 0]
        return np.asarray(-np.sum(moves * (2 * self.squares[..., :-1, -1] + bent), axis=(1, 2)))

    def _joined(self, shared: np.ndarray, own: np.ndarray) -> np.ndarray:
        found = np.zeros((len(shared), len(self.unknowns.low) + 1))
        found[:, : shared.shape[1]] = shared
        found[:, self.unknowns.columns[:, shared.shape[1] :]] = own
        return found[:, :-1]


def quadratics_of(squares: np.ndarray, sizes: np.ndarray, unknowns: Unknowns) -> Quadratics:
    """From those for absolute changes. A point that is not finite costs infinitely much."""
    sizes = padded(padded(sizes)[:, unknowns.columns], 1.0)
    squares = squares * sizes[..., None] * sizes[..., None, :]
    failed = ~np.isfinite(squares.sum(axis=(1, 2, 3)))
    squares[failed] = np.diag(np.r_[np.ones(squares.shape[2] - 1), np.inf])
    return Quadratics(squares, unknowns)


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
