"""Where a field jumps or has a kink, as its trace shows.

It *switches* where the mode of an operation on the time alone changes, such as the piece of an
interpolated forcing. A trajectory *crosses* a threshold where one that involves the state does.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jid.integrate.flow import Flow, State, traced_velocity
from jid.integrate.lobatto import LobattoBlock
from jid.runtime.arrays import EPS, ratio
from jid.runtime.backend import if_any, stop_gradient
from jid.runtime.caching import jit
from jid.runtime.modes import Modes, modes_of

# Rounding may put a switch this many units in the last place from where its mode changes.
_MARGIN = 8
# A search of the whole span looks at so many times in each of so many windows.
_LOOKS, _WINDOWS = 17, 64
# A jump puts this share of a rate's change between two neighbouring nodes.
_SUDDEN = 0.9


class Switches(eqx.Module):
    """Call it with a time."""

    flow: Flow

    def __call__(self, t: Array) -> Modes:
        return _modes_at(self.flow, t)

    def exist(self) -> bool:
        return bool(_modes_at.trace(self.flow, np.zeros(())).out_info[0].modes.size)

    def first(self, times: Float[Array, " n"]) -> tuple[Float[Array, ""], Bool[Array, ""]]:
        """The first time with other modes than the first of these, and whether any of these has."""
        fixed = stop_gradient(self)

        def modes_at(t: Array) -> Array:
            return fixed(t).modes

        return _first_change(modes_at, times, 2 * EPS * jnp.abs(times).max())

    def within(self, span: Float[Array, " 2"], most: int) -> Float[Array, " most"]:
        """The first so many switches, and then infinity. Two that undo each other may be missed."""
        fractions, reach = np.linspace(0.0, 1.0, _LOOKS), (span[1] - span[0]) / _WINDOWS

        size, end = abs(span).max(), inside(span[1], span[0], span[1])

        def search(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            start, count, found = carry
            times = start + jnp.minimum(reach, end - start) * fractions
            switch, changed = self.first(times)
            entry = jnp.where(changed, switch, jnp.inf)
            found = lax.dynamic_update_index_in_dim(found, entry, count, 0)
            onward = jnp.where(start + reach < end, switch, end)
            return jnp.where(changed, switch + _MARGIN * EPS * size, onward), count + changed, found

        start = inside(span[0], span[0], span[1]), jnp.zeros((), int), jnp.full(most, jnp.inf)
        return lax.while_loop(lambda c: (c[0] < end) & (c[1] < most), search, start)[2]

    def shift(self, before: Array, t: Array) -> Array:
        """Zero, with the derivative of the time `t` of a switch, if there is one since `before`."""
        fixed, t = stop_gradient((self, t))
        (modes, _), (_, slopes) = jax.jvp(fixed.__call__, (t,), (jnp.ones_like(t),))
        changed = _differ(modes, fixed(stop_gradient(before)).modes) & (slopes != 0)
        return _move_of_zero(self(t).levels, slopes, changed)


class Crossings(eqx.Module):
    """Those in a block, of all thresholds or only of those at which the field may jump."""

    flow: Flow
    kinks: bool = eqx.field(static=True)

    def __call__(self, t: Array, y: State | None) -> Modes:
        return _modes_at(self.flow, t, y, self.kinks)

    def exist(self) -> bool:
        traces = (
            _modes_at.trace(self.flow, np.zeros(()), y, self.kinks) for y in (self.flow.start, None)
        )
        every, in_time = (trace.out_info[0].modes.size for trace in traces)
        return every > in_time

    def first(
        self, block: LobattoBlock, precision: Array
    ) -> tuple[Float[Array, ""], Bool[Array, ""]]:
        """The time of the first, and whether there is one.

        The nodes after it are spoilt, so it is sought on the cubic through the two before it.
        """
        fixed = stop_gradient(self)
        modes = jax.vmap(fixed.__call__)(block.clear_times, block.states).modes
        changed = _differ(modes, modes[0]).any(axis=1)
        after = jnp.maximum(changed.argmax(), 1)
        nodes = jnp.stack([jnp.maximum(after - 2, 0), after - 1, after])
        times, (earlier, last, _), (old, new, _) = (
            x[nodes] for x in (block.clear_times, block.states, block.rates)
        )
        step = times[1] - times[0]
        secant = ratio(last - earlier, step)
        square = ratio(2 * new + old - 3 * secant, step)
        cube = ratio(new + old - 2 * secant, step**2)

        def modes_at(t: Array) -> Array:
            ahead = t - times[1]
            return fixed(t, last + ahead * (new + ahead * (square + ahead * cube))).modes

        return _first_change(modes_at, times[1:], precision)[0], changed.any()

    def delay(self, block: LobattoBlock) -> Array:
        """Zero, with the derivative of the time at which a brief block's rates jump, if they do."""
        fixed, nodes = stop_gradient((self, block))

        def along(node: int) -> tuple[Array, Array]:
            point, velocity = (nodes.clear_times[node], nodes.states[node]), nodes.rates[node]
            (modes, _), (_, slopes) = jax.jvp(fixed.__call__, point, (jnp.ones(()), velocity))
            return modes, slopes

        (before, arriving), (after, leaving) = along(0), along(-1)
        # At a kink the rates change at every node. A run that sticks is driven back.
        changes = abs(jnp.diff(nodes.rates, axis=0))
        jumps = (changes.max(axis=0) > _SUDDEN * changes.sum(axis=0)).any()
        crossed = _differ(before, after) & (arriving * leaving > 0) & jumps
        return _move_of_zero(self(block.clear_times[0], block.states[0]).levels, arriving, crossed)


