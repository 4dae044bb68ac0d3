"""Many short runs side by side, with their sensitivities, stepping onto every sample.

Each lane has its own start, parameters, samples and step lengths. The compiled program takes a
fixed block of samples and any number of lanes, so records of any length share it.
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

from jid.formula.dynamics import Dynamics, Forcings
from jid.integrate.crossing import Switches
from jid.integrate.forcing import PiecewiseCubic
from jid.integrate.methods import explicit_step
from jid.runtime.arrays import EPS, golden_fractions
from jid.runtime.vector.admission import admit

LANES, _BLOCK = 16, 32
# Lanes go through the program this many at a time, which keeps their results in the cache.
_AT_ONCE = 2_048
# Each method's order of convergence, as its error estimate shows it.
ORDERS = {"explicit": 5, "accurate": 8, "stiff": 6}
_TABLEAUS = {"explicit": diffrax.Tsit5.tableau, "accurate": diffrax.Dopri8.tableau}
# Sensitivities may be this many times less accurate than the state.
_LOOSER = 100.0
# Once a lane has stuck to a switch on its state, as by dry friction, such switches turn within this
# many tolerances, so that the steps resolve the turn. Until then they are found to this many.
_BLUR, _SHARP = 300.0, 1e-3
# Beside a relative tolerance, the `floor` is this share of what a state's usual size would allow.
FLOOR = 1e-3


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


class _Lane(NamedTuple):
    state: Any
    length: Any
    size: Any
    error: Any
    taken: Any
    allowed: Any
    failed: Any
    stuck: Any


def march(
    dynamics: Dynamics,
    steps: Steps,
    runs: np.ndarray,
    starts: np.ndarray,
    values: np.ndarray,
    control: Control,
    *,
    sensitive: bool = True,
    nudging: np.ndarray | None = None,
) -> Marched:
    """A lane for each of `runs`, which index the `steps`.

    `nudging`, of shape `(lanes, states, sensors)`, draws the state to the samples at that rate.
    """
    (count, size), samples = starts.shape, steps.times.shape[1]
    sensors, width = steps.observed.shape[2], 1 + sensitive * (size + values.shape[1])
    block = min(_BLOCK, samples) if count > _AT_ONCE else _BLOCK
    found = Marched(
        np.empty((count, samples, sensors, width)),
        np.empty((count, size, width)),
        np.empty((count, size)),
        np.empty(count),
        np.empty((count, samples, size)),
    )
    leaves, structure = jax.tree.flatten(dynamics)
    code = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
    limits = np.concatenate([[control.rtol, control.pace, control.substeps], control.floor])
    shared = [limits, *(np.asarray(leaf) for leaf in leaves if eqx.is_array(leaf))]
    nudging = np.zeros((count, size, sensors)) if nudging is None else nudging
    for first in range(0, count, _AT_ONCE):
        own = slice(first, first + _AT_ONCE)
        zeros, sizes = np.zeros(len(starts[own])), abs(starts[own])
        state = np.tile(np.eye(size, width, 1), (len(zeros), 1, 1))
        state[..., 0] = starts[own]
        here = _Lane(
            state,
            zeros + np.inf,
            sizes,
            0 * sizes,
            zeros,
            zeros + control.spare,
            zeros > 0,
            zeros > 0,
        )
        program = None
        for start in range(0, samples, block):
            left = samples - start
            lanes = [*here, values[own], nudging[own], *_rows(steps, runs[own], start, block)]
            if program is None:
                kinds = [(a.shape, a.dtype) for a in shared] + [
                    (a.shape[1:], a.dtype) for a in lanes
                ]
                program = _program(code, structure, control.method, len(shared), tuple(kinds))
            *carried, seen, states = program(len(zeros), *shared, *lanes)
            here = _Lane(*carried)
            found.sensors[own, start : start + block] = seen[:, :left]
            found.states[own, start : start + block] = states[:, :left]
        found.end[own] = np.where(here.failed[:, None, None], np.nan, here.state)
        found.error[own], found.effort[own] = here.error, here.taken / here.allowed
    return found


def _rows(steps: Steps, runs: np.ndarray, start: int, count: int) -> Steps:
    """Past the last sample, they have no length."""
    rows, last = np.arange(start, start + count), steps.times.shape[1] - 1
    found = Steps(*(part[runs[:, None], np.minimum(rows, last)] for part in steps))
    return found._replace(lengths=found.lengths * (rows <= last))


@functools.lru_cache(maxsize=128)
def _program(
    code: Any, structure: Any, method: str, shared: int, kinds: Any
) -> Callable[..., list[np.ndarray]]:
    """`_block` for a batch: as vector code, or by XLA if the user's functions have none.

    The dynamics are the leaves in `code`, with the `shared` arguments in place of each None.
    """

    def flat(*arguments: Array) -> list[Array]:
        limits, arrays = arguments[0], iter(arguments[1:shared])
        *lane, values, gain, times, lengths, forcings, observed = arguments[shared:]
        dynamics = structure.unflatten(next(arrays) if own is None else own for own in code)
        steps = Steps(times, lengths, forcings, observed)
        return jax.tree.leaves(_block(dynamics, method, limits, _Lane(*lane), values, gain, steps))

    closed = jax.make_jaxpr(flat)(*(jax.ShapeDtypeStruct(*kind) for kind in kinds))
    if kernel := admit(closed, [place >= shared for place in range(len(kinds))]).kernel:
        return kernel
    batched = jax.jit(jax.vmap(flat, (None,) * shared + (0,) * (len(kinds) - shared)))

    def by_xla(count: int, *arguments: np.ndarray) -> list[np.ndarray]:
        rows = np.minimum(np.arange(max(2 * LANES, 1 << (count - 1).bit_length())), count - 1)
        lanes = [part[rows] for part in arguments[shared:]]
        return [np.asarray(part)[:count] for part in batched(*arguments[:shared], *lanes)]

    return by_xla


def _block(
    dynamics: Dynamics,
    method: str,
    limits: Array,
    lane: _Lane,
    values: Array,
    gain: Array,
    steps: Steps,
) -> tuple[_Lane, tuple[Array, Array]]:
    """One lane through a block of samples, with its sensors and its state at each."""
    rtol, pace, substeps, floor = limits[0], limits[1], limits[2], limits[3:]
    size, width = lane.state.shape
    seeds = np.eye(size + len(values))[size:, : width - 1]
    shares = 1 + golden_fractions(np.arange(1, size + 1))

    def tolerances(lane: _Lane) -> Array:
        return shares * (rtol * lane.size + floor * jnp.where(rtol > 0, 1 / FLOOR, 1.0))

    def forcings_in(step: Steps) -> Forcings:
        pieces = (PiecewiseCubic(step.times[None], cubic[None]) for cubic in step.forcings)
        return dict(zip(dynamics.forcings, pieces, strict=True))

    # The stages share one trace.
    @functools.partial(jax.jit, static_argnums=0)
    def extended(name: str, step: Steps, lane: _Lane, t: Array, state: Array, seeds: Any) -> Array:
        blur = [*(_BLUR * lane.stuck * tolerances(lane)), jnp.zeros(())]

        def function(y: Any, own: Any) -> Any:
            return getattr(dynamics.with_values(own, blur), name)(t, y, forcings_in(step))

        return _with_tangents(function, state, list(values), seeds)

    first = forcings_in(Steps(*(part[0] for part in steps)))
    field = dynamics.with_values(list(values))
    jumps = bool(jax.eval_shape(lambda: field.levels(steps.times[0], list(lane.size), first)))

    def sample(lane: _Lane, step: Steps) -> tuple[_Lane, tuple[Array, Array]]:
        def attempt(carry: tuple[_Lane, Array]) -> tuple[_Lane, Array]:
            here, left = carry
            wanted = jnp.minimum(here.length, step.lengths / substeps * (1 + 1e-9))
            # Two even steps are better than a long one and a sliver.
            length = jnp.where(left <= wanted, left, jnp.minimum(wanted, left / 2))

            def velocity(t: Array, state: Array, seeds: Any = seeds) -> Array:
                return extended("rates", step, here, t, state, seeds)

            def levels(t: Array, state: Array) -> Array:
                return extended("levels", step, here, t, state, seeds)

            t, stuck = step.times + (step.lengths - left), here.stuck
            if jumps:
                rates, sharp = velocity(t, here.state), _SHARP * tolerances(here)
                switches = Switches.at(levels, t, here.state, rates, step.lengths, sharp, stuck)
                length = jnp.minimum(length, switches.room)
            state, error = _step(method, velocity, t, length, here.state, len(values))
            if jumps:
                # Rounded as the next step's start will be, so that no zero is passed twice.
                lapse, hops = step.times + (step.lengths - (left - length)) - t, switches.hop > 0
                hopped, sticks = switches.hopped(levels, velocity, t, lapse, here.state, rates)
                overrun = switches.overrun(levels(t + lapse, state[:, :1])[:, 0], length)
                state, stuck = jnp.where(hops, hopped, state), stuck | sticks
                error = jnp.where(hops, 0.0, jnp.where(overrun, jnp.inf, error))
            sizes = jnp.maximum(here.size, abs(state[:, 0]))
            excess = _excess(state, error, sizes, values, rtol, floor)
            accepted = excess <= 1
            factor = jnp.clip(0.85 * excess ** (-1 / ORDERS[method]), 0.1, 5.0)
            return _Lane(
                jnp.where(accepted, state, here.state),
                jnp.where(factor == 5.0, jnp.maximum(5 * length, here.length), factor * length),
                jnp.where(accepted, sizes, here.size),
                here.error + jnp.where(accepted, error[:, 0], 0.0),
                here.taken + 1,
                here.allowed,
                (here.taken >= here.allowed) | (~accepted & (length < 64 * EPS * step.lengths)),
                stuck,
            ), left - accepted * length

        sensors = extended("observe", step, lane, step.times, lane.state, seeds)
        seen = jnp.where(lane.failed, jnp.nan, sensors), lane.state[:, 0]
        misses = jnp.where(np.arange(width) == 0, step.observed[:, None], 0.0) - sensors
        drawn = (gain > 0) & ~jnp.isnan(step.observed)
        # The share of the miss that is made up rises to one with the span to the next sample.
        moves = (1 - 1 / (1 + gain * step.lengths * (1 + gain * step.lengths / 2)))[
            ..., None
        ] * misses
        lane = lane._replace(
            state=lane.state + jnp.where(drawn[..., None], moves, 0.0).sum(axis=1),
            allowed=lane.allowed + pace * ((step.lengths > 0) & ~lane.failed),
        )
        carry = lane, step.lengths
        return jax.lax.while_loop(lambda c: (c[1] > 0) & ~c[0].failed, attempt, carry)[0], seen

    return jax.lax.scan(sample, lane, steps)


def _with_tangents(
    function: Callable[..., Any], state: Array, values: Sequence[Array], seeds: Array
) -> Array:
    """`function(state, values)`, in the state's layout: the value, and then its derivatives."""
    point = list(state[:, 0]), values
    if state.shape[1] == 1:
        return jnp.stack(function(*point))[:, None]
    along = jax.vmap(lambda *own: jax.jvp(function, point, own), out_axes=(None, 0))
    results, tangents = along(list(state[:, 1:]), list(seeds))
    return jnp.concatenate([jnp.stack(results)[:, None], jnp.stack(tangents)], axis=1)


