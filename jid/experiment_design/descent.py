"""How the starts of a search step: all in lockstep, with one evaluation of the batch for each step.

Moves and gradients are in units in which the set of allowed inputs has a size of about one.
"""

from collections import deque
from typing import NamedTuple, Protocol

import numpy as np

from jid.runtime.arrays import ratio

_MEMORY, _SUFFICIENT, _SETTLED = 12, 1e-4, 1e-9
_WIDER, _NARROWER = 2.0, 0.3
_ELITE_SHARE, _WIDEST_MUTATION, _NARROWEST_MUTATION = 0.25, 0.7, 0.05


class Starts(NamedTuple):
    """Where each start stands. The loss is infinite where its run fails."""

    vectors: np.ndarray
    losses: np.ndarray
    gradients: np.ndarray


class StepRule(Protocol):
    def moves(self, here: Starts) -> np.ndarray:
        """A move for each start; all zero once there is nothing left to gain."""

    def accepts(self, here: Starts, moves: np.ndarray, there: Starts) -> np.ndarray:
        """Which starts go `there`, by the `moves` that the limits on the inputs have left."""


class QuasiNewton:
    """L-BFGS. A line search would leave every other start waiting, so each has a trust radius.

    A step that fails still shows the curvature, which is how the walls of a penalty are learnt.
    """

    def __init__(self, first: Starts, radius: float) -> None:
        self.radii = np.full(len(first.losses), radius)
        self.scales = ratio(self.radii, np.linalg.norm(first.gradients, axis=1))
        # A move, the change of the gradient, and one over their product; or zero, for no effect.
        self.pairs: deque[tuple[np.ndarray, np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)

    def moves(self, here: Starts) -> np.ndarray:
        moves, shares = -here.gradients, []
        for move, change, inverse in reversed(self.pairs):
            shares.append(inverse * np.vecdot(move, moves))
            moves -= shares[-1][:, None] * change
        moves *= self.scales[:, None]
        for (move, change, inverse), share in zip(self.pairs, reversed(shares), strict=True):
            moves += (share - inverse * np.vecdot(change, moves))[:, None] * move
        moves *= np.minimum(ratio(self.radii, np.linalg.norm(moves, axis=1)), 1.0)[:, None]
        return moves if np.any(np.vecdot(moves, here.gradients) < -_SETTLED) else 0 * moves

    def accepts(self, here: Starts, moves: np.ndarray, there: Starts) -> np.ndarray:
        promised, changes = abs(np.vecdot(moves, here.gradients)), there.gradients - here.gradients
        better = there.losses < here.losses - _SUFFICIENT * promised
        curvatures, lengths = np.vecdot(moves, changes), np.linalg.norm(moves, axis=1)
        curved = np.isfinite(here.losses + there.losses) & (curvatures > 1e-10 * promised)
        self.pairs.append((moves, changes, np.where(curved, ratio(1.0, curvatures), 0.0)))
        self.radii = np.where(better, np.maximum(self.radii, _WIDER * lengths), _NARROWER * lengths)
        # Where no curvature shows, the next step goes as far as the radius allows.
        flat = ratio(self.radii, np.linalg.norm(there.gradients, axis=1))
        scales = np.where(curved, ratio(curvatures, np.vecdot(changes, changes)), flat)
        self.scales = np.where(better, scales, self.scales)
        return better


class Evolution:
    """An evolution strategy for this many `steps`, which follows the trend under chaotic detail."""

    def __init__(self, units: np.ndarray, steps: int, random: np.random.Generator) -> None:
        self.units, self.random = units, random
        self.widths = iter(np.geomspace(_WIDEST_MUTATION, _NARROWEST_MUTATION, steps))

    def moves(self, here: Starts) -> np.ndarray:
        count = min(round(_ELITE_SHARE * len(here.losses)), np.sum(here.losses < np.inf))
        centre = here.vectors[np.argsort(here.losses)[: max(count, 1)]].mean(axis=0)
        width = next(self.widths, _NARROWEST_MUTATION)
        return ratio(centre - here.vectors, self.units) + width * directions(
            self.random, here.vectors.shape
        )

    def accepts(self, here: Starts, moves: np.ndarray, there: Starts) -> np.ndarray:
        return np.isfinite(there.losses)


def directions(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Random moves with a length of about one."""
    return random.normal(size=shape) / np.sqrt(shape[1])
