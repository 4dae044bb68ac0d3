"""Operations on single entries. The common functions are polynomials, which fill every lane."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import scipy.special
from numpy.polynomial import Chebyshev

from jid.runtime.vector.code import (
    FLOAT,
    INT,
    Complex,
    Scalar,
    Untranslatable,
    Variable,
    is_zero,
    type_of,
    where,
)

# Constants in parts, the first so short that its product with a count of turns is exact.
_PI_HEAD, _LN2_HEAD = (math.ldexp(round(math.ldexp(x, 28)), -28) for x in (math.pi, math.log(2)))
_PI = _PI_HEAD, math.pi - _PI_HEAD, math.sin(math.pi)
_LN2 = _LN2_HEAD, float(Decimal(2).ln() - Decimal(_LN2_HEAD))
_MOST_TURNS, _LARGEST_EXPONENT = 2.0**20, 700.0
# Where erf⁻¹ passes from one polynomial to the other, in √−log(1 − x²), and where floats end.
_TAIL, _LAST = 2.5, 6.01


def library(name: str, *operands: Scalar) -> Scalar:
    """C's function, one lane after another."""
    code = operands[0].code
    first, *rest = code.alike([own.astype(FLOAT) for own in operands], FLOAT)
    if not first.varying:
        return first.call(name, *rest).astype(operands[0].dtype)
    result: Any = f"{type_of(FLOAT, True)} poison"
    for lane, (one, *more) in enumerate(zip(*(x.lanes() for x in (first, *rest)), strict=True)):
        result = code.pure(
            f"insertelement {result}, {one.call(name, *more)}, i32 {lane}", FLOAT, True
        )
    return result.astype(operands[0].dtype)


def _unless(rare: Scalar, usual: Scalar, instead: Callable[[], Scalar]) -> Scalar:
    result = Variable(usual.code, usual, usual.dtype, usual.varying)
    with usual.code.when(rare):
        result.value = where(rare, instead(), usual)
    return result.value


def _vectorised(function: Callable[[Scalar], tuple[Scalar, Scalar]]) -> Callable[..., Scalar]:
    """`function` gives its value for a double, and whether that lies outside its range."""

    def apply(x: Scalar) -> Scalar:
        exact = functools.partial(library, function.__name__, x)
        if x.dtype != FLOAT:
            return exact()
        value, outside = function(x)
        return _unless(outside, value, exact)

    return apply


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Any:
    """Lowest power first. The even and the odd powers are summed apart, so the two overlap."""
    even, odd = (
        functools.reduce(lambda total, own: total * (x * x) + own, list(half)[::-1])
        for half in (coefficients[::2], coefficients[1::2])
    )
    return even + x * odd


def _signed_sine(x: Scalar, turns: Scalar, parity: Scalar) -> tuple[Scalar, Scalar]:
    """(−1)^parity · sin(x − turns·π)."""
    for part in _PI:
        x = x - turns * part
    terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 11)]
    value = x + x * (x * x) * _polynomial(x * x, terms)
    # In this sum, the last bit is that of the whole number.
    flip = (parity + 1.5 * 2.0**52).bits(INT) << 63
    return (value.bits(INT) ^ flip).bits(FLOAT), abs(turns) > _MOST_TURNS


@_vectorised
def sin(x: Scalar) -> tuple[Scalar, Scalar]:
    turns = (x * (1 / math.pi)).intrinsic("rint")
    return _signed_sine(x, turns, turns)


@_vectorised
def cos(x: Scalar) -> tuple[Scalar, Scalar]:
    turns = (x * (1 / math.pi)).intrinsic("floor")
    return _signed_sine(x, turns + 0.5, turns + 1.0)


@_vectorised
def exp(x: Scalar) -> tuple[Scalar, Scalar]:
    twos = (x * (1 / math.log(2))).intrinsic("rint")
    rest = x - twos * _LN2[0] - twos * _LN2[1]
    scale = ((twos + (1.5 * 2.0**52 + 1023)).bits(INT) << 52).bits(FLOAT)
    value = 1.0 + rest * _polynomial(rest, [1 / math.factorial(k) for k in range(1, 14)])
    return value * scale, abs(x) > _LARGEST_EXPONENT


