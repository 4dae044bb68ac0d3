"""Piecewise-polynomial rules on any increasing grid: integrals, derivatives and differences."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jid.runtime.arrays import namespace, norm


def _stencils(first: np.ndarray | Array, width: int, samples: int) -> Int[Array, "n width"]:
    """Runs of `width` neighbours from each `first` index on, pushed inside the grid."""
    return jnp.clip(first, 0, samples - width)[:, None] + jnp.arange(width)


def _barycentric(nodes: Any) -> Any:
    width = nodes.shape[1]
    gaps = (nodes - nodes[:, other, None] + (np.arange(width) == other) for other in range(width))
    return 1 / functools.reduce(operator.mul, gaps)


def lagrange(nodes: Any, points: np.ndarray) -> Any:
    """(n, points, width): the basis polynomials of each row of `nodes`."""
    offsets = points[:, None] - nodes[:, None, :]
    # At a node, the offset that stands in for zero cancels.
    offsets = offsets + 1e-100 * (offsets == 0)
    return offsets.prod(axis=-1, keepdims=True) * _barycentric(nodes)[:, None, :] / offsets


def slope_weights(nodes: Any) -> Any:
    """The slope at zero, which is one of the nodes in each row."""
    xp, weights, centre = namespace(nodes), _barycentric(nodes), nodes == 0
    own = xp.sum(weights * centre, axis=1, keepdims=True)
    slopes = xp.where(centre, 0.0, -weights / own / xp.where(centre, 1.0, nodes))
    return slopes - centre * slopes.sum(axis=1, keepdims=True)


def difference_weights(nodes: Any) -> Any:
    """The divided difference, scaled to pass white noise at its own size."""
    weights = _barycentric((nodes - nodes[:, :1]) / (nodes[:, -1:] - nodes[:, :1]))
    return weights / norm(weights, axis=1)[:, None]


def interval_rule(
    grid: Float[Array, " samples"], width: int, points: int, paired: bool = False
) -> tuple[Float[Array, "n points"], Float[Array, "n points width"], Int[Array, "n width"]]:
    """Gauss points in each interval, and the weight there of each of `width` nearby samples.

    Summed over the points, these integrate the local interpolant. On an even grid that is the
    trapezoid rule with Gregory-like end corrections, of order `width`. With `paired`, two
    intervals share a stencil, and a width of 3 gives Simpson's rule.
    """
    width = min(width, len(grid))
    intervals = jnp.arange(len(grid) - 1)
    first = intervals - intervals % 2 if paired else intervals + 1 - width // 2
    stencils = _stencils(first, width, len(grid))
    steps = jnp.diff(grid)[:, None]
    nodes = (grid[stencils] - grid[:-1, None]) / steps
    abscissae, weights = np.polynomial.legendre.leggauss(points)
    fractions = (abscissae + 1) / 2
    basis = lagrange(nodes, fractions)
    return grid[:-1, None] + steps * fractions, basis * (steps * weights / 2)[..., None], stencils


def nodal_weights(
    grid: Float[Array, " samples"], width: int, paired: bool = False
) -> Float[Array, " samples"]:
    _, weights, stencils = interval_rule(grid, width, (width + 1) // 2, paired)
    return jnp.zeros_like(grid).at[stencils].add(weights.sum(axis=1))


def differentiate(values: Array, grid: Float[Array, " samples"], axis: int, width: int) -> Array:
    """The slope at each sample of the polynomial through its `width` neighbours."""
    width = min(width, len(grid))
    index = jnp.arange(len(grid))
    stencils = _stencils(index - width // 2, width, len(grid))
    reach = grid[stencils[:, -1:]] - grid[stencils[:, :1]]
    slopes = slope_weights((grid[stencils] - grid[:, None]) / reach) / reach
    return _combine(values, axis, slopes, stencils)


class Ruler(NamedTuple):
    """Differences along one unbroken axis, in JAX. `series.Line` has the same methods."""

    grid: Float[Array, " samples"]

    def near_ends(self, reach: int) -> np.ndarray:
        index = np.arange(len(self.grid))
        return np.minimum(index, index[::-1]) < reach

    def differences(self, values: Array, axis: int, order: int) -> Array:
        """Divided differences around each sample, scaled to pass white noise at its own size."""
        width = min(order + 1, len(self.grid))
        stencils = _stencils(jnp.arange(len(self.grid)) - width // 2, width, len(self.grid))
        return _combine(values, axis, difference_weights(self.grid[stencils]), stencils)

    def by_stride(self, values: Array, axis: int, order: int) -> Float[Array, " strides"]:
        """The RMS difference on every sample, every second, every fourth, and so on."""
        strides = [2**power for power in range(32) if len(self.grid) // 2**power >= order + 4]
        if not strides:
            return jnp.zeros(0)
        # The stencils of all strides go in one row, and overlap by two thirds.
        hop = max(order // 3, 1)
        ends = np.cumsum(
            [((len(self.grid) - 1) // stride - order) // hop + 1 for stride in strides]
        )
        index = jnp.arange(ends[-1])
        members = jnp.sum(index[:, None] >= ends, axis=1)
        places = hop * (index - jnp.asarray(np.r_[0, ends])[members])
        stencils = jnp.asarray(strides)[members, None] * (places[:, None] + np.arange(order + 1))
        rough = _combine(values, axis, difference_weights(self.grid[stencils]), stencils)
        squares = jnp.moveaxis(rough**2, axis, 0).reshape(len(members), -1).mean(axis=1)
        totals = jax.ops.segment_sum(jnp.c_[squares, jnp.ones_like(squares)], members, len(strides))
        return jnp.sqrt(totals[:, 0] / totals[:, 1])


def _combine(values: Array, axis: int, weights: Array, stencils: Array) -> Array:
    """Apply stencils whose weights sum to zero; an offset in the values then cancels exactly."""
    neighbours = jnp.moveaxis(values, axis, -1)[..., stencils]
    changes = neighbours - neighbours[..., stencils.shape[1] // 2, None]
    return jnp.moveaxis(jnp.sum(weights * changes, axis=-1), -1, axis)
