"""The rules for JAX's operations on single entries, real and complex."""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from jax.extend.core import Jaxpr
from jax.lax import RoundingMethod

from jid.runtime.traces import Params
from jid.runtime.vector import complex_functions, elementary
from jid.runtime.vector.code import Code
from jid.runtime.vector.elementary import joined, library, maximum, minimum, threefry
from jid.runtime.vector.graph import Node, Value, graph_of
from jid.runtime.vector.scalars import BOOL, INT, Complex, Entry, Scalar, Untranslatable, where

Result = TypeVar("Result")


def apply_rule(rule: Callable[..., Result], params: Params, *arguments: object) -> Result:
    """A rule understands the parameters that it names, and no others."""
    if params:
        try:
            inspect.signature(rule).bind_partial(**params)
        except (TypeError, ValueError):
            raise Untranslatable(f"the parameters {', '.join(params)}") from None
    return rule(*arguments, **params)


def entry_of(node: Node, *entries: Entry) -> Entry:
    """One entry of the result of an elementwise operation."""
    rules = ON_COMPLEX if any(isinstance(x, Complex) for x in entries) else ELEMENTWISE
    if node.name not in rules:
        raise Untranslatable("complex numbers")
    return apply_rule(rules[node.name], node.params, *entries)


def on_entries(code: Code, jaxpr: Jaxpr) -> Callable[..., Entry]:
    """A traced function of single numbers, as a function of entries."""
    graph = graph_of(jaxpr, [True] * len(jaxpr.invars))
    if any(node.name not in ELEMENTWISE or node.outputs[0].shape for node in graph.nodes):
        raise Untranslatable("a function that is not elementwise")

    def apply(*arguments: Entry) -> Entry:
        entries = dict(zip(graph.inputs, arguments, strict=True))

        def read(value: Value) -> Entry:
            known = value.constant
            return entries[value] if known is None else code.constant(known.item(), value.dtype)

        for node in graph.nodes:
            entries[node.outputs[0]] = entry_of(node, *map(read, node.inputs))
        return read(graph.outputs[0])

    return apply


def _convert(x: Entry, *, new_dtype: np.dtype, weak_type: bool) -> Entry:
    dtype = np.dtype(new_dtype)
    if dtype.kind == "c":
        part = np.finfo(dtype).dtype
        real, imag = x.parts if isinstance(x, Complex) else (x, x.code.constant(0.0, part))
        return Complex(real.astype(part), imag.astype(part))
    if isinstance(x, Complex):
        if dtype == BOOL:
            raise Untranslatable("complex numbers")
        x = x.real
    if x.dtype.kind == "f" and dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        inside = where((x > low) & (x < high), x, 0.0).astype(dtype)
        return where(x >= high, high, where(x <= low, low, inside))
    return x.astype(dtype)


def _bitcast(x: Scalar, *, new_dtype: np.dtype) -> Scalar:
    if np.dtype(new_dtype).itemsize != x.dtype.itemsize:
        raise Untranslatable("another width")
    return x.bits(new_dtype)


