"""`Lanes`: a function of one trial, run for a search's starts on the devices."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree

from jid.runtime.batched import Batched, each
from jid.runtime.batches import batch_size, in_chunks, rows_of
from jid.runtime.compiling import fast_compile_options
from jid.runtime.devices import Devices

# Up to this many lanes on a device run at once, without a look at their memory.
_FEW = 32


class Lanes:
    """`function` for each row of a batch. The first of each shape sets the chunks, and compiles."""

    def __init__(self, function: PyTree, devices: Devices) -> None:
        self.function, self.devices = function, devices
        self._runs: dict[tuple[tuple[int, ...], ...], Callable[[PyTree], PyTree]] = {}

    def __call__(self, batch: PyTree) -> PyTree:
        shapes = tuple(leaf.shape[1:] for leaf in jax.tree.leaves(batch))
        if shapes not in self._runs:
            self._runs[shapes] = self._compiled(batch)
        return self._runs[shapes](batch)

    def _compiled(self, like: PyTree) -> Callable[[PyTree], PyTree]:
        batched, count = Batched(self.function, rows_of(like, 0), self.devices), batch_size(like)
        if batched.kernel:
            most = batched.lanes(count)
            return lambda batch: in_chunks(batched, batch, most, whole=False)
        devices = batched.devices
        lanes = -(-count // devices.size)
        if lanes > _FEW:
            lanes = min(lanes, batched.lanes(count))
        options = fast_compile_options(1) if devices.cpu else None

        def run(chunk: PyTree) -> PyTree:
            return devices.gather(devices.run(each, self.function, chunk, options))

        return lambda batch: in_chunks(run, batch, lanes * devices.size)


def in_each_lane(shared: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (count, *np.shape(leaf))), shared)
