"""A model's dynamics with all that the runs of one fit add to them.

- `actions` are events that happen at each row where their trigger holds: starts that are
  expressions, doses, and the storing of what a sensor will look back on.
- The last `memory` entries of the state hold what was stored, and then whether each event's trigger
  was true. So a run can be taken up again from its state alone.
- `deviations` holds that of each sensor's noise, if any is stated as an expression.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from jid.formula.dynamics import Dynamics, Source
from jid.formula.events import REST, ROW, Event, is_fleeting
from jid.formula.expression import Call, Derivative, Expression, Name, Number
from jid.formula.logic import equal, piecewise, truth
from jid.formula.parsing import NAME
from jid.formula.statements import parsed
from jid.formula.substitution import names_of, resolved, substituted
from jid.runtime.arrays import changed


def expression_in(
    field: Dynamics, text: str, meanings: Mapping[str, Expression] | None = None
) -> Expression:
    """It may use the model's names and new ones. `x(0)` is read as `x`."""
    text = re.sub(rf"\b({NAME})\s*\(0\)", lambda m: m[1] if m[1] in field.states else m[0], text)
    tree = parsed(text, tuple(field.functions))
    return substituted(tree, {**dict(field.definitions), **(meanings or {})})


def chosen(selector: str, options: Sequence[Expression], otherwise: Expression) -> Expression:
    """The option whose number, from one, the `selector` holds."""
    tests = (equal(Name(selector), Number(k + 1.0)) for k in range(len(options)))
    return piecewise([*(x for pair in zip(options, tests, strict=True) for x in pair), otherwise])


def store_cue(recall: str) -> str:
    """It holds the number of the place in which a row stores. The recall's own name reads."""
    return f"#store {recall}"


def extended(
    field: Dynamics,
    formulas: Mapping[str, Expression],
    doses: Mapping[int, tuple[str, Expression]],
    deviations: Sequence[Expression],
    places: Mapping[str, int],
    cues: Sequence[str],
    settles: bool,
) -> Dynamics:
    """Any name that is new becomes a parameter.

    Args:
        formulas: For some parameters and starts. In each, `#` stands for that unknown's own value.
        doses: For some entries of the state, the cue of the amounts, and what is added.
        places: For each recall, how many values must be kept at once.
        cues: The names that the rows hold exactly.
    """
    if not (formulas or doses or deviations or cues or settles or field.events or field.recalls):
        return field
    _require_lasting_triggers(field)
    entries, labels = field.entries, dict(zip(field.starts, field.states, strict=True))
    starts = _resolved({labels[n]: x for n, x in formulas.items() if n in labels}, field)
    meanings = _resolved({n: x for n, x in formulas.items() if n not in labels}, field)
    if not set(names_of(meanings.values())).isdisjoint(field.states):
        raise ValueError("In known, a parameter cannot depend on a state: name that in the model.")
    if late := [lag for _, lag in field.sources if lag in meanings]:
        raise ValueError(f"The delay {late[0]} can be a number or a name, but no expression.")

    changes = tuple((field.states.index(label), value) for label, value in starts.items())
    actions = [Event(Call("<", (Number(1.5), Name(ROW))), changes)] if starts else []
    for entry, (amounts, added) in doses.items():
        actions.append(Event(truth(Name(amounts)), ((entry, Call("+", (entries[entry], added))),)))
    memory, cues, recalled = list[str](), list(cues), {}
    for name, expression, _ in field.recalls:
        kept = [f"#{name} {place}" for place in range(places[name])]
        for place in range(len(kept)):
            due = equal(Name(store_cue(name)), Number(place + 1.0))
            actions.append(Event(due, ((len(entries) + len(memory) + place, expression),)))
        recalled[name] = chosen(name, list(map(Name, kept)), Number(np.nan))
        memory, cues = memory + kept, [*cues, name, store_cue(name)]
    memory += [f"#fired {place}" for place in range(len(field.events))]

    def whole(part: Expression) -> Expression:
        return substituted(part, meanings | recalled)

    field = changed(
        field,
        targets=(*map(whole, field.targets), *(Derivative(0, 1, Name(name)) for name in memory)),
        terms=(*(tuple(map(whole, side)) for side in field.terms), *[(Number(0.0),)] * len(memory)),
        orders=(*field.orders, *((name, 1) for name in memory)),
        outputs=tuple((name, whole(part)) for name, part in field.outputs),
        events=tuple(event.mapped(whole) for event in field.events),
        actions=tuple(action.mapped(whole) for action in actions),
        deviations=tuple(map(whole, deviations)),
        cues=(ROW, REST, *cues) if actions or cues or settles or field.events else (),
        memory=len(memory),
        settles=settles,
        recalls=(),
    )
    return _with_new_names(field)


def _require_lasting_triggers(field: Dynamics) -> None:
    """No step would land on the one instant at which such a trigger is true."""
    sides = zip(field.targets, field.terms, strict=True)
    still = [target for target, terms in sides if terms == (Number(0.0),)]
    moving = [name for name, _ in field.orders if Derivative(0, 1, Name(name)) not in still]
    if any(is_fleeting(event.trigger, {field.axis, *moving}) for event in field.events):
        raise ValueError(
            "An event cannot wait for the time, or a state that moves, to equal a value. Write "
            "its trigger with >= or <= in place of ==, as in 'when t >= 2.5: x = x + 1'."
        )


def _resolved(formulas: Mapping[str, Expression], field: Dynamics) -> dict[str, Expression]:
    own = {f"#{n}": x for n, x in zip(field.states, field.entries, strict=True)}
    own |= {f"#{name}": Name(name) for name in formulas if name not in field.states}
    marked = {name: substituted(x, {"#": Name(f"#{name}")}) for name, x in formulas.items()}
    return {name: substituted(x, own) for name, x in resolved(marked).items()}


def _with_new_names(field: Dynamics) -> Dynamics:
    used, sources = names_of(field.expressions), zip(field.forcings, field.sources, strict=True)
    every = dict(sources) | {name: Source(name, 0.0) for name in field.inputs if name in used}
    forcings = {name: source for name, source in every.items() if name not in field.cues}
    taken = {field.axis, *field.parameters, *forcings, *field.cues, *dict(field.orders)}
    new = [name for name in used if name not in taken]
    return changed(
        field,
        values=np.r_[field.values, np.zeros(len(new))],
        parameters=(*field.parameters, *new),
        inputs=tuple(name for name in field.inputs if name not in field.cues),
        forcings=tuple(forcings),
        sources=tuple(forcings.values()),
    )
