"""Error bounds for a least-squares fit, and the test for misfit.

The true coefficients satisfy G c* = b + e, where e = δG c* − δb collects every error in the data.
So c* − c = G⁺e exactly, and only the part of e outside the range of G shows, as the residual.
With weighted rows and unit columns, the bound on a coefficient is

    (worst + absorbed + mimicked + random + attenuation + slow + late) / (1 − (CHANCE / clearance)²)

    worst       = g (k + HIDDEN (1 + (CHANCE / ν)²) u) + SAFETY |the moves to `alternatives`|
    random      = CHANCE SAFETY √(E[(G⁺e)²] + g² (n² − w²) / ν)
    slow        = max(H g (min(r, w) + SAFETY (n − w)), the move by a drift that r allows)
    late        = the move by the channels' `lags` that r allows
    attenuation = SAFETY (n / w)² |(GᵀG)⁻¹ E[δGᵀe]|
    absorbed    = SAFETY min(√(1 + (g / HIDDEN)²), CHANCE²) bias ‖b‖
    mimicked    = g (M max(s ⊖ (x + a), t ⊖ (k + a)) + min(M r, stepping)
                     + max(clip(f² − HIDDEN, 0, M) y, M min(r ⊖ (x + evident), y))
                     + min(ĝ / HIDDEN, MIMICRY) min(n − w, evident)) ‖b‖, for y = min(r ⊖ x, a)

E is the mean over the draws of the noise, p ⊖ q = √max(p² − q², 0), and the capitals are in
margins.py. `bias`, `stepping`, `evident`, `colour` and the allowance a are in `Uncertainty`.

    g  gain         the norm of the coefficient's row of G⁺; ĝ is the largest
    r  size         the norm of the residual, which has ν `spare` rows
    w  white        the norm of the draws' error
    n  noise        r, clipped between w and `colour` times w
    k  known        the stated bounds, plus the `deviation` d; in samples, d ⊖ SAFETY w
    x  explained    (1 + CHANCE / √ν) (n + k)
    u  unexplained  max(min(z, a + d), z − k), where z = r ⊖ n √(1 + 1 / √ν)
    s  steady       r, less what a sensor's drift explains and no term could
    t  stray        the norm of the `stray` residual, less the same
    f  flatness     one over the norm of the shortest column of the `jacobian`
    M  margin       min(MIMICRY max(f, ĝ), WELL_HIDDEN)
    H  hiding       clip(√(ĝ / WELL_HIDDEN), 1, HIDDEN)

The clearance is that of the weakest direction in the fit. Only measured samples have `late`,
`mimicked` and H. For a measured series, four independent sums add as squares: the first three
parts, the next two, `slow` and `late`.
A fit is a misfit if r > x + a. For samples the limit is x + max(a, bias), or
`disturbance` times n if that is more and some coefficient is larger than its bound.
"""

from typing import NamedTuple

from jaxtyping import Bool, Float, Int

from jid.runtime.arrays import EPS, NumArray, namespace, norm, ratio
from jid.runtime.backend import mapped
from jid.runtime.linalg import left_inverse
from jid.solver.margins import CHANCE, DRIFT, HIDDEN, LOST, MIMICRY, SAFETY, WELL_HIDDEN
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
    late: NumArray | float = 0.0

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

    def bound(self, clearance: NumArray, series: bool = False) -> NumArray:
        """G's own error passes for signal. So a bound grows without limit as its rank gives out."""
        xp, total = namespace(*self), sum(self[1:], self.worst)
        if series:
            # A series' noise, drift and lags have nothing to do with each other, or with the rest.
            apart = xp.hypot(xp.hypot(self.slow, self.late), self.random + self.attenuation)
            total = xp.hypot(self.worst + self.absorbed + self.mimicked, apart)
        return total / (1 - ratio(CHANCE, clearance) ** 2)


