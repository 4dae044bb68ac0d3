"""What a run is worth: a criterion of the covariance that maximum likelihood will have."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.experiment_design.rig.plant import Plant, Steps
from jid.runtime.arrays import namespace

# Information is a square, so float64 resolves its unit-free eigenvalues down to about this.
RESOLVED = 1e-12
_SQUARINGS, _GUARD = 6, 0.03
# An input that passes its range is clipped, but a state that passes its limit gains by that.
_FIRMER = 4.0


def _trace(covariance: Any) -> Any:
    xp = namespace(covariance)
    return xp.log(xp.linalg.trace(covariance) / covariance.shape[-1]) / 2


def _determinant(covariance: Any) -> Any:
    return namespace(covariance).linalg.slogdet(covariance)[1] / (2 * covariance.shape[-1])


def _largest(covariance: Any) -> Any:
    """A high power of the eigenvalues, which stays smooth where the largest is repeated."""
    xp, total = namespace(covariance), 0.0
    for squaring in range(_SQUARINGS + 1):
        size = xp.linalg.trace(covariance)
        total, covariance = total + xp.log(size) / 2**squaring, covariance / size[..., None, None]
        covariance = covariance @ covariance
    return total / 2


def _condition(covariance: Any) -> Any:
    """That of the sensitivities, with unit columns."""
    xp = namespace(covariance)
    information = xp.linalg.inv(covariance)
    sizes = xp.sqrt(xp.linalg.diagonal(information))
    units = sizes[..., None] * sizes[..., None, :]
    return _largest(information / units) + _largest(covariance * units)


# Each is the logarithm of an error. "error" is "A" for relative errors.
CRITERIA = {"error": _trace, "A": _trace, "D": _determinant, "E": _largest, "condition": _condition}


class OwnMeasure(eqx.Module):
    """A user's function of one covariance, which the host calls on batches of them too."""

    function: Callable[[Array], Array]

    def __call__(self, covariance: Any) -> Any:
        if namespace(covariance) is jnp:
            return self.function(covariance)
        return np.vectorize(jax.jit(self.function), [float], signature="(n,n)->()")(covariance)


class Criterion(eqx.Module):
    """`aims` holds the derivatives of what matters by the unknowns; `prior` is an information."""

    measure: Callable[[Any], Any]
    aims: Float[Any, "aims unknowns"]
    prior: Float[Any, "unknowns unknowns"]

    def covariance(self, information: Any) -> Any:
        """That of the unknowns. A direction without information gets a large, finite variance."""
        xp, total = namespace(information), information + self.prior
        sizes = xp.sqrt(xp.linalg.diagonal(total) + np.finfo(float).tiny ** 0.5)
        units = sizes[..., None] * sizes[..., None, :]
        return xp.linalg.inv(total / units + RESOLVED * np.eye(len(self.prior))) / units

    def __call__(self, information: Any, guarded: bool = False) -> Any:
        """If `guarded`, the other unknowns count a little, so that a fit can still be made.

        The best run for a few aims may determine nothing else, and works at these values only.
        """
        xp, covariance = namespace(information), self.covariance(information)
        value = self.measure(self.aims @ covariance @ self.aims.T)
        if guarded and len(self.aims) < len(self.prior):
            value += _GUARD * _determinant(covariance)
        return xp.where((xp.linalg.diagonal(covariance) > 0).all(axis=-1), value, np.nan)


class Trial(NamedTuple):
    """What a design sets. `weights` count the readings of each sensor at each step."""

    start: Float[Any, " states"]
    inputs: Float[Any, "inputs steps 3"]
    weights: Float[Any, "steps sensors"]


class Merit(eqx.Module):
    """The criterion of a trial plus a penalty for passing limits, and the gradient of that.

    `tangents` are the start's derivatives by the unknowns, and `sizes` the units of the limits.
    """

    plant: Plant
    criterion: Criterion
    times: Float[Any, " steps"]
    lengths: Float[Any, " steps"]
    tangents: Float[Any, "states unknowns"]
    sizes: Float[Any, " limits"]

    def __call__(self, lane: tuple[Trial, Array, Array, Array]) -> tuple[Array, Trial]:
        trial, values, (low, high), strength = lane

        def scored(trial: Trial) -> Array:
            steps = Steps(self.times, self.lengths, trial.inputs)
            course = self.plant((trial.start, self.tangents, values, steps))[1]
            weighed = trial.weights[..., None] * course.slopes
            value = self.criterion(jnp.einsum("tsp,tsq->pq", weighed, course.slopes), True)
            beyond = jnp.maximum(jnp.maximum(course.watched - high, low - course.watched), 0.0)
            # Fourth powers, so that a brief excess cannot hide in the mean.
            powers = jnp.sum((beyond / self.sizes) ** 4) / len(self.times)
            return value + _FIRMER * strength * jnp.sqrt(powers + np.finfo(float).tiny)

        return jax.value_and_grad(scored)(trial)
