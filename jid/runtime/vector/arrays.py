"""A trial's arrays: `Lazy` rules for their entries, entries in `Registers`, or a `Buffer`."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jid.runtime.vector.code import UNROLLED, Code
from jid.runtime.vector.scalars import (
    BOOL,
    INT,
    LANES,
    Complex,
    Entry,
    Index,
    Operand,
    Place,
    Scalar,
    plain,
    type_of,
)
from jid.runtime.vector.text import Lines

ALIGNMENT = 64
_BYTE = np.dtype(np.uint8)
# A vector's index may be its one place.
Subscript = Sequence[Place] | Place


class Kind(NamedTuple):
    """An array's type, and whether it differs between trials."""

    shape: tuple[int, ...]
    dtype: np.dtype
    varying: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Lazy:
    """`array[index]` writes the code for one entry, which takes about `cost` operations.

    The entry is a `Scalar`, or a `Complex` if the array's dtype is.
    """

    def __init__(self, code: Code, kind: Kind, entry: Callable[..., Entry], cost: int = 0) -> None:
        self.code, self.kind, self.entry, self.cost = code, kind, entry, cost

    def __getitem__(self, index: Subscript) -> Any:
        return self.entry(*index) if isinstance(index, Sequence) else self.entry(index)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kind.shape

    def moved(self, shape: Sequence[int], source: Callable[..., Sequence[Place]]) -> "Lazy":
        """An array of this `shape`, whose entries are those at `source(*index)`."""
        array = self.cheap() if math.prod(shape) > self.kind.size else self
        kind = self.kind._replace(shape=tuple(shape))
        return Lazy(self.code, kind, lambda *index: array[source(*index)], array.cost)

    def cheap(self) -> "Lazy":
        """The same, fit to be read many times."""
        return self.stored() if self.cost else self

    def stored(self) -> "Lazy":
        """A copy, which later writes to other arrays leave as it is."""
        small = self.kind.size <= UNROLLED
        return self.in_registers() if small else Buffer(self.code, self.kind).filled(self)

    def in_registers(self) -> "Registers":
        return Registers(self.code, self.kind, [self[i] for i in np.ndindex(*self.shape)])


# An operation on whole arrays. It takes the code, the kind of its result, and its operands. If it
# has several results, it takes a list of their kinds under the name `outs`, and returns a list.
Rule = Callable[..., Any]


class Unset(Lazy):
    """An array whose entries may be anything, so that it need not be copied."""


class Patched(Lazy):
    """`under`, with `over` in its place from `corner` on. A loop writes only that part."""

    def __init__(self, whole: Lazy, under: Lazy, over: Lazy, corner: Sequence[Place]) -> None:
        super().__init__(whole.code, whole.kind, whole.entry, whole.cost)
        self.under, self.over, self.corner = under, over, corner


class Registers(Lazy):
    """A small array. It goes to memory only if an index is not known until the code runs."""

    def __init__(self, code: Code, kind: Kind, entries: Sequence[Entry]) -> None:
        self.code, self.kind, self.cost, self.entries = code, kind, 0, entries
        self._spill: Lines = []
        self._buffer: Buffer | None = None
        code.lines.append(self._spill)

    def __getitem__(self, index: Subscript) -> Any:
        place = flat(index, self.shape)
        if isinstance(place, int):
            return self.entries[place]
        if self._buffer is None:
            with self.code.elsewhere(self._spill):
                self._buffer = Buffer(self.code, self.kind, on_stack=True)
                for position, entry in zip(np.ndindex(*self.shape), self.entries, strict=True):
                    self._buffer[position] = entry
        return self._buffer[index]

    def stored(self) -> Lazy:
        return self


