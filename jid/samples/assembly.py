"""From the caller's runs, formula and options to a `LinearSystem`, known or traced."""

import math
from collections.abc import Mapping, Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.formula.expression import Functions, UserFunctions, shift_of
from jid.formula.formula import Formula, parse
from jid.formula.parsing import Vocabulary
from jid.runtime.arrays import (
    NumArray,
    changed,
    is_traced,
    nonnegative,
    require_x64,
    whole_number,
)
from jid.runtime.backend import on_device, on_host, stop_gradient
from jid.samples.channels import Run, rounding_of
from jid.samples.known import known_plan, known_system
from jid.samples.line import line_of
from jid.samples.plan import Plan
from jid.samples.quadrature import QUADRATURES
from jid.samples.record import Record
from jid.samples.samples import Samples
from jid.samples.sines import MAX_COUNT
from jid.samples.traced import traced_columns, traced_system
from jid.solver.noise import NoiseOption, sensors_among, stated_noise
from jid.solver.system import LinearSystem, Readings


def system_of(record: Record) -> LinearSystem:
    planned, fixed = record, stop_gradient(record)
    if record.traced and not fixed.traced and not record.plan.scales:
        # Under `grad` alone the values are known, and so make their own choices.
        planned = changed(record, plan=known_plan(fixed))
    system, plans = traced_system(_timed(planned)) if record.traced else known_system(planned)
    # Other values keep the same sines, but noise calls for other splines.
    if len(plans) == 1 and plans[0].family == "sines":
        record = changed(record, plan=on_device(changed(plans[0], even=record.plan.even)))
    return on_device(system).with_readings([SampleReadings(record.inputs, record)])


def _timed(record: Record) -> Record:
    """Times that are known need no branch for whether they are even."""
    axes, even = [run.axes[0] for run in record.runs], record.plan.even
    if even is None or is_traced(axes):
        return record
    surely = all(line_of(x.astype(float), eps=rounding_of([x])).even for x in on_host(axes))
    plan = changed(record.plan, even=even._replace(surely=True) if surely else None)
    return changed(record, plan=plan)


class SampleReadings(Readings):
    """The values of several runs are laid end to end."""

    inputs: tuple[str, ...] = eqx.field(static=True)
    record: Record

    @property
    def values(self) -> dict[str, Array]:
        return _end_to_end([run.variables for run in self.record.runs])

    @property
    def noise(self) -> dict[str, Array]:
        levels = {n: jnp.asarray(level) for n, level in self.record.runs[0].stated.items()}
        return levels | _end_to_end([run.stated for run in self.record.runs])

    @property
    def same_rows(self) -> bool:
        return self.record.plan.family == "sines" and self.record.plan.scales is not None

    def columns(self, values: Mapping[str, Array]) -> Array:
        if self.same_rows:
            return traced_columns(_timed(self._with(values, {})))
        system = self.system(values, {})
        return jnp.column_stack([system.G, system.b])

    def system(self, values: Mapping[str, Array], noise: Mapping[str, Array]) -> LinearSystem:
        return system_of(self._with(values, noise))

    def _with(self, values: Mapping[str, Array], noise: Mapping[str, Array]) -> Record:
        ends = np.cumsum([0, *(run.shape[0] for run in self.record.runs)])

        def of_run(arrays: Mapping[str, Array], run: int) -> dict[str, NumArray]:
            arrays = arrays if is_traced(arrays) else on_host(arrays)
            return {n: v[ends[run] : ends[run + 1]] if v.ndim else v for n, v in arrays.items()}

        runs = (
            run._replace(
                variables=run.variables | of_run(values, k), stated=run.stated | of_run(noise, k)
            )
            for k, run in enumerate(self.record.runs)
        )
        return changed(self.record, runs=tuple(runs))


def _end_to_end(runs: Sequence[Mapping[str, NumArray]]) -> dict[str, Array]:
    """The arrays that every run has, joined along the first axis."""
    names = [name for name in runs[0] if all(name in run and run[name].ndim for run in runs)]
    parts = {name: [jnp.asarray(run[name]) for run in runs] for name in names}
    return {name: jnp.concatenate(p) if len(p) > 1 else p[0] for name, p in parts.items()}


