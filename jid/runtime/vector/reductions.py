"""Operations that combine entries: sums, extremes and their places, along axes or in windows."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jid.runtime.vector import products
from jid.runtime.vector.arrays import Kind, Lazy, Rule, others, placed
from jid.runtime.vector.code import Code
from jid.runtime.vector.elementary import maximum, minimum
from jid.runtime.vector.loops import Loops
from jid.runtime.vector.scalars import (
    FLOAT,
    INT,
    Complex,
    Index,
    Place,
    Scalar,
    Untranslatable,
    where,
)
from jid.runtime.vector.sorting import sort
from jid.runtime.vector.tiles import nothing, overlapping

_LONG_FOLD, _WAYS, _WIDEST_TILE = 32, 4, 6
# A fold of fewer entries than this is not worth the code for several ways.
_SMALL_FOLD = 1_500

_FOLDS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def _neutral(name: str, dtype: np.dtype, terms: int) -> float:
    """What a fold of so many `terms` starts from."""
    if name == "sum":
        return nothing(terms)
    if name == "and":
        return ~dtype.type(0)
    if name not in ("max", "min"):
        return int(name == "prod")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if name == "max" else np.iinfo(dtype).max
    if dtype.kind == "b":
        return name == "min"
    return -math.inf if name == "max" else math.inf


def _by_parts(rule: Callable[..., Lazy]) -> Callable[..., Lazy]:
    """A sum of complex numbers is two of real ones."""

    @functools.wraps(rule)
    def fold(name: str, code: Code, out: Kind, x: Lazy, **params: object) -> Lazy:
        if x.kind.dtype.kind != "c":
            return rule(name, code, out, x, **params)
        if name != "sum":
            raise Untranslatable(f"the {name} of complex numbers")
        kind = out._replace(dtype=FLOAT)
        real, imag = (rule(name, code, kind, part, **params) for part in products.parts(x))
        return Lazy(code, out, lambda *index: Complex(real[index], imag[index]))

    return fold


@_by_parts
def _reduce(name: str, code: Code, out: Kind, x: Lazy, *, axes: Sequence[int]) -> Lazy:
    combine, kept = _FOLDS[name], others(axes, len(x.shape))
    if x.kind.size == out.size:
        return x.moved(out.shape, lambda *index: placed((kept, index), (axes, [0] * len(axes))))
    loops, axes = _loops(x, out), sorted(axes, key=x.shape.__getitem__, reverse=True)
    length, *rest = (x.shape[axis] for axis in axes)
    result, start = loops.array(out), _neutral(name, out.dtype, x.kind.size // out.size)
    # Each step of a fold waits for the last, so large ones run side by side: those of neighbouring
    # results, which read neighbouring or the same memory, or else parts of one.
    large = x.kind.size >= _SMALL_FOLD
    width = _tile_width(out.shape) if large else 1
    ways = _WAYS // min(width, _WAYS) if large and length >= _LONG_FOLD else 1
    whole = length - length % ways
    for tile in _tiles(loops, out.shape, width):
        totals = [[loops.variable(start, out) for _ in tile] for _ in range(ways)]
        for first, turns, some in ((0, whole // ways, totals), (whole, length - whole, totals[:1])):
            for turn, *inner in loops.indices([turns, *rest], unroll=ways * width == 1):
                for k, way in enumerate(some):
                    step = axes, [first + turn * len(some) + k, *inner]
                    for index, total in zip(tile, way, strict=True):
                        total.value = combine(total.value, x[placed((kept, index), step)])
        for index, *parts in zip(tile, *totals, strict=True):
            result[index] = functools.reduce(combine, (total.value for total in parts))
    return loops.finished(result)


def _tile_width(shape: Sequence[int]) -> int:
    """An even share of the shortest axis that has several entries."""
    length = min((size for size in shape if size > 1), default=1)
    return -(-length // -(-length // _WIDEST_TILE))


def _tiles(loops: Loops, shape: Sequence[int], width: int) -> Iterator[list[Index]]:
    """All indices, so many at a time along that axis."""
    if width == 1:
        yield from ([index] for index in loops.indices(shape))
        return
    axis = shape.index(min(size for size in shape if size > 1))
    for index in loops.indices([*shape[:axis], *shape[axis + 1 :]]):
        for places in overlapping(loops, shape[axis], width):
            yield [(*index[:axis], place, *index[axis:]) for place in places]


def _loops(x: Lazy, out: Kind) -> Loops:
    """Folds are many, and gain less from being written out than products do."""
    return Loops(x.code, max(x.kind.size, out.size) * (6 + x.cost))


@_by_parts
def _reduce_window(
    name: str,
    code: Code,
    out: Kind,
    x: Lazy,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Lazy:
    rank, fill = len(out.shape), _neutral(name, out.dtype, terms=0)

    def source(*index: Place) -> list[Place]:
        steps = zip(index[:rank], window_strides, index[rank:], window_dilation, strict=True)
        return [place * stride + k * apart for place, stride, k, apart in steps]

    x = products.padded(x, fill, padding, base_dilation)
    windows = x.moved((*out.shape, *window_dimensions), source)
    return _reduce(name, code, out, windows, axes=range(rank, 2 * rank))


@_by_parts
def _accumulate(name: str, code: Code, out: Kind, x: Lazy, *, axis: int, reverse: bool) -> Lazy:
    loops, kept, length = _loops(x, out), others([axis], len(x.shape)), x.shape[axis]
    result = loops.array(out)
    for index in loops.indices([x.shape[other] for other in kept]):
        total = loops.variable(_neutral(name, out.dtype, length), out)
        for step in loops.range(0, length):
            place = placed((kept, index), ([axis], [length - 1 - step if reverse else step]))
            result[place] = total.value = _FOLDS[name](total.value, x[place])
    return loops.finished(result)


def _position(
    name: str, code: Code, out: Kind, x: Lazy, *, axes: Sequence[int], index_dtype: np.dtype
) -> Lazy:
    """That of the first NaN, or else of the first extreme."""
    loops, kept, (axis,) = _loops(x, out), others(axes, len(x.shape)), axes
    result, entries = loops.array(out), out._replace(dtype=x.kind.dtype)
    for index in loops.indices(out.shape):
        best = loops.variable(_neutral(name, entries.dtype, x.shape[axis]), entries)
        found = loops.variable(0, out._replace(dtype=INT))
        for step in loops.range(0, x.shape[axis]):
            entry, before = x[placed((kept, index), (axes, [step]))], best.value
            better = entry > before if name == "max" else entry < before
            better |= (entry != entry) & (before == before)
            best.value, found.value = where(better, entry, before), where(better, step, found.value)
        result[index] = found.value.astype(index_dtype)
    return loops.finished(result)


def _across(combine: Callable[[Scalar], Scalar], fold: str) -> Callable[..., Lazy]:
    """Equinox's reductions over a whole batch. Here the batch is one vector."""

    def across(code: Code, out: Kind, x: Lazy) -> Lazy:
        kind = out._replace(varying=x.kind.varying)
        in_lanes = _reduce(fold, code, kind, x, axes=range(len(x.shape)))
        return Lazy(code, out, lambda: combine(in_lanes[()]), 1)

    return across


RULES: dict[str, Rule] = {
    **products.RULES,
    **{f"reduce_{name}": functools.partial(_reduce, name) for name in _FOLDS},
    **{f"cum{n}": functools.partial(_accumulate, n) for n in ("sum", "prod", "max", "min")},
    **{f"reduce_window_{n}": functools.partial(_reduce_window, n) for n in ("sum", "max", "min")},
    **{f"arg{name}": functools.partial(_position, name) for name in ("max", "min")},
    "sort": sort,
    "unvmap_any": _across(Scalar.any, "or"),
    "unvmap_all": _across(lambda x: ~(~x).any(), "and"),
    "unvmap_max": _across(lambda x: functools.reduce(maximum, x.lanes()), "max"),
}
