"""`Surface`: the deviance of many points at once, under the laws and the priors.

An unknown that only multiplies some readings, or their deviations, is a *factor*. It needs no
integration, and is set to its best value wherever the others stand. That takes the gains and the
levels of noise out of a search, which are often half of its unknowns.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from jid.formula.dynamics import Dynamics
from jid.formula.expression import Call, Expression, Name
from jid.formula.substitution import names_of
from jid.integrate.stepping import Control
from jid.runtime.arrays import ratio
from jid.shooting.descent import Quadratics, quadratics_of
from jid.shooting.laws import LEAST_SHARE, Laws, Scoring, logarithm, scored
from jid.shooting.segments import Segments
from jid.shooting.unknowns import Unknowns, padded
from jid.solver.noise import LAPLACE

# A step may change a factor this many times as much as another unknown, for the same damping.
FREER = 30.0
# A rough fit compares logarithms down to this share of a sensor's usual reading, to this precision.
_FAINT, _ROUGH = 0.03, 0.2


class Evaluated(NamedTuple):
    """The `points` have their factors set anew."""

    points: np.ndarray
    quadratics: Quadratics


class Surface:
    """Arrays run over the points, and then over the readings.

    Attributes:
        gains, levels: For each reading, the factor of its mean and that of its deviation, or −1.
            A gain may also multiply the deviation, where it is `carried`.
        reach: What a relative step is multiplied by, for each unknown.
    """

    def __init__(
        self, segments: Segments, unknowns: Unknowns, laws: Laws | None, noise: np.ndarray
    ) -> None:
        """A sensor with no law has this constant `noise`."""
        self.segments, self.unknowns, field = segments, unknowns, segments.field
        self.runs, self.rows, self.sensors = np.nonzero(~np.isnan(segments.steps.observed))
        self.observed = segments.steps.observed[self.runs, self.rows, self.sensors]
        self.families = np.array(laws.families if laws else [""] * len(noise))[self.sensors]
        self.noise, self.lawful = noise[self.sensors], self.families != ""
        self.logged = np.isin(self.sensors, segments.track.logarithmic)
        self.readings = np.where(self.logged, np.exp(self.observed), self.observed)
        sizes = [abs(self.readings[self.sensors == sensor]) for sensor in range(len(noise))]
        self.least = LEAST_SHARE * np.array([x.min(initial=1e300) for x in sizes])[self.sensors]
        usual = np.array([np.median(x[x > 0]) if x.any() else 1.0 for x in sizes])
        self.faint = _FAINT * usual[self.sensors]

        self.gains, self.levels, self.carried = self._factors(field)
        factors = np.isin(np.arange(len(unknowns.low)), [self.gains, self.levels])
        self.reach = np.where(factors, FREER, 1.0)
        free = padded(~factors, False)[unknowns.places]
        order = np.argsort(~free, axis=1, kind="stable")[:, : free.sum(axis=1).max()]
        self.wanted = np.where(np.take_along_axis(free, order, axis=1), order, -1)
        lift = np.take_along_axis(unknowns.select, order[..., None], axis=1)
        self.lift = (lift * (self.wanted >= 0)[..., None])[self.runs]
        columns = unknowns.columns[self.runs if unknowns.own.size else 0 * self.runs]
        self.by_gain, self.by_level = (
            (columns == x[:, None]) & (columns >= 0) for x in (self.gains, self.levels)
        )
        self._sums = [_summing(x, len(factors)) for x in (self.gains, self.levels)]

    def __call__(
        self, points: np.ndarray, lanes: tuple[np.ndarray, ...], control: Control, rough: np.ndarray
    ) -> Evaluated:
        """`lanes` holds the starts, parameters and nudging. A `rough` point ignores the laws."""
        starts, values, nudging = lanes
        wanted = np.tile(self.wanted, (len(points), 1))
        found = self.segments.marched(starts, values, control, True, nudging, wanted).sensors
        found = found.reshape(len(points), -1, *found.shape[1:])
        means, scales = found[:, self.runs, self.rows, self.sensors], None
        deviations = np.broadcast_to(self.noise, means.shape[:2])
        if self.lawful.any():
            scales = found[:, self.runs, self.rows, self.sensors + found.shape[3] // 2]
            deviations = np.where(self.lawful, abs(scales[..., 0]), deviations)
            scales = np.where(self.lawful[:, None], scales[..., 1:] / scales[..., :1], 0.0)
        points, gains, deviations = self._rescaled(points, means[..., 0], deviations, rough)
        means = means * gains[..., None]

        score = self._scored(means[..., 0], deviations, rough)
        gains, levels = (padded(1 / points)[:, x, None] for x in (self.gains, self.levels))
        slopes = self._lifted(means[..., 1:]) + self.by_gain * (gains * means[..., :1])
        rows = [np.dstack([-score.weights[..., None] * slopes, score.residuals])]
        if scales is not None and (scales.any() or self.by_level.any() or self.carried.any()):
            slopes = self._lifted(scales) + self.by_level * levels
            slopes += self.by_gain * (gains * self.carried[:, None])
            # Far from the data, scoring would overshoot a deviation by decades.
            loud = np.maximum(np.mean(score.residuals**2, axis=1, keepdims=True), 1.001)
            firmer = np.sqrt((loud - 1) / np.log(loud))
            stiffness, spreads = score.stiffness * firmer, score.spreads / firmer
            rows.append(np.dstack([-stiffness[..., None] * slopes, spreads]))
        squares = sum(map(self._squares, rows), np.zeros(()))
        squares[..., -1, -1] = 0.0
        deviance, gradient, roots = self.unknowns.penalty(points)
        shared = np.arange(gradient.shape[1])
        squares[:, 0, -1, -1] = score.deviances.sum(axis=1) + deviance
        squares[:, 0, shared, shared] += roots**2
        squares[:, 0, -1, shared] = squares[:, 0, shared, -1] = squares[:, 0, shared, -1] + gradient
        sizes = self.unknowns.sizes(points) * self.reach
        return Evaluated(points, quadratics_of(squares, sizes, self.unknowns))

    def _scored(self, means: np.ndarray, deviations: np.ndarray, rough: np.ndarray) -> Scoring:
        """Its weights are for a change in the mean itself."""
        values, slopes = means, np.ones(())
        if self.logged.any():
            logs, slopes = logarithm(means, self.least)
            values, slopes = np.where(self.logged, logs, means), np.where(self.logged, slopes, 1.0)
        score = scored(self.families, self.observed, values, deviations)
        score = score._replace(weights=score.weights * slopes)
        if rough.any():
            misses = np.arcsinh(self.readings / self.faint) - np.arcsinh(means[rough] / self.faint)
            weights = 1 / (_ROUGH * np.hypot(means[rough], self.faint))
            others = misses / _ROUGH, weights, 0.0, 0.0, (misses / _ROUGH) ** 2
            for part, other in zip(score, others, strict=True):
                part[rough] = other
        return score

    def _rescaled(
        self, points: np.ndarray, means: np.ndarray, deviations: np.ndarray, rough: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The points with better factors, what that multiplies the means by, and the deviations."""
        by_gain, by_level = self._sums
        gains, low, high = np.ones_like(means), self.unknowns.low, self.unknowns.high

        def allowed(shares: np.ndarray) -> np.ndarray:
            moved = np.clip(points * shares.clip(1e-30, 1e30), low, high)
            return np.where(np.isfinite(moved / points) & (self.reach > 1), moved / points, 1.0)

        def levelled() -> np.ndarray:
            squares = self._scored(means * gains, deviations, rough).residuals ** 2
            counts, laplace = by_level.sum(axis=0), (self.families == LAPLACE) @ by_level > 0
            shares = ratio(squares @ by_level, counts) ** np.where(laplace, 1.0, 0.5)
            return allowed(np.where((counts > 0) & ~rough[:, None], shares, 1.0))

        for last in (False, False, True) if by_gain.nnz else (True,):
            if by_level.nnz:
                points = points * (shares := levelled())
                deviations = deviations * padded(shares, 1.0)[:, self.levels]
            if last:
                break
            before = self._scored(means * gains, deviations, rough)
            pulls = before.weights * means * gains
            steps = ratio((pulls * before.residuals) @ by_gain, pulls**2 @ by_gain)
            in_logs = (self.logged @ by_gain > 0) | rough[:, None]
            shares = allowed(
                np.where(in_logs, np.exp(steps.clip(-20, 20)), (1 + steps).clip(1e-12))
            )
            more = padded(shares, 1.0)[:, self.gains]
            after = self._scored(means * gains * more, deviations * more**self.carried, rough)
            shares = np.where((after.deviances - before.deviances) @ by_gain < 0, shares, 1.0)
            points, more = points * shares, padded(shares, 1.0)[:, self.gains]
            gains, deviations = gains * more, deviations * more**self.carried
        return points.clip(low, high), gains, deviations

    def _lifted(self, slopes: np.ndarray) -> np.ndarray:
        return np.asarray((slopes.swapaxes(0, 1) @ self.lift).swapaxes(0, 1))

    def _squares(self, rows: np.ndarray) -> np.ndarray:
        if not self.unknowns.own.size:
            return np.asarray((rows.mT @ rows)[:, None])
        found = np.zeros((len(rows), len(self.unknowns.own), rows.shape[2], rows.shape[2]))
        runs, firsts = np.unique(self.runs, return_index=True)
        found[:, runs] = np.add.reduceat(rows[..., None] * rows[..., None, :], firsts, axis=1)
        return found

    def _factors(self, field: Dynamics) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        unknowns, size = self.unknowns, len(field.states)
        moving = {*names_of(field.motion), *(str(lag) for _, lag in field.sources)}
        parts = [*(part for _, part in field.outputs), *field.deviations]
        powers = np.full((unknowns.places.shape[1], 2, len(field.outputs)), np.nan)
        for slot, name in enumerate(field.parameters, size):
            if name not in moving:
                powers[slot] = 0.0
                powers[slot].flat[: len(parts)] = [_power(part, Name(name)) for part in parts]
        gains, levels = np.full((2, len(self.runs)), -1)
        carried, believed = np.zeros(len(self.runs)), dict(unknowns.priors)
        for place in np.flatnonzero(unknowns.low >= 0).tolist():
            filled = unknowns.places == place
            by_run = np.zeros((len(unknowns.places), *powers.shape[1:]))
            np.add.at(by_run, filled.nonzero()[0], powers[filled.nonzero()[1]])
            of_mean, of_deviation = by_run[self.runs, :, self.sensors].T
            if place in believed or not np.isin([of_mean, of_deviation], [0, 1]).all():
                continue
            if not of_mean.any() and np.all(levels[of_deviation == 1] < 0):
                levels[of_deviation == 1] = place
            elif np.all(of_deviation <= of_mean) and np.all(gains[of_mean == 1] < 0):
                gains[of_mean == 1], carried = place, carried + of_deviation
        return gains, levels, carried


def _summing(places: np.ndarray, count: int) -> csr_array:
    """The matrix that adds up the readings of each factor."""
    rows = np.flatnonzero(places >= 0)
    return csr_array((np.ones(len(rows)), (rows, places[rows])), shape=(len(places), count))


def _power(expression: Expression, name: Name) -> float:
    """That to which it is proportional to the `name`, or NaN."""
    if not isinstance(expression, Call):
        return 1.0 if expression == name else np.nan if name.name in names_of([expression]) else 0.0
    powers = [_power(part, name) for part in expression.arguments]
    if expression.function in ("*", "/"):
        return powers[0] + (powers[1] if expression.function == "*" else -powers[1])
    if expression.function in ("+", "-") and powers[0] == powers[1]:
        return powers[0]
    return np.nan if any(powers) else 0.0