@_vectorised
def log(x: Scalar) -> tuple[Scalar, Scalar]:
    # With a mantissa m between 1/√2 and √2, log m = 2 artanh((m − 1)/(m + 1)).
    twos = (x.bits(INT) - int(np.sqrt(0.5).view(np.int64))).binary("ashr", 52, INT)
    mantissa = (x.bits(INT) - (twos << 52)).bits(FLOAT)
    ratio, count = (mantissa - 1.0) / (mantissa + 1.0), twos.astype(FLOAT)
    series = ratio * _polynomial(ratio * ratio, [2 / k for k in range(1, 23, 2)])
    value, bits = count * _LN2[0] + (series + count * _LN2[1]), x.bits(INT)
    # XLA's threads read a subnormal number as zero, so its bits stand in for it.
    shift = math.log(np.finfo(float).smallest_subnormal)
    value = _unless(bits < 1 << 52, value, lambda: library("log", bits.astype(FLOAT)) + shift)
    return value, (bits <= 0) | ~(x < math.inf)


@functools.cache
def _inverse_error_series() -> tuple[list[float], list[float]]:
    """erf⁻¹(x)/x in powers of w = −log(1 − x²), and in the tail of √w, each moved onto [−1, 1]."""

    def quotient(w: np.ndarray) -> np.ndarray:
        x = np.sqrt(-np.expm1(-w))
        tail = scipy.special.erfcinv(np.exp(-w) / (1 + x))
        return np.where(x < 0.5, scipy.special.erfinv(x), tail) / x

    centre = Chebyshev.interpolate(quotient, 22, [0.0, _TAIL**2])
    tail = Chebyshev.interpolate(lambda root: quotient(root**2), 28, [_TAIL, _LAST])
    first, second = (np.polynomial.chebyshev.cheb2poly(own.coef) for own in (centre, tail))
    return first.tolist(), second.tolist()


def erf_inv(argument: Scalar) -> Scalar:
    x, (centre, tail) = argument.astype(FLOAT), _inverse_error_series()
    w = -log((1.0 - x) * (1.0 + x))

    def far() -> Scalar:
        place = (2.0 * w.intrinsic("sqrt") - (_TAIL + _LAST)) / (_LAST - _TAIL)
        return where(w == math.inf, w, _polynomial(place, tail))

    near = _polynomial(w * (2 / _TAIL**2) - 1.0, centre)
    return (x * _unless(w > _TAIL**2, near, far)).astype(argument.dtype)


def threefry(key: Scalar, count: Any) -> tuple[Scalar, Scalar]:
    """JAX's hash of a 64-bit counter: Threefry-2x32 with 20 rounds (Salmon et al., 2011)."""
    (count,) = key.code.alike([count], INT)
    keys = [key.astype(np.uint32), (key >> 32).astype(np.uint32)]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = (count >> 32).astype(np.uint32) + keys[0], count.astype(np.uint32) + keys[1]
    for turn in range(1, 6):
        for angle in ((17, 29, 16, 24), (13, 15, 26, 6))[turn % 2]:
            a = a + b
            b = a ^ b.intrinsic("fshl", b, angle)
        a, b = a + keys[turn % 3], b + (keys[(turn + 1) % 3] + turn)
    return a, b


def joined(low: Scalar, high: Scalar) -> Scalar:
    return low.astype(np.uint64) | (high.astype(np.uint64) << 32)


def maximum(a: Scalar, b: Scalar) -> Scalar:
    return where((a > b) | (a != a), a, b)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    return where((a < b) | (a != a), a, b)


def precedes(a: Scalar, b: Scalar) -> Scalar:
    """In the order of a sort, where NaN comes last."""
    return (a < b) | ((a == a) & (b != b))


def _convert(x: Any, new_dtype: Any, **_: Any) -> Any:
    dtype = np.dtype(new_dtype)
    if isinstance(x, Complex) or dtype.kind == "c":
        if dtype != np.complex128:
            raise Untranslatable(f"a conversion to {dtype}")
        return x if isinstance(x, Complex) else Complex(x.astype(FLOAT), 0.0)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        inside = where((x > low) & (x < high), x, 0.0).astype(dtype)
        return where(x >= high, high, where(x <= low, low, inside))
    return x.astype(dtype)


