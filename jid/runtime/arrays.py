"""Checks on users' numbers, and the few array idioms that every layer shares."""

import contextlib
import numbers
from collections.abc import Iterator
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

Module = TypeVar("Module")
# Known values are NumPy's arrays, and traced ones are JAX's. Most numerical code takes either.
NumArray = np.ndarray | Array
# In a signature: NumPy's arrays give NumPy's, and JAX's give JAX's.
SameArray = TypeVar("SameArray", bound=NumArray)

EPS = float(np.finfo(np.float64).eps)
_NEGLIGIBLE = 1e-6
# A sum of squares above this has lost nothing to underflow.
_TINY = 1e-280


def require_x64() -> None:
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise RuntimeError(
            'jid needs 64-bit floats: call jax.config.update("jax_enable_x64", True) first. '
            "A float32 program can instead call jid inside `with jax.enable_x64(True):`."
        )


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@contextlib.contextmanager
def jax_function(what: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(f"{what} must be written with jax.numpy, not NumPy or SciPy.") from error


def is_vector(node: PyTree) -> bool:
    """A list or plain tuple of numbers, perhaps nested, stands for one array."""
    return type(node) in (list, tuple) and all(
        isinstance(item, numbers.Real) or (type(item) is list and is_vector(item)) for item in node
    )


def real_array(value: object, what: str) -> Array:
    """`value` as a float array. Narrow floats stay narrow, so that their rounding is known."""
    require_x64()
    traced = is_traced(value)
    if isinstance(value, np.ma.MaskedArray):
        value = np.where(np.ma.getmaskarray(value), np.nan, value.data)
    try:
        array = jnp.asarray(value) if traced else np.asarray(value)
    except (TypeError, ValueError):
        raise ValueError(f"{what} must be a rectangular array of real numbers.") from None
    if array.dtype.kind == "c" and not traced:
        array = _real_part(np.asarray(array), what)
    if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize <= 8:
        dtype = array.dtype
    elif array.dtype.kind in "biuf":
        dtype = np.dtype(np.float64)
    else:
        raise TypeError(f"{what} must hold real numbers, not {array.dtype}.")
    # JAX may share a NumPy array's memory, which its owner may then fill with the next run.
    if not traced and not isinstance(value, Array):
        array = np.array(array, dtype, order="C")
    # Known values stay known under `jit`, so that they can still be checked.
    with jax.ensure_compile_time_eval():
        return jnp.asarray(array, dtype)


def _real_part(array: np.ndarray, what: str) -> np.ndarray:
    """Spectral solvers leave an imaginary part that is only their error."""
    real, imaginary = (np.fmax.reduce(np.abs(p), None, initial=0) for p in (array.real, array.imag))
    if imaginary > _NEGLIGIBLE * real:
        raise TypeError(
            f"{what} must hold real numbers, but is complex: pass the real and imaginary "
            "parts apart."
        )
    return array.real


def require_finite(array: ArrayLike, what: str, missing: bool = False) -> None:
    """Refuse infinity in known values, and NaN unless it may mark `missing` ones.

    Traced values end as the status `invalid`.
    """
    if is_traced(array):
        return
    bad = np.isinf(np.asarray(array)) if missing else ~np.isfinite(np.asarray(array))
    if bad.any():
        first = ", ".join(str(index) for index in np.argwhere(bad)[0])
        place = f", first at index {first}" if first else ""
        held = "infinity" if missing else "NaN or infinity"
        raise ValueError(f"{what} must be finite, but holds {held}{place}.")


def nonnegative(value: object, what: str) -> Array:
    array = real_array(value, what)
    require_finite(array, what)
    if not is_traced(array) and (np.asarray(array) < 0).any():
        raise ValueError(f"{what} must not be negative.")
    return array


def whole_number(value: object, what: str, least: int, most: int) -> int:
    truth = isinstance(value, bool)
    if isinstance(value, numbers.Integral) and not truth and least <= int(value) <= most:
        return int(value)
    raise ValueError(f"{what} must be a whole number from {least} to {most:,}, not {value!r}.")


def is_key(value: object) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def key_data(array: SameArray) -> SameArray | Array:
    """Random keys as the numbers behind them, and any other array as it is."""
    return jax.random.key_data(array) if is_key(array) else array


def require_key(key: object) -> None:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if not (shape == () if is_key(key) else (dtype, shape) == (np.uint32, (2,))):
        raise TypeError("key must be one JAX random key, such as jax.random.key(0).")


def interval(span: object) -> tuple[float, float]:
    ends = np.asarray(span, dtype=float)
    if ends.shape != (2,) or not np.isfinite(ends).all() or ends[1] <= ends[0]:
        raise ValueError(f"span must be (start, end), finite and increasing, not {span!r}.")
    return float(ends[0]), float(ends[1])


def changed(module: Module, **fields: object) -> Module:
    """A copy of an equinox module with other fields, static ones too, and no checks."""
    copied = object.__new__(type(module))
    vars(copied).update(vars(module), **fields)
    return copied


def golden_fractions(indices: np.ndarray) -> np.ndarray:
    """Well-spread numbers in [0, 1). The irrational stride beats with no signal and no grid."""
    return indices * ((5**0.5 - 1) / 2) % 1


def hashed(indices: SameArray) -> SameArray:
    """32 well-mixed bits for each index, which are the same in NumPy and in JAX."""
    bits = namespace(indices).asarray(indices, np.uint32) + np.uint32(1)
    for shift, factor in ((17, 0x9E3779B1), (16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * np.uint32(factor)
    return bits ^ bits >> 16


def signs(bits: NumArray, place: NumArray | int = 0) -> NumArray:
    """±1, by one of the bits."""
    return 1.0 - 2.0 * (bits >> place & 1)


def namespace(*arrays: object) -> ModuleType:
    """NumPy for its own arrays, so that code which serves both compiles nothing for them."""
    for array in arrays:
        # The second test alone is slow, and this runs a thousand times in each fit.
        if type(array) is not np.ndarray and isinstance(array, Array):
            return jnp
    return np


def norm(array: SameArray, axis: int | tuple[int, ...] = 0) -> Any:
    """The 2-norm, free of overflow and underflow whatever the units, and smooth at zero."""
    xp = namespace(array)
    if xp is np:
        with np.errstate(over="ignore", under="ignore"):
            squares = np.square(array, dtype=float).sum(axis)
        if squares.min(initial=1.0) > _TINY and squares.max(initial=1.0) < np.inf:
            return np.sqrt(squares)
    peak = xp.max(xp.abs(array), axis=axis, keepdims=True, initial=0.0)
    divisor = xp.where(peak > 0, peak, 1.0)
    # In vector code, a division takes as long as thirty products. NumPy has subnormal numbers.
    unit = array / divisor if xp is np else array * (1 / divisor)
    return xp.squeeze(peak, axis) * xp.sqrt(xp.maximum(xp.sum(unit**2, axis=axis), 0.5))


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> Any:
    """The quotient, or zero where the denominator is zero."""
    xp, nonzero = namespace(numerator, denominator), denominator != 0
    return xp.where(nonzero, numerator / xp.where(nonzero, denominator, 1.0), 0.0)


def mean_where(values: SameArray, counted: NumArray) -> SameArray:
    """The mean of the values that count; zero if none does."""
    xp = namespace(values, counted)
    count = counted.sum() * (values.size // max(counted.size, 1))
    return xp.where(counted, values, 0.0).sum() / xp.maximum(count, 1)


def quantile_where(values: SameArray, counted: NumArray, share: float) -> SameArray:
    """A quantile along the first axis, of the rows that count."""
    xp = namespace(values, counted)
    ordered = xp.sort(xp.where(counted, values.T, np.inf), axis=-1).T
    return ordered[(share * counted.sum()).astype(int)]


def latest(marked: SameArray) -> SameArray:
    """The place of the last mark up to each entry of a series, and zero before the first."""
    xp = namespace(marked)
    return xp.maximum.accumulate(xp.arange(len(marked)) * marked)


def stepped(values: SameArray, steps: int) -> SameArray:
    """Rounded to this many steps in each octave.

    A choice that the data make in steps stays put as they move, so derivatives can ignore it.
    """
    xp = namespace(values)
    return xp.exp2(xp.round(steps * xp.log2(values)) / steps)


def rms(values: SameArray) -> SameArray:
    return norm(namespace(values).ravel(values)) / np.sqrt(values.size)


def interleaved(first: SameArray, second: SameArray) -> SameArray:
    """The rows of two arrays by turns."""
    both = namespace(first, second).concatenate([first, second])
    rows = np.arange(len(both))
    return both[rows // 2 + rows % 2 * len(first)]
