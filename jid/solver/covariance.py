"""The covariance of fitted coefficients, whatever their status. This runs on known values."""

from typing import NamedTuple

import numpy as np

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
