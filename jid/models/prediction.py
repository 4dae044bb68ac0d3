"""`Prediction`: one run of a mechanism at any times, with its doses, events and steady states."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jid.formula.dynamics import Dynamics
from jid.runtime.arrays import changed, is_traced, real_array
from jid.runtime.messages import few
from jid.shooting.conditions import Conditions, arranged, doses_of
from jid.shooting.schedule import Table, snapped
from jid.shooting.segments import Segments
from jid.shooting.track import track_of

Numbers = ArrayLike | Sequence[float]
# A function of time, a number, values at the times of the run, or a pair (times, values).
Signal = Callable[[Array], Array] | Numbers | tuple[Numbers, Numbers]
# For each state, the times of its doses and their amounts.
Doses = Mapping[str, tuple[Numbers, Numbers]]

# An input that is a function is sampled this often.
_SAMPLES = 2_049


class Prediction:
    """The run starts at the `conditions`' start time.

    Args:
        inputs, doses: They replace those of the `record`, if there is one. Doses go by column.
        near: Where the way to a steady state begins, by the name of each start.

    Attributes:
        names: The unknowns that the conditions leave open, in the order of a point.
        outputs: Each state, and each sensor.
    """

    def __init__(
        self,
        model: Dynamics,
        times: Numbers,
        conditions: Conditions,
        inputs: Mapping[str, Signal],
        doses: Doses,
        record: Table | None = None,
        near: Mapping[str, float] | None = None,
        timing: int | None = None,
    ) -> None:
        start = float(np.asarray(conditions.start_time))
        clock = ordered_from(start, times)
        outputs = dict(zip(model.states, model.entries, strict=True)) | dict(model.outputs)
        model, self.outputs = changed(model, outputs=tuple(outputs.items())), tuple(outputs)
        if stray := set(inputs) - set(model.inputs) or (
            record is None and {*model.inputs} - {*inputs}
        ):
            raise ValueError(
                f"inputs must give exactly: {few(model.inputs) or 'none'}; see {few(stray)}."
            )
        parts = [Table(np.array([start]), {})]
        parts += [_sampled(name, signal, start, clock) for name, signal in inputs.items()]
        dosed = [_doses(name, *given, start) for name, given in doses.items()]
        if record is not None:
            kept = [name for name in model.inputs if name not in inputs]
            parts.append(_recorded(record, kept, conditions.held, clock[-1]))
            amounts = doses_of(model, conditions.doses, record.columns).values()
            others = {column for column, _ in amounts} - set(doses)
            dosed.append(Table(record.times, {n: record.columns[n] for n in others}))
        # At one time, inputs step first, and a reading comes before a dose.
        dosed = [each._replace(times=snapped(each.times, clock)) for each in dosed]
        table = _merged(
            [*parts, Table(clock, dict.fromkeys(outputs, np.zeros(()))), *dosed], clock[-1]
        )
        for name in model.inputs:
            table.columns[name][0] = table.columns[name][~np.isnan(table.columns[name])][0]

        found = arranged(model, [table], conditions)
        track, slots = track_of(found.recordings, found.field, timing), found.field.starts
        fixed = found.unknowns.fixed.copy()
        for slot in np.flatnonzero(found.unsettled[0]):
            fixed[0, slot] = (near or {}).get(slots[slot], 1.0)
        self.names, self._unknowns = found.names, found.unknowns._replace(fixed=fixed)
        self._segments = Segments(track, found.field, len(track.times))
        self._rows = ~np.isnan(track.observed[:, 0])

    def values(self, points: np.ndarray, rtol: float) -> np.ndarray:
        """`(points, times, outputs)`; NaN after a run has failed."""
        found = self._segments.closely(self._unknowns.of_runs(points)[:, 0], rtol)
        return np.asarray(found.sensors[..., 0][:, self._rows])

    def slopes(self, point: np.ndarray, rtol: float) -> np.ndarray:
        """`(times, outputs, names)`."""
        (free,) = np.nonzero(self._unknowns.places[0] >= 0)
        found = self._segments.closely(self._unknowns.of_runs(point), rtol, free[None])
        return np.asarray(found.sensors[0, self._rows, :, 1:] @ self._unknowns.select[0, free])

    def run(self, point: np.ndarray, rtol: float) -> dict[str, np.ndarray]:
        (found,) = self.values(point[None], rtol)
        if not np.isfinite(found).all():
            raise RuntimeError("The run blew up, left the domain of a term, or never settled.")
        return dict(zip(self.outputs, found.T, strict=True))


def ordered_from(start: float, times: Numbers) -> np.ndarray:
    clock = np.atleast_1d(np.asarray(times, float))
    if clock.ndim != 1 or not len(clock) or not np.all(clock >= np.r_[start, clock[:-1]]):
        raise ValueError(f"times must be in order, from the run's start at {start:g} on.")
    return clock


def samples_of(given: Signal, times: Numbers) -> tuple[object, object]:
    """The times and the values of a signal that is no function."""
    return given if isinstance(given, tuple) and np.ndim(given[0]) else (times, given)


def held_since(start: float, times: Numbers, name: str, given: Signal) -> Signal:
    """As in a fit, samples that begin by the first of the `times` hold back to the `start`."""
    if callable(given) or is_traced((times, given)):
        return given
    asked = ordered_from(start, times)
    clock, values = (np.asarray(real_array(x, f"Input {name!r}")) for x in samples_of(given, asked))
    if values.ndim and start < clock[0] <= asked[0]:
        return np.r_[start, clock], np.r_[values[:1], values]
    return clock, values


def _sampled(name: str, given: Signal, start: float, clock: np.ndarray) -> Table:
    last = clock[np.isfinite(clock)].max(initial=start)
    if callable(given):
        times = np.linspace(start, last, _SAMPLES)
        return Table(times, {name: np.asarray(jax.vmap(given)(jnp.asarray(times)), float)})
    times, values = (np.asarray(part, float) for part in samples_of(given, clock))
    if not values.ndim and np.isfinite(values):
        return Table(np.array([start]), {name: values})
    known = np.isfinite(values) if values.shape == times.shape else np.zeros(0, bool)
    if (
        not known.any()
        or times[known][0] > start
        or times[known][-1] < last
        or np.any(np.diff(times) < 0)
    ):
        raise ValueError(f"Input {name!r} needs values in order, from t = {start:g} to {last:g}.")
    times, values = times[known], values[known]
    if start not in times:
        place = np.searchsorted(times, start)
        values = np.insert(values, place, np.interp(start, times, values))
        times = np.insert(times, place, start)
    return Table(times[times >= start], {name: values[times >= start]})


def _doses(column: str, when: Numbers, amounts: Numbers, start: float) -> Table:
    times, given = np.broadcast_arrays(
        *(np.atleast_1d(np.asarray(x, float)) for x in (when, amounts))
    )
    if times.ndim != 1 or not np.isfinite(times + given).all() or np.any(times < start):
        raise ValueError(f"Doses are (times, amounts), from the run's start at {start:g} on.")
    return Table(times, {column: given})


def _recorded(record: Table, inputs: Sequence[str], held: Sequence[str], last: float) -> Table:
    for name in set(inputs) - set(held):
        values = record.column(name)
        if last > record.times[-1] and np.nanmin(values) < np.nanmax(values):
            raise ValueError(
                f"The record of {name} ends at {record.times[-1]:g}: give it in inputs."
            )
    return Table(record.times, {name: record.columns[name] for name in inputs})


def _merged(parts: Sequence[Table], last: float) -> Table:
    times = np.concatenate([part.times for part in parts])
    order = np.argsort(times, kind="stable")
    order = order[np.isfinite(times[order]) | np.isinf(last)]
    names = dict.fromkeys(name for part in parts for name in part.columns)
    columns = {n: np.concatenate([part.column(n) for part in parts])[order] for n in names}
    return Table(times[order], columns)
