"""`Line`: the usable samples along one axis, in stretches between gaps, and local rules on them.

No shape here depends on a value. Samples that cannot be used move to the end and count for nothing.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np
from jax import Array

from jid.runtime.arrays import EPS, NumArray, mean_where, namespace, ratio
from jid.runtime.backend import if_any, stop_gradient, surely, totals, while_loop
from jid.runtime.sparse import Operator, by_rows
from jid.samples.quadrature import (
    WIDEST,
    Quadrature,
    difference_weights,
    even_difference_weights,
    lagrange,
)
from jid.samples.tables import Tabulated

# Weights for each stencil, from its nodes and from which of them are used.
Weigh = Callable[[NumArray, NumArray], NumArray]

MIN_SAMPLES = 8
# The usual step is the upper quartile of those around it: the 16th shortest of 21.
_NEIGHBOURS, _USUAL = 21, 16
# A gap is this many usual steps. Across less than the second, a polynomial would magnify noise.
_GAP, _CROWDED = 3.2, 0.3
_ABRUPT, _OFTEN = 2.5, 0.02


class Line(NamedTuple):
    """Each array has an entry for each sample. One that is not usable is a stretch by itself.

    Attributes:
        source: The sample's place in the record.
        first, last: The ends of its stretch.
        position, unit: Its time since the start of the stretch, in the stretch's mean steps.
        even: Whether steps differ only by the rounding of the times. Then positions are whole.
        clock_error: That rounding, relative to the longest stretch.
        tabular: For a traced line of one stretch that has tables, whether they serve it.
    """

    source: NumArray
    times: NumArray
    first: NumArray
    last: NumArray
    position: NumArray
    unit: NumArray
    even: NumArray
    clock_error: NumArray
    tabular: NumArray | np.bool_ | None = None

    @property
    def size(self) -> int:
        return len(self.times)

    @property
    def entries(self) -> NumArray:
        return namespace(self.times).arange(self.size)

    @property
    def usable(self) -> NumArray:
        return self.last > self.first

    @property
    def steps(self) -> NumArray:
        """The change in position to the next sample of the stretch; zero at its end."""
        return self.position[(self.entries + 1).clip(max=self.last)] - self.position

    @property
    def mean_step(self) -> NumArray:
        return mean_where(self.unit, self.usable)

    @property
    def erratic(self) -> NumArray:
        """Whether steps change so abruptly, and so often, that wide stencils may magnify noise."""
        steps = self.steps
        before, after = steps[:-1], steps[1:]
        abrupt = (before > _ABRUPT * after) | (after > _ABRUPT * before)
        return mean_where(abrupt, before * after > 0) > _OFTEN

    def near_ends(self, reach: int) -> NumArray:
        return (self.entries < self.first + reach) | (self.entries > self.last - reach)

    def stencils(
        self,
        rule: Quadrature,
        weigh: Weigh,
        anchors: NumArray | None = None,
        at: NumArray | None = None,
    ) -> tuple[NumArray, NumArray]:
        """`(width, n)` samples around each anchor, by default each sample, and their weights.

        Nodes count from the anchor in the steps after it, or in positions from the times `at`.
        """
        xp, anchors = namespace(self.times), self.entries if anchors is None else anchors
        first, last = self.first[anchors], self.last[anchors]
        widths = xp.minimum(rule.width, last - first + 1 - rule.spare).clip(min=1)
        behind = (anchors - first) % 2 if rule.paired else (widths - 1) // 2
        starts = xp.clip(anchors - behind, first, last + 1 - widths)
        places = np.arange(WIDEST if isinstance(rule.width, Array) else int(rule.width))[:, None]
        samples, used = starts + xp.minimum(places, widths - 1), places < widths
        if at is None and surely(self.even):
            _, examples, kinds = np.unique((anchors - starts) * 32 + widths, True, True)
            nodes = (samples[:, examples] - anchors[examples]).astype(float)
            return samples, weigh(nodes, used[:, examples]).take(kinds, axis=-1)
        nodes = self.position[samples] - self.position[anchors]
        if at is None:
            return samples, weigh(nodes / self.reach[anchors], used)
        return samples, weigh(nodes - (at - self.times[anchors]) / self.unit[anchors], used)

    @property
    def reach(self) -> NumArray:
        """The step after each sample, or a mean one where there is none."""
        return self.steps + (self.entries == self.last)

    def operator(self, samples: NumArray, weights: NumArray) -> Operator:
        """The matrix with a row for each stencil."""
        return by_rows(weights, samples, self.size)

    def tabulated(self, make: Callable[["Line"], Operator], power: int = 0) -> Operator:
        """What `make` gives for this line. On even times, that scales as this power of the step."""
        if self.tabular is None:
            return make(self)
        table, factor = make(even_line(self.size)), self.unit[0] ** power
        return Tabulated(self.tabular, table, factor, lambda: make(self._replace(tabular=None)))

    def differences(self, order: int) -> Operator:
        """Divided differences around each sample, scaled to pass white noise at its own size."""
        rule = Quadrature(order + 1, spare=1)
        return self.tabulated(lambda line: line.operator(*line.stencils(rule, difference_weights)))

    def spaced(self, starts: NumArray, lags: NumArray, order: int) -> tuple[NumArray, NumArray]:
        """`order` + 1 samples `lags` apart from each start, and whether they share a stretch."""
        places = np.arange(order + 1).reshape(-1, *[1] * np.ndim(starts + lags))
        samples = namespace(self.times).asarray(starts + lags * places)
        return samples.clip(max=self.size - 1), samples[-1] <= self.last[starts]

    def spaced_weights(self, samples: NumArray, inside: NumArray) -> NumArray:
        """Those of `differences` on such samples."""
        xp, flat = namespace(self.times), samples.reshape(len(samples), -1)
        places = np.arange(len(samples))[:, None]
        if surely(self.even):
            weights = even_difference_weights(len(samples) - 1)
            return weights.reshape(-1, *[1] * (samples.ndim - 1))
        nodes = xp.where(inside.ravel(), self.position[flat], places)
        return difference_weights(nodes, places >= 0).reshape(samples.shape)

    def integrals(
        self,
        rule: Quadrature,
        places: np.ndarray,
        weights: np.ndarray,
        chosen: NumArray | slice = slice(None),
    ) -> tuple[NumArray, NumArray]:
        """`stencils` for a Gauss rule in each step: each sample's weight at each of its places."""

        def weigh(nodes: NumArray, used: NumArray) -> NumArray:
            return weights[:, None] * lagrange(nodes, used, places)

        samples, basis = self.stencils(rule, weigh, self.entries[chosen])
        return samples, basis * (self.steps * self.unit)[chosen]

    def stretches(self) -> list[np.ndarray]:
        """For a known line, the places in the record of each stretch."""
        starts = np.unique(self.first[self.usable])
        return [np.asarray(self.source[start : self.last[start] + 1]) for start in starts]


