"""What a time integrator may have done to samples, without leaving much residual."""

from typing import Any, NamedTuple

import numpy as np

from jid.runtime.arrays import EPS, namespace, norm, ratio
from jid.runtime.linalg import left_inverse, triangle
from jid.solver.bounds import CHANCE

TRENDS = 4
# Roughness above this share of the spread is a sensor's: no one integrates so loosely.
_LOOSEST = 3e-4
# No one takes fixed steps so long that the classical Runge–Kutta method errs by more.
_LONGEST_STEPS = 1e-4
# The residual that an integrator may leave, against its bias; and the most that it ever does.
_ALLOWANCE, _LARGEST_ALLOWANCE = 10.0, 2e-2
# Step-size control can give a bias any shape, so this share of it may always hide.
_ALWAYS_HIDDEN = 0.25


class SmoothError(NamedTuple):
    """As in `Uncertainty`."""

    level: Any
    bias: Any
    allowance: Any


def smooth_error(white: Any, ripple: Any, turn: Any, held: bool) -> SmoothError:
    """From the samples' roughness, and the angle by which the signal turns in one of their steps.

    A method of order p leaves roughness hᵖ⁺¹ but bias hᵖ, and the worst in common use has p = 2.
    Its roughness looks white only if its steps are as short as the samples', and is then below
    turn³/4!; the bias also covers a ripple that noise hides. Fixed steps leave no roughness at all,
    and err as turn⁴, with the constant of a nonlinear system; a `held` input errs as turn².
    """
    xp = namespace(white, turn)
    limits = xp.stack([xp.minimum(turn**3 / 24, _LOOSEST), xp.asarray(_LOOSEST)])
    level, hidden = ripple + white / (1 + (white / limits) ** 6) + EPS
    stepping = turn**2 / 2 if held else xp.minimum(turn**4 / 4, _LONGEST_STEPS)
    allowance = xp.minimum(_ALLOWANCE * level ** (2 / 3), _LARGEST_ALLOWANCE)
    return SmoothError(level, hidden ** (2 / 3) + stepping, allowance)


def unseen_bias(bias: Any, columns: Any, terms: int, slopes: Any, bends: Any, top_rate: Any) -> Any:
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
    return xp.where(exposed > 0, ratio(residual, exposed), bias).clip(_ALWAYS_HIDDEN * bias, bias)


def trends(progress: Any) -> list[Any]:
    """The shapes that a drift may take as `progress` goes from 0 to 1, the constant first."""
    return [(2 * progress - 1) ** power for power in range(TRENDS)]


def drift(G: Any, tested_trends: Any, weights: Any, wavenumber: Any, level: Any) -> Any:
    """The trend of each term, less the share that is surely signal.

    An integrator's error in a conserved quantity adds up over the cycles of a record. In a long
    one it outgrows any local error, and would pass for a new direction in the dictionary.
    """
    xp, unit = namespace(G), ratio(tested_trends, norm(tested_trends))
    # The ridge keeps the fit defined when there are fewer rows than trends.
    padded = xp.concatenate([weights[:, None] * unit, np.sqrt(EPS) * np.eye(TRENDS)])
    shares = left_inverse(padded)[:, : len(unit)] * weights @ G
    # In a record of a cycle or two, the trend is the signal.
    survives = xp.maximum((3 / wavenumber) ** 4, level ** (1 / 3) / wavenumber)
    return (1 - xp.minimum(survives, 1.0)) * unit[:, 1:] @ shares[1:]
