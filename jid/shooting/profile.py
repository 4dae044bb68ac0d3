"""`Profile`: an unknown's profile likelihood, followed to the ends of its interval."""

import equinox as eqx
import numpy as np

from jid.shooting.likelihood import MultipleShooting
from jid.shooting.optimum import Optimum
from jid.shooting.profiler import Profiler
from jid.solver.nonlinear import student_factor

_MOST_STEPS, _MOST_REFINEMENTS = 30, 8
# The root of the rise in χ² grows by about the first in a step, and ends within the second.
_STRIDE, _CLOSE = 0.5, 0.01
# A profile that is still flat this many e-folds away is taken to stay so.
_FARTHEST = 12.0


class Profile(eqx.Module):
    """The result of `Estimate.profile`.

    Attributes:
        name: The unknown.
        values: Those at which it was held, in order.
        rises: The rise in χ² at each, with the other unknowns fitted anew.
        threshold: The rise at which the interval ends.
        interval: Its ends. A side that the data leave open ends at the limit, or at infinity.
        linear: The interval that the standard error gives.
    """

    name: str = eqx.field(static=True)
    values: np.ndarray
    rises: np.ndarray
    threshold: float
    interval: tuple[float, float]
    linear: tuple[float, float]


def profile(optimum: Optimum, name: str, place: int, error: float, radius: float) -> Profile:
    """For an interval of so many standard errors. If those were widened, the threshold is too."""
    best, fit = optimum.best, optimum.linearised
    white, student = fit.errors[place], float(student_factor(fit.freedom))
    widened = max(error / student / white, 1.0) if 0 < white < np.inf else 1.0
    root = radius * student * widened
    here, found = float(best.point[place]), {float(best.point[place]): 0.0}
    first = min(white / fit.sizes[place] * widened, 1.0) * _STRIDE
    ends = [_end(best, place, side * first, root, found) for side in (-1, 1)]
    # The interval holds every second solution that passes the same test.
    for other, rise in optimum.rivals:
        if rise < root**2 and not ends[0] <= (there := float(other.point[place])) <= ends[1]:
            found[there], side = rise, np.sign(there - here)
            ends[int(side > 0)] = _end(other, place, side * first, root, found, rise)
    values, rises = np.array(sorted(found.items())).T
    linear = float(here - radius * error), float(here + radius * error)
    return Profile(name, values, rises, float(root**2), (ends[0], ends[1]), linear)


def _end(
    fit: MultipleShooting,
    place: int,
    step: float,
    root: float,
    found: dict[float, float],
    rise: float = 0.0,
) -> float:
    """Walk out from a `fit` that lies this `rise` above the best. `found` gains all the points."""
    unknowns, profiler, unit = fit.unknowns, Profiler(fit), fit.unknowns.units[place]
    limit = float((unknowns.high if step > 0 else unknowns.low)[place])
    origin = at = np.arcsinh(fit.point[place] / unit)
    height, beyond = np.sqrt(max(rise, 0.0)), None
    for turn in range(_MOST_STEPS + _MOST_REFINEMENTS):
        if beyond is None and (turn >= _MOST_STEPS or abs(at - origin) > _FARTHEST):
            return limit
        if beyond is not None:
            step = (beyond[0] - at) * np.clip((root - height) / (beyond[1] - height), 0.1, 0.9)
        value = float(np.clip(unit * np.sinh(at + step), unknowns.low[place], unknowns.high[place]))
        if np.isnan(further := profiler.rise(place, value, root**2 - rise)):
            return limit
        found[value] = rise + further
        there, reached = np.arcsinh(value / unit), np.sqrt(max(found[value], 0.0))
        if abs(reached - root) < _CLOSE * root or (value == limit and reached < root):
            return value
        if reached > root:
            beyond = there, min(reached, 4 * root)
        else:
            step *= np.clip(_STRIDE * root / 2 / max(reached - height, 1e-9), 0.5, 2.0)
            at, height, step = there, reached, np.clip(step, -1.0, 1.0)
    return float(unit * np.sinh(beyond[0])) if beyond else limit
