"""`Subject`: a model's findings, with what the next fit will take as unknown, and as its noise."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jid.experiment_design.rig.rig import Rig, spelt
from jid.formula.dynamics import Dynamics
from jid.formula.equations import dynamics_of_formulas
from jid.formula.expression import Expression
from jid.formula.formula import parse
from jid.formula.orders import governed_by
from jid.formula.parsing import Vocabulary
from jid.models.estimate import Estimate
from jid.models.findings import Findings, Sensor, held_in_check
from jid.models.fit import Fit
from jid.models.mechanism import Mechanism
from jid.models.model import Model
from jid.runtime.arrays import ratio
from jid.runtime.messages import few
from jid.shooting.conditions import number, stem
from jid.solver.noise import Noise, noise_by_name

MAX_UNKNOWNS = 100
_MEMBERS = 8


class SensorNoise(NamedTuple):
    """Each array has an entry for each sensor, as in `Sensor`. A size that is not known is NaN."""

    sizes: np.ndarray
    proportional: np.ndarray
    memory: np.ndarray


class Subject(NamedTuple):
    """Each array has an entry for each start, and then for each parameter.

    The values of a `mechanistic` model keep their signs, and expressions can name them.
    """

    field: Dynamics
    names: tuple[str, ...]
    findings: Findings
    unknown: np.ndarray
    mechanistic: bool
    notes: tuple[str, ...] = ()

    @property
    def values(self) -> np.ndarray:
        return self.findings.values

    def members(self, spread: float, random: np.random.Generator) -> np.ndarray:
        """The values themselves, and some plausible others around them."""
        wider = np.diag(spread * np.nan_to_num(self.values))
        factor = np.hstack([self.findings.plausible, wider]) * self.unknown[:, None]
        if not factor.any():
            return self.values[None]
        draws = random.normal(size=(_MEMBERS - 1, factor.shape[1]))
        draws -= draws.mean(axis=0)
        moves = np.vstack([0 * self.values, draws / draws.std(axis=0) @ factor.T])
        bent = self.values * np.exp(ratio(moves, self.values).clip(-2, 2))
        return np.asarray(bent if self.mechanistic else self.values + moves)

    def precision(self) -> np.ndarray:
        """The information about the unknowns in the data that the model was fitted to."""
        if (covariance := self.findings.covariance) is None:
            raise ValueError("pooled needs a fit with a covariance, and the terms that it has.")
        errors = np.sqrt(np.nan_to_num(np.diag(covariance), posinf=0.0))
        units = np.outer(errors, errors)
        inverse = np.linalg.pinv(ratio(covariance, units), 1e-14, hermitian=True)
        return np.asarray(ratio(inverse, units)[np.ix_(self.unknown, self.unknown)])

    def noise(self, rig: Rig) -> SensorNoise:
        """As the rig states it, or else as the fit found it. Its memory is always the fit's."""
        sensors, fitted = self.field.sensors, self.findings.sensors
        stated = noise_by_name(rig.noise, sensors, sensors)
        read = rig.sensors if isinstance(rig.sensors, tuple) else sensors
        if (stated or fitted) and (missing := [n for n in read if n not in (*stated, *fitted)]):
            raise ValueError(f"The noise of {missing[0]} is needed too, to weigh the sensors.")
        rows = []
        for name in sensors:
            found = fitted.get(name, Sensor(0, math.nan, math.nan, proportional=False))
            kind = stated.get(name, Noise(None, found.proportional))
            if kind.shared or kind.law not in ("", "lognormal"):
                raise ValueError(
                    "A rig's noise is a standard deviation, a share such as '2%', 'constant' or "
                    f"'proportional', not {kind.shared or kind.law!r}."
                )
            size = found.noise if kind.proportional == found.proportional else math.nan
            size = size if kind.size is None else float(kind.size)
            rows.append((size if name in read else 1.0, kind.proportional, found.memory))
        return SensorNoise(*map(np.array, zip(*rows, strict=True)))


def subject_of(
    model: Model | Mechanism | Fit | Estimate,
    rig: Rig,
    values: Mapping[str, float] | None,
    known: Sequence[str],
    formula: str | Sequence[str] | None,
) -> Subject:
    model = Model(model) if isinstance(model, Fit | Estimate) else model
    if not isinstance(model, Model | Mechanism):
        raise TypeError("model must be a jid.Model, a jid.Mechanism, or a fit of either.")
    if values is not None and isinstance(model, Model):
        raise ValueError("A fit has values of its own; values= is for a Mechanism.")
    if model.field.axis != "t":
        raise ValueError(f"An experiment runs in time, t, but this model in {model.field.axis}.")
    field, starts = model.field, model.field.starts
    field.require_plain("A design")
    found = model.findings if isinstance(model, Model) else _guessed(field, values or {})
    if isinstance(model, Model) and isinstance(model.fit, Fit):
        if formula is not None:
            field, found = _with_terms(model.fit, field, found, formula)
        alone = len(field.targets) == 1
        names = (*starts, *(n.partition(": ")[2] if alone else n for n in field.parameters))
        # `refine` fits the start of a dense record. A few samples need a start that is known.
        unknown = np.r_[np.full(len(starts), not rig.sample_times), found.estimated[len(starts) :]]
        subject = Subject(field, names, found, unknown, mechanistic=False)
    elif formula is not None:
        raise ValueError("A formula of other terms needs a model from identify, not a mechanism.")
    else:
        # A start that the rig sets is known, and one that has a value is to be estimated.
        names = (*starts, *field.parameters)
        unknown = found.estimated & ~np.isin(names, [f"{label}(0)" for label in rig.start])
        subject = Subject(field, names, found, unknown, mechanistic=True)
        if isinstance(model, Model) and isinstance(model.fit, Estimate):
            subject = _across_runs(subject, model.fit)
    for name in [known] if isinstance(known, str) else known:
        unknown[places_of(name, names, "known")] = False
    if not 0 < unknown.sum() <= MAX_UNKNOWNS:
        raise ValueError(f"A design needs from 1 to {MAX_UNKNOWNS} unknowns, not {unknown.sum()}.")
    return subject


