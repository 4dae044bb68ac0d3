"""Batches of inputs: pytrees whose leaves share their first axis."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jid.runtime.arrays import is_key


def batch_size(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])


def rows_of(batch: PyTree, rows: np.ndarray | slice | int) -> PyTree:
    """Some members of a batch, taken on the host, where a new shape compiles nothing."""
    return jax.tree.map(lambda leaf: (leaf if is_key(leaf) else np.asarray(leaf))[rows], batch)


def joined(batches: Sequence[PyTree]) -> PyTree:
    def join(*leaves: Any) -> Any:
        return (jnp if is_key(leaves[0]) else np).concatenate(leaves)

    return jax.tree.map(join, *batches) if len(batches) > 1 else batches[0]