def _excess(
    state: Array, error: Array, sizes: Array, values: Array, rtol: Array, floor: Array
) -> Array:
    """A step's error over what it may be. A sensitivity counts for a doubling of its unknown."""
    width = state.shape[1]
    units = jnp.concatenate([jnp.full(1, _LOOSER), sizes, abs(values)])[:width]
    reach = jnp.maximum(sizes[:, None], abs(state) * units * (np.arange(width) > 0))
    ratios = error * units / (_LOOSER * (rtol * reach + floor[:, None]))
    return jnp.where(jnp.isfinite(state + ratios), ratios, jnp.inf).max()


def _step(
    method: str, velocity: Callable[..., Array], t: Array, length: Array, state: Array, count: int
) -> tuple[Array, Array]:
    """The state after one step, and its error. There are `count` parameters."""
    if method == "stiff":
        return _extrapolated(velocity, t, length, state, count)
    if method == "explicit":
        return explicit_step(_TABLEAUS[method], velocity, t, length, state, True, unrolled=True)

    def flat(t: Array, y: Array) -> Array:
        return velocity(t, y.reshape(state.shape)).ravel()

    new, error = explicit_step(_TABLEAUS[method], flat, t, length, state.ravel(), estimate=True)
    return new.reshape(state.shape), error.reshape(state.shape)


