"""Many short runs side by side, with their sensitivities, stepping onto every sample.

Each lane has its own start, parameters, samples and step lengths. The compiled program takes a
fixed block of samples and any number of lanes, so records of any length share it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from jaxtyping import Bool, Float

from jid.formula.dynamics import Dynamics, Forcings
from jid.integrate.adaptive import Allowance, Position, in_stretches, judged, next_stop
from jid.integrate.crossing import Thresholds
from jid.integrate.forcing import polynomial
from jid.integrate.methods import explicit_step, stiff_step, with_columns
from jid.runtime.arrays import EPS, golden_fractions
from jid.runtime.caching import jit
from jid.runtime.traces import without_collecting
from jid.runtime.vector.admission import admit

LANES, _BLOCK = 16, 32
# Lanes go through the program this many at a time, which keeps their results in the cache.
_AT_ONCE = 2_048
# Each method's order of convergence, as its error estimate shows it.
_ORDERS = {"explicit": 5, "accurate": 8, "stiff": 6}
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

    times: Float[np.ndarray, "runs samples"]
    lengths: Float[np.ndarray, "runs samples"]
    forcings: Float[np.ndarray, "runs samples forcings 4"]
    observed: Float[np.ndarray, "runs samples sensors"]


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
    The `effort` is the share of steps used.
    """

    sensors: np.ndarray
    end: np.ndarray
    effort: np.ndarray
    states: np.ndarray


class _Budget(NamedTuple):
    """How many steps a lane may take so far, and whether it has stuck to a switch."""

    allowed: Float[Array, ""]
    stuck: Bool[Array, ""]


# Its time counts from the latest sample.
_Lane = Position[_Budget]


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
    sensors = steps.observed.shape[2]
    width = 1 + size + values.shape[1] if sensitive else 1
    block = min(_BLOCK, samples) if count > _AT_ONCE else _BLOCK
    found = Marched(
        np.empty((count, samples, sensors, width)),
        np.empty((count, size, width)),
        np.empty(count),
        np.empty((count, samples, size)),
    )
    leaves, structure = jax.tree.flatten(dynamics)
    code = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
    limits = np.concatenate([[control.rtol, control.pace, control.substeps], control.floor])
    shared = [limits, *(np.asarray(leaf) for leaf in leaves if eqx.is_array(leaf))]
    nudging = np.zeros((count, size, sensors)) if nudging is None else nudging
    for first in range(0, count, _AT_ONCE):
        lanes = slice(first, first + _AT_ONCE)
        carried, program = _at_start(starts[lanes], width, control.spare), None
        for start in range(0, samples, block):
            samples_ahead = _rows(steps, runs[lanes], start, block)
            rows = [*carried, values[lanes], nudging[lanes], *samples_ahead]
            if program is None:
                kinds = [(a.shape, a.dtype) for a in shared]
                kinds += [(a.shape[1:], a.dtype) for a in rows]
                program = _program(code, structure, control.method, len(shared), tuple(kinds))
            *carried, seen, states = program(len(carried[0]), *shared, *rows)
            found.sensors[lanes, start : start + block] = seen[:, : samples - start]
            found.states[lanes, start : start + block] = states[:, : samples - start]
        _, y, _, _, attempts, _, failed, allowed, _ = carried
        found.end[lanes] = np.where(failed[:, None, None], np.nan, y)
        found.effort[lanes] = attempts / allowed
    return found


def _at_start(starts: np.ndarray, width: int, spare: float) -> list[np.ndarray]:
    """The leaves of each lane's `Position`, in the order of its fields."""
    (count, size), zeros = starts.shape, np.zeros(len(starts))
    y = np.tile(np.eye(size, width, 1), (count, 1, 1))
    y[..., 0] = starts
    none, never = zeros.astype(int), zeros.astype(bool)
    return [zeros, y, zeros + np.inf, abs(starts), none, none, never, zeros + spare, never]


def _rows(steps: Steps, runs: np.ndarray, start: int, count: int) -> Steps:
    """Past the last sample, they have no length."""
    rows, last = np.arange(start, start + count), steps.times.shape[1] - 1
    found = Steps(*(part[runs[:, None], np.minimum(rows, last)] for part in steps))
    return found._replace(lengths=np.where(rows <= last, found.lengths, 0.0))


