"""`select=True`: each target with the terms that it needs, and what that choice leaves open."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jid.fitting.regression import Regression
from jid.fitting.selection import select_terms, substitutes
from jid.models.equation import Equation
from jid.models.text import listed
from jid.runtime.devices import one_blas_thread
from jid.solver.certificate import Status
from jid.solver.covariance import omitted_moves
from jid.solver.gap import has_gap
from jid.solver.pruned import pruned_certificate
from jid.solver.recover import Recovery, recovered
from jid.solver.relations import relations
from jid.solver.subsets import Reduced


class Pruned(NamedTuple):
    """The `regression` on the `kept` terms, for one `target` of the `whole` dictionary's fit."""

    regression: Regression
    whole: Recovery
    target: int
    kept: list[int]
    notes: list[str]
    omitted: np.ndarray | None = None

    def certified(self, equation: Equation) -> Equation:
        if len(self.kept) == len(self.whole.coefficients):
            return equation
        fit = equation.coefficients, equation.status, equation.residual
        status, bounds = pruned_certificate(self.whole, self.target, self.kept, *fit)
        return replace(equation, status=status, error_bounds=bounds, pruned=True)


def pruned(regression: Regression) -> Iterator[Pruned]:
    """Terms in an exact relation stay, because no amount of such data could choose among them."""
    system = regression.system
    if system.homogeneous:
        raise ValueError("To select terms for '0 ~ …', make one of them the target.")
    whole = recovered(system)
    certificate = whole.certificate
    if np.any(certificate.status == Status.INVALID):
        yield Pruned(regression, whole, 0, list(range(len(system.terms))), [])
        return
    rank, tied = int(certificate.rank), list[int]()
    exact = has_gap(np.asarray(certificate.singular_values)[: rank + 1], rank)
    nearly_dependent = not exact and rank < len(system.terms)
    if exact:
        tied = np.flatnonzero(relations(system).any(axis=0)).tolist()
    G, b = map(np.asarray, system.weighted())
    with one_blas_thread():
        reduced, terms = Reduced.of(system), regression.parsed.columns[: len(system.terms)]
    for index, target in enumerate(system.targets):
        with one_blas_thread():
            selection = select_terms(reduced, terms, index)
            others = substitutes(reduced, terms, selection.terms) if nearly_dependent else tied
        kept = sorted({*selection.terms, *others})
        rivals = [pair for pair in selection.rivals if pair[1] not in kept]
        swaps = [f"{system.terms[other]} for {system.terms[term]}" for term, other in rivals]
        notes = [f"In {target}, the data would also allow {listed(swaps)}."] if swaps else []
        narrowed, omitted = regression.narrowed(kept, index), omitted_moves(G, b[:, index], kept)
        yield Pruned(narrowed, whole, index, kept, notes, omitted)
