"""Constraints on inputs, as projections. Those of `optax.projections` serve as well."""

import math
from collections.abc import Callable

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
Signal = FourierSeries | HeldLevels

_POINTS_PER_CYCLE = 64


def limit_rms(rms: float) -> Projection:
    """Cap the energy of an input, by scaling down each array or `FourierSeries` that has more.

    Args:
        rms: The largest root mean square, over an array or over the period of a series.

    Returns:
        A projection for the `project` of `design`.
    """
    return eqx.Partial(_within_rms, nonnegative(rms, "rms"))


def limit_amplitude(amplitude: float) -> Projection:
    """Cap the size of an input, by clipping each array and scaling down each `FourierSeries`.

    Args:
        amplitude: The largest absolute value, in any entry or at any time.

    Returns:
        A projection for the `project` of `design`.
    """
    return eqx.Partial(_within_amplitude, nonnegative(amplitude, "amplitude"))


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
    return eqx.Partial(_within_box, lower, upper)


def limit_slew(rate: float) -> Projection:
    """Cap how fast each `FourierSeries` or `HeldLevels` changes, by scaling it about its start.

    Args:
        rate: The largest change per unit of time. Levels change over their ramp, or their hold.

    Returns:
        A projection for the `project` of `design`.
    """
    return eqx.Partial(_within_slew, nonnegative(rate, "rate"))


def at_rest() -> Projection:
    """Make each `FourierSeries` or `HeldLevels` start and end at zero, with no slope.

    Returns:
        A projection for the `project` of `design`.
    """
    return eqx.Partial(_at_rest)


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
    flat: list[Projection] = []
    for each in projections:
        flat += each.args[0] if isinstance(each, eqx.Partial) and each.func is _in_turn else [each]
    turns = {_at_rest: 0, _within_slew: 1}
    flat.sort(key=lambda each: turns.get(each.func, 2) if isinstance(each, eqx.Partial) else 2)
    return eqx.Partial(_in_turn, tuple(flat))


def _in_turn(projections: tuple[Projection, ...], input: PyTree) -> PyTree:
    for project in projections:
        input = project(input)
    return input


def _within_rms(limit: Array, input: PyTree) -> PyTree:
    return jax.tree.map(lambda x: _scaled(x, _share(_rms(x), limit)), input, is_leaf=_is_series)


def _within_amplitude(limit: Array, input: PyTree) -> PyTree:
    def capped(x: FourierSeries | Array) -> PyTree:
        if isinstance(x, FourierSeries):
            return _scaled(x, _share(_peak(x), limit))
        return _clip(x, -limit, limit)

    return jax.tree.map(capped, input, is_leaf=_is_series)


def _within_box(lower: PyTree, upper: PyTree, input: PyTree) -> PyTree:
    return jax.tree.map(_clip, input, *(jax.tree.broadcast(end, input) for end in (lower, upper)))


def _within_slew(limit: Array, input: PyTree) -> PyTree:
    def slowed(signal: Signal) -> Signal:
        if isinstance(signal, HeldLevels):
            levels = jnp.asarray(signal.levels)
            steepest = jnp.abs(jnp.diff(levels)).max(initial=0.0) / (signal.ramp or signal.hold)
            return changed(
                signal, levels=levels[0] + _share(steepest, limit) * (levels - levels[0])
            )
        rates = 2 * np.pi / signal.period * np.arange(len(signal.cosines))
        slope = changed(signal, cosines=rates * signal.sines, sines=-rates * signal.cosines)
        share = _share(_peak(slope), limit)
        cosines = (share * signal.cosines).at[0].add((1 - share) * signal.cosines.sum())
        return changed(signal, cosines=cosines, sines=share * signal.sines)

    return _on_signals(slowed, input)


def _at_rest(input: PyTree) -> PyTree:
    def stilled(signal: Signal) -> Signal:
        if isinstance(signal, HeldLevels):
            return changed(signal, levels=jnp.asarray(signal.levels).at[np.array([0, -1])].set(0))
        numbers = np.arange(len(signal.sines))
        slope = signal.sines @ numbers / max(int(numbers @ numbers), 1)
        cosines = signal.cosines - signal.cosines.mean()
        return changed(signal, cosines=cosines, sines=signal.sines - slope * numbers)

    return _on_signals(stilled, input)


def _scaled(signal: PyTree, factor: Array) -> PyTree:
    return jax.tree.map(lambda leaf: factor * leaf, signal)


def _share(size: Array, limit: Array) -> Array:
    over = size > limit
    return jnp.where(over, limit / jnp.where(over, size, 1.0), 1.0)


def _on_signals(function: Callable[[Signal], Signal], input: PyTree) -> PyTree:
    """Plain arrays, such as a start, have no time and stay as they are."""

    def is_signal(node: object) -> bool:
        return isinstance(node, Signal)

    if not any(map(is_signal, jax.tree.leaves(input, is_leaf=is_signal))):
        raise TypeError(
            "This limit needs an input with a jid.FourierSeries or jid.HeldLevels in it."
        )
    return jax.tree.map(lambda x: function(x) if is_signal(x) else x, input, is_leaf=is_signal)


def _is_series(node: object) -> bool:
    return isinstance(node, FourierSeries)


def _clip(values: Array, lower: Array, upper: Array) -> Array:
    return jnp.where(values < lower, lower, jnp.where(values > upper, upper, values))


def _rms(signal: FourierSeries | Array) -> Array:
    if isinstance(signal, FourierSeries):
        waves = jnp.sum(signal.cosines[1:] ** 2 + signal.sines[1:] ** 2)
        power = signal.cosines[0] ** 2 + waves / 2
    else:
        power = jnp.mean(jnp.square(signal))
    return jnp.where(power > 0, jnp.sqrt(jnp.where(power > 0, power, 1.0)), 0.0)


def _peak(series: FourierSeries) -> Array:
    """An upper bound: between samples, a series exceeds them by at most 1/cos(π/points)."""
    count = _POINTS_PER_CYCLE * len(series.cosines)
    spectrum = jnp.asarray(series.cosines - 1j * series.sines).at[0].set(2 * series.cosines[0])
    values = jnp.fft.irfft(spectrum, count) * count / 2
    return jnp.abs(values).max() / math.cos(math.pi / _POINTS_PER_CYCLE)
