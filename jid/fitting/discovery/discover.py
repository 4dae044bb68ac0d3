"""From series in time to the `Fit` of the simplest formula that predicts them nearly best."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jid.fitting.assemble import jumps
from jid.fitting.discovery.candidate import HIGHEST_DEGREE, Factor, Term
from jid.fitting.discovery.excerpt import Excerpt
from jid.fitting.discovery.exploration import STAGES, Exploration
from jid.fitting.discovery.free_run import FreeRun
from jid.fitting.discovery.judging import Finalist, Prices, is_noise, judged
from jid.fitting.discovery.roles import tied_inputs
from jid.fitting.discovery.static import static_formulas
from jid.fitting.regression import Options, Regression
from jid.fitting.weak_fit import weak_fit
from jid.models.equation import Equation, with_factor
from jid.models.fit import Fit
from jid.models.ranking import USELESS, Contender, Ranking
from jid.models.text import listed
from jid.runtime.devices import one_blas_thread
from jid.runtime.progress import progress_bar
from jid.runtime.serial import serially
from jid.samples.frozen import frozen
from jid.samples.line import MIN_SAMPLES
from jid.samples.outliers import tamed
from jid.samples.samples import Samples
from jid.samples.switching import is_rounded, is_switched
from jid.shooting.track import Recording
from jid.solver.certificate import Status
from jid.solver.jackknife import free_run_factor
from jid.solver.pruned import pruned_certificate
from jid.solver.recover import Method, recovered

# The steps of a free run in the search, and in the last fit.
_SEARCH_STEPS, _FINAL_STEPS = 3_000, 100_000
_RUNNERS_UP, _MOST_SCORED = 3, 30_000
# A run that is only out of step, as under chaos, has an error of 2 at most.
_ASTRAY = 3.0
# The weak form's coefficients stay if their loss is within this many prices of the refined ones'.
_WEAK_ALLOWANCE = 2.0


def discover(
    runs: Sequence[Samples],
    outputs: Sequence[str],
    options: Options,
    method: Method,
    notes: Sequence[str],
) -> Fit:
    """The `notes` go first in its advice."""
    inputs = list(options["inputs"])
    freezing = [name for name in outputs if not (inputs and _meets_a_limit(runs, name))]
    cleaned, outliers = tamed(runs, outputs, freezing, bool(inputs))
    recordings = _recordings(cleaned, outputs, inputs)
    notes = [*notes, *_on_tied_inputs(recordings, inputs)]
    with (
        serially(),
        one_blas_thread(),
        np.errstate(all="ignore"),
        progress_bar("Searching for a formula", STAGES + 2, None) as advance,
    ):
        excerpt = Excerpt(recordings, outputs, inputs, _SEARCH_STEPS)
        lagged = Excerpt(recordings, outputs, inputs, _SEARCH_STEPS, True) if excerpt.even else None
        exploration = Exploration(excerpt, lagged)
        exploration.run(advance)
        horizon, prices = exploration.horizon, exploration.prices
        contenders = judged(exploration.ranked(), prices)
        advance(1)
        static = static_formulas(recordings, contenders[0].run, prices)
        if static and contenders[0].error < USELESS:
            return _static_fit(weak_fit(runs, static, options, True, method), notes)
        fit_weakly = functools.partial(weak_fit, cleaned, options=options, method=method)
        weak, contenders = _first_that_fits(contenders, recordings, horizon, fit_weakly)
        run = contenders[0].run
        if _does_as_well(weak, run, prices):
            equations, outliers = list(weak.equations), [*outliers, *weak.outliers]
        else:
            equations = _refined(weak.equations, run)
        equations = _with_switching(equations, run, recordings)
        noise_alone, diverges = is_noise(run), _diverges(equations, run, cleaned)
        advance(1)
    useless = not contenders[0].error < USELESS
    equations = [_selected(each, noise_alone, useless) for each in equations]
    if noise_alone and not inputs and max(run.candidate.orders) == 1 and not run.candidate.discrete:
        equations = _with_bounds(equations, run, cleaned, options)
    shown = [Contender(tuple(_formulas(each.run)), each.error) for each in contenders]
    ranking = Ranking(
        tuple(shown[: 1 + _RUNNERS_UP]), len(exploration.found), horizon, tuple(inputs), diverges
    )
    for text in ranking.warnings:
        warnings.warn(text, RuntimeWarning, stacklevel=4)
    advice = [*notes, *_advice(equations, weak, ranking, noise_alone)]
    timing = run.candidate.timing
    return Fit(equations, lambda: advice, timing=timing, outliers=outliers, ranking=ranking)


def _meets_a_limit(runs: Sequence[Samples], name: str) -> bool:
    """An input may drive an output to a real one, as a tank overflows. The law should know that."""
    series = (np.atleast_1d(run.variables[name]) for run in runs)
    return any(np.isin(x[frozen(x, True)], [np.nanmin(x), np.nanmax(x)]).any() for x in series)


def _recordings(
    runs: Sequence[Samples], outputs: Sequence[str], inputs: Sequence[str]
) -> list[Recording]:
    """Between gaps and, if there is no input to explain them, between the outputs' jumps."""
    moments: list[dict[str, np.ndarray]] = [{} for _ in runs]
    if not inputs:
        moments = jumps(runs, f"{', '.join(f'dt({name})' for name in outputs)} ~ 1", None)
    found = []
    for run, by_name in zip(runs, moments, strict=True):
        times = np.asarray(run.axes["t"], float)
        arrays = {name: np.asarray(run.variables[name], float) for name in (*outputs, *inputs)}
        series = {name: np.broadcast_to(array, times.shape) for name, array in arrays.items()}
        whole = Recording(times, series, [])
        pieces = whole.cut_at(np.unique(np.concatenate([[], *by_name.values()]))) or [whole]
        repeated = [name for name in outputs if not is_rounded(series[name])]
        found += [each for piece in pieces if (each := piece.between_gaps(repeated)).stretches]
    if not found:
        raise ValueError(f"Too few samples: nowhere do the variables have {MIN_SAMPLES} in a row.")
    return found


