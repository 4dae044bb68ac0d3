"""The covariance of fitted coefficients, whatever their status. This runs on known values.

With G = U Σ Vᵀ, an error e in the rows moves the coefficients by V Σ⁻¹ Uᵀe. If the residual is
what the draws of the noise would leave, they stand for e. Otherwise they are rescaled row by row to
the residual. Rows run along time or wavenumber, so this follows an uneven noise, or a coloured one.

The residual's echoes are its products with U times slow cosines over the rows. They weigh the same
rows as Uᵀe at nearly the same frequencies, so they follow errors of any correlation. If they are
not what the rescaled draws would leave, the two estimates are averaged.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.ndimage import gaussian_filter1d

from jid.runtime.arrays import EPS, NumArray, norm, ratio
from jid.runtime.backend import host_or_jit
from jid.solver.margins import CHANCE, FEWEST, ROUNDINGS, SAFETY, STRETCHES
from jid.solver.nonlinear import student_factor
from jid.solver.scaling import Scaled, scale
from jid.solver.system import LinearSystem


class Solved(NamedTuple):
    """A system, its `(terms, targets)` coefficients, and the `relations` that leave them free.

    If the terms were chosen from a larger dictionary, `omitted` holds the `omitted_moves`.
    """

    system: LinearSystem
    coefficients: np.ndarray
    relations: np.ndarray
    omitted: np.ndarray | None = None


def joint_factor(solved: Sequence[Solved], stated: bool) -> np.ndarray:
    """F, with F Fᵀ the covariance of all coefficients of one record, target by target.

    Noise that was `stated` is never taken to be less.
    """
    shared, apart = zip(*(_factors(each, stated) for each in solved), strict=True)
    apart = tuple(
        part if each.omitted is None else np.column_stack([part, each.omitted])
        for part, each in zip(apart, solved, strict=True)
    )
    # Every formula's draws come from the same noise in the samples.
    factor = np.column_stack([np.concatenate(shared), scipy.linalg.block_diag(*apart)])
    known = np.isfinite(factor).all(axis=1, keepdims=True)
    return np.where(known, _narrowed(np.where(known, factor, 0.0)), np.nan)


def omitted_moves(G: np.ndarray, b: np.ndarray, kept: list[int]) -> np.ndarray:
    """F, with F Fᵀ the mean square move of the `kept` coefficients when one other term is put back.

    A weak term that was dropped leaves its share in the kept ones, which the noise does not show.
    """
    sizes = norm(G)
    unit = ratio(G, sizes)
    others = np.column_stack([np.delete(unit, kept, axis=1), b])
    shares = np.linalg.lstsq(unit[:, kept], others)[0]
    outside = others - unit[:, kept] @ shares
    power = np.sum(outside[:, :-1] ** 2, axis=0)
    # A term that the kept ones make up to within rounding has no coefficient of its own.
    restored = ratio(outside[:, -1] @ outside[:, :-1], power * (power > EPS))
    return ratio(shares[:, :-1] * restored, sizes[kept, None]) / np.sqrt(max(len(power), 1))


@host_or_jit
def _factors(solved: Solved, stated: bool) -> list[np.ndarray]:
    """The columns for the draws, and those that only this system's targets share."""
    system, coefficients, relations, _ = solved
    scaled, terms, errors = scale(system), len(system.terms), system.uncertainty
    draws = scaled.draws if scaled.accumulated is None else scaled.draws + scaled.accumulated
    if not scaled.valid:
        return [np.full((coefficients.size, n), np.nan) for n in (len(draws), 1)]
    units = scaled.scales[terms:] / scaled.scales[:terms, None]
    vectors = np.r_[-coefficients / units, np.eye(len(system.targets))]
    # A null vector is the fit of its largest term by the others.
    fitted = np.arange(terms) != (abs(vectors[:terms]).argmax() if system.homogeneous else -1)
    U, strengths, V = np.linalg.svd(scaled.columns[:, :terms] * fitted, full_matrices=False)
    real = strengths > EPS * terms * np.sqrt(scaled.rows)
    U, gains = U[:, real] * (errors.weights > 0)[:, None], V[real].T / strengths[real]
    tied = (relations * scaled.scales[:terms]).T
    tied = np.pad(ratio(tied, norm(tied)), ((0, len(system.targets)), (0, 0)))
    rows = _RowErrors(
        scaled, draws, U, _echoes(U), bool(errors.counted > np.sum(errors.weights > 0))
    )
    found = []
    for vector, unit, answer in zip(vectors.T, units.T, coefficients.T, strict=True):
        # What the data leave free may be as large as the largest term. A relation leaves it free
        # as far as the relation's own remainder is lost in the error.
        size = abs(vector).max()
        lost = norm(scaled.columns @ vector) / size + scaled.expected(tied)
        shares = (lost / np.maximum(norm(scaled.columns @ tied), lost)) ** 2
        free = size * np.column_stack([(V[~real] * fitted).T, shares * tied[:terms]])
        moves = unit[:, None] * np.column_stack([gains @ rows.errors(vector, gains, stated), free])
        found.append(moves - np.outer(answer, answer @ moves) if system.homogeneous else moves)
    return np.split(np.concatenate(found), [len(draws)], axis=1)


def _narrowed(factor: np.ndarray) -> np.ndarray:
    """A factor of the same covariance, with no more columns than rows."""
    return np.asarray(np.linalg.qr(factor.T, mode="r")).T


