"""What the residual of a fitted trajectory says about the errors behind it.

There are two kinds of source. A sensor adds noise, of some spectrum, to its own samples. A push
on the state, from a disturbance or a noisy input, goes through the dynamics: it shows at a
resonance, or as a wandering phase, just where it looks most like a change in the coefficients.
Each source has a known spectrum in the residual, once the fit has absorbed its share.

Samples are in units of each variable's noise, as arrays `(segments, residuals, cases)`.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.fft import dct, idct
from scipy.linalg import block_diag, qr
from scipy.special import chdtrc, chdtri

from jid.runtime.arrays import EPS, changed, hashed, norm, ratio, signs
from jid.runtime.linalg import triangle
from jid.shooting.likelihood import MultipleShooting
from jid.shooting.spectrum import Bands, Mixture, likeliest_mixture
from jid.shooting.track import input_noise
from jid.shooting.unevenness import FALSE_ALARM, PRICE, WINDOW, mixing, rough, unevenness
from jid.solver.nonlinear import MISFIT
from jid.solver.rank import CLEAR
from jid.solver.system import DRAWS, LinearSystem

# A record with more values than this takes its draws one by one, to save memory.
_MOST_AT_ONCE = 1 << 16
# A step that changes χ² by less than this needs no trial.
_NEGLIGIBLE_STEP = 0.01
# The blocks whose scatter gives a disturbed fit its errors.
_BLOCKS = 24
# An unknown is unseen if doubling it does this share of what doubling another does.
_UNSEEN = 1e-10


class Variances(NamedTuple):
    """The spectrum of each variable's noise, and the variance of each push."""

    spectra: list[np.ndarray]
    pushes: np.ndarray


