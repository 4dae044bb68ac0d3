"""Channels that are early or late against each other, by a fraction of a step.

A channel is a sensor or a forcing. Their `lateness` lists the sensors first, and counts in steps:
a late sensor reads an earlier state, and a late forcing acts after its samples' times.
"""

from typing import NamedTuple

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


class Traces(NamedTuple):
    """What a step's lateness in each of the `channels` adds to the residuals and to the gaps.

    Attributes:
        of_lags: Three more for each sensor's lag by a step, laid out as `at_samples`. The sensor
            takes some samples to fall behind at a run's start, and it blurs the signal. Last comes
            the error of the shift's own trace, which rests on a spline.
    """

    channels: np.ndarray
    at_samples: np.ndarray
    at_gaps: np.ndarray
    of_lags: np.ndarray


def shift_traces(fit: MultipleShooting) -> Traces | None:
    """A lone channel has none, since it has no other clock to be late against."""
    track, sensors, units = fit.track, len(fit.noise), fit.units * fit.noise
    varies = np.ptp(track.forcings[..., 0], axis=0) > 0
    channels = np.flatnonzero(np.r_[np.ones(sensors, bool), varies])
    if len(channels) < 2 or fit.disturbed:
        return None
    at_samples = np.zeros((*fit.solution.residuals.shape, len(channels)))
    at_gaps = np.zeros((*fit.nodes.shape, len(channels)))
    of_lags = np.zeros((3, *fit.solution.residuals.shape, sensors))
    firsts = track.firsts.repeat(track.lengths)
    for sensor in range(sensors):
        near = _advances(fit, sensor, _SMALL * np.array([1, -1, 0.5, -0.5])) / _SMALL
        ahead, behind, across = near[0], near[1], near[2] - near[3]
        onset = ahead[firsts] * np.exp(firsts - np.arange(len(firsts)))
        doubt = ahead - _advances(fit, sensor, np.array([_SMALL]), degree=5)[0] / _SMALL
        traces = across, onset, (ahead + behind) / _SMALL, doubt
        for kind, trace in zip((at_samples, *of_lags), traces, strict=True):
            kind[fit.segments.inside, sensor, sensor] = np.nan_to_num(trace / units[:, sensor])
    for place, channel in enumerate(channels[sensors:], sensors):
        lateness = _SMALL * (np.arange(len(varies)) == channel - sensors)
        residuals, gaps = response(fit, delayed(track, lateness))
        at_samples[..., place], at_gaps[..., place] = residuals / fit.noise / _SMALL, gaps / _SMALL
    rows = len(at_gaps), fit.solution.residuals[0].size, -1
    return Traces(channels, at_samples.reshape(rows), at_gaps, of_lags.reshape(3, *rows))


def realigned(track: Track, fit: MultipleShooting, lateness: np.ndarray) -> Track:
    """The `track` as if every channel were on time, by what the `fit` does between its samples."""
    observed, sensors = track.observed.copy(), track.observed.shape[1]
    for sensor in np.flatnonzero(lateness[:sensors]).tolist():
        (advance,) = _advances(fit, sensor, lateness[[sensor]])
        if sensor in fit.track.logarithmic and sensor not in track.logarithmic:
            observed[:, sensor] *= np.exp(advance)
        else:
            observed[:, sensor] += advance
    forcings = delayed(track, lateness[sensors:])
    return track._replace(observed=observed, forcings=forcings, lateness=tuple(lateness.tolist()))


def _advances(fit: MultipleShooting, sensor: int, lags: np.ndarray, degree: int = 3) -> np.ndarray:
    """`(lags, samples)`: how far the fitted sensor moves in so many steps up to each sample."""
    track = fit.track
    fitted, found = fit.fitted[:, sensor], np.zeros((len(lags), len(track.times)))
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
            found[:, read] = curve(times) - curve(times - lags[:, None] * step)
    return found
