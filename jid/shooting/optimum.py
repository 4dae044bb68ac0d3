"""`Optimum`: a finished fit, described to the solver and certified by it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import chdtrc

from jid.runtime.arrays import ratio
from jid.samples.outliers import Outlier
from jid.shooting.chain import CondensedChain
from jid.shooting.deletion import contradicted
from jid.shooting.levels import NoiseLevels, fall_in_deviance
from jid.shooting.likelihood import FAILURES, MultipleShooting
from jid.shooting.linearisation import Linearisation
from jid.shooting.problem import Problem
from jid.shooting.profiler import Profiler
from jid.shooting.sources import Sources
from jid.shooting.spectrum import WINDOW
from jid.solver.margins import CHANCE, MIMICRY, WELL_HIDDEN
from jid.solver.nonlinear import (
    MISFIT,
    Linearised,
    ResidualEvidence,
    Ruling,
    Ties,
    certify,
    ruling_level,
    student_factor,
)

# A fit with kinks is taken to be far from linear this many times as far off as the data allow.
_LINEAR_REACH = 10.0
# So many standard deviations rule a timing out.
DECISIVE = 5.0
# A channel that is more steps late than this needs a delay in the model.
_FARTHEST = 2.0
# The work that profiles may take, as `Segments` counts it: some seconds, plus so many fits'.
PROFILING, _AGAIN = 1.5e8, 10


class Rival(NamedTuple):
    """Another solution, and its rise in χ²."""

    fit: MultipleShooting
    rise: float


class Optimum(NamedTuple):
    """What `estimate` and `refine` find.

    Attributes:
        contradicted: `(samples, sensors)`: those that the fit misses by far more than their noise.
        shift: The change in each channel's lateness that the residual plainly asks for.
        rivals: Other solutions that fit about as well.
        coarse: Whether it oscillates with few, even samples to a cycle.
        notes: What else was assumed, in sentences.
        outliers: The readings that were left out.
        starts: How many starts of a search reached the best fit, and how many it tried.
    """

    problem: Problem
    best: MultipleShooting
    linearised: Linearised
    ruling: Ruling
    contradicted: np.ndarray
    shift: np.ndarray
    rivals: tuple[Rival, ...] = ()
    coarse: bool = False
    notes: tuple[str, ...] = ()
    outliers: tuple[Outlier, ...] = ()
    starts: tuple[int, int] = (0, 0)


def certified(problem: Problem, best: MultipleShooting, effort: float = 1.0) -> Optimum:
    """An unknown that the profiles do not reach with this `effort` gets no bound."""
    shared = slice(best.unknowns.shared)
    linked, levels, unknowns = best.in_segments(), best.levels, best.unknowns
    linear = Linearisation(linked)
    sources = Sources(linked, linear, problem.stated_inputs)
    # Unknowns that are tied absorb fewer samples than their number.
    spare = best.spare
    if len(best.counts) == 1 or best.counts.min() >= WINDOW:
        spare = spare + len(linear.ties.changes) * best.counts / best.counts.sum()
    known = (best.noise == levels.least) | (best.noise == levels.stated)
    freedoms = np.where(known, np.inf, levels.freedom(spare))

    tests = linear.slopes @ linear.root, linear.gaps @ linear.root
    wild, freedom = contradicted(linked, tests[0]), _freedom(linear, tests[0], levels, freedoms)
    if best.disturbed:
        likeliest = sources.scatter(*tests)
    else:
        likeliest = sources.errors(*tests, sources.likeliest.widened(student_factor(freedoms)))
    del tests
    at_samples, at_gaps, rows = linear.with_drifts(sources.pushes[: len(sources.bends)])

    linearised = Linearised(
        point=best.point[shared],
        rows=rows,
        left=linear.tested(at_samples, at_gaps).sum(axis=0),
        possible=sources.errors(at_samples, at_gaps, sources.possible),
        root=linear.root,
        ties=linear.ties,
        likeliest=likeliest,
        sizes=unknowns.sizes(best.point)[shared],
        low=unknowns.low[shared],
        high=unknowns.high[shared],
        freedom=freedom,
        residual=_evidence(best, linear, sources.residual),
    )
    checked = linearised
    if problem.field.movable_kinks:
        # However small its error, a switch may be about to leave the record, and all effect with
        # it. Only the profiles can tell.
        near = _LINEAR_REACH * np.sqrt(linearised.level) * linearised.errors
        checked = linearised._replace(sizes=np.minimum(linearised.sizes, near))
    ruling = certify(checked, _profiles(best, linearised, effort))
    if np.isfinite(ruling.bounds).any() and _rests_on_noise(sources):
        ruling = ruling.without_bounds()
    if isinstance(linked.chain, CondensedChain):
        linearised, ruling = _with_own(best, linked.chain, linearised, ruling)
    return Optimum(problem, best, linearised, ruling, wild, likeliest_shift(linked, linear))


def _evidence(
    fit: MultipleShooting, linear: Linearisation, found: ResidualEvidence
) -> ResidualEvidence:
    """What the sources have `found`, with what the fit itself knows of its residual."""
    exact = bool(np.all(fit.noise == fit.levels.least))
    found = found._replace(too_loud=bool(too_loud(fit).any()), disturbed=fit.disturbed, exact=exact)
    if linear.lateness.any():
        # A missing term can leave just the trace of a late channel.
        explained = float(np.linalg.norm(linear.visible @ linear.lateness))
        return found._replace(white=0.0, slow=float(np.hypot(found.slow, explained)))
    if exact:
        # The unknowns absorb nearly all of an integrator's error.
        left = float(np.linalg.norm(linear.residuals))
        return ResidualEvidence(1.0, 1.0, slow=left * WELL_HIDDEN / MIMICRY, exact=True)
    return found


def _rests_on_noise(sources: Sources) -> bool:
    try:
        return sources.false_information() > 1 / CHANCE
    except FAILURES:
        return True


def _with_own(
    fit: MultipleShooting, chain: CondensedChain, shared: Linearised, ruling: Ruling
) -> tuple[Linearised, Ruling]:
    """With the unknowns that were solved for run by run, which get errors but no bounds."""
    count, used = len(shared.point), chain.own >= 0
    strengths, directions = np.linalg.eigh(chain.inverses)
    roots = block_diag(*directions * np.sqrt(strengths.clip(min=0.0))[:, None])[used.ravel()]
    order = np.argsort(chain.own[used])
    follow = np.vstack([np.eye(count), chain.follow[used][order, :-1]])
    own = np.vstack([np.zeros((count, roots.shape[1])), roots[order]])
    # Noise that is not white is taken to widen their errors as much as it widens any other.
    widened = np.max(np.linalg.norm(shared.likeliest, axis=1), initial=1.0)
    sizes, unknowns = fit.unknowns.sizes(fit.point), fit.unknowns
    scales = np.r_[shared.ties.scales, np.hypot(np.linalg.norm(own, axis=1), 1e-9 * sizes)[count:]]
    whole = shared._replace(
        point=fit.point,
        root=np.hstack([follow @ shared.root, own]),
        likeliest=block_diag(shared.likeliest, widened * np.eye(own.shape[1])),
        ties=Ties(shared.ties.changes @ follow.T, scales),
        sizes=sizes,
        low=unknowns.low,
        high=unknowns.high,
    )
    errors = whole.errors[count:]
    rank = int(np.sum(errors < _LINEAR_REACH * sizes[count:]))
    return whole, ruling.beside(rank, np.sqrt(whole.level) * errors)


def too_loud(fit: MultipleShooting) -> np.ndarray:
    """For each sensor, whether its residuals plainly exceed the noise that was stated."""
    levels, spare = fit.levels, fit.levels.together @ fit.spare
    excess = ratio(fit.noise, levels.stated)
    beyond = (excess > 1) & (fit.noise > levels.least)
    return np.asarray(beyond & (chdtrc(spare, spare * excess**2) < MISFIT))


def likeliest_shift(fit: MultipleShooting, linear: Linearisation) -> np.ndarray:
    """For the channels that are late already, and for one more if that is decisively better."""
    found, sensors = np.zeros(len(fit.noise) + len(fit.field.forcings)), len(fit.noise)
    if not len(linear.channels):
        return found
    visible = linear.visible.reshape(-1, len(linear.channels))
    residuals = np.hstack([linear.residuals[..., 0], linear.open_gaps]).ravel()

    def moved(late: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        change = np.zeros(len(late))
        change[late] = np.linalg.lstsq(visible[:, late], -residuals)[0]
        change = (linear.lateness + change).clip(-_FARTHEST, _FARTHEST) - linear.lateness
        left = linear.residuals[..., 0] + linear.visible[:, : linear.residuals.shape[1]] @ change
        return change, fit.segments.by_sample(left.reshape(fit.solution.residuals.shape))

    late, most = linear.lateness != 0, DECISIVE**2
    found[linear.channels], before = moved(late)
    for place in np.flatnonzero(~late):
        change, after = moved(late | (np.arange(len(late)) == place))
        # One sensor that is early is the same as the other channels' being late.
        allowed = change[place] > 0 or linear.channels[place] >= sensors
        fall = fall_in_deviance(before, after, fit.levels.least / fit.noise)
        if allowed and fall > most:
            found[linear.channels], most = change, fall
    return found


def _freedom(
    linear: Linearisation, basis: np.ndarray, levels: NoiseLevels, freedoms: np.ndarray
) -> float:
    """That of the worst-known unknown's variance, by Satterthwaite's rule."""
    if len(freedoms) == 1 or freedoms.min() >= WINDOW:
        return float(freedoms.min())
    shares = np.array([np.sum((basis[rows] @ linear.root.T) ** 2, axis=0) for rows in linear.seen])
    shares = ratio(shares, shares.sum(axis=0))
    return float(1 / np.max((1 / freedoms) @ (shares * (levels.together @ shares))))


def _profiles(
    best: MultipleShooting, linearised: Linearised, effort: float
) -> Callable[[int, float], float]:
    """The rise in χ² with one unknown held, as `certify` asks for it."""
    weak = np.pad(linearised.weak, (0, len(best.point) - len(linearised.point)))
    profiler = Profiler(best, True, weak, effort * (PROFILING + _AGAIN * best.segments.work))

    def rise(place: int, value: float) -> float:
        # Student's t allows for a noise that is unknown, which a profile of the noise does itself.
        level = ruling_level(np.inf) if place in best.unknowns.of_noise else linearised.level
        return linearised.level / level * profiler.rise(place, value, level)

    return rise
