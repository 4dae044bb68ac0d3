"""`recover_matrix`: from products to coefficients, by the fastest way that the family allows."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.matrices.family import (
    MatrixFamily,
    probed_system,
    product_system,
    require_room,
    require_storable,
)
from jid.matrices.patterns import Band, Circulant
from jid.matrices.probes import Pair, Probes, product_noise, read_probes
from jid.runtime.compiling import fast_compile_jit
from jid.solver.noise import Written
from jid.solver.recover import Recovery, recover
from jid.solver.structured.blocks import solve_blocks
from jid.solver.structured.convolution import deconvolve
from jid.solver.structured.two_sided import Side, solve_two_sided
from jid.solver.system import LinearSystem

_WIDEST_BAND = 501


def recover_matrix(
    family: MatrixFamily,
    right: Pair | None = None,
    left: Pair | None = None,
    *,
    noise: Written | None = None,
) -> Recovery:
    """Find a matrix of a known family from its products with some probe vectors.

    This is `recover(family.assemble(right, left, noise=noise))`, without G where structure allows.

    Args:
        family: From `jid.families`.
        right: `(X, A @ X)`, with one probe in each column of X, or `(X, function of x)`.
        left: `(Y, A.T @ Y)`, or `(Y, function of y)`. Give either side, or both.
        noise: The standard deviation in each entry of the products, or a share such as "2%". A
            share needs G, since it differs from row to row.

    Returns:
        A `Recovery`. `family.matrix(recovery.coefficients)` is the matrix.

    Example:
        >>> family, X = jid.families.circulant(3), np.array([[1.0], [2.0], [4.0]])
        >>> recovery = jid.recover_matrix(family, right=(X, family.matrix([5, 6, 7]) @ X))
        >>> np.round(recovery.coefficients, 9).tolist(), bool(recovery.certificate.certified)
        ([5.0, 6.0, 7.0], True)
    """
    if not isinstance(family, MatrixFamily):
        raise TypeError("family must come from jid.families, such as jid.families.hankel(n).")
    stated = product_noise(0.0 if noise is None else noise)
    if stated.proportional:
        return recover(family.assemble(right, left, noise=stated))
    level = stated.deviation(np.zeros(()))

    def sides() -> list[Probes]:
        found = read_probes(family.shape, right, left)
        return [side.levelled() for side in found] if noise is None else found

    if isinstance(family, Circulant):
        return _by_fft(sides(), level)
    if isinstance(family, Band) and family.full:
        require_room(max(family.shape), max(family.shape))
        return _by_svd(family, sides(), level)
    if isinstance(family, Band) and _is_narrow(family) and (right is None or left is None):
        require_room(max(family.shape), family.highest - family.lowest + 1)
        return _by_rows(family, sides()[0], level)
    require_storable(family)
    system = probed_system(family, sides())
    return recover(system if noise is None else system.with_target_noise(level))


def _is_narrow(family: Band) -> bool:
    return not family.mirror and family.highest - family.lowest < _WIDEST_BAND


def _by_fft(sides: list[Probes], noise: Array) -> Recovery:
    def as_right(rows: Array, left: bool) -> Array:
        """Transposing a circulant matrix negates the indices of what goes in and what comes out."""
        return jnp.roll(rows[:, ::-1], 1, axis=1) if left else rows

    kernels = jnp.concatenate([as_right(side.vectors, side.left) for side in sides])
    targets = jnp.concatenate([as_right(side.products, side.left) for side in sides])
    return deconvolve(kernels, targets, max(side.rounding for side in sides), noise)


def _by_svd(family: Band, sides: list[Probes], noise: Array) -> Recovery:
    rows, columns = (jnp.zeros((0, length)) for length in family.shape)
    pairs: dict[bool, Side] = {False: (columns, rows), True: (rows, columns)}
    pairs |= {side.left: (side.vectors, side.products) for side in sides}
    rounding = max(side.rounding for side in sides)
    return solve_two_sided(pairs[False], pairs[True], family.mirror, rounding, noise)


@fast_compile_jit
def _by_rows(family: Band, side: Probes, noise: Array) -> Recovery:
    """Right probes tell of each row apart from the others, and left probes of each column."""
    columns, used = (family.transposed() if side.left else family).windows()
    errors = side.errors

    def row(index: Array) -> tuple[LinearSystem, Array]:
        present = jnp.asarray(used)[index]
        window = side.vectors[:, jnp.asarray(columns)[index]]
        G = jnp.concatenate([window * present, jnp.diag(1.0 - present)])
        b, error = (
            jnp.pad(array[:, index], (0, len(present))) for array in (side.products, errors)
        )
        level = jnp.where(np.arange(len(b)) < len(window), noise, 0.0)
        return product_system(G, b, side.rounding, error), level

    found = solve_blocks(row, used)
    if not side.left:
        return found
    order = np.argsort(columns[used], kind="stable")
    return eqx.tree_at(
        lambda r: (r.coefficients, r.certificate.error_bounds), found, replace_fn=lambda v: v[order]
    )
