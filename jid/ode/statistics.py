"""Rough sizes and speeds along a trajectory, gathered while it is integrated."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jid.runtime.arrays import EPS, ratio


class Statistics(NamedTuple):
    """`moments` integrates y − origin, its square, |y′| and y′²."""

    origin: Float[Array, " states"]
    excursion: Float[Array, " states"]
    moments: Float[Array, "4 states"]
    snapshots: Float[Array, "snapshots states"]

    def add(self, weights: Array, states: Array, rates: Array) -> "Statistics":
        offsets = states - self.origin
        powers = jnp.stack([offsets, offsets**2, jnp.abs(rates), rates**2], axis=1)
        return self._replace(
            excursion=jnp.maximum(self.excursion, jnp.abs(offsets).max(axis=0)),
            moments=self.moments + jnp.sum(weights[:, None, None] * powers, axis=0),
        )

    def with_snapshots(
        self, wanted: Float[Array, " snapshots"], times: Array, states: Array
    ) -> "Statistics":
        """For each wanted time, keep the last state that is no later."""
        passed = (times <= wanted[:, None]).sum(axis=1)
        latest = states[jnp.maximum(passed - 1, 0)]
        return self._replace(snapshots=jnp.where(passed[:, None] > 0, latest, self.snapshots))

    @property
    def magnitudes(self) -> Array:
        return jnp.abs(self.origin) + self.excursion

    def variations(self, length: Array) -> Array:
        """∫ (y − mean)² for each state."""
        return jnp.maximum(self.moments[1] - self.moments[0] ** 2 / length, 0.0)

    def wavenumbers(self, length: Array) -> Array:
        """Each state's RMS wavenumber. One sharp transient is no fast signal, so turns cap it."""
        typical = length / jnp.pi * jnp.sqrt(ratio(self.moments[3], self.variations(length)))
        turns = ratio(self.moments[2], self.excursion + 1e3 * EPS * jnp.abs(self.origin))
        return jnp.minimum(typical, 10 * turns).clip(min=1.0)
