"""Where an expression may jump: at the zeros of some continuous *levels*."""

import math
from collections.abc import Callable, Iterator, Sequence

import jax
from jax import Array

from jid.formula.expression import Call, Derivative, Expression, Number, nodes
from jid.runtime.modes import modes_of


def levels_of(expression: Expression) -> Iterator[Expression]:
    """Those of the built-in functions."""
    for node in nodes(expression):
        match node:
            case Call("sign", (operand,)) | Call("arctan2", (operand, _)):
                yield operand
            case Call("<" | "<=", arguments):
                yield Call("-", arguments)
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
    closed = jax.make_jaxpr(lambda *values: function(*values))(*arguments)
    return list(modes_of(closed, arguments, kinks=False).levels)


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