class Buffer(Lazy):
    """An array in memory, in C's order, with the lanes of each entry side by side.

    Its part of the workspace is free again once nothing refers to it. An argument or a result has
    a `pointer` of its own and, if it varies, holds all of one trial before the next: `trials` then
    says which one each lane has.
    """

    def __init__(
        self,
        code: Code,
        kind: Kind,
        pointer: str | None = None,
        trials: Scalar | None = None,
        on_stack: bool = False,
    ) -> None:
        self.code, self.kind, self.trials = code, kind, trials
        self.cost = 0 if trials is None else 4
        # The two parts of a complex number are neighbours.
        self._parts = 2 if kind.dtype.kind == "c" else 1
        self._held = _BYTE if kind.dtype == BOOL else np.zeros((), kind.dtype).real.dtype
        self.pointer = pointer or f"%{code.name()}"
        if pointer:
            return
        if on_stack or kind.size <= UNROLLED:
            entries = f"[{kind.size * self._parts} x {type_of(self._held, kind.varying)}]"
            code.entry.append(f"{self.pointer} = alloca {entries}, align {ALIGNMENT}")
            return
        size = kind.size * kind.dtype.itemsize * (LANES if kind.varying else 1)
        offset = code.reserve(size + -size % ALIGNMENT)
        weakref.finalize(self, code.release, offset)
        code.entry.append(f"{self.pointer} = getelementptr i8, ptr %workspace, i64 {offset}")

    def __getitem__(self, index: Subscript) -> Any:
        return self.at(flat(index, self.shape))

    def __setitem__(self, index: Subscript, value: Entry | float) -> None:
        place = flat(index, self.shape) * self._parts
        parts = value.parts if isinstance(value, Complex) else [value]
        for offset, part in zip(range(self._parts), parts, strict=True):
            self._store(place + offset, part)

    def at(self, place: Place) -> Entry:
        if self.code.reads is not None:
            self.code.reads.append((self, str(place)))
        if self._parts == 2:
            return Complex(self._load(2 * place), self._load(2 * place + 1))
        return self._load(place).astype(self.kind.dtype)

    def filled(self, source: Lazy) -> "Buffer":
        for index in self.code.indices(source.shape):
            self[index] = source[index]
        return self

    def can_take(self, source: Lazy, changing: Sequence[Lazy | None]) -> bool:
        """Whether an entry of `source` reads no `changing` entry but the one that it replaces."""
        code, reads = self.code, list[tuple[object, str]]()
        index = [Scalar(code, f"%{code.name()}", INT, False) for _ in source.shape]
        with code.elsewhere([]):
            code.reads = reads
            source[index]
            code.reads = None
            replaced = self, str(flat(index, self.shape))
        return all(read == replaced or read[0] not in changing for read in reads)

    def _load(self, place: Place) -> Scalar:
        address, scattered = self._address(place)
        varying = scattered or self.kind.varying
        kind, size = type_of(self._held, varying), self._held.itemsize
        if not scattered:
            text = self.code.write(f"load {kind}, {address}, align {size}")
        else:
            name = self._masked("gather", kind, f"{_POINTERS}, i32, {_MASK}, {kind}")
            text = self.code.write(f"call {name}({address}, i32 {size}, {_ALL}, {kind} poison)")
        return Scalar(self.code, text, self._held, varying)

    def _store(self, place: Place, value: Operand) -> None:
        address, scattered = self._address(place)
        (value,) = self.code.alike([value], self._held, self.kind.varying)
        assert value.varying == self.kind.varying
        value, size = value.astype(self._held), self._held.itemsize
        if not scattered:
            self.code.lines.append(f"store {value}, {address}, align {size}")
        else:
            kind = type_of(self._held, True)
            name = self._masked("scatter", "void", f"{kind}, {_POINTERS}, i32, {_MASK}")
            self.code.lines.append(f"call {name}({value}, {address}, i32 {size}, {_ALL})")

    def _address(self, place: Place) -> tuple[str, bool]:
        """The pointer to an entry, and whether each lane needs one of its own."""
        (place,) = self.code.alike([place], INT)
        if self.trials is not None:
            place = self.trials * (self.kind.size * self._parts) + place
        elif place.varying and self.kind.varying:
            place = place * LANES + lane_numbers(self.code)
        entry = type_of(self._held, self.kind.varying and not place.varying)
        name = self.code.once(f"getelementptr {entry}, ptr {self.pointer}, {place}")
        return f"{_POINTERS if place.varying else 'ptr'} {name}", place.varying

    def _masked(self, action: str, result: str, arguments: str) -> str:
        entry = f"{'f' if self._held.kind == 'f' else 'i'}{8 * self._held.itemsize}"
        name = f"{result} @llvm.masked.{action}.v{LANES}{entry}.v{LANES}p0"
        self.code.declarations[f"declare {name}({arguments})"] = None
        return name


_POINTERS, _MASK = f"<{LANES} x ptr>", f"<{LANES} x i1>"
_ALL = f"{_MASK} splat (i1 true)"


def lane_numbers(code: Code) -> Scalar:
    return Scalar(code, f"<{', '.join(f'i64 {lane}' for lane in range(LANES))}>", INT, True)


def flat(index: Subscript, shape: Sequence[int]) -> Place:
    place: Place = 0
    for along, size in zip(index if isinstance(index, Sequence) else [index], shape, strict=True):
        place = place if size == 1 else place * size + plain(along)
    return place


def placed(*parts: tuple[Sequence[int], Sequence[Place]]) -> Index:
    """An index from pairs of some axes and the places along them."""
    places = {axis: place for axes, index in parts for axis, place in zip(axes, index, strict=True)}
    return tuple(places[axis] for axis in range(len(places)))


def others(axes: Sequence[int], count: int) -> list[int]:
    return [axis for axis in range(count) if axis not in axes]
