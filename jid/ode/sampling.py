"""`Sampling`: the sines that test even samples of a trajectory, as operators on those samples."""

import functools
from types import ModuleType

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jid.runtime.arrays import NumArray, changed
from jid.runtime.backend import if_any
from jid.runtime.sparse import Mirrored, Operator
from jid.samples.draws import fewest_dealt
from jid.samples.families import SineTests
from jid.samples.line import line_of
from jid.samples.plan import Scale
from jid.samples.quadrature import QUADRATURES
from jid.solver.margins import DRAWS

# Noise is drawn at this many places for each sine, which is twice what tells the sines apart.
_PLACES_PER_ROW = 2

Tables = tuple[dict[int, Operator], dict[int, Operator]]


class Sampling(eqx.Module):
    """Its operators are those of a span of length one, by the order of the derivative.

    A study makes them once, as `tables`. Any other `Sampling` has none, so that a batch of systems
    does not carry a copy for each.
    """

    samples: int = eqx.field(static=True)
    rows: int = eqx.field(static=True)
    order: int = eqx.field(static=True)
    sweep: NumArray | None = None
    tables: Tables | None = None

    @property
    def places(self) -> np.ndarray:
        """The samples that stand for all when noise is drawn. They are their own mirror image."""
        count = max(_PLACES_PER_ROW * self.rows, fewest_dealt(DRAWS))
        if self.sweep is not None or self.samples < 2 * count:
            return np.arange(self.samples)
        half = ((np.arange(count // 2) + 0.5) * self.samples / count).astype(int)
        return np.r_[half, self.samples - 1 - half[::-1]]

    def operators(self) -> Tables:
        """On all samples; and on the `places`, where one stands for those around it."""
        if self.tables is not None:
            return self.tables
        # Making them takes far longer than using them, so a program holds them as constants.
        if (unswept := _unswept(self.samples, self.rows, self.order)) is None:
            return self.made(jnp)
        if self.sweep is None:
            return unswept
        return if_any(self.sweep != 0, lambda: self.made(jnp)[0], lambda: unswept[0]), {}

    def made(self, xp: ModuleType) -> Tables:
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


@functools.lru_cache(4)
def _unswept(samples: int, rows: int, order: int) -> Tables | None:
    """Not folded as a study's are, since XLA is slow to reverse that."""
    tables = Sampling(samples, rows, order).made(np)
    return tables if isinstance(tables[0][0], np.ndarray) else None


@functools.lru_cache(8)
def tabulated(samples: int, rows: int, order: int, sweep: float) -> Sampling:
    """With tables, unless they would be too large to keep."""
    sampling = Sampling(samples, rows, order, np.asarray(sweep) if sweep else None)
    whole, few = sampling.made(np)
    if not isinstance(whole[0], np.ndarray):
        return sampling
    whole, few = ({k: Mirrored.of(matrices[k], k) for k in matrices} for matrices in (whole, few))
    return changed(sampling, tables=(whole, few))
