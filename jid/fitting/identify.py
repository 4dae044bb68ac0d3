"""`identify`: from data and formulas to a `Fit`."""

import math
from collections.abc import Sequence

import numpy as np

from jid.fitting.assemble import Run, check_options, runs_of, sampled
from jid.fitting.discovery.discover import discover
from jid.fitting.discovery.roles import likely_inputs
from jid.fitting.regression import Options
from jid.fitting.weak_fit import weak_fit
from jid.formula.expression import Functions
from jid.io.read import as_runs
from jid.models.fit import Fit
from jid.runtime.arrays import NumArray, is_traced, require_x64
from jid.samples.samples import Samples
from jid.solver.noise import NoiseOption
from jid.solver.recover import Method, check_method

# Residuals of polynomials: one that leaves nothing to search for, and one that shows a law.
_EXACT, _LAWFUL = 1e-3, 0.2
# A clock is off its line by less than this share of one step.
_ROUNDED = 0.1
_MOST_TERMS, _MOST_OUTPUTS = 300, 8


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
        formula: `targets ~ terms`, or a list of formulas. Without one, jid searches for the
            simplest that predicts held-out samples nearly best; a field gets quadratic polynomials
            and derivatives in space.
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
    options: Options = {
        "noise": noise,
        "inputs": inputs,
        "functions": functions,
        "tolerance": tolerance,
        "test_functions": test_functions,
        "quadrature": quadrature,
        "test": test,
    }
    if formulas:
        return weak_fit(runs, formulas, options, select, method)
    outputs, varying = _outputs(runs, inputs)
    series = [run for run in sampled(runs) if run.axis_names == ("t",)]
    if len(series) < len(runs):
        return weak_fit(runs, [_polynomials(runs, outputs, varying, 2)], options, select, method)
    return _without_formula(series, outputs, varying, options, select, method)


def _without_formula(
    runs: Sequence[Samples],
    outputs: list[str],
    varying: list[str],
    options: Options,
    select: bool,
    method: Method,
) -> Fit:
    """Polynomials of first order if they are certified and nearly exact, and else a search."""

    def fitted(degree: int) -> Fit:
        formula = _polynomials(runs, outputs, varying, degree)
        return weak_fit(runs, [formula], options, select, method)

    def first_order() -> list[Fit]:
        """Quadratics and then cubics, as far as there are samples and they could help."""
        fits: list[Fit] = []
        for degree in (2, 3):
            if math.comb(len(varying) + degree, degree) > _MOST_TERMS:
                break
            try:
                fits.append(fitted(degree))
            except ValueError as error:
                if not str(error).startswith("Too few samples"):
                    raise
                break
            if _is_exact(fits[-1]) or (fits[-1].certified and options["inputs"]):
                break
        return fits

    fits, named = first_order(), options["inputs"]
    if not named and not any(map(_is_exact, fits)):
        pairs = (pair for fit in fits for pair in zip(outputs, fit.equations, strict=True))
        lawful = {name for name, equation in pairs if equation.residual < _LAWFUL}
        if found := likely_inputs(runs, outputs, lawful):
            outputs, options = [n for n in outputs if n not in found], options | {"inputs": found}
            fits = first_order()
    inputs = [name for name in varying if name not in outputs]
    notes = [
        f"{name} behaves like an input, so it has no equation. Name the inputs if that is wrong."
        for name in inputs
        if name not in named and any(np.ptp(_range(run.variables[name])) for run in runs)
    ]
    if fits and _is_exact(fits[-1]):
        return _with_notes(fits[-1], notes)
    if len(outputs) > _MOST_OUTPUTS:
        notes.append(
            f"The search for a formula takes {_MOST_OUTPUTS} outputs at most, so none was made."
        )
        return _with_notes(fits[0] if fits else fitted(1), notes)
    return discover(runs, outputs, options | {"inputs": inputs}, method, notes)


def _with_notes(fit: Fit, notes: Sequence[str]) -> Fit:
    return Fit(
        fit.equations, lambda: [*notes, *fit.advice], timing=fit.timing, outliers=fit.outliers
    )


def _is_exact(fit: Fit) -> bool:
    return fit.certified and all(e.residual < _EXACT for e in fit.equations)


def _formulas(formula: str | Sequence[str] | None) -> list[str]:
    if formula is None:
        return []
    if isinstance(formula, str) or not isinstance(formula, Sequence):
        return [formula]
    if not formula:
        raise ValueError("identify needs at least one formula, such as 'dt(x) ~ x + y'.")
    return list(formula)


def _outputs(runs: Sequence[Run], inputs: Sequence[str]) -> tuple[list[str], list[str]]:
    """The variables that get an equation, which inputs and switches do not; and all that vary.

    A row counter or a second clock is neither, unless there is nothing else to fit.
    """
    if "t" not in getattr(runs[0], "axis_names", ()):
        raise ValueError(
            "These data have no time axis t, so give a formula, such as 'f ~ dx(u, 2)'."
        )
    shared = [name for name in runs[0].variables if all(name in run.variables for run in runs)]
    ranges = {name: np.array([_range(run.variables[name]) for run in runs]) for name in shared}
    varying = [name for name in shared if ranges[name].max() > ranges[name].min()]
    clocks = [n for n in varying if n not in inputs and all(_is_clock(run, n) for run in runs)]
    if set(varying) - {*clocks, *inputs}:
        varying = [name for name in varying if name not in clocks]
    moving = [name for name in varying if np.ptp(ranges[name], axis=1).any() and name not in inputs]
    moving = [name for name in moving if not all(_is_switch(run.variables[name]) for run in runs)]
    if not moving:
        raise ValueError("No variable that all runs share changes with time: nothing to fit.")
    return moving, varying


def _polynomials(runs: Sequence[Run], moving: list[str], varying: list[str], degree: int) -> str:
    """A field gets derivatives in space too."""
    axes = getattr(runs[0], "axis_names", ())
    shapes = ["({v})", "({v}^2)", "({v}, 2)", "({v}, 3)", "({v}, 4)"]
    slopes = [
        f"d{axis}{s.format(v=v)}" for axis in axes if axis != "t" for v in moving for s in shapes
    ]
    terms = " + ".join([f"poly({', '.join(varying)}, degree={degree})", *slopes])
    return f"{', '.join(f'dt({name})' for name in moving)} ~ {terms}"


def _range(values: NumArray) -> list[float]:
    return [np.fmin.reduce(np.asarray(values), None), np.fmax.reduce(np.asarray(values), None)]


def _is_clock(run: Run, name: str) -> bool:
    """Whether a series rises in a straight line by a round number for each row, or unit of time.

    The speed of a falling body is such a line too, but its slope is seldom round.
    """
    values = np.asarray(run.variables[name], float)
    if not isinstance(run, Samples) or values.ndim != 1 or not values[-1] > values[0]:
        return False
    for axis in (np.asarray(run.coordinates[0], float), np.arange(len(values))):
        slope = float(f"{(values[-1] - values[0]) / np.ptp(axis):.1g}")
        if np.ptp(values - slope * axis) < _ROUNDED * np.ptp(values) / len(values):
            return True
    return False


def _is_switch(values: NumArray) -> bool:
    return bool(np.isin(np.nan_to_num(np.asarray(values)), [0, 1]).all())
