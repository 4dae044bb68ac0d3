"""Test functions along one axis, as matrices: from samples to ∫ field · (−∂)ᵒʳᵈᵉʳ φ for each φ.

Each family has `matrices` for a quadrature, and says of its rows what the error model needs:

- `weights`, before any data are seen; zero for a row that only fills the shape;
- `rounding` by order, for a field of size one;
- `top_rate`, the fastest that any of them varies;
- `volume(weights)`: √2 times the norm of the tested values of a signal of size one.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np

from jid.runtime.arrays import EPS, NumArray, hashed, namespace, norm, signs
from jid.runtime.backend import mapped, stop_gradient, surely, totals
from jid.runtime.sparse import Operator, dense, sparse
from jid.samples.line import Line, even_line
from jid.samples.plan import Scale
from jid.samples.quadrature import WIDEST, Quadrature, gauss
from jid.samples.sines import Sines
from jid.samples.splines import Splines
from jid.samples.tables import Tabulated, unless
from jid.solver.margins import ROUNDINGS

_DENSE_ENTRIES, _CHUNK_ENTRIES = 1 << 23, 1 << 17
# Below this many samples per wavenumber, the sines themselves would limit a nodal rule's accuracy.
_COARSE, _MOST_COARSE = 40, 4_096
_MOST_DENSE_SAMPLES = 2_048


def degree_for(order: int) -> int:
    return max(order, 1) + 2


def _blocks(values: NumArray, basis: NumArray) -> NumArray:
    """In each step, each test function against each sample's share of the interpolant."""
    return namespace(basis).einsum("rgn,gwn->rwn", values, basis)


