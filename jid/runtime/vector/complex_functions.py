"""The elementary functions of complex numbers, from those of real ones."""

import math

from jid.runtime.vector import elementary as real
from jid.runtime.vector.scalars import Complex, Entry, Untranslatable, where

# Past this real part, a hyperbolic tangent is ±1 to rounding.
_SATURATED = 20.0


def one_like(z: Complex) -> Complex:
    return Complex(*(z.real.code.constant(part, z.real.dtype) for part in (1.0, 0.0)))


def quotient(z: Complex, w: Complex) -> Complex:
    """Smith's method, which does not overflow where the quotient does not."""
    (a, b), (c, d) = z.parts, w.parts
    swap = abs(c) < abs(d)
    large, small = where(swap, d, c), where(swap, c, d)
    first, second = where(swap, b, a), where(swap, a, b)
    slope = where(small == 0, small, small / large)
    size = large + small * slope
    imag = where(swap, first * slope - second, second - first * slope)
    return Complex((first + second * slope) / size, imag / size)


def exp(z: Complex) -> Complex:
    # Mostly it is a pure phase.
    size = real.unless(z.real != 0, one_like(z).real, lambda: real.exp(z.real))
    sine = where(z.imag == 0, z.imag, size * real.sin(z.imag))
    return Complex(size * real.cos(z.imag), sine)


def expm1(z: Complex) -> Complex:
    half = real.sin(z.imag * 0.5)
    return Complex(real.expm1(z.real) * real.cos(z.imag) - 2.0 * half * half, exp(z).imag)


def log(z: Complex) -> Complex:
    a, b = abs(z.real), abs(z.imag)
    large = real.maximum(a, b)
    slope = where(a == b, 1.0, real.minimum(a, b) / large)
    return Complex(real.log(large) + 0.5 * real.log1p(slope * slope), real.atan2(z.imag, z.real))


def log1p(z: Complex) -> Complex:
    (a, b), plain = z.parts, log(Complex(z.real + 1.0, z.imag))
    near = 0.5 * real.log1p(a * (2.0 + a) + b * b)
    return Complex(where(abs(a) + abs(b) < 0.5, near, plain.real), plain.imag)


def sqrt(z: Complex) -> Complex:
    a, b = z.parts
    large = (0.5 * abs(a) + 0.5 * real.hypot(a, b)).intrinsic("sqrt")
    small = where(abs(b) == math.inf, math.inf, where(b == 0, 0.0, 0.5 * abs(b) / large))
    # As in XLA, the cut belongs to the upper side, whatever the sign of zero.
    imag = where(a < 0, large, small)
    return Complex(where(a < 0, small, large), where(b < 0, -imag, imag))


def power(z: Entry, w: Entry) -> Entry:
    if not (isinstance(z, Complex) and isinstance(w, Complex)):
        raise Untranslatable("complex numbers")
    found = where((z.real == 0) & (z.imag == 0) & (w.real > 0), z, exp(w * log(z)))
    return where((w.real == 0) & (w.imag == 0), one_like(z), found)


def sinh(z: Complex) -> Complex:
    a, b = z.parts
    return Complex(real.sinh(a) * real.cos(b), real.cosh(a) * real.sin(b))


def cosh(z: Complex) -> Complex:
    a, b = z.parts
    return Complex(real.cosh(a) * real.cos(b), real.sinh(a) * real.sin(b))


def tanh(z: Complex) -> Complex:
    """Kahan's form, in which nothing cancels."""
    sine = real.sinh(real.maximum(real.minimum(z.real, _SATURATED), -_SATURATED))
    tangent = real.tan(z.imag)
    secant_squared, cosine = 1.0 + tangent * tangent, (1.0 + sine * sine).intrinsic("sqrt")
    size = 1.0 + secant_squared * sine * sine
    return Complex(secant_squared * cosine * sine / size, tangent / size)


def _mirrored(z: Complex) -> Complex:
    """i times its conjugate, which turns each circular function into its hyperbolic one."""
    return Complex(z.imag, z.real)


def sin(z: Complex) -> Complex:
    return _mirrored(sinh(_mirrored(z)))


def cos(z: Complex) -> Complex:
    return cosh(Complex(-z.imag, z.real))


def tan(z: Complex) -> Complex:
    return _mirrored(tanh(_mirrored(z)))


BY_NAME = {f.__name__: f for f in (exp, expm1, log, log1p, sqrt, sin, cos, tan, sinh, cosh, tanh)}