@functools.lru_cache(maxsize=128)
@without_collecting()
def _program(
    code: tuple[object, ...],
    structure: PyTreeDef,
    method: str,
    shared: int,
    kinds: tuple[tuple[tuple[int, ...], np.dtype], ...],
) -> Callable[..., list[np.ndarray]]:
    """`_Stepper.through` for a batch: as vector code, or by XLA if the user's functions have none.

    The dynamics are the leaves in `code`, with the `shared` arguments in place of each None.
    """

    def flat(*arguments: Array) -> list[Array]:
        limits, arrays = arguments[0], iter(arguments[1:shared])
        *lane, allowed, stuck, values, gain, times, lengths, forcings, observed = arguments[shared:]
        dynamics = structure.unflatten(next(arrays) if leaf is None else leaf for leaf in code)
        stepper = _Stepper(
            dynamics, method, values, gain, limits[0], limits[1], limits[2], limits[3:]
        )
        start: _Lane = Position._make([*lane, _Budget(allowed, stuck)])
        return jax.tree.leaves(stepper.through(start, _Sample(times, lengths, forcings, observed)))

    closed = jax.make_jaxpr(flat)(*(jax.ShapeDtypeStruct(*kind) for kind in kinds))
    if kernel := admit(closed, [place >= shared for place in range(len(kinds))]).kernel:
        return kernel
    batched = jax.jit(jax.vmap(flat, (None,) * shared + (0,) * (len(kinds) - shared)))

    def by_xla(count: int, *arguments: np.ndarray) -> list[np.ndarray]:
        rows = np.minimum(np.arange(max(2 * LANES, 1 << (count - 1).bit_length())), count - 1)
        lanes = [part[rows] for part in arguments[shared:]]
        return [np.asarray(part)[:count] for part in batched(*arguments[:shared], *lanes)]

    return by_xla


class _Sample(NamedTuple):
    """One of a lane's `Steps`, or a block of them."""

    time: Array
    length: Array
    forcings: Array
    observed: Array


