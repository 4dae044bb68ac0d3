"""Measurement noise, added to whatever an experiment measured."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jid.runtime.arrays import nonnegative
from jid.solver.noise import stated_noise
from jid.solver.system import LinearSystem, Readings, stack


def checked_noise(noise: Any) -> Array | dict[str, Array]:
    if isinstance(noise, Mapping):
        return {name: nonnegative(level, "noise") for name, level in noise.items()}
    return nonnegative(noise, "noise")


def add_noise(system: LinearSystem, noise: Any, key: Array) -> LinearSystem:
    """Add Gaussian noise to the samples behind a system, or to its b if there are none.

    Args:
        system: From `assemble`, an experiment with `samples`, or your own G and b.
        noise: The standard deviation: one number, or a dict by variable.
        key: A JAX random key.

    Returns:
        The `LinearSystem` that such sensors would have given. Its bounds allow for the noise.
    """
    if not system.readings:
        return _noisy_targets(system, target_noise(system, noise), key)
    keys = jax.random.split(key, len(system.readings))
    noisy = stack([_noisy_shot(*pair, noise) for pair in zip(system.readings, keys, strict=True)])
    return eqx.tree_at(lambda s: s.valid, noisy, noisy.valid & system.valid)


def target_noise(system: LinearSystem, noise: Any) -> Array:
    """`noise=` for a system without readings, where b is what was measured."""
    if isinstance(noise, Mapping) or jnp.shape(noise) not in ((), system.b.shape):
        raise ValueError("This experiment has no named readings: give noise as one number, for b.")
    return jnp.broadcast_to(noise, system.b.shape)


def _noisy_shot(readings: Readings, key: Array, noise: Any) -> LinearSystem:
    values = readings.values
    levels = stated_noise(noise, values, readings.sensors)
    keys = dict(zip(values, jax.random.split(key, len(values)), strict=True))
    noisy = {
        name: values[name] + level * jax.random.normal(keys[name], values[name].shape)
        for name, level in levels.items()
    }
    return readings.system(noisy, levels)


def _noisy_targets(system: LinearSystem, level: Array, key: Array) -> LinearSystem:
    if system.homogeneous:
        raise ValueError("This experiment has neither readings nor a b to add noise to.")
    b = system.b + level * jax.random.normal(key, system.b.shape)
    return eqx.tree_at(lambda s: s.b, system, b).with_target_noise(level)
