"""From a search's starts to the likeliest solution, its certificate, and any that fit as well."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jid.runtime.arrays import norm, require_key, require_x64
from jid.runtime.compiling import is_outermost
from jid.runtime.devices import one_blas_thread
from jid.runtime.serial import serially
from jid.shooting.aliases import speedups
from jid.shooting.likelihood import STAGES, MultipleShooting, NotConverged, OutOfSteps
from jid.shooting.problem import Problem
from jid.shooting.search import Search, Starts
from jid.shooting.segments import Segments
from jid.shooting.sources import Sources
from jid.shooting.ties import RESOLUTION, Ties
from jid.solver.certificate import Status
from jid.solver.nonlinear import Linearised, Verdict, certify

_MOST_RIVALS = 4
# The search places a point to about this share of its size.
_ROUGH = 3e-3
# The gaps cannot be closed for good in a run that magnifies a change this many times.
_CHAOTIC = 1e5
# A disturbance shows if segments of this many samples come this many times closer than one run.
# Noise would have to be correlated over a thousand samples to do the same.
_SHORTEST, _CLOSER = 16, 30.0
# A fit with kinks is taken to be far from linear this many times as far off as the data allow.
_LINEAR_REACH = 10.0
FAILURES = NotConverged, np.linalg.LinAlgError


class Solved(NamedTuple):
    """`rivals` are other solutions that fit about as well, with their rise in χ².

    A fit is `coarse` if it oscillates with few, even samples to a cycle.
    """

    best: MultipleShooting
    sources: Sources
    ties: Ties
    linearised: Linearised
    verdict: Verdict
    rivals: list[tuple[MultipleShooting, float]]
    coarse: bool = False


@contextlib.contextmanager
def on_host(call: str, key: Array | None = None) -> Iterator[np.random.Generator]:
    """The setting of a search, and its random numbers."""
    require_x64()
    if not is_outermost():
        raise TypeError(f"{call} works on the host; under jit, vmap or grad, use the Mechanism.")
    if key is not None:
        require_key(key)
    seed = [0, 0] if key is None else np.asarray(jax.random.key_data(key))
    try:
        with np.errstate(all="ignore"), one_blas_thread(), serially():
            yield np.random.default_rng(seed)
    except FAILURES as failure:
        raise RuntimeError(
            f"The fit failed: {failure}. Check the equations and the known values, or give a "
            "guess or limits."
        ) from None


def likeliest(
    problem: Problem, random: np.random.Generator, disturbed: bool = True
) -> tuple[Search, MultipleShooting, list]:
    """The search, the best fit, and the other starts that came close, each with its pull."""
    search, fits, others = Search(problem, random), [], []
    reason = ""
    found = search.run()
    if disturbed and len(found) > 1 and (pieces := _disturbed(search, found[1])):
        return search, pieces, []
    for starts in found:
        # Free runs have gone on from these points, and only a touchy one can have lost its way.
        if starts is not found[0] and not search.is_touchy(starts.points[0]):
            continue
        # Of equally good solutions, the one nearest the guess wins, or else the most positive.
        tied = search.near(starts, 0.5)
        away = np.nansum(abs(tied - problem.guess) / search.unknowns.sizes(problem.guess), axis=1)
        first = tied[np.lexsort([np.sum(tied < 0, axis=1), away.round(1)])[0]]
        for point in [first, *starts.points[1:_MOST_RIVALS]]:
            try:
                fits.append(_polished(search, point, starts.pull))
                break
            except FAILURES as failure:
                reason = str(failure)
        others += [(point, starts.pull) for point in search.near(starts, 100.0)]
    if not fits:
        raise NotConverged(reason)
    best = fits[0]
    for other in fits[1:]:
        best = other if rise_from(best, other) < -1 else best
    return search, best, others


def simulated(problem: Problem, random: np.random.Generator) -> np.ndarray:
    """The sensors along the likeliest run that nothing disturbs, or NaN if every run blows up."""
    if problem.names:
        try:
            return likeliest(problem, random, disturbed=False)[1].simulated()
        except FAILURES:
            return np.full_like(problem.track.observed, np.nan)
    track = problem.track._replace(observed=np.zeros_like(problem.track.observed))
    segments, size = (
        Segments(track, problem.model.field, track.lengths.max()),
        len(problem.model.states),
    )
    found = segments.shoot(problem.unknowns.fixed[:, :size], problem.unknowns.fixed[:, size:])
    return -found.residuals[segments.inside]


def solve(problem: Problem, random: np.random.Generator) -> Solved:
    search, best, others = likeliest(problem, random)
    solved = _judged(best)
    if not best.stage:
        pull = search.pull * search.is_touchy(best.point)
        mirrors = [(point, pull) for point in search.mirrored(best.point, pull)]
        # A misfit has no bounds to lose, so only a better solution matters.
        misfit = solved.verdict.status == Status.MISFIT
        others = [*mirrors[:1], *others[1:_MOST_RIVALS]] if misfit else [*mirrors, *others]
    solved = _challenged(search, solved, others)
    factors = speedups(solved.best)
    if len(factors) and not solved.best.stage and solved.verdict.status != Status.MISFIT:
        aliases = search.aliased(solved.best.point, factors)
        solved = _challenged(search, solved, [(point, 0.0) for point in aliases])
    rivals = [
        (other, rise)
        for other, rise in solved.rivals
        if rise < solved.linearised.level and not _same(solved, other.point, solved.best.point)
        if solved.verdict.status != Status.MISFIT
    ]
    verdict = solved.verdict
    for other, _ in rivals:
        verdict = verdict.despite(other.point - solved.best.point)
    return solved._replace(verdict=verdict, rivals=rivals, coarse=bool(len(factors)))


def _challenged(search: Search, solved: Solved, others: list[tuple[np.ndarray, float]]) -> Solved:
    """After a fit from each of the `others`, with its pull. It becomes a rival, or the best."""
    tried = [other.point for other, _ in solved.rivals]
    most = len(tried) + 4 * _MOST_RIVALS
    for point, pull in others:
        known = [solved.best.point, *tried]
        if len(tried) >= most or any(_same(solved, point, own, _ROUGH) for own in known):
            continue
        tried.append(point)
        with contextlib.suppress(*FAILURES):
            other = _polished(search, point, pull)
            fresh = not any(_same(solved, other.point, own) for own in known)
            tried.append(other.point)
            if (rise := rise_from(solved.best, other)) < -1:
                rivals = [(p, r - rise) for p, r in [(solved.best, 0.0), *solved.rivals]]
                solved = _judged(other)._replace(rivals=rivals)
            elif fresh:
                solved.rivals.append((other, rise))
    return solved


class _Profiles:
    """The rise in χ² with one unknown held. Each fit starts from the last on its side."""

    def __init__(self, best: MultipleShooting, fit: Linearised) -> None:
        self.best, self.level, self.weak = best, fit.level, fit.weak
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
        if self.weak.any() and not any(0 <= own.left < level for own in fits):
            with contextlib.suppress(*FAILURES):
                fits.append(best.profiled(place, value, level, afresh=self.weak))
        if not fits:
            # A value at which the model blows up is ruled out.
            return np.inf
        # A sum of squares that is lost in rounding rules nothing out.
        if not (sound := [own for own in fits if own.left >= 0]):
            return 0.0
        found = min(sound, key=lambda own: own.left)
        found.unknowns, self.latest[side] = best.unknowns, found
        return found.left - best.left


def _polished(search: Search, point: np.ndarray, pull: float) -> MultipleShooting:
    """The fit to all samples: in one piece, unless that loses the record or there is chaos."""
    track, noise = search.start(point, pull)

    def fitted(point: np.ndarray, whole: bool, stages: Sequence[float]) -> MultipleShooting:
        own = track, search.field, search.unknowns, point, noise, search.method
        return MultipleShooting(*own, whole).run(stages)

    if pull and search.growth(point) > _CHAOTIC:
        return fitted(point, False, STAGES)
    if not pull:
        return fitted(point, True, STAGES[-1:])
    with contextlib.suppress(*FAILURES):
        found = fitted(fitted(point, False, STAGES[:-1]).point, True, STAGES[-1:])
        if np.all(found.noise < 1.2 * noise.first):
            return found
    # Loose segments can lose a sharp turn, as of a relaxation oscillator.
    with contextlib.suppress(*FAILURES):
        if np.all((found := fitted(point, True, STAGES[-1:])).noise < 1.2 * noise.first):
            return found
    return fitted(point, False, STAGES)


def _disturbed(search: Search, starts: Starts) -> MultipleShooting | None:
    """The fit with open gaps, if short segments follow the samples far better than one run does.

    The error is then in the equations, as from an unmodelled force. One long run would add it up,
    and bend the unknowns to undo the drift. This needs every variable measured.
    """
    field, point = search.field, starts.points[0]
    if field.measured.any(axis=1).sum() < len(field.orders):
        return None
    track, noise = search.start(point, starts.pull)
    if track.stride < _SHORTEST:
        return None
    fit = MultipleShooting(
        track._replace(stride=_SHORTEST), field, search.unknowns, point, noise, search.method
    )
    with contextlib.suppress(*FAILURES):
        if fit.size == _SHORTEST and np.all(_CLOSER * fit.run_disturbed().noise < noise.first):
            return fit
    return None


def rise_from(best: MultipleShooting, other: MultipleShooting) -> float:
    """In χ², under the noise of the `best`."""
    squares = (np.nansum(own.residuals**2, axis=0) for own in (other, best))
    return float(np.sum(np.subtract(*squares) / best.noise**2))


def _same(solved: Solved, one: np.ndarray, other: np.ndarray, share: float = 0.0) -> bool:
    return bool(np.all(abs(one - other) <= solved.verdict.reach + share * solved.linearised.sizes))


def _judged(best: MultipleShooting) -> Solved:
    sources, unknowns, stated = (
        Sources(best.in_segments(), RESOLUTION),
        best.unknowns,
        best.assumed.stated,
    )
    ties = Ties(sources.tied, 1 / np.where(sources.sizes > 0, sources.sizes, 1))
    tied = ties.move(np.eye(len(best.point)))
    errors = np.where(tied, np.inf, norm(sources.root, axis=1))
    groups = best.assumed.groups
    fewest = np.min((groups[:, None] == groups) @ best.counts)
    spare = fewest * (1 - (len(best.point) - len(sources.tied)) / best.counts.sum())
    believed = (best.noise == stated) | (best.noise == best.assumed.least)
    # Noise that is plainly louder than was stated is a trace of a wrong model too.
    surprise = sources.surprise * np.all(believed | (stated == 0) | (best.counts < 30))
    surprise *= not best.stage
    linearised = Linearised(
        sources.system(),
        best.point,
        errors,
        unknowns.sizes(best.point),
        unknowns.low,
        unknowns.high,
        np.inf if believed.all() else max(spare, 0.5),
        1.0 if np.all(best.noise == best.assumed.least) else surprise,
    )
    checked = linearised
    if best.segments.dynamics.movable_kinks:
        # However small its error, a switch may be about to leave the record, and all effect with
        # it. Only the profiles can tell.
        near = _LINEAR_REACH * np.sqrt(linearised.level) * errors
        checked = linearised._replace(sizes=np.minimum(linearised.sizes, near))
    verdict = certify(checked, _Profiles(best, linearised))
    return Solved(best, sources, ties, linearised, verdict, [])
