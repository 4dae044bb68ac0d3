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

from jid.experiment_design.signals import HeldLevels
from jid.montecarlo.samplers import FourierSeries
from jid.runtime.arrays import changed, is_vector, nonnegative, real_array

Projection = Callable[[PyTree], PyTree]

_POINTS_PER_CYCLE = 64


class _Shrink(eqx.Module):
    size: Callable[[Any], Array]
    limit: Array

    def __call__(self, input: PyTree) -> PyTree:
        def shrink(signal: Any) -> Any:
            factor = _share(self.size(signal), self.limit)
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


class _Slew(eqx.Module):
    limit: Array

    def __call__(self, input: PyTree) -> PyTree:
        def slow(signal: Any) -> Any:
            if isinstance(signal, HeldLevels):
                levels = jnp.asarray(signal.levels)
                steepest = jnp.abs(jnp.diff(levels)).max(initial=0.0) / (signal.ramp or signal.hold)
                scaled = levels[0] + _share(steepest, self.limit) * (levels - levels[0])
                return changed(signal, levels=scaled)
            rates = 2 * np.pi / signal.period * np.arange(len(signal.cosines))
            slope = changed(signal, cosines=rates * signal.sines, sines=-rates * signal.cosines)
            share = _share(_peak(slope), self.limit)
            cosines = (share * signal.cosines).at[0].add((1 - share) * signal.cosines.sum())
            return changed(signal, cosines=cosines, sines=share * signal.sines)

        return _on_signals(slow, input)


class _Rest(eqx.Module):
    def __call__(self, input: PyTree) -> PyTree:
        def still(signal: Any) -> Any:
            if isinstance(signal, HeldLevels):
                return changed(
                    signal, levels=jnp.asarray(signal.levels).at[np.array([0, -1])].set(0)
                )
            numbers = np.arange(len(signal.sines))
            slope = signal.sines @ numbers / max(numbers @ numbers, 1)
            cosines = signal.cosines - signal.cosines.mean()
            return changed(signal, cosines=cosines, sines=signal.sines - slope * numbers)

        return _on_signals(still, input)


class _All(eqx.Module):
    projections: tuple[Projection, ...]

    def __call__(self, input: PyTree) -> PyTree:
        for project in self.projections:
            input = project(input)
        return input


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


def limit_slew(rate: float) -> Projection:
    """Cap how fast each `FourierSeries` or `HeldLevels` changes, by scaling it about its start.

    Args:
        rate: The largest change per unit of time. Levels change over their ramp, or their hold.

    Returns:
        A projection for the `project` of `design`.
    """
    return _Slew(nonnegative(rate, "rate"))


def at_rest() -> Projection:
    """Make each `FourierSeries` or `HeldLevels` start and end at zero, with no slope.

    Returns:
        A projection for the `project` of `design`.
    """
    return _Rest()


def limit_all(*projections: Projection) -> Projection:
    """Keep several limits at once.

    Args:
        projections: `at_rest` is applied first, then `limit_slew`, and then the others in order. So
            jid's own all hold together, provided that a box contains zero.

    Returns:
        A projection for the `project` of `design`.

    Example:
        >>> allowed = jid.limit_all(jid.limit_amplitude(1.0), jid.limit_slew(2.0), jid.at_rest())
        >>> allowed(jid.HeldLevels(np.array([5.0, 4.0, 1.0, 5.0]), hold=1.0)).levels.tolist()
        [0.0, 1.0, 0.5, 0.0]
    """
    if not all(map(callable, projections)):
        raise TypeError("limit_all takes projections, such as jid.limit_amplitude(1.0).")
    flat = [own for each in projections for own in getattr(each, "projections", [each])]
    return _All(
        tuple(sorted(flat, key=lambda own: (type(own) is not _Rest, type(own) is not _Slew)))
    )


def _share(size: Array, limit: Array) -> Array:
    over = size > limit
    return jnp.where(over, limit / jnp.where(over, size, 1.0), 1.0)


def _on_signals(function: Callable[[Any], Any], input: PyTree) -> PyTree:
    """Plain arrays, such as a start, have no time and stay as they are."""

    def is_signal(node: Any) -> bool:
        return isinstance(node, FourierSeries | HeldLevels)

    if not any(map(is_signal, jax.tree.leaves(input, is_leaf=is_signal))):
        raise TypeError(
            "This limit needs an input with a jid.FourierSeries or jid.HeldLevels in it."
        )
    return jax.tree.map(
        lambda own: function(own) if is_signal(own) else own, input, is_leaf=is_signal
    )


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
