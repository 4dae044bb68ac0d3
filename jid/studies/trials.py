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
from threadpoolctl import threadpool_limits

from jid.base.batches import batch_size, cores, joined, on_cpu, rows_of, worker_pool
from jid.base.experiment import Experiment, Plannable, Stage, run_each, run_once
from jid.base.measures import draw
from jid.base.system import LinearSystem
from jid.solver.recover import Method, Recovery, recover

PILOT_TRIALS = 64
_DRAWN_AT_ONCE = 4_096
# The most trials in a chunk, and the bytes that its largest array may take.
_CPU_CHUNK, _ACCELERATOR_CHUNK = (64, 32 << 20), (32_768, 1 << 30)
_CACHED_ENTRIES = 50_000
_LAPACK = frozenset(
    {"cholesky", "eig", "eigh", "lu", "qr", "schur", "svd", "triangular_solve", "tridiagonal_solve"}
)

Chunk = tuple[Recovery, np.ndarray]


def draw_inputs(sampler: PyTree, key: Array, count: int) -> PyTree:
    """The inputs of trials 0 … count − 1, on the host."""
    traced = eqx.filter_make_jaxpr(_drawn)(sampler, key, np.arange(1))[0]
    size = _lanes_within(traced, _DRAWN_AT_ONCE)
    parts = [
        jax.device_get(_drawn(sampler, key, np.arange(start, start + size)))
        for start in range(0, count, size)
    ]
    return rows_of(joined(parts), slice(count))


@eqx.filter_jit
def _drawn(sampler: PyTree, key: Array, indices: np.ndarray) -> PyTree:
    return jax.vmap(lambda index: draw(sampler, jax.random.fold_in(key, index)))(indices)


class Trials:
    """An experiment, ready to run on inputs like those of the `pilot` batch."""

    def __init__(
        self, experiment: Experiment, pilot: PyTree, lanes: int | None, method: Method
    ) -> None:
        self.experiment, self.pilot, self.method = experiment, pilot, method
        traced, arrays, rest = eqx.filter_make_jaxpr(_run_one)(experiment, rows_of(pilot, 0))
        self.layout: LinearSystem = eqx.combine(arrays, rest)
        self.asked = lanes
        self.lanes = lanes or _lanes_within(traced, _chunk_limits()[0])
        # One XLA computation keeps about one core busy, so each core gets a chunk of its own.
        self.workers = 1 if _may_deadlock(traced) else cores() if on_cpu() else 2

    def run(self, inputs: PyTree, report: Callable[[int], None] = lambda count: None) -> Recovery:
        """Solve every trial, each by the first stage that accepts it. `report` counts them."""
        pool = worker_pool(self.workers)
        try:
            # The workers fill the cores already; LAPACK's own threads would only fight them.
            with threadpool_limits(1 if self.workers > 1 else None, user_api="blas"):
                return self._run(pool, inputs, report)
        finally:
            pool.shutdown(cancel_futures=True)

    def _run(self, pool: ThreadPoolExecutor, inputs: PyTree, report: Callable[[int], None]) -> Any:
        ways: list[tuple[Callable[[PyTree], Chunk], int]] = [(self._plainly, self.lanes)]
        if isinstance(self.experiment, Plannable):
            stages = self.experiment.stages(self.pilot, self.asked)
            ways[:0] = [(functools.partial(self._staged, stage), stage.lanes) for stage in stages]

        results: Any = None
        pending = np.arange(batch_size(inputs))
        for solve, lanes in ways:
            chunks = [pending[start : start + lanes] for start in range(0, len(pending), lanes)]

            def work(trials: np.ndarray, solve: Any = solve, lanes: int = lanes) -> Chunk:
                return rows_of(solve(rows_of(inputs, np.resize(trials, lanes))), slice(len(trials)))

            refused = [pending[:0]]
            for trials, (recovery, accepted) in zip(chunks, pool.map(work, chunks), strict=True):
                if results is None:
                    results = rows_of(recovery, np.zeros(len(pending), int))
                for whole, part in zip(*map(jax.tree.leaves, (results, recovery)), strict=True):
                    whole[trials] = part
                refused.append(trials[~accepted])
                report(int(accepted.sum()))
            pending = np.concatenate(refused)
        return results

    def _staged(self, stage: Stage, inputs: PyTree) -> Chunk:
        systems, accepted = stage.run(inputs)
        return _solve_each(systems, self.method), accepted

    def _plainly(self, inputs: PyTree) -> Chunk:
        return _run_and_solve(self.experiment, inputs, self.method), np.ones(self.lanes, bool)


_run_one = eqx.filter_jit(run_once)


@jax.jit(static_argnums=1)
def _solve_each(systems: LinearSystem, method: Method) -> Recovery:
    # On a CPU, a few systems at a time stay in the cache.
    lanes, entries = len(systems.G), systems.uncertainty.bound[0].size
    size = math.gcd(lanes, 2 ** int(math.log2(max(_CACHED_ENTRIES / entries, 1))))
    return jax.lax.map(
        lambda one: recover(one, method), systems, batch_size=size if on_cpu() else 0
    )


@eqx.filter_jit
def _run_and_solve(experiment: Experiment, inputs: PyTree, method: Method) -> Recovery:
    return _solve_each(run_each(experiment, inputs), method)


def _chunk_limits() -> tuple[int, int]:
    return _CPU_CHUNK if on_cpu() else _ACCELERATOR_CHUNK


def _equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation of a traced function, except those inside jid's own factorisations."""
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name != "custom_vmap_call":
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from _equations(inner)


def _lanes_within(traced: Any, most: int) -> int:
    """How many copies of a traced function fit the device's budget, by its largest array."""
    outputs = (variable for equation in _equations(traced.jaxpr) for variable in equation.outvars)
    largest = max((getattr(variable.aval, "size", 1) for variable in outputs), default=1)
    return min(most, 2 ** int(math.log2(max(_chunk_limits()[1] / (8 * max(largest, 1)), 1))))


def _may_deadlock(traced: Any) -> bool:
    """Whether the experiment has factorisations of its own, which jaxlib 0.10 cannot overlap."""
    names = (equation.primitive.name for equation in _equations(traced.jaxpr))
    return on_cpu() and jax.__version_info__ < (0, 11) and not _LAPACK.isdisjoint(names)
