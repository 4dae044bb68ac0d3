"""Measurement noise, added to whatever an experiment measured."""

from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.runtime.arrays import is_traced
from jid.solver.noise import Noise, NoiseOption, Written, stated_noise
from jid.solver.system import LinearSystem, Readings, require_system, stack


def checked_noise(noise: NoiseOption) -> Noise | dict[str, Noise] | None:
    """As a pytree whose leaves are the sizes, so that a new size compiles nothing."""
    if isinstance(noise, Mapping):
        return {name: _sized(written) for name, written in noise.items() if written is not None}
    return None if noise is None else _sized(noise)


def _sized(written: Written) -> Noise:
    noise = Noise.of(written)
    if noise.size is None:
        # This refuses it, before anything is compiled.
        noise.deviation(np.zeros(()))
    return noise


def add_noise(system: LinearSystem, noise: NoiseOption, key: Array) -> LinearSystem:
    """Add Gaussian noise to the samples behind a system, or to its b if there are none.

    Args:
        system: From `assemble`, an experiment with `samples`, or your own G and b.
        noise: A standard deviation, a share of each reading such as "2%", or a dict of those.
        key: A JAX random key.

    Returns:
        The `LinearSystem` that such sensors would have given. Its bounds allow for the noise.
    """
    require_system(system, "add_noise")
    noise = checked_noise(noise)
    if not system.readings:
        return _noisy_targets(system, target_noise(system, noise), key)
    keys = jax.random.split(key, len(system.readings))
    noisy = stack(_noisy_shots(system.readings, keys, noise))
    return eqx.tree_at(lambda s: s.valid, noisy, noisy.valid & system.valid)


def target_noise(system: LinearSystem, noise: NoiseOption) -> Array:
    """`noise=` for a system without readings, where b is what was measured."""
    stated = checked_noise(noise)
    shapes = (size.shape for size in jax.tree.leaves(stated))
    if not isinstance(stated, Noise) or next(shapes) not in ((), system.b.shape):
        raise ValueError("This experiment has no named readings: give noise as one number, for b.")
    return jnp.broadcast_to(stated.deviation(system.b), system.b.shape)


def _noisy_shots(
    shots: Sequence[Readings], keys: Array, noise: NoiseOption
) -> LinearSystem | list[LinearSystem]:
    """Traced shots that are alike make a batch, so that their work is compiled only once."""
    forms = [(jax.tree.structure(x), [*map(jnp.shape, jax.tree.leaves(x))]) for x in shots]
    if len(shots) == 1 or not is_traced(shots) or any(form != forms[0] for form in forms):
        return [_noisy_shot(*pair, noise) for pair in zip(shots, keys, strict=True)]

    def stacked(*leaves: Array) -> Array | None:
        return None if all(leaf is leaves[0] for leaf in leaves) else jnp.stack(leaves)

    def noisy(own: Readings, key: Array) -> LinearSystem:
        return _noisy_shot(eqx.combine(own, shots[0]), key, noise)

    return jax.vmap(noisy)(jax.tree.map(stacked, *shots), keys)


def _noisy_shot(readings: Readings, key: Array, noise: NoiseOption) -> LinearSystem:
    values = readings.values
    levels = stated_noise(noise, values, readings.sensors)
    # JAX sorts a dict that it traces, and a key must give the same noise either way.
    keys = dict(zip(sorted(values), jax.random.split(key, len(values)), strict=True))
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
