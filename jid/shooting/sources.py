"""What the residual of a fitted trajectory says about the errors behind it.

There are three kinds of source. A sensor adds noise, of some spectrum, to its own samples. A
running total adds up the errors of its counts. A push on the state, from a disturbance or a noisy
input, goes through the dynamics: it shows at a resonance, or as a wandering phase, just where it
looks most like a change in the coefficients.
Each source has a known spectrum in the residual, once the fit has absorbed its share.

A wrong model leaves a correlated residual too. But that one is a function of the state and the
inputs. So it stays within the signals' band of frequencies, or else follows the inputs' changes,
whereas noise goes on beyond that band by itself.
"""

import functools
from typing import NamedTuple, Self

import numpy as np
from scipy.fft import dct, idct
from scipy.linalg import block_diag

from jid.runtime.arrays import hashed, norm, ratio, signs
from jid.shooting.contrasts import Contrasts, smoothness_chance
from jid.shooting.likelihood import MultipleShooting
from jid.shooting.linearisation import MOST_AT_ONCE, Linearisation, triangle_of
from jid.shooting.responses import pushes_of
from jid.shooting.spectrum import (
    PRICE,
    WINDOW,
    Bands,
    Mixture,
    Periodogram,
    band_edge,
    follows,
    has_noisy_tail,
)
from jid.shooting.totals import totals_of
from jid.shooting.track import input_noise
from jid.shooting.unevenness import mixing, rough, unevenness
from jid.solver.margins import CHANCE, COMPUTED, DRAWS, FALSE_ALARM, FEWEST, SAFETY, STRETCHES
from jid.solver.noise import COUNTS
from jid.solver.nonlinear import MISFIT, ResidualEvidence

# A band counts if the fit leaves at least this share of white noise in it.
_ABSORBED = 0.01
# Whatever else explains a short record, this share of its residual's variance is white.
_LEAST_WHITE = 1e-3


class Variances(NamedTuple):
    """Each sensor's spectrum, each sample's noise against the usual, and the variances of the
    pushes, followed by those of the totals."""

    spectra: list[np.ndarray]
    profile: np.ndarray
    pushes: np.ndarray

    def widened(self, factors: np.ndarray) -> Self:
        """With each sensor's noise so many times as large."""
        spectra = [spectrum * k**2 for spectrum, k in zip(self.spectra, factors, strict=True)]
        return self._replace(spectra=spectra, pushes=self.pushes * factors.max() ** 2)


