"""What a run's readings tell of the unknowns, and what a criterion makes of that.

`refine` and `estimate` weigh a sensor's samples evenly. With slopes sᵢ in units of the noise, such
a fit has the covariance H⁻¹ V H⁻¹, where H = Σ sᵢ sᵢᵀ and V = Σ ρᵢⱼ sᵢ sⱼᵀ for correlations ρᵢⱼ.
These two are the *moments*, and H V⁻¹ H is the information. Under white noise, V = H is left out.

Everything takes one run in JAX, or a batch of them in NumPy.
"""

import itertools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from jid.experiment_design.criteria import CRITERIA, d_criterion
from jid.runtime.arrays import NumArray, namespace, norm, ratio
from jid.solver.certificate import Certificate
from jid.solver.nonlinear import RESOLUTION, TIED, Ties, separated
from jid.solver.rank import CLEAR
from jid.solver.recover import recover
from jid.solver.system import LinearSystem

Moments = Float[NumArray, "*runs kinds unknowns unknowns"]
# The name of a criterion, or a function of the covariance.
Measure = str | Callable[[Array], Array]

_GUARD, _MOST_SUBSETS = 0.03, 300


def moments_of(
    slopes: Float[NumArray, "*runs readings sensors unknowns"],
    times: Float[NumArray, "*runs readings"],
    memory: Float[NumArray, " sensors"] | None,
    counts: Float[NumArray, " readings"] | float = 1.0,
    worth: Float[NumArray, "sensors readings 1"] | float = 1.0,
) -> Float[NumArray, "*runs sensors kinds unknowns unknowns"]:
    """For each sensor, whose noise has ρ = exp(−|Δt| / memory). The `times` must be in order.

    A row of the slopes stands for `counts` samples in H, and for `worth` samples in V.
    """
    xp = namespace(slopes)
    rows = xp.moveaxis(slopes, -2, -3)
    curvature = (rows.mT * counts) @ rows
    if memory is None:
        return curvature[..., None, :, :]
    # Each echo sums a row and those before it, faded. The reach of the sums doubles in each turn.
    rows = echoes = rows * worth
    for reach in 2 ** np.arange((times.shape[-1] - 1).bit_length()):
        gaps = times[..., None, reach:, None] - times[..., None, :-reach, None]
        faded = xp.exp(-gaps / memory[:, None, None]) * echoes[..., :-reach, :]
        echoes = echoes + xp.concatenate([xp.zeros_like(rows[..., :reach, :]), faded], axis=-2)
    half = rows.mT @ (echoes - rows / 2)
    return xp.stack([curvature, half + half.mT], axis=-3)


def information_of(moments: Moments) -> NumArray:
    if moments.shape[-3] == 1:
        return moments[..., 0, :, :]
    root = moments[..., 0, :, :] @ _inverse_root(moments[..., 1, :, :])
    return root @ root.mT


class Goal(eqx.Module):
    """`aims` holds the derivatives of what matters by the unknowns; `prior` is an information."""

    criterion: Measure
    aims: Float[np.ndarray, "aims unknowns"]
    prior: Float[np.ndarray, "unknowns unknowns"]

    def __call__(self, moments: Moments, guarded: bool = False) -> NumArray:
        """If `guarded`, the other unknowns count a little, so that a fit can still be made.

        The best run for a few aims may determine nothing else, and works at these values only.
        """
        whole = _inverse_root(information_of(moments) + self.prior)
        root = self.aims @ whole
        if isinstance(self.criterion, str):
            value = CRITERIA[self.criterion](root)
        elif isinstance(root, np.ndarray):
            each = np.vectorize(jax.jit(self.criterion), [float], signature="(n,n)->()")
            value = each(root @ root.mT)
        else:
            value = self.criterion(root @ root.mT)
        if guarded and len(self.aims) < len(self.prior):
            value += _GUARD * d_criterion(whole)
        return value

    def values(self, moments: Moments, guarded: bool = False) -> np.ndarray:
        """On the host, where a run that failed has an infinite one."""
        ran = np.isfinite(moments.sum(axis=(-3, -2, -1)))
        values = self(np.where(ran[..., None, None, None], moments, 0.0), guarded)
        return np.where(ran & ~np.isnan(values), values, np.inf)


def ranked_sensors(goal: Goal, moments: np.ndarray, count: int) -> np.ndarray:
    """Masks of `count` sensors, best first, by the best of some runs' `(runs, sensors, …)`.

    While there are too many sets to try, the sensor that is missed least is dropped.
    """

    def ranked(among: np.ndarray, count: int) -> np.ndarray:
        subsets = itertools.combinations(np.flatnonzero(among), count)
        masks = np.array([np.isin(np.arange(len(among)), subset) for subset in subsets], float)
        values = [goal.values(np.tensordot(mask, moments, (0, 1))).min() for mask in masks]
        return masks[np.argsort(values)]

    among = np.ones(moments.shape[1])
    while math.comb(int(among.sum()), count) > _MOST_SUBSETS:
        among = ranked(among, int(among.sum()) - 1)[0]
    return ranked(among, count)


def slopes_of(information: NumArray) -> np.ndarray:
    """A square G whose GᵀG is this information."""
    sizes = np.sqrt(np.diag(information))
    strengths, directions = np.linalg.eigh(ratio(information, np.outer(sizes, sizes)))
    return np.asarray((directions * np.sqrt(strengths.clip(min=0))).T * sizes)


def standard_errors(
    gradients: np.ndarray, information: NumArray, known: Ties
) -> tuple[Certificate, np.ndarray]:
    """The solver's certificate, and its errors of the quantities with these `gradients`.

    Whatever the information seems to say along the ties that are `known` already is taken out.
    """
    tied, G = known.changes / known.scales, slopes_of(information)
    across = np.eye(len(G)) - tied.T @ tied
    felt = (norm(across) > TIED) & (norm(G) > 0)
    G = np.where(felt, (G * known.scales) @ across / known.scales, 0.0)
    root, ties = separated(G)
    # This much error makes the rank leave out the same ties.
    unit, error = ratio(G, norm(G)), RESOLUTION / (CLEAR * len(G))
    certificate = recover(LinearSystem(unit, unit.sum(axis=1), G_error=error)).certificate
    return jax.device_get(certificate), ties.errors(gradients, root)


def _inverse_root(matrix: NumArray, ridge: float = RESOLUTION**2) -> NumArray:
    """F such that F Fᵀ is the inverse. It is large, but finite, where the matrix is singular."""
    xp, unit = namespace(matrix), np.eye(matrix.shape[-1])
    sizes = xp.sqrt(abs(xp.linalg.diagonal(matrix)) + np.finfo(float).tiny ** 0.5)[..., None]
    try:
        lower = xp.linalg.cholesky(matrix / sizes / sizes.mT + ridge * unit)
    except np.linalg.LinAlgError:
        # Rounding has outweighed the ridge. JAX gives NaN there, which marks the run as failed.
        return _inverse_root(matrix, 100 * ridge) if ridge < 1 else np.nan * matrix
    inverse = np.linalg.inv(lower) if xp is np else solve_triangular(lower, unit, lower=True)
    return inverse.mT / sizes
