"""How fast the data vary along each axis, and the test functions that follow from it."""

import math
from collections.abc import Sequence
from typing import Any

import equinox.internal as eqxi
import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.formula.formula import Formula
from jid.runtime.arrays import is_traced, namespace, norm, ratio
from jid.samples import sines
from jid.samples.grid.grid import Grid
from jid.samples.sines import Sines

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
    known = not is_traced(grid)
    grid = jax.device_get(grid) if known else jax.lax.stop_gradient(grid)
    tests, fastest = [], []
    for axis, position in enumerate(grid.coordinates):
        count = _least_count(grid, formula, axis) if counts is None else counts[axis]
        wavenumber, reach = _survey(grid, axis, count)
        sweep: Any = np.zeros(())
        if counts is None:
            count = max(count, min(int(reach), _most_count(grid, axis))) if known else count
            sweep = reach * (reach > count)
            # One sweep for a whole batch keeps the test functions a shared matrix.
            sweep = (np.asarray(sweep) if known else eqxi.unvmap_max(sweep)).astype(float)
        length = namespace(position).asarray(position[-1] - position[0])
        tests.append(Sines(length, sweep, count, formula.orders[axis]))
        fastest.append(wavenumber)
    return tuple(tests), namespace(*fastest).stack(fastest)


def _least_count(grid: Grid, formula: Formula, axis: int) -> int:
    least = math.ceil(sines.dictionary_count(len(formula.terms)) ** (1 / len(grid.shape)))
    return min(least, grid.shape[axis] // 2)


def _most_count(grid: Grid, axis: int) -> int:
    return min(_COUNT_LIMIT[len(grid.shape)], _WORK_LIMIT // grid.shape[axis])


def _survey(grid: Grid, axis: int, count: int) -> tuple[Any, Any]:
    """The fastest variable's wavenumber, and how far the tests must reach (0: `count` will do)."""
    xp, samples = namespace(*grid.values), grid.shape[axis]
    spectra = [
        _power(values, grid.coordinates[axis], axis) for values in grid.values if values.ndim
    ]
    power = xp.stack([xp.zeros(samples - 1), *spectra])
    floor = xp.median(power, axis=1, keepdims=True)
    signal = xp.cumsum(xp.where(power > _NOISE_PEAK * floor, power, 0.0), axis=1)
    total = signal[:, -1:]
    wavenumbers = 1.0 + xp.sum(signal < 0.8 * total, axis=1)
    shares = ratio(signal[:, min(count, samples - 1) - 1], total[:, 0])
    # Noise averages out only over the rows that hold signal, so noisy data need them all.
    noisy = xp.any(ratio(samples * floor, total) > _NOISY)
    enough = sines.lowest_sines_suffice(count, wavenumbers, shares * ~noisy)
    reach = xp.minimum(sines.reach_for(wavenumbers), samples // 2)
    return sines.round_up(wavenumbers.max()), xp.where(enough, 0, reach).astype(int)


def _power(values: Any, position: Any, axis: int) -> Any:
    """The cosine power spectrum along one axis, from wavenumber 1 on."""
    xp = namespace(values, position)
    lines = xp.moveaxis(values, axis, -1).reshape(-1, len(position)).astype(float)
    lines = lines - lines[:, :1]
    lines = ratio(lines, norm(lines, (0, 1)))
    even = position[0] + np.linspace(0, 1, len(position)) * (position[-1] - position[0])
    lines = xp.apply_along_axis(lambda line: xp.interp(even, position, line), 1, lines)
    mirrored = xp.concatenate([lines, lines[:, -2:0:-1]], axis=1)
    return xp.sum(xp.abs(xp.fft.rfft(mirrored)[:, 1:]) ** 2, axis=0)
