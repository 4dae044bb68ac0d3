"""A term as finite elements can integrate it: one derivative on the test, one on the fields."""

from collections.abc import Collection
from typing import NamedTuple

from jid.formula.expression import Call, Derivative, Expression, Name, nodes, weak_pieces

_JUMPS = ("sign", "floor")


class Part(NamedTuple):
    """factor · ∫ integrand · φ, with φ differentiated along `axis` unless that is None."""

    factor: float
    axis: int | None
    integrand: Expression


def parts(
    term: Expression, text: str, axes: int, broken: Collection[str], smooth_test: bool
) -> tuple[Part, ...]:
    """`broken` names the discontinuous fields. Only a continuous test takes a derivative."""
    found = []
    for factor, (orders, integrand) in weak_pieces(term, axes):
        along = [axis for axis, order in enumerate(orders) for _ in range(order)]
        moved = along.pop(0) if along and smooth_test else None
        if len(along) > 1 and not smooth_test:
            raise ValueError(
                f"These elements cannot represent {text!r}: the tests are discontinuous, so no "
                "derivative can move onto them. Use continuous Lagrange elements."
            )
        for axis in along:
            integrand = Derivative(axis, 1, integrand)
        _require_representable(integrand, text, broken)
        found.append(Part(factor if moved is None else -factor, moved, integrand))
    return tuple(found)


def _require_representable(integrand: Expression, text: str, broken: Collection[str]) -> None:
    for node in nodes(integrand):
        if not isinstance(node, Derivative):
            continue
        inside = list(nodes(node.operand))
        if node.order > 1 or any(isinstance(inner, Derivative) for inner in inside):
            raise ValueError(
                f"These elements cannot represent {text!r}: their slopes jump between cells, so "
                "a term may have one derivative inside it and one outermost, as in dx(u*dx(u)). "
                "For higher orders, add a field such as w = dx(u, 2) and use dx(w, 2)."
            )
        for inner in inside:
            field = inner.name if isinstance(inner, Name) and inner.name in broken else None
            jump = inner.function if isinstance(inner, Call) and inner.function in _JUMPS else None
            if name := field or jump:
                raise ValueError(
                    f"These elements cannot represent {text!r}: {name} is discontinuous, so only "
                    "a term's outermost derivative may act on it, and only with continuous tests."
                )
