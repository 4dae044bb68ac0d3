"""Operations that move entries. Most only change the index at which another array is read."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.core import Jaxpr
from jax.lax import GatherDimensionNumbers, GatherScatterMode, ScatterDimensionNumbers

from jid.runtime.vector.arrays import (
    Buffer,
    Kind,
    Lazy,
    Patched,
    Registers,
    Rule,
    Unset,
    flat,
    others,
    placed,
)
from jid.runtime.vector.code import UNROLLED, Code
from jid.runtime.vector.elementary import joined, maximum, minimum, threefry
from jid.runtime.vector.elementwise import on_entries
from jid.runtime.vector.scalars import (
    INT,
    Entry,
    Index,
    Place,
    Scalar,
    Untranslatable,
    clip,
    plain,
    where,
)

Axes = Sequence[int]


def broadcast_in_dim(
    _: Code, __: Kind, x: Lazy, *, shape: Axes, broadcast_dimensions: Axes
) -> Lazy:
    pairs = list(zip(broadcast_dimensions, x.shape, strict=True))
    return x.moved(shape, lambda *i: [i[axis] if size > 1 else 0 for axis, size in pairs])


def broadcast(x: Lazy, shape: tuple[int, ...]) -> Lazy:
    axes = range(len(shape) - len(x.shape), len(shape))
    if x.shape == shape:
        return x
    return broadcast_in_dim(x.code, x.kind, x, shape=shape, broadcast_dimensions=axes)


def reshape(
    code: Code, out: Kind, x: Lazy, *, new_sizes: Axes, dimensions: Axes | None = None
) -> Lazy:
    if dimensions is not None:
        x = transpose(code, out, x, permutation=dimensions)
    if isinstance(x, Registers) and out.size <= UNROLLED:
        return Registers(code, out, x.entries)
    if isinstance(x, Buffer):
        return Lazy(code, out, lambda *index: x.at(flat(index, out.shape)), x.cost)
    runs = _matching_runs(x.shape, out.shape)

    def source(*index: Place) -> list[Place]:
        places: list[Place] = [0] * len(x.shape)
        for old, new in runs:
            place = flat([index[axis] for axis in new], [out.shape[axis] for axis in new])
            for axis in old[:0:-1]:
                place, places[axis] = place // x.shape[axis], place % x.shape[axis]
            places[old[0]] = place
        return places

    # An index that takes a division is too slow for the inner loop of a product.
    divides = any(len(old) > 1 and old[-1] == len(x.shape) - 1 for old, _ in runs)
    return Lazy(code, out, lambda *index: x[source(*index)], x.cost + divides)


def _matching_runs(old: Axes, new: Axes) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same entries in two shapes of one size."""
    ends = [list(itertools.accumulate(shape, operator.mul)) for shape in (old, new)]

    def between(side: int, low: int, high: int) -> list[int]:
        shape = (old, new)[side]
        return [
            axis for axis, end in enumerate(ends[side]) if low < end <= high and shape[axis] > 1
        ]

    cuts = itertools.pairwise(sorted({1, *(set(ends[0]) & set(ends[1]))}))
    return [(between(0, *cut), between(1, *cut)) for cut in cuts]


def squeeze(code: Code, out: Kind, x: Lazy, *, dimensions: Axes) -> Lazy:
    return reshape(code, out, x, new_sizes=out.shape)


def transpose(_: Code, __: Kind, x: Lazy, *, permutation: Sequence[int]) -> Lazy:
    shape = [x.shape[axis] for axis in permutation]
    return x.moved(shape, lambda *index: placed((permutation, index)))


def rev(_: Code, out: Kind, x: Lazy, *, dimensions: Sequence[int]) -> Lazy:
    def source(*index: Place) -> list[Place]:
        return [x.shape[a] - 1 - i if a in dimensions else i for a, i in enumerate(index)]

    return x.moved(out.shape, source)


def tile(_: Code, out: Kind, x: Lazy, *, reps: Axes) -> Lazy:
    return x.moved(out.shape, lambda *index: [i % n for i, n in zip(index, x.shape, strict=True)])


def slice_(
    _: Code,
    out: Kind,
    x: Lazy,
    *,
    start_indices: Sequence[Place],
    limit_indices: Axes = (),
    strides: Axes | None = None,
) -> Lazy:
    pairs = list(zip(start_indices, strides or [1] * len(x.shape), strict=True))
    return x.moved(out.shape, lambda *i: [a + s * i[k] for k, (a, s) in enumerate(pairs)])


def split(code: Code, outs: list[Kind], x: Lazy, *, sizes: Axes, axis: int) -> list[Lazy]:
    starts = itertools.accumulate(map(int, sizes), initial=0)
    corners = ([start if k == axis else 0 for k in range(len(x.shape))] for start in starts)
    return [slice_(code, out, x, start_indices=next(corners)) for out in outs]


