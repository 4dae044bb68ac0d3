"""From a graph to the text of one LLVM function, which any number of threads may run at once.

They share a `%job` of three whole numbers: the next trial, the count of trials, and a status that
ends the run unless it is zero.
"""

import contextlib
import inspect
import itertools
import operator
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jid.runtime.traces import scan_counts
from jid.runtime.vector import factorisations, moves, reductions, singular, tape
from jid.runtime.vector.arrays import Buffer, Lazy, Patched, Registers, Unset, lane_numbers
from jid.runtime.vector.code import UNROLLED, Code
from jid.runtime.vector.elementwise import CHEAP, ELEMENTWISE, apply_rule, entry_of
from jid.runtime.vector.graph import Block, Node, Value, locating
from jid.runtime.vector.origins import where_from
from jid.runtime.vector.scalars import (
    INT,
    LANES,
    Entry,
    Place,
    Scalar,
    Untranslatable,
    plain,
    where,
)

RULES = moves.RULES | reductions.RULES | factorisations.RULES | singular.RULES
NEXT, COUNT, STATUS = range(3)
# The status after a check of `equinox.error_if` has failed.
ALARM = 1
# An entry that takes more operations than the first is stored if it is used twice. Past the
# second it is stored anyway, which bounds the size of a loop's body.
_REPEATABLE, _LONGEST_CHAIN = 2, 160
# A loop is written out if it has at most so many turns, and so many entries in them all.
_FEW_TURNS, _FEW_ENTRIES = 16, 8_000
# A scan of more turns than this looks out for an interruption, as every `while` does.
_LONG_SCAN = 256

Arrays = ChainMap[Value, Lazy]
# None stands for a value that nothing needs.
Live = Sequence[Lazy | None]


class Translation(NamedTuple):
    """The function takes pointers to its results, its arguments, and these `constants`.

    The `alarms` are the lines of the checks that may stop it.
    """

    text: str
    constants: list[np.ndarray]
    workspace: int
    alarms: list[str]


def translate(main: Block) -> Translation:
    writer = _Writer(len(main.inputs) + len(main.outputs))
    code, arrays = writer.code, ChainMap[Value, Lazy]()
    for place, value in enumerate(main.inputs, start=len(main.outputs)):
        if value.shared:
            arrays[value] = writer.settled(Buffer(code, value.kind, writer.pointer(place)), 1)
    # What all trials share is worked out once, before the loop over them.
    early, late, made_late = Block([]), Block([], outputs=main.outputs), set[Value]()
    for node in main.nodes:
        if node.is_shared() and made_late.isdisjoint(node.reads()):
            early.nodes.append(node)
        else:
            late.nodes.append(node)
            made_late.update(node.outputs)
    kept = (*main.outputs, *(value for node in late.nodes for value in node.reads()))
    early.outputs = [x for x in kept if x.shared and not (x.depth or x in made_late)]
    writer.run(early, arrays, repeated=True)

    writer.in_step = True
    stop = code.pure(f"load i64, ptr {writer.job(COUNT)}", INT, False)
    with code.repeat() as require:
        writer.leave_if_stopped()
        claim = f"atomicrmw add ptr {writer.job(NEXT)}, i64 {LANES} monotonic"
        require((first := Scalar(code, code.write(claim), INT, False)) < stop)
        # Spare lanes repeat the last trial.
        trials, given = first + lane_numbers(code), arrays.new_child()
        trials = where(trials < stop, trials, stop - 1)
        for place, value in enumerate(main.inputs, start=len(main.outputs)):
            if value.live and not value.shared:
                given[value] = Buffer(code, value.kind, writer.pointer(place), trials).stored()
        for place, result in enumerate(filter(None, writer.run(late, given))):
            kind = result.kind._replace(varying=True)
            Buffer(code, kind, writer.pointer(place), trials).filled(result)
        writer.tape.rewind()
    code.entry.append(f"%tape = getelementptr i8, ptr %workspace, i64 {code.workspace}")
    workspace = code.workspace + tape.LENGTH * writer.tape.used
    arguments = "ptr noalias %arrays, ptr noalias %workspace, ptr %job"
    text = f"define void @run({arguments}) nounwind {{\n{code.text()}\nret void\n}}\n"
    text += "\n".join(code.declarations)
    return Translation(text, writer.constants, workspace, list(writer.alarms))


