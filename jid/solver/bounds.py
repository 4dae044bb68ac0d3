"""Error bounds for a least-squares fit, and the test for misfit.

The true coefficients satisfy G c* = b + e, where e = δG c* − δb collects every error in the data.
So c* − c = G⁺e exactly, and coefficient i is wrong by at most ‖row i of G⁺‖·‖e‖, its gain times
‖e‖. Only the part of e outside the range of G shows, as the residual. These kinds of e count:

- known bounds, in full and in the worst direction;
- random error, by the spread of G⁺e over the draws, plus its mean (GᵀG)⁻¹ E[δGᵀe]; and as much
  more as the residual shows, if the samples show correlated noise that could explain it;
- slow error that the noise hides: each shape of drift, or else anything as large as the noise;
- the residual that those leave unexplained, times a margin for the part that does not show;
- an integrator's bias. It lies in the range of G, so ill-conditioning hardly magnifies it;
- a residual of which the samples show no cause, times a far wider margin.
"""

from typing import Any, NamedTuple

from jax import Array
from jaxtyping import Float, Int

from jid.runtime.arrays import EPS, namespace, norm, ratio
from jid.runtime.backend import mapped
from jid.runtime.linalg import left_inverse
from jid.solver.margins import CHANCE, DRIFT, HIDDEN, MIMICRY, SAFETY, WELL_HIDDEN
from jid.solver.scaling import Scaled

STANDARD_ERRORS = CHANCE * SAFETY


class Judgement(NamedTuple):
    """For each fit: its bounds, the residual that its errors explain, and that of a misfit."""

    bounds: Float[Array, "terms fits"]
    explained: Float[Array, " fits"]
    tolerated: Float[Array, " fits"]


def judge(
    scaled: Scaled,
    vectors: Float[Array, "columns fits"],
    left: Float[Array, "rows fits"],
    root: Float[Array, "terms terms"],
    count: Int[Array, ""],
    clearance: Float[Array, ""],
    answers: Any,
) -> Judgement:
    """Bound the fits [G | b] v = `left` by `count` columns, the weakest at this `clearance`.

    For those columns (GᵀG)⁻¹ is `root` times its transpose. `answers` is each fitted column's size
    if an integrator's bias acts on it, and otherwise zero.
    """
    terms, xp, errors = scaled.terms, namespace(vectors), scaled.errors(vectors)
    G = scaled.columns[:, :terms]
    residual, white = norm(left), scaled.noise(vectors, errors)
    gain, spare = norm(root, axis=1)[:, None], xp.maximum(scaled.rows - count, 1.0)
    louder = loudness(residual, white, scaled.colour)
    noise = louder * white

    # What correlated noise adds is spread over the rows, but is strongest in the slowest.
    variance = gain**2 * (noise**2 - white**2) / spare
    slow = gain * (xp.minimum(residual, white) + SAFETY * (noise - white))
    attenuation, steady = xp.zeros(()), residual
    if len(errors) or scaled.target_noise is not None or scaled.slow is not None:
        inverse = root @ (G @ root).T
    if len(errors):
        variance += xp.mean((inverse @ errors) ** 2, axis=0)
        attenuation = SAFETY * louder**2 * abs(root @ (root.T @ scaled.with_terms(errors)))
    if scaled.target_noise is not None:
        variance += inverse**2 @ scaled.target_noise**2 @ vectors[terms:] ** 2
    if scaled.slow is not None:
        shapes = DRIFT * louder * (scaled.slow @ vectors)
        moves, steady = _drift(G, inverse, shapes, left, noise / scaled.rows**0.5 + EPS**2)
        slow = xp.maximum(slow, moves)

    # A deviation is only an estimate, so it is also a sign of more.
    deviation = norm(scaled.deviation @ vectors)
    known = scaled.bound @ abs(vectors) + deviation
    size, explained = budget(residual, known, noise, spare, scaled.allowance + deviation)
    bounds = gain * size + slow + attenuation + STANDARD_ERRORS * xp.sqrt(variance)
    bounds += scaled.bias * SAFETY * xp.minimum(gain, SAFETY) * answers
    widening, tolerated = feedback(clearance), explained + scaled.allowance
    if scaled.stepping is None:
        return Judgement(widening * bounds, explained, tolerated)

    # A smooth function of the state hides best where the terms are alike, or where they hardly
    # change as the variables move by their spread. There, any residual may be such a function's.
    steadiness = ratio(1.0, norm(scaled.jacobian)).max()
    margin = (MIMICRY * xp.maximum(gain.max(), steadiness)).clip(max=WELL_HIDDEN)
    unseen = (steadiness**2 - HIDDEN).clip(0.0, margin) * xp.minimum(
        beyond(residual, explained), scaled.allowance
    )
    # A residual of which the samples show no cause may be a missing term's, or that of fixed steps.
    unseen += margin * beyond(steady + scaled.monotony * (residual - steady), tolerated)
    unseen += xp.minimum(margin * residual, scaled.stepping)
    bounds = widening * (bounds + gain * unseen * answers)
    # It may also be a drift or a disturbance, and passes for one while the bounds say something.
    telling = (abs(vectors[:terms]) > bounds).any(axis=0)
    tolerated = explained + xp.maximum(scaled.allowance, scaled.bias)
    return Judgement(bounds, explained, xp.maximum(tolerated, telling * HIDDEN * noise))


def _drift(G: Array, inverse: Array, shapes: Array, left: Array, noise: Array) -> list[Array]:
    """How far a sensor's drift may move each fit, and the size of the residual without it.

    The `shapes` have standard normal sizes, and each row this `noise`. The residuals that are
    `left` measure them together, for a mixture may hide where each shape alone would show.
    """
    xp, shifts = namespace(shapes), inverse @ shapes
    visible, priors = shapes - G @ shifts, xp.eye(len(shapes))[..., None] * noise
    solvers = mapped(left_inverse, xp.concatenate([visible, priors], axis=1).T)
    sizes = xp.einsum("fsr,rf->sf", solvers[..., : len(G)], left)[:, None]
    moves = abs((sizes * shifts).sum(axis=0)) + CHANCE * noise * norm(shifts.T @ solvers, axis=-1).T
    return [moves, xp.hypot(norm(left - (sizes * visible).sum(axis=0)), noise * norm(sizes[:, 0]))]


def loudness(residual: Array, noise: Array, colour: Array) -> Array:
    """The multiple of the white noise's harm that the residual shows, if the samples allow it."""
    return ratio(residual, noise).clip(1.0, colour)


def budget(
    residual: Array, known: Array, noise: Array, spare: Array, allowance: Array
) -> tuple[Array, Array]:
    """The size of e that counts in the worst direction, and the residual that errors explain."""
    # With few spare rows the residual may be small, or large, by chance.
    xp = namespace(residual, known, noise, spare, allowance)
    spare = xp.maximum(spare, 1.0)
    excess = beyond(residual, xp.sqrt(1 + spare**-0.5) * noise)
    unexplained = xp.maximum(xp.minimum(excess, allowance), excess - known)
    hidden = HIDDEN * (1 + (CHANCE / spare) ** 2) * unexplained
    return known + hidden, _by_chance(spare) * (noise + known)


def _by_chance(spare: Array) -> Array:
    return 1 + CHANCE / spare**0.5


def beyond(size: Array, noise: Array) -> Array:
    """The part of a size that independent noise does not explain."""
    return (size**2 - noise**2).clip(min=0.0) ** 0.5


def feedback(clearance: Array) -> Array:
    """G's own error passes for signal. So a bound grows without limit as its rank gives out."""
    return 1 / (1 - ratio(CHANCE, clearance) ** 2)
