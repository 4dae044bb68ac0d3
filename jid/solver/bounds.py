"""Error bounds for a least-squares fit, and the test for misfit.

The true coefficients satisfy G c* = b + e, where e = δG c* − δb collects every error in the data.
So c* − c = G⁺e exactly, and coefficient i is wrong by at most ‖row i of G⁺‖·‖e‖. Only the part of
e outside the range of G shows, as the residual. These kinds of e are counted:

- known bounds, in full and in the worst direction;
- random error, by the spread of G⁺e over the draws, plus its mean (GᵀG)⁻¹ E[δGᵀe]; and as much
  more as the residual shows, if the samples show correlated noise that could explain it;
- slow error that the noise hides: each shape of drift, or else anything as large as the noise;
- the residual that those leave unexplained, times a margin for the part that does not show;
- an integrator's bias. It lies in the range of G, so ill-conditioning hardly magnifies it.

benchmarks/calibration.py measures how well the constants do; docs/certificate.md has the outcome.
"""

from typing import Any, NamedTuple

from jax import Array
from jaxtyping import Float, Int

from jid.runtime.arrays import EPS, namespace, norm, ratio
from jid.runtime.backend import mapped
from jid.runtime.linalg import left_inverse
from jid.solver.scaling import Scaled

# A spread from 16 draws is passed this many times by one coefficient in 50,000.
STANDARD_ERRORS = 6.0
# A statistic of the residual is taken to stay within this many of its standard deviations.
CHANCE = 3.0
# Smooth error is taken to be at most this many times the part of it that shows.
HIDDEN_MARGIN = 6.0
# The same without any roughness to go with it: a smooth function of the state hides far better.
_WELL_HIDDEN = 200.0


class Judgement(NamedTuple):
    """For some columns of [G | b], each fitted by the independent columns of G."""

    bounds: Float[Array, "terms fitted"]
    explainable: Float[Array, " fitted"]


def judge(
    scaled: Scaled,
    vectors: Float[Array, "columns fitted"],
    root: Float[Array, "terms terms"],
    count: Int[Array, ""],
    clearance: Float[Array, ""],
    answers: Any,
) -> Judgement:
    """Bound the fits [G | b] v ≈ 0 by `count` columns, the weakest of them at this `clearance`.

    For those columns (GᵀG)⁻¹ is `root` times its transpose. `answers` is each fitted column's size
    if an integrator's bias acts on it, and otherwise zero.
    """
    terms, xp, errors = scaled.terms, namespace(vectors), scaled.draws @ vectors
    left = scaled.columns @ vectors
    residual, noise = norm(left), scaled.noise(vectors, errors)
    known = scaled.bound @ xp.abs(vectors) + norm(scaled.deviation @ vectors)
    gain, spare = norm(root, axis=1)[:, None], xp.maximum(scaled.rows - count, 1.0)
    louder = loudness(residual, noise, scaled.colour)
    size, explainable = budget(residual, known, louder * noise, spare, scaled.allowance)
    size += _WELL_HIDDEN * (residual - explainable + scaled.allowance).clip(0.0, scaled.leeway)

    bounds = gain * size + scaled.bias * xp.minimum(2 * gain, HIDDEN_MARGIN) * answers
    # What correlated noise adds is spread over the rows, but may be twice as strong in the slowest.
    variance = (gain * noise) ** 2 * (louder**2 - 1) / spare
    masked = gain * (xp.minimum(residual, noise) + 2 * (louder - 1) * noise)
    if len(scaled.draws) or scaled.target_noise is not None or scaled.slow is not None:
        inverse = root @ (scaled.columns[:, :terms] @ root).T
    if len(scaled.draws):
        variance += xp.mean((inverse @ errors) ** 2, axis=0)
        cross = xp.tensordot(scaled.draws[..., :terms], errors, ((0, 1), (0, 1))) / len(errors)
        bounds += 2 * louder**2 * xp.abs(root @ (root.T @ cross))
    if scaled.target_noise is not None:
        variance += inverse**2 @ scaled.target_noise**2 @ vectors[terms:] ** 2
    if scaled.slow is not None:
        masked = xp.maximum(
            masked, louder * _unseen_drift(scaled, scaled.slow, vectors, inverse, noise, louder)
        )
    bounds += masked + STANDARD_ERRORS * xp.sqrt(variance)
    return Judgement(bounds * feedback(clearance), explainable)


def _unseen_drift(
    scaled: Scaled, slow: Array, vectors: Array, inverse: Array, noise: Array, louder: Array
) -> Array:
    """How far the shapes of drift may move a fit, given how little of them the residual shows.

    Each has a Gaussian size of a few times the noise. The residual measures them together, for a
    mixture may hide where each shape alone would show.
    """
    xp, rows = namespace(slow, vectors), len(scaled.columns)
    errors, each = HIDDEN_MARGIN * (slow @ vectors), noise / scaled.rows**0.5 + EPS**2
    shifts = inverse @ errors
    visible = errors - scaled.columns[:, : scaled.terms] @ shifts
    priors = xp.eye(len(slow))[..., None] * each
    solvers = mapped(left_inverse, xp.concatenate([visible, priors], axis=1).T)
    moves = shifts.T @ solvers
    found = (moves[..., :rows] * (scaled.columns @ vectors).T[:, None]).sum(axis=-1)
    return abs(found.T) / louder + CHANCE * each * norm(moves, axis=-1).T


def loudness(residual: Array, noise: Array, colour: Array) -> Array:
    """The multiple of the white noise's harm that the residual shows, if the samples allow it."""
    return ratio(residual, noise).clip(1.0, colour)


def budget(
    residual: Array, known: Array, noise: Array, spare: Array, allowance: Array
) -> tuple[Array, Array]:
    """The size of e that counts in the worst direction, and the largest residual that fits it."""
    # With few spare rows the residual may be small, or large, by chance.
    xp = namespace(residual, known, noise, spare, allowance)
    spare = xp.maximum(spare, 1.0)
    excess = xp.sqrt(xp.maximum(residual**2 - (1 + 1 / xp.sqrt(spare)) * noise**2, 0.0))
    unexplained = xp.maximum(xp.minimum(excess, allowance), excess - known)
    hidden = HIDDEN_MARGIN * (1 + (4 / spare) ** 2) * unexplained
    return known + hidden, (1 + CHANCE / xp.sqrt(spare)) * (noise + known) + allowance


def feedback(clearance: Array) -> Array:
    """e was evaluated at c, not at c*; the difference feeds back with a gain of 1/clearance."""
    return 1 / (1 - ratio(1.0, clearance).clip(max=0.5))