def _on_tied_inputs(recordings: Sequence[Recording], inputs: Sequence[str]) -> list[str]:
    if not (tied := tied_inputs(recordings, inputs)):
        return []
    return [
        f"The inputs {listed(tied)} move together, so this record cannot tell their effects "
        "apart. The model holds only while they do. Vary each on its own."
    ]


def _first_that_fits(
    contenders: list[Finalist],
    recordings: Sequence[Recording],
    horizon: float,
    fit_weakly: Callable[[list[str]], Fit],
) -> tuple[Fit, list[Finalist]]:
    """Its weak fit, and the contenders from it on. A short record may have too few integrals."""
    first, *others = contenders
    run = _on_whole_record(first.run, recordings, horizon)
    try:
        return fit_weakly(_formulas(run)), [first._replace(run=run), *others]
    except ValueError:
        if not others:
            raise
    return _first_that_fits(others, recordings, horizon, fit_weakly)


def _static_fit(fit: Fit, notes: Sequence[str]) -> Fit:
    equations = [_selected(each, noise_alone=False, useless=False) for each in fit.equations]
    note = "No law with a memory predicts better, so any lag is too short for these samples."
    return Fit(equations, lambda: [*notes, note], outliers=fit.outliers)


def _formulas(run: FreeRun) -> list[str]:
    return run.candidate.formulas(run.excerpt.names, run.excerpt.sampling)


def _on_whole_record(run: FreeRun, recordings: Sequence[Recording], horizon: float) -> FreeRun:
    old = run.excerpt
    if len(old.sampled) < 0.9 * sum(len(each.times) for each in recordings):
        whole = Excerpt(recordings, old.outputs, old.inputs, _FINAL_STEPS, old.discrete)
        run = FreeRun.of(whole, run.candidate, run.values, whole.cuts(horizon))
        run = run.restarted(run.cuts)
        if any(run.candidate.delays):
            # Long steps blur a short lag, and the delay makes up for that.
            run = Exploration.retimed(run)
    # A sign turns over within a substep, which biases friction unless those are short.
    friction = any(factor.shape.kind == "sign" for factor in run.candidate.factors)
    return run.finer(8 if friction and len(run.excerpt.times) < _SEARCH_STEPS else 2).descended(8)


def _does_as_well(weak: Fit, run: FreeRun, prices: Prices) -> bool:
    if any(each.rank < len(each.terms) for each in weak.equations):
        return False
    unrefined = replace(run, values=_coefficients(weak)).descended(3, starts_only=True)
    return unrefined.loss <= run.loss + _WEAK_ALLOWANCE * prices.linear


def _coefficients(fit: Fit) -> np.ndarray:
    return np.concatenate([each.coefficients for each in fit.equations])


