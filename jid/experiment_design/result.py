"""`Design`: the input that a search found, and how it got there."""

import math
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from jid.montecarlo.verdict import Concluded, Verdict, status_counts, verdict_of
from jid.solver.certificate import Certificate, Status

MEDIAN_START = "a median start"


class Design(Concluded):
    """The result of `design`.

    Attributes:
        input: The best input found. It obeys the projection and the limits.
        certificate: That of this input without noise, together with any data given.
        value: Its criterion, the logarithm of an error; lower is better.
        comparison: The errors of other inputs as multiples of this one's. They are infinite for
            inputs that determine too little or cannot keep the limits.
        history: The criterion at each step of each start; NaN where it failed or passed a limit.
        predicted_error: Each coefficient's standard error, if the size of the noise was given.
        dropped: How many starts had no finite value or gradient.
        chaotic: Whether gradients exploded, so that the search went on without them.
        verdict, reason: Whether the system can be identified at all, as in `Study`.
    """

    input: PyTree
    certificate: Certificate
    value: float
    comparison: dict[str, float]
    history: np.ndarray
    predicted_error: np.ndarray | None
    dropped: int
    chaotic: bool

    @property
    def status(self) -> Status:
        """`certified` if the input determines every unknown."""
        return Status(int(np.max(self.certificate.status)))

    @property
    def _headline(self) -> str:
        rank = f"rank {self.certificate.rank} of {len(self.certificate.clearance)}"
        return f"Designed input: {self.status}, {rank}."

    def __str__(self) -> str:
        lines = [f"{self._headline} {self.reason}", f"Criterion: {self.value:.3g}"]
        if (gain := self.comparison[MEDIAN_START]) < math.inf:
            lines[-1] += f", {gain:.3g} times better than {MEDIAN_START}"
        if (errors := self.predicted_error) is not None:
            # A term outside an equation's dictionary has no coefficient to count.
            square = np.sum(errors**2) / max(np.count_nonzero(errors), 1)
            lines.append(f"Predicted RMS error: {np.sqrt(square):.1e}")
        if self.dropped:
            starts = self.history.shape[1]
            lines.append(f"Starts with no finite value or gradient: {self.dropped} of {starts}")
        if self.chaotic:
            lines.append("Gradients exploded, so the search went on without them.")
        return "\n".join(lines)


def conclusion_of(best: Certificate, others: Iterable[Certificate] = ()) -> tuple[Verdict, str]:
    """The `others` are looked at only if the best input is not certified."""
    if best.certified.all():
        return Verdict.ALMOST_EVERY_INPUT, "It identifies the system."
    return verdict_of(status_counts(jax.tree.map(lambda *x: np.stack(x), best, *others), False))


def history_of(steps: Sequence[np.ndarray]) -> np.ndarray:
    """A row for each step, with NaN for a start that failed or was not tried."""
    history = np.full((len(steps), max(map(len, steps))), np.nan)
    for row, values in zip(history, steps, strict=True):
        row[: len(values)] = np.where(np.isfinite(values), values, np.nan)
    return history
