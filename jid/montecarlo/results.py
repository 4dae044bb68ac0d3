"""`Results`: the summary of some trials, and those of them that are kept."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jid.montecarlo.summary import Summary, best_first
from jid.runtime.arrays import namespace
from jid.runtime.batches import joined, rows_of
from jid.solver.recover import Recovery


class Results(NamedTuple):
    """`done` counts the trials in the summary. A checkpoint stores these fields by name."""

    done: Any
    summary: Summary
    indices: Any
    trials: Recovery


def results_of(options: tuple[bool, int | None], chunk: tuple[Any, Any, Recovery]) -> Results:
    """Of the counted trials in one device's chunk, there or in NumPy, as a batch of one.

    The options say if the equation is homogeneous, and how many trials to keep at each end. A row
    that only fills the shape has the index −1.
    """
    (homogeneous, keep), (indices, counted, trials) = options, chunk
    xp, count = namespace(counted), counted.sum()
    summary, indices = Summary.of(trials, homogeneous, counted), xp.where(counted, indices, -1)
    if keep is not None and len(indices) > 2 * keep:
        places = np.arange(2 * keep) + (np.arange(2 * keep) >= keep) * (count - 2 * keep).clip(
            min=0
        )
        rows = best_first(trials.certificate, counted)[places]
        indices, trials = jax.tree.map(lambda leaf: leaf[rows], (indices, trials))
    return jax.tree.map(lambda leaf: leaf[None], Results(count, summary, indices, trials))


def merged(parts: Sequence[Results], keep: int | None) -> Results:
    summary = functools.reduce(Summary.joined, (part.summary for part in parts))
    indices, trials = joined([(part.indices, part.trials) for part in parts])
    order = np.argsort(indices, kind="stable")[np.sum(indices < 0) :]
    if keep is not None and len(order) > 2 * keep:
        ranked = best_first(rows_of(trials.certificate, order))
        order = order[np.sort(np.r_[ranked[:keep], ranked[-keep:]])]
    rows = slice(None) if np.array_equal(order, np.arange(len(indices))) else order
    return Results(sum(part.done for part in parts), summary, *rows_of((indices, trials), rows))
