"""Time stamps that were rounded, or written a little late, while the samples were taken evenly.

Between two slips, rounded stamps run at a slightly wrong rate, which any equation would absorb.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jid.runtime.arrays import (
    NumArray,
    golden_fractions,
    mean_where,
    namespace,
    norm,
    quantile_where,
)
from jid.runtime.sparse import along
from jid.samples.jumps import jump_steps
from jid.samples.line import MIN_SAMPLES, line_of
from jid.solver.margins import CHANCE, ROUNDINGS, SAFETY

# A step of over so many usual ones has lost a tick. Coarse stamps may double a step that has
# not, and those of a whole packet of samples may be nearly the same.
_LAPSES = (1.7, 2.5, math.inf)
# A shorter record with a longer step or two was more likely planned so.
_LEAST_DOUBTED = 32
# Differences of this order show a slip, and about one in so many of them is independent.
_ORDER = 4
# So many lines stand for a field.
_LINES = 12
_ECHOES = np.arange(1, 9)[:, None]

# The axes of a run, and its variables.
Stamped = tuple[Sequence[NumArray], Mapping[str, NumArray]]


class Clock(NamedTuple):
    """An even one, as `evened` makes it with this `lapse`. Unless it was `shown`, it is a doubt."""

    lapse: float
    shown: bool


def evened(stamps: NumArray, lapse: float) -> NumArray:
    """The even clock that these scatter about. Without one, they stay as they are."""
    xp, stamps = namespace(stamps), stamps.astype(float)
    steps, elapsed = xp.diff(stamps), stamps - stamps[0]
    whole = steps < lapse * quantile_where(steps, steps > 0, 0.5)
    usual = mean_where(steps, whole)
    ticks = xp.pad(xp.where(whole, 1.0, xp.round(steps / usual)).cumsum(), (1, 0))
    centred = ticks - ticks.mean()
    even = ticks * (centred @ elapsed) / (centred @ centred)
    misses = elapsed - even
    # Steps that really wander stray further from any even clock than they do in one step.
    limit = usual * (SAFETY if lapse < math.inf else MIN_SAMPLES)
    scatter = xp.ptp(misses) <= xp.minimum(SAFETY * abs(xp.diff(misses)).max(), limit)
    return xp.where(scatter, even + (stamps[0] + misses.mean()), stamps)


def rate_errors(stamps: NumArray, clock: Clock | None) -> NumArray:
    """The largest relative error in the rate of a `clock`, and its standard error.

    The misses weigh about as much along slow cosines as they did along the line.
    """
    xp, even = namespace(stamps), evened(stamps, clock.lapse) if clock else stamps
    misses = (stamps - even) / (even[-1] - even[0])
    echoes = np.cos(np.pi * _ECHOES * np.linspace(0, 1, len(even))) @ misses / len(even)
    return xp.stack(
        [abs(misses).max(), xp.sqrt(24 * xp.mean(echoes**2)) * bool(clock and clock.shown)]
    )


def even_clock(runs: Sequence[Stamped], axis: int) -> Clock | None:
    """That under which known values are smoothest, if they are plainly rougher at their stamps.

    Failing that, one that slipped where the stamps have lost a tick, if nothing rules it out.
    """
    gains, doubled = np.zeros(len(_LAPSES)), False
    for axes, variables in runs:
        times, eps = axes[axis].astype(float), float(np.finfo(axes[axis].dtype).eps)
        if line_of(times, eps=eps).even:
            continue
        arrays = (np.moveaxis(np.asarray(x), axis, -1) for x in variables.values() if x.ndim)
        series, tried, gain = [line for x in arrays for line in _some_lines(x)], times, 0.0
        for place, lapse in enumerate(_LAPSES):
            even = evened(times, lapse)
            if np.abs(even - tried).max() > ROUNDINGS * eps * np.abs(times).max():
                doubled |= place == 1 and tried is times and len(times) >= _LEAST_DOUBTED
                tried, gain = even, sum(_gain(times, even, values) for values in series)
            gains[place] += gain
    if gains.max() > CHANCE**2:
        return Clock(_LAPSES[gains.argmax()], shown=True)
    return Clock(_LAPSES[1], shown=False) if doubled and gains[1] > -(CHANCE**2) else None


def _some_lines(field: np.ndarray) -> list[np.ndarray]:
    count = math.prod(field.shape[:-1])
    places = np.unique((count * golden_fractions(np.arange(1, _LINES + 1))).astype(int))
    return [field[np.unravel_index(place, field.shape[:-1])] for place in places]


def _gain(stamps: NumArray, even: NumArray, values: NumArray) -> float:
    """The fall in the deviance of a series' differences. A jump counts as plainly worse."""
    if (known := values == values).sum() < MIN_SAMPLES:
        return 0.0
    values, lines = values[known].astype(float), [line_of(x[known]) for x in (stamps, even)]
    before, after = (norm(along(line.differences(_ORDER), values, 0)) for line in lines)
    if jumps := int(jump_steps(lines[0], values, 1).sum()):
        jumps -= int(jump_steps(lines[1], values, 1).sum())
    fall = 2 * len(values) / _ORDER * np.log(before / after) if before and after else 0.0
    return float(fall + SAFETY * CHANCE**2 * jumps)
