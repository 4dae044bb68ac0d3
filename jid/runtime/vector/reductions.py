"""Operations that combine entries: sums, extremes, sorting and matrix products."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jid.runtime.vector.arrays import Buffer, Kind, Lazy, others, placed
from jid.runtime.vector.code import INT, Code, Scalar, Untranslatable, Variable, where
from jid.runtime.vector.elementary import maximum, minimum, precedes

_LONG_FOLD, _WAYS = 32, 4
# A product with fewer multiplications than this is not worth the code for a tile.
_SMALL_PRODUCT = 1_500


def _extreme(dtype: np.dtype, sign: int) -> Any:
    if dtype.kind in "fb":
        return sign * math.inf if dtype.kind == "f" else sign > 0
    return np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min


_FOLDS: dict[str, tuple[Callable[..., Any], Callable[[np.dtype], Any]]] = {
    "sum": (operator.add, lambda _: 0),
    "prod": (operator.mul, lambda _: 1),
    "max": (maximum, lambda dtype: _extreme(dtype, -1)),
    "min": (minimum, lambda dtype: _extreme(dtype, 1)),
    "and": (operator.and_, lambda dtype: ~dtype.type(0)),
    "or": (operator.or_, lambda _: 0),
}


def _reduce(name: str, code: Code, out: Kind, x: Lazy, *, axes: Sequence[int], **_: Any) -> Lazy:
    (combine, neutral), kept = _FOLDS[name], others(axes, len(x.shape))
    if x.kind.size == out.size:
        return x.moved(out.shape, lambda *index: placed((kept, index), (axes, [0] * len(axes))))
    result, axes = Buffer(code, out), sorted(axes, key=x.shape.__getitem__, reverse=True)
    length, *rest = (x.shape[axis] for axis in axes)
    # Each step of a fold waits for the last, so a long one runs as several that overlap.
    ways = _WAYS if length >= _LONG_FOLD and x.kind.size >= _SMALL_PRODUCT else 1
    whole = length - length % ways
    for index in code.indices(out.shape, unroll=False):
        totals = [Variable(code, neutral(out.dtype), out.dtype, out.varying) for _ in range(ways)]
        for first, turns, own in ((0, whole // ways, totals), (whole, length - whole, totals[:1])):
            for turn, *inner in code.indices([turns, *rest], unroll=ways == 1):
                for k, total in enumerate(own):
                    place = placed((kept, index), (axes, [first + turn * len(own) + k, *inner]))
                    total.value = combine(total.value, x[place])
        result[index] = functools.reduce(combine, (total.value for total in totals))
    return result


def reduce_window_sum(code: Code, out: Kind, x: Lazy, **params: Any) -> Lazy:
    steps = (*params["window_strides"], *params["base_dilation"], *params["window_dilation"])
    if np.any(params["padding"]) or set(steps) != {1}:
        raise Untranslatable("a window with padding or strides")
    window, rank = params["window_dimensions"], len(out.shape)
    views = x.moved((*out.shape, *window), lambda *i: [*map(operator.add, i[:rank], i[rank:])])
    return _reduce("sum", code, out, views, axes=range(rank, 2 * rank))


def _accumulate(name: str, code: Code, out: Kind, x: Lazy, *, axis: int, reverse: bool) -> Lazy:
    (combine, neutral), kept = _FOLDS[name], others([axis], len(x.shape))
    result, length = Buffer(code, out), x.shape[axis]
    for index in code.indices([x.shape[own] for own in kept], unroll=False):
        total = Variable(code, neutral(out.dtype), out.dtype, out.varying)
        for step in code.range(0, length):
            place = placed((kept, index), ([axis], [length - 1 - step if reverse else step]))
            result[place] = total.value = combine(total.value, x[place])
    return result


def _position(sign: int, code: Code, out: Kind, x: Lazy, *, axes: Sequence[int], **_: Any) -> Lazy:
    result, kept = Buffer(code, out), others(axes, len(x.shape))
    for index in code.indices(out.shape, unroll=False):
        best = Variable(code, _extreme(x.kind.dtype, -sign), x.kind.dtype, out.varying)
        found = Variable(code, 0, INT, out.varying)
        for step in code.range(0, x.shape[axes[0]]):
            entry, before = x[placed((kept, index), (axes, [step]))], best.value
            better = entry > before if sign > 0 else entry < before
            better |= (entry != entry) & (before == before)
            best.value, found.value = where(better, entry, before), where(better, step, found.value)
        result[index] = found.value.astype(out.dtype)
    return result


def merge_sort(code: Code, length: int, rows: Callable[[Any], list[tuple[Buffer, Any]]]) -> None:
    """Stable, rising, with NaN last. `rows(k)` lists what moves together; the first is the key.

    This is Batcher's merge exchange, whose comparisons are the same in every lane.
    """
    origins = Buffer(code, Kind((length,), INT, rows(0)[0][0].kind.varying))
    for place in code.range(0, length):
        origins[place] = place
    levels, one = (length - 1).bit_length(), code.constant(1, INT)
    for level in code.range(0, levels):
        bit = one << (levels - 1 - level)
        for turn in code.range(0, level + 1):
            distance = where(turn == 0, bit, (one << (levels - turn)) - bit)
            for place in code.range(0, length - distance):
                with code.when((place & bit) == where(turn == 0, 0 * bit, bit)):
                    early, late = ([*rows(k), (origins, k)] for k in (place, place + distance))
                    first, second = ([array[k] for array, k in own] for own in (early, late))
                    ahead, behind = precedes(second[0], first[0]), precedes(first[0], second[0])
                    swap = ahead | (~behind & (second[-1] < first[-1]))
                    for (array, i), (_, j), a, b in zip(early, late, first, second, strict=True):
                        array[i], array[j] = where(swap, b, a), where(swap, a, b)


def sort(code: Code, outs: list[Kind], *xs: Lazy, dimension: int, **params: Any) -> list[Lazy]:
    shape = xs[0].shape
    if params["num_keys"] > 1:
        raise Untranslatable("a sort by several keys")
    varying = any(x.kind.varying for x in xs)
    results = [Buffer(code, x.kind._replace(varying=varying)).filled(x) for x in xs]
    kept = others([dimension], len(shape))
    for index in code.indices([shape[axis] for axis in kept], unroll=False):

        def rows(step: Any, index: Any = index) -> list[tuple[Buffer, Any]]:
            return [(own, placed((kept, index), ([dimension], [step]))) for own in results]

        merge_sort(code, shape[dimension], rows)
    return list(results)


def dot_general(code: Code, out: Kind, left: Lazy, right: Lazy, **params: Any) -> Lazy:
    """In tiles, whose sums stay in registers. The last tile may overlap the one before it."""
    summed, batches = params["dimension_numbers"]
    if {left.kind.dtype, right.kind.dtype} != {out.dtype} or out.dtype.kind == "c":
        raise Untranslatable("a product of mixed or complex numbers")
    sides, result = (left.cheap(), right.cheap()), Buffer(code, out)
    free = [others([*summed[k], *batches[k]], len(sides[k].shape)) for k in (0, 1)]
    shapes = [[sides[k].shape[axis] for axis in free[k]] for k in (0, 1)]
    inner = [left.shape[axis] for axis in summed[0]]
    lengths = [shape[-1] if shape else 1 for shape in shapes]
    tile = _tile(lengths[0], lengths[1], out.size * math.prod(inner))

    def tiles(side: int) -> Any:
        """The free indices of one operand in each tile."""
        size, length = tile[side], lengths[side]
        for outer in code.indices(shapes[side][:-1], unroll=False):
            for start in code.range(0, length, size):
                start = (
                    where(start > length - size, length - size, start) if length % size else start
                )
                yield [(*outer, start + k)[: len(free[side])] for k in range(size)]

    # The operand that varies is the larger in memory, so its tile is the one that stays.
    first = int(right.kind.varying and not left.kind.varying)
    for batch in code.indices(out.shape[: len(batches[0])], unroll=False):
        for staying in tiles(first):
            for passing in tiles(1 - first):
                rows, columns = (passing, staying) if first else (staying, passing)
                totals = [Variable(code, 0, out.dtype, out.varying) for _ in range(math.prod(tile))]
                for step in code.indices(inner, unroll=math.prod(tile) == 1):
                    entries = [
                        [
                            sides[k][placed((batches[k], batch), (free[k], i), (summed[k], step))]
                            for i in own
                        ]
                        for k, own in enumerate((rows, columns))
                    ]
                    for total, (a, b) in zip(totals, itertools.product(*entries), strict=True):
                        total.value += a * b
                for total, (i, j) in zip(totals, itertools.product(rows, columns), strict=True):
                    result[(*batch, *i, *j)] = total.value
    return result


def _tile(rows: int, columns: int, products: int) -> tuple[int, int]:
    """The tile that takes the fewest cycles: two products or loads each, and four for a sum."""
    if products < _SMALL_PRODUCT:
        return 1, 1
    room = _registers() - 2
    sizes = itertools.product(range(1, min(rows, 10) + 1), range(1, min(columns, 10) + 1))

    def cycles(tile: tuple[int, int]) -> float:
        a, b = tile
        return -(-rows // a) * -(-columns // b) * (max(a * b, a + b, 8) + (a + b) / 2)

    return min((own for own in sizes if math.prod(own) + min(own) <= room), key=cycles)


@functools.cache
def _registers() -> int:
    """How many vectors of doubles the processor's registers hold."""
    from llvmlite import binding  # type: ignore[import-untyped]

    return 32 if binding.get_host_cpu_features().get("avx512f") else 8


def _across(combine: Callable[[Scalar], Scalar], fold: str) -> Callable[..., Lazy]:
    """Equinox's reductions over a whole batch. Here the batch is one vector."""

    def across(code: Code, out: Kind, x: Lazy) -> Lazy:
        own = _reduce(fold, code, out._replace(varying=x.kind.varying), x, axes=range(len(x.shape)))
        return Lazy(code, out, lambda: combine(own[()]), 1)

    return across


RULES: dict[str, Callable[..., Any]] = {
    **{f"reduce_{name}": functools.partial(_reduce, name) for name in _FOLDS},
    **{f"cum{name}": functools.partial(_accumulate, name) for name in _FOLDS},
    "argmax": functools.partial(_position, 1),
    "argmin": functools.partial(_position, -1),
    "sort": sort,
    "reduce_window_sum": reduce_window_sum,
    "dot_general": dot_general,
    "unvmap_any": _across(Scalar.any, "or"),
    "unvmap_all": _across(lambda x: ~(~x).any(), "and"),
    "unvmap_max": _across(lambda x: functools.reduce(maximum, x.lanes()), "max"),
}
