"""An input as a vector of numbers: a multisine or held levels, under its rig's limits.

Vectors are rows of a batch. Each stands for a table of values, of which a run's steps are linear.
"""

import abc
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.sparse

from jid.experiment_design.rig.grid import around, cubic_weights
from jid.experiment_design.signals import ON_A_SWITCH, Clipped, HeldLevels
from jid.montecarlo.samplers import FourierSeries

# Points in the fastest cycle of a table: for the search, and for limits that must hold.
_ROUGH, _DENSE = 12, 64
# Between the points of a dense table, a multisine's slope grows by less than this.
_BETWEEN = 1 / math.cos(math.pi / _DENSE) ** 2


class Allowed(NamedTuple):
    """The limits of one input. Those that were not set are infinite."""

    low: float
    high: float
    slew: float
    rms: float
    at_rest: bool

    @property
    def rest(self) -> float:
        return min(max(0.0, self.low), self.high)


class Waveform(abc.ABC):
    """A vector is measured from the `centre` of the range, in units of its `half` width.

    Attributes:
        anchor: A constant that every limit allows.
        units: For each entry, a change that costs about as much as the others'.
        bounded: Whether the entries must lie within ±1, which then keeps the range.
        switches: The times at which the input is not smooth.
    """

    units: np.ndarray
    bounded: bool
    switches: np.ndarray

    def __init__(self, allowed: Allowed, duration: float, reach: float, about_rest: bool) -> None:
        low, high = max(allowed.low, -reach), min(allowed.high, reach)
        self.allowed, self.duration = allowed, duration
        self.centre, self.half = (low + high) / 2, (high - low) / 2 or 1.0
        about_rest |= allowed.at_rest or allowed.rms < math.inf
        self.anchor = allowed.rest if about_rest else self.centre

    @abc.abstractmethod
    def table(self, vectors: np.ndarray, dense: bool = False) -> np.ndarray: ...

    @abc.abstractmethod
    def pulled_back(self, gradients: np.ndarray) -> np.ndarray:
        """Gradients by the vectors, from those by their tables."""

    @abc.abstractmethod
    def like(self, shapes: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The vectors nearest to some functions of time, whose values ±1 are the range's ends."""

    @abc.abstractmethod
    def signal(self, vector: np.ndarray) -> Clipped | HeldLevels: ...

    @abc.abstractmethod
    def _weights(
        self, times: np.ndarray, pieces: np.ndarray, dense: bool
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """For each time: some places in the table, and their weights. Last comes its length."""

    @abc.abstractmethod
    def _spacing(self, length: int) -> tuple[float, np.ndarray]:
        """The time in which a table moves to its next value, and each one's share of the run."""

    def reading(self, times: np.ndarray, pieces: np.ndarray, dense: bool) -> scipy.sparse.csr_array:
        """The matrix from a table to its values at `times`, on the pieces that hold at `pieces`.

        Before the run, an input has its first value.
        """
        times, pieces = (each.ravel().clip(0, self.duration) for each in (times, pieces))
        places, weights, length = self._weights(times, pieces, dense)
        rows = np.repeat(np.arange(len(times)), places.shape[1])
        return scipy.sparse.csr_array(
            (weights.ravel(), (rows, places.ravel())), (len(times), length)
        )

    def at(self, vector: np.ndarray, times: np.ndarray) -> np.ndarray:
        return self.clipped(self.reading(times, times, True) @ self.table(vector[None], True)[0])

    def clipped(self, tables: np.ndarray) -> np.ndarray:
        return np.asarray(tables.clip(self.allowed.low, self.allowed.high))

    def penalty(self, tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean square of the relative excess over each limit, and its gradient."""
        allowed, (spacing, shares) = self.allowed, self._spacing(tables.shape[1])
        beyond = (tables - self.clipped(tables)) / (2 * self.half)
        penalty, gradient = beyond**2 @ shares, beyond * (shares / self.half)
        if allowed.slew < math.inf:
            span = 2 * allowed.slew * spacing
            steep = np.diff(tables) / span
            steep -= steep.clip(-0.5, 0.5)
            penalty += steep**2 @ shares[1:]
            gradient -= np.diff(steep * (2 * shares[1:] / span), prepend=0.0, append=0.0)
        if allowed.rms < math.inf:
            # One number is far easier to hold than a value at every time.
            strong = np.maximum(tables**2 @ shares / allowed.rms**2 - 1, 0.0) / 20
            penalty += strong**2
            gradient += strong[:, None] * tables * (shares / (5 * allowed.rms**2))
        return penalty, gradient

    def steady(self, levels: np.ndarray | float) -> np.ndarray:
        shares = (self.clipped(np.reshape(levels, (-1, 1))) - self.centre) / self.half
        return self.like(lambda t: shares + 0 * t)

    def within_limits(self, vectors: np.ndarray, enlarged: bool = False) -> np.ndarray:
        """Scaled about the anchor. An end of the range that lies near it is left to clipping."""
        allowed, anchor, safety = self.allowed, self.anchor, 1.0 if self.bounded else _BETWEEN
        vectors = vectors.clip(-1, 1) if self.bounded else vectors
        swings = self.table(vectors, dense=True) - anchor
        spacing, shares = self._spacing(swings.shape[1])
        used = [np.full(len(vectors), 1e-3 if enlarged else 1.0)]
        for room, reach in ((allowed.high - anchor, swings), (anchor - allowed.low, -swings)):
            if room > self.half / 4:
                used.append(reach.max(axis=1) / room)
        if allowed.slew < math.inf:
            steepest = abs(np.diff(swings)).max(axis=1, initial=0.0) / spacing
            used.append(safety * steepest / allowed.slew)
        if allowed.rms < math.inf:
            cross, spare = anchor * swings @ shares, allowed.rms**2 - anchor**2
            used.append((cross + np.sqrt(cross**2 + spare * (swings**2 @ shares))) / spare)
        origin = self.steady(anchor)
        scaled = origin + (vectors - origin) / np.max(used, axis=0)[:, None]
        return scaled.clip(-1, 1) if self.bounded else scaled


class Multisine(Waveform):
    """The mean, then the cosines and the sines of some `harmonics` of the duration."""

    def __init__(self, allowed: Allowed, duration: float, harmonics: range, offset: bool) -> None:
        # Without an `offset` the mean is zero, unless the range needs an operating point.
        offset |= not allowed.low < 0 < allowed.high
        reach = allowed.rms * math.sqrt(2 * len(harmonics) + 1)
        super().__init__(allowed, duration, reach, not offset)
        self.harmonics, self.bounded, self.switches = np.array(harmonics), False, np.zeros(1)
        numbers, zeros = self.harmonics, 0.0 * self.harmonics
        steepness = 2 * np.pi / duration * np.r_[0, numbers, numbers] * self.half / allowed.slew
        self.units = min(allowed.rms / self.half, 1.0) / np.hypot(1.0, steepness)
        # Rows that are held at those of the anchor: the mean, the first value and the first slope.
        held = [] if offset else [np.r_[1.0, zeros, zeros]]
        if allowed.at_rest:
            held += [np.r_[1.0, zeros + 1, zeros], np.r_[0.0, zeros, numbers]]
        if len(held) >= len(self.units):
            raise ValueError("The band is too narrow for an input that starts and ends at rest.")
        self._held = np.reshape(held, (-1, len(self.units)))
        self._release = self.units * np.linalg.pinv(self._held * self.units).T
        self._origin = np.r_[(self.anchor - self.centre) / self.half, zeros, zeros]

    def table(self, vectors: np.ndarray, dense: bool = False) -> np.ndarray:
        values = scipy.fft.irfft(self._spectrum(vectors), self._points(dense), norm="forward")
        return np.column_stack([values, values[:, 0]])

    def pulled_back(self, gradients: np.ndarray) -> np.ndarray:
        spectrum = scipy.fft.rfft(gradients[:, :-1]) + gradients[:, -1:]
        whole = self.half * self._entries(spectrum)
        return whole - whole @ self._release.T @ self._held

    def like(self, shapes: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        times = np.linspace(0, self.duration, self._points(False), endpoint=False)
        spectrum = scipy.fft.rfft(shapes(times), norm="forward")
        spectrum[:, 1:] *= 2
        return self._kept(self._entries(spectrum))

    def signal(self, vector: np.ndarray) -> Clipped:
        spectrum = self._spectrum(vector[None])[0]
        spectrum[1:] *= 2
        series = FourierSeries(spectrum.real, -spectrum.imag, self.duration)
        return Clipped(series, self.allowed.low, self.allowed.high)

    def _points(self, dense: bool) -> int:
        per_cycle = _DENSE if dense else _ROUGH
        return int(scipy.fft.next_fast_len(self.harmonics[-1] * per_cycle, True))

    def _kept(self, vectors: np.ndarray) -> np.ndarray:
        return vectors - (vectors - self._origin) @ self._held.T @ self._release

    def _spectrum(self, vectors: np.ndarray) -> np.ndarray:
        scaled, count = self.half * self._kept(vectors), len(self.harmonics)
        spectrum = np.zeros((len(vectors), self.harmonics[-1] + 1), complex)
        spectrum[:, 0] = self.centre + scaled[:, 0]
        spectrum[:, -count:] = (scaled[:, 1:-count] - 1j * scaled[:, -count:]) / 2
        return spectrum

    def _entries(self, spectrum: np.ndarray) -> np.ndarray:
        waves = spectrum[:, self.harmonics]
        return np.column_stack([spectrum[:, 0].real, waves.real, -waves.imag])

    def _weights(
        self, times: np.ndarray, pieces: np.ndarray, dense: bool
    ) -> tuple[np.ndarray, np.ndarray, int]:
        knots = np.linspace(0, self.duration, self._points(dense) + 1)
        places = around(knots, times)
        return places, np.asarray(cubic_weights(knots[places], times)), len(knots)

    def _spacing(self, length: int) -> tuple[float, np.ndarray]:
        return self.duration / (length - 1), np.r_[0.0, np.full(length - 1, 1 / (length - 1))]


class Levels(Waveform):
    """One entry for each hold; the last lasts to the end. A slew limit adds a ramp to each."""

    def __init__(self, allowed: Allowed, duration: float, hold: float) -> None:
        count = max(math.floor(duration / hold + ON_A_SWITCH), 1)
        super().__init__(allowed, duration, allowed.rms * math.sqrt(count), False)
        self.hold, self.ramp = hold, min(hold, 2 * self.half / allowed.slew)
        self.edges, self.bounded = hold * np.arange(count), True
        self.switches = np.r_[self.edges, self.edges[1:] + self.ramp]
        self.units = np.full(count, min(allowed.rms / self.half, 1.0) * math.sqrt(count))
        self._free = np.full(count, allowed.low < allowed.high)
        self._free[[0, -1]] &= not allowed.at_rest

    def table(self, vectors: np.ndarray, dense: bool = False) -> np.ndarray:
        return self.clipped(np.where(self._free, self.centre + self.half * vectors, self.anchor))

    def pulled_back(self, gradients: np.ndarray) -> np.ndarray:
        return self.half * self._free * gradients

    def like(self, shapes: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        middles = (self.edges + np.r_[self.edges[1:], self.duration]) / 2
        return np.where(self._free, shapes(middles), (self.anchor - self.centre) / self.half)

    def signal(self, vector: np.ndarray) -> HeldLevels:
        return HeldLevels(self.table(vector[None])[0], self.hold, self.ramp)

    def _weights(
        self, times: np.ndarray, pieces: np.ndarray, dense: bool
    ) -> tuple[np.ndarray, np.ndarray, int]:
        place = np.searchsorted(self.edges - ON_A_SWITCH * self.hold, pieces) - 1
        left = (1 - (times - self.edges[place]) / self.ramp).clip(0, 1) if self.ramp else 0 * times
        places = np.stack([np.maximum(place - 1, 0), place], axis=-1)
        return places, np.stack([left, 1 - left], axis=-1), len(self.edges)

    def _spacing(self, length: int) -> tuple[float, np.ndarray]:
        # A ramp has no more energy than if it held each of its ends for half the time.
        changes = self.edges[1:] + self.ramp / 2
        return self.ramp, np.diff(np.r_[0.0, changes, self.duration]) / self.duration
