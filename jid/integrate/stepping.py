"""Many short runs side by side, with their sensitivities, stepping onto every sample.

Each lane has its own start, parameters, samples and step lengths. The compiled program takes a
fixed block of samples and any number of lanes, so records of any length share it.

Under the stiff method, a run takes a lane for each of its derivatives. Those lanes take the same
steps, so none waits for another, and a derivative that nobody wants costs nothing.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from jaxtyping import Float

from jid.formula.dynamics import Dynamics
from jid.integrate.adaptive import Position
from jid.integrate.lane import FLOOR as FLOOR
from jid.integrate.lane import Budget, Lane, LaneStepper, Sample
from jid.runtime.traces import without_collecting
from jid.runtime.vector.admission import admit

LANES, _BLOCK, _STIFF_BLOCK = 16, 32, 16
# Lanes go through the program this many at a time, which keeps their results in the cache.
_AT_ONCE = 2_048


class Steps(NamedTuple):
    """For each run and sample: the time, the span to the next, the forcings and what was seen.

    A run that is short is padded with spans of no length, in which nothing was seen. Any cues
    follow the forcings, as constants.
    """

    times: Float[np.ndarray, "runs samples"]
    lengths: Float[np.ndarray, "runs samples"]
    forcings: Float[np.ndarray, "runs samples forcings 4"]
    observed: Float[np.ndarray, "runs samples sensors"]


class Control(NamedTuple):
    """A step may err by `rtol` of a state's largest size so far, plus that state's `floor`.

    A lane fails once it has taken `spare` steps more than `pace` for each sample. It takes at
    least `substeps` for each. The errors of sensitivities count `strictness` times as much.
    """

    rtol: float
    floor: np.ndarray
    method: str = "explicit"
    spare: float = 5_000.0
    pace: float = 100.0
    substeps: int = 1
    strictness: float = 0.01


class Marched(NamedTuple):
    """Each lane's sensors at every sample, NaN after a failure, and its last state.

    Their last axis holds the value, then its derivatives by the start and by the parameters.
    The `effort` is the share of steps used, and the `work` counts steps times the numbers in each.
    """

    sensors: np.ndarray
    end: np.ndarray
    effort: np.ndarray
    states: np.ndarray
    work: float = 0.0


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
    wanted: np.ndarray | None = None,
) -> Marched:
    """A lane for each of `runs`, which index the `steps`.

    `nudging`, of shape `(lanes, states, sensors)`, draws the state to the samples at that rate.
    `wanted` lists for each lane the starts and parameters to differentiate by; −1 gives zeros.
    """
    (count, size), slots = starts.shape, starts.shape[1] + values.shape[1]
    if nudging is None or not nudging.size:
        nudging = np.zeros((count, size, steps.observed.shape[2] * dynamics.measured.any()))
    if control.method != "stiff" or not sensitive:
        lanes = runs, starts, values, nudging, starts[:, :0]
        found = _marched(dynamics, steps, *lanes, control, 1 + slots * sensitive)
        if wanted is None or not sensitive:
            return found
        kept = np.pad(wanted + 1, ((0, 0), (1, 0)))[:, None]
        used = np.pad(wanted >= 0, ((0, 0), (1, 0)), constant_values=True)[:, None]
        sensors = np.where(used[:, None], np.take_along_axis(found.sensors, kept[:, None], 3), 0.0)
        end = np.where(used, np.take_along_axis(found.end, kept, 2), 0.0)
        return found._replace(sensors=sensors, end=end)

    wanted = np.tile(np.arange(slots), (count, 1)) if wanted is None else wanted
    # A run of which nothing is wanted still needs a lane.
    wanted = np.pad(wanted, ((0, 0), (1, 0)), constant_values=-1)
    needed = wanted >= 0
    needed[:, 0] = ~needed.any(axis=1)
    owners, columns = np.nonzero(needed)
    directions = 1.0 * (wanted[owners, columns, None] == np.arange(slots))
    lanes = runs[owners], starts[owners], values[owners], nudging[owners], directions
    found = _marched(dynamics, steps, *lanes, control, 2)
    firsts = np.searchsorted(owners, np.arange(count))

    def gathered(pairs: np.ndarray) -> np.ndarray:
        whole = np.zeros((count, wanted.shape[1], *pairs.shape[1:-1]))
        whole[owners, columns] = pairs[..., 1]
        whole[:, 0] = pairs[firsts, ..., 0]
        return np.moveaxis(whole, 1, -1)

    effort, states = np.maximum.reduceat(found.effort, firsts), found.states[firsts]
    return Marched(gathered(found.sensors), gathered(found.end), effort, states, found.work)


def _marched(
    dynamics: Dynamics,
    steps: Steps,
    runs: np.ndarray,
    starts: np.ndarray,
    values: np.ndarray,
    nudging: np.ndarray,
    directions: np.ndarray,
    control: Control,
    width: int,
) -> Marched:
    (count, size), samples = starts.shape, steps.times.shape[1]
    sensors = steps.observed.shape[2] + len(dynamics.deviations)
    block = min(_BLOCK, samples) if count > _AT_ONCE else _BLOCK
    block, work = _STIFF_BLOCK if control.method == "stiff" else block, 0.0
    found = Marched(
        np.empty((count, samples, sensors, width)),
        np.empty((count, size, width)),
        np.empty(count),
        np.empty((count, samples, size)),
    )
    leaves, structure = jax.tree.flatten(dynamics)
    code = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
    limits = np.r_[control.rtol, control.pace, control.substeps, control.strictness, control.floor]
    shared = [limits, *(np.asarray(leaf) for leaf in leaves if eqx.is_array(leaf))]
    for first in range(0, count, _AT_ONCE):
        lanes = slice(first, first + _AT_ONCE)
        carried, program = _at_start(starts[lanes], width, control.spare), None
        if directions.size:
            carried[1][..., 1] = directions[lanes, :size]
        for start in range(0, samples, block):
            samples_ahead = _rows(steps, runs[lanes], start, block, len(dynamics.forcings))
            rows = [*carried, values[lanes], nudging[lanes], directions[lanes], *samples_ahead]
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
        work += float(attempts.sum()) * size * width
    return found._replace(work=work)


def _at_start(starts: np.ndarray, width: int, spare: float) -> list[np.ndarray]:
    """The leaves of each lane's `Position`, in the order of its fields."""
    (count, size), zeros = starts.shape, np.zeros(len(starts))
    y = np.tile(np.eye(size, width, 1), (count, 1, 1))
    y[..., 0] = starts
    none, never = zeros.astype(int), zeros.astype(bool)
    return [zeros, y, zeros + np.inf, abs(starts), none, none, never, zeros + spare, never]


