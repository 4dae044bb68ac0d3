"""A jaxpr as a plain graph: calls inlined, repeats merged, and invariants moved out of loops."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jax import Array
from jax.extend import core

from jid.runtime.arrays import NumArray, is_key
from jid.runtime.traces import (
    CALLS,
    PLACEMENTS,
    Params,
    Traced,
    interpret,
    opened,
    scan_counts,
    type_of,
)
from jid.runtime.vector.arrays import Kind
from jid.runtime.vector.fourier import fft
from jid.runtime.vector.origins import where_from
from jid.runtime.vector.scalars import Untranslatable
from jid.runtime.vector.singular import eigh

# Operations that are written in terms of others, with that function or the attribute for it.
_COMPOSITES: dict[str, Callable[..., Array | tuple[Array, ...]] | str] = {
    "eigh": eigh,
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
ACROSS_LANES = frozenset({"unvmap_all", "unvmap_any", "unvmap_max"})
# The parameters that are understood for each kind of control flow.
_CONTROL = {
    "cond": {"branches", "branches_platforms"},
    "scan": {"jaxpr", "length", "reverse", "unroll", "num_consts", "num_carry", "ft_in", "ft_out"},
    "while": {"cond_jaxpr", "cond_nconsts", "body_jaxpr", "body_nconsts"},
}
# These parameters ask for nothing special at these values, and only there.
_DEFAULTS = {"accuracy": None, "out_dtype": None, "num_streams": 1}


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
    known: dict[Hashable, list[Value]] = field(default_factory=dict)


@dataclass(eq=False)
class Node:
    name: str
    params: Params
    inputs: list[Value]
    outputs: list[Value]
    blocks: Sequence[Block] = ()
    # The equation that it comes from, after the calls around that.
    origin: Sequence[core.JaxprEqn] = ()

    def reads(self) -> Iterator[Value]:
        """Its inputs, and all that its blocks read, at any depth."""
        yield from self.inputs
        for block in self.blocks:
            yield from block.outputs
            for node in block.nodes:
                yield from node.reads()

    def is_shared(self) -> bool:
        return all(value.shared for value in (*self.reads(), *self.outputs) if value.live)


class Located(Untranslatable):
    """Its text names the operation, and the line that made it."""


@contextlib.contextmanager
def locating(origin: Sequence[core.JaxprEqn]) -> Iterator[None]:
    try:
        yield
    except Located:
        raise
    except Untranslatable as detail:
        what = f"`{origin[-1].primitive.name}`"
        if detail.args:
            what += f" with {detail}"
        raise Located(f"{what}, at {where_from(origin)}") from None


def graph_of(function: Traced, batched: Sequence[bool], kept: Sequence[int] | None = None) -> Block:
    """Only what the `kept` results need, with each value marked by how it depends on the trial."""
    main = Block([_value(variable, 0) for variable in opened(function)[0].invars])
    main.outputs = _Builder([main]).inline(function, main.inputs)
    if kept is not None:
        main.outputs = [main.outputs[place] for place in kept]
    users = defaultdict(list)
    for value in _reached(main.outputs, lambda value: value.sources):
        value.live = True
        for source in value.sources:
            users[source].append(value)
    per_trial = [value for value, flag in zip(main.inputs, batched, strict=True) if flag]
    for value in _reached(per_trial, users.__getitem__):
        value.shared = False
    for value in _reached(per_trial, lambda value: [u for u in users[value] if not u.across_lanes]):
        value.varying = True
    _prune(main)
    return main


def _reached(starts: Iterable[Value], neighbours: Callable[[Value], list[Value]]) -> set[Value]:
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


def _value(variable: core.Var | core.Literal, depth: int, sources: Sequence[Value] = ()) -> Value:
    aval = type_of(variable)
    dtype = aval.dtype
    if is_key(aval):
        if str(dtype) != "key<fry>" or not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
            raise Untranslatable(f"keys of type {dtype}")
        dtype = np.uint64
    return Value(tuple(aval.shape), np.dtype(dtype), depth, list(sources))


def as_numbers(array: NumArray) -> np.ndarray:
    """In C's order. A random key becomes one 64-bit number."""
    if is_key(array):
        with jax.ensure_compile_time_eval():
            halves = np.ascontiguousarray(jax.random.key_data(array))
        return halves.view(np.uint64).reshape(array.shape)
    return np.asarray(array, order="C")


def _expanded(equation: core.JaxprEqn) -> core.ClosedJaxpr:
    rule = _COMPOSITES[equation.primitive.name]
    function = getattr(equation.primitive, rule) if isinstance(rule, str) else rule
    shapes = (variable.aval for variable in equation.invars)
    return jax.make_jaxpr(functools.partial(function, **equation.params))(*shapes)


def is_alarm(equation: core.JaxprEqn) -> bool:
    """Whether it is the callback by which `equinox.error_if` raises its error."""
    function = getattr(equation.params.get("callback"), "callback_func", None)
    return getattr(function, "__qualname__", "").startswith("_error.") and (
        getattr(function, "__module__", "") == "equinox._errors"
    )