def _divide(a: Scalar, b: Scalar) -> Scalar:
    if a.dtype.kind == "f":
        return a / b
    # The processor would stop the program at a zero, or at the one quotient that overflows.
    minus_one = (b == -1) & (a.dtype.kind == "i")
    return where(b == 0, -1, where(minus_one, -a, a // where((b == 0) | minus_one, 1, b)))


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    return library("fmod", a, b) if a.dtype.kind == "f" else a - _divide(a, b) * b


def _power(x: Any, y: int) -> Any:
    if y < 0:
        return 1.0 / _power(x, -y)
    if y <= 1:
        return (
            x if y else Complex(1.0, 0.0) if isinstance(x, Complex) else x.code.constant(1, x.dtype)
        )
    half = _power(x, y // 2)
    return half * half * x if y % 2 else half * half


def _exponential(z: Any) -> Any:
    if not isinstance(z, Complex):
        return exp(z)
    if not isinstance(z.imag, Scalar):
        raise Untranslatable("a constant angle")
    turn = Complex(cos(z.imag), sin(z.imag))
    if is_zero(z.real):
        return turn
    return turn * Complex(exp(z.real) if isinstance(z.real, Scalar) else math.exp(z.real), 0.0)


def _shift(operation: str) -> Callable[..., Scalar]:
    def shift(x: Scalar, places: Scalar) -> Scalar:
        last = 8 * x.dtype.itemsize - 1
        inside = places.bits(f"u{x.dtype.itemsize}") <= last
        moved = x.binary(operation, where(inside, places, last), x.dtype)
        return moved if operation == "ashr" else where(inside, moved, 0)

    return shift


def _select(which: Scalar, *cases: Any) -> Any:
    result = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        result = where(which >= number, case, result)
    return result


_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: operator.methodcaller("intrinsic", name) for name in ("sqrt", "floor", "ceil")},
    **{
        name: functools.partial(library, name)
        for name in (
            *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cosh", "erf"),
            *(
                "erfc",
                "exp2",
                "expm1",
                "lgamma",
                "log1p",
                "nextafter",
                "pow",
                "sinh",
                "tan",
                "tanh",
            ),
        )
    },
    # In the order of a search, NaN comes last.
    "lt_to": precedes,
    "le_to": lambda a, b: (a <= b) | (b != b),
    "add_any": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "div": _divide,
    "rem": _remainder,
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1.0 / x.intrinsic("sqrt"),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "is_finite": lambda x: abs(x) < math.inf,
    "logistic": lambda x: 1.0 / (1.0 + exp(-x)),
    "sin": sin,
    "cos": cos,
    "exp": _exponential,
    "log": log,
    "log2": lambda x: log(x) / math.log(2),
    "erf_inv": erf_inv,
    "real": operator.attrgetter("real"),
    "imag": operator.attrgetter("imag"),
    "complex": Complex,
    "select_n": _select,
    "select_if_vmap": where,
    "shift_left": _shift("shl"),
    "shift_right_logical": _shift("lshr"),
    "shift_right_arithmetic": _shift("ashr"),
    "random_seed": lambda seed: joined(
        seed.bits(f"u{seed.dtype.itemsize}").astype(np.uint64) >> 32, seed.astype(np.uint32)
    ),
    "random_fold_in": lambda key, data: joined(*threefry(key, data.astype(INT))),
}
# Each takes an entry of each operand, and then the operation's parameters by name.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: lambda *xs, _own=own, **_: _own(*xs) for name, own in _PLAIN.items()},
    "convert_element_type": _convert,
    "bitcast_convert_type": lambda x, new_dtype: x.bits(new_dtype),
    "integer_pow": _power,
    "round": lambda x, rounding_method: x.intrinsic("roundeven" if rounding_method else "round"),
}
ON_COMPLEX = frozenset(
    {"add", "add_any", "convert_element_type", "exp", "imag", "integer_pow", "mul", "neg", "real"}
    | {"select_n", "square", "sub"}
)
# Any other operation is too costly to be worked out twice.
CHEAP = frozenset(
    {"abs", "add", "add_any", "and", "convert_element_type", "eq", "ge", "gt", "imag", "le", "lt"}
    | {"mul", "ne", "neg", "not", "or", "real", "select_n", "square", "sub"}
)
