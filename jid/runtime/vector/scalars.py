"""`Scalar`: a number of one trial, whose arithmetic writes the instructions that give it."""

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import numpy as np
from jax.typing import DTypeLike

from jid.runtime.vector.text import Text

LANES = 8
BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)

_ARITHMETIC = {
    "f": {"add": "fadd contract", "sub": "fsub contract", "mul": "fmul contract", "div": "fdiv"},
    "i": {"div": "sdiv", "rem": "srem"},
    "u": {"div": "udiv", "rem": "urem"},
    "b": {"add": "or", "mul": "and"},
}
# Whole numbers that are known are combined at once, so that small arrays stay in registers.
_FOLDED = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    **{f"icmp {name}": getattr(operator, name) for name in ("eq", "ne")},
    **{f"icmp s{name}": getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}


class Untranslatable(Exception):
    """The function holds something that is left to XLA."""


def type_of(dtype: np.dtype, varying: bool = False) -> str:
    floats = {FLOAT: "double", np.dtype(np.float32): "float"}
    if dtype.kind not in "biu" and dtype not in floats:
        raise Untranslatable(f"numbers of type {dtype}")
    name = floats.get(dtype) or f"i{1 if dtype == BOOL else 8 * dtype.itemsize}"
    return f"<{LANES} x {name}>" if varying else name


def _operator(name: str, reflected: bool = False) -> Callable[["Scalar", "Operand"], "Scalar"]:
    def apply(self: "Scalar", other: "Operand") -> "Scalar":
        neutral = 1 if name == "mul" else 0 if name == "add" else None
        if self.dtype.kind != "f" and isinstance(other, int) and other == neutral:
            return self
        operation = _ARITHMETIC[self.dtype.kind].get(name, name)
        return self.binary(operation, other, self.dtype, reflected)

    return apply


def _comparison(name: str) -> Callable[["Scalar", "Operand"], "Scalar"]:
    def apply(self: "Scalar", other: "Operand") -> "Scalar":
        if self.dtype.kind == "f":
            return self.binary(f"fcmp {'u' if name == 'ne' else 'o'}{name}", other, BOOL)
        sign = "" if name in ("eq", "ne") else "s" if self.dtype.kind == "i" else "u"
        return self.binary(f"icmp {sign}{name}", other, BOOL)

    return apply


