"""`recover_matrix`: from products to coefficients, by the fastest way that the family allows."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jid.frontends.matrices.family import MatrixFamily
from jid.frontends.matrices.patterns import Circulant
from jid.frontends.matrices.probes import read_probes, stated_level
from jid.solver.convolution import deconvolve
from jid.solver.recover import Recovery, recover


def recover_matrix(
    family: MatrixFamily, right: Any = None, left: Any = None, *, noise: Any = None
) -> Recovery:
    """`recover(family.assemble(right, left, noise=noise))`; by FFT for a circulant family."""
    if not isinstance(family, MatrixFamily):
        raise TypeError("family must come from jid.families, such as jid.families.hankel(n).")
    if not isinstance(family, Circulant):
        return recover(family.assemble(right, left, noise=noise))
    sides = read_probes(family.shape, right, left)
    kernels = jnp.concatenate([_as_right(side.vectors, side.left) for side in sides])
    targets = jnp.concatenate([_as_right(side.products, side.left) for side in sides])
    level = stated_level(0.0 if noise is None else noise)
    return deconvolve(kernels, targets, max(side.rounding for side in sides), level)


def _as_right(rows: Array, left: bool) -> Array:
    """Transposing a circulant matrix negates the indices of what goes in and what comes out."""
    return jnp.roll(rows[:, ::-1], 1, axis=1) if left else rows
