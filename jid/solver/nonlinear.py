"""The certificate of a nonlinear fit: that of its linearisation, checked against the likelihood.

A bound of the linearised problem holds only if the likelihood rises as that problem says. So each
unknown's profile is followed until it rules out what lies beyond, and its bound is stretched by
as much as that took. An unknown whose profile stays flat has none, and neither has one in which
a second solution lies beyond that reach.

A residual that passes for correlated noise may yet come from a missing term. Such a term moves an
unknown by at most its standard error under white noise, times the size of the part that the fit
has absorbed. The bounds take that to be a multiple of what shows, plus what the noise hides.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import block_diag
from scipy.special import ndtri, stdtrit

from jid.runtime.arrays import changed, norm, ratio
from jid.solver.certificate import Status
from jid.solver.margins import CHANCE, HIDDEN, MIMICRY, SAFETY
from jid.solver.rank import CLEAR
from jid.solver.recover import recover
from jid.solver.system import LinearSystem

# Integration leaves an exact tie between unknowns about this far from exact.
RESOLUTION = 1e-6
# A quantity takes part in a tie if its share in it is larger than this.
TIED = 1e-4
# The chance, on each side, that the truth lies where the profile has ruled it out.
_RULED_OUT = 1e-5
# A residual is put down to a wrong model if noise would leave one so odd less often than this.
MISFIT = 1e-4
# The profile is first tried this far beyond where a parabola would do, and then at doubled steps.
_BEYOND, _DOUBLINGS = 1.4, 4
# A fit is as good as linear if no unknown may change by more than this share of its size.
_SMALL = 0.02
# A profile that seems to close only this many sizes away shows that a fit failed, and no more.
_FARTHEST = 100.0
# A drift as large as the noise is absorbed if it leaves less than this, in units of one sample's.
_FAINT = 0.1


class Ties(NamedTuple):
    """Changes of the unknowns that no sensor sees: rows, orthonormal in units of the `scales`."""

    changes: np.ndarray
    scales: np.ndarray

    def move(self, gradients: np.ndarray) -> np.ndarray:
        """For each row, whether a quantity with that gradient is undetermined."""
        return norm(self.changes @ gradients.T) > TIED * norm(gradients * self.scales, axis=1)

    def own_errors(self, factor: np.ndarray) -> np.ndarray:
        """The same as `errors`, of the unknowns themselves."""
        return np.where(norm(self.changes) > TIED * self.scales, np.inf, norm(factor, axis=1))

    def errors(self, gradients: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """The standard errors of those quantities, under the covariance F Fᵀ of this `factor`."""
        return np.where(self.move(gradients), np.inf, norm(gradients @ factor, axis=1))


def separated(slopes: np.ndarray) -> tuple[np.ndarray, Ties]:
    """A root of the covariance under white noise, whose columns the `slopes` make orthonormal.

    Second come the changes that it leaves out.
    """
    sizes = norm(slopes)
    scales = 1 / np.where(sizes > 0, sizes, 1)
    _, strengths, directions = np.linalg.svd(ratio(slopes, sizes))
    seen, changes = strengths > RESOLUTION, directions * scales
    return changes[seen].T / strengths[seen], Ties(changes[~seen], scales)


def student_factor(freedom: np.ndarray | float) -> np.ndarray:
    """What widens a standard error so that 1.96 of it make a 95 % interval, on few samples too."""
    return np.asarray(stdtrit(freedom, 0.975) / ndtri(0.975))


def ruling_level(freedom: float) -> float:
    return float(stdtrit(freedom, _RULED_OUT) ** 2)


class ResidualEvidence(NamedTuple):
    """What a fit has left. Sizes are in units of one sample's noise.

    Attributes:
        white, noise: The chance that white noise leaves one so odd, and that any noise does.
        correlated: The size of the part that is not white.
        slow: That of the part which stands out within the signals' own band of frequencies.
        loudness: The correlated part over the white one, unless it shows beyond that band too.
        too_loud: Whether it is plainly louder than was stated.
        disturbed: Whether no one run follows the record.
        exact: Whether the samples show no noise, so that it is an integrator's error.
    """

    white: float
    noise: float
    correlated: float = 0.0
    slow: float = 0.0
    loudness: float = 0.0
    too_loud: bool = False
    disturbed: bool = False
    exact: bool = False


class Linearised(NamedTuple):
    """A fit at its optimum.

    Attributes:
        rows: In an orthonormal basis: the slopes by the unknowns, and then the shapes of drift.
        left, possible: In that basis: the residual, and a factor of the largest covariance that
            its errors may have.
        root, ties: As `separated` gives them.
        likeliest: A factor of the errors' covariance, in the basis that the `root` makes.
        sizes: The change in each unknown over which the model is far from linear.
        freedom: The degrees of freedom behind the size of the noise.
    """

    point: np.ndarray
    rows: np.ndarray
    left: np.ndarray
    possible: np.ndarray
    root: np.ndarray
    ties: Ties
    likeliest: np.ndarray
    sizes: np.ndarray
    low: np.ndarray
    high: np.ndarray
    freedom: float
    residual: ResidualEvidence

    @property
    def factor(self) -> np.ndarray:
        """F such that F Fᵀ is the covariance of the unknowns, but for the `ties`."""
        return self.root @ self.likeliest

    @property
    def errors(self) -> np.ndarray:
        """The standard errors under white noise; infinite for an unknown that is tied."""
        return self.ties.own_errors(self.root)

    @property
    def level(self) -> float:
        """The rise in χ² that rules a point out."""
        return ruling_level(self.freedom)

    @property
    def weak(self) -> np.ndarray:
        """Which unknowns may change by more than their size, where the linear theory is void."""
        return np.asarray(np.sqrt(self.level) * self.errors > self.sizes)

    def system(self) -> LinearSystem:
        count = len(self.point)
        # The solver sizes each shape apart, so no mixture of them may hide better than they do.
        directions, visible, mixtures = np.linalg.svd(self.rows[count:, count:])
        # A shape that the fit absorbs has no direction in the residual, only rounding.
        basis = block_diag(np.eye(count), directions.T[: np.sum(visible > _FAINT)])
        G, drifts = basis @ self.rows[:, :count], basis @ self.rows[:, count:] @ mixtures.T
        # This much error makes the rank leave out the ties.
        error = RESOLUTION * norm(G) / (CLEAR * np.sqrt(len(G))) if len(self.ties.changes) else 0.0
        system = LinearSystem(G, G @ self.point + basis @ self.left, G_error=error, b_error=0.0)
        draws, slow = (
            np.pad(errors.T[..., None], ((0, 0), (0, 0), (count, 0)))
            for errors in (basis @ self.possible * np.sqrt(self.possible.shape[1]), drifts)
        )
        return changed(system, uncertainty=changed(system.uncertainty, draws=draws, slow=slow))


class Ruling(NamedTuple):
    """The certificate of a nonlinear fit.

    Attributes:
        linear_bounds: Those of the linearised problem, if the residual were only noise.
        reach: How far from the optimum each unknown may lie, under white noise alone.
    """

    status: Status
    rank: int
    bounds: np.ndarray
    linear_bounds: np.ndarray
    reach: np.ndarray

    def despite(self, gaps: np.ndarray) -> Self:
        """The same, given a second solution at these distances that fits as well."""
        apart = abs(gaps) > self.reach
        status = Status.NOT_IDENTIFIABLE if self.status == Status.CERTIFIED else self.status
        return self._replace(status=status, bounds=np.where(apart, np.inf, self.bounds))

    def without_bounds(self) -> Self:
        """The same, if the fit may have an error that its front end could not describe."""
        return self.despite(np.full(len(self.bounds), np.inf))

    def beside(self, rank: int, reach: np.ndarray) -> Self:
        """With further unknowns of this `rank` and `reach`, which were not checked for bounds."""
        none = np.full(len(reach), np.inf)
        bounds, linear = np.r_[self.bounds, none], np.r_[self.linear_bounds, none]
        return type(self)(self.status, self.rank + rank, bounds, linear, np.r_[self.reach, reach])

    def covering(self, moves: np.ndarray) -> Self:
        """The same, if an assumption that the data leave open may move the fit this far."""
        return self._replace(bounds=self.bounds + moves, linear_bounds=self.linear_bounds + moves)


class Refinement(NamedTuple):
    """A fit that `moves` the values of an earlier one, whose `bounds` these were.

    Its own errors reach as far as the `allowance`, if its residual is only noise.
    """

    moves: np.ndarray
    bounds: np.ndarray
    allowance: np.ndarray

    @classmethod
    def of(cls, moves: np.ndarray, bounds: np.ndarray, factor: np.ndarray) -> Self:
        """For a fit that has no more than a `factor` of its covariance."""
        return cls(moves, bounds, CHANCE * SAFETY * norm(factor, axis=1))

    @property
    def refuted(self) -> bool:
        """Whether the two lie too far apart for both to be right."""
        return bool(np.any(abs(self.moves) > self.bounds + self.allowance))

    def inherited(
        self, places: slice, earlier: Status, too_loud: bool = False
    ) -> tuple[Status, np.ndarray]:
        """For some of the values, the `earlier` status, and its bounds plus the move."""
        moved = (self.bounds + abs(self.moves))[places]
        return (Status.MISFIT, moved + np.inf) if self.refuted or too_loud else (earlier, moved)

    def own(
        self, places: slice, ruling: Ruling, residual: ResidualEvidence
    ) -> tuple[Status, np.ndarray]:
        """The same by the later fit's own `ruling`."""
        moved, bounds = (self.bounds + abs(self.moves))[places], ruling.bounds[places]
        if self.refuted or residual.exact:
            # One certificate is wrong, or only the earlier one knows the error of fixed steps.
            bounds = np.maximum(bounds, np.where(np.isinf(moved), 0.0, moved))
        elif residual.slow:
            # A slow residual leaves the fit's own bounds far wider than they need be.
            bounds = np.minimum(bounds, moved)
        return ruling.status, bounds


