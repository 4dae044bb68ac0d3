"""Readings that only repeat the last, as those of a sensor do that saturates or hangs."""

import numpy as np
from scipy.ndimage import minimum_filter1d

from jid.samples.jumps import SINGLE
from jid.solver.margins import SAFETY

# The chance that rounding alone makes a rest suspect, and a share of rests that is far above it.
_FALSE_ALARM, _MANY = 1e-3, 1e-2
# A series with fewer changes does not show how it is rounded.
_FEWEST_CHANGES = 48
# Rests of up to the first many samples are brief, and those past the second are long.
_BRIEF, _LONG = 3, 10
# A quarter of its time at the top takes a smooth peak a level or two away, and never so many.
_STEEP = 5
# In twice the time, a series that does not slow down moves less than so many times as far.
_SLOWING = 3


def frozen(values: np.ndarray, driven: bool = False) -> np.ndarray:
    """Where a series stops short and repeats one value. NaN is none of those.

    A series that is merely rounded comes to rest a level at a time. A `driven` one may leave a
    rest as abruptly as it likes, and may begin at one.
    """
    found, places = np.zeros(len(values), bool), np.flatnonzero(~np.isnan(values))
    known = values[places]
    firsts = np.flatnonzero(np.diff(known, prepend=np.nan) != 0)
    if not _FEWEST_CHANGES <= len(firsts) < len(known):
        return found
    lengths, levels = np.diff(firsts, append=len(known)), known[firsts]
    apart = _levels_apart(levels)

    def moved(reach: np.ndarray | int) -> np.ndarray:
        """The levels by which it surely moves within so many samples before and after each rest."""
        places = [firsts - reach, firsts + lengths - 1 + reach][: 1 if driven else 2]
        return np.asarray(abs(known.take(places, mode="clip") - levels) / apart - SAFETY)

    # Rounding repeats a value by chance about once in so many levels as the series is moving by.
    # One glitch beside a rest is no motion.
    chance = np.minimum(moved(1), moved(2)).max(axis=0).clip(min=1.0) ** (1.0 - lengths)
    # One repeat proves little, but far more of them than chance would give do.
    many = np.mean(chance < _FALSE_ALARM) > _MANY and np.median(lengths) == 1
    held = chance < _FALSE_ALARM / (1 if many else len(known))
    # A series that settles was much faster further away.
    near, far = moved(lengths // 4), moved(lengths // 2)
    held |= (lengths > _LONG) & ((near > _STEEP) & (far < _SLOWING * near)).any(axis=0)
    held &= ~(driven & (levels == levels[0]))
    found[places] = held.repeat(lengths)
    # Where a few lost readings were filled with the last, that one is sound.
    found[places[firsts[lengths <= _BRIEF]]] = False
    # Near a limit, noise brings the readings to it and away again.
    limits = np.intersect1d(levels[held & (lengths > _BRIEF)], [levels.min(), levels.max()])
    found |= np.isin(values, limits)
    return found & (2 * found.sum() <= len(known))


def _levels_apart(values: np.ndarray) -> np.ndarray:
    """The rounding of each, to a number of decimals or of digits, as its finest moves tell it."""
    moves = abs(np.diff(values))
    moves = np.array([moves, abs(np.diff(moves, prepend=0.0))])
    moves = np.where(moves > SINGLE * abs(values).max(), moves, np.inf).min(axis=0)
    decades = 10 ** np.ceil(np.log10(abs(values) + SINGLE * abs(values).max()) - 2 * SINGLE)
    return np.maximum(moves.min(), decades * np.min(moves / minimum_filter1d(decades, 3)[:-1]))
