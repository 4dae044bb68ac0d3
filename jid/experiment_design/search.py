"""The one search: loose limits first and from many starts, then firm ones, until they hold.

A design is a vector. A projection keeps some of its limits, and a penalty keeps the rest, with a
strength that grows from stage to stage.
"""

import abc
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jid.experiment_design.descent import Evolution, QuasiNewton, Starts, StepRule, directions
from jid.experiment_design.limits import Limits
from jid.runtime.arrays import ratio, require_key, require_x64, whole_number
from jid.runtime.batches import joined, rows_of
from jid.runtime.compiling import is_outermost

_MOST_CHECKS, _BISECTIONS = 6, 8
# The least by which a limit that is passed is drawn in, and the gain that is worth another check.
_LEAST_MARGIN, _WORTHWHILE = 2e-4, 0.01
# A start moves this far at random, which takes it off a degenerate or a symmetric input.
_NUDGE = 1e-3


class Judged(NamedTuple):
    """Some vectors, their criteria, and how far each passes each low and high limit.

    A run that fails has an infinite criterion.
    """

    vectors: np.ndarray
    values: np.ndarray
    excess: np.ndarray

    @property
    def allowed(self) -> np.ndarray:
        """A state may start on its limit, to within rounding."""
        return np.isfinite(self.values) & np.all(self.excess <= 1e-9, axis=(1, 2))

    def best(self, *others: Self) -> Self:
        """The best vector that is allowed, or else the nearest that ran, as a batch of one."""
        every = joined([self, *others])
        passed = np.where(every.allowed, 0.0, every.excess.max(axis=(1, 2), initial=0.0))
        return rows_of(every, np.lexsort([every.values, passed, np.isinf(every.values)])[:1])


