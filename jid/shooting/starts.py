"""Points from which to search: random ones at the likely sizes, and mirror images of a solution."""

import numpy as np

from jid.formula.dynamics import Dynamics
from jid.formula.expression import Call, Name, nodes
from jid.integrate.stepping import LANES
from jid.runtime.arrays import ratio
from jid.shooting.conditions import stem
from jid.shooting.levels import spreads_of
from jid.shooting.magnitudes import Magnitudes
from jid.shooting.problem import Problem

# An unknown moves by factors down to this share of its likely size.
_UNIT = 0.03
_MOST_PAIRS = 256
# A rate that is this many times slower has fallen behind the others that a record can show.
_OVERTAKEN = 1e3


class StartSampler:
    """`unknowns` are the problem's, with units that suit signals that change at this `rate`."""

    def __init__(self, problem: Problem, rate: float, random: np.random.Generator) -> None:
        self.problem, self.random, self.size = problem, random, len(problem.field.states)
        self.magnitudes, observed = _magnitudes(problem, rate, True), problem.track.observed
        self.runs, self.slots = problem.unknowns.first_uses
        self.signed = np.nanmin(observed / spreads_of(observed)) < -0.5
        unknowns, typical = problem.unknowns, self.magnitudes.typical
        units = np.where(unknowns.logarithmic, _UNIT * unknowns.low, _UNIT * typical[self.slots])
        units[list(unknowns.of_noise)] *= _UNIT**2
        # The way to a steady state begins at a state's likely size, unless there is a guess.
        fixed = np.where(np.isnan(unknowns.fixed), typical, unknowns.fixed)
        self.unknowns = unknowns._replace(units=units, fixed=fixed)

    def drawn(self, again: bool, best: np.ndarray) -> np.ndarray:
        """Later rounds try more signs, and also vary the best point so far."""
        random, count, size, problem = self.random, 2 * LANES, self.size, self.problem
        spreads = np.linspace(0.3, 2.5, count)
        sizes = self.magnitudes.drawn(random, spreads)
        # Most models are written so that their parameters are positive.
        mixed = np.arange(count) % 8 >= (4 if again else 6)
        negative = np.full(sizes.shape, 0.25) * mixed[:, None]
        negative[:, :size] = 0.5 if self.signed else 0.0
        points = np.where(random.random(sizes.shape) < negative, -sizes, sizes)
        # A moment is best sought within the record, wherever its clock began.
        field, times, dated = problem.field, problem.track.times, np.arange(count) % 3 > 0
        for name in _moments(field):
            points[dated, size + field.parameters.index(name)] = random.choice(times, dated.sum())
        points = points[:, self.slots]
        firsts = problem.track.observed[problem.track.firsts]
        measured = problem.field.measured
        for column, (slot, run) in enumerate(zip(self.slots, self.runs, strict=True)):
            for sensor in np.flatnonzero(measured[slot]) if slot < size else ():
                if not np.isnan(first := firsts[run, sensor]):
                    least = self.unknowns.units[column] / 100
                    points[:, column] = first if self.signed else max(abs(first), least)
        near = np.exp(random.normal(size=points.shape) * spreads[:, None] / 2)
        near[:2] = 1.0
        points = np.where(np.isnan(problem.guess), points, problem.guess * near)
        if len(best):
            varied = np.where(random.random(points.shape) < 0.3, points, best * near)
            points[2::3] = varied[2::3]
        return self.within_limits(points)

    def mirrored(self, best: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With one or two signs changed; and with two unknowns swapped, the most alike first."""
        pairs, units = np.transpose(np.triu_indices(self.unknowns.shared)), self.unknowns.units
        starts = np.sum(self.slots[pairs] < self.size, axis=1)
        pairs = pairs[np.lexsort([np.ptp(np.log(units[pairs]), axis=1), starts])][:_MOST_PAIRS]
        rows, (flips, swaps) = np.arange(len(pairs))[:, None], np.tile(best, (2, len(pairs), 1))
        flips[rows, pairs], swaps[rows, pairs] = -best[pairs], best[pairs[:, ::-1]]
        return self._allowed(flips), self._allowed(swaps[pairs[:, 0] != pairs[:, 1]])

    def overtaken(self, best: np.ndarray) -> np.ndarray:
        """With one parameter far smaller. A rate that is a quotient of two can swap only so."""
        columns = np.flatnonzero(self.slots[: self.unknowns.shared] >= self.size)
        chosen = columns[:, None] == np.arange(len(best))
        return self._allowed(np.where(chosen, best / _OVERTAKEN, best))

    def hastened(self, best: np.ndarray, speedups: np.ndarray) -> np.ndarray:
        """Points whose motion may be so many times as fast.

        Dimensions say how all unknowns would change. But a damping keeps its value in an alias,
        and one stiffness or mass may set the rate alone.
        """
        problem = self.problem._replace(guess=np.full(len(best), np.nan))
        slow, fast = (_magnitudes(problem, rate).typical for rate in (1.0, np.e))
        every = np.round(2 * np.log(fast / slow)[self.slots]) / 2
        starts = self.slots < self.size
        each = self.slots == np.unique(self.slots[~starts])[:, None]
        alone = [every * starts + power * each for power in (-2, -1, 1, 2)]
        powers = np.unique(np.vstack([every, every * ~each, *alone]), axis=0)
        # An alias may run through its cycle backwards.
        speedups = np.r_[speedups, -speedups]
        return self._allowed((best * speedups[:, None, None] ** powers).reshape(-1, len(best)))

    def _allowed(self, points: np.ndarray) -> np.ndarray:
        return points[((points >= self.unknowns.low) & (points <= self.unknowns.high)).all(axis=1)]

    def within_limits(self, points: np.ndarray) -> np.ndarray:
        """A point outside takes the other sign, or else a random place between the limits."""
        low, high, units = self.unknowns.low, self.unknowns.high, self.unknowns.units
        points = np.where((points < low) | (points > high), -points, points)
        ends = (
            np.where(np.isinf(low), high - abs(points) - abs(high), low),
            np.where(np.isinf(high), low + abs(points) + abs(low), high),
        )
        left, right = (np.arcsinh(np.nan_to_num(end, posinf=0, neginf=0) / units) for end in ends)
        inside = units * np.sinh(left + (right - left) * self.random.random(points.shape))
        return np.where((points < low) | (points > high), inside, points)


def _moments(field: Dynamics) -> list[str]:
    """The parameters that are readings of the clock, as in `sign(t - onset)`."""
    found, t = {node for part in field.expressions for node in nodes(part)}, Name("t")
    return [
        name
        for name in field.parameters
        if found & {Call(sign, (t, Name(name))[::k]) for sign in ("-", "<", "<=") for k in (1, -1)}
    ]


def _magnitudes(problem: Problem, rate: float, pooled: bool = False) -> Magnitudes:
    field, track = problem.field, problem.track
    inputs = np.sqrt(np.mean(track.forcings[..., 0] ** 2, axis=0))
    measured = dict(zip(field.forcings, inputs, strict=True)) | {"t": np.abs(track.times).mean()}
    cues = track.cues if field.cues else np.zeros((1, 0))
    sizes = np.sqrt(ratio(np.sum(cues**2, axis=0), np.count_nonzero(cues, axis=0)))
    measured |= dict(zip(field.cues, sizes, strict=True))
    slots, stems = (*field.starts, *field.parameters), list(map(stem, problem.names))
    given = {name: value for name, value in problem.hints.items() if value}
    for place, slot in enumerate(problem.unknowns.first_uses[1]):
        given |= {slots[slot]: problem.hints[stems[place]]} if stems[place] in given else {}
    values = np.nan_to_num(problem.unknowns.of_runs(problem.guess))
    given |= {slots[slot]: values[run, slot] for run, slot in np.argwhere(values)}
    sensors = np.sqrt(np.nanmean(track.observed**2, axis=0))
    return Magnitudes(field, measured, sensors, given, rate, pooled)
