"""Wild readings, such as −999 or a dropout to 0: the few that their neighbours contradict.

A divided difference through a sample and its neighbours removes a smooth signal. A sample is wild
if that is far larger than the differences that remain once it is left out, and than the signal's
own steps. A jump stays rough without any one sample, and a real spike has flanks.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import equinox as eqx
import numpy as np
from scipy.ndimage import maximum_filter1d
from scipy.special import ndtri, stdtrit

from jid.runtime.arrays import EPS, real_array
from jid.samples.frozen import frozen
from jid.samples.samples import Samples

# The chance that noise alone makes some sample of a series wild.
_FALSE_ALARM = 1e-3
# The usual difference is a low quantile in each block of so many, since each wild sample spoils
# several. It is then known as well as an RMS of that share of them.
_BLOCK, _QUANTILE = 48, 1 / 3
# Wild readings are few: at most this share of a series, and so many different ones in a row.
_LARGEST_SHARE, _LONGEST_BURST = 0.2, 3
# The faintest wild reading leaves three times this share of the step to it in its difference.
_SHARP = 0.1
# A field is read in parts of about so many samples, which a cache holds.
_AT_ONCE = 1 << 17


class Outlier(NamedTuple):
    """A reading that a fit left out. The first `run` is 0."""

    variable: str
    run: int
    time: float
    value: float


def wild_level(freedom: float, count: int) -> float:
    """How many deviations make one of `count` samples wild, if they have this `freedom`."""
    return float(-stdtrit(freedom, _FALSE_ALARM / 2 / count))


def wild(times: np.ndarray, values: np.ndarray, parts: int = 1) -> np.ndarray:
    """Which of the `values` are wild, if they are one of so many `parts`. NaN is none."""
    found, known = np.zeros(len(values), bool), np.flatnonzero(~np.isnan(values))
    # Repeats tell of rounding or of switching, whose steps are no sign of anything wild.
    steps = abs(np.diff(values[known]))
    rounding = 0.0 if steps.all() or not steps.any() else steps[steps > 0].min() / 2
    found[known] = _dropouts(values[known], rounding)
    # Two neighbours at nearly one time say nothing of a third, so they are also taken as even.
    spans = np.diff(times[known])
    uneven = len(spans) and spans.min() < np.median(spans) / _BLOCK
    for clock in (np.arange(float(len(times))), times) if uneven else (times,):
        if rounding:
            # A dropout that lasts is one wild value too.
            rest = known[~found[known]]
            firsts = rest[fresh := np.diff(values[rest], prepend=np.nan) != 0]
            apart = _standing_out(clock[firsts], values[firsts], rounding, parts)
            found[rest] = apart[fresh.cumsum() - 1]
        rest = known[~found[known]]
        found[rest] = _standing_out(clock[rest], values[rest], rounding, parts)
    return found & (found.sum() <= _LARGEST_SHARE * len(known))


def tamed(
    runs: Sequence[Samples],
    names: Collection[str],
    freezing: Collection[str] = (),
    driven: bool = False,
) -> tuple[list[Samples], list[Outlier]]:
    """The `runs` with NaN for each wild reading of some variables, and what those were.

    Those that may be `freezing` lose their `frozen` readings. A field is read line after line.
    """
    found, outliers = [], []
    for number, run in enumerate(runs):
        axis = run.axis_names.index("t") if "t" in run.axis_names else 0
        times, arrays = np.asarray(run.coordinates[axis], float), list(run.values)
        for place, name in enumerate(run.variable_names):
            values = np.asarray(arrays[place])
            mask = np.zeros(values.shape, bool)
            if name in names and values.ndim:
                mask = (
                    _wild_in_field(values) if values.ndim > 1 else wild(times, values.astype(float))
                )
            if name in freezing and values.ndim:
                mask |= frozen(values.ravel(), driven).reshape(values.shape)
            if mask.any():
                arrays[place] = real_array(np.where(mask, np.nan, values), name)
                readings = zip(times[mask.nonzero()[axis]], values[mask], strict=True)
                outliers += [Outlier(name, number, float(t), float(v)) for t, v in readings]
        found.append(eqx.tree_at(lambda run: run.values, run, tuple(arrays)))
    return found, outliers


def _wild_in_field(values: np.ndarray) -> np.ndarray:
    """It is read line after line. What stands out at a line's end must do so in that line alone."""

    def among(some: np.ndarray, parts: int = 1) -> np.ndarray:
        places = np.arange(float(some.size))
        return wild(places, some.ravel().astype(float), parts).reshape(some.shape)

    lines = values.reshape(-1, values.shape[-1])
    parts = np.array_split(lines, min(-(-lines.size // _AT_ONCE), len(lines)))
    found = np.concatenate([among(some, len(parts)) for some in parts])
    for row in np.flatnonzero(found[:, 0] | found[:, -1]):
        found[row] &= among(lines[row])
    return found.reshape(values.shape)


def _dropouts(values: np.ndarray, rounding: float) -> np.ndarray:
    """Exact zeros amid positive readings. Noise in proportion hides these from the differences."""
    found, positive = np.zeros(len(values), bool), np.flatnonzero(values > 0)
    if not 0 < len(values) - len(positive) <= _LARGEST_SHARE * len(values) or values.min() < 0:
        return found
    for place in np.flatnonzero(np.diff(positive) > 1):
        before, after = positive[place : place + 2]
        beside = values[[before, after]]
        # A signal that really touches zero falls towards it from both sides.
        smooth = np.all(values.take([before - 2, after + 2], mode="clip") > 2 * beside)
        if after - before <= _LONGEST_BURST + 1 and beside.min() > _BLOCK * rounding and not smooth:
            found[before + 1 : after] = True
    return found


def _standing_out(times: np.ndarray, values: np.ndarray, rounding: float, parts: int) -> np.ndarray:
    # A short series has too few differences of a high order that no wild sample spoils.
    count = len(values)
    order, half = (4, 2) if count >= _BLOCK else (2, 1)
    if count <= 2 * order + 1:
        return np.zeros(count, bool)
    # Plain differences serve wherever the times are even, at a tenth of the cost.
    rough = abs(np.diff(values, order)) / math.comb(2 * order, order) ** 0.5
    bends = np.diff(times, 2) != 0
    uneven = np.flatnonzero(np.any([bends[k : k + len(rough)] for k in range(order - 1)], axis=0))
    stencils = uneven + np.arange(order + 1)[:, None]
    rough[uneven] = _differences(list(times[stencils]), list(values[stencils]))
    blocks = -(-len(rough) // _BLOCK)
    width = min(_BLOCK, len(rough))
    # The last block ends with the series.
    grouped = np.r_[rough[: width * (blocks - 1)], rough[-width:]].reshape(blocks, width)
    usual = np.partition(grouped, low := int(_QUANTILE * width), axis=1)[:, low]
    usual = np.maximum(usual / ndtri((1 + _QUANTILE) / 2), rounding + 1e3 * EPS * abs(values).max())
    usual = np.pad(usual.repeat(width)[: len(rough)], half, "edge")
    level = wild_level(_QUANTILE * width, count * parts)
    rough, steps = np.pad(rough, half, "edge"), np.pad(abs(np.diff(values)), 1, "edge")
    # A wild reading makes a sharp corner, which a smooth signal has nowhere, however exact it is.
    sharp = rough > _SHARP * np.maximum(steps[:-1], steps[1:])
    suspect = (rough > level * usual) & maximum_filter1d(sharp, 2 * order + 1)

    # Suspects are cleared from the outside in, so that each is judged by near neighbours.
    for _ in range(_BLOCK):
        places, kept = np.flatnonzero(suspect), np.flatnonzero(~suspect)
        if not len(places) or len(kept) <= order:
            return np.zeros(count, bool)
        after = np.searchsorted(kept, places)
        first = (after - half).clip(0, len(kept) - order)
        through = [places, *(kept[first + k] for k in range(order))]
        first = np.minimum(after - order - 1, len(kept) - 2 * order - 2).clip(min=0)
        first = (first[:, None] + np.arange(order + 2)).clip(max=len(kept) - order - 1)
        around = [kept[first + k] for k in range(order + 1)]
        miss, rest = (
            _differences([times[k] for k in rows], [values[k] for k in rows])
            for rows in (through, around)
        )
        beside = (after[:, None] + [-2, 0]).clip(0, len(kept) - 2)
        steps = abs(values[kept[beside + 1]] - values[kept[beside]])
        nearby = np.maximum(usual[places], np.sqrt(np.mean(rest**2, axis=1)))
        agrees = miss <= np.maximum(level * nearby, steps.max(axis=1) / 2)
        if not agrees.any():
            break
        outermost = ~(suspect.take(places - 1, mode="clip") & suspect.take(places + 1, mode="clip"))
        burst_ready = np.bincount(after, agrees & outermost)[after] > 0
        suspect[places[agrees & (outermost | ~burst_ready)]] = False
    bursts = np.cumsum(~suspect)
    return np.asarray(suspect & (np.bincount(bursts, suspect)[bursts] <= _LONGEST_BURST))


def _differences(times: Sequence[np.ndarray], values: Sequence[np.ndarray]) -> np.ndarray:
    """The size of the divided differences through these points, in which white noise keeps its."""
    span, total, squares = times[-1] - times[0], np.zeros(()), np.zeros(())
    for place, (here, value) in enumerate(zip(times, values, strict=True)):
        weight = np.ones(())
        for there in (*times[:place], *times[place + 1 :]):
            weight = weight * span / (here - there)
        total, squares = total + weight * value, squares + weight**2
    return np.asarray(abs(total) / np.sqrt(squares))
