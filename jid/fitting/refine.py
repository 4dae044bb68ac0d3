"""`refine`: from a weak-form fit of an ODE to the maximum-likelihood fit, with standard errors."""

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jid.fitting.assemble import Run, assemble, runs_of
from jid.formula.dynamics import Dynamics
from jid.formula.expression import Functions, Number
from jid.io.read import as_runs
from jid.models.equation import with_factor
from jid.models.fit import Equation, Fit
from jid.models.replay import between_jumps, check
from jid.runtime.arrays import EPS, require_x64
from jid.runtime.compiling import is_outermost
from jid.runtime.devices import one_blas_thread
from jid.runtime.linalg import least_squares
from jid.runtime.serial import serially
from jid.shooting.blending import DECISIVE, allowed_share
from jid.shooting.likelihood import MultipleShooting, Noise, NotConverged
from jid.shooting.sources import Sources
from jid.shooting.spectrum import independent
from jid.shooting.track import Track, track_of
from jid.shooting.unknowns import Unknowns
from jid.solver.certificate import Status
from jid.solver.noise import stated_noise
from jid.solver.recover import Recovery, recover

# The error of a trajectory is a χ with few degrees of freedom, which seldom exceeds this.
_TRAJECTORY_MARGIN = 1.5
# The least noise that is assumed, against a variable's spread: at first, and in the end.
_FIRST_NOISE, _LEAST_NOISE = 1e-3, 1e-11
# The information loses its weakest direction to rounding at about this condition number.
_SINGULAR = 1e6


