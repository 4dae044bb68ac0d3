"""Sorting, by comparisons that are the same in every lane."""

from collections.abc import Callable

from jid.runtime.vector.arrays import Buffer, Kind, Lazy, Subscript, others, placed
from jid.runtime.vector.code import Code
from jid.runtime.vector.elementary import precedes
from jid.runtime.vector.loops import Loops, Writable
from jid.runtime.vector.scalars import INT, Index, Place, Scalar, Untranslatable, Variable, where


def insertion_sort(length: int, keys: Buffer, *companions: Buffer) -> None:
    """Stable and rising, for keys without NaN. It is little code, and quick if few are astray."""
    code = keys.code
    for last in code.range(1, length):
        place = Variable(code, last, INT, False)
        with code.repeat() as require:
            require((late := place.value) > 0)
            require(swap := keys[late] < keys[late - 1])
            for array in (keys, *companions):
                exchange(swap, array, late - 1, late)
            place.value = late - 1


def exchange(swap: Scalar, array: Writable, one: Subscript, other: Subscript) -> None:
    """Two entries change places in the lanes that `swap`."""
    first, second = array[one], array[other]
    array[one], array[other] = where(swap, second, first), where(swap, first, second)


def _merge_sort(
    loops: Loops, length: int, rows: Callable[[Place], list[tuple[Writable, Subscript]]], keys: int
) -> None:
    """Stable, rising, with NaN last. `rows(k)` lists what moves together, with the `keys` first.

    This is Batcher's merge exchange.
    """
    origins = loops.array(Kind((length,), INT, rows(0)[0][0].kind.varying))
    for place in loops.range(0, length):
        origins[place] = place

    def order(one: Place, other: Place) -> None:
        early, late = ([*rows(k), (origins, k)] for k in (one, other))
        first, second = ([array[k] for array, k in row] for row in (early, late))
        swap = second[-1] < first[-1]
        for key in reversed(range(keys)):
            swap = precedes(second[key], first[key]) | (~precedes(first[key], second[key]) & swap)
        for (array, i), (_, j), a, b in zip(early, late, first, second, strict=True):
            array[i], array[j] = where(swap, b, a), where(swap, a, b)

    levels = (length - 1).bit_length()
    for level in loops.range(0, levels):
        bit = 1 << (levels - 1 - level)
        for turn in loops.range(0, level + 1):
            distance = where(turn == 0, bit, (1 << (levels - turn)) - bit)
            for place in loops.range(0, length - distance):
                paired = (place & bit) == where(turn == 0, 0, bit)
                if isinstance(paired, Scalar):
                    with loops.code.when(paired):
                        order(place, place + distance)
                elif paired:
                    order(place, place + distance)


def sort(
    code: Code, outs: list[Kind], *xs: Lazy, dimension: int, is_stable: bool, num_keys: int
) -> list[Lazy]:
    """It is always stable."""
    if any(x.kind.dtype.kind == "c" for x in xs):
        raise Untranslatable("a sort of complex numbers")
    shape, varying = xs[0].shape, any(x.kind.varying for x in xs)
    loops = Loops(code, 4 * xs[0].kind.size * shape[dimension])
    kept = others([dimension], len(shape))
    results = [loops.copy(x, x.kind._replace(varying=varying)) for x in xs]
    for index in loops.indices([shape[axis] for axis in kept]):

        def rows(step: Place, index: Index = index) -> list[tuple[Writable, Subscript]]:
            return [(result, placed((kept, index), ([dimension], [step]))) for result in results]

        _merge_sort(loops, shape[dimension], rows, num_keys)
    return list(map(loops.finished, results))
