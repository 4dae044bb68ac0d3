"""A jaxpr as a plain graph: calls inlined, repeats merged, and invariants moved out of loops."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jid.runtime.arrays import is_key
from jid.runtime.vector.arrays import Kind
from jid.runtime.vector.code import Untranslatable
from jid.runtime.vector.fourier import fft

# The parameter that holds what each kind of call runs.
_CALLS = {
    **dict.fromkeys(["jit", "checkpoint", "remat2"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
    "custom_vmap_call": "call",
}
# Operations that are written in terms of others, with that function or the attribute for it.
_COMPOSITES: dict[str, Any] = {
    "fft": fft,
    "vectorised": "plain",
    "call_hi_primitive": "to_lojax",
    "linear_solve": "impl",
    "maybe_set": "impl",
}
_IDENTITIES = frozenset(
    {"copy", "copy_p", "device_put", "name", "nonbatchable", "nondifferentiable_backward"}
    | {"nontraceable", "optimization_barrier", "stop_gradient"}
)
_ACROSS_LANES = frozenset({"unvmap_all", "unvmap_any", "unvmap_max"})


@dataclass(eq=False)
class Value:
    """An array. It is `shared` by all trials, or else may be `varying` within one vector."""

    shape: tuple[int, ...]
    dtype: np.dtype
    depth: int = 0
    sources: list["Value"] = field(default_factory=list, repr=False)
    constant: np.ndarray | None = None
    across_lanes: bool = False
    live: bool = False
    shared: bool = True
    varying: bool = False

    @property
    def kind(self) -> Kind:
        return Kind(self.shape, self.dtype, self.varying)


@dataclass(eq=False)
class Block:
    """A function's body. Its nodes may also read the values of the blocks around it."""

    inputs: list[Value]
    nodes: list["Node"] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    # Work is moved out of a loop, but not out of a branch that may never be taken.
    floor: int = 0
    known: dict[Any, list[Value]] = field(default_factory=dict)


@dataclass(eq=False)
class Node:
    name: str
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    blocks: Sequence[Block] = ()

    def reads(self) -> Iterator[Value]:
        """Its inputs, and all that its blocks read, at any depth."""
        yield from self.inputs
        for block in self.blocks:
            yield from block.outputs
            for node in block.nodes:
                yield from node.reads()


def graph_of(jaxpr: Any, batched: Sequence[bool]) -> Block:
    """Only what the results need, with each value marked by how it depends on the trial."""
    main = Block([_value(variable.aval, 0) for variable in jaxpr.invars])
    main.outputs = _Builder([main]).inline(jaxpr, main.inputs)
    users = defaultdict(list)
    for value in _reached(main.outputs, lambda value: value.sources):
        value.live = True
        for source in value.sources:
            users[source].append(value)
    own = [value for value, flag in zip(main.inputs, batched, strict=True) if flag]
    for value in _reached(own, users.__getitem__):
        value.shared = False
    for value in _reached(own, lambda value: [u for u in users[value] if not u.across_lanes]):
        value.varying = True
    _prune(main)
    return main


def _reached(starts: Iterable[Value], neighbours: Any) -> set[Value]:
    found, waiting = set(), list(starts)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += neighbours(value)
    return found


def _prune(block: Block) -> None:
    block.nodes = [node for node in block.nodes if any(value.live for value in node.outputs)]
    for inner in (inner for node in block.nodes for inner in node.blocks):
        _prune(inner)


def _value(aval: Any, depth: int, sources: Sequence[Value] = ()) -> Value:
    dtype = aval.dtype
    if is_key(aval):
        if str(dtype) != "key<fry>" or not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
            raise Untranslatable(f"keys of type {dtype}")
        dtype = np.uint64
    return Value(tuple(aval.shape), np.dtype(dtype), depth, list(sources))


def as_numbers(array: Any) -> np.ndarray:
    """In C's order. A random key becomes one 64-bit number."""
    if is_key(array):
        with jax.ensure_compile_time_eval():
            halves = np.ascontiguousarray(jax.random.key_data(array))
        return halves.view(np.uint64).reshape(array.shape)
    return np.asarray(array, order="C")


def _expanded(equation: Any) -> Any:
    if equation.primitive.name == "vectorised" and not equation.params["size"]:
        return equation.params["jaxpr"]
    own = _COMPOSITES[equation.primitive.name]
    function = getattr(equation.primitive, own) if isinstance(own, str) else own
    shapes = (variable.aval for variable in equation.invars)
    return jax.make_jaxpr(functools.partial(function, **equation.params))(*shapes)


