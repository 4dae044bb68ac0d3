"""`Dynamics`: equations with parameters, of any order, explicit or not, and their sensors."""

import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PyTree

from jid.formula.blurring import blurred, operand_of, with_switches
from jid.formula.events import Event, LookBack
from jid.formula.expression import (
    Call,
    Derivative,
    Expression,
    Functions,
    Name,
    evaluate,
    may_kink,
    nodes,
)
from jid.formula.orders import degree, derivatives_in, highest_orders
from jid.formula.substitution import names_of
from jid.formula.switches import levels_inside, levels_of
from jid.runtime.arrays import NumArray, changed
from jid.runtime.messages import few

Forcings = Mapping[str, Callable[[Array], Array]]
# Each variable's value, and its derivatives so far.
Jets = dict[str, list[Array]]
Values = NumArray | Sequence[Array]
Given = TypeVar("Given")


class Source(NamedTuple):
    """A forcing is this `variable`, late by the `lag`: a number, or the name of a parameter."""

    variable: str
    lag: str | float


class Dynamics(eqx.Module):
    """`field(t, state, forcings)` for equations target = Σ terms. `equations.py` makes one.

    Each equation governs one variable. The state holds these, each followed by its derivatives
    below its highest. An input, and a variable with a delay, is a forcing. The caller supplies it
    already late, and only the derivative by the delay is added here.

    Attributes:
        values: One for each of the `parameters`.
        orders: Each governed variable, with its highest derivative.
        sources: What each of the `forcings` stands for.
        outputs: Each sensor's name and expression.
        discrete: Whether it is a law in discrete time, whose terms read only forcings.
        blur: A small change for each entry of the state, and then for the time. With it, `sign` and
            `floor` turn smoothly within that change.
        definitions: The named expressions, which are already written out wherever they are used.
        events: Each happens when its trigger becomes true.
        cues, actions, deviations, memory, settles: What a fit adds, as `extension.py` explains.
    """

    values: Values
    functions: Functions
    parameters: tuple[str, ...] = eqx.field(static=True)
    targets: tuple[Expression, ...] = eqx.field(static=True)
    terms: tuple[tuple[Expression, ...], ...] = eqx.field(static=True)
    orders: tuple[tuple[str, int], ...] = eqx.field(static=True)
    inputs: tuple[str, ...] = eqx.field(static=True)
    forcings: tuple[str, ...] = eqx.field(static=True)
    sources: tuple[Source, ...] = eqx.field(static=True)
    outputs: tuple[tuple[str, Expression], ...] = eqx.field(static=True)
    axis: str = eqx.field(static=True, default="t")
    discrete: bool = eqx.field(static=True, default=False)
    blur: Sequence[Array] | None = None
    definitions: tuple[tuple[str, Expression], ...] = eqx.field(static=True, default=())
    events: tuple[Event, ...] = eqx.field(static=True, default=())
    recalls: tuple[LookBack, ...] = eqx.field(static=True, default=())
    cues: tuple[str, ...] = eqx.field(static=True, default=())
    actions: tuple[Event, ...] = eqx.field(static=True, default=())
    deviations: tuple[Expression, ...] = eqx.field(static=True, default=())
    memory: int = eqx.field(static=True, default=0)
    settles: bool = eqx.field(static=True, default=False)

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
    def entries(self) -> list[Expression]:
        """The same as expressions."""
        return [
            Derivative(0, k, Name(name)) if k else Name(name)
            for name, order in self.orders
            for k in range(order)
        ]

    @property
    def starts(self) -> tuple[str, ...]:
        return tuple(f"{label}(0)" for label in self.states)

    @property
    def unknowns(self) -> tuple[str, ...]:
        return (*self.parameters, *self.starts)

    @property
    def sensors(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.outputs)

    @property
    def measured(self) -> np.ndarray:
        """`(states, sensors)`: whether a sensor reads just that entry of the state."""
        return np.array([[entry == part for _, part in self.outputs] for entry in self.entries])

    @property
    def expressions(self) -> list[Expression]:
        """Every target, term and sensor, and all else that it evaluates."""
        return [*self.motion, *(part for _, part in self.outputs), *self.deviations]

    @property
    def motion(self) -> list[Expression]:
        """The expressions on which the state depends."""
        instants = (part for event in (*self.events, *self.actions) for part in event.expressions)
        return [*self._sides, *instants, *(recall.expression for recall in self.recalls)]

    @property
    def differentiated_inputs(self) -> set[str]:
        """The variables behind those forcings of which a derivative is taken."""
        highest = highest_orders(self.expressions)
        pairs = zip(self.forcings, self.sources, strict=True)
        return {source.variable for name, source in pairs if highest.get(name)}

    @property
    def state_delays(self) -> list[float]:
        """Those with which the equations look back on a governed variable, shortest first."""
        governed = dict(self.orders)
        return sorted({float(lag) for variable, lag in self.sources if variable in governed})

    @property
    def shifted(self) -> bool:
        """Whether anything is read at another time than the present."""
        return self.discrete or any(lag for _, lag in self.sources)

    @property
    def movable_kinks(self) -> bool:
        """Whether a parameter helps to set where a term or a sensor has a kink or a jump."""
        parts = [*self._sides, *(x for _, x in self.outputs), *(x.trigger for x in self.events)]
        kinks = (node for part in parts for node in nodes(part) if may_kink(node))
        return not set(self.parameters).isdisjoint(highest_orders(kinks))

    def lags(self, values: Values) -> list[Array | float]:
        """How late each forcing acts under these `values`; empty if none does."""
        if not self.shifted:
            return []
        return [
            values[self.parameters.index(lag)] if isinstance(lag, str) else lag
            for _, lag in self.sources
        ]

    def with_values(self, values: Values, blur: Sequence[Array] | None = None) -> Self:
        return changed(self, values=values, blur=blur)

    def by_name(self, given: Mapping[str, Given] | None, what: str) -> dict[str, Given]:
        """`given` with its keys spelt as in `unknowns`. An error names `what` it is."""
        if not isinstance(given or {}, Mapping):
            raise TypeError(f"{what} must be a dict by name, such as {{{self.unknowns[0]!r}: …}}.")
        spelt, found = {name.replace(" ", ""): name for name in self.unknowns}, {}
        for name, value in (given or {}).items():
            if (key := str(name).replace(" ", "")) not in spelt:
                close = [f"{key}(0)"] if f"{key}(0)" in spelt else []
                close = close or difflib.get_close_matches(key, spelt, 1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise ValueError(
                    f"{what} names {name!r}, but the unknowns are {few(self.unknowns)}.{hint}"
                )
            found[spelt[key]] = value
        return found

    def require_plain(self, purpose: str) -> None:
        if self.events or self.recalls:
            raise ValueError(f"{purpose} takes no model with events, or a sensor that looks back.")

    def __call__(
        self, t: ArrayLike, state: PyTree, forcings: Forcings | None
    ) -> Float[Array, " states"]:
        self.require_plain("An experiment")
        flat = [state[n] for n in self.names] if isinstance(state, Mapping) else jnp.ravel(state)
        return jnp.stack(self.rates(jnp.asarray(t, float), list(flat), forcings))

    def rates(self, t: Array, state: Sequence[Array], forcings: Forcings | None) -> list[Array]:
        return [rate for jet in self._jets(t, state, forcings).values() for rate in jet[1:]]

    def successor(self, t: Array, forcings: Forcings) -> list[Array]:
        """The state at `t` of a law in discrete time."""
        return self._sums(t, {}, forcings)

    def observe(self, t: Array, state: Sequence[Array], forcings: Forcings | None) -> list[Array]:
        return self.evaluate([part for _, part in self.outputs], t, state, forcings)

    def readings(self, t: Array, state: Sequence[Array], forcings: Forcings | None) -> list[Array]:
        """The sensors, and then any deviations of their noise."""
        return self.evaluate([*(x for _, x in self.outputs), *self.deviations], t, state, forcings)

    def after(
        self, event: Event, due: Array, t: Array, state: Sequence[Array], forcings: Forcings | None
    ) -> list[Array]:
        """The state after the `event`, if it is `due`."""
        found, values = list(state), self.evaluate(event.expressions[1:], t, state, forcings)
        for (entry, _), value in zip(event.changes, values, strict=True):
            found[entry] = jnp.where(due, value, state[entry])
        return found

    def evaluate(
        self,
        expressions: Sequence[Expression],
        t: Array,
        state: Sequence[Array],
        forcings: Forcings | None,
    ) -> list[Array]:
        """Expressions of the variables, with derivatives up to the highest in the equations."""
        beyond_state = any(node not in self.entries for node in derivatives_in(expressions))
        jets = self._jets(t, state, forcings) if beyond_state else self._grouped(state)
        return list(map(jnp.asarray, self._values(expressions, t, jets, forcings)))

    def levels(self, t: Array, state: Sequence[Array], forcings: Forcings | None) -> list[Array]:
        """The rates may jump only where one of these passes zero."""
        parts, moving = [*self._sides, *(event.trigger for event in self.events)], self._moving
        levels = dict.fromkeys(level for part in parts for level in levels_of(part))
        passing = [level for level in levels if not moving.isdisjoint(names_of([level]))]
        found = self.evaluate(passing, t, state, forcings)
        for node in dict.fromkeys(node for part in self._sides for node in nodes(part)):
            if isinstance(node, Call) and node.function in self.functions:
                arguments = self.evaluate(node.arguments, t, state, forcings)
                found += levels_inside(self.functions[node.function], arguments)
        return found

    @property
    def _sides(self) -> list[Expression]:
        return [*self.targets, *(term for side in self.terms for term in side)]

    @property
    def _moving(self) -> set[str]:
        return {self.axis, *self.forcings, *dict(self.orders)}

    @property
    def _explicit(self) -> bool:
        found = [(t.operand, t.order) for t in self.targets if isinstance(t, Derivative)]
        wanted = [(Name(name), order) for name, order in self.orders]
        terms = (term for side in self.terms for term in side)
        return found == wanted and not any(degree(term, dict(self.orders)) for term in terms)

    def _grouped(self, state: Sequence[Array]) -> Jets:
        entries = iter(state)
        return {name: [next(entries) for _ in range(order)] for name, order in self.orders}

    def _sums(self, t: Array, jets: Jets, forcings: Forcings | None) -> list[Array]:
        values = iter(self._values([x for side in self.terms for x in side], t, jets, forcings))
        sides = ([next(values) for _ in side] for side in self.terms)
        return [jnp.asarray(sum(terms[1:], terms[0])) for terms in sides]

    def _jets(self, t: Array, state: Sequence[Array], forcings: Forcings | None) -> Jets:
        lower = self._grouped(state)

        def completed(highest: Values) -> Jets:
            return {name: [*lower[name], top] for name, top in zip(lower, highest, strict=True)}

        def residuals(highest: Array) -> Array:
            jets = completed(highest)
            targets = self._values(self.targets, t, jets, forcings)
            return jnp.stack(targets) - jnp.stack(self._sums(t, jets, forcings))

        if self._explicit:
            return completed(self._sums(t, completed([jnp.zeros(())] * len(lower)), forcings))
        zeros = jnp.zeros(len(lower))
        mass, rest = jax.jacfwd(residuals)(zeros), -residuals(zeros)
        return completed(rest / mass[0] if len(rest) == 1 else jnp.linalg.solve(mass, rest))

    def _values(
        self, expressions: Sequence[Expression], t: Array, jets: Jets, forcings: Forcings | None
    ) -> list[Array]:
        def leaf(node: Name | Derivative) -> Array:
            if isinstance(node, Name):
                return self._named(node.name, t, jets, forcings)
            if node.order == 0:
                return self._switch(node.operand, t, jets, forcings)
            if isinstance(node.operand, Name) and node.order < len(jets.get(node.operand.name, ())):
                return jets[node.operand.name][node.order]
            inner = node.operand if node.order == 1 else replace(node, order=node.order - 1)
            rates = {name: [*jet[1:], jnp.zeros(())] for name, jet in jets.items()}
            along = (t, jets), (jnp.ones_like(t), rates)
            return jax.jvp(lambda t, jets: self._values([inner], t, jets, forcings)[0], *along)[1]

        if self.blur is not None:
            moving = self._moving
            expressions = [with_switches(part, moving) for part in expressions]
        functions: Functions = {"sqrt": _root, "^": _power, **self.functions}
        known: dict[Expression, Array] = {}
        return [evaluate(part, leaf, functions, jnp, known) for part in expressions]

    def _named(self, name: str, t: Array, jets: Jets, forcings: Forcings | None) -> Array:
        if name in self.parameters:
            return self.values[self.parameters.index(name)]
        if name in self.forcings:
            if isinstance(lag := self.sources[self.forcings.index(name)].lag, str):
                late = self._named(lag, t, jets, forcings)
                t = t - (late - jax.lax.stop_gradient(late))
            return forcing(forcings, name, t)
        if name in self.cues:
            return forcing(forcings, name, t)
        return jets[name][0] if name in jets else t

    def _switch(self, switch: Expression, t: Array, jets: Jets, forcings: Forcings | None) -> Array:
        assert isinstance(switch, Call)
        *moves, lapse = self.blur or ()
        steps = self._grouped(moves)
        moved = {
            name: [*map(jnp.add, jet, steps[name]), *jet[len(steps[name]) :]]
            for name, jet in jets.items()
        }
        (here,) = self._values([operand_of(switch)], t, jets, forcings)
        (there,) = self._values([operand_of(switch)], t + lapse, moved, forcings)
        return blurred(switch.function, here, jax.lax.stop_gradient(jnp.abs(there - here)))

    def _label(self, name: str, order: int) -> str:
        if order > 1:
            return f"d{self.axis}({name}, {order})"
        return f"d{self.axis}({name})" if order else name


def _root(x: Array) -> Array:
    """Zero below zero, since a step overshoots when a tank runs empty; and with no slope there."""
    return jnp.where(x <= 0, 0.0, jnp.sqrt(jnp.where(x <= 0, 1.0, x)))


def _power(x: Array, power: Array) -> Array:
    """The same for any positive power that is not whole, as when a reactant runs out."""
    parity = jnp.where(power % 1 == 0, jnp.where(power % 2 == 0, 1.0, -1.0), 0.0)
    factor = jnp.where(x < 0, parity, 1.0 * ((x != 0) | (power <= 0)))
    factor = jnp.where((factor == 0) & (power < 0), jnp.nan, factor)
    found = factor * jnp.abs(jnp.where(factor == 0, 1.0, x)) ** power
    # Only the first power has a slope at zero.
    return jnp.where((x == 0) & (power == 1), x, found)


def forcing(forcings: Forcings | None, name: str, t: Array) -> Array:
    if not isinstance(forcings, Mapping) or name not in forcings:
        raise ValueError(
            f"The model has no equation for {name!r}, so setup must return "
            f"(initial_state, {{{name!r}: a function of t}})."
        )
    return jnp.asarray(forcings[name](t), float)
