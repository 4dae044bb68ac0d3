"""`ExperimentObjective`: any experiment and any projection, as the search sees them."""

import math

import jax
import numpy as np
import optax
from jax import Array
from jaxtyping import PyTree

from jid.experiment_design.descent import Starts, StepRule, directions
from jid.experiment_design.lanes import Lanes, in_each_lane
from jid.experiment_design.limits import Limits, typical
from jid.experiment_design.scoring import Reference, Score, Scorer, Setting, Vector
from jid.experiment_design.search import Judged, Objective
from jid.runtime.arrays import ratio
from jid.runtime.batches import in_chunks, rows_of
from jid.runtime.compiling import fast_compile_jit
from jid.runtime.devices import Devices

_SCALE_PROBES, _FAR = 32, (1e24, 1e12, 1e6)
_LARGEST_GRADIENT = 10.0


class ExperimentObjective(Objective):
    """The `base` is the input that was given.

    Attributes:
        scale: For each entry, the room that the projection leaves it.
        reference: Its importance is zero for a term that does not matter.
        seen: Each batch of vectors that was run, and its scores by member.
    """

    # A logarithm this steep changes beyond recognition within any step.
    steepest = 1e4

    def __init__(
        self,
        scorer: Scorer,
        limits: Limits,
        reference: Reference,
        optimizer: optax.GradientTransformation | None,
        devices: Devices,
        random: np.random.Generator,
    ) -> None:
        self.scorer, self.limits, self.reference = scorer, limits, reference
        self.loose = (10.0, 100.0) if limits.names else (10.0, 30.0, 100.0)
        self.firm = 1e4 if limits.names else None
        self.seen: list[tuple[np.ndarray, Score]] = []
        self._lanes, self._random = Lanes(scorer, devices), random
        self._optax = None if optimizer is None else _OptaxRule(optimizer, self)
        leaves = jax.tree.leaves(scorer.template)
        sizes = np.concatenate([np.full(x.size, np.sqrt(np.mean(x**2)) or 1.0) for x in leaves])
        self.base = self.project(np.concatenate([leaf.ravel() for leaf in leaves])[None])[0]
        if not np.isfinite(self.base).all():
            # Such as zero, projected onto a sphere.
            self.base = self.project(sizes * random.normal(size=(1, len(sizes))))[0]
        # Where far-off points land shows the size of the allowed set.
        scale, probes = sizes, random.normal(size=(_SCALE_PROBES, len(sizes)))
        for far in _FAR:
            landed = self.project(self.base + far * sizes * probes).std(axis=0)
            scale = np.where(landed < 1e-3 * far * sizes, landed, scale)
        self.scale = np.where(scale > 0, scale, 1e-12 * sizes)
        self.units = self.scale * math.sqrt(len(sizes))

    def first(self, count: int) -> np.ndarray:
        """The base, and other starts around it."""
        vectors = self.base + self.units * directions(self._random, (count, len(self.base)))
        return np.vstack([self.base, self.project(vectors)[1:]])

    def project(self, vectors: np.ndarray) -> np.ndarray:
        """In batches of one size, so that it compiles once."""
        return np.array(in_chunks(lambda x: _project_each(self.scorer, x), vectors, _SCALE_PROBES))

    def loss(
        self, vectors: np.ndarray, limits: Limits, strength: float
    ) -> tuple[np.ndarray, np.ndarray]:
        shared = in_each_lane((strength, self.reference, self.scale), len(vectors))
        self.setting = Setting(limits, *shared)
        scores, gradients = self._lanes((vectors, self.setting))
        self.seen.append((vectors, scores))
        return _over_members(scores.loss, scores), gradients

    def judge(self, vectors: np.ndarray) -> Judged:
        self.loss(self.project(vectors), self.limits.for_lanes(len(vectors)), 0.0)
        return self.judged(*self.seen[-1])

    def judged(self, vectors: np.ndarray, scores: Score) -> Judged:
        """Under the latest weights of the coefficients, which move from stage to stage."""
        values = np.asarray(scores.value)
        if self.scorer.criterion == "error":
            values = np.log(np.sum(self.reference.importance * scores.variance, axis=(2, 3))) / 2
        excess = self.limits.excess(np.asarray(scores.reached))
        worst = np.where(scores.valid[..., None, None], excess, -np.inf).max(axis=1)
        return Judged(np.array(vectors), _over_members(values, scores), worst)

    def renewed(self, vectors: np.ndarray) -> np.ndarray:
        """A coefficient is weighed by its term's size in the best run; at first in a median one."""
        if not self.seen:
            self.judge(vectors)
            scores = self.seen.pop()[1]
            runs = rows_of(scores, np.asarray(scores.valid))
            spreads = {n: typical(x[:, None])[0] for n, x in runs.reference.spreads.items()}
            self.limits = self.limits.sized(np.ptp(runs.reached, axis=1))
        else:
            scores, spreads = self.seen[-1][1], self.reference.spreads
            best = rows_of(scores, int(_over_members(scores.loss, scores).argmin()))
            runs = rows_of(best, best.valid)
        before = np.asarray(self.reference.importance)
        sizes = np.reshape(runs.reference.importance, (-1, before.size))
        found = typical(sizes, before.reshape(1, -1))
        self.reference = Reference(spreads, np.where(before > 0, found.reshape(before.shape), 0.0))
        return vectors

    def rule(self, first: Starts, radius: float) -> StepRule:
        return self._optax or super().rule(first, radius)


