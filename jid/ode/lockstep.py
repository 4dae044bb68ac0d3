"""One trajectory on steps that a whole study shares: the fast path of Monte Carlo.

The test functions are then one table for all trials, and no lane of a batch waits for another.
The number of steps is an argument, not a shape, so changing it compiles nothing. Each trial says
whether the steps were enough for it.
"""

import functools
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jid.integrate.flow import Flow
from jid.integrate.methods import explicit_step
from jid.integrate.scalarize import scalarized
from jid.integrate.scheme import is_short
from jid.integrate.switches import inside
from jid.ode.grid import EvenSteps, Grid
from jid.ode.statistics import Statistics
from jid.ode.weak_form import Integrals, WeakForm
from jid.runtime.arrays import interleaved, ratio
from jid.runtime.caching import jit
from jid.runtime.devices import on_cpu
from jid.runtime.traces import equations, type_of
from jid.runtime.vector.primitive import vectorised

# The statistics are rough, and look at one node in this many.
_STRIDE = 8
# For a GPU, a field is split into scalars only up to this many entries, or it compiles too long.
_MOST_ENTRIES = 600
# The most entries of one trial's path that are kept.
_MOST_KEPT = 1 << 18


@jit
@vectorised
def integrate(flow: Flow, solver: Any, form: WeakForm, span: Array, grid: Grid) -> Integrals:
    step, split, joined = _stepper(flow, solver.tableau, span, grid.knots is not None, False)
    room, _, rows, nodes = grid.tested.shape

    def to_next_node(y: PyTree, steps: tuple[Array, Array]) -> tuple[PyTree, PyTree]:
        (start, middle), (first, second) = steps
        between = step(start, first, y)[0]

        def onward() -> PyTree:
            return step(middle, second, between)[0]

        # A branch would cost a GPU a wait for the host.
        after = jax.lax.cond(second != 0, onward, lambda: between) if on_cpu() else onward()
        return after, joined(y)

    def times_of(block: Array) -> Array:
        return span[0] + grid.starts[block, :, 0]

    def march(take: Callable[[Array, Array, Any], Any], taken: Any) -> tuple[Any, Statistics]:
        """`take(block, path, taken)` sees each block in turn."""

        def advance(block: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            y, taken, statistics = carry
            steps = span[0] + grid.starts[block], grid.lengths[block]
            y, path = jax.lax.scan(to_next_node, y, steps)
            times, states = times_of(block)[::_STRIDE], path[::_STRIDE]
            states = jax.lax.optimization_barrier(states)
            weights = grid.weights[block].reshape(-1, _STRIDE).sum(axis=1)
            rates = jax.vmap(flow.velocity)(times, states)
            statistics = statistics.add(weights, states, rates)
            statistics = statistics.with_snapshots(form.snapshot_times(span), times, states)
            return y, take(block, path, taken), statistics

        start = split(flow.start), taken, form.initial_statistics(flow.start)
        return jax.lax.fori_loop(0, grid.blocks, advance, start)[1:]

    def add(block: Array, path: Array, sums: list[Array]) -> list[Array]:
        return form.added(sums, grid.tested[block], form.values(flow, times_of(block), path))

    if not (on_cpu() and grid.mirrored) or room * nodes * len(flow.start) > _MOST_KEPT:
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


@jit
@vectorised
def record(
    flow: Flow, solver: Any, span: Array, samples: int, steps: EvenSteps
) -> tuple[Array, Array]:
    """The states at even times, and the largest step's error.

    That is the solver's own estimate, against the largest size that each state has had.
    """
    step, split, joined = _stepper(flow, solver.tableau, span, steps.knots is not None, True)
    length = (span[1] - span[0]) / ((samples - 1) * steps.count)
    knots = jnp.full(1, jnp.inf) if steps.knots is None else steps.knots

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        y, errors, t, taken, passed = carry
        even, knot = (taken + 1) * length, knots[passed]
        stop = jnp.where(knot < even, knot, even)
        y, error = step(span[0] + t, stop - t, y)
        errors = jax.tree.map(jnp.maximum, errors, error)
        return y, errors, stop, taken + (even <= knot), passed + (knot <= even)

    def to_next_sample(carry: tuple[Any, ...], index: Array) -> tuple[Any, PyTree]:
        carry = jax.lax.while_loop(lambda c: c[3] < (index + 1) * steps.count, advance, carry)
        return carry, carry[0]

    start = split(flow.start), split(jnp.zeros_like(flow.start)), jnp.zeros(()), 0, 0
    (_, errors, *_), path = jax.lax.scan(to_next_sample, start, jnp.arange(samples - 1))
    states = jnp.concatenate([flow.start[None], joined(path)])
    return states, ratio(joined(errors), jnp.abs(states).max(axis=0)).max()


def _stepper(
    flow: Flow, tableau: diffrax.ButcherTableau, span: Array, switches: bool, estimate: bool
) -> Any:
    """`step(t, length, y)`, and the ways from a state to its `y` and back."""
    traced = list(equations(jax.make_jaxpr(flow.velocity)(0.0, flow.start).jaxpr))
    entries = sum(type_of(variable).size for equation in traced for variable in equation.outvars)
    apart = not on_cpu() and entries <= _MOST_ENTRIES
    velocity: Callable[[Array, PyTree], PyTree] = flow.velocity
    if apart:

        def velocity(t: Array, y: PyTree) -> PyTree:
            return tuple(map(jnp.asarray, scalarized(lambda own: flow.velocity(t, own), y)))

    # The inner jit traces the field once, not once for each stage.
    once, unrolled = (
        jax.jit(lambda t, y: velocity(t, y)),
        apart or is_short(flow.velocity, flow.start),
    )

    def step(start: Array, length: Array, y: PyTree) -> tuple[PyTree, PyTree]:
        def clear(t: Array, y: PyTree) -> PyTree:
            return once(inside(t, start, start + length, abs(span).max()) if switches else t, y)

        return explicit_step(tableau, clear, start, length, y, estimate, unrolled)

    if apart:
        return step, tuple, functools.partial(jnp.stack, axis=-1)
    return step, jnp.asarray, jnp.asarray
