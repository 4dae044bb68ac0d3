"""The certificate of a least-squares fit whose singular vectors, or modes, are known."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jid.runtime.arrays import norm, ratio
from jid.solver.bounds import Residual, Terms
from jid.solver.certificate import Certificate, status_of
from jid.solver.rank import CLEAR
from jid.solver.recover import Recovery, recovery_of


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
    gains: Float[Array, "#terms"]
    leaks: Float[Array, "#terms"]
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
    kept, terms, white = fit.clearance > CLEAR, len(fit.solution), noise * np.sqrt(rows)
    residual = Residual(fit.residual, jnp.maximum(rows - kept.sum(), 1.0), white, white, fit.known)
    weakest = jnp.min(fit.clearance, where=kept, initial=jnp.inf)
    bounds = Terms.of(residual, fit.gains, (fit.gains * noise) ** 2).bound(weakest) + fit.leaks
    ordered = -jnp.sort(-fit.clearance)
    valid &= jnp.isfinite(fit.solution * unit).all()
    certificate = Certificate(
        status=status_of(valid, fit.residual > residual.explained, ~kept.all()),
        rank=kept.sum(),
        error_bounds=jnp.broadcast_to(bounds * unit, terms),
        residual=fit.residual,
        singular_values=ratio(ordered, norm(ordered) / np.sqrt(terms)),
        clearance=ordered,
    )
    return recovery_of(fit.solution * unit, valid, jax.lax.stop_gradient(certificate))
