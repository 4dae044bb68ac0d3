"""The level of each sensor's noise, by which a fit weighs its samples."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import chdtri

from jid.shooting.spectrum import independent
from jid.shooting.track import Track
from jid.solver.margins import FALSE_ALARM

# The least noise that a descent assumes while it is far from the samples, against their spread.
FIRST_NOISE = 1e-3
# The fall in deviance that admits proportional noise.
_PRICE = 8.0


class NoiseLevels(NamedTuple):
    """What is assumed of each sensor's noise.

    Attributes:
        spreads: The spread of the sensor's signal.
        first, least: The least noise that is assumed, at first and in the end.
        stated: What the user gave, or zero.
        groups: Sensors with one label share their noise or, if it is stated, its multiple.
    """

    spreads: np.ndarray
    first: np.ndarray
    least: np.ndarray
    stated: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(cls, track: Track, stated: np.ndarray, least: float) -> Self:
        """Before any fit. `least` is a share of the spread."""
        spreads = spreads_of(track.observed)
        return cls(spreads, spreads, least * spreads, stated, np.arange(len(spreads)))

    def learned(self, track: Track, residuals: np.ndarray) -> Self:
        """As the residuals show. Sensors of a kind share their noise, unless it plainly differs."""
        counts, groups = independent(residuals), np.arange(len(self.groups))
        variances = np.nanmean((residuals / self._units) ** 2, axis=0)
        kinds = np.isin(groups, track.logarithmic) + 2 * (self.stated > 0)
        for alike in (kinds == kind for kind in np.unique(kinds)):
            pooled = np.average(variances[alike], weights=counts[alike] + 1e-9)
            deviance = counts[alike] @ np.log(pooled / variances[alike])
            if deviance < chdtri(alike.sum() - 1, FALSE_ALARM):
                groups[alike] = alike.argmax()
        shared = self._replace(groups=groups)
        found = shared.pooled(np.nansum(residuals**2, axis=0), np.sum(~np.isnan(residuals), axis=0))
        return shared._replace(first=np.maximum(found, FIRST_NOISE * self.spreads))

    def pooled(self, squares: np.ndarray, counts: np.ndarray) -> np.ndarray:
        together, units = self.groups[:, None] == self.groups, self._units
        return np.sqrt(together @ (squares / units**2) / (together @ counts)) * units

    @property
    def _units(self) -> np.ndarray:
        return np.where(self.stated > 0, self.stated, 1.0)


def spreads_of(values: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, or what stands for it in a constant one."""
    found = np.maximum(np.nanstd(values, axis=0), 1e-6 * np.nanmax(abs(values), axis=0))
    return np.where(found > 0, found, found.max() or 1.0)


def errs_in_proportion(track: Track, residuals: np.ndarray) -> np.ndarray:
    """For each sensor, whether noise in its logarithm is plainly likelier than constant noise."""
    logged = np.isin(np.arange(residuals.shape[1]), track.logarithmic)
    observed, simulated = (
        np.where(logged, np.exp(values), values)
        for values in (track.observed, track.observed - residuals)
    )
    floor = np.nanmin(observed, axis=0) / 100
    plain, relative = observed - simulated, np.log(observed / np.maximum(simulated, floor))
    gain = np.log(np.nanmean(plain**2, axis=0) / np.nanmean(relative**2, axis=0))
    gain -= 2 * np.nanmean(np.log(observed), axis=0)
    noisy = np.sqrt(np.nanmean(residuals**2, axis=0)) > FIRST_NOISE / 10 * spreads_of(
        track.observed
    )
    return np.asarray(noisy & (floor > 0) & (independent(relative) * gain > _PRICE))
