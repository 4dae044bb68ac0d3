"""The level and the kind of each sensor's noise, by which a fit weighs its samples."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import chdtri

from jid.runtime.arrays import ratio
from jid.shooting.spectrum import independent
from jid.shooting.track import Track
from jid.solver.margins import FALSE_ALARM, FEWEST

# The least noise that a descent assumes while it is far from the samples, against their spread.
FIRST_NOISE = 1e-3
# The falls in deviance that admit proportional noise: as one fit's residuals show it, and between
# the fits under each kind.
_PRICE, _PREFERRED = 8.0, 4.0
# The kind of noise matters to a sensor whose readings span this ratio.
_WIDE = 4.0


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
    def of(cls, track: Track, stated: np.ndarray, groups: np.ndarray, least: float) -> Self:
        """Before any fit. `least` is a share of the spread."""
        spreads = spreads_of(track.observed)
        return cls(spreads, spreads, least * spreads, stated, groups)

    def under_laws(self, track: Track, deviations: np.ndarray) -> Self:
        """For a sensor with a law, a level is a multiple of its stated `deviations`."""
        if track.laws is None:
            return self
        spreads = np.fmax(spreads_of(track.observed) / np.nanmedian(deviations, axis=0), 1.0)
        stated = 1.0 * np.array(track.laws.closed)
        pairs = zip((spreads, 1.0, FIRST_NOISE, stated), self, strict=False)
        spreads, first, least, stated = (np.where(track.lawful, *pair) for pair in pairs)
        return self._replace(spreads=spreads, first=first, least=least, stated=stated)

    def learned(self, residuals: np.ndarray) -> Self:
        """As the residuals show. Stated levels keep their ratios, unless plainly wrong."""
        groups, told = self.groups.copy(), self.stated > 0
        if told.sum() > 1:
            counts = independent(residuals)[told]
            variances = np.nanmean((residuals / self._units) ** 2, axis=0)[told]
            deviance = counts @ np.log(np.average(variances, weights=counts + 1e-9) / variances)
            alike = deviance < chdtri(told.sum() - 1, FALSE_ALARM)
            groups[told] = told.argmax() if alike else np.flatnonzero(told)
        shared = self._replace(groups=groups)
        found = shared.pooled(np.nansum(residuals**2, axis=0), np.sum(~np.isnan(residuals), axis=0))
        return shared._replace(first=np.maximum(found, FIRST_NOISE * self.spreads))

    def pooled(self, squares: np.ndarray, spare: np.ndarray) -> np.ndarray:
        """From each sensor's sum of squares, which has so many `spare` degrees of freedom.

        A fit can pass through all of a few samples. What those cannot say of their noise is taken
        from the other sensors, in proportion to the signals.
        """
        usual = np.sum(squares / self.spreads**2) / spare.sum() * self.spreads**2
        usual = np.where(self.stated > 0, 1.0, usual)
        squares, spare = self.together @ (squares / self._units**2), self.together @ spare
        lacking = (FEWEST - spare).clip(min=0.0)
        return np.sqrt((squares + lacking * usual) / (spare + lacking)) * self._units

    def freedom(self, spare: np.ndarray) -> np.ndarray:
        """The degrees of freedom behind each of the `pooled` levels."""
        return np.maximum(np.minimum((self.together @ spare).clip(min=FEWEST), spare.sum()), 0.5)

    @property
    def together(self) -> np.ndarray:
        return np.asarray(self.groups[:, None] == self.groups)

    @property
    def _units(self) -> np.ndarray:
        return np.where(self.stated > 0, self.stated, 1.0)


def spreads_of(values: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, or what stands for it in a constant one."""
    found = np.maximum(np.nanstd(values, axis=0), 1e-6 * np.nanmax(abs(values), axis=0))
    return np.where(found > 0, found, found.max() or 1.0)


def fall_in_deviance(
    before: np.ndarray, after: np.ndarray, least: np.ndarray | float = 0.0
) -> float:
    """From the residuals of one fit to those of another, over the latter's independent samples."""
    old, new = (np.maximum(np.nanmean(each**2, axis=0), least**2) for each in (before, after))
    return float(independent(after) @ np.log(old / new))


class Proportion(NamedTuple):
    """For each sensor, whether one fit's residuals show proportional noise, and whether they leave
    it open. A fit under constant noise absorbs the large readings' errors, and strays from the
    small readings, so only a fit in logarithms can settle what is open."""

    shown: np.ndarray
    open: np.ndarray

    @classmethod
    def of(cls, track: Track, residuals: np.ndarray, unknowns: int) -> Self:
        logged = np.isin(np.arange(residuals.shape[1]), track.logarithmic)
        observed, simulated = map(track.readings, (track.observed, track.observed - residuals))
        lowest, counts = np.nanmin(observed, axis=0), np.sum(~np.isnan(observed), axis=0)
        plain = observed - simulated
        relative = np.log(observed / np.maximum(simulated, lowest / 100))
        jacobian = 2 * _log_sums(track) / counts
        gain = np.log(np.nansum(plain**2, axis=0) / np.nansum(relative**2, axis=0)) - jacobian
        gain *= independent(relative)
        rough_gain = counts * (np.log(_roughness(plain) / _roughness(relative)) - jacobian)
        size = np.sqrt(np.nanmean(residuals**2, axis=0))
        noisy = (size > FIRST_NOISE / 10 * spreads_of(track.observed)) & (lowest > 0)
        few = counts <= 10 * unknowns
        shown = np.where(logged, few | (gain > -_PRICE), noisy & (gain > _PRICE))
        wide = np.nanmax(observed, axis=0) > _WIDE * lowest
        return cls(shown, shown | (wide & (few | noisy & (rough_gain > -_PRICE))))


def favours_proportion(fall: float, residuals: np.ndarray) -> bool:
    """Whether a fit in logarithms, which leaves these `residuals`, lowers the deviance enough."""
    share = ratio(independent(residuals).sum(), np.sum(~np.isnan(residuals)))
    return bool(fall * min(share, 1.0) > _PREFERRED)


def deviance(track: Track, residuals: np.ndarray) -> float:
    """−2 log of the readings' likelihood, but for a constant."""
    logs = _log_sums(track)[list(track.logarithmic)].sum()
    counts = np.sum(~np.isnan(residuals), axis=0)
    return float(counts @ np.log(np.nanmean(residuals**2, axis=0)) + 2 * logs)


def _log_sums(track: Track) -> np.ndarray:
    """Of each sensor's readings. A free start can meet the first exactly, however small that is."""
    readings, firsts = track.readings(track.observed), track.firsts[track.lengths > 1]
    readings[firsts] = np.where(
        readings[firsts] < readings[firsts + 1], readings[firsts + 1], readings[firsts]
    )
    return np.asarray(np.nansum(np.log(readings), axis=0))


def _roughness(residuals: np.ndarray) -> np.ndarray:
    """Second differences hold each column's noise, and little of the fit's own error."""
    return np.array([np.sum(np.diff(c[~np.isnan(c)], 2) ** 2) for c in residuals.T])