def _divide(a: Scalar, b: Scalar) -> Scalar:
    if a.dtype.kind == "f":
        return a / b
    # The processor would stop the program at a zero, or at the one quotient that overflows.
    minus_one = (b == -1) & (a.dtype.kind == "i")
    return where(b == 0, -1, where(minus_one, -a, a // where((b == 0) | minus_one, 1, b)))


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    return elementary.fmod(a, b) if a.dtype.kind == "f" else a - _divide(a, b) * b


def _integer_power(x: elementary.Number, *, y: int) -> Entry:
    if isinstance(x, Complex):
        one, divide = complex_functions.one_like(x), complex_functions.quotient
    else:
        one, divide = x.code.constant(1, x.dtype), _divide
    value = elementary.whole_power(x, abs(y)) if y else one
    return value if y >= 0 else divide(one, value)


def _shift(operation: str) -> Callable[[Scalar, Scalar], Scalar]:
    def shift(x: Scalar, places: Scalar) -> Scalar:
        last = 8 * x.dtype.itemsize - 1
        inside = places.astype(f"u{x.dtype.itemsize}") <= last
        moved = x.binary(operation, where(inside, places, last), x.dtype)
        return moved if operation == "ashr" else where(inside, moved, 0)

    return shift


def _select(which: Scalar, *cases: Entry) -> Entry:
    result = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        result = where(which if which.dtype == BOOL else which >= number, case, result)
    return result


def _round(x: Scalar, *, rounding_method: RoundingMethod) -> Scalar:
    to_even = rounding_method == RoundingMethod.TO_NEAREST_EVEN
    return x.intrinsic("roundeven" if to_even else "round")


def _next_after(x: Scalar, towards: Scalar) -> Scalar:
    """Floats of one sign are in the order of their bits."""
    bits = x.bits(f"i{x.dtype.itemsize}")
    moved = where((towards > x) == (x > 0), bits + 1, bits - 1).bits(x.dtype)
    least = x.code.constant(1, bits.dtype).bits(x.dtype).intrinsic("copysign", towards)
    moved = where(x == towards, towards, where(x == 0, least, moved))
    return where((x != x) | (towards != towards), math.nan, moved)


def _polynomial(x: Scalar, *coefficients: Scalar, unroll: int | None = None) -> Scalar:
    return x.code.alike([elementary.horner(x, coefficients)], x.dtype)[0]


def _other_leg(x: Scalar) -> Scalar:
    return ((1.0 - x) * (1.0 + x)).intrinsic("sqrt")


def _seed(seed: Scalar, *, impl: object) -> Scalar:
    """A key of another `impl` than Threefry has no type here, and so never gets this far."""
    high = seed.astype(f"u{seed.dtype.itemsize}").astype(np.uint64) >> 32
    return joined(high, seed.astype(np.uint32))


def _conjugate(z: Entry, *, input_dtype: np.dtype) -> Complex:
    real, imag = z.parts if isinstance(z, Complex) else (z, z.code.constant(0.0, z.dtype))
    return Complex(real, -imag)


_ON_BOTH: dict[str, Callable[..., Entry]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "add_any": operator.add,
    "square": lambda x: x * x,
    "integer_pow": _integer_power,
    "convert_element_type": _convert,
    "conj": _conjugate,
    "select_n": _select,
    "select_if_vmap": where,
}
# Each takes an entry of each operand, and then the operation's parameters by name.
ELEMENTWISE: dict[str, Callable[..., Entry]] = {
    **_ON_BOTH,
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "abs")},
    **{name: operator.methodcaller("intrinsic", name) for name in ("sqrt", "floor", "ceil")},
    **{
        name: getattr(elementary, name)
        for name in (
            *("sin", "cos", "tan", "atan2", "sinh", "cosh", "tanh", "asinh", "atanh"),
            *("exp", "exp2", "expm1", "log", "log1p", "cbrt", "erf_inv", "digamma"),
        )
    },
    **{name: functools.partial(library, name) for name in ("acosh", "erf", "erfc", "lgamma")},
    "asin": lambda x: elementary.atan2(x, _other_leg(x)),
    "acos": lambda x: elementary.atan2(_other_leg(x), x),
    "atan": lambda x: elementary.atan2(x, x.code.constant(1.0, x.dtype)),
    "log2": lambda x: elementary.log(x) / math.log(2),
    "logistic": lambda x: 1.0 / (1.0 + elementary.exp(-x)),
    "pow": elementary.power,
    "fmuladd": lambda a, b, c: a * b + c,
    "polynomial": _polynomial,
    "rsqrt": lambda x: 1.0 / x.intrinsic("sqrt"),
    # In the order of a search, NaN comes last.
    "lt_to": elementary.precedes,
    "le_to": lambda a, b: (a <= b) | (b != b),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "div": _divide,
    "rem": _remainder,
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "is_finite": lambda x: abs(x) < math.inf,
    "round": _round,
    "nextafter": _next_after,
    "real": operator.attrgetter("real"),
    "imag": operator.attrgetter("imag"),
    "complex": Complex,
    "bitcast_convert_type": _bitcast,
    "shift_left": _shift("shl"),
    "shift_right_logical": _shift("lshr"),
    "shift_right_arithmetic": _shift("ashr"),
    "random_seed": _seed,
    "random_fold_in": lambda key, data: joined(*threefry(key, data.astype(INT))),
}
ON_COMPLEX: dict[str, Callable[..., Entry]] = {
    **_ON_BOTH,
    **{name: ELEMENTWISE[name] for name in ("real", "imag")},
    "abs": lambda z: elementary.hypot(*z.parts),
    "div": complex_functions.quotient,
    "pow": complex_functions.power,
    "eq": lambda z, w: (z.real == w.real) & (z.imag == w.imag),
    "ne": lambda z, w: (z.real != w.real) | (z.imag != w.imag),
    **complex_functions.BY_NAME,
}
# Any other operation is too costly to be worked out twice.
CHEAP = frozenset(
    {"abs", "add", "add_any", "and", "convert_element_type", "eq", "ge", "gt", "imag", "le", "lt"}
    | {"mul", "ne", "neg", "not", "or", "real", "select_n", "square", "sub"}
)
