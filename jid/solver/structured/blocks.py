"""The solver for a block-diagonal G: `recover` on each block, and one certificate for all."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool

from jid.runtime.arrays import norm, ratio
from jid.solver.certificate import Certificate, Status
from jid.solver.margins import ALIKE
from jid.solver.recover import Recovery, recover, recovery_of
from jid.solver.system import LinearSystem

_BATCH_ENTRIES = 1 << 16


def solve_blocks(
    block: Callable[[Array], tuple[LinearSystem, Array]], used: Bool[np.ndarray, "blocks width"]
) -> Recovery:
    """The `used` coefficients of each `block(index)` in turn, and the worst of their statuses.

    A block is a system and the noise in its b. Each other coefficient must have an equation to
    itself, which sets it to zero.
    """

    def solve(index: Array) -> tuple[Recovery, Array]:
        system, noise = block(index)
        # Of a million blocks, one would be a misfit by chance if the noise were taken at its word.
        return recover(system.with_target_noise(ALIKE * noise)), norm(system.b)

    batch = min(max(_BATCH_ENTRIES // jax.eval_shape(block, 0)[0].G.size, 1), len(used))
    # Whole batches, or the remainder would compile apart.
    indices = np.resize(np.arange(len(used)), -(-len(used) // batch) * batch)
    found = jax.lax.map(solve, indices, batch_size=batch)
    each, sizes = jax.tree.map(lambda leaf: leaf[: len(used)], found)
    parts, status = each.certificate, each.certificate.status.max()

    # An unused coefficient adds a singular value of one.
    order = jnp.argsort(-jnp.abs(parts.singular_values - 1), axis=1)
    real = np.sort(used, axis=1)[:, ::-1]

    def merged(values: Array) -> Array:
        return -jnp.sort(-jnp.take_along_axis(values, order, axis=1)[real])

    sizes = jax.lax.stop_gradient(sizes)
    certificate = Certificate(
        status=status,
        rank=jnp.where(status == Status.INVALID, 0, parts.rank.sum() - np.sum(~used)),
        error_bounds=parts.error_bounds[used],
        residual=ratio(norm(parts.residual * sizes), norm(sizes)),
        singular_values=merged(parts.singular_values),
        clearance=merged(parts.clearance),
    )
    return recovery_of(each.coefficients[used], status != Status.INVALID, certificate)