class SineTests:
    """One set over all stretches, laid end to end. A `plain` line has only one."""

    def __init__(self, line: Line, scale: Scale, order: int, terms: int, plain: bool) -> None:
        xp, self.line, self.plain = namespace(line.times), line, plain
        self._steps = line.steps * line.unit
        self._spans = (line.last - line.first).clip(min=1) * line.unit
        self._before = 0.0 if plain else (xp.cumsum(self._steps) - self._steps)[line.first]
        self._length = length = self._spans[0] if plain else self._steps.sum()
        assert scale.sweep is not None
        self.sines = Sines(length, scale.sweep, scale.rows, order)
        fixed = stop_gradient(self.sines)
        self.weights = fixed.weights(line.usable.sum() / (np.pi * scale.lag), terms)
        self.rounding = [fixed.rounding * fixed.rates**k * fixed.length for k in range(order + 1)]
        self.top_rate = fixed.rates.max()
        self._values: dict[bool, list[NumArray]] = {}

    def volume(self, weights: NumArray) -> NumArray:
        return stop_gradient(self._length)

    def matrices(self, rule: Quadrature, orders: Collection[int]) -> dict[int, Operator]:
        line, count, xp = self.line, self.sines.count, namespace(self.line.times)
        short = line.size < min(_COARSE * count, _MOST_COARSE + 1)
        coarse = not rule.paired and (short or (not self.plain and line.size <= _MOST_COARSE))
        places, weights = gauss(WIDEST // 2 + 1 if coarse else WIDEST // 2)
        samples, basis = line.integrals(rule, places, weights)
        # Coarse samples meet the exact sines through their interpolant, as in Filon's rule.
        positions = (
            line.position * line.unit + (places if coarse else np.zeros((1, 1))) * self._steps
        )
        nodes = xp.stack(xp.broadcast_arrays(positions, self._before, self._spans)).reshape(3, -1)
        if coarse not in self._values and (coarse or count * line.size <= _DENSE_ENTRIES):
            self._values[coarse] = self.at(nodes)
        if coarse:
            rows = np.arange(count)[:, None]
            values = {k: self._values[coarse][k].reshape(count, len(places), -1) for k in orders}
            shape = count, line.size
            return {
                k: dense(_blocks(tests, basis), rows, samples, shape) for k, tests in values.items()
            }
        nodal = totals(basis.sum(axis=0), samples, line.size)
        if coarse in self._values:
            return {k: self._values[coarse][k] * nodal for k in orders}
        return {k: _SinesInChunks(self, k, xp.vstack([nodes, nodal])) for k in orders}

    def at(self, nodes: NumArray) -> list[NumArray]:
        within, before, spans = nodes
        return self.sines.tested(before + within, None if self.plain else (within, spans))


@dataclass
class _SinesInChunks:
    """A matrix that is too large to keep. The last row of `nodes` holds the weights."""

    tests: SineTests
    order: int
    nodes: NumArray

    def __matmul__(self, values: NumArray) -> NumArray:
        xp, size = namespace(values), max(_CHUNK_ENTRIES // self.tests.sines.count, 64)
        padding = (0, -len(values) % size), (0, 0)
        nodes = xp.pad(self.nodes[:3].T, padding, "edge")
        both = xp.hstack([nodes, xp.pad(self.nodes[3:].T * values, padding)])
        return mapped(
            lambda chunk: self.tests.at(chunk[:, :3].T)[self.order] @ chunk[:, 3:],
            both.reshape(-1, size, both.shape[1]),
        ).sum(axis=0)


class SplineTests:
    """Averages under B-splines. With too few rows, those far apart are added with random signs."""

    def __init__(self, line: Line, scale: Scale, order: int, of_field: bool) -> None:
        xp, self.line, self.order = namespace(line.times), line, order
        self.rows = math.ceil(scale.rows * line.size / scale.samples)
        assert scale.stride is not None
        splines = Splines(line, scale.stride, degree_for(order), order)
        self._gauss = gauss((WIDEST + splines.degree + 1) // 2)
        self._members, folds = splines.members % self.rows, splines.count / self.rows
        self._flips = xp.where(folds > 1, signs(hashed(splines.members)) / xp.sqrt(folds), 1.0)
        self._folds = folds
        self._chosen, self._kinds = splines.kinds()
        found = splines.at(self._gauss[0], range(order + 1), averaging=True, chosen=self._chosen)
        self._values = [(-1) ** k * values for k, values in found.items()]
        self._dense, self._mix = of_field and line.size <= _MOST_DENSE_SAMPLES, None

        line, values, flips = stop_gradient((line, self._values, abs(self._flips)))
        weights = ROUNDINGS * EPS * self._gauss[1] * (line.steps * line.unit)[self._chosen]
        sizes = (flips * (abs(each) * weights).sum(axis=1)[:, self._kinds] for each in values)
        self.rounding = [totals(each, self._members, self.rows) for each in sizes]
        self.weights = 1.0 * (xp.arange(self.rows) < splines.count)
        self.top_rate = np.pi / (scale.stride * line.mean_step)

    def volume(self, weights: NumArray) -> NumArray:
        return norm(weights)

    def matrices(self, rule: Quadrature, orders: Collection[int]) -> dict[int, Operator]:
        line, chosen, kinds = self.line, self._chosen, self._kinds
        samples, basis = line.integrals(rule, *self._gauss, chosen)
        samples = (samples - line.entries[chosen])[:, kinds] + line.entries
        make, shape, found = dense if self._dense else sparse, (self.rows, self.line.size), {}
        for order in orders:
            blocks = _blocks(self._values[order], basis)[..., kinds]
            blocks = blocks if surely(self._folds <= 1) else blocks * self._flips[:, None]
            matrix = make(blocks, self._members, samples, shape)
            found[order] = matrix if self._mix is None else self._mix @ matrix
        return found

    def supports(self) -> Operator:
        """Positive wherever a row reads a sample."""
        samples, _ = self.line.stencils(Quadrature(WIDEST, 0), lambda nodes, _: nodes)
        used = 1.0 * (self._values[0][:, :1, self._kinds] != 0) + 0 * samples
        return sparse(used, self._members, samples, (self.rows, self.line.size))

    def whiten(self, rule: Quadrature, rate: NumArray, wanted: NumArray | np.bool_ | bool) -> None:
        """Combine a field's tests so that the noise in (rateᵐ + ∂ᵐ) u is about white under them.

        Otherwise least squares leans on the ends of an axis, where the tests are steep. For higher
        orders that would let in more noise than the splines' own decay does.
        """
        if self.order > 2 or not self._dense:
            return
        xp, pairs = namespace(self.weights), self.matrices(rule, {0, self.order}).items()
        gram = stop_gradient(sum(matrix @ matrix.T / rate ** (2 * k) for k, matrix in pairs))
        gram = xp.nan_to_num(gram + xp.diag(xp.diag(gram).max() * (1 - self.weights)))
        variances, directions = xp.linalg.eigh(gram)
        mix = directions * xp.sqrt(variances[0] / variances) @ directions.T
        self._mix = xp.where(wanted, mix, xp.eye(self.rows))
        self.rounding = [abs(self._mix) @ sizes for sizes in self.rounding]


class PointTests:
    """The samples themselves, for a law in discrete time.

    An average over several would mix each step's disturbance with the states that it moves.
    """

    def __init__(self, line: Line) -> None:
        self.line, self.weights = line, 1.0 * line.usable
        self.rounding = [ROUNDINGS * EPS * self.weights]
        self.top_rate = np.pi / line.mean_step

    def volume(self, weights: NumArray) -> NumArray:
        return norm(weights)

    def matrices(self, rule: Quadrature, orders: Collection[int]) -> dict[int, Operator]:
        return {0: self.line.operator(self.line.entries[None], self.weights[None])}


class TabulatedTests:
    """Sines or splines on a line that has tables, under some `rules` and up to some `order`.

    `family` makes them on a line. Their integrals scale as this `power` of its step.
    """

    def __init__(
        self,
        line: Line,
        family: Callable[[Line], SineTests | SplineTests],
        rules: Sequence[Quadrature],
        order: int,
        power: int,
    ) -> None:
        def parts(
            tests: SineTests | SplineTests,
        ) -> tuple[list[NumArray], list[dict[int, Operator]]]:
            return list(tests.rounding), [tests.matrices(rule, range(order + 1)) for rule in rules]

        assert line.tabular is not None
        self._known, even, step = family(even_line(line.size)), line.tabular, line.unit[0]
        (rounding, tables), general = parts(self._known), unless(even, lambda: parts(family(line)))
        factors = [step ** (power - k) for k in range(order + 1)]
        self.weights, self._scale = self._known.weights, stop_gradient(factors[0])
        self.top_rate = self._known.top_rate / stop_gradient(step)
        self.rounding = [stop_gradient(f * size) for f, size in zip(factors, rounding, strict=True)]
        if general:
            pairs = zip(self.rounding, general[0], strict=True)
            self.rounding = [jnp.where(even, *pair) for pair in pairs]

        def made(place: int, k: int) -> Operator:
            return general and general[1][place][k]

        self._matrices = {
            rule: {
                k: Tabulated(even, table, factors[k], partial(made, place, k))
                for k, table in tables[place].items()
            }
            for place, rule in enumerate(rules)
        }

    def volume(self, weights: NumArray) -> NumArray:
        return self._scale * self._known.volume(weights)

    def matrices(self, rule: Quadrature, orders: Collection[int]) -> dict[int, Operator]:
        return {order: self._matrices[rule][order] for order in orders}


Tests = SineTests | SplineTests | PointTests | TabulatedTests