def certify(fit: Linearised, rise: Callable[[int, float], float]) -> Ruling:
    """`rise(place, value)` is that of χ² with one unknown held, or NaN where that is not known."""
    found, residual, errors = recover(fit.system()), fit.residual, fit.errors
    status, rank = Status(int(found.certificate.status)), int(found.certificate.rank)
    # The solver takes the noise as known.
    linear = np.asarray(found.certificate.error_bounds) * np.sqrt(fit.level) / -ndtri(_RULED_OUT)
    linear = linear + abs(np.asarray(found.coefficients) - fit.point)
    bounds = linear + (SAFETY * (1 + residual.correlated) + MIMICRY * residual.slow) * errors
    # What is not white passes for noise only while the bounds say something, and if slow is faint.
    clear, still_clear = (np.sum(abs(fit.point) > sizes) for sizes in (linear, bounds))
    suspect = 2 * still_clear <= clear or (residual.slow and residual.loudness > HIDDEN)
    chance = residual.white if suspect else residual.noise
    if status != Status.INVALID and (chance < MISFIT or residual.too_loud or residual.disturbed):
        status = Status.MISFIT
    reach = first = _BEYOND * np.sqrt(fit.level) * errors
    if status in (Status.MISFIT, Status.INVALID):
        return Ruling(status, rank, np.full(len(first), np.inf), linear, reach)
    bounded = np.isfinite(bounds + first)
    if np.any(first > _SMALL * fit.sizes):
        reach = first.copy()
        # The best-known come first, in case `rise` runs out of time.
        for place in sorted(np.flatnonzero(bounded).tolist(), key=(first / fit.sizes).__getitem__):
            reach[place] = _reach(fit, place, first[place], rise)
    bounds = np.where(bounded, np.maximum(bounds * np.maximum(reach / first, 1), reach), np.inf)
    if not np.isfinite(bounds).all() or np.all(abs(fit.point) <= norm(fit.factor, axis=1)):
        status = Status.NOT_IDENTIFIABLE
    return Ruling(status, rank, bounds, linear, reach)


def _reach(fit: Linearised, place: int, first: float, rise: Callable[[int, float], float]) -> float:
    here, found = fit.point[place], first
    distances = first * 2.0 ** np.arange(_DOUBLINGS)
    for side, room in ((1, fit.high[place] - here), (-1, here - fit.low[place])):
        for distance in distances[distances <= _FARTHEST * fit.sizes[place]]:
            if distance >= room or rise(place, here + side * distance) >= fit.level:
                found = max(found, min(distance, room))
                break
        else:
            # A limit that is decades away bounds nothing.
            if (found := max(found, room)) > _FARTHEST * fit.sizes[place]:
                return np.inf
    return float(found)
