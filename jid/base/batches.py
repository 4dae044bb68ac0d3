"""Batches of inputs: pytrees whose leaves share their first axis."""

import jax
import numpy as np
from jaxtyping import PyTree


def on_cpu() -> bool:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return (getattr(device, "platform", device) or jax.default_backend()) == "cpu"


def batch_size(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])


def rows_of(batch: PyTree, rows: np.ndarray | int) -> PyTree:
    """Some members of a batch, taken on the host, where a new shape compiles nothing."""
    return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], batch)
