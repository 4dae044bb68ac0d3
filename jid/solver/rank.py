"""The rank of G relative to its error, and the columns that carry it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jid.runtime import linalg
from jid.runtime.arrays import EPS, NumArray, namespace, norm, ratio
from jid.runtime.backend import surely, while_loop
from jid.solver.bounds import beyond, loudness
from jid.solver.margins import CHANCE, DRAWS, HIDDEN, SAFETY
from jid.solver.scaling import Scaled

# A direction made of error alone has a clearance near 1.
CLEAR = CHANCE


class Spectrum(NamedTuple):
    """G and its error as triangles: ‖G v‖ = ‖signal v‖, and ‖δG v‖ ≈ ‖error v‖.

    `factor` is the triangle of [G | b], with the drift that `signal` leaves out.
    """

    signal: Float[NumArray, "terms terms"]
    error: Float[NumArray, "terms terms"]
    singular_values: Float[NumArray, " terms"]
    clearance: Float[NumArray, " terms"]
    factor: Float[NumArray, "columns columns"]

    @property
    def rank(self) -> Int[NumArray, ""]:
        return (self.clearance > CLEAR).sum()


def spectrum(scaled: Scaled) -> Spectrum:
    """Generalised singular values of (G, δG): each direction is held against its own error.

    So the rank does not change when terms are rescaled or recombined, as by a shift of origin.
    """
    terms, xp = scaled.terms, namespace(scaled.columns)
    factor = linalg.triangle(scaled.columns)
    signal = factor[:terms, :terms]
    singular_values = linalg.singular_values(signal)

    least_residual = norm(factor[terms:, terms:])
    random, vectors = xp.zeros((0, terms)), xp.eye(len(factor))[:, terms:]
    # Pooled over the rows, a few draws give twice DRAWS values for each term.
    enough = max(-(-2 * DRAWS * terms // len(scaled.columns)), DRAWS // 4)
    draws = scaled._replace(unscaled_draws=scaled.unscaled_draws[: min(enough, DRAWS)]).draws
    if len(draws):
        random = linalg.triangle(draws[..., :terms].reshape(-1, terms) / np.sqrt(len(draws)))
        # The terms' noise is in the residual too. Their error holds this first fit in check.
        ridge = xp.concatenate([random, xp.diag(scaled.bound[:terms])])
        padded = xp.pad(ridge, ((0, 0), (0, len(factor) - terms)))
        held = linalg.triangle(xp.concatenate([factor, padded]))[:terms]
        fits = linalg.solve_upper(held[:, :terms], held[:, terms:])
        vectors = xp.concatenate([-fits, vectors[terms:]])
    noise = scaled.noise(vectors, draws @ vectors)
    louder = loudness(least_residual, noise, scaled.colour)
    random, noise = louder.max() * random, louder * noise
    # A residual past the allowance is one equation's misfit, and says nothing about the data.
    unexplained = beyond(least_residual, SAFETY * noise)
    allowed = unexplained <= xp.maximum(scaled.allowance, scaled.bias)
    level = scaled.level + SAFETY * xp.max(unexplained * allowed)
    if scaled.drift is not None:
        # Integrators drift; white noise does not.
        drifts = HIDDEN * level > noise.min()
        signal = linalg.triangle(scaled.columns[:, :terms] - drifts * scaled.drift)

    # With the triangles last, a factorisation can pass over their zeros.
    sources = [
        level * scaled.jacobian,
        scaled.deviation[:, :terms],
        random,
        xp.diag(scaled.bound[:terms]),
    ]
    stacked = xp.concatenate(sources)
    error = stacked if len(stacked) == terms else linalg.triangle(stacked)
    # Errors that are alike in every column spare a large system its second SVD.
    sizes, plain = scaled.bound[:terms], len(stacked) == terms and scaled.drift is None
    if plain and surely(xp.ptp(sizes) < np.sqrt(EPS) * sizes[0]):
        clearance = singular_values / sizes.max()
    else:
        clearance = linalg.singular_values(linalg.divide_by_upper(signal, error))
    return Spectrum(signal, error, singular_values, clearance, factor)


def directions(spectrum: Spectrum) -> Float[NumArray, "terms terms"]:
    """The right singular vectors that go with `clearance`, as columns with ‖error v‖ = 1."""
    whitened = linalg.divide_by_upper(spectrum.signal, spectrum.error)
    return linalg.solve_upper(spectrum.error, linalg.right_vectors(whitened))


def independent_columns(spectrum: Spectrum, count: Int[NumArray, ""]) -> Bool[NumArray, " terms"]:
    """The first `count` pivots of a column-pivoted QR, as in the paper's Algorithm 1."""
    terms, xp, error = len(spectrum.signal), namespace(spectrum.signal), spectrum.error
    # Directions below the error are removed first, so that none of them can win a pivot.
    null = directions(spectrum) * (xp.arange(terms) >= count)
    clean = spectrum.signal - (spectrum.signal @ null) @ (error @ null).T @ error
    # Of equal columns the more accurate wins, then the one written first.
    preference = (1 - 1e-6 * np.arange(terms)) / (norm(error) + np.sqrt(EPS))
    return _pivot(clean * preference, count)


def _pivot(
    matrix: Float[NumArray, "terms terms"], count: Int[NumArray, ""]
) -> Bool[NumArray, " terms"]:
    """Gram–Schmidt with pivoting. LAPACK's would leave the accelerator, once for each matrix."""
    xp = namespace(matrix)

    def step(state: tuple[NumArray, NumArray]) -> tuple[NumArray, NumArray]:
        remainder, chosen = state
        sizes = xp.linalg.norm(remainder, axis=0)
        pivot = xp.argmax(xp.where(chosen, -1.0, xp.nan_to_num(sizes)))
        unit = ratio(remainder[:, pivot], sizes[pivot])
        return remainder - xp.outer(unit, unit @ remainder), chosen | (
            xp.arange(len(chosen)) == pivot
        )

    start = matrix, xp.zeros(len(matrix), bool)
    return while_loop(lambda state: state[1].sum() < count, step, start)[1]
