"""Channels that are early or late against each other, by a fraction of a step.

A channel is a sensor or a forcing. Their `lateness` lists the sensors first, and counts in steps:
a late sensor reads an earlier state, and a late forcing acts after its samples' times.
"""

import numpy as np
from scipy.interpolate import CubicSpline

from jid.shooting.likelihood import MultipleShooting
from jid.shooting.responses import response
from jid.shooting.track import Track, delayed

# The shift, in steps, whose effect stands for the derivative.
_SMALL = 1 / 8


def shift_traces(fit: MultipleShooting) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The channels that can be late, and what a step's lateness adds to the residuals and the gaps.

    A lone channel has no other clock to be late against.
    """
    track, sensors = fit.track, len(fit.noise)
    varies = np.ptp(track.forcings[..., 0], axis=0) > 0
    channels = np.flatnonzero(np.r_[np.ones(sensors, bool), varies])
    if len(channels) < 2 or fit.disturbed:
        channels = channels[:0]
    at_samples = np.zeros((*fit.solution.residuals.shape, len(channels)))
    units = fit.units
    at_gaps = np.zeros((*fit.nodes.shape, len(channels)))
    for place, channel in enumerate(channels.tolist()):
        if channel < sensors:
            across = _advance(fit, channel, _SMALL / 2, -_SMALL / 2)
            at_samples[fit.segments.inside, channel, place] = np.nan_to_num(
                across / units[:, channel]
            )
        else:
            lateness = _SMALL * (np.arange(len(varies)) == channel - sensors)
            at_samples[..., place], at_gaps[..., place] = response(fit, delayed(track, lateness))
    at_samples /= _SMALL * fit.noise[:, None]
    rows = fit.solution.residuals[0].size
    return channels, at_samples.reshape(len(at_gaps), rows, len(channels)), at_gaps / _SMALL


def blur_traces(fit: MultipleShooting) -> np.ndarray:
    """What each sensor's second difference adds to the residuals: a lag's effect to second order."""
    sensors, units = len(fit.noise), fit.units * fit.noise
    found = np.zeros((*fit.solution.residuals.shape, sensors))
    for sensor in range(sensors):
        bends = (_advance(fit, sensor, _SMALL) + _advance(fit, sensor, -_SMALL)) / _SMALL**2
        found[fit.segments.inside, sensor, sensor] = np.nan_to_num(bends / units[:, sensor])
    return found.reshape(len(found), -1, sensors)


def realigned(track: Track, fit: MultipleShooting, lateness: np.ndarray) -> Track:
    """The `track` as if every channel were on time, by what the `fit` does between its samples."""
    observed, sensors = track.observed.copy(), track.observed.shape[1]
    for sensor in np.flatnonzero(lateness[:sensors]).tolist():
        advance = _advance(fit, sensor, lateness[sensor])
        if sensor in fit.track.logarithmic and sensor not in track.logarithmic:
            observed[:, sensor] *= np.exp(advance)
        else:
            observed[:, sensor] += advance
    forcings = delayed(track, lateness[sensors:])
    return track._replace(observed=observed, forcings=forcings, lateness=tuple(lateness.tolist()))


def _advance(fit: MultipleShooting, sensor: int, since: float, until: float = 0.0) -> np.ndarray:
    """How far the fitted sensor moves between these numbers of steps before each sample."""
    track = fit.track
    fitted, found = fit.fitted[:, sensor], np.zeros(len(track.times))
    for rows in track.by_run(np.arange(len(fitted))):
        times = track.times[read := rows[~np.isnan(fitted[rows])]]
        # Replicates share a time, and their fitted value.
        knots, firsts = np.unique(times, return_index=True)
        if len(knots) > 1:
            curve, step = CubicSpline(knots, fitted[read[firsts]]), np.median(np.diff(knots))
            found[read] = curve(times - until * step) - curve(times - since * step)
    return found
