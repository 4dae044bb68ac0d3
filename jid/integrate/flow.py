"""A user's ODE on a flat state, and any expression along its solutions."""

import functools
from collections.abc import Callable, Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, PyTree

from jid.formula.expression import Derivative, Expression, Functions, Name, evaluate
from jid.runtime.arrays import EPS, changed, is_vector, real_array, require_finite
from jid.runtime.caching import jit
from jid.runtime.traces import equations, type_of
from jid.runtime.user_functions import call, off_mesh

State = Float[Array, " states"]
Field = Callable[[Array, PyTree, PyTree], PyTree]

_MOST_OPERATIONS = 250


class Flow(eqx.Module):
    """One trial's dynamics. `initial` keeps the structure in which the user's field wants it."""

    field: Field
    initial: PyTree[Array]
    args: PyTree
    signals: Mapping[str, Field]
    functions: Functions
    states: tuple[str, ...] = eqx.field(static=True)

    @property
    def start(self) -> State:
        return self._flat(self.initial, "The initial state")

    @property
    def operations(self) -> list[JaxprEqn]:
        return list(equations(traced_velocity.trace(self, np.zeros(()), self.start).jaxpr.jaxpr))

    @property
    def short(self) -> bool:
        """Whether the field may be written out in every stage, and still compile quickly."""
        return len(self.operations) <= _MOST_OPERATIONS

    @property
    def precision(self) -> float:
        """The relative rounding of the narrowest float that the field turns a double into."""
        precision = EPS
        for cast in (op for op in self.operations if op.primitive.name == "convert_element_type"):
            old, new = type_of(cast.invars[0]), type_of(cast.outvars[0])
            was_double = old.dtype == np.float64 and not old.weak_type
            if was_double and jnp.issubdtype(new.dtype, np.floating):
                precision = max(precision, float(jnp.finfo(new.dtype).eps))
        return precision

    def off_mesh(self) -> "Flow":
        example = np.zeros(()), self.initial, self.args
        signals = {name: off_mesh(signal, *example) for name, signal in self.signals.items()}
        return changed(self, field=off_mesh(self.field, *example), signals=signals)

    def velocity(self, t: Array, y: State) -> State:
        return self._flat(call(self.field, t, self._structured(y), self.args), "The vector field")

    def value(self, expression: Expression, t: Array, y: State) -> Float[Array, ""]:
        """The expression at one point. Inner derivatives are exact, by the chain rule."""

        def leaf(node: Name | Derivative) -> Array:
            if isinstance(node, Derivative):
                return self._derivative(node, t, y)
            if node.name in self.states:
                return y[self.states.index(node.name)]
            return self._signal(node.name, t, y) if node.name in self.signals else t

        return evaluate(
            expression, leaf, {n: functools.partial(call, f) for n, f in self.functions.items()}
        )

    def values(self, expressions: Sequence[Expression], t: Array, y: State) -> tuple[Array, ...]:
        rates = functools.cache(lambda: self.velocity(t, y))
        known = {Derivative(0, 1, Name(name)): index for index, name in enumerate(self.states)}
        return tuple(
            rates()[known[expression]] if expression in known else self.value(expression, t, y)
            for expression in expressions
        )

    def variables(self, times: Array, states: Float[Array, "samples states"]) -> dict[str, Array]:
        """The states and the signals at some times, by name."""
        names = [*self.states, *self.signals]
        values = jax.vmap(lambda t, y: self.values(list(map(Name, names)), t, y))(times, states)
        return dict(zip(names, values, strict=True))

    def _derivative(self, node: Derivative, t: Array, y: State) -> Array:
        inner = node.operand if node.order == 1 else Derivative(0, node.order - 1, node.operand)
        direction = jnp.ones_like(t), self.velocity(t, y)
        return jax.jvp(lambda t, y: self.value(inner, t, y), (t, y), direction)[1]

    def _signal(self, name: str, t: Array, y: State) -> Array:
        value = jnp.asarray(
            call(self.signals[name], t, self._structured(y), self.args), jnp.float64
        )
        if value.size != 1:
            raise ValueError(f"The signal {name!r} must be one number, not of shape {value.shape}.")
        return value.reshape(())

    def _by_name(self, tree: PyTree) -> bool:
        return isinstance(tree, Mapping) and set(tree) == set(self.states)

    def _structured(self, y: State) -> PyTree:
        if self._by_name(self.initial):
            return {name: y[index] for index, name in enumerate(self.states)}
        return ravel_pytree(self.initial)[1](y)

    def _flat(self, tree: PyTree, what: str) -> State:
        parts = [tree[name] for name in self.states] if self._by_name(tree) else tree
        leaves = [jnp.asarray(leaf, jnp.float64).ravel() for leaf in jax.tree.leaves(parts)]
        count = sum(leaf.size for leaf in leaves)
        if count != len(self.states):
            raise ValueError(
                f"{what} has {count} entries, but states names {len(self.states)}: "
                f"{', '.join(self.states)}."
            )
        return jnp.concatenate(leaves)


# Whatever only reads the field's operations shares this one trace.
traced_velocity = jit(Flow.velocity)


def initial_state(state: PyTree) -> PyTree[Array]:
    """The user's initial state as float64 arrays; a list of numbers is one array."""

    def checked(leaf: object) -> Array:
        array = real_array(leaf, "The initial state")
        require_finite(array, "The initial state")
        return array.astype(jnp.float64)

    return jax.tree.map(checked, state, is_leaf=is_vector)
