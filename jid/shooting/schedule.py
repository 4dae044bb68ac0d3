"""From a run's table to the rows that a fit steps through.

At each row the actions come first, and then the readings. So a dose has a row of its own, as has a
start before the first reading, and each wait for a steady state.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from jid.formula.dynamics import Dynamics
from jid.formula.events import REST, ROW, LookBack
from jid.formula.extension import store_cue
from jid.formula.substitution import names_of
from jid.runtime.arrays import latest
from jid.runtime.messages import few
from jid.shooting.track import Recording

# The place of each row in the user's table, or NaN if it was added.
LISTED = "#listed"
# A steady state must hold for this many times the length of the record.
_WAIT = 100.0
_MOST_KEPT, _MOST_DOSES = 60, 100_000
# Times agree within rounding if they differ by this share of the largest.
_ROUNDING = 1e-12
# The usual names of the columns that make a dose no bolus, that say where it goes, that mark a
# reading as only a limit, and that say what was read.
_DRAWN_OUT = ("RATE", "DUR", "DURATION", "TINF", "INFDUR", "SS")
_ROUTES = ("CMT", "ADM")
CENSORED = ("CENS", "BLQ", "BQL", "BLOQ")
_ANALYTES = ("DVID", "CMT", "YTYPE", "OBSID")


class Table(NamedTuple):
    """One run as the user has it. A time of infinity is that of a steady state."""

    times: np.ndarray
    columns: Mapping[str, np.ndarray]

    def column(self, name: str) -> np.ndarray:
        values = np.asarray(self.columns.get(name, np.nan), float)
        return np.broadcast_to(values, self.times.shape).copy()

    def inserted(self, places: np.ndarray, times: np.ndarray, **values: np.ndarray) -> Self:
        """With new rows before these `places`, which are blank but for the `values`."""
        names = dict.fromkeys([*self.columns, *values])
        columns = {n: np.insert(self.column(n), places, values.get(n, np.nan)) for n in names}
        return type(self)(np.insert(self.times, places, times), columns)


def require_columns(tables: Sequence[Table], field: Dynamics) -> None:
    """Some runs may lack a sensor, but not all."""
    held = sorted({name for table in tables for name in table.columns})
    if not tables:
        raise ValueError("The data hold no runs.")
    if missing := [name for name in field.sensors if name not in held]:
        raise ValueError(
            f"The data lack {few(missing)}; they hold {few(held)}. Say what is measured with "
            "observe={'column': 'expression'}."
        )
    for table in tables:
        if missing := [name for name in field.inputs if name not in table.columns]:
            raise ValueError(f"The data lack {few(missing)}; they hold {few(table.columns)}.")
        if late := [name for name in field.inputs if np.isnan(table.column(name)[0])]:
            raise ValueError(f"The input {late[0]} needs a value at a run's first time.")


def with_plain_doses(tables: Sequence[Table], amounts: str, sensors: Sequence[str]) -> list[Table]:
    """What the usual columns of an event table say, put into the `amounts`."""
    dosed = [np.nan_to_num(table.column(amounts)) != 0 for table in tables]

    def at_doses(name: str) -> np.ndarray:
        values = (_usual(table, name)[rows] for table, rows in zip(tables, dosed, strict=True))
        return np.concatenate(list(values))

    unsupported = [name for name in _DRAWN_OUT if np.nan_to_num(at_doses(name)).any()]
    unsupported += ["EVID"] * bool(np.any(at_doses("EVID") > 1))
    unsupported += [name for name in _ROUTES if len(set(np.nan_to_num(at_doses(name)))) > 1]
    if unsupported:
        raise ValueError(
            f"jid cannot follow the column {unsupported[0]} of these doses. Give each state its "
            "own column of amounts, an infusion as an input, and each earlier dose a row."
        )
    if np.any(at_doses("EVID") == 0):
        raise ValueError(
            f"{amounts} holds an amount in a row whose EVID is 0. Set the amount to 0 where no "
            "dose is given, or else give the dose a row of its own, with an EVID of 1."
        )
    # Such tables often hold a zero where a dose has no reading.
    blanks = {name: not np.nan_to_num(at_doses(name)).any() for name in sensors}
    found = []
    for table, rows in zip(tables, dosed, strict=True):
        columns = dict(table.columns)
        for name in sensors:
            columns[name] = np.where(rows & blanks[name], np.nan, table.column(name))
        more = np.where(rows, np.nan_to_num(_usual(table, "ADDL")), 0)
        spacing = _usual(table, "II")
        if not 0 <= more.min() <= more.sum() <= _MOST_DOSES or not np.all(spacing[more > 0] > 0):
            raise ValueError(f"ADDL counts up to {_MOST_DOSES:,} more doses, II apart.")
        repeats = np.repeat(np.arange(len(rows)), more.astype(int))
        turns = np.arange(len(repeats)) - np.searchsorted(repeats, repeats) + 1
        times = snapped(table.times[repeats] + turns * spacing[repeats], table.times)
        order = np.argsort(times)
        places = np.searchsorted(table.times, times[order], "right")
        given = {amounts: table.column(amounts)[repeats[order]]}
        found.append(Table(table.times, columns).inserted(places, times[order], **given))
    return found


def with_plain_readings(tables: Sequence[Table], field: Dynamics) -> list[Table]:
    """Without the readings that the usual columns of an event table disown."""
    found, kinds, own = [], dict[tuple[str, str], float](), (*field.sensors, *field.inputs)
    for table in tables:
        marks = Table(table.times, {n: x for n, x in table.columns.items() if n not in own})
        if np.any(_usual(marks, "EVID") > 2):
            raise ValueError("jid cannot follow an EVID above 2. Begin a new run at each reset.")
        unread = (_usual(marks, "MDV") == 1) | (_usual(marks, "EVID") >= 1)
        readings = {name: np.where(unread, np.nan, table.column(name)) for name in field.sensors}
        found.append(Table(table.times, {**table.columns, **readings}))
        for name in (n for n in marks.columns if n.upper() in (*CENSORED, *_ANALYTES)):
            for sensor, values in readings.items():
                said = marks.column(name)[~np.isnan(values + marks.column(name))]
                if name.upper() in CENSORED and said.any():
                    raise ValueError(
                        f"jid cannot fit the censored readings that the column {name} marks. "
                        "Leave those rows out, or give them an MDV of 1."
                    )
                if len(said) and np.any(said != kinds.setdefault((name, sensor), said[0])):
                    raise ValueError(
                        f"The readings of {sensor} have several values of {name}. Give each "
                        f"analyte a column and a sensor of its own, or drop {name} if they are one."
                    )
    return found


def snapped(times: np.ndarray, onto: np.ndarray) -> np.ndarray:
    """Each becomes the last of the ordered times `onto` that it equals within rounding."""
    slack = _ROUNDING * abs(onto[np.isfinite(onto)]).max(initial=0.0)
    nearest = onto[(np.searchsorted(onto, times + slack, "right") - 1).clip(0)]
    return np.where(np.isclose(nearest, times, rtol=0, atol=slack), nearest, times)


def _usual(table: Table, name: str) -> np.ndarray:
    return table.column(next((n for n in table.columns if n.upper() == name.upper()), name))


def scheduled(
    table: Table,
    field: Dynamics,
    start: float,
    steady: Mapping[str, float] | None,
    amounts: Collection[str],
    held: Collection[str],
    span: float,
) -> Recording:
    """`start` is NaN for the first row's time. A `held` column keeps a value until its next."""
    columns = {n: table.column(n) for n in (*field.sensors, *field.inputs, *amounts, *held)}
    table = Table(table.times, columns | {LISTED: np.arange(float(len(table.times)))})
    first = table.times[0] if np.isfinite(table.times[0]) else np.nan_to_num(start)
    if start > first:
        raise ValueError(
            f"start_time is {start:g}, but a run begins before that, at {first:g}. A model cannot "
            "explain rows before its start, so leave those out."
        )
    if start < first:
        table = _with_first_row(table, start, field.inputs, {})
    table = _with_rests(table, first, field.inputs, _WAIT * span)
    read = ~np.isnan([table.column(name) for name in field.sensors]).all(axis=0)
    if len(both := np.flatnonzero(read & np.any([_given(table, n) for n in amounts], axis=0))):
        # A reading in the row of a dose is a trough, taken just before it.
        moved = {name: table.columns[name][both] for name in amounts}
        for name in amounts:
            table.columns[name][both] = 0.0
        table = table.inserted(both + 1, table.times[both], **moved)
    for recall in field.recalls:
        table = with_stores(table, field, recall, explicit=not np.isnan(start))
    if steady is not None:
        table = _with_first_row(
            table, table.times[0], field.inputs, {**steady, REST: -_WAIT * span}
        )

    cues = [REST, *amounts, *(n for x in field.recalls for n in (x.name, store_cue(x.name)))]
    series = {name: np.nan_to_num(table.column(name)) for name in cues}
    series |= {name: _held(table.column(name)) for name in held}
    rows = np.arange(len(table.times))
    return Recording(table.times, {**table.columns, **series, ROW: 1.0 + (rows == 0)}, [rows])


