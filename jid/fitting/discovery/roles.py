"""Which columns of a record behave like inputs, and which inputs it cannot tell apart."""

from collections.abc import Collection, Sequence

import numpy as np

from jid.runtime.linalg import least_squares
from jid.samples.samples import Samples
from jid.samples.switching import is_switched
from jid.shooting.track import Recording

_LAGS, _MOST_ROWS = 6, 2_000
# No row reads a value from within a gap of this many usual steps.
_GAP = 3.5
# An input gains less than this share from the others' past of what another column gains from its.
_ONE_WAY = 0.2
# That column gains at least this much, which is 14 % of its error.
_LEAST_GAIN = 0.3
# A gain counts from this many times what chance gives.
_SIGNIFICANT = 4.0
# An input is tied if the others give it to within this share of its spread.
_TIED = 0.05


def likely_inputs(
    runs: Sequence[Samples], names: Sequence[str], lawful: Collection[str]
) -> list[str]:
    """Those that rest between large jumps, or help to predict others that do not help them.

    A column that obeys an equation of first order is `lawful`, and is never one. Nor are all.
    """
    longest = max(runs, key=lambda run: run.shape[0])
    series = {name: np.asarray(longest.variables[name], float) for name in names}
    series = {name: x for name, x in series.items() if x.ndim and np.nanstd(x) > 0}
    switched = [name for name, values in series.items() if is_switched(values)]
    gains = _gains(np.asarray(longest.axes["t"], float), list(series.values()))
    found = [
        name
        for name, taken, given in zip(series, gains.sum(axis=1), gains.T, strict=True)
        if name not in lawful
        and (name in switched or max(taken / _ONE_WAY, _LEAST_GAIN) < given.max())
    ]
    return found if len(found) < len(series) else []


def tied_inputs(recordings: Sequence[Recording], names: Sequence[str]) -> list[str]:
    """Those that are nearly a sum of the others, as under ratio control."""
    if len(names) < 2:
        return []
    table = np.concatenate([each.columns(names) for each in recordings])
    table = np.pad(table[~np.isnan(table).any(axis=1)], ((0, 0), (0, 1)), constant_values=1.0)

    def is_tied(place: int) -> bool:
        values, others = table[:, place], np.delete(table, place, axis=1)
        left = values - others @ least_squares(others, values)
        return bool(np.ptp(values) > 0 and left.std() < _TIED * values.std())

    return [name for place, name in enumerate(names) if len(table) and is_tied(place)]


def _gains(times: np.ndarray, series: Sequence[np.ndarray]) -> np.ndarray:
    """Granger's measure: how far the log variance of each row's series falls by each column's past.

    It is the largest over a few spacings of the lags, and zero unless it is more than chance.
    """
    count, even = len(series), np.linspace(times[0], times[-1], len(times))
    table, covered = np.zeros((len(even), count)), np.ones(len(even), bool)
    for column, values in enumerate(series):
        clock, values = times[~np.isnan(values)], values[~np.isnan(values)]
        table[:, column] = np.interp(even, clock, (values - values.mean()) / values.std())
        steps = np.diff(clock)
        around = steps[np.searchsorted(clock, even).clip(1, len(steps)) - 1]
        covered &= around < _GAP * max(np.median(steps), even[1] - even[0])
    gains = np.zeros((count, count))
    for spacing in (1, 4, 16):
        rows = np.arange(_LAGS * spacing, len(table), spacing)
        rows = rows[covered[rows[:, None] - spacing * np.arange(_LAGS + 1)].all(axis=1)]
        rows = rows[:: len(rows) // _MOST_ROWS + 1]
        if count < 2 or len(rows) < 3 * _LAGS * count:
            break
        past = table[rows[:, None] - spacing * np.arange(1, _LAGS + 1)]
        every = _log_variances(past, table[rows])
        for column in range(count):
            fall = _log_variances(np.delete(past, column, axis=2), table[rows]) - every
            fall *= (fall > _SIGNIFICANT * _LAGS / len(rows)) & (np.arange(count) != column)
            gains[:, column] = np.maximum(gains[:, column], fall)
    return gains


def _log_variances(past: np.ndarray, present: np.ndarray) -> np.ndarray:
    """What is predicted to a thousandth gains nothing from being predicted better."""
    columns = np.column_stack([np.ones(len(past)), past.reshape(len(past), -1)])
    left = present - columns @ np.linalg.lstsq(columns, present)[0]
    return np.asarray(np.log(np.mean(left**2, axis=0) + 1e-6))
