"""Oscillations that even samples cannot tell apart: those whose rates differ by the sampling's."""

import numpy as np

from jid.shooting.likelihood import MultipleShooting
from jid.shooting.segments import readings_along

# Sampling is coarse if a cycle has fewer samples than this.
_COARSE = 15.0
# Samples are even if each step is within this share of a whole number of the shortest.
_JITTER = 0.1
# The motion is timed over at most this many steps, each cut into this many parts.
_MOST_STEPS, _PARTS = 128, 16
# A change of less than this share of the noise makes no turn.
_FAINT = 0.1


def speedups(fit: MultipleShooting) -> np.ndarray:
    """How many times as fast the nearest aliases are, if the fit oscillates between few samples."""
    track, fitted = fit.track, fit.fitted
    noises = fit.noise * np.nanmedian(fit.units, axis=0) if track.laws else fit.noise
    for run, rows in enumerate(track.by_run(np.arange(len(fitted)))):
        for sensor, noise in enumerate(noises):
            read = rows[~np.isnan(fitted[rows, sensor])]
            read = read[np.unique(track.times[read], return_index=True)[1]]
            if len(read) < 2 or not (step := _even_step(track.times[read])):
                continue
            if _period(track.times[read], fitted[read, sensor], noise) >= _COARSE * step:
                continue
            # The fit may itself be a fast alias, which its samples would not show.
            times, values = _between_samples(fit, run, rows[:_MOST_STEPS])
            times, values = (x[~np.isnan(values[:, sensor])] for x in (times, values[:, sensor]))
            period = _period(times, values, np.ptp(values) / 100 / _PARTS) if len(times) else np.inf
            if np.isfinite(period):
                cycles = step / period
                others = abs(
                    cycles + np.setdiff1d([-1, 1, *(np.arange(-1, 2) - round(2 * cycles))], 0)
                )
                return np.asarray(others / cycles)
    return np.zeros(0)


def _even_step(times: np.ndarray) -> float:
    """The step of the grid on which these lie, or zero."""
    steps = np.diff(times)
    counts = np.round(steps / steps.min())
    step = steps.sum() / counts.sum()
    return float(step) if np.all(abs(steps / step - counts) < _JITTER) else 0.0


def _period(times: np.ndarray, values: np.ndarray, noise: float) -> float:
    """The mean time of a cycle, from the turns of a smooth signal. Infinite if it has no cycle."""
    changes = np.diff(values)
    plain = (abs(changes) > _FAINT * noise) & (np.diff(times) > 0)
    slopes, middles = (changes / np.diff(times))[plain], (times[1:] + times[:-1])[plain] / 2
    at = np.flatnonzero(slopes[1:] * slopes[:-1] < 0)
    turns = middles[at] - slopes[at] * np.diff(middles)[at] / np.diff(slopes)[at]
    return float(np.mean(turns[2:] - turns[:-2])) if len(turns) > 2 else np.inf


def _between_samples(
    fit: MultipleShooting, run: int, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fine times over these first `rows` of a run, and the sensors there, with inputs held.

    Later doses are left out, since their turns are not the model's own.
    """
    places = np.arange((len(rows) - 1) * _PARTS + 1) / _PARTS
    times = np.interp(places, np.arange(len(rows)), fit.track.times[rows])
    cues = fit.track.cues[rows[places.astype(int)]]
    cues[1:, :2] = 0.0
    track = fit.track._replace(
        cues=cues,
        times=times,
        observed=np.zeros((len(times), len(fit.noise))),
        forcings=fit.track.forcings[rows[places.astype(int)]] * [1, 0, 0, 0],
        lengths=np.array([len(times)]),
    )
    start, values = np.hsplit(fit.unknowns.of_runs(fit.point)[[run]], [fit.nodes.shape[1]])
    return times, readings_along(track, fit.field, start, values)