@serially()
def refine(
    fit: Fit,
    data: Any,
    *,
    time: str | None = None,
    dt: float | None = None,
    noise: Any = None,
    functions: Functions | None = None,
    states: Sequence[str] | None = None,
) -> Fit:
    """Fit an ODE's trajectory itself to the samples: maximum likelihood, with standard errors.

    The search runs on the host, so it refuses to run under `jit`, `vmap` or `grad`.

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
    require_x64()
    if not is_outermost():
        raise TypeError("refine searches on the host, so call it outside jit, vmap and grad.")
    if not isinstance(fit, Fit):
        raise TypeError("refine starts from the result of jid.identify.")
    if any(each.status == Status.INVALID for each in fit.equations):
        raise ValueError("An invalid fit has no coefficients to refine.")
    runs = runs_of(as_runs(data, fit.variables, time, dt), "refine")
    if any(each.vocabulary.shifts for each in fit.equations):
        raise ValueError("refine needs an ODE, but this fit has shifts in time.")
    dynamics = Dynamics(
        [_start(each, runs, functions) for each in fit.equations], functions, states
    )
    check(dynamics, runs, None)
    runs = [piece for own in between_jumps(fit, dynamics, runs) for piece in own]
    if Number(0.0) in dynamics.targets:
        raise ValueError("To refine '0 ~ …', make one of its terms the target.")
    governed = [name for name, _ in dynamics.orders]
    stated = stated_noise(noise, dict.fromkeys(runs[0].variables, np.zeros(())), governed)
    try:
        with np.errstate(all="ignore"), one_blas_thread():
            search, moves = _likeliest(runs, dynamics, {n: float(v) for n, v in stated.items()})
            sources = Sources(search, 1 / _SINGULAR)
            if len(sources.tied):
                raise NotConverged("the trajectory does not determine every coefficient")
            factor, found = sources.covariance_factor(), recover(sources.system())
        _require_agreement(fit, found)
    except (NotConverged, np.linalg.LinAlgError) as failure:
        note = f"The refinement did not converge ({failure}), so this is still the weak fit."
        warnings.warn(note, RuntimeWarning, stacklevel=3)
        return Fit(fit.equations, lambda: [note, *fit.advice])

    # A missing term also leaves a correlated residual, and may hide far more than it shows. A term
    # that was pruned may be real, and the trajectory's bounds do not allow for it.
    trusted = bool(np.isfinite(moves).all()) and sources.white
    sure = trusted and found.certificate.certified and not any(e.pruned for e in fit.equations)
    ends = np.cumsum([len(each.terms) for each in fit.equations])[:-1]
    values, own_bounds = (
        np.split(np.asarray(a), ends)
        for a in (sources.point, found.certificate.error_bounds + moves)
    )
    equations = []
    for weak, value, bounds in zip(fit.equations, values, own_bounds, strict=True):
        moved = weak.error_bounds + np.abs(value - weak.coefficients)
        equation = replace(weak, coefficients=value, error_bounds=moved, refined=True)
        if sure and _independent(weak, type(runs[0]), search, functions):
            equation = replace(
                equation,
                error_bounds=np.minimum(moved, bounds),
                status=Status(int(found.certificate.status)),
                rank=len(value),
                relations=weak.relations[:0],
            )
        equations.append(equation)
    notes = [
        "The trajectory's residuals are too few or too unlike white noise, or an input may switch "
        "between samples. The standard errors allow for correlated noise and for a disturbance, "
        "and the bounds rest on the weak fit."
    ] * (not trusted)
    settled = all(each.status == Status.CERTIFIED for each in equations)
    return Fit(with_factor(equations, factor), lambda: notes if settled else [*notes, *fit.advice])


def _likeliest(
    runs: Sequence[Run], dynamics: Dynamics, stated: dict[str, float]
) -> tuple[MultipleShooting, np.ndarray]:
    """The fit under the best timing of the forcings, and how far another might move it."""
    first = _fitted(track_of(runs, dynamics), dynamics, stated)
    if not dynamics.forcings:
        return first, np.zeros(len(first.point))
    fits, holds = {}, {hold: track_of(runs, dynamics, hold).forcings for hold in (0, 1, -1)}
    for hold, forcings in holds.items():
        with contextlib.suppress(NotConverged, np.linalg.LinAlgError):
            usual = np.array_equal(forcings, first.track.forcings, equal_nan=True)
            fits[hold] = first if usual else first.under(forcings)
    every = [first, *fits.values()]
    counts = independent(min(every, key=lambda fit: fit.noise.prod()).residuals)

    def deviance(fit: MultipleShooting) -> float:
        return float(counts @ np.log(np.nanmean(fit.residuals**2, axis=0)))

    best = min(every, key=lambda fit: deviance(fit) - DECISIVE**2 * (fit is first))
    moves = np.max([allowed_share(best, fit) * abs(fit.point - best.point) for fit in every], 0)
    # Switches that fall between samples each have a time of their own, which is not fitted.
    between = 0 in fits and fits[0] is not first and allowed_share(best, fits[0]) > 1 / 2
    return best, moves + (np.inf if between else 0.0)


def _fitted(track: Track, dynamics: Dynamics, stated: dict[str, float]) -> MultipleShooting:
    """The unknowns are the coefficients, and a sensor of its own noise reads each variable."""
    smooth = track.guess[:, np.cumsum([0, *(order for _, order in dynamics.orders)])[:-1]]
    sizes = np.abs(smooth).max(axis=0)
    spreads = np.maximum(smooth.std(axis=0), 1e-6 * sizes)
    spreads = np.where(spreads > 0, spreads, 1.0)
    rough = np.sqrt(np.nanmean((track.observed - smooth) ** 2, axis=0))
    assumed = Noise(
        spreads,
        np.maximum(rough, _FIRST_NOISE * spreads),
        np.maximum(_LEAST_NOISE * spreads, 16e3 * EPS * sizes),
        np.array([stated.get(name, 0.0) for name in dynamics.sensors]),
        np.array([stated.get(name, 0.0) for name in dynamics.forcings]),
        np.arange(len(spreads)),
    )
    point = np.concatenate(dynamics.coefficients)
    unknowns = Unknowns.coefficients(track.runs.max() + 1, len(dynamics.states), len(point))
    return MultipleShooting(track, dynamics, unknowns, point, assumed).run()


def _require_agreement(fit: Fit, found: Recovery) -> None:
    values, bounds = (
        np.concatenate([getattr(e, name) for e in fit.equations])
        for name in ("coefficients", "error_bounds")
    )
    if np.any(np.abs(found.coefficients - values) > bounds + found.certificate.error_bounds):
        raise NotConverged("its answer lies outside the weak fit's bounds")


def _formula(equation: Equation) -> str:
    return f"{equation.target} ~ {' + '.join(equation.terms)}"


def _start(weak: Equation, runs: Sequence[Run], functions: Any) -> Equation:
    """A fit that is short of rank has zeros, perhaps for a mass. Least squares has none."""
    if weak.rank == len(weak.terms):
        return weak
    system = assemble(runs, _formula(weak), functions=functions, test_functions="compact")
    G, b = map(np.asarray, system.weighted())
    return replace(weak, coefficients=least_squares(G, b[:, 0]))


def _independent(weak: Equation, kind: Any, search: MultipleShooting, functions: Any) -> bool:
    """Whether the terms stand clear of each other along the fitted trajectory.

    A likelihood cannot say: on a limit cycle it fits a transient to the noise, and is sure of it.
    The trajectory's error is one sample's noise for each unknown, all within the tests' band.
    """
    if weak.rank == len(weak.terms):
        return True
    track, dynamics, residuals = search.track, search.segments.dynamics, search.residuals
    governed = [name for name, _ in dynamics.orders]
    table = np.column_stack([track.times, track.observed - residuals, track.forcings[..., 0]])
    names = [*governed, *dynamics.forcings]
    fitted = [
        kind({dynamics.axis: own[:, 0]}, dict(zip(names, own.T[1:], strict=True)))
        for own in np.split(table, np.cumsum(track.lengths)[:-1])
    ]
    formula, options = _formula(weak), {"functions": functions, "test_functions": "compact"}
    share = search.fitted / len(assemble(fitted, formula, **options).G)
    errors = _TRAJECTORY_MARGIN * np.sqrt(share * np.nanmean(residuals**2, axis=0))
    system = assemble(fitted, formula, noise=dict(zip(governed, errors, strict=True)), **options)
    return bool(recover(system).certificate.rank == len(weak.terms))
