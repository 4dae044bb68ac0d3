"""`Study`: the trials of a Monte Carlo run, and what they add up to."""

import enum
import math

import equinox as eqx
import numpy as np
from jaxtyping import PyTree
from scipy.special import betaincinv

from jid.base.experiment import Experiment, run_once
from jid.solver.certificate import Certificate, Status
from jid.solver.recover import recover
from jid.studies.verdict import Verdict, trial_status


class Diagnosis(enum.StrEnum):
    """Why one input does, or does not, identify the system."""

    IDENTIFIES = "identifies"
    UNLUCKY = "unlucky"
    NO_INPUT = "no_input"
    ILL_CONDITIONED = "ill_conditioned"
    MISFIT = "misfit"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"


class Study(eqx.Module):
    """The result of `monte_carlo`. Its arrays are NumPy's, with the trial as the first axis.

    Attributes:
        inputs: What the sampler drew.
        coefficients: `(trials, terms, targets)`; NaN for a trial that failed.
        certificate: Each trial's certificate.
        verdict, reason: The alternative of the zero-one law that the trials show, and why.
        seconds: The wall time of the study, with any compilation that it needed.
    """

    inputs: PyTree
    coefficients: np.ndarray
    certificate: Certificate
    experiment: Experiment = eqx.field(repr=False)
    verdict: Verdict = eqx.field(static=True)
    reason: str = eqx.field(static=True)
    terms: tuple[str, ...] = eqx.field(static=True)
    targets: tuple[str, ...] = eqx.field(static=True)
    seconds: float = eqx.field(static=True)
    device: str = eqx.field(static=True)

    @property
    def trials(self) -> int:
        return len(self.coefficients)

    @property
    def status(self) -> np.ndarray:
        """The worst `Status` among each trial's targets."""
        return trial_status(self.certificate)

    @property
    def certified(self) -> np.ndarray:
        return self.status == Status.CERTIFIED

    @property
    def failed(self) -> np.ndarray:
        """The trials that blew up or could not be computed. No share counts them."""
        return self.status == Status.INVALID

    @property
    def counts(self) -> dict[str, int]:
        return {str(status): int(np.sum(self.status == status)) for status in Status}

    @property
    def certified_share(self) -> float:
        ran = np.sum(~self.failed)
        return float(self.certified.sum() / ran) if ran else float("nan")

    def confidence_interval(self, level: float = 0.95) -> tuple[float, float]:
        """The exact (Clopper–Pearson) interval for `certified_share`."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, not {level!r}.")
        hits, tail = self.certified.sum(), (1 - level) / 2
        misses = np.sum(~self.failed) - hits
        low = betaincinv(hits, misses + 1, tail) if hits else 0.0
        return float(low), float(betaincinv(hits + 1, misses, 1 - tail) if misses else 1.0)

    def diagnose(self, input: PyTree) -> Diagnosis:
        """Run one input without noise and, if it does not identify the system, say why."""
        status = np.max(recover(run_once(self.experiment, input)).certificate.status)
        if status == Status.NOT_IDENTIFIABLE:
            lucky = self.verdict == Verdict.ALMOST_EVERY_INPUT
            return Diagnosis.UNLUCKY if lucky else Diagnosis(self.verdict.value)
        others = {Status.CERTIFIED: Diagnosis.IDENTIFIES, Status.MISFIT: Diagnosis.MISFIT}
        return others.get(Status(int(status)), Diagnosis.FAILED)

    def __str__(self) -> str:
        low, high = self.confidence_interval()
        low, high = math.floor(1e4 * low) / 100, math.ceil(1e4 * high) / 100
        ran = ~self.failed
        others = [
            f"{count:,} {'failed' if name == 'invalid' else name}"
            for name, count in self.counts.items()
            if count and name != "certified"
        ]
        lines = [
            f"Verdict: {self.verdict}. {self.reason}",
            f"Certified: {self.certified.sum():,} of {ran.sum():,} trials "
            f"(95 % interval {low:.2f} % to {high:.2f} %)"
            + "".join(f"; {other}" for other in others),
        ]
        if self.certified.any():
            bounds = np.asarray(self.certificate.error_bounds)[self.certified]
            lines.append(f"Largest error bound: {spread(bounds.reshape(len(bounds), -1).max(1))}")
        if ran.any():
            lines.append(f"Condition number: {spread(np.asarray(self.certificate.condition)[ran])}")
        lines.append(f"Speed: {self.trials / self.seconds:,.0f} trials/s on {self.device}")
        return "\n".join(lines)


def spread(values: np.ndarray) -> str:
    low, median, high, worst = np.quantile(values, [0.05, 0.5, 0.95, 1.0], method="nearest")
    return f"median {median:.1e}, 5–95 % {low:.1e} to {high:.1e}, largest {worst:.1e}"