def _diverges(equations: Sequence[Equation], run: FreeRun, runs: Sequence[Samples]) -> bool:
    """By `score` itself, whose starts may differ from the search's, unless that takes long."""
    fit = Fit(equations, timing=run.candidate.timing)
    if sum(each.shape[0] for each in runs) <= _MOST_SCORED:
        # Too few samples may be left between the jumps that the formula cuts out.
        with contextlib.suppress(ValueError):
            return not max(fit.score(runs).values()) < _ASTRAY
    whole = replace(run, values=_coefficients(fit)).restarted(run.excerpt.cuts(np.inf)).finer(4)
    return not whole.variances.max() < _ASTRAY**2


def _refined(equations: Sequence[Equation], run: FreeRun) -> list[Equation]:
    columns, _ = run.linearised()
    parts = np.split(run.values, np.cumsum([len(each.terms) for each in equations])[:-1])
    refined = [
        replace(
            each, coefficients=values, rank=len(values), relations=each.relations[:0], refined=True
        )
        for each, values in zip(equations, parts, strict=True)
    ]
    return with_factor(refined, free_run_factor(columns, np.sqrt(run.variances)))


def _with_switching(
    equations: Sequence[Equation], run: FreeRun, recordings: Sequence[Recording]
) -> list[Equation]:
    """The errors count that an input with derivatives may switch half a step early or late.

    With y = z + Du, the law A(s)y = N(s)u is A(s)z = (N − AD)u. A switch that is late by τ leaves D
    as it is at the samples, and takes τs(N − AD) from N, which they cannot show.
    """
    candidate, excerpt = run.candidate, run.excerpt
    values = dict(
        zip(candidate.terms, np.concatenate([e.coefficients for e in equations]), strict=True)
    )

    def linear(output: int, level: int, variable: int) -> float:
        return float(values.get(Term(output, (Factor(level, variable),)), 0.0))

    factor = np.vstack([each.factor for each in equations])
    for variable in sorted(candidate.differentiated - set(range(len(equations)))):
        name = excerpt.names[variable]
        if not any(is_switched(each.series[name], declared=True) for each in recordings):
            continue
        through = [linear(j, order, variable) for j, order in enumerate(candidate.orders)]
        moves = np.zeros(len(values))
        for place, (output, factors) in enumerate(values):
            if factors and factors[0].variable == variable and (level := factors[0].level):
                states = sum(linear(output, level - 1, j) * D for j, D in enumerate(through))
                moves[place] = linear(output, level - 1, variable) + states
        factor = np.column_stack([factor, moves * excerpt.sampling / 2])
    return with_factor(equations, factor)


def _selected(equation: Equation, noise_alone: bool, useless: bool) -> Equation:
    """Whatever was dropped may be real, so there are no bounds."""
    misfit = useless or (equation.status == Status.MISFIT and not noise_alone)
    status, bounds = Status.MISFIT if misfit else Status.SELECTED, np.inf + equation.scales
    return replace(equation, status=status, error_bounds=bounds, pruned=True)


def _with_bounds(
    equations: list[Equation], run: FreeRun, runs: Sequence[Samples], options: Options
) -> list[Equation]:
    """As with `select`, where the terms were chosen from polynomials that can be certified."""
    targets = ", ".join(each.target for each in equations)
    formula = f"{targets} ~ poly({', '.join(run.excerpt.outputs)}, degree={HIGHEST_DEGREE})"
    try:
        system = Regression.of(runs, formula, options).system
    except ValueError:
        return equations
    whole, found = recovered(system), []
    for target, each in enumerate(equations):
        if set(each.terms) <= set(system.terms) and whole.certificate.certified[target]:
            kept = [system.terms.index(term) for term in each.terms]
            fit = each.coefficients, Status.CERTIFIED, each.residual
            status, bounds = pruned_certificate(whole, target, kept, *fit)
            each = replace(each, status=status, error_bounds=bounds)
        found.append(each)
    return found


def _advice(
    equations: Sequence[Equation], weak: Fit, ranking: Ranking, noise_alone: bool
) -> list[str]:
    if ranking.warnings:
        return [
            "Name every variable that was set as an input, and check that none is missing. If you "
            "know the kind of law, give a formula, or a mechanism with hidden states."
        ]
    if not noise_alone:
        return [
            "What the run leaves is more than white noise, so something is unmeasured or beyond "
            "these terms. Check the model on another record, with score or --validate, and trust "
            "it only for inputs like these."
        ]
    if weak.status == Status.NOT_IDENTIFIABLE:
        return [
            "The run leaves only noise, and gives the standard errors. The samples are too noisy "
            "for bounds on these terms, so fitting them again gives not_identifiable."
        ]
    if any(each.status == Status.SELECTED for each in equations):
        return [
            "The run leaves only noise. If you know these terms to be all, fit them for bounds."
        ]
    return []
