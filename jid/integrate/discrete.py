"""Laws in discrete time, iterated from a start or along a measured record."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.formula.dynamics import Dynamics, Forcings
from jid.integrate.forcing import PiecewiseCubic
from jid.runtime.arrays import NumArray
from jid.runtime.caching import jit
from jid.runtime.serial import serial
from jid.runtime.vector.primitive import on_each_device

# Times that were rounded when they were saved may be off by this share of a step.
_SLACK = 1e-3


def iterate(law: Dynamics, times: np.ndarray, signals: Forcings) -> Array:
    """The states at `times`. `signals` holds the inputs, and the states up to the first time."""
    step = float(np.mean(np.diff(times)))
    if not np.allclose(np.diff(times), step, rtol=_SLACK, atol=0):
        raise ValueError("A law in discrete time needs evenly spaced times.")
    before = times[0] - step * np.arange(_depth(law, step))[::-1]
    window = jnp.column_stack([_at(signals[name], before, step) for name in law.states])
    given = _given(law, lambda name, lag: _at(signals[name], times[1:] - lag, step))
    restarts = np.arange(len(times) - 1) == 0
    states = _scan(law, step, times[1:], given, restarts, window[None], 0 * restarts)
    return jnp.vstack([window[-1], states])


def along(
    law: Dynamics, times: np.ndarray, series: Mapping[str, np.ndarray], horizon: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """The places of the samples that follow from earlier ones, and the states there."""
    step, entries = float(np.median(np.diff(times))), np.arange(len(times))

    def earlier(name: str, lag: float) -> np.ndarray:
        """NaN where the record has no such value. Only a shift off the steps is interpolated."""
        places = np.interp(times - lag, times, entries, left=-1.0, right=-1.0)
        nearest = np.searchsorted(times, times - lag - _SLACK * step).clip(max=entries[-1])
        there = abs(times[nearest] - times + lag) <= _SLACK * step
        between = np.interp(places, entries, series[name], left=np.nan)
        whole = abs(lag / step - round(lag / step)) <= _SLACK
        return np.where(there, series[name][nearest], np.nan if whole else between)

    given = _given(law, earlier)
    windows = np.array(
        [[earlier(name, k * step) for name in law.states] for k in range(_depth(law, step), 0, -1)]
    ).transpose(2, 0, 1)
    places = np.flatnonzero(~np.isnan(sum(given.values(), windows.sum(axis=(1, 2)))))
    if not len(places):
        return places, np.zeros((0, len(law.states)))
    # The model starts again after each gap, and after each horizon.
    fresh = abs(np.diff(times[places], prepend=-np.inf) - step) > _SLACK * step
    turns = np.arange(len(places)) - np.maximum.accumulate(np.arange(len(places)) * fresh)
    restarts = turns % (max(round(horizon / step), 1) if horizon else len(places)) == 0
    given = {name: values[places] for name, values in given.items()}
    starts = windows[places[restarts]], np.cumsum(restarts) - 1
    return places, np.asarray(_scan(law, step, times[places], given, restarts, *starts))


def _depth(law: Dynamics, step: float) -> int:
    """How many earlier values a state needs, at this step."""
    lags = np.array(law.state_delays) / step
    if not np.allclose(lags, lags.round().clip(min=1), rtol=_SLACK, atol=0):
        raise ValueError(f"A step of {step:g} does not divide this model's shifts.")
    return round(lags.max(initial=1))


def _at(signal: Callable[[Array], Array], times: np.ndarray, step: float) -> Array:
    """Rounding must not miss a sample. Before the first one, a signal keeps its first value."""
    if isinstance(signal, PiecewiseCubic):
        nearest = jnp.asarray(signal.knots)[signal.index(jnp.asarray(times + _SLACK * step))]
        return jax.vmap(signal)(jnp.where(times < nearest + _SLACK * step, nearest, times))
    return jax.vmap(signal)(jnp.asarray(times))


def _given(law: Dynamics, read: Callable[[str, float], NumArray]) -> dict[str, NumArray]:
    """The forcings that come from an input."""
    pairs = zip(law.forcings, law.sources, strict=True)
    return {name: read(input, float(lag)) for name, (input, lag) in pairs if input in law.inputs}


@serial
@jit
@on_each_device
def _scan(
    law: Dynamics,
    step: float,
    times: Array,
    given: dict[str, Array],
    restarts: Array,
    windows: Array,
    starts: Array,
) -> Array:
    def advance(
        window: Array, now: tuple[Array, dict[str, Array], Array, Array]
    ) -> tuple[Array, Array]:
        t, read, restart, start = now
        window = jnp.where(restart, windows[start], window)
        for name, (variable, lag) in zip(law.forcings, law.sources, strict=True):
            if variable in law.states:
                read[name] = window[-round(float(lag) / step), law.states.index(variable)]
        forcings = {name: jax.tree_util.Partial(_level, value) for name, value in read.items()}
        state = jnp.stack(law.successor(t, forcings))
        return jnp.vstack([window[1:], state]), state

    return jax.lax.scan(advance, windows[0], (times, given, restarts, starts))[1]


def _level(value: Array, t: Array) -> Array:
    return value