class Judgement(NamedTuple):
    """For each fit: its bounds, the residual that its errors explain, and that of a misfit.

    A fit to measured samples may also be `lost` in their noise.
    """

    bounds: Float[NumArray, "terms fits"]
    explained: Float[NumArray, " fits"]
    tolerated: Float[NumArray, " fits"]
    lost: Bool[NumArray, " fits"] | bool = False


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
    if scaled.stepping is not None:
        # In measured samples noise moves it too, and so much is in the `slow` part.
        deviation = beyond(deviation, SAFETY * white)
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
    for further in (scaled.accumulated, scaled.biases):
        if further is not None:
            variance = variance + xp.mean((inverse @ (further @ vectors)) ** 2, axis=0)
    if scaled.target_noise is not None:
        variance = variance + inverse**2 @ scaled.target_noise**2 @ vectors[scaled.terms :] ** 2
    # An integrator's bias is nearly a sum of the terms, so ill-conditioning magnifies it far less.
    absorbed = SAFETY * xp.hypot(1.0, gain / HIDDEN).clip(max=CHANCE**2) * scaled.bias * targets
    terms = Terms.of(residual, gain, variance)._replace(attenuation=attenuation, absorbed=absorbed)
    if scaled.slow is not None:
        # Terms that are much alike hide more of a slow error.
        terms = terms._replace(
            slow=terms.slow * ((gain.max() / WELL_HIDDEN) ** 0.5).clip(1.0, HIDDEN)
        )
        shapes, row_noise = DRIFT * louder * (scaled.slow @ vectors), louder * white
        moves, steady = _drift(G, inverse, shapes, left, row_noise / scaled.rows**0.5 + EPS**2)
        terms = terms._replace(slow=xp.maximum(terms.slow, moves))
    if scaled.lags is not None:
        late = _late(scaled, vectors, inverse, left, SAFETY * size + residual.known, gain)
        terms = terms._replace(late=late)
    if scaled.alternatives is not None:
        moves = abs(inverse @ (scaled.alternatives @ vectors)).sum(axis=0)
        terms = terms._replace(worst=terms.worst + SAFETY * moves)
    explained = residual.explained
    if scaled.stepping is None:
        return Judgement(terms.bound(clearance), explained, explained + scaled.allowance)

    mimicked = gain * _mimicked(scaled, vectors, residual, steady, gain.max()) * targets
    bounds = terms._replace(mimicked=mimicked).bound(clearance, series=scaled.drift is not None)
    # The residual may be a drift's or a disturbance's, and passes while the bounds say something.
    sizes = xp.abs(vectors[: scaled.terms])
    tolerated = explained + xp.maximum(scaled.allowance, scaled.bias)
    disturbed = (sizes > bounds).any(axis=0) * scaled.disturbance * residual.noise
    # A target that is zero to within rounding is not lost, but known to be zero.
    unclear = (size > LOST * targets) | (SAFETY * sizes <= terms.random).all(axis=0)
    lost = unclear & (targets > scaled.bound @ xp.abs(vectors))
    return Judgement(bounds, explained, xp.maximum(tolerated, disturbed), lost)


def _mimicked(
    scaled: Scaled, vectors: NumArray, residual: Residual, steady: NumArray, gain: NumArray
) -> NumArray:
    """The size of an error that is a smooth function of the state, which the terms can mimic.

    It hides best where the terms are alike, as the largest `gain` tells, or where they hardly
    change as the variables move by their spread.
    """
    assert scaled.evident is not None
    xp, explained = namespace(steady), residual.explained
    flatness = ratio(1.0, norm(scaled.jacobian)).max()
    margin = xp.minimum(MIMICRY * xp.maximum(gain, flatness), WELL_HIDDEN)
    excess = beyond(steady, explained + scaled.allowance)
    if scaled.stray is not None:
        stray = beyond(norm(scaled.stray @ vectors), beyond(residual.size, steady))
        excess = xp.maximum(excess, beyond(stray, residual.known + scaled.allowance))
    missing_term = margin * excess
    fixed_steps = xp.minimum(margin * residual.size, scaled.stepping)
    # A residual within the allowance may be a missing term's if the terms are flat, or if only
    # faint white noise allows it, which need not be an integrator's.
    allowed = xp.minimum(beyond(residual.size, explained), scaled.allowance)
    unproven = xp.minimum(beyond(residual.size, explained + scaled.evident), allowed)
    allowed = xp.maximum((flatness**2 - HIDDEN).clip(0.0, margin) * allowed, margin * unproven)
    # A filter that correlates the noise distorts the signal too.
    filtered = xp.minimum(residual.noise - residual.white, scaled.evident)
    return missing_term + fixed_steps + allowed + xp.minimum(gain / HIDDEN, MIMICRY) * filtered


