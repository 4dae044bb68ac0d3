"""`refine`: from a weak-form fit of an ODE to the maximum-likelihood fit, with standard errors."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jid.fitting.assemble import Run, assemble, runs_of
from jid.fitting.equation import with_covariance
from jid.fitting.fit import Equation, Fit
from jid.fitting.refine.likelihood import Estimate, MultipleShooting, NotConverged
from jid.fitting.refine.track import Track, track_of
from jid.formula.dynamics import Dynamics
from jid.formula.expression import Functions, Number
from jid.io.read import as_runs
from jid.runtime.arrays import require_x64, rms
from jid.runtime.compiling import is_outermost
from jid.runtime.linalg import least_squares
from jid.solver.bounds import STANDARD_ERRORS
from jid.solver.certificate import Status
from jid.solver.recover import recover
from jid.solver.sensors import stated_noise

_LEAST_BLOCKS = 12
# White noise stays within this many standard deviations of each statistic of it.
_CHANCE = 5.0
_TRAJECTORY_MARGIN = 1.5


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
        noise: As in `identify`. What is not stated is estimated, for each variable apart.
        functions, states: As for `Model`. All other variables are forcings, and count as exact.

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
    dynamics = Dynamics(
        [_start(each, runs, functions) for each in fit.equations], functions, states
    )
    if Number(0.0) in dynamics.targets:
        raise ValueError("To refine '0 ~ …', make one of its terms the target.")
    governed = [name for name, _ in dynamics.orders]
    stated = stated_noise(noise, dict.fromkeys(runs[0].variables, np.zeros(())), governed)
    try:
        with np.errstate(all="ignore"):
            track, estimate, timed = _likeliest(
                runs, dynamics, {n: float(v) for n, v in stated.items()}
            )
        _require_agreement(fit, estimate)
    except (NotConverged, np.linalg.LinAlgError) as failure:
        note = f"The refinement did not converge ({failure}), so this is still the weak fit."
        warnings.warn(note, RuntimeWarning, stacklevel=2)
        return Fit(fit.equations, lambda: [note, *fit.advice])

    residuals = [column[~np.isnan(column)] for column in estimate.residuals.T]
    inflation = max(map(_inflation, residuals))
    trusted = timed and inflation == 1 and all(map(_looks_gaussian, residuals))
    ends = np.cumsum([len(each.terms) for each in fit.equations])
    fitted = _fitted_runs(type(runs[0]), track, dynamics, estimate.residuals)
    unknowns = ends[-1] + track.guess.shape[1] * len(track.lengths)
    errors = {n: rms(own) * np.sqrt(unknowns) for n, own in zip(governed, residuals, strict=True)}
    equations = []
    for weak, end in zip(fit.equations, ends, strict=True):
        own = slice(end - len(weak.terms), end)
        covariance = inflation * estimate.covariance[own, own]
        sure = trusted and (
            weak.rank == len(weak.terms) or _independent(weak, fitted, errors, functions)
        )
        equations.append(_refined(weak, estimate.coefficients[own], covariance, sure))
    notes = [
        "The trajectory's residuals are too few or too unlike white noise, or an input may switch "
        "between samples, so the standard errors are rough. The bounds rest on the weak fit."
    ] * (not trusted)
    settled = all(each.status == Status.CERTIFIED for each in equations)
    equations = with_covariance(equations, inflation * estimate.covariance)
    return Fit(equations, lambda: notes if settled else [*notes, *fit.advice])


def _likeliest(
    runs: Sequence[Run], dynamics: Dynamics, stated: dict[str, float]
) -> tuple[Track, Estimate, bool]:
    """The fit under the best timing of any switched forcing, and whether that timing is exact."""
    tracks = [
        track_of(runs, dynamics, hold) for hold in ((0, 1, -1) if dynamics.forcings else (1,))
    ]
    if np.array_equal(tracks[0].forcings, tracks[-1].forcings, equal_nan=True):
        return tracks[0], MultipleShooting(tracks[0], dynamics, stated).run(), True
    estimates = [MultipleShooting(track, dynamics, stated).run() for track in tracks]
    counts = np.sum(~np.isnan(tracks[0].observed), axis=0)
    deviances = np.array([counts @ np.log(np.nanmean(e.residuals**2, axis=0)) for e in estimates])
    best, second = np.argsort(deviances)[:2]
    # Switches that fall between samples each have a time of their own, which is not fitted.
    return (
        tracks[best],
        estimates[best],
        best != 0 and deviances[second] - deviances[best] > _CHANCE**2,
    )


def _require_agreement(fit: Fit, estimate: Estimate) -> None:
    values, bounds = (
        np.concatenate([getattr(e, name) for e in fit.equations])
        for name in ("coefficients", "error_bounds")
    )
    reach = bounds + STANDARD_ERRORS * np.sqrt(np.diag(estimate.covariance))
    if np.any(np.abs(estimate.coefficients - values) > reach):
        raise NotConverged("its answer lies outside the weak fit's bounds")


def _formula(equation: Equation) -> str:
    return f"{equation.target} ~ {' + '.join(equation.terms)}"


def _start(weak: Equation, runs: Sequence[Run], functions: Any) -> Equation:
    """A fit that is short of rank has zeros, perhaps for a mass. Least squares has none."""
    if weak.rank == len(weak.terms):
        return weak
    system = assemble(runs, _formula(weak), functions=functions, test_functions="compact")
    G, b = map(np.asarray, system.weighted())
    return dataclasses.replace(weak, coefficients=least_squares(G, b[:, 0]))


def _fitted_runs(kind: Any, track: Track, dynamics: Dynamics, residuals: np.ndarray) -> list[Any]:
    names = [*(name for name, _ in dynamics.orders), *dynamics.forcings]
    table = np.column_stack([track.times, track.observed - residuals, track.forcings[..., 0]])
    parts = np.split(table, np.cumsum(track.lengths)[:-1])
    return [
        kind({dynamics.axis: own[:, 0]}, dict(zip(names, own.T[1:], strict=True))) for own in parts
    ]


def _independent(
    weak: Equation, fitted: list[Any], errors: dict[str, float], functions: Any
) -> bool:
    """Whether the terms stand clear of each other along the fitted trajectory.

    A likelihood cannot say: on a limit cycle it fits a transient to the noise, and is sure of it.
    The trajectory's whole error has the norm `errors`, and is taken to lie in the tests' band.
    """
    formula, options = _formula(weak), {"functions": functions, "test_functions": "compact"}
    rows = len(assemble(fitted, formula, **options).G)
    noise = {name: _TRAJECTORY_MARGIN * size / np.sqrt(rows) for name, size in errors.items()}
    system = assemble(fitted, formula, noise=noise, **options)
    return bool(recover(system).certificate.rank == len(weak.terms))


def _refined(weak: Equation, values: np.ndarray, covariance: np.ndarray, sure: bool) -> Equation:
    """Unless it is `sure`, the certificate stays the weak fit's, moved to the new values."""
    errors = np.sqrt(np.diag(covariance))
    bounds, status = weak.error_bounds + np.abs(values - weak.coefficients), weak.status
    if sure:
        bounds = np.minimum(bounds, STANDARD_ERRORS * errors)
        status = Status.CERTIFIED
        weak = dataclasses.replace(weak, rank=len(values), relations=weak.relations[:0])
    return dataclasses.replace(
        weak,
        coefficients=values,
        error_bounds=bounds,
        status=status,
        refined=True,
    )


def _inflation(residuals: np.ndarray) -> float:
    """How much more the means of blocks vary than white noise's would; one, if not clearly."""
    found, size, power = 1.0, 2, np.mean(residuals**2)
    while (blocks := len(residuals) // size) >= _LEAST_BLOCKS and power > 0:
        sums = residuals[: blocks * size].reshape(blocks, size).sum(axis=1)
        excess = np.mean(sums**2) / size / power
        # The cube root of a χ² is nearly normal.
        if np.cbrt(excess) > 1 + _CHANCE * np.sqrt(2 / (9 * blocks) * (1 - 1 / size)):
            found = max(found, float(excess))
        size *= 2
    return found


def _looks_gaussian(residuals: np.ndarray) -> bool:
    """Noise that grows with the signal, or has outliers, raises the fourth moment above 3."""
    enough = len(residuals) >= 4 * _LEAST_BLOCKS
    limit = 3.5 + _CHANCE * np.sqrt(24 / len(residuals))
    return enough and bool(np.mean(residuals**4) <= limit * np.mean(residuals**2) ** 2)
