"""Identified ODEs of any order, explicit or not, as a first-order vector field."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from jid.formula.expression import (
    Call,
    Derivative,
    Expression,
    Functions,
    Name,
    Number,
    evaluate,
    nodes,
)
from jid.formula.parsing import vocabulary_of
from jid.formula.switches import levels_inside, levels_of
from jid.runtime.arrays import changed, ratio

Forcings = Mapping[str, Callable[[Array], Array]]
# Each variable's value, and its derivatives so far.
Jets = dict[str, list[Array]]

# From here on, tanh rounds to one.
_TAIL = 19.0


class Dynamics(eqx.Module):
    """`field(t, state, forcings)` for equations target = Σ coefficients · terms.

    Each equation governs one variable. The state holds these, each followed by its derivatives
    below its highest. Every other variable is a forcing. If `blur` gives a small change for each
    entry of the state, and then for the time, `sign` and `floor` turn smoothly within it.
    """

    coefficients: tuple[Float[Array, " terms"], ...]
    functions: Functions
    blur: Sequence[Array] | None
    targets: tuple[Expression, ...] = eqx.field(static=True)
    terms: tuple[tuple[Expression, ...], ...] = eqx.field(static=True)
    orders: tuple[tuple[str, int], ...] = eqx.field(static=True)
    forcings: tuple[str, ...] = eqx.field(static=True)
    axis: str = eqx.field(static=True)

    def __init__(
        self,
        equations: Sequence[Any],
        functions: Functions | None = None,
        variables: Sequence[str] | None = None,
    ) -> None:
        self.functions, self.blur = dict(functions or {}), None
        words, sides = vocabulary_of(equations), [each.expressions for each in equations]
        axes = dict.fromkeys(
            each.vocabulary.axes[node.axis]
            for each in equations
            for part in each.expressions
            for node in nodes(part)
            if isinstance(node, Derivative)
        )
        if len(axes) != 1:
            listed = " and ".join(f"d{axis}" for axis in axes) or "no derivative"
            raise ValueError(f"Only an ODE can be simulated, but these equations have {listed}.")
        if missing := [name for name in words.functions if name not in self.functions]:
            raise ValueError(
                f"Unknown function {missing[0]!r}: a fit holds no code, so give functions= again."
            )
        (self.axis,) = axes
        names = [name for name in (*words.variables, *words.axes) if name != self.axis]
        self.targets = tuple(side[0] for side in sides)
        self.terms = tuple(tuple(side[1:]) for side in sides)
        highest = _orders([part for side in sides for part in side])
        governed = list(variables or governed_by(sides, names))
        if len(set(governed)) != len(sides) or not all(highest.get(name) for name in governed):
            raise ValueError(
                "A model needs one equation for each differentiated variable, such as "
                "dt(x) ~ … or f ~ dt(q, 2) + …, and no other."
            )
        self.orders = tuple((name, highest[name]) for name in governed)
        self.forcings = tuple(name for name in names if name not in governed)
        if any(_degree(part, dict(self.orders)) > 1 for side in sides for part in side):
            raise ValueError(
                "To be simulated, equations must be linear in the highest derivatives."
            )
        self.coefficients = tuple(jnp.asarray(each.coefficients) for each in equations)

    @property
    def states(self) -> tuple[str, ...]:
        """A label for each entry of the state: `q`, `dt(q)`, `dt(q, 2)` and so on."""
        return tuple(self._label(name, k) for name, order in self.orders for k in range(order))

    @property
    def names(self) -> tuple[str, ...]:
        """The same as names that a formula can hold."""
        taken = {name for name, _ in self.orders} | set(self.forcings)
        mark = "_" * (1 + max(len(run) for run in re.findall("_*", "".join(taken))))
        return tuple(re.sub(r"\W+", mark, label.rstrip(")")) for label in self.states)

    @property
    def differentiated_forcings(self) -> set[str]:
        highest = _orders([*self.targets, *(term for side in self.terms for term in side)])
        return {name for name in self.forcings if highest[name]}

    @property
    def sensors(self) -> tuple[str, ...]:
        """The names of what `observe` returns."""
        return tuple(name for name, _ in self.orders)

    @property
    def movable_kinks(self) -> bool:
        """Whether a parameter helps to set where a term or a sensor has a kink or a jump."""
        return False

    def lags(self, values: Any) -> list[Any]:
        """How late each forcing acts under these `values`; empty if none does."""
        return []

    def with_values(self, values: Sequence[Array], blur: Sequence[Array] | None = None) -> Self:
        """The same with other coefficients, those of all the equations in one list."""
        rest = iter(values)
        own = tuple([next(rest) for _ in side] for side in self.terms)
        return changed(self, coefficients=own, blur=blur)

    def __call__(self, t: Any, state: PyTree, forcings: Forcings | None) -> Float[Array, " states"]:
        flat = [state[n] for n in self.names] if isinstance(state, Mapping) else jnp.ravel(state)
        return jnp.stack(self.rates(jnp.asarray(t, float), list(flat), forcings))

    def observe(self, t: Array, state: Sequence[Array], forcings: Forcings | None) -> list[Array]:
        return [own[0] for own in self._grouped(state).values()]

    def rates(self, t: Array, state: Sequence[Array], forcings: Forcings | None) -> list[Array]:
        return [rate for jet in self._jets(t, state, forcings).values() for rate in jet[1:]]

    def evaluate(
        self, expressions: Sequence[Expression], t: Array, state: Sequence[Array], forcings: Any
    ) -> list[Array]:
        """Expressions of the variables, with derivatives up to the highest in the equations."""
        jets = self._jets(t, state, forcings) if expressions else {}
        return [jnp.asarray(self._value(part, t, jets, forcings)) for part in expressions]

    def levels(self, t: Array, state: Sequence[Array], forcings: Forcings | None) -> list[Array]:
        """The rates may jump only where one of these passes zero."""
        parts = [*self.targets, *(term for side in self.terms for term in side)]
        levels = dict.fromkeys(level for part in parts for level in levels_of(part))
        found = self.evaluate(list(levels), t, state, forcings)
        for node in dict.fromkeys(node for part in parts for node in nodes(part)):
            if isinstance(node, Call) and node.function in self.functions:
                arguments = self.evaluate(node.arguments, t, state, forcings)
                found += levels_inside(self.functions[node.function], arguments)
        return found

    def _grouped(self, state: Sequence[Array]) -> Jets:
        entries = iter(state)
        return {name: [next(entries) for _ in range(order)] for name, order in self.orders}

    def _jets(self, t: Array, state: Sequence[Array], forcings: Forcings | None) -> Jets:
        lower = self._grouped(state)

        def jets(highest: Any) -> Jets:
            return {
                name: [*own, top] for (name, own), top in zip(lower.items(), highest, strict=True)
            }

        def sums(highest: Any) -> list[Array]:
            values = [
                [self._value(term, t, jets(highest), forcings) for term in side]
                for side in self.terms
            ]
            pairs = zip(self.coefficients, values, strict=True)
            return [jnp.asarray(sum(map(jnp.multiply, *pair))) for pair in pairs]

        def residuals(highest: Array) -> Array:
            targets = [self._value(target, t, jets(highest), forcings) for target in self.targets]
            return jnp.stack(targets) - jnp.stack(sums(highest))

        if self._explicit:
            return jets(sums([jnp.zeros(())] * len(self.orders)))
        zeros = jnp.zeros(len(self.orders))
        mass, rest = jax.jacfwd(residuals)(zeros), -residuals(zeros)
        return jets(rest / mass[0] if len(rest) == 1 else jnp.linalg.solve(mass, rest))

    @property
    def _explicit(self) -> bool:
        found = [(t.operand, t.order) for t in self.targets if isinstance(t, Derivative)]
        wanted = [(Name(name), order) for name, order in self.orders]
        others = (term for side in self.terms for term in side)
        return found == wanted and not any(_degree(t, dict(self.orders)) for t in others)

    def _value(self, expression: Expression, t: Array, jets: Jets, forcings: Any) -> Array:
        def leaf(node: Any) -> Array:
            if isinstance(node, Name):
                return self._named(node.name, t, jets, forcings)
            if isinstance(node, _Switch):
                return self._switch(node, t, jets, forcings)
            if isinstance(node.operand, Name) and node.order < len(jets.get(node.operand.name, ())):
                return jets[node.operand.name][node.order]
            inner = node.operand if node.order == 1 else replace(node, order=node.order - 1)
            rates = {name: [*jet[1:], jnp.zeros(())] for name, jet in jets.items()}
            along = (t, jets), (jnp.ones_like(t), rates)
            return jax.jvp(lambda t, jets: self._value(inner, t, jets, forcings), *along)[1]

        tree = expression if self.blur is None else _with_switches(expression)
        return evaluate(tree, leaf, {"sqrt": self._root, **self.functions})

    @staticmethod
    def _root(x: Array) -> Array:
        """With no slope at zero, where an infinite one would spoil every sensitivity of a tank."""
        return jnp.where(x == 0, 0.0, jnp.sqrt(jnp.where(x == 0, 1.0, x)))

    def _named(self, name: str, t: Array, jets: Jets, forcings: Any) -> Array:
        if name in self.forcings:
            return forcing(forcings, name, t)
        return jets[name][0] if name in jets else t

    def _switch(self, switch: "_Switch", t: Array, jets: Jets, forcings: Any) -> Array:
        *moves, lapse = self.blur or ()
        steps = self._grouped(moves)
        moved = {
            name: [*map(jnp.add, jet, steps[name]), *jet[len(steps[name]) :]]
            for name, jet in jets.items()
        }
        here = self._value(switch.operand, t, jets, forcings)
        there = self._value(switch.operand, t + lapse, moved, forcings)
        width = jax.lax.stop_gradient(jnp.abs(there - here))
        if switch.function == "sign":
            return jnp.where(width > 0, _tanh(ratio(here, width)), jnp.sign(here))
        nearest = jnp.floor(here + 0.5)
        # Scaled to reach its ends halfway to the next whole number, where the next turn begins.
        turn = ratio(_tanh(ratio(here - nearest, width)), _tanh(ratio(0.5, width)))
        return jnp.where(width > 0, nearest + (turn - 1) / 2, jnp.floor(here))

    def _label(self, name: str, order: int) -> str:
        return f"d{self.axis}({name}{f', {order}' * (order > 1)})" if order else name


@dataclass(frozen=True)
class _Switch:
    function: str
    operand: Expression


def _tanh(x: Array) -> Array:
    """With a slope that keeps its digits in the tails, where a sensitivity grows from nothing."""
    side = jnp.where(x > 0, 1.0, -1.0)
    tail = jnp.where(side * x < _TAIL, jnp.exp(-2 * side * x), 0.0)
    return side * (1 - 2 * tail / (1 + tail))


def _with_switches(expression: Expression) -> Any:
    match expression:
        case Call("sign" | "floor" as function, (operand,)):
            return _Switch(function, operand)
        case Call(_, arguments):
            return replace(expression, arguments=tuple(map(_with_switches, arguments)))
    return expression


def forcing(forcings: Forcings | None, name: str, t: Array) -> Array:
    if not isinstance(forcings, Mapping) or name not in forcings:
        raise ValueError(
            f"The model has no equation for {name!r}, so setup must return "
            f"(initial_state, {{{name!r}: a function of t}})."
        )
    return jnp.asarray(forcings[name](t), float)


def _orders(expressions: Sequence[Expression], outer: int = 0) -> dict[str, int]:
    """The highest derivative of each name."""
    found: dict[str, int] = {}
    for expression in expressions:
        match expression:
            case Name(name):
                own = {name: outer}
            case Derivative(_, order, operand):
                own = _orders([operand], outer + order)
            case _:
                own = _orders(getattr(expression, "arguments", ()), outer)
        found |= {name: max(order, found.get(name, 0)) for name, order in own.items()}
    return found


def governed_by(sides: Sequence[Sequence[Expression]], names: Sequence[str]) -> list[str]:
    """For each equation, the variable differentiated most in its target, or else in its terms."""
    chosen: dict[int, str] = {}
    for count in (1, None):
        for index, side in enumerate(sides):
            orders = _orders(side[:count])
            free = [n for n in orders if orders[n] and n in names and n not in chosen.values()]
            if free and index not in chosen:
                chosen[index] = max(free, key=orders.__getitem__)
    return [chosen[index] for index in sorted(chosen)]


def _degree(expression: Expression, highest: Mapping[str, int]) -> float:
    """As a polynomial in the highest derivatives. By the chain rule, a derivative is linear."""
    match expression:
        case Derivative():
            return any(order == highest.get(name) for name, order in _orders([expression]).items())
        case Call("+" | "-", arguments):
            return max(_degree(argument, highest) for argument in arguments)
        case Call("*", arguments):
            return sum(_degree(argument, highest) for argument in arguments)
        case Call("/", (top, bottom)) if not _degree(bottom, highest):
            return _degree(top, highest)
        case Call("^", (base, Number(1.0))):
            return _degree(base, highest)
        case Call(_, arguments) if any(_degree(argument, highest) for argument in arguments):
            return math.inf
    return 0
