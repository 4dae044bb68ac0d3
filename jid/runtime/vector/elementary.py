"""Elementary functions of real numbers, as polynomials that fill every lane.

Each is right to a few roundings in the range that programs use. Outside it, C's library takes over.
"""

import functools
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import TypeVar

import numpy as np
import scipy.special
from numpy.polynomial import Chebyshev, Polynomial

from jid.runtime.vector.code import Code
from jid.runtime.vector.scalars import (
    FLOAT,
    INT,
    Complex,
    Operand,
    Place,
    Scalar,
    Variable,
    type_of,
    where,
)

# A function's value for doubles, and whether they lie outside its range.
Ranged = tuple[Scalar, Scalar]
Number = TypeVar("Number", Scalar, Complex)

# Constants in two parts. The first of log 2 is so short that its product with a count is exact.
_PI, _LN2_HEAD = (math.pi, math.sin(math.pi)), math.ldexp(round(math.ldexp(math.log(2), 28)), -28)
_LN2 = _LN2_HEAD, float(Decimal(2).ln() - Decimal(_LN2_HEAD))
_MOST_TURNS, _LARGEST_EXPONENT, _LARGEST_ROOT = 2.0**20, 700.0, 1e150
# A sum with this holds the nearest whole number in its last bits.
_ROUNDER = 1.5 * 2.0**52
# Up to this known exponent, a power in halves is a product and a square root.
_MOST_FACTORS = 16
# Where erf⁻¹ passes from one polynomial to the other, in √−log(1 − x²), and where floats end.
_TAIL, _LAST = 2.5, 6.01


def library(name: str, *operands: Scalar) -> Scalar:
    """C's function, one lane after another."""
    code = operands[0].code
    first, *rest = code.alike([operand.astype(FLOAT) for operand in operands], FLOAT)
    if not first.varying:
        return first.call(name, *rest).astype(operands[0].dtype)
    # The lanes are written out once, in a function that all its uses share.
    body, kind = Code(), type_of(FLOAT, True)
    arguments = [Scalar(body, f"%x{place}", FLOAT, True) for place in range(len(operands))]
    result = f"{kind} poison"
    for lane, (one, *more) in enumerate(zip(*(x.lanes() for x in arguments), strict=True)):
        found = body.write(f"insertelement {result}, {one.call(name, *more)}, i32 {lane}")
        result = f"{kind} {found}"
    head = f"define internal {kind} @lanes.{name}({', '.join(map(str, arguments))}) nounwind"
    code.declarations |= body.declarations | {f"{head} {{\n{body.text()}\nret {result}\n}}": None}
    call = f"call {kind} @lanes.{name}({', '.join(map(str, (first, *rest)))}) readnone"
    return code.pure(call, FLOAT, True).astype(operands[0].dtype)


def unless(rare: Scalar, usual: Scalar, instead: Callable[[], Scalar]) -> Scalar:
    result = Variable(usual.code, usual, usual.dtype, usual.varying or rare.varying)
    with usual.code.when(rare, rare=True):
        result.value = where(rare, instead(), usual)
    return result.value


