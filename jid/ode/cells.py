"""The integrals of a weak form along a trajectory that takes its own steps.

The tests are far slower than most trajectories. So the span is cut into cells in which they are
polynomials to rounding. A node adds only to its cell's moments, and the tests are evaluated at a
few points of each cell.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike
from jaxtyping import Float
from numpy.polynomial import chebyshev

from jid.integrate.blocks import Integrator
from jid.integrate.lobatto import LobattoBlock, chebyshev_basis
from jid.ode.statistics import Statistics
from jid.ode.weak_form import WeakForm
from jid.samples.sines import Sines

# The phase that the fastest test may turn through in one block, and in one cell.
BLOCK_PHASE, _CELL_PHASE = 3.0, 12.0
# Past this many terms, the Chebyshev series of such a test is rounding.
_POINTS = chebyshev.chebpts1(28)
# From the moments of a function to weights at those points that have the same moments.
_WEIGHTS = np.linalg.inv(chebyshev.chebvander(_POINTS, len(_POINTS) - 1)).T


class _Cell(NamedTuple):
    moments: Float[Array, "points integrands"]
    statistics: Statistics


def integrate(
    integrator: Integrator, form: WeakForm, tests: Sines, wanted: Array
) -> tuple[list[Array], Statistics, Array]:
    """Each group's sums, the statistics, and whether it failed. All are blank unless `wanted`."""
    flow, span = integrator.flow, integrator.span
    fastest = stop_gradient(tests.rates.max())
    count = jnp.ceil(fastest * stop_gradient(tests.length) / _CELL_PHASE).astype(int)
    width = tests.length / count
    integrands = list(dict.fromkeys(piece.integrand for group in form.groups for piece in group))

    def end_of(cell: ArrayLike) -> Array:
        return jnp.where(cell + 1 < count, span[0] + (cell + 1) * width, span[1])

    def take(gathered: _Cell, cell: Array, block: LobattoBlock, accepted: Array) -> _Cell:
        block = block.or_start(accepted)
        values = jax.vmap(lambda t, y: flow.values(integrands, t, y))(
            block.clear_times, block.states
        )
        places = jnp.where(accepted, 2 * ((block.times - span[0]) / width - cell) - 1, 0.0)
        basis = chebyshev_basis(places, len(_POINTS), block.weights)
        moments = gathered.moments + basis.T @ jnp.stack(values, axis=1)
        block = stop_gradient(block)
        statistics = gathered.statistics.add(block.weights, block.states, block.rates)
        for node in (0, len(places) // 2):
            one = slice(node, node + 1)
            wanted = form.snapshot_times(stop_gradient(span))
            statistics = statistics.with_snapshots(wanted, block.times[one], block.states[one])
        return _Cell(moments, statistics)

    def close(gathered: _Cell, cell: Array) -> tuple[_Cell, list[Array]]:
        tested, weights = (
            tests.tested((cell + (_POINTS + 1) / 2) * width),
            _WEIGHTS @ gathered.moments,
        )
        columns = [
            weights[:, np.array([integrands.index(piece.integrand) for piece in group])]
            for group in form.groups
        ]
        sums = form.added(form.blank_sums(tests.count), tested, columns)
        return gathered._replace(moments=blank.moments), sums

    blank = _Cell(jnp.zeros((len(_POINTS), len(integrands))), form.initial_statistics(flow.start))
    last, gathered, sums = integrator.in_stretches(
        count * wanted, end_of, BLOCK_PHASE / fastest, blank, take, close
    )
    return [total[0] for total in sums], stop_gradient(gathered.statistics), last.failed
