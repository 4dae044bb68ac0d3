"""The two ways to state `Dynamics`: as text with named parameters, and as fitted formulas."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import jax.numpy as jnp
import numpy as np

from jid.formula.dynamics import Dynamics, Source
from jid.formula.events import Event, LookBack
from jid.formula.expression import (
    Call,
    Expression,
    Functions,
    Name,
    Number,
    Shift,
    shift_of,
)
from jid.formula.formula import check_names
from jid.formula.logic import truth
from jid.formula.orders import degree, derivatives_in, governed_by, highest_orders
from jid.formula.parsing import MAX_SIDE_LENGTH, Vocabulary, vocabulary_of
from jid.formula.statements import late_names, parsed, plain_names, statement_of
from jid.formula.substitution import names_of, resolved, rewritten, substituted
from jid.runtime.arrays import changed

MAX_NAMES = 3_000
# An equation's target, and then its terms.
Side = tuple[Expression, ...]


class FittedFormula(Protocol):
    """target = Σ coefficients · terms. `expressions` holds the parsed target and terms."""

    target: str
    terms: tuple[str, ...]
    expressions: Side
    vocabulary: Vocabulary
    coefficients: np.ndarray


def dynamics_of_text(
    equations: Sequence[str],
    observe: Mapping[str, str] | None,
    inputs: Sequence[str],
    functions: Functions,
) -> Dynamics:
    """From equations, named expressions and events. Any other name is a parameter."""
    sensor_texts = list((observe or {}).values())
    _check_texts(equations, sensor_texts, inputs)
    check_names(["t", *inputs, *(observe or ())])
    statements = list(map(statement_of, equations))
    texts = [*(text for each in statements for text in each.texts), *sensor_texts]
    called = late_names(texts, functions)
    names = list(dict.fromkeys([*plain_names(texts), *called]))
    if len(names) > MAX_NAMES:
        raise ValueError(f"A mechanism may have {MAX_NAMES:,} names at most.")
    if unused := [name for name in inputs if name not in names]:
        raise ValueError(f"The input {unused[0]!r} appears in no equation or sensor.")
    late = dict[str, Source]()

    def read(text: str) -> Expression:
        tree = parsed(text, (*functions, *called))
        return rewritten(tree, lambda node: _named_delay(node, called, late))

    pairs = [tuple(map(read, each.sides[0])) for each in statements if not each.trigger]
    sides, meanings = _with_definitions(pairs, inputs)

    def whole(text: str) -> Expression:
        return substituted(read(text), meanings)

    governed = governed_by(sides, [name for name in names if name not in inputs])
    if len(governed) < len(sides) or not sides:
        raise ValueError(
            "Each equation needs the derivative of a state of its own, as in 'dt(x) = -k*x', or "
            "names an expression, as in 'flow = k*x'."
        )
    sensors = {name: name for name in governed} if observe is None else observe
    field = Dynamics(
        values=np.zeros(0),
        functions=dict(functions),
        parameters=(),
        targets=tuple(side[0] for side in sides),
        terms=tuple(side[1:] for side in sides),
        orders=_orders(sides, governed),
        inputs=tuple(inputs),
        forcings=(),
        sources=(),
        outputs=tuple((name, whole(text)) for name, text in sensors.items()),
        definitions=tuple(meanings.items()),
    )
    events = tuple(
        _event(truth(whole(trigger)), [tuple(map(whole, pair)) for pair in changes], field)
        for trigger, changes in statements
        if trigger
    )
    field = changed(field, events=events)
    delayed = {name: source for name, source in late.items() if source.variable in inputs}
    recalls = _recalls({n: s for n, s in late.items() if n not in delayed}, field)
    field = changed(field, recalls=recalls)
    used = {*names_of(field.expressions), *(lag for _, lag in delayed.values())}
    sources = {name: Source(name, 0.0) for name in inputs if name in used} | delayed
    parameters = tuple(n for n in names if n in used and n not in (*governed, *inputs, *meanings))
    field = changed(field, values=np.zeros(len(parameters)), parameters=parameters)
    field = changed(field, forcings=tuple(sources), sources=tuple(sources.values()))
    _check_mechanism(field)
    return field


def _check_texts(equations: Sequence[str], sensors: Sequence[str], inputs: Sequence[str]) -> None:
    texts = [*equations, *sensors]
    if not equations or not all(isinstance(text, str) for text in texts):
        raise TypeError("A mechanism is a list of equations as text, such as 'dt(x) = -k*x'.")
    if max(len(texts), len(inputs)) > MAX_NAMES:
        raise ValueError(f"A mechanism may have {MAX_NAMES:,} equations and sensors at most.")
    if len(longest := max(texts, key=len)) > MAX_SIDE_LENGTH:
        raise ValueError(
            f"An equation may have {MAX_SIDE_LENGTH:,} characters at most, but the one that "
            f"begins {longest[:40]!r} has more. Give names to parts of it."
        )


def _with_definitions(
    pairs: Sequence[Side], inputs: Sequence[str]
) -> tuple[list[Side], dict[str, Expression]]:
    """The equations with the named expressions written out, and those by name.

    `g = dt(q, 2) + k*q` names nothing, unless another equation governs q.
    """
    named = [p[0].name if isinstance(p[0], Name) and p[0].name not in inputs else "" for p in pairs]
    others = [pair for pair, name in zip(pairs, named, strict=True) if not name]
    governed = governed_by(others, [n for n in names_of(sum(others, ())) if n not in inputs])
    settled, sides = {"t", *inputs, *governed, *named}, []
    definitions: dict[str, Expression] = {}
    for pair, name in zip(pairs, named, strict=True):
        if not name or any(k and n not in settled for n, k in highest_orders(pair[1:]).items()):
            sides.append(pair)
        elif name in (*definitions, *governed, "t"):
            raise ValueError(f"{name!r} already has a meaning, so it cannot name an expression.")
        else:
            definitions[name] = pair[1]
    meanings = resolved(definitions)
    return [tuple(substituted(part, meanings) for part in side) for side in sides], meanings


def _event(trigger: Expression, changes: Sequence[Side], field: Dynamics) -> Event:
    entries = field.entries
    if not changes or any(target not in entries for target, _ in changes):
        raise ValueError("An event gives new values to states, as in 'when t > lag: x = x + dose'.")
    return Event(trigger, tuple((entries.index(target), value) for target, value in changes))


def _recalls(late: Mapping[str, Source], field: Dynamics) -> tuple[LookBack, ...]:
    meanings = {name: Name(name) for name, _ in field.orders} | dict(field.definitions)
    recalled = (meanings[variable] for variable, _ in late.values() if variable in meanings)
    misplaced = names_of([*field.motion, *recalled])
    for name, (variable, lag) in late.items():
        if name in misplaced or variable not in meanings:
            raise ValueError(
                f"{variable}(t…) needs {variable!r} among the inputs or the functions. In an "
                "equation only an input can have a delay, and a sensor may look back on a state."
            )
        if isinstance(lag, str) or lag < 0:
            raise ValueError(f"A sensor looks back by a number, as in {variable}(t - 7).")
    read = names_of(part for _, part in field.outputs)
    return tuple(LookBack(n, meanings[x], float(lag)) for n, (x, lag) in late.items() if n in read)


def _check_mechanism(field: Dynamics) -> None:
    if any(isinstance(lag, str) and lag not in field.parameters for _, lag in field.sources):
        raise ValueError("A delay must be a number or a parameter, and no state or input.")
    if not field.outputs:
        raise ValueError("observe must name at least one sensor, as in {'y': 'x'}.")
    for node in derivatives_in(field.expressions):
        if isinstance(node.operand, Name) and node.operand.name in field.parameters:
            raise ValueError(
                f"{node.operand.name!r} is differentiated, so it needs an equation of its own "
                "or a place among the inputs."
            )
    seen = highest_orders(part for _, part in field.outputs)
    if any(seen.get(name, 0) > order for name, order in field.orders):
        raise ValueError("A sensor may see no higher derivative than the equations have.")


def dynamics_of_formulas(
    formulas: Sequence[FittedFormula],
    functions: Functions | None = None,
    states: Sequence[str] | None = None,
) -> Dynamics:
    """The parameters are the coefficients, named `target: term`. Each variable is a sensor."""
    words, functions = vocabulary_of(formulas), dict(functions or {})
    if missing := [name for name in words.functions if name not in functions]:
        raise ValueError(
            f"Unknown function {missing[0]!r}: a fit holds no code, so give functions= again."
        )
    sides = [each.expressions for each in formulas]
    axes = dict.fromkeys(
        each.vocabulary.axes[node.axis]
        for each in formulas
        for node in derivatives_in(each.expressions)
    )
    # A law with no memory runs from sample to sample too. Once saved, it names no axis.
    given = formulas[0].vocabulary.axes or ("t",)
    static = given == ("t",) and all(isinstance(x[0], Name) for x in sides)
    discrete = not axes and (static or any(shift_of(name).by for name in words.variables))
    if len(axes) != 1 and not discrete:
        listed = " and ".join(f"d{axis}" for axis in axes) or "no derivative"
        raise ValueError(f"Only an ODE can be simulated, but these equations have {listed}.")
    (axis,) = axes or given
    if discrete:
        sides = [_at_its_target(side, axis) for side in sides]
        governed = [side[0].name for side in sides if isinstance(side[0], Name)]
        orders = tuple((name, 1) for name in governed)
        names = highest_orders(term for side in sides for term in side[1:])
        forcings = [name for name in names if name != axis]
    else:
        variables = [name for name in (*words.variables, *words.axes) if name != axis]
        governed = list(states or governed_by(sides, variables))
        orders = _orders(sides, governed)
        forcings = [name for name in variables if name not in governed]
    sources = [Source(variable, -by) for variable, _, by in map(shift_of, forcings)]
    looks_ahead = any(float(lag) <= 0 for variable, lag in sources if variable in governed)
    if discrete and (looks_ahead or len(set(governed)) != len(sides)):
        raise ValueError(
            "To be simulated, a law in discrete time must give each variable once, from its "
            "earlier values, as z(t + 1) ~ z + z(t - 1) does."
        )
    if looks_ahead or any(shift_of(name).by for name in governed):
        raise ValueError(
            "To be simulated, an equation must give a derivative at t itself, as "
            "dt(x) ~ x(t - 1) does, and no state may be read later than that."
        )
    parameters: list[str] = []
    terms = []
    for place, (formula, side) in enumerate(zip(formulas, sides, strict=True)):
        repeats = [each.target for each in formulas[:place]].count(formula.target)
        target = f"{formula.target} #{repeats + 1}" if repeats else formula.target
        coefficients = [f"{target}: {term}" for term in formula.terms]
        pairs = zip(coefficients, side[1:], strict=True)
        terms.append(tuple(Call("*", (Name(name), term)) for name, term in pairs))
        parameters += coefficients
    return Dynamics(
        values=jnp.asarray(np.concatenate([each.coefficients for each in formulas])),
        functions=functions,
        parameters=tuple(parameters),
        targets=tuple(side[0] for side in sides),
        terms=tuple(terms),
        orders=orders,
        inputs=tuple(dict.fromkeys(name for name, _ in sources if name not in governed)),
        forcings=tuple(forcings),
        sources=tuple(sources),
        outputs=tuple((name, Name(name)) for name in governed),
        axis=axis,
        discrete=discrete,
    )


def _orders(sides: Sequence[Side], governed: Sequence[str]) -> tuple[tuple[str, int], ...]:
    parts = [part for side in sides for part in side]
    highest = highest_orders(parts)
    if len(set(governed)) != len(sides) or not all(highest.get(name) for name in governed):
        raise ValueError(
            "A model needs one equation for each differentiated variable, such as "
            "dt(x) ~ … or f ~ dt(q, 2) + …, and no other."
        )
    orders = {name: highest[name] for name in governed}
    if any(degree(part, orders) > 1 for part in parts):
        raise ValueError("To be simulated, equations must be linear in the highest derivatives.")
    return tuple(orders.items())


def _named_delay(node: Expression, inputs: Sequence[str], sources: dict[str, Source]) -> Expression:
    """A name in place of a call of an input or a state. `sources` gains what it stands for."""
    match node:
        case Call(name, (Name("t"),)) if name in inputs:
            return Name(name)
        case Call(name, (Call("-", (Name("t"), Name(lag) | Number(lag))),)) if name in inputs:
            sources[f"{name}(t-{lag})"] = Source(name, lag)
            return Name(f"{name}(t-{lag})")
        case Call(name) if name in inputs:
            raise ValueError(f"A delay is a number or a parameter, as in {name}(t - tau).")
    return node


def _at_its_target(side: Side, axis: str) -> Side:
    """A law in discrete time, shifted so that its target stands at the present."""
    lead = shift_of(side[0].name).by if isinstance(side[0], Name) else 0.0

    def earlier(node: Expression) -> Expression:
        if not isinstance(node, Name) or not lead:
            return node
        if node.name == axis:
            return Call("-", (node, Number(lead)))
        variable, _, by = shift_of(node.name)
        return Name(variable if by == lead else str(Shift(variable, axis, by - lead)))

    return tuple(rewritten(part, earlier) for part in side)
