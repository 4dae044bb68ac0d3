"""`Rule`: one discrete weak form, from the channels' values to tested integrands.

Values may have leading axes, so that many versions of a record go through at once.
"""

import math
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
    leaves,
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


@dataclass
class Rule:
    """`tests` has a matrix for each axis and order. `smoothing` is as in `Plan`.

    `interpolations` bring a variable to the common times, under each of its spellings, and `patch`
    fills the holes in a field. `retiming` has the samples and weights that undo a spelling's lag.
    """

    lines: Sequence[Line]
    axes: Sequence[str]
    tests: Sequence[Mapping[int, Operator]]
    interpolations: Mapping[str, Operator]
    exact: Mapping[str, NumArray]
    functions: Functions
    smoothing: Mapping[Derivative, float]
    retiming: Mapping[str, tuple[NumArray, NumArray]] = field(default_factory=dict)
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
        return _Fields(self, known | dict(extra or {}), shape)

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
        names = dict.fromkeys(leaves(expression)) if self.rule.retiming else {}
        late = [
            leaf for leaf in names if isinstance(leaf, Name) and leaf.name in self.rule.retiming
        ]
        return self.rule.xp.broadcast_to(self._retimed(expression, late, {}), self.shape)

    def _retimed(
        self, expression: Expression, late: list[Name], moved: dict[Name | Derivative, NumArray]
    ) -> NumArray:
        """Whole integrands are interpolated, since a function of a held value is held too."""
        if not late:

            def leaf(node: Name | Derivative) -> NumArray:
                return moved[node] if node in moved else self._leaf(node)

            return evaluate(expression, leaf, self.rule.functions, self.rule.xp)
        name, *others = late
        first, *rest = (
            weights
            * self._retimed(expression, others, moved | {name: self.known[name][..., steps]})
            for steps, weights in zip(*self.rule.retiming[name.name], strict=True)
        )
        return sum(rest, first)

    def _leaf(self, leaf: Name | Derivative) -> NumArray:
        if isinstance(leaf, Derivative) and leaf not in self.known:
            axis = leaf.axis - len(self.rule.lines)
            self.known[leaf] = self.rule.differentiator(leaf)(self(leaf.operand), axis, leaf.order)
        return self.known[leaf]
