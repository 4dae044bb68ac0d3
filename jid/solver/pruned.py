"""The certificate of a fit that keeps only some terms of a dictionary."""

import numpy as np

from jid.solver.certificate import Status
from jid.solver.recover import Recovery

# Spurious terms may absorb half of a residual that is no fault of the dictionary.
_ABSORBED = 2.0


def pruned_certificate(
    whole: Recovery,
    target: int,
    kept: list[int],
    coefficients: np.ndarray,
    own: Status,
    residual: float,
) -> tuple[Status, np.ndarray]:
    """The status and bounds of a fit to the `kept` terms, with its `own` status and `residual`.

    A dropped term may be real, so only the `whole` dictionary's bounds count, plus the move.
    """
    certificate = whole.certificate
    status = Status(int(certificate.status[target]))
    # A misfit of either stands, unless the whole was certified with much the same residual.
    excused = certificate.certified[target] and residual < _ABSORBED * certificate.residual[target]
    if not (own == Status.MISFIT and excused):
        status = max(own, status) if status >= Status.MISFIT else own
    bounds = certificate.error_bounds[kept, target]
    bounds = bounds + np.abs(coefficients - whole.coefficients[kept, target])
    # Bounds that leave no kept term clear of zero say nothing for the choice.
    telling = np.isfinite(bounds).all() and (np.abs(coefficients) > bounds).any()
    if status == Status.CERTIFIED and not telling:
        status = Status.SELECTED
    bounded = status in (Status.CERTIFIED, Status.NOT_IDENTIFIABLE)
    return status, bounds if bounded else np.full(len(kept), np.inf)