def scan_counts(params: Any) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


class _Builder:
    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks
        self.constants: dict[Any, Value] = {}

    def inline(self, function: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(function, "jaxpr", function)
        known = zip(getattr(function, "consts", ()), jaxpr.constvars, strict=False)
        constants = [self.constant(array, variable.aval) for array, variable in known]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(variable: Any) -> Value:
            if isinstance(variable, core.Literal):
                return self.constant(variable.val, variable.aval)
            return values[variable]

        for equation in jaxpr.eqns:
            results = self.apply(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def constant(self, array: Any, aval: Any) -> Value:
        value = _value(aval, 0)
        value.constant = as_numbers(array).astype(value.dtype, copy=False)
        return self.constants.setdefault((value.kind, value.constant.tobytes()), value)

    def apply(self, equation: Any, operands: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _COMPOSITES:
            return self.inline(_expanded(equation), operands)
        if name in _CALLS:
            return self.inline(params[_CALLS[name]], operands)
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            own = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
            return self.inline(params["jaxprs"].solve, own + operands[sum(lengths) :])
        if name in _IDENTITIES:
            return operands
        if name == "platform_index":
            fits = (not own or "cpu" in own for own in params["platforms"])
            return [self.constant(list(fits).index(True), equation.outvars[0].aval)]
        if name == "cond" and operands[0].constant is not None:
            return self.inline(params["branches"][int(operands[0].constant)], operands[1:])
        if name in ("cond", "scan", "while"):
            depth = len(self.blocks) - 1
            outputs = [_value(variable.aval, depth) for variable in equation.outvars]
            inputs, blocks = getattr(self, f"_{name}")(params, operands, outputs)
            self.blocks[-1].nodes.append(Node(name, params, inputs, outputs, blocks))
            return outputs
        depth = max([self.blocks[-1].floor, *(value.depth for value in operands)])
        key = name, repr(params), *operands
        for block in self.blocks:
            if key in block.known:
                return block.known[key]
        outputs = [_value(variable.aval, depth, operands) for variable in equation.outvars]
        outputs[0].across_lanes = name in _ACROSS_LANES
        self.blocks[depth].nodes.append(Node(name, params, operands, outputs))
        if not any(core.jaxprs_in_params(params)):
            self.blocks[depth].known[key] = outputs
        return outputs

    def _block(self, function: Any, outer: list[Value], own: list[Value], loop: bool) -> Block:
        self.blocks.append(Block(own, floor=self.blocks[-1].floor if loop else len(self.blocks)))
        self.blocks[-1].outputs = self.inline(function, [*outer, *own])
        return self.blocks.pop()

    def _carried(self, starts: Sequence[Value], results: Sequence[Value]) -> list[Value]:
        carries = [Value(own.shape, own.dtype, len(self.blocks), [own]) for own in starts]
        for result, carry in zip(results, carries, strict=False):
            result.sources.append(carry)
        return carries

    def _cond(self, params: Any, operands: list[Value], outputs: list[Value]) -> Any:
        blocks = [self._block(own, operands[1:], [], False) for own in params["branches"]]
        for place, output in enumerate(outputs):
            output.sources += [operands[0], *(block.outputs[place] for block in blocks)]
        return operands[:1], blocks

    def _scan(self, params: Any, operands: list[Value], outputs: list[Value]) -> Any:
        fixed, count = scan_counts(params)
        carries = self._carried(operands[fixed : fixed + count], outputs)
        rows = [
            Value(x.shape[1:], x.dtype, len(self.blocks), [x]) for x in operands[fixed + count :]
        ]
        body = self._block(params["jaxpr"], operands[:fixed], carries + rows, True)
        for target, value in zip(carries + outputs[count:], body.outputs, strict=True):
            target.sources.append(value)
        return operands[fixed:], [body]

    def _while(self, params: Any, operands: list[Value], outputs: list[Value]) -> Any:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carries = self._carried(operands[second:], outputs)
        test = self._block(params["cond_jaxpr"], operands[:first], carries, True)
        body = self._block(params["body_jaxpr"], operands[first:second], carries, True)
        for carry, value in zip(carries, body.outputs, strict=True):
            carry.sources += [value, *test.outputs]
        return operands[second:], [test, body]
