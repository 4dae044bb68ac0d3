"""What to do about an equation that is not certified, or only loosely."""

import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jid.fitting import report
from jid.fitting.equation import Equation
from jid.fitting.regression import Regression
from jid.formula.expression import Derivative, Name, nodes
from jid.formula.formula import is_product
from jid.runtime.arrays import ratio
from jid.solver.certificate import Status
from jid.solver.gap import has_gap
from jid.solver.recover import recover
from jid.solver.system import LinearSystem

_MOST_ADDED = 3
_MOST_CANDIDATES = 120
_CONVINCING = 4.0
_MOST_EXAMPLES = 2
# A bound is useful once it keeps its term's share of the target to within this.
_USEFUL = 0.1


def advise(regression: Regression, equations: Sequence[Equation]) -> Iterator[str]:
    if equations[0].status == Status.INVALID:
        yield _invalid(regression.system)
        return
    if len(equations[0].relations):
        yield from _dependent(regression, equations[0])
        yield from _travelling(regression.system, equations)
    misfits = [index for index, each in enumerate(equations) if each.status == Status.MISFIT]
    yield from _misfits(regression, misfits) if misfits else ()
    certified = [index for index, each in enumerate(equations) if each.status == Status.CERTIFIED]
    yield from _loose(regression, equations, certified) if not regression.system.homogeneous else ()


def _invalid(system: LinearSystem) -> str:
    finite = np.isfinite(np.column_stack([system.G, system.b])).all(axis=0)
    names = [
        name for name, ok in zip([*system.terms, *system.targets], finite, strict=True) if not ok
    ]
    return (
        f"Check {report.listed(names) or 'the terms'}: something overflows, divides by zero or "
        "leaves a function's domain on these data."
    )


def _dependent(regression: Regression, equation: Equation) -> Iterator[str]:
    terms = equation.terms
    identity = _identities(regression.scrambled(), equation.relations)
    for vector in equation.relations[identity]:
        last = terms[np.flatnonzero(vector)[-1]]
        yield f"Drop the term {last}: {report.relation(vector, terms)} holds whatever the data."
    particular = equation.relations[~identity]
    missing = len(particular) - bool(regression.system.homogeneous)
    if missing <= 0:
        return
    shortest = sorted(particular, key=np.count_nonzero)[:_MOST_EXAMPLES]
    examples = " and ".join(report.relation(vector, terms) for vector in shortest)
    # No further run adds more rank than the runs in hand reach together.
    more = math.ceil(missing / equation.rank) if equation.rank else 1
    runs = f"at least {more} more experiment{'s' * (more > 1)}"
    drops = report.listed(_droppable(particular, terms))
    certificate = recover(regression.system).certificate
    if has_gap(np.asarray(certificate.singular_values), equation.rank):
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


def _misfits(regression: Regression, targets: Sequence[int]) -> Iterator[str]:
    system = regression.system
    present = {name.replace(" ", "") for name in (*system.terms, *system.targets)}
    # In `gain*voltage ~ …`, the voltage explains all and nothing.
    for side in regression.parsed.columns[len(system.terms) :]:
        if not any(isinstance(node, Derivative) for node in nodes(side)):
            present |= {node.name for node in nodes(side) if isinstance(node, Name)}
    shared = set.intersection(*(set(run.candidates()) for run in regression.runs))
    offered = (term for term in regression.runs[0].candidates() if term in shared)
    candidates = [term for term in offered if term.replace(" ", "") not in present]
    candidates = candidates[: max(_MOST_CANDIDATES - len(system.terms), 0)]
    columns = regression.extended(candidates) if candidates and not system.homogeneous else None
    unexplained = []
    for index in targets:
        target, fall = system.targets[index], 1.0
        if columns is not None:
            added, fall = _best_additions(columns[0], columns[1][:, index], len(system.terms))
        if fall >= _CONVINCING:
            names = " + ".join(candidates[place] for place in added)
            shrinks = f"the residual shrinks to {1 / fall:.0e} of its size"
            yield f"Add {names} to the terms of {target}: {shrinks}."
        else:
            unexplained.append(target)
    if unexplained:
        yield (
            f"Add a term for {report.listed(unexplained)}: no simple function of the variables "
            "explains the rest, so a variable may be missing. If the data have errors that "
            "look smooth, state their size as the noise, or for a coarse solver's as tolerance=."
        )
    if joined := [term for term in system.terms if not is_product(term.lstrip("-"))]:
        yield f"{joined[0]} is one term with one coefficient: only a + separates terms."


def _best_additions(G: np.ndarray, b: np.ndarray, own: int) -> tuple[list[int], float]:
    """Forward selection among the columns past `own`, and how many times the residual falls."""
    G = np.nan_to_num(G, nan=0.0, posinf=0.0, neginf=0.0)
    G = G / np.maximum(np.linalg.norm(G, axis=0), 1e-300)

    def residual(added: list[int]) -> float:
        columns = G[:, [*range(own), *(own + place for place in added)]]
        return float(np.linalg.norm(b - columns @ np.linalg.lstsq(columns, b)[0]))

    chosen: list[int] = []
    history = [residual([])]
    for _ in range(min(_MOST_ADDED, G.shape[1] - own)):
        sizes = np.array([residual([*chosen, place]) for place in range(G.shape[1] - own)])
        # Of candidates that do about equally well, the simplest comes first.
        chosen.append(int(np.argmax(sizes <= 1.05 * sizes.min() + 1e-13 * np.linalg.norm(b))))
        history.append(sizes[chosen[-1]])
    floor = 2 * history[-1] + 1e-12 * np.linalg.norm(b)
    chosen = chosen[: int(np.argmax(np.array(history) <= floor))]
    for place in list(chosen):
        if residual([other for other in chosen if other != place]) <= floor:
            chosen.remove(place)
    return chosen, history[0] / max(residual(chosen), 1e-16 * history[0], 1e-300)


def _loose(
    regression: Regression, equations: Sequence[Equation], chosen: Sequence[int]
) -> Iterator[str]:
    G, b = jax.device_get(regression.system).weighted()
    sizes = np.linalg.norm(G, axis=0)
    wide: dict[str, float] = {}
    for index in chosen:
        equation = equations[index]
        largest = max(np.linalg.norm(b[:, index]), np.max(sizes * np.abs(equation.coefficients)))
        looseness = ratio(np.max(sizes * equation.error_bounds), _USEFUL * largest)
        wide |= {equation.target: looseness} if looseness > 1 else {}
    if wide:
        yield (
            f"The bounds for {report.listed(list(wide))} are wide, up to "
            f"{100 * _USEFUL * max(wide.values()):,.0f} % of the equation's size. Less noise, "
            "denser samples, a stronger input or fewer terms would narrow them."
        )
