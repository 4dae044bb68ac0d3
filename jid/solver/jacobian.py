"""How the dictionary answers to a smooth relative error in the data."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.formula.formula import Formula
from jid.runtime.arrays import NumArray, namespace


def slopes(
    integrands: Callable[[Array, Array], Array],
    places: Float[Array, "points *axes"],
    points: Float[Array, "points variables"],
    scales: Float[Array, " variables"],
) -> Float[Array, "points variables pieces"]:
    """The change in each integrand at each point when one variable moves by its scale."""
    jacobians = jax.vmap(jax.jacfwd(integrands, argnums=1))(places, points)
    return jnp.nan_to_num(jacobians.mT * scales[:, None], nan=0.0, posinf=0.0, neginf=0.0)


def term_jacobian(
    formula: Formula,
    changes: Float[NumArray, "points variables pieces"],
    rates: Float[NumArray, " axes"],
    volume: Float[NumArray, ""],
) -> Float[NumArray, "probes terms"]:
    """`Uncertainty.jacobian` from `slopes`, for an error that varies at the signal's `rates`.

    By Parseval, a function of RMS size s inside the band of the sines has tested values of norm
    s·volume/√2. Rows stay apart, because errors in one variable need not cancel those in another,
    nor those in its own derivative.
    """
    orders = np.array([piece.orders for piece in formula.pieces])
    scaled = changes * (rates**orders).prod(axis=1) * volume / np.sqrt(2 * len(changes))
    terms, scaled = len(formula.terms), scaled.reshape(-1, len(orders))
    blocks = [
        formula.mix(scaled * (orders == order).all(axis=1))[:, :terms]
        for order in np.unique(orders[formula.mixing[:, :terms].any(axis=1)], axis=0)
    ]
    return namespace(scaled).concatenate([np.zeros((1, terms)), *blocks])
