"""Conditions as arithmetic on 0 and 1. Their trees need only the calls `<`, `<=` and `if`."""

import ast
import functools
from collections.abc import Sequence

from jid.formula.expression import Call, Expression, Number

WORDS = ("and", "or", "not")
_ONE = Number(1.0)
# The branches of one expression, or the parts of one condition, nest as deep as they are many.
_MOST_PARTS = 64


def compared(operands: Sequence[Expression], signs: Sequence[ast.cmpop]) -> Expression:
    """A chain such as `1 < t <= 2`."""
    return joined(ast.And(), list(map(_comparison, operands, signs, operands[1:])))


def equal(left: Expression, right: Expression) -> Expression:
    return Call("*", (Call("<=", (left, right)), Call("<=", (right, left))))


def negated(condition: Expression) -> Expression:
    return Call("-", (_ONE, condition))


def joined(word: ast.boolop, parts: Sequence[Expression]) -> Expression:
    _require_few(parts)
    if isinstance(word, ast.Or):
        return negated(joined(ast.And(), [negated(truth(part)) for part in parts]))
    return functools.reduce(lambda left, right: Call("*", (left, right)), map(truth, parts))


def truth(expression: Expression) -> Expression:
    """A number that is no condition is true unless it is zero."""
    return expression if _is_condition(expression) else negated(equal(expression, Number(0.0)))


def piecewise(arguments: Sequence[Expression]) -> Expression:
    """From a value and its condition, any number of times, and then the value otherwise."""
    if len(arguments) < 3 or not len(arguments) % 2:
        raise ValueError("Write piecewise(value, condition, …, value otherwise).")
    _require_few(arguments[::2])
    found = arguments[-1]
    for place in range(len(arguments) - 3, -1, -2):
        found = Call("if", (truth(arguments[place + 1]), arguments[place], found))
    return found


def _comparison(left: Expression, sign: ast.cmpop, right: Expression) -> Expression:
    if isinstance(sign, ast.Eq | ast.NotEq):
        return equal(left, right) if isinstance(sign, ast.Eq) else negated(equal(left, right))
    operands = (left, right) if isinstance(sign, ast.Lt | ast.LtE) else (right, left)
    return Call("<" if isinstance(sign, ast.Lt | ast.Gt) else "<=", operands)


def _is_condition(expression: Expression) -> bool:
    match expression:
        case Call("*", parts):
            return all(map(_is_condition, parts))
        case Call("-", (Number(1.0), part)):
            return _is_condition(part)
    return isinstance(expression, Call) and expression.function in ("<", "<=")


def _require_few(parts: Sequence[Expression]) -> None:
    if len(parts) > _MOST_PARTS:
        raise ValueError(f"A condition or a piecewise may have {_MOST_PARTS} parts at most.")
