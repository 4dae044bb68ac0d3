"""`select=True`: each target with the terms that it needs, and what that choice leaves open."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jid.fitting import report
from jid.fitting.equation import Equation
from jid.fitting.regression import Regression
from jid.fitting.selection import select_terms, substitutes
from jid.runtime.devices import one_blas_thread
from jid.runtime.linalg import least_squares
from jid.solver.certificate import Status
from jid.solver.gap import has_gap
from jid.solver.recover import recover
from jid.solver.relations import relations

_NOISY = 0.1


class Pruned(NamedTuple):
    """`shifts` is how far each coefficient would move, were one of the rival terms the true one."""

    regression: Regression
    shifts: np.ndarray
    notes: list[str]

    def widened(self, equation: Equation) -> Equation:
        bounds = equation.error_bounds + self.shifts
        insignificant = equation.residual > _NOISY and not np.any(
            np.abs(equation.coefficients) > bounds
        )
        if insignificant and equation.status == Status.CERTIFIED:
            # Such data would have let other terms through as readily.
            return replace(equation, status=Status.NOT_IDENTIFIABLE, error_bounds=bounds + np.inf)
        return replace(equation, error_bounds=bounds)


def pruned(regression: Regression) -> Iterator[Pruned]:
    """Terms in an exact relation stay, because no amount of such data could choose among them."""
    system = regression.system
    if system.homogeneous:
        raise ValueError("To select terms for '0 ~ …', make one of them the target.")
    certificate = jax.device_get(recover(system).certificate)
    if np.any(certificate.status == Status.INVALID):
        yield Pruned(regression, np.zeros(len(system.terms)), [])
        return
    rank, tied, notes = int(certificate.rank), np.zeros(0, int), []
    exact = has_gap(np.asarray(certificate.singular_values)[: rank + 1], rank)
    nearly_dependent = not exact and rank < len(system.terms)
    if exact:
        tied = np.flatnonzero(relations(system).any(axis=0))
    if nearly_dependent:
        notes.append(
            f"The data determine only {rank} combinations of the {len(system.terms)} terms "
            "offered. The certificate holds if the terms left out are truly absent."
        )
    G, b = jax.device_get(system).weighted()
    for index, target in enumerate(system.targets):
        with one_blas_thread():
            selection = select_terms(regression, index)
            others = substitutes(regression, selection.terms) if nearly_dependent else tied.tolist()
        kept = sorted({*selection.terms, *others})
        rivals = [pair for pair in selection.rivals if pair[1] not in kept]
        shifts = np.zeros(len(kept))
        for term, other in rivals:
            swapped = [other if own == term else own for own in kept]
            moved = _fitted(G, b[:, index], swapped) - _fitted(G, b[:, index], kept)
            shifts = np.maximum(shifts, np.abs(moved[kept]))
        swaps = [f"{system.terms[other]} for {system.terms[term]}" for term, other in rivals]
        note = (
            f"In {target}, the data would also allow {report.listed(swaps)}. Any bounds cover that."
        )
        # Fewer terms may take finer tests, so the weak form is made afresh.
        formula = f"{target} ~ {' + '.join(system.terms[term] for term in kept)}"
        own = Regression.of(regression.runs, formula, regression.options)
        yield Pruned(own, shifts, [note] * bool(swaps) + notes)


def _fitted(G: np.ndarray, b: np.ndarray, terms: list[int]) -> np.ndarray:
    coefficients = np.zeros(G.shape[1])
    coefficients[terms] = least_squares(G[:, terms], b)
    return coefficients
