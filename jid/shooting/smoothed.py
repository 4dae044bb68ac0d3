"""With a good guess, and every variable measured: a fit that starts along the smoothed samples."""

import contextlib

import numpy as np

from jid.runtime.arrays import EPS
from jid.shooting.levels import FIRST_NOISE, Proportion, deviance, favours_proportion
from jid.shooting.likelihood import FAILURES, STAGES, MultipleShooting, Start
from jid.shooting.optimum import Optimum, certified
from jid.shooting.pieces import in_pieces
from jid.shooting.problem import Problem
from jid.shooting.spectrum import WINDOW, independent
from jid.shooting.track import change_time

# The least noise that is assumed in the end, against a variable's spread.
_LEAST_NOISE = 1e-11


def from_samples(problem: Problem) -> Optimum:
    """The problem's track holds the smoothed states, and its guess is whole."""
    if problem.track.laws:
        plain = from_samples(problem._replace(track=problem.track._replace(laws=None))).best
        start = plain.end._replace(track=plain.end.track._replace(laws=problem.track.laws))
        return certified(problem, MultipleShooting(start).run(STAGES[-1:]))
    track, orders = problem.track, [order for _, order in problem.field.orders]
    smooth = track.guess[:, np.cumsum(orders) - orders]
    fit = MultipleShooting(_start(problem, problem.proportional(), smooth)).run()
    kinds = Proportion.of(fit.track, fit.residuals, fit.fitted_count)
    if (logarithmic := problem.proportional(kinds.open)) != fit.track.logarithmic:
        nearer = problem._replace(track=track._replace(guess=fit.states), guess=fit.point)
        with contextlib.suppress(*FAILURES):
            other = MultipleShooting(_start(nearer, logarithmic, fit.simulated())).run()
            fall = deviance(fit.track, fit.residuals) - deviance(other.track, other.residuals)
            fit = other if favours_proportion(fall, other.residuals) else fit
    levels, groups = fit.levels.learned(fit.residuals), fit.levels.groups
    if independent(fit.residuals).max() < WINDOW < fit.counts.min():
        stride = change_time(fit.track) / track.step
        along = fit.track._replace(guess=track.guess, stride=stride)
        if pieces := in_pieces(fit.start._replace(track=along, levels=levels)):
            return certified(problem, pieces)
    if not np.array_equal(levels.groups, groups):
        fit.levels = fit.levels._replace(groups=levels.groups)
        fit.descend(STAGES[-1:])
    return certified(problem, fit)


def _start(problem: Problem, logarithmic: tuple[int, ...], smooth: np.ndarray) -> Start:
    """The noise is at first how far the samples lie from these `smooth` readings."""
    track, logged = problem.in_logarithms(logarithmic), list(logarithmic)
    misses = problem.track.observed - smooth
    misses[:, logged] /= np.maximum(problem.track.observed, smooth)[:, logged]
    levels = problem.levels(track, _LEAST_NOISE)
    levels = levels._replace(
        first=np.maximum(np.sqrt(np.nanmean(misses**2, axis=0)), FIRST_NOISE * levels.spreads),
        least=np.maximum(levels.least, 16e3 * EPS * np.nanmax(abs(track.observed), axis=0)),
    )
    return Start(problem.field, track, problem.unknowns, problem.guess, levels, rtol=1.0)
