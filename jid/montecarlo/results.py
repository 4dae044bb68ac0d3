"""`Results`: the summary of some trials, and those of them that are kept."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jid.montecarlo.summary import Summary, best_first
from jid.runtime.arrays import NumArray, namespace
from jid.runtime.batches import batch_size, rows_of
from jid.solver.recover import Recovery


class Results(NamedTuple):
    """`done` counts the trials in the summary. A checkpoint stores these fields by name."""

    done: NumArray | int
    summary: Summary
    indices: np.ndarray
    trials: Recovery


def results_of(
    options: tuple[bool, int | None], chunk: tuple[NumArray, NumArray, Recovery]
) -> Results:
    """Of the counted trials in one device's chunk, there or in NumPy, as a batch of one.

    The options say if the equation is homogeneous, and how many trials to keep at each end. A row
    that only fills the shape has the index −1.
    """
    (homogeneous, keep), (numbers, counted, trials) = options, chunk
    xp, count = namespace(counted), counted.sum()
    summary, indices = Summary.of(trials, homogeneous, counted), xp.where(counted, numbers, -1)
    if keep is not None and len(indices) > 2 * keep:
        best, dropped = np.arange(keep), xp.maximum(count - 2 * keep, 0)
        places = xp.concatenate([best, keep + dropped + best])
        rows = best_first(trials.certificate, counted)[places]
        indices, trials = jax.tree.map(lambda leaf: leaf[rows], (indices, trials))
    return jax.tree.map(lambda leaf: leaf[None], Results(count, summary, indices, trials))


def merged(parts: Sequence[Results], keep: int | None) -> Results:
    summary = functools.reduce(Summary.joined, (part.summary for part in parts))
    indices = np.concatenate([part.indices for part in parts])
    order = np.argsort(indices, kind="stable")[np.sum(indices < 0) :]
    if keep is not None and len(order) > 2 * keep:
        ranked = best_first(_picked([part.trials.certificate for part in parts], order))
        order = order[np.sort(np.r_[ranked[:keep], ranked[-keep:]])]
    trials = _picked([part.trials for part in parts], order)
    return Results(sum(part.done for part in parts), summary, indices[order], trials)


def _picked(batches: Sequence[PyTree], rows: np.ndarray) -> PyTree:
    """These rows of the batches laid end to end. A study's are large, so each is copied once."""
    ends = np.cumsum(list(map(batch_size, batches)))
    if len(batches) == 1 and np.array_equal(rows, np.arange(ends[0])):
        return rows_of(batches[0], slice(None))
    # The rows that are not wanted all go to a spare one.
    places = np.full(ends[-1], len(rows))
    places[rows] = np.arange(len(rows))

    def pick(*leaves: np.ndarray) -> np.ndarray:
        whole = np.empty((len(rows) + 1, *leaves[0].shape[1:]), leaves[0].dtype)
        for leaf, targets in zip(leaves, np.split(places, ends[:-1]), strict=True):
            whole[targets] = leaf
        return whole[:-1]

    return jax.tree.map(pick, *batches)