class Objective(abc.ABC):
    """What a search needs to know of an experiment. Each method takes a batch of vectors.

    Attributes:
        units: For each entry, a change that costs about as much as the others'; zero if it is held.
        base: A gentle vector, towards which one retreats that fails or passes a limit.
        loose, firm: The penalty's strengths: in each stage for all starts, and then for the
            finalists, unless there is no penalty.
        finalists: How many of the best starts go on to the firm stage, if not all.
        surviving: The share of the starts that outlives a loose stage.
        steepest: A gradient this many times the loss is taken for a sign of chaos.
    """

    units: np.ndarray
    base: np.ndarray
    limits: Limits
    loose: Sequence[float]
    firm: float | None
    finalists: int | None = None
    surviving, steepest = 0.5, math.inf

    @abc.abstractmethod
    def project(self, vectors: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def loss(
        self, vectors: np.ndarray, limits: Limits, strength: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The criterion plus the penalty, and its gradient along what the projection allows."""

    @abc.abstractmethod
    def judge(self, vectors: np.ndarray) -> Judged:
        """The nearest vectors that keep the limits on the inputs, and what their runs are worth."""

    @abc.abstractmethod
    def renewed(self, vectors: np.ndarray) -> np.ndarray:
        """The starts of a loose stage, after any change that a gradient cannot make."""

    def rule(self, first: Starts, radius: float) -> StepRule:
        return QuasiNewton(first, radius)

    def towards_base(self, vectors: np.ndarray, shares: np.ndarray) -> np.ndarray:
        return self.base + shares[:, None] * (vectors - self.base)


class Search:
    """Takes this many `steps` in each stage, and tells `advance` of them.

    Attributes:
        history: The losses of the starts at each step.
        evolution: The rule that took over when gradients exploded, if they did.
    """

    def __init__(
        self, steps: int, random: np.random.Generator, advance: Callable[[int], None]
    ) -> None:
        self.steps, self.random, self.advance = steps, random, advance
        self.history: list[np.ndarray] = []
        self.evolution: Evolution | None = None

    def explore(self, objective: Objective, vectors: np.ndarray) -> Starts:
        """Before each later stage, the worse starts give way to mutations of the better ones."""
        ends = self._descend(objective, objective.renewed(vectors), objective.loose[0])
        for strength in objective.loose[1:]:
            if np.isinf(ends.losses).all():
                break
            vectors, order = ends.vectors.copy(), np.argsort(ends.losses)
            better, worse = np.split(order, [math.ceil(objective.surviving * len(order))])
            mutations = objective.units * directions(self.random, vectors[worse].shape)
            vectors[worse] = vectors[np.resize(better, len(worse))] + mutations
            ends = self._descend(objective, objective.renewed(objective.project(vectors)), strength)
        return ends

    def settle(self, objective: Objective, explored: Starts) -> Judged:
        """The best of the finalists. Limits that they still pass are drawn in, until they hold."""
        vectors = explored.vectors[np.sort(np.argsort(explored.losses)[: objective.finalists])]
        if objective.firm is None:
            return objective.judge(vectors).best()
        vectors = self._descend(objective, vectors, objective.firm).vectors
        judged = objective.judge(vectors)
        best, margins = judged.best(), np.zeros_like(judged.excess)
        for check in range(_MOST_CHECKS):
            if best.allowed and not np.any(judged.values < best.values - _WORTHWHILE):
                return best
            passed = np.nan_to_num(judged.excess, posinf=0.0).clip(0, 0.2)
            margins += np.where(passed > 0, 1.2 * passed + _LEAST_MARGIN * 2**check, 0.0)
            vectors = self._descend(objective, vectors, objective.firm, margins).vectors
            best = best.best(judged := objective.judge(vectors))
        return best.best(kept_within(objective, judged.vectors))

    def _descend(
        self,
        objective: Objective,
        vectors: np.ndarray,
        strength: float,
        margins: np.ndarray | None = None,
    ) -> Starts:
        """One stage, or half of one if it only draws the limits in by some `margins`."""
        units, steps = objective.units, self.steps if margins is None else self.steps // 2
        limits = objective.limits.for_lanes(len(vectors), margins)

        def at(vectors: np.ndarray) -> Starts:
            losses, gradients = objective.loss(vectors, limits, strength)
            gradients = units * gradients
            known = np.isfinite(losses + np.vecdot(gradients, gradients))
            return Starts(vectors, losses, np.where(known[:, None], gradients, 0.0))

        here = at(vectors)
        rule = self.evolution or objective.rule(here, 1 / math.sqrt(strength))
        self.history.append(here.losses)
        for step in range(steps):
            if step >= 2 and not self.evolution and self._exploded(objective, here, strength):
                left = len(objective.loose) * steps - len(self.history)
                rule = self.evolution = Evolution(units, max(left, 1), self.random)
            moves, failed = rule.moves(here), np.isinf(here.losses)
            if len(self.history) == 1:
                moves += _NUDGE * directions(self.random, moves.shape)
            if not (moves.any() or failed.any()):
                self.advance(steps - step if margins is None else 0)
                break
            vectors = here.vectors + units * moves
            home = objective.base if failed.all() else here.vectors[here.losses.argmin()]
            vectors[failed] = (here.vectors[failed] + home) / 2
            there = at(objective.project(vectors))
            moved = rule.accepts(here, ratio(there.vectors - here.vectors, units), there) | failed
            here = Starts(*(np.where(moved, a.T, b.T).T for a, b in zip(there, here, strict=True)))
            self.history.append(here.losses)
            self.advance(1 if margins is None else 0)
        return here

    def _exploded(self, objective: Objective, here: Starts, strength: float) -> bool:
        """A firm penalty is steep by itself."""
        steep = np.linalg.norm(here.gradients, axis=1) > objective.steepest * (1 + abs(here.losses))
        return strength in objective.loose and 2 * steep.sum() > np.isfinite(here.losses).sum()


def kept_within(objective: Objective, vectors: np.ndarray) -> Judged:
    """Each vector, scaled towards the base until its run keeps the limits, if any does."""
    found = objective.judge(vectors)
    good, bad = 1.0 * found.allowed, np.ones(len(vectors))
    for _ in range(_BISECTIONS):
        if not (active := np.flatnonzero(good < 0.98 * bad)).size:
            break
        shares = np.where(good > 0, np.sqrt(good * bad), bad / 4)[active]
        tried = objective.judge(objective.towards_base(vectors[active], shares))
        nearer = tried.allowed | (good[active] == 0)
        for whole, part in zip(found, tried, strict=True):
            whole[active[nearer]] = part[nearer]
        good[active[tried.allowed]] = shares[tried.allowed]
        bad[active[~tried.allowed]] = shares[~tried.allowed]
    return found


def checked_search(starts: int, steps: int, key: Array) -> tuple[int, int, np.random.Generator]:
    require_x64()
    require_key(key)
    if not is_outermost():
        raise TypeError("A design drives its own loop, so call it outside jit, vmap and grad.")
    random = np.random.default_rng(np.asarray(jax.random.key_data(key)).ravel())
    starts = whole_number(starts, "starts", 1, 65_536)
    return starts, whole_number(steps, "steps", 0, 1_000_000), random
