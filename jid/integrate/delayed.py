"""Steps through a record whose inputs arrive late, by a delay that differs from lane to lane.

Each lane also steps onto the late knots of its inputs. A jump becomes a steep ramp, so that the
sensitivity to the delay follows from the input's slope alone.
"""

from collections.abc import Sequence

import numpy as np

from jid.integrate.forcing import Pieces, expanded
from jid.integrate.stepping import Steps


def with_knots(
    steps: Steps, runs: np.ndarray, signals: Sequence[Sequence[Pieces]], lags: np.ndarray
) -> tuple[Steps, np.ndarray]:
    """The `steps` of each lane with its late knots among them, and where its samples now are.

    `signals` holds each run's forcings, and `lags` each lane's delay of each.
    """
    first, last = steps.times[:, :1], steps.times[:, -1:] + steps.lengths[:, -1:]
    groups, parts = [(runs == run, own) for run, own in enumerate(signals)], [steps.times]
    for column, lag in enumerate(lags.T[..., None]):
        if not lag.any():
            continue
        ends = np.zeros((len(runs), 2), int)
        for rows, own in groups:
            ends[rows] = np.searchsorted(own[column][0], (np.hstack([first, last]) - lag)[rows])
        places = ends[:, :1] + np.arange(np.ptp(ends, axis=1).max())
        late = np.zeros(places.shape)
        for rows, own in groups:
            late[rows] = own[column][0].take(places[rows], mode="clip")
        parts.append(np.where(places < ends[:, 1:], late + lag, last).clip(first, last))
    order = np.argsort(times := np.hstack(parts), axis=1, kind="stable")
    times, count = np.take_along_axis(times, order, axis=1), steps.times.shape[1]
    lengths, samples = np.diff(times, append=last), np.argsort(order, axis=1)[:, :count]
    observed = np.full((*times.shape, steps.observed.shape[2]), np.nan)
    np.put_along_axis(observed, samples[..., None], steps.observed, axis=1)
    forcings = np.zeros((*times.shape, lags.shape[1], 4))
    for rows, own in groups:
        for column, (knots, cubics) in enumerate(own):
            then = times[rows] - lags[rows, column, None]
            piece = (np.searchsorted(knots, then + lengths[rows] / 2, "right") - 1).clip(min=0)
            forcings[rows, :, column] = expanded(cubics[piece], then - knots[piece])
    return Steps(times, lengths, forcings, observed), samples
