"""Costly work inside a loop that all trials share, such as a forcing at each stage's time.

A thread does it for its first vector of trials, and keeps the results on a tape for the others.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

from jid.runtime.vector.arrays import ALIGNMENT, Buffer
from jid.runtime.vector.code import Code
from jid.runtime.vector.elementwise import CHEAP, ELEMENTWISE
from jid.runtime.vector.graph import Block, Node, Value
from jid.runtime.vector.scalars import BOOL, INT, Variable

# The bytes of the tape. What comes after its end is worked out each time.
LENGTH = 16 << 20
# A value is worth its place if it has few entries, each of which takes so many operations.
_MOST_ENTRIES, _LEAST_COST = 1_024, 8
_LOOP_COST = 100


def split(block: Block) -> tuple[Block, list[Node]]:
    """A block whose outputs are to be kept, and the nodes that are still needed beside it."""
    makers: dict[Value, Node] = {}
    costs: dict[Value, int] = {}
    late: set[Value] = set()
    for node in block.nodes:
        if not node.is_shared() or not late.isdisjoint(node.reads()):
            late.update(node.outputs)
            continue
        cost = _cost(node) + sum(costs.get(value, 0) for value in set(node.reads()))
        makers |= dict.fromkeys(node.outputs, node)
        costs |= dict.fromkeys(node.outputs, cost)

    def worth_keeping(value: Value) -> bool:
        size = value.kind.size
        repeats = makers[value].name == "broadcast_in_dim"
        return 0 < size <= _MOST_ENTRIES and costs[value] >= _LEAST_COST * size and not repeats

    needed = dict.fromkeys(value for value in block.outputs if value.live)
    rest, kept = [], []
    for node in reversed(block.nodes):
        wanted = [value for value in node.outputs if value.live and value in needed]
        if node.outputs[0] in makers and all(map(worth_keeping, wanted)):
            kept += wanted
        else:
            rest.append(node)
            needed |= dict.fromkeys(node.reads())
    early, needed = Block([], outputs=kept), dict.fromkeys(kept)
    for node in reversed(block.nodes):
        if any(value in needed for value in node.outputs):
            early.nodes.insert(0, node)
            needed |= dict.fromkeys(node.reads())
    return early, rest[::-1] if kept else block.nodes


def _cost(node: Node) -> int:
    if node.blocks:
        return _LOOP_COST
    if node.name == "dot_general":
        (summed, _), _ = node.params["dimension_numbers"]
        return node.outputs[0].kind.size * math.prod(node.inputs[0].shape[axis] for axis in summed)
    costly = node.name in ELEMENTWISE and node.name not in CHEAP
    result = node.outputs[0]
    return _LEAST_COST * result.kind.size if costly and result.dtype.kind == "f" else 0


class Tape:
    """It lies at `%tape`. Every vector of trials must pass the same places in the same order."""

    def __init__(self, code: Code) -> None:
        self.code, self.used = code, False
        self._position = Variable(code, 0, INT, varying=False)
        self._written = Variable(code, False, BOOL, varying=False)

    def rewind(self) -> None:
        self._position.value, self._written.value = 0, True

    @contextlib.contextmanager
    def places(self, values: Sequence[Value]) -> Iterator[list[Buffer]]:
        """Buffers for these values. The lines inside run only if those must still be filled."""
        code, position, self.used = self.code, self._position.value, True
        sizes = [-(-value.kind.size * value.dtype.itemsize // 8) * 8 for value in values]
        self._position.value = position + sum(sizes)
        fits = position + sum(sizes) <= LENGTH
        spare = code.reserve(sum(sizes) + -sum(sizes) % ALIGNMENT)
        starts = (
            f"getelementptr i8, ptr {x}" for x in (f"%tape, {position}", f"%workspace, i64 {spare}")
        )
        start = code.write("select {}, ptr {}, ptr {}".format(fits, *map(code.write, starts)))
        buffers = []
        for value, offset in zip(values, itertools.accumulate(sizes, initial=0), strict=False):
            pointer = code.write(f"getelementptr i8, ptr {start}, i64 {offset}")
            buffers.append(Buffer(code, value.kind, pointer))
        with code.when(~(fits & self._written.value), rare=True):
            yield buffers
