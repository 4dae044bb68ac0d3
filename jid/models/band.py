"""A confidence band: the envelope of runs from the rim of the region that the data allow.

For each value, the linear theory says in which direction from the fit it is largest. The model is
then run from the rim in that direction. So a band bends as the model does, and keeps its limits.
"""

import numpy as np
from scipy.special import stdtrit

from jid.models.prediction import Prediction
from jid.models.summary import EstimateSummary
from jid.runtime.arrays import norm, ratio
from jid.shooting.unknowns import spans_decades
from jid.solver.nonlinear import student_factor

# Directions are added until one lies this close to each value's own, or they are this many.
_CLOSE, _MOST = 0.997, 96
_RTOL = 1e-8


def checked_radius(summary: EstimateSummary, level: float) -> float:
    """How many standard errors an interval of this `level` reaches."""
    if not 0 < level < 1:
        raise ValueError(f"level is a chance between 0 and 1, not {level!r}.")
    return float(-stdtrit(summary.freedom, (1 - level) / 2) / student_factor(summary.freedom))


def intervals_of(summary: EstimateSummary, level: float) -> np.ndarray:
    """`(unknowns, 2)`, within the limits."""
    point, moves = summary.point, checked_radius(summary, level) * summary.standard_errors
    with np.errstate(all="ignore"):
        return _moved(point, np.array([-moves, moves]), summary.low, summary.high).T


def band_of(
    summary: EstimateSummary,
    places: list[int],
    prediction: Prediction,
    level: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values, and their band. The `prediction` has the unknowns at these `places`."""
    if not places:
        values = prediction.values(np.zeros((1, 0)), _RTOL)[0]
        return values, values, values
    slopes = prediction.slopes(summary.point[places], _RTOL)
    point, low, high = (x[places] for x in (summary.point, summary.low, summary.high))
    radius, gradients = checked_radius(summary, level), slopes.reshape(-1, len(places))
    factor = np.asarray(np.linalg.qr(summary.factor[places].T, "r")).T
    ends = np.array([low, high])
    room = np.where(spans_decades(low, high), point * np.log(ends / point), ends - point)
    directions = _covering(np.nan_to_num(gradients) @ factor)
    moves = [factor @ _rim(a, factor, room, radius) for a in (*directions, *-directions)]
    points = _moved(point, np.reshape(moves, (-1, len(places))), low, high)
    runs = prediction.values(np.vstack([point, points, summary.rivals[:, places]]), _RTOL)
    ties = summary.ties._replace(
        changes=summary.ties.changes[:, places], scales=summary.ties.scales[places]
    )
    unknown = ties.move(gradients).reshape(runs.shape[1:]) | np.isnan(runs).any(axis=0)
    lowest = np.where(unknown, -np.inf, runs.min(axis=0))
    return runs[0], lowest, np.where(unknown, np.inf, runs.max(axis=0))


def _moved(point: np.ndarray, moves: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """By factors, where the limits span decades."""
    moved = np.where(spans_decades(low, high), point * np.exp(moves / point), point + moves)
    return np.asarray(moved.clip(low, high))


def _covering(directions: np.ndarray) -> np.ndarray:
    unit = ratio(directions, norm(directions, axis=1)[:, None])
    closest, chosen = np.where(unit.any(axis=1), 0.0, 1.0), list[int]()
    while closest.min() < _CLOSE and len(chosen) < _MOST:
        chosen.append(int(closest.argmin()))
        closest = np.maximum(closest, abs(unit @ unit[chosen[-1]]))
    return np.asarray(unit[chosen])


def _rim(direction: np.ndarray, factor: np.ndarray, room: np.ndarray, radius: float) -> np.ndarray:
    """The farthest point of a ball in a `direction`, of those that `factor` keeps in `room`."""
    found, stopped, ends = radius * direction, list[int](), list[float]()
    for _ in range(len(factor)):
        moves = factor @ found
        beyond = ratio(abs(moves - moves.clip(*room)), norm(factor, axis=1))
        if beyond.max() < 1e-6:
            break
        stopped.append(int(beyond.argmax()))
        ends.append(moves.clip(*room)[stopped[-1]])
        inverse = np.linalg.pinv(factor[stopped])
        base, free = inverse @ ends, direction - inverse @ (factor[stopped] @ direction)
        if norm(base) > radius:
            return np.asarray(base * radius / norm(base))
        free *= norm(free) > 1e-8
        found = base + np.sqrt(radius**2 - base @ base) * ratio(free, norm(free))
    return np.asarray(found)
