"""The certificate of a least-squares fit whose singular vectors, or modes, are known."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jid.runtime.arrays import norm, ratio
from jid.solver.bounds import STANDARD_ERRORS, budget, feedback
from jid.solver.certificate import Certificate, Status
from jid.solver.rank import CLEAR
from jid.solver.recover import Recovery


class ModalFit(NamedTuple):
    """A fit to a b of unit length.

    Attributes:
        solution: c, without the modes that are short of the rank.
        clearance: Each mode's singular value, in units of G's error.
        gains: The length of each row of G⁺.
        leaks: What the modes left out may add to each coefficient; infinite if they take part.
        residual, known: The length of G c − b, and a bound on what rounding puts there.
    """

    solution: Float[Array, " terms"]
    clearance: Float[Array, " terms"]
    gains: Any
    leaks: Any
    residual: Float[Array, ""]
    known: Float[Array, ""]


def size_of(*arrays: Array) -> Float[Array, ""]:
    """The length of all entries together, or one if they are zero."""
    size = norm(jnp.stack([norm(jax.lax.stop_gradient(array).ravel()) for array in arrays]))
    return jnp.where(size > 0, size, 1.0)


def certified(
    fit: ModalFit, rows: int, noise: Array, unit: Array, valid: Bool[Array, ""]
) -> Recovery:
    """Judge a fit to `rows` equations, each with `noise`, and multiply it by `unit`."""
    kept, terms = fit.clearance > CLEAR, len(fit.solution)
    size, explainable = budget(
        fit.residual, fit.known, noise * np.sqrt(rows), rows - kept.sum(), jnp.zeros(())
    )
    weakest = jnp.min(fit.clearance, where=kept, initial=jnp.inf)
    size += jnp.minimum(fit.residual, noise * np.sqrt(rows))
    bounds = fit.gains * (size + STANDARD_ERRORS * noise) * feedback(weakest) + fit.leaks
    valid &= jnp.isfinite(fit.solution * unit).all()
    misfit = fit.residual > explainable
    ordered = -jnp.sort(-fit.clearance)
    certificate = Certificate(
        status=jnp.select(
            [~valid, misfit, ~kept.all()],
            [Status.INVALID, Status.MISFIT, Status.NOT_IDENTIFIABLE],
            Status.CERTIFIED,
        ),
        rank=kept.sum(),
        error_bounds=jnp.where(valid & ~misfit, jnp.broadcast_to(bounds * unit, terms), jnp.inf),
        residual=jnp.where(valid, fit.residual, jnp.nan),
        singular_values=ratio(ordered, norm(ordered) / np.sqrt(terms)),
        clearance=ordered,
    )
    coefficients = jnp.where(valid, fit.solution * unit, jnp.nan)
    return Recovery(coefficients, jax.lax.stop_gradient(certificate))
