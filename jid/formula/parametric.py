"""ODEs with named parameters, and the expressions of their state that sensors measure."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.formula.dynamics import Dynamics, Forcings, Jets, forcing, governed_by
from jid.formula.expression import (
    Call,
    Derivative,
    Expression,
    Functions,
    Name,
    Number,
    may_kink,
    nodes,
)
from jid.formula.formula import MAX_LENGTH, check_names, parse_equation
from jid.formula.parsing import Vocabulary, names_in, parse_term, shifted_names_in
from jid.runtime.arrays import changed

MAX_NAMES = 300


class _Sides(NamedTuple):
    """left = 1 · right, as `Dynamics` reads an equation."""

    expressions: tuple[Expression, ...]
    vocabulary: Vocabulary
    coefficients: np.ndarray = np.ones(1)


class ParametricDynamics(Dynamics):
    """Equations `left = right`. A name that is no state, input or time is a parameter.

    An input with a delay, as in `u(t - tau)`, is a forcing of its own. The caller supplies it
    already late, and only the derivative by the delay is added here.

    Attributes:
        written: Each equation's sides, in which a delay is still a call.
        sources: For each forcing, its input and its delay: a parameter's name, or a number.
    """

    values: Sequence[Array]
    parameters: tuple[str, ...] = eqx.field(static=True)
    inputs: tuple[str, ...] = eqx.field(static=True)
    sources: tuple[tuple[str, str | float], ...] = eqx.field(static=True)
    written: tuple[tuple[Expression, ...], ...] = eqx.field(static=True)
    outputs: tuple[tuple[str, Expression], ...] = eqx.field(static=True)

    def __init__(
        self,
        equations: Sequence[str],
        observe: Mapping[str, str] | None,
        inputs: Sequence[str],
        functions: Functions,
    ) -> None:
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
        words = Vocabulary(("t",), tuple(names), (*functions, *late))
        self.written = tuple(_sides(text, words) for text in equations)
        sources: dict[str, tuple[str, str | float]] = {}
        sides = [tuple(_delayed(part, late, sources) for part in own) for own in self.written]
        governed = governed_by(sides, [name for name in names if name not in inputs])
        if len(governed) < len(sides):
            raise ValueError(
                "Each equation needs the derivative of a state of its own, as in 'dt(x) = -k*x'. "
                "Write a quantity that has none out where it is used."
            )
        words = replace(words, functions=tuple(functions))
        super().__init__([_Sides(own, words) for own in sides], functions, governed)

        self.parameters = tuple(name for name in names if name not in (*governed, *inputs))
        self.values = [np.zeros(())] * len(self.parameters)  # type: ignore[list-item]
        sensors = {name: name for name in governed} if observe is None else observe
        words = replace(words, functions=(*functions, *late))
        self.outputs = tuple(
            (name, _delayed(parse_term(text, words), late, sources))
            for name, text in sensors.items()
        )
        parts = [*(part for side in sides for part in side), *self._observed]
        used = {node.name for part in parts for node in nodes(part) if isinstance(node, Name)}
        sources = {name: (name, 0.0) for name in inputs if name in used} | sources
        self.inputs, self.forcings = tuple(inputs), tuple(sources)
        self.sources = tuple(sources.values())
        if any(isinstance(lag, str) and lag not in self.parameters for _, lag in self.sources):
            raise ValueError("A delay must be a number or a parameter, and no state or input.")
        if not self.outputs:
            raise ValueError("observe must name at least one sensor, as in {'y': 'x'}.")
        for node in self._derivatives(*parts):
            if isinstance(node.operand, Name) and node.operand.name in self.parameters:
                raise ValueError(
                    f"{node.operand.name!r} is differentiated, so it needs an equation of its own "
                    "or a place among the inputs."
                )
        orders = dict(self.orders)
        for node in self._derivatives(*self._observed):
            own = [part.name for part in nodes(node) if isinstance(part, Name)]
            if sum(part.order for part in self._derivatives(node)) > min(
                (orders[name] for name in own if name in orders), default=np.inf
            ):
                raise ValueError("A sensor may see no higher derivative than the equations have.")

    @property
    def sensors(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.outputs)

    @property
    def measured(self) -> np.ndarray:
        """`(states, sensors)`: whether a sensor reads just that entry of the state."""
        return np.array([[own == part for part in self._observed] for own in self.entries])

    @property
    def entries(self) -> list[Expression]:
        """The state, as a formula spells it."""
        return [
            Derivative(0, k, Name(name)) if k else Name(name)
            for name, order in self.orders
            for k in range(order)
        ]

    @property
    def differentiated_forcings(self) -> set[str]:
        seen = (part for node in self._derivatives(*self._observed) for part in nodes(node))
        names = {part.name for part in seen if isinstance(part, Name)}
        return super().differentiated_forcings | (names & set(self.forcings))

    @property
    def movable_kinks(self) -> bool:
        inside = (node for kink in filter(may_kink, self._nodes) for node in nodes(kink))
        return any(isinstance(node, Name) and node.name in self.parameters for node in inside)

    @property
    def moments(self) -> list[str]:
        """The parameters that are readings of the clock, as in `sign(t - onset)`."""
        found = set(self._nodes)
        return [
            name
            for name in self.parameters
            if found & {Call("-", (Name("t"), Name(name))), Call("-", (Name(name), Name("t")))}
        ]

    def lags(self, values: Any) -> list[Any]:
        places = {name: place for place, name in enumerate(self.parameters)}
        found = [values[places[lag]] if isinstance(lag, str) else lag for _, lag in self.sources]
        return found if any(lag for _, lag in self.sources) else []

    def with_values(self, values: Sequence[Array], blur: Sequence[Array] | None = None) -> Self:
        """The same with these values of the parameters."""
        return changed(self, values=list(values), blur=blur)

    def observe(self, t: Array, state: Sequence[Array], forcings: Forcings | None) -> list[Array]:
        whole = any(node not in self.entries for node in self._derivatives(*self._observed))
        jets = self._jets(t, state, forcings) if whole else self._grouped(state)
        return [jnp.asarray(self._value(part, t, jets, forcings)) for part in self._observed]

    @property
    def _observed(self) -> list[Expression]:
        return [expression for _, expression in self.outputs]

    @property
    def _nodes(self) -> list[Expression]:
        parts = [*self.targets, *(side[0] for side in self.terms), *self._observed]
        return [node for part in parts for node in nodes(part)]

    @staticmethod
    def _derivatives(*expressions: Expression) -> list[Derivative]:
        return [n for part in expressions for n in nodes(part) if isinstance(n, Derivative)]

    @staticmethod
    def _root(x: Array) -> Array:
        """Zero below zero, since a step overshoots when a tank runs empty."""
        return Dynamics._root(jnp.maximum(x, 0.0))

    def _named(self, name: str, t: Array, jets: Jets, forcings: Any) -> Array:
        if name in self.parameters:
            return self.values[self.parameters.index(name)]
        if name in self.forcings and (lags := self.lags(self.values)):
            lag = lags[self.forcings.index(name)]
            return forcing(forcings, name, t - (lag - jax.lax.stop_gradient(lag)))
        return super()._named(name, t, jets, forcings)


def _delayed(
    expression: Expression, inputs: Sequence[str], sources: dict[str, tuple[str, str | float]]
) -> Expression:
    """With a name in place of each call of an input. `sources` gains what the names stand for."""
    match expression:
        case Call(name, (Name("t"),)) if name in inputs:
            return Name(name)
        case Call(name, (Call("-", (Name("t"), Name(lag) | Number(lag))),)) if name in inputs:
            sources[f"{name}(t-{lag})"] = name, lag
            return Name(f"{name}(t-{lag})")
        case Call(name) if name in inputs:
            raise ValueError(f"A delay is a number or a parameter, as in {name}(t - tau).")
        case Call(_, arguments):
            own = tuple(_delayed(part, inputs, sources) for part in arguments)
            return replace(expression, arguments=own)
        case Derivative(_, _, operand):
            return replace(expression, operand=_delayed(operand, inputs, sources))
    return expression


def _sides(text: str, words: Vocabulary) -> tuple[Expression, ...]:
    if "~" in text or "=" not in text:
        raise ValueError(
            f"Write {text[:80]!r} with '=' and named parameters, as in 'dt(x) = -k*x'."
        )
    difference = parse_equation(text, words)
    assert isinstance(difference, Call)
    return difference.arguments
