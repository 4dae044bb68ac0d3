"""The inputs that an engineer would try, to compare with a design and to start its search from."""

import functools
import math

import numpy as np
import scipy.fft

from jid.experiment_design.rig.scales import Scales
from jid.experiment_design.rig.space import RunSpace
from jid.experiment_design.rig.waveforms import Waveform

MULTISINE, CHIRP, STEP, OTHER = "random multisine", "chirp", "step", ""
KINDS = np.array([MULTISINE] * 16 + [CHIRP] * 4 + [STEP] * 4 + [OTHER] * 16)
# Where each chirp ends, and each group of multisines, as a share of the band.
SWEPT = np.array([[0.8], [0.4], [0.2], [0.08]])


def candidates(space: RunSpace, scales: Scales, random: np.random.Generator) -> np.ndarray:
    """A vector for each of the `KINDS`, as large as the limits on the inputs allow."""
    inputs = [
        waveform.like(functools.partial(_shapes, waveform, place, scales, random))
        for place, waveform in enumerate(space.waveforms)
    ]
    starts = random.uniform(-1, 1, (len(KINDS), len(space.half)))
    return space.within_limits(space.vectors(inputs, starts), enlarged=True)


def _shapes(
    waveform: Waveform, place: int, scales: Scales, random: np.random.Generator, t: np.ndarray
) -> np.ndarray:
    """Each input has its `place`, and shapes of its own, so that the effects can be told apart."""
    duration, numbers = waveform.duration, np.array(scales.harmonics)
    s, (low, high), others = t / duration, numbers[[0, -1]], np.sum(KINDS == OTHER)
    # An edge takes as long as the band or the slew limit needs.
    slewed = 0.0 if waveform.bounded else 3 * waveform.half / waveform.allowed.slew / duration
    edge = min(max(slewed, 1e-9 if waveform.bounded else 1.5 / high), 0.25)

    def pulse(start: float) -> np.ndarray:
        rise = (np.minimum(s - start, 1 - s) / edge).clip(0, 1)
        return np.asarray(rise**2 * (3 - 2 * rise))

    def multisines(amplitudes: np.ndarray) -> np.ndarray:
        spectrum = np.zeros((len(amplitudes), high + 1), complex)
        spectrum[:, numbers] = amplitudes * np.exp(2j * np.pi * random.random(amplitudes.shape))
        values = scipy.fft.irfft(spectrum, max(len(t), 2 * high + 1))[:, : len(t)]
        return np.asarray(values / abs(values).max(axis=1, keepdims=True))

    # A whole number of cycles, so that a chirp ends where it began. Every other input sweeps down.
    cycles, run = np.ceil(low - 1 + SWEPT * (high - low + 1) / 2), 1 - s if place % 2 else s
    chirps = np.sin(2 * np.pi * ((low - 1) * run + (cycles - low + 1) * run**2) + place // 2)
    late = 0.5 / (place + 1)
    steps = [2 * pulse(late) - 1, 1 - 2 * pulse(late), pulse(late / 5)]
    steps.append(pulse(0.5 - late) if place else np.ones_like(s))
    # Under a slew limit, an engineer would give the high frequencies less.
    steepness = 2 * np.pi * numbers / duration * waveform.half / waveform.allowed.slew
    falling = 1 / np.hypot(1, steepness)
    bands = falling * (numbers <= low + np.maximum(SWEPT * (high - low), 2))
    flat = multisines(bands.repeat(np.sum(KINDS == MULTISINE) // len(bands), axis=0))
    # The rest are squared off, and favour the model's own frequency or one drawn at random.
    centres = np.exp(random.uniform(math.log(low), math.log(high), (others, 1)))
    if ringing := scales.modes.oscillation * duration / (2 * np.pi):
        centres[: others // 4] = ringing
    widths = random.choice([0.1, 0.3, 1.0], (others, 1))
    rest = np.tanh(4 * multisines(falling / (1 + (np.log(numbers / centres) / widths) ** 4)))
    shapes = np.vstack([flat, chirps, steps, rest])
    if not waveform.allowed.at_rest:
        return shapes
    level = (waveform.anchor - waveform.centre) / waveform.half
    return np.asarray(level + (shapes - level) * pulse(0.0))
