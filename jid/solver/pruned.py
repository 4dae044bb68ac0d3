"""The certificate of a fit that keeps only some terms of a dictionary."""

import numpy as np

from jid.solver.certificate import Status
from jid.solver.recover import Recovery


def pruned_certificate(
    whole: Recovery, target: int, kept: list[int], coefficients: np.ndarray, own: Status
) -> tuple[Status, np.ndarray]:
    """The status and bounds of `coefficients`, which fit the `kept` terms with the status `own`.

    A dropped term may be real, so only the `whole` dictionary's bounds count, plus the move.
    """
    certificate = whole.certificate
    # A misfit of either casts doubt on both; the whole's rank matters only through its bounds.
    status = Status(int(certificate.status[target]))
    status = max(own, status) if status >= Status.MISFIT else own
    bounds = certificate.error_bounds[kept, target]
    bounds = bounds + np.abs(coefficients - whole.coefficients[kept, target])
    # Bounds that leave no kept term clear of zero say nothing for the choice.
    telling = np.isfinite(bounds).all() and (np.abs(coefficients) > bounds).any()
    if status == Status.CERTIFIED and not telling:
        status = Status.SELECTED
    bounded = status in (Status.CERTIFIED, Status.NOT_IDENTIFIABLE)
    return status, bounds if bounded else np.full(len(kept), np.inf)