def unstack(_: Code, outs: list[Kind], x: Lazy, *, axis: int) -> list[Lazy]:
    return [
        x.moved(out.shape, lambda *i, k=k: (*i[:axis], k, *i[axis:])) for k, out in enumerate(outs)
    ]


def concatenate(code: Code, out: Kind, *parts: Lazy, dimension: int) -> Lazy:
    buffer, start = None if out.size <= UNROLLED else Buffer(code, out), 0
    entries: dict[Index, Entry] = {}
    for part in parts:
        for index in code.indices(part.shape):
            place = (*index[:dimension], start + index[dimension], *index[dimension + 1 :])
            (buffer or entries)[place] = part[index]
        start += part.shape[dimension]
    return buffer or Registers(code, out, [entries[index] for index in sorted(entries)])


def stack(code: Code, out: Kind, *parts: Lazy, axis: int) -> Lazy:
    shape = (*out.shape[:axis], 1, *out.shape[axis + 1 :])
    rows = [part.moved(shape, lambda *i: i[:axis] + i[axis + 1 :]) for part in parts]
    return concatenate(code, out, *rows, dimension=axis)


def _overlaid(
    out: Kind, under: Lazy, over: Lazy, starts: Sequence[Place], gaps: Sequence[int]
) -> Lazy:
    """`under`, with the entries of `over` from `starts` on, and `gaps` between them."""

    def entry(*index: Place) -> Entry:
        inside: Scalar | bool = True
        source = []
        for axis, (place, start, gap) in enumerate(zip(index, starts, gaps, strict=True)):
            size = over.shape[axis]
            if not (isinstance(start, int) and (start, gap, size) == (0, 0, out.shape[axis])):
                place = place - start
                inside = inside & (place >= 0) & (place <= (size - 1) * (gap + 1))
                if gap:
                    inside, place = inside & (place % (gap + 1) == 0), place // (gap + 1)
                place = clip(place, 0, size - 1)
            source.append(place)
        return where(inside, over[source], under[index])

    return Lazy(over.code, out, entry, under.cost + over.cost + 2) if over.kind.size else under


def pad(
    _: Code, out: Kind, x: Lazy, fill: Lazy, *, padding_config: Sequence[tuple[int, int, int]]
) -> Lazy:
    starts, gaps = ([int(along[k]) for along in padding_config] for k in (0, 2))
    return _overlaid(out, broadcast(fill, out.shape), x, starts, gaps)


def _whole(index: Scalar) -> Scalar:
    """As a signed 64-bit number, which the largest unsigned ones would overflow."""
    return (minimum(index, 2**62) if index.dtype == np.uint64 else index).astype(INT)


def _starts(starts: Sequence[Lazy], shape: Sequence[int], sizes: Sequence[int]) -> list[Place]:
    rooms = (whole - size for whole, size in zip(shape, sizes, strict=True))
    return [
        room and plain(clip(_whole(x[()]), 0, room)) for x, room in zip(starts, rooms, strict=True)
    ]


def dynamic_slice(code: Code, out: Kind, x: Lazy, *starts: Lazy, slice_sizes: Axes) -> Lazy:
    return slice_(code, out, x, start_indices=_starts(starts, x.shape, slice_sizes))


def dynamic_update_slice(_: Code, out: Kind, x: Lazy, update: Lazy, *starts: Lazy) -> Lazy:
    corner, update = _starts(starts, x.shape, update.shape), update.cheap()
    if not update.kind.size:
        return x
    return Patched(_overlaid(out, x, update, corner, [0] * len(corner)), x, update, corner)


def _window(
    x: Lazy, indices: Lazy, sizes: Sequence[int], axes: Sequence[Sequence[int]]
) -> Callable[..., tuple[list[Place], Scalar | bool]]:
    """For a gather or a scatter: the place in `x` of each moved entry, and if it lies inside."""
    window, dropped, mapped, operand_batch, index_batch = axes
    spanned = others([*dropped, *operand_batch], len(x.shape))

    def locate(*index: Place) -> tuple[list[Place], Scalar | bool]:
        batch = [index[axis] for axis in others(window, len(index))]
        place: list[Place] = [0] * len(x.shape)
        inside: Scalar | bool = True
        for column, axis in enumerate(mapped):
            start, room = _whole(indices[(*batch, column)]), x.shape[axis] - sizes[axis]
            place[axis] = room and clip(start, 0, room)
            inside = inside & (start >= 0) & (start <= room)
        for axis, source in zip(operand_batch, index_batch, strict=True):
            place[axis] = batch[source]
        for axis, source in zip(spanned, window, strict=True):
            place[axis] += index[source]
        return place, inside

    return locate


def _require_known(mode: GatherScatterMode) -> None:
    if mode.name not in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"):
        raise Untranslatable(f"the mode {mode.name}")


