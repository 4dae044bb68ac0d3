"""Many short runs side by side, with their sensitivities, stepping onto every sample.

Each lane has its own start, parameters, samples and step lengths. Lanes are the last axis, along
which a CPU vectorises. The compiled program takes a fixed number of lanes and of samples, so
records of any length share it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.formula.dynamics import Dynamics
from jid.ode.forcing import PiecewiseCubic
from jid.ode.scheme import explicit_step
from jid.runtime.arrays import EPS, golden_fractions

LANES, _MANY_LANES, _BLOCK = 16, 256, 32
# Each method's order of convergence, as its error estimate shows it.
ORDERS = {"explicit": 5, "accurate": 8, "stiff": 6}
_TABLEAUS = {"explicit": diffrax.Tsit5.tableau, "accurate": diffrax.Dopri8.tableau}
# Sensitivities may be this many times less accurate than the state.
_LOOSER = 100.0
# `sign` turns within this many tolerances, so that the steps resolve the turn.
_BLUR = 300.0


class Steps(NamedTuple):
    """For each run and sample: the time, the span to the next, the forcings and what was seen.

    A run that is short is padded with spans of no length, in which nothing was seen.
    """

    times: Any
    lengths: Any
    forcings: Any
    observed: Any


class Control(NamedTuple):
    """A step may err by `rtol` of a state's largest size so far, plus that state's `floor`.

    A lane fails once it has taken `spare` steps more than `pace` for each sample. It takes at
    least `substeps` for each.
    """

    rtol: float
    floor: np.ndarray
    method: str = "explicit"
    spare: float = 5_000.0
    pace: float = 100.0
    substeps: int = 1


class Marched(NamedTuple):
    """Each lane's sensors at every sample, NaN after a failure, and its last state.

    Their last axis holds the value, then its derivatives by the start and by the parameters.
    `error` adds up the estimates of all steps, and `effort` is the share of steps used.
    """

    sensors: np.ndarray
    end: np.ndarray
    error: np.ndarray
    effort: np.ndarray
    states: np.ndarray


class _Lanes(NamedTuple):
    state: Any
    length: Any
    size: Any
    error: Any
    taken: Any
    allowed: Any
    failed: Any


def march(
    dynamics: Dynamics,
    steps: Steps,
    runs: np.ndarray,
    starts: np.ndarray,
    values: np.ndarray,
    control: Control,
    *,
    sensitive: bool = True,
    pull: np.ndarray | None = None,
) -> Marched:
    """A lane for each of `runs`, which index the `steps`.

    `pull`, of shape `(lanes, states, sensors)`, draws the state towards the samples at that rate.
    """
    (count, size), samples = starts.shape, steps.times.shape[1]
    sensors, width = steps.observed.shape[2], 1 + sensitive * (size + values.shape[1])
    lanes = LANES if count <= 2 * _MANY_LANES else _MANY_LANES
    found = Marched(
        np.empty((count, samples, sensors, width)),
        np.empty((count, size, width)),
        np.empty((count, size)),
        np.empty(count),
        np.empty((count, samples, size)),
    )
    arrays, code = eqx.partition(dynamics, eqx.is_array)
    leaves, structure = jax.tree.flatten(code)
    program = functools.partial(_block, (tuple(leaves), structure), control.method)
    limits = np.r_[control.rtol, control.pace, control.substeps, control.floor]
    for first in range(0, count, lanes):
        own, used = np.minimum(np.arange(first, first + lanes), count - 1), count - first
        kept = slice(first, first + lanes)
        state = np.repeat(np.eye(size, width, 1)[..., None], lanes, axis=2)
        state[:, 0], zeros = starts[own].T, np.zeros(lanes)
        here = _Lanes(
            state, zeros + np.inf, abs(state[:, 0]), 0 * state[:, 0], zeros, zeros + control.spare,
            zeros > 0,
        )  # fmt: skip
        gain = np.zeros((size, sensors, lanes)) if pull is None else np.moveaxis(pull[own], 0, -1)
        for start in range(0, samples, _BLOCK):
            rows, left = np.minimum(np.arange(start, start + _BLOCK), samples - 1), samples - start
            block = Steps(*(np.moveaxis(a[runs[own, None], rows], 0, -1) for a in steps))
            here, seen, states = program(
                arrays, here, values[own].T, gain, block, min(left, _BLOCK), limits
            )
            for whole, part in ((found.sensors, seen), (found.states, states)):
                whole[kept, start : start + _BLOCK] = np.moveaxis(np.asarray(part), -1, 0)[
                    :used, :left
                ]
        here = _Lanes(*map(np.asarray, here))
        found.end[kept] = np.moveaxis(np.where(here.failed, np.nan, here.state), -1, 0)[:used]
        found.error[kept], found.effort[kept] = (
            here.error.T[:used],
            (here.taken / here.allowed)[:used],
        )
    return found


@functools.partial(jax.jit, static_argnums=(0, 1))
def _block(
    code: Any,
    method: str,
    arrays: Any,
    lanes: _Lanes,
    values: Array,
    gain: Array,
    steps: Steps,
    count: Array,
    limits: Array,
) -> tuple[_Lanes, Array, Array]:
    dynamics = eqx.combine(arrays, code[1].unflatten(code[0]))
    rtol, pace, substeps, floor = limits[0], limits[1], limits[2], limits[3:, None]
    size, width, _ = lanes.state.shape
    seeds = np.eye(size + len(values))[size:, : width - 1]
    shares = 1 + golden_fractions(np.arange(1, size + 1))[:, None]

    def sample(index: Array, carry: tuple[_Lanes, Array, Array]) -> tuple[_Lanes, Array, Array]:
        lanes, seen, states = carry
        step = Steps(*(part[index] for part in steps))

        def extended(name: str, sizes: Array, t: Array, state: Array, seeds: Any = seeds) -> Array:
            def one(t: Array, origin: Array, cubics: Array, blur: Any, y: Any, own: Any) -> Any:
                pieces = (PiecewiseCubic(origin[None], cubic[None]) for cubic in cubics)
                forcings = dict(zip(dynamics.forcings, pieces, strict=True))
                return getattr(dynamics.with_values(own, blur), name)(t, y, forcings)

            blur = list(_BLUR * shares * (rtol * sizes + floor))
            every = jax.vmap(one, in_axes=-1)
            function = functools.partial(every, t, step.times, step.forcings, blur)
            return _with_tangents(function, state, list(values), seeds)

        def attempt(carry: tuple[_Lanes, Array]) -> tuple[_Lanes, Array]:
            here, left = carry
            active = (left > 0) & ~here.failed
            wanted = jnp.minimum(here.length, step.lengths / substeps * (1 + 1e-9))
            # Two even steps are better than a long one and a sliver.
            length = active * jnp.where(left <= wanted, left, jnp.minimum(wanted, left / 2))
            t = step.times + (step.lengths - left)

            def change(fraction: Array, state: Array, seeds: Any = seeds) -> Array:
                return length * extended("rates", here.size, t + fraction * length, state, seeds)

            state, error = _step(method, change, here.state, len(values))
            sizes = jnp.maximum(here.size, abs(state[:, 0]))
            excess = _excess(state, error, sizes, values, rtol, floor)
            accepted = active & (excess <= 1)
            factor = jnp.clip(0.85 * excess ** (-1 / ORDERS[method]), 0.1, 5.0)
            longer = jnp.where(factor == 5.0, jnp.maximum(5 * length, here.length), factor * length)
            taken = here.taken + active
            stuck = (taken > here.allowed) | (~accepted & (length < 64 * EPS * step.lengths))
            return _Lanes(
                jnp.where(accepted, state, here.state),
                jnp.where(active, longer, here.length),
                jnp.where(accepted, sizes, here.size),
                here.error + jnp.where(accepted, error[:, 0], 0.0),
                taken,
                here.allowed,
                here.failed | (active & stuck),
            ), left - accepted * length

        sensors = extended("observe", lanes.size, step.times, lanes.state)
        seen = seen.at[index].set(jnp.where(lanes.failed, jnp.nan, sensors))
        states = states.at[index].set(lanes.state[:, 0])
        misses = (-sensors).at[:, 0].add(step.observed)
        drawn = (gain > 0) & ~jnp.isnan(step.observed)
        moves = -jnp.expm1(-gain * step.lengths)[:, :, None] * misses
        lanes = lanes._replace(
            state=lanes.state + jnp.where(drawn[:, :, None], moves, 0.0).sum(axis=1),
            allowed=lanes.allowed + pace,
        )
        lanes, _ = jax.lax.while_loop(
            lambda own: ((own[1] > 0) & ~own[0].failed).any(), attempt, (lanes, step.lengths)
        )
        return lanes, seen, states

    seen = jnp.zeros((_BLOCK, gain.shape[1], *lanes.state.shape[1:]))
    return jax.lax.fori_loop(
        0, count, sample, (lanes, seen, jnp.zeros((_BLOCK, *lanes.size.shape)))
    )


def _with_tangents(
    function: Callable[..., Any], state: Array, values: Sequence[Array], seeds: np.ndarray
) -> Array:
    """`function(state, values)`, in the state's layout: the value, and then its derivatives."""
    point = list(state[:, 0]), values
    if state.shape[1] == 1:
        return jnp.stack(function(*point))[:, None]
    moves = [jnp.broadcast_to(seed[:, None], state[0, 1:].shape) for seed in seeds]
    along = jax.vmap(lambda *own: jax.jvp(function, point, own), out_axes=(None, 0))
    results, tangents = along(list(state[:, 1:]), moves)
    return jnp.concatenate([jnp.stack(results)[:, None], jnp.stack(tangents)], axis=1)


