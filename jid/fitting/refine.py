"""`refine`: from a weak-form fit of an ODE to the maximum-likelihood fit, with standard errors."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jid.fitting.assemble import assemble
from jid.fitting.output_error import by_output_error
from jid.formula.dynamics import Dynamics
from jid.formula.expression import Functions, Number
from jid.io.read import as_runs
from jid.models.equation import Equation, with_factor
from jid.models.fit import Fit
from jid.models.model import Model
from jid.models.replay import between_jumps
from jid.models.summary import EstimateSummary
from jid.runtime.linalg import least_squares
from jid.samples.outliers import tamed
from jid.samples.samples import Samples
from jid.shooting.conditions import Conditions
from jid.shooting.likelihood import FAILURES, NotConverged
from jid.shooting.optimum import Optimum
from jid.shooting.problem import Problem
from jid.shooting.resistance import resistant_fit
from jid.shooting.rivals import on_host
from jid.shooting.smoothed import from_samples
from jid.shooting.spectrum import WINDOW
from jid.shooting.track import Recording, change_time, track_of, with_smoothed_states
from jid.solver.certificate import Status
from jid.solver.margins import ALIKE
from jid.solver.noise import NoiseOption, noise_by_name
from jid.solver.nonlinear import Refinement
from jid.solver.recover import recover
from jid.solver.system import LinearSystem

# More starts than this are left to the samples, so that the time does not grow with their square.
_MOST_STARTS = 32
# The equations are linear in their coefficients. Given samples enough, the fit is taken to be so
# too, over this many times their scales, and needs no profiles.
_LINEAR = 1e4


def refine(
    fit: Fit,
    data: object,
    *,
    time: str | None = None,
    dt: float | None = None,
    noise: NoiseOption = None,
    functions: Functions | None = None,
    states: Sequence[str] | None = None,
) -> Fit:
    """Fit an ODE's trajectory itself to the samples: maximum likelihood, with standard errors.

    This is `estimate` on the fit's equations, started from its coefficients. It runs on the host,
    so it refuses to run under `jit`, `vmap` or `grad`. A law in discrete time, or an equation with
    delays, is fitted to the error of its free run, and its noise is always estimated.

    Args:
        fit: From `identify`. It gives the terms, and the coefficients to start from.
        data, time, dt: As in `identify`.
        noise: As in `identify`. What is not stated is estimated, for each variable and forcing.
        functions, states: As for `Model`. All other variables are forcings.

    Returns:
        A `Fit` whose `refined` is True. If the search fails, it warns and returns the weak fit.

    Example:
        >>> t = np.linspace(0.0, 3.0, 200)
        >>> x = np.exp(-2 * t) + 1e-3 * np.random.default_rng(0).normal(size=200)
        >>> data = jid.Samples({"t": t}, {"x": x})
        >>> fit = jid.refine(jid.identify(data, "dt(x) ~ x"), data)
        >>> fit.refined, fit["dt(x)"].coefficients.round(2).tolist()
        (True, [-2.0])
    """
    with on_host("refine"):
        if not isinstance(fit, Fit):
            raise TypeError("refine starts from the result of jid.identify.")
        field = Model(fit, functions, states).field
        if Number(0.0) in field.targets:
            raise ValueError("To refine '0 ~ …', make one of its terms the target.")
        runs = as_runs(data, fit.variables, time, dt)
        thawed, stuck = tamed(runs, (), field.sensors, bool(field.inputs))
        runs, stuck = (thawed, stuck) if {*stuck} <= {*fit.outliers} else (runs, [])
        if field.shifted:
            return by_output_error(fit, field, runs, stuck)
        pieces = between_jumps(runs, fit.equations, field)
        problem = _problem(fit, field, runs, [piece for run in pieces for piece in run], noise)
        try:
            optimum = resistant_fit(problem, from_samples)
            # A jump that was cut out may be an input's doing, which the trajectory then never sees.
            if field.inputs and len(problem.recordings) > len(runs):
                optimum = optimum._replace(ruling=optimum.ruling.without_bounds())
            numbers = [number for number, run in enumerate(pieces) for _ in run]
            outliers = (each._replace(run=numbers[each.run]) for each in optimum.outliers)
            return _refined(fit, optimum._replace(outliers=(*outliers, *stuck)))
        except FAILURES as failure:
            note = f"The refinement did not converge ({failure}), so this is still the weak fit."
    warnings.warn(note, RuntimeWarning, stacklevel=2)
    return Fit(
        fit.equations,
        lambda: [note, *fit.advice],
        field.functions,
        timing=fit.timing,
        outliers=fit.outliers,
    )


def _problem(
    fit: Fit, field: Dynamics, runs: Sequence[Samples], pieces: list[Recording], noise: NoiseOption
) -> Problem:
    """Each stretch between long gaps and jumps is a run, which starts on the smoothed samples."""
    if any(len(piece.stretches) > 1 for piece in pieces):
        longest = change_time(track_of([Recording.of(run, field) for run in runs], field))
        pieces = [piece.bridged(longest) for piece in pieces]
    anchored = sum(len(piece.stretches) for piece in pieces) * len(field.states) <= _MOST_STARTS
    stated = noise_by_name(noise, runs[0].variables, field.sensors)
    used = {name: stated[name] for name in (*field.sensors, *field.inputs) if name in stated}
    if any(
        x.shared in runs[0].variables
        or (x.size is None and x.law not in ("", "normal", "lognormal"))
        for x in used.values()
    ):
        raise ValueError("refine cannot fit the names in a noise, nor read a column: use estimate.")
    problem = Problem.of(field, pieces, Conditions(), noise=used, anchored=anchored)
    problem.require_samples()
    track = with_smoothed_states(problem.track, pieces, field)
    guess = [_start(equation, runs, field) for equation in fit.equations]
    scales = [equation.scales for equation in fit.equations]
    if anchored:
        guess += list(track.guess[track.firsts].T)
        scales.append(abs(track.guess).max(axis=0).repeat(len(track.lengths)))
    units = np.concatenate(scales)
    units = np.where((units > 0) & (units < np.inf), units, 1.0)
    if len(track.times) >= WINDOW:
        units *= _LINEAR
    unknowns = problem.unknowns._replace(units=units)
    return problem._replace(track=track, guess=np.concatenate(guess), unknowns=unknowns)


def _start(weak: Equation, runs: Sequence[Samples], field: Dynamics) -> np.ndarray:
    """A fit that is short of rank has zeros, perhaps for a mass. Least squares has none."""
    if weak.rank == len(weak.terms):
        return weak.coefficients
    runs, _ = tamed(runs, field.sensors)
    system = assemble(runs, weak.formula, functions=field.functions, test_functions="compact")
    G, b = map(np.asarray, system.weighted())
    return np.asarray(least_squares(G, b[:, 0]))


def _refined(fit: Fit, optimum: Optimum) -> Fit:
    """With the trajectory's certificate where that stands, and else with the weak fit's."""
    summary, field = EstimateSummary.of(optimum), optimum.problem.field
    if np.isinf(summary.standard_errors).any():
        raise NotConverged("the trajectory does not determine every coefficient")
    earlier = np.concatenate([each.coefficients for each in fit.equations])
    count, residual = len(earlier), optimum.linearised.residual
    both = Refinement(
        summary.point[:count] - earlier,
        np.concatenate([each.error_bounds for each in fit.equations]),
        optimum.ruling.linear_bounds[:count],
    )
    # A term that was pruned may be real, and the trajectory's bounds do not allow for it.
    pruned = any(each.pruned for each in fit.equations)
    stands = summary.status == Status.CERTIFIED and not pruned
    ends, equations = np.cumsum([len(each.terms) for each in fit.equations]), []
    for weak, end in zip(fit.equations, ends, strict=True):
        places = slice(end - len(weak.terms), end)
        if stands and _independent(weak, optimum):
            status, bounds = both.own(places, optimum.ruling, residual)
            weak = replace(weak, rank=len(weak.terms), relations=weak.relations[:0])
        else:
            status, bounds = both.inherited(places, weak.status, residual.too_loud)
        values = summary.point[places]
        equations.append(
            replace(weak, coefficients=values, error_bounds=bounds, status=status, refined=True)
        )
    # What a residual points to matters only if the fit is a misfit after all.
    misfit = any(each.status == Status.MISFIT for each in equations)
    notes = list(summary.notes if misfit else optimum.notes)
    if both.refuted:
        notes.append("The trajectory fits best outside the weak fit's bounds, so do not use those.")
    elif not stands and not pruned and not misfit:
        notes.append(
            "The trajectory has no certificate of its own, so the bounds rest on the weak fit. "
            "The standard errors allow for correlated noise and for a disturbance."
        )
    settled = all(each.status == Status.CERTIFIED for each in equations)
    return Fit(
        with_factor(equations, summary.factor[: ends[-1]]),
        lambda: notes if settled else [*notes, *fit.advice],
        field.functions,
        summary.sensors,
        summary.timing,
        summary.outliers,
    )


def _independent(weak: Equation, optimum: Optimum) -> bool:
    """Whether the terms stand clear of each other along the fitted trajectory.

    A likelihood cannot say: on a limit cycle it fits a transient to the noise, and is sure of it.
    The trajectory's error is one sample's noise for each unknown, all within the tests' band.
    """
    if weak.rank == len(weak.terms):
        return True
    best, track, field = optimum.best, optimum.best.track, optimum.problem.field
    readings = np.where(np.isnan(track.observed), np.nan, best.states @ field.measured)
    table = np.column_stack([track.times, readings, track.forcings[..., 0]])
    names = [*field.sensors, *field.forcings]
    fitted = [
        Samples({field.axis: run[:, 0]}, dict(zip(names, run.T[1:], strict=True)))
        for run in track.by_run(table)
    ]

    def system(noise: NoiseOption) -> LinearSystem:
        return assemble(
            fitted, weak.formula, functions=field.functions, noise=noise, test_functions="compact"
        )

    misses = np.sqrt(np.nanmean((optimum.problem.track.observed - readings) ** 2, axis=0))
    errors = ALIKE * np.sqrt(best.fitted_count / len(system(None).G)) * misses
    rank = recover(system(dict(zip(field.sensors, errors, strict=True)))).certificate.rank
    return bool(rank == len(weak.terms))
