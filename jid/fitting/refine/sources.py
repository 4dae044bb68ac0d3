"""What the residual of a fitted trajectory says about the errors behind it.

There are two kinds of source. A sensor adds noise, of some spectrum, to its own samples. A push
on the state, from a disturbance or a noisy input, goes through the dynamics: it shows at a
resonance, or as a wandering phase, just where it looks most like a change in the coefficients.
Each source has a known spectrum in the residual, once the fit has absorbed its share. Their
variances are those that make the residual's spectrum likeliest (Whittle's likelihood).

Samples are in units of each variable's noise, as arrays `(segments, residuals, cases)`.
"""

from typing import NamedTuple

import numpy as np
from scipy.fft import dct, idct
from scipy.linalg import block_diag
from scipy.ndimage import uniform_filter1d
from scipy.optimize import nnls
from scipy.special import chdtri

from jid.fitting.refine.likelihood import MultipleShooting
from jid.fitting.refine.track import input_noise
from jid.runtime.arrays import EPS, changed, hashed, norm, ratio, rms, signs
from jid.runtime.linalg import triangle
from jid.solver.system import DRAWS, LinearSystem

# How often white noise of one size may be taken for something else. That costs only tightness.
_FALSE_ALARM = 0.01
# A band of frequencies spans this ratio, which resolves a resonance with a quality of ten.
_BAND = 1.1
# A local variance needs about this many samples, and no spectrum can be judged from fewer.
_WINDOW = 48
# The fall in deviance that admits a source to the standard errors: by chance, one time in 25.
_PRICE = 3.0
# Where a sensor is quieter than this share of its usual noise, the fit's own error is what shows.
_QUIETEST = 0.1
_ITERATIONS = 8


class Variances(NamedTuple):
    """The spectrum of each variable's noise, and the variance of each push."""

    spectra: list[np.ndarray]
    pushes: np.ndarray


