"""What an input does between its samples, and whether a channel is late: only the fit can tell."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from jid.runtime.arrays import ratio
from jid.samples.line import MIN_SAMPLES
from jid.samples.stamps import even_clock, rate_errors
from jid.shooting.levels import fall_in_deviance
from jid.shooting.likelihood import FAILURES, MultipleShooting
from jid.shooting.linearisation import Linearisation
from jid.shooting.optimum import DECISIVE, Optimum, likeliest_shift
from jid.shooting.problem import Problem
from jid.shooting.shifts import realigned
from jid.shooting.spectrum import independent
from jid.solver.margins import CHANCE
from jid.solver.nonlinear import Ruling

# As in `cubics`.
_TIMINGS = {
    1: "hold each value until the next sample",
    -1: "have held each value since the sample before",
    0: "move gradually from each sample to the next",
}
_MOST_SHIFTS = 8
# A lateness has settled once it moves by less than this share of itself.
_SETTLED = 1e-3


def with_best_timing(problem: Problem, solve: Callable[[Problem], Optimum]) -> Optimum:
    """Under the timing that the data prefer, with bounds that cover any other that they allow."""
    optimum, notes = solve(problem), []
    others = _retimed(optimum)
    gains = {timing: gain_by(optimum.best, fit) for timing, fit in others.items()}
    if max(gains.values(), default=0.0) > DECISIVE**2:
        with contextlib.suppress(*FAILURES):
            optimum = solve(problem.retimed(timing := max(gains, key=gains.__getitem__)))
            others = _retimed(optimum)
            notes.append(f"Inputs were taken to {_TIMINGS[timing]}, which fits best.")
    if optimum.shift.any() and not problem.literal:
        with contextlib.suppress(*FAILURES):
            other = solve(_on_time(optimum))
            if gain_by(optimum.best, other.best) > DECISIVE**2:
                optimum, others = other, _retimed(other)
                notes += _lateness_notes(other.problem)
    best, ruling = optimum.best, optimum.ruling
    shares = {timing: _allowed_share(best, fit) for timing, fit in others.items()}
    moves = [(_TIMINGS[k], shares[k] * abs(fit.point - best.point)) for k, fit in others.items()]
    if optimum.problem.timing == 0 or shares.get(0, 0.0) > 1 / 2:
        anywhere = "switch anywhere between samples"
        moves += [(anywhere, abs(fit.point - best.point)) for fit in _extremes(optimum)]
    for manner, move in moves:
        if np.any((move > ruling.reach) & np.isfinite(ruling.bounds)):
            notes.append(
                f"The values may differ if inputs {manner}. The bounds allow for that, but the "
                "standard errors do not. Sample the inputs more often."
            )
    if moves:
        ruling = ruling.covering(np.max([move for _, move in moves], axis=0))
    return optimum._replace(
        ruling=_with_any_rate(optimum, ruling), notes=tuple(dict.fromkeys(notes))
    )


def _with_any_rate(optimum: Optimum, ruling: Ruling) -> Ruling:
    """If the times are those of an even clock, but rounded, they run at a slightly wrong rate."""
    best, runs = optimum.best, [([x.times], x.series) for x in optimum.problem.recordings]
    runs = [run for run in runs if len(run[0][0]) >= MIN_SAMPLES and np.diff(run[0][0]).all()]
    if not (clock := even_clock(runs, 0)):
        return ruling
    error = CHANCE * max(float(rate_errors(times, clock)[0]) for (times,), _ in runs)
    with contextlib.suppress(*FAILURES):
        times = best.track.times
        other = best.under(best.track._replace(times=times + error * (times - times.min())))
        return ruling.covering(abs(other.point - best.point))
    return ruling.without_bounds()


def gain_by(fit: MultipleShooting, other: MultipleShooting) -> float:
    """The fall in deviance, with each fit's own noise, over the independent samples."""
    if fit.track.laws:
        return float(other.rise_to(fit) * independent(other.residuals).sum() / fit.counts.sum())
    if fit.track.logarithmic == other.track.logarithmic:
        return fall_in_deviance(fit.residuals, other.residuals, fit.levels.least)
    before, after = (
        each.track.readings(each.track.observed) - each.track.readings(each.fitted)
        for each in (fit, other)
    )
    return fall_in_deviance(before, after)


def _on_time(optimum: Optimum) -> Problem:
    """With the lateness of its channels fitted, and then undone."""
    fit, lateness = optimum.best, optimum.shift
    for _ in range(_MOST_SHIFTS):
        fit = fit.under(realigned(optimum.best.track, fit, lateness))
        change = likeliest_shift(linked := fit.in_segments(), Linearisation(linked))
        if np.all(abs(change) <= _SETTLED * abs(lateness := lateness + change)):
            break
    return optimum.problem._replace(track=realigned(optimum.problem.track, fit, lateness))


def _lateness_notes(problem: Problem) -> Iterator[str]:
    field = problem.field
    for name, steps in zip((*field.sensors, *field.forcings), problem.track.lateness, strict=True):
        if steps:
            verb = "to be read" if name in field.sensors else "to act"
            yield (
                f"{name} seems {verb} {abs(steps):.2g} steps {'late' if steps > 0 else 'early'}. "
                "The values allow for that, but a simulation does not. A missing term can look "
                "the same, so any bounds are wide: correct its times, or model its delay."
            )


def _allowed_share(best: MultipleShooting, other: MultipleShooting) -> float:
    """How much of the way from the `best` to the `other` the data allow, from 0 to 1.

    The true timing may lie between two, as under a controller that runs faster than the logger.
    """
    weights = np.sqrt(independent(best.residuals).clip(max=best.counts) / best.counts) / best.noise
    left, change = weights * best.residuals, weights * (other.residuals - best.residuals)
    size = np.sqrt(np.nansum(change**2))
    reach = abs(ratio(np.nansum(left * change), size)) + DECISIVE
    return float(reach / max(size, reach))


def _extremes(optimum: Optimum) -> Iterator[MultipleShooting]:
    """The fits in which every pulse of a switched input is as long as it may be, or as short."""
    problem = optimum.problem
    usual, early, late = (problem.retimed(timing).track.forcings for timing in (None, -1, 1))
    switched = (usual == late).all(axis=(0, 2)) & (early != late).any(axis=(0, 2))
    for column, extreme in itertools.product(np.flatnonzero(switched), (np.minimum, np.maximum)):
        forcings = problem.track.forcings.copy()
        forcings[:, column] = extreme(early, late)[:, column]
        with contextlib.suppress(*FAILURES):
            yield optimum.best.under(optimum.best.track._replace(forcings=forcings))


def _retimed(optimum: Optimum) -> dict[int, MultipleShooting]:
    """The fit that each other timing leads to from this one."""
    problem, fits = optimum.problem, dict[int, MultipleShooting]()
    if not problem.field.forcings or optimum.best.disturbed:
        return fits
    tried = [problem.track.forcings]
    for timing in _TIMINGS:
        forcings = problem.retimed(timing).track.forcings
        if not any(np.allclose(forcings, old, 0, 1e-12 * abs(old).max()) for old in tried):
            tried.append(forcings)
            with contextlib.suppress(*FAILURES):
                fits[timing] = optimum.best.under(optimum.best.track._replace(forcings=forcings))
    return fits
