"""`Scorer`: what one input of any experiment is worth, as a JAX function of a flat vector."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.lax import stop_gradient
from jaxtyping import Bool, Float, PyTree

from jid.experiment_design.limits import Limits
from jid.experiment_design.linear_fit import criterion_of, is_determined, predicted_variance
from jid.experiment_design.projections import Projection
from jid.runtime.arrays import NumArray, norm, ratio
from jid.solver.experiment import Experiment, run_once
from jid.solver.noise import Noise
from jid.solver.system import LinearSystem, stack

Vector = Float[NumArray, " entries"]

_PROBE = 1e-3


class Reference(NamedTuple):
    """Typical sizes, which take the units out of the criterion. The name "" stands for b."""

    spreads: dict[str, Array]
    importance: Float[NumArray, "terms targets"]


class Setting(NamedTuple):
    """What a search changes from stage to stage, and its `units`."""

    limits: Limits
    strength: float
    reference: Reference
    units: Vector


class Score(NamedTuple):
    """`loss` is `value` with a penalty. `reached` holds the extremes of what is limited."""

    loss: Float[Array, ""]
    value: Float[Array, ""]
    variance: Float[Array, "terms targets"]
    reached: Float[Array, "2 limits"]
    valid: Bool[NumArray, ""]
    determined: Bool[Array, ""]
    reference: Reference


class Scorer(eqx.Module):
    """`members` is a batch of experiments, all averaged over; `template` is one whole input."""

    members: Experiment
    template: PyTree
    project: Projection
    criterion: str | Callable[[LinearSystem], Array]
    noise: Noise | dict[str, Noise] | None
    given: LinearSystem | None
    shots: int | None = eqx.field(static=True)

    def __call__(self, lane: tuple[Vector, Setting]) -> tuple[Score, Vector]:
        """Each member's score, and the gradient of their mean along what the projection allows."""
        vector, setting = lane
        gradients, scores = self._over_members(
            lambda member: jax.grad(self._scored, has_aux=True)(vector, member, setting)
        )
        gradient = _mean_of_valid(gradients, scores.valid[:, None])
        # Just downhill of the input, the projection's Jacobian drops what pushes on the constraint.
        slope = setting.units * gradient
        downhill = vector - _PROBE * setting.units * ratio(slope, norm(slope))
        return scores, jax.vjp(self.projected, downhill)[1](gradient)[0]

    def loss(self, vector: Vector, setting: Setting) -> Array:
        losses, scores = self._over_members(lambda member: self._scored(vector, member, setting))
        return _mean_of_valid(losses, scores.valid)

    def input(self, vector: Vector) -> PyTree:
        return ravel_pytree(self.template)[1](jnp.asarray(vector))

    def projected(self, vector: Vector) -> Vector:
        input = self.input(vector)
        result = (self.project if self.shots is None else jax.vmap(self.project))(input)
        if jax.tree.map(jnp.shape, result) != jax.tree.map(jnp.shape, input):
            raise ValueError("project must return an input with the shapes that it was given.")
        return ravel_pytree(result)[0].astype(vector.dtype)

    def systems(self, experiment: Experiment, vector: Vector) -> tuple[LinearSystem, LinearSystem]:
        """That of the input's shots alone, and with the data in hand."""
        if self.shots is None:
            new = run_once(experiment, self.input(vector))
        else:
            new = stack(jax.vmap(lambda shot: run_once(experiment, shot))(self.input(vector)))
        if self.given is None:
            return new, new
        readings = new.readings + self.given.readings if new.readings else ()
        return new, stack([new, self.given]).with_readings(readings)

    def _scored(self, vector: Vector, member: Experiment, setting: Setting) -> tuple[Array, Score]:
        (new, system), reference = self.systems(member, vector), setting.reference
        variance = jnp.zeros_like(reference.importance)
        if self.criterion == "error":
            variance = predicted_variance(system, self.noise, reference.spreads)
            value = jnp.log(jnp.sum(reference.importance * variance)) / 2
        elif isinstance(self.criterion, str):
            value = criterion_of(self.criterion, system)
        elif (value := jnp.asarray(self.criterion(system), jnp.float64)).shape != ():
            raise ValueError(f"A criterion returns one number, not the shape {value.shape}.")
        courses = [_envelope(new, name) for name in setting.limits.names]
        loss = value + setting.strength * setting.limits.penalty(courses)
        reached = jnp.array([[course.min(), course.max()] for course in courses]).reshape(-1, 2).T
        valid = system.valid & jnp.isfinite(system.G).all() & ~jnp.isnan(loss)
        found = reached, valid, is_determined(system), reference_of(system)
        return loss, stop_gradient(Score(loss, value, variance, *found))

    def _over_members(self, function: Callable[[Experiment], PyTree]) -> PyTree:
        arrays, code = eqx.partition(self.members, eqx.is_array)
        if any(len(leaf) > 1 for leaf in jax.tree.leaves(arrays)):
            return eqx.filter_vmap(function)(self.members)
        # A batch of one would only be slower to trace.
        only = eqx.combine(jax.tree.map(lambda leaf: leaf[0], arrays), code)
        return jax.tree.map(lambda leaf: leaf[None], function(only))


def reference_of(system: LinearSystem) -> Reference:
    """Each reading's spread, and the square of each term's size relative to each target's."""
    G, b = system.weighted()
    spreads = {"": jnp.sqrt(jnp.mean(system.b**2))}
    for readings in system.readings[::-1]:
        spreads |= {name: values.std().astype(float) for name, values in readings.values.items()}
    return Reference(spreads, ratio(norm(G)[:, None], norm(b)) ** 2)


def _mean_of_valid(values: Array, valid: NumArray) -> Array:
    return jnp.sum(jnp.where(valid, values, 0.0), axis=0) / valid.sum()


def _envelope(system: LinearSystem, name: str) -> Array:
    """A variable's samples, each moved out by as much as a peak between two of them may be."""
    records = [shot.values[name] for shot in system.readings if name in shot.values]
    if not records:
        known = ", ".join(system.readings[0].values) if system.readings else "none"
        raise ValueError(f"limits names {name!r}; the experiment's readings are {known}.")
    moved = []
    for values in records:
        above = below = values
        for axis in range(values.ndim):
            edges = [(1, 1) if other == axis else (0, 0) for other in range(values.ndim)]
            bulge = jnp.pad(-jnp.diff(values, 2, axis), edges) / 6
            above, below = above + jnp.maximum(bulge, 0.0), below + jnp.minimum(bulge, 0.0)
        moved += [above.ravel(), below.ravel()]
    return jnp.concatenate(moved)