def gather(
    code: Code,
    out: Kind,
    x: Lazy,
    indices: Lazy,
    *,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Axes,
    mode: GatherScatterMode,
    fill_value: complex,
    unique_indices: bool,
    indices_are_sorted: bool,
) -> Lazy:
    _require_known(mode)
    x = x.cheap() if out.size > x.kind.size else x
    locate = _window(x, indices.cheap(), slice_sizes, dimension_numbers)

    def entry(*index: Place) -> Entry:
        place, inside = locate(*index)
        if mode != GatherScatterMode.FILL_OR_DROP:
            return x[place]
        return where(inside, x[place], code.constant(fill_value, out.dtype))

    return Lazy(code, out, entry, x.cost + 2)


def scatter(
    combine: Callable[..., Entry] | None,
    code: Code,
    out: Kind,
    x: Lazy,
    indices: Lazy,
    updates: Lazy,
    *,
    dimension_numbers: ScatterDimensionNumbers,
    mode: GatherScatterMode,
    update_jaxpr: Jaxpr | None,
    update_consts: Sequence[object],
    unique_indices: bool,
    indices_are_sorted: bool,
) -> Lazy:
    """Without a way to `combine` entries, the `update_jaxpr` does it, or the new entry wins."""
    _require_known(mode)
    if update_consts:
        raise Untranslatable("an update that closes over arrays")
    if combine is None:
        combine = on_entries(code, update_jaxpr) if update_jaxpr else lambda _, new: new
    axes, sizes = dimension_numbers, [1] * len(x.shape)
    for axis, source in zip(others([*axes[1], *axes[3]], len(sizes)), axes[0], strict=True):
        sizes[axis] = updates.shape[source]
    result, locate = Buffer(code, out).filled(x), _window(x, indices.cheap(), sizes, axes)
    for index in code.indices(updates.shape):
        place, inside = locate(*index)
        kept, old = inside | (mode == GatherScatterMode.CLIP), result[place]
        result[place] = where(kept, combine(old, updates[index]), old)
    return result


def iota(code: Code, out: Kind, *, dimension: int, shape: Axes, dtype: np.dtype) -> Lazy:
    return Lazy(code, out, lambda *i: code.alike([i[dimension]], INT)[0].astype(dtype))


def empty(code: Code, out: Kind, *, shape: Axes, dtype: np.dtype) -> Lazy:
    return Unset(code, out, lambda *_: code.constant(0, out.dtype))


def empty2(code: Code, out: Kind, *, dtype: np.dtype, memory_space: object) -> Lazy:
    """What a differentiated branch keeps in place of another branch's values."""
    return empty(code, out, shape=out.shape, dtype=dtype)


def random_wrap(code: Code, out: Kind, x: Lazy, *, impl: object) -> Lazy:
    """A key of another `impl` than Threefry has no type here, and so never gets this far."""
    return Lazy(code, out, lambda *i: joined(x[(*i, 0)], x[(*i, 1)]), x.cost + 2)


def random_unwrap(code: Code, out: Kind, x: Lazy) -> Lazy:
    def entry(*index: Place) -> Entry:
        key = x[index[:-1]]
        return where(index[-1] == 0, key, key >> 32).astype(np.uint32)

    return Lazy(code, out, entry, x.cost + 2)


def _hashed(finish: Callable[[Scalar, Scalar, np.dtype], Scalar]) -> Callable[..., Lazy]:
    def draw(code: Code, out: Kind, keys: Lazy, *, shape: Axes, bit_width: int = 64) -> Lazy:
        keys, rank = keys.cheap(), len(keys.shape)
        if math.prod(shape) >= 2**32:
            raise Untranslatable("so many random numbers")

        def entry(*index: Place) -> Entry:
            return finish(*threefry(keys[index[:rank]], flat(index[rank:], shape)), out.dtype)

        # A loop of its own runs faster than one long chain with what uses the bits.
        return Lazy(code, out, entry).stored()

    return draw


_SCATTERS: dict[str, Callable[..., Entry] | None] = {
    "": None,
    **{"-add": operator.add, "-sub": operator.sub, "-mul": operator.mul},
    **{"-min": minimum, "-max": maximum},
}
RULES: dict[str, Rule] = {
    **{
        rule.__name__.rstrip("_"): rule
        for rule in (
            *(broadcast_in_dim, reshape, squeeze, transpose, rev, tile, slice_, split, unstack),
            *(concatenate, stack, pad, dynamic_slice, dynamic_update_slice, gather, iota),
            *(empty, empty2, random_wrap, random_unwrap),
        )
    },
    **{f"scatter{name}": functools.partial(scatter, how) for name, how in _SCATTERS.items()},
    "random_split": _hashed(lambda a, b, _: joined(a, b)),
    "random_bits": _hashed(
        lambda a, b, dtype: joined(b, a) if dtype.itemsize == 8 else (a ^ b).astype(dtype)
    ),
}