def _rows(steps: Steps, runs: np.ndarray, start: int, count: int, forcings: int) -> Steps:
    """Past the last sample they have no length, and the cues after the `forcings` say so."""
    rows, last = np.arange(start, start + count), steps.times.shape[1] - 1
    found = Steps(*(part[runs[:, None], np.minimum(rows, last)] for part in steps))
    found.forcings[:, last + 1 - start :, forcings : forcings + 2] = 0.0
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
    """`LaneStepper.through` for a batch: as vector code, or else by XLA.

    The dynamics are the leaves in `code`, with the `shared` arguments in place of each None.
    """

    def flat(*arguments: Array) -> list[Array]:
        limits, arrays = arguments[0], iter(arguments[1:shared])
        *lane, allowed, stuck, values, gain, direction = arguments[shared:-4]
        dynamics = structure.unflatten(next(arrays) if leaf is None else leaf for leaf in code)
        rtol, pace, substeps, strictness = limits[:4]
        stepper = LaneStepper(
            dynamics, method, values, gain, direction, rtol, pace, substeps, strictness, limits[4:]
        )
        start: Lane = Position._make([*lane, Budget(allowed, stuck)])
        return jax.tree.leaves(stepper.through(start, Sample(*arguments[-4:])))

    closed = jax.make_jaxpr(flat)(*(jax.ShapeDtypeStruct(*kind) for kind in kinds))
    if kernel := admit(closed, [place >= shared for place in range(len(kinds))]).kernel:
        return kernel
    batched = jax.jit(jax.vmap(flat, (None,) * shared + (0,) * (len(kinds) - shared)))

    def by_xla(count: int, *arguments: np.ndarray) -> list[np.ndarray]:
        rows = np.minimum(np.arange(max(2 * LANES, 1 << (count - 1).bit_length())), count - 1)
        lanes = [part[rows] for part in arguments[shared:]]
        return [np.asarray(part)[:count] for part in batched(*arguments[:shared], *lanes)]

    return by_xla
