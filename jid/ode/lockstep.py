"""One trajectory on steps that a whole study shares: the fast path of Monte Carlo.

The test functions are then one table for all trials, and no lane of a batch waits for another.
The number of steps is an argument, not a shape, so changing it compiles nothing. Each trial says
whether the steps were enough for it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree
from scipy.special import erf, erfc

from jid.ode.flow import Flow
from jid.ode.scalarize import scalarized
from jid.ode.scheme import explicit_step
from jid.ode.statistics import Statistics
from jid.ode.weak_form import Integrals, WeakForm
from jid.runtime.arrays import interleaved, ratio
from jid.runtime.devices import on_cpu
from jid.runtime.traces import equations
from jid.runtime.vector.primitive import vectorised
from jid.samples.sines import Sines

# The nodes in a block. A CPU's stays in its cache; a GPU sends the sums through memory for each.
_CPU_NODES, _ACCELERATOR_NODES = 64, 256
# A step errs by a power of its length and the quadrature exponentially little, so nodes are fewer.
STEPS_PER_NODE = 2
# The statistics are rough, and look at one node in this many.
_STRIDE = 8
# The ramp's width, and its distance from each end, in nodes: both leave only rounding error.
_RAMP = 2.5
_LEAD = 5.8 * _RAMP
# A field is written out in every stage only up to this many operations, and for a GPU split into
# scalars only up to this many entries. So compiling never grows out of hand with the field.
_MOST_OPERATIONS, _MOST_ENTRIES = 250, 600
# A table always has room for this many entries, so that most spans share one shape.
_LEAST_ROOM = 1 << 21
# The most entries of one trial's path that are kept.
_MOST_KEPT = 1 << 18


class Grid(NamedTuple):
    """The steps and the weighted test functions of the first `blocks` blocks, from time zero.

    The nodes crowd smoothly towards both ends of the span, which makes the trapezoid rule converge
    exponentially with no end corrections.
    """

    blocks: Any
    sweep: Any
    starts: Float[Any, "room nodes steps"]
    lengths: Float[Any, "room nodes steps"]
    weights: Float[Any, "room nodes"]
    tested: Float[Any, "room orders rows nodes"]


def block_steps() -> int:
    return STEPS_PER_NODE * (_CPU_NODES if on_cpu() else _ACCELERATOR_NODES)


@functools.lru_cache(16)
def grid_of(length: float, rows: int, order: int, blocks: int, steps: int, sweep: float) -> Grid:
    """With so many `steps` in each block."""
    nodes = steps // STEPS_PER_NODE
    fractions, slopes = graded(np.arange(blocks * steps + 1) / STEPS_PER_NODE, blocks * nodes - 1)
    starts, lengths = (
        length * own.reshape(blocks, nodes, -1) for own in (fractions[:-1], np.diff(fractions))
    )
    weights = length * slopes[:-1:STEPS_PER_NODE].reshape(blocks, nodes)
    tests, shape = Sines(length, np.asarray(sweep), rows, order), (order + 1, rows, nodes)
    room = 4 ** math.ceil(math.log(max(blocks, _LEAST_ROOM // 4 / math.prod(shape)), 4) - 1e-9)
    tested = np.zeros((room, *shape))
    for block in range(blocks):
        tested[block] = np.array(tests.tested(starts[block, :, 0])) * weights[block]
    starts, lengths, weights = (
        np.resize(own, (room, *own.shape[1:])) for own in (starts, lengths, weights)
    )
    return Grid(np.asarray(blocks), np.asarray(sweep), starts, lengths, weights, tested)


@eqx.filter_jit
@vectorised
def integrate(flow: Flow, solver: Any, form: WeakForm, span: Array, grid: Grid) -> Integrals:
    step, split, joined = _stepper(flow, solver.tableau, estimate=False)
    room, _, rows, nodes = grid.tested.shape

    def to_next_node(y: PyTree, steps: tuple[Array, Array]) -> tuple[PyTree, PyTree]:
        # Each turn of a loop costs a GPU its launches, and sends the state through memory.
        after = jax.lax.scan(lambda y, own: (step(*own, y)[0], None), y, steps, unroll=True)[0]
        return after, joined(y)

    def times_of(block: Array) -> Array:
        return span[0] + grid.starts[block, :, 0]

    def march(take: Callable[[Array, Array, Any], Any], taken: Any) -> tuple[Any, Statistics]:
        """`take(block, path, taken)` sees each block in turn."""

        def advance(block: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            y, taken, statistics = carry
            steps = span[0] + grid.starts[block], grid.lengths[block]
            y, path = jax.lax.scan(to_next_node, y, steps)
            times, weights, states = (
                x[::_STRIDE] for x in (times_of(block), grid.weights[block], path)
            )
            states = jax.lax.optimization_barrier(states)
            rates = jax.vmap(flow.velocity)(times, states)
            statistics = statistics.add(_STRIDE * weights, states, rates)
            statistics = statistics.with_snapshots(form.snapshot_times(span), times, states)
            return y, take(block, path, taken), statistics

        start = split(flow.start), taken, form.initial_statistics(flow.start)
        return jax.lax.fori_loop(0, grid.blocks, advance, start)[1:]

    def add(block: Array, path: Array, sums: list[Array]) -> list[Array]:
        return form.added(sums, grid.tested[block], form.values(flow, times_of(block), path))

    if not on_cpu() or room * nodes * len(flow.start) > _MOST_KEPT:
        return form.integrals(*march(add, form.blank_sums(rows)))

    # Products bound a CPU, and memory a GPU. The tests are by turns even and odd about the middle,
    # so a path that is kept can be folded there, which halves the products.
    def keep(block: Array, path: Array, paths: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(paths, path, block, 0)

    paths, statistics = march(keep, jax.lax.empty((room, nodes, len(flow.start)), float))

    def add_pair(block: Array, sums: list[list[Array]]) -> list[list[Array]]:
        mirror = grid.blocks - 1 - block
        early, late = (form.values(flow, times_of(own), paths[own]) for own in (block, mirror))
        # A middle block meets itself.
        share = jnp.where(block == mirror, 0.5, 1.0)

        def folded(row: int) -> list[Array]:
            signs = ((-1) ** (row + group[0].orders[0]) for group in form.groups)
            return [share * (a + next(signs) * b[::-1]) for a, b in zip(early, late, strict=True)]

        return [form.added(sums[k], grid.tested[block][:, k::2], folded(k)) for k in (0, 1)]

    halves = [form.blank_sums(len(range(k, rows, 2))) for k in (0, 1)]
    halves = jax.lax.fori_loop(0, (grid.blocks + 1) // 2, add_pair, halves)
    return form.integrals(
        [interleaved(a.T, b.T).T for a, b in zip(*halves, strict=True)], statistics
    )


@eqx.filter_jit
@vectorised
def record(flow: Flow, solver: Any, span: Array, samples: int, steps: Array) -> tuple[Array, Array]:
    """The states at even times that are this many `steps` apart, and the largest step's error.

    That is the solver's own estimate, against the largest size that each state has had.
    """
    step, split, joined = _stepper(flow, solver.tableau, estimate=True)
    length = (span[1] - span[0]) / ((samples - 1) * steps)

    def advance(count: Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        y, error = step(span[0] + count * length, length, carry[0])
        return y, jax.tree.map(jnp.maximum, carry[1], error)

    def to_next_sample(carry: tuple[PyTree, PyTree], index: Array) -> tuple[Any, PyTree]:
        carry = jax.lax.fori_loop(index * steps, (index + 1) * steps, advance, carry)
        return carry, carry[0]

    start = split(flow.start), split(jnp.zeros_like(flow.start))
    (_, errors), path = jax.lax.scan(to_next_sample, start, jnp.arange(samples - 1))
    states = jnp.concatenate([flow.start[None], joined(path)])
    return states, ratio(joined(errors), jnp.abs(states).max(axis=0)).max()


def _stepper(flow: Flow, tableau: diffrax.ButcherTableau, estimate: bool) -> Any:
    """`step(t, length, y)`, and the ways from a state to its `y` and back."""
    traced = list(equations(jax.make_jaxpr(flow.velocity)(0.0, flow.start).jaxpr))
    entries = sum(variable.aval.size for own in traced for variable in own.outvars)
    apart = not on_cpu() and entries <= _MOST_ENTRIES
    velocity: Callable[[Array, PyTree], PyTree] = flow.velocity
    if apart:

        def velocity(t: Array, y: PyTree) -> PyTree:
            return tuple(map(jnp.asarray, scalarized(lambda own: flow.velocity(t, own), y)))

    # The inner jit traces the field once, not once for each stage.
    once, unrolled = jax.jit(lambda t, y: velocity(t, y)), apart or len(traced) <= _MOST_OPERATIONS
    step = functools.partial(explicit_step, tableau, once, estimate=estimate, unrolled=unrolled)
    if apart:
        return step, tuple, functools.partial(jnp.stack, axis=-1)
    return step, jnp.asarray, jnp.asarray


def graded(places: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """The fraction of the span at each place from 0 to `nodes`, and its slope."""

    def ramp(distance: np.ndarray) -> np.ndarray:
        """∫ (1 + erf(s/_RAMP))/2 up to `distance`."""
        x = distance / _RAMP
        return _RAMP / 2 * (x * erfc(-x) + np.exp(-(x**2)) / np.sqrt(np.pi))

    total = nodes - 2 * _LEAD
    rise, fall = places - _LEAD, places - (nodes - _LEAD)
    return (ramp(rise) - ramp(fall)) / total, (erf(rise / _RAMP) - erf(fall / _RAMP)) / (2 * total)
