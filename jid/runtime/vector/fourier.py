"""The Fourier transform of real series, as two small matrix products."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jid.runtime.vector.code import Untranslatable

# A length with a larger prime factor would take longer than XLA needs to compile.
_LARGEST_FACTOR = 2_048


def fft(x: Array, *, fft_type: Any, fft_lengths: tuple[int, ...]) -> Array:
    """One step of Cooley and Tukey's method, by the two factors that are most alike."""
    size = x.shape[-1]
    short = max(k for k in range(1, math.isqrt(size) + 1) if size % k == 0)
    long = size // short
    if fft_type != jax.lax.FftType.RFFT or len(fft_lengths) > 1 or long > _LARGEST_FACTOR:
        raise Untranslatable("this kind of Fourier transform")

    def turns(rows: int, columns: int, period: int) -> np.ndarray:
        return np.exp(-2j * np.pi / period * (np.outer(range(rows), range(columns)) % period))

    first, last = turns(short, short, short), turns(long, long // 2 + 1, long)
    grid = x.reshape(*x.shape[:-1], short, long)
    inner = jax.lax.complex(first.real @ grid, first.imag @ grid) * turns(short, long, size)
    real, imag = (
        inner.real @ last.real - inner.imag @ last.imag,
        inner.real @ last.imag + inner.imag @ last.real,
    )
    return jax.lax.complex(real, imag).mT.reshape(*x.shape[:-1], -1)[..., : size // 2 + 1]
