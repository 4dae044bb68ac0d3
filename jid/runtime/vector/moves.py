"""Operations that move entries. Most only change the index at which another array is read."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jid.runtime.vector.arrays import (
    Buffer,
    Kind,
    Lazy,
    Patched,
    Registers,
    Unset,
    flat,
    others,
    placed,
)
from jid.runtime.vector.code import INT, UNROLLED, Code, Untranslatable, clip, where
from jid.runtime.vector.elementary import joined, threefry


def broadcast_in_dim(_: Code, out: Kind, x: Lazy, *, broadcast_dimensions: Any, **__: Any) -> Lazy:
    pairs = list(zip(broadcast_dimensions, x.shape, strict=True))
    return x.moved(out.shape, lambda *i: [i[axis] if size > 1 else 0 for axis, size in pairs])


def broadcast(x: Lazy, shape: tuple[int, ...]) -> Lazy:
    axes = range(len(shape) - len(x.shape), len(shape))
    out = x.kind._replace(shape=shape)
    return x if x.shape == shape else broadcast_in_dim(x.code, out, x, broadcast_dimensions=axes)


def reshape(code: Code, out: Kind, x: Lazy, *, dimensions: Any = None, **_: Any) -> Lazy:
    if dimensions is not None:
        x = transpose(code, out, x, permutation=dimensions)
    if [n for n in x.shape if n != 1] == [n for n in out.shape if n != 1]:

        def source(*index: Any) -> list[Any]:
            long = (own for own, size in zip(index, out.shape, strict=True) if size != 1)
            return [0 if size == 1 else next(long) for size in x.shape]

        return x.moved(out.shape, source)
    if out.size > UNROLLED and x.shape[2:] == out.shape[1:] and not isinstance(x, Buffer):
        return x.moved(out.shape, lambda i, *rest: (i // x.shape[1], i % x.shape[1], *rest))
    whole = x if isinstance(x, Buffer) else x.stored()
    if isinstance(whole, Registers):
        return Registers(code, out, whole.entries)
    assert isinstance(whole, Buffer)
    return Lazy(code, out, lambda *index: whole.at(flat(index, out.shape)), whole.cost)


def squeeze(code: Code, out: Kind, x: Lazy, **_: Any) -> Lazy:
    return reshape(code, out, x)


def transpose(_: Code, __: Kind, x: Lazy, *, permutation: Sequence[int]) -> Lazy:
    shape = [x.shape[axis] for axis in permutation]
    return x.moved(shape, lambda *index: placed((permutation, index)))


def rev(_: Code, out: Kind, x: Lazy, *, dimensions: Sequence[int]) -> Lazy:
    def source(*index: Any) -> list[Any]:
        return [x.shape[a] - 1 - i if a in dimensions else i for a, i in enumerate(index)]

    return x.moved(out.shape, source)


def tile(_: Code, out: Kind, x: Lazy, **__: Any) -> Lazy:
    return x.moved(out.shape, lambda *index: [i % n for i, n in zip(index, x.shape, strict=True)])


def slice_(
    _: Code, out: Kind, x: Lazy, *, start_indices: Any, strides: Any = None, **__: Any
) -> Lazy:
    pairs = list(zip(start_indices, strides or [1] * len(x.shape), strict=True))
    return x.moved(out.shape, lambda *i: [a + s * i[k] for k, (a, s) in enumerate(pairs)])


def split(code: Code, outs: list[Kind], x: Lazy, *, sizes: Any, axis: int) -> list[Lazy]:
    starts = itertools.accumulate(map(int, sizes), initial=0)
    corners = ([start * (k == axis) for k in range(len(x.shape))] for start in starts)
    return [slice_(code, out, x, start_indices=next(corners)) for out in outs]


def unstack(_: Code, outs: list[Kind], x: Lazy, *, axis: int) -> list[Lazy]:
    return [
        x.moved(out.shape, lambda *i, k=k: (*i[:axis], k, *i[axis:])) for k, out in enumerate(outs)
    ]


def concatenate(code: Code, out: Kind, *parts: Lazy, dimension: int) -> Lazy:
    small, start = out.size <= UNROLLED, 0
    whole: Any = {} if small else Buffer(code, out)
    for part in parts:
        for index in code.indices(part.shape):
            whole[(*index[:dimension], start + index[dimension], *index[dimension + 1 :])] = part[
                index
            ]
        start += part.shape[dimension]
    return Registers(code, out, [whole[index] for index in sorted(whole)]) if small else whole


def stack(code: Code, out: Kind, *parts: Lazy, axis: int) -> Lazy:
    shape = (*out.shape[:axis], 1, *out.shape[axis + 1 :])
    rows = [part.moved(shape, lambda *i: i[:axis] + i[axis + 1 :]) for part in parts]
    return concatenate(code, out, *rows, dimension=axis)


def _overlaid(out: Kind, under: Lazy, over: Lazy, starts: Any, gaps: Sequence[int]) -> Lazy:
    """`under`, with the entries of `over` from `starts` on, and `gaps` between them."""

    def entry(*index: Any) -> Any:
        inside, source = True, []
        for axis, (own, start, gap) in enumerate(zip(index, starts, gaps, strict=True)):
            size = over.shape[axis]
            if not (isinstance(start, int) and (start, gap, size) == (0, 0, out.shape[axis])):
                own = own - start
                inside = inside & (own >= 0) & (own <= (size - 1) * (gap + 1))
                if gap:
                    inside, own = inside & (own % (gap + 1) == 0), own // (gap + 1)
                own = clip(own, 0, size - 1)
            source.append(own)
        return where(inside, over[source], under[index])

    return Lazy(over.code, out, entry, under.cost + over.cost + 2) if over.kind.size else under


def pad(_: Code, out: Kind, x: Lazy, fill: Lazy, *, padding_config: Any) -> Lazy:
    starts, gaps = ([int(own[k]) for own in padding_config] for k in (0, 2))
    return _overlaid(out, broadcast(fill, out.shape), x, starts, gaps)


def _starts(starts: Sequence[Lazy], shape: Sequence[int], sizes: Sequence[int]) -> list[Any]:
    rooms = (whole - size for whole, size in zip(shape, sizes, strict=True))
    return [
        room and clip(x[()].astype(INT), 0, room) for x, room in zip(starts, rooms, strict=True)
    ]


def dynamic_slice(code: Code, out: Kind, x: Lazy, *starts: Lazy, **_: Any) -> Lazy:
    return slice_(code, out, x, start_indices=_starts(starts, x.shape, out.shape))


def dynamic_update_slice(_: Code, out: Kind, x: Lazy, update: Lazy, *starts: Lazy) -> Lazy:
    corner, update = _starts(starts, x.shape, update.shape), update.cheap()
    if not update.kind.size:
        return x
    return Patched(_overlaid(out, x, update, corner, [0] * len(corner)), x, update, corner)


def _window(
    x: Lazy, indices: Lazy, sizes: Sequence[int], axes: Sequence[Sequence[int]]
) -> Callable[..., tuple[list[Any], Any]]:
    """For a gather or a scatter: the place in `x` of each moved entry, and if it lies inside."""
    window, dropped, mapped, own_batch, their_batch = axes
    spanned = others([*dropped, *own_batch], len(x.shape))

    def locate(*index: Any) -> tuple[list[Any], Any]:
        batch = [index[axis] for axis in others(window, len(index))]
        place, inside = [0] * len(x.shape), True
        for column, axis in enumerate(mapped):
            start, room = indices[(*batch, column)].astype(INT), x.shape[axis] - sizes[axis]
            place[axis], inside = clip(start, 0, room), inside & (start >= 0) & (start <= room)
        for axis, theirs in zip(own_batch, their_batch, strict=True):
            place[axis] = batch[theirs]
        for axis, own in zip(spanned, window, strict=True):
            place[axis] += index[own]
        return place, inside

    return locate


def gather(code: Code, out: Kind, x: Lazy, indices: Lazy, **params: Any) -> Lazy:
    x = x.cheap() if out.size > x.kind.size else x
    fill = params["mode"] == GatherScatterMode.FILL_OR_DROP
    locate = _window(x, indices.cheap(), params["slice_sizes"], params["dimension_numbers"])

    def entry(*index: Any) -> Any:
        place, inside = locate(*index)
        return (
            where(inside, x[place], code.constant(params["fill_value"], out.dtype))
            if fill
            else x[place]
        )

    return Lazy(code, out, entry, x.cost + 2)


def _scatter(combine: Callable[[Any, Any], Any]) -> Callable[..., Lazy]:
    def scatter(
        code: Code, out: Kind, x: Lazy, indices: Lazy, updates: Lazy, **params: Any
    ) -> Lazy:
        axes, sizes = params["dimension_numbers"], [1] * len(x.shape)
        for axis, own in zip(others([*axes[1], *axes[3]], len(sizes)), axes[0], strict=True):
            sizes[axis] = updates.shape[own]
        result, locate = Buffer(code, out).filled(x), _window(x, indices.cheap(), sizes, axes)
        for index in code.indices(updates.shape):
            place, inside = locate(*index)
            kept = inside | (params["mode"] == GatherScatterMode.CLIP)
            result[place] = where(kept, combine(result[place], updates[index]), result[place])
        return result

    return scatter


def iota(code: Code, out: Kind, *, dimension: int, **_: Any) -> Lazy:
    return Lazy(code, out, lambda *i: code.alike([i[dimension]], INT)[0].astype(out.dtype))


def empty(code: Code, out: Kind, **_: Any) -> Lazy:
    return Unset(code, out, lambda *_: code.constant(0, out.dtype))


def random_wrap(code: Code, out: Kind, x: Lazy, **_: Any) -> Lazy:
    return Lazy(code, out, lambda *i: joined(x[(*i, 0)], x[(*i, 1)]), x.cost + 2)


def random_unwrap(code: Code, out: Kind, x: Lazy) -> Lazy:
    def entry(*index: Any) -> Any:
        key = x[index[:-1]]
        return where(index[-1] == 0, key, key >> 32).astype(np.uint32)

    return Lazy(code, out, entry, x.cost + 2)


def _hashed(finish: Callable[..., Any]) -> Callable[..., Lazy]:
    def draw(code: Code, out: Kind, keys: Lazy, *, shape: Any, **_: Any) -> Lazy:
        keys, rank = keys.cheap(), len(keys.shape)
        if math.prod(shape) >= 2**32:
            raise Untranslatable("so many random numbers")

        def entry(*index: Any) -> Any:
            return finish(*threefry(keys[index[:rank]], flat(index[rank:], shape)), out.dtype)

        # A loop of its own runs faster than one long chain with what uses the bits.
        return Lazy(code, out, entry).stored()

    return draw


RULES: dict[str, Callable[..., Any]] = {
    **{
        rule.__name__.rstrip("_"): rule
        for rule in (
            *(broadcast_in_dim, reshape, squeeze, transpose, rev, tile, slice_, split, unstack),
            *(concatenate, stack, pad, dynamic_slice, dynamic_update_slice, gather, iota),
            *(empty, random_wrap, random_unwrap),
        )
    },
    "scatter": _scatter(lambda _, new: new),
    "scatter-add": _scatter(lambda old, new: old + new),
    "random_split": _hashed(lambda a, b, _: joined(a, b)),
    "random_bits": _hashed(
        lambda a, b, dtype: joined(b, a) if dtype.itemsize == 8 else (a ^ b).astype(dtype)
    ),
}
