"""The search: loose limits first and from many starts, then firm ones, checked on finer steps."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jid.experiment_design.rig.choices import flipped, retimed, spliced
from jid.experiment_design.rig.descent import descend
from jid.experiment_design.rig.problem import Judged, Problem
from jid.experiment_design.rig.retreat import kept_within
from jid.experiment_design.rig.scales import MAX_STEPS

FINER = 4
# The penalty's strengths: for every start on one model, then for the best on all members.
_LOOSE, _FIRM = (10.0, 30.0, 100.0, 1e3), (2e4, 5e5)
STAGES = len(_LOOSE) + len(_FIRM) + 1
_FINALISTS, _CHECKED, _MOST_CHECKS = 8, 2, 7
# Members whose criteria and peaks lie this close together need not all be searched with.
_ALIKE = 0.02
# The search's steps were too long if finer ones change the criterion by this much.
_MISLED = 0.1
_LEAST_MARGIN, _WORTHWHILE = 2e-4, 0.01


class Found(NamedTuple):
    """The best vector that keeps the limits or, if none is `allowed`, the nearest."""

    vector: np.ndarray
    value: float
    excess: np.ndarray
    information: np.ndarray
    allowed: bool


def best_of(vectors: np.ndarray, judged: Judged) -> Found:
    best = judged.best
    value, excess, information = (own[best] for own in judged)
    return Found(vectors[best], float(value), excess, information, bool(judged.allowed[best]))


def explore(
    problem: Problem,
    vectors: np.ndarray,
    member: np.ndarray,
    steps: int,
    random: np.random.Generator,
    advance: Callable[[], None],
) -> np.ndarray:
    """The improved vectors, best first."""
    ends = np.broadcast_to(problem.ends, (len(vectors), *problem.ends.shape))
    for stage, strength in enumerate(_LOOSE):
        vectors = spliced(problem.space, vectors, random) if stage else vectors
        vectors = retimed(problem, vectors, member, random)
        vectors, losses = _improved(problem, vectors, member, ends, strength, steps)
        vectors = vectors[np.argsort(losses)]
        vectors[0] = flipped(problem, vectors[0], member, strength, random)
        advance()
    return vectors


def settle(
    problem: Problem,
    vectors: np.ndarray,
    base: np.ndarray,
    members: np.ndarray,
    steps: int,
    advance: Callable[[], None],
) -> Found:
    """Limits that finer steps show to be passed are drawn in, until they hold."""
    vectors, searched = vectors[:_FINALISTS], members
    alone, together = (problem.judge(vectors[:1], own) for own in (members[:1], members))
    changes = np.r_[
        together.values - alone.values, (together.excess.clip(0) - alone.excess.clip(0)).ravel()
    ]
    if np.all(abs(changes) < _ALIKE):
        searched = members[:1]
    else:
        vectors = vectors[:_CHECKED]
        failed = np.isinf(problem.judge(vectors, members).values)
        vectors[failed] = kept_within(problem, vectors[failed], base, members)
    ends = np.repeat(problem.ends[None], len(vectors), axis=0)
    for strength in _FIRM:
        vectors, losses = _improved(problem, vectors, searched, ends, strength, steps)
        advance()
    vectors, ends, seen = vectors[np.argsort(losses)[:_CHECKED]], ends[:_CHECKED], []
    for check in range(_MOST_CHECKS):
        final = problem.space.within_limits(vectors)
        judged = problem.judge(final, members, FINER)
        seen.append((final, *judged))
        every = [np.concatenate(own) for own in zip(*seen, strict=True)]
        best = best_of(every[0], Judged(*every[1:]))
        misled = abs(problem.judge(final[:1], members).values[0] - judged.values[0]) > _MISLED
        if misled and check < 2 and not problem.plant.fade and 4 * len(problem.nodes) < MAX_STEPS:
            scales = problem.scales
            problem = replace(
                problem, scales=scales._replace(step=scales.step / 2, first=scales.first / 2)
            )
        elif best.allowed and not np.any(judged.values < best.value - _WORTHWHILE):
            break
        else:
            passed = np.nan_to_num(judged.excess, posinf=0.0, neginf=0.0).clip(0, 0.2)
            margins = (passed > 0) * (1.2 * passed + _LEAST_MARGIN * 2**check) * problem.sizes
            ends = ends + margins * [[1], [-1]]
        vectors = _improved(problem, vectors, searched, ends, _FIRM[-1], steps // (2 - misled))[0]
    if not best.allowed or np.any(judged.values < best.value - _WORTHWHILE):
        final = np.vstack([best.vector, kept_within(problem, final, base, members, FINER)])
        best = best_of(final, problem.judge(final, members, FINER))
    return best


def _improved(
    problem: Problem,
    vectors: np.ndarray,
    members: np.ndarray,
    ends: np.ndarray,
    strength: float,
    steps: int,
) -> tuple[np.ndarray, np.ndarray]:
    """A bounded entry is the sine of an angle, so that its ends are smooth and can be left."""
    units, bounded = problem.space.units, problem.space.bounded
    # On an end itself there would be no gradient, so the first stages begin just inside.
    inside = 1 - min(1 / strength, 1e-3) * (units > 0)
    origin = np.where(bounded, np.arcsin(vectors.clip(-inside, inside)), vectors)

    def at(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own = origin + units * points
        slopes = np.ones_like(own)
        slopes[:, bounded], own[:, bounded] = np.cos(own[:, bounded]), np.sin(own[:, bounded])
        return own, units * slopes

    def evaluate(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own, slopes = at(points)
        losses, gradients = problem.loss(own, members, ends, strength)
        return losses, slopes * gradients

    points, losses = descend(evaluate, 0 * origin, steps, 1 / math.sqrt(strength))
    return at(points)[0], losses
