"""`Shape`: a function of one variable that, unlike a power, grows no faster than a line."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jid.runtime.arrays import NumArray, namespace

KINDS = ("limit", "sign", "abs", "sqrt", "tanh", "sin")
# A variable's range holds at most about so many limits, each with this share of it beyond.
_LIMITS, _BEYOND = 12, 0.02
# The moves of a limit that are tried, in tenths of the distance between the round numbers.
_MOVES = (-5, -2, -1, 1, 2, 5)
# A line and a fitted shape have five numbers, so they pass through as many levels, whatever lies
# between those.
_FREEDOM = 5
# A variable may be an angle in radians if its range lies between these.
_ANGLES = 0.5, 100.0


class Shape(NamedTuple):
    """A limit keeps its variable between `low` and `high`. A sign or a tanh turns between them."""

    kind: str = ""
    low: float = -math.inf
    high: float = math.inf

    @property
    def complexity(self) -> float:
        """Ends add to it. A sine is simpler than x + x³ together, but not than x³ beside an x."""
        return 1.1 if self.kind == "sin" else (bool(self.kind) + self.fitted) / 2

    @property
    def fitted(self) -> bool:
        """Whether its ends were chosen to suit the record."""
        return self.kind in ("limit", "tanh")

    def text(self, inner: str) -> str:
        kind, low, high = self
        if kind == "tanh":
            centre, width = (low + high) / 2, (high - low) / 2
            moved = f"({inner} {'-+'[centre < 0]} {abs(centre):.12g})" if centre else inner
            return f"tanh({moved}/{width:.12g})"
        inner = inner if math.isinf(low) else f"max({inner}, {low:.12g})"
        inner = inner if math.isinf(high) else f"min({inner}, {high:.12g})"
        return inner if kind in ("", "limit") else f"{kind}({inner})"


def shaped(kind: str, x: NumArray, low: NumArray | float, high: NumArray | float) -> NumArray:
    xp = namespace(x)
    if kind == "tanh":
        return xp.tanh((2 * x - low - high) / (high - low))
    x = xp.clip(x, low, high)
    return x / high if kind == "sign" else x if kind == "limit" else getattr(xp, kind)(x)


def may_be_angle(values: np.ndarray) -> np.ndarray:
    """For each series along the first axis."""
    span, nearest = np.ptp(values, axis=0), abs(values).min(axis=0)
    return np.asarray((span > _ANGLES[0]) & (span < _ANGLES[1]) & (nearest < 2 * np.pi))


def shapes_for(values: np.ndarray, used: Iterable[Shape]) -> list[Shape]:
    """Limits and saturations at round numbers among these values, and a root if they suit one.

    Those near the `used` ones come too, so that a search can adjust their ends.
    """
    low, high = np.quantile(values, [_BEYOND, 1 - _BEYOND])
    if not high > low:
        return []
    decade = 10 ** math.floor(math.log10((high - low) / _LIMITS))
    step = next(k * decade for k in (1, 2, 5, 10) if k * decade * _LIMITS >= high - low)
    roots = [Shape("sqrt", 0.0)] * bool(-step / 4 < low < high / 2)
    levels = np.quantile(values, np.linspace(0, 1, 21), method="nearest") / step
    if len(np.unique(levels.round(1))) <= _FREEDOM:
        return roots
    # No limit lies between levels at which the variable rests, since nothing there would place it.
    rounded = step * np.unique(levels.round())
    marks = rounded[(rounded > low + step / 2) & (rounded < high - step / 2)]
    middle = 0.0 if low < -step and high > step else step * round((low + high) / 2 / step)
    found = [Shape("limit", low=x) if x < middle else Shape("limit", high=x) for x in marks]
    for width in abs(marks - middle):
        found += [Shape(kind, middle - width, middle + width) for kind in ("limit", "tanh")]
    for shape, move in itertools.product(used, step / 10 * np.array(_MOVES)):
        for down, up in ((move, move), (-move, move)) if shape.fitted else ():
            found.append(Shape(shape.kind, shape.low + down, shape.high + up))
    # Rounded so that equal shapes compare equal, however they were reached.
    digits = 2 - round(math.log10(decade))
    found = [Shape(kind, *(round(float(x), digits) + 0.0 for x in ends)) for kind, *ends in found]
    found = [shape for shape in found if shape.low < min(shape.high, high) and shape.high > low]
    return found + roots
