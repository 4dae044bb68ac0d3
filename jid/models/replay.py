"""Running any model along a measured record, and scoring it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jid.formula.dynamics import Dynamics
from jid.integrate import discrete
from jid.integrate.delays import march
from jid.integrate.forcing import PiecewiseCubic, forcings_of
from jid.models.equation import Equation
from jid.samples.assembly import record_of
from jid.samples.known import known_jumps
from jid.samples.outliers import tamed
from jid.samples.plan import Plan
from jid.samples.samples import Samples
from jid.samples.signals import cubics, estimates
from jid.shooting.segments import readings_along
from jid.shooting.track import Recording, track_of, with_smoothed_states

_ERROR, _MOST_STEPS = 1e-6, 2**24


class Replayed(NamedTuple):
    """The times of some samples, and what each sensor and the model have there."""

    times: np.ndarray
    observed: np.ndarray
    simulated: np.ndarray


def columns_of(field: Dynamics, runs: Sequence[Replayed]) -> list[dict[str, np.ndarray]]:
    names = [field.axis, *field.sensors]
    return [dict(zip(names, [run.times, *run.simulated.T], strict=True)) for run in runs]


def scores_of(field: Dynamics, runs: Sequence[Replayed]) -> dict[str, float]:
    _, observed, simulated = _joined(field, runs)
    with np.errstate(all="ignore"):
        squares = (np.nan_to_num(simulated, nan=np.inf, posinf=np.inf) - observed) ** 2
        errors = np.sqrt(np.nanmean(squares, axis=0) / np.nanvar(observed, axis=0))
    return dict(zip(field.sensors, errors.tolist(), strict=True))


def between_jumps(
    data: Sequence[object], equations: Sequence[Equation], field: Dynamics
) -> list[list[Recording]]:
    """Each run in the pieces between the jumps of its states, and in stretches between its gaps."""
    recordings, moments = [Recording.of(run, field) for run in data], [np.zeros(0)] * len(data)
    runs, _ = tamed([run for run in data if isinstance(run, Samples)], field.sensors)
    for equation in equations:
        record = record_of(
            runs, equation.formula, Plan("compact"), field.functions, inputs=field.inputs
        )
        for place, jumps in enumerate(known_jumps(record)):
            for name in jumps.keys() & set(field.sensors):
                moments[place] = np.union1d(moments[place], jumps[name])
    staircases = () if field.shifted else field.sensors
    return [
        [piece.between_gaps(staircases) for piece in recording.cut_at(times)]
        for recording, times in zip(recordings, moments, strict=True)
    ]


def along_samples(
    field: Dynamics, runs: Sequence[Sequence[Recording]], horizon: float | None, timing: int | None
) -> list[Replayed]:
    """From the samples at the start of each piece of each run, and again after each `horizon`."""
    if horizon is not None and not 0 < horizon < math.inf:
        raise ValueError(f"horizon must be a positive time, not {horizon!r}.")
    if field.shifted:
        of_piece = _of_law if field.discrete else _of_delays
        found = [_joined(field, [of_piece(field, piece, horizon) for piece in run]) for run in runs]
        if not any(len(run.times) for run in found):
            raise ValueError(
                "Too few samples: no stretch without a gap outlasts the model's shifts."
            )
        return found
    pieces = [piece for run in runs for piece in run]
    track = with_smoothed_states(track_of(pieces, field, timing), pieces, field)
    size = int(track.lengths.max())
    if horizon is not None:
        size = min(max(round(horizon / np.median(np.diff(track.times))), 2), size)
    simulated = readings_along(track, field, track.guess, np.asarray(field.values), size)
    ends = np.cumsum([sum(len(rows) for piece in run for rows in piece.stretches) for run in runs])
    parts = (np.split(array, ends[:-1]) for array in (track.times, track.observed, simulated))
    return list(map(Replayed, *parts))


def _joined(field: Dynamics, parts: Sequence[Replayed]) -> Replayed:
    empty = np.zeros((0, len(field.sensors)))
    return Replayed(*map(np.concatenate, zip((empty[:, 0], empty, empty), *parts, strict=True)))


def _of_law(law: Dynamics, piece: Recording, horizon: float | None) -> Replayed:
    rows, simulated = discrete.along(law, piece.times, piece.series, horizon)
    return Replayed(piece.times[rows], piece.columns(law.sensors)[rows], simulated)


def _of_delays(field: Dynamics, piece: Recording, horizon: float | None) -> Replayed:
    """The smoothed samples are the past, so each stretch starts after its longest delay."""
    (times, series, stretches), lags = piece, [0.0, *(float(lag) for _, lag in field.sources)]
    segments: list[np.ndarray] = []
    for stretch in stretches:
        first, last = times[stretch[[0, -1]]]
        rows = np.flatnonzero((times - max(lags) >= first) & (times - min(lags) <= last))
        turns = (times[rows] - times[rows[:1]]) // (horizon or np.inf)
        segments += [s for s in np.split(rows, np.flatnonzero(np.diff(turns)) + 1) if len(s) > 1]
    if not segments:
        return _joined(field, [])
    signals, smooth = {}, {*field.sensors, *field.differentiated_inputs}
    for name, _ in field.sources:
        pieces = cubics(times, series[name], name in smooth)
        signals[name] = PiecewiseCubic(jnp.asarray(times), jnp.asarray(pieces))
    forcings, observed = forcings_of(field, signals), piece.columns(field.sensors)
    guess = np.hstack([estimates([(times, series[n])], k)[0][0] for n, k in field.orders])
    found = []
    for rows in segments:
        states = march(field, guess[rows[0]], times[rows], forcings, _ERROR, _MOST_STEPS)
        simulated = np.asarray(states)[:, field.measured.argmax(axis=0)]
        found.append(Replayed(times[rows], observed[rows], simulated))
    return _joined(field, found)
