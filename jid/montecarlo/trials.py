"""Running many trials in chunks: each input comes from its own index, whatever the chunking."""

import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import jax.extend
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jid.montecarlo.planning import Attempt, plan
from jid.montecarlo.samplers import draw
from jid.ode.experiment import ODEExperiment
from jid.runtime.batches import batch_size, joined, rows_of
from jid.runtime.devices import Devices, busy_pool, cores, on_cpu, power_within
from jid.solver.experiment import Experiment, run_each, run_once
from jid.solver.recover import Method, Recovery, recover
from jid.solver.system import LinearSystem

PILOT_TRIALS = 64
# On a CPU: the most trials in a chunk and draws at once, and the bytes of their largest array.
_CPU_LANES, _CPU_DRAWS, _CPU_BYTES = 64, 4_096, 32 << 20
# How many arrays the size of a trial's largest are taken to live at once.
_COPIES = 12
# Retries fill their chunks only if they are collected over this many.
_CPU_CHUNKS_PER_BLOCK, _ACCELERATOR_CHUNKS_PER_BLOCK = 128, 4
_CACHED_ENTRIES = 50_000
_LAPACK = frozenset(
    {"cholesky", "eig", "eigh", "lu", "qr", "schur", "svd", "triangular_solve", "tridiagonal_solve"}
)

Chunk = tuple[Recovery, np.ndarray]


class Inputs:
    """The input of each trial, drawn on demand and returned on the host."""

    def __init__(self, sampler: PyTree, key: Array, devices: Devices, trials: int) -> None:
        self.sampler, self.key = sampler, key
        self.traced = eqx.filter_make_jaxpr(_drawn)(sampler, key, np.arange(1))[0]
        self.lanes = _lanes_within(self.traced, _CPU_DRAWS, devices, trials)

    def at(self, indices: np.ndarray) -> PyTree:
        starts = range(0, len(indices), self.lanes)
        chunks = (np.resize(indices[start : start + self.lanes], self.lanes) for start in starts)
        parts = [jax.device_get(_drawn(self.sampler, self.key, chunk)) for chunk in chunks]
        return rows_of(joined(parts), slice(len(indices)))


@eqx.filter_jit
def _drawn(sampler: PyTree, key: Array, indices: np.ndarray) -> PyTree:
    return jax.vmap(lambda index: draw(sampler, jax.random.fold_in(key, index)))(indices)


