"""Stepping up to a jump in the field, and carrying the sensitivities across it.

The field jumps from f⁻ to f⁺ where a level g(t, y, p) passes zero. A change of the unknowns that
raises g by δg brings that moment forward by δg / ġ, and the state gains (f⁺ − f⁻) δg / ġ. No step
can find that gain, so steps close in on the zero, and one tiny step of Euler's hops over it.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jid.runtime.arrays import EPS, ratio

# A function of the time and of a state with its sensitivities, in the same layout.
Extended = Callable[[Array, Array], Array]

# A step goes this share of the way to where a level's tangent meets zero.
_APPROACH = 0.99
# As shares of the span between two samples: the shortest hop, and the longest. A level that moves
# too slowly for that is lost in the tolerance.
_SHORTEST, _LONGEST = 1e-11, 0.01


class Thresholds(NamedTuple):
    """The levels at the start of a step.

    Attributes:
        blurs: The change in each that the state's tolerance hides.
        hops: The time in which each changes by more than is hidden or rounded off.
        heeded, visible: Which are not turned smoothly instead, and which of those move enough.
    """

    values: Float[Array, "levels width"]
    slopes: Float[Array, " levels"]
    blurs: Float[Array, " levels"]
    shortest: Float[Array, ""]
    hops: Float[Array, " levels"]
    heeded: Array
    visible: Array

    @classmethod
    def at(
        cls,
        levels: Extended,
        t: Array,
        state: Array,
        rates: Array,
        span: Array,
        blur: Array,
        stuck: Array,
    ) -> Self:
        """Once a run is `stuck` to a switch, those on its state are not heeded."""
        slopes = change_along(levels, t, state[:, 0], 1.0, rates[:, 0])
        blurs = abs(change_along(levels, t, state[:, 0], 0.0, blur + 16 * EPS * state[:, 0]))
        shortest = _SHORTEST * span + 16 * EPS * abs(t)
        hops = shortest + ratio(blurs, abs(slopes))
        heeded = ~stuck | (blurs == 0)
        visible = heeded & (abs(slopes) > 0) & (hops < _LONGEST * span)
        return cls(levels(t, state), slopes, blurs, shortest, hops, heeded, visible)

    @property
    def near(self) -> Array:
        return self.visible & (abs(self.values[:, 0]) <= self.hops * abs(self.slopes))

    @property
    def hop(self) -> Array:
        """The length of the hop that is due, or zero."""
        return 2 * jnp.where(self.near, self.hops, 0.0).max()

    @property
    def room(self) -> Array:
        """How long the next step may be."""
        times = -ratio(self.values[:, 0], self.slopes)
        ahead = jnp.where(self.visible & (times > 0), _APPROACH * times, jnp.inf).min()
        return jnp.where(self.hop > 0, self.hop, ahead)

    @property
    def delay(self) -> Array:
        """For each column, how much later a zero is passed that lies here, if one does."""
        lapses = abs(ratio(self.values[:, 0], self.slopes))
        passed = (abs(self.slopes) > 0) & (lapses <= 2 / _LONGEST * self.hops)
        return -self._advance(passed)

    def overrun(self, after: Array, length: Array) -> Array:
        """Whether a step of this `length` ran past a zero, and left the levels at `after`."""
        clear = abs(after - self.values[:, 0]) * _LONGEST > self.blurs
        return (self._crossed(after) & self.heeded & clear).any() & (length > self.shortest)

    def hopped(
        self,
        levels: Extended,
        velocity: Extended,
        t: Array,
        length: Array,
        state: Array,
        rates: Array,
    ) -> tuple[Array, Array]:
        """The state after a hop, and whether the far side drives it back to the switch."""
        moved = state + length * rates
        crossed = self.near & self._crossed(levels(t + length, moved[:, :1])[:, 0])
        # Either end of the hop may lie on the zero itself, so the two sides are read further off.
        (t_before, y_before), (t_after, y_after) = (
            (t + lapse, state[:, :1] + lapse * rates[:, :1]) for lapse in (-self.hop, 2 * self.hop)
        )
        before, after = velocity(t_before, y_before), velocity(t_after, y_after)
        onward = change_along(levels, t_after, y_after[:, 0], 1.0, after[:, 0])
        sticks = (crossed & (onward * self.slopes < 0)).any()
        gain = (after - before) * self._advance(crossed)
        return moved + jnp.where(crossed.any() & ~sticks, gain, 0.0), sticks

    def _advance(self, passing: Array) -> Array:
        """δg / ġ for each column. Levels that are `passing` together are one switch."""
        advances = jnp.where(passing[:, None], ratio(self.values, self.slopes[:, None]), 0.0)
        return advances.sum(axis=0).at[0].set(0.0) / jnp.maximum(passing.sum(), 1)

    def _crossed(self, after: Array) -> Array:
        return (after > 0) != (self.values[:, 0] > 0)


def change_along(levels: Extended, t: Array, y: Array, lapse: float, move: Array) -> Array:
    """Their derivative along a change of the time and the state."""
    along = jnp.full_like(t, lapse), move[:, None]
    return jax.jvp(levels, (t, y[:, None]), along)[1][:, 0]
