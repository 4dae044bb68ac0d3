"""Short segments of a track, integrated side by side from a state at the start of each."""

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

# Segments go through in chunks of about this many steps, so a longer record compiles nothing new.
_CHUNK_STEPS = 4_096


class Steps(NamedTuple):
    """For each segment and step: the time, the step's length, the forcings and what was seen.

    A segment that is short is padded with steps of no length, in which nothing was seen.
    """

    times: Any
    lengths: Any
    forcings: Any
    observed: Any


class Shot(NamedTuple):
    """For each segment: observed less simulated values, its last state, and that one's error."""

    residuals: Any
    end: Any
    error: Any


class Slopes(NamedTuple):
    """For each segment, by its start and then the coefficients: JᵀJ, Jᵀr and the end's slopes."""

    normal: Any
    gradient: Any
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

    def shoot(self, nodes: np.ndarray, coefficients: np.ndarray, substeps: int) -> Shot:
        return self._chunked(_shoot, nodes, coefficients, np.asarray(substeps))

    def slopes(
        self, nodes: np.ndarray, coefficients: np.ndarray, substeps: int, weights: np.ndarray
    ) -> Slopes:
        """For residuals multiplied by `weights`."""
        return self._chunked(_slopes, nodes, coefficients, np.asarray(substeps), weights)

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
) -> Shot:
    ends = np.cumsum([len(own) for own in dynamics.coefficients])
    own = tuple(jnp.split(coefficients, ends[:-1]))
    field = eqx.tree_at(lambda each: each.coefficients, dynamics, own)
    seen = np.cumsum([0, *(order for _, order in dynamics.orders)])[:-1]
    solver = diffrax.Tsit5(scan_kind="lax")

    def across(carry: tuple[Array, Array], step: Steps) -> tuple[tuple[Array, Array], Array]:
        def cubic(place: int, t: Array) -> Array:
            return jnp.polyval(step.forcings[place, ::-1], t - step.times, unroll=4)

        forcings = {name: functools.partial(cubic, k) for k, name in enumerate(dynamics.forcings)}
        # Time runs from 0 to 1 in each step, so all segments share the solver's clock.
        term = diffrax.ODETerm(
            lambda s, y, _: step.lengths * field(step.times + s * step.lengths, y, forcings)
        )

        def substep(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            state, error = carry
            span = index / substeps, (index + 1) / substeps
            fresh = solver.init(term, *span, state, None)
            state, own, *_ = solver.step(term, *span, state, None, fresh, False)
            return state, error + jnp.abs(jax.lax.stop_gradient(own))

        residual = jnp.where(
            jnp.isnan(step.observed), 0.0, jnp.nan_to_num(step.observed) - carry[0][seen]
        )
        return jax.lax.fori_loop(0, substeps, substep, carry), residual

    (end, error), residuals = jax.lax.scan(across, (node, jnp.zeros_like(node)), steps)
    return Shot(residuals, end, error)


@eqx.filter_jit
def _shoot(
    dynamics: Dynamics, steps: Steps, nodes: Array, coefficients: Array, substeps: Array
) -> Shot:
    return jax.vmap(lambda own, node: _one(dynamics, own, node, coefficients, substeps))(
        steps, nodes
    )


@eqx.filter_jit
def _slopes(
    dynamics: Dynamics,
    steps: Steps,
    nodes: Array,
    coefficients: Array,
    substeps: Array,
    weights: Array,
) -> Slopes:
    def of(steps: Steps, node: Array) -> Slopes:
        def outputs(unknowns: Array) -> tuple[tuple[Array, Array], Array]:
            shot = _one(dynamics, steps, unknowns[: len(node)], unknowns[len(node) :], substeps)
            residuals = (weights * shot.residuals).ravel()
            return (residuals, shot.end), residuals

        (jacobian, end), residuals = jax.jacfwd(outputs, has_aux=True)(jnp.r_[node, coefficients])
        return Slopes(jacobian.T @ jacobian, jacobian.T @ residuals, end)

    return jax.vmap(of)(steps, nodes)
