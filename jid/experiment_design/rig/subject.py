"""`Subject`: a `Model`, a `Mechanism` or an `Estimate`, in the one form that a design needs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from jid.experiment_design.rig.rig import Noise, Rig, spelt
from jid.formula.dynamics import Dynamics, governed_by
from jid.formula.expression import shift_of
from jid.formula.formula import parse
from jid.formula.parsing import Vocabulary, vocabulary_of
from jid.models.equation import plausible_factor, shown_terms
from jid.models.estimate import Estimate
from jid.models.fit import Fit
from jid.models.mechanism import Mechanism
from jid.models.model import Model
from jid.runtime.arrays import changed, ratio
from jid.shooting.problem import number

MAX_UNKNOWNS = 100
_MEMBERS = 8
# A value is clear of zero from this many standard errors.
_CLEAR = 3.0
# Plausible values spread by this share at most, in any direction.
_WIDEST = 0.3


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
    model = Model(model) if isinstance(model, Fit) else model
    if values is not None and isinstance(model, Model | Estimate):
        raise ValueError("A fit has values of its own; values= is for a Mechanism.")
    if isinstance(model, Model):
        subject = _of_model(model, formula, dense=not rig.sample_times)
    elif formula is not None:
        raise ValueError("A formula of other terms needs a model from identify, not a mechanism.")
    elif isinstance(model, Mechanism):
        subject = _of_mechanism(model, values or {}, rig)
    elif isinstance(model, Estimate):
        subject = _of_estimate(model, rig)
    else:
        raise TypeError("model must be a jid.Model, a jid.Mechanism, or a fit of either.")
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


def _of_model(model: Model, formula: str | Sequence[str] | None, dense: bool) -> Subject:
    """`refine` fits the start of a `dense` record. A few samples need a start that is known."""
    field, equations = model.field, model.fit.equations
    if any(shift_of(name).by for name in vocabulary_of(equations).variables):
        raise ValueError("A design needs an ODE, but this model has shifts in time.")
    if field.axis != "t":
        raise ValueError(f"An experiment runs in time, t, but this model in {field.axis}.")
    wanted = {} if formula is None else _dictionaries(field, formula)
    rows: list[tuple[Any, ...]] = []
    sides, factors = [], []
    for place, each in enumerate(equations):
        terms, own = each.expressions[1:], wanted.get(place, {})
        sides.append((*terms, *(term for term in own if term not in terms)))
        extra = len(sides[-1]) - len(terms)
        texts = [*each.terms, *(own[term] for term in sides[-1][len(terms) :])]
        # A term that is not clear of zero is measured against the size at which it would matter.
        real = np.isin(np.arange(len(terms)), shown_terms(each).places)
        units = np.pad(np.where(real, abs(each.coefficients), each.scales), (0, extra))
        prefix = f"{each.target}: " * (len(equations) > 1)
        free = (formula is None or term in own for term in sides[-1])
        values = np.pad(each.coefficients, (0, extra))
        rows += zip([prefix + text for text in texts], values, free, units, strict=True)
        factors.append(np.pad(plausible_factor(each), ((0, extra), (0, 0))))
    starts = [(f"{label}(0)", np.nan, dense, 0.0) for label in field.states]
    names, values, unknown, units = map(np.array, zip(*starts, *rows, strict=True))
    width, count = max(own.shape[1] for own in factors), len(starts)
    factor = np.vstack([np.pad(own, ((0, 0), (0, width - own.shape[1]))) for own in factors])
    covariance = scipy.linalg.block_diag(np.diag([np.inf] * count), model.fit.covariance)
    return Subject(
        changed(field, terms=tuple(sides), coefficients=()),
        tuple(names.tolist()),
        values,
        unknown,
        unknown & (np.arange(len(names)) >= count),
        np.nan_to_num(units, posinf=0.0),
        np.pad(factor, ((count, 0), (0, 0))),
        False,
        covariance if len(covariance) == len(names) and not np.isnan(covariance).any() else None,
        {},
    )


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


def _of_mechanism(model: Mechanism, given: Mapping[str, float], rig: Rig) -> Subject:
    """A start that the rig sets is known, and one that has a value is to be estimated."""
    names, given = (
        (*model.starts, *model.parameters),
        {name: number(own, name) for name, own in model.by_name(given, "values").items()},
    )
    if missing := [name for name in model.parameters if name not in given]:
        raise ValueError(f"A mechanism needs values for its parameters; {missing[0]} has none.")
    values = np.array([given.get(name, np.nan) for name in names], float)
    unknown = ~np.isnan(values) & ~np.isin(names, [f"{label}(0)" for label in rig.start])
    units, certain = abs(np.nan_to_num(values)), np.zeros((len(names), 0))
    return Subject(model.field, names, values, unknown, unknown, units, certain, True, None, {})


def _of_estimate(fit: Estimate, rig: Rig) -> Subject:
    """The next run is like the first of the fit, and the same things are known of it."""
    subject = _of_mechanism(fit.model, fit.of_run(), rig)
    shared, own = (
        np.equal.outer([name + run for name in subject.names], fit.unknowns) for run in ("", "[0]")
    )
    chosen, sizes = shared | own, abs(subject.values)
    errors = np.where(chosen, list(fit.standard_errors.values()), 0.0).sum(axis=1)
    left, spreads, _ = np.linalg.svd(ratio(chosen @ fit.summary.factor, sizes[:, None]), False)
    # Only a parameter that all runs share carries its precision over to the next.
    lasting = shared.any(axis=1) & np.isin(subject.names, fit.model.parameters) & (errors < np.inf)
    factor = lasting[:, None] * chosen @ fit.summary.factor
    unknown = subject.unknown & chosen.any(axis=1)
    return subject._replace(
        unknown=unknown,
        reported=unknown,
        units=np.where(sizes > _CLEAR * errors, sizes, 0.0),
        factor=sizes[:, None] * left * spreads / np.hypot(1, spreads / _WIDEST),
        covariance=factor @ factor.T + np.diag(np.where(lasting, 0.0, np.inf)),
        noise={
            name: Noise(0.0, own.noise) if own.proportional else Noise(own.noise, 0.0)
            for name, own in fit.summary.sensors.items()
        },
    )
