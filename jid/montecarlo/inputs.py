"""`Inputs`: each trial's input comes from its own number, whatever the chunks and devices."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jid.montecarlo.samplers import draw
from jid.runtime.batches import joined, rows_of
from jid.runtime.devices import Devices, default_device

# No sampler reaches this by splitting the same key.
_NOISE_STREAM = 0x6E6F6973

# An input, and the key data for its noise.
Keyed = tuple[PyTree, Any]


class Inputs(eqx.Module):
    sampler: PyTree
    key: Array

    def __call__(self, index: Any) -> Keyed:
        key = jax.random.fold_in(self.key, index)
        return draw(self.sampler, key), jax.random.key_data(jax.random.fold_in(key, _NOISE_STREAM))

    def on(self, devices: Devices, indices: np.ndarray) -> Keyed:
        """Each drawn on the device that will run it."""
        return devices.run(_drawn, self, indices)

    def at(self, indices: np.ndarray, lanes: int | None = None) -> Keyed:
        """On the host, drawn so many `lanes` at a time: each number of them compiles."""
        lanes, here = lanes or len(indices), Devices((default_device(),))
        chunks = np.resize(indices, (-(-len(indices) // lanes), lanes))
        return rows_of(
            joined([here.gather(self.on(here, own)) for own in chunks]), slice(len(indices))
        )


def _drawn(inputs: Inputs, indices: Any) -> Keyed:
    return jax.vmap(lambda index: inputs(index))(indices)
