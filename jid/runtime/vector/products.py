"""Sums of products: of matrices, and convolutions."""

import itertools
from collections.abc import Sequence

import numpy as np
from jax.lax import ConvDimensionNumbers, DotDimensionNumbers, Precision

from jid.runtime.vector import moves
from jid.runtime.vector.arrays import Kind, Lazy, Rule, placed
from jid.runtime.vector.code import Code
from jid.runtime.vector.loops import converted
from jid.runtime.vector.scalars import FLOAT, Complex, Place, Untranslatable
from jid.runtime.vector.tiles import tiled_product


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
    dimension_numbers: DotDimensionNumbers,
    precision: object = None,
    preferred_element_type: object = None,
) -> Lazy:
    """Products are taken in the result's type, which meets every `Precision`."""
    wishes = precision if isinstance(precision, tuple) else [precision]
    if not all(wish is None or isinstance(wish, Precision) for wish in wishes):
        raise Untranslatable(f"a product by the algorithm {precision}")
    if not all(np.can_cast(x.kind.dtype, out.dtype) for x in (left, right)):
        raise Untranslatable(f"a product that narrows to {out.dtype}")
    if out.dtype.kind != "c":
        left, right = converted(left, out.dtype), converted(right, out.dtype)
        return tiled_product(out, left, right, *dimension_numbers)
    if out.dtype != np.complex128:
        raise Untranslatable(f"numbers of type {out.dtype}")
    pairs = itertools.product(enumerate(parts(left)), enumerate(parts(right)))
    real = out._replace(dtype=FLOAT)
    terms = [(i + j, tiled_product(real, a, b, *dimension_numbers)) for (i, a), (j, b) in pairs]

    def entry(*index: Place) -> Complex:
        zero = code.constant(0.0, FLOAT)
        powers = [sum((x[index] for k, x in terms if k == power), zero) for power in range(3)]
        return Complex(powers[0] - powers[2], powers[1])

    return Lazy(code, out, entry, 2)


def padded(
    x: Lazy, fill: float, padding: Sequence[tuple[int, int]], dilation: Sequence[int]
) -> Lazy:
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
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: object = None,
    preferred_element_type: object = None,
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

    def in_signal(group: Place, member: Place, *index: Place) -> list[Place]:
        steps = zip(index[:rank], window_strides, index[rank + 1 :], rhs_dilation, strict=True)
        return [member, group * channels + index[rank], *(i * s + k * d for i, s, k, d in steps)]

    def in_taps(group: Place, feature: Place, *index: Place) -> Sequence[Place]:
        return placed((tap_axes, [group * width + feature, *index]))

    def in_product(*index: Place) -> list[Place]:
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


RULES: dict[str, Rule] = {rule.__name__: rule for rule in (dot_general, conv_general_dilated)}
