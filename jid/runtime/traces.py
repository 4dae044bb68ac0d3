"""Reading a traced function."""

from collections.abc import Iterator
from typing import Any

import jax.extend


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation, at any depth, except those inside jid's own factorisations."""
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name != "custom_vmap_call":
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from equations(inner)