@jit
def _modes_at(flow: Flow, t: Array, y: State | None = None, kinks: bool = True) -> Modes:
    closed = jax.make_jaxpr(lambda t, y: traced_velocity(flow, t, y))(t, flow.start)
    return modes_of(closed, [t, y], kinks)


def _first_change(
    modes_at: Callable[[Array], Array], times: Float[Array, " n"], precision: Array
) -> tuple[Array, Array]:
    """By bisection; the last of the `times` if their modes are all alike."""
    modes = jax.vmap(modes_at)(times)
    changed = _differ(modes, modes[0]).any(axis=1)

    def halved(ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        passed = _differ(modes_at(middle), modes[0]).any()
        return jnp.where(passed, ends[0], middle), jnp.where(passed, middle, ends[1])

    def bisected() -> Array:
        late = jnp.where(changed, times, times[-1]).min()
        early = jnp.where(changed.any(), jnp.where(times < late, times, times[0]).max(), late)
        return lax.while_loop(lambda ends: ends[1] - ends[0] > precision, halved, (early, late))[1]

    return if_any(changed.any(), bisected, lambda: times[-1]), changed.any()


def _move_of_zero(levels: Array, slopes: Array, chosen: Array) -> Array:
    """Zero, with the derivative of the time at which the first chosen level passes zero."""
    moves = jnp.where(chosen & (jnp.cumsum(chosen) == 1), levels - stop_gradient(levels), 0.0)
    return -ratio(moves, jnp.where(chosen, slopes, 1.0)).sum()


def inside(t: Array, start: Array, stop: Array, size: Array | float = 0.0) -> Array:
    """A time between two switches, kept clear of both. Its derivative is that of `t`.

    The times may have been rounded as numbers of this `size`.
    """
    size = jnp.maximum(size, jnp.maximum(abs(start), abs(stop)))
    margin = jnp.minimum(_MARGIN * EPS * size, (stop - start) / 2)
    clipped = jnp.where(t < start + margin, start + margin, t)
    return t + stop_gradient(jnp.where(t > stop - margin, stop - margin, clipped) - t)


def _differ(modes: Array, others: Array) -> Array:
    return (modes < others) | (modes > others)