def _excess(
    state: Array, error: Array, sizes: Array, values: Array, rtol: Array, floor: Array
) -> Array:
    """A step's error over what it may be. A sensitivity counts for a doubling of its unknown."""
    width = state.shape[1]
    units = jnp.concatenate([jnp.full_like(sizes[:1], _LOOSER), sizes, abs(values)])[:width]
    reach = jnp.maximum(sizes[:, None], abs(state) * units * (np.arange(width) > 0)[:, None])
    ratios = error * units / (_LOOSER * (rtol * reach + floor[:, None]))
    return jnp.where(jnp.isfinite(state + ratios), ratios, jnp.inf).max(axis=(0, 1))


def _step(
    method: str, change: Callable[..., Array], state: Array, parameters: int
) -> tuple[Array, Array]:
    """The state after one step, and its error. `change` is the rate times the step's length."""
    if method == "stiff":
        return _extrapolated(change, state, parameters)

    def flat(fraction: Array, y: Array) -> Array:
        return change(fraction, y.reshape(state.shape)).ravel()

    ends = jnp.zeros(()), jnp.ones(())
    new, error = explicit_step(_TABLEAUS[method], flat, *ends, state.ravel(), estimate=True)
    return new.reshape(state.shape), error.reshape(state.shape)


def _extrapolated(
    change: Callable[..., Array], state: Array, parameters: int
) -> tuple[Array, Array]:
    """Linearly implicit Euler in 1, 2, … parts, extrapolated to infinitely many.

    It keeps its order with an inexact Jacobian, so the state's serves the sensitivities too.
    """
    size, counts = len(state), np.arange(1, ORDERS["stiff"] + 1)
    unit = jnp.broadcast_to(np.eye(size)[..., None], (size, size, state.shape[2]))
    probes = jnp.concatenate([state[:, :1], unit], axis=1)
    jacobian = jnp.moveaxis(change(0.0, probes, np.zeros((parameters, size)))[:, 1:], -1, 0)
    best, lower = (np.linalg.inv(np.vander(1 / own))[-1] for own in (counts, counts[1:]))

    def row(total: Array, own: tuple[Array, Array]) -> tuple[Array, None]:
        parts, weights = own
        inverse = jnp.moveaxis(jnp.linalg.inv(parts * np.eye(size) - jacobian), 0, -1)

        def part(index: Array, moved: Array) -> Array:
            return moved + (inverse[:, :, None] * change((index + 1) / parts, state + moved)).sum(1)

        moved = jax.lax.fori_loop(0, parts, part, jnp.zeros_like(state))
        return total + weights[:, None, None, None] * moved, None

    weights = np.column_stack([best, best - np.r_[0.0, lower]])
    (moved, error), _ = jax.lax.scan(row, jnp.zeros((2, *state.shape)), (counts, weights))
    return state + moved, abs(error)
