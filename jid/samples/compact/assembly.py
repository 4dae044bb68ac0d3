"""From known runs to a `LinearSystem`, by way of their channels and a `CompactForm`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import Array

from jid.formula.expression import UserFunctions
from jid.formula.formula import Formula
from jid.runtime.arrays import is_traced
from jid.runtime.devices import busy_pool, cores, one_blas_thread
from jid.samples.compact.channels import Run, batches, of_field, of_runs
from jid.samples.compact.compression import compressed
from jid.samples.compact.errors import uncertainty
from jid.samples.compact.form import CompactForm, residual_of
from jid.samples.compact.scales import moving_names
from jid.samples.grid.grid import Grid
from jid.samples.grid.integrator_signs import drift, trends
from jid.samples.line import MIN_SAMPLES
from jid.samples.switching import is_staircase
from jid.solver.system import LinearSystem, Readings, stack

Result = TypeVar("Result")

_BATCH_SAMPLES, _BATCH_ENTRIES = 1 << 16, 1 << 20
_MOST_ROWS = 1_024
_MOST_WORKERS = 4


class CompactRuns(Readings):
    """Runs that share their tests: any number along one axis, or one on several axes."""

    inputs: tuple[str, ...] = eqx.field(static=True)
    runs: tuple[Grid, ...]
    stated: tuple[dict[str, Array], ...]
    functions: UserFunctions
    formula: Formula = eqx.field(static=True)

    traceable = False

    @property
    def values(self) -> dict[str, Any]:
        each = [[run.variables[name] for run in self.runs] for name in self._names]
        pairs = zip(self._names, each, strict=True)
        return {name: np.concatenate(own) for name, own in pairs if all(v.ndim for v in own)}

    @property
    def noise(self) -> dict[str, Array]:
        return self.stated[0]

    def columns(self, values: Mapping[str, Array]) -> Any:
        return np.concatenate(self._with(values, {})._each(lambda form: form.raw + form.unbiasing))

    def system(self, values: Mapping[str, Array], noise: Mapping[str, Array]) -> LinearSystem:
        changed, formula = self._with(values, noise), self.formula
        longest = max(float(np.ptp(np.asarray(run.coordinates[0]))) for run in self.runs)
        systems, tested, rates = zip(*changed._each(lambda form: _part(form, longest)), strict=True)
        system = stack(systems)
        if len(formula.axes) == 1:
            G, errors = jax.device_get((system.G, system.uncertainty))
            wavenumber = max(np.median(rates) * longest / np.pi, 1.0)
            with np.errstate(all="ignore"):
                weights = np.nan_to_num(errors.weights)
                drifted = drift(
                    G, np.nan_to_num(np.vstack(tested)), weights, wavenumber, errors.level
                )
            system = eqx.tree_at(lambda s: s.uncertainty, system, replace(errors, drift=drifted))
        return system.with_readings([changed])

    def wavenumber(self) -> float:
        """How many half cycles the highest derivative goes through along the first axis."""
        return sum(self._each(lambda form: len(form.data.lines[0]) / form.scales[0].lag / np.pi))

    @property
    def _names(self) -> list[str]:
        return [name for name in self.runs[0].variable_names if name in self.formula.names]

    def _each(self, work: Callable[[CompactForm], Result]) -> list[Result]:
        """The work on each batch of samples, so that memory does not grow with the record."""
        names, functions = self._names, self.functions.by_name

        def on(batch: Sequence[Run] | None) -> Result | None:
            data = of_runs(batch) if batch else of_field(self.runs[0], names, self.stated[0])
            # What is not finite ends as the status `invalid`.
            with np.errstate(all="ignore"):
                return data and work(CompactForm(data, self.formula, functions, self.inputs))

        groups = [None] if len(self.formula.axes) > 1 else batches(self._series(), self._batch_size)
        workers = min(len(groups), cores(), _MOST_WORKERS)
        if workers == 1:
            with one_blas_thread():
                results = list(map(on, groups))
        else:
            with busy_pool(workers) as pool:
                results = list(pool.map(on, groups))
        if all(result is None for result in results):
            raise ValueError(
                f"Too few samples: nowhere do {', '.join(names)} have {MIN_SAMPLES} values in a "
                "row without a gap."
            )
        return [result for result in results if result is not None]

    @property
    def _batch_size(self) -> int:
        return min(_BATCH_SAMPLES, max(_BATCH_ENTRIES // len(self.formula.columns), 4_096))

    def _series(self) -> list[Run]:
        names, series = self._names, []
        for run, stated in zip(self.runs, self.stated, strict=True):
            times, variables = np.asarray(run.coordinates[0]), run.variables
            own = {name: np.asarray(variables[name]) for name in names}
            series.append(Run(times, own, jax.device_get(stated), times - times[0]))
        moving = moving_names(self.formula)
        stairs = {
            name
            for run in series
            for name, v in run.variables.items()
            if v.ndim and is_staircase(v)
        }
        if not stairs:
            return series
        # What is differentiated is a state. Anything else may be a slow sensor or controller.
        choices = {frozenset(stairs & moving), frozenset(stairs - (set(self.inputs) - moving))}
        readings = [
            [run.without_repeats(own) for run in series] for own in sorted(choices, key=len)
        ]
        residuals = list(map(self._residual, readings))
        return readings[np.argmin(residuals)] if min(residuals) < np.inf else series

    def _residual(self, series: Sequence[Run]) -> float:
        data = of_runs(batches(series, self._batch_size)[0])
        with np.errstate(all="ignore"):
            form = data and CompactForm(data, self.formula, self.functions.by_name, self.inputs)
            return residual_of(form.raw, self.formula) if form else np.inf

    def _with(self, values: Mapping[str, Array], noise: Mapping[str, Array]) -> "CompactRuns":
        if not values and not noise:
            return self
        if is_traced((values, noise)):
            raise TypeError(
                'Compact tests need known values: assemble with test_functions="sines".'
            )
        ends = np.cumsum([run.shape[0] for run in self.runs])[:-1]

        def of_run(arrays: Mapping[str, Array], run: int) -> dict[str, Any]:
            return {
                n: np.split(np.asarray(v), ends)[run] if v.ndim else v for n, v in arrays.items()
            }

        runs = [Grid(r.axes, r.variables | of_run(values, i)) for i, r in enumerate(self.runs)]
        stated = [own | of_run(noise, i) for i, own in enumerate(self.stated)]
        return CompactRuns(self.inputs, tuple(runs), tuple(stated), self.functions, self.formula)


def _part(form: CompactForm, longest: float) -> tuple[LinearSystem, np.ndarray, float]:
    """A batch's system, the tested shapes of a drift, and the data's rate along the first axis."""
    columns, errors = form.raw + form.unbiasing, uncertainty(form)
    tested = np.zeros((len(columns), 0))
    if len(form.formula.axes) == 1:
        tested = form.rule.tests[0][0] @ np.column_stack(trends(form.data.elapsed / longest))
    if len(columns) > max(_MOST_ROWS, 8 * columns.shape[1]) and np.isfinite(columns).all():
        columns, errors, tested = compressed(columns, errors, tested)
    return LinearSystem.of(form.formula, columns, errors, True), tested, form.rates[0]


def compact_runs(
    runs: Sequence[Grid],
    formula: Formula,
    functions: UserFunctions,
    stated: Sequence[dict[str, Array]],
    inputs: Sequence[str],
) -> list[CompactRuns]:
    apart = len(formula.axes) > 1
    groups = [slice(run, run + 1) for run in range(len(runs))] if apart else [slice(None)]
    return [
        CompactRuns(tuple(inputs), tuple(runs[group]), tuple(stated[group]), functions, formula)
        for group in groups
    ]
