"""Running a fitted mechanism again: as one of its runs, along another record, or in a design."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real

import numpy as np
from jax.typing import ArrayLike

from jid.formula.dynamics import Dynamics
from jid.io.names import matching
from jid.io.options import ReadOptions
from jid.io.read import listed, read_series
from jid.io.series import Series
from jid.models.findings import Findings, held_in_check
from jid.models.prediction import Doses, Numbers, Prediction, Signal
from jid.models.replay import Replayed
from jid.models.report import APART
from jid.models.summary import EstimateSummary
from jid.runtime.arrays import changed
from jid.runtime.messages import few
from jid.samples.samples import Samples
from jid.shooting.conditions import ByRun, Conditions, Stated, number, stem
from jid.shooting.problem import Problem
from jid.shooting.rivals import likeliest_readings
from jid.shooting.schedule import CENSORED, LISTED, Table
from jid.solver.noise import Noise

# Plausible values spread by this share at most, in any direction.
_WIDEST = 0.3


def tables_of(
    data: object,
    field: Dynamics,
    texts: Sequence[object] = (),
    options: ReadOptions | None = None,
    groups: Sequence[str] = (),
) -> list[Table]:
    """The columns follow the letter case of the sensors, the inputs and any further `texts`.

    Of those, only the columns of `groups` may hold text.
    """
    sources = listed(data)
    if any(isinstance(run, Samples) and run.axis_names != (field.axis,) for run in sources):
        raise ValueError(f"This needs jid.Samples along the one axis {field.axis!r}.")
    if options and (options.time or options.dt) and all(isinstance(x, Samples) for x in sources):
        raise ValueError("time and dt are for files and DataFrames; Samples have their own axes.")
    runs = read_series(sources, [*field.sensors, *field.inputs, *texts], options)
    for name in (name for run in runs for name in run.traits if name.upper() in CENSORED):
        raise ValueError(f"The column {name} holds text: mark censored readings with 1, others 0.")
    for name in (text for text in texts if isinstance(text, str)):
        runs = _with_trait(runs, name, coded=name in groups)
    return [Table(np.asarray(run.times, float), run.columns) for run in runs]


def _with_trait(runs: list[Series], name: str, coded: bool) -> list[Series]:
    """As a column. Labels of text are numbered from 0, in their order over all the runs."""
    found = [run.traits.get(matching(name, list(run.traits)) or "") for run in runs]
    if all(trait is None for trait in found):
        return runs
    if not all(isinstance(trait, Real | None) for trait in found):
        # Only a fit may number them: another record, with other labels, would get other numbers.
        if not coded:
            raise ValueError(f"The column {name} holds text: put numbers in its place.")
        # In a file of its own, a label such as F or 2 has been read as a number.
        for place, run in enumerate(runs):
            if len(numbers := np.unique(run.columns.get(name, []))) and np.isnan(numbers[1:]).all():
                found[place] = numbers[0]
        labels = sorted({str(trait) for trait in found if trait is not None})
        found = [trait if trait is None else labels.index(str(trait)) for trait in found]
    return [
        run if trait is None else run._replace(columns=run.columns | {name: np.array(trait, float)})
        for run, trait in zip(runs, found, strict=True)
    ]


def values_of(summary: EstimateSummary, names: Iterable[str], run: int) -> dict[str, float]:
    setting, stated = summary.setting, summary.known | summary.named(summary.point)
    found = {}
    for name in names:
        values = setting.derived if setting.label(name, run, setting.derived) else stated
        found[name] = values[setting.label(name, run, values) or name]
    return found


def prediction_of(
    field: Dynamics,
    summary: EstimateSummary,
    run: int,
    times: Numbers,
    inputs: Mapping[str, Signal] | None,
    doses: Doses | None,
    record: Table | None,
    start: float | None = None,
    values: Mapping[str, ArrayLike] | None = None,
) -> tuple[Prediction, list[int]]:
    """With the place of each of its unknowns among the fit's. `values` replaces some."""
    setting, doses = summary.setting, doses or {}
    stated: dict[str, Stated] = {**summary.known, **setting.formulas}
    labels = {name: setting.label(name, run, stated) for name in map(stem, stated)}
    known = {name: stated[label] for name, label in labels.items() if label}
    near = values_of(summary, field.starts, run)
    changes = {n: number(x, n) for n, x in _named(field, summary).by_name(values, "values").items()}
    steady = setting.steady[run] if setting.steady else None
    if steady is not None and not changes.keys().isdisjoint(field.starts):
        known, steady = known | near, None
    if record is None and (missing := [state for state in setting.doses if state not in doses]):
        raise ValueError(f"A saved estimate holds no data, so give the doses of {few(missing)}.")
    columns = {state: setting.amounts.get(state, f"doses_{k}") for k, state in enumerate(doses)}
    if start is None:
        first = np.ravel(np.asarray(times, float))[0]
        start = setting.start_times[run] if setting.start_times else float(first)
    dosed = {**columns, **setting.doses}
    conditions = Conditions(None, (), steady, dosed, start, setting.held, known | changes)
    amounts = {columns[state]: given for state, given in doses.items()}
    found = Prediction(
        field, times, conditions, inputs or {}, amounts, record, near, summary.timing
    )
    places = {label: place for place, label in enumerate(summary.unknowns)}
    return found, [places[setting.label(name, run, places) or name] for name in found.names]