class _OptaxRule:
    """The user's optimiser. It works in units of the objective's `scale`, on clipped gradients."""

    def __init__(
        self, optimizer: optax.GradientTransformation, objective: ExperimentObjective
    ) -> None:
        self.optimizer, self.objective = optimizer, objective
        self.state: PyTree = None
        self.shares: np.ndarray | float = 1.0

    def moves(self, here: Starts) -> np.ndarray:
        objective, size = self.objective, math.sqrt(here.vectors.shape[1])
        gradients = here.gradients / size
        norms = np.linalg.norm(gradients, axis=1, keepdims=True)
        clipped = gradients * np.minimum(ratio(_LARGEST_GRADIENT, norms), 1.0)
        lanes = here.vectors / objective.scale, clipped, here.losses, objective.setting, self.state
        changes, self.state = _updates(self.optimizer, objective.scorer, lanes)
        return self.shares * np.nan_to_num(changes) / size

    def accepts(self, here: Starts, moves: np.ndarray, there: Starts) -> np.ndarray:
        """A start whose move failed tries half as much."""
        ran = np.isfinite(there.losses)
        self.shares = np.where(ran[:, None], 1.0, self.shares / 2)
        return ran


def _over_members(values: np.ndarray | Array, scores: Score) -> np.ndarray:
    """The mean over the members that an input works for; infinite unless those are most."""
    valid = np.asarray(scores.valid)
    mean = ratio(np.where(valid, values, 0.0).sum(axis=1), valid.sum(axis=1))
    return np.where(valid.mean(axis=1) > 0.5, np.minimum(mean, np.finfo(float).max), np.inf)


@fast_compile_jit
def _project_each(scorer: Scorer, vectors: np.ndarray) -> Vector:
    return jax.vmap(scorer.projected)(vectors)


@fast_compile_jit
def _updates(optimizer: optax.GradientTransformation, scorer: Scorer, lanes: PyTree) -> PyTree:
    def update(
        point: Array, gradient: Array, value: Array, setting: Setting, state: PyTree
    ) -> PyTree:
        def loss(point: Array) -> Array:
            return scorer.loss(scorer.projected(point * setting.units), setting)

        state = optimizer.init(point) if state is None else state
        extended = optax.with_extra_args_support(optimizer)
        return extended.update(gradient, state, point, value=value, grad=gradient, value_fn=loss)

    return jax.vmap(update)(*lanes)
