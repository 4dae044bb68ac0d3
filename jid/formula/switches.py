"""Where an expression may jump: at the zeros of some continuous *levels*."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jid.formula.expression import Call, Derivative, Expression, Number, nodes
from jid.runtime.traces import equations

# The level of each of JAX's operations that jumps, from its operands.
_LEVELS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("lt", "le", "gt", "ge"), jnp.subtract),
    "sign": lambda x: x,
    "floor": lambda x: jnp.sin(math.pi * x),
    "ceil": lambda x: jnp.sin(math.pi * x),
    "round": lambda x: jnp.cos(math.pi * x),
    "rem": lambda x, period: jnp.sin(math.pi * x / period),
}
_CALLS = ("jit", "custom_jvp_call")


def levels_of(expression: Expression) -> Iterator[Expression]:
    """Those of the built-in functions."""
    for node in nodes(expression):
        match node:
            case Call("sign", (operand,)) | Call("arctan2", (operand, _)):
                yield operand
            case Call("floor", (operand,)):
                yield Call("sin", (Call("*", (Number(math.pi), operand)),))
            case Call("arctan" | "atan" | "tanh", (operand,)):
                yield from _poles(operand)
            case Call("/", (top, bottom)):
                # As in abs(x)/x, and x/abs(x).
                yield from (level for level in _kinks(top) if level in _factors(bottom))
                yield from (level for level in _kinks(bottom) if level in _factors(top))
            case Derivative(_, _, operand):
                yield from _kinks(operand)


def levels_inside(function: Callable[..., Array], arguments: Sequence[Array]) -> list[Array]:
    """Those of the caller's own function, such as the condition of a `jnp.where`."""
    return _traced_levels(jax.make_jaxpr(lambda *values: function(*values))(*arguments), arguments)


def _traced_levels(closed: Any, arguments: Sequence[Array]) -> list[Array]:
    found: list[Array] = []
    for place, equation in enumerate(closed.jaxpr.eqns):
        name, nested = equation.primitive.name, None
        if name in _CALLS:
            nested = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
        if not any(map(_jumps, equations(nested.jaxpr) if nested else [equation])):
            continue
        before = closed.jaxpr.replace(
            eqns=closed.jaxpr.eqns[:place],
            outvars=equation.invars,
            debug_info=closed.jaxpr.debug_info.with_unknown_names(),
        )
        operands = core.jaxpr_as_fun(core.ClosedJaxpr(before, closed.consts))(*arguments)
        found += (
            _traced_levels(nested, operands)
            if nested
            else [*_LEVELS[name](*map(jnp.asarray, operands)).ravel()]
        )
    return found


def _jumps(equation: Any) -> bool:
    known = equation.primitive.name in _LEVELS
    return known and jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating)


def _kinks(expression: Expression) -> Iterator[Expression]:
    """The levels at which its slope jumps."""
    for node in nodes(expression):
        match node:
            case Call("abs", (operand,)) | Call("sqrt", (Call("^", (operand, Number(2.0))),)):
                yield operand
            case Call("max" | "min", (operand, Number(0.0)) | (Number(0.0), operand)):
                yield operand
            case Call("max" | "min", arguments):
                yield Call("-", arguments)


def _poles(expression: Expression) -> Iterator[Expression]:
    """The levels at which it leaps from one infinity to the other."""
    for factor in _factors(expression):
        match factor:
            case Call("tan", arguments):
                yield Call("cos", arguments)
            case Call("cot", arguments):
                yield Call("sin", arguments)


def _factors(expression: Expression) -> list[Expression]:
    match expression:
        case Call("*", (left, right)):
            return [*_factors(left), *_factors(right)]
        case Call("/", (top, _)):
            return _factors(top)
    return [expression]
