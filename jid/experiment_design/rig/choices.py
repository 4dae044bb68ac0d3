"""The choices that a gradient cannot make: sensors, peaks to sample, and times to switch."""

import itertools
import math

import numpy as np

from jid.experiment_design.rig.grid import nearest
from jid.experiment_design.rig.merit import Criterion
from jid.experiment_design.rig.problem import Problem
from jid.experiment_design.rig.space import Space

_MOST_SUBSETS, _CANDIDATE_TIMES, _LEAST_GROUPS = 300, 128, 16
_NEIGHBOURS, _MOST_FLIPS = 128, 4


def ranked_sensors(criterion: Criterion, information: np.ndarray, count: int) -> np.ndarray:
    """Masks of `count` sensors, best first, by the best of some runs' `(runs, sensors, …)`.

    While there are too many sets to try, the sensor that is missed least is dropped.
    """

    def ranked(among: np.ndarray, count: int) -> np.ndarray:
        subsets = itertools.combinations(np.flatnonzero(among), count)
        masks = np.array([np.isin(np.arange(len(among)), own) for own in subsets], float)
        values = [
            np.fmin.reduce(criterion(np.tensordot(own, information, (0, 1)))) for own in masks
        ]
        return masks[np.argsort(values)]

    among = np.ones(information.shape[1])
    while math.comb(int(among.sum()), count) > _MOST_SUBSETS:
        among = ranked(among, int(among.sum()) - 1)[0]
    return ranked(among, count)


def spliced(space: Space, ranked: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The best quarter stays. The rest are copies of it, with a stretch of each input replaced.

    That stretch comes from any vector, perhaps upside down or later, or is one end of the range.
    """
    kept = -(-len(ranked) // 4)
    count, vectors = len(ranked) - kept, np.resize(ranked[:kept], ranked.shape)
    for waveform, own, tables in zip(
        space.waveforms, space.inputs, space.tables(ranked), strict=True
    ):
        shapes, length = (
            (waveform.clipped(tables) - waveform.centre) / waveform.half,
            tables.shape[1],
        )
        lags = random.integers(length, size=(count, 1)) * (random.random((count, 1)) < 0.5)
        donors = shapes[random.integers(len(ranked), size=(count, 1)), np.arange(length) - lags]
        donors = np.where(random.random((count, 1)) < 0.25, 1.0, donors) * random.choice(
            [-1, 1], (count, 1)
        )
        middles, widths = random.random((count, 1)), random.uniform(0.05, 0.35, (count, 1))
        inside = (abs(np.linspace(0, 1, length) - middles) / widths) ** 8
        mixed = donors + (shapes[np.arange(count) % kept] - donors) * inside / (1 + inside)
        vectors[kept:, own] = waveform.within_limits(waveform.nearest(mixed))
    # With no input, the starts that were found are worth more than copies.
    return vectors if space.waveforms else ranked


def flipped(
    problem: Problem,
    vector: np.ndarray,
    member: np.ndarray,
    strength: float,
    random: np.random.Generator,
) -> np.ndarray:
    """Held levels are mostly at an end of their range, so some at a time try the other end."""
    space = problem.space
    held = [
        own for own, waveform in zip(space.inputs, space.waveforms, strict=True) if waveform.bounded
    ]
    places = np.r_[(np.zeros(0, int), *held)]
    ends = np.broadcast_to(problem.ends, (_NEIGHBOURS, *problem.ends.shape))
    for _ in range(_MOST_FLIPS * (len(places) > 1)):
        tried = np.tile(vector, (_NEIGHBOURS, 1))
        chances = np.geomspace(1 / len(places), 0.5, _NEIGHBOURS - 1)[:, None]
        tried[1:, places] *= np.where(random.random(tried[1:, places].shape) < chances, -1, 1)
        if not (best := problem.loss(tried, member, ends, strength)[0].argmin()):
            break
        vector = tried[best]
    return vector


def retimed(
    problem: Problem, vectors: np.ndarray, member: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Fedorov's exchange: each sample time in turn moves to the node where it tells most.

    Many times move in groups, since an optimal design repeats a few times anyway.
    """
    space, vectors, nodes = problem.space, vectors.copy(), problem.nodes
    if not (times := space.times(vectors)[0]).size:
        return vectors
    slopes = problem.sweep(vectors, member, slopes=True).course.slopes[:, 0]
    count = min(times.shape[1], max(_LEAST_GROUPS, 2 * slopes.shape[-1]))
    for vector, own, rows in zip(vectors, times, slopes, strict=True):
        rows = np.nan_to_num(rows, posinf=0.0, neginf=0.0) * vector[space.sensors, None]
        places = nearest(nodes, own)
        groups = np.array_split(np.argsort(own), count)
        for group in (groups[k] for k in random.permutation(count)):
            now, others = (
                np.einsum("tsp,tsq->pq", rows[at], rows[at])
                for at in (places, np.delete(places, group))
            )
            tried = random.permutation(len(nodes))[:_CANDIDATE_TIMES]
            gained = len(group) * rows[tried].mT @ rows[tried]
            values = problem.criterion(np.concatenate([now[None], others + gained]), True)
            if best := int(np.argmin(np.nan_to_num(values, nan=np.inf))):
                places[group] = tried[best - 1]
                vector[space.timing][group] = space.placed(nodes[tried[best - 1]])
    return vectors
