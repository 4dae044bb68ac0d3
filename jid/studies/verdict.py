"""What a set of random trials says about the two alternatives of the zero-one law."""

import enum

import numpy as np

from jid.solver.certificate import Certificate, Status

# An exact dependency shows as a drop in the spectrum this much steeper than any before it.
_GAP = 30.0
_TYPICAL_DROP = 3.0
# A share this small may be chance: a statistical test's false alarm, or a rare weak input.
_RARE = 0.05


class Verdict(enum.StrEnum):
    ALMOST_EVERY_INPUT = "almost_every_input"
    NO_INPUT = "no_input"
    ILL_CONDITIONED = "ill_conditioned"
    INCONCLUSIVE = "inconclusive"


def trial_status(certificate: Certificate) -> np.ndarray:
    """The worst status among each trial's targets."""
    status = np.asarray(certificate.status)
    return status.reshape(len(status), -1).max(axis=1)


def has_gap(singular_values: np.ndarray, rank: np.ndarray | int, spare: int = 0) -> np.ndarray:
    """Whether the spectrum falls off a cliff past `rank`, rather than fading into the error.

    A homogeneous equation has one `spare` null vector, its answer, which is no deficiency.
    """
    values = np.maximum(np.asarray(singular_values), 1e-300)
    values = values[..., : values.shape[-1] - spare]
    # Unit columns put the largest singular value at one or above, unless G is zero.
    drops = np.concatenate([np.ones_like(values[..., :1]), values[..., :-1]], axis=-1) / values
    steepest = np.maximum.accumulate(np.maximum(drops, _TYPICAL_DROP), axis=-1)
    before = np.concatenate([np.full_like(drops[..., :1], _TYPICAL_DROP), steepest[..., :-1]], -1)
    missing = np.arange(values.shape[-1]) >= np.asarray(rank)[..., None]
    return np.any(missing & (drops / _GAP > before), axis=-1)


def tally(certificate: Certificate, homogeneous: bool) -> np.ndarray:
    """The trials of each `Status`, and last those that are not identifiable and have a gap."""
    status = trial_status(certificate)
    short = status == Status.NOT_IDENTIFIABLE
    values, rank = (np.asarray(a)[short] for a in (certificate.singular_values, certificate.rank))
    gaps = has_gap(values, rank, int(homogeneous))
    return np.r_[np.bincount(status, minlength=len(Status)), gaps.sum()]


def judge(counts: np.ndarray) -> tuple[Verdict, str]:
    """The verdict on a `tally` of noise-free trials, and the reason for it."""
    ran = counts[: Status.INVALID].sum()
    if not ran:
        return Verdict.INCONCLUSIVE, "Every trial failed."
    certified, misfit, degenerate = counts[[Status.CERTIFIED, Status.MISFIT, -1]] / ran
    if misfit > _RARE:
        reason = f"The dictionary cannot explain {misfit:.0%} of the trials: add a term."
        return Verdict.INCONCLUSIVE, reason
    if certified and degenerate > _RARE:
        return Verdict.INCONCLUSIVE, (
            f"Some inputs identify the system, yet {degenerate:.0%} are degenerate. The law needs "
            "analytic terms and dynamics, and a sampler with a density; one of those may fail."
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


def judge_noisy(counts: np.ndarray, clean: tuple[Verdict, str]) -> tuple[Verdict, str]:
    """The law speaks of exact data, so noise can only turn its first alternative into trouble."""
    few = counts[Status.CERTIFIED] < counts[: Status.INVALID].sum() / 2
    if clean[0] == Verdict.ALMOST_EVERY_INPUT and few:
        return Verdict.ILL_CONDITIONED, (
            "Almost every input identifies the system from exact data, but most are too "
            "ill-conditioned for this noise. Design the input, or combine several shots."
        )
    return clean
