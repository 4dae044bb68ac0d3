"""The product of two real arrays, in tiles that suit the processor's registers and its cache."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jid.runtime.vector.arrays import Buffer, Kind, Lazy, flat, others, placed
from jid.runtime.vector.loops import Loops
from jid.runtime.vector.scalars import LANES, Index, Place, Scalar, where

# A product with fewer multiplications than this is not worth the code for a tile.
_SMALL_PRODUCT = 2_500
_LONGEST_SIDE = 12
# The bytes that any processor's nearest cache holds with room to spare.
_CACHE = 24 << 10
# A tile's sums go through memory after each stretch, so a stretch has at least this many terms.
# Shared numbers are so small that they may as well come from the next cache.
_LEAST_STRETCH, _LEAST_SHARED_STRETCH = 16, 128


def nothing(terms: int) -> float:
    """What a sum of so many `terms` starts from. As in XLA, a lone −0 keeps its sign."""
    return -0.0 if terms == 1 else 0.0


@functools.cache
def registers() -> tuple[int, int]:
    """How many registers the processor has for doubles, and how many of them a vector takes."""
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    if features.get("avx512f"):
        return 32, max(LANES // 8, 1)
    return (16, LANES // 4) if features.get("avx") else (32, LANES // 2)


def overlapping(loops: Loops, length: int, size: int) -> Iterator[list[Place]]:
    """The places in each tile of this `size`. The last one moves back to end at `length`."""
    for start in loops.range(0, length, size):
        if length % size:
            start = where(start > length - size, length - size, start)
        yield [start + k for k in range(size)]


class _Side(NamedTuple):
    """An operand, with its axes by their part in the product, and the `size` of its tiles."""

    array: Lazy
    batches: Sequence[int]
    summed: Sequence[int]
    size: int = 1

    @property
    def free(self) -> list[int]:
        return others([*self.summed, *self.batches], len(self.array.shape))

    @property
    def shape(self) -> list[int]:
        return [self.array.shape[axis] for axis in self.free]

    @property
    def room(self) -> list[int]:
        """The shape that whole tiles cover."""
        return [*self.shape[:-1], *(length + -length % self.size for length in self.shape[-1:])]

    @property
    def entry_bytes(self) -> int:
        return self.array.kind.dtype.itemsize * (LANES if self.array.kind.varying else 1)

    def tiles(self, loops: Loops) -> Iterator[list[Index]]:
        *outer, length = self.shape or [1]
        for index in loops.indices(outer):
            for start in loops.range(0, length, self.size):
                yield [(*index, start + k)[: len(self.shape)] for k in range(self.size)]

    def reader(self, batch: Index, tile: list[Index]) -> Callable[[Index], list[Scalar]]:
        """From a step of the sum to the tile's entries. Past the end, the last one is repeated."""
        if self.room != self.shape:
            last, whole = self.shape[-1] - 1, self.shape[-1] % self.size
            tile = tile[:whole] + [(*i, where(k < last, k, last)) for *i, k in tile[whole:]]
        return lambda step: [
            self.array[placed((self.batches, batch), (self.free, index), (self.summed, step))]
            for index in tile
        ]


