"""What an input does between its samples, which only the fit can tell."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from jid.shooting.blending import allowed_share
from jid.shooting.likelihood import MultipleShooting
from jid.shooting.problem import Problem
from jid.shooting.solve import FAILURES, Solved, rise_from, solve
from jid.solver.certificate import Status

# As in `cubics`.
TIMINGS = {
    1: "hold each value until the next sample",
    -1: "have held each value since the sample before",
    0: "move gradually from each sample to the next",
}


def solve_with_timing(
    problem: Problem, random: np.random.Generator
) -> tuple[Problem, Solved, list[str]]:
    """Under the timing that the data prefer, with bounds that cover any other that they allow.

    Third come notes on that.
    """
    solved, notes = solve(problem, random), []
    others, level = list(_retimed(problem, solved.best)), solved.linearised.level
    gains = [rise_from(fit, solved.best) for _, fit in others]
    if max(gains, default=0.0) > level:
        other = others[int(np.argmax(gains))][0]
        with contextlib.suppress(*FAILURES):
            # If no timing explains the record, the better one may only mimic what is missing.
            if (better := solve(other, random)).verdict.status != Status.MISFIT:
                problem, solved, others = other, better, list(_retimed(other, better.best))
                notes.append(f"Inputs were taken to {TIMINGS[other.timing or 0]}, which fits best.")
    best, verdict = solved.best, solved.verdict
    rivals = [(TIMINGS[own.timing or 0], fit, allowed_share(best, fit)) for own, fit in others]
    gradual = (share for timing, _, share in rivals if timing == TIMINGS[0])
    if problem.timing == 0 or next(gradual, 0.0) > 1 / 2:
        rivals += [("switch anywhere between samples", fit, 1) for fit in _extremes(problem, best)]
    bounds = verdict.bounds
    for timing, fit, share in rivals:
        moves = share * abs(fit.point - best.point)
        bounds = np.maximum(bounds, verdict.bounds + moves)
        if np.any((moves > verdict.reach) & np.isfinite(bounds)):
            notes.append(
                f"The values may differ if inputs {timing}. The bounds allow for that, but the "
                "standard errors do not. Sample the inputs more often."
            )
    solved = solved._replace(verdict=verdict._replace(bounds=bounds))
    return problem, solved, list(dict.fromkeys(notes))


def _extremes(problem: Problem, best: MultipleShooting) -> Iterator[MultipleShooting]:
    """The fits in which every pulse of a switched input is as long as it may be, or as short."""
    usual, early, late = (problem.retimed(own).track.forcings for own in (None, -1, 1))
    switched = (usual == late).all(axis=(0, 2)) & (early != late).any(axis=(0, 2))
    for column, extreme in itertools.product(np.flatnonzero(switched), (np.minimum, np.maximum)):
        forcings = problem.track.forcings.copy()
        forcings[:, column] = extreme(early, late)[:, column]
        with contextlib.suppress(*FAILURES):
            yield best.under(forcings)


def _retimed(
    problem: Problem, best: MultipleShooting
) -> Iterator[tuple[Problem, MultipleShooting]]:
    """The problem under each other timing, and the fit that it leads to from the `best`."""
    tried = [problem.track.forcings]
    for other in map(problem.retimed, TIMINGS if problem.model.inputs and not best.stage else ()):
        forcings = other.track.forcings
        if any(np.allclose(forcings, own, 0, 1e-12 * abs(own).max()) for own in tried):
            continue
        tried.append(forcings)
        with contextlib.suppress(*FAILURES):
            yield other, best.under(forcings)