class Sources:
    """The errors behind a finished search.

    Attributes:
        slopes: The samples' derivatives by the coefficients, with the starts fitted anew.
        white: Whether white noise on the sensors and the inputs explains the residual.
        likeliest: The `Variances` behind the standard errors.
        possible: With as much more of each push as the residual cannot rule out.
    """

    def __init__(self, search: MultipleShooting) -> None:
        self.chain = chain = search.chain
        self.times = search.segments.steps.times
        seen = ~np.isnan(search.segments.steps.observed)
        self.seen = [
            (seen & own).reshape(len(seen), -1) for own in np.eye(seen.shape[2], dtype=bool)
        ]
        self.residuals = (search.solution.residuals / search.noise).reshape(len(seen), -1, 1)
        self.slopes = -chain.settle(chain.slopes, chain.ends)[2]
        self.influence = self.slopes @ search.covariance
        self.starts = [_band_starts(own.sum()) for own in self.seen]
        self.shapes = [_spectra(own.sum()) for own in self.seen]
        self.profile, self.mixing = self._unevenness()
        levels = np.maximum(search.stated_inputs, input_noise(search.track))
        self.pushes, self.bends = search.pushes(levels)
        told = ratio(search.stated_inputs, levels) ** 2

        counts = np.concatenate([np.diff(own) for own in self.starts])
        observed, expected = self._power(self.residuals) + EPS, self._expected()
        *firsts, noises = np.cumsum([0, *(own.shape[1] for own in self.shapes)])
        places = np.arange(expected.shape[1])
        white, pushes = np.isin(places, firsts), places >= noises

        def fitted(free: np.ndarray, inputs: np.ndarray) -> tuple[float, np.ndarray, int]:
            known = np.zeros(len(places))
            known[noises : noises + len(inputs)] = inputs
            found, deviance = _whittle(observed, counts, expected * free, expected @ known)
            return deviance, known + found, int(np.count_nonzero(found[~white]))

        # An input that looks rough is noisy, unless the states show that they felt the roughness.
        seen, stated = fitted(white, np.ones(len(told))), fitted(white, told)
        felt = seen[0] - stated[0] > chdtri(1, _FALSE_ALARM)
        plain, inputs = (stated, told) if felt else (seen, np.ones(len(told)))
        pushed, pink, whole = (
            fitted(white | free, inputs) for free in (pushes, np.roll(white, 1), ~white)
        )
        plain[1][white] = 1.0
        self.white = counts.sum() >= _WINDOW and all(
            plain[0] - deviance < chdtri(1 + extra, _FALSE_ALARM)
            for deviance, _, extra in (pushed, whole)
        )
        # A free spectrum can mimic a source that hides more of itself in the fit, so it pays extra.
        fits = plain, pushed, pink, whole
        best = min(fits, key=lambda fit: fit[0] + _PRICE * (fit[2] + (fit is whole)))[1]
        parts = zip(self.shapes, np.split(best[:noises], firsts[1:]), strict=True)
        self.likeliest = Variances([own @ sizes for own, sizes in parts], best[pushes])
        relative = expected[:, pushes] / (expected @ pushed[1])[:, None]
        unsure = ratio(1.0, np.sqrt(counts @ relative**2 / 2))
        self.possible = self.likeliest._replace(pushes=np.maximum(best, pushed[1])[pushes] + unsure)

    def factor(self, tests: np.ndarray, variances: Variances) -> np.ndarray:
        """F such that F Fᵀ is the covariance of the samples' errors, summed against `tests`."""
        # The chain is symmetric, so the multipliers of a test are its response to each gap.
        by_gap = self.chain.settle(tests)[1]
        pushed = np.einsum("pks,ksc,p->pkc", self.pushes, by_gap, np.sqrt(variances.pushes))
        bias = np.einsum(
            "pks,ksc,p->pc", self.bends, by_gap, variances.pushes[: len(self.bends)].clip(max=1)
        )
        noise, cases = tests * self.profile, tests.shape[2]
        for own, spectrum in zip(self.seen, variances.spectra, strict=True):
            noise[own] = idct(dct(noise[own], axis=0) * np.sqrt(spectrum)[:, None], axis=0)
        noise = self.mixing.T @ noise.reshape(-1, len(self.seen), cases)
        whole = np.vstack([part.reshape(-1, cases) for part in (noise, pushed, bias)])
        return triangle(whole).T

    def system(self, coefficients: np.ndarray) -> LinearSystem:
        """The samples' equations for the coefficients, where those and a drift would show."""
        count, both = len(coefficients), np.dstack([self.slopes, self._drifts()])
        basis, upper = np.linalg.qr(both.reshape(-1, both.shape[2]))
        G, drifts = upper[:, :count], upper[:, count:]
        # The solver sizes each shape apart, so no mixture of them may hide better than they do.
        drifts = drifts @ np.linalg.svd(drifts[count:])[2].T
        system = LinearSystem(G, G @ coefficients + self.residuals.ravel() @ basis, b_error=0.0)
        factor = self.factor(basis.reshape(*both.shape[:2], -1), self.possible)
        draws, slow = (
            np.pad(errors.T[..., None], ((0, 0), (0, 0), (count, 0)))
            for errors in (factor * np.sqrt(len(factor)), drifts)
        )
        return changed(system, uncertainty=changed(system.uncertainty, draws=draws, slow=slow))

    def _drifts(self) -> np.ndarray:
        """The trace of an offset, a ramp and a parabola of its noise's size, in each variable."""
        progress = (self.times - self.times.min()) / np.ptp(self.times) - 0.5
        shapes = np.dstack([np.full_like(progress, 0.5), progress, 4 * progress**2 - 1 / 3])
        every = shapes.repeat(len(self.seen), axis=1)
        found = [self.chain.settle(own[..., None] * every)[2] for own in self.seen]
        for push in self.pushes[: len(self.bends)] * np.sqrt(shapes.shape[1]):
            gaps = push[..., None] * shapes.mean(axis=1, keepdims=True)
            found.append(self.chain.settle(0 * every, gaps)[2])
        return np.dstack(found)

    def _power(self, residuals: np.ndarray) -> np.ndarray:
        """The mean square in each band of each variable, over the cases."""
        residuals = residuals / self.profile
        powers = (np.mean(dct(residuals[own], axis=0, norm="ortho") ** 2, 1) for own in self.seen)
        return np.concatenate([_by_band(*pair) for pair in zip(powers, self.starts, strict=True)])

    def _expected(self) -> np.ndarray:
        """`(bands, sources)`: what each source of unit variance leaves in the residual."""

        def left(errors: np.ndarray, gaps: np.ndarray | float = 0.0) -> np.ndarray:
            errors = self.chain.settle(errors, gaps)[2]
            return self._power(errors - self.slopes @ (self.influence.mT @ errors).sum(axis=0))

        blank = np.zeros((*self.residuals.shape[:2], DRAWS))
        # Noise with exactly the same power at every frequency shows only the fit's share.
        noise, flips = blank.copy(), _flips(blank.shape[0] * blank.shape[1]).reshape(blank.shape)
        for own in self.seen:
            noise[own] = idct(flips[own], axis=0, norm="ortho")
        shapes = block_diag(*map(_by_band, self.shapes, self.starts))
        pushed = (left(blank, own[..., None] * flips[:, :1]) for own in self.pushes)
        return np.column_stack([left(noise * self.profile)[:, None] * shapes, *pushed])

    def _unevenness(self) -> tuple[np.ndarray, np.ndarray]:
        """The noise's local size, and a factor of its correlation between sensors, if they show.

        Differences of the residual hold the noise, and little of what the fit absorbed.
        """
        rough, profile = np.zeros_like(self.residuals), np.ones_like(self.residuals)
        for own in self.seen:
            steps = np.diff(self.residuals[own], axis=0)
            rough[own] = ratio(np.r_[steps[:1], steps], rms(steps))
            local = uniform_filter1d(rough[own] ** 2, _WINDOW, axis=0).clip(min=_QUIETEST**2)
            weights = ratio(self.influence[own], norm(self.influence[own])) ** 2
            # The square of a difference of white noise has a long-run variance of three.
            excess = (np.sum(weights * (rough[own] ** 2 - 1), 0)) ** 2
            limit = chdtri(1, _FALSE_ALARM / weights.shape[1] / len(self.seen))
            if np.any(excess > limit * 3 * np.sum(weights**2, axis=0)):
                profile[own] = np.sqrt(local)
        columns = rough.reshape(-1, len(self.seen))
        unit, alone = ratio(columns, norm(columns)), np.eye(len(self.seen))
        shared = unit.T @ unit * (1 - alone)
        # For independent sensors, each entry has the variance 1.5 / samples.
        linked = len(unit) * np.sum(shared**2) / 3 > chdtri(
            max(np.sum(1 - alone) / 2, 1), _FALSE_ALARM
        )
        return profile, triangle(unit).T if linked else alone


