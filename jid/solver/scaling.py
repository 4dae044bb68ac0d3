"""A system with weighted rows and unit columns, so that no decision depends on units."""

from typing import NamedTuple

import jax
from jaxtyping import Bool, Float

from jid.runtime.arrays import EPS, NumArray, changed, namespace, norm
from jid.runtime.backend import Tree, stop_gradient, surely
from jid.solver.margins import CHANCE, NOISE_ERROR, ROUNDINGS, SAFETY
from jid.solver.system import LinearSystem


class Scaled(NamedTuple):
    """[G | b] and its `Uncertainty` in those units. An invalid system is all zeros.

    The draws are by far the largest array, so what meets them is scaled in their place.
    """

    columns: Float[NumArray, "rows columns"]
    scales: Float[NumArray, " columns"]
    bound: Float[NumArray, " columns"]
    weights: Float[NumArray, "rows 1"]
    unscaled_draws: Float[NumArray, "draws rows columns"]
    jacobian: Float[NumArray, "probes terms"]
    deviation: Float[NumArray, "some columns"]
    stray: Float[NumArray, "rows columns"] | None
    drift: Float[NumArray, "rows terms"] | None
    target_noise: Float[NumArray, "rows targets"] | None
    accumulated: Float[NumArray, "draws rows columns"] | None
    biases: Float[NumArray, "draws rows columns"] | None
    slow: Float[NumArray, "shapes rows columns"] | None
    lags: Float[NumArray, "channels rows columns"] | None
    alternatives: Float[NumArray, "readings rows columns"] | None
    colour: Float[NumArray, ""]
    level: Float[NumArray, ""]
    bias: Float[NumArray, ""]
    allowance: Float[NumArray, ""]
    evident: Float[NumArray, ""] | None
    disturbance: Float[NumArray, ""] | None
    stepping: Float[NumArray, ""] | None
    rows: Float[NumArray, ""]
    valid: Bool[NumArray, ""]

    @property
    def terms(self) -> int:
        return self.jacobian.shape[1]

    @property
    def draws(self) -> Float[NumArray, "draws rows columns"]:
        return _if_valid(self.valid, self.unscaled_draws * (self.weights / self.scales))

    def errors(self, vectors: Float[NumArray, "columns n"]) -> Float[NumArray, "draws rows n"]:
        """draws @ vectors."""
        return _if_valid(
            self.valid, self.weights * (self.unscaled_draws @ (vectors.T / self.scales).T)
        )

    def with_terms(self, errors: Float[NumArray, "draws rows n"]) -> Float[NumArray, "terms n"]:
        """The mean of δGᵀe over the draws."""
        xp, terms = namespace(self.columns), self.terms
        sums = xp.tensordot(self.unscaled_draws[..., :terms], self.weights * errors, ((0, 1),) * 2)
        return _if_valid(self.valid, sums / self.scales[:terms, None] / len(errors))

    def vector(self, coefficients: NumArray, target: int) -> Float[NumArray, " columns"]:
        """The v with [G | b] v the residual of these coefficients for one of the targets."""
        xp = namespace(self.scales)
        chosen = xp.eye(len(self.scales) - self.terms)[target]
        return (
            xp.concatenate([-coefficients, chosen]) * self.scales / self.scales[self.terms + target]
        )

    def expected(self, vectors: Float[NumArray, "columns n"]) -> Float[NumArray, " n"]:
        """The norm of [G | b] v that the noise and the known errors leave, if it is truly zero."""
        return self.noise(vectors) + self.bound @ namespace(vectors).abs(vectors)

    def noise(
        self, vectors: Float[NumArray, "columns n"], errors: NumArray | None = None
    ) -> Float[NumArray, " n"]:
        """The RMS norm of the random error in [G | b] v for each v, whose `errors` may be known."""
        xp, errors = namespace(self.columns), self.errors(vectors) if errors is None else errors
        power = xp.sum(errors**2, (0, 1)) / max(len(errors), 1)
        if self.target_noise is not None:
            power += xp.sum(self.target_noise**2, axis=0) @ vectors[self.terms :] ** 2
        return xp.sqrt(power)


def scale(system: LinearSystem) -> Scaled:
    terms, xp = system.G.shape[1], namespace(system.G)
    columns = xp.column_stack([system.G, system.b])
    sums = [xp.sum(leaf) for leaf in jax.tree.leaves((columns, system.uncertainty))]
    valid = system.valid & xp.isfinite(xp.stack(sums)).all()
    # LAPACK iterates long on NaN, and a NaN in one lane would reach every gradient.
    columns, errors = _if_valid(valid, (columns, changed(system.uncertainty, draws=None)))
    weights = errors.weights[:, None]
    norms = norm(stop_gradient(weights * columns))
    bound = norm(weights * errors.bound)
    # A column that is smaller than its error by more than this is zero, whatever its digits say.
    scales = xp.maximum(norms, EPS * bound)
    scales = xp.where(scales > 0, scales, 1.0)
    rows = errors.counted
    if errors.equations is not None:
        # No more rows can hold the residual closer to the noise than that itself is known.
        rows = xp.minimum(rows, (CHANCE / NOISE_ERROR) ** 2)
    factorisation = EPS * (ROUNDINGS + SAFETY * xp.sqrt(xp.maximum(rows, terms)))
    deviation = columns[:0] if errors.deviation is None else weights * errors.deviation
    in_b = errors.target_noise

    def scaled(change: NumArray | None) -> NumArray | None:
        return None if change is None else weights * change / scales

    return Scaled(
        columns=weights * columns * (1 / scales),
        scales=scales,
        bound=bound / scales + factorisation,
        weights=weights,
        unscaled_draws=system.uncertainty.draws,
        jacobian=errors.jacobian * (1 / scales[:terms]),
        deviation=deviation / scales,
        stray=scaled(errors.stray),
        drift=None if errors.drift is None else weights * errors.drift / scales[:terms],
        target_noise=None if in_b is None else weights * in_b / scales[terms:],
        accumulated=scaled(errors.accumulated),
        biases=scaled(errors.biases),
        slow=scaled(errors.slow),
        lags=scaled(errors.lags),
        alternatives=scaled(errors.alternatives),
        colour=xp.ones(()) if errors.colour is None else errors.colour.clip(min=1.0),
        level=errors.level,
        bias=errors.bias,
        allowance=errors.allowance,
        evident=errors.evident,
        disturbance=errors.disturbance,
        stepping=errors.stepping,
        rows=rows,
        valid=valid,
    )


def _if_valid(valid: NumArray, arrays: Tree) -> Tree:
    if surely(valid):
        return arrays
    return jax.tree.map(lambda leaf: namespace(valid, leaf).where(valid, leaf, 0.0), arrays)
