"""`Profiler`: how much worse a finished fit becomes with one unknown held at another value."""

import copy

import numpy as np

from jid.runtime.arrays import ratio
from jid.shooting.descent import damped_inverse
from jid.shooting.likelihood import (
    CONVERGED,
    FAILURES,
    MOST_STEPS,
    MultipleShooting,
    NotConverged,
    OutOfSteps,
)


class Profiler:
    """The other unknowns are fitted anew, from the last point on that side that was not ruled out.

    Args:
        roughly: Whether a fit may stop once it is plain on which side of the level it will end.
        weak: Unknowns that can be flung far off, or be stuck on a plateau, and so also start small.
        work: What all its fits together may take, as `Segments` counts it.
    """

    def __init__(
        self,
        best: MultipleShooting,
        roughly: bool = False,
        weak: np.ndarray | bool = False,
        work: float = np.inf,
    ) -> None:
        self.best, self.roughly, self.most_work = best, roughly, best.segments.work + work
        self.weak = weak & ~best.unknowns.logarithmic
        self.latest: dict[tuple[int, bool], MultipleShooting] = {}

    def rise(self, place: int, value: float, level: float) -> float:
        """That of χ², or NaN if no fit could tell. A rise to the `level` rules the value out."""
        best, side = self.best, (place, value > self.best.point[place])
        level, fits = best.left + level, []
        for afresh in (False, True) if self.weak.any() else (False,):
            try:
                start = best if afresh else self.latest.get(side, best)
                fits.append(self._held(start, place, value, level, afresh))
            except FAILURES as failure:
                out_of_steps = isinstance(failure, OutOfSteps) and not afresh
                if out_of_steps or best.segments.work > self.most_work:
                    return np.nan
            if fits and 0 <= fits[-1].left < level:
                self.latest[side] = fits[-1]
                break
        if not fits:
            # A value at which the model blows up is ruled out.
            return np.inf
        # A sum of squares that is lost in rounding rules nothing out.
        return min((fit.left for fit in fits if fit.left >= 0), default=best.left) - best.left

    def _held(
        self, fit: MultipleShooting, place: int, value: float, level: float, afresh: bool
    ) -> MultipleShooting:
        """A copy of the `fit`, fitted anew under the same noise."""
        other, unknowns, units = copy.copy(fit), fit.unknowns, fit.unknowns.units
        other.damping, other.most_work = CONVERGED, self.most_work
        # The noise stays as it is, unless it is what is profiled.
        noise = list(() if place in unknowns.of_noise else unknowns.of_noise)
        other.unknowns = unknowns.pinned(place, value).pinned(noise, fit.point[noise])
        information, _, held = fit.quadratic()
        change, shared = np.zeros(len(fit.point)), len(held)
        if place < shared:
            coupling = damped_inverse(information, CONVERGED, held)[place]
            change[:shared] = ratio(coupling, coupling[place])
        change[place] = 1.0
        change *= np.diff(np.arcsinh(np.r_[fit.point[place], value] / units[place]))
        change *= unknowns.sizes(fit.point)
        start = np.where(self.weak & afresh, np.copysign(units, fit.point), fit.point)
        # The others follow as the linear theory says, or less if that leads nowhere.
        for share in (0.0,) if afresh else (1.0, 0.25, 0.0):
            step = fit.chain.step(share * change[:shared])
            moves = np.where(change == 0, step.unknowns, share * change)
            other.point = other.unknowns.moved(start, moves)
            other.nodes = fit.anchored(fit.nodes + step.nodes, other.point)
            try:
                other.solve()
                break
            except NotConverged:
                if not share:
                    raise
        for _ in range(MOST_STEPS):
            if other.improve(10 * CONVERGED, level if self.roughly else None) is None:
                break
        other.unknowns = unknowns
        return other