def _else_library(function: Callable[..., Ranged]) -> Callable[..., Scalar]:
    """C's function of the same name serves outside the range. Narrow floats go through doubles."""

    def apply(*operands: Scalar) -> Scalar:
        doubles = [operand.astype(FLOAT) for operand in operands]
        value, outside = function(*doubles)
        exact = functools.partial(library, function.__name__.lstrip("_"), *doubles)
        return unless(outside, value, exact).astype(operands[0].dtype)

    return apply


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Lowest power first. The even and the odd powers are summed apart, so the two overlap."""
    even, odd = (horner(x * x, coefficients[first::2]) for first in (0, 1))
    return even + x * odd


def horner(x: Scalar, coefficients: Sequence[Operand]) -> Operand:
    """The polynomial with these coefficients, lowest power first."""
    return functools.reduce(lambda total, term: total * x + term, coefficients[::-1])


@functools.cache
def _series(term: Callable[[int], float], low: float, high: float, count: int) -> list[float]:
    """So many coefficients that stand for a whole Taylor series between `low` and `high`."""
    taylor = np.array([term(power) for power in range(count + 16)])
    # Only the dropped terms pass through Chebyshev's basis, so its rounding does not matter.
    dropped = Polynomial(taylor * (np.arange(len(taylor)) >= count))
    folded = dropped.convert([low, high], Chebyshev).truncate(count).convert(kind=Polynomial)
    return (taylor[:count] + folded.coef).tolist()


def _sine_term(k: int) -> float:
    return (-1) ** (k + 1) / math.factorial(2 * k + 3)


def _exponential_term(k: int) -> float:
    return 1 / math.factorial(k + 2)


def _artanh_term(k: int) -> float:
    return 1 / (2 * k + 3)


def _signed(size: Scalar, sign: Scalar) -> Scalar:
    return size.intrinsic("copysign", sign)


def _sine(x: Scalar, turns: Scalar, rounded: Scalar) -> Ranged:
    """sin(x − turns·π), negated where the last bit of `rounded` is set."""
    for part in _PI:
        x = turns.intrinsic("fma", -part, x)
    series = _polynomial(x * x, _series(_sine_term, 0.0, 2.5, 8))
    value = x * (1.0 + (x * x) * series)
    return (value.bits(INT) ^ (rounded.bits(INT) << 63)).bits(FLOAT), abs(turns) > _MOST_TURNS


def _sin(x: Scalar) -> Ranged:
    rounded = x * (1 / math.pi) + _ROUNDER
    return _sine(x, rounded - _ROUNDER, rounded)


def _cos(x: Scalar) -> Ranged:
    rounded = (x * (1 / math.pi) + 0.5) + _ROUNDER
    return _sine(x, (rounded - _ROUNDER) - 0.5, rounded)


def _tan(x: Scalar) -> Ranged:
    sine, outside = _sin(x)
    return sine / _cos(x)[0], outside


def _exponential(x: Scalar, small: Scalar | None = None) -> tuple[Scalar, Scalar]:
    """A power of two and a share, such that exp(x + small) = power · (1 + share)."""
    rounded = (x if small is None else x + small) * (1 / math.log(2)) + (_ROUNDER + 1023)
    twos = rounded - (_ROUNDER + 1023)
    rest = x - twos * _LN2[0]
    rest = (rest if small is None else rest + small) - twos * _LN2[1]
    series = _polynomial(rest, _series(_exponential_term, -0.35, 0.35, 11))
    return (rounded.bits(INT) << 52).bits(FLOAT), rest + (rest * rest) * series


def _exp(x: Scalar) -> Ranged:
    power, share = _exponential(x)
    return power + power * share, abs(x) > _LARGEST_EXPONENT


def _exp2(x: Scalar) -> Ranged:
    whole = x.intrinsic("rint")
    power, share = _exponential(whole * _LN2[0], whole * _LN2[1] + (x - whole) * math.log(2))
    return power + power * share, abs(x) > _LARGEST_EXPONENT


def _less_one(x: Scalar) -> Scalar:
    power, share = _exponential(x)
    return (power - 1.0) + power * share


def _expm1(x: Scalar) -> Ranged:
    return _signed(_less_one(x), x), abs(x) > _LARGEST_EXPONENT


def tanh(argument: Scalar) -> Scalar:
    x = argument.astype(FLOAT)
    # Past this it is one to rounding.
    grown = _less_one(where(abs(x) > 20.0, 20.0, abs(x)) * 2.0)
    return _signed(grown / (grown + 2.0), x).astype(argument.dtype)


def _sinh(x: Scalar) -> Ranged:
    grown = _less_one(abs(x))
    return _signed(0.5 * (grown + grown / (grown + 1.0)), x), abs(x) > _LARGEST_EXPONENT


def _cosh(x: Scalar) -> Ranged:
    grown, outside = _exp(x)
    return 0.5 * grown + 0.5 / grown, outside


def _logarithm(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """log x as an exact part and a small one, and whether x is no positive, normal number."""
    # With a mantissa m between 1/√2 and √2, log m = 2 artanh((m − 1)/(m + 1)).
    bits, root = x.bits(INT), int(np.sqrt(0.5).view(np.int64))
    biased = (bits + ((1023 << 52) - root)) >> 52
    mantissa = (bits - ((biased - 1023) << 52)).bits(FLOAT)
    twos = (biased | int(np.float64(2.0**52).view(np.int64))).bits(FLOAT) - (2.0**52 + 1023)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = _polynomial(ratio * ratio, _series(_artanh_term, 0.0, 0.0295, 7))
    small = 2.0 * (ratio + ratio * (ratio * ratio) * series) + twos * _LN2[1]
    return twos * _LN2[0], small, ~((x >= np.finfo(float).tiny) & (x < math.inf))


def log(argument: Scalar) -> Scalar:
    x = argument.astype(FLOAT)
    exact, small, outside = _logarithm(x)

    def rare() -> Scalar:
        # XLA's threads read a subnormal number as zero, so its bits stand in for it.
        subnormal = (x.bits(INT) > 0) & (x.bits(INT) < 1 << 52)
        value = library("log", where(subnormal, x.bits(INT).astype(FLOAT), x))
        return where(subnormal, value + math.log(np.finfo(float).smallest_subnormal), value)

    return unless(outside, exact + small, rare).astype(argument.dtype)


def _log1p(x: Scalar) -> Ranged:
    exact, small, outside = _logarithm(total := 1.0 + x)
    return _signed(exact + (small + (x - (total - 1.0)) / total), x), outside


def _asinh(x: Scalar) -> Ranged:
    value, _ = _log1p(abs(x) + x * x / (1.0 + (1.0 + x * x).intrinsic("sqrt")))
    return _signed(value, x), ~(abs(x) < _LARGEST_ROOT)


def _atanh(x: Scalar) -> Ranged:
    value, outside = _log1p(2.0 * abs(x) / (1.0 - abs(x)))
    return _signed(0.5 * value, x), outside


def _pow(x: Scalar, y: Scalar) -> Ranged:
    """It errs by less than one rounding of x would move it."""
    exact, small, outside = _logarithm(x)
    product = y * exact
    scale, share = _exponential(product, y.intrinsic("fma", exact, -product) + y * small)
    outside |= ~(abs(product) + abs(y) < _LARGEST_EXPONENT)
    # A clipped base stays at zero for long.
    zero = (x.bits(INT) == 0) & (y > 0)
    return where(zero, 0.0, scale + scale * share), outside & ~zero


def whole_power(x: Number, count: int) -> Number:
    """For a positive count."""
    if count == 1:
        return x
    half = whole_power(x, count // 2)
    return half * half * x if count % 2 else half * half


def _by_squaring(x: Scalar, exponent: Scalar) -> Scalar:
    code, varying = x.code, x.varying or exponent.varying
    total, square = (Variable(code, start, x.dtype, varying) for start in (1.0, x))
    left = Variable(code, abs(exponent), exponent.dtype, exponent.varying)
    with code.repeat() as require:
        total.value = where((left.value & 1) != 0, total.value * square.value, total.value)
        left.value >>= 1
        require(left.value != 0)
        square.value *= square.value
    return unless(exponent < 0, product := total.value, lambda: 1.0 / product)


def power(x: Scalar, exponent: Scalar) -> Scalar:
    if (y := exponent.known) is None and exponent.dtype.kind != "f":
        return _by_squaring(x, exponent)
    if y is None or not 0 < abs(y) <= _MOST_FACTORS or 2 * y % 1:
        return _else_library(_pow)(x, exponent)
    if y % 1:
        root = where(x == -math.inf, math.inf, abs(x.intrinsic("sqrt")))
        value = root * whole_power(abs(x), int(abs(y))) if abs(y) > 1 else root
    else:
        value = whole_power(x, int(abs(y)))
    return value if y > 0 else 1.0 / value


def _cbrt(x: Scalar) -> Ranged:
    rough, outside = _pow(abs(x), x.code.constant(1 / 3, FLOAT))
    # A step of Newton's method makes up for the rounding of a third.
    return _signed(rough + (abs(x) / (rough * rough) - rough) / 3.0, x), outside | (x == 0)


def _atan2(y: Scalar, x: Scalar) -> Ranged:
    """From the angle within an eighth of a half-turn of the nearest axis or diagonal."""
    steep = abs(y) > abs(x)
    short, long = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    diagonal = short > math.tan(math.pi / 8) * long
    slope = where(diagonal, short - long, short) / where(diagonal, short + long, long)
    square = -(slope * slope)
    angle = slope + slope * square * _polynomial(square, _series(_artanh_term, -0.172, 0.0, 11))
    angle = where(diagonal, angle + math.pi / 4, angle)
    angle = where(steep, math.pi / 2 - angle, angle)
    angle = where(x < 0, math.pi - angle, angle)
    return _signed(angle, y), ~((long > 0) & (long + short < _LARGEST_ROOT))


def _fmod(x: Scalar, y: Scalar) -> Ranged:
    count = (abs(x) / abs(y)).intrinsic("floor")
    # This is exact, though the rounded quotient may be one too many.
    rest = (-count).intrinsic("fma", abs(y), abs(x))
    outside = ~((count < 2.0**52) & (abs(y) < math.inf))
    return _signed(where(rest < 0, rest + abs(y), rest), x), outside


def _hypot(x: Scalar, y: Scalar) -> Ranged:
    value = (x * x + y * y).intrinsic("sqrt")
    return value, ~((value < _LARGEST_ROOT) & ((value > 1 / _LARGEST_ROOT) | ((x == 0) & (y == 0))))


sin, cos, tan, exp, exp2, expm1 = map(_else_library, (_sin, _cos, _tan, _exp, _exp2, _expm1))
sinh, cosh, asinh, atanh, log1p = map(_else_library, (_sinh, _cosh, _asinh, _atanh, _log1p))
atan2, fmod, hypot = map(_else_library, (_atan2, _fmod, _hypot))
cbrt = _else_library(_cbrt)


@functools.cache
def _inverse_error_series() -> tuple[list[float], list[float]]:
    """erf⁻¹(x)/x in powers of w = −log(1 − x²), and in the tail of √w, each moved onto [−1, 1]."""

    def quotient(w: np.ndarray) -> np.ndarray:
        x = np.sqrt(-np.expm1(-w))
        tail = scipy.special.erfcinv(np.exp(-w) / (1 + x))
        return np.where(x < 0.5, scipy.special.erfinv(x), tail) / x

    centre = Chebyshev.interpolate(quotient, 22, [0.0, _TAIL**2])
    tail = Chebyshev.interpolate(lambda root: quotient(root**2), 28, [_TAIL, _LAST])
    first, second = (np.polynomial.chebyshev.cheb2poly(fit.coef) for fit in (centre, tail))
    return first.tolist(), second.tolist()


def erf_inv(argument: Scalar) -> Scalar:
    x, (centre, tail) = argument.astype(FLOAT), _inverse_error_series()
    w = -log((1.0 - x) * (1.0 + x))

    def far() -> Scalar:
        place = (2.0 * w.intrinsic("sqrt") - (_TAIL + _LAST)) / (_LAST - _TAIL)
        return where(w == math.inf, w, _polynomial(place, tail))

    near = _polynomial(w * (2 / _TAIL**2) - 1.0, centre)
    return (x * unless(w > _TAIL**2, near, far)).astype(argument.dtype)


def digamma(argument: Scalar) -> Scalar:
    """By its asymptotic series ten steps on, and for negative numbers by reflection."""
    x = argument.astype(FLOAT)
    size = where(x < 0, 1.0 - x, x)
    far = size + 10.0
    square = 1.0 / (far * far)
    series = [b / (2 * k) for k, b in enumerate(scipy.special.bernoulli(16)[2::2].tolist(), 1)]
    value = log(far) - 0.5 / far - square * _polynomial(square, series)
    for step in reversed(range(10)):
        value -= 1.0 / (size + float(step))
    turn = x - x.intrinsic("roundeven")
    value = unless(x < 0, value, lambda: value - math.pi / tan(math.pi * turn))
    return where((x <= 0) & (turn == 0), math.nan, value).astype(argument.dtype)


def threefry(key: Scalar, count: Place) -> tuple[Scalar, Scalar]:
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


def maximum(a: Scalar, b: Operand) -> Scalar:
    return a.intrinsic("maximum", b) if a.dtype.kind == "f" else where(a > b, a, b)


def minimum(a: Scalar, b: Operand) -> Scalar:
    return a.intrinsic("minimum", b) if a.dtype.kind == "f" else where(a < b, a, b)


def precedes(a: Scalar, b: Scalar) -> Scalar:
    """In the order of a sort, where NaN comes last."""
    return (a < b) | ((a == a) & (b != b))
