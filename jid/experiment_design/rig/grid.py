"""The times that a run steps onto, and how its inputs and readings relate to them."""

from collections.abc import Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from jid.experiment_design.rig.information import moments_of
from jid.runtime.arrays import NumArray, namespace

# Times closer than this share of the later one are the same.
_SAME = 1e-10
# Where steps start short, each is this much longer than the one before.
_GROWTH = 1.12
_CUBIC = np.arange(4)


class Schedule(eqx.Module):
    """The even samples of a run, as seen from its `nodes`, and the `memory` of their noise."""

    nodes: Float[np.ndarray, " nodes"]
    memory: Float[np.ndarray, " sensors"] | None
    counts: Float[np.ndarray, " nodes"]
    worth: Float[np.ndarray, "sensors nodes 1"]

    def __init__(self, nodes: np.ndarray, samples: np.ndarray, memory: np.ndarray) -> None:
        """A sample between two nodes counts for both. The last node may be repeated."""
        distinct, spacing = np.unique(nodes), samples[1]
        places = np.interp(samples, distinct, np.arange(len(distinct)))
        below = np.minimum(places.astype(int), len(distinct) - 2)
        shares = np.r_[below + 1 - places, places - below]
        self.nodes, self.counts = nodes, np.bincount(np.r_[below, below + 1], shares, len(nodes))
        memory = np.maximum(memory, _SAME * spacing)
        self.memory = memory if memory.max() > _SAME * spacing else None
        # Noise at intervals h has the power h / tanh(h / 2τ) at low frequencies. Where nodes are
        # sparser than the samples, they are weighed so that they keep the samples' power.
        gaps = np.pad(np.gradient(distinct), (0, len(nodes) - len(distinct))).clip(min=spacing)
        at_samples, at_nodes = (h / np.tanh(h / (2 * memory[:, None])) for h in (spacing, gaps))
        self.worth = (self.counts * np.sqrt(at_samples / at_nodes))[..., None]

    def moments(
        self,
        slopes: Float[NumArray, "*runs nodes sensors unknowns"],
        times: Float[NumArray, "*runs times"],
        places: Int[NumArray, "*runs times 4"],
    ) -> NumArray:
        """From the readings at these `times`, in order, or from the even ones if there are none."""
        if not times.shape[-1]:
            return moments_of(slopes, self.nodes, self.memory, self.counts, self.worth)
        xp, flat = namespace(slopes), places.reshape(*places.shape[:-2], -1, 1, 1)
        near = xp.take_along_axis(slopes, flat, axis=-3).reshape(*places.shape, *slopes.shape[-2:])
        weights = cubic_weights(xp.asarray(self.nodes)[places], times)
        return moments_of(xp.sum(weights[..., None, None] * near, axis=-3), times, self.memory)


def nodes_of(duration: float, step: float, first: float, stops: Sequence[np.ndarray]) -> np.ndarray:
    """From zero to `duration` by way of all `stops`, in steps that grow from `first` to `step`."""
    count = max(int(np.ceil(np.log(step / first) / np.log(_GROWTH))), 0)
    graded = np.cumsum(first * _GROWTH ** np.arange(count))
    ends = np.sort(np.concatenate([[0.0], graded, *stops]))
    ends = np.r_[ends[(ends >= 0) & (ends < duration)], duration]
    ends = ends[np.r_[np.diff(ends) > _SAME * ends[1:], True]]
    parts = np.ceil(np.diff(ends) / step * (1 - 1e-6)).astype(int)
    return np.interp(np.arange(parts.sum() + 1), np.r_[0, np.cumsum(parts)], ends)


def nearest(nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
    return np.rint(np.interp(times, nodes, np.arange(len(nodes)))).astype(int)


def around(nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The places of the four nodes around each time."""
    return np.clip(np.searchsorted(nodes, times) - 2, 0, len(nodes) - 4)[..., None] + _CUBIC


def cubic_weights(nodes: Float[NumArray, "*times 4"], times: NumArray) -> NumArray:
    """Lagrange's weight for each of the four nodes around a time."""
    xp = namespace(nodes, times)
    others = (xp.roll(nodes, shift, axis=-1) for shift in (1, 2, 3))
    first, second, third = ((times[..., None] - other) / (nodes - other) for other in others)
    return first * second * third


def highest(times: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The peak along the last axis, with that of a parabola through each local maximum."""
    lengths = np.diff(times)
    slopes = np.diff(values) / lengths
    before, after = slopes[..., :-1], slopes[..., 1:]
    span, turns = lengths[:-1] + lengths[1:], (before > 0) & (after < 0)
    middle = (before * lengths[1:] + after * lengths[:-1]) / span
    rise = middle**2 * span / (4 * np.where(turns, before - after, np.inf))
    return np.maximum(values.max(axis=-1), (values[..., 1:-1] + rise).max(axis=-1))
