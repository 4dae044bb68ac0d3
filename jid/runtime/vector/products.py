"""Sums of products: of matrices, and convolutions."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.lax import Precision

from jid.runtime.vector import moves
from jid.runtime.vector.arrays import Kind, Lazy, others, placed
from jid.runtime.vector.code import FLOAT, Code, Complex, Untranslatable, where
from jid.runtime.vector.loops import Loops, converted

# A product with fewer multiplications than this is not worth the code for a tile.
_SMALL_PRODUCT = 1_500


def nothing(terms: int) -> float:
    """What a sum of so many `terms` starts from. As in XLA, a lone −0 keeps its sign."""
    return -0.0 if terms == 1 else 0.0


def parts(x: Lazy) -> list[Lazy]:
    """The real and the imaginary part, or a real array alone."""
    if x.kind.dtype.kind != "c":
        return [converted(x, FLOAT)]
    if x.kind.dtype != np.complex128:
        raise Untranslatable(f"numbers of type {x.kind.dtype}")
    code, x = x.code, x.cheap()
    return [
        Lazy(code, x.kind._replace(dtype=FLOAT), lambda *i, k=k: code.alike(x[i].parts, FLOAT)[k])
        for k in (0, 1)
    ]


def dot_general(
    code: Code,
    out: Kind,
    left: Lazy,
    right: Lazy,
    *,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: None = None,
) -> Lazy:
    """Products are taken in the result's type, which meets every `Precision`."""
    wishes = precision if isinstance(precision, tuple) else [precision]
    if not all(wish is None or isinstance(wish, Precision) for wish in wishes):
        raise Untranslatable(f"a product by the algorithm {precision}")
    if not all(np.can_cast(x.kind.dtype, out.dtype) for x in (left, right)):
        raise Untranslatable(f"a product that narrows to {out.dtype}")
    if out.dtype.kind != "c":
        return _product(out, *(converted(x, out.dtype) for x in (left, right)), *dimension_numbers)
    if out.dtype != np.complex128:
        raise Untranslatable(f"numbers of type {out.dtype}")
    pairs = itertools.product(enumerate(parts(left)), enumerate(parts(right)))
    real = out._replace(dtype=FLOAT)
    terms = [(i + j, _product(real, a, b, *dimension_numbers)) for (i, a), (j, b) in pairs]

    def entry(*index: Any) -> Complex:
        powers = [sum((x[index] for k, x in terms if k == power), 0.0) for power in range(3)]
        return Complex(powers[0] - powers[2], powers[1])

    return Lazy(code, out, entry, 2)


def _product(out: Kind, left: Lazy, right: Lazy, summed: Any, batches: Any) -> Lazy:
    """In tiles, whose sums stay in registers. The last tile may overlap the one before it."""
    sides = left.cheap(), right.cheap()
    free = [others([*summed[k], *batches[k]], len(sides[k].shape)) for k in (0, 1)]
    shapes = [[sides[k].shape[axis] for axis in free[k]] for k in (0, 1)]
    inner = [left.shape[axis] for axis in summed[0]]
    lengths = [shape[-1] if shape else 1 for shape in shapes]
    loops = Loops(left.code, out.size * max(math.prod(inner), 1))
    tile, result = _tile(lengths[0], lengths[1], out.size * math.prod(inner)), loops.array(out)

    def tiles(side: int) -> Iterator[list[Any]]:
        """The free indices of one operand in each tile."""
        for outer in loops.indices(shapes[side][:-1]):
            for places in overlapping(loops, lengths[side], tile[side]):
                yield [(*outer, place)[: len(free[side])] for place in places]

    # The operand that varies is the larger in memory, so its tile is the one that stays.
    first, start = int(right.kind.varying and not left.kind.varying), nothing(math.prod(inner))
    for batch in loops.indices(out.shape[: len(batches[0])]):
        for staying in tiles(first):
            for passing in tiles(1 - first):
                rows, columns = (passing, staying) if first else (staying, passing)
                totals = [loops.variable(start, out) for _ in range(math.prod(tile))]
                for step in loops.indices(inner, unroll=math.prod(tile) == 1):
                    entries = [
                        [
                            sides[k][placed((batches[k], batch), (free[k], i), (summed[k], step))]
                            for i in places
                        ]
                        for k, places in enumerate((rows, columns))
                    ]
                    for total, (a, b) in zip(totals, itertools.product(*entries), strict=True):
                        total.value += a * b
                for total, (i, j) in zip(totals, itertools.product(rows, columns), strict=True):
                    result[(*batch, *i, *j)] = total.value
    return loops.finished(result)


