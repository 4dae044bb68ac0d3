"""What a design minimises: the logarithm of an error, so that steps need no tuning to scale.

Each criterion takes a root F of the covariance F Fᵀ of what is to be determined. That is G⁺ for a
linear fit. F is one matrix in JAX, or a batch of them in NumPy.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jid.runtime.arrays import NumArray, namespace
from jid.runtime.linalg import left_inverse
from jid.solver.phi import log_phi
from jid.solver.system import LinearSystem

Root = Float[NumArray, "*batch aims columns"]
Criterion = Callable[[Root], NumArray]

_SQUARINGS = 8


def a_criterion(root: Root) -> NumArray:
    """The root of the covariance's trace."""
    xp = namespace(root)
    return xp.log(xp.sum(root**2, axis=(-2, -1))) / 2


def d_criterion(root: Root) -> NumArray:
    """The geometric mean of the errors along the covariance's axes, which is 1/φ for each term."""
    if isinstance(root, np.ndarray):
        return np.log(abs(np.linalg.diagonal(np.linalg.qr(root.mT, mode="r")))).mean(axis=-1)
    return log_phi(LinearSystem(root.T)) / len(root)


def e_criterion(root: Root) -> NumArray:
    """The largest of those errors, from a high power that stays smooth where it is repeated."""
    xp, power = namespace(root), root @ root.mT
    total = xp.zeros(root.shape[:-2])
    for squaring in range(_SQUARINGS + 1):
        trace = xp.linalg.trace(power)
        total, power = total + xp.log(trace) / 2**squaring, power / trace[..., None, None]
        power = power @ power
    return total / 2


def condition_criterion(root: Root) -> NumArray:
    """The condition number of G with unit columns. The rows of (Fᵀ)⁺ stand for those columns."""
    xp = namespace(root)
    root = root / xp.linalg.vector_norm(root, axis=-1, keepdims=True)
    columns = np.linalg.pinv(root.mT) if xp is np else left_inverse(root.T)
    sizes = xp.linalg.vector_norm(columns, axis=-1, keepdims=True)
    return e_criterion(columns / sizes) + e_criterion(root * sizes)


# "error" is "A" for errors that are weighed, so that they have no units.
CRITERIA: dict[str, Criterion] = {
    "error": a_criterion,
    "A": a_criterion,
    "D": d_criterion,
    "E": e_criterion,
    "condition": condition_criterion,
}


def require_criterion(criterion: object) -> None:
    if not callable(criterion) and criterion not in CRITERIA:
        raise ValueError(f"criterion must be a function, or one of {', '.join(CRITERIA)}.")
