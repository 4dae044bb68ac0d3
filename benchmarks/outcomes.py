"""What `identify`, selection and `refine` make of a case whose truth is known."""

import warnings
from typing import NamedTuple

import numpy as np
from error_kinds import Case

import jid

ROUTES = ("identify", "select", "refine")


class Outcome(NamedTuple):
    """Of one equation. `share` is its largest error over its bound; zero if it has no bound.

    `covered` says for each coefficient whether its 95 % interval holds the truth. A `useful`
    equation is certified, with every bound under a tenth of the system's largest coefficient.
    """

    kind: str
    route: str
    status: str
    share: float
    covered: np.ndarray
    useful: bool
    settings: dict


def outcomes(case: Case, routes: tuple[str, ...] = ("identify",)) -> list[Outcome]:
    data = jid.Samples(case.axes, case.variables)
    fits = {"identify": jid.identify(data, case.formula, **case.options)}
    if "select" in routes:
        fits["select"] = jid.identify(data, case.formula, select=True, **case.options)
    if "refine" in routes and len(case.axes) == 1 and case.kind != "wrong delay":
        with warnings.catch_warnings():
            # A refinement that does not converge returns the weak fit, which is judged as it is.
            warnings.simplefilter("ignore", RuntimeWarning)
            fits["refine"] = jid.refine(fits["identify"], data)
    terms, found = fits["identify"].equations[0].terms, []
    for route, fit in fits.items():
        for equation, truth in zip(fit.equations, case.truth.T, strict=True):
            errors = np.abs(equation.coefficients - truth[[terms.index(t) for t in equation.terms]])
            bounds, status = equation.error_bounds, str(equation.status)
            share = np.divide(errors, bounds, out=np.zeros_like(errors), where=errors > 0).max()
            covered = errors <= 1.96 * equation.standard_errors
            useful = status == "certified" and bounds.max() < np.abs(case.truth).max() / 10
            found.append(Outcome(case.kind, route, status, share, covered, useful, case.settings))
    return found


def coverage(found: list[Outcome]) -> float:
    """Over the equations whose terms the data determine."""
    covered = [each.covered for each in found if each.status != "not_identifiable"]
    return float(np.mean(np.concatenate(covered))) if covered else np.nan
