"""Models with delays, integrated on a grid of steps that are no longer than any state's delay.

`Dynamics` takes each shifted variable for a forcing. A state's is read from the run so far.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.formula.dynamics import Dynamics
from jid.integrate.delayed import ramped
from jid.integrate.forcing import PiecewiseCubic
from jid.integrate.scheme import explicit_step
from jid.runtime.arrays import is_traced
from jid.runtime.caching import jit
from jid.runtime.compiling import is_outermost
from jid.runtime.serial import serial
from jid.runtime.vector.primitive import on_each_device

Signals = Mapping[str, Callable[[Array], Array]]

# A kink comes back after each delay, one derivative smoother. Past this many it does no harm.
_ECHOES, _MOST_ECHOED = 3, 6
# No step is longer than this share of the span, or the second where no error can be checked.
_LONGEST, _LONGEST_TRACED = 1 / 128, 1 / 4_096
_MOST_SUBSTEPS = 64


def forcings_of(field: Dynamics, signals: Signals) -> dict[str, Callable[[Array], Array]]:
    """Each forcing, from the `signals` of the variables, as late as the field's values say."""
    found = {}
    for name, (variable, lag) in zip(field.forcings, field.sources, strict=True):
        if isinstance(lag, str):
            late = jax.lax.stop_gradient(field.values[field.parameters.index(lag)])
            found[name] = _with_slopes(signals[variable], late)
        else:
            found[name] = shifted(signals[variable], -lag)
    return found


def _with_slopes(signal: Callable[[Array], Array], lag: Array) -> Callable[[Array], Array]:
    """The signal at t − lag, with ramps for jumps, so that the lag has a derivative."""
    if not isinstance(signal, PiecewiseCubic) or is_traced(signal):
        return eqx.Partial(_later, eqx.Partial(signal), -lag)
    if len(signal.knots) == 1:
        return signal
    knots, cubics = ramped(np.asarray(signal.knots), np.asarray(signal.cubics))
    return PiecewiseCubic(lag + knots, jnp.array(cubics))


def shifted(signal: Callable[[Array], Array], by: float) -> Callable[[Array], Array]:
    """The signal at t + by. A sampled one keeps its first value before its first sample."""
    if isinstance(signal, PiecewiseCubic) and by:
        first = signal.cubics[:1] * np.array([1.0, 0, 0, 0])
        knots = jnp.r_[signal.knots[0] - abs(by), signal.knots] - by
        return PiecewiseCubic(knots, jnp.vstack([first, signal.cubics]))
    return eqx.Partial(_later, signal, by) if by else signal


def _later(signal: Callable[[Array], Array], by: float, t: Array) -> Array:
    return signal(t + by)


def march(
    field: Dynamics, start: Array, times: np.ndarray, forcings: Signals, rtol: float, max_steps: int
) -> Array:
    """The states at known `times`. Among the `forcings`, a delayed state stands for its past."""
    delays, span = field.state_delays, times[-1] - times[0]
    sums = itertools.combinations_with_replacement([0.0, *delays[:_MOST_ECHOED]], _ECHOES)
    sampled = (own for own in forcings.values() if isinstance(own, PiecewiseCubic))
    knots = [np.asarray(own.knots) for own in sampled if not is_traced(own.knots)]
    marks = np.concatenate([times[0] + np.r_[list(map(sum, sums)), delays], *knots])
    marks = np.union1d(times, marks[(marks > times[0]) & (marks < times[-1])])
    traced = is_traced((field, start, forcings)) or not is_outermost()
    longest = min([*delays, span * (_LONGEST_TRACED if traced else _LONGEST)])
    counts, substeps = np.ceil(np.diff(marks) / longest - 1e-9).clip(min=1), 1
    while True:
        if counts.sum() * substeps > max_steps:
            raise RuntimeError(f"The run needs over {max_steps:,} steps: raise max_steps or rtol.")
        places = np.r_[0, np.cumsum(counts * substeps)].astype(int)
        # Steps of no length at the end let runs of like size share their compiled code.
        grid = np.interp(np.arange(2 ** int(places[-1] - 1).bit_length() + 1), places, marks)
        states, error = _march(field, start, grid, forcings)
        if traced or error <= rtol or substeps >= _MOST_SUBSTEPS:
            return states[places[np.searchsorted(marks, times)]]
        factor = 1.2 * (error / rtol) ** 0.2 if np.isfinite(error) else 8
        substeps = min(math.ceil(substeps * factor), _MOST_SUBSTEPS)


@serial
@jit
@on_each_device
def _march(field: Dynamics, start: Array, grid: Array, forcings: Signals) -> tuple[Array, Array]:
    """Second comes the largest error in a step, relative to each state's size."""
    ends = np.cumsum([0, *(order for _, order in field.orders)])
    columns = {name: int(place) for (name, _), place in zip(field.orders, ends, strict=False)}

    def step(carry: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Any]:
        (y, cubics), t, length = carry, grid[k], grid[k + 1] - grid[k]

        def signal(name: str) -> Callable[[Array], Array]:
            variable, lag = field.sources[field.forcings.index(name)]
            given = forcings[name]
            if isinstance(given, PiecewiseCubic):
                # Both ends of a step take the piece that lies between them.
                index = given.index(t + length / 2)
                given = PiecewiseCubic(given.knots[index][None], given.cubics[index][None])
            if variable not in columns:
                return given

            by = -float(lag)

            def delayed(s: Array) -> Array:
                piece = (jnp.searchsorted(grid, s + by) - 1).clip(0, jnp.maximum(k - 1, 0))
                own = jnp.polyval(cubics[piece, columns[variable]], s + by - grid[piece], unroll=4)
                return jnp.where(t + length / 2 + by < grid[0], given(s), own)

            return delayed

        velocity = functools.partial(field, forcings={name: signal(name) for name in forcings})
        after, error = explicit_step(diffrax.Tsit5.tableau, velocity, t, length, y, estimate=True)
        left, right = jax.vmap(velocity)(jnp.stack([t, t + length]), jnp.stack([y, after]))
        h = jnp.where(length > 1e-9 * (grid[-1] - grid[0]) / len(grid), length, np.inf)
        slope = (after - y) / h
        cubic = [(left + right - 2 * slope) / h**2, (3 * slope - 2 * left - right) / h, left, y]
        return (after, cubics.at[k].set(jnp.stack(cubic, axis=1))), (after, error)

    count = len(grid) - 1
    states, errors = jax.lax.scan(
        step, (start, jnp.zeros((count, len(start), 4))), jnp.arange(count)
    )[1]
    states = jnp.vstack([start, states])
    return states, jnp.max(errors / abs(states).max(axis=0).clip(min=1e-300))
