"""What to do about an equation that is not certified, or only loosely."""

import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jid.fitting.causes import causes
from jid.fitting.regression import Regression
from jid.formula.expression import Derivative, Name
from jid.formula.formula import is_product
from jid.models.equation import Equation
from jid.models.text import listed, relation
from jid.runtime.arrays import norm, ratio
from jid.solver.certificate import Status
from jid.solver.gap import has_gap
from jid.solver.recover import recover
from jid.solver.system import LinearSystem

_MOST_EXAMPLES = 2
# A bound is useful once it keeps its term's share of the target to within this.
_USEFUL = 0.1


def advise(regression: Regression, equations: Sequence[Equation]) -> Iterator[str]:
    if equations[0].status == Status.INVALID:
        yield _invalid(regression.system)
        return
    if equations[0].rank < regression.system.full_rank:
        yield from _dependent(regression, equations[0])
        yield from _travelling(regression.system, equations)
    elif lost := [each.target for each in equations if each.status == Status.NOT_IDENTIFIABLE]:
        yield (
            f"The terms are independent, but {listed(lost)} is lost in the noise. Drive the system "
            "harder, measure more accurately, or record for longer."
        )
    if equations[0].status == Status.SELECTED:
        yield (
            "The data do not bound all the terms offered, so one that was left out may be real. "
            "For bounds, offer fewer terms or add a run from another start; if you know the kept "
            "terms to be all, fit them without selection."
        )
    wide = {} if regression.system.homogeneous else _wide(regression, equations)
    if wide:
        yield (
            f"The errors for {listed(list(wide))} may be large, up to "
            f"{100 * max(wide.values()):,.0f} % of the equation's size. Less noise, "
            "denser samples, a stronger input or fewer terms would narrow them."
        )
    misfits = {each.target for each in equations if each.status == Status.MISFIT}
    # A bad sample can cost rank too, but only with a residual that is worth explaining.
    doubtful = {*wide, *(e.target for e in equations if e.status == Status.NOT_IDENTIFIABLE)}
    asked = [
        each
        for each in equations
        if each.target in misfits or (each.target in doubtful and each.residual > _USEFUL**2)
    ]
    yield from causes(regression, asked) if asked else ()
    joined = [term for term in regression.system.terms if not is_product(term.lstrip("-"))]
    if misfits and joined:
        yield f"{joined[0]} is one term with one coefficient: only a + separates terms."


def _invalid(system: LinearSystem) -> str:
    finite = np.isfinite(np.column_stack([system.G, system.b])).all(axis=0)
    names = [
        name for name, ok in zip([*system.terms, *system.targets], finite, strict=True) if not ok
    ]
    return (
        f"Check {listed(names) or 'the terms'}: something overflows, divides by zero or "
        "leaves a function's domain on these data."
    )


def _dependent(regression: Regression, equation: Equation) -> Iterator[str]:
    terms = equation.terms
    identity = _identities(regression.scrambled(), equation.relations)
    for vector in equation.relations[identity]:
        last = terms[np.flatnonzero(vector)[-1]]
        yield f"Drop the term {last}: {relation(vector, terms)} holds whatever the data."
    particular = equation.relations[~identity]
    missing = regression.system.full_rank - equation.rank - identity.sum()
    if missing <= 0:
        return
    shortest = sorted(particular, key=np.count_nonzero)[:_MOST_EXAMPLES]
    examples = " and ".join(relation(vector, terms) for vector in shortest)
    # No further run adds more rank than the runs in hand reach together.
    more = math.ceil(missing / equation.rank) if equation.rank else 1
    runs = f"at least {more} more experiments" if more > 1 else "at least 1 more experiment"
    drops = listed(_droppable(particular, terms)) or "some terms"
    certificate = recover(regression.system).certificate
    if examples and has_gap(np.asarray(certificate.singular_values), equation.rank):
        yield (
            f"Change the input, and run {runs} from a start or a forcing that breaks {examples}. "
            "Pass all runs together; with a simulator, jid.fewest_shots counts how many it takes."
        )
        yield f"If that is a law of the system, no input breaks it: drop {drops} instead."
    else:
        yield (
            "These terms differ by less than the error in the data. Change the input so that it "
            f"covers more of the state space, run {runs}, measure more accurately, or drop {drops}."
        )


def _travelling(system: LinearSystem, equations: Sequence[Equation]) -> Iterator[str]:
    """A relation leaves the target out, so one between it and a single term is looked for here."""
    G, targets = jax.device_get(system).weighted()
    for target, equation in zip(targets.T, equations, strict=True):
        field, *terms = equation.expressions
        for text, term, column in zip(system.terms, terms, G.T, strict=True):
            match field, term:
                case Derivative(a, 1, Name(u)), Derivative(b, 1, Name(v)) if u == v and a != b:
                    factor = ratio(column @ target, column @ column)
                    left = np.linalg.norm(target - factor * column)
                    if left <= (2 * equation.residual + 1e-9) * np.linalg.norm(target):
                        yield (
                            f"These data are a travelling wave: {equation.target} = "
                            f"{factor:.4g}*{text}. Many equations share it, so record a second "
                            "wave, or a shape that changes."
                        )


def _identities(G: np.ndarray, relations: np.ndarray) -> np.ndarray:
    """Which relations hold on data that obey no equation."""
    with np.errstate(invalid="ignore"):
        sizes = np.abs(relations) @ np.linalg.norm(G, axis=0)
        return np.linalg.norm(G @ relations.T, axis=0) <= 1e-6 * sizes


def _droppable(relations: np.ndarray, terms: Sequence[str]) -> list[str]:
    """Terms whose removal leaves no relation: the pivots of an elimination from the last term."""
    rows, dropped = relations.copy(), []
    for index, row in enumerate(rows):
        pivot = np.flatnonzero(row)[-1]
        for later in rows[index + 1 :]:
            change = row * later[pivot] / row[pivot]
            later[:] = np.where(np.abs(later - change) > 1e-2 * np.abs(change), later - change, 0.0)
        dropped.append(pivot)
        if not rows[index + 1 :].any(axis=1).all():
            break
    return [terms[index] for index in sorted(dropped)]


def _wide(regression: Regression, equations: Sequence[Equation]) -> dict[str, float]:
    """For each target with bounds of little use, the widest as a share of its equation."""
    G, b = jax.device_get(regression.system).weighted()
    sizes, wide = norm(G), {}
    for equation, target in zip(equations, b.T, strict=True):
        largest = max(norm(target), np.max(sizes * np.abs(equation.coefficients)))
        # Without bounds, a 95 % interval stands in.
        errors = {
            Status.CERTIFIED: equation.error_bounds,
            Status.SELECTED: 2 * equation.standard_errors,
        }
        wide[equation.target] = float(
            ratio(np.max(sizes * errors.get(equation.status, 0)), largest)
        )
    return {target: share for target, share in wide.items() if share > _USEFUL}
