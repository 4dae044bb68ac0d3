"""`RigExperiment`: from batches of design vectors to their runs, their worth and its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jaxtyping import Float, PyTree
from scipy.special import logsumexp

from jid.experiment_design.lanes import Lanes, in_each_lane
from jid.experiment_design.limits import OUTWARD, Limits
from jid.experiment_design.rig.grid import Schedule, around, highest
from jid.experiment_design.rig.information import Goal
from jid.experiment_design.rig.plant import Plant, Trajectory, unknown_lags
from jid.experiment_design.rig.scales import Scales
from jid.experiment_design.rig.space import RunSpace
from jid.experiment_design.search import Judged
from jid.formula.dynamics import Dynamics
from jid.integrate.fixed import FixedSteps, Recall
from jid.runtime.arrays import ratio
from jid.runtime.batches import in_chunks, rows_of
from jid.runtime.devices import Devices

# Sweeps go in blocks of this many steps, so that all grids share one compilation.
_BLOCK = 256
# Vectors are judged in groups that have no more slopes than this.
_MOST_SLOPES = 1 << 24
# A few members reach about 1.4 standard deviations. Limits allow twice that, up to this share.
_WIDEST_MARGIN = 0.02
# From the values at a step's start, middle and end, and just before it, to its row for the plant.
_TAYLOR = np.array([[1.0, 0, 0, 0], [-3, 4, -1, 0], [2, -4, 2, 0], [0, 0, 0, 1]])


class StepGrid(NamedTuple):
    """`steps` go on past the last of the `nodes`, with no length.

    Attributes:
        inputs: For each forcing that is an input: the place of that, and the sparse matrix from
            its table to the forcing's rows.
        dense: Whether those are the tables for limits that must hold.
    """

    nodes: np.ndarray
    steps: FixedSteps
    schedule: Schedule
    inputs: dict[str, tuple[int, scipy.sparse.csr_array]]
    dense: bool


class Swept(NamedTuple):
    """For each vector and member: the run at the nodes, and the moments of each sensor."""

    run: Trajectory
    moments: np.ndarray


class Trial(NamedTuple):
    """What a design varies smoothly. The sample `times` are in order."""

    start: Float[np.ndarray, "*lanes states"]
    inputs: dict[str, Float[np.ndarray, "*lanes steps row"]]
    times: Float[np.ndarray, "*lanes times"]


class Merit(eqx.Module):
    """The criterion of a trial plus the penalty for passing limits, and the gradient of that."""

    plant: Plant
    goal: Goal
    steps: FixedSteps
    schedule: Schedule
    depth: int = eqx.field(static=True)

    def __call__(self, lane: tuple[Trial, PyTree]) -> tuple[Array, Trial]:
        trial, (values, places, sensors, limits, strength) = lane

        def loss(trial: Trial) -> Array:
            steps = self.steps._replace(forcings=trial.inputs)
            start = self.plant.begun(trial.start, self.depth)
            *_, slopes, watched = self.plant((start, values, steps))[1]
            moments = self.schedule.moments(slopes, trial.times, places)
            value = self.goal(jnp.tensordot(sensors, moments, 1), guarded=True)
            return value + strength * limits.penalty(list(watched.T))

        return jax.value_and_grad(loss)(trial)


@dataclass(frozen=True, eq=False)
class RigExperiment:
    """A member is a plausible model: a row of its starts, and then its parameters.

    Attributes:
        limits: Those of what the plant watches.
        memory: The time over which each sensor's noise stays correlated.
    """

    plant: Plant
    goal: Goal
    space: RunSpace
    scales: Scales
    limits: Limits
    memory: np.ndarray
    devices: Devices

    @property
    def field(self) -> Dynamics:
        return self.plant.stepper.field

    @cached_property
    def grid(self) -> StepGrid:
        """The search's steps."""
        return self._grid(self._nodes(1), _BLOCK, dense=False)

    def finer_grid(self, finer: int, vectors: np.ndarray) -> StepGrid:
        """Steps that are `finer` than the search's, and land on every row of the run's table."""
        rows = self.scales.times, *(waveform.switches for waveform in self.space.waveforms)
        nodes = self._nodes(finer, *rows, self.space.times(vectors)[0].ravel())
        return self._grid(nodes, _BLOCK, dense=True)

    def sweep(
        self, vectors: np.ndarray, members: np.ndarray, grid: StepGrid | None = None
    ) -> Swept:
        grid, shape = grid or self.grid, (len(vectors), len(members))
        trial, values = self.trial(vectors, members, grid, self.space.tables(vectors, grid.dense))
        start, tangents = self.plant.begun(trial.start.T, _depth(grid.steps))
        start = jax.tree.map(lambda leaf: np.moveaxis(np.asarray(leaf), -1, 0), start)
        carried, blocks = (start, in_each_lane(tangents, len(values))), []
        steps = in_each_lane(grid.steps, len(values))._replace(forcings=trial.inputs)
        for first in range(0, len(grid.steps.times), _BLOCK):
            block = jax.tree.map(lambda leaf, at=first: leaf[:, at : at + _BLOCK], steps)
            carried, run = self._plant((carried, values, block))
            blocks.append(run)
        run = Trajectory(*(np.concatenate(parts, axis=1) for parts in zip(*blocks, strict=True)))
        moments = grid.schedule.moments(run.slopes, trial.times, around(grid.nodes, trial.times))
        parts = *(part[:, : len(grid.nodes)] for part in run), np.asarray(moments)
        *apart, moments = (part.reshape(*shape, *part.shape[1:]) for part in parts)
        return Swept(Trajectory(*apart), moments)

    def judge(self, vectors: np.ndarray, members: np.ndarray, grid: StepGrid) -> Judged:
        """The criterion is the logarithm of the members' mean error."""

        def judged(vectors: np.ndarray) -> Judged:
            swept = self.sweep(vectors, members, grid)
            moments = np.einsum("vs,vms...->vm...", vectors[:, self.space.sensors], swept.moments)
            values = logsumexp(self.goal.values(moments), axis=1, b=1 / len(members))
            ran = np.isfinite(swept.run.states[:, :, -1]).all(axis=(1, 2))
            excess = self._excess(grid.nodes, swept.run.watched)
            return Judged(vectors.copy(), np.where(ran, values, np.inf), excess)

        slopes = len(members) * len(grid.nodes) * len(self.memory) * len(self.goal.prior)
        return in_chunks(judged, vectors, max(_MOST_SLOPES // slopes, 1), whole=False)

    def loss(
        self, vectors: np.ndarray, members: np.ndarray, limits: Limits, strength: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The criterion plus a penalty for passing each vector's `limits`, and its gradient."""
        space, (merit, grid) = self.space, self._merit
        tables, lanes = space.tables(vectors), np.arange(len(vectors)).repeat(len(members))
        trial, values = self.trial(vectors, members, grid, tables)
        places, sensors = around(grid.nodes, trial.times), vectors[lanes, space.sensors]
        held = values, places, sensors, rows_of(limits, lanes), np.full(len(lanes), strength)
        losses, slopes = merit((trial, held))
        if len(members) > 1:
            each = losses.reshape(len(vectors), -1)
            losses = logsumexp(each, axis=1, b=1 / len(members))
            shares = np.exp(each - losses[:, None]) / len(members)
            slopes = jax.tree.map(
                lambda x: np.einsum("vm,vm...->v...", shares, x.reshape(*each.shape, *x.shape[1:])),
                slopes,
            )
        by_tables, gradients = [0.0] * len(tables), np.zeros_like(vectors)
        for name, (place, matrix) in grid.inputs.items():
            by_tables[place] += slopes.inputs[name].reshape(len(vectors), -1) @ matrix
        for place, (waveform, table) in enumerate(zip(space.waveforms, tables, strict=True)):
            penalty, by_penalty = waveform.penalty(table)
            by_table = by_tables[place] * (table == waveform.clipped(table)) + strength * by_penalty
            gradients[:, space.inputs[place]] = waveform.pulled_back(by_table)
            losses = losses + strength * penalty
        gradients[:, space.start] = np.nan_to_num(space.half) * slopes.start
        times, rates = space.times(vectors)
        ranks = np.argsort(np.argsort(times))
        gradients[:, space.timing] = rates * np.take_along_axis(slopes.times, ranks, axis=1)
        return np.where(np.isfinite(losses + gradients.sum(axis=1)), losses, np.inf), gradients

    def trial(
        self, vectors: np.ndarray, members: np.ndarray, grid: StepGrid, tables: Sequence[np.ndarray]
    ) -> tuple[Trial, np.ndarray]:
        """A lane for each vector and member, and its parameters."""
        space, inputs = self.space, {}
        for name, (place, matrix) in grid.inputs.items():
            rows = matrix @ space.waveforms[place].clipped(tables[place]).T
            inputs[name] = rows.T.reshape(len(vectors), len(grid.steps.times), -1)
        trial = Trial(space.starts(vectors), inputs, np.sort(space.times(vectors)[0]))
        if len(members) > 1:
            trial = rows_of(trial, np.arange(len(vectors)).repeat(len(members)))
        starts, values = np.split(np.tile(members, (len(vectors), 1)), [len(space.half)], axis=1)
        return trial._replace(start=np.where(np.isnan(trial.start), starts, trial.start)), values

    def _excess(self, nodes: np.ndarray, watched: np.ndarray) -> np.ndarray:
        """For the worst member, and a little beyond."""
        signed = np.moveaxis(watched, 2, -1)[:, :, :, None] * OUTWARD[..., None]
        # A jump of an input may make a step end on a value that the next does not start from.
        peaks = signed.max(axis=(2, -1))
        if not self.field.discrete:
            peaks = np.maximum(peaks, highest(nodes, signed[:, :, 0]))
        worst = peaks.max(axis=1)
        beyond = np.minimum(worst - peaks[:, 0], _WIDEST_MARGIN * self.limits.sizes)
        return self.limits.excess(OUTWARD * (worst + beyond))

    @cached_property
    def _plant(self) -> Lanes:
        return Lanes(self.plant, self.devices)

    @cached_property
    def _merit(self) -> tuple[Lanes, StepGrid]:
        """A few lengths in each octave serve all grids, so that a like problem compiles nothing."""
        nodes = self.grid.nodes
        grid = self._grid(nodes, 2 ** max(len(nodes).bit_length() - 4, 0), dense=False)
        merit = Merit(self.plant, self.goal, grid.steps, grid.schedule, _depth(grid.steps))
        return Lanes(merit, self.devices), grid

    @cached_property
    def _inputs(self) -> dict[str, tuple[int, float]]:
        """For each forcing that is an input: the place of that, and its lag in the first member."""
        field = self.field
        lags = field.lags(field.values) or [0.0] * len(field.forcings)
        return {
            name: (field.inputs.index(source.variable), float(lag))
            for name, source, lag in zip(field.forcings, field.sources, lags, strict=True)
            if source.variable in field.inputs
        }

    def _nodes(self, finer: int, *stops: np.ndarray) -> np.ndarray:
        """They include each switch of an input as it acts, and the first kinks from the past."""
        waveforms, delays = self.space.waveforms, self.field.state_delays
        switches = [waveforms[place].switches + lag for place, lag in self._inputs.values()]
        return self.scales.nodes([*stops, *switches, np.outer(delays, [1, 2, 3]).ravel()], finer)

    def _grid(self, nodes: np.ndarray, multiple: int, dense: bool) -> StepGrid:
        times = np.pad(nodes, (0, -len(nodes) % multiple), mode="edge")
        field, lengths = self.field, np.diff(times, append=times[-1])
        width = 4 if unknown_lags(field) else 3
        points = times[:, None] + lengths[:, None] * [0.0, 0.5, 1.0, 0.0][:width]
        # A step reads the piece of an input that holds in its middle. A discrete law reads points.
        middles = points[:, 1]
        pieces = np.column_stack([middles, middles, middles, np.r_[0.0, middles[:-1]]][:width])
        pieces = points if field.discrete else pieces
        powers = ratio(1.0, lengths)[:, None] ** np.array([0, 1, 2, 0][:width])
        blocks = scipy.sparse.kron(scipy.sparse.eye_array(len(times)), _TAYLOR[:width, :width])
        taylor, inputs = scipy.sparse.diags_array(powers.ravel()) @ blocks.tocsr(), {}
        for name, (place, lag) in self._inputs.items():
            values = self.space.waveforms[place].reading(points - lag, pieces - lag, dense)
            inputs[name] = place, taylor @ values
        recall = Recall.of(field, times, lengths) if field.state_delays else None
        schedule = Schedule(times, self.scales.times, self.memory)
        return StepGrid(nodes, FixedSteps(times, lengths, {}, recall), schedule, inputs, dense)


def _depth(steps: FixedSteps) -> int:
    return steps.recall.depth if steps.recall else 0