class Trials:
    """An experiment, ready to run on inputs like those of the `pilot` batch."""

    def __init__(
        self,
        experiment: Experiment,
        pilot: PyTree,
        lanes: int | None,
        method: Method,
        devices: Devices,
        trials: int,
    ) -> None:
        self.experiment, self.method = experiment, method
        self.traced, *layout = eqx.filter_make_jaxpr(_run_one)(experiment, rows_of(pilot, 0))
        self.layout: LinearSystem = eqx.combine(*layout)
        alone = devices.cpu and _may_deadlock(self.traced) and not devices.several_hosts
        self.devices = devices = Devices(devices.members[:1]) if alone else devices
        # One XLA computation keeps about one core busy, and an accelerator's next chunk is sent
        # while it works. Hosts must all launch their chunks in one order.
        workers = max(cores() // devices.size, 1) if devices.cpu else 2
        self.workers = 1 if alone or devices.several_hosts else workers

        width = lanes or _lanes_within(self.traced, _CPU_LANES, devices, trials)
        self.runners: list[tuple[Callable[[PyTree], Chunk], int]] = [(self._on_own_steps, width)]
        if isinstance(experiment, ODEExperiment) and (
            attempts := plan(experiment, pilot, lanes, devices, trials)
        ):
            shared = [
                (functools.partial(self._on_shared_steps, attempt), attempt.lanes)
                for attempt in attempts
            ]
            self.runners = [*shared, (self._on_own_steps, min(width, attempts[-1].lanes))]
        chunks = _CPU_CHUNKS_PER_BLOCK if devices.cpu else _ACCELERATOR_CHUNKS_PER_BLOCK
        self.block_size = chunks * self.runners[0][1] * devices.size

    def run(self, inputs: PyTree, report: Callable[[int], None] = lambda count: None) -> Recovery:
        """Solve every trial, each by the first attempt that accepts it. `report` counts them."""
        with busy_pool(self.workers) as pool:
            return self._run(pool, inputs, report)

    def _run(self, pool: ThreadPoolExecutor, inputs: PyTree, report: Callable[[int], None]) -> Any:
        results: Any = None
        pending = np.arange(batch_size(inputs))
        for solve, width in self.runners:
            lanes = width * self.devices.size
            chunks = [pending[start : start + lanes] for start in range(0, len(pending), lanes)]

            def work(trials: np.ndarray, solve: Any = solve, lanes: int = lanes) -> Chunk:
                chunk = rows_of(inputs, _as_slice(np.resize(trials, lanes)))
                return rows_of(solve(chunk), slice(len(trials)))

            refused = [pending[:0]]
            for trials, (recovery, accepted) in zip(chunks, pool.map(work, chunks), strict=True):
                if results is None:
                    results = _room_for(len(pending), recovery)
                rows = _as_slice(trials)
                for whole, part in zip(*map(jax.tree.leaves, (results, recovery)), strict=True):
                    whole[rows] = part
                refused.append(trials[~accepted])
                report(int(accepted.sum()))
            pending = np.concatenate(refused)
        return results

    def _on_shared_steps(self, attempt: Attempt, inputs: PyTree) -> Chunk:
        systems, accepted = attempt.run(inputs)
        return self.devices.gather(self.devices.run(solve_each, self.method, systems)), accepted

    def _on_own_steps(self, inputs: PyTree) -> Chunk:
        shared = self.experiment, self.method
        results = self.devices.gather(self.devices.run(run_and_solve, shared, inputs))
        return results, np.ones(batch_size(inputs), bool)


_run_one = eqx.filter_jit(run_once)


def _as_slice(rows: np.ndarray) -> np.ndarray | slice:
    """NumPy reads a slice without a copy, and writes to one faster."""
    return slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows


def _room_for(count: int, like: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: np.empty((count, *leaf.shape[1:]), leaf.dtype), like)


def solve_each(method: Method, systems: LinearSystem) -> Recovery:
    # On a CPU, a few systems at a time stay in the cache.
    lanes, entries = len(systems.G), systems.uncertainty.bound[0].size
    size = math.gcd(lanes, power_within(_CACHED_ENTRIES / entries))
    return jax.lax.map(
        lambda one: recover(one, method), systems, batch_size=size if on_cpu() else 0
    )


def run_and_solve(shared: tuple[Experiment, Method], inputs: PyTree) -> Recovery:
    return solve_each(shared[1], run_each(shared[0], inputs))


def _equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation of a traced function, except those inside jid's own factorisations."""
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name != "custom_vmap_call":
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from _equations(inner)


def _lanes_within(traced: Any, cpu_lanes: int, devices: Devices, trials: int) -> int:
    """How many copies of a traced function fit a device, by its largest array."""
    outputs = (variable for equation in _equations(traced.jaxpr) for variable in equation.outvars)
    largest = max((getattr(variable.aval, "size", 1) for variable in outputs), default=1)
    return devices.lanes(cpu_lanes, _COPIES * _CPU_BYTES, _COPIES * 8 * max(largest, 1), trials)


def _may_deadlock(traced: Any) -> bool:
    """Whether the experiment has factorisations of its own, which jaxlib 0.10 cannot overlap."""
    names = (equation.primitive.name for equation in _equations(traced.jaxpr))
    return jax.__version_info__ < (0, 11) and not _LAPACK.isdisjoint(names)
