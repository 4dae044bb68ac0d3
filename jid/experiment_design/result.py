"""`Design`: the input that a search found, and how it got there."""

import numpy as np
from jaxtyping import PyTree

from jid.montecarlo.verdict import Concluded
from jid.solver.certificate import Certificate, Status


class Design(Concluded):
    """The result of `design`.

    Attributes:
        input: The best input found. It obeys the projection and the limits.
        certificate: That of this input without noise, together with any data given.
        value: Its criterion, a logarithm; lower is better.
        history: The criterion at each step of each start; NaN where it failed or passed a limit.
        predicted_error: Each coefficient's standard error, if `noise` was given to `design`.
        dropped: How many starts blew up at once.
        chaotic: Whether gradients exploded, so that the search went on without them.
        verdict, reason: Whether the system can be identified at all, as in `Study`.
    """

    input: PyTree
    certificate: Certificate
    value: float
    history: np.ndarray
    predicted_error: np.ndarray | None
    dropped: int
    chaotic: bool

    def __str__(self) -> str:
        status = Status(int(np.max(self.certificate.status)))
        rank = f"rank {self.certificate.rank} of {len(self.certificate.clearance)}"
        lines = [f"Designed input: {status}, {rank}. {self.reason}"]
        first = self.history[0][np.isfinite(self.history[0])]
        if first.size and np.isfinite(self.value):
            gain = np.exp(np.median(first) - self.value)
            lines.append(
                f"Criterion: {self.value:.3g}, {gain:.3g} times better than a median start"
            )
        if (errors := self.predicted_error) is not None:
            # A term outside an equation's dictionary has no coefficient to count.
            square = np.sum(errors**2) / max(np.count_nonzero(errors), 1)
            lines.append(f"Predicted RMS error: {np.sqrt(square):.1e}")
        if self.dropped:
            lines.append(f"Starts that blew up: {self.dropped} of {self.history.shape[1]}")
        if self.chaotic:
            lines.append("Gradients exploded, so the search went on without them.")
        return "\n".join(lines)
