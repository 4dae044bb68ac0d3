"""`Rule`: one discrete weak form, from the channels' values to tested integrands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import csr_array, diags_array

from jid.formula.expression import Derivative, Expression, Functions, Name, Piece, evaluate, nodes
from jid.samples.compact.scales import Scale
from jid.samples.line import Line, along
from jid.samples.smoothing import differentiator, smoothing_stride
from jid.samples.splines import Splines

Matrix: TypeAlias = np.ndarray | csr_array
Fields = Callable[[Expression], np.ndarray]

_DENSE_ENTRIES = 1 << 19
_FROM_MEANS = np.array([-1, 7, 7, -1]) / 12, np.array([1, -8, 37, 37, -8, 1]) / 60


def test_matrices(
    splines: Splines, scale: Scale, orders: set[int], width: int, spare: int
) -> dict[int, Matrix]:
    """For each order, the averages of that derivative of a field under each test function.

    Past `scale.rows`, splines far apart are added up with random signs, which keeps their band.
    """
    moments, count = splines.moments(width, spare), splines.count
    areas = splines.from_moments(0) @ (moments @ np.ones(len(splines.line)))
    combination: Any = diags_array(1 / areas)
    if count > scale.rows:
        signs = np.random.default_rng(0).choice([-1.0, 1.0], count) / np.sqrt(count / scale.rows)
        places = np.arange(count, dtype=np.int32)
        combination = csr_array((signs / areas, (places % scale.rows, places)))
    matrices = {k: csr_array(combination @ splines.from_moments(k)) @ moments for k in orders}
    dense = min(count, scale.rows) * len(splines.line) <= _DENSE_ENTRIES
    return {order: matrix.toarray() if dense else matrix for order, matrix in matrices.items()}


def whitening(matrices: Mapping[int, Matrix], rate: float) -> np.ndarray | None:
    """Combinations of tests under which the noise in (rateᵐ + ∂ᵐ) u is about white.

    Without them, least squares leans on the ends of an axis, where the tests are steep. For higher
    orders they would let in more noise than the splines' own decay does.
    """
    order = max(matrices)
    if order > 2 or not isinstance(matrices[0], np.ndarray):
        return None
    scaled = [np.asarray(matrices[k]) / rate**k for k in {0, order}]
    variances, directions = np.linalg.eigh(sum(matrix @ matrix.T for matrix in scaled))
    return directions * np.sqrt(variances[0] / variances) @ directions.T


@dataclass
class Rule:
    """`strides` says how each inner derivative is smoothed; it is filled from the first values.

    The `switched` variables keep each value until the next sample if `hold` is 1, have had it since
    the one before if it is −1, and change midway if it is 0.
    """

    lines: Sequence[Line]
    axes: Sequence[str]
    tests: Sequence[Mapping[int, Matrix]]
    interpolations: Mapping[str, csr_array]
    exact: Mapping[str, np.ndarray]
    functions: Functions
    strides: dict[Derivative, float | None]
    finer: bool = False
    switched: Sequence[str] = ()
    hold: int = 0
    _differentiators: dict[tuple[Any, ...], Any] = field(default_factory=dict, init=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.lines))

    def fields(self, values: Mapping[str, np.ndarray]) -> Fields:
        """A function from an expression to its values on the common grid."""
        mesh = np.meshgrid(*(line.times for line in self.lines), indexing="ij", sparse=True)
        named = {**dict(zip(self.axes, mesh, strict=True)), **self.exact, **values}
        named |= {name: matrix @ values[name] for name, matrix in self.interpolations.items()}
        here = _Fields(self, {Name(name): array for name, array in named.items()})
        return self._held(here) if self.hold else here

    def _held(self, here: "_Fields") -> Fields:
        """A held value is the mean over a step, so the steps around a sample give its own."""
        (line,), taps = self.lines, _FROM_MEANS[self.finer]
        first = line.starts[line.stretch]
        earliest = np.arange(len(line)) - len(taps) // 2 + (self.hold < 0)
        switched = set(map(Name, self.switched))

        def shifted(lag: int) -> Fields:
            steps = np.clip(earliest + lag, first, first + line.lengths[line.stretch] - 1)
            return _Fields(self, here.known | {name: here.known[name][steps] for name in switched})

        def values(expression: Expression) -> np.ndarray:
            if switched.isdisjoint(nodes(expression)):
                return here(expression)
            return np.sum([tap * shifted(lag)(expression) for lag, tap in enumerate(taps)], axis=0)

        return values

    def tested(self, fields: Fields, pieces: Sequence[Piece]) -> np.ndarray:
        """(rows, pieces). Each integrand is made once, and dropped before the next."""
        found: dict[Piece, np.ndarray] = {}
        for integrand in dict.fromkeys(piece.integrand for piece in pieces):
            orders = [piece.orders for piece in pieces if piece.integrand == integrand]
            columns = self.integrals(fields(integrand), orders)
            found |= {Piece(own, integrand): c for own, c in zip(orders, columns, strict=True)}
        return np.column_stack([found[piece] for piece in pieces])

    def integrals(self, values: np.ndarray, orders: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
        """One field against several derivatives of the tests, which share what work they can."""
        axes = sorted(range(values.ndim), key=lambda axis: len({own[axis] for own in orders}))
        paths = [tuple(own[axis] for axis in axes) for own in orders]
        partial: dict[tuple[int, ...], np.ndarray] = {(): values}
        for depth, axis in enumerate(axes):
            partial = {
                path: along(self.tests[axis][path[-1]], partial[path[:-1]], axis)
                for path in {path[: depth + 1] for path in paths}
            }
        return [partial[path].ravel() for path in paths]

    def derivative(self, node: Derivative, operand: np.ndarray) -> np.ndarray:
        line = self.lines[node.axis]
        if node not in self.strides:
            self.strides[node] = smoothing_stride(line, operand, node.axis)
        stride = self.strides[node]
        kind = node.axis, stride, stride and node.order
        if kind not in self._differentiators:
            self._differentiators[kind] = differentiator(line, stride, node.order, self.finer)
        return self._differentiators[kind](operand, node.axis, node.order)


@dataclass
class _Fields:
    rule: Rule
    known: dict[Name | Derivative, np.ndarray]

    def __call__(self, expression: Expression) -> np.ndarray:
        values = evaluate(expression, self._leaf, self.rule.functions, np)
        return np.broadcast_to(values, self.rule.shape)

    def _leaf(self, leaf: Name | Derivative) -> np.ndarray:
        if isinstance(leaf, Derivative) and leaf not in self.known:
            self.known[leaf] = self.rule.derivative(leaf, self(leaf.operand))
        return self.known[leaf]
