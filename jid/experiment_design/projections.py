"""Constraints on inputs, as projections. Those of `optax.projections` serve as well."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jid.montecarlo.samplers import FourierSeries
from jid.runtime.arrays import is_vector, nonnegative, real_array

Projection = Callable[[PyTree], PyTree]

_POINTS_PER_CYCLE = 64


class _Shrink(eqx.Module):
    size: Callable[[Any], Array]
    limit: Array

    def __call__(self, input: PyTree) -> PyTree:
        def shrink(signal: Any) -> Any:
            size = self.size(signal)
            over = size > self.limit
            factor = jnp.where(over, self.limit / jnp.where(over, size, 1.0), 1.0)
            return jax.tree.map(lambda leaf: factor * leaf, signal)

        return jax.tree.map(shrink, input, is_leaf=_is_series)


class _Amplitude(eqx.Module):
    limit: Array

    def __call__(self, input: PyTree) -> PyTree:
        def cap(signal: Any) -> Any:
            if _is_series(signal):
                return _Shrink(_peak, self.limit)(signal)
            return _clip(signal, -self.limit, self.limit)

        return jax.tree.map(cap, input, is_leaf=_is_series)


class _Box(eqx.Module):
    lower: PyTree
    upper: PyTree

    def __call__(self, input: PyTree) -> PyTree:
        ends = (jax.tree.broadcast(end, input) for end in (self.lower, self.upper))
        return jax.tree.map(_clip, input, *ends)


def limit_rms(rms: float) -> Projection:
    """Cap the energy of an input, by scaling down each array or `FourierSeries` that has more.

    Args:
        rms: The largest root mean square, over an array or over the period of a series.

    Returns:
        A projection for the `project` of `design`.
    """
    return _Shrink(_rms, nonnegative(rms, "rms"))


def limit_amplitude(amplitude: float) -> Projection:
    """Cap the size of an input, by clipping each array and scaling down each `FourierSeries`.

    Args:
        amplitude: The largest absolute value, in any entry or at any time.

    Returns:
        A projection for the `project` of `design`.
    """
    return _Amplitude(nonnegative(amplitude, "amplitude"))


def limit_box(lower: PyTree, upper: PyTree) -> Projection:
    """Keep each entry of an input between two ends.

    Args:
        lower, upper: Numbers, or pytrees like the input or like a prefix of it.

    Returns:
        A projection for the `project` of `design`.
    """
    lower, upper = (
        jax.tree.map(lambda leaf: real_array(leaf, "An end of a box"), end, is_leaf=is_vector)
        for end in (lower, upper)
    )
    lows, highs = jax.tree.leaves(lower), jax.tree.leaves(upper)
    if len(lows) == len(highs) and not all(map(np.all, map(np.less_equal, lows, highs))):
        raise ValueError("The lower end of a box must not lie above its upper end.")
    return _Box(lower, upper)


def _is_series(node: Any) -> bool:
    return isinstance(node, FourierSeries)


def _clip(values: Array, lower: Array, upper: Array) -> Array:
    return jnp.where(values < lower, lower, jnp.where(values > upper, upper, values))


def _rms(signal: Any) -> Array:
    if _is_series(signal):
        waves = jnp.sum(signal.cosines[1:] ** 2 + signal.sines[1:] ** 2)
        power = signal.cosines[0] ** 2 + waves / 2
    else:
        power = jnp.mean(jnp.square(signal))
    return jnp.sqrt(jnp.where(power > 0, power, 1.0)) * (power > 0)


def _peak(series: FourierSeries) -> Array:
    """An upper bound: between samples, a series exceeds them by at most 1/cos(π/points)."""
    count = _POINTS_PER_CYCLE * len(series.cosines)
    spectrum = jnp.asarray(series.cosines - 1j * series.sines).at[0].set(2 * series.cosines[0])
    values = jnp.fft.irfft(spectrum, count) * count / 2
    return jnp.abs(values).max() / math.cos(math.pi / _POINTS_PER_CYCLE)
