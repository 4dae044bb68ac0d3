"""`Loops`: a rule is written once, and gives straight code if it is small and loops otherwise."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jid.runtime.vector.arrays import Buffer, Kind, Lazy, Registers, Rule, Subscript, flat
from jid.runtime.vector.code import Code
from jid.runtime.vector.scalars import Index, Operand, Place, Scalar, Variable

# A job of up to this many multiplications, or the like, is written out.
_WRITTEN_OUT = 256


class _Entries(Registers):
    """Registers that can be written, while all indices are known."""

    def __init__(self, code: Code, kind: Kind) -> None:
        self.written: list[Any] = [None] * kind.size
        super().__init__(code, kind, self.written)

    def __setitem__(self, index: Subscript, value: Operand) -> None:
        place = flat(index, self.shape)
        assert not isinstance(place, Scalar)
        (self.written[place],) = self.code.alike([value], self.kind.dtype)


class _Latest:
    """In straight code, a `Variable` is only a name for its latest value."""

    def __init__(self, value: Scalar) -> None:
        self.value = value


Writable = Buffer | _Entries


class Loops:
    """The loops, variables and arrays of a job of about so many `operations`."""

    def __init__(self, code: Code, operations: int) -> None:
        self.code, self.written_out = code, operations <= _WRITTEN_OUT

    def range(self, start: Place, stop: Place, step: int = 1) -> Iterable[Place]:
        if not self.written_out:
            return self.code.range(start, stop, step)
        assert not isinstance(start, Scalar) and not isinstance(stop, Scalar)
        return range(start, stop, step)

    def indices(self, shape: Sequence[int], unroll: bool = False) -> Iterable[Index]:
        return np.ndindex(*shape) if self.written_out else self.code.indices(shape, unroll)

    def variable(self, value: Operand, kind: Kind) -> Variable | _Latest:
        """It can hold an entry of this `kind`."""
        if self.written_out:
            return _Latest(*self.code.alike([value], kind.dtype))
        return Variable(self.code, value, kind.dtype, kind.varying)

    def array(self, kind: Kind) -> Writable:
        return (_Entries if self.written_out else Buffer)(self.code, kind)

    def copy(self, source: Lazy, kind: Kind) -> Writable:
        result = self.array(kind)
        for index in self.indices(kind.shape, unroll=True):
            result[index] = source[index].astype(kind.dtype)
        return result

    @contextlib.contextmanager
    def when(self, condition: Scalar, changed: Sequence[Writable]) -> Iterator[None]:
        """Lines that run if the condition holds in any lane, and write to the `changed` arrays."""
        held = [
            (array.written, place, Variable(self.code, entry, entry.dtype, array.kind.varying))
            for array in changed
            if isinstance(array, _Entries)
            for place, entry in enumerate(array.written)
        ]
        with self.code.when(condition):
            yield
            for entries, place, variable in held:
                variable.value = entries[place]
        for entries, place, variable in held:
            entries[place] = variable.value

    def finished(self, array: Writable) -> Lazy:
        """The same, to be read at any index."""
        if isinstance(array, _Entries):
            return Registers(self.code, array.kind, array.written)
        return array


def converted(x: Lazy, dtype: np.dtype) -> Lazy:
    if x.kind.dtype == dtype:
        return x
    return Lazy(x.code, x.kind._replace(dtype=dtype), lambda *i: x[i].astype(dtype), x.cost + 1)


def batched(rank: int) -> Callable[[Rule], Rule]:
    """Extend a rule for operands of this `rank` to any leading axes."""

    def decorate(rule: Rule) -> Rule:
        @functools.wraps(rule)
        def each(
            code: Code, outs: Kind | list[Kind], *operands: Lazy, **params: object
        ) -> Lazy | Sequence[Lazy]:
            batch, several = operands[0].shape[:-rank], not isinstance(outs, Kind)
            if not batch:
                return rule(code, outs, *operands, **params)
            kinds = [outs] if isinstance(outs, Kind) else outs
            inner = [kind._replace(shape=kind.shape[len(batch) :]) for kind in kinds]
            results = [Buffer(code, kind) for kind in kinds]
            for place in code.indices(batch, unroll=False):
                members = (_member(x, place) for x in operands)
                found = rule(code, inner if several else inner[0], *members, **params)
                for result, array in zip(results, found if several else [found], strict=True):
                    _put(array, result, place)
            return results if several else results[0]

        return each

    return decorate


def _member(x: Lazy, place: Index) -> Lazy:
    return x.moved(x.shape[len(place) :], lambda *index: (*place, *index))


def _put(array: Lazy, batch: Buffer, place: Index) -> None:
    for index in Loops(array.code, array.kind.size).indices(array.shape):
        batch[(*place, *index)] = array[index]
