"""What series of samples and of residuals show: their pace, and the kind of their noise."""

import numpy as np
from scipy.special import chdtri

from jid.runtime.arrays import ratio
from jid.shooting.spectrum import independent
from jid.shooting.track import Track

# The fall in deviance that admits proportional noise, and the chance of wrongly parting sensors.
_PRICE, _FALSE_ALARM = 8.0, 0.01
# Thinning leaves at least this many samples in all, and this many while a signal changes by much.
_LEAST_KEPT, _PER_CHANGE = 200, 3


def spreads(values: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, or what stands for it in a constant one."""
    found = np.maximum(np.nanstd(values, axis=0), 1e-3 * np.nanmax(abs(values), axis=0))
    return np.where(found > 0, found, found.max() or 1.0)


def change_time(track: Track) -> float:
    """The time in which the fastest signal of the longest run moves by about half its spread."""
    own = slice(*np.cumsum(np.r_[0, track.lengths])[track.lengths.argmax() :][:2])
    found = [np.ptp(track.times[own]) / 4]
    for values in track.observed[own].T:
        times, values = track.times[own][~np.isnan(values)], values[~np.isnan(values)]
        if len(values) < 4:
            continue
        noise = np.mean(np.diff(values, 3) ** 2) / 20
        for lag in np.unique(np.geomspace(1, len(values) - 1, 40).astype(int)):
            moved = np.mean((values[lag:] - values[:-lag]) ** 2) - 2 * noise
            if moved > (enough := values.var() / 4) > noise / 4:
                found.append(np.median(times[lag:] - times[:-lag]) * np.sqrt(enough / moved))
                break
    return float(min(found))


def thinned(track: Track, duration: float) -> Track:
    """Enough of the samples to follow changes of this `duration`, with inputs averaged between."""
    spans = np.diff(track.times, append=track.times[-1])
    every = int(min(len(spans) / _LEAST_KEPT, duration / _PER_CHANGE / np.median(spans)))
    if every < 2:
        return track
    ends, seen = np.cumsum(track.lengths), ~np.isnan(track.observed)
    spans[ends - 1] = 0.0
    # A sensor that is read seldom keeps more of its samples.
    strides = np.maximum(every * seen.mean(axis=0), 1).astype(int)
    kept = (seen & (seen.cumsum(axis=0) % strides == 0)).any(axis=1)
    kept[np.r_[ends - 1, ends - track.lengths]] = True
    rows, powers = np.flatnonzero(kept), np.arange(1, 5)
    areas = (track.forcings * (spans[:, None, None] ** powers / powers)).sum(axis=2)
    means = ratio(np.add.reduceat(areas, rows), np.add.reduceat(spans, rows)[:, None])
    forcings = np.pad(means[..., None], ((0, 0), (0, 0), (0, 3)))
    forcings[np.searchsorted(rows, ends - 1)] = track.forcings[ends - 1]
    return track._replace(
        times=track.times[rows],
        observed=track.observed[rows],
        forcings=forcings,
        lengths=np.add.reduceat(kept, ends - track.lengths),
    )


def is_proportional(observed: np.ndarray, simulated: np.ndarray) -> np.ndarray:
    """For each sensor, whether noise in its logarithm is plainly likelier than constant noise."""
    plain = observed - simulated
    floor = np.nanmin(observed, axis=0) / 100
    relative = np.log(observed / np.maximum(simulated, floor))
    gain = np.log(np.nanmean(plain**2, axis=0) / np.nanmean(relative**2, axis=0))
    gain -= 2 * np.nanmean(np.log(observed), axis=0)
    return np.asarray((floor > 0) & (independent(relative) * gain > _PRICE))


def sharing(residuals: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """A label for each sensor. Those of one kind share it, unless their noise plainly differs."""
    counts, variances = independent(residuals), np.nanmean(residuals**2, axis=0)
    groups = np.arange(len(kinds))
    for own in (kinds == kind for kind in np.unique(kinds)):
        pooled = np.average(variances[own], weights=counts[own] + 1e-9)
        if counts[own] @ np.log(pooled / variances[own]) < chdtri(own.sum() - 1, _FALSE_ALARM):
            groups[own] = own.argmax()
    return groups
