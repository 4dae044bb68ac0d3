"""Weights of local polynomials, for `nodes` `(width, n)` of which only the `used` ones count."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import leggauss

from jid.runtime.arrays import NumArray, namespace, ratio

WIDEST = 10
_FEW_NODES = 1_000


class Quadrature(NamedTuple):
    """Local polynomials through `width` samples, or all of a short stretch but the `spare` ones.

    With `paired`, two steps share a polynomial, and a width of 3 gives Simpson's rule.
    """

    width: NumArray | int
    spare: int = 2
    paired: bool = False

    @property
    def finer(self) -> "Quadrature":
        """A better rule, against which this one's error is measured."""
        return Quadrature(WIDEST if self.paired else self.width + 2, spare=0)


QUADRATURES = {"high-order": Quadrature(8), "simpson": Quadrature(3, paired=True)}


@functools.cache
def gauss(points: int) -> tuple[np.ndarray, np.ndarray]:
    """Places and weights on [0, 1], as columns."""
    places, weights = leggauss(points)
    return (places[:, None] + 1) / 2, weights[:, None] / 2


def _barycentric(nodes: NumArray, used: NumArray) -> NumArray:
    xp, places = namespace(nodes, used), np.arange(len(nodes))[:, None]
    if xp is not np or nodes.size <= _FEW_NODES:
        others = used[:, None] & (places[:, None] != places)
        product = xp.where(others & used, nodes - nodes[:, None], 1.0).prod(axis=0)
    else:
        # One factor at a time, the arrays stay in the cache.
        product = np.ones(nodes.shape)
        for other, node in enumerate(nodes):
            product *= np.where(used[other] & used & (places != other), nodes - node, 1.0)
    return used / product


def lagrange(nodes: NumArray, used: NumArray, points: np.ndarray) -> NumArray:
    """(points, width, n): the basis polynomials at a column of `points`."""
    offsets = points[:, None] - nodes
    # At a node, the offset that stands in for zero cancels.
    offsets = namespace(nodes).where(used, offsets + 1e-100 * (offsets == 0), 1.0)
    return offsets.prod(axis=1, keepdims=True) / offsets * _barycentric(nodes, used)


def blurred(nodes: NumArray, used: NumArray, blur: float) -> NumArray:
    """The value at zero, plus `blur` times the second difference there."""
    before, here, after = lagrange(nodes, used, np.array([[-1.0], [0.0], [1.0]]))
    return here + blur * (before - 2 * here + after)


def slope_weights(nodes: NumArray, used: NumArray) -> NumArray:
    """The slope at zero, which is one of the nodes."""
    weights, centre = _barycentric(nodes, used), used & (nodes == 0)
    slopes = ratio(-weights, (weights * centre).sum(axis=0) * nodes)
    return slopes - centre * slopes.sum(axis=0)


def difference_weights(nodes: NumArray, used: NumArray) -> NumArray:
    """The divided difference, scaled to pass white noise at its own size."""
    weights = _barycentric(ratio(nodes - nodes[0], nodes[-1] - nodes[0]), used)
    return weights / (weights**2).sum(axis=0) ** 0.5


@functools.cache
def even_difference_weights(order: int) -> NumArray:
    """The same for equal steps."""
    places = np.arange(order + 1.0)[:, None]
    return difference_weights(places, places >= 0)[:, 0]
