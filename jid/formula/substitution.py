"""Putting expressions in the place of names, within limits on what that may grow to."""

import graphlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from jid.formula.expression import OPERATORS, Call, Derivative, Expression, Name, Number, nodes
from jid.runtime.messages import few

MAX_OPERATIONS, MAX_NESTING = 200_000, 100


def rewritten(expression: Expression, rewrite: Callable[[Expression], Expression]) -> Expression:
    """After `rewrite` on each node, from the leaves up."""
    match expression:
        case Call(name, arguments):
            expression = Call(name, tuple(rewritten(part, rewrite) for part in arguments))
        case Derivative(_, _, operand):
            expression = replace(expression, operand=rewritten(operand, rewrite))
    return rewrite(expression)


def names_of(expressions: Iterable[Expression]) -> list[str]:
    """In the order of their first use."""
    found = (node for part in expressions for node in nodes(part))
    return list(dict.fromkeys(node.name for node in found if isinstance(node, Name)))


def substituted(expression: Expression, meanings: Mapping[str, Expression]) -> Expression:
    def meant(node: Expression) -> Expression:
        return meanings.get(node.name, node) if isinstance(node, Name) else _folded(node)

    if not meanings:
        return expression
    found = rewritten(expression, meant)
    operations, nesting = _extent(found, {})
    if operations > MAX_OPERATIONS or nesting > MAX_NESTING:
        raise ValueError(
            f"With its named parts written out, an expression may have {MAX_OPERATIONS:,} "
            f"operations, nested {MAX_NESTING} deep, at most."
        )
    return found


def resolved(definitions: Mapping[str, Expression]) -> dict[str, Expression]:
    """Each written out, without the names of the others."""
    uses = {name: set(names_of([part])) & definitions.keys() for name, part in definitions.items()}
    found: dict[str, Expression] = {}
    try:
        for name in graphlib.TopologicalSorter(uses).static_order():
            found[name] = substituted(definitions[name], found)
    except graphlib.CycleError as circle:
        raise ValueError(f"{few(circle.args[1][1:])} cannot be defined by itself.") from None
    return {name: found[name] for name in definitions}


def operated(symbol: str, left: Expression, right: Expression) -> Expression:
    """One of the `OPERATORS`, which is worked out if it has only numbers."""
    if isinstance(left, Number) and isinstance(right, Number):
        with np.errstate(all="ignore"):
            return Number(float(OPERATORS[symbol](np.float64(left.value), right.value)))
    return Call(symbol, (left, right))


def _folded(node: Expression) -> Expression:
    match node:
        case Call("*" | "/", (part, Number(1.0))) | Call("*", (Number(1.0), part)):
            return part
        case Call(symbol, (left, right)) if symbol in OPERATORS:
            return operated(symbol, left, right)
    return node


def _extent(node: Expression, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Its operations and its depth. A part that is shared counts each time, but is visited once."""
    if id(node) not in known:
        parts = (node.operand,) if isinstance(node, Derivative) else getattr(node, "arguments", ())
        sizes, depths = zip((0, 0), *(_extent(part, known) for part in parts), strict=True)
        known[id(node)] = 1 + sum(sizes), 1 + max(depths)
    return known[id(node)]
