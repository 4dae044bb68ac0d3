"""Many rows as a few, by a rotation that keeps everything the solver measures."""

import dataclasses

import numpy as np
import scipy.linalg

from jid.runtime.arrays import norm
from jid.runtime.linalg import host_triangle
from jid.solver.system import Uncertainty


def compressed(
    columns: np.ndarray, errors: Uncertainty, extra: np.ndarray
) -> tuple[np.ndarray, Uncertainty, np.ndarray]:
    """The weighted [G | b], its errors and some `extra` columns, in a basis of their own span.

    Of the draws outside that span only the sizes count, so one triangle stands for them all.
    """
    weights, count = np.asarray(errors.weights)[:, None], columns.shape[1]
    signed = weights * np.column_stack([columns, np.asarray(errors.deviation), extra])
    basis, triangle = scipy.linalg.qr(signed, mode="economic", check_finite=False)
    inside, outside = [], np.zeros((0, count))
    for draw in errors.draws:
        weighted = weights * draw
        inside.append(basis.T @ weighted)
        outside = host_triangle(np.r_[outside, weighted - basis @ inside[-1]])
    triangle = np.pad(triangle, ((0, count), (0, 0)))
    columns, deviation, extra = np.split(triangle, [count, 2 * count], axis=1)
    smaller = dataclasses.replace(
        errors,
        weights=np.ones(len(triangle)),
        bound=np.tile(norm(weights * errors.bound) / np.sqrt(len(triangle)), (len(triangle), 1)),
        draws=np.stack([np.r_[part, outside / np.sqrt(len(inside))] for part in inside]),
        deviation=deviation,
    )
    return columns, smaller, extra