def tiled_product(
    out: Kind,
    left: Lazy,
    right: Lazy,
    summed: Sequence[Sequence[int]],
    batches: Sequence[Sequence[int]],
) -> Lazy:
    """One tile of the larger operand stays, while all tiles of the other pass by it.

    A long sum is taken in stretches, over which the passing operand stays in the cache.
    """
    inner, sides = [left.shape[k] for k in summed[0]], [*map(_Side, (left, right), batches, summed)]
    sizes = [(side.array.kind.varying, math.prod(side.shape)) for side in sides]
    swapped, terms = sizes[0] < sizes[1], math.prod(inner)
    staying, passing = sides[::-1] if swapped else sides
    loops, small = Loops(left.code, out.size * max(terms, 1)), out.size * terms < _SMALL_PRODUCT
    if not small:
        staying, passing = _with_tiles(staying, passing)
    stretch = terms if small else _stretch(inner, staying, passing)
    # Each entry that takes work is worked out once: if it stays, when its tile's turn comes.
    passing = passing._replace(array=passing.array.cheap())
    if small:
        staying = staying._replace(array=staying.array.cheap())
    packing = staying.array.cost > 0 and math.prod(passing.shape) > passing.size
    batch_shape = out.shape[: len(batches[0])]
    rooms = passing.room + staying.room if swapped else staying.room + passing.room
    result = loops.array(out._replace(shape=(*batch_shape, *rooms)))

    def add(batch: Index, steps: Callable[[], Iterator[tuple[Place, Index]]]) -> None:
        """`steps()` gives each term's count within this stretch, and its index."""
        for rows in staying.tiles(loops):
            in_rows = staying.reader(batch, rows)
            if packing:
                packed = Buffer(left.code, staying.array.kind._replace(shape=(stretch, len(rows))))
                for count, step in steps():
                    for k, entry in enumerate(in_rows(step)):
                        packed[count, k] = entry
            for columns in passing.tiles(loops):
                in_columns, pairs = passing.reader(batch, columns), itertools.product(rows, columns)
                places = [(*batch, *(j + i if swapped else i + j)) for i, j in pairs]
                starts = (result[place] if stretch < terms else nothing(terms) for place in places)
                totals = [loops.variable(start, out) for start in starts]
                for count, step in steps():
                    first = (
                        [packed[count, k] for k in range(len(rows))] if packing else in_rows(step)
                    )
                    factors = itertools.product(first, in_columns(step))
                    for total, (a, b) in zip(totals, factors, strict=True):
                        total.value += a * b
                for place, total in zip(places, totals, strict=True):
                    result[place] = total.value

    def all_steps() -> Iterator[tuple[Place, Index]]:
        return ((flat(step, inner), step) for step in loops.indices(inner, unroll=small))

    def some_steps(outer: Index, start: Place) -> Iterator[tuple[Place, Index]]:
        count = where(start + stretch > inner[-1], inner[-1] - start, stretch)
        return ((k, (*outer, start + k)) for k in loops.range(0, count))

    if stretch < terms:
        for index in loops.indices(result.shape):
            result[index] = 0
    for batch in loops.indices(batch_shape):
        if stretch == terms:
            add(batch, all_steps)
            continue
        for outer in loops.indices(inner[:-1]):
            for start in loops.range(0, inner[-1], stretch):
                add(batch, functools.partial(some_steps, outer, start))
    whole = loops.finished(result)
    return whole if whole.shape == out.shape else whole.moved(out.shape, lambda *index: index)


def _with_tiles(staying: _Side, passing: _Side) -> tuple[_Side, _Side]:
    """Those that fit the registers and take the fewest cycles."""
    count, per_vector = registers()
    rows, columns = (side.shape[-1] if side.shape else 1 for side in (staying, passing))
    first, second = (per_vector if side.array.kind.varying else 1 for side in (staying, passing))

    def fits(tile: Sequence[int]) -> bool:
        """Beside the sums, it holds one side's entries, one of the other's, and a spare."""
        a, b = tile
        return a * b * first + (first if a == 1 else b * second) + 2 <= count

    def cycles(tile: Sequence[int]) -> float:
        """In halves: two products or loads go in a cycle, and a sum takes four."""
        a, b = tile
        loads = a * first + b * second
        return -(-rows // a) * -(-columns // b) * (max(a * b * first, loads, 8) + loads / 2 + 1)

    sizes = (range(1, min(length, _LONGEST_SIDE) + 1) for length in (rows, columns))
    height, width = min(filter(fits, itertools.product(*sizes)), key=cycles)
    return staying._replace(size=height), passing._replace(size=width)


def _stretch(inner: Sequence[int], staying: _Side, passing: _Side) -> int:
    """How many terms are added at a time: all, or an even share of the last axis."""
    step = staying.size * staying.entry_bytes + math.prod(passing.shape) * passing.entry_bytes
    least = _LEAST_STRETCH if passing.array.kind.varying else _LEAST_SHARED_STRETCH
    most = max(_CACHE // step, least)
    return math.prod(inner) if math.prod(inner) <= most else -(-inner[-1] // -(-inner[-1] // most))
