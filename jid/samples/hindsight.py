"""What the residual of a differential equation says about the noise, beyond the samples' roughness.

With few samples to a cycle, the signal itself is as rough as noise. Noise would stay in the
residual, though, so no channel has more than would leave all of that.

A residual may also be louder than white noise leaves, and have the spectrum of noise that
accumulates: in a sensor, as that of a running total does, or in the state, as a disturbance's does.

Under fine tests most of the noise's residual is fast. That of a missing term is slow, and may stand
far above the noise at its own frequencies though it adds little to the whole.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.fft
from scipy.special import chdtri, fdtri, ndtr

from jid.runtime.arrays import EPS, NumArray, changed, hashed, norm, ratio, signs
from jid.runtime.sparse import along
from jid.samples.draws import NUDGE, changes, tested_changes
from jid.samples.noise import channel_draws, noise_at
from jid.samples.roughness import Differences
from jid.samples.scales import moving_names
from jid.samples.weak_form import SampleForm
from jid.solver.lags import projection
from jid.solver.margins import ALIKE, CHANCE, COMPUTED, ORDER, SAFETY
from jid.solver.system import LinearSystem, Uncertainty

# The steps of a random walk, over the white noise that its differences pass for.
_STEPS = math.sqrt(math.comb(2 * ORDER, ORDER) / math.comb(2 * ORDER - 2, ORDER - 1))
# The powers of accumulating noise that are tried, against that of white noise.
_MIXES = np.geomspace(1e-2, 1e4, 13)[:, None]
# The frequencies are pooled in so many bands. Correlated noise may fall off from these corners;
# from lower ones, no record could tell it from a walk.
_BANDS, _CORNERS = 24, 2.0 ** np.arange(4, 12)[:, None]
# So many frequencies stand for the tests' band, and for a wider one that they still pass a little.
_TONES, _REACHES = 16, np.array([1, 4])
# The sizes in `Roughness` that hum has a part in, and those of the fastest hum of size one.
_OF_HUM = {"correlated": 1.0, "slope": np.pi, "density": 1.0}


class Leftovers(NamedTuple):
    """The least squares of a known system: `vectors` v with [G | b] v the weighted `residuals`."""

    weights: np.ndarray
    basis: np.ndarray
    vectors: np.ndarray
    residuals: np.ndarray

    @classmethod
    def of(cls, form: SampleForm, system: LinearSystem) -> "Leftovers | None":
        """None unless it is that of a series, with rows to spare."""
        errors, columns = system.uncertainty, np.column_stack([system.G, system.b])
        if len(form.data.lines) > 1:
            return None
        terms, finite = len(system.terms), np.isfinite(columns.sum() + errors.draws.sum())
        return (
            cls.fitted(errors.weights, columns, terms)
            if errors.counted > terms and finite
            else None
        )

    @classmethod
    def fitted(cls, weights: NumArray, columns: NumArray, terms: int) -> "Leftovers":
        rows = np.asarray(weights)[:, None]
        G, b = np.split(rows * columns, [terms], axis=1)
        basis, fits = projection(ratio(G, norm(G)), b)
        fits = ratio(fits, norm(G)[:, None])
        return cls(rows, basis, np.r_[-fits, np.eye(b.shape[1])], b - G @ fits)

    def louder_than(self, noise: np.ndarray) -> np.ndarray:
        """For each target, whether its residual plainly exceeds these, which are `left_by` some."""
        return np.asarray(norm(self.residuals) > ALIKE * norm(noise, (0, 1)) / np.sqrt(len(noise)))

    def left_by(self, draws: NumArray) -> np.ndarray:
        """`(draws, rows, targets)`: the residuals that some draws of an error would leave."""
        return self.outside(self.weights * (draws @ self.vectors))

    def outside(self, columns: NumArray) -> np.ndarray:
        """The part of some weighted columns that the terms cannot make."""
        return np.asarray(columns - self.basis @ (self.basis.T @ columns))

    def possible(self, draws: NumArray) -> float:
        """The largest share of such an error that could have left residuals so small."""
        powers, (rows, terms) = np.mean(self.left_by(draws) ** 2, axis=0), self.basis.shape
        # Neighbouring rows overlap, so they count by half. A few may hold all the noise.
        freedom = np.minimum(_counts(powers)[-1], rows - terms) / 2
        least = chdtri(freedom, ndtr(CHANCE + 1)) / freedom * powers.sum(axis=0)
        return float(np.fmin.reduce(norm(self.residuals) / np.sqrt(least), initial=1.0))


def _counts(powers: np.ndarray) -> np.ndarray:
    """Up to each row, how many equal ones would have as steady a sum as those with these powers."""
    shares = ratio(powers, powers.sum(axis=0))
    return ratio(shares.cumsum(axis=0) ** 2, np.cumsum(shares**2, axis=0))


def _by_frequency(form: SampleForm, left: Leftovers, residuals: np.ndarray) -> np.ndarray:
    """`(frequencies, targets)`: mean powers. Sines run along frequency, and splines along time."""
    rows = residuals[:, left.weights[:, 0] > 0]
    rows = rows if form.plan.family == "sines" else scipy.fft.dct(rows, axis=1, norm="ortho")
    return np.mean(rows**2, axis=0)


def stray(form: SampleForm, left: Leftovers, noise: np.ndarray, errors: Uncertainty) -> np.ndarray:
    """As in `Uncertainty`. The faster half of the residual says how much `noise` there is."""
    assert errors.colour is not None and errors.deviation is not None
    residuals = left.residuals[None], noise, left.left_by(errors.deviation[None])
    seen, heard, deviated = (_by_frequency(form, left, each) for each in residuals)
    half, counts = len(seen) // 2, _counts(heard)
    # Noise that lies in a few rows is alike at many frequencies.
    distinct = ratio(_counts(np.mean(noise**2, axis=0))[-1], counts[-1]).clip(max=1.0)
    freedoms = (distinct * counts).clip(min=1.0), distinct * _counts(heard[half:])[-1]
    level = np.square(errors.colour) * ratio(seen[half:].sum(axis=0), heard[half:].sum(axis=0))
    # An F test of all that lies below each frequency.
    most = fdtri(*freedoms, ndtr(CHANCE + 1)) * level * heard.cumsum(axis=0)
    excess = np.sqrt(np.fmax.reduce((seen - deviated).cumsum(axis=0) - most, initial=0.0))
    part = ratio(left.residuals, left.weights) * ratio(excess, norm(left.residuals))
    return np.pad(part, ((0, 0), (len(form.formula.terms), 0)))


def quieter(form: SampleForm, left: Leftovers, draws: NumArray) -> SampleForm | None:
    """The form with less noise, if it has far less residual than its `draws` would leave."""
    if left.possible(draws) > 1 / SAFETY:
        return None
    guessed = [name for name in form.errors if not form.data.measured[name].stated.any()]
    shares = tuple((name, left.possible(channel_draws(form, name))) for name in guessed)
    humming = {}
    # In a slow signal, such roughness is hum that no test passes. It still bends a nonlinear term.
    for name, share in shares if form.is_slow else ():
        errors, rough = form.errors[name], np.nan_to_num(_passed(form, name, 1))
        hum = SAFETY * rough * np.sqrt(1 - share**2)
        sizes = {key: np.hypot(getattr(errors, key), gain * hum) for key, gain in _OF_HUM.items()}
        humming[name] = errors._replace(**sizes)
    return form.under(changed(form.plan, quiet=shares), humming)


def without_harmonics(form: SampleForm, left: Leftovers) -> SampleForm | None:
    """The form with less correlated noise, if the signal's own harmonics passed for that.

    Hum within the tests' band would stay in the residual. Faster hum shows in short differences.
    """
    lessened = {}
    for name, errors in form.errors.items() if form.formula.curved else ():
        if not errors.correlated > 0:
            continue
        reaches = form.tests[0].top_rate * _REACHES
        share = np.fmin.reduce([_possible_hum(form, left, name, reach) for reach in reaches])
        if share < 1:
            sizes = {key: share * getattr(errors, key) for key in _OF_HUM}
            lessened[name] = errors._replace(**sizes)
    return form.under(form.plan, lessened) if lessened else None


def _possible_hum(form: SampleForm, left: Leftovers, name: str, reach: NumArray) -> float:
    """A share of the correlated noise. Below the rate `reach`, the residual limits it."""
    line, values = form.data.measured[name].line or form.data.lines[0], form.data.values
    size, reach = form.errors[name].correlated, min(reach, np.pi / line.mean_step)
    fast = _passed(form, name, math.ceil(2 * np.pi / 3 / (reach * line.mean_step))) / size
    if not SAFETY * fast < 1:
        return 1.0
    tones = np.cos(np.linspace(reach, 0, _TONES, endpoint=False)[:, None] * line.times)
    change = {name: changes(form.rule, values, {name: values[name] + NUDGE * size * tones})}
    heard = left.left_by(tested_changes(form.rule, form.formula, change, _TONES)[0] / NUDGE)
    slow = (norm(left.residuals) / norm(heard, 1)).min(axis=1).max()
    return float(SAFETY * np.hypot(fast, CHANCE * slow))


def _passed(form: SampleForm, name: str, stride: int) -> float:
    """The most that differences pass at this `stride`, half of it, and so on; NaN without room.

    That is over half of any tone with at most three strides to its period.
    """
    line, values = form.data.measured[name].line or form.data.lines[0], form.data.values[name]
    strides, unit = -(-stride // 2 ** np.arange(stride.bit_length() + 1)), np.ptp(values)
    differences = Differences(line, strides=np.unique(strides))
    return float(unit * differences.by_stride(ratio(values, unit), differences.inside)[0].max())


def accumulated(form: SampleForm, left: Leftovers, noise: np.ndarray) -> np.ndarray | None:
    """As in `Uncertainty`. Of the spectra that suit a residual, that which hides most is taken."""
    loud, values = left.louder_than(noise), form.data.values
    states = sorted(moving_names(form.formula) & form.errors.keys())
    states = [n for n in states if form.variances[n] > (COMPUTED * values[n].std()) ** 2]
    if not loud.any() or not states:
        return None
    flips = signs(hashed(~form.data.lines[0].entries), np.arange(len(noise))[:, None] % 32)
    pushes = np.zeros((len(noise), *form.raw.shape))
    pushes[..., len(form.formula.terms) :] = along(form.rule.tests[0][0], flips, -1)[..., None]
    kinds: list[NumArray] = [pushes]
    for place, name in enumerate(states, 1):
        # What a filter has smoothed moves further between distant samples than such a walk could.
        if form.errors[name].correlated ** 2 < form.variances[name] * flips.shape[1] / ORDER:
            kinds.append(_walks(form, name, np.roll(flips, place, 0)))
    spectra = _Spectra(form, left, noise)
    fits = np.array([spectra.mixed(left.left_by(kind)) for kind in kinds])
    deviances, sizes = fits.swapaxes(0, 1)
    # A walk is no rougher than the samples are.
    deviances[1:] += np.where(sizes[1:] > SAFETY, np.inf, -CHANCE)
    # One that is just as rough stands unless the residual refutes it.
    natural = (abs(np.log(sizes[1:] + EPS)) < np.log(SAFETY)).any(axis=0)
    evidence = spectra.stationary() - deviances.min(axis=0)
    likely = loud & (evidence > np.where(natural, -CHANCE, CHANCE**2))
    sizes *= likely & (np.arange(len(kinds))[:, None] == deviances.argmin(axis=0))
    if not sizes.any():
        return None
    pushes[..., len(form.formula.terms) :] *= sizes[0]
    return np.tensordot(np.r_[1.0, sizes[1:].max(axis=1)], kinds, 1)


def _walks(form: SampleForm, name: str, flips: np.ndarray) -> NumArray:
    """Draws of the error if all the noise of this channel were a random walk's."""
    values, line = form.data.values, form.data.measured[name].line or form.data.lines[0]
    walks = np.cumsum(_STEPS * noise_at(form, name, [1]) * flips, axis=-1)
    moved = values[name] + NUDGE * (walks - walks[:, line.first])
    change = {name: changes(form.rule, values, {name: moved})}
    return tested_changes(form.rule, form.formula, change, len(flips))[0] / NUDGE


