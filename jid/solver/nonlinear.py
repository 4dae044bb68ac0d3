"""The certificate of a nonlinear fit: that of its linearisation, checked against the likelihood.

A bound of the linearised problem holds only if the likelihood rises as that problem says. So each
unknown's profile is followed until it rules out what lies beyond, and its bound is stretched by
as much as that took. An unknown whose profile stays flat has none, and neither has one in which
a second solution lies beyond that reach.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from jid.solver.certificate import Status
from jid.solver.recover import recover
from jid.solver.system import LinearSystem

# The chance, on each side, that the truth lies where the profile has ruled it out.
_CHANCE = 1e-5
# A residual is put down to a wrong model if noise would leave one so odd less often than this.
MISFIT = 1e-4
# The profile is first tried this far beyond where a parabola would do, and then at doubled steps.
_BEYOND, _DOUBLINGS = 1.4, 4
# A fit is as good as linear if no unknown may change by more than this share of its size.
_SMALL = 0.02
# A profile that seems to close only this many sizes away shows that a fit failed, and no more.
_FARTHEST = 100.0


class Linearised(NamedTuple):
    """A fit at its optimum.

    Attributes:
        errors: The standard errors under white noise; infinite for an unknown that is tied.
        sizes: The change in each unknown over which the model is far from linear.
        freedom: The degrees of freedom behind the size of the noise.
        surprise: The chance that noise alone leaves so odd a residual.
    """

    system: LinearSystem
    point: np.ndarray
    errors: np.ndarray
    sizes: np.ndarray
    low: np.ndarray
    high: np.ndarray
    freedom: float
    surprise: float

    @property
    def level(self) -> float:
        """The rise in χ² that rules a point out."""
        return float(stdtrit(self.freedom, _CHANCE) ** 2)

    @property
    def weak(self) -> np.ndarray:
        """Which unknowns may change by more than their size, where the linear theory is void."""
        return np.asarray(np.sqrt(self.level) * self.errors > self.sizes)


class Verdict(NamedTuple):
    """`reach` is how far from the optimum each unknown may lie, under white noise alone."""

    status: Status
    rank: int
    bounds: np.ndarray
    reach: np.ndarray

    def despite(self, gaps: np.ndarray) -> "Verdict":
        """The same, given a second solution at these distances that fits as well."""
        apart = abs(gaps) > self.reach
        status = Status.NOT_IDENTIFIABLE if self.status == Status.CERTIFIED else self.status
        return self._replace(status=status, bounds=np.where(apart, np.inf, self.bounds))


def certify(fit: Linearised, rise: Callable[[int, float], float]) -> Verdict:
    """`rise(place, value)` is that of χ² with one unknown held, and the others fitted anew."""
    found = recover(fit.system)
    status, rank = Status(int(found.certificate.status)), int(found.certificate.rank)
    reach = first = _BEYOND * np.sqrt(fit.level) * fit.errors
    if status in (Status.MISFIT, Status.INVALID) or fit.surprise < MISFIT:
        status = Status.INVALID if status == Status.INVALID else Status.MISFIT
        return Verdict(status, rank, np.full(len(first), np.inf), reach)
    # The solver takes the noise as known.
    bounds = np.asarray(found.certificate.error_bounds) * np.sqrt(fit.level) / -ndtri(_CHANCE)
    bounds = bounds + abs(np.asarray(found.coefficients) - fit.point)
    bounded = np.isfinite(bounds + first)
    if np.any(first > _SMALL * fit.sizes):
        reach = first.copy()
        for place in np.flatnonzero(bounded).tolist():
            reach[place] = _reach(fit, place, first[place], rise)
    bounds = np.where(bounded, np.maximum(bounds * np.maximum(reach / first, 1), reach), np.inf)
    if not np.isfinite(bounds).all():
        status = Status.NOT_IDENTIFIABLE
    return Verdict(status, rank, bounds, reach)


def _reach(fit: Linearised, place: int, first: float, rise: Callable[[int, float], float]) -> float:
    here, found = fit.point[place], first
    distances = first * 2.0 ** np.arange(_DOUBLINGS)
    for side, room in ((1, fit.high[place] - here), (-1, here - fit.low[place])):
        for distance in distances[distances <= _FARTHEST * fit.sizes[place]]:
            if distance >= room or rise(place, here + side * distance) >= fit.level:
                found = max(found, min(distance, room))
                break
        else:
            if np.isinf(found := max(found, room)):
                break
    return float(found)
