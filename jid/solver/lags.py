"""The lags of one record's channels, as all of its formulas together measure them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jid.runtime.arrays import EPS, NumArray, changed, hashed, norm, signs
from jid.solver.scaling import scale
from jid.solver.system import LinearSystem


class _Traces(NamedTuple):
    """The residuals that each lag and each draw would leave, over those that a system has."""

    shapes: np.ndarray
    draws: np.ndarray


def with_shared_lags(
    systems: Sequence[LinearSystem], fitted: Collection[str]
) -> list[LinearSystem]:
    """Each known system without the lags that the others rule out.

    The lags of the `fitted` channels follow the noise, so their error joins its draws.
    """
    spelled = [system.formula.spelled if system.formula else () for system in systems]
    names = sorted({name for each in spelled for name in each})
    places = [np.array([names.index(name) for name in each], int) for each in spelled]
    traces = [_traces(s, np.eye(len(names))[k]) for s, k in zip(systems, places, strict=True)]
    shapes, found = [each.shapes for each in traces], []
    # Each draw moves the fitted lags, by least squares on all the residuals.
    free = np.isin(names, list(fitted))
    drawn = np.zeros((len(names), len(systems[0].uncertainty.draws)))
    if free.any():
        left = np.concatenate([each.draws for each in traces])
        drawn[free] = -np.linalg.lstsq(np.concatenate(shapes)[:, free], left)[0]
    for place, system in enumerate(systems):
        errors = system.uncertainty
        if errors.lags is not None:
            moved = np.tensordot(drawn[places[place]], errors.lags, (0, 0)) if free.any() else 0.0
            spreads = _spreads([0 * shapes[place][:1], *shapes[:place], *shapes[place + 1 :]])
            narrower = np.linalg.qr(spreads[places[place]].T, mode="r")
            lags = np.tensordot(narrower, errors.lags, 1)
            errors = changed(errors, lags=lags, draws=errors.draws + moved)
        found.append(changed(system, uncertainty=errors))
    return found


def projection(G: NumArray, b: NumArray) -> tuple[np.ndarray, np.ndarray]:
    """An orthonormal basis of the span of unit columns, which may be dependent, and b's fit."""
    U, strengths, V = np.linalg.svd(G, full_matrices=False)
    real = strengths > EPS * max(G.shape)
    return U[:, real], V[real].T / strengths[real] @ (U[:, real].T @ b)


def _traces(system: LinearSystem, places: np.ndarray) -> _Traces:
    scaled, errors = scale(system), system.uncertainty
    if scaled.lags is None:
        return _Traces(np.zeros((1, places.shape[1])), np.zeros((1, len(errors.draws))))
    G, b = np.split(scaled.columns, [scaled.terms], axis=1)
    basis, fits = projection(G, b)
    vectors = np.r_[-fits, np.eye(b.shape[1])]
    shapes, draws = scaled.lags @ vectors, scaled.errors(vectors)
    residuals = norm(scaled.columns @ vectors)
    if errors.counted > len(G):
        # Rotated rows keep only the size of what lies outside the terms' span.
        flips = signs(hashed(np.arange(draws.size))).reshape(draws.shape)
        draws = flips * residuals / np.sqrt(errors.counted)
    limits = residuals + scaled.bound @ abs(vectors) + norm(scaled.deviation @ vectors)
    shapes, draws = (
        ((each - basis @ (basis.T @ each)) / limits).reshape(len(each), -1).T
        for each in (shapes, draws)
    )
    return _Traces(shapes @ places, draws)


def _spreads(traces: Sequence[np.ndarray]) -> np.ndarray:
    """F, with F Fᵀ the covariance of standard normal lags that leave no more than such traces."""
    unit = np.eye(traces[0].shape[1])
    upper = np.linalg.qr(np.concatenate([*traces, unit]), mode="r")
    return np.asarray(scipy.linalg.solve_triangular(upper, unit))
