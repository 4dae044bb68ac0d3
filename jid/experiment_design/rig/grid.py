"""The times that a run steps onto, and how values and readings between them are shared out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# Times closer than this share of the later one are the same.
_SAME = 1e-10
# Where steps start short, each is this much longer than the one before.
_GROWTH = 1.12
_CUBIC = np.arange(4)


def nodes_of(duration: float, step: float, first: float, stops: Sequence[np.ndarray]) -> np.ndarray:
    """From zero to `duration` by way of all `stops`, in steps that grow from `first` to `step`."""
    count = max(int(np.ceil(np.log(step / first) / np.log(_GROWTH))), 0)
    graded = np.cumsum(first * _GROWTH ** np.arange(count))
    ends = np.sort(np.concatenate([[0.0], graded, *stops]))
    ends = np.r_[ends[ends < duration], duration]
    ends = ends[np.r_[np.diff(ends) > _SAME * ends[1:], True]]
    parts = np.ceil(np.diff(ends) / step * (1 - 1e-6)).astype(int)
    return np.interp(np.arange(parts.sum() + 1), np.r_[0, np.cumsum(parts)], ends)


def padded(nodes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The starts and lengths of `count` steps. Those from the last node on have no length."""
    times = np.pad(nodes, (0, count - len(nodes)), mode="edge")
    return times, np.diff(times, append=times[-1])


def nearest(nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
    return np.rint(np.interp(times, nodes, np.arange(len(nodes)))).astype(int)


def counts(nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
    """For each row of `times`, the readings at each node. One between two counts for both."""
    places = np.interp(times, nodes, np.arange(len(nodes)))
    below = np.minimum(places.astype(int), len(nodes) - 2)
    weights = np.stack([below + 1 - places, places - below], axis=-1)
    return shared_out(below[..., None] + [0, 1], weights, len(nodes))


def cubic_weights(nodes: np.ndarray, times: Any) -> tuple[np.ndarray, np.ndarray]:
    """The four nodes around each time, and Lagrange's weight for each. Times may be complex."""
    first = np.clip(np.searchsorted(nodes, times.real) - 2, 0, len(nodes) - 4)
    places = first[..., None] + _CUBIC
    around, weights = nodes[places], np.ones(places.shape, times.dtype)
    for shift in _CUBIC[1:]:
        other = np.roll(around, shift, axis=-1)
        weights *= (times[..., None] - other) / (around - other)
    return places, weights


def shared_out(places: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """For each row, the sum of the `weights` that each of `count` nodes gets."""
    rows = count * np.arange(len(places))[:, None]
    flat = places.reshape(len(places), -1) + rows
    return np.bincount(flat.ravel(), weights.ravel(), count * len(places)).reshape(-1, count)


def highest(times: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The peak along the last axis, with that of a parabola through each local maximum."""
    lengths = np.diff(times)
    slopes = np.diff(values) / lengths
    before, after = slopes[..., :-1], slopes[..., 1:]
    span, turns = lengths[:-1] + lengths[1:], (before > 0) & (after < 0)
    middle = (before * lengths[1:] + after * lengths[:-1]) / span
    rise = middle**2 * span / (4 * np.where(turns, before - after, np.inf))
    return np.maximum(values.max(axis=-1), (values[..., 1:-1] + rise).max(axis=-1))