def _given(table: Table, amounts: str) -> np.ndarray:
    return np.asarray(np.nan_to_num(table.column(amounts)) != 0)


def _held(values: np.ndarray) -> np.ndarray:
    """The first value also holds before it."""
    known = ~np.isnan(values)
    return np.nan_to_num(values[latest(known).clip(min=known.argmax())], nan=1.0)


def _with_first_row(
    table: Table, time: float, inputs: Sequence[str], values: Mapping[str, float]
) -> Table:
    """Any input that the `values` leave out keeps its first value."""
    every = {name: table.column(name)[:1] for name in inputs}
    every |= {name: np.array([value]) for name, value in values.items()}
    return table.inserted(np.zeros(1, int), np.array([time]), **every)


def _with_rests(table: Table, first: float, inputs: Sequence[str], wait: float) -> Table:
    """Readings at a steady state take the last time, after a rest under their own inputs."""
    if not (endless := np.isinf(table.times)).any():
        return table
    levels = {name: _held(table.column(name)) for name in inputs}
    changes = [np.diff(values, prepend=np.nan) != 0 for values in (endless, *levels.values())]
    places = np.flatnonzero(endless & np.any(changes, axis=0))
    last = table.times[~endless].max(initial=first)
    table = table._replace(times=np.where(endless, last, table.times))
    values = {name: values[places] for name, values in levels.items()}
    return table.inserted(places, table.times[places], **values, **{REST: np.array([wait])})