class _Stepper(eqx.Module):
    """One lane's model and `Control`. The `gain` is the rate of its nudging."""

    dynamics: Dynamics
    method: str = eqx.field(static=True)
    values: Float[Array, " parameters"]
    gain: Float[Array, "states sensors"]
    rtol: Float[Array, ""]
    pace: Float[Array, ""]
    substeps: Float[Array, ""]
    floor: Float[Array, " states"]

    def through(self, start: _Lane, block: _Sample) -> tuple[_Lane, list[Array]]:
        """Through a block of samples, with the sensors and the state at each."""
        count = len(block.time)
        # A stretch leads up to a sample. The last leads past the block, and reads nothing new.
        ends = jnp.pad(block.length, 1)

        def attempt(_: Array, here: _Lane, left: _Sample, end: Array) -> tuple[_Lane, _Sample]:
            return self._attempt(here, left, end), left

        def arrive(k: Array, here: _Lane, _: _Sample) -> tuple[_Lane, _Sample, list[Array]]:
            rows = (jax.lax.dynamic_index_in_dim(part, k, keepdims=False) for part in block)
            sample = _Sample(*rows)._replace(length=ends[k + 1])
            here, seen = self._read(here, sample)
            return here, sample, seen

        first = start, _Sample(*(part[0] for part in block))
        last, _, seen = in_stretches(first, count + 1, ends.__getitem__, attempt, arrive, count + 1)
        return last, [part[:count] for part in seen]

    def _read(self, here: _Lane, sample: _Sample) -> tuple[_Lane, list[Array]]:
        """The lane as it leaves a sample, drawn towards it; and its sensors and state before."""
        sensors = _extended(self, "observe", sample, here, sample.time, here.y)
        is_value = np.arange(here.y.shape[1]) == 0
        misses = jnp.where(is_value, sample.observed[:, None], 0.0) - sensors
        # The share of the miss that is made up rises to one with the span to the next sample.
        rate, drawn = self.gain * sample.length, (self.gain > 0) & ~jnp.isnan(sample.observed)
        shares = 1 - 1 / (1 + rate * (1 + rate / 2))
        y = here.y + jnp.where(drawn[..., None], shares[..., None] * misses, 0.0).sum(axis=1)
        allowed = here.notes.allowed + jnp.where((sample.length > 0) & ~here.failed, self.pace, 0.0)
        after = here._replace(t=jnp.zeros(()), y=y, notes=_Budget(allowed, here.notes.stuck))
        return after, [jnp.where(here.failed, jnp.nan, sensors), here.y[:, 0]]

    def _attempt(self, here: _Lane, sample: _Sample, end: Array) -> _Lane:
        velocity, levels = (
            functools.partial(_extended, self, name, sample, here) for name in ("rates", "levels")
        )
        t, (allowed, stuck) = sample.time + here.t, here.notes
        stop = next_stop(here, end, sample.length / self.substeps * (1 + 1e-9))
        field, forcings = self.dynamics.with_values(list(self.values)), self.forcings_in(sample)
        jumps = bool(jax.eval_shape(lambda: field.levels(t, list(here.scale), forcings)))
        if jumps:
            rates, sharp = velocity(t, here.y), _SHARP * self.tolerances(here)
            nearby = Thresholds.at(levels, t, here.y, rates, sample.length, sharp, stuck)
            stop = jnp.minimum(stop, here.t + nearby.room)
        y, error = self._step(velocity, t, stop - here.t, here.y)
        if jumps:
            # Rounded as the next step's start will be, so that no zero is passed twice.
            lapse, hops = sample.time + stop - t, nearby.hop > 0
            hopped, sticks = nearby.hopped(levels, velocity, t, lapse, here.y, rates)
            overrun = nearby.overrun(levels(t + lapse, y[:, :1])[:, 0], stop - here.t)
            y, stuck = jnp.where(hops, hopped, y), stuck | sticks
            error = jnp.where(hops, 0.0, jnp.where(overrun, jnp.inf, error))
        scale = jnp.maximum(here.scale, abs(y[:, 0]))
        allowance = Allowance(_ORDERS[self.method], 64 * EPS * sample.length, allowed, forced=0)
        after, _ = judged(here, stop, y, scale, self._excess(y, error, scale), allowance)
        return after._replace(notes=_Budget(allowed, stuck))

    def _step(
        self, velocity: Callable[..., Array], t: Array, length: Array, y: Array
    ) -> tuple[Array, Array]:
        """The state after one step, and its error."""
        if self.method == "explicit":
            return explicit_step(diffrax.Tsit5.tableau, velocity, t, length, y, True, unrolled=True)
        if self.method == "accurate":
            return explicit_step(diffrax.Dopri8.tableau, velocity, t, length, y, True)
        probes = jnp.concatenate([y[:, :1], np.eye(len(y))], axis=1)
        return stiff_step(_ORDERS["stiff"], velocity(t, probes)[:, 1:], velocity, t, length, y)

    def _excess(self, y: Array, error: Array, scale: Array) -> Array:
        """The error over what it may be. A sensitivity counts for a doubling of its unknown."""
        width = y.shape[1]
        units = jnp.concatenate([jnp.full(1, _LOOSER), scale, abs(self.values)])[:width]
        reach = jnp.maximum(scale[:, None], abs(y) * units * (np.arange(width) > 0))
        ratios = error * units / (_LOOSER * (self.rtol * reach + self.floor[:, None]))
        return jnp.where(jnp.isfinite(y + ratios), ratios, jnp.inf).max()

    def tolerances(self, here: _Lane) -> Array:
        # Unequal shares, so that the terms of a difference such as x − y do not cancel.
        shares = 1 + golden_fractions(np.arange(1, len(here.y) + 1))
        floor = self.floor * jnp.where(self.rtol > 0, 1 / FLOOR, 1.0)
        return shares * (self.rtol * here.scale + floor)

    def forcings_in(self, sample: _Sample) -> Forcings:
        cubics = (functools.partial(polynomial, cubic, sample.time) for cubic in sample.forcings)
        return dict(zip(self.dynamics.forcings, cubics, strict=True))


@jit
def _extended(
    stepper: _Stepper, name: str, sample: _Sample, here: _Lane, t: Array, y: Array
) -> Array:
    """The dynamics' method of this `name`, with as many derivatives as `y` has columns for.

    Those are by the start, and then by the parameters. The stages of a step share this one trace.
    """
    blur = [*(_BLUR * here.notes.stuck * stepper.tolerances(here)), jnp.zeros(())]

    def function(state: list[Array], values: list[Array]) -> list[Array]:
        method = getattr(stepper.dynamics.with_values(values, blur), name)
        return method(t, state, stepper.forcings_in(sample))

    seeds = np.eye(len(stepper.values), y.shape[1] - 1, len(y))
    return with_columns(function, y, list(stepper.values), seeds)
