"""`Rule`: one discrete weak form, from the channels' values to tested integrands.

Values may have leading axes, so that many versions of a record go through at once.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType

import numpy as np

from jid.formula.expression import (
    Derivative,
    Expression,
    Functions,
    Name,
    Piece,
    evaluate,
    nodes,
    shift_of,
)
from jid.formula.formula import Formula
from jid.runtime.arrays import NumArray, namespace
from jid.runtime.sparse import Operator, along
from jid.samples.line import Line
from jid.samples.smoothing import Smoother, Stencils, differentiator

Fields = Callable[[Expression], NumArray]

# The entries that are worked on at once: what stays in NumPy's cache, and what XLA can hold.
_KNOWN_ENTRIES, _TRACED_ENTRIES = 1 << 17, 1 << 22
_FROM_MEANS = np.array([-1, 7, 7, -1]) / 12, np.array([1, -8, 37, 37, -8, 1]) / 60


@dataclass
class Rule:
    """`tests` has a matrix for each axis and order. `smoothing` and `held` are as in `Plan`.

    `interpolations` bring a variable to the common times, under each of its spellings, and `patch`
    fills the holes in a field.
    """

    lines: Sequence[Line]
    axes: Sequence[str]
    tests: Sequence[Mapping[int, Operator]]
    interpolations: Mapping[str, Operator]
    exact: Mapping[str, NumArray]
    functions: Functions
    smoothing: Mapping[Derivative, float]
    held: Sequence[str] = ()
    timing: int = 0
    finer: bool = False
    patch: Callable[[NumArray], NumArray] | None = None
    _differentiators: dict[tuple[int, float | None, int], Smoother | Stencils] = field(
        default_factory=dict, init=False
    )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(line.size for line in self.lines)

    @property
    def xp(self) -> ModuleType:
        return namespace(self.lines[0].times)

    @property
    def capacity(self) -> int:
        """How many fields are worth taking at once."""
        entries = _KNOWN_ENTRIES if self.xp is np else _TRACED_ENTRIES
        return max(entries // math.prod(self.shape), 1)

    def fields(
        self, values: Mapping[str, NumArray], extra: Mapping[Name, NumArray] | None = None
    ) -> Fields:
        """A function from an expression to its values on the common grid."""
        mesh = self.xp.meshgrid(*(line.times for line in self.lines), indexing="ij", sparse=True)
        values = (
            {name: self.patch(array) for name, array in values.items()} if self.patch else values
        )
        named = {**dict(zip(self.axes, mesh, strict=True)), **self.exact, **values}
        named |= {
            name: along(matrix, values[shift_of(name).variable], -1)
            for name, matrix in self.interpolations.items()
        }
        known: dict[Name | Derivative, NumArray] = {
            Name(name): array for name, array in named.items()
        }
        shape = np.broadcast_shapes(self.shape, *(array.shape for array in values.values()))
        here = _Fields(self, known | dict(extra or {}), shape)
        return self._held(here) if self.timing else here

    def _held(self, here: "_Fields") -> Fields:
        """A held value is the mean over a step, so the steps around a sample give its own."""
        (line,), taps = self.lines, _FROM_MEANS[self.finer]
        names = (leaf for leaf in here.known if isinstance(leaf, Name))
        held = {name for name in names if shift_of(name.name).variable in self.held}
        earliest = line.entries - len(taps) // 2 + (self.timing < 0)

        def shifted(lag: int) -> Fields:
            steps = (earliest + lag).clip(line.first, line.last)
            moved = {name: here.known[name][..., steps] for name in held}
            return _Fields(self, here.known | moved, here.shape)

        def values(expression: Expression) -> NumArray:
            if held.isdisjoint(nodes(expression)):
                return here(expression)
            parts = (tap * shifted(lag)(expression) for lag, tap in enumerate(taps))
            return functools.reduce(operator.add, parts)

        return values

    def tested(self, fields: Fields, pieces: Sequence[Piece], versions: int = 1) -> NumArray:
        """(…, rows, pieces). Integrands are made a few at a time, and dropped before the next."""
        orders: dict[Expression, tuple[tuple[int, ...], ...]] = {}
        for piece in dict.fromkeys(pieces):
            orders[piece.integrand] = (*orders.get(piece.integrand, ()), piece.orders)
        alike: dict[tuple[tuple[int, ...], ...], list[Expression]] = {}
        for integrand, wanted in orders.items():
            # Along one axis the orders share no work, and each takes all its integrands at once.
            for key in [wanted] if len(self.lines) > 1 else [(order,) for order in wanted]:
                alike.setdefault(key, []).append(integrand)
        found, places, size = [], dict[Piece, int](), max(self.capacity // versions, 1)
        for wanted, integrands in alike.items():
            for group in (integrands[k : k + size] for k in range(0, len(integrands), size)):
                arrays = list(map(fields, group))
                block = self.xp.stack(arrays) if len(group) > 1 else arrays[0][None]
                for order, columns in self.integrals(block, wanted).items():
                    found.append(columns)
                    places |= {Piece(order, i): k for k, i in enumerate(group, start=len(places))}
                del arrays, block
        whole, picked = self.xp.concatenate(found), [places[piece] for piece in pieces]
        return self.xp.moveaxis(
            whole if picked == [*places.values()] else whole[np.array(picked)], 0, -1
        )

    def integrals(
        self, values: NumArray, orders: Sequence[tuple[int, ...]]
    ) -> dict[tuple[int, ...], NumArray]:
        """Fields against several derivatives of the tests, which share what work they can."""
        count = len(self.lines)
        axes = sorted(range(count), key=lambda axis: len({order[axis] for order in orders}))
        paths = {order: tuple(order[axis] for axis in axes) for order in orders}
        partial: dict[tuple[int, ...], NumArray] = {(): values}
        for depth, axis in enumerate(axes):
            partial = {
                path: along(self.tests[axis][path[-1]], partial[path[:-1]], axis - count)
                for path in dict.fromkeys(path[: depth + 1] for path in paths.values())
            }
        leading = values.shape[:-count]
        return {order: partial[path].reshape(*leading, -1) for order, path in paths.items()}

    def differentiator(self, node: Derivative) -> Smoother | Stencils:
        stride = self.smoothing.get(node)
        kind = node.axis, stride, node.order if stride else 0
        if kind not in self._differentiators:
            line = self.lines[node.axis]
            self._differentiators[kind] = differentiator(line, stride, node.order, self.finer)
        return self._differentiators[kind]


def columns_of(formula: Formula, tested: NumArray, pieces: Sequence[Piece]) -> NumArray:
    """[G | b] from some finite `tested` pieces, with zero for the others."""
    places = {piece: place for place, piece in enumerate(formula.pieces)}
    mixing = formula.mixing[[places[piece] for piece in pieces]]
    if namespace(tested) is np or np.count_nonzero(mixing, axis=0).max() > 1:
        return tested @ mixing
    # Mostly a column is a single piece, which compiled code picks faster than it multiplies.
    return tested[..., abs(mixing).argmax(axis=0)] * mixing.sum(axis=0)


@dataclass
class _Fields:
    rule: Rule
    known: dict[Name | Derivative, NumArray]
    shape: tuple[int, ...]

    def __call__(self, expression: Expression) -> NumArray:
        xp = self.rule.xp
        return xp.broadcast_to(
            evaluate(expression, self._leaf, self.rule.functions, xp), self.shape
        )

    def _leaf(self, leaf: Name | Derivative) -> NumArray:
        if isinstance(leaf, Derivative) and leaf not in self.known:
            axis = leaf.axis - len(self.rule.lines)
            self.known[leaf] = self.rule.differentiator(leaf)(self(leaf.operand), axis, leaf.order)
        return self.known[leaf]
