"""How fast the data vary along each axis, and the test functions that follow from it."""

import math
from collections.abc import Sequence

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.base import sines
from jid.base.arrays import is_traced, norm, ratio
from jid.base.compiling import hasty_jit
from jid.base.formula import Formula
from jid.base.sines import Sines
from jid.frontends.grid.grid import Grid

# Samples × test functions along one axis: assembly takes time in proportion.
_WORK_LIMIT = 50_000_000
_COUNT_LIMIT = {1: 1_024, 2: 48, 3: 16, 4: 8}
# White noise passes this multiple of the median power in one bin of 10⁹.
_NOISE_PEAK = 80.0
_NOISY = 1e-5


def choose_tests(
    grid: Grid, formula: Formula, counts: Sequence[int] | None
) -> tuple[tuple[Sines, ...], Float[Array, " axes"]]:
    """The test functions along each axis, and the wavenumber of the fastest variable there.

    Known data get as many sines as their band needs. Under `jit` the count cannot depend on
    values, and past a limit it would cost too much; then the same number of sines is swept.
    """
    dimension = len(grid.shape)
    least = math.ceil(sines.dictionary_count(len(formula.terms)) ** (1 / dimension))
    tests, fastest = [], []
    for axis, samples in enumerate(grid.shape):
        count = min(least, samples // 2) if counts is None else counts[axis]
        wavenumber, reach = _survey(jax.lax.stop_gradient(grid), axis, count)
        sweep = jnp.zeros(())
        if counts is None:
            if not is_traced(reach):
                most = min(_COUNT_LIMIT[dimension], _WORK_LIMIT // samples)
                count = max(count, min(int(reach), most))
            # One sweep for a whole batch keeps the test functions a shared matrix.
            sweep = eqxi.unvmap_max(jnp.where(reach > count, reach, 0)).astype(float)
        position = grid.coordinates[axis]
        tests.append(Sines(position[-1] - position[0], sweep, count, formula.orders[axis]))
        fastest.append(wavenumber)
    return tuple(tests), jnp.stack(fastest)


@hasty_jit
def _survey(grid: Grid, axis: int, count: int) -> tuple[Array, Array]:
    """The fastest variable's wavenumber, and how far the tests must reach (0: `count` will do)."""
    samples = grid.shape[axis]
    spectra = [
        _power(values, grid.coordinates[axis], axis) for values in grid.values if values.ndim
    ]
    power = jnp.stack([jnp.zeros(samples - 1), *spectra])
    floor = jnp.median(power, axis=1, keepdims=True)
    signal = jnp.cumsum(jnp.where(power > _NOISE_PEAK * floor, power, 0.0), axis=1)
    total = signal[:, -1:]
    wavenumbers = 1.0 + jnp.sum(signal < 0.8 * total, axis=1)
    shares = ratio(signal[:, min(count, samples - 1) - 1], total[:, 0])
    # Noise averages out only over the rows that hold signal, so noisy data need them all.
    noisy = jnp.any(ratio(samples * floor, total) > _NOISY)
    enough = sines.lowest_sines_suffice(count, wavenumbers, shares * ~noisy)
    reach = jnp.minimum(sines.reach_for(wavenumbers), samples // 2)
    return sines.round_up(wavenumbers.max()), jnp.where(enough, 0, reach).astype(int)


def _power(values: Array, position: Array, axis: int) -> Float[Array, " wavenumbers"]:
    """The cosine power spectrum along one axis, from wavenumber 1 on."""
    lines = jnp.moveaxis(values, axis, -1).reshape(-1, len(position))
    lines = lines - lines[:, :1]
    lines = ratio(lines, norm(lines, (0, 1)))
    even = position[0] + np.linspace(0, 1, len(position)) * (position[-1] - position[0])
    lines = jax.vmap(lambda line: jnp.interp(even, position, line))(lines)
    mirrored = jnp.concatenate([lines, lines[:, -2:0:-1]], axis=1)
    return jnp.sum(jnp.abs(jnp.fft.rfft(mirrored)[:, 1:]) ** 2, axis=0)