def overlapping(loops: Loops, length: int, size: int) -> Iterator[list[Any]]:
    """The places in each tile of this `size`. The last one moves back to end at `length`."""
    for start in loops.range(0, length, size):
        if length % size:
            start = where(start > length - size, length - size, start)
        yield [start + k for k in range(size)]


def _tile(rows: int, columns: int, products: int) -> tuple[int, int]:
    """The tile that takes the fewest cycles: two products or loads each, and four for a sum."""
    if products < _SMALL_PRODUCT:
        return 1, 1
    room = _registers() - 2
    sizes = itertools.product(range(1, min(rows, 10) + 1), range(1, min(columns, 10) + 1))

    def cycles(tile: tuple[int, int]) -> float:
        a, b = tile
        return -(-rows // a) * -(-columns // b) * (max(a * b, a + b, 8) + (a + b) / 2)

    return min((size for size in sizes if math.prod(size) + min(size) <= room), key=cycles)


@functools.cache
def _registers() -> int:
    """How many vectors of doubles the processor's registers hold."""
    from llvmlite import binding  # type: ignore[import-untyped]

    return 32 if binding.get_host_cpu_features().get("avx512f") else 8


def padded(x: Lazy, fill: Any, padding: Sequence[Any], dilation: Sequence[int]) -> Lazy:
    """With `fill` before and after each axis, and so that its entries lie `dilation` apart."""
    config = [(low, high, apart - 1) for (low, high), apart in zip(padding, dilation, strict=True)]
    if not np.any(config):
        return x
    pairs = zip(x.shape, config, strict=True)
    shape = tuple(max(low + n + max(n - 1, 0) * gap + high, 0) for n, (low, high, gap) in pairs)
    code, dtype = x.code, x.kind.dtype
    filler = Lazy(code, Kind((), dtype, False), lambda: code.constant(fill, dtype))
    return moves.pad(code, x.kind._replace(shape=shape), x, filler, padding_config=config)


def conv_general_dilated(
    code: Code,
    out: Kind,
    signal: Lazy,
    taps: Lazy,
    *,
    window_strides: Sequence[int],
    padding: Sequence[Any],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: None = None,
) -> Lazy:
    """For each group, the product of the taps with every window of the signal."""
    if batch_group_count != 1:
        raise Untranslatable("a convolution in groups of its batch")
    signal_axes, tap_axes, out_axes = dimension_numbers
    signal = moves.transpose(code, out, signal, permutation=signal_axes)
    signal = padded(signal, 0, [(0, 0), (0, 0), *padding], [1, 1, *lhs_dilation])
    features, channels, *window = (taps.shape[axis] for axis in tap_axes)
    count, _, *places = (out.shape[axis] for axis in out_axes)
    groups, rank, width = feature_group_count, len(window), features // feature_group_count

    def in_signal(group: Any, member: Any, *index: Any) -> list[Any]:
        steps = zip(index[:rank], window_strides, index[rank + 1 :], rhs_dilation, strict=True)
        return [member, group * channels + index[rank], *(i * s + k * d for i, s, k, d in steps)]

    def in_taps(group: Any, feature: Any, *index: Any) -> Sequence[Any]:
        return placed((tap_axes, [group * width + feature, *index]))

    def in_product(*index: Any) -> list[Any]:
        member, feature, *place = (index[axis] for axis in out_axes)
        group, feature = (feature // width, feature % width) if groups > 1 else (0, feature)
        return [group, member, *place, feature]

    summed = range(2 + rank, 3 + 2 * rank), range(2, 3 + rank)
    product = dot_general(
        code,
        out._replace(shape=(groups, count, *places, width)),
        signal.moved((groups, count, *places, channels, *window), in_signal),
        taps.moved((groups, width, channels, *window), in_taps),
        dimension_numbers=(summed, ([0], [0])),
        precision=precision,
    )
    return product.moved(out.shape, in_product)


RULES: dict[str, Callable[..., Any]] = {
    rule.__name__: rule for rule in (dot_general, conv_general_dilated)
}