class Sources:
    """The errors behind a finished fit, whose forcings have this `stated` noise.

    Attributes:
        residual: What the solver needs to know of it.
        likeliest: The `Variances` behind the standard errors.
        possible: With as much more as the residual cannot rule out, for the bounds.
    """

    def __init__(self, fit: MultipleShooting, linear: Linearisation, stated: np.ndarray) -> None:
        self.fit, self.linear, self.seen = fit, linear, linear.seen
        self.bands = [Bands(samples.sum()) for samples in self.seen]
        levels = np.maximum(stated, np.nan_to_num(input_noise(fit.track)))
        self.input_noise = levels
        self.pushes, self.bends = pushes_of(fit, levels)
        self.totals = totals_of(fit)
        unstated = len(self.pushes) + len(self.totals) - len(stated)
        vouched = np.pad(ratio(stated, levels) ** 2, (0, unstated))
        fitted = fit.segments.steps.observed.copy()
        fitted[fit.segments.inside] = fit.fitted
        fitted = fitted.reshape(linear.residuals.shape)
        self.profile, widest, floors = self._unevenness(fitted)

        smooth, floors = 1.0, np.maximum((fit.levels.least / fit.noise) ** 2, floors)
        if np.sum(self.seen) < WINDOW:
            basis = np.vstack(self._by_sensor(linear.slopes)) @ linear.root
            spare = np.linalg.svd(basis)[0][:, basis.shape[1] :]
            smooth = smoothness_chance(spare, self._by_sensor(linear.residuals))
            if smooth > MISFIT:
                self.mixing, self.residual = np.eye(len(floors)), ResidualEvidence(smooth, smooth)
                self._explain_few(spare, vouched, floors)
                return
        steps = np.zeros_like(linear.residuals)
        for samples in self.seen:
            steps[samples] = rough(linear.residuals[samples])
        self.mixing = mixing(steps.reshape(-1, len(self.seen)))
        self._explain(vouched, floors, widest)
        if smooth <= MISFIT:
            self.residual = ResidualEvidence(smooth, smooth)

    def errors(self, tests: np.ndarray, at_gaps: np.ndarray, variances: Variances) -> np.ndarray:
        """F such that F Fᵀ is the covariance of the samples' errors, summed against `tests`.

        It overwrites them.
        """
        # The chain is symmetric, so the multipliers of a test are its response to each gap.
        by_gap, forcings = self.linear.chain.response(tests)[1], len(self.bends)
        of_pushes, of_totals = np.split(np.sqrt(variances.pushes), [len(self.pushes)])
        pushed = np.einsum("pks,ksc,p->pkc", self.pushes, by_gap, of_pushes)
        counted = [
            size * total.tested(tests[self.seen[total.sensor]])
            for size, total in zip(of_totals, self.totals, strict=True)
        ]
        bias = np.einsum(
            "pks,ksc,p->pc", self.bends, by_gap, variances.pushes[:forcings].clip(max=1)
        )
        for noise in np.moveaxis(tests, 2, 0):
            noise *= variances.profile[..., 0]
            for samples, spectrum in zip(self.seen, variances.spectra, strict=True):
                noise[samples] = idct(dct(noise[samples]) * np.sqrt(spectrum))
            noise[:] = (noise.reshape(-1, len(self.seen)) @ self.mixing).reshape(noise.shape)
        return triangle_of(tests, pushed, *counted, bias, at_gaps).T

    def false_information(self) -> float:
        """The largest share of what is known of any mix of unknowns that the inputs' noise feigns.

        No state follows that noise, so a fit takes it for proof that an input has little effect.
        """
        fit, root = self.fit, self.linear.root
        levels = self.input_noise * np.sqrt(self.likeliest.pushes[: len(self.bends)].clip(max=1))
        if np.all(levels <= COMPUTED * fit.track.forcings[..., 0].std(axis=0)) or not root.size:
            return 0.0
        forcings = fit.track.forcings.copy()
        flips = signs(hashed(np.arange(forcings[..., 0].size))).reshape(forcings.shape[:2])
        forcings[..., 0] += levels * flips
        gained = fit.information_under(forcings) - fit.chain.information
        return float(np.linalg.eigvalsh(root.T @ gained @ root).max())

    def scatter(self, tests: np.ndarray, at_gaps: np.ndarray) -> np.ndarray:
        """The same for a disturbance of unknown spectrum, from the scatter of long blocks."""
        blocks = np.array_split(self.linear.tested(tests, at_gaps), STRETCHES)
        sums = np.array([block.sum(axis=0) for block in blocks])
        return np.hstack([sums.T, np.eye(sums.shape[1]) / np.sqrt(STRETCHES)])

    def _explain_few(self, spare: np.ndarray, vouched: np.ndarray, floors: np.ndarray) -> None:
        """As below, for a short record whose contrasts have the basis `spare`."""
        spectra, sensors = list(floors.clip(min=1)[:, None]), len(floors)
        self.likeliest = self.possible = Variances(spectra, self.profile, vouched)
        if spare.shape[1] <= FEWEST or floors.min() >= 1:
            return
        contrasts = self._contrasts(spare)
        white = np.arange(sensors + len(vouched)) < sensors
        counted = np.arange(len(white)) >= sensors + len(self.pushes)
        least, first = np.r_[[_LEAST_WHITE] * sensors, vouched], np.r_[np.ones(sensors), vouched]
        plain = contrasts.likeliest(white, least, first)
        others = [contrasts.likeliest(~counted, least, first)]
        if self.totals:
            others.append(contrasts.likeliest(white | counted, least, first + counted))

        def cost(mixture: Mixture) -> float:
            # Whole numbers that scatter as counts do are likelier a total than not.
            like_counts = SAFETY**2 * mixture.variances[counted] > [t.poisson for t in self.totals]
            return mixture.deviance + PRICE * (mixture.used[~white].sum() - 2 * like_counts.sum())

        best = min(plain, *others, key=cost)
        if best.used[~white].any():
            found = list(best.variances[white, None])
            self.likeliest = Variances(found, self.profile, best.variances[~white])
        # So few samples rule out little, and their bounds are checked by profiles.
        most = np.max([each.variances[~white] for each in others], axis=0)
        self.possible = Variances(spectra, self.profile, most)

    def _contrasts(self, spare: np.ndarray) -> Contrasts:
        """The sources are each sensor's white noise, the pushes, and the totals."""
        linear, segments = self.linear, len(self.profile)
        own_rows = np.split(spare, np.cumsum([samples.sum() for samples in self.seen])[:-1])
        pairs = zip(own_rows, self._by_sensor(self.profile), strict=True)
        factors = [(rows * profile).T for rows, profile in pairs]
        still = np.zeros((*self.profile.shape[:2], segments))
        for push in self.pushes:
            left = linear.left(still, push[..., None] * np.eye(segments)[:, None])
            factors.append(spare.T @ np.vstack(self._by_sensor(left)))
        factors += [total.tested(own_rows[total.sensor]).T for total in self.totals]
        observed = spare.T @ np.vstack(self._by_sensor(linear.residuals))[:, 0]
        return Contrasts(observed, np.array([factor @ factor.T for factor in factors]))

    def _explain(self, vouched: np.ndarray, floors: np.ndarray, widest: np.ndarray) -> None:
        """`vouched` is the share of each push that the user stated as a forcing's noise."""
        counts = np.concatenate([bands.sizes for bands in self.bands])
        *firsts, noises = np.cumsum([0, *(bands.shapes.shape[1] for bands in self.bands)])
        expected = self._expected()
        places = np.arange(expected.shape[1])
        white, pushes = np.isin(places, firsts), places >= noises
        # A fit can absorb a band wholly, as a gain does the mean. What is left there says nothing.
        counts = np.where(expected @ white > _ABSORBED, counts, 0)
        periodogram = Periodogram(self._power(self.linear.residuals), counts, expected)

        # An input that looks rough is noisy, unless the states show that they felt the roughness.
        plain = periodogram.likeliest(white, 1.0 * (pushes & (places < noises + len(self.bends))))
        exact = periodogram.likeliest(white, np.pad(vouched, (noises, 0)))
        if plain.chance_against(exact) < FALSE_ALARM:
            plain = exact

        def allowing(sources: np.ndarray) -> Mixture:
            return periodogram.likeliest(white | sources, plain.variances * pushes)

        pushed, pink, whole = map(allowing, (pushes, np.roll(white, 1), ~white))

        def chance(mixture: Mixture) -> float:
            return min(mixture.chance_against(other, ~white) for other in (pushed, whole))

        self.residual = ResidualEvidence(white_chance := chance(plain), white_chance)
        if white_chance < FALSE_ALARM:
            gentle, brief, within = self._kinds_of_noise()
            noise, short_lived = allowing(gentle), allowing(brief)
            floor = np.where(white, noise.variances, plain.variances)
            slow = 0.0
            if chance(short_lived) < FALSE_ALARM:
                slow = periodogram.excess(np.where(brief, noise.variances, floor), within)
            self.residual = ResidualEvidence(
                white=white_chance,
                noise=max(white_chance, min(chance(noise), periodogram.chance(noise))),
                correlated=periodogram.excess(floor),
                slow=slow,
            )
            if not brief.any():
                loudness = ratio(self.residual.correlated**2, counts @ expected @ floor)
                self.residual = self.residual._replace(loudness=float(np.sqrt(loudness)))

        def cost(mixture: Mixture) -> float:
            # A free spectrum can mimic a source that hides better in the fit, so it pays extra.
            return mixture.deviance + PRICE * (mixture.used[~white].sum() + (mixture is whole))

        best = min(plain, pushed, pink, whole, key=cost)
        if self.totals and best is not plain:
            # A spectrum hardly tells a total from a disturbance, but readings that never turn do.
            counted = allowing(places >= noises + len(self.pushes))
            best = counted if cost(counted) < cost(best) + CHANCE * PRICE else best
        variances = np.where(white, 1.0, best.variances) if best is plain else best.variances
        parts = zip(self.bands, np.split(variances[:noises], firsts[1:]), floors, strict=True)
        spectra = [(b.shapes @ sizes).clip(floor).repeat(b.sizes) for b, sizes, floor in parts]
        # Beside that noise, there may be as much of each push as the residual cannot rule out.
        if best is not plain:
            pushed = allowing(best.used | pushes)
        most = (np.maximum(variances, pushed.variances) + periodogram.errors(pushed))[pushes]
        self.likeliest = Variances(spectra, self.profile, variances[pushes])
        self.possible = Variances(spectra, widest, most)

    def _kinds_of_noise(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sources that may be noise; those that show beyond the signals' band and are flat
        within it; and which of the periodogram's bands lie within it."""
        gentle, brief, within = [], [], []
        residuals = self._by_sensor(self.linear.residuals / self.profile)
        for bands, edge, series in zip(self.bands, self._edges, residuals, strict=True):
            gentle.append(bands.gentle)
            brief.append(
                bands.gentle & (bands.corners >= edge) & has_noisy_tail(series[:, 0], edge)
            )
            within.append(bands.starts < edge)
        pushes = np.ones(len(self.pushes) + len(self.totals), bool)
        return (
            np.concatenate([*gentle, pushes]),
            np.concatenate([*brief, ~pushes]),
            np.concatenate(within),
        )

    @functools.cached_property
    def _edges(self) -> list[float]:
        """For each sensor, the frequency up to which a missing term may reach."""
        track, edges = self.fit.track, []
        for fitted, residuals in zip(self.fit.fitted.T, self.fit.residuals.T, strict=True):
            read = ~np.isnan(fitted)
            edge = band_edge(fitted[read])
            edges.append(
                read.sum() if follows(residuals[read], track.forcings[read, :, 0]) else edge
            )
        return edges

    def _by_sensor(self, values: np.ndarray) -> list[np.ndarray]:
        return [values[samples] for samples in self.seen]

    def _power(self, residuals: np.ndarray) -> np.ndarray:
        pairs = zip(self.bands, self._by_sensor(residuals / self.profile), strict=True)
        return np.concatenate([bands.power(series) for bands, series in pairs])

    def _expected(self) -> np.ndarray:
        """`(bands, sources)`: what each source of unit variance leaves in the residual."""
        bits, left = self._bits, self.linear.left

        def drawn(places: np.ndarray) -> np.ndarray:
            flips, noise = signs(bits, places), np.zeros((*bits.shape[:2], len(places)))
            pushed = [self._power(left(noise, p[..., None] * flips[:, :1])) for p in self.pushes]
            for total in self.totals:
                samples, counted = self.seen[total.sensor], np.zeros_like(noise)
                counted[samples] = total.errors(np.asarray(flips[samples]))
                pushed.append(self._power(left(counted)))
            # Noise with exactly the same power at every frequency shows only the fit's share.
            for samples in self.seen:
                noise[samples] = idct(flips[samples], axis=0, norm="ortho")
            return np.column_stack([self._power(left(noise * self.profile)), *pushed])

        groups = np.arange(DRAWS).reshape(-1, DRAWS if bits.size < MOST_AT_ONCE else 1)
        found = np.mean(list(map(drawn, groups)), axis=0)
        shapes = block_diag(*(bands.shapes for bands in self.bands))
        return np.hstack([found[:, :1] * shapes, found[:, 1:]])

    def _unevenness(self, fitted: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each sample's likeliest and most possible noise, and the least usual variances."""
        linear, levels, sizes = self.linear, np.zeros_like(fitted), np.ones((2, *fitted.shape))
        for samples in self.seen:
            levels[samples] = ratio(abs(fitted[samples]), abs(fitted[samples]).max())
        # Among very many samples, the fit absorbs little of any.
        few = levels.size < MOST_AT_ONCE
        flips = np.asarray(signs(self._bits, np.arange(DRAWS))) if few else np.ones_like(levels)
        draws = (
            [flips, linear.left(flips), linear.left(levels * flips)]
            if few
            else [flips, flips, levels]
        )
        floors, laws = [], self.fit.track.laws
        for sensor, samples in enumerate(self.seen):
            # A rare count would pass for loud noise, and make all the others seem quiet.
            if samples.sum() < 2 or (laws and laws.families[sensor] == COUNTS):
                floors.append(0.0)
                continue
            steps = (rough(each[samples]) if few else each[samples] for each in draws)
            whole, even, growing = (np.mean(each**2, axis=1) for each in steps)
            shown = np.column_stack([ratio(even, whole), growing])
            weights = linear.slopes[samples] @ (linear.root @ linear.root.T)
            weights = ratio(weights, norm(weights)) ** 2
            alarm = FALSE_ALARM / weights.shape[1] / len(self.seen)
            series = linear.residuals[samples][:, 0], levels[samples][:, 0]
            found = unevenness(*series, shown, weights, alarm)
            sizes[:, samples, 0] = found.likeliest, found.possible
            floors.append(found.floor)
        return sizes[0], sizes[1], np.array(floors)

    @property
    def _bits(self) -> np.ndarray:
        return hashed(np.arange(self.linear.residuals.size)).reshape(self.linear.residuals.shape)
