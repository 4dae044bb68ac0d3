"""The derivatives in a set of equations: how high they go, and which variable each one governs."""

import math
from collections.abc import Iterable, Mapping, Sequence

from jid.formula.expression import Call, Derivative, Expression, Name, Number, nodes


def derivatives_in(expressions: Iterable[Expression]) -> list[Derivative]:
    return [node for part in expressions for node in nodes(part) if isinstance(node, Derivative)]


def highest_orders(expressions: Iterable[Expression], outer: int = 0) -> dict[str, int]:
    """The highest derivative of each name."""
    found: dict[str, int] = {}
    for expression in expressions:
        match expression:
            case Name(name):
                inner = {name: outer}
            case Derivative(_, order, operand):
                inner = highest_orders([operand], outer + order)
            case _:
                inner = highest_orders(getattr(expression, "arguments", ()), outer)
        found |= {name: max(order, found.get(name, 0)) for name, order in inner.items()}
    return found


def governed_by(sides: Sequence[Sequence[Expression]], names: Sequence[str]) -> list[str]:
    """For each equation, the variable differentiated most in its target, or else in its terms."""
    chosen: dict[int, str] = {}
    for count in (1, None):
        for index, side in enumerate(sides):
            orders = highest_orders(side[:count])
            free = [n for n in orders if orders[n] and n in names and n not in chosen.values()]
            if free and index not in chosen:
                chosen[index] = max(free, key=orders.__getitem__)
    return [chosen[index] for index in sorted(chosen)]


def degree(expression: Expression, highest: Mapping[str, int]) -> float:
    """As a polynomial in the highest derivatives. By the chain rule, a derivative is linear."""
    match expression:
        case Derivative():
            orders = highest_orders([expression])
            return any(order == highest.get(name) for name, order in orders.items())
        case Call("+" | "-", arguments):
            return max(degree(argument, highest) for argument in arguments)
        case Call("*", arguments):
            return sum(degree(argument, highest) for argument in arguments)
        case Call("/", (top, bottom)) if not degree(bottom, highest):
            return degree(top, highest)
        case Call("^", (base, Number(1.0))):
            return degree(base, highest)
        case Call(_, arguments) if any(degree(argument, highest) for argument in arguments):
            return math.inf
    return 0