def _flips(count: int) -> np.ndarray:
    return signs(
        hashed(np.arange(count, dtype=np.uint32))[:, None], np.arange(DRAWS, dtype=np.uint32)
    )


def _band_starts(count: int) -> np.ndarray:
    """The first frequency of each band, and then `count`."""
    bands = int(np.log(count) / np.log(_BAND)) + 2
    return np.r_[0, np.unique(np.geomspace(1, count, bands).round().astype(int))]


def _by_band(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return (np.add.reduceat(values, starts[:-1]).T / np.diff(starts)).T


def _spectra(count: int) -> np.ndarray:
    """`(frequencies, shapes)`: white, pink, rising, and gentle and steep low passes by octaves.

    The fit absorbs the lowest frequencies, so no shape lives there alone.
    """
    waves = np.arange(count)[:, None]
    relative = waves / 2 ** np.arange(1, np.log2(count))
    rising = np.sin(np.pi / 2 * waves / count) ** 2
    low = 1 / (1 + np.hstack([relative**2, relative[:, 2:] ** 16]))
    return np.hstack([waves >= 0, 1 / (1 + waves), rising, low])


def _whittle(
    observed: np.ndarray, counts: np.ndarray, expected: np.ndarray, known: np.ndarray
) -> tuple[np.ndarray, float]:
    """The variances q ≥ 0 with observed ≈ known + expected q, by scoring, and their deviance."""
    model, found = observed + known + np.median(observed), np.zeros(expected.shape[1])
    for turn in range(_ITERATIONS):
        weights = np.sqrt(counts) / model
        matrix = expected * weights[:, None]
        sizes = norm(matrix)
        step = ratio(nnls(ratio(matrix, sizes), weights * (observed - known))[0], sizes) - found
        found += step / (1 + (turn > 1))
        model = known + expected @ found + EPS
    return found, float(counts @ (observed / model + np.log(model)))