class Scalar:
    """One number of a trial: a vector if it is `varying` between trials, and otherwise plain.

    A constant has its value in `known`.
    """

    __slots__ = "code", "dtype", "known", "text", "varying"
    __array_ufunc__ = None

    def __init__(self, code: "Arithmetic", text: str, dtype: np.dtype, varying: bool) -> None:
        self.code, self.text, self.dtype, self.varying = code, text, dtype, varying
        self.known: float | None = None

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__, __lshift__, __rshift__ = map(_operator, ("xor", "shl", "lshr"))
    __rlshift__ = _operator("shl", reflected=True)
    __floordiv__, __mod__ = _operator("div"), _operator("rem")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_comparison, ("eq", "ne"))  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("A Scalar has no value until the code runs.")

    def __str__(self) -> str:
        return f"{type_of(self.dtype, self.varying)} {self.text}"

    def __neg__(self) -> "Scalar":
        return self._made(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Scalar":
        return self ^ ~self.dtype.type(0)

    def __abs__(self) -> "Scalar":
        return self.intrinsic("fabs") if self.dtype.kind == "f" else where(self < 0, -self, self)

    def binary(
        self, operation: str, other: "Operand", dtype: np.dtype, swap: bool = False
    ) -> "Scalar":
        left, right = self.code.alike([other, self] if swap else [self, other], self.dtype)
        if operation in _FOLDED and left.known is not None and right.known is not None:
            return self.code.constant(_FOLDED[operation](left.known, right.known), dtype)
        return self.code.pure(f"{operation} {left}, {right.text}", dtype, left.varying)

    def intrinsic(self, name: str, *others: "Operand") -> "Scalar":
        operands = self.code.alike([self, *others], self.dtype)
        lanes = f"v{LANES}" if operands[0].varying else ""
        suffix = lanes + self.dtype.kind.replace("u", "i")
        return operands[0].call(f"llvm.{name}.{suffix}{8 * self.dtype.itemsize}", *operands[1:])

    def call(self, function: str, *others: "Scalar") -> "Scalar":
        """A function without side effects, whose arguments and result have this type."""
        kind = type_of(self.dtype, self.varying)
        signature = ", ".join([kind] * (1 + len(others)))
        self.code.declarations[f"declare {kind} @{function}({signature}) readnone nounwind"] = None
        return self._made(f"call {kind} @{function}({', '.join(map(str, (self, *others)))})")

    def spread(self) -> "Scalar":
        """The same, in every lane."""
        if self.varying:
            return self
        if not self.text.startswith("%"):
            return Scalar(self.code, f"splat ({self})", self.dtype, True)
        kind, pure = type_of(self.dtype, True), self.code.pure
        first = pure(f"insertelement {kind} poison, {self}, i32 0", self.dtype, True)
        return first._made(f"shufflevector {first}, {kind} poison, <{LANES} x i32> zeroinitializer")

    def any(self) -> "Scalar":
        """Whether it is true in some lane."""
        if not self.varying:
            return self
        bits = np.dtype(f"u{LANES // 8}")
        return self.code.pure(f"bitcast {self} to i{LANES}", bits, False) != 0

    def lanes(self) -> list["Scalar"]:
        picks = (f"extractelement {self.spread()}, i32 {lane}" for lane in range(LANES))
        return [self.code.pure(pick, self.dtype, False) for pick in picks]

    def bits(self, dtype: DTypeLike) -> "Scalar":
        return self._cast("bitcast", np.dtype(dtype))

    def astype(self, dtype: DTypeLike) -> "Scalar":
        """As in C, a float outside an integer's range has no defined result."""
        new, old = np.dtype(dtype), self.dtype
        if new == old:
            return self
        if new == BOOL:
            return self != 0
        if self.known is not None and old.kind != "f":
            return self.code.constant(self.known, new)
        wider = new.itemsize > old.itemsize or old == BOOL
        if old.kind == "f":
            to_integer = "fptosi" if new.kind == "i" else "fptoui"
            to_float = "fpext" if wider else "fptrunc"
            return self._cast(to_float if new.kind == "f" else to_integer, new)
        if new.kind == "f":
            return self._cast("sitofp" if old.kind == "i" else "uitofp", new)
        if wider:
            return self._cast("sext" if old.kind == "i" else "zext", new)
        return self._cast("trunc" if new.itemsize < old.itemsize else "bitcast", new)

    def _cast(self, operation: str, dtype: np.dtype) -> "Scalar":
        text = f"{operation} {self} to {type_of(dtype, self.varying)}"
        return self.code.pure(text, dtype, self.varying)

    def _made(self, instruction: str) -> "Scalar":
        return self.code.pure(instruction, self.dtype, self.varying)


# Python's numbers are known while the code is written.
Operand = Scalar | float
Place = Scalar | int
Index = tuple[Place, ...]
Choice = TypeVar("Choice", bound="float | Complex")


@overload
def where(condition: Scalar, chosen: Operand, other: Operand) -> Scalar: ...
@overload
def where(
    condition: Scalar | bool, chosen: Scalar | Choice, other: Scalar | Choice
) -> Scalar | Choice: ...
def where(condition: Scalar | bool, chosen: Any, other: Any) -> "Entry | float":
    """Each of the three may be a Python number. Two such choices are integers or doubles."""
    if not isinstance(condition, Scalar):
        return chosen if condition else other
    if condition.known is not None and isinstance(chosen, Scalar) and isinstance(other, Scalar):
        first, second = condition.code.alike([chosen, other], chosen.dtype)
        return first if condition.known else second
    if isinstance(chosen, Complex):
        pairs = zip(chosen.parts, other.parts, strict=True)
        return Complex(*(where(condition, *pair) for pair in pairs))
    dtype = next((x.dtype for x in (chosen, other) if isinstance(x, Scalar)), None)
    dtype = np.dtype(type(chosen)) if dtype is None else dtype
    first, second = condition.code.alike([chosen, other], dtype, condition.varying)
    return condition.code.pure(f"select {condition}, {first}, {second}", dtype, first.varying)


def clip(index: Place, low: int, high: int) -> Place:
    index = where(index < low, low, index)
    return where(index > high, high, index)


def plain(index: Place) -> Place:
    """A Python number in place of a Scalar that is known."""
    return int(index.known) if isinstance(index, Scalar) and index.known is not None else index


class Complex:
    """A pair of Scalars."""

    def __init__(self, real: Scalar, imag: Scalar) -> None:
        self.parts = self.real, self.imag = real, imag

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "Complex") -> "Complex":
        (a, b), (c, d) = self.parts, other.parts
        return Complex(a * c - b * d, a * d + b * c)


Entry = Scalar | Complex


class Arithmetic(Text):
    """A text whose results are Scalars."""

    def pure(self, instruction: str, dtype: np.dtype, varying: bool) -> Scalar:
        return Scalar(self, self.once(instruction), dtype, varying)

    def constant(self, value: complex, dtype: np.dtype) -> Any:
        """A `Scalar`, or a `Complex` if the `dtype` is."""
        if dtype.kind == "c":
            part = np.finfo(dtype).dtype
            return Complex(self.constant(value.real, part), self.constant(value.imag, part))
        if dtype.kind == "f":
            known = float(dtype.type(value))
            text = "0x" + struct.pack(">d", known).hex()
        else:
            # Whole numbers wrap around.
            known = np.uint64(int(value.real) % 2**64).astype(dtype).item()
            text = str(known).lower()
        scalar = Scalar(self, text, dtype, False)
        scalar.known = known
        return scalar

    def alike(
        self, values: Sequence[Operand], dtype: np.dtype, varying: bool = False
    ) -> list[Scalar]:
        """As Scalars, of which all vary or none does."""
        found = [x if isinstance(x, Scalar) else self.constant(x, dtype) for x in values]
        return [x.spread() for x in found] if varying or any(x.varying for x in found) else found


class Variable:
    """A Scalar that changes in a loop or a branch."""

    def __init__(
        self, code: Arithmetic, value: Operand, dtype: np.dtype, varying: bool = True
    ) -> None:
        self.code, self.dtype, self.varying, self.place = code, dtype, varying, f"%{code.name()}"
        code.entry.append(f"{self.place} = alloca {type_of(dtype, varying)}")
        self.value = value

    @property
    def value(self) -> Scalar:
        text = self.code.write(f"load {type_of(self.dtype, self.varying)}, ptr {self.place}")
        return Scalar(self.code, text, self.dtype, self.varying)

    @value.setter
    def value(self, value: Operand) -> None:
        (value,) = self.code.alike([value], self.dtype, self.varying)
        self.code.lines.append(f"store {value}, ptr {self.place}")
