"""`RigObjective`: a rig's experiment on some plausible models, as the search sees it."""

from dataclasses import dataclass

import numpy as np

from jid.experiment_design.limits import Limits
from jid.experiment_design.rig.choices import retimed
from jid.experiment_design.rig.experiment import RigExperiment
from jid.experiment_design.search import Judged, Objective

FINER = 4


@dataclass(eq=False)
class RigObjective(Objective):
    """If it is `exact`, a run is judged on finer steps, and the excess allows for their error."""

    experiment: RigExperiment
    members: np.ndarray
    base: np.ndarray
    random: np.random.Generator
    exact: bool = False

    loose, firm, finalists = (10.0, 30.0, 100.0, 1e3), (2e4, 5e5), 2

    def __post_init__(self) -> None:
        self.space, self.limits = self.experiment.space, self.experiment.limits
        self.units = self.space.units

    def project(self, vectors: np.ndarray) -> np.ndarray:
        return np.where(self.space.bounded, vectors.clip(-1, 1), vectors)

    def loss(
        self, vectors: np.ndarray, limits: Limits, strength: float
    ) -> tuple[np.ndarray, np.ndarray]:
        losses, gradients = self.experiment.loss(vectors, self.members, limits, strength)
        blocked = self.space.bounded & (abs(vectors) >= 1) & (vectors * gradients < 0)
        return losses, np.where(blocked, 0.0, gradients)

    def judge(self, vectors: np.ndarray) -> Judged:
        experiment, members = self.experiment, self.members
        if not self.exact:
            return experiment.judge(vectors, members, experiment.grid)
        vectors = self.space.within_limits(vectors)
        judged = experiment.judge(vectors, members, experiment.finer_grid(FINER, vectors))
        if not self.limits.names:
            return judged
        rough = experiment.judge(vectors, members, experiment.finer_grid(FINER // 2, vectors))
        return judged._replace(
            excess=judged.excess + np.nan_to_num(abs(judged.excess - rough.excess))
        )

    def renewed(self, vectors: np.ndarray) -> np.ndarray:
        return retimed(self.experiment, vectors, self.members, self.random)

    def towards_base(self, vectors: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """The sample times and the sensors stay."""
        moved = np.arange(len(self.units)) < self.space.start.stop
        return np.where(moved, super().towards_base(vectors, shares), vectors)
