"""The covariance of fitted coefficients, whatever their status. This runs on known values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jid.runtime import linalg
from jid.runtime.arrays import EPS, norm, ratio
from jid.runtime.backend import host_or_jit
from jid.solver.scaling import scale
from jid.solver.system import LinearSystem


class Covariance(NamedTuple):
    """Factors `(terms, targets, n)`: the covariance is the sum of each times its transpose.

    The last axis of `shared` runs over draws of the noise that are the same for every formula on
    the same record. `own` is independent of any other system's.
    """

    shared: np.ndarray
    own: np.ndarray


def joint_factor(systems: Sequence[LinearSystem], solutions: Sequence[np.ndarray]) -> np.ndarray:
    """F with F Fᵀ the covariance of all coefficients, target by target, on one record."""
    found = [covariance(*pair) for pair in zip(systems, solutions, strict=True)]
    shared, own = (
        [np.concatenate(f.swapaxes(0, 1)) for f in fs] for fs in zip(*found, strict=True)
    )
    factor = np.column_stack([np.concatenate(shared), scipy.linalg.block_diag(*own)])
    # No more columns than coefficients are needed.
    known = np.isfinite(factor).all(axis=1, keepdims=True)
    return np.where(known, np.linalg.qr(np.where(known, factor, 0.0).T, mode="r").T, np.nan)


@host_or_jit
def covariance(system: LinearSystem, coefficients: np.ndarray) -> Covariance:
    """For `(terms, targets)` coefficients: the noise's, and more if the residual shows more."""
    scaled, terms = scale(system), len(system.terms)
    units = scaled.scales[terms:] / scaled.scales[:terms, None]
    vectors = np.r_[-coefficients / units, np.eye(len(system.targets))]
    G, residual = scaled.columns[:, :terms], scaled.columns @ vectors
    inverse = linalg.left_inverse(np.r_[G, EPS * np.eye(terms)])[:, : len(G)]
    shared = np.moveaxis(inverse @ scaled.draws @ vectors, 0, -1) / max(len(scaled.draws), 1) ** 0.5
    left = np.sqrt((1 - ratio(scaled.noise(vectors), norm(residual)) ** 2).clip(min=0))
    own = inverse[:, None] * (left * residual).T
    return Covariance(units[..., None] * shared, units[..., None] * own)
