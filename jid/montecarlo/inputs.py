"""`Inputs`: each trial's input comes from its own number, whatever the chunks and devices."""

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jid.montecarlo.samplers import draw
from jid.runtime.batches import in_chunks
from jid.runtime.devices import Devices, default_device

# No sampler reaches this by splitting the same key.
_NOISE_STREAM = 0x6E6F6973

# An input, and the key data for its noise.
Keyed = tuple[PyTree, Array]


class Inputs(eqx.Module):
    sampler: PyTree
    key: Array

    def __call__(self, index: ArrayLike) -> Keyed:
        key = jax.random.fold_in(self.key, index)
        return draw(self.sampler, key), jax.random.key_data(jax.random.fold_in(key, _NOISE_STREAM))

    def on(self, devices: Devices, indices: np.ndarray) -> Keyed:
        """Each drawn on the device that will run it."""
        return devices.run(_drawn, self, indices)

    def at(self, indices: np.ndarray, lanes: int | None = None) -> Keyed:
        """On the host, drawn so many `lanes` at a time: each number of them compiles."""
        here = Devices((default_device(),))
        return in_chunks(
            lambda chunk: here.gather(self.on(here, chunk)), indices, lanes or len(indices)
        )


def _drawn(inputs: Inputs, indices: Array) -> Keyed:
    return jax.vmap(lambda index: inputs(index))(indices)
