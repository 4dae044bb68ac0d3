"""The times at which a field jumps or has a kink, whatever its state.

They are read from its trace: the field switches where the mode of an operation on the time alone
changes, such as the piece of an interpolated forcing.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jid.ode.flow import Flow
from jid.runtime.arrays import EPS, ratio
from jid.runtime.backend import if_any, stop_gradient
from jid.runtime.caching import jit
from jid.runtime.modes import Modes, modes_of

# Rounding may put a switch this many units in the last place from where its mode changes.
_MARGIN = 8
# A search of the whole span looks at so many times in each of so many windows.
_LOOKS, _WINDOWS = 17, 64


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

        modes = jax.vmap(modes_at)(times)
        changed = _differ(modes, modes[0]).any(axis=1)

        def halved(ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            passed = _differ(modes_at(middle), modes[0]).any()
            return jnp.where(passed, ends[0], middle), jnp.where(passed, middle, ends[1])

        def bisected() -> Array:
            precision = 2 * EPS * jnp.abs(times).max()
            late = jnp.where(changed, times, times[-1]).min()
            early = jnp.where(changed.any(), jnp.where(times < late, times, times[0]).max(), late)
            return lax.while_loop(lambda e: e[1] - e[0] > precision, halved, (early, late))[1]

        return if_any(changed.any(), bisected, lambda: times[-1]), changed.any()

    def within(self, span: Float[Array, " 2"], most: int) -> Float[Array, " most"]:
        """The first so many switches, and then infinity. Two that undo each other may be missed."""
        fractions, reach = np.linspace(0.0, 1.0, _LOOKS), (span[1] - span[0]) / _WINDOWS

        def search(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            t, count, found = carry
            start = inside(t, t, span[1], abs(span).max())
            stop = jnp.minimum(start + reach, inside(span[1], t, span[1], abs(span).max()))
            switch, changed = self.first(start + (stop - start) * fractions)
            found = lax.dynamic_update_index_in_dim(
                found, jnp.where(changed, switch, jnp.inf), count, 0
            )
            return (
                jnp.where(changed | (start + reach < span[1]), switch, span[1]),
                count + changed,
                found,
            )

        start = span[0], jnp.zeros((), int), jnp.full(most, jnp.inf)
        return lax.while_loop(lambda c: (c[0] < span[1]) & (c[1] < most), search, start)[2]

    def shift(self, before: Array, t: Array) -> Array:
        """Zero, with the derivative of the time `t` of a switch, if there is one since `before`."""
        fixed, t = stop_gradient((self, t))
        (modes, _), (_, slopes) = jax.jvp(fixed.__call__, (t,), (jnp.ones_like(t),))
        changed = _differ(modes, fixed(stop_gradient(before)).modes) & (slopes != 0)
        levels = self(t).levels
        moves = jnp.where(changed & (jnp.cumsum(changed) == 1), levels - stop_gradient(levels), 0)
        return -ratio(moves, jnp.where(changed, slopes, 1.0)).sum()


@jit
def _modes_at(flow: Flow, t: Array) -> Modes:
    return modes_of(jax.make_jaxpr(flow.velocity)(t, flow.start), [t, None], kinks=True)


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
