"""Many trajectories on shared steps: the fast path of Monte Carlo.

Trials are the last axis, so each Runge–Kutta stage is one vectorised loop and each term meets the
test functions in one matrix product. The nodes crowd smoothly towards both ends of the span, which
makes the trapezoid rule converge exponentially with no end corrections. The number of steps is an
argument, not a shape, so changing it compiles nothing. Each trial's defect says if it was enough.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erf, erfc
from jaxtyping import Float

from jid.ode.flow import Flow
from jid.ode.scalarize import once, scalarized
from jid.ode.weak_form import Integrals, WeakForm
from jid.runtime.devices import on_cpu
from jid.samples.sines import Sines

Lanes = tuple[Float[Array, " trials"], ...]
Packed = tuple[Float[Array, "*states trials"], ...]

MAX_STATES = 64
NODES = 64
# A step errs by a power of its length and the quadrature exponentially little, so nodes are fewer.
STEPS_PER_NODE = 2
STEPS = NODES * STEPS_PER_NODE
# The statistics are rough, and look at one node in this many.
_STRIDE = 8
# XLA on a CPU fuses a concatenation of this many arrays at most.
_MOST_JOINED = 8
# The ramp's width, and its distance from each end, in nodes: both leave only rounding error.
_RAMP = 2.5
_LEAD = 5.8 * _RAMP

# Barriers keep each stage from being recomputed inside every later one. XLA would drop them.
CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "cse_barrier_expander",
}


def integrate(
    flows: Flow,
    tableau: diffrax.ButcherTableau,
    form: WeakForm,
    span: Array,
    tests: Sines,
    blocks: Array,
) -> Integrals:
    """The integrals along each of a batch of flows, from `blocks` × `STEPS` steps."""
    velocity = _over_trials(flows, lambda flow, t, y: flow.velocity(t, y))
    values = _over_trials(flows, lambda flow, t, y: flow.values(form.integrands, t, y))
    start = eqx.filter_vmap(lambda flow: flow.start, out_axes=1)(flows)
    nodes, orders = blocks * NODES, form.orders.tolist()

    def step(y: Packed, times: tuple[Array, Array]) -> tuple[Packed, None]:
        return _runge_kutta(
            tableau, lambda t, y: _packed(velocity(t, _unpacked(y))), *times, y
        ), None

    def to_next_node(y: Packed, times: tuple[Array, Array]) -> tuple[Packed, Array]:
        # Each turn of a loop costs a GPU its launches, and sends the state through memory.
        return jax.lax.scan(step, y, times, unroll=True)[0], jnp.vstack(y)

    def block(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        index, y, sums, statistics = carry
        places = (index * STEPS + np.arange(STEPS + 1)) / STEPS_PER_NODE
        fractions, weights = _graded(places, nodes)
        times = span[0] + tests.length * fractions
        steps = times[:-1].reshape(NODES, -1), tests.length * jnp.diff(fractions).reshape(NODES, -1)
        y, stacked = jax.lax.scan(to_next_node, y, steps)
        path = jnp.unstack(stacked, axis=1)

        at_nodes = slice(0, -1, STEPS_PER_NODE)
        times, weights = times[at_nodes], tests.length * weights[at_nodes]
        columns = jax.vmap(values)(times, path)
        position = tests.length * fractions[at_nodes]
        tested = [matrix * weights for matrix in tests.tested(position)]
        sums = tuple(
            total + tested[order] @ column
            for total, order, column in zip(sums, orders, columns, strict=True)
        )

        def thinned(arrays: Sequence[Array]) -> Array:
            return jnp.stack([array[::_STRIDE] for array in arrays], axis=1)

        states, rates = thinned(path), thinned([columns[place] for place in form.rate_pieces])
        statistics = statistics.add(_STRIDE * weights[::_STRIDE], states, rates)
        wanted = span[0] + tests.length * form.fractions
        return index + 1, y, sums, statistics.with_snapshots(wanted, times[::_STRIDE], states)

    def unfinished(carry: tuple[Any, ...]) -> Array:
        return (carry[0] < blocks) & jnp.isfinite(sum(_unpacked(carry[1]))).any()

    sums = (jnp.zeros((tests.count, start.shape[1])),) * len(form.pieces)
    initial = jnp.zeros_like(blocks), _packed(tuple(start)), sums, form.initial_statistics(start)
    done, _, sums, statistics = jax.lax.while_loop(unfinished, block, initial)
    pieces = jnp.where(done == blocks, jnp.stack(sums, axis=1), jnp.nan)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), Integrals(pieces, statistics))


def _over_trials(
    flows: Flow, function: Callable[[Flow, Array, Array], Any]
) -> Callable[[Array, Lanes], Lanes]:
    arrays, code = eqx.partition(flows, eqx.is_array)

    def one(arrays: Flow, t: Array, y: Sequence[Array]) -> tuple[Array, ...]:
        flow = eqx.combine(arrays, code)
        return tuple(map(jnp.asarray, scalarized(lambda state: function(flow, t, state), y)))

    # The inner jit traces the user's field once, not once for each stage.
    return functools.partial(jax.jit(jax.vmap(one, in_axes=(0, None, 0))), arrays)


def _packed(entries: Lanes) -> Packed:
    """A CPU runs a loop for each array, so it gets few. A GPU fuses a step best from many."""
    if not on_cpu():
        return entries
    groups = np.array_split(np.arange(len(entries)), -(-len(entries) // _MOST_JOINED))
    return once(tuple(jnp.concatenate([entries[k][None] for k in group]) for group in groups))


def _unpacked(packed: Packed) -> Lanes:
    return tuple(entry for group in packed for entry in group) if on_cpu() else packed


def _runge_kutta(
    tableau: diffrax.ButcherTableau,
    velocity: Callable[[Array, Packed], Packed],
    t: Array,
    length: Array,
    y: Packed,
) -> Packed:
    """`explicit_step` unrolled, without the tableau's zeros: slower to compile, faster to run."""
    stages = [velocity(t, y)]

    def ahead(weights: np.ndarray) -> Packed:
        def moved(entry: Array, *rates: Array) -> Array:
            pairs = zip(weights.tolist(), rates, strict=False)
            return entry + length * sum(weight * rate for weight, rate in pairs if weight)

        return once(jax.tree.map(moved, y, *stages))

    last = np.flatnonzero(tableau.b_sol)[-1]
    for weights, fraction in zip(tableau.a_lower[:last], tableau.c[:last], strict=True):
        stages.append(velocity(t + float(fraction) * length, ahead(weights)))
    return ahead(tableau.b_sol)


def _graded(places: Array, nodes: Array) -> tuple[Array, Array]:
    """The fraction of the span at each place from 0 to `nodes`, and its slope."""

    def ramp(distance: Array) -> Array:
        """∫ (1 + erf(s/_RAMP))/2 up to `distance`."""
        x = distance / _RAMP
        return _RAMP / 2 * (x * erfc(-x) + jnp.exp(-(x**2)) / np.sqrt(np.pi))

    total = nodes - 2 * _LEAD
    rise, fall = places - _LEAD, places - (nodes - _LEAD)
    return (ramp(rise) - ramp(fall)) / total, (erf(rise / _RAMP) - erf(fall / _RAMP)) / (2 * total)