class _Shapes(NamedTuple):
    """Errors of known shapes, whose sizes are standard normal until the residual measures them.

    It measures them together, for a mixture may hide where each shape alone would show.
    """

    shifts: Float[NumArray, "shapes terms fits"]
    visible: Float[NumArray, "shapes rows fits"]
    sizes: Float[NumArray, "shapes 1 fits"]
    spreads: Float[NumArray, "fits shapes parts"]

    @classmethod
    def measured(
        cls, G: NumArray, inverse: NumArray, shapes: NumArray, left: NumArray, noise: NumArray
    ) -> "_Shapes":
        """By the residuals that are `left`, with this `noise` along any one direction."""
        xp, shifts = namespace(shapes), inverse @ shapes
        visible, priors = shapes - G @ shifts, xp.eye(len(shapes))[..., None] * noise
        solvers = mapped(left_inverse, xp.concatenate([visible, priors], axis=1).T)
        sizes = xp.einsum("fsr,rf->sf", solvers[..., : len(G)], left)[:, None]
        return cls(shifts, visible, sizes, noise[:, None, None] * solvers)

    @property
    def likeliest(self) -> Float[NumArray, "terms fits"]:
        """How far each fit has moved."""
        return abs((self.sizes * self.shifts).sum(axis=0))

    @property
    def deviation(self) -> Float[NumArray, "terms fits"]:
        """That of the move."""
        return norm(self.shifts.T @ self.spreads, axis=-1).T


def _drift(
    G: NumArray, inverse: NumArray, shapes: NumArray, left: NumArray, noise: NumArray
) -> tuple[NumArray, NumArray]:
    """How far a sensor's drift may move each fit, and the `steady` part of its residual."""
    xp, found = namespace(shapes), _Shapes.measured(G, inverse, shapes, left, noise)
    rest = left - (found.sizes * found.visible).sum(axis=0)
    without = xp.hypot(norm(rest), noise * norm(found.sizes[:, 0]))
    # Where the terms hide most of a drift, as in one transient, a missing term could mimic it.
    hidden = 1 - ratio(norm(found.visible, (0, 1)), norm(shapes, (0, 1))) ** 2
    # A drift need not have just these shapes.
    moves = SAFETY * found.likeliest + CHANCE / SAFETY * found.deviation
    return moves, without + hidden**2 * (norm(left) - without)


def _late(
    scaled: Scaled,
    vectors: NumArray,
    inverse: NumArray,
    left: NumArray,
    limit: NumArray,
    gain: NumArray,
) -> NumArray:
    """How far the channels' lags may move each fit.

    A lag's shape is made of the noisy samples too, and their noise alone may leave as large a trace
    as the whole residual. So only one that passes the `limit` rules a lag out.
    """
    assert scaled.lags is not None
    xp, G, shapes = namespace(vectors), scaled.columns[:, : scaled.terms], scaled.lags @ vectors
    found = _Shapes.measured(G, inverse, shapes, left, limit)
    moves = found.likeliest + found.deviation
    allowed = ratio(moves.max(axis=0), norm(found.shifts).max(axis=0))
    # A lag that turns a signal by some angle also shrinks it, by half the square of that.
    shrunk = allowed**2 * norm(shapes, (0, 1)) * norm(scaled.lags, 1).max()
    return moves + xp.minimum(gain, SAFETY) * shrunk


def loudness(residual: NumArray, white: NumArray, colour: NumArray | float) -> NumArray:
    """The multiple of the white noise's harm that the residual shows, if the samples allow it."""
    return ratio(residual, white).clip(1.0, colour)


def beyond(size: NumArray, noise: NumArray) -> NumArray:
    """The part of a size that independent noise does not explain."""
    return (size**2 - noise**2).clip(min=0.0) ** 0.5
