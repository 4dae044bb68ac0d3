"""`Track`: measured runs, laid out for shooting through them with a model's dynamics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from jid.formula.dynamics import Dynamics
from jid.runtime.sparse import along
from jid.samples.channels import overlap
from jid.samples.line import MIN_SAMPLES, cut
from jid.samples.signals import cubics, estimates
from jid.samples.switching import without_repeats

# Differences of this order remove a signal that has a few samples in each turn.
_NOISE_ORDER = 6


class Track(NamedTuple):
    """The stretches without a gap in all runs, end to end.

    Attributes:
        observed: (samples, governed variables); NaN where one was not measured.
        guess: (samples, states): the state as the samples nearby suggest it.
        forcings: (samples, forcings, 4): each one's cubic until the next sample.
        lengths, runs: The samples in each stretch, and the run that it is from.
        stride: The samples over which the state changes little.
        logarithmic: The columns of `observed` that hold logarithms.
    """

    times: np.ndarray
    observed: np.ndarray
    guess: np.ndarray
    forcings: np.ndarray
    lengths: np.ndarray
    runs: np.ndarray
    stride: float
    logarithmic: tuple[int, ...] = ()


def track_of(data: Sequence[Any], dynamics: Dynamics, hold: int | None = None) -> Track:
    """`hold` is when a forcing acts, as in `cubics`."""
    governed = [name for name, _ in dynamics.orders]
    runs = [series_of(run, dynamics.axis, [*governed, *dynamics.forcings]) for run in data]
    runs = [(times, _fresh(times, series, governed)) for times, series in runs]
    spans = [_spans(times, series) for times, series in runs]
    used = [(run, own) for run, own in zip(runs, spans, strict=True) if own]
    if not used:
        raise ValueError(f"Too few samples: nowhere do the variables have {MIN_SAMPLES} in a row.")

    def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(
            [a[np.concatenate(own)] for a, (_, own) in zip(arrays, used, strict=True)]
        )

    def of_name(name: str) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(times, series[name]) for (times, series), _ in used]

    smoothed = [estimates(of_name(name), order) for name, order in dynamics.orders]
    times, smooth = joined([times for (times, _), _ in used]), dynamics.differentiated_forcings
    forcings = np.zeros((len(times), len(dynamics.forcings), 4))
    for place, name in enumerate(dynamics.forcings):
        forcings[:, place] = joined([cubics(*pair, name in smooth, hold) for pair in of_name(name)])
    return Track(
        times=times,
        observed=np.column_stack([joined([v for _, v in of_name(name)]) for name in governed]),
        guess=np.hstack([joined(each) for each, _ in smoothed]),
        forcings=forcings,
        lengths=np.array([len(span) for own in spans for span in own]),
        runs=np.array([run for run, own in enumerate(spans) for _ in own]),
        stride=min(stride or 4.0 for _, stride in smoothed),
    )


def input_noise(track: Track) -> np.ndarray:
    """The white noise that each forcing's samples show. A median passes over its jumps."""
    if not track.forcings.size:
        return np.zeros(0)
    line = cut(track.times, np.repeat(np.arange(len(track.lengths)), track.lengths))
    rough = along(line.differences(_NOISE_ORDER), track.forcings[line.source, :, 0], 0)
    return np.median(np.abs(rough[line.usable]), axis=0) / ndtri(0.75)


def series_of(
    run: Any, axis: str, names: Sequence[str]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    if tuple(getattr(run, "axes", ())) != (axis,):
        raise ValueError(f"This needs jid.Samples along the one axis {axis!r}.")
    if missing := [name for name in names if name not in run.variables]:
        raise ValueError(
            f"The data lack {', '.join(missing)}; they hold {', '.join(run.variables)}."
        )
    times = np.asarray(run.axes[axis], float)
    arrays = {name: np.asarray(run.variables[name], float) for name in names}
    return times, {name: np.broadcast_to(array, times.shape) for name, array in arrays.items()}


def _fresh(
    times: np.ndarray, series: dict[str, np.ndarray], names: Sequence[str]
) -> dict[str, np.ndarray]:
    """With only the steps of each named staircase, unless those are too few to fit."""
    steps = series | {name: without_repeats(series[name]) for name in names}
    repeats = any(np.isnan(steps[name]).sum() > np.isnan(series[name]).sum() for name in names)
    return steps if repeats and _spans(times, steps) else series


def _spans(times: np.ndarray, series: dict[str, np.ndarray]) -> list[np.ndarray]:
    """All samples within each stretch that every variable covers."""
    lines = [cut(times, known=~np.isnan(values)) for values in series.values()]
    common, _ = overlap(times, np.zeros(len(times), int), lines)
    return [np.arange(part[0], part[-1] + 1) for part in common.stretches()]
