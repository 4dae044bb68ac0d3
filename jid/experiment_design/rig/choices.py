"""The choices that a gradient cannot make: which sensors to read, and which peaks to sample."""

import itertools
import math

import numpy as np

from jid.experiment_design.rig.experiment import RigExperiment
from jid.experiment_design.rig.grid import nearest
from jid.experiment_design.rig.information import Goal, moments_of

_MOST_SUBSETS, _CANDIDATE_TIMES, _LEAST_GROUPS = 300, 128, 16


def ranked_sensors(goal: Goal, moments: np.ndarray, count: int) -> np.ndarray:
    """Masks of `count` sensors, best first, by the best of some runs' `(runs, sensors, …)`.

    While there are too many sets to try, the sensor that is missed least is dropped.
    """

    def ranked(among: np.ndarray, count: int) -> np.ndarray:
        subsets = itertools.combinations(np.flatnonzero(among), count)
        masks = np.array([np.isin(np.arange(len(among)), subset) for subset in subsets], float)
        values = [goal.values(np.tensordot(mask, moments, (0, 1))).min() for mask in masks]
        return masks[np.argsort(values)]

    among = np.ones(moments.shape[1])
    while math.comb(int(among.sum()), count) > _MOST_SUBSETS:
        among = ranked(among, int(among.sum()) - 1)[0]
    return ranked(among, count)


def retimed(
    experiment: RigExperiment, vectors: np.ndarray, member: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Fedorov's exchange: each sample time in turn moves to the node where it tells most.

    Under white noise many times move in groups, since an optimal design repeats a few anyway.
    """
    space, vectors, nodes = experiment.space, vectors.copy(), experiment.grid.nodes
    if not (times := space.times(vectors)[0]).size:
        return vectors
    slopes = experiment.sweep(vectors, member).run.slopes[:, 0]
    memory, count = experiment.grid.schedule.memory, max(_LEAST_GROUPS, 2 * slopes.shape[-1])
    for vector, chosen, rows in zip(vectors, times, slopes, strict=True):
        rows, places = rows * vector[space.sensors, None], nearest(nodes, chosen)
        groups = np.array_split(np.argsort(chosen), min(len(chosen), count))
        for group in (groups[k] for k in random.permutation(len(groups))):
            group = group if memory is None else random.choice(group, 1)
            others = random.permutation(len(nodes))[:_CANDIDATE_TIMES]
            tried = np.tile(places, (1 + len(others), 1))
            tried[1:, group] = others[:, None]
            ordered = np.sort(tried)
            moments = moments_of(rows[ordered], nodes[ordered], memory).sum(axis=1)
            if best := int(experiment.goal.values(moments, guarded=True).argmin()):
                places = tried[best]
                vector[space.timing][group] = space.placed(nodes[places[group]])
    return vectors
