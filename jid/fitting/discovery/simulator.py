"""One compiled program that runs any `Candidate`: its terms are data, and so need no compiling.

Each variable has a slot in one vector, which holds 1, the states and the forcings. A term adds its
coefficient times three slots to one rate, and may first give the first slot a shape. Each link of a
chain of derivatives, or of lags, is such a term too.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.fitting.discovery.candidate import HIGHEST_DEGREE, Candidate, Factor
from jid.fitting.discovery.excerpt import Excerpt
from jid.fitting.discovery.shapes import KINDS, Shape, shaped
from jid.integrate.forcing import polynomial
from jid.integrate.methods import CLASSICAL, explicit_step
from jid.runtime.vector.admission import admit

# The program's arrays have room for so many terms and runs, or a multiple, so that it seldom
# compiles again.
_TERMS, _RUNS = 192, 256
_TINY = 1e-300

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
    table, shapes = _table(excerpt, candidate)
    spare, room = -len(table) % _TERMS, _RUNS
    # Each term's coefficient, and the ends of its shape.
    numbers = np.ones((len(values), len(table), 3))
    numbers[:, : values.shape[1], 0], numbers[..., 1:] = values, [shape[1:] for shape in shapes]
    # A sign turns over the change in speed that its friction makes in half a step.
    signs = [shape.kind == "sign" for shape in shapes]
    widths = abs(numbers[:, signs, :1]) * excerpt.lengths.max() / substeps / 2 + _TINY
    numbers[:, signs, 1:] = widths * [-1, 1]
    plain = np.array([not shape.kind for shape in shapes])
    order = np.pad(np.argsort(~plain, kind="stable"), (0, spare))
    restarts = np.full(len(excerpt.times), -1)
    restarts[cuts] = np.arange(len(cuts))
    while room < len(cuts):
        room *= 4
    shared = [np.array([plain.sum(), len(table), substeps]), table[order]]
    shared += [excerpt.lengths, excerpt.forcings(candidate), restarts]
    by_lane = [numbers[:, order], np.pad(starts, ((0, 0), (0, room - len(cuts)), (0, 0)))]
    kinds = [(a.shape, a.dtype) for a in shared] + [(a.shape[1:], a.dtype) for a in by_lane]
    program = _program(candidate.discrete, len(excerpt.outputs), tuple(kinds))
    (found,) = program(len(values), *shared, *by_lane)
    return found if len(excerpt.sampled) == len(excerpt.times) else found[:, excerpt.sampled]


def _table(excerpt: Excerpt, candidate: Candidate) -> tuple[np.ndarray, list[Shape]]:
    """A row for each term, and then each link: its slots, its rate, and the kind of its shape."""
    outputs, rows, shapes = len(excerpt.outputs), [], []
    for output, factors in candidate.terms:
        level = 0 if candidate.discrete else candidate.orders[output] - 1
        shapes.append(factors[0].shape if factors else Shape())
        kind = KINDS.index(shapes[-1].kind or KINDS[0])
        rows.append([*_slots(excerpt, factors), level * outputs + output, kind])
    for output, order in enumerate(candidate.orders):
        for lower in range(output, (order - 1) * outputs, outputs):
            source, rate = (lower, lower + outputs)[:: 1 if candidate.discrete else -1]
            rows.append([1 + source, 0, 0, rate, 0])
            shapes.append(Shape())
    return np.array(rows), shapes


def terms_along(excerpt: Excerpt, candidate: Candidate, absolute: bool = False) -> np.ndarray:
    """`(nodes, terms)`: each term's value along the smoothed samples, under each step's mean input.

    The second derivative of a jump has no mean, so only its `absolute` values tell its size.
    """
    states, forcings = excerpt.states, excerpt.forcings(candidate)
    forcings = abs(forcings) if absolute else forcings
    vector = np.vstack([np.ones(len(states)), states.T, [1, 4, 1] @ forcings.T / 6])
    table, shapes = _table(excerpt, candidate)
    factors = vector[table[: len(candidate.terms), :HIGHEST_DEGREE]]
    for first, (kind, *ends) in zip(factors[:, 0], shapes, strict=False):
        if kind:
            first[:] = np.sign(first) if kind == "sign" else shaped(kind, first, *ends)
    return np.asarray(factors.prod(axis=1).T)


def _slots(excerpt: Excerpt, factors: tuple[Factor, ...]) -> list[int]:
    outputs, states = len(excerpt.outputs), excerpt.states.shape[1]
    slots = [
        1 + level * outputs + variable
        if variable < outputs
        else 1 + states + (variable - outputs) * excerpt.input_levels + level
        for level, variable, _ in factors
    ]
    return slots + [0] * (HIGHEST_DEGREE - len(slots))


@functools.lru_cache(maxsize=32)
def _program(
    discrete: bool, outputs: int, kinds: tuple[tuple[tuple[int, ...], np.dtype], ...]
) -> Callable[..., list[np.ndarray]]:
    """`_run` for any number of lanes, as vector code unless that is turned off."""
    run, batched = functools.partial(_run, discrete, outputs), [False] * 5 + [True] * 2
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
    outputs: int,
    counts: Array,
    table: Array,
    lengths: Array,
    forcings: Array,
    restarts: Array,
    numbers: Array,
    starts: Array,
) -> Array:
    plain, terms, substeps = counts
    shapes = [functools.partial(shaped, kind) for kind in KINDS]

    def sums(state: Array, forcing: Array) -> Array:
        vector = jnp.concatenate([jnp.ones(1), state, forcing])

        def add(with_shape: bool, place: Array, totals: Array) -> Array:
            (*slots, rate, kind), (term, *ends) = _entry(table, place), _entry(numbers, place)
            first, *others = (_entry(vector, slot) for slot in slots)
            if with_shape:
                first = jax.lax.switch(kind, shapes, first, *ends)
            term = math.prod(others, start=term * first)
            return jax.lax.dynamic_update_index_in_dim(
                totals, _entry(totals, rate) + term, rate, 0, allow_negative_indices=False
            )

        totals = jax.lax.fori_loop(0, plain, functools.partial(add, False), jnp.zeros_like(state))
        return jnp.asarray(jax.lax.fori_loop(plain, terms, functools.partial(add, True), totals))

    def step(state: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        length, (first, middle, last), restart = row
        state = jnp.where(restart >= 0, _entry(starts, restart.clip(min=0)), state)
        parabola = first, 4 * middle - 3 * first - last, 2 * (first + last) - 4 * middle

        def velocity(fraction: Array, state: Array) -> Array:
            return length * sums(state, polynomial(jnp.stack(parabola), 0.0, fraction))

        def substep(place: Array, state: Array) -> Array:
            return explicit_step(CLASSICAL, velocity, place / substeps, 1 / substeps, state)[0]

        after = sums(state, first) if discrete else jax.lax.fori_loop(0, substeps, substep, state)
        return after, state[:outputs]

    return jax.lax.scan(step, jnp.zeros(starts.shape[1]), (lengths, forcings, restarts))[1]
