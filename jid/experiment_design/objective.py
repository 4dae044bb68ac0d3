"""One input's worth, as a differentiable function of a flat vector."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.lax import stop_gradient
from jaxtyping import Bool, Float, PyTree

from jid.experiment_design.criteria import Criterion, predicted_variance
from jid.experiment_design.projections import Projection
from jid.runtime.arrays import norm, ratio
from jid.solver.experiment import Experiment, run_once
from jid.solver.system import LinearSystem, stack

Vector = Float[Array, " entries"]

# The criterion, a logarithm, must gain this much to pay for passing a limit by the state's size.
_PENALTY = 30.0
_PROBE = 1e-3


class Reference(NamedTuple):
    """Typical sizes, which take the units out of the objective. The name "" stands for b."""

    sizes: dict[str, Array]
    importance: Float[Array, "terms targets"]


class Score(NamedTuple):
    """`loss` is `value` with a penalty. `excess` is positive past a limit on the state."""

    loss: Float[Array, ""]
    value: Float[Array, ""]
    variance: Float[Array, "terms targets"]
    excess: Float[Array, ""]
    valid: Bool[Array, ""]
    reference: Reference


class Objective(eqx.Module):
    """`members` is a batch of experiments, all averaged over; `template` is one whole input."""

    members: Experiment
    template: PyTree
    project: Projection
    criterion: Criterion | None
    noise: Any
    given: LinearSystem | None
    limits: dict[str, Array]
    shots: int | None = eqx.field(static=True)

    def input(self, vector: Vector) -> PyTree:
        return ravel_pytree(self.template)[1](vector)

    def projected(self, vector: Vector) -> Vector:
        input = self.input(vector)
        result = (self.project if self.shots is None else jax.vmap(self.project))(input)
        if jax.tree.map(jnp.shape, result) != jax.tree.map(jnp.shape, input):
            raise ValueError("project must return an input with the shapes that it was given.")
        return ravel_pytree(result)[0].astype(vector.dtype)

    def system(self, experiment: Experiment, input: PyTree) -> LinearSystem:
        if self.shots is None:
            return run_once(experiment, input)
        return stack(jax.vmap(lambda shot: run_once(experiment, shot))(input))

    def with_given(self, system: LinearSystem) -> LinearSystem:
        if self.given is None:
            return system
        readings = system.readings + self.given.readings if system.readings else ()
        return stack([system, self.given]).with_readings(readings)

    def score(self, experiment: Experiment, vector: Vector, reference: Reference) -> Score:
        own = self.system(experiment, self.input(vector))
        system = self.with_given(own)
        variance = jnp.zeros_like(reference.importance)
        if self.criterion is None:
            guessed = {name: 1e-3 * size for name, size in reference.sizes.items()}
            variance = predicted_variance(system, self.noise, guessed)
            value = jnp.log(jnp.sum(reference.importance * variance)) / 2
        else:
            value = jnp.asarray(self.criterion(system), dtype=jnp.float64)
            if value.shape != ():
                raise ValueError(f"A criterion returns one number, not the shape {value.shape}.")
        excess = _excess(own, self.limits, reference.sizes)
        loss = value + _PENALTY * jnp.maximum(excess, 0.0)
        valid = system.valid & jnp.isfinite(system.G).all() & ~jnp.isnan(loss)
        return Score(loss, value, variance, excess, valid, stop_gradient(reference_of(system)))

    def loss(self, vector: Vector, reference: Reference) -> Array:
        scores = self._over_members(lambda member: self.score(member, vector, reference))
        return _mean_of_valid(scores.loss, scores.valid)

    def evaluate(self, vector: Vector, scale: Vector, reference: Reference) -> tuple[Score, Vector]:
        """Each member's score, and the gradient of their mean along what the constraint allows."""

        def scored(vector: Vector, member: Experiment) -> tuple[Array, Score]:
            score = self.score(member, vector, reference)
            return score.loss, score

        def of(member: Experiment) -> tuple[Vector, Score]:
            return jax.grad(scored, has_aux=True)(vector, member)

        gradients, scores = self._over_members(of)
        gradient = _mean_of_valid(gradients, scores.valid[:, None])
        # Just downhill of the input, the projection's Jacobian drops what pushes on the constraint.
        downhill = -_PROBE * scale * ratio(scale * gradient, norm(scale * gradient))
        (allowed,) = jax.vjp(self.projected, vector + downhill)[1](gradient)
        return scores, scale * allowed

    def _over_members(self, function: Callable[[Experiment], Any]) -> Any:
        arrays, code = eqx.partition(self.members, eqx.is_array)
        if any(len(leaf) > 1 for leaf in jax.tree.leaves(arrays)):
            return eqx.filter_vmap(function)(self.members)
        # A batch of one would only be slower to trace.
        only = eqx.combine(jax.tree.map(lambda leaf: leaf[0], arrays), code)
        return jax.tree.map(lambda leaf: leaf[None], function(only))


def reference_of(system: LinearSystem) -> Reference:
    """Each reading's spread, and the square of each term's size relative to each target's."""
    G, b = system.weighted()
    sizes = {"": jnp.sqrt(jnp.mean(system.b**2))}
    for readings in system.readings[::-1]:
        sizes |= {name: values.std().astype(float) for name, values in readings.values.items()}
    return Reference(sizes, ratio(norm(G)[:, None], norm(b)) ** 2)


def _mean_of_valid(values: Array, valid: Array) -> Array:
    return jnp.sum(jnp.where(valid, values, 0.0), axis=0) / valid.sum()


def _excess(system: LinearSystem, limits: Mapping[str, Array], sizes: Mapping[str, Array]) -> Array:
    excesses = [jnp.asarray(-1.0)]
    for name, (lower, upper) in limits.items():
        records = [each.values[name] for each in system.readings if name in each.values]
        if not records:
            known = ", ".join(system.readings[0].values) if system.readings else "none"
            raise ValueError(f"limits names {name!r}; the experiment's readings are {known}.")
        for values in records:
            excesses += [
                _highest(values, upper) / sizes[name],
                _highest(-values, -lower) / sizes[name],
            ]
    return jnp.stack(excesses).max()


def _highest(values: Array, limit: Array) -> Array:
    """How far the values pass `limit`, allowing for a peak between two samples."""
    bulge = jnp.zeros_like(values)
    for axis in range(values.ndim):
        edges = [(int(other == axis),) * 2 for other in range(values.ndim)]
        bulge += jnp.pad(jnp.maximum(-jnp.diff(values, 2, axis), 0.0), edges) / 6
    return jnp.where(jnp.isfinite(limit), jnp.max(values + bulge) - jnp.nan_to_num(limit), -1.0)
