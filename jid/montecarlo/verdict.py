"""What a set of random trials says about the two alternatives of the zero-one law."""

import enum

import equinox as eqx
import numpy as np

from jid.runtime.arrays import NumArray, namespace
from jid.runtime.serialisation import Picklable
from jid.solver.certificate import RECOVERED, Certificate, Status
from jid.solver.gap import has_gap

# A share this small may be chance: a statistical test's false alarm, or a rare weak input.
_RARE = 0.05
_CONCLUSION_BYTES = 512


class Verdict(enum.StrEnum):
    """Which alternative of the zero-one law a set of trials shows. Each is also a string.

    Attributes:
        ALMOST_EVERY_INPUT: Almost every input identifies the system.
        NO_INPUT: The terms are dependent along every response.
        ILL_CONDITIONED: No exact dependency shows, but most inputs are too weak for the error.
        INCONCLUSIVE: Trials fail, the dictionary misfits, or the law's assumptions do not hold.
    """

    ALMOST_EVERY_INPUT = "almost_every_input"
    NO_INPUT = "no_input"
    ILL_CONDITIONED = "ill_conditioned"
    INCONCLUSIVE = "inconclusive"


# A verdict, and the reason for it.
Conclusion = tuple[Verdict, str]

ALL_FAILED = Verdict.INCONCLUSIVE, "Every trial failed."
SETTLES = (
    Verdict.ILL_CONDITIONED,
    "The start of a run identifies the system, but the rest of it drowns that. Shorten the span.",
)


def _as_bytes(conclusion: Conclusion | NumArray) -> NumArray:
    if not isinstance(conclusion, tuple):
        return conclusion
    return np.frombuffer(" ".join(conclusion).encode().ljust(_CONCLUSION_BYTES), np.uint8)


class Concluded(Picklable):
    """A result with a `conclusion=(verdict, reason)`, held in an array that serialising keeps."""

    conclusion: Conclusion | NumArray = eqx.field(converter=_as_bytes, repr=False)

    @property
    def verdict(self) -> Verdict:
        """The alternative of the zero-one law that the trials show."""
        return Verdict(np.asarray(self.conclusion).tobytes().decode().split()[0])

    @property
    def reason(self) -> str:
        """Why the verdict is what it is, and what to do about it."""
        return np.asarray(self.conclusion).tobytes().decode().partition(" ")[2].rstrip()


def trial_status(certificate: Certificate) -> NumArray:
    """The worst status among each trial's targets."""
    return certificate.status.reshape(len(certificate.status), -1).max(axis=1)


def status_counts(
    certificate: Certificate, homogeneous: bool, counted: NumArray | bool = True
) -> NumArray:
    """The trials of each `Status`, and last those that are not identifiable and have a gap."""
    status = trial_status(certificate)
    gaps = has_gap(certificate.singular_values, certificate.rank, int(homogeneous))
    kinds = [*(status == kind for kind in RECOVERED), gaps & (status == Status.NOT_IDENTIFIABLE)]
    return (namespace(status).stack(kinds) & counted).sum(axis=1)


def verdict_of(counts: NumArray) -> Conclusion:
    """The verdict on the `status_counts` of noise-free trials, and the reason for it."""
    ran = counts[: Status.INVALID].sum()
    if not ran:
        return ALL_FAILED
    certified, misfit, degenerate = counts[[Status.CERTIFIED, Status.MISFIT, -1]] / ran
    if misfit > _RARE:
        reason = f"The dictionary cannot explain {misfit:.0%} of the trials: add a term."
        return Verdict.INCONCLUSIVE, reason
    if certified and degenerate > _RARE:
        return Verdict.INCONCLUSIVE, (
            f"Some inputs identify the system, yet {degenerate:.0%} are degenerate. The law needs "
            "analytic terms and dynamics, and a sampler with a density; one of those may fail. "
            "If the runs settle early, shorten them."
        )
    if certified >= 0.5:
        return Verdict.ALMOST_EVERY_INPUT, "Almost every input identifies the system."
    if certified:
        return Verdict.ILL_CONDITIONED, (
            "Almost every input identifies the system in exact arithmetic, but most are too "
            "ill-conditioned for the error in the data. Design the input, or use fewer terms."
        )
    if degenerate >= 0.5:
        return Verdict.NO_INPUT, (
            "No input identifies the system: the terms are dependent along every response. "
            "Drop a term, or combine several shots (see jid.fewest_shots)."
        )
    return Verdict.ILL_CONDITIONED, (
        "No trial is certified, but the spectrum fades into the error with no gap, so no exact "
        "dependency shows. Use stronger inputs, more accurate data or fewer terms."
    )


def inexact_verdict_of(counts: NumArray, clean: Conclusion) -> Conclusion:
    """The law speaks of exact data, so error can only turn its first alternative into trouble."""
    if clean[0] == Verdict.ALMOST_EVERY_INPUT and not counts[: Status.INVALID].any():
        return Verdict.INCONCLUSIVE, (
            "Almost every input identifies the system from exact data, but every noisy trial "
            "failed. Noise may take a sample outside a term's domain, as below zero in sqrt or log."
        )
    few = counts[Status.CERTIFIED] < counts[: Status.INVALID].sum() / 2
    if clean[0] == Verdict.ALMOST_EVERY_INPUT and few:
        return Verdict.ILL_CONDITIONED, (
            "Almost every input identifies the system from exact data, but most are too "
            "ill-conditioned for this noise, sampling or rtol. Design the input, or combine "
            "several shots."
        )
    return clean
