"""Error bounds for a least-squares fit, and the test for misfit.

The true coefficients satisfy G c* = b + e, where e = δG c* − δb collects every error in the data.
So c* − c = G⁺e exactly, and coefficient i is wrong by at most ‖row i of G⁺‖·‖e‖. Only the part of
e outside the range of G shows, as the residual. Four kinds of e are counted:

- known bounds, in full and in the worst direction;
- random error, by the spread of G⁺e over the draws, plus its mean (GᵀG)⁻¹ E[δGᵀe];
- the residual that those leave unexplained, times a margin for the part that does not show;
- an integrator's bias. It lies in the range of G, so ill-conditioning hardly magnifies it.
"""

from typing import NamedTuple

from jax import Array
from jaxtyping import Bool, Float, Int

from jid.runtime.arrays import namespace, norm, ratio
from jid.solver.scaling import Scaled

# Calibrated by benchmarks/calibration.py; docs/certificate.md gives the outcome.
STANDARD_ERRORS = 6.0
HIDDEN_MARGIN = 6.0
MASKED_MARGIN = 1.0
BIAS_MARGIN = 3.0
BIAS_GAIN = 5.0


class Judgement(NamedTuple):
    """For each column of [G | b], fitted by the independent columns of G."""

    bounds: Float[Array, "terms columns"]
    explainable: Float[Array, " columns"]


def judge(
    scaled: Scaled,
    kept: Bool[Array, " terms"],
    fits: Float[Array, "terms columns"],
    inverse: Float[Array, "terms rows"],
    clearance: Float[Array, ""],
    targets: Int[Array, " targets"],
) -> Judgement:
    """Bound `fits`, made by the pseudo-inverse of the kept columns, the weakest at `clearance`."""
    (terms, count), xp = fits.shape, namespace(fits)
    vectors = xp.eye(count) - xp.pad(fits, ((0, count - terms), (0, 0)))
    residual = norm(scaled.columns @ vectors)
    known = scaled.bound @ xp.abs(vectors) + norm(scaled.deviation @ vectors)
    noise = scaled.noise(vectors)
    gain = norm(inverse, axis=1)[:, None]

    size, explainable = budget(residual, known, noise, scaled.rows - kept.sum(), scaled.allowance)
    bounds = gain * size

    answers = xp.isin(xp.arange(count), targets) * norm(scaled.columns)
    bounds += BIAS_MARGIN * scaled.bias * xp.minimum(gain, BIAS_GAIN) * answers

    if len(scaled.draws):
        errors = scaled.draws @ vectors
        spread = xp.sqrt(xp.mean((inverse @ errors) ** 2, axis=0))
        cross = xp.mean(scaled.draws[..., :terms].mT @ errors, axis=0)
        bias = inverse @ inverse.T @ cross
        bounds += STANDARD_ERRORS * spread + 2 * xp.abs(bias)
    if scaled.target_noise is not None:
        variance = inverse**2 @ scaled.target_noise**2 @ vectors[terms:] ** 2
        bounds += STANDARD_ERRORS * xp.sqrt(variance)
    return Judgement(bounds * feedback(clearance), explainable)


def budget(
    residual: Array, known: Array, noise: Array, spare: Array, allowance: Array
) -> tuple[Array, Array]:
    """The size of e that counts in the worst direction, and the largest residual that fits it."""
    # With few spare rows the residual may be small, or large, by chance.
    xp = namespace(residual, known, noise, spare, allowance)
    spare = xp.maximum(spare, 1.0)
    chance = 1 + 3 / xp.sqrt(spare)
    excess = xp.sqrt(xp.maximum(residual**2 - (1 + 1 / xp.sqrt(spare)) * noise**2, 0.0))
    unexplained = xp.maximum(xp.minimum(excess, allowance), excess - known)
    hidden = HIDDEN_MARGIN * (1 + (4 / spare) ** 2) * unexplained
    size = known + hidden + MASKED_MARGIN * xp.minimum(residual, noise)
    return size, chance * (noise + known) + allowance


def feedback(clearance: Array) -> Array:
    """e was evaluated at c, not at c*; the difference feeds back with a gain of 1/clearance."""
    return 1 / (1 - ratio(1.0, clearance).clip(max=0.5))
