"""`Optimum`: a finished fit, described to the solver and certified by it."""

import contextlib
from typing import NamedTuple

import numpy as np

from jid.shooting.likelihood import FAILURES, MultipleShooting, OutOfSteps
from jid.shooting.linearisation import Linearisation
from jid.shooting.problem import Problem
from jid.shooting.sources import Sources
from jid.shooting.spectrum import WINDOW
from jid.solver.nonlinear import Linearised, ResidualEvidence, Ruling, certify

# A fit with kinks is taken to be far from linear this many times as far off as the data allow.
_LINEAR_REACH = 10.0


class Rival(NamedTuple):
    """Another solution, and its rise in χ²."""

    fit: MultipleShooting
    rise: float


class Optimum(NamedTuple):
    """What `estimate` and `refine` find.

    Attributes:
        rivals: Other solutions that fit about as well.
        coarse: Whether it oscillates with few, even samples to a cycle.
        notes: What else was assumed, in sentences.
    """

    problem: Problem
    best: MultipleShooting
    linearised: Linearised
    ruling: Ruling
    rivals: tuple[Rival, ...] = ()
    coarse: bool = False
    notes: tuple[str, ...] = ()


def certified(problem: Problem, best: MultipleShooting) -> Optimum:
    linked, levels, unknowns = best.in_segments(), best.levels, best.unknowns
    linear = Linearisation(linked)
    sources = Sources(linked, linear, problem.stated_inputs)
    tests = linear.slopes @ linear.root, linear.gaps @ linear.root
    likeliest = (
        sources.scatter(*tests) if best.disturbed else sources.errors(*tests, sources.likeliest)
    )
    del tests
    at_samples, at_gaps, rows = linear.with_drifts(sources.pushes[: len(sources.bends)])

    exact, believed = best.noise == levels.least, best.noise == levels.stated
    too_loud = (levels.stated > 0) & ~believed & ~exact & (best.counts >= WINDOW)
    residual = sources.residual._replace(too_large=bool(too_loud.any() or best.disturbed))
    fewest = np.min((levels.groups[:, None] == levels.groups) @ best.counts)
    spare = fewest * (1 - (best.fitted_count - len(linear.ties.changes)) / best.counts.sum())
    linearised = Linearised(
        point=best.point,
        rows=rows,
        left=linear.tested(at_samples, at_gaps).sum(axis=0),
        possible=sources.errors(at_samples, at_gaps, sources.possible),
        root=linear.root,
        ties=linear.ties,
        likeliest=likeliest,
        sizes=unknowns.sizes(best.point),
        low=unknowns.low,
        high=unknowns.high,
        freedom=np.inf if np.all(believed | exact) else max(spare, 0.5),
        residual=ResidualEvidence(1.0, 1.0) if exact.all() else residual,
    )
    checked = linearised
    if problem.field.movable_kinks:
        # However small its error, a switch may be about to leave the record, and all effect with
        # it. Only the profiles can tell.
        near = _LINEAR_REACH * np.sqrt(linearised.level) * linearised.errors
        checked = linearised._replace(sizes=np.minimum(linearised.sizes, near))
    ruling = certify(checked, _Profiles(best, linearised))
    return Optimum(problem, best, linearised, ruling)


class _Profiles:
    """The rise in χ² with one unknown held. Each fit starts from the last on its side."""

    def __init__(self, best: MultipleShooting, linearised: Linearised) -> None:
        self.best, self.level, self.weak = best, linearised.level, linearised.weak
        self.latest: dict[tuple[int, bool], MultipleShooting] = {}

    def __call__(self, place: int, value: float) -> float:
        best, side = self.best, (place, value > self.best.point[place])
        level, fits = best.left + self.level, []
        try:
            fits.append(self.latest.get(side, best).profiled(place, value, level))
        except OutOfSteps:
            return 0.0
        except FAILURES:
            pass
        # A weak unknown can be flung far off, or be stuck on a plateau, so it also starts afresh.
        if self.weak.any() and not any(0 <= fit.left < level for fit in fits):
            with contextlib.suppress(*FAILURES):
                fits.append(best.profiled(place, value, level, afresh=self.weak))
        if not fits:
            # A value at which the model blows up is ruled out.
            return np.inf
        # A sum of squares that is lost in rounding rules nothing out.
        if not (sound := [fit for fit in fits if fit.left >= 0]):
            return 0.0
        self.latest[side] = min(sound, key=lambda fit: fit.left)
        return self.latest[side].left - best.left
