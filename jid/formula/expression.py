"""The tree of one term: its value at a point, and its split into weak-form pieces."""

import functools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jid.runtime.arrays import NumArray, SameArray

Functions = Mapping[str, Callable[..., Array]]

OPERATORS: Functions = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
}
ANALYTIC = (
    *("sin", "cos", "tan", "cot", "arcsin", "arccos", "arctan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
    *("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "cbrt"),
)
BINARY = ("arctan2", "max", "min")
BUILT_IN = (*ANALYTIC, *BINARY, "abs", "sign", "floor")

_LARGEST_INTEGER_POWER = 1024


class UserFunctions(eqx.Module):
    """The caller's functions as a pytree of arrays alone, which can leave `jit` and `vmap`."""

    parameters: dict[str, PyTree]
    code: tuple[tuple[object, ...], PyTreeDef] = eqx.field(static=True)

    def __init__(self, functions: Functions | None) -> None:
        self.parameters, code = eqx.partition(dict(functions or {}), eqx.is_array)
        leaves, structure = jax.tree.flatten(code)
        self.code = tuple(leaves), structure

    @property
    def by_name(self) -> Functions:
        leaves, structure = self.code
        return eqx.combine(self.parameters, jax.tree.unflatten(structure, leaves))


@dataclass(frozen=True)
class Number:
    value: float


@dataclass(frozen=True)
class Name:
    name: str


@dataclass(frozen=True)
class Call:
    """An operator, a built-in function or one of the caller's functions."""

    function: str
    arguments: tuple["Expression", ...]


@dataclass(frozen=True)
class Derivative:
    axis: int
    order: int
    operand: "Expression"


Expression = Number | Name | Call | Derivative


class Shift(NamedTuple):
    """A variable `by` later along an axis. In a tree it is a `Name`, spelled as `str` spells it."""

    variable: str
    axis: str
    by: float

    def __str__(self) -> str:
        size = repr(abs(self.by)).removesuffix(".0")
        return f"{self.variable}({self.axis} {'-' if self.by < 0 else '+'} {size})"


def shift_of(name: str) -> Shift:
    """For a plain name, the shift is zero."""
    found = re.fullmatch(r"(\w+)\((\w+) ([-+]) (.+)\)", name)
    return Shift(found[1], found[2], float(found[3] + found[4])) if found else Shift(name, "", 0.0)


class Piece(NamedTuple):
    """An integrand, and the derivative along each axis that moves onto the test function."""

    orders: tuple[int, ...]
    integrand: Expression


def evaluate(
    expression: Expression,
    leaf: Callable[[Name | Derivative], SameArray],
    functions: Functions,
    xp: ModuleType = jnp,
    known: dict[Expression, SameArray] | None = None,
) -> SameArray:
    """The value of an expression, in JAX or NumPy. `leaf` supplies what only a front end knows.

    With `known`, which it fills, a part that occurs again is not worked out again.
    """
    if known is None:
        return _evaluated(expression, leaf, functions, xp, None)
    if expression not in known:
        known[expression] = _evaluated(expression, leaf, functions, xp, known)
    return known[expression]


def _evaluated(
    expression: Expression,
    leaf: Callable[[Name | Derivative], SameArray],
    functions: Functions,
    xp: ModuleType,
    known: dict[Expression, SameArray] | None,
) -> SameArray:
    match expression:
        case Number(value):
            return xp.asarray(value)
        case Call("^", (base, Number(power))) if (
            power.is_integer() and abs(power) <= _LARGEST_INTEGER_POWER
        ):
            return cast(SameArray, _power(evaluate(base, leaf, functions, xp, known), int(power)))
        case Call(name, arguments):
            values = [evaluate(argument, leaf, functions, xp, known) for argument in arguments]
            if name in functions:
                return xp.asarray(functions[name](*map(jnp.asarray, values)), dtype=xp.float64)
            return xp.asarray(_built_in(name, xp)(*values), dtype=xp.float64)
        case _:
            return leaf(expression)


def _built_in(name: str, xp: ModuleType) -> Callable[..., NumArray]:
    special = {"max": xp.maximum, "min": xp.minimum, "cot": lambda x: 1 / xp.tan(x)}
    special |= {"<": xp.less, "<=": xp.less_equal, "if": functools.partial(_either, xp)}
    return OPERATORS.get(name) or special.get(name) or getattr(xp, name)


def _either(xp: ModuleType, condition: NumArray, chosen: NumArray, other: NumArray) -> NumArray:
    """A condition lies between 0 and 1 while its switch turns smoothly."""
    first, second = xp.where(condition > 0, chosen, 0.0), xp.where(condition < 1, other, 0.0)
    return condition * first + (1 - condition) * second


def _power(base: NumArray, power: int) -> NumArray:
    """NumPy would call `pow`, which takes ten times as long as these products."""
    if isinstance(base, Array) or power <= 2:
        return base**power
    square = _power(base, power // 2) ** 2 if power > 3 else base * base
    if power % 2:
        square *= base
    return square


def nodes(expression: Expression) -> Iterator[Expression]:
    yield expression
    if isinstance(expression, Call):
        for argument in expression.arguments:
            yield from nodes(argument)
    elif isinstance(expression, Derivative):
        yield from nodes(expression.operand)


def leaves(expression: Expression) -> Iterator[Name | Derivative]:
    """What `evaluate` asks its `leaf` for."""
    if isinstance(expression, Call):
        for argument in expression.arguments:
            yield from leaves(argument)
    elif not isinstance(expression, Number):
        yield expression


def may_kink(node: Expression) -> bool:
    return isinstance(node, Call) and node.function not in (*OPERATORS, *ANALYTIC)


def may_have_kinks(expression: Expression) -> bool:
    return any(map(may_kink, nodes(expression)))


def weak_pieces(expression: Expression, axes: int) -> list[tuple[float, Piece]]:
    """Write an expression as Σ factor · piece, freeing every derivative that enters linearly."""

    def scaled(factor: float, part: Expression) -> list[tuple[float, Piece]]:
        return [(factor * inner, piece) for inner, piece in weak_pieces(part, axes)]

    if any(isinstance(node, Derivative) for node in nodes(expression)):
        match expression:
            case Derivative(axis, order, operand):
                added = [order if index == axis else 0 for index in range(axes)]
                return [
                    (factor, Piece(tuple(map(operator.add, orders, added)), integrand))
                    for factor, (orders, integrand) in weak_pieces(operand, axes)
                ]
            case Call("+", (left, right)):
                return scaled(1.0, left) + scaled(1.0, right)
            case Call("-", (left, right)):
                return scaled(1.0, left) + scaled(-1.0, right)
            case Call("*", (Number(factor), part)) | Call("*", (part, Number(factor))):
                return scaled(factor, part)
            case Call("/", (part, Number(divisor))) if divisor != 0:
                return scaled(1 / divisor, part)
    return [(1.0, Piece((0,) * axes, expression))]