def line_of(
    times: NumArray, labels: NumArray | None = None, kept: NumArray | None = None, eps: float = EPS
) -> Line:
    """The `kept` samples, with a stretch for each of the `labels`, which never fall.

    By default all samples make one stretch. The times were stored to a relative `eps`.
    """
    xp, size = namespace(times), len(times)
    source, first, last = _packed(xp, size, labels, kept)
    times, counted = times[source], xp.arange(size) - first
    spans = times[last] - times[first]
    unit = xp.where(last > first, spans, 1.0) / (last - first).clip(min=1)
    position, rounding = (times - times[first]) / unit, eps * xp.abs(stop_gradient(times)).max()
    off = stop_gradient(position - counted)
    even = (xp.abs(off) * unit <= 2 * rounding).all()
    clock_error = ratio(rounding, stop_gradient(spans).max())
    return Line(source, times, first, last, position - even * off, unit, even, clock_error)


def even_line(size: int) -> Line:
    """A known one, with steps of one."""
    return line_of(np.arange(float(size)))


def cut(
    times: NumArray, runs: NumArray | None = None, known: NumArray | None = None, eps: float = EPS
) -> Line:
    """The `known` samples of each run, cut at gaps, without crowded ones and short stretches."""
    xp, size = namespace(times), len(times)
    source, first, last = _packed(xp, size, runs, known)
    packed, entries = stop_gradient(times)[source], xp.arange(size)
    steps, around = _steps_around(packed, first, last)
    starts = (entries == first) | xp.roll(_is_gap(steps, around), 1)
    labels = xp.cumsum(starts) - 1
    roomy = totals(last > first, labels, size)[labels] >= 2 * MIN_SAMPLES

    def crowded(kept: NumArray, before: NumArray) -> NumArray:
        return kept & roomy & ~starts & _is_crowded(packed - packed[before], around[:, before])

    def thinned(state: tuple[NumArray, NumArray, NumArray]) -> tuple[NumArray, NumArray, NumArray]:
        kept, before, close = state
        dropped = close & ~close[before]
        kept, before = kept & ~dropped, xp.where(dropped[before], before[before], before)
        return kept, before, crowded(kept, before)

    start = last > first, (entries - 1).clip(min=0)
    kept = while_loop(lambda state: state[2].any(), thinned, (*start, crowded(*start)))[0]
    line = line_of(times[source], labels, long_enough(labels, kept), eps)
    return line._replace(source=source[line.source])