def record_of(
    runs: Sequence[Samples],
    formula: str | Sequence[str],
    plan: Plan,
    functions: Functions | None = None,
    noise: NoiseOption = None,
    inputs: Sequence[str] = (),
    tolerance: float | None = None,
) -> Record:
    require_x64()
    if any(axis.ndim != 1 for run in runs for axis in run.coordinates):
        raise ValueError("These Samples are a batch: call assemble under jax.vmap.")
    if len({run.axis_names for run in runs}) > 1:
        raise ValueError("All runs must have the same axes, in the same order.")
    layouts = dict.fromkeys(run.variable_names for run in runs)
    axes = runs[0].axis_names
    words = [Vocabulary(axes, names, functions or (), len(axes) == 1) for names in layouts]
    parsed, *_ = (parse(formula, vocabulary) for vocabulary in words)
    if plan.formula is not None and plan.formula.columns != parsed.columns:
        raise ValueError("This plan was made for another formula.")
    # Variables that the formula does not name must not steer the tests.
    names = [name for name in runs[0].variable_names if name in parsed.names]

    def checked(run: Samples) -> Run:
        sensors = sensors_among(run.variable_names, inputs, run.variable_names)
        variables, times = run.variables, run.coordinates[0]
        stated = stated_noise(noise, variables, sensors)
        for name, samples, count in zip(run.axis_names, run.shape, plan.counts or (), strict=False):
            if count > samples - 2:
                raise ValueError(
                    f"Too few samples: {count} test functions need {count + 2} along {name!r}, "
                    f"which has {samples}."
                )
        if parsed.discrete and not is_traced(times):
            _require_whole_steps(parsed, np.asarray(times))
        return Run(
            run.coordinates,
            {name: variables[name] for name in names},
            {name: stated[name] for name in names if name in stated and variables[name].ndim},
            (times if is_traced(times) else np.asarray(times))[0].astype(float),
        )

    allowed = nonnegative(0.0 if tolerance is None else tolerance, "tolerance")
    wrapped = UserFunctions(functions)
    kept = tuple(map(checked, runs))
    plan = changed(plan, stated=tuple(kept[0].stated))
    return Record(kept, wrapped, plan, allowed, parsed, tuple(inputs))


def _require_whole_steps(formula: Formula, times: np.ndarray) -> None:
    """Between two samples, any law in discrete time would be read off the interpolant."""
    shifts, step = list(map(shift_of, formula.spelled)), np.median(np.diff(times))
    longest = max(a.by - b.by for a in shifts for b in shifts if a.variable == b.variable)
    if 0 < longest < step / 2:
        raise ValueError(
            f"The samples are {step:g} apart in time, so a shift of {longest:g} does not reach the "
            "next. Shift by that much, or count the rows of a table with dt=1. Dates are read as "
            "seconds."
        )


def requested(
    test_functions: int | Sequence[int] | str | None, quadrature: str | None, axes: int
) -> Plan:
    """A plan with only what these options decide."""
    if quadrature is not None and quadrature not in QUADRATURES:
        raise ValueError(f"quadrature must be one of {', '.join(QUADRATURES)}, not {quadrature!r}.")
    plan = Plan(quadrature=quadrature or "high-order")
    if test_functions is None:
        return plan if plan.quadrature == "high-order" else changed(plan, family="sines")
    if isinstance(test_functions, str):
        if test_functions not in ("sines", "compact"):
            raise ValueError(
                f'test_functions must be "sines", "compact" or a number, not {test_functions!r}.'
            )
        return changed(plan, family="sines") if test_functions == "sines" else Plan("compact")
    counts = test_functions if isinstance(test_functions, list | tuple) else [test_functions] * axes
    if len(counts) != axes:
        raise ValueError(f"test_functions needs one count, or {axes}: one per axis.")
    counts = tuple(whole_number(count, "test_functions", 1, MAX_COUNT) for count in counts)
    whole_number(math.prod(counts), "The product of test_functions", 1, 100_000)
    return changed(plan, family="sines", counts=counts)
