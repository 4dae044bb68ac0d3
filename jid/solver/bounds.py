"""Error bounds for a least-squares fit, and the test for misfit.

The true coefficients satisfy G c* = b + e, where e = δG c* − δb collects every error in the data.
So c* − c = G⁺e exactly, and only the part of e outside the range of G shows, as the residual.
With weighted rows and unit columns, the bound on a coefficient is

    (worst + random + slow + attenuation + absorbed + mimicked) / (1 − (CHANCE / clearance)²)

    worst       = g (k + HIDDEN (1 + (CHANCE / ν)²) u)
    random      = CHANCE SAFETY √(E[(G⁺e)²] + g² (n² − w²) / ν)
    slow        = max(g (min(r, w) + SAFETY (n − w)), the move by a drift that r allows)
    attenuation = SAFETY (n / w)² |(GᵀG)⁻¹ E[δGᵀe]|
    absorbed    = SAFETY min(g, SAFETY) bias ‖b‖
    mimicked    = g (M (s ⊖ (x + a)) + min(M r, stepping)
                     + clip(f² − HIDDEN, 0, M) min(r ⊖ x, a)) ‖b‖

E is the mean over the draws of the noise, p ⊖ q = √max(p² − q², 0), and the capitals are in
margins.py. `bias`, `stepping`, `colour` and the allowance a are the system's `Uncertainty`.

    g  gain         the norm of the coefficient's row of G⁺
    r  size         the norm of the residual, which has ν `spare` rows
    w  white        the norm of the draws' error
    n  noise        r, clipped between w and `colour` times w
    k  known        the stated bounds, plus the `deviation` d
    x  explained    (1 + CHANCE / √ν) (n + k)
    u  unexplained  max(min(y, a + d), y − k), where y = r ⊖ n √(1 + 1 / √ν)
    s  steady       r, less what a sensor's drift explains and no term could
    f  flatness     one over the norm of the shortest column of the `jacobian`
    M  margin       min(MIMICRY max(f, the largest g), WELL_HIDDEN)

The clearance is that of the weakest direction in the fit. Only measured samples have `mimicked`.
A fit is a misfit if r > x + a. For samples the limit is x + max(a, bias), or HIDDEN n if that is
more and some coefficient is larger than its bound.
"""

from typing import NamedTuple

from jaxtyping import Float, Int

from jid.runtime.arrays import EPS, NumArray, namespace, norm, ratio
from jid.runtime.backend import mapped
from jid.runtime.linalg import left_inverse
from jid.solver.margins import CHANCE, DRIFT, HIDDEN, MIMICRY, SAFETY, WELL_HIDDEN
from jid.solver.scaling import Scaled


class Residual(NamedTuple):
    """The norm of each fit's residual, and those of the errors that may have left it.

    Up to the `allowance`, a residual counts as unexplained even if known errors could explain it.
    """

    size: NumArray
    spare: NumArray
    white: NumArray
    noise: NumArray
    known: NumArray
    allowance: NumArray | float = 0.0

    @property
    def explained(self) -> NumArray:
        return (1 + CHANCE / self.spare**0.5) * (self.noise + self.known)

    @property
    def unexplained(self) -> NumArray:
        xp = namespace(*self)
        excess = beyond(self.size, xp.sqrt(1 + self.spare**-0.5) * self.noise)
        return xp.maximum(xp.minimum(excess, self.allowance), excess - self.known)


class Terms(NamedTuple):
    """The parts of a bound."""

    worst: NumArray
    random: NumArray
    slow: NumArray
    attenuation: NumArray | float = 0.0
    absorbed: NumArray | float = 0.0
    mimicked: NumArray | float = 0.0

    @classmethod
    def of(cls, residual: Residual, gain: NumArray, variance: NumArray) -> "Terms":
        """Those that every fit has. `variance` is that of each coefficient under white noise."""
        xp, (size, spare, white, noise, known, _) = namespace(gain, *residual), residual
        # With few spare rows, the residual may be small by chance.
        hidden = HIDDEN * (1 + (CHANCE / spare) ** 2) * residual.unexplained
        # What correlated noise adds is spread over the rows, but is strongest in the slowest.
        variance = variance + gain**2 * (noise**2 - white**2) / spare
        return cls(
            worst=gain * (known + hidden),
            random=CHANCE * SAFETY * xp.sqrt(variance),
            slow=gain * (xp.minimum(size, white) + SAFETY * (noise - white)),
        )

    def bound(self, clearance: NumArray) -> NumArray:
        """G's own error passes for signal. So a bound grows without limit as its rank gives out."""
        return sum(self[1:], self.worst) / (1 - ratio(CHANCE, clearance) ** 2)


class Judgement(NamedTuple):
    """For each fit: its bounds, the residual that its errors explain, and that of a misfit."""

    bounds: Float[NumArray, "terms fits"]
    explained: Float[NumArray, " fits"]
    tolerated: Float[NumArray, " fits"]


