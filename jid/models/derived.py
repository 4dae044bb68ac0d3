"""Expressions of a mechanism's unknowns, such as `b*S(0)/g`."""

import re
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jid.formula.expression import Expression, Functions, Name, evaluate
from jid.formula.parsing import MAX_TERM_LENGTH, NAME, Vocabulary, parse_term
from jid.runtime.messages import few

# A start, such as S(0) or dt(q, 2)(0), or a parameter; then perhaps the number of a run.
_UNKNOWN = rf"(?<![\w.])((dt\({NAME}(,\d+)?\)|{NAME})\(0\)|{NAME}(?![\w(]))(\[[^\]]+\])?"


def expression_of(
    text: str, names: Sequence[str], functions: Functions
) -> Callable[[Mapping[str, ArrayLike]], Array]:
    """The expression as a JAX function of a dict with these `names`."""
    if not isinstance(text, str) or len(text) > MAX_TERM_LENGTH:
        raise ValueError(f"An expression is text of at most {MAX_TERM_LENGTH:,} characters.")
    spelt = {name.replace(" ", ""): name for name in names}
    plain: dict[str, str] = {}

    def renamed(found: re.Match[str]) -> str:
        if (written := found[0].replace(" ", "")) not in spelt:
            if found[0] == "pi":
                return "pi"
            raise ValueError(f"{text!r} names {found[0]!r}, but there are only {few(names)}.")
        alias = re.sub(r"\W", "_", found[0])
        while plain.setdefault(alias, spelt[written]) != spelt[written]:
            alias += "_"
        return alias

    source = re.sub(_UNKNOWN, renamed, re.sub(r"\s*([(),\[\]])\s*", r"\1", text))
    tree = parse_term(source, Vocabulary((), tuple(plain), tuple(functions)))

    def value(values: Mapping[str, ArrayLike]) -> Array:
        leaves: dict[Expression, Array] = {
            Name(alias): jnp.asarray(values[name], float) for alias, name in plain.items()
        }
        return evaluate(tree, leaves.__getitem__, functions)

    return value
