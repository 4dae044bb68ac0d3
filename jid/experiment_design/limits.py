"""`Limits`: the ranges that some quantities must keep along a whole run."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.runtime.arrays import changed
from jid.shooting.conditions import Range

# The outward direction at the low end, and at the high one.
OUTWARD = np.array([[-1.0], [1.0]])
# An input that passes its range is clipped, but a state that passes its limit gains by that.
_FIRMER = 6.0


class Limits(eqx.Module):
    """`sizes` are the units in which an excess is measured."""

    names: tuple[str, ...] = eqx.field(static=True)
    ends: Float[np.ndarray, "*lanes 2 limits"]
    sizes: Float[np.ndarray, "*lanes limits"]

    @classmethod
    def of(cls, ranges: Mapping[str, Range]) -> Self:
        if pinned := [name for name, (low, high) in ranges.items() if low == high]:
            raise ValueError(f"The limits of {pinned[0]} leave it no room. Did you mean its start?")
        ends = np.reshape(list(ranges.values()), (-1, 2)).T
        return cls(tuple(ranges), ends, typical(np.diff(ends, axis=0), abs(ends)))

    def sized(self, spans: Float[np.ndarray, "runs limits"]) -> Self:
        """A limit's unit is its range, unless that is far more than any of these runs spans."""
        used = np.minimum(np.diff(self.ends, axis=0), 4 * np.fmax.reduce(spans, initial=0.0))
        return changed(self, sizes=typical(used, abs(self.ends)))

    def for_lanes(self, count: int, margins: np.ndarray | None = None) -> Self:
        """A copy for each lane, which is drawn in by its `margins`."""
        ends, sizes = np.tile(self.ends, (count, 1, 1)), np.tile(self.sizes, (count, 1))
        ends = ends if margins is None else ends - OUTWARD * margins * self.sizes
        return changed(self, ends=ends, sizes=sizes)

    def excess(self, reached: Float[np.ndarray, "*runs 2 limits"]) -> np.ndarray:
        """How far the lowest and the highest values pass their ends; infinite if a run failed."""
        excess = OUTWARD * (reached - self.ends) / self.sizes
        return np.where(np.isnan(excess), np.inf, excess)

    def penalty(self, courses: Sequence[Array]) -> Array:
        """The square of a mean excess. It is of fourth powers, so that a brief one cannot hide."""
        powers = jnp.asarray(np.finfo(float).tiny)
        for values, low, high, size in zip(courses, *self.ends, self.sizes, strict=True):
            beyond = jnp.maximum(jnp.maximum(values - high, low - values), 0.0)
            powers += jnp.mean((beyond / size) ** 4)
        return _FIRMER * jnp.sqrt(powers)

    def unmet(self, excess: Float[np.ndarray, "2 limits"]) -> str:
        """Names the limits that a run passes by this `excess`, and how far it goes."""
        reached = self.ends + OUTWARD * excess * self.sizes
        return " and ".join(
            f"{self.names[place]} at {('least', 'most')[side]} {self.ends[side, place]:g} "
            f"(the nearest reaches {reached[side, place]:.4g})"
            for place, side in np.argwhere(excess.T > 0)
        )


def typical(*choices: np.ndarray) -> np.ndarray:
    """For each column, the median of the first choice that has positive numbers, or else one."""
    found = np.ones(choices[0].shape[1])
    for choice in reversed(choices):
        for place, column in enumerate(choice.T):
            if (usable := column[(column > 0) & (column < math.inf)]).size:
                found[place] = np.median(usable)
    return found
