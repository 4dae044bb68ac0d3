"""Small holes in a field, filled by local polynomials along the axis that serves each best.

Filling is linear and part of the `Rule`, so noise passes through it, and a finer rule tests it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jid.runtime.arrays import NumArray, mean_where, namespace, norm
from jid.runtime.backend import stop_gradient, surely, totals
from jid.runtime.sparse import along, sparse
from jid.samples.line import Line
from jid.samples.quadrature import lagrange

# The samples in a polynomial and in a finer one, and how far from the hole they may lie.
_WIDTH, _FINER, _REACH = 6, 8, 8
# A longer run of holes may be an obstacle, in which the equation does not hold.
_LONGEST = 4
# By distance: -1, 1, -2, 2, …
_OFFSETS = (np.arange(1, _REACH + 1)[:, None] * [-1, 1]).reshape(-1, 1)


class Patches(NamedTuple):
    """The `places` in the flattened field, each one's `samples`, and two sets of `weights`."""

    places: NumArray
    samples: NumArray
    weights: NumArray
    filled: NumArray

    def fill(self, values: NumArray, finer: bool) -> NumArray:
        """The field may have leading axes."""
        xp, shape, size = namespace(values), self.filled.shape, self.filled.size
        matrix = sparse(
            self.weights[int(finer)][None], self.places[None], self.samples, (size, size)
        )
        flat = values.reshape(*values.shape[: values.ndim - len(shape)], size)
        return xp.where(self.filled, along(matrix, flat, -1).reshape(values.shape), values)


def patches_for(
    holes: NumArray, lines: Sequence[Line], fields: Sequence[NumArray]
) -> tuple[Patches | None, NumArray]:
    """`Patches`, unless there is nothing to fill, and the holes that stay."""
    xp = namespace(holes)
    short = [_in_short_run(holes, axis) for axis in range(holes.ndim)]
    wanted = xp.stack(short).any(axis=0).ravel()
    if surely(~wanted.any()):
        return None, holes
    places = np.flatnonzero(wanted) if xp is np else xp.arange(holes.size)
    options = []
    for axis, line in enumerate(lines):
        samples, weights, usable = _stencils(holes, line, axis, places)
        usable &= short[axis].ravel()[places]
        # The change under the finer polynomial tells how well this axis is resolved.
        gains, change = norm(stop_gradient(weights[0])), stop_gradient(weights[1] - weights[0])
        doubts = [
            abs((change * field.ravel()[samples]).sum(axis=0)) / field.std() for field in fields
        ]
        doubt = mean_where(xp.nan_to_num(xp.stack(doubts)).sum(axis=0) / norm(change), usable)
        options.append((xp.where(usable, gains * (doubt + 1e-12), np.inf), samples, weights))
    costs, samples, weights = (xp.stack(by_axis) for by_axis in zip(*options, strict=True))
    best, done = costs.argmin(axis=0), xp.isfinite(costs.min(axis=0))
    samples, weights = (
        xp.take_along_axis(by_axis, best.reshape(*[1] * (by_axis.ndim - 1), -1), 0)[0]
        for by_axis in (samples, weights)
    )
    filled = totals(done, places, holes.size).reshape(holes.shape) > 0
    return Patches(places, samples, weights * done, filled), holes & ~filled


def _in_short_run(holes: NumArray, axis: int) -> NumArray:
    """Whether each point is a hole with known values close by on both sides."""
    xp = namespace(holes)
    flat = xp.moveaxis(holes, axis, 0)
    padded = xp.pad(flat, [(_LONGEST,) * 2] + [(0, 0)] * (flat.ndim - 1), constant_values=True)
    length = flat.astype(np.int8)
    for way in (-1, 1):
        going = flat
        for distance in range(1, _LONGEST + 1):
            going = going & padded[_LONGEST + way * distance :][: len(flat)]
            length = length + going
    return xp.moveaxis(flat & (length <= _LONGEST), 0, axis)


def _stencils(
    holes: NumArray, line: Line, axis: int, places: NumArray
) -> tuple[NumArray, NumArray, NumArray]:
    """The nearest known samples along an axis, their weights, and whether they surround it."""
    xp, stride = namespace(holes), int(np.prod(holes.shape[axis + 1 :]))
    indices = places // stride % line.size
    reached = (indices + _OFFSETS).clip(line.first[indices], line.last[indices])
    known = (reached == indices + _OFFSETS) & ~holes.ravel()[places + (reached - indices) * stride]
    nearest = xp.argsort(~known, axis=0, stable=True)[:_FINER]
    reached, known = (xp.take_along_axis(each, nearest, 0) for each in (reached, known))
    nodes, ranks = line.position[reached] - line.position[indices], np.arange(_FINER)[:, None]
    both = [lagrange(nodes, known & (ranks < n), np.zeros((1, 1)))[0] for n in (_WIDTH, _FINER)]
    around = (nodes[:_WIDTH] < 0).any(axis=0) & (nodes[:_WIDTH] > 0).any(axis=0)
    return places + (reached - indices) * stride, xp.stack(both), known.all(axis=0) & around
