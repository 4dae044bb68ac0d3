"""`Subject`: a `Model`, a `Mechanism` or an `Estimate`, in the one form that a design needs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jid.experiment_design.rig.rig import Noise, Rig, spelt
from jid.formula.dynamics import Dynamics
from jid.formula.equations import dynamics_of_formulas
from jid.formula.formula import parse
from jid.formula.orders import governed_by
from jid.formula.parsing import Vocabulary
from jid.models.estimate import Estimate
from jid.models.findings import Findings
from jid.models.fit import Fit
from jid.models.mechanism import Mechanism
from jid.models.model import Model
from jid.runtime.arrays import ratio
from jid.shooting.problem import number

MAX_UNKNOWNS = 100
_MEMBERS = 8


class Subject(NamedTuple):
    """Each array has an entry for each start, and then for each parameter.

    Attributes:
        values: NaN for a start that only the rig can give.
        unknown, reported: What the next fit will estimate, and what it will tell its user.
        units: What an error is relative to. Zero leaves that to the effect on the sensors.
        factor: A matrix F with the covariance F Fᵀ of the plausible values.
        signed: Whether plausible values keep their signs.
        covariance: That from the data in hand; infinite variances where they say nothing.
    """

    field: Dynamics
    names: tuple[str, ...]
    values: np.ndarray
    unknown: np.ndarray
    reported: np.ndarray
    units: np.ndarray
    factor: np.ndarray
    signed: bool
    covariance: np.ndarray | None
    noise: dict[str, Noise]

    def members(self, random: np.random.Generator) -> np.ndarray:
        """The values themselves, and some plausible others around them."""
        if not self.factor.any():
            return self.values[None]
        draws = random.normal(size=(_MEMBERS - 1, self.factor.shape[1]))
        draws -= draws.mean(axis=0)
        moves = np.vstack([0 * self.values, draws / draws.std(axis=0) @ self.factor.T])
        bent = self.values * np.exp(ratio(moves, self.values).clip(-2, 2))
        return np.asarray(bent if self.signed else self.values + moves)


def subject_of(
    model: Any,
    rig: Rig,
    values: Mapping[str, float] | None,
    known: Sequence[str],
    spread: float,
    formula: str | Sequence[str] | None,
) -> Subject:
    model = Model(model) if isinstance(model, Fit | Estimate) else model
    if not isinstance(model, Model | Mechanism):
        raise TypeError("model must be a jid.Model, a jid.Mechanism, or a fit of either.")
    if values is not None and isinstance(model, Model):
        raise ValueError("A fit has values of its own; values= is for a Mechanism.")
    if isinstance(model, Model) and isinstance(model.fit, Fit):
        subject = _of_formulas(model, model.fit, formula, dense=not rig.sample_times)
    elif formula is not None:
        raise ValueError("A formula of other terms needs a model from identify, not a mechanism.")
    else:
        found = model.findings if isinstance(model, Model) else _given(model.field, values or {})
        # A start that the rig sets is known, and one that has a value is to be estimated.
        names = (*model.field.starts, *model.field.parameters)
        unknown = found.estimated & ~np.isin(names, [f"{label}(0)" for label in rig.start])
        subject = _subject(model.field, names, found, unknown, unknown, signed=True)
    if not 0 <= spread <= 1:
        raise ValueError(f"spread is a relative uncertainty from 0 to 1, not {spread!r}.")
    unknown = subject.unknown.copy()
    for name in [known] if isinstance(known, str) else known:
        unknown[places_of(name, subject.names, "known")] = False
    if not 0 < unknown.sum() <= MAX_UNKNOWNS:
        raise ValueError(f"A design needs from 1 to {MAX_UNKNOWNS} unknowns, not {unknown.sum()}.")
    wider = np.diag(spread * np.nan_to_num(subject.values))
    factor = np.hstack([subject.factor, wider]) * unknown[:, None]
    return subject._replace(unknown=unknown, reported=subject.reported & unknown, factor=factor)


def places_of(name: str, names: Sequence[str], what: str) -> list[int]:
    """A term without its target stands for its coefficient in every equation."""
    spellings = [(spelt(own), spelt(own.rpartition(":")[2])) for own in names]
    if not (places := [place for place, own in enumerate(spellings) if spelt(name) in own]):
        raise ValueError(f"{what} names {name!r}, but the unknowns are {', '.join(names)}.")
    return places


def _subject(
    field: Dynamics,
    names: Sequence[str],
    found: Findings,
    unknown: np.ndarray,
    reported: np.ndarray,
    signed: bool,
) -> Subject:
    noise = {
        name: Noise(0.0, sensor.noise) if sensor.proportional else Noise(sensor.noise, 0.0)
        for name, sensor in found.sensors.items()
    }
    arrays = found.values, unknown, reported, found.units, found.plausible
    return Subject(field, tuple(names), *arrays, signed, found.covariance, noise)


def _of_formulas(
    model: Model, fit: Fit, formula: str | Sequence[str] | None, dense: bool
) -> Subject:
    """`refine` fits the start of a `dense` record. A few samples need a start that is known."""
    field, found = model.field, model.findings
    if field.shifted:
        raise ValueError("A design needs an ODE, but this model has shifts in time.")
    if field.axis != "t":
        raise ValueError(f"An experiment runs in time, t, but this model in {field.axis}.")
    wanted = {} if formula is None else _dictionaries(field, formula)
    equations, free, places = [], [], list[int]()
    for place, each in enumerate(fit.equations):
        terms = wanted.get(place, {})
        extra = {term: text for term, text in terms.items() if term not in each.expressions[1:]}
        end = len(field.starts) + sum(len(e.terms) for e in fit.equations[: place + 1])
        places += [end] * len(extra)
        equations.append(
            replace(
                each,
                terms=(*each.terms, *extra.values()),
                expressions=(*each.expressions, *extra),
                coefficients=np.pad(each.coefficients, (0, len(extra))),
            )
        )
        free += [formula is None or term in terms for term in equations[-1].expressions[1:]]
    if places:
        field = dynamics_of_formulas(equations, field.functions, field.sensors)
        values, estimated, units, plausible = (np.insert(a, places, 0, axis=0) for a in found[:4])
        found = Findings(values, estimated, units, plausible, None, found.sensors)
    names = [name if len(equations) > 1 else name.partition(": ")[2] for name in field.parameters]
    reported = np.r_[[False] * len(field.starts), free]
    unknown = np.r_[[dense] * len(field.starts), free]
    return _subject(field, (*field.starts, *names), found, unknown, reported, signed=False)


def _dictionaries(field: Dynamics, formula: str | Sequence[str]) -> dict[int, dict[Any, str]]:
    """The formula's terms and their text, by the equation whose variable their target governs."""
    governed = [name for name, _ in field.orders]
    parsed = parse(
        formula, Vocabulary(("t",), (*governed, *field.forcings), tuple(field.functions))
    )
    count, found = len(parsed.terms), {}
    for terms, targets in parsed.blocks or [(range(count), range(len(parsed.targets)))]:
        own = {parsed.columns[term]: parsed.terms[term] for term in terms}
        for target in targets:
            if not (names := governed_by([(parsed.columns[count + target], *own)], governed)):
                raise ValueError(f"The formula must govern one of {', '.join(governed)}.")
            found[governed.index(names[0])] = own
    return found


def _given(field: Dynamics, values: Mapping[str, float]) -> Findings:
    given = {name: number(value, name) for name, value in field.by_name(values, "values").items()}
    if missing := [name for name in field.parameters if name not in given]:
        raise ValueError(f"A mechanism needs values for its parameters; {missing[0]} has none.")
    point = np.array([given.get(name, np.nan) for name in (*field.starts, *field.parameters)])
    certain = np.zeros((len(point), 0))
    return Findings(point, ~np.isnan(point), abs(np.nan_to_num(point)), certain, None, {})
