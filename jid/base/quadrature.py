"""Piecewise-polynomial rules on any increasing grid: integrals, derivatives and differences."""

import functools
import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jid.base.arrays import norm


def _stencils(first: np.ndarray | Array, width: int, samples: int) -> Int[Array, "n width"]:
    """Runs of `width` neighbours from each `first` index on, pushed inside the grid."""
    return jnp.clip(first, 0, samples - width)[:, None] + jnp.arange(width)


def _barycentric(nodes: Float[Array, "n width"]) -> Float[Array, "n width"]:
    width = nodes.shape[1]
    gaps = (nodes - nodes[:, other, None] + (np.arange(width) == other) for other in range(width))
    return 1 / functools.reduce(operator.mul, gaps)


def _lagrange(nodes: Float[Array, "n width"], points: np.ndarray) -> Float[Array, "n points width"]:
    """The basis polynomials at points that are no nodes."""
    offsets = points[:, None] - nodes[:, None, :]
    return jnp.prod(offsets, axis=-1, keepdims=True) * _barycentric(nodes)[:, None, :] / offsets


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
    basis = _lagrange(nodes, fractions)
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
    nodes = (grid[stencils] - grid[:, None]) / reach
    weights, centre = _barycentric(nodes), stencils == index[:, None]
    own = jnp.sum(weights * centre, axis=1, keepdims=True)
    slopes = jnp.where(centre, 0.0, -weights / own / jnp.where(centre, 1.0, nodes)) / reach
    return _combine(values, axis, slopes - centre * slopes.sum(axis=1, keepdims=True), stencils)


def differences(values: Array, grid: Float[Array, " samples"], axis: int, order: int) -> Array:
    """Divided differences centred on each sample, scaled to pass white noise at its own size."""
    width = min(order + 1, len(grid))
    stencils = _stencils(jnp.arange(len(grid)) - width // 2, width, len(grid))
    return _differences(values, grid, axis, stencils)


def thinned_differences(
    values: Array, grid: Float[Array, " samples"], axis: int, order: int, strides: Sequence[int]
) -> tuple[Array, Int[Array, " n"]]:
    """The same on every `stride`-th sample, for all strides in a row, and each entry's stride.

    Stencils overlap by two thirds.
    """
    hop = max(order // 3, 1)
    ends = np.cumsum([((len(grid) - 1) // stride - order) // hop + 1 for stride in strides])
    index = jnp.arange(ends[-1])
    members = jnp.sum(index[:, None] >= ends, axis=1)
    places = index - jnp.asarray(np.r_[0, ends])[members]
    stencils = jnp.asarray(strides)[members, None] * (hop * places[:, None] + np.arange(order + 1))
    return _differences(values, grid, axis, stencils), members


def _differences(values: Array, grid: Array, axis: int, stencils: Array) -> Array:
    nodes = grid[stencils] - grid[stencils[:, :1]]
    weights = _barycentric(nodes / nodes[:, -1:])
    return _combine(values, axis, weights / norm(weights, axis=1)[:, None], stencils)


def _combine(values: Array, axis: int, weights: Array, stencils: Array) -> Array:
    """Apply stencils whose weights sum to zero; an offset in the values then cancels exactly."""
    neighbours = jnp.moveaxis(values, axis, -1)[..., stencils]
    changes = neighbours - neighbours[..., stencils.shape[1] // 2, None]
    return jnp.moveaxis(jnp.sum(weights * changes, axis=-1), -1, axis)
