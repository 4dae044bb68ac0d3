"""Laws in discrete time, iterated from a start or along a measured record."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.formula.dynamics import Dynamics, Forcings
from jid.integrate.fixed import FixedSteps, ModelStepper, Recall, path_of
from jid.integrate.forcing import PiecewiseCubic
from jid.runtime.arrays import NumArray, is_traced, latest
from jid.runtime.caching import jit

# Times that were rounded when they were saved may be off by this share of a step.
_SLACK = 1e-3


def iterate(law: Dynamics, times: np.ndarray, signals: Forcings) -> Array:
    """The states at `times`. `signals` holds the inputs, and the states up to the first time."""
    step = float(np.mean(np.diff(times)))
    if not np.allclose(np.diff(times), step, rtol=_SLACK, atol=0):
        raise ValueError("A law in discrete time needs evenly spaced times.")
    before = times[0] - step * np.arange(_depth(law, step))
    pasts = {name: _at(signals[name], before, step) for name in law.states}
    turns, xp = np.arange(len(times) - 1), jnp if is_traced(pasts) else np

    def earlier(name: str, lag: float) -> NumArray:
        if name in law.inputs:
            return _at(signals[name], times[1:] - lag, step)
        return xp.asarray(pasts[name])[(round(lag / step) - 1 - turns).clip(min=0)]

    start = xp.stack([xp.asarray(past)[0] for past in pasts.values()])
    return _run(law, start, times[1:], step, _given(law, earlier), turns)


class Itinerary(NamedTuple):
    """A law along a record: the `places` of the samples that follow from earlier ones.

    Each is so many `turns` after a start, which reads the samples of `depth` steps before it.
    """

    law: Dynamics
    places: np.ndarray
    times: np.ndarray
    step: float
    given: dict[str, NumArray]
    turns: np.ndarray

    @property
    def depth(self) -> int:
        return _depth(self.law, self.step)

    def states(self, corrections: np.ndarray | None = None) -> np.ndarray:
        """The samples of each start may get `(starts, depth, states)` corrections, latest first."""
        law, given, starts = self.law, dict(self.given), np.cumsum(self.turns == 0) - 1
        if not len(self.places):
            return np.zeros((0, len(law.states)))
        for name, (variable, lag) in zip(law.forcings, law.sources, strict=True):
            if corrections is not None and variable in law.states:
                ages = (round(float(lag) / self.step) - 1 - self.turns).clip(min=0)
                given[name] = given[name] + corrections[starts, ages, law.states.index(variable)]
        blank = np.zeros(len(law.states))
        return np.asarray(_run(law, blank, self.times, self.step, given, self.turns))[1:]


def along(
    law: Dynamics, times: np.ndarray, series: Mapping[str, np.ndarray], horizon: float | None
) -> Itinerary:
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
    places = np.flatnonzero(~np.isnan(sum(given.values(), 0 * times)))
    # The model starts again after each gap, and after each horizon.
    fresh = abs(np.diff(times[places], prepend=-np.inf) - step) > _SLACK * step
    turns = np.arange(len(places)) - latest(fresh)
    if horizon:
        turns %= max(round(horizon / step), 1)
    given = {name: values[places] for name, values in given.items()}
    return Itinerary(law, places, times[places], step, given, turns)


def _depth(law: Dynamics, step: float) -> int:
    """How many earlier values a state needs, at this step."""
    lags = np.array(law.state_delays) / step
    if not np.allclose(lags, lags.round().clip(min=1), rtol=_SLACK, atol=0):
        raise ValueError(f"A step of {step:g} does not divide this model's shifts.")
    return round(lags.max(initial=1))


def _at(signal: Callable[[Array], Array], times: np.ndarray, step: float) -> Array:
    if isinstance(signal, PiecewiseCubic):
        return _at_samples(signal, times, np.asarray(_SLACK * step))
    return jax.vmap(signal)(jnp.asarray(times))


@jit
def _at_samples(signal: PiecewiseCubic, times: NumArray, slack: NumArray) -> Array:
    """Rounding must not miss a sample. Before the first one, a signal keeps its first value."""
    nearest = jnp.asarray(signal.knots)[signal.index(jnp.asarray(times + slack))]
    return jax.vmap(signal)(jnp.where(times < nearest + slack, nearest, times))


def _given(law: Dynamics, read: Callable[[str, float], NumArray]) -> dict[str, NumArray]:
    pairs = zip(law.forcings, law.sources, strict=True)
    return {name: read(variable, float(lag)) for name, (variable, lag) in pairs}


def _run(
    law: Dynamics,
    start: NumArray,
    times: np.ndarray,
    step: float,
    given: dict[str, NumArray],
    turns: np.ndarray,
) -> Array:
    """The `start`, and then the states at `times`.

    Each is so many `turns` after a restart, and what lies before that is `given`.
    """
    lengths = np.full(len(times), step)
    recall = Recall.of(law, times - step, lengths)
    depth, starts = _depth(law, step), (recall.numbers - turns)[:, None]
    places = {name: np.where(x > starts, x, -1.0) for name, x in recall.places.items()}
    forcings = {name: values[:, None] for name, values in given.items()}
    steps = FixedSteps(times - step, lengths, forcings, recall._replace(places=places))
    return path_of(ModelStepper(law), start, steps, depth)[0]
