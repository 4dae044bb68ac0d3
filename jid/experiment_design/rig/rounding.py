"""A model in a form that fixed steps can differentiate twice, also where a state runs out."""

from dataclasses import replace

from jid.formula.dynamics import Dynamics
from jid.formula.expression import Call, Expression, Number, nodes
from jid.runtime.arrays import changed


def switches(field: Dynamics) -> bool:
    """Whether `sign` occurs, as it also does once a root has been `rounded_off`."""
    parts = (node for side in field.terms for term in side for node in nodes(term))
    return any(isinstance(node, Call) and node.function == "sign" for node in parts)


def rounded_off(field: Dynamics) -> Dynamics:
    """A root's slope at zero would pass for information, so it turns there as `sign` does."""

    def rounded(term: Expression) -> Expression:
        if not isinstance(term, Call):
            return term
        call = replace(term, arguments=tuple(map(rounded, term.arguments)))
        match call:
            case Call("sqrt", (base,)) if "sqrt" not in field.functions:
                return Call("*", (call, Call("sign", (base,))))
            case Call("^", (base, Number(power))) if 0 < power < 1:
                return Call("*", (call, Call("sign", (base,))))
        return call

    terms = tuple(tuple(map(rounded, side)) for side in field.terms)
    return changed(field, terms=terms)
