"""`Sampling`: the sines that test even samples of a trajectory, as operators on those samples."""

import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jid.runtime.arrays import changed
from jid.runtime.sparse import Mirrored, Operator
from jid.samples.families import SineTests
from jid.samples.line import line_of
from jid.samples.plan import Scale
from jid.samples.quadrature import QUADRATURES

# Noise is drawn at this many places for each sine, which is twice what tells the sines apart.
_PLACES_PER_ROW = 2
# The places are dealt out to this many sets, and a draw has noise on one set alone. Nothing that
# the sines can see is much narrower than one round, so the draws are nearly as good as full ones.
_SETS = 4


class Sampling(eqx.Module):
    """Its operators are those of a span of length one, by the order of the derivative.

    A study makes them once, as `tables`. Without those they are made where they are used, so that
    a batch of systems does not carry a copy for each.
    """

    samples: int = eqx.field(static=True)
    rows: int = eqx.field(static=True)
    order: int = eqx.field(static=True)
    sweep: Any = None
    tables: tuple[dict[int, Operator], dict[int, Operator]] | None = None

    @property
    def places(self) -> np.ndarray:
        """Sets of samples that stand for all when noise is drawn. Each is its own mirror image."""
        count = 2 * _SETS * -(-_PLACES_PER_ROW * self.rows // (2 * _SETS))
        if self.sweep is not None or self.samples < 2 * count:
            return np.arange(self.samples)[None]
        half = ((np.arange(count // 2) + 0.5) * self.samples / count).astype(int)
        half = half.reshape(-1, _SETS).T
        return np.hstack([half, self.samples - 1 - half[:, ::-1]])

    def operators(self, xp: Any = jnp) -> tuple[dict[int, Operator], dict[int, Operator]]:
        """On all samples; and on each set of `places`, where one stands for those around it."""
        if self.tables is not None:
            return self.tables
        line = line_of(xp.linspace(0.0, 1.0, self.samples))
        sweep = np.zeros(()) if self.sweep is None else self.sweep
        scale, orders = Scale(1.0, None, sweep, self.rows, self.samples), range(self.order + 1)
        tests = SineTests(line, scale, self.order, self.rows, plain=True)
        whole, places = tests.matrices(QUADRATURES["high-order"], orders), self.places
        if len(places) == 1:
            return whole, {}
        weight = 1 / places.size * self.samples / (self.samples - 1)
        few = tests.sines.tested(line.times[places.ravel()])
        return whole, {k: weight * few[k].reshape(-1, *places.shape).swapaxes(0, 1) for k in orders}


@functools.lru_cache(8)
def tabulated(samples: int, rows: int, order: int, sweep: float) -> Sampling:
    """With tables, unless they would be too large to keep."""
    sampling = Sampling(samples, rows, order, np.asarray(sweep) if sweep else None)
    whole, few = sampling.operators(np)
    if not isinstance(whole[0], np.ndarray):
        return sampling
    whole, few = ({k: Mirrored.of(matrices[k], k) for k in matrices} for matrices in (whole, few))
    return changed(sampling, tables=(whole, few))
