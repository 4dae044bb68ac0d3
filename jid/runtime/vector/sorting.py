"""Sorting, by comparisons that are the same in every lane."""

from collections.abc import Callable
from typing import Any

from jid.runtime.vector.arrays import Kind, Lazy, others, placed
from jid.runtime.vector.code import INT, Code, Untranslatable, where
from jid.runtime.vector.elementary import precedes
from jid.runtime.vector.loops import Loops, Writable


def merge_sort(
    loops: Loops, length: int, rows: Callable[[Any], list[tuple[Writable, Any]]], keys: int = 1
) -> None:
    """Stable, rising, with NaN last. `rows(k)` lists what moves together, with the `keys` first.

    This is Batcher's merge exchange.
    """
    origins = loops.array(Kind((length,), INT, rows(0)[0][0].kind.varying))
    for place in loops.range(0, length):
        origins[place] = place

    def exchange(one: Any, other: Any) -> None:
        early, late = ([*rows(k), (origins, k)] for k in (one, other))
        first, second = ([array[k] for array, k in row] for row in (early, late))
        swap = second[-1] < first[-1]
        for key in reversed(range(keys)):
            swap = precedes(second[key], first[key]) | (~precedes(first[key], second[key]) & swap)
        for (array, i), (_, j), a, b in zip(early, late, first, second, strict=True):
            array[i], array[j] = where(swap, b, a), where(swap, a, b)

    levels = (length - 1).bit_length()
    unit = 1 if loops.written_out else loops.code.constant(1, INT)
    for level in loops.range(0, levels):
        bit = unit << (levels - 1 - level)
        for turn in loops.range(0, level + 1):
            distance = where(turn == 0, bit, (unit << (levels - turn)) - bit)
            for place in loops.range(0, length - distance):
                paired = (place & bit) == where(turn == 0, 0 * bit, bit)
                if not loops.written_out:
                    with loops.code.when(paired):
                        exchange(place, place + distance)
                elif paired:
                    exchange(place, place + distance)


def sort(
    code: Code, outs: list[Kind], *xs: Lazy, dimension: int, is_stable: bool, num_keys: int
) -> list[Lazy]:
    """It is always stable."""
    if any(x.kind.dtype.kind == "c" for x in xs):
        raise Untranslatable("a sort of complex numbers")
    shape, varying = xs[0].shape, any(x.kind.varying for x in xs)
    loops, kept = (
        Loops(code, 4 * xs[0].kind.size * shape[dimension]),
        others([dimension], len(shape)),
    )
    results = [loops.copy(x, x.kind._replace(varying=varying)) for x in xs]
    for index in loops.indices([shape[axis] for axis in kept]):

        def rows(step: Any, index: Any = index) -> list[tuple[Writable, Any]]:
            return [(result, placed((kept, index), ([dimension], [step]))) for result in results]

        merge_sort(loops, shape[dimension], rows, num_keys)
    return list(map(loops.finished, results))