class _Spectra:
    """Whittle's likelihood of each residual, in bands of frequency."""

    def __init__(self, form: SampleForm, left: Leftovers, white: np.ndarray) -> None:
        self.form, self.left, rows = form, left, np.count_nonzero(left.weights)
        edges = np.unique(np.geomspace(1, rows + 1, _BANDS).round().astype(int)) - 1
        self.starts, self.counts = edges[:-1], np.diff(edges)
        self.seen, self.white = self._powers(left.residuals[None]), self._powers(white)

    def _powers(self, draws: np.ndarray) -> np.ndarray:
        """`(targets, 1, bands)`."""
        powers = np.add.reduceat(_by_frequency(self.form, self.left, draws), self.starts)
        powers = powers.T[:, None] / self.counts
        return powers + EPS * powers.max(axis=-1, keepdims=True)

    def _deviances(self, shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of `(targets, some, bands)` shapes, each at its best level; and those levels."""
        levels = (self.seen / shapes) @ self.counts / self.counts.sum()
        deviances = np.log(levels[..., None] * shapes) @ self.counts
        return np.nan_to_num(deviances, nan=np.inf, neginf=np.inf), levels

    def stationary(self) -> np.ndarray:
        """The least deviance of white, correlated or filtered noise in the sensors."""
        middles = self.starts + (self.counts + 1) / 2
        filters = np.concatenate([1 + (middles / _CORNERS) ** power for power in (2, 4, 8)])
        return self._deviances(self.white / filters)[0].min(axis=1)

    def mixed(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least deviance of white noise plus a multiple of these draws, and that multiple."""
        powers = self._powers(draws)
        mixes = _MIXES * ratio(self.white @ self.counts, powers @ self.counts)[..., None]
        deviances, levels = self._deviances(self.white + mixes * powers)
        best = np.arange(len(deviances)), deviances.argmin(axis=1)
        return deviances[best], np.sqrt(levels * mixes[..., 0])[best]
