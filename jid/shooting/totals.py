"""Noise that accumulates: a running total keeps the error of every count that went into it."""

from typing import NamedTuple

import numpy as np

from jid.runtime.arrays import ratio
from jid.shooting.likelihood import MultipleShooting


class Total(NamedTuple):
    """A `sensor` whose readings never turn back, so that it may be a running total.

    Attributes:
        counts: The deviation of the count that each reading adds, as Poisson's law shapes it.
        weights: What a reading's error is worth in its residual.
        firsts: The first reading of each later run.
        poisson: The multiple of those variances that real counts have; infinite unless the
            readings are whole numbers.
    """

    sensor: int
    counts: np.ndarray
    weights: np.ndarray
    firsts: np.ndarray
    poisson: float

    def errors(self, draws: np.ndarray) -> np.ndarray:
        """Those of the readings, for each column of standard `draws` of the counts."""
        runs = np.split(self.counts[:, None] * draws, self.firsts)
        return self.weights[:, None] * np.vstack([run.cumsum(axis=0) for run in runs])

    def tested(self, tests: np.ndarray) -> np.ndarray:
        """The transpose of that: what each count's draw adds to a sum against each test."""
        runs = np.split(self.weights[:, None] * tests, self.firsts)
        return self.counts[:, None] * np.vstack([run[::-1].cumsum(axis=0)[::-1] for run in runs])


def totals_of(fit: MultipleShooting) -> list[Total]:
    track, found = fit.track, []
    columns = zip(track.observed.T, fit.fitted.T, fit.units.T, strict=True)
    for sensor, (observed, means, units) in enumerate(columns):
        read = ~np.isnan(observed)
        firsts = (read.cumsum() - read)[track.firsts[1:]]
        within = ~np.isin(np.arange(1, read.sum()), firsts)
        steps = np.diff(observed[read])[within]
        if steps.any() and (steps.min() >= 0 or steps.max() <= 0):
            fitted, unit = means[read], units[read] * fit.noise[sensor]
            if sensor in track.logarithmic:
                unit *= (fitted := np.exp(fitted))
            counts = np.r_[0.0, abs(np.diff(fitted)) * within]
            readings = track.readings(track.observed)[read, sensor]
            whole = np.allclose(readings, readings.round(), 1e-12, 0)
            poisson = counts.mean() / unit.mean() ** 2 if whole else np.inf
            shape = np.sqrt(ratio(counts, counts.mean()))
            found.append(Total(sensor, shape, unit.mean() / unit, firsts, poisson))
    return found
