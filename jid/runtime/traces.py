"""Making and reading traced functions."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar, cast

from jax import Array
from jax.core import ShapedArray
from jax.extend import core
from jax.typing import ArrayLike

Value = TypeVar("Value")
# An operation's parameters, whose types JAX states nowhere.
Params = dict[str, Any]
Traced = core.Jaxpr | core.ClosedJaxpr

# The parameter that holds what each kind of call runs.
CALLS = {
    **dict.fromkeys(["jit", "checkpoint", "remat2"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
    "custom_vmap_call": "call",
}
# The parameters that say where an array lies, and nothing about its entries.
PLACEMENTS = frozenset({"sharding", "out_sharding"})


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Tracing makes so many objects that the search for garbage takes a fifth of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def bind(equation: core.JaxprEqn, operands: Sequence[ArrayLike]) -> list[Array]:
    """The equation's results for these operands."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def interpret(
    jaxpr: core.Jaxpr,
    arguments: Sequence[Value],
    apply: Callable[[core.JaxprEqn, list[Value]], Sequence[Value]],
    literal: Callable[[core.Literal], Value] = attrgetter("val"),
) -> list[Value]:
    """A jaxpr's results, in the caller's values and operations. Constants are arguments too."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

    def read(variable: core.Var | core.Literal) -> Value:
        return literal(variable) if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        results = apply(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def dependent(function: Traced, sources: Sequence[bool]) -> list[bool]:
    """Which results may depend on the arguments that are `sources`."""

    @functools.cache
    def of(jaxpr: core.Jaxpr, *sources: bool) -> list[bool]:
        return interpret(jaxpr, [*[False] * len(jaxpr.constvars), *sources], apply, lambda _: False)

    def apply(equation: core.JaxprEqn, operands: list[bool]) -> Sequence[bool]:
        name, params = equation.primitive.name, equation.params
        if any(operands) and name in CALLS:
            return of(opened(params[CALLS[name]])[0], *operands)
        if any(operands) and name == "vectorised":
            found = of(opened(params["program"].jaxpr)[0], *operands)
            return [found[place] for place in params["kept"]]
        return [any(operands)] * len(equation.outvars)

    return of(opened(function)[0], *sources)


def opened(function: Traced) -> tuple[core.Jaxpr, Sequence[Array]]:
    """The jaxpr, and the values of its constants."""
    return (
        (function.jaxpr, function.consts)
        if isinstance(function, core.ClosedJaxpr)
        else (function, ())
    )


def type_of(variable: core.Var | core.Literal) -> ShapedArray:
    return cast(ShapedArray, variable.aval)


def scan_counts(params: Params) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def inner_jaxprs(equation: core.JaxprEqn) -> list[core.Jaxpr]:
    if equation.primitive.name == "vectorised":
        return [equation.params["program"].jaxpr.jaxpr]
    return list(core.jaxprs_in_params(equation.params))


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every operation, at any depth, except those inside jid's own factorisations."""
    return (equation for equation, _ in nested_equations(jaxpr))


def nested_equations(jaxpr: core.Jaxpr, depth: int = 0) -> Iterator[tuple[core.JaxprEqn, int]]:
    """The same, each with the number of loops around it."""
    for equation in jaxpr.eqns:
        yield equation, depth
        name = equation.primitive.name
        for inner in inner_jaxprs(equation) if name != "custom_vmap_call" else ():
            yield from nested_equations(inner, depth + (name in ("scan", "while")))
