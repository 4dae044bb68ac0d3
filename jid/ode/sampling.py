"""`Sampling`: the sines that test even samples of a trajectory, as operators on those samples."""

import functools
from types import ModuleType

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jid.runtime.arrays import NumArray, changed
from jid.runtime.sparse import Mirrored, Operator
from jid.samples.draws import fewest_dealt
from jid.samples.families import SineTests
from jid.samples.line import line_of
from jid.samples.plan import Scale
from jid.samples.quadrature import QUADRATURES
from jid.solver.margins import DRAWS

# Noise is drawn at this many places for each sine, which is twice what tells the sines apart.
_PLACES_PER_ROW = 2


class Sampling(eqx.Module):
    """Its operators are those of a span of length one, by the order of the derivative.

    A study makes them once, as `tables`. Without those they are made where they are used, so that
    a batch of systems does not carry a copy for each.
    """

    samples: int = eqx.field(static=True)
    rows: int = eqx.field(static=True)
    order: int = eqx.field(static=True)
    sweep: NumArray | None = None
    tables: tuple[dict[int, Operator], dict[int, Operator]] | None = None

    @property
    def places(self) -> np.ndarray:
        """The samples that stand for all when noise is drawn. They are their own mirror image."""
        count = max(_PLACES_PER_ROW * self.rows, fewest_dealt(DRAWS))
        if self.sweep is not None or self.samples < 2 * count:
            return np.arange(self.samples)
        half = ((np.arange(count // 2) + 0.5) * self.samples / count).astype(int)
        return np.r_[half, self.samples - 1 - half[::-1]]

    def operators(self, xp: ModuleType = jnp) -> tuple[dict[int, Operator], dict[int, Operator]]:
        """On all samples; and on the `places`, where one stands for those around it."""
        if self.tables is not None:
            return self.tables
        line = line_of(xp.linspace(0.0, 1.0, self.samples))
        sweep = np.zeros(()) if self.sweep is None else self.sweep
        scale, orders = Scale(1.0, None, sweep, self.rows, self.samples), range(self.order + 1)
        tests = SineTests(line, scale, self.order, self.rows, plain=True)
        whole, places = tests.matrices(QUADRATURES["high-order"], orders), self.places
        if len(places) == self.samples:
            return whole, {}
        weight = 1 / places.size * self.samples / (self.samples - 1)
        few = tests.sines.tested(line.times[places])
        return whole, {k: weight * few[k] for k in orders}


@functools.lru_cache(8)
def tabulated(samples: int, rows: int, order: int, sweep: float) -> Sampling:
    """With tables, unless they would be too large to keep."""
    sampling = Sampling(samples, rows, order, np.asarray(sweep) if sweep else None)
    whole, few = sampling.operators(np)
    if not isinstance(whole[0], np.ndarray):
        return sampling
    whole, few = ({k: Mirrored.of(matrices[k], k) for k in matrices} for matrices in (whole, few))
    return changed(sampling, tables=(whole, few))
