"""In a law in discrete time, how much of the residual is the sensors' and how much a disturbance's.

A sensor's noise is in the terms too, so it biases the fit and may cost rank. A disturbance does
neither. Only the first enters several steps' equations, and so correlates their residuals. But a
disturbance that lasts for several steps is in the terms too, through the state that it has moved.
"""

import numpy as np

from jid.runtime.arrays import EPS, NumArray, hashed, namespace, norm, ratio, signs
from jid.runtime.backend import mapped
from jid.runtime.linalg import left_inverse, triangle
from jid.solver.margins import CHANCE
from jid.solver.system import LinearSystem

_SHARES, _MOST_LAG = np.linspace(0, 1, 11) ** 2, 8

# The share of a disturbance that fades in one step is tried between these two.
_BRIEF, _LASTING = 1.0, 0.004


def lasting_bias(
    columns: NumArray, weights: NumArray, terms: int, count: int, driven: bool
) -> NumArray:
    """As `biases` in `Uncertainty`: that from a disturbance that outlasts a step.

    Each row, less a share of the one before, is rid of a disturbance that keeps this share. Each
    draw is the move of the fit under one share, weighed by how likely that is.
    """
    xp, width = namespace(columns), columns.shape[1]
    sizes, pairs = norm(weights[:, None] * columns), xp.minimum(weights[1:], weights[:-1])
    unit = xp.nan_to_num(ratio(columns, sizes))
    upper = triangle(pairs[:, None] * xp.hstack([unit[1:], unit[:-1]]))

    def fitted(kept: NumArray) -> NumArray:
        """The coefficients, and below them the size of each residual."""
        G, b = xp.split(upper[:, :width] - kept * upper[:, width:], [terms], axis=1)
        fits = left_inverse(xp.concatenate([G, EPS**0.75 * np.eye(terms)]))[:, :-terms] @ b
        return xp.concatenate([fits, norm(b - G @ fits)[None] + EPS**0.75])

    found = mapped(fitted, xp.asarray(1 - np.geomspace(_BRIEF, _LASTING, count)))
    spare = xp.maximum((pairs > 0).sum() - terms - 1, 0)
    # With no input, a lasting disturbance and a slow state could change places, so it needs proof.
    proof = (not driven) * (CHANCE + 1) ** 2 / 2 * (np.arange(count) == 0)
    logs = proof[:, None] - spare * xp.log(found[:, -1])
    chances = xp.exp(logs - logs.max(axis=0))
    moves = unit[:, :terms] @ (found[:, :-1] - found[0, :-1]) * sizes[terms:]
    moves = moves * xp.sqrt(count * chances / chances.sum(axis=0))[:, None]
    return xp.pad(moves, ((0, 0), (0, 0), (terms, 0)))


def with_disturbance(system: LinearSystem) -> NumArray:
    """The draws of a known system, with the variance that cannot be noise moved to the targets."""
    errors, terms = system.uncertainty, len(system.terms)
    columns = np.column_stack(system.weighted())
    scales = ratio(1.0, norm(columns))
    columns, draws = columns * scales, errors.draws * (errors.weights[:, None] * scales)
    if not np.isfinite(draws.sum() + columns.sum()) or len(columns) <= 2 * _MOST_LAG:
        return errors.draws
    flat = draws.reshape(-1, len(scales))
    signal, noise = columns.T @ columns, flat.T @ flat / len(draws)

    def fit(share: float) -> np.ndarray:
        """Without the bias from this share of the noise."""
        gram = signal - share * noise
        fits = np.linalg.lstsq(gram[:terms, :terms], gram[:terms, terms:])[0]
        return np.r_[-fits, np.eye(len(scales) - terms)]

    # Half of the draws say which residuals go together, and the others how strongly.
    pattern = _lagged_products(draws[::2] @ fit(0.0))
    residuals, excess = columns @ fit(0.0), []
    chance = norm(pattern * _lagged_products(residuals[None]), (0, 1))
    for share in _SHARES:
        vectors = fit(share)
        seen, drawn = (_lagged_products(each @ vectors) for each in (columns[None], draws[1::2]))
        excess.append(np.sum(pattern * (seen - share * drawn), axis=(0, 1)))
    room = np.array(excess) - np.minimum(excess[0], 0.0)
    if (room[-1] + chance >= 0).any():
        return errors.draws
    # This is half a standard deviation more than the likeliest share.
    room = (room + chance / 2).max(axis=1)
    first = np.argmax(room < 0)
    share = np.interp(0.0, room[[first, first - 1]], _SHARES[[first, first - 1]])
    places = np.arange(len(columns) * residuals.shape[1]).reshape(residuals.shape)
    flips = signs(hashed(places), np.arange(len(draws))[:, None, None] % 32)
    sizes = ratio(norm(draws @ fit(0.0)), errors.weights[:, None] * scales[terms:])
    pushes = np.pad(flips * sizes / np.sqrt(len(draws)), ((0, 0), (0, 0), (terms, 0)))
    return np.sqrt(share) * errors.draws + np.sqrt(1 - share) * pushes


def _lagged_products(errors: NumArray) -> np.ndarray:
    """`(lags, rows, targets)`: the mean product of each row with a later one, over some draws."""
    lags = range(1, _MOST_LAG + 1)
    rows = errors.shape[1] - _MOST_LAG
    return np.stack([np.mean(errors[:, :rows] * errors[:, k : k + rows], axis=0) for k in lags])
