"""`EstimateSummary`: the numbers of a trajectory's fit, without its data."""

from typing import NamedTuple, Self

import numpy as np

from jid.models.findings import Sensor
from jid.runtime.arrays import ratio
from jid.samples.outliers import Outlier
from jid.shooting.causes import causes
from jid.shooting.combinations import combinations
from jid.shooting.optimum import Optimum
from jid.shooting.spectrum import persistence
from jid.solver.certificate import Status
from jid.solver.margins import CHANCE
from jid.solver.nonlinear import TIED, Ties


class EstimateSummary(NamedTuple):
    """Each array has an entry for each of the `unknowns`, or has rows that do.

    Attributes:
        factor: F such that F Fᵀ is the covariance, but for the `ties`.
        rivals: Other solutions that fit as well.
        disturbed: Whether the fit follows the record in short pieces, since no one run does.
        coarse: Whether it oscillates with few, even samples to a cycle.
        timing: What the inputs do between samples, if the data chose that.
        notes: What else was assumed, in sentences.
        outliers: The readings that were left out.
    """

    unknowns: tuple[str, ...]
    known: dict[str, float]
    runs: int
    status: Status
    rank: int
    point: np.ndarray
    bounds: np.ndarray
    factor: np.ndarray
    ties: Ties
    low: np.ndarray
    high: np.ndarray
    rivals: np.ndarray
    combinations: tuple[str, ...]
    sensors: dict[str, Sensor]
    disturbed: bool
    coarse: bool
    timing: int | None
    notes: tuple[str, ...]
    outliers: tuple[Outlier, ...] = ()

    @classmethod
    def of(cls, optimum: Optimum) -> Self:
        problem, best, linearised, ruling = optimum[:4]
        found = []
        if len(changes := linearised.ties.changes):
            null = np.linalg.qr(ratio(changes, best.point).T)[0].T
            found = combinations(problem.names, best.point[None], null[None], TIED)
        left, observed = best.residuals, best.track.observed
        sensors, correlations = {}, persistence(left)
        unexplained = ratio(np.nanmean(left**2, axis=0), np.nanvar(observed, axis=0))
        # A correlation counts where it stands clear of chance.
        correlations[correlations * np.sqrt(best.counts) < CHANCE] = 0.0
        for place, name in enumerate(problem.field.sensors):
            residuals, correlation = left[:, place], correlations[place]
            step = np.median(abs(np.diff(best.track.times[~np.isnan(residuals)])))
            sensors[name] = Sensor(
                samples=int(best.counts[place]),
                noise=float(best.noise[place]),
                residual=float(np.sqrt(np.nanmean(residuals**2))),
                proportional=place in best.track.logarithmic,
                memory=float(-step / np.log(correlation)) if correlation else 0.0,
                explained=float(1 - unexplained[place]),
            )
        return cls(
            unknowns=problem.names,
            known=problem.known,
            runs=len(problem.track.lengths),
            status=ruling.status,
            rank=ruling.rank,
            point=best.point,
            bounds=ruling.bounds,
            factor=linearised.factor,
            ties=linearised.ties,
            low=problem.unknowns.low,
            high=problem.unknowns.high,
            rivals=np.reshape([fit.point for fit, _ in optimum.rivals], (-1, len(best.point))),
            combinations=tuple(found),
            sensors=sensors,
            disturbed=best.disturbed,
            coarse=optimum.coarse,
            timing=problem.timing,
            notes=(*(causes(best) if ruling.status == Status.MISFIT else ()), *optimum.notes),
            outliers=optimum.outliers,
        )

    @property
    def standard_errors(self) -> np.ndarray:
        return self.ties.errors(np.eye(len(self.point)), self.factor)

    def named(self, values: np.ndarray) -> dict[str, float]:
        return dict(zip(self.unknowns, values.tolist(), strict=True))
