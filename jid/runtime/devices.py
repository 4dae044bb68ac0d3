"""`Devices`: where batches run, and how they are spread over many."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jid.runtime.arrays import NumArray, is_key
from jid.runtime.caching import jit
from jid.runtime.meshes import on_shards

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")

# The seconds between two looks for an interruption.
_HEARING = 0.2
_ASSUMED_MEMORY = 8 << 30
_SPREAD = PartitionSpec("trials")


def _preference() -> jax.Device | str | None:
    """What `jax.default_device` has been given: a device, the name of a platform, or nothing."""
    return jax.config.jax_default_device  # type: ignore[attr-defined]


def default_device() -> jax.Device:
    chosen = _preference()
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def on_cpu() -> bool:
    return default_device().platform == "cpu"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def power_within(limit: float) -> int:
    """The largest power of two up to `limit`, and at least one."""
    return 2 ** int(math.log2(max(limit, 1)))


def worker_pool(workers: int) -> ThreadPoolExecutor:
    """JAX's contexts belong to one thread, so each worker enters the caller's for its life."""
    device = default_device()

    def adopt() -> None:
        jax.enable_x64(True).__enter__()
        if device != default_device():
            jax.default_device(device).__enter__()

    return ThreadPoolExecutor(workers, initializer=adopt)


def awaited(task: Future[Result]) -> Result:
    """Its result. A wait with no end would not hear Ctrl-C on every system."""
    while wait([task], _HEARING).not_done:
        pass
    return task.result()


def one_blas_thread() -> contextlib.AbstractContextManager[object]:
    """A context for small matrices, or busy cores, where BLAS's own threads only get in the way."""
    return _thread_pools().limit(limits=1, user_api="blas")


@functools.cache
def _thread_pools() -> "ThreadpoolController":
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextlib.contextmanager
def busy_pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    pool = worker_pool(workers)
    try:
        with one_blas_thread() if workers > 1 and on_cpu() else contextlib.nullcontext():
            yield pool
    finally:
        # After Ctrl-C, a chunk that XLA is still compiling or running is not waited for.
        pool.shutdown(wait=False, cancel_futures=True)


class Devices(NamedTuple):
    """Devices of one kind. A batch is cut evenly among them, and none talks to another."""

    members: tuple[jax.Device, ...]

    @classmethod
    def chosen(cls, devices: Sequence[jax.Device] | None = None) -> "Devices":
        """By default all, on every host, unless `jax.default_device` has singled one out."""
        if devices is None:
            chosen = _preference()
            devices = jax.devices(chosen) if isinstance(chosen, str | None) else [chosen]
        if not isinstance(devices, Sequence) or not all(isinstance(d, jax.Device) for d in devices):
            raise TypeError("devices must be a list, such as jax.devices().")
        if {device.platform for device in devices} != {default_device().platform}:
            raise ValueError(
                "devices must be some of the default platform's: see jax.default_device."
            )
        return cls(tuple(dict.fromkeys(devices)))

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def cpu(self) -> bool:
        return self.members[0].platform == "cpu"

    @property
    def several_hosts(self) -> bool:
        return len({device.process_index for device in self.members}) > 1

    @property
    def name(self) -> str:
        kind = f"CPU ({cores()} cores)" if self.cpu else self.members[0].device_kind
        return kind if self.size == 1 else f"{self.size} devices of {kind}"

    @property
    def lone_cpu(self) -> bool:
        return self.cpu and self.members == (default_device(),)

    @property
    def memory(self) -> int:
        """The bytes that JAX may take on each."""
        local = next(d for d in self.members if d.process_index == jax.process_index())
        return (local.memory_stats() or {}).get("bytes_limit", _ASSUMED_MEMORY)

    def footprint(self, function: Callable[..., PyTree], shared: PyTree, part: PyTree) -> int:
        """The bytes that `run` takes on one device, for a `part` of this shape.

        They are read from the very program that `run` calls, so the two compile it once.
        """
        several = self.members[0] != self.members[-1]

        def blank(leaf: jax.ShapeDtypeStruct) -> NumArray:
            shape = (leaf.shape[0] * (self.size if several else 1), *leaf.shape[1:])
            zeros = jnp.zeros if is_key(leaf) else np.zeros
            return zeros(shape, leaf.dtype)

        batch = jax.tree.map(blank, part)
        mesh, batch = self._spread(batch) if several else (None, batch)
        lowered = _compiled(()).trace(function, mesh, shared, batch).lower()
        found = lowered.compile().memory_analysis()
        assert found is not None
        inputs = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(part))
        return found.temp_size_in_bytes + found.output_size_in_bytes + inputs

    def run(
        self,
        function: Callable[[PyTree, PyTree], PyTree],
        shared: PyTree,
        batch: PyTree,
        options: Mapping[str, object] | None = None,
    ) -> PyTree:
        """`function(shared, part)` on each device's part of the batch, compiled with `options`."""
        mesh, batch = (None, batch) if self.members == (default_device(),) else self._spread(batch)
        return _compiled(tuple((options or {}).items()))(function, mesh, shared, batch)

    def _spread(self, batch: PyTree) -> tuple[Mesh, PyTree]:
        mesh = Mesh(np.array(self.members), ("trials",))

        def placed(leaf: NumArray) -> Array:
            if not isinstance(leaf, np.ndarray):
                return leaf
            return jax.make_array_from_callback(
                leaf.shape, NamedSharding(mesh, _SPREAD), leaf.__getitem__
            )

        return mesh, jax.tree.map(placed, batch)

    def gather(self, results: PyTree) -> PyTree:
        """All of a batch's results, in NumPy, on every host."""
        if self.several_hosts:
            return multihost_utils.process_allgather(results, tiled=True)
        return jax.device_get(results)


@functools.cache
def _compiled(options: tuple[tuple[str, object], ...]) -> jit[PyTree]:
    return jit(_on_each, dict(options))


def _on_each(
    function: Callable[..., PyTree], mesh: Mesh | None, shared: PyTree, batch: PyTree
) -> PyTree:
    if mesh is None:
        return function(shared, batch)
    # The loops in an experiment start from constants, which the check of varying axes refuses.
    specs = PartitionSpec(), _SPREAD
    return on_shards(function, mesh, (shared, batch), specs, _SPREAD, check_vma=False)
