"""Inputs that a rig can play, besides the multisine, which is a `FourierSeries`."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

# A time this close below a switch, in holds, was meant to be on it.
ON_A_SWITCH = 1e-9


class HeldLevels(eqx.Module):
    """An input that holds each level in turn, from time zero, and then keeps the last.

    Call it with a time, or an array of times. Samplers and `design` vary its levels.

    Attributes:
        levels: An array.
        hold: How long each level lasts.
        ramp: How much of that time it takes to move from the level before, at an even rate.
    """

    levels: Float[Array, " levels"]
    hold: float = eqx.field(static=True)
    ramp: float = eqx.field(static=True, default=0.0)

    def __check_init__(self) -> None:
        if not (0 < self.hold < float("inf") and 0 <= self.ramp <= self.hold):
            raise ValueError("hold must be a positive time, and ramp must lie between 0 and hold.")

    def __call__(self, t: Float[Array, "*times"] | float) -> Float[Array, "*times"]:
        levels, t = jnp.asarray(self.levels, float), jnp.asarray(t)
        place = jnp.clip(jnp.floor(t / self.hold + ON_A_SWITCH).astype(int), 0, len(levels) - 1)
        if not self.ramp:
            return levels[place]
        before = levels[jnp.maximum(place - 1, 0)]
        share = jnp.clip((t - place * self.hold) / self.ramp, 0.0, 1.0)
        return before + share * (levels[place] - before)


class Clipped(eqx.Module):
    """A signal that never leaves its range."""

    signal: Callable[[Array | float], Array]
    low: float = eqx.field(static=True)
    high: float = eqx.field(static=True)

    def __call__(self, t: Float[Array, "*times"] | float) -> Float[Array, "*times"]:
        return jnp.clip(self.signal(t), self.low, self.high)
