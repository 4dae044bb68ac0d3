"""What an information matrix determines, and how well. A tie is a direction that it does not."""

import jax
import numpy as np

from jid.runtime.arrays import norm
from jid.solver.certificate import Certificate
from jid.solver.recover import recover
from jid.solver.system import LinearSystem

# The relative error of a root of the information, and the share of a tie that counts.
_ROOT_ERROR, _TIED = 1e-7, 1e-3


def determined(information: np.ndarray) -> tuple[Certificate, np.ndarray, np.ndarray]:
    """The solver's certificate, the ties as rows without units, and a root of the covariance."""
    sizes = np.sqrt(np.diag(information))
    sizes = np.where(sizes > 0, sizes, 1.0)
    strengths, directions = np.linalg.eigh(information / np.outer(sizes, sizes))
    root = (directions * np.sqrt(strengths.clip(min=0))).T
    certificate = recover(LinearSystem(root, root.sum(axis=1), G_error=_ROOT_ERROR)).certificate
    weak = len(sizes) - int(certificate.rank)
    factor = directions[:, weak:] / np.sqrt(strengths[weak:]) / sizes[:, None]
    return jax.device_get(certificate), directions[:, :weak].T, factor


def standard_errors(
    rows: np.ndarray, information: np.ndarray, ties: np.ndarray
) -> tuple[Certificate, np.ndarray]:
    """For quantities with these derivatives; infinite for one that moves along a tie.

    Whatever the information seems to say along the `ties` that are known already is taken out.
    """
    sizes = np.sqrt(np.diag(information))
    units, felt = np.where(sizes > 0, sizes, 1.0), np.outer(sizes > 0, sizes > 0)
    known = np.linalg.qr((ties * units).T)[0]
    across = (np.eye(len(sizes)) - known @ known.T) * units / units[:, None]
    alone = np.diag(known @ known.T) > 1 - _TIED**2
    information = across.T @ information @ across * felt * np.outer(~alone, ~alone)
    certificate, ties, factor = determined(information)
    sizes = np.sqrt(np.diag(information))
    scaled = rows / np.where(sizes > 0, sizes, 1.0)
    tied = norm(scaled @ ties.T, axis=1) > _TIED * norm(scaled, axis=1)
    return certificate, np.where(
        tied | rows[:, sizes == 0].any(axis=1), np.inf, norm(rows @ factor, 1)
    )
