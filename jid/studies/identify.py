"""`identify`: from data and formulas to a `Fit`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jid.base.arrays import EPS, is_traced, require_x64
from jid.base.records import Record, runs_of
from jid.base.system import LinearSystem
from jid.solver.certificate import Status
from jid.solver.recover import Method, check_method, recover
from jid.solver.relations import relations
from jid.studies.advice import Attempt, advise
from jid.studies.fit import Equation, Fit

# A direction that the data leave free scatters by this share of the target.
_WIDEST_SCATTER = 0.1


def identify(
    data: Record | Sequence[Record],
    formula: str | Sequence[str],
    *,
    method: Method = "qr",
    **options: Any,
) -> Fit:
    """Fit each formula to one run or several, and say whether the data determine it.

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
    attempts = [Attempt(runs, text, options) for text in formulas]
    for attempt in attempts:
        _require_rows(attempt.system)
    fitted = [equations(attempt.system, method) for attempt in attempts]

    @functools.cache
    def advisor() -> list[str]:
        pairs = zip(attempts, fitted, strict=True)
        return list(dict.fromkeys(text for pair in pairs for text in advise(*pair)))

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
    residuals = np.ravel(certificate.residual)
    return [
        Equation(
            target=target,
            terms=system.terms,
            coefficients=np.reshape(recovery.coefficients, (terms, -1))[:, index],
            error_bounds=np.reshape(certificate.error_bounds, (terms, -1))[:, index],
            rank=int(certificate.rank),
            status=statuses[index],
            relations=found,
            residual=float(residuals[index]),
            scatter=_scatter(system, index, residuals[index]),
        )
        for index, target in enumerate(system.targets)
    ]


def _scatter(system: LinearSystem, target: int, residual: float) -> np.ndarray:
    """The spread of least squares under independent errors of the residual's size."""
    rows, terms = system.G.shape
    if not np.isfinite(residual):
        return np.full((terms, terms), np.nan)
    G, b = jax.device_get(system).weighted()
    sizes = np.asarray(np.hypot.reduce(G, axis=0))
    shares = np.divide(1.0, sizes, out=np.zeros(terms), where=sizes > 0)
    _, strengths, directions = np.linalg.svd(G * shares, full_matrices=rows < terms)
    error = max(residual / np.sqrt(max(rows - terms, 1)), EPS)
    spreads = error / np.hypot(
        np.pad(strengths, (0, terms - len(strengths))), error / _WIDEST_SCATTER
    )
    return np.hypot.reduce(b[:, target]) * shares[:, None] * directions.T * spreads


def _require_rows(system: LinearSystem) -> None:
    rows, terms = system.G.shape
    if rows < terms - bool(system.homogeneous):
        raise ValueError(
            f"Too few samples or test functions: they give {rows} equations for {terms} terms."
        )