def with_stores(table: Table, field: Dynamics, recall: LookBack, explicit: bool) -> Table:
    """With the rows that store what this `recall` reads, each in a place that is free by then."""
    sensors = [name for name, part in field.outputs if recall.name in names_of([part])]

    def readings() -> np.ndarray:
        return np.array([table.column(name) for name in sensors])

    moments = table.times[read := ~np.isnan(readings()).all(axis=0)] - recall.lag
    slack = 1e-9 * (recall.lag + abs(moments))
    if (
        not explicit
        and np.nan_to_num(readings()[:, read][:, moments + slack < table.times[0]]).any()
    ):
        raise ValueError(
            f"{sensors[0]} looks back to t = {moments[0]:g}, before the run's first row. Say when "
            f"the starts hold, as with start_time={moments[0]:g}. They hold before that time too."
        )
    moments = np.maximum(moments, table.times[0])
    nearest = table.times[np.searchsorted(table.times, moments - slack)]
    moments = np.where(nearest <= moments + slack, nearest, moments)
    new = np.setdiff1d(moments, table.times)
    table = table.inserted(np.searchsorted(table.times, new), new)

    read = ~np.isnan(readings()).all(axis=0)
    readers, (stores, reads), busy = np.flatnonzero(read), np.zeros((2, len(read))), list[int]()
    for moment in np.unique(moments):
        rows, users = np.flatnonzero(table.times == moment), readers[moments == moment]
        row = rows[read[rows].argmax()]
        place = next((k for k, until in enumerate(busy) if until < row), len(busy))
        busy[place : place + 1] = [users[-1]]
        stores[row] = reads[users] = place + 1
    if len(busy) > _MOST_KEPT:
        raise ValueError(f"A sensor may look back over {_MOST_KEPT} of its readings at most.")
    cues = {recall.name: reads, store_cue(recall.name): stores}
    return table._replace(columns={**table.columns, **cues})
