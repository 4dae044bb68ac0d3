"""Channels that are early or late against each other, by a fraction of a step.

A channel is a sensor or a forcing. Their `lateness` lists the sensors first, and counts in steps:
a late sensor reads an earlier state, and a late forcing acts after its samples' times.
"""

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.ndimage import maximum_filter1d

from jid.shooting.likelihood import MultipleShooting
from jid.shooting.responses import response
from jid.shooting.track import Track, delayed
from jid.solver.margins import SAFETY

# The shift, in steps, whose effect stands for the derivative.
_SMALL = 1 / 8
_NEARBY = 3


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


def lag_traces(fit: MultipleShooting) -> np.ndarray:
    """Three more traces of each sensor's lag by a step, laid out as its shift's is.

    The sensor takes some samples to fall behind at a run's start, and it blurs the signal. Last
    comes the error of the shift's own trace, which rests on a spline.
    """
    track, sensors, units = fit.track, len(fit.noise), fit.units * fit.noise
    found = np.zeros((3, *fit.solution.residuals.shape, sensors))
    firsts = track.firsts.repeat(track.lengths)
    for sensor in range(sensors):
        ahead, behind = (_advance(fit, sensor, side * _SMALL) / _SMALL for side in (1, -1))
        onset = ahead[firsts] * np.exp(firsts - np.arange(len(firsts)))
        doubt = ahead - _advance(fit, sensor, _SMALL, degree=5) / _SMALL
        for kind, trace in zip(found, (onset, (ahead + behind) / _SMALL, doubt), strict=True):
            kind[fit.segments.inside, sensor, sensor] = np.nan_to_num(trace / units[:, sensor])
    return found.reshape(3, found.shape[1], -1, sensors)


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


def _advance(
    fit: MultipleShooting, sensor: int, since: float, until: float = 0.0, degree: int = 3
) -> np.ndarray:
    """How far the fitted sensor moves between these numbers of steps before each sample."""
    track = fit.track
    fitted, found = fit.fitted[:, sensor], np.zeros(len(track.times))
    for rows in track.by_run(np.arange(len(fitted))):
        times = track.times[read := rows[~np.isnan(fitted[rows])]]
        # Replicates share a time, and their fitted value.
        knots, firsts = np.unique(times, return_index=True)
        if len(knots) > 1:
            curve = make_interp_spline(knots, fitted[read[firsts]], min(degree, len(knots) - 1))
            # Where samples crowd, as at the start of a ladder of times, a step is shorter.
            steps = np.diff(knots)
            nearby = np.interp(times, knots[1:], maximum_filter1d(steps, _NEARBY))
            step = np.minimum(np.median(steps), SAFETY * nearby)
            found[read] = curve(times - until * step) - curve(times - since * step)
    return found