def _echoes(U: np.ndarray) -> np.ndarray:
    """`(echoes, rank, rows)`. Under white noise, their squares add up to those of Uᵀe."""
    used = U.any(axis=1)
    places = (used.cumsum() - 0.5) / max(used.sum(), 1)
    count = np.clip((used.sum() - U.shape[1]) // FEWEST, 1, STRETCHES // 2)
    echoes = np.cos(np.pi * np.arange(1, count + 1)[:, None, None] * places) * U.T
    echoes -= echoes @ U @ U.T
    # Rows of high leverage hide their own error.
    powers, axes = np.linalg.eigh((echoes @ echoes.mT).sum(axis=0))
    return axes / np.sqrt(powers.clip(min=np.sqrt(EPS))) @ axes.T @ echoes


class _RowErrors(NamedTuple):
    """If they were `rotated`, only the residual's total can be held against the draws'."""

    scaled: Scaled
    draws: NumArray
    U: np.ndarray
    echoes: np.ndarray
    rotated: bool

    def errors(self, vector: np.ndarray, gains: np.ndarray, stated: bool) -> np.ndarray:
        """Independent parts of Uᵀe for the fit [G | b] v = 0, as columns: first the draws."""
        scaled, U, terms = self.scaled, self.U, self.scaled.terms
        root = np.sqrt(max(len(self.draws), 1))
        draws, residual = self.draws @ vector / root, scaled.columns @ vector
        in_b = 0 * residual if scaled.target_noise is None else scaled.target_noise @ vector[terms:]
        residual, outside = (each - each @ U @ U.T for each in (residual, draws))
        loudness, echoed = self._weights(residual, outside, in_b, stated)
        # Noise in the terms biases least squares by (GᵀG)⁻¹ δGᵀe. It cannot exceed the residual.
        noisier = loudness * np.clip(ratio(norm(residual), norm(loudness * outside, (0, 1))), 0, 1)
        bias = np.tensordot(noisier**2 * outside, self.draws, 2)[:terms] @ gains / root
        # Known errors, such as rounding, are spread evenly over the rows, and so would show.
        known = min(
            scaled.bound @ abs(vector), SAFETY * norm(residual) + ROUNDINGS * EPS * norm(vector)
        )
        biases = draws[:0] if scaled.biases is None else scaled.biases @ vector / root
        return np.column_stack(
            [
                (loudness * draws @ U).T,
                (biases @ U).T,
                _narrowed(loudness * in_b * U.T),
                echoed * (self.echoes @ residual).T,
                bias,
                U[: len(scaled.deviation)].T @ scaled.deviation @ vector / SAFETY,
                np.eye(U.shape[1]) * known / np.sqrt(scaled.rows),
            ]
        )

    def _weights(
        self, residual: NumArray, draws: NumArray, in_b: NumArray, stated: bool
    ) -> tuple[np.ndarray, float]:
        """The factor for the draws in each row, and that for the echoes."""
        U, probes = self.U, self.echoes.reshape(-1, len(residual))
        gram = probes @ probes.T if len(probes) < len(U) else probes.T @ probes
        freedom = max(float(ratio(np.trace(gram) ** 2, np.sum(gram**2))), FEWEST)
        wider = float(student_factor(freedom))
        expected = np.sum(draws**2, axis=0) + in_b**2 * (1 - np.sum(U**2, axis=1))
        noisy = expected > EPS * expected.max()
        if not noisy.any():
            return np.ones(len(U)), wider
        if self.rotated:
            ratios = noisy * (residual @ residual) / expected.sum()
        else:
            # The reciprocal of a mean of n squares is too large by n / (n − 2).
            ratios = ratio(residual**2, expected * noisy) * (1 - 2 / max(len(draws), 4))

        def echo(loudness: NumArray | float) -> float:
            """The residual's, over that of the draws with each row this much louder."""
            drawn = np.sum((loudness * draws @ probes.T) ** 2) + np.sum(
                (loudness * in_b * probes) ** 2
            )
            return float(ratio(np.sum((probes @ residual) ** 2), drawn))

        # Neighbouring rows overlap, so they count by half.
        spare, overall = max((self.scaled.rows - U.shape[1]) / 2, 1.0), ratios[noisy].mean()
        doubt = max(_doubt(overall, spare, stated), _doubt(echo(1.0), freedom, stated))
        width = max(len(U) / STRETCHES, FEWEST)
        local = ratio(*(gaussian_filter1d(rows, width) for rows in (ratios, 1.0 * noisy)))
        # The error may be louder or fainter than elsewhere at the frequencies of the terms.
        tint = echo(np.sqrt(local))
        tinted = _doubt(tint, freedom, stated=False)
        echoing = doubt * tinted / 2
        level = 1.0 if stated else overall * student_factor(2 * spare) ** 2
        power = (1 - doubt) * student_factor(len(draws) or np.inf) ** 2 * level
        power += (doubt - echoing) * wider**2 * local * tint**tinted
        if stated:
            power = power.clip(min=1.0)
        return np.sqrt(power), wider * np.sqrt(echoing)


def _doubt(excess: float, freedom: float, stated: bool) -> float:
    """From 0 to 1, for a variance `excess` times that expected. A χ²'s cube root is near normal."""
    variance = 2 / (9 * freedom)
    score = (np.cbrt(excess) - 1 + variance) / np.sqrt(variance)
    # Doubt starts at one standard deviation, and is whole once chance is ruled out.
    return float(np.interp(score if stated else abs(score), [1.0, CHANCE], [0.0, 1.0]))
