"""Batches of inputs: pytrees whose leaves share their first axis."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jid.runtime.arrays import NumArray, is_key


def batch_size(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])


def rows_of(batch: PyTree, rows: np.ndarray | slice | int) -> PyTree:
    """Some members of a batch, taken on the host, where a new shape compiles nothing."""
    return jax.tree.map(lambda leaf: (leaf if is_key(leaf) else np.asarray(leaf))[rows], batch)


def joined(batches: Sequence[PyTree]) -> PyTree:
    def join(*leaves: NumArray) -> NumArray:
        return (jnp if is_key(leaves[0]) else np).concatenate(leaves)

    return jax.tree.map(join, *batches) if len(batches) > 1 else batches[0]


def in_chunks(
    run: Callable[[PyTree], PyTree], batch: PyTree, width: int, whole: bool = True
) -> PyTree:
    """`run` on `width` rows at a time. If chunks must be `whole`, the last repeats some rows."""
    count = batch_size(batch)
    if count == width or (count < width and not whole):
        return run(batch)
    rows = np.arange(count + -count % width if whole else count) % count
    chunks = np.split(rows, range(width, len(rows), width))
    return rows_of(joined([run(rows_of(batch, chunk)) for chunk in chunks]), slice(count))
