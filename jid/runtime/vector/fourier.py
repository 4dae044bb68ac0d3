"""Fourier transforms, as one or two small matrix products along each axis."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import FftType

from jid.runtime.vector.scalars import Untranslatable

# The real and the imaginary part, which real data lack.
Parts = tuple[Array, Array | None]

# Up to the first length, one product is faster than two. A larger prime factor than the second
# would take longer than XLA needs to compile.
_SHORT, _LARGEST_FACTOR = 48, 2_048


def fft(x: Array, *, fft_type: FftType, fft_lengths: tuple[int, ...]) -> Array:
    size, inverse = fft_lengths[-1], fft_type in (FftType.IFFT, FftType.IRFFT)
    if inverse:
        weights = np.ones(x.shape[-1], x.real.dtype)
        if fft_type == FftType.IRFFT:
            # Each frequency but the first and the middle one also stands for its mirror image.
            weights[1 : (size + 1) // 2] = 2
        weights /= math.prod(fft_lengths)
        parts: Parts = x.real * weights, x.imag * weights
    else:
        parts = (x, None) if fft_type == FftType.RFFT else (x.real, x.imag)
    # The last axis goes while the data are real: first on the way in, and last on the way out.
    for axis in sorted(range(-len(fft_lengths), 0), reverse=not inverse):
        length = fft_lengths[axis]
        wanted = length // 2 + 1 if parts[1] is None else length
        parts = jax.tree.map(lambda part, axis=axis: jnp.swapaxes(part, axis, -1), parts)
        parts = _along_last(parts, length, wanted, 1 if inverse else -1)
        parts = jax.tree.map(lambda part, axis=axis: jnp.swapaxes(part, axis, -1), parts)
    real, imag = parts
    return real if imag is None or fft_type == FftType.IRFFT else jax.lax.complex(real, imag)


def _along_last(parts: Parts, size: int, wanted: int, sign: int) -> Parts:
    """One step of Cooley and Tukey's method, by the two factors that are most alike.

    Entries that are missing at the end count as zero.
    """
    *batch, given = parts[0].shape
    short = max(k for k in range(1, math.isqrt(size) + 1) if size % k == 0)
    long = size // short
    if long > _LARGEST_FACTOR:
        raise Untranslatable(f"the length {size}")

    def turns(rows: int, columns: int, period: int) -> Parts:
        angles = sign * 2 * np.pi / period * (np.outer(range(rows), range(columns)) % period)
        real, imag = (jnp.asarray(part(angles), parts[0].dtype) for part in (np.cos, np.sin))
        return real, imag

    if size <= _SHORT or short == 1:
        return _product("...j,jk->...k", parts, turns(given, wanted, size))
    padding = [(0, 0)] * len(batch) + [(0, -given % long)]
    grid = jax.tree.map(lambda part: jnp.pad(part, padding).reshape(*batch, -1, long), parts)
    inner = _product("...ij,ik->...kj", grid, turns(-(-given // long), short, short))
    inner = _product(None, inner, turns(short, long, size))
    outer = _product("...kj,jl->...kl", inner, turns(long, -(-wanted // short), long))
    return jax.tree.map(lambda part: part.mT.reshape(*batch, -1)[..., :wanted], outer)


def _product(subscripts: str | None, left: Parts, right: Parts) -> Parts:
    """A complex product as `einsum` takes it, or entry by entry."""

    def times(a: Array, b: Array | None) -> Array:
        assert b is not None
        return a * b if subscripts is None else jnp.einsum(subscripts, a, b)

    (a, b), (c, d) = left, right
    if b is None:
        return times(a, c), times(a, d)
    return times(a, c) - times(b, d), times(a, d) + times(b, c)