def replayed(
    field: Dynamics,
    summary: EstimateSummary,
    data: object,
    known: Mapping[str, Stated] | None,
    start_time: ByRun | None,
    random: np.random.Generator,
) -> list[Replayed]:
    """What all runs of the fit shared holds for these too, but for starts that were numbers."""
    setting, fitted = summary.setting, summary.known | summary.named(summary.point)
    shared: dict[str, Stated] = {n: x for n, x in fitted.items() if n not in field.starts}
    values = zip(field.parameters, np.asarray(field.values).tolist(), strict=True)
    shared |= {name: value for name, value in values if name in fitted}
    shared = {
        n: x for n, x in (shared | dict(setting.formulas)).items() if n not in setting.columns
    }
    steady = setting.steady[0] if len(set(map(str, setting.steady))) == 1 else None
    if steady is not None:
        shared |= {name: fitted[name] for name in field.starts if name in fitted}
    shared |= _named(field, summary).by_name(known, "known")
    apart = [name for name in dict.fromkeys(map(stem, summary.unknowns)) if name not in shared]
    ends = zip(map(stem, summary.unknowns), summary.low, summary.high, strict=True)
    own = [name for name in field.parameters if name not in shared]
    tables = tables_of(data, field, [*setting.amounts.values(), *setting.columns])
    if start_time is None and setting.given_starts:
        start_time = setting.start_times_for([table.times[0] for table in tables])
    problem = Problem.of(
        field,
        tables,
        Conditions(None, own, steady, setting.doses, start_time, setting.held, shared),
        limits={n: (low, high) for n, low, high in ends if n in apart and n in field.unknowns},
        noise={name: Noise(None, s.proportional) for name, s in summary.sensors.items()},
    )
    problem.require_samples()
    hints = values_of(summary, field.unknowns, 0)
    problem = problem.retimed(summary.timing)._replace(hints=hints)
    track = problem.track
    simulated = likeliest_readings(problem.without(track.suspects()), random)
    found = []
    for table, recording, *arrays in zip(
        problem.tables,
        problem.recordings,
        *map(track.by_run, (track.observed, simulated)),
        strict=True,
    ):
        rows = ~np.isnan(recording.series[LISTED])
        found.append(Replayed(table.times, arrays[0][rows], arrays[1][rows]))
    return found


def findings_of(field: Dynamics, summary: EstimateSummary) -> Findings:
    names, setting = (*field.starts, *field.parameters), summary.setting
    values = np.array(list(values_of(summary, names, 0).values()))
    labels, chosen = dict.fromkeys(summary.unknowns), []
    for name in names:
        # A name that only stands for another has that one's errors.
        meant = setting.formulas.get(setting.label(name, 0, setting.formulas) or "", name)
        chosen.append(setting.label(meant.strip(), 0, labels) or "")
    first, shared = np.equal.outer(chosen, summary.unknowns), np.equal(chosen, names)
    errors = np.where(first, summary.standard_errors, 0.0).sum(axis=1)
    factor = first @ summary.factor
    # Only a parameter that all runs share carries its precision over to the next.
    lasting = shared & np.isin(names, field.parameters) & (errors < np.inf)
    carried = factor * lasting[:, None]
    return Findings(
        values=values,
        estimated=np.asarray(first.any(axis=1)),
        units=np.where(abs(values) > APART * errors, abs(values), 0.0),
        plausible=held_in_check(factor, abs(values), _WIDEST),
        covariance=carried @ carried.T + np.diag(np.where(lasting, 0.0, np.inf)),
        sensors=summary.sensors,
    )


def _named(field: Dynamics, summary: EstimateSummary) -> Dynamics:
    """With the names that the fit's options brought in among its parameters."""
    stems = map(stem, (*field.parameters, *summary.unknowns, *summary.known))
    return changed(
        field, parameters=tuple(n for n in dict.fromkeys(stems) if n not in field.starts)
    )
