"""Short segments of a track, integrated side by side from a state at the start of each."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.fitting.refine.track import Track
from jid.formula.dynamics import Dynamics
from jid.ode.forcing import PiecewiseCubic
from jid.ode.scheme import explicit_step

# Segments go through in chunks of about this many steps, so a longer record compiles nothing new.
_CHUNK_STEPS = 4_096
_TABLEAU = diffrax.Tsit5.tableau


class Steps(NamedTuple):
    """For each segment and step: the time, the step's length, the forcings and what was seen.

    A segment that is short is padded with steps of no length, in which nothing was seen.
    """

    times: Any
    lengths: Any
    forcings: Any
    observed: Any


class Solution(NamedTuple):
    """For each segment: observed less simulated values, its last state, and that one's error."""

    residuals: Any
    end: Any
    error: Any


class Linearization(NamedTuple):
    """A segment's residuals, and their and its end's Jacobians by start and coefficients."""

    residuals: Any
    jacobian: Any
    end: Any


class Segments:
    """A track cut into segments of `size` steps. `linked` ones go on in the next."""

    def __init__(self, track: Track, dynamics: Dynamics, size: int) -> None:
        counts = -(-track.lengths // size)
        stretch = np.repeat(np.arange(len(counts)), counts)
        turn = np.arange(len(stretch)) - (np.cumsum(counts) - counts)[stretch]
        last = (np.cumsum(track.lengths) - 1)[stretch, None]
        self.starts = last[:, 0] + 1 - track.lengths[stretch] + size * turn
        self.linked = turn + 1 < counts[stretch]
        samples = self.starts[:, None] + np.arange(size)
        self.inside, samples = samples <= last, np.minimum(samples, last)
        lengths = track.times[np.minimum(samples + 1, last)] - track.times[samples]
        observed = np.where(self.inside[..., None], track.observed[samples], np.nan)
        self.steps = Steps(track.times[samples], lengths, track.forcings[samples], observed)
        self.dynamics = dynamics

    def shifted(self, changes: np.ndarray) -> "Segments":
        """The same with a constant added to each forcing."""
        other = copy.copy(self)
        forcings = self.steps.forcings + np.outer(changes, [1, 0, 0, 0])
        other.steps = self.steps._replace(forcings=forcings)
        return other

    def shoot(self, nodes: np.ndarray, coefficients: np.ndarray, substeps: int) -> Solution:
        return self._chunked(_shoot, nodes, coefficients, np.asarray(substeps))

    def linearized(
        self, nodes: np.ndarray, coefficients: np.ndarray, substeps: int, weights: np.ndarray
    ) -> Linearization:
        """For residuals multiplied by `weights`."""
        return self._chunked(_linearized, nodes, coefficients, np.asarray(substeps), weights)

    def _chunked(self, function: Callable[..., Any], nodes: np.ndarray, *shared: Any) -> Any:
        count, size = self.steps.times.shape
        lanes = min(2 ** (count - 1).bit_length(), max(_CHUNK_STEPS // size, 1))
        parts = []
        for start in range(0, count, lanes):
            own = np.minimum(np.arange(start, start + lanes), count - 1)
            steps = jax.tree.map(lambda leaf, own=own: leaf[own], self.steps)
            parts.append(function(self.dynamics, steps, nodes[own], *shared))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *parts)


def _one(
    dynamics: Dynamics, steps: Steps, node: Array, coefficients: Array, substeps: Array
) -> Solution:
    ends = np.cumsum([len(own) for own in dynamics.coefficients])
    own = tuple(jnp.split(coefficients, ends[:-1]))
    field = eqx.tree_at(lambda each: each.coefficients, dynamics, own)
    seen = np.cumsum([0, *(order for _, order in dynamics.orders)])[:-1]

    def across(carry: tuple[Array, Array], step: Steps) -> tuple[tuple[Array, Array], Array]:
        pieces = (PiecewiseCubic(step.times[None], cubic[None]) for cubic in step.forcings)
        velocity = functools.partial(field, forcings=dict(zip(field.forcings, pieces, strict=True)))
        length = step.lengths / substeps

        def substep(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            t = step.times + index * length
            state, error = explicit_step(_TABLEAU, velocity, t, length, carry[0], estimate=True)
            return state, carry[1] + jax.lax.stop_gradient(error)

        residual = jnp.where(
            jnp.isnan(step.observed), 0.0, jnp.nan_to_num(step.observed) - carry[0][seen]
        )
        return jax.lax.fori_loop(0, substeps, substep, carry), residual

    (end, error), residuals = jax.lax.scan(across, (node, jnp.zeros_like(node)), steps)
    return Solution(residuals, end, error)


@eqx.filter_jit
def _shoot(
    dynamics: Dynamics, steps: Steps, nodes: Array, coefficients: Array, substeps: Array
) -> Solution:
    return jax.vmap(lambda own, node: _one(dynamics, own, node, coefficients, substeps))(
        steps, nodes
    )


@eqx.filter_jit
def _linearized(
    dynamics: Dynamics,
    steps: Steps,
    nodes: Array,
    coefficients: Array,
    substeps: Array,
    weights: Array,
) -> Linearization:
    def of(steps: Steps, node: Array) -> Linearization:
        def outputs(unknowns: Array) -> tuple[tuple[Array, Array], Array]:
            solution = _one(dynamics, steps, unknowns[: len(node)], unknowns[len(node) :], substeps)
            residuals = (weights * solution.residuals).ravel()
            return (residuals, solution.end), residuals

        (jacobian, end), residuals = jax.jacfwd(outputs, has_aux=True)(jnp.r_[node, coefficients])
        return Linearization(residuals, jacobian, end)

    return jax.vmap(of)(steps, nodes)
