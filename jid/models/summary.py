"""`EstimateSummary`: the numbers of a trajectory's fit, without its data."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from jid.models.circumstances import Circumstances
from jid.models.findings import Sensor
from jid.runtime.arrays import ratio
from jid.samples.outliers import Outlier
from jid.shooting.causes import causes
from jid.shooting.combinations import combinations
from jid.shooting.evidence import log_likelihood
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
        fitted: How many numbers the `log_likelihood` has, with the levels of noise.
        freedom: The degrees of freedom behind the standard errors.
        starts: How many starts of the search reached the best fit, and how many it tried.
        own: How many of the last unknowns were solved for run by run.
        laws: The noise of each sensor for which that was stated in full.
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
    log_likelihood: float = np.nan
    fitted: int = 0
    freedom: float = np.inf
    starts: tuple[int, int] = (0, 0)
    own: int = 0
    laws: Mapping[str, str] = {}
    setting: Circumstances = Circumstances()

    @classmethod
    def of(cls, optimum: Optimum) -> Self:
        problem, best, linearised, ruling = optimum[:4]
        found = []
        if len(changes := linearised.ties.changes) and not best.unknowns.own.size:
            null = np.linalg.qr(ratio(changes, best.point).T)[0].T
            found = combinations(problem.names, best.point[None], null[None], TIED)
        left, observed = best.track.observed - best.fitted, best.track.observed
        sensors, correlations = {}, persistence(best.residuals)
        noises = best.noise * np.sqrt(np.nanmean(best.units**2, axis=0))
        likelihood, fitted = log_likelihood(optimum)
        unexplained = ratio(np.nanmean(left**2, axis=0), np.nanvar(observed, axis=0))
        # A correlation counts where it stands clear of chance.
        correlations[correlations * np.sqrt(best.counts) < CHANCE] = 0.0
        for place, name in enumerate(problem.field.sensors):
            residuals, correlation = left[:, place], correlations[place]
            spans = abs(np.diff(best.track.times[~np.isnan(residuals)]))
            step = np.median(spans) if len(spans) else 0.0
            sensors[name] = Sensor(
                samples=int(best.counts[place]),
                noise=float(noises[place]),
                residual=float(np.sqrt(np.nanmean(residuals**2))),
                proportional=place in best.track.logarithmic,
                memory=float(-step / np.log(correlation)) if correlation else 0.0,
                explained=float(1 - unexplained[place]),
            )
        return cls(
            unknowns=problem.names,
            known=problem.arrangement.known,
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
            log_likelihood=likelihood,
            fitted=fitted,
            freedom=linearised.freedom,
            starts=optimum.starts,
            own=len(best.point) - best.unknowns.shared,
            laws={name: noise.law for name, noise in problem.noise.items() if noise.family},
            setting=Circumstances.of(optimum),
        )

    @property
    def standard_errors(self) -> np.ndarray:
        return self.ties.own_errors(self.factor)

    @property
    def aic(self) -> float:
        return 2 * (self.fitted - self.log_likelihood)

    def named(self, values: np.ndarray) -> dict[str, float]:
        return dict(zip(self.unknowns, values.tolist(), strict=True))
