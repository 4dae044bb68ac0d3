"""Running many trials in chunks, each by the first attempt that accepts it."""

from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import Array

from jid.formula.formula import Formula
from jid.montecarlo.attempt import Attempt, run_traced
from jid.montecarlo.inputs import Inputs, Keyed
from jid.montecarlo.planning import plan, with_samples
from jid.montecarlo.results import Results, merged, results_of
from jid.ode.experiment import ODEExperiment, wavenumber_of
from jid.runtime.arrays import NumArray, changed
from jid.runtime.batched import NARROW_LANES, Batched, vector_lanes
from jid.runtime.batches import batch_size, in_chunks, rows_of
from jid.runtime.devices import Devices, awaited, busy_pool, worker_pool
from jid.solver.recover import Recovery
from jid.solver.system import LinearSystem

Result = TypeVar("Result")

PILOT_TRIALS = 64
# A whole chunk of inputs with this many entries is drawn in no time.
_SMALL = 256
# Retries fill their chunks only if they are collected over this many.
_CPU_CHUNKS_PER_BLOCK, _ACCELERATOR_CHUNKS_PER_BLOCK = 128, 4


class Trials:
    """A study, ready to run. `lanes`, if given, is the size of each device's chunk."""

    def __init__(
        self, plain: Attempt, inputs: Inputs, devices: Devices, lanes: int | None, count: int
    ) -> None:
        self.inputs, self.devices, self.lanes = inputs, devices, lanes
        # The pilot and the retries take one narrow chunk, and a small study shares its program.
        count = max(count, PILOT_TRIALS)
        self._narrow = min(count, NARROW_LANES * devices.size)
        experiment, self._member = plain.experiment, jax.eval_shape(inputs.__call__, 0)
        # The sampler compiles beside the trial, and where it can, only once for pilot and chunks.
        small = devices.lone_cpu and sum(x.size for x in jax.tree.leaves(self._member)) <= _SMALL
        self._drawn = vector_lanes(self._member) if small else PILOT_TRIALS
        pool = worker_pool(1)
        self._pilot = pool.submit(inputs.at, np.arange(PILOT_TRIALS), self._drawn)
        pool.shutdown(wait=False)
        if not isinstance(experiment, ODEExperiment):
            self.layout: LinearSystem | Formula = eqx.filter_eval_shape(
                run_traced, experiment, self._member[0]
            )
        else:
            self.layout = experiment.form.formula
            if plain.noise is not None and not (experiment.samples and experiment.test_functions):
                paces = self.outcomes(eqx.Partial(_wavenumber, experiment))
                plain = changed(plain, experiment=with_samples(experiment, paces))
        self.attempts = plan(plain, self._member, self.outcomes)
        self._first = Batched(self.attempts[0], self._member, devices)
        self.fallback = self._first.refusal
        self.devices, self.width = self._first.devices, lanes or self._first.lanes(count)
        chunks = _CPU_CHUNKS_PER_BLOCK if devices.cpu else _ACCELERATOR_CHUNKS_PER_BLOCK
        self.block_size = chunks * self.width * self.devices.size

    @property
    def pilot(self) -> Keyed:
        return self._pilot.result()

    def drawn(self, indices: np.ndarray) -> Keyed:
        """These trials' inputs on the host, at a size that has been compiled."""
        return self.inputs.at(indices, self._drawn if len(indices) <= self._drawn else self.width)

    def outcomes(self, attempt: Callable[[Keyed], Result], keyed: Keyed | None = None) -> Result:
        """Those of one attempt on the pilot, or on a few other inputs, on the host."""
        batched = Batched(attempt, self._member, self.devices)
        keyed = keyed or self.pilot
        if batched.kernel:
            return batched(keyed)
        width = (self.lanes or batched.lanes(self._narrow)) * batched.devices.size
        return in_chunks(lambda chunk: batched.devices.gather(batched(chunk)), keyed, width)

    def run(self, indices: np.ndarray, keep: int | None, report: Callable[[int], None]) -> Results:
        """`report` counts the trials as they end."""
        parts: list[Results] = []
        for attempt in self.attempts:
            first = attempt is self.attempts[0]
            batched = self._first if first else Batched(attempt, self._member, self.devices)
            wide = first or batched.kernel
            lanes = self.width if wide else self.lanes or batched.lanes(self._narrow)
            width, refused = lanes * batched.devices.size, []
            chunks = np.split(indices, range(width, len(indices), width))
            self.fallback = self.fallback or batched.refusal
            with busy_pool(batched.workers) as pool, batched.interruption:
                tasks = [pool.submit(self._chunk, batched, width, keep, rows) for rows in chunks]
                for found, rest in map(awaited, tasks):
                    parts += found
                    refused.append(rest)
                    report(int(sum(part.done for part in found)))
            if not len(indices := np.concatenate(refused)):
                break
        return merged(parts, keep)

    def _chunk(
        self, batched: Batched, width: int, keep: int | None, indices: np.ndarray
    ) -> tuple[list[Results], np.ndarray]:
        """The results on each device, and the trials that were refused."""
        devices, padded = batched.devices, np.resize(indices, width)
        keyed = self.inputs.on(devices, padded)
        if batched.kernel:
            keyed, padded = rows_of(keyed, slice(len(indices))), indices
        outcome, options = batched(keyed), (bool(self.layout.homogeneous), keep)
        real, found = np.arange(len(padded)) < len(indices), (outcome.accepted, outcome.recovery)
        if keep is None or devices.lone_cpu:
            results, accepted = _summed(options, (padded, real, devices.gather(found)))
        else:
            # Only the summaries and the kept trials leave the device.
            results, accepted = devices.gather(devices.run(_summed, options, (padded, real, found)))
        parts = [rows_of(results, device) for device in range(batch_size(results))]
        return parts, indices[~accepted[: len(indices)]]


def _wavenumber(experiment: ODEExperiment, keyed: Keyed) -> Array:
    return wavenumber_of(experiment, keyed[0])


def _summed(
    options: tuple[bool, int | None], chunk: tuple[NumArray, NumArray, tuple[NumArray, Recovery]]
) -> tuple[Results, NumArray]:
    indices, real, (accepted, recovery) = chunk
    return results_of(options, (indices, real & accepted, recovery)), accepted
