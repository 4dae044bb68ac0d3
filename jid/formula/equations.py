"""The two ways to state `Dynamics`: as text with named parameters, and as fitted formulas."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import jax.numpy as jnp
import numpy as np

from jid.formula.dynamics import Dynamics, Source
from jid.formula.expression import (
    Call,
    Derivative,
    Expression,
    Functions,
    Name,
    Number,
    Shift,
    shift_of,
)
from jid.formula.formula import MAX_LENGTH, check_names, parse_equation
from jid.formula.orders import degree, derivatives_in, governed_by, highest_orders
from jid.formula.parsing import Vocabulary, names_in, parse_term, shifted_names_in, vocabulary_of

MAX_NAMES = 300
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
    """From equations `left = right`. A name that is no state, input or time is a parameter."""
    texts = [*equations, *(observe or {}).values()]
    if not equations or not all(isinstance(text, str) for text in texts):
        raise TypeError("A mechanism is a list of equations as text, such as 'dt(x) = -k*x'.")
    if max(len(texts), len(inputs)) > MAX_NAMES or max(map(len, texts)) > MAX_LENGTH:
        raise ValueError(
            f"A mechanism may have {MAX_NAMES} equations and sensors at most, each of up to "
            f"{MAX_LENGTH:,} characters."
        )
    check_names(["t", *inputs, *(observe or ())])
    # An equals sign would hide the name before it, as that of a keyword argument.
    named = names_in(" , ".join(text.replace("=", ",", 1) for text in texts))
    called = shifted_names_in(" , ".join(texts))
    late = [name for name in inputs if name in called]
    names = [name for name in dict.fromkeys([*named, *late]) if name not in ("t", "pi")]
    if wrong := [name for name in called if name not in (*inputs, *functions, "dt")]:
        raise ValueError(
            f"{wrong[0]}(t…) needs {wrong[0]!r} among the inputs or the functions. Write a "
            "state without (t); only an input can have a delay."
        )
    if len(names) > MAX_NAMES:
        raise ValueError(f"A mechanism may have {MAX_NAMES} names at most.")
    if unused := [name for name in inputs if name not in names]:
        raise ValueError(f"The input {unused[0]!r} appears in no equation or sensor.")

    words, delayed = Vocabulary(("t",), tuple(names), (*functions, *late)), dict[str, Source]()

    def named_delays(part: Expression) -> Expression:
        return _rewritten(part, lambda node: _named_delay(node, late, delayed))

    sides = [tuple(map(named_delays, _sides(text, words))) for text in equations]
    governed = governed_by(sides, [name for name in names if name not in inputs])
    if len(governed) < len(sides):
        raise ValueError(
            "Each equation needs the derivative of a state of its own, as in 'dt(x) = -k*x'. "
            "Write a quantity that has none out where it is used."
        )
    sensors = {name: name for name in governed} if observe is None else observe
    outputs = {name: named_delays(parse_term(text, words)) for name, text in sensors.items()}
    used = highest_orders([*(part for side in sides for part in side), *outputs.values()])
    sources = {name: Source(name, 0.0) for name in inputs if name in used} | delayed
    parameters = tuple(name for name in names if name not in (*governed, *inputs))
    field = Dynamics(
        values=np.zeros(len(parameters)),
        functions=dict(functions),
        parameters=parameters,
        targets=tuple(side[0] for side in sides),
        terms=tuple(side[1:] for side in sides),
        orders=_orders(sides, governed),
        inputs=tuple(inputs),
        forcings=tuple(sources),
        sources=tuple(sources.values()),
        outputs=tuple(outputs.items()),
    )
    _check_mechanism(field)
    return field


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
    discrete = not axes and any(shift_of(name).by for name in words.variables)
    if len(axes) != 1 and not discrete:
        listed = " and ".join(f"d{axis}" for axis in axes) or "no derivative"
        raise ValueError(f"Only an ODE can be simulated, but these equations have {listed}.")
    (axis,) = axes or formulas[0].vocabulary.axes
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


def _rewritten(expression: Expression, rewrite: Callable[[Expression], Expression]) -> Expression:
    """After `rewrite` on each node, from the leaves up."""
    match expression:
        case Call(name, arguments):
            expression = Call(name, tuple(_rewritten(part, rewrite) for part in arguments))
        case Derivative(_, _, operand):
            expression = replace(expression, operand=_rewritten(operand, rewrite))
    return rewrite(expression)


def _named_delay(node: Expression, inputs: Sequence[str], sources: dict[str, Source]) -> Expression:
    """A name in place of a call of an input. `sources` gains what the name stands for."""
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

    return tuple(_rewritten(part, earlier) for part in side)


def _sides(text: str, words: Vocabulary) -> Side:
    if "~" in text or "=" not in text:
        raise ValueError(
            f"Write {text[:80]!r} with '=' and named parameters, as in 'dt(x) = -k*x'."
        )
    difference = parse_equation(text, words)
    assert isinstance(difference, Call)
    return difference.arguments
