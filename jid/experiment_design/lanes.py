"""A search's starts, sent to the devices in chunks."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree

from jid.runtime.batched import Batched
from jid.runtime.batches import batch_size, joined, rows_of
from jid.runtime.devices import Devices


def in_chunks(run: Callable[[PyTree], PyTree], batch: PyTree, width: int, whole: bool) -> PyTree:
    """`run` on `width` rows at a time. If chunks must be `whole`, the last repeats some rows."""
    count = batch_size(batch)
    if count == width or (count < width and not whole):
        return run(batch)
    rows = np.arange(-(-count // width) * width if whole else count) % count
    results = [run(rows_of(batch, own)) for own in np.split(rows, range(width, len(rows), width))]
    return rows_of(joined(results), slice(count))


class Lanes:
    """`function` for each row of a batch. The first batch sets the chunks, and compiles."""

    def __init__(self, function: PyTree, devices: Devices) -> None:
        self.function, self.devices = function, devices
        self._batched: Batched | None = None

    def __call__(self, batch: PyTree) -> PyTree:
        if self._batched is None:
            count = batch_size(batch)
            self._batched = Batched(
                self.function, jax.tree.map(lambda x: x[0], batch), self.devices
            )
            self._width, size = self._batched.lanes(count), self._batched.devices.size
            if not self._batched.kernel:
                self._width = min(self._width, -(-count // size)) * size
        batched = self._batched
        run = batched if batched.kernel else lambda own: batched.devices.gather(batched(own))
        return in_chunks(run, batch, self._width, whole=not batched.kernel)
