"""Batches of inputs: pytrees whose leaves share their first axis, and the device they run on."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jid.base.arrays import is_key


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def on_cpu() -> bool:
    return default_device().platform == "cpu"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def device_name() -> str:
    return f"CPU ({cores()} cores)" if on_cpu() else default_device().device_kind


def worker_pool(workers: int) -> ThreadPoolExecutor:
    """JAX's contexts belong to one thread, so each worker enters the caller's for its life."""
    device = default_device()

    def adopt() -> None:
        jax.enable_x64(True).__enter__()
        if device != default_device():
            jax.default_device(device).__enter__()

    return ThreadPoolExecutor(workers, initializer=adopt)


def batch_size(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])


def rows_of(batch: PyTree, rows: np.ndarray | slice | int) -> PyTree:
    """Some members of a batch, taken on the host, where a new shape compiles nothing."""
    return jax.tree.map(lambda leaf: (leaf if is_key(leaf) else np.asarray(leaf))[rows], batch)


def joined(batches: Sequence[PyTree]) -> PyTree:
    def join(*leaves: Any) -> Any:
        return (jnp if is_key(leaves[0]) else np).concatenate(leaves)

    return jax.tree.map(join, *batches)
