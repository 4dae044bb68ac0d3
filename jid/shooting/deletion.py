"""Samples that a fitted trajectory contradicts: those that it misses by far once they are gone."""

import numpy as np

from jid.runtime.arrays import ratio, rms
from jid.samples.outliers import wild, wild_level
from jid.shooting.likelihood import MultipleShooting
from jid.solver.margins import CHANCE, FEWEST, SAFETY

# Noise may vary along a record, so a sample must also stand out from so many on each side.
_NEIGHBOURS = 4


def outlier_level(fit: MultipleShooting, sensor: int) -> float:
    """How many times its noise a sample must be off, to be no noise."""
    freedom = max(fit.spare[sensor] - 1, 1.0)
    return max(wild_level(freedom, int(fit.counts.sum())), CHANCE * SAFETY)


def nearby_noise(residuals: np.ndarray, place: int) -> float:
    """The RMS of the known `residuals` around this one, without itself."""
    known = np.flatnonzero(~np.isnan(residuals))
    known = known[known != place]
    before = int(np.searchsorted(known, place))
    first = max(min(before - _NEIGHBOURS, len(known) - 2 * _NEIGHBOURS), 0)
    return float(rms(residuals[known[first : first + 2 * _NEIGHBOURS]]))


def contradicted(fit: MultipleShooting, basis: np.ndarray) -> np.ndarray:
    """`(samples, sensors)`. The `basis` is orthonormal, and spans the fit's slopes."""
    residuals, found = fit.residuals / fit.noise, np.zeros(fit.track.observed.shape, bool)
    basis = basis.reshape(*fit.solution.residuals.shape, basis.shape[-1])
    floors = np.maximum(fit.levels.least, fit.levels.stated) / fit.noise
    for sensor, series in enumerate(residuals.T):
        if fit.spare[sensor] <= FEWEST:
            continue
        level, rows = outlier_level(fit, sensor), basis[fit.segments.inside, sensor]
        # Many wild samples hide each other from the test below, but not from their neighbours.
        found[:, sensor] = wild(np.arange(float(len(series))), series)
        found[:, sensor] &= abs(series) > level * floors[sensor]
        left = (1 - np.sum(rows**2, axis=1)).clip(min=0.0)
        falls = ratio(series**2, left)
        others = (np.nansum(series**2) - falls) / (fit.spare[sensor] - 1)
        stand_out = falls > level**2 * np.maximum(others, floors[sensor] ** 2)
        for place in np.flatnonzero(stand_out).tolist():
            without = series + rows @ rows[place] * series[place] / left[place]
            found[place, sensor] |= falls[place] > (level * nearby_noise(without, place)) ** 2
    return found