def long_enough(labels: NumArray, kept: NumArray) -> NumArray:
    return kept & (totals(kept, labels, len(labels))[labels] >= MIN_SAMPLES)


def is_unbroken(times: NumArray) -> NumArray:
    """Whether `cut` would leave these times as they are."""
    xp, size, times = namespace(times), len(times), stop_gradient(times)

    def unbroken() -> NumArray:
        steps, around = _steps_around(times, *_packed(xp, size)[1:])
        crowded = _is_crowded(steps, around)[:-1].any() & (size >= 2 * MIN_SAMPLES)
        return xp.asarray(~_is_gap(steps, around).any() & ~crowded)

    steps = xp.diff(times)
    return if_any(~(steps.max() <= 2 * steps.min()), unbroken, lambda: xp.asarray(True))[()]


def _packed(
    xp: ModuleType, size: int, labels: NumArray | None = None, kept: NumArray | None = None
) -> tuple[NumArray, NumArray, NumArray]:
    """`source`, `first` and `last`. What is not kept repeats the first sample that is."""
    entries = xp.arange(size)
    if labels is None and kept is None:
        return entries, 0 * entries, xp.full(size, size - 1)
    labels, kept = 0 * entries if labels is None else labels, entries >= 0 if kept is None else kept
    source, present = xp.argsort(~kept, stable=True), entries < kept.sum()
    labels = xp.where(present, labels[source], 0)
    counts = totals(present, labels, size).astype(int)
    ends = xp.cumsum(counts)[labels]
    first, last = (xp.where(present, end, entries) for end in (ends - counts[labels], ends - 1))
    return xp.where(present, source, source[0]), first, last


def _steps_around(times: NumArray, first: NumArray, last: NumArray) -> tuple[NumArray, NumArray]:
    """The step after each sample, and its neighbours, mirrored at the ends of a run."""
    xp = namespace(times)
    entries = xp.arange(len(times))
    steps = times[xp.minimum(entries + 1, last)] - times
    if surely(steps.max() <= 2 * steps[entries < last].min(initial=np.inf) if xp is np else False):
        return steps, steps[None]
    places = entries + np.arange(_NEIGHBOURS)[:, None] - _NEIGHBOURS // 2
    places = xp.maximum(places, 2 * first - 1 - places)
    places = xp.minimum(places, 2 * last - 1 - places)
    return steps, steps[xp.maximum(places, first)]


def _is_gap(steps: NumArray, around: NumArray) -> NumArray:
    return (_GAP * around < steps).sum(axis=0) >= _USUAL


def _is_crowded(steps: NumArray, around: NumArray) -> NumArray:
    return (_CROWDED * around > steps).sum(axis=0) > _NEIGHBOURS - _USUAL