def _essential(params: Params) -> Params:
    return {
        name: value
        for name, value in params.items()
        if name not in PLACEMENTS and not (name in _DEFAULTS and value is _DEFAULTS[name])
    }


# The operands that control flow reads itself, and its blocks.
_Control = tuple[list[Value], list[Block]]


class _Builder:
    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks
        self.constants: dict[Hashable, Value] = {}
        self.origin: tuple[core.JaxprEqn, ...] = ()

    def inline(self, function: Traced, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, arrays = opened(function)
        constants = list(map(self.constant, arrays, jaxpr.constvars))
        outer = self.origin

        def apply(equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
            self.origin = (*outer, equation)
            with locating(self.origin):
                results = self.apply(equation, operands)
            self.origin = outer
            return results

        return interpret(jaxpr, [*constants, *arguments], apply, lambda x: self.constant(x.val, x))

    def constant(self, array: NumArray, variable: core.Var | core.Literal) -> Value:
        value = _value(variable, 0)
        value.constant = as_numbers(array).astype(value.dtype, copy=False)
        return self.constants.setdefault((value.kind, value.constant.tobytes()), value)

    def apply(self, equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, _essential(equation.params)
        if name == "vectorised" and not params["size"]:
            results = self.inline(params["program"].jaxpr, operands)
            return [results[place] for place in params["kept"]]
        if name in _COMPOSITES:
            return self.inline(_expanded(equation), operands)
        if name in CALLS:
            return self.inline(params[CALLS[name]], operands)
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            constants = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
            return self.inline(params["jaxprs"].solve, constants + operands[sum(lengths) :])
        if equation.effects and not any(core.jaxprs_in_params(params)):
            raise Untranslatable("a side effect")
        if name in _CONTROL and not params.keys() <= _CONTROL[name]:
            raise Untranslatable(f"the parameters {', '.join(params.keys() - _CONTROL[name])}")
        if name in _IDENTITIES:
            return operands
        if name == "platform_index":
            fits = (not names or "cpu" in names for names in params["platforms"])
            return [self.constant(np.array(list(fits).index(True)), equation.outvars[0])]
        if name == "cond" and operands[0].constant is not None:
            return self.inline(params["branches"][int(operands[0].constant)], operands[1:])
        if name in _CONTROL:
            depth = len(self.blocks) - 1
            outputs = [_value(variable, depth) for variable in equation.outvars]
            inputs, blocks = getattr(self, f"_{name}")(params, operands, outputs)
            self.blocks[-1].nodes.append(Node(name, params, inputs, outputs, blocks, self.origin))
            return outputs
        if is_alarm(equation):
            name, params = "alarm", {}
        depth = max([self.blocks[-1].floor, *(value.depth for value in operands)])
        key = name, repr(params), *operands
        for block in self.blocks:
            if key in block.known:
                return block.known[key]
        outputs = [_value(variable, depth, operands) for variable in equation.outvars]
        if name in ACROSS_LANES:
            outputs[0].across_lanes = True
        self.blocks[depth].nodes.append(Node(name, params, operands, outputs, (), self.origin))
        if not any(core.jaxprs_in_params(params)):
            self.blocks[depth].known[key] = outputs
        return outputs

    def _block(self, function: Traced, outer: list[Value], inner: list[Value], loop: bool) -> Block:
        self.blocks.append(Block(inner, floor=self.blocks[-1].floor if loop else len(self.blocks)))
        self.blocks[-1].outputs = self.inline(function, [*outer, *inner])
        return self.blocks.pop()

    def _carried(self, starts: Sequence[Value], results: Sequence[Value]) -> list[Value]:
        carries = [Value(start.shape, start.dtype, len(self.blocks), [start]) for start in starts]
        for result, carry in zip(results, carries, strict=False):
            result.sources.append(carry)
        return carries

    def _cond(self, params: Params, operands: list[Value], outputs: list[Value]) -> _Control:
        blocks = [self._block(branch, operands[1:], [], False) for branch in params["branches"]]
        for place, output in enumerate(outputs):
            output.sources += [operands[0], *(block.outputs[place] for block in blocks)]
        return operands[:1], blocks

    def _scan(self, params: Params, operands: list[Value], outputs: list[Value]) -> _Control:
        fixed, count = scan_counts(params)
        carries = self._carried(operands[fixed : fixed + count], outputs)
        rows = [
            Value(x.shape[1:], x.dtype, len(self.blocks), [x]) for x in operands[fixed + count :]
        ]
        body = self._block(params["jaxpr"], operands[:fixed], carries + rows, True)
        for target, value in zip(carries + outputs[count:], body.outputs, strict=True):
            target.sources.append(value)
        return operands[fixed:], [body]

    def _while(self, params: Params, operands: list[Value], outputs: list[Value]) -> _Control:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carries = self._carried(operands[second:], outputs)
        test = self._block(params["cond_jaxpr"], operands[:first], carries, True)
        body = self._block(params["body_jaxpr"], operands[first:second], carries, True)
        for carry, value in zip(carries, body.outputs, strict=True):
            carry.sources += [value, *test.outputs]
        return operands[second:], [test, body]
