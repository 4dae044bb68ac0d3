"""Projected descent from many starts at once, which survives blow-ups and chaos."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
from jax import Array

from jid.experiment_design.lanes import in_chunks
from jid.experiment_design.objective import Objective, Reference, Score
from jid.runtime.batched import Batched, chunk_size, each
from jid.runtime.compiling import fast_compile_jit, fast_compile_options
from jid.runtime.devices import Devices

_LARGEST_GRADIENT = 10.0
# In units of the input's scale, a logarithm this steep changes beyond recognition within any step.
_EXPLODED = 1e4
_ELITE_SHARE, _WIDEST_MUTATION, _NARROWEST_MUTATION = 0.25, 0.7, 0.05
_SCALE_PROBES, _FAR = 32, (1e6, 1e12, 1e24)
_PATIENCE = 12
_PROJECTED = 32
# Up to this many starts on a device run at once, without a look at their memory.
_FEW_STARTS = 32


class Iterates(NamedTuple):
    """Everything that a search saw, indexed by step, start and member."""

    vectors: np.ndarray
    scores: Score
    reference: Reference
    chaotic: bool


def default_optimizer(steps: int) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(0.3, max(steps, 1), alpha=0.01), b1=0.8, b2=0.95)


class Search:
    """Works in units of `scale`: for each entry, the room that the constraint leaves it."""

    def __init__(
        self,
        objective: Objective,
        start: np.ndarray,
        sizes: np.ndarray,
        seed: Any,
        devices: Devices,
    ) -> None:
        self.objective, self.random = objective, np.random.default_rng(seed)
        self.devices, self.lanes = devices, 0
        self.start = self.project(start[None])[0]
        if not np.isfinite(self.start).all():
            # Such as zero, projected onto a sphere.
            self.start = self.project(sizes * self.random.normal(size=(1, len(start))))[0]
        self.scale = self._scale(sizes)

    def project(self, vectors: np.ndarray) -> np.ndarray:
        """In batches of one size, so that it compiles once."""
        batches = np.resize(vectors, (-(-len(vectors) // _PROJECTED), _PROJECTED, vectors.shape[1]))
        projected = [_project_each(self.objective, batch) for batch in batches]
        return np.concatenate(projected)[: len(vectors)]

    def run(
        self,
        optimizer: optax.GradientTransformation,
        starts: int,
        steps: int,
        blank: Reference,
        chosen: np.ndarray,
        report: Callable[[int], None],
    ) -> Iterates:
        vectors = self._scattered(self.start, 1.0, starts)
        vectors[0] = self.start
        reference, anchors = self._reference(vectors, blank, chosen), np.full_like(vectors, np.nan)
        state, seen, chaotic = _initial(optimizer, vectors / self.scale), [], False
        for step in range(steps + 1):
            scores, gradients = self._evaluate(vectors, reference)
            seen.append((vectors, scores))
            valid = usable(scores)
            losses = np.where(valid, mean_over_members(scores.loss, scores), np.inf)
            anchors[valid] = vectors[valid]
            if step >= _PATIENCE and np.isnan(anchors).all():
                break
            if valid.any():
                reference = _led_by(scores, int(losses.argmin()), reference, chosen)
                with np.errstate(over="ignore"):
                    steep = ~(np.linalg.norm(gradients[valid], axis=1) < _EXPLODED)
                chaotic |= step >= 2 and steep.mean() > 0.5
            if chaotic and valid.any():
                vectors = self._evolved(vectors, losses, step / max(steps, 1))
            else:
                arguments = vectors / self.scale, self._clipped(gradients), losses, state
                moved, state = _update(optimizer, self.objective, self.scale, reference, *arguments)
                # A start that failed retreats towards its last success, or towards the best one.
                home = vectors[losses.argmin()] if valid.any() else self.start
                retreat = (vectors + np.where(np.isnan(anchors), home, anchors)) / 2
                moved = np.asarray(moved) * self.scale
                fine = valid & np.isfinite(moved).all(axis=1)
                vectors = self.project(np.where(fine[:, None], moved, retreat))
            report(int(step < steps))
        vectors, scores = jax.tree.map(lambda *leaves: np.stack(leaves), *seen)
        return Iterates(vectors, scores, reference, chaotic)

    def _evaluate(self, vectors: np.ndarray, reference: Reference) -> tuple[Score, np.ndarray]:
        devices, shared = self.devices, (self.objective, self.scale, reference)
        count = len(vectors)
        if (batched := Batched(eqx.Partial(_evaluate_one, shared), vectors[0], devices)).kernel:
            return batched(vectors)
        if not self.lanes:
            self.lanes = -(-count // devices.size)
            if self.lanes > _FEW_STARTS:
                fitting = chunk_size(evaluate_each, shared, vectors[0], devices, count)
                self.lanes = min(self.lanes, fitting)
        options, width = fast_compile_options(1) if devices.cpu else None, self.lanes * devices.size

        def run(chunk: np.ndarray) -> Any:
            return devices.gather(devices.run(evaluate_each, shared, chunk, options))

        return in_chunks(run, vectors, width, whole=True)

    def _scale(self, sizes: np.ndarray) -> np.ndarray:
        """Project far-off points: where they land shows the size of the allowed set."""
        scale, directions = sizes, self.random.normal(size=(_SCALE_PROBES, len(sizes)))
        for far in _FAR[::-1]:
            landed = self.project(self.start + far * sizes * directions).std(axis=0)
            scale = np.where(landed < 1e-3 * far * sizes, landed, scale)
        return np.where(scale > 0, scale, 1e-12 * sizes)

    def _scattered(self, centre: np.ndarray, width: float, count: int) -> np.ndarray:
        return self.project(
            centre + width * self.scale * self.random.normal(size=(count, len(centre)))
        )

    def _reference(self, vectors: np.ndarray, blank: Reference, chosen: np.ndarray) -> Reference:
        """The median sizes over the starts that work."""
        scores, _ = self._evaluate(vectors, blank)

        def typical(values: np.ndarray) -> np.ndarray:
            known = np.ma.masked_invalid(np.ma.masked_equal(values[scores.valid], 0.0))
            return np.ma.median(known, axis=0) if known.count() else np.ones(values.shape[2:])

        sizes, importance = jax.tree.map(lambda v: np.ma.filled(typical(v), 1.0), scores.reference)
        return Reference(jax.tree.map(np.asarray, sizes), importance * chosen)

    def _clipped(self, gradients: np.ndarray) -> np.ndarray:
        """Clipped; and random where there is none, as at a degenerate start."""
        with np.errstate(all="ignore"):
            norms = np.linalg.norm(gradients, axis=1, keepdims=True)
            clipped = gradients * np.minimum(_LARGEST_GRADIENT / norms, 1.0)
        return np.where(
            (norms > 0) & (norms < np.inf), clipped, self.random.normal(size=clipped.shape)
        )

    def _evolved(self, vectors: np.ndarray, losses: np.ndarray, progress: float) -> np.ndarray:
        """A generation of an evolution strategy, which follows the trend under chaotic detail."""
        count = min(max(round(_ELITE_SHARE * len(vectors)), 1), int(np.sum(losses < np.inf)) or 1)
        width = _WIDEST_MUTATION * (_NARROWEST_MUTATION / _WIDEST_MUTATION) ** progress
        return self._scattered(
            vectors[np.argsort(losses)[:count]].mean(axis=0), width, len(vectors)
        )


def usable(scores: Score) -> np.ndarray:
    """Whether an input works for most members."""
    return np.mean(scores.valid, axis=-1) > 0.5


def mean_over_members(values: Any, scores: Score) -> np.ndarray:
    return np.where(scores.valid, values, 0.0).sum(axis=-1) / np.sum(scores.valid, axis=-1).clip(1)


def _led_by(scores: Score, leader: int, before: Reference, chosen: np.ndarray) -> Reference:
    """Weigh each coefficient by how much its term matters in the best experiment so far."""
    member = int(np.argmax(scores.valid[leader]))
    importance = np.asarray(scores.reference.importance[leader, member]) * chosen
    known = np.isfinite(importance) & (importance > 0)
    return before._replace(importance=np.where(known, importance, before.importance))  # type: ignore[arg-type]


@fast_compile_jit
def _project_each(objective: Objective, vectors: Any) -> Array:
    return jax.vmap(objective.projected)(vectors)


def _evaluate_one(shared: tuple[Objective, Any, Reference], vector: Any) -> tuple[Score, Array]:
    objective, scale, reference = shared
    return objective.evaluate(vector, scale, reference)


def evaluate_each(shared: tuple[Objective, Any, Reference], vectors: Any) -> Any:
    return each(eqx.Partial(_evaluate_one, shared), vectors)


@fast_compile_jit
def _initial(optimizer: optax.GradientTransformation, points: Any) -> Any:
    return jax.vmap(optimizer.init)(points)


@fast_compile_jit
def _update(
    optimizer: optax.GradientTransformation,
    objective: Objective,
    scale: Any,
    reference: Reference,
    *batch: Any,
) -> tuple[Array, Any]:
    def loss(point: Array) -> Array:
        return objective.loss(objective.projected(point * scale), reference)

    def one(point: Array, gradient: Array, value: Array, state: Any) -> tuple[Any, Any]:
        change, state = optax.with_extra_args_support(optimizer).update(
            gradient, state, point, value=value, grad=gradient, value_fn=loss
        )
        return optax.apply_updates(point, change), state

    return jax.vmap(one)(*batch)
