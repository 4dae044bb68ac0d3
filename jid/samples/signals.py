"""Measured series as functions of time: smooth estimates of a state, and cubics for a forcing."""

import numpy as np
from scipy.interpolate import CubicSpline, PchipInterpolator

from jid.runtime.arrays import latest
from jid.samples.jumps import jump_steps
from jid.samples.line import cut, line_of
from jid.samples.smoothing import differentiator, smoothing_stride
from jid.samples.switching import is_switched


def estimates(
    runs: list[tuple[np.ndarray, np.ndarray]], count: int
) -> tuple[list[np.ndarray], float | None]:
    """For runs of (times, values): the value and `count` − 1 derivatives at all their times.

    Second comes the cell size of the smoothing, in samples, if the values showed noise.
    """
    times, values = (np.concatenate(arrays) for arrays in zip(*runs, strict=True))
    lengths = [len(run_times) for run_times, _ in runs]
    line = cut(times, np.repeat(np.arange(len(runs)), lengths), ~np.isnan(values))
    found, values = np.full((len(times), count), np.nan), values[line.source]
    stride = smoothing_stride(line, values)
    derivative = differentiator(line, stride, count - 1)
    jets = np.column_stack([derivative(values, 0, order) for order in range(count)])
    for part, smooth in zip(
        line.stretches(), np.split(jets, np.unique(line.last) + 1), strict=False
    ):
        span = slice(part[0], part[-1] + 1)
        complete = len(part) == span.stop - span.start
        found[span] = smooth if complete else CubicSpline(times[part], smooth)(times[span])
    return np.split(found, np.cumsum(lengths)[:-1]), stride


def cubics(
    times: np.ndarray, values: np.ndarray, smooth: bool, hold: int | None = None
) -> np.ndarray:
    """(times, 4): the Taylor coefficients from each time until the next.

    The signal keeps its value if `hold` is 1, takes the next at once if it is −1, and moves to it
    gradually if it is 0. By default only a switched one is held. One that is to be differentiated
    should be `smooth`, and is never held.
    """
    values = np.broadcast_to(values, times.shape)
    if (hold or is_switched(values, declared=True)) and not smooth:
        hold = 1 if hold is None else hold
        now = values[latest(~np.isnan(values))]
        jumps = np.diff(now, append=now[-1])
        found = np.zeros((len(times), 4))
        found[:, 0] = now + jumps if hold < 0 else now
        if hold == 0:
            found[:, 1] = jumps / np.r_[np.diff(times), 1.0]
        return found
    known = np.flatnonzero(~np.isnan(values))
    steps = jump_steps(line_of(times[known]), values[known], 1)
    if smooth and (steps.any() or is_switched(values, declared=True)):
        # Smoothing would blur a jump, and a spline would ring around it.
        curve = PchipInterpolator(times[known], values[known])
        return np.column_stack([curve(times, k) for k in range(4)]) / [1, 1, 2, 6]
    if smooth and cut(times, known=~np.isnan(values)).usable.any():
        values = estimates([(times, values)], 1)[0][0][:, 0]
    known, found = np.flatnonzero(~np.isnan(values)), np.zeros((len(times), 4))
    # A spline would ring around a jump, so each stretch has its own, up to the next.
    breaks = np.zeros(0) if smooth else steps
    parts = np.split(known, np.flatnonzero(breaks) + 1)
    spans = np.split(np.arange(len(times)), [part[0] for part in parts[1:]])
    for part, span in zip(parts, spans, strict=True):
        spline = CubicSpline(times[part], values[part])
        found[span] = np.column_stack([spline(times[span], k) for k in range(4)]) / [1, 1, 2, 6]
    return found
