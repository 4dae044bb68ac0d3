"""Assembly of known values, in NumPy: batch by batch on all cores, each with its own choices."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
import numpy as np

from jid.runtime.arrays import changed
from jid.runtime.backend import on_host
from jid.runtime.devices import busy_pool, cores, one_blas_thread
from jid.runtime.messages import few
from jid.samples.channels import Run
from jid.samples.disturbance import with_disturbance
from jid.samples.families import PointTests
from jid.samples.hindsight import Leftovers, accumulated, quieter, stray, without_harmonics
from jid.samples.integrators import TRENDS
from jid.samples.jumps import differentiated, jump_times
from jid.samples.line import MIN_SAMPLES
from jid.samples.missing import missing_term
from jid.samples.plan import Even, Plan
from jid.samples.planning import lowest_sines, needs_splines, planned
from jid.samples.pointwise import proportional_errors
from jid.samples.quadrature import QUADRATURES
from jid.samples.record import Part, Record
from jid.samples.stamps import even_clock
from jid.samples.weak_form import SampleForm
from jid.solver.compression import rotated
from jid.solver.margins import STRETCHES
from jid.solver.system import LinearSystem

Result = TypeVar("Result")

_BATCH_SAMPLES, _BATCH_ENTRIES = 1 << 15, 1 << 20
_MOST_ROWS = 1_024
_MOST_WORKERS = 4


def known_system(record: Record) -> tuple[LinearSystem, list[Plan]]:
    """Second comes the plan of each batch."""
    record, columns = on_host(record), len(record.formula.columns)
    samples = sum(run.shape[0] for run in record.runs)

    def part(form: SampleForm) -> tuple[Part, Plan]:
        form, (system, radians) = _in_hindsight(record, form)
        many = len(system.G) > max(_MOST_ROWS, 8 * columns) and form.plan.family == "compact"
        if many and np.isfinite(form.raw).all():
            # The covariance needs the order of the record's stretches; each keeps a few rows.
            stretches = min(STRETCHES, _MOST_ROWS // (columns + TRENDS))
            system = rotated(system, max(round(stretches * form.data.shape[0] / samples), 1))
        return (system, radians), form.plan

    parts, plans = zip(*_on_forms(record, part), strict=True)
    with np.errstate(all="ignore"):
        return record.whole(parts, plans[0].family), list(plans)


def _in_hindsight(record: Record, form: SampleForm) -> tuple[SampleForm, Part]:
    """With the noise as the residual shows it. Under a plan it stays as traced code has it."""
    system, radians = record.part(form)
    errors = system.uncertainty
    if record.plan.scales or form.formula.homogeneous or form.formula.blocks:
        return form, (system, radians)
    if isinstance(form.tests[0], PointTests) and not form.plan.stated:
        errors = changed(errors, draws=with_disturbance(system))
    if not (left := Leftovers.of(form, system)):
        return form, (changed(system, uncertainty=errors), radians)
    if form.formula.orders[0]:
        calm = without_harmonics(form, left)
        if quiet := quieter(calm or form, left, errors.draws) or calm:
            form, (system, radians) = quiet, record.part(quiet)
            # Where the signal is roughest it is integrated worst, so those rows still count less.
            errors = changed(system.uncertainty, weights=errors.weights)
    noise = left.left_by(errors.draws)
    readings = () if errors.alternatives is None else errors.alternatives
    errors = changed(errors, alternatives=np.stack([*readings, missing_term(form, left, noise)]))
    if form.formula.orders[0]:
        walks, slow = accumulated(form, left, noise), stray(form, left, noise, errors)
        errors = changed(errors, accumulated=walks, stray=slow)
    elif not form.plan.stated:
        loud = proportional_errors(form.formula, form.rule, form.data.values, len(errors.draws))
        errors = changed(errors, biases=loud if errors.biases is None else loud + errors.biases)
    return form, (changed(system, uncertainty=errors), radians)


def known_plan(record: Record) -> Plan:
    """That of the first batch that can be used."""
    record = on_host(record)
    ((plan, lines), *_) = _on_forms(record, lambda form: (form.plan, form.data.lines), first=True)
    complete = bool(record.regular) and not plan.repeated
    regular = bool(plan.regular and complete)
    plan = changed(plan, complete=complete, regular=regular, formula=record.formula)
    usual = plan.width is None or plan.width == QUADRATURES[plan.quadrature].width
    if plan.scales and plan.regular and usual and len(lines) == 1 and lines[0].even:
        numbers = plan.scales[0].stride, plan.scales[0].sweep
        stride, sweep = (None if number is None else float(number) for number in numbers)
        plan = changed(plan, even=Even(stride, sweep))
    return plan


def known_jumps(record: Record) -> list[dict[str, np.ndarray]]:
    """For each run, the times at which each variable makes a jump that no integral crosses."""
    record = on_host(record)

    def found(run: Run, jumping: Iterable[tuple[str, int]]) -> dict[str, np.ndarray]:
        arrays = {
            name: values.astype(float) for name, values in run.variables.items() if values.ndim
        }
        with np.errstate(all="ignore"):
            times = run.axes[0].astype(float)
            orders = {name: order for name, order in jumping if name in arrays}
            each = {n: np.asarray(jump_times(times, None, arrays[n], k)) for n, k in orders.items()}
        return {
            name: middles[middles == middles]
            for name, middles in each.items()
            if (middles == middles).any()
        }

    orders = dict.fromkeys(record.formula.names, 1) | differentiated(record.formula)
    if not any(found(run, orders.items()) for run in record.runs):
        return [{} for _ in record.runs]
    plans = _on_forms(record, lambda form: form.plan)
    jumping = sorted({pair for plan in plans for pair in plan.jumping})
    return [found(run.under(plans[0]), jumping) for run in record.runs]


def known_columns(record: Record) -> np.ndarray:
    """[G | b], without the cost of its error model."""
    each = _on_forms(on_host(record), lambda f: f.weights[:, None] * (f.raw + f.unbiasing))
    return np.concatenate(each)


def _on_forms(
    record: Record, work: Callable[[SampleForm], Result], first: bool = False
) -> list[Result]:
    """The work on each batch, so that memory does not grow with the record."""
    plan = changed(record.plan, family=record.plan.family or "compact")
    if not plan.scales and not record.formula.discrete:
        stamped, axes = [run[:2] for run in record.runs], range(len(record.formula.axes))
        plan = changed(plan, clocks=tuple(even_clock(stamped, axis) for axis in axes))
    if plan.complete and not record.regular:
        raise ValueError(
            "This plan was made for a record with no missing value and no gap, but this one has "
            "some: make the plan from such a record."
        )

    def on(runs: Sequence[Run]) -> list[Result]:
        # As under `jit`, what is not finite ends as the status `invalid`.
        with np.errstate(all="ignore"):
            form = record.form(runs, plan) if plan.scales else planned(record.form, runs, plan)
            usable = all(line.usable.any() for line in form.data.lines) and form.weights.any()
            return [work(form)] if usable else []

    size = min(_BATCH_SAMPLES, max(_BATCH_ENTRIES // len(record.formula.columns), 4_096))
    if shifts := [abs(shift.by) for shift in record.formula.shifts.values()]:
        # A batch loses as many samples as the shifts span.
        step = min(np.median(np.diff(run.axes[0])) for run in record.runs)
        size = max(size, int(min(16 * max(shifts) / step, 1e12)))
    groups = record.groups(plan, size)
    with jax.core.eval_context(), one_blas_thread(), np.errstate(all="ignore"):
        if record.may_suit_sines and record.regular:
            sines = changed(plan, family="sines", regular=True)
            forms = [record.form([run], sines) for run in record.runs]
            if all(lowest_sines(form) and not needs_splines(form) for form in forms):
                return list(map(work, forms))
        if first or len(groups) == 1:
            found = next(filter(None, map(on, groups)), [])
        else:
            with busy_pool(min(len(groups), cores(), _MOST_WORKERS)) as pool:
                found = [result for results in pool.map(on, groups) for result in results]
    if not found and len(record.runs[0].shape) > 1:
        raise ValueError(
            "Too few samples: no test function fits between the field's gaps and the holes that "
            "are too large to fill. It needs a clear patch about 20 samples wide along each axis."
        )
    if not found:
        under = " under these shifts" if shifts else ""
        raise ValueError(
            f"Too few samples: nowhere do {few(list(record.runs[0].variables))} have "
            f"{MIN_SAMPLES} values in a row without a gap{under}."
        )
    return found