def _extrapolated(
    velocity: Callable[..., Array], t: Array, length: Array, state: Array, count: int
) -> tuple[Array, Array]:
    """Linearly implicit Euler in 1, 2, … parts, extrapolated to infinitely many.

    It keeps its order with an inexact Jacobian, so the state's serves the sensitivities too.
    """
    size, counts = len(state), np.arange(1, ORDERS["stiff"] + 1)
    probes = jnp.concatenate([state[:, :1], np.eye(size)], axis=1)
    jacobian = velocity(t, probes, np.zeros((count, size)))[:, 1:]
    best, lower = (np.linalg.inv(np.vander(1 / own))[-1] for own in (counts, counts[1:]))

    def row(total: Array, own: tuple[Any, Any]) -> tuple[Array, None]:
        parts, weights = own
        inverse = length * jnp.linalg.inv(parts * np.eye(size) - length * jacobian)

        def part(index: Array, moved: Array) -> Array:
            return moved + inverse @ velocity(t + length * (index + 1) / parts, state + moved)

        moved = jax.lax.fori_loop(0, parts, part, jnp.zeros_like(state))
        return total + weights[:, None, None] * moved, None

    weights = np.column_stack([best, best - np.r_[0.0, lower]])
    (moved, error), _ = jax.lax.scan(row, jnp.zeros((2, *state.shape)), (counts, weights))
    return state + moved, abs(error)
