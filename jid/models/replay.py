"""Running any model along a measured record, and scoring it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jid.formula.dynamics import Dynamics, Source
from jid.integrate import discrete
from jid.integrate.delays import march
from jid.integrate.forcing import PiecewiseCubic, expanded, forcings_of
from jid.models.equation import Equation
from jid.runtime.arrays import changed, ratio
from jid.samples.assembly import record_of
from jid.samples.known import known_jumps
from jid.samples.outliers import tamed
from jid.samples.plan import Plan
from jid.samples.samples import Samples
from jid.samples.signals import cubics, estimates
from jid.shooting.descent import without_starts
from jid.shooting.segments import readings_along
from jid.shooting.track import Recording, Track, change_time, track_of, with_smoothed_states

_ERROR, _MOST_STEPS = 1e-6, 2**24
# Times that differ by less than this share of a step are the same.
_SLACK = 1e-6
# Against the spread.
_EXACT = 1e-5
# For a start: the probe of each state against its usual size, and a gain that is not worth a move.
_ITERATIONS, _PROBE, _SETTLED = 10, 1e-4, 1e-2
# A law's starts are fitted if each lag has the first many samples, and they are at most the second.
LONG_RUN, MOST_STARTS = 20, 32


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
    """Each run in the pieces between the jumps of its states, and in stretches between its gaps.

    A model with an input's derivative makes such jumps itself.
    """
    recordings, moments = [Recording.of(run, field) for run in data], [np.zeros(0)] * len(data)
    runs, _ = tamed([run for run in data if isinstance(run, Samples)], field.sensors)
    for equation in () if field.differentiated_inputs else equations:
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
    field: Dynamics,
    runs: Sequence[Sequence[Recording]],
    horizon: float | None,
    timing: int | None,
) -> list[Replayed]:
    """From the samples at the start of each piece of each run, and again after each `horizon`."""
    if horizon is not None and not 0 < horizon < math.inf:
        raise ValueError(f"horizon must be a positive time, not {horizon!r}.")
    if field.discrete or field.state_delays:
        of_piece = _of_law if field.discrete else _of_delays
        found = [_joined(field, [of_piece(field, piece, horizon) for piece in run]) for run in runs]
    else:
        found = _of_ode(field, runs, horizon, timing)
    if not any(len(run.times) for run in found):
        raise ValueError("Too few samples: no stretch without a gap outlasts the model's shifts.")
    return found


def _of_ode(
    field: Dynamics, runs: Sequence[Sequence[Recording]], horizon: float | None, timing: int | None
) -> list[Replayed]:
    pieces = [piece for run in runs for piece in run]
    track = with_smoothed_states(track_of(pieces, field, timing), pieces, field)
    owners = [k for k, run in enumerate(runs) for piece in run for _ in piece.stretches]
    step, owner = np.median(np.diff(track.times)), np.repeat(owners, track.lengths)
    rows = np.arange(len(track.times))
    if field.shifted:
        track, rows = _with_late_inputs(track, field)
        field = changed(field, sources=tuple(Source(name, 0.0) for name, _ in field.sources))
        if not len(rows):
            return [_joined(field, []) for _ in runs]
    size, density = int(track.lengths.max()), len(rows) / np.sum(rows >= 0)
    if horizon is not None:
        size = min(max(round(density * horizon / step), 2), size)
    firsts = np.concatenate([each[::size] for each in track.by_run(np.arange(len(rows)))])
    states = track.guess.copy()
    if field.differentiated_inputs or _is_noisy(track.observed[rows >= 0]):
        strided = track._replace(stride=density * track.stride)
        states[firsts] = _ode_starts(strided, field, firsts, size)
    simulated = readings_along(track, field, states, np.asarray(field.values), size)
    kept = [(owner[rows] == place) & (rows >= 0) for place in range(len(runs))]
    return [Replayed(track.times[k], track.observed[k], simulated[k]) for k in kept]


def _with_late_inputs(track: Track, field: Dynamics) -> tuple[Track, np.ndarray]:
    """Each run from its longest delay on, with its forcings already late and their knots as rows.

    Second comes each row's place in the old track, or −1 for a knot.
    """
    lags, parts = np.array([float(lag) for _, lag in field.sources]), []
    for old in track.by_run(np.arange(len(track.times))):
        clock = track.times[old]
        slack = _SLACK * np.diff(clock).min()
        inside = (clock - lags.max() >= clock[0] - slack) & (
            clock - lags.min() <= clock[-1] + slack
        )
        if len(samples := clock[inside]) < 2:
            continue
        knots = np.unique(clock[:, None] + lags).clip(samples[0], samples[-1])
        apart = samples[np.searchsorted(samples, knots - slack)] > knots + slack
        times = np.union1d(samples, knots[apart & (np.diff(knots, prepend=-np.inf) > slack)])
        rows = np.full(len(times), -1)
        rows[np.searchsorted(times, samples)] = old[inside]
        then = times[:, None] - lags
        knot = (np.searchsorted(clock, then + slack) - 1).clip(min=0)
        forcings = expanded(track.forcings[old[knot], np.arange(len(lags))], then - clock[knot])
        guess = np.column_stack([np.interp(times, clock, state) for state in track.guess[old].T])
        parts.append((times, forcings, guess, rows, [len(times)]))
    if not parts:
        return track, np.zeros(0, int)
    times, forcings, guess, rows, lengths = map(np.concatenate, zip(*parts, strict=True))
    observed = np.where(rows[:, None] >= 0, track.observed[rows], np.nan)
    return Track(times, observed, forcings, lengths, guess, track.stride), rows


def _is_noisy(observed: np.ndarray) -> bool:
    """Exact samples give their own derivatives, and high differences of them all but vanish."""
    rough = np.nan_to_num(abs(np.diff(observed, min(6, len(observed) - 1), axis=0)), nan=np.inf)
    return bool(np.any(np.median(rough, axis=0) > _EXACT * np.nanstd(observed, axis=0)))


def _ode_starts(track: Track, field: Dynamics, firsts: np.ndarray, size: int) -> np.ndarray:
    """Smoothing tells derivatives badly at the edge of a record, and not at all beside a jump."""
    order, count = max(order for _, order in field.orders), len(field.states)
    pace, step = change_time(track), np.median(np.diff(track.times))
    run = np.searchsorted(track.firsts, firsts, "right") - 1
    lengths, driven = track.lengths[run].clip(max=10 * size), bool(field.inputs)
    sizes = start_window(track.stride, pace / step, order, lengths, driven)
    sizes = np.minimum(sizes, track.firsts[run] + track.lengths[run] - firsts)
    # The windows, and then the same again for a probe of each state.
    again, values = np.tile(rows := _rows(firsts, sizes), 1 + count), np.asarray(field.values)
    parts = (part[again] for part in (track.times, track.observed, track.forcings))
    windows = Track._make([*parts, np.tile(sizes, 1 + count), *track[4:]])
    spreads = _spreads(track.observed)
    units = [x / pace**k for x, (_, n) in zip(spreads, field.orders, strict=True) for k in range(n)]

    def misses(starts: np.ndarray) -> np.ndarray:
        found = readings_along(windows, field, starts.reshape(-1, count), values)
        return _misses(track.observed[rows], found.reshape(len(starts), len(rows), -1)) / spreads

    return _fitted_starts(misses, track.guess[firsts], np.array(units), sizes)


def _rows(firsts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.arange(sizes.sum()) + np.repeat(firsts - np.cumsum(sizes) + sizes, sizes)


def _misses(observed: np.ndarray, simulated: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(observed), 0.0, observed - simulated)


def _spreads(observed: np.ndarray) -> np.ndarray:
    spreads = np.nanstd(observed, axis=0)
    return np.where(spreads > 0, spreads, 1.0)


def _fitted_starts(
    misses_of: Callable[[np.ndarray], np.ndarray],
    starts: np.ndarray,
    units: np.ndarray,
    sizes: np.ndarray,
) -> np.ndarray:
    """Those from which the model best follows the next few samples, in windows of these `sizes`.

    `misses_of` maps `(copies, starts, states)` to `(copies, samples, sensors)`.
    """
    best, firsts = starts, np.cumsum(sizes) - sizes
    probes = _PROBE * np.eye(1 + len(units), len(units))[:, None] * units
    least = np.full(len(starts), np.inf)
    for _ in range(_ITERATIONS):
        slopes = misses_of(starts + probes)
        slopes[:-1] = (slopes[-1] - slopes[:-1]) / _PROBE
        costs = np.add.reduceat(np.sum(slopes[-1] ** 2, axis=1), firsts)
        best, least = np.where((costs < least)[:, None], starts, best), np.fmin(costs, least)
        slopes *= np.sqrt(ratio(sizes, costs)).repeat(sizes)[:, None]
        left, moves = without_starts(np.nan_to_num(slopes, posinf=0.0, neginf=0.0), 0, firsts)
        gains = np.nan_to_num(slopes[-1].ravel() ** 2 - left[:, 0] ** 2)
        if np.all(np.add.reduceat(gains, firsts * slopes.shape[2]) <= _SETTLED * sizes):
            break
        starts = starts + moves[..., 0] * units
    return best


def start_window(
    stride: float, pace: float, order: int, samples: np.ndarray, driven: bool
) -> np.ndarray:
    """How many of a run's first `samples` give its start: a tenth at most, unless it is short.

    Smoothing acts over a `stride` of them, and an output moves by half its spread in a `pace`. A
    `driven` one may have modes that are far slower than that.
    """
    wanted = round(max(3 * stride, pace * (order**2 if driven else 1), 4 * order))
    return np.minimum(wanted, np.maximum(samples // 10, 3 * order)).clip(max=samples)


def _joined(field: Dynamics, parts: Sequence[Replayed]) -> Replayed:
    empty = np.zeros((0, len(field.sensors)))
    return Replayed(*map(np.concatenate, zip((empty[:, 0], empty, empty), *parts, strict=True)))


def _of_law(law: Dynamics, piece: Recording, horizon: float | None) -> Replayed:
    """Slow modes differ little from one sample to the next, so noise in those would excite them."""
    course = discrete.along(law, piece.times, piece.series, horizon)
    times, observed = course.times, piece.columns(law.sensors)[course.places]
    firsts, shape = np.flatnonzero(course.turns == 0), (course.depth, len(law.states))
    long = 0 < LONG_RUN * len(firsts) * course.depth <= len(times)
    if not long or math.prod(shape) > MOST_STARTS:
        return Replayed(times, observed, course.states())
    counts, spreads = np.diff(firsts, append=len(times)), _spreads(observed)
    pace = change_time(Track(times, observed, np.zeros(0), counts)) / course.step
    rows = _rows(firsts, sizes := start_window(1.0, pace, course.depth, counts, bool(law.inputs)))

    def misses(starts: np.ndarray) -> np.ndarray:
        found = [course.states(each.reshape(-1, *shape))[rows] for each in starts]
        return _misses(observed[rows], np.array(found)) / spreads

    units = np.tile(spreads, course.depth)
    corrections = _fitted_starts(misses, np.zeros((len(firsts), len(units))), units, sizes)
    return Replayed(times, observed, course.states(corrections.reshape(-1, *shape)))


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
