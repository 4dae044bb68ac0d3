"""With no guess: from a search's ends to the likeliest solution, and any that fit as well."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from jid.runtime.arrays import require_key, require_x64
from jid.runtime.compiling import is_outermost
from jid.runtime.devices import one_blas_thread
from jid.runtime.messages import few
from jid.runtime.serial import serially
from jid.shooting.aliases import speedups
from jid.shooting.likelihood import FAILURES, STAGES, MultipleShooting, NotConverged
from jid.shooting.optimum import Optimum, Rival, certified
from jid.shooting.pieces import in_pieces
from jid.shooting.problem import Problem
from jid.shooting.race import Race
from jid.shooting.search import Advance, Ends, StartSearch, unheard
from jid.shooting.segments import Segments, readings_along
from jid.solver.certificate import Status

_MOST_RIVALS = 4
# The search places a point to about this share of its size.
_ROUGH = 3e-3
# A start is felt if doubling it would move a reading by this share of its noise.
_FELT = 0.05
# A point of the search, and the nudging under which it was found.
Candidate = tuple[np.ndarray, float]


@contextlib.contextmanager
def on_host(call: str, key: Array | None = None) -> Iterator[np.random.Generator]:
    """The setting of a search, and its random numbers."""
    require_x64()
    if not is_outermost():
        raise TypeError(f"{call} works on the host, so call it outside jit, vmap and grad.")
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


def is_wide(problem: Problem) -> bool:
    """Whether most unknowns have limits that span decades, which asks for a long search."""
    return bool(2 * problem.unknowns.logarithmic.sum() >= len(problem.names))


def from_anywhere(
    problem: Problem,
    random: np.random.Generator,
    effort: float = 1.0,
    advance: Advance = unheard,
) -> Optimum:
    search, found = _searched(problem, random, effort, advance)
    starts = search.reached(found[0]), search.tried
    best, others = _likeliest(search, found)
    _require_settled(problem, best)
    optimum = certified(problem, best, search.effort)
    if not best.disturbed:
        nudging = search.nudging if search.is_unstable(best.point) else 0.0
        with contextlib.suppress(*FAILURES):
            others = [(point, nudging) for point in search.mirrored(best.point, nudging)] + others
    optimum = _challenged(search, optimum, others)
    factors = speedups(optimum.best)
    if len(factors) and optimum.ruling.status != Status.MISFIT:
        with contextlib.suppress(*FAILURES):
            aliases = search.aliased(optimum.best.point, factors)
            optimum = _challenged(search, optimum, [(point, 0.0) for point in aliases])
    ruling, rivals = optimum.ruling, []
    for rival in optimum.rivals:
        point = rival.fit.point
        if rival.rise < optimum.linearised.level and not _same(optimum, point, optimum.best.point):
            ruling = ruling.despite(point - optimum.best.point)
            rivals.append(rival)
    if isinstance(search, Race) and len(problem.track.times) == len(search.thin.times):
        # There may be too many ends to fit each anew, but they already have the same likelihood.
        rises = (search.costs - search.costs.min()) / np.max(best.noise / best.levels.first) ** 2
        close = best.as_chi_squared(rises) < optimum.linearised.level
        for point in search.ends[close]:
            if not _same(optimum, point, optimum.best.point):
                ruling = ruling.despite(point - optimum.best.point)
    coarse = bool(len(factors))
    return optimum._replace(ruling=ruling, rivals=tuple(rivals), coarse=coarse, starts=starts)


def _searched(
    problem: Problem, random: np.random.Generator, effort: float, advance: Advance
) -> tuple[StartSearch, list[Ends]]:
    # Least squares would follow wild readings. The race under a stated law takes them back in.
    raced = problem.literal and problem.track.laws is not None
    tame = problem.without(problem.track.suspects()) if raced else problem
    plain, wide = StartSearch(tame, random, effort), is_wide(problem)
    if wide and problem.track.lawful.all():
        race = Race(plain, problem)
        return race, race.run(advance)
    found = plain.run(unheard if wide else advance)
    longer = wide and not plain.settled and not any(ends.nudging for ends in found[:1])
    if not (longer or problem.track.laws or problem.unknowns.priors):
        return plain, found
    race = Race(plain, problem)
    improved = race.improved(found[0])
    return race, race.run(advance) if longer else [improved, *found[1:]]


def _require_settled(problem: Problem, fit: MultipleShooting) -> None:
    """A steady state may depend on where the way to it begins, as when a total is conserved."""
    if not (unsettled := problem.arrangement.unsettled).any():
        return
    slots, size = fit.unknowns.of_runs(fit.point), len(fit.field.states)
    segments = Segments(fit.track, fit.field, fit.track.lengths.max())
    found = segments.solve(slots[:, :size], slots[:, size:], fit.control, free=unsettled)
    effects = abs(found.slopes / fit.noise[:, None]).max(axis=(1, 2)) * abs(slots) * unsettled
    if np.any(matter := effects.max(axis=0)[:size] > _FELT):
        names = few(np.array(fit.field.starts)[matter])
        raise ValueError(
            f"The steady state depends on {names}, as it does when a total is conserved. Give "
            "those in known, as numbers or as new names, such as {'free(0)': 'total'}."
        )


def likeliest_readings(problem: Problem, random: np.random.Generator) -> np.ndarray:
    """The sensors along the likeliest run that nothing disturbs, or NaN if every run blows up."""
    if not problem.names:
        starts, values = np.hsplit(
            np.nan_to_num(problem.unknowns.fixed, nan=1.0), [len(problem.field.states)]
        )
        return readings_along(problem.track, problem.field, starts, values)
    try:
        search = StartSearch(problem, random)
        return _likeliest(search, search.run(), disturbed=False)[0].simulated()
    except FAILURES:
        return np.full_like(problem.track.observed, np.nan)


def _likeliest(
    search: StartSearch, found: list[Ends], disturbed: bool = True
) -> tuple[MultipleShooting, list[Candidate]]:
    """The best fit, and the other ends of the search that came close."""
    guess, fits, others, reason = search.problem.guess, [], [], ""
    if disturbed and len(found) > 1:
        pieces = in_pieces(search.start(found[1].points[0], found[1].nudging))
        if pieces is not None:
            return pieces, []
    for ends in found:
        # Free runs have gone on from these points, and only an unstable one can have lost its way.
        if ends is not found[0] and not search.is_unstable(ends.points[0]):
            continue
        # Of equally good solutions, the one nearest the guess wins, or else the most positive.
        tied = search.near(ends, 0.5)
        away = np.nansum(abs(tied - guess) / search.unknowns.sizes(guess), axis=1)
        first = tied[np.lexsort([np.sum(tied < 0, axis=1), away.round(1)])[0]]
        for point in [first, *ends.points[1:_MOST_RIVALS]]:
            try:
                fits.append(_polished(search, point, ends.nudging))
                break
            except FAILURES as failure:
                reason = str(failure)
        others += [(point, ends.nudging) for point in search.near(ends, 100.0)]
    if not fits:
        raise NotConverged(reason)
    return fits[-1] if fits[0].rise_to(fits[-1]) < -1 else fits[0], others


def _challenged(search: StartSearch, optimum: Optimum, others: list[Candidate]) -> Optimum:
    """After a fit from each of the `others`. It becomes a rival, or the best."""
    tried = [rival.fit.point for rival in optimum.rivals]
    # A misfit has no bounds to lose, so it gets only the likeliest.
    most = len(tried) + _MOST_RIVALS * (1 if optimum.ruling.status == Status.MISFIT else 4)
    spent = 0.0
    for point, nudging in others:
        if spent > search.profiling / 2:
            break
        known = [optimum.best.point, *tried]
        if len(tried) >= most or any(_same(optimum, point, old, _ROUGH) for old in known):
            continue
        tried.append(point)
        with contextlib.suppress(*FAILURES):
            other = _polished(search, point, nudging)
            tried.append(other.point)
            spent += other.segments.work
            solved = [rival.fit.point for rival in optimum.rivals]
            if (rise := optimum.best.rise_to(other)) < -1:
                beaten = [Rival(optimum.best, 0.0), *optimum.rivals]
                rivals = tuple(Rival(fit, above - rise) for fit, above in beaten)
                optimum = certified(optimum.problem, other, search.effort)._replace(rivals=rivals)
            elif not any(_same(optimum, other.point, old, _ROUGH) for old in solved):
                optimum = optimum._replace(rivals=(*optimum.rivals, Rival(other, rise)))
    return optimum


def _polished(search: StartSearch, point: np.ndarray, nudging: float) -> MultipleShooting:
    """The fit to all samples: in one piece, unless that loses the record or there is chaos."""
    start = search.start(point, nudging)
    if not nudging:
        return MultipleShooting(start, whole=True).run(STAGES[-1:], isinstance(search, Race))
    if not search.is_unstable(point):
        with contextlib.suppress(*FAILURES):
            fit = MultipleShooting(start, whole=True).run(STAGES[-1:])
            if np.all(fit.noise < 1.2 * start.levels.first):
                return fit
    return MultipleShooting(start).run()


def _same(optimum: Optimum, one: np.ndarray, other: np.ndarray, share: float = 0.0) -> bool:
    sizes = optimum.best.unknowns.sizes(other)
    return bool(np.all(abs(one - other) <= optimum.ruling.reach + share * sizes))
