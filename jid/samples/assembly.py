"""From runs to a `LinearSystem`. Known values run in NumPy, and traced ones as the same program."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.formula.expression import UserFunctions
from jid.formula.formula import Formula
from jid.runtime.arrays import changed, is_traced, mean_where, namespace
from jid.runtime.backend import if_any, on_device, on_host, stop_gradient
from jid.runtime.compiling import is_outermost
from jid.runtime.devices import busy_pool, cores, one_blas_thread
from jid.samples.channels import Run, batches, channels_of
from jid.samples.errors import uncertainty
from jid.samples.integrators import TRENDS, drift
from jid.samples.line import MIN_SAMPLES
from jid.samples.plan import Plan
from jid.samples.planning import lowest_sines, needs_splines, planned
from jid.samples.weak_form import WeakForm
from jid.solver.compression import rotated
from jid.solver.covariance import STRETCHES
from jid.solver.system import LinearSystem, Readings, joined

Result = TypeVar("Result")

_BATCH_SAMPLES, _BATCH_ENTRIES = 1 << 15, 1 << 20
_MOST_ROWS = 1_024
_MOST_WORKERS = 4
# Past these, splines are far cheaper than sines. With fewer samples, they are more accurate.
_MOST_SINE_SAMPLES, _MOST_SINE_RUNS, _LEAST_SINE_SAMPLES = 1 << 17, 4, 32
_SINES = Plan("sines", regular=True)


class Record(Readings):
    """Runs with the formula to test on them. Its arrays are leaves, so it can leave `jit`."""

    inputs: tuple[str, ...] = eqx.field(static=True)
    runs: tuple[Run, ...]
    functions: UserFunctions
    plan: Plan
    tolerance: Any
    formula: Formula = eqx.field(static=True)

    @property
    def values(self) -> dict[str, Any]:
        return _end_to_end([run.variables for run in self.runs])

    @property
    def noise(self) -> dict[str, Any]:
        return self.runs[0].stated | _end_to_end([run.stated for run in self.runs])

    @property
    def same_rows(self) -> bool:
        return self.plan.family == "sines" and self.plan.scales is not None

    def columns(self, values: Mapping[str, Array]) -> Any:
        if not self.same_rows:
            system = self.system(values, {})
            return jnp.column_stack([system.G, system.b])
        record = self._with(values, {})
        return (_traced_columns if record.traced else _sine_columns)(record)

    def system(self, values: Mapping[str, Array], noise: Mapping[str, Array]) -> LinearSystem:
        record = self._with(values, noise)
        if not record.traced:
            with jax.core.eval_context():
                system, plan = _known_system(on_host(record))
        else:
            fixed = stop_gradient(record)
            # Under `grad` alone the values are known, and so make their own choices.
            if record.plan.scales is None and not fixed.traced:
                record = changed(record, plan=fixed.planned())
            system, plan = _traced_system(record)
        # Other values keep the same sines, but noise calls for other splines.
        kept = plan if plan.family == "sines" else self.plan
        return on_device(system).with_readings([changed(record, plan=on_device(kept))])

    @property
    def traced(self) -> bool:
        # A function may close over a traced parameter, where no one can see it.
        return is_traced(self) or bool(self.functions.by_name and not is_outermost())

    def planned(self) -> Plan:
        """That of the first usable batch of known runs."""
        with jax.core.eval_context():
            record = on_host(self)
            plan = _on_forms(record, lambda form: form.plan, first=True)[0]
            regular = plan.regular and all(run.regular for run in record.runs)
        return changed(plan, regular=bool(regular), formula=self.formula)

    def rough_columns(self) -> np.ndarray:
        """[G | b] of known runs, without the cost of its error model."""
        return np.concatenate(_on_forms(on_host(self), _weighted_columns))

    def form(self, runs: Sequence[Run], plan: Plan) -> WeakForm:
        data = channels_of([run.without_repeats(plan.repeated) for run in runs], bool(plan.regular))
        return WeakForm(data, self.formula, self.functions.by_name, self.inputs, plan)

    def _with(self, values: Mapping[str, Array], noise: Mapping[str, Array]) -> "Record":
        ends = np.cumsum([0, *(run.shape[0] for run in self.runs)])

        def own(arrays: Mapping[str, Array], run: int) -> dict[str, Any]:
            return {n: v[ends[run] : ends[run + 1]] if v.ndim else v for n, v in arrays.items()}

        runs = (
            run._replace(
                variables=run.variables | own(values, k), stated=run.stated | own(noise, k)
            )
            for k, run in enumerate(self.runs)
        )
        return changed(self, runs=tuple(runs))

    @property
    def may_suit_sines(self) -> bool:
        shapes = [run.shape for run in self.runs]
        sized = all(_LEAST_SINE_SAMPLES <= shape[0] <= _MOST_SINE_SAMPLES for shape in shapes)
        few = len(shapes) <= _MOST_SINE_RUNS and len(shapes[0]) == 1
        return self.plan.family is None and sized and few

    def groups(self, plan: Plan, size: int | None = None) -> list[list[Run]]:
        """Series share their splines, in batches of about `size` samples. Other runs go alone."""
        if plan.family == "sines" or len(self.formula.axes) > 1:
            return [[run] for run in self.runs]
        return batches(self.runs, size) if size else [list(self.runs)]


def _end_to_end(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The arrays that every run has, joined along the first axis."""
    each = {name: [run.get(name, 0.0) for run in runs] for name in runs[0]}
    arrays = {name: parts for name, parts in each.items() if all(map(np.ndim, parts))}
    return {n: namespace(*p).concatenate(p) if p[1:] else p[0] for n, p in arrays.items()}


