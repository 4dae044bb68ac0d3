"""How many sines the data need along each axis, from their spectrum."""

import math

import equinox.internal as eqxi
import numpy as np

from jid.formula.formula import Formula
from jid.runtime.arrays import NumArray, namespace, norm, ratio
from jid.samples import sines
from jid.samples.channels import Channels
from jid.samples.line import Line
from jid.samples.plan import Scale

# Samples × test functions along one axis: assembly takes time in proportion.
_WORK_LIMIT = 50_000_000
_COUNT_LIMIT = {1: 1_024, 2: 48, 3: 16, 4: 8}
# White noise passes this multiple of the median power in one bin of 10⁹.
_NOISE_PEAK = 80.0
_NOISY = 1e-5


def sine_scales(
    data: Channels, formula: Formula, counts: tuple[int, ...] | None, widen: bool = True
) -> tuple[tuple[Scale, ...], NumArray]:
    """The sines along each axis, and whether the lowest ones see the dynamics.

    If they do not, and may `widen`, known data get more of them. A traced count cannot depend on
    values, and past a limit it would cost too much; then the same number of sines is swept.
    """
    xp, scales = namespace(data.lines[0].times), []
    enough = xp.asarray(True)
    least = math.ceil(sines.dictionary_count(len(formula.terms)) ** (1 / len(data.lines)))
    for axis, line in enumerate(data.lines):
        count = min(least, line.size // 2) if counts is None else counts[axis]
        spectra = [
            _power(channel.values, channel.line or line, axis) for channel in data.measured.values()
        ]
        wavenumber, reach = _band(xp.stack([xp.zeros(line.size - 1), *spectra]), count)
        enough = enough & (reach <= count)
        sweep: NumArray = np.zeros(())
        if counts is None and widen:
            most = min(_COUNT_LIMIT[len(data.lines)], _WORK_LIMIT // line.size)
            count = max(count, min(int(reach), most)) if xp is np else count
            # One sweep for a whole batch keeps the test functions a shared matrix.
            wanted = xp.where(reach > count, reach, 0)
            sweep = 1.0 * (wanted if xp is np else eqxi.unvmap_max(wanted))
        lag = line.usable.sum() / (np.pi * wavenumber)
        scales.append(Scale(lag, None, sweep, count, line.size))
    return tuple(scales), enough


def _band(power: NumArray, count: int) -> tuple[NumArray, NumArray]:
    """The fastest variable's wavenumber, and how far the tests must reach (0: `count` will do)."""
    xp, samples = namespace(power), power.shape[1] + 1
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


def _power(values: NumArray, line: Line, axis: int) -> NumArray:
    """The cosine power spectrum along one axis, from wavenumber 1 on, with any gaps closed."""
    xp = namespace(values)
    lines = xp.moveaxis(values, axis, -1).reshape(-1, line.size)
    lines = lines - lines[:, :1]
    lines = ratio(lines, norm(lines, (0, 1)))
    position = line.first + line.position
    even = xp.linspace(0, 1, line.size) * (line.usable.sum() - 1)
    lines = xp.apply_along_axis(lambda series: xp.interp(even, position, series), 1, lines)
    mirrored = xp.concatenate([lines, lines[:, -2:0:-1]], axis=1)
    # The transform of an even series is real.
    return xp.sum(xp.fft.rfft(mirrored).real[:, 1:] ** 2, axis=0)
