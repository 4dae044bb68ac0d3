"""Laws in discrete time, iterated from a start or along a measured record."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.formula.expression import Expression, Functions, Name, evaluate, shift_of
from jid.formula.parsing import vocabulary_of
from jid.integrate.forcing import PiecewiseCubic
from jid.runtime.caching import jit
from jid.runtime.serial import serial
from jid.runtime.vector.primitive import on_each_device

Signals = Mapping[str, Callable[[Array], Array]]

# Times that were rounded when they were saved may be off by this share of a step.
_SLACK = 1e-3


class Map(eqx.Module):
    """Each equation gives one variable at its target's time, from earlier values and forcings."""

    coefficients: tuple[Array, ...]
    functions: Functions
    terms: tuple[tuple[Expression, ...], ...] = eqx.field(static=True)
    states: tuple[str, ...] = eqx.field(static=True)
    # For each equation, its target's shift and the names in its terms.
    leads: tuple[float, ...] = eqx.field(static=True)
    names: tuple[Sequence[str], ...] = eqx.field(static=True)
    axis: str = eqx.field(static=True)

    def __init__(self, equations: Sequence[Any], functions: Functions | None) -> None:
        self.functions, words = dict(functions or {}), vocabulary_of(equations)
        if missing := [name for name in words.functions if name not in self.functions]:
            raise ValueError(
                f"Unknown function {missing[0]!r}: a fit holds no code, so give functions= again."
            )
        sides = [each.expressions for each in equations]
        targets = [shift_of(side[0].name) for side in sides if isinstance(side[0], Name)]
        self.states, self.leads = tuple(t.variable for t in targets), tuple(t.by for t in targets)
        self.terms, self.axis = tuple(side[1:] for side in sides), equations[0].vocabulary.axes[0]
        self.names = tuple(
            vocabulary_of([replace(each, expressions=each.expressions[1:])]).variables
            for each in equations
        )
        self.coefficients = tuple(jnp.asarray(each.coefficients) for each in equations)
        if len(set(self.states)) != len(sides) or any(lag <= 0 for lag in self.lags(self.states)):
            raise ValueError(
                "To be simulated, a law in discrete time must give each variable once, from its "
                "earlier values, as z(t + 1) ~ z + z(t - 1) does."
            )

    @property
    def orders(self) -> tuple[tuple[str, int], ...]:
        return tuple((name, 1) for name in self.states)

    @property
    def forcings(self) -> tuple[str, ...]:
        used = dict.fromkeys(shift_of(name).variable for own in self.names for name in own)
        return tuple(name for name in used if name not in self.states)

    def lags(self, variables: Sequence[str]) -> list[float]:
        """How long before its target each equation reads any of these."""
        pairs = zip(self.leads, self.names, strict=True)
        shifts = ((lead, shift_of(name)) for lead, own in pairs for name in own)
        return [lead - shift.by for lead, shift in shifts if shift.variable in variables]

    def depth(self, step: float) -> int:
        """How many earlier values a state needs, at this step."""
        lags = np.array(self.lags(self.states)) / step
        if not np.allclose(lags, lags.round().clip(min=1), rtol=_SLACK, atol=0):
            raise ValueError(f"A step of {step:g} does not divide this model's shifts.")
        return round(lags.max(initial=1))


def iterate(law: Map, past: Signals, times: Any, signals: Signals) -> dict[str, Array]:
    """`past` gives the states up to the first time."""
    step = float(np.mean(np.diff(times)))
    if not np.allclose(np.diff(times), step, rtol=_SLACK, atol=0):
        raise ValueError("A law in discrete time needs evenly spaced times.")
    before = times[0] - step * np.arange(law.depth(step))[::-1]
    window = jnp.column_stack([_at(past[name], before, step) for name in law.states])
    given = _given(law, lambda name, lag: _at(signals[name], times[1:] - lag, step))
    restarts = np.arange(len(times) - 1) == 0
    states = _scan(law, step, times[1:], given, restarts, window[None], 0 * restarts)
    return dict(zip(law.states, jnp.vstack([window[-1], states]).T, strict=True))


def _at(signal: Callable[[Array], Array], times: Any, step: float) -> Array:
    """Rounding must not miss a sample. Before the first one, a signal keeps its first value."""
    if isinstance(signal, PiecewiseCubic):
        nearest = jnp.asarray(signal.knots)[signal.index(times + _SLACK * step)]
        return jax.vmap(signal)(jnp.where(times < nearest + _SLACK * step, nearest, times))
    return jax.vmap(signal)(times)


def along(
    law: Map, times: np.ndarray, series: Mapping[str, np.ndarray], horizon: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """The places of the samples that follow from earlier ones, and the states there."""
    step, entries = float(np.median(np.diff(times))), np.arange(len(times))
    depth = law.depth(step)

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
        [[earlier(name, k * step) for name in law.states] for k in range(depth, 0, -1)]
    ).transpose(2, 0, 1)
    known = [windows.sum(axis=(1, 2)), *(own for each in given for own in each.values())]
    places = np.flatnonzero(~np.isnan(sum(known)))
    if not len(places):
        return places, np.zeros((0, len(law.states)))
    # The model starts again after each gap, and after each horizon.
    fresh = abs(np.diff(times[places], prepend=-np.inf) - step) > _SLACK * step
    turns = np.arange(len(places)) - np.maximum.accumulate(np.arange(len(places)) * fresh)
    restarts = turns % (max(round(horizon / step), 1) if horizon else len(places)) == 0
    given = jax.tree.map(lambda own: own[places], given)
    starts = windows[places[restarts]], np.cumsum(restarts) - 1
    return places, np.asarray(_scan(law, step, times[places], given, restarts, *starts))


def _given(law: Map, read: Callable[[str, float], Any]) -> list[dict[str, Any]]:
    """For each equation, the forcings that it reads before each of its target's times."""
    return [
        {
            n: read(s.variable, lead - s.by)
            for n in own
            if (s := shift_of(n)).variable in law.forcings
        }
        for lead, own in zip(law.leads, law.names, strict=True)
    ]


@serial
@jit
@on_each_device
def _scan(law: Map, step: float, *arrays: Any) -> Array:
    times, given, restarts, windows, starts = arrays

    def advance(window: Array, now: Any) -> tuple[Array, Array]:
        t, forcings, restart, start = now
        window, values = jnp.where(restart, windows[start], window), []
        for place, lead in enumerate(law.leads):

            def leaf(node: Any, place: int = place, lead: float = lead) -> Array:
                name, _, by = shift_of(node.name)
                if name in law.states:
                    return window[-round((lead - by) / step), law.states.index(name)]
                return forcings[place].get(node.name, t - lead)

            terms = jnp.stack([evaluate(term, leaf, law.functions) for term in law.terms[place]])
            values.append(terms @ law.coefficients[place])
        return jnp.vstack([window[1:], jnp.stack(values)]), jnp.stack(values)

    return jax.lax.scan(advance, windows[0], (times, given, restarts, starts))[1]