def _weighted_columns(form: WeakForm) -> np.ndarray:
    return form.weights[:, None] * (form.raw + form.unbiasing)


def _sine_columns(record: Record) -> Any:
    record = record if is_traced(record) else on_host(record)
    columns = [record.form(runs, record.plan).raw for runs in record.groups(record.plan)]
    return namespace(*columns).concatenate(columns)


_traced_columns = eqx.filter_jit(_sine_columns)


def _on_forms(
    record: Record, work: Callable[[WeakForm], Result], first: bool = False
) -> list[Result]:
    """The work on each batch of known runs, so that memory does not grow with the record."""
    plan = changed(record.plan, family=record.plan.family or "compact")

    def on(runs: Sequence[Run]) -> list[Result]:
        # As under `jit`, what is not finite ends as the status `invalid`.
        with np.errstate(all="ignore"):
            open_ = plan.scales is None
            form = planned(record.form, runs, plan) if open_ else record.form(runs, plan)
            usable = all(line.usable.any() for line in form.data.lines) and form.weights.any()
            return [work(form)] if usable else []

    if plan.regular and plan.formula and not all(run.regular for run in record.runs):
        raise ValueError(
            "This plan was made for a record with no missing value and no gap, but this one has "
            "some: make the plan from such a record."
        )
    size = min(_BATCH_SAMPLES, max(_BATCH_ENTRIES // len(record.formula.columns), 4_096))
    groups = record.groups(plan, size)
    workers = 1 if first else min(len(groups), cores(), _MOST_WORKERS)
    with one_blas_thread(), np.errstate(all="ignore"):
        if record.may_suit_sines and all(run.regular for run in record.runs):
            pairs = [lowest_sines(record.form([run], _SINES)) for run in record.runs]
            if all(suits and not needs_splines(form) for form, suits in pairs):
                return [work(form) for form, _ in pairs]
        if workers > 1:
            with busy_pool(workers) as pool:
                found = [result for results in pool.map(on, groups) for result in results]
        else:
            results = filter(None, map(on, groups))
            found = next(results, []) if first else [own for (own,) in results]
    if not found:
        raise ValueError(
            f"Too few samples: nowhere do {', '.join(record.runs[0].variables)} have "
            f"{MIN_SAMPLES} values in a row without a gap."
        )
    return found


def _known_system(record: Record) -> tuple[LinearSystem, Plan]:
    def part(form: WeakForm) -> tuple[LinearSystem, Any, Plan]:
        system, rate = _part(record, form)
        many = len(system.G) > max(_MOST_ROWS, 8 * len(record.formula.columns))
        smaller = many and form.plan.family == "compact" and np.isfinite(form.raw).all()
        # The covariance needs the order of the record's stretches; each keeps a few rows a column.
        share = form.data.shape[0] / sum(run.shape[0] for run in record.runs)
        room = _MOST_ROWS // (len(record.formula.columns) + TRENDS)
        stretches = max(round(min(STRETCHES, room) * min(share, 1)), 1)
        return rotated(system, stretches) if smaller else system, rate, form.plan

    systems, rates, plans = zip(*_on_forms(record, part), strict=True)
    with np.errstate(all="ignore"):
        return _finished(record, systems, rates, plans[0].family), _common(record, plans)


@eqx.filter_jit
def _traced_system(record: Record) -> tuple[LinearSystem, Plan]:
    plan = record.plan
    general = changed(plan, family=plan.family or "compact", regular=bool(plan.regular))

    def by(forms: Sequence[WeakForm], shrink: bool = False) -> LinearSystem:
        systems, rates = zip(*(_part(record, form) for form in forms), strict=True)
        return _finished(
            record, [*map(rotated, systems)] if shrink else systems, rates, forms[0].plan.family
        )

    def forms_of(plan: Plan) -> list[WeakForm]:
        return [record.form(runs, plan) for runs in record.groups(plan)]

    if plan.regular is not None or not (plan.family == "sines" or record.may_suit_sines):
        forms = forms_of(general)
        return by(forms), _common(record, [changed(f.plan, scales=f.scales) for f in forms])

    # Most records are regular, and then a batch shares its tests. The rest take a second branch,
    # whose rows are rotated into the shape of the first.
    suits = functools.reduce(operator.and_, (run.regular for run in record.runs))
    regular = changed(plan, family="sines", regular=True)
    forms = [record.form([_filled(run)], regular) for run in record.runs]
    if plan.family is None:
        suits = functools.reduce(operator.and_, (lowest_sines(f)[1] for f in forms), suits)
    first, rows = by(forms), 2 * len(record.formula.columns) + TRENDS
    first = _padded(first, max(len(first.G), rows * (plan.family is None)), len(first.terms))

    def mended() -> LinearSystem:
        second = by(forms_of(general), shrink=plan.family is None)
        second = _padded(second, len(first.G), len(first.uncertainty.jacobian))
        return jax.tree.map(functools.partial(jnp.where, suits), first, second)

    return if_any(~suits, mended, lambda: first), plan


def _part(record: Record, form: WeakForm) -> tuple[LinearSystem, Any]:
    """A batch's system, with the shapes of a drift in its place, and the data's rate."""
    xp, columns = form.xp, form.raw + form.unbiasing
    duration = (
        form.fixed.elapsed.max()
        if form.plan.family == "sines" and form.data.elapsed is not None
        else _longest(record)
    )
    errors = uncertainty(form, duration)
    allowed = {n: xp.maximum(getattr(errors, n), record.tolerance) for n in ("allowance", "bias")}
    system = LinearSystem.of(
        record.formula, columns, changed(errors, **allowed), form.weights.any()
    )
    return system, form.rates[0] * duration


def _finished(
    record: Record, systems: Sequence[LinearSystem], turns: Sequence[Any], family: str | None
) -> LinearSystem:
    """One system. Batches share a drift, but each run has its own under sines."""
    xp = namespace(systems[0].G)

    def drifting(system: LinearSystem, turns: Sequence[Any]) -> LinearSystem:
        G, errors = stop_gradient(system.G), system.uncertainty
        if errors.drift is None:
            return system
        wavenumber = xp.maximum(xp.stack(turns).mean() / np.pi, 1.0)
        found = drift(G, errors.drift, errors.weights, wavenumber, errors.level)
        return changed(system, uncertainty=changed(errors, drift=stop_gradient(found)))

    if family == "sines":
        system = joined([drifting(*pair) for pair in zip(systems, zip(turns), strict=True)])
    else:
        system = drifting(joined(systems), turns)
    sound = [(xp.diff(axis) > 0).all() for run in record.runs for axis in run.axes]
    if record.plan.regular and record.plan.formula:
        sound += [run.regular for run in record.runs]
    usable = xp.stack([own.valid for own in systems]).any()
    return changed(system, valid=xp.stack([usable, *sound]).all())


def _common(record: Record, plans: Sequence[Plan]) -> Plan:
    """The plan of a single batch, which will serve other values too."""
    return plans[0] if len(plans) == 1 else record.plan


def _longest(record: Record) -> Any:
    spans = [1.0 * run.axes[0][-1] - run.start for run in stop_gradient(record.runs)]
    return namespace(*spans).stack(spans).max()


def _filled(run: Run) -> Run:
    """Without NaN, which would reach a gradient even through a branch that is not taken."""
    return run._replace(
        variables={
            name: jnp.where(v == v, v, stop_gradient(mean_where(v, v == v))) if v.ndim else v
            for name, v in run.variables.items()
        }
    )


def _padded(system: LinearSystem, rows: int, probes: int) -> LinearSystem:
    """With rows of no weight, and at least this many in the Jacobian."""

    def pad(array: Any, size: int = rows, axis: int = 0) -> Any:
        widths = [(0, max(size - array.shape[axis], 0) * (k == axis)) for k in range(array.ndim)]
        return jnp.pad(array, widths)

    errors = system.uncertainty
    by_row = {
        n: jax.tree.map(pad, getattr(errors, n)) for n in ("weights", "bound", "deviation", "drift")
    }
    errors = changed(
        errors,
        draws=pad(errors.draws, axis=1),
        slow=jax.tree.map(lambda own: pad(own, axis=1), errors.slow),
        jacobian=pad(errors.jacobian, probes),
        **by_row,
    )
    return changed(system, G=pad(system.G), b=pad(system.b), uncertainty=errors)
