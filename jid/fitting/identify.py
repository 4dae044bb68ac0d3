"""`identify`: from data and formulas to a `Fit`."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jid.fitting.advice import Attempt, advise
from jid.fitting.assemble import Run, assemble, runs_of
from jid.fitting.fit import Equation, Fit
from jid.fitting.pruning import pruned
from jid.runtime.arrays import EPS, is_traced, norm, ratio, require_x64
from jid.runtime.linalg import least_squares
from jid.solver.certificate import Status
from jid.solver.recover import Method, check_method, recover
from jid.solver.relations import relations
from jid.solver.system import LinearSystem

# A direction that the data leave free scatters by this share of the target.
_WIDEST_SCATTER = 0.1
# A direction past this clearance may hold signal, though it is short of the rank.
_MARGINAL, _WORSE = 1.0, 1.05


def identify(
    data: Run | Sequence[Run],
    formula: str | Sequence[str],
    *,
    method: Method = "qr",
    select: bool = False,
    **options: Any,
) -> Fit:
    """Fit each formula to one run or several, and say whether the data determine it.

    With `select`, each equation keeps only the terms that the data support.
    `options` are those of `assemble`, such as `noise=` and `functions=`.
    """
    require_x64()
    check_method(method)
    runs = runs_of(data, "identify")
    formulas: list[Any] = list(formula) if isinstance(formula, list | tuple) else [formula]
    if not formulas:
        raise ValueError("identify needs at least one formula, such as 'dt(x) ~ x + y'.")
    if is_traced(runs):
        raise TypeError("identify needs known values; under jit, use jid.assemble and jid.recover.")
    systems = [assemble(runs, text, **options).with_readings(()) for text in formulas]
    for system in systems:
        _require_rows(system)
    attempts = [
        Attempt(runs, text, options, own) for text, own in zip(formulas, systems, strict=True)
    ]
    choices = [choice for attempt in attempts for choice in pruned(attempt)] if select else []
    attempts = [choice.attempt for choice in choices] or attempts
    fitted = [equations(attempt.system, method) for attempt in attempts]
    for choice, group in zip(choices, fitted, strict=False):
        group[:] = map(choice.widened, group)
    notes = [note for choice in choices for note in choice.notes]

    @functools.cache
    def advisor() -> list[str]:
        pairs = zip(attempts, fitted, strict=True)
        return list(dict.fromkeys([*(text for pair in pairs for text in advise(*pair)), *notes]))

    return Fit(tuple(equation for group in fitted for equation in group), advisor)


def equations(system: LinearSystem, method: Method = "qr") -> list[Equation]:
    """One `Equation` for each target of a system."""
    recovery = jax.device_get(recover(system, method))
    certificate, terms = recovery.certificate, len(system.terms)
    statuses = [Status(int(status)) for status in np.ravel(certificate.status)]
    # The answer to a homogeneous equation is a relation too, but no deficiency.
    deficient = (
        certificate.rank < terms - bool(system.homogeneous) and Status.INVALID not in statuses
    )
    found = relations(system) if deficient else np.zeros((0, terms))
    fitted = [
        Equation(
            target=target,
            terms=system.terms,
            coefficients=np.reshape(recovery.coefficients, (terms, -1))[:, index],
            error_bounds=np.reshape(certificate.error_bounds, (terms, -1))[:, index],
            rank=int(certificate.rank),
            status=statuses[index],
            relations=found,
            residual=float(np.ravel(certificate.residual)[index]),
            scatter=np.full((terms, terms), np.nan),
        )
        for index, target in enumerate(system.targets)
    ]
    if Status.INVALID in statuses:
        return fitted
    G, b = jax.device_get(system.with_readings(())).weighted()
    if deficient and not system.homogeneous:
        marginal = int(np.sum(certificate.clearance > _MARGINAL) - certificate.rank)
        fitted = [_completed(each, G, own, marginal) for each, own in zip(fitted, b.T, strict=True)]
    pairs = zip(fitted, b.T, strict=True)
    return [replace(each, scatter=_scatter(G, own, each.residual)) for each, own in pairs]


def _completed(equation: Equation, G: np.ndarray, b: np.ndarray, marginal: int) -> Equation:
    """Bring back terms that fell just short of the rank, if the fit is clearly worse without them.

    They stay undetermined, but the estimate is then one that fits the data.
    """
    sizes, used = norm(G), np.flatnonzero(equation.coefficients).tolist()
    unit, coefficients, residuals = ratio(G, sizes), [equation.coefficients], [equation.residual]
    for _ in range(min(marginal, len(sizes) - len(used))):
        outside = unit - unit[:, used] @ np.linalg.lstsq(unit[:, used], unit)[0]
        gains = np.abs(b @ ratio(outside, norm(outside) * (norm(outside) > np.sqrt(EPS))))
        gains[used] = -1.0
        used.append(int(gains.argmax()))
        coefficients.append(np.zeros(len(sizes)))
        coefficients[-1][used] = least_squares(G[:, used], b)
        residuals.append(float(ratio(norm(b - G @ coefficients[-1]), norm(b))))
    first = int(np.argmax(np.array(residuals) <= _WORSE * min(residuals)))
    bounds = equation.error_bounds + np.abs(coefficients[first] - equation.coefficients)
    return replace(
        equation, coefficients=coefficients[first], error_bounds=bounds, residual=residuals[first]
    )


def _scatter(G: np.ndarray, b: np.ndarray, residual: float) -> np.ndarray:
    """The spread of least squares under independent errors of the residual's size."""
    rows, terms = G.shape
    shares = ratio(1.0, norm(G))
    _, strengths, directions = np.linalg.svd(G * shares, full_matrices=rows < terms)
    error = max(residual / np.sqrt(max(rows - terms, 1)), EPS)
    spreads = error / np.hypot(
        np.pad(strengths, (0, terms - len(strengths))), error / _WIDEST_SCATTER
    )
    return norm(b) * shares[:, None] * directions.T * spreads


def _require_rows(system: LinearSystem) -> None:
    rows, terms = system.G.shape
    if rows < terms - bool(system.homogeneous):
        raise ValueError(
            f"Too few samples or test functions: they give {rows} equations for {terms} terms."
        )
