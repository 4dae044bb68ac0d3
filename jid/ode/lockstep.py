"""One trajectory on steps that a whole study shares: the fast path of Monte Carlo.

The test functions are then one table for all trials, and no lane of a batch waits for another.
The number of steps is an argument, not a shape, so changing it compiles nothing. Each trial says
whether the steps were enough for it.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jid.integrate.fixed import march
from jid.integrate.flow import Flow, State
from jid.integrate.methods import explicit_step
from jid.integrate.scalarize import scalarized
from jid.integrate.scheme import Scheme
from jid.integrate.switches import inside
from jid.ode.grid import EvenSteps, Grid
from jid.ode.statistics import Statistics
from jid.ode.weak_form import Integrals, WeakForm
from jid.runtime.arrays import interleaved, ratio
from jid.runtime.caching import jit
from jid.runtime.devices import on_cpu
from jid.runtime.traces import type_of
from jid.runtime.vector.primitive import vectorised

Taken = TypeVar("Taken")

# The statistics are rough, and look at one node in this many.
_STRIDE = 8
# For a GPU, a field is split into scalars only up to this many entries, or it compiles too long.
_MOST_ENTRIES = 600
# The most entries of one trial's path that are kept.
_MOST_KEPT = 1 << 18


class _FlowStepper:
    """Steps of an explicit scheme. For a GPU, their `y` is a tuple of the state's entries.

    If the field `switches` in time, a step keeps clear of both its ends.
    """

    def __init__(self, flow: Flow, scheme: Scheme, span: Array, switches: bool) -> None:
        assert scheme.tableau is not None
        self.tableau, self.span, self.switches = scheme.tableau, span, switches
        entries = sum(type_of(result).size for op in flow.operations for result in op.outvars)
        self.apart = not on_cpu() and entries <= _MOST_ENTRIES
        self.unrolled = self.apart or flow.short

        def velocity(t: Array, y: PyTree) -> PyTree:
            if self.apart:
                return tuple(map(jnp.asarray, scalarized(lambda x: flow.velocity(t, x), y)))
            return flow.velocity(t, y)

        # The field is traced once, not once for each stage.
        self.velocity = jax.jit(velocity)

    def __call__(
        self, start: Array, length: Array, y: PyTree, estimate: bool = False
    ) -> tuple[PyTree, PyTree]:
        def velocity(t: Array, y: PyTree) -> PyTree:
            if self.switches:
                t = inside(t, start, start + length, abs(self.span).max())
            return self.velocity(t, y)

        return explicit_step(self.tableau, velocity, start, length, y, estimate, self.unrolled)

    def split(self, state: State) -> PyTree:
        return tuple(state) if self.apart else state

    def joined(self, y: PyTree) -> Array:
        return jnp.stack(y, axis=-1) if self.apart else y


@jit
@vectorised
def integrate(flow: Flow, scheme: Scheme, form: WeakForm, span: Array, grid: Grid) -> Integrals:
    step = _FlowStepper(flow, scheme, span, grid.knots is not None)
    room, _, rows, nodes = grid.tested.shape

    def to_next_node(steps: tuple[Array, Array], y: PyTree, _: PyTree) -> tuple[PyTree, None]:
        (start, middle), (first, second) = steps
        between = step(start, first, y)[0]

        def onward() -> PyTree:
            return step(middle, second, between)[0]

        # A branch would cost a GPU a wait for the host.
        after = jax.lax.cond(second != 0, onward, lambda: between) if on_cpu() else onward()
        return (after, step.joined(y)), None

    def times_of(block: Array) -> Array:
        return span[0] + grid.starts[block, :, 0]

    def in_blocks(
        take: Callable[[Array, Array, Taken], Taken], taken: Taken
    ) -> tuple[Taken, Statistics]:
        """`take(block, path, taken)` sees each block in turn."""

        def advance(block: Array, carry: PyTree) -> tuple[PyTree, Taken, Statistics]:
            y, taken, statistics = carry
            course = march(to_next_node, y, (span[0] + grid.starts[block], grid.lengths[block]))
            y, path = course.end, course.readings
            times, states = times_of(block)[::_STRIDE], path[::_STRIDE]
            states = jax.lax.optimization_barrier(states)
            weights = grid.weights[block].reshape(-1, _STRIDE).sum(axis=1)
            rates = jax.vmap(flow.velocity)(times, states)
            statistics = statistics.add(weights, states, rates)
            statistics = statistics.with_snapshots(form.snapshot_times(span), times, states)
            return y, take(block, path, taken), statistics

        start = step.split(flow.start), taken, form.initial_statistics(flow.start)
        return jax.lax.fori_loop(0, grid.blocks, advance, start)[1:]

    def add(block: Array, path: Array, sums: list[Array]) -> list[Array]:
        return form.added(sums, grid.tested[block], form.values(flow, times_of(block), path))

    if not (on_cpu() and grid.mirrored) or room * nodes * len(flow.start) > _MOST_KEPT:
        return form.integrals(*in_blocks(add, form.blank_sums(rows)))

    # Products bound a CPU, and memory a GPU. The tests are by turns even and odd about the middle,
    # so a path that is kept can be folded there, which halves the products.
    def keep(block: Array, path: Array, paths: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(paths, path, block, 0)

    paths, statistics = in_blocks(keep, jax.lax.empty((room, nodes, len(flow.start)), float))

    def add_pair(block: Array, sums: list[list[Array]]) -> list[list[Array]]:
        mirror = grid.blocks - 1 - block
        early, late = (form.values(flow, times_of(k), paths[k]) for k in (block, mirror))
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


@jit
@vectorised
def record(
    flow: Flow, scheme: Scheme, span: Array, samples: int, steps: EvenSteps
) -> tuple[Array, Array]:
    """The states at even times, and the largest step's error.

    That is the solver's own estimate, against the largest size that each state has had.
    """
    step = _FlowStepper(flow, scheme, span, steps.knots is not None)
    length = (span[1] - span[0]) / ((samples - 1) * steps.substeps)
    knots = jnp.full(1, jnp.inf) if steps.knots is None else steps.knots

    def advance(carry: PyTree) -> PyTree:
        y, errors, t, taken, passed = carry
        even, knot = (taken + 1) * length, knots[passed]
        stop = jnp.where(knot < even, knot, even)
        y, error = step(span[0] + t, stop - t, y, estimate=True)
        errors = jax.tree.map(jnp.maximum, errors, error)
        return y, errors, stop, taken + (even <= knot), passed + (knot <= even)

    def to_next_sample(index: Array, carry: PyTree, _: PyTree) -> tuple[PyTree, None]:
        carry = jax.lax.while_loop(lambda c: c[3] < (index + 1) * steps.substeps, advance, carry)
        return (carry, carry[0]), None

    start = step.split(flow.start), step.split(jnp.zeros_like(flow.start)), jnp.zeros(()), 0, 0
    course = march(to_next_sample, start, jnp.arange(samples - 1))
    states = jnp.concatenate([flow.start[None], step.joined(course.readings)])
    return states, ratio(step.joined(course.end[1]), jnp.abs(states).max(axis=0)).max()