def _across_runs(subject: Subject, fit: Estimate) -> Subject:
    """A parameter that differed between runs may be like any of them in the next."""
    names, found, formulas = subject.names, subject.findings, fit.summary.setting.formulas
    for label, text in formulas.items():
        if stem(label) in subject.field.parameters and not text.strip().isidentifier():
            raise ValueError(f"For a design, write {label} = {text} among the model's equations.")
    runs = np.array([[x[name] for name in names] for x in map(fit.of_run, range(fit.summary.runs))])
    differ = (np.ptp(runs, axis=0) > 0) & np.isin(names, subject.field.parameters)
    if not differ.any():
        return subject
    values = np.where(differ, runs.mean(axis=0), found.values)
    scatter = (differ * (runs - values)).T / np.sqrt(len(runs) - 1)
    plausible = np.hstack([found.plausible, held_in_check(scatter, abs(values), 1.0)])
    units = np.where(differ & (found.units > 0), abs(values), found.units)
    means = few(f"{names[k]} = {values[k]:.4g}" for k in np.flatnonzero(differ))
    note = (
        f"The fit had its own values per run. The design is for their mean, {means}, and allows "
        "for their scatter. For one run alone, pass fit.model with values=fit.of_run(run)."
    )
    found = found._replace(values=values, units=units, plausible=plausible)
    return subject._replace(findings=found, notes=(note,))


def places_of(name: str, names: Sequence[str], what: str) -> list[int]:
    """A term without its target stands for its coefficient in every equation."""
    spellings = [(spelt(whole), spelt(whole.rpartition(":")[2])) for whole in names]
    if not (places := [place for place, both in enumerate(spellings) if spelt(name) in both]):
        raise ValueError(f"{what} names {name!r}, but the unknowns are {', '.join(names)}.")
    return places


def _guessed(field: Dynamics, values: Mapping[str, float]) -> Findings:
    given = {name: number(value, name) for name, value in field.by_name(values, "values").items()}
    if missing := [name for name in field.parameters if name not in given]:
        raise ValueError(f"A mechanism needs values for its parameters; {missing[0]} has none.")
    point = np.array([given.get(name, np.nan) for name in (*field.starts, *field.parameters)])
    certain = np.zeros((len(point), 0))
    return Findings(point, ~np.isnan(point), abs(np.nan_to_num(point)), certain, None, {})


def _with_terms(
    fit: Fit, field: Dynamics, found: Findings, formula: str | Sequence[str]
) -> tuple[Dynamics, Findings]:
    """The formula's new terms join the model at zero, and only its terms are estimated."""
    wanted, equations = _dictionaries(fit, field, formula), []
    places, end, estimated = list[int](), len(field.starts), [False] * len(field.starts)
    for place, each in enumerate(fit.equations):
        terms, end = wanted.get(place, {}), end + len(each.terms)
        new = {term: text for term, text in terms.items() if term not in each.expressions[1:]}
        places += [end] * len(new)
        each = replace(
            each, terms=(*each.terms, *new.values()), expressions=(*each.expressions, *new)
        )
        equations.append(replace(each, coefficients=np.pad(each.coefficients, (0, len(new)))))
        estimated += [term in terms for term in each.expressions[1:]]
    if places:
        field = dynamics_of_formulas(equations, field.functions, field.sensors)
        values, _, units, plausible = (np.insert(part, places, 0, axis=0) for part in found[:4])
        found = found._replace(values=values, units=units, plausible=plausible, covariance=None)
    return field, found._replace(estimated=np.array(estimated))


def _dictionaries(
    fit: Fit, field: Dynamics, formula: str | Sequence[str]
) -> dict[int, dict[Expression, str]]:
    """The formula's terms and their text, by the equation whose variable their target governs."""
    governed = [name for name, _ in field.orders]
    words = Vocabulary(("t",), (*governed, *field.inputs), tuple(field.functions), shifts=True)
    parsed, found = parse(formula, words), {}
    for terms, targets in parsed.blocks or [(range(len(parsed.terms)), range(len(parsed.targets)))]:
        texts = {parsed.columns[term]: parsed.terms[term] for term in terms}
        for target in (parsed.columns[len(parsed.terms) + place] for place in targets):
            # A law in discrete time has no derivative to go by.
            pairs = zip(governed, fit.equations, strict=True)
            same = [name for name, each in pairs if each.expressions[0] == target]
            if not (names := governed_by([(target, *texts)], governed) or same):
                raise ValueError(f"The formula must govern one of {', '.join(governed)}.")
            found[governed.index(names[0])] = texts
    return found
