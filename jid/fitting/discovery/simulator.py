"""One compiled program that runs any `Candidate`: its terms are data, and so need no compiling.

Each factor has a slot in one vector, which holds 1, the states, their signs and the forcings. A
term adds its coefficient times three slots to one rate. So does each link of a chain of
derivatives, or of lags.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.fitting.discovery.candidate import HIGHEST_DEGREE, Candidate, Factor
from jid.fitting.discovery.excerpt import Excerpt
from jid.integrate.forcing import polynomial
from jid.integrate.methods import CLASSICAL, explicit_step
from jid.runtime.vector.admission import admit

# The program's arrays have room for so many terms and runs, or a multiple, so that it seldom
# compiles again.
_TERMS, _RUNS = 192, 256

_entry = functools.partial(
    jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False
)


def simulated(
    excerpt: Excerpt,
    candidate: Candidate,
    cuts: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    substeps: int,
) -> np.ndarray:
    """`(lanes, samples, outputs)`. Each lane has its values, and a start for each cut."""
    outputs, table = len(excerpt.outputs), _table(excerpt, candidate)
    spare, room = -len(table) % _TERMS, _RUNS
    coefficients = np.ones((len(values), len(table) + spare))
    coefficients[:, : values.shape[1]] = values
    # A sign turns over the change in speed that its friction makes in half a step.
    widths = np.full((len(values), 2 * outputs), np.finfo(float).tiny)
    for place, (_, factors) in enumerate(candidate.terms):
        for level, variable, _ in (factor for factor in factors if factor.sign):
            change = abs(values[:, place]) * excerpt.lengths.max() / substeps
            widths[:, level * outputs + variable] += change / 2
    restarts = np.full(len(excerpt.times), -1)
    restarts[cuts] = np.arange(len(cuts))
    while room < len(cuts):
        room *= 4
    shared = [np.array([len(table), substeps]), np.pad(table, ((0, spare), (0, 0)))]
    shared += [excerpt.lengths, excerpt.forcings(candidate), restarts]
    by_lane = [coefficients, widths, np.pad(starts, ((0, 0), (0, room - len(cuts)), (0, 0)))]
    kinds = [(a.shape, a.dtype) for a in shared] + [(a.shape[1:], a.dtype) for a in by_lane]
    (found,) = _program(candidate.discrete, tuple(kinds))(len(values), *shared, *by_lane)
    return found if len(excerpt.sampled) == len(excerpt.times) else found[:, excerpt.sampled]


def _table(excerpt: Excerpt, candidate: Candidate) -> np.ndarray:
    """A row for each term, and then for each link: its slots, and the rate that it adds to."""
    outputs, rows = len(excerpt.outputs), _slots(excerpt, candidate)
    for row, (output, _) in zip(rows, candidate.terms, strict=True):
        level = 0 if candidate.discrete else candidate.orders[output] - 1
        row.append(level * outputs + output)
    for output, order in enumerate(candidate.orders):
        for lower in range(output, (order - 1) * outputs, outputs):
            if candidate.discrete:
                rows.append([1 + lower, 0, 0, lower + outputs])
            else:
                rows.append([1 + lower + outputs, 0, 0, lower])
    return np.array(rows)


def terms_along(excerpt: Excerpt, candidate: Candidate) -> np.ndarray:
    """`(nodes, terms)`: each term's value along the smoothed samples."""
    states, forcings = excerpt.states, excerpt.forcings(candidate)
    signs = (
        np.sign(states[:, : 2 * len(excerpt.outputs)]) if not candidate.discrete else states[:, :0]
    )
    vector = np.vstack([np.ones(len(states)), states.T, signs.T, [1, 4, 1] @ forcings.T / 6])
    return np.asarray(vector[_slots(excerpt, candidate)].prod(axis=1).T)


def _slots(excerpt: Excerpt, candidate: Candidate) -> list[list[int]]:
    outputs, states = len(excerpt.outputs), excerpt.states.shape[1]
    signs = 0 if candidate.discrete else 2 * outputs

    def slot(factor: Factor) -> int:
        level, variable, sign = factor
        if variable < outputs:
            return 1 + sign * states + level * outputs + variable
        return 1 + states + signs + (variable - outputs) * excerpt.input_levels + level

    return [
        [*map(slot, factors), *[0] * (HIGHEST_DEGREE - len(factors))]
        for _, factors in candidate.terms
    ]


@functools.lru_cache(maxsize=32)
def _program(
    discrete: bool, kinds: tuple[tuple[tuple[int, ...], np.dtype], ...]
) -> Callable[..., list[np.ndarray]]:
    """`_run` for any number of lanes, as vector code unless that is turned off."""
    run, batched = functools.partial(_run, discrete), [False] * 5 + [True] * 3
    closed = jax.make_jaxpr(run)(*(jax.ShapeDtypeStruct(*kind) for kind in kinds))
    if kernel := admit(closed, batched).kernel:
        return kernel
    by_lane = jax.jit(run)

    def by_xla(_: int, *arguments: np.ndarray) -> list[np.ndarray]:
        lanes = zip(*arguments[5:], strict=True)
        return [np.stack([by_lane(*arguments[:5], *lane) for lane in lanes])]

    return by_xla


def _run(
    discrete: bool,
    counts: Array,
    table: Array,
    lengths: Array,
    forcings: Array,
    restarts: Array,
    coefficients: Array,
    widths: Array,
    starts: Array,
) -> Array:
    terms, substeps = counts

    def sums(state: Array, forcing: Array) -> Array:
        signs = [] if discrete else [jnp.clip(state[: len(widths)] / widths, -1.0, 1.0)]
        vector = jnp.concatenate([jnp.ones(1), state, *signs, forcing])

        def add(place: Array, totals: Array) -> Array:
            (*slots, rate), term = _entry(table, place), _entry(coefficients, place)
            for slot in slots:
                term *= _entry(vector, slot)
            return jax.lax.dynamic_update_index_in_dim(
                totals, _entry(totals, rate) + term, rate, 0, allow_negative_indices=False
            )

        return jnp.asarray(jax.lax.fori_loop(0, terms, add, jnp.zeros_like(state)))

    def step(state: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        length, (first, middle, last), restart = row
        state = jnp.where(restart >= 0, _entry(starts, restart.clip(min=0)), state)
        parabola = first, 4 * middle - 3 * first - last, 2 * (first + last) - 4 * middle

        def velocity(fraction: Array, state: Array) -> Array:
            return length * sums(state, polynomial(jnp.stack(parabola), 0.0, fraction))

        def substep(place: Array, state: Array) -> Array:
            return explicit_step(CLASSICAL, velocity, place / substeps, 1 / substeps, state)[0]

        after = sums(state, first) if discrete else jax.lax.fori_loop(0, substeps, substep, state)
        return after, state[: len(widths) // 2]

    return jax.lax.scan(step, jnp.zeros(starts.shape[1]), (lengths, forcings, restarts))[1]
