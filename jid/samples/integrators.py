"""What a time integrator may have done to samples, without leaving much residual."""

from typing import NamedTuple

import numpy as np

from jid.runtime.arrays import EPS, NumArray, namespace, norm, ratio
from jid.runtime.linalg import left_inverse, triangle
from jid.samples.roughness import Roughness
from jid.solver.margins import ALWAYS_HIDDEN, CHANCE, FADE, HIDDEN, LOOSEST, VISIBLE


class SmoothError(NamedTuple):
    """As in `Uncertainty`."""

    level: NumArray
    bias: NumArray
    allowance: NumArray
    evident: NumArray
    stepping: NumArray


def smooth_error(rough: Roughness, turn: NumArray, retimed: bool) -> SmoothError:
    """From the samples' roughness, and the angle by which the signal turns in one of their steps.

    A method of order p leaves roughness hᵖ⁺¹ but bias hᵖ, and the worst in common use has p = 2.
    Its roughness looks white only if its steps are as short as the samples', and is then below
    turn³/4!; the bias also covers a ripple that noise hides. Fixed steps leave no roughness at all,
    and err as turn⁴, with the constant of a nonlinear system; a `retimed` channel errs as turn².
    """
    xp, white = namespace(rough.white, turn), rough.white
    limits = xp.stack([xp.minimum(turn**3 / 24, LOOSEST), xp.asarray(LOOSEST)])
    level, hidden = rough.ripple + white / (1 + (white / limits) ** FADE) + EPS
    stepping = xp.minimum(turn**4 / 4, LOOSEST)
    bias = hidden ** (2 / 3) + (turn**2 / 2 if retimed else stepping)
    signs = xp.maximum(xp.stack([level, rough.ripple]), rough.filtered)
    allowance, evident = (HIDDEN * signs ** (2 / 3)).clip(max=VISIBLE)
    # An error that comes with roughness is no fixed step's.
    stepping = (stepping - HIDDEN**2 * level).clip(min=0.0)
    return SmoothError(level, bias, allowance, evident, stepping)


def unseen_bias(
    bias: NumArray,
    columns: NumArray,
    terms: int,
    slopes: NumArray,
    bends: NumArray,
    top_rate: NumArray,
) -> NumArray:
    """As much of a `bias` as the residual leaves room for. All arrays are tested and weighted.

    A method's bias has the shape of a third or higher derivative, the `bends`. Linear dynamics
    absorb that whole, as a damping or a shift of frequency; otherwise some of it would show.
    """
    xp, targets = namespace(columns), columns.shape[1] - terms
    both = xp.column_stack([columns, bends])
    outside, sizes = norm(triangle(both)[terms:, terms:]), norm(both)[terms:]
    residual = ratio(outside, sizes)[:targets].max()
    # The data's own error, differentiated twice more, is no sign that bias would show.
    magnified = CHANCE * residual * top_rate**2 * norm(slopes)
    exposed = ratio(outside[targets:] - magnified, sizes[targets:]).min()
    return xp.where(exposed > 0, ratio(residual, exposed), bias).clip(ALWAYS_HIDDEN * bias, bias)


def trends(progress: NumArray) -> list[NumArray]:
    """The shapes that a drift may take as `progress` goes from 0 to 1, Legendre's polynomials."""
    x = 2 * progress - 1
    return [x**0, x, (3 * x**2 - 1) / 2, (5 * x**3 - 3 * x) / 2]


TRENDS = len(trends(np.zeros(())))


def drift(
    G: NumArray, tested_trends: NumArray, weights: NumArray, wavenumber: NumArray, level: NumArray
) -> NumArray:
    """The trend of each term, less the share that is surely signal.

    An integrator's error in a conserved quantity adds up over the cycles of a record. In a long
    one it outgrows any local error, and would pass for a new direction in the dictionary.
    """
    xp, unit = namespace(G), ratio(tested_trends, norm(tested_trends))
    # The ridge keeps the fit defined when there are fewer rows than trends.
    padded = xp.concatenate([weights[:, None] * unit, np.sqrt(EPS) * np.eye(TRENDS)])
    shares = left_inverse(padded)[:, : len(unit)] * weights @ G
    # In a record of a cycle or two, the trend is the signal.
    survives = xp.maximum(((TRENDS - 1) / wavenumber) ** 4, level ** (1 / 3) / wavenumber)
    return (1 - xp.minimum(survives, 1.0)) * unit[:, 1:] @ shares[1:]
