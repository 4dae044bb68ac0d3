"""`identify`: from data and formulas to a `Fit`."""

from collections.abc import Sequence

import numpy as np

from jid.fitting.assemble import Run, check_options, runs_of
from jid.fitting.regression import Options
from jid.fitting.weak_fit import weak_fit
from jid.formula.expression import Functions
from jid.io.read import as_runs
from jid.models.fit import Fit
from jid.runtime.arrays import NumArray, is_traced, require_x64
from jid.solver.noise import NoiseOption
from jid.solver.recover import Method, check_method


def identify(
    data: object,
    formula: str | Sequence[str] | None = None,
    *,
    select: bool = False,
    noise: NoiseOption = None,
    inputs: Sequence[str] = (),
    functions: Functions | None = None,
    tolerance: float | None = None,
    test_functions: int | Sequence[int] | str | None = None,
    quadrature: str | None = None,
    test: str | None = None,
    method: Method = "qr",
    time: str | None = None,
    dt: float | None = None,
) -> Fit:
    """Fit each formula to measured data, and say whether the data determine its coefficients.

    Args:
        data: `Samples`, `NodalFields`, a DataFrame or a file's path, or a list of such runs.
        formula: `targets ~ terms`, or a list of formulas. By default, each variable's time
            derivative is fitted to quadratic polynomials.
        select: Keep only the terms that the data support. Bounds still allow for the others; if
            the data give no such bounds, the status is `selected`.
        noise: The measurement noise: a standard deviation, a share of the reading such as "2%", or
            a dict of those by name. For `Samples`, whatever has no stated size is estimated, as it
            is under "constant" and "proportional".
        inputs: Variables that were set, not measured.
        functions: Your own elementwise JAX functions, by the name that the formula calls them.
        tolerance: A relative residual that is no misfit, for data from a coarse solver.
        test_functions, quadrature: For `Samples` only, as in `assemble`.
        test: For `NodalFields` only: the field whose basis is tested against.
        method: "qr" or "svd", as in `recover`.
        time, dt: For files and DataFrames only, as in `read`.

    Returns:
        A `Fit`, with an `Equation` for each target. Print it for a report with advice.

    Example:
        >>> t = np.linspace(0, 5, 201)
        >>> data = jid.Samples({"t": t}, {"x": 2 / (1 + 19 * np.exp(-2 * t))})
        >>> fit = jid.identify(data, "dt(x) ~ x + x^2")
        >>> fit.certified, fit["dt(x)"].coefficients.round(4).tolist()
        (True, [2.0, -1.0])
    """
    require_x64()
    check_method(method)
    if select not in (True, False):
        raise TypeError(f"select is True or False, not {select!r}.")
    check_options(inputs, functions)
    formulas = _formulas(formula)
    runs = runs_of(as_runs(data, [*formulas, *inputs], time, dt), "identify")
    if is_traced(runs):
        raise TypeError("identify needs known values; under jit, use jid.assemble and jid.recover.")
    texts = formulas or [_default_formula(runs, inputs)]
    options: Options = {
        "noise": noise,
        "inputs": inputs,
        "functions": functions,
        "tolerance": tolerance,
        "test_functions": test_functions,
        "quadrature": quadrature,
        "test": test,
    }
    return weak_fit(runs, texts, options, select, method)


def _formulas(formula: str | Sequence[str] | None) -> list[str]:
    if formula is None:
        return []
    if isinstance(formula, str) or not isinstance(formula, Sequence):
        return [formula]
    if not formula:
        raise ValueError("identify needs at least one formula, such as 'dt(x) ~ x + y'.")
    return list(formula)


def _default_formula(runs: Sequence[Run], inputs: Sequence[str]) -> str:
    """Inputs and switches get no equation, and constants are left out. A field gets dx terms."""
    axes = getattr(runs[0], "axis_names", ())
    if "t" not in axes:
        raise ValueError(
            "These data have no time axis t, so give a formula, such as 'f ~ dx(u, 2)'."
        )
    shared = [name for name in runs[0].variables if all(name in run.variables for run in runs)]
    ranges = {name: np.array([_range(run.variables[name]) for run in runs]) for name in shared}
    varying = [name for name in shared if ranges[name].max() > ranges[name].min()]
    moving = [name for name in varying if np.ptp(ranges[name], axis=1).any() and name not in inputs]
    moving = [name for name in moving if not all(_is_switch(run.variables[name]) for run in runs)]
    if not moving:
        raise ValueError("No variable that all runs share changes with time: nothing to fit.")
    shapes = ["({v})", "({v}^2)", "({v}, 2)", "({v}, 3)", "({v}, 4)"]
    slopes = [
        f"d{axis}{s.format(v=v)}" for axis in axes if axis != "t" for v in moving for s in shapes
    ]
    terms = " + ".join([f"poly({', '.join(varying)}, degree=2)", *slopes])
    return f"{', '.join(f'dt({name})' for name in moving)} ~ {terms}"


def _range(values: NumArray) -> list[float]:
    return [np.fmin.reduce(np.asarray(values), None), np.fmax.reduce(np.asarray(values), None)]


def _is_switch(values: NumArray) -> bool:
    return bool(np.isin(np.nan_to_num(np.asarray(values)), [0, 1]).all())