class Sources:
    """The errors behind a finished search.

    A change of the unknowns that moves the samples by less than `resolution` of what its parts do
    alone counts as none.

    Attributes:
        point: The unknowns, after the search's last and negligible step.
        tied: Those changes, as rows.
        settled: The residuals, less what further steps would take up.
        sizes: How far a unit change of each unknown moves the samples, in units of their noise.
        surprise: The chance of so odd a residual, under white noise on the sensors and the inputs.
        likeliest: The `Variances` behind the standard errors.
        possible: With as much more of each push as the residual cannot rule out.
    """

    def __init__(self, search: MultipleShooting, resolution: float) -> None:
        self.chain, self.times = search.chain, search.segments.steps.times
        self.disturbed = bool(search.stage)
        self.fitted, self.resolution = search.point, resolution
        self.point = search.unknowns.moved(search.point, search.last_step.unknowns)
        if search.last_step.decrease > _NEGLIGIBLE_STEP or search.unknowns.anchored:
            self.point = search.point
        seen = ~np.isnan(search.segments.steps.observed)
        variables = np.eye(seen.shape[2], dtype=bool)
        self.seen = [(seen & own).reshape(len(seen), -1) for own in variables]
        self.bands = [Bands(own.sum()) for own in self.seen]
        self.residuals = (search.solution.residuals / search.noise).reshape(len(seen), -1, 1)
        levels = np.maximum(search.assumed.stated_inputs, np.nan_to_num(input_noise(search.track)))
        self.pushes, self.bends = search.pushes(levels)

        _, multipliers, self.slopes = self.chain.settle(self.chain.slopes, self.chain.ends)
        self.slopes *= -1
        # Only their slack limits what the gaps tell of a chaotic run's start.
        self.gaps = -self.chain.slack[..., None] * multipliers * search.unknowns.anchored
        upper = _triangle(self.slopes, self.gaps)
        if search.unknowns.anchored:
            # Rounding in the chain gives even an unknown that no sensor sees a trace.
            effects = norm(upper) * search.unknowns.sizes(search.point)
            for part in (upper, self.slopes, self.gaps):
                part[..., effects < _UNSEEN * min(effects.max(), 1e4)] = 0.0
        self.sizes = norm(upper)
        _, strengths, directions = np.linalg.svd(ratio(upper, self.sizes))
        directions, real = (
            directions / np.where(self.sizes > 0, self.sizes, 1),
            strengths > resolution,
        )
        self.tied, self.root = directions[~real], directions[real].T / strengths[real]
        self.inverse = self.root @ self.root.T
        self.settled = self.residuals
        if search.unknowns.anchored:
            self.settled = self._settled(
                upper, search.unknowns.held(self.point, self.chain.gradient)
            )

        self.floors = (search.assumed.least / search.noise) ** 2
        stated = ratio(search.assumed.stated_inputs, levels) ** 2
        few = search.unknowns.anchored and seen.sum() < WINDOW
        fitted = search.segments.steps.observed - search.solution.residuals
        self.profile, self.widest, floors = self._unevenness(fitted.reshape(self.settled.shape))
        smooth = self._durbin_watson() if few else 1.0
        if few and smooth > MISFIT:
            # So few samples rule out little, and their bounds are checked by profiles.
            self.widest, self.mixing = self.profile, np.eye(len(self.seen))
            pushes = np.pad(stated, (0, len(self.pushes) - len(stated)))
            self.likeliest = self.possible = Variances(list(floors.clip(min=1)[:, None]), pushes)
            self.surprise = smooth
        else:
            self.floors, self.mixing = np.maximum(self.floors, floors), self._mixing()
            self.surprise, self.likeliest, self.possible = self._explained(stated)
            self.surprise = min(self.surprise, smooth)

    @property
    def white(self) -> bool:
        """Whether there are samples enough to say that white noise explains the residual."""
        return bool(np.sum(self.seen) >= WINDOW and self.surprise > FALSE_ALARM)

    def covariance_factor(self) -> np.ndarray:
        """F such that F Fᵀ is the covariance of the unknowns, but for the `tied` changes."""
        tests, at_gaps = self.slopes @ self.inverse, self.gaps @ self.inverse
        if not self.disturbed:
            return self._factor(tests, at_gaps, self.likeliest, self.profile)
        # A disturbance has no spectrum that is known, so long blocks vote by their scatter.
        votes = (self.residuals.mT @ tests)[:, 0] + np.einsum("ks,ksc->kc", self._open, at_gaps)
        blocks = np.array([own.sum(axis=0) for own in np.array_split(votes, _BLOCKS)])
        return np.hstack([blocks.T, self.root / np.sqrt(_BLOCKS)])

    @property
    def _open(self) -> np.ndarray:
        """The gaps, in units of their slack."""
        return self.chain.slack * self.chain.multipliers[..., -1]

    def system(self) -> LinearSystem:
        """The samples' equations for the unknowns, where those and a drift would show."""
        (segments, rows, count), shapes = self.slopes.shape, 3 * (len(self.seen) + len(self.bends))
        # The columns are written once and factorised in place, since a long record has many rows.
        columns = np.zeros((count + shapes, segments, rows + self.gaps.shape[1]))
        both = np.moveaxis(columns, 0, 2)
        both[:, :rows, :count], both[:, rows:, :count] = self.slopes, self.gaps
        for place, drift in enumerate(self._drifts()):
            both[:, :rows, count + 3 * place :][..., :3] = drift
        flat = columns.reshape(len(columns), -1).T
        basis, upper = qr(flat, overwrite_a=True, mode="economic", check_finite=False)
        both = np.moveaxis(basis.T.reshape(len(upper), segments, -1), 0, 2)
        tests, at_gaps = both[:, :rows], both[:, rows:]
        G, drifts = upper[:, :count], upper[:, count:]
        # The solver sizes each shape apart, so no mixture of them may hide better than they do.
        drifts = drifts @ np.linalg.svd(drifts[count:])[2].T
        b = G @ self.fitted + (self.residuals.mT @ tests).sum(axis=(0, 1))
        b += np.einsum("ks,ksc", self._open, at_gaps)
        error = self.gaps.any() * self.resolution * self.sizes / (CLEAR * np.sqrt(len(G)))
        system = LinearSystem(G, b, G_error=error, b_error=0.0)
        factor = self._factor(tests, at_gaps, self.possible, self.widest)
        draws, slow = (
            np.pad(errors.T[..., None], ((0, 0), (0, 0), (count, 0)))
            for errors in (factor * np.sqrt(len(factor)), drifts)
        )
        return changed(system, uncertainty=changed(system.uncertainty, draws=draws, slow=slow))

    def _settled(self, upper: np.ndarray, held: np.ndarray) -> np.ndarray:
        """The residuals at the exact optimum.

        A fit can absorb a band wholly, as a gain does the mean of logarithms. No noise shows there,
        so the least trace of an unfinished descent would pass for an enormous source.
        """
        shares = ratio(1.0 * ~held, self.sizes)
        root = shares[:, None] * np.linalg.pinv(upper * shares, self.resolution)
        gradient = (self.residuals.mT @ self.slopes).sum(axis=(0, 1))
        gradient += np.einsum("ks,ksc", self._open, self.gaps)
        return np.asarray(self.residuals - self.slopes @ (root @ (gradient @ root))[:, None])

    def _factor(
        self, tests: np.ndarray, at_gaps: np.ndarray, variances: Variances, profile: np.ndarray
    ) -> np.ndarray:
        """F such that F Fᵀ is the covariance of the samples' errors, summed against `tests`.

        It overwrites them.
        """
        # The chain is symmetric, so the multipliers of a test are its response to each gap.
        by_gap = self.chain.response(tests)[1]
        pushed = np.einsum("pks,ksc,p->pkc", self.pushes, by_gap, np.sqrt(variances.pushes))
        bias = np.einsum(
            "pks,ksc,p->pc", self.bends, by_gap, variances.pushes[: len(self.bends)].clip(max=1)
        )
        for noise in np.moveaxis(tests, 2, 0):
            noise *= profile[..., 0]
            for own, spectrum in zip(self.seen, variances.spectra, strict=True):
                noise[own] = idct(dct(noise[own]) * np.sqrt(spectrum))
            noise[:] = (noise.reshape(-1, len(self.seen)) @ self.mixing).reshape(noise.shape)
        return _triangle(tests, pushed, bias, at_gaps).T

    def _drifts(self) -> Iterator[np.ndarray]:
        """The trace of an offset, a ramp and a parabola of its noise's size, in each variable."""
        progress = (self.times - self.times.min()) / np.ptp(self.times) - 0.5
        shapes = np.dstack([np.full_like(progress, 0.5), progress, 4 * progress**2 - 1 / 3])
        every = shapes.repeat(len(self.seen), axis=1)
        for own in self.seen:
            yield self.chain.settle(own[..., None] * every)[2]
        for push in self.pushes[: len(self.bends)] * np.sqrt(shapes.shape[1]):
            gaps = push[..., None] * shapes.mean(axis=1, keepdims=True)
            yield self.chain.settle(0 * every, gaps)[2]

    def _explained(self, stated: np.ndarray) -> tuple[float, Variances, Variances]:
        """`stated` is the share of each forcing's apparent noise that the user vouches for."""
        counts, expected = np.concatenate([own.sizes for own in self.bands]), self._expected()
        fitted = functools.partial(likeliest_mixture, self._power(self.settled), counts, expected)
        *firsts, noises = np.cumsum([0, *(own.shapes.shape[1] for own in self.bands)])
        places = np.arange(expected.shape[1])
        white, pushes = np.isin(places, firsts), places >= noises

        # An input that looks rough is noisy, unless the states show that they felt the roughness.
        around = noises, len(self.pushes) - len(stated)
        plain, exact = (
            fitted(white, np.pad(own, around)) for own in (np.ones_like(stated), stated)
        )
        plain = exact if plain.deviance - exact.deviance > chdtri(1, FALSE_ALARM) else plain
        others = pushes, np.roll(white, 1), ~white
        pushed, pink, whole = (fitted(white | own, plain.variances * pushes) for own in others)
        plain.variances[white] = 1.0
        surprise = min(
            chdtrc(1 + other.used[~white].sum(), max(plain.deviance - other.deviance, 0.0))
            for other in (pushed, whole)
        )

        def cost(mixture: Mixture) -> float:
            # A free spectrum can mimic a source that hides better in the fit, so it pays extra.
            return mixture.deviance + PRICE * (mixture.used[~white].sum() + (mixture is whole))

        best = min(plain, pushed, pink, whole, key=cost).variances
        parts = zip(self.bands, np.split(best[:noises], firsts[1:]), self.floors, strict=True)
        spectra = [
            (own.shapes @ sizes).clip(floor).repeat(own.sizes) for own, sizes, floor in parts
        ]
        relative = expected[:, pushes] / (expected @ pushed.variances + EPS)[:, None]
        unsure = ratio(1.0, np.sqrt(counts @ relative**2 / 2))
        most = np.maximum(best, pushed.variances)[pushes] + unsure
        return float(surprise), Variances(spectra, best[pushes]), Variances(spectra, most)

    def _durbin_watson(self) -> float:
        """The chance that white noise leaves so smooth a residual, by Imhof's integral."""
        slopes, left = (
            np.vstack([a[own] for own in self.seen]) for a in (self.slopes, self.residuals)
        )
        steps = block_diag(*(np.diff(np.eye(own.sum()), axis=0) for own in self.seen))
        spare = np.linalg.svd(slopes @ self.root)[0][:, self.root.shape[1] :]
        if spare.shape[1] < 2 or not (left := spare.T @ left[:, 0]).any():
            return 1.0
        roughness = spare.T @ steps.T @ steps @ spare
        shifted = np.linalg.eigvalsh(roughness) - left @ roughness @ left / (left @ left)
        terms = np.geomspace(1e-8, 1e8, 400)[:, None] * shifted
        waves = np.sin(np.arctan(terms).sum(axis=1) / 2) / np.prod((1 + terms**2) ** 0.25, axis=1)
        return float(0.5 - waves.sum() * np.log(1e16) / 399 / np.pi)

    def _power(self, residuals: np.ndarray) -> np.ndarray:
        pairs, even = zip(self.bands, self.seen, strict=True), residuals / self.profile
        return np.concatenate([bands.power(even[own]) for bands, own in pairs])

    def _expected(self) -> np.ndarray:
        """`(bands, sources)`: what each source of unit variance leaves in the residual."""
        bits = self._bits

        def drawn(places: np.ndarray) -> np.ndarray:
            flips, noise = signs(bits, places), np.zeros((*bits.shape[:2], len(places)))
            pushed = [
                self._power(self._left(noise, p[..., None] * flips[:, :1])) for p in self.pushes
            ]
            # Noise with exactly the same power at every frequency shows only the fit's share.
            for own in self.seen:
                noise[own] = idct(flips[own], axis=0, norm="ortho")
            return np.column_stack([self._power(self._left(noise * self.profile)), *pushed])

        groups = np.arange(DRAWS).reshape(-1, DRAWS if bits.size < _MOST_AT_ONCE else 1)
        found = np.mean([drawn(own) for own in groups], axis=0)
        shapes = block_diag(*(own.shapes for own in self.bands))
        return np.hstack([found[:, :1] * shapes, found[:, 1:]])

    def _unevenness(self, fitted: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each sample's likeliest and most possible noise, and the least usual variances."""
        levels, sizes = np.zeros_like(fitted), np.ones((2, *fitted.shape))
        for own in self.seen:
            levels[own] = ratio(abs(fitted[own]), abs(fitted[own]).max())
        # Among very many samples, the fit absorbs little of any.
        few = levels.size < _MOST_AT_ONCE
        left = self._left(levels * signs(self._bits, np.arange(DRAWS))) if few else levels
        floors = []
        for own in self.seen:
            shown = np.mean((rough(left[own]) if few else left[own]) ** 2, axis=1)
            weights = self.slopes[own] @ self.inverse
            weights = ratio(weights, norm(weights)) ** 2
            alarm = FALSE_ALARM / weights.shape[1] / len(self.seen)
            found = unevenness(self.residuals[own][:, 0], levels[own][:, 0], shown, weights, alarm)
            sizes[:, own, 0] = found.likeliest, found.possible
            floors.append(found.floor)
        return sizes[0], sizes[1], np.array(floors)

    def _mixing(self) -> np.ndarray:
        steps = np.zeros_like(self.residuals)
        for own in self.seen:
            steps[own] = rough(self.residuals[own])
        return mixing(steps.reshape(-1, len(self.seen)))

    @property
    def _bits(self) -> np.ndarray:
        return hashed(np.arange(self.residuals.size)).reshape(self.residuals.shape)

    def _left(self, errors: np.ndarray, gaps: np.ndarray | float = 0.0) -> np.ndarray:
        """What the fit leaves of some errors in the samples and between the segments."""
        errors = self.chain.settle(errors, gaps)[2]
        return errors - self.slopes @ (self.inverse @ (self.slopes.mT @ errors).sum(0))


def _triangle(*parts: np.ndarray) -> np.ndarray:
    """The square R of a QR factorisation of all their rows, a block at a time."""
    width = parts[0].shape[-1]
    upper = np.zeros((width, width))
    for part in parts:
        for block in np.array_split(part, part.size // width // _MOST_AT_ONCE + 1):
            upper = triangle(np.vstack([upper, block.reshape(-1, width)]))
    return upper
