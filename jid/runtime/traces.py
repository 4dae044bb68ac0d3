"""Reading a traced function."""

from collections.abc import Iterator
from typing import Any

from jax.extend import core


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation, at any depth, except those inside jid's own factorisations."""
    return (equation for equation, _ in nested_equations(jaxpr))


def nested_equations(jaxpr: Any, depth: int = 0) -> Iterator[tuple[Any, int]]:
    """The same, each with the number of loops around it."""
    for equation in jaxpr.eqns:
        yield equation, depth
        name = equation.primitive.name
        for inner in core.jaxprs_in_params(equation.params) if name != "custom_vmap_call" else ():
            yield from nested_equations(inner, depth + (name in ("scan", "while")))
