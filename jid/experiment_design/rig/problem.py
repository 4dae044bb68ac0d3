"""`Problem`: from batches of design vectors to their runs, their worth and its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from jid.experiment_design.lanes import Lanes
from jid.experiment_design.rig import grid
from jid.experiment_design.rig.merit import Criterion, Merit, Trial
from jid.experiment_design.rig.plant import Course, Plant, Steps
from jid.experiment_design.rig.scales import Scales
from jid.experiment_design.rig.space import Space
from jid.runtime.devices import Devices

# Sweeps go in blocks of this many steps, so that all grids share one compilation.
_BLOCK = 256
_IMAGINARY = 1e-30
# A few members reach about 1.4 standard deviations. Limits allow twice that, up to this share.
_WIDEST_MARGIN = 0.02


class Swept(NamedTuple):
    """For each vector and member: the course at the `nodes`, and each sensor's information."""

    nodes: np.ndarray
    course: Course
    information: np.ndarray


class Judged(NamedTuple):
    """Each vector's criterion over all members, and how far it passes each low and high limit.

    A run that fails has infinite ones. `information` is that of the first member.
    """

    values: np.ndarray
    excess: np.ndarray
    information: np.ndarray

    @property
    def allowed(self) -> np.ndarray:
        """A state may start on its limit, to within rounding."""
        return np.isfinite(self.values) & np.all(self.excess <= 1e-9, axis=(1, 2))

    @property
    def best(self) -> int:
        """The place of the best vector that is allowed, or else of the nearest that ran."""
        passed = np.where(self.allowed, 0.0, self.excess.max(axis=(1, 2), initial=0.0))
        return int(np.lexsort([self.values, passed, np.isinf(self.values)])[0])