def judge(
    scaled: Scaled,
    vectors: Float[NumArray, "columns fits"],
    left: Float[NumArray, "rows fits"],
    root: Float[NumArray, "terms terms"],
    count: Int[NumArray, ""],
    clearance: Float[NumArray, ""],
    targets: Float[NumArray, " fits"] | float,
) -> Judgement:
    """Bound the fits [G | b] v = `left` by `count` columns, the weakest at this `clearance`.

    For those columns (GᵀG)⁻¹ is `root` times its transpose. `targets` is ‖b‖ for each fit, or zero
    if no integrator's bias acts on it.
    """
    xp, G, errors = namespace(vectors), scaled.columns[:, : scaled.terms], scaled.errors(vectors)
    gain, inverse = norm(root, axis=1)[:, None], root @ (G @ root).T
    size, white = norm(left), scaled.noise(vectors, errors)
    louder = loudness(size, white, scaled.colour)
    # A deviation is only an estimate, so it is also a sign of more.
    deviation = norm(scaled.deviation @ vectors)
    residual = Residual(
        size=size,
        spare=xp.maximum(scaled.rows - count, 1.0),
        white=white,
        noise=louder * white,
        known=scaled.bound @ xp.abs(vectors) + deviation,
        allowance=scaled.allowance + deviation,
    )

    variance, attenuation, steady = xp.zeros(()), xp.zeros(()), size
    if len(errors):
        variance = xp.mean((inverse @ errors) ** 2, axis=0)
        attenuation = SAFETY * louder**2 * xp.abs(root @ (root.T @ scaled.with_terms(errors)))
    if scaled.target_noise is not None:
        variance = variance + inverse**2 @ scaled.target_noise**2 @ vectors[scaled.terms :] ** 2
    # An integrator's bias lies in the range of G, so ill-conditioning hardly magnifies it.
    absorbed = SAFETY * xp.minimum(gain, SAFETY) * scaled.bias * targets
    terms = Terms.of(residual, gain, variance)._replace(attenuation=attenuation, absorbed=absorbed)
    if scaled.slow is not None:
        shapes, row_noise = DRIFT * louder * (scaled.slow @ vectors), louder * white
        moves, steady = _drift(G, inverse, shapes, left, row_noise / scaled.rows**0.5 + EPS**2)
        terms = terms._replace(slow=xp.maximum(terms.slow, moves))
    explained = residual.explained
    if scaled.stepping is None:
        return Judgement(terms.bound(clearance), explained, explained + scaled.allowance)

    mimicked = gain * _mimicked(scaled, residual, steady, gain.max()) * targets
    bounds = terms._replace(mimicked=mimicked).bound(clearance)
    # The residual may be a drift's or a disturbance's, and passes while the bounds say something.
    informative = (xp.abs(vectors[: scaled.terms]) > bounds).any(axis=0)
    tolerated = explained + xp.maximum(scaled.allowance, scaled.bias)
    disturbed = xp.where(informative, HIDDEN * residual.noise, 0.0)
    return Judgement(bounds, explained, xp.maximum(tolerated, disturbed))


def _mimicked(scaled: Scaled, residual: Residual, steady: NumArray, gain: NumArray) -> NumArray:
    """The size of an error that is a smooth function of the state, which the terms can mimic.

    It hides best where the terms are alike, as the largest `gain` tells, or where they hardly
    change as the variables move by their spread.
    """
    xp, explained = namespace(steady), residual.explained
    flatness = ratio(1.0, norm(scaled.jacobian)).max()
    margin = xp.minimum(MIMICRY * xp.maximum(gain, flatness), WELL_HIDDEN)
    missing_term = margin * beyond(steady, explained + scaled.allowance)
    fixed_steps = xp.minimum(margin * residual.size, scaled.stepping)
    # With flat terms, even a residual within the allowance may be a missing term's.
    allowed = xp.minimum(beyond(residual.size, explained), scaled.allowance)
    return missing_term + fixed_steps + (flatness**2 - HIDDEN).clip(0.0, margin) * allowed


def _drift(
    G: NumArray, inverse: NumArray, shapes: NumArray, left: NumArray, noise: NumArray
) -> tuple[NumArray, NumArray]:
    """How far a sensor's drift may move each fit, and the `steady` part of its residual.

    The `shapes` have standard normal sizes, and each row this `noise`. The residuals that are
    `left` measure them together, for a mixture may hide where each shape alone would show.
    """
    xp, shifts = namespace(shapes), inverse @ shapes
    visible, priors = shapes - G @ shifts, xp.eye(len(shapes))[..., None] * noise
    solvers = mapped(left_inverse, xp.concatenate([visible, priors], axis=1).T)
    sizes = xp.einsum("fsr,rf->sf", solvers[..., : len(G)], left)[:, None]
    moves = (
        xp.abs((sizes * shifts).sum(axis=0)) + CHANCE * noise * norm(shifts.T @ solvers, axis=-1).T
    )
    without = xp.hypot(norm(left - (sizes * visible).sum(axis=0)), noise * norm(sizes[:, 0]))
    # Where the terms hide most of a drift, as in one transient, a missing term could mimic it.
    hidden = 1 - ratio(norm(visible, (0, 1)), norm(shapes, (0, 1))) ** 2
    return moves, without + hidden**2 * (norm(left) - without)


def loudness(residual: NumArray, white: NumArray, colour: NumArray | float) -> NumArray:
    """The multiple of the white noise's harm that the residual shows, if the samples allow it."""
    return ratio(residual, white).clip(1.0, colour)


def beyond(size: NumArray, noise: NumArray) -> NumArray:
    """The part of a size that independent noise does not explain."""
    return (size**2 - noise**2).clip(min=0.0) ** 0.5
