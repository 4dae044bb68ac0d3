"""`RigObjective`: a rig's experiment on some plausible models, as the search sees it."""

from dataclasses import dataclass

import numpy as np

from jid.experiment_design.limits import Limits
from jid.experiment_design.rig.experiment import RigExperiment
from jid.experiment_design.rig.grid import nearest
from jid.experiment_design.rig.information import moments_of
from jid.experiment_design.search import Judged, Objective

FINER, _CANDIDATE_TIMES, _LEAST_GROUPS = 4, 64, 16


@dataclass(eq=False)
class RigObjective(Objective):
    """If it is `exact`, a run is judged on finer steps, and the excess allows for their error."""

    experiment: RigExperiment
    members: np.ndarray
    base: np.ndarray
    random: np.random.Generator
    exact: bool = False

    loose, firm, finalists = (10.0, 30.0, 100.0, 1e3), 1e5, 2

    def __post_init__(self) -> None:
        self.space, self.limits = self.experiment.space, self.experiment.limits
        # With no input, the starts that were found are worth more than mutations.
        self.units, self.surviving = self.space.units, 0.5 if self.space.driven else 1.0

    def project(self, vectors: np.ndarray) -> np.ndarray:
        return self.space.spaced(np.where(self.space.bounded, vectors.clip(-1, 1), vectors))

    def loss(
        self, vectors: np.ndarray, limits: Limits, strength: float
    ) -> tuple[np.ndarray, np.ndarray]:
        losses, gradients = self.experiment.loss(vectors, self.members, limits, strength)
        blocked = self.space.bounded & (abs(vectors) >= 1) & (vectors * gradients < 0)
        return losses, self.space.sliding(vectors, np.where(blocked, 0.0, gradients))

    def judge(self, vectors: np.ndarray) -> Judged:
        experiment, members = self.experiment, self.members
        if not self.exact:
            return experiment.judge(vectors, members, experiment.grid)
        vectors = self.space.within_limits(vectors)
        judged = experiment.judge(vectors, members, experiment.finer_grid(FINER, vectors))
        if not self.limits.names:
            return judged
        rough = experiment.judge(vectors, members, experiment.finer_grid(FINER // 2, vectors))
        error = np.nan_to_num(abs(judged.excess - rough.excess))
        return judged._replace(excess=judged.excess + error)

    def renewed(self, vectors: np.ndarray) -> np.ndarray:
        """Fedorov's exchange: each sample time in turn moves to the node where it tells most.

        Under white noise many times move in groups, since an optimal design repeats a few anyway.
        """
        experiment, space, random = self.experiment, self.space, self.random
        vectors, nodes = vectors.copy(), experiment.grid.nodes
        if not (times := space.times(vectors)[0]).size:
            return vectors
        slopes = experiment.sweep(vectors, self.members).run.slopes[:, 0]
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
        return space.spaced(vectors)

    def towards_base(self, vectors: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """The sample times and the sensors stay."""
        moved = np.arange(len(self.units)) < self.space.start.stop
        return np.where(moved, super().towards_base(vectors, shares), vectors)
