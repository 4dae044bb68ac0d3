"""The calls that take a user's data: as `Samples`, as a DataFrame, or as the path of a file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jid.fitting import identify as identification
from jid.fitting.assemble import Run
from jid.fitting.fit import Fit
from jid.fitting.refine import refine as refinement
from jid.formula.parsing import names_in
from jid.io.names import matching
from jid.runtime.arrays import require_x64
from jid.samples.samples import Samples


def read(
    source: Any,
    *,
    time: str | None = None,
    dt: float | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    sheet: str | None = None,
    axes: Sequence[str] | None = None,
) -> Samples:
    """A DataFrame, or a delimited text, Excel, `.npz` or `.mat` file. Its time axis is `t`.

    Args:
        time, dt: The time column, or the step between rows. By default a column's name tells.
        decimal, day_first, sheet, axes: Needed only where an error says the file is ambiguous.
    """
    # pandas takes a third of a second to import.
    import pandas as pd

    from jid.io import reading

    require_x64()
    clock = reading.Clock(time, dt, day_first)
    if isinstance(source, pd.DataFrame):
        return reading.from_frame(source, clock)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"read takes a path or a DataFrame, not {type(source).__name__}.")
    return reading.from_file(Path(source), clock, decimal, sheet, axes)


def as_runs(data: Any, texts: Sequence[Any], **clock: Any) -> list[Run]:
    """Whatever has to be read is `respelled` to suit the `texts`."""
    sources = data if isinstance(data, list | tuple) else [data]
    readable = [isinstance(each, str | os.PathLike) or hasattr(each, "iloc") for each in sources]
    if not any(readable) and any(value is not None for value in clock.values()):
        raise ValueError("time and dt are for files and DataFrames; Samples have their own axes.")
    pairs = list(zip(sources, readable, strict=True))
    tables = iter(respelled([read(each, **clock) for each, own in pairs if own], texts))
    runs = [next(tables) if own else each for each, own in pairs]
    if not runs or not all(isinstance(run, Run) for run in runs):
        raise TypeError(
            "Data must be jid.Samples(axes, variables), jid.NodalFields, a DataFrame or a file's "
            "path, or a list of them."
        )
    return runs


def respelled(runs: Sequence[Samples], texts: Sequence[Any]) -> list[Samples]:
    """Names follow the letter case of the formulas among the `texts`, then of the first run."""
    wanted = names_in(" ".join(text for text in texts if isinstance(text, str)))
    first = [_renamed(run, wanted) for run in runs[:1]]
    return first + [_renamed(run, first[0].variable_names) for run in runs[1:]]


def _renamed(run: Samples, wanted: Sequence[str]) -> Samples:
    """A file's only field also takes the only unknown name."""
    spare = [name for name in run.variable_names if name not in wanted]
    unknown = [name for name in wanted if name not in (*run.variable_names, *run.axis_names, "pi")]
    new = {matching(name, spare): name for name in unknown}
    fields = [name for name, values in run.variables.items() if values.ndim > 1]
    if len(fields) == len(unknown) == 1 and fields[0] in spare:
        new = {fields[0]: unknown[0]}
    return Samples(run.axes, {new.get(name, name): own for name, own in run.variables.items()})


def written(fit: Any) -> list[str]:
    """The targets and terms of a fit."""
    equations = fit.equations if isinstance(fit, Fit) else ()
    return [text for each in equations for text in (each.target, *each.terms)]


def identify(
    data: Any,
    formula: str | Sequence[str] | None = None,
    *,
    time: str | None = None,
    dt: float | None = None,
    **options: Any,
) -> Fit:
    """Fit each formula to one run or a list of runs, and say whether the data determine it.

    Args:
        data: `Samples`, `NodalFields`, or what `read` takes, with its `time` or `dt`.
        formula: By default, each variable's time derivative against quadratic polynomials.
        options: `select=True` keeps only the terms that the data support, and `method` is as in
            `recover`. The rest are those of `assemble`, such as `noise=` and `functions=`.
    """
    texts = [
        *(formula if isinstance(formula, list | tuple) else [formula]),
        *options.get("inputs", ()),
    ]
    runs = as_runs(data, texts, time=time, dt=dt)
    if formula is None:
        formula = default_formula(runs, options.get("inputs", ()))
    if options.get("select") and isinstance(runs[0], Samples) and "quadrature" not in options:
        # Only these are corrected for the bias that noise puts into powers, which would add terms.
        options["test_functions"] = options.get("test_functions") or "compact"
    return identification.identify(runs, formula, **options)


def refine(
    fit: Fit, data: Any, *, time: str | None = None, dt: float | None = None, **options: Any
) -> Fit:
    """The maximum-likelihood fit of the trajectory, with standard errors, starting from `fit`.

    If the search fails, this warns and returns the weak fit, whose `refined` is False.

    Args:
        data, time, dt: As in `identify`.
        options: `noise` as in `identify`; `functions` and `states` as for `Model`.
    """
    return refinement.refine(fit, as_runs(data, written(fit), time=time, dt=dt), **options)


def default_formula(runs: Sequence[Any], inputs: Sequence[str]) -> str:
    """Inputs get no equation, and what never changes is left out. A field also gets dx terms."""
    axes = getattr(runs[0], "axis_names", ())
    if "t" not in axes:
        raise ValueError(
            "These data have no time axis t, so give a formula, such as 'f ~ dx(u, 2)'."
        )
    shared = [name for name in runs[0].variables if all(name in run.variables for run in runs)]
    ranges = {name: np.array([_range(run.variables[name]) for run in runs]) for name in shared}
    varying = [name for name in shared if ranges[name].max() > ranges[name].min()]
    moving = [name for name in varying if np.ptp(ranges[name], axis=1).any() and name not in inputs]
    if not moving:
        raise ValueError("No variable that all runs share changes with time: nothing to fit.")
    shapes = ["({v})", "({v}^2)", "({v}, 2)", "({v}, 3)", "({v}, 4)"]
    slopes = [
        f"d{axis}{s.format(v=v)}" for axis in axes if axis != "t" for v in moving for s in shapes
    ]
    terms = " + ".join([f"poly({', '.join(varying)}, degree=2)", *slopes])
    return f"{', '.join(f'dt({name})' for name in moving)} ~ {terms}"


def _range(values: Any) -> list[float]:
    return [np.fmin.reduce(np.asarray(values), None), np.fmax.reduce(np.asarray(values), None)]
