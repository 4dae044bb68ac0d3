"""`Line`: the stretches of one or many runs laid end to end, and local rules within each."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy.ndimage import percentile_filter
from scipy.sparse import csr_array

from jid.runtime.arrays import EPS
from jid.samples.quadrature import difference_weights, lagrange, slope_weights

# Weights, with the stencil as their last axis, from nodes in units of the local step.
Rule = Callable[[np.ndarray], np.ndarray]

MIN_SAMPLES = 8
# A gap is a step this many times the upper quartile of the steps around it.
_GAP, _NEIGHBOURS = 3.2, 21
_CROWDED = 0.3
_ABRUPT, _OFTEN = np.log(2.5), 0.02
_CHUNK = 1 << 14


def gaps(times: np.ndarray) -> np.ndarray:
    """The indices of the samples that come just after a gap."""
    steps = np.diff(times)
    return 1 + np.flatnonzero(steps > _GAP * _usual(steps))


def stretches(times: np.ndarray, values: np.ndarray | float = 0.0) -> list[np.ndarray]:
    """The indices of the `values` that are not NaN, cut at gaps, without the shortest pieces."""
    places = np.flatnonzero(~np.isnan(np.broadcast_to(values, times.shape)))
    parts = np.split(places, gaps(times[places]))
    return [part[_spaced(times[part])] for part in parts if len(part) >= MIN_SAMPLES]


def overlap(times: np.ndarray, cuts: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
    """The samples of the densest variable that lie within a stretch of every other."""
    if not all(cuts):
        return []
    densest = max(cuts, key=lambda cut: sum(map(len, cut))) if cuts else stretches(times)
    places = np.concatenate([np.zeros(0, int), *densest])
    inside, label = np.ones(len(places), bool), np.zeros(len(places), int)
    for cut in [densest, *cuts]:
        which = np.searchsorted([stretch[0] for stretch in cut], places, side="right") - 1
        inside &= (which >= 0) & (places <= np.array([stretch[-1] for stretch in cut])[which])
        label += which
    parts = np.split(places[inside], 1 + np.flatnonzero(np.diff(label[inside])))
    return [part for part in parts if len(part) >= MIN_SAMPLES]


def _usual(steps: np.ndarray) -> np.ndarray:
    even = steps.size == 0 or steps.max() <= 2 * steps.min()
    return steps if even else percentile_filter(steps, 75, _NEIGHBOURS)


def _spaced(times: np.ndarray) -> np.ndarray:
    """Leave out samples that crowd the one before: a polynomial through both magnifies noise."""
    kept, least = np.arange(len(times)), _CROWDED * _usual(np.diff(times))
    while True:
        crowded = np.r_[False, np.diff(times[kept]) < least[kept[:-1]]]
        # Of neighbours that are all crowded, every second goes.
        index = np.arange(len(kept))
        dropped = (index - np.maximum.accumulate(index * ~crowded)) % 2 == 1
        if not dropped.any() or len(kept) - dropped.sum() < MIN_SAMPLES:
            return kept
        kept = kept[~dropped]


def along(matrix: np.ndarray | csr_array, values: np.ndarray, axis: int) -> np.ndarray:
    """The matrix applied to one axis of an array."""
    if isinstance(matrix, np.ndarray):
        if axis == values.ndim - 1:
            flat = values.reshape(-1, values.shape[-1]) @ matrix.T
        else:
            flat = matrix @ values.reshape(
                -1, values.shape[axis], np.prod(values.shape[axis + 1 :])
            )
        return flat.reshape(*values.shape[:axis], len(matrix), *values.shape[axis + 1 :])
    moved = np.moveaxis(values, axis, 0)
    result = matrix @ moved.reshape(len(moved), -1)
    return np.moveaxis(result.reshape(-1, *moved.shape[1:]), 0, axis)


class Line:
    """Stretches of the given `lengths`, whose `times` were stored to a relative `eps`."""

    def __init__(self, times: np.ndarray, lengths: np.ndarray, eps: float = EPS) -> None:
        self.times, self.lengths = times, np.asarray(lengths)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.stretch = np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)
        first, last = times[self.starts], times[self.starts + self.lengths - 1]
        self.spans = last - first
        index = np.arange(len(times)) - self.starts[self.stretch]
        ideal = index * (self.spans / (self.lengths - 1))[self.stretch]
        elapsed, rounding = times - first[self.stretch], eps * np.abs(times).max()
        # Steps that differ only by the rounding of the times were even.
        self.even = bool(np.abs(elapsed - ideal).max() <= 2 * rounding)
        self.position = ideal if self.even else elapsed
        self.clock_error = float(rounding / self.spans.max())
        self._differences: dict[tuple[int, int], csr_array] = {}

    def __len__(self) -> int:
        return len(self.times)

    @cached_property
    def steps(self) -> np.ndarray:
        """The step after each sample; at the end of a stretch, the one before it."""
        steps, ends = np.diff(self.position, append=0.0), self.starts + self.lengths - 1
        steps[ends] = steps[ends - 1]
        return steps

    @property
    def erratic(self) -> bool:
        """Whether steps change so abruptly, and so often, that wide stencils may magnify noise."""
        return not self.even and np.mean(np.abs(np.diff(np.log(self.steps))) > _ABRUPT) > _OFTEN

    def near_ends(self, reach: int) -> np.ndarray:
        index = np.arange(len(self)) - self.starts[self.stretch]
        return (index < reach) | (index >= self.lengths[self.stretch] - reach)

    def rules(
        self,
        anchors: np.ndarray,
        width: int,
        rule: Rule,
        spare: int = 0,
        origins: np.ndarray | None = None,
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For a few anchors at a time: their places among the `anchors`, stencils and weights.

        A stencil has `width` samples around its anchor, or the stretch's less `spare`. Nodes count
        from the anchor, or from `origins`, which are times.
        """
        widths = np.minimum(width, self.lengths - spare)
        for start in range(0, len(anchors), _CHUNK):
            owners = self.stretch[anchors[start : start + _CHUNK]]
            for own in np.unique(widths[owners[0] : owners[-1] + 1]):
                places = start + np.flatnonzero(widths[owners] == own)
                centres = anchors[places]
                low = self.starts[self.stretch[centres]]
                high = low + self.lengths[self.stretch[centres]] - own
                stencils = np.clip(centres - (own - 1) // 2, low, high)[:, None] + np.arange(own)
                shifts = None if origins is None else origins[places] - self.times[centres]
                yield places, stencils, self._weights(stencils, centres, rule, shifts)

    def matrix(
        self,
        anchors: np.ndarray,
        width: int,
        rule: Rule,
        spare: int = 0,
        origins: np.ndarray | None = None,
    ) -> csr_array:
        """The same as a sparse matrix, with a row for each anchor."""
        weights, columns = (
            np.zeros((len(anchors), width)),
            np.zeros((len(anchors), width), np.int32),
        )
        for places, stencils, own in self.rules(anchors, width, rule, spare, origins):
            # The padding of a narrow stencil must not touch another stretch, even with no weight.
            columns[places] = stencils[:, :1]
            weights[places, : own.shape[1]], columns[places, : own.shape[1]] = own, stencils
        return self._sparse(weights, columns)

    def slopes(self, width: int, spare: int) -> csr_array:
        """The slope at each sample of the polynomial through its neighbours."""
        matrix = self.matrix(np.arange(len(self)), width, slope_weights, spare)
        matrix.data /= np.repeat(self.steps, width)
        return matrix

    def interpolation(
        self, anchors: np.ndarray, at: np.ndarray, width: int, spare: int
    ) -> csr_array:
        """The values at the times `at`, each of which lies in the step after its anchor."""
        return self.matrix(anchors, width, lambda x: lagrange(x, np.zeros(1))[:, 0], spare, at)

    def differences(self, values: np.ndarray, axis: int, order: int) -> np.ndarray:
        """Divided differences around each sample, scaled to pass white noise at its own size."""
        if (order, 0) not in self._differences:
            everywhere = np.arange(len(self))
            self._differences[order, 0] = self.matrix(everywhere, order + 1, difference_weights, 1)
        return along(self._differences[order, 0], values - values.mean(), axis)

    def by_stride(self, values: np.ndarray, axis: int, order: int) -> np.ndarray:
        """The RMS difference on every sample, every second, every fourth, and so on."""
        strides = [2**power for power in range(32) if self.lengths.max() // 2**power >= order + 4]
        centred = values - values.mean()
        rough = (along(self._thinned(order, stride), centred, axis) for stride in strides)
        return np.array([np.sqrt(np.mean(each**2)) for each in rough])

    def forget(self) -> None:
        """Free the matrices of differences."""
        self._differences.clear()

    def _thinned(self, order: int, stride: int) -> csr_array:
        if (order, stride) not in self._differences:
            hop = max(order // 3, 1)
            counts = np.maximum(((self.lengths - 1) // stride - order) // hop + 1, 0)
            turns = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
            firsts = np.repeat(self.starts, counts) + stride * hop * turns
            # A few thousand stencils, spread over the record, fix an RMS well enough.
            firsts = firsts[:: max(len(firsts) // _CHUNK, 1)]
            stencils = firsts[:, None] + stride * np.arange(order + 1)
            weights = self._weights(stencils, firsts, difference_weights, None)
            self._differences[order, stride] = self._sparse(weights, stencils)
        return self._differences[order, stride]

    def _weights(
        self, stencils: np.ndarray, anchors: np.ndarray, rule: Rule, shifts: np.ndarray | None
    ) -> np.ndarray:
        if self.even and shifts is None:
            _, distinct, which = np.unique(stencils[:, 0] - anchors, True, True)
            return rule((stencils[distinct] - anchors[distinct, None]).astype(float))[which]
        origins = self.position[anchors] + (0.0 if shifts is None else shifts)
        # With the long axis innermost, NumPy's loops are several times as fast.
        return rule(((self.position[stencils.T.copy()] - origins) / self.steps[anchors]).T)

    def _sparse(self, weights: np.ndarray, columns: np.ndarray) -> csr_array:
        rows = np.arange(0, weights.size + 1, weights.shape[1], dtype=columns.dtype)
        return csr_array((weights.ravel(), columns.ravel(), rows), (len(weights), len(self)))
