"""From runs and formulas to a `Fit` of their weak form, without any wild readings."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from jid.fitting.advice import advise
from jid.fitting.assemble import Run, jumps, sampled
from jid.fitting.explained import explains_all
from jid.fitting.pruning import pruned
from jid.fitting.regression import Options, Regression
from jid.formula.expression import shift_of
from jid.formula.parsing import Vocabulary
from jid.models.equation import Equation, with_factor
from jid.models.fit import Fit
from jid.models.text import listed
from jid.runtime.arrays import norm, ratio
from jid.samples.outliers import Outlier, tamed
from jid.samples.samples import Samples
from jid.samples.scales import moving_names
from jid.solver.certificate import Status
from jid.solver.covariance import Solved, joint_factor
from jid.solver.margins import EXPLAINED, SAFETY
from jid.solver.noise import is_stated
from jid.solver.recover import Method, recovered
from jid.solver.relations import relations
from jid.solver.system import LinearSystem


def weak_fit(
    runs: Sequence[Run],
    formulas: Sequence[str],
    options: Options,
    select: bool = False,
    method: Method = "qr",
) -> Fit:
    """Readings that look wild are left out if the equations then fit better.

    An input's single pulse looks wild too, so it is also tried with only the sensors' left out.
    """
    if select and isinstance(runs[0], Samples) and options["quadrature"] is None:
        # Only these are corrected for the bias that noise puts into powers, which would add terms.
        options = options | {"test_functions": options["test_functions"] or "compact"}
    fit, grids = _fit(runs, formulas, options, select, method), sampled(runs)
    sensors = [name for name in fit.variables if name not in options["inputs"]]
    cleaned, outliers = tamed(grids, fit.variables)
    versions = [(cleaned, outliers, 1.0)] if outliers else []
    if 0 < sum(each.variable in sensors for each in outliers) < len(outliers):
        versions.append((*tamed(grids, sensors), 1.0))
    poor = not fit.certified or max(each.residual for each in fit.equations) > EXPLAINED
    driven = len(fit.variables) > len(fit.equations)
    if poor and tamed(grids, (), sensors, driven)[1]:
        # A system may really rest, so these go only for a fit that is plainly better.
        versions.append((*tamed(grids, sensors, sensors, driven), SAFETY))
    if not versions:
        return fit
    fits = [(_misfit(fit, grids, sensors), fit)]
    for cleaned, outliers, price in versions:
        # Too few samples may be left.
        with contextlib.suppress(ValueError):
            other = _fit(cleaned, formulas, options, select, method, outliers)
            if explains_all(fit, grids, other, cleaned, options["functions"] or {}):
                continue
            if other.certified and fit.status == Status.MISFIT:
                price = 1.0
            fits.append((_misfit(other, cleaned, sensors) + np.log(price), other))
    return min(fits, key=lambda pair: pair[0])[1]


def _misfit(fit: Fit, runs: Sequence[Samples], sensors: Sequence[str]) -> float:
    """The logarithm of the residual, in units that wild readings do not inflate."""
    spreads = [np.nanstd(run.variables[name]) for run in runs for name in sensors]
    residual = np.mean([equation.residual for equation in fit.equations])
    logs = np.log(np.maximum([residual, *spreads], np.finfo(float).tiny))
    return float(np.nan_to_num(logs[0] + logs[1:].sum() / max(len(spreads), 1), nan=np.inf))


def _fit(
    runs: Sequence[Run],
    formulas: Sequence[str],
    options: Options,
    select: bool,
    method: Method,
    outliers: Sequence[Outlier] = (),
) -> Fit:
    regressions = Regression.together(runs, formulas, options)
    for regression in regressions:
        _require_rows(regression.system)
    choices = [choice for each in regressions for choice in pruned(each)] if select else []
    regressions = [choice.regression for choice in choices] or regressions
    fitted = [_equations(regression, method) for regression in regressions]
    for choice, group in zip(choices, fitted, strict=False):
        group[:] = map(choice.certified, group)
    notes = [note for choice in choices for note in choice.notes]

    def advisor() -> list[str]:
        pairs = zip(regressions, fitted, strict=True)
        cuts = [text for regression in regressions for text in _jump_notes(regression)]
        lags = [text for regression in regressions for text in _lag_notes(regression)]
        return list(
            dict.fromkeys([*(t for pair in pairs for t in advise(*pair)), *notes, *cuts, *lags])
        )

    solved = [
        Solved(
            regression.system, np.column_stack([e.coefficients for e in group]), group[0].relations
        )
        for regression, group in zip(regressions, fitted, strict=True)
    ]
    for place, choice in enumerate(choices):
        solved[place] = solved[place]._replace(omitted=choice.omitted)
    factor = joint_factor(solved, is_stated(options["noise"]))
    equations = [equation for group in fitted for equation in group]
    equations, timing = with_factor(equations, factor), _input_timing(regressions)
    return Fit(equations, advisor, options["functions"], timing=timing, outliers=outliers)


def _input_timing(regressions: Sequence[Regression]) -> int | None:
    """What the inputs do between samples, as in `cubics`, if the data chose that."""
    states = {name for each in regressions for name in moving_names(each.parsed)}
    plans = [each.plan for each in regressions]
    lags = [
        t.lag for plan in plans for t in plan.timings if shift_of(t.name).variable not in states
    ]
    if lags:
        return int(np.clip(np.round(-2 * np.median(lags)), -1, 1))
    return 0 if any(plan.midway for plan in plans) else None


def _equations(regression: Regression, method: Method) -> list[Equation]:
    """One `Equation` for each target."""
    system, parsed = regression.system, regression.parsed
    variables = tuple(sorted(parsed.names - set(parsed.axes)))
    functions = tuple(regression.options["functions"] or ())
    words = Vocabulary(parsed.axes, variables, functions, bool(parsed.shifts))
    recovery = recovered(system, method)
    certificate, terms = recovery.certificate, len(system.terms)
    statuses = [Status(int(status)) for status in np.ravel(certificate.status)]
    # The answer to a homogeneous equation is a relation too, but no deficiency.
    deficient = certificate.rank < system.full_rank and Status.INVALID not in statuses
    found = relations(system) if deficient else np.zeros((0, terms))
    G, b = system.weighted()
    return [
        Equation(
            target=target,
            terms=system.terms,
            expressions=(parsed.columns[terms + index], *parsed.columns[:terms]),
            vocabulary=words,
            coefficients=np.reshape(recovery.coefficients, (terms, -1))[:, index],
            error_bounds=np.reshape(certificate.error_bounds, (terms, -1))[:, index],
            rank=int(certificate.rank),
            status=statuses[index],
            relations=found,
            residual=float(np.ravel(certificate.residual)[index]),
            factor=np.full((terms, 1), np.nan),
            scales=np.asarray(ratio(norm(b[:, index]), norm(G))),
        )
        for index, target in enumerate(system.targets)
    ]


def _jump_notes(regression: Regression) -> Iterator[str]:
    runs, options, axis = regression.runs, regression.options, regression.parsed.axes[0]
    found = jumps(runs, regression.formula, options["functions"], options["inputs"])
    for name in dict.fromkeys(name for in_run in found for name in in_run):
        places = [
            f"{time:.10g} in run {number}" if len(runs) > 1 else f"{time:.10g}"
            for number, in_run in enumerate(found, 1)
            for time in in_run.get(name, ())
        ]
        yield (
            f"Check that {name} is meant to jump, or to turn abruptly, near {axis} = "
            f"{listed(places)}. The equation was fitted between these times, and not across them."
        )


def _lag_notes(regression: Regression) -> Iterator[str]:
    for timing in regression.plan.timings:
        if shift_of(timing.name).variable not in regression.plan.switched and not timing.held:
            yield (
                f"Check the timing of {timing.name}: it fits best if it is {abs(timing.lag):.1f} "
                f"of a step {'late' if timing.lag > 0 else 'early'}, and the fit allows for that."
            )


def _require_rows(system: LinearSystem) -> None:
    rows, terms = system.G.shape
    if rows < system.full_rank:
        raise ValueError(
            f"Too few samples or test functions: they give {rows} equations for {terms} terms."
        )
