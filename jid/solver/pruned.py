"""The certificate and the added variance of a fit that keeps only some terms of a dictionary."""

import numpy as np

from jid.runtime.arrays import EPS, norm, ratio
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
    """The status and bounds of a fit to the `kept` terms, whose `narrowed` status and `residual` these are.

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
    telling = np.isfinite(bounds).all() and (np.abs(coefficients) > bounds).any()
    if status == Status.CERTIFIED and not telling:
        status = Status.SELECTED
    bounded = status in (Status.CERTIFIED, Status.NOT_IDENTIFIABLE)
    return status, bounds if bounded else np.full(len(kept), np.inf)


def omitted_moves(G: np.ndarray, b: np.ndarray, kept: list[int]) -> np.ndarray:
    """F, with F Fᵀ the mean square move of the `kept` coefficients when one other term is put back.

    A weak term that was dropped leaves its share in the kept ones, which the noise does not show.
    """
    sizes = norm(G)
    unit = ratio(G, sizes)
    others = np.column_stack([np.delete(unit, kept, axis=1), b])
    shares = np.linalg.lstsq(unit[:, kept], others)[0]
    outside = others - unit[:, kept] @ shares
    power = np.sum(outside[:, :-1] ** 2, axis=0)
    # A term that the kept ones make up to within rounding has no coefficient of its own.
    restored = ratio(outside[:, -1] @ outside[:, :-1], power * (power > EPS))
    return ratio(shares[:, :-1] * restored, sizes[kept, None]) / np.sqrt(max(len(power), 1))