class _Writer:
    def __init__(self, given: int) -> None:
        self.code, self.given = Code(), given
        self.constants: list[np.ndarray] = []
        self._tables: dict[Value, Buffer] = {}
        self.alarms: dict[str, None] = {}
        # Whether every vector of trials comes to the lines being written equally often.
        self.tape, self.in_step = tape.Tape(self.code), False

    @contextlib.contextmanager
    def led_by(self, condition: Value | None) -> Iterator[None]:
        before = self.in_step
        self.in_step &= condition is not None and condition.shared
        yield
        self.in_step = before

    def job(self, place: int) -> str:
        return self.code.once(f"getelementptr i64, ptr %job, i64 {place}")

    def leave_if_stopped(self) -> None:
        status = self.code.write(f"load atomic i64, ptr {self.job(STATUS)} monotonic, align 8")
        self.code.leave_if(Scalar(self.code, status, INT, False) != 0)

    def pointer(self, place: int) -> str:
        name = f"%{self.code.name()}"
        self.code.entry.append(f"{name}.at = getelementptr ptr, ptr %arrays, i64 {place}")
        self.code.entry.append(f"{name} = load ptr, ptr {name}.at")
        return name

    def read(self, value: Value, arrays: Arrays) -> Lazy:
        if (known := value.constant) is None:
            return arrays[value]

        def entry(*index: Place) -> Entry:
            index = tuple(map(plain, index))
            places = tuple(place for place in index if not isinstance(place, Scalar))
            if len(places) == len(index):
                return self.code.constant(known[places], value.dtype)
            if value not in self._tables:
                pointer = self.pointer(self.given + len(self.constants))
                self._tables[value] = Buffer(self.code, value.kind, pointer)
                self.constants.append(known)
            return self._tables[value][index]

        return Lazy(self.code, value.kind, entry)

    def settled(self, array: Lazy, uses: int) -> Lazy:
        costly = array.cost > (_REPEATABLE if uses > 1 else _LONGEST_CHAIN)
        return array.stored() if costly or array.kind.size <= UNROLLED else array

    def run(self, block: Block, arrays: Arrays, repeated: bool = False) -> Live:
        """Write a block's nodes, and return its live outputs. They may be read `repeated` times."""
        nodes = self._after_tape(block, arrays) if self.in_step else block.nodes
        reads = [set(node.reads()) for node in nodes]
        uses = Counter(itertools.chain(*reads, block.outputs))
        # A loop would work a lazy array out again in every turn.
        looped = {v for node, read in zip(nodes, reads, strict=True) if node.blocks for v in read}
        looped.update(block.outputs if repeated else ())
        waiting = uses.copy()
        for node, read in zip(nodes, reads, strict=True):
            with locating(node.origin):
                self._define(node, arrays, uses, looped)
            for value in read:
                waiting[value] -= 1
                if not waiting[value]:
                    arrays.maps[0].pop(value, None)
        return [self.read(value, arrays) if value.live else None for value in block.outputs]

    def _after_tape(self, block: Block, arrays: Arrays) -> list[Node]:
        """Take what is worth it from the tape, and return the nodes that are left to write."""
        early, rest = tape.split(block)
        if early.outputs:
            with self.tape.places(early.outputs) as buffers, self.led_by(None):
                found = filter(None, self.run(early, arrays.new_child()))
                for buffer, array in zip(buffers, found, strict=True):
                    buffer.filled(array)
            arrays.update(zip(early.outputs, buffers, strict=True))
        return rest

    def _define(self, node: Node, arrays: Arrays, uses: Counter[Value], looped: set[Value]) -> None:
        for value, array in zip(node.outputs, self._apply(node, arrays), strict=True):
            if array and value.live:
                array = self.settled(_as(value, array), uses[value])
                arrays[value] = array.cheap() if value in looped else array

    def _apply(self, node: Node, arrays: Arrays) -> Live:
        name, code = node.name, self.code
        operands = [self.read(value, arrays) if value.live else None for value in node.inputs]
        if node.blocks:
            return getattr(self, f"_{name}")(node, operands, arrays)
        varying = any(value.varying for value in node.outputs)
        kinds = [value.kind._replace(varying=varying) for value in node.outputs]
        if name == "alarm":
            self.alarms[where_from(node.origin)] = None
            code.lines.append(
                f"store atomic i64 {ALARM}, ptr {self.job(STATUS)} monotonic, align 8"
            )
            self.leave_if_stopped()
            return [moves.empty(code, kind, shape=kind.shape, dtype=kind.dtype) for kind in kinds]
        if not any(kind.size for kind in kinds):
            return [Registers(code, value.kind, []) for value in node.outputs]
        if name in ELEMENTWISE:
            return [self._elementwise(node, operands)]
        if name not in RULES:
            raise Untranslatable
        if "outs" in inspect.signature(RULES[name]).parameters:
            return apply_rule(RULES[name], node.params, code, kinds, *operands)
        return [apply_rule(RULES[name], node.params, code, kinds[0], *operands)]

    def _elementwise(self, node: Node, operands: Live) -> Lazy:
        name, out, code = node.name, node.outputs[0].kind, self.code
        if any(len(value.shape) not in (0, len(out.shape)) for value in node.inputs):
            raise Untranslatable("another width")
        pairs = zip(node.inputs, operands, strict=True)
        distinct = {value: moves.broadcast(x, out.shape) for value, x in pairs if x}

        def entry(*index: Place) -> Entry:
            found = {value: array[index] for value, array in distinct.items()}
            with locating(node.origin):
                return entry_of(node, *(found[value] for value in node.inputs))

        cost = sum(array.cost for array in distinct.values()) + (1 if name in CHEAP else 8)
        return Lazy(code, out, entry, cost)

    def _cond(self, node: Node, operands: list[Lazy], arrays: Arrays) -> Live:
        """Each branch that some lane takes is run, and each lane keeps the results of its own."""
        which, results = operands[0][()], self._buffers(node.outputs)
        last = len(node.blocks) - 1
        # As in XLA, the last branch takes a number that has none.
        which = where((which < 0) | (which > last), last, which)
        for number, branch in enumerate(node.blocks):
            with self.code.when(taken := which == number), self.led_by(node.inputs[0]):
                found = self.run(branch, arrays.new_child())
                mask = Lazy(self.code, operands[0].kind, lambda taken=taken: taken)
                self._update(results, found, mask if which.varying and number else None)
        return results

    def _scan(self, node: Node, operands: Live, arrays: Arrays) -> Live:
        (body,), count, length = node.blocks, scan_counts(node.params)[1], node.params["length"]
        if _is_short(node):
            return self._written_out(node, operands, arrays)
        carries, stacks = self._buffers(body.inputs[:count]), self._buffers(node.outputs[count:])
        self._update(carries, operands[:count])
        for turn in self.code.range(0, length):
            if length > _LONG_SCAN:
                self.leave_if_stopped()
            step, rows = _rows(node, operands[count:], turn)
            found = self.run(body, self._entered(arrays, body, [*carries, *rows]))
            for stack, row in zip(stacks, found[count:], strict=True):
                if stack and row:
                    for index in self.code.indices(row.shape):
                        stack[(step, *index)] = row[index]
            self._update(carries, found[:count], overlapping=True)
        return carries + stacks

    def _written_out(self, node: Node, operands: Live, arrays: Arrays) -> Live:
        """A short scan, such as that over a step's stages, keeps what it carries in registers."""
        (body,), count = node.blocks, scan_counts(node.params)[1]
        carries = operands[:count]
        for turn in range(node.params["length"]):
            rows = _rows(node, operands[count:], turn)[1]
            found = self.run(body, self._entered(arrays, body, [*carries, *rows]))
            pairs = zip(body.inputs, found[:count], strict=False)
            carries = [x.in_registers() if x and value.live else None for value, x in pairs]
        return [*carries, *[None] * (len(node.outputs) - count)]

    def _while(self, node: Node, operands: Live, arrays: Arrays) -> Live:
        """It goes on while any lane does, or any row under `vmap`. The rest keep their values."""
        test, body = node.blocks
        carries = self._buffers(body.inputs)
        self._update(carries, operands)
        with self.code.repeat() as require, self.led_by(test.outputs[0]):
            self.leave_if_stopped()
            (condition,) = filter(None, self.run(test, self._entered(arrays, test, carries)))
            going = condition.stored()
            whole, axes = going.kind._replace(shape=()), range(len(going.shape))
            require(RULES["reduce_or"](self.code, whole, going, axes=axes)[()])
            found = self.run(body, self._entered(arrays, body, carries))
            self._update(carries, found, going if whole.varying or axes else None, overlapping=True)
        return carries

    def _buffers(self, values: Sequence[Value]) -> list[Buffer | None]:
        return [Buffer(self.code, value.kind) if value.live else None for value in values]

    def _entered(self, arrays: Arrays, block: Block, inputs: Live) -> Arrays:
        pairs = zip(block.inputs, inputs, strict=True)
        return arrays.new_child({v: self.settled(_as(v, x), 1) for v, x in pairs if x and v.live})

    def _update(
        self,
        targets: Sequence[Buffer | None],
        sources: Live,
        mask: Lazy | None = None,
        overlapping: bool = False,
    ) -> None:
        """Copy in the lanes of the `mask`. Sources that may read the targets are stored first."""
        copies = []
        for target, source in zip(targets, sources, strict=True):
            if not (target and source) or source is target or isinstance(source, Unset):
                continue
            corner: Sequence[Place] = [0] * len(target.shape)
            if isinstance(source, Patched) and source.under is target:
                corner, source = source.corner, source.over.stored()
            elif overlapping and not target.can_take(source, targets):
                source = source.stored()
            copies.append((target, source, corner))
        for target, source, corner in copies:
            for index in self.code.indices(source.shape):
                entry, place = source[index], list(map(operator.add, corner, index))
                if mask is not None:
                    entry = where(mask[place[: len(mask.shape)]], entry, target[place])
                target[place] = entry


def _as(value: Value, array: Lazy) -> Lazy:
    """An array that is the same in all lanes may stand for a value that varies."""
    if array.kind == value.kind:
        return array
    return Lazy(array.code, value.kind, lambda *index: array[index], array.cost)


def _rows(scan: Node, operands: Live, turn: Place) -> tuple[Place, Live]:
    """The place along the scanned arrays in this turn, and their rows there."""
    step = scan.params["length"] - 1 - turn if scan.params["reverse"] else turn
    return step, [x and x.moved(x.shape[1:], lambda *index: (step, *index)) for x in operands]


def _is_short(scan: Node) -> bool:
    (body,), count, length = scan.blocks, scan_counts(scan.params)[1], scan.params["length"]
    values = [*body.inputs, *(value for node in body.nodes for value in node.outputs)]
    stacks = any(value.live for value in scan.outputs[count:])
    plain = not (stacks or any(node.blocks for node in body.nodes))
    entries = length * sum(value.kind.size for value in values)
    return plain and 0 < length <= _FEW_TURNS and entries <= _FEW_ENTRIES
