"""The caller's runs, formula and options, checked and put together as a `Record`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jid.formula.expression import Functions, UserFunctions
from jid.formula.formula import parse
from jid.formula.parsing import Vocabulary
from jid.runtime.arrays import changed, is_traced, nonnegative, require_x64, whole_number
from jid.samples.assembly import Record
from jid.samples.channels import Run
from jid.samples.plan import Plan
from jid.samples.quadrature import QUADRATURES
from jid.samples.samples import Samples
from jid.samples.sines import MAX_COUNT
from jid.solver.sensors import sensors_among, stated_noise


def record_of(
    runs: Sequence[Samples],
    formula: str | Sequence[str],
    plan: Plan,
    functions: Functions | None = None,
    noise: Any = None,
    inputs: Sequence[str] = (),
    tolerance: Any = None,
) -> Record:
    require_x64()
    if any(axis.ndim != 1 for run in runs for axis in run.coordinates):
        raise ValueError("These Samples are a batch: call assemble under jax.vmap.")
    if len({run.axis_names for run in runs}) > 1:
        raise ValueError("All runs must have the same axes, in the same order.")
    layouts = dict.fromkeys(run.variable_names for run in runs)
    words = [Vocabulary(runs[0].axis_names, names, functions or ()) for names in layouts]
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
        return Run(
            run.coordinates,
            {name: variables[name] for name in names},
            {name: stated[name] for name in names if name in stated and variables[name].ndim},
            (times if is_traced(times) else np.asarray(times))[0].astype(float),
        )

    allowed = nonnegative(0.0 if tolerance is None else tolerance, "tolerance")
    own = UserFunctions(functions)
    return Record(tuple(inputs), tuple(map(checked, runs)), own, plan, allowed, parsed)


def requested(test_functions: Any, quadrature: str | None, axes: int) -> Plan:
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
