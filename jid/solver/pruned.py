"""The certificate of a fit that keeps only some terms of a dictionary."""

import numpy as np

from jid.solver.certificate import Status
from jid.solver.margins import SAFETY
from jid.solver.recover import Recovery


def pruned_certificate(
    whole: Recovery,
    target: int,
    kept: list[int],
    coefficients: np.ndarray,
    narrowed: Status,
    residual: float,
) -> tuple[Status, np.ndarray]:
    """The status and bounds of a fit to the `kept` terms, given its `narrowed` status and residual.

    A dropped term may be real, so only the `whole` dictionary's bounds count, plus the move.
    """
    certificate = whole.certificate
    status = Status(int(certificate.status[target]))
    # A misfit of either stands, unless the whole was certified with much the same residual.
    excused = certificate.certified[target] and residual < SAFETY * certificate.residual[target]
    if not (narrowed == Status.MISFIT and excused):
        status = max(narrowed, status) if status >= Status.MISFIT else narrowed
    bounds = certificate.error_bounds[kept, target]
    bounds = bounds + np.abs(coefficients - whole.coefficients[kept, target])
    # Bounds that leave no kept term clear of zero say nothing for the choice.
    informative = np.isfinite(bounds).all() and (np.abs(coefficients) > bounds).any()
    if status == Status.CERTIFIED and not informative:
        status = Status.SELECTED
    bounded = status in (Status.CERTIFIED, Status.NOT_IDENTIFIABLE)
    return status, bounds if bounded else np.full(len(kept), np.inf)