@dataclass(frozen=True, eq=False)
class Problem:
    """A member is a plausible model: a row of its starts, and then its parameters.

    Attributes:
        tangents: The derivatives of the start by the unknowns.
        ends, sizes: `(2, limits)` for what the plant watches, and the unit of each.
    """

    plant: Plant
    criterion: Criterion
    space: Space
    scales: Scales
    tangents: np.ndarray
    ends: np.ndarray
    sizes: np.ndarray
    devices: Devices

    @cached_property
    def nodes(self) -> np.ndarray:
        return self.scales.nodes([own.switches for own in self.space.waveforms])

    def sweep(
        self, vectors: np.ndarray, members: np.ndarray, finer: int = 1, slopes: bool = False
    ) -> Swept:
        """Steps that are `finer` than the search's also land on every sample."""
        nodes, space, exact = self.nodes, self.space, finer > 1
        if exact:
            chosen = space.times(vectors)[0].ravel()
            stops = [own.switches for own in space.waveforms]
            nodes = self.scales.nodes([*stops, chosen, self.scales.times], finer)
        times, lengths = grid.padded(nodes, -(-len(nodes) // _BLOCK) * _BLOCK)
        matrices = [own.to_steps(times, lengths, exact) for own in space.waveforms]
        trial = self._trial(vectors, space.tables(vectors, exact), matrices, nodes, len(times))
        trial, values = self._crossed(trial, members)
        lanes, parts, information = len(values), [], 0.0
        carry = trial.start, np.broadcast_to(self.tangents, (lanes, *self.tangents.shape))
        for own in (slice(first, first + _BLOCK) for first in range(0, len(times), _BLOCK)):
            t, h = (np.broadcast_to(each[own], (lanes, _BLOCK)) for each in (times, lengths))
            carry, course = self._plant((*carry, values, Steps(t, h, trial.inputs[:, :, own])))
            rows = course.slopes.swapaxes(1, 2)
            information += (rows.mT * trial.weights[:, own].mT[:, :, None]) @ rows
            parts.append(course if slopes else course._replace(slopes=course.slopes[..., :0]))

        def apart(array: Any) -> np.ndarray:
            return np.reshape(array, (len(vectors), len(members), *array.shape[1:]))

        whole = (np.concatenate(own, axis=1)[:, : len(nodes)] for own in zip(*parts, strict=True))
        return Swept(nodes, Course(*map(apart, whole)), apart(information))

    def excess(self, swept: Swept) -> np.ndarray:
        """`(vectors, 2, limits)`, for the worst member and a little beyond."""
        signed = np.moveaxis(swept.course.watched, 2, -1)[:, :, :, None] * np.array([[[-1]], [[1]]])
        # A jump of an input may make a step end on a value that the next does not start from.
        peaks = np.maximum(grid.highest(swept.nodes, signed[:, :, 0]), signed[:, :, 1].max(axis=-1))
        worst = peaks.max(axis=1)
        beyond = np.minimum((worst - peaks[:, 0]) / self.sizes, _WIDEST_MARGIN)
        excess = (worst - self.ends * [[-1], [1]]) / self.sizes + beyond
        return np.where(np.isnan(excess), np.inf, excess)

    def judge(self, vectors: np.ndarray, members: np.ndarray, finer: int = 1) -> Judged:
        """With `finer` steps, the excess allows for their error too."""
        swept = self.sweep(vectors, members, finer)
        information, excess = swept.information.sum(axis=2), self.excess(swept)
        if finer > 2 and self.sizes.size:
            excess += np.nan_to_num(
                abs(excess - self.excess(self.sweep(vectors, members, finer // 2)))
            )
        finite = np.isfinite(information).all(axis=(2, 3), keepdims=True)
        values = self.criterion(np.where(finite, information, 0.0))
        values = np.where(finite[..., 0, 0] & ~np.isnan(values), values, np.inf)
        return Judged(logsumexp(values, axis=1, b=1 / len(members)), excess, information[:, 0])

    def loss(
        self, vectors: np.ndarray, members: np.ndarray, ends: np.ndarray, strength: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The criterion plus a penalty for passing each vector's own `ends`, and its gradient."""
        space, (merit, matrices, count) = self.space, self._search
        tables = space.tables(vectors)
        trial, values = self._crossed(
            self._trial(vectors, tables, matrices, self.nodes, count, smooth=True), members
        )
        losses, slopes = merit(
            (trial, values, ends.repeat(len(members), 0), np.full(len(values), strength))
        )
        losses = losses.reshape(len(vectors), -1)
        shares = np.exp(losses - (worst := losses.max(axis=1))[:, None])
        losses, shares = (
            worst + np.log(shares.mean(axis=1)),
            shares / shares.sum(axis=1, keepdims=True),
        )

        def averaged(own: np.ndarray) -> np.ndarray:
            if len(members) == 1:
                return own
            return np.einsum("vm,vm...->v...", shares, own.reshape(*shares.shape, *own.shape[1:]))

        gradients, by_inputs = np.zeros_like(vectors), averaged(slopes.inputs)
        for place, (waveform, table) in enumerate(zip(space.waveforms, tables, strict=True)):
            by_table = by_inputs[:, place].reshape(len(vectors), -1) @ matrices[place]
            penalty, by_penalty = waveform.penalty(table)
            by_table = by_table * (table == waveform.clipped(table)) + strength * by_penalty
            gradients[:, space.inputs[place]] = waveform.pulled_back(by_table)
            losses += strength * penalty
        gradients[:, space.start] = np.nan_to_num(space.half) * averaged(slopes.start)
        times, rates = space.times(vectors)
        if times.size:
            by_node = np.vecdot(averaged(slopes.weights), vectors[:, None, space.sensors])
            places, weights = grid.cubic_weights(self.nodes, times + 1j * _IMAGINARY * rates)
            around = by_node[np.arange(len(vectors))[:, None, None], places]
            gradients[:, space.timing] = np.vecdot(around, weights.imag) / _IMAGINARY
        fine = np.isfinite(losses + gradients.sum(axis=1))
        return np.where(fine, losses, np.inf), np.where(fine[:, None], gradients, 0.0)

    @cached_property
    def _plant(self) -> Lanes:
        return Lanes(self.plant, self.devices)

    @cached_property
    def _search(self) -> tuple[Lanes, list[Any], int]:
        """A few lengths in each octave serve all grids, so that a like problem compiles nothing."""
        quantum = 2 ** max(len(self.nodes).bit_length() - 4, 0)
        times, lengths = grid.padded(self.nodes, -(-len(self.nodes) // quantum) * quantum)
        merit = Merit(self.plant, self.criterion, times, lengths, self.tangents, self.sizes)
        matrices = [own.to_steps(times, lengths) for own in self.space.waveforms]
        return Lanes(merit, self.devices), matrices, len(times)

    def _trial(
        self,
        vectors: np.ndarray,
        tables: Sequence[np.ndarray],
        matrices: Sequence[Any],
        nodes: np.ndarray,
        count: int,
        smooth: bool = False,
    ) -> Trial:
        space, inputs = self.space, np.empty((len(vectors), len(tables), count, 3))
        for place, (waveform, table) in enumerate(zip(space.waveforms, tables, strict=True)):
            inputs[:, place] = (matrices[place] @ waveform.clipped(table).T).T.reshape(-1, count, 3)
        if not (times := space.times(vectors)[0]).size:
            own = nodes is self.nodes
            weights = self._even if own else grid.counts(nodes, self.scales.times[None])
        elif smooth:
            weights = grid.shared_out(*grid.cubic_weights(nodes, times), len(nodes))
        else:
            weights = grid.counts(nodes, times)
        each = np.zeros((len(vectors), count, space.sensors.stop - space.sensors.start))
        each[:, : len(nodes)] = weights[..., None] * vectors[:, None, space.sensors]
        return Trial(space.starts(vectors), inputs, each)

    @cached_property
    def _even(self) -> np.ndarray:
        return grid.counts(self.nodes, self.scales.times[None])

    def _crossed(self, trial: Trial, members: np.ndarray) -> tuple[Trial, np.ndarray]:
        """A lane for each vector and member, and its parameters."""
        own, values = np.split(
            np.tile(members, (len(trial.start), 1)), [len(self.tangents)], axis=1
        )
        if len(members) > 1:
            trial = Trial(*(part.repeat(len(members), axis=0) for part in trial))
        return trial._replace(start=np.where(np.isnan(trial.start), own, trial.start)), values
