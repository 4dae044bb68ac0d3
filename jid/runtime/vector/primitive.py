"""`vectorised`: a function that runs as vector code when a CPU meets it under `vmap`.

So do its derivatives. Called alone, it is translated too where XLA would spend its time compiling,
or between operations. Otherwise it is the same function as before: on a GPU, when XLA spreads it
over devices, when it is exported, and when it holds something that has no translation.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypedDict, TypeVar, Unpack, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import PyTree

from jid.runtime import meshes
from jid.runtime.arrays import is_key, is_traced
from jid.runtime.devices import on_cpu
from jid.runtime.programs import Places, Program
from jid.runtime.traces import dependent, inner_jaxprs, nested_equations
from jid.runtime.vector import ffi
from jid.runtime.vector.admission import admit

Function = TypeVar("Function", bound=Callable[..., object])

# With no batch to fill a vector, XLA is faster on arrays of more entries than this.
_SMALL_STEP = 512
# Stretches, their blocks, and a block's steps.
_NESTED = 3
# XLA takes seconds to compile so many operations, and gains little below so many entries.
_LONG, _LARGE = 2_000, 1 << 23


class _Params(TypedDict):
    """A `program`'s `kept` results. With a `size`, they and the `batched` operands have rows."""

    program: Program
    kept: Places
    batched: tuple[bool, ...]
    size: int


def vectorised(function: Function) -> Function:
    """Put it inside `jit`, which keeps the trace and so the compiled code."""

    @functools.wraps(function)
    def call(*arguments: PyTree) -> PyTree:
        if not is_traced(arguments) or not (on_cpu() or meshes.involved(arguments)):
            return function(*arguments)
        given, rest = eqx.partition(arguments, eqx.is_array)
        with meshes.without_mesh():
            shapes = eqx.combine(jax.tree.map(meshes.local_shape, given), rest)
            closed, results, static = eqx.filter_make_jaxpr(function)(*shapes)
        arrays = jax.tree.leaves(given)
        if is_traced(closed.consts):
            # What the function closes over may be part of the batch, too.
            arrays = [*closed.consts, *arrays]
            closed = _opened(closed)
        found = run(Program.of(closed), arrays)
        return eqx.combine(jax.tree.unflatten(jax.tree.structure(results), found), static)

    return cast(Function, call)


def on_each_device(function: Function) -> Function:
    """`vectorised` on a mesh alone, where JAX would refuse the loops and branches inside."""

    @functools.wraps(function)
    def call(*arguments: PyTree) -> PyTree:
        return (vectorised(function) if meshes.involved(arguments) else function)(*arguments)

    return cast(Function, call)


def _opened(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """With its constants as its first arguments."""
    function = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
    with meshes.without_mesh():
        return jax.make_jaxpr(function)([*map(meshes.local_type, closed.consts)], *closed.in_avals)


def run(program: Program, arrays: Sequence[Array]) -> Sequence[Array]:
    """As one operation, whose batches and derivatives are single operations too."""
    if program.jaxpr.effects:
        return program.smooth(*arrays)
    every = tuple(range(len(program.outputs)))
    return _bind(arrays, program=program, kept=every, batched=(False,) * len(arrays), size=0)


def _bind(arrays: Sequence[Array], **params: Unpack[_Params]) -> Sequence[Array]:
    return _call.bind(*meshes.alike(arrays), **params)


class _Call(core.Primitive):
    """One operation for a whole program, with the parameters `_Params`."""

    multiple_results = True

    def is_high(self, *_: object, **__: object) -> bool:
        """JAX need not expand the composite operations inside: both lowerings do."""
        return False

    @staticmethod
    def plain(
        *operands: Array, program: Program, kept: Places, batched: Sequence[bool], size: int
    ) -> list[Array]:
        def function(*arrays: Array) -> list[Array]:
            results = core.jaxpr_as_fun(program.jaxpr)(*arrays)
            return [results[place] for place in kept]

        axes = tuple(0 if rows else None for rows in batched)
        return (jax.vmap(function, axes) if size else function)(*operands)


def _types(
    *operands: ShapedArray, program: Program, kept: Places, batched: Sequence[bool], size: int
) -> list[ShapedArray]:
    rows, results = (size,) if size else (), (program.outputs[place] for place in kept)
    return [meshes.type_beside(operands, (*rows, *aval.shape), aval) for aval in results]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[PyTree], **params: Unpack[_Params]
) -> tuple[Sequence[Array], list[Array | ad.Zero]]:
    program, kept, batched = params["program"], params["kept"], params["batched"]
    moving = tuple(k for k, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    inexact = tuple(k for k in kept if jnp.issubdtype(program.outputs[k].dtype, jnp.inexact))
    results = _bind(primals, **params)
    changes = _bind(
        [*primals, *(tangents[k] for k in moving)],
        program=program.tangent(moving, inexact),
        kept=tuple(range(len(inexact))),
        batched=(*batched, *(batched[k] for k in moving)),
        size=params["size"],
    )
    found = dict(zip(inexact, changes, strict=True))
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [found.get(place, zero) for place, zero in zip(kept, zeros, strict=True)]


def _transpose(
    cotangents: Sequence[Array | ad.Zero],
    *operands: Array | ad.UndefinedPrimal,
    program: Program,
    kept: Places,
    batched: Sequence[bool],
    size: int,
) -> list[Array | None]:
    """A function that is linear in some operands has its pullback as its transpose, anywhere."""
    seeds = {k: x for k, x in zip(kept, cotangents, strict=True) if not isinstance(x, ad.Zero)}
    unknown = tuple(k for k, x in enumerate(operands) if ad.is_undefined_primal(x))
    if not seeds:
        return [None] * len(operands)
    moving, seeded = unknown, tuple(seeds)
    if program.base and min(unknown) >= (count := len(program.base[0].inputs)):
        program, arguments, results = program.base
        moving = tuple(arguments[place - count] for place in unknown)
        seeded = tuple(results[place] for place in seeded)
    point = [
        jnp.zeros(x.aval.shape, x.aval.dtype) if isinstance(x, ad.UndefinedPrimal) else x
        for x in operands[: len(program.inputs)]
    ]
    found = _bind(
        [*point, *seeds.values()],
        program=program.pullback(moving, seeded),
        kept=tuple(range(len(moving))),
        batched=(*batched[: len(point)], *[bool(size)] * len(seeds)),
        size=size,
    )
    pulled = {
        place: x.sum(axis=0) if size and not batched[place] else x
        for place, x in zip(unknown, found, strict=True)
    }
    return [pulled.get(place) for place in range(len(operands))]


def _without_unused(
    used: Sequence[bool], *rest: core.JaxprEqn
) -> tuple[list[bool], core.JaxprEqn | None]:
    # From jax 0.12 on, another argument comes before the equation.
    equation = rest[-1]
    if not any(used):
        return [False] * len(equation.invars), None
    kept = tuple(itertools.compress(equation.params["kept"], used))
    outvars = list(itertools.compress(equation.outvars, used))
    pruned = equation.replace(outvars=outvars, params=equation.params | {"kept": kept})
    return [True] * len(equation.invars), pruned


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], **params: Unpack[_Params]
) -> tuple[list[Array], list[int | None]]:
    """A batch of batches is one longer batch."""
    size, batched = params["size"], params["batched"]

    def merged(x: Array, axis: int | None, inner: bool, outer: tuple[int, ...]) -> Array:
        if axis is None and not inner:
            return x
        x = x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        x = x[:, None] if size and not inner else x
        rest = x.shape[len(outer) :]
        return jnp.broadcast_to(x, outer + rest).reshape(np.prod(outer), *rest)

    def on_rows(*arrays: Array) -> list[Array]:
        count = next(
            x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None
        )
        outer = (count, size) if size else (count,)
        if not count:
            return jax.vmap(functools.partial(_Call.plain, **params), tuple(axes))(*arrays)
        flags = tuple(rows or axis is not None for rows, axis in zip(batched, axes, strict=True))
        longer = [merged(*each, outer) for each in zip(arrays, axes, batched, strict=True)]
        results = _bind(longer, **params | {"batched": flags, "size": int(np.prod(outer))})
        return [result.reshape(*outer, *result.shape[1:]) for result in results]

    results = meshes.on_batch_shards(on_rows, operands, axes)
    if meshes.involved(operands):
        return results, [0] * len(results)
    # What the whole batch shares, such as its times, must stay shared for the work that follows.
    varies = dependent(params["program"].jaxpr, [axis is not None for axis in axes])
    out = [
        0 if varies[k] or not len(x) else None for k, x in zip(params["kept"], results, strict=True)
    ]
    return [x[0] if axis is None else x for x, axis in zip(results, out, strict=True)], out


def _gains_alone(jaxpr: core.Jaxpr) -> bool:
    """Whether it nests loops of small steps, as an integrator does, or is long and not large."""
    largest: dict[int, int] = {}
    for equation, depth in (equations := list(nested_equations(jaxpr))):
        if not inner_jaxprs(equation):
            sizes = (getattr(x.aval, "size", 1) for x in (*equation.invars, *equation.outvars))
            largest[depth] = max([largest.get(depth, 0), *sizes])
    deepest = max(largest, default=0)
    long = len(equations) > _LONG and max(largest.values()) <= _LARGE
    return long or (deepest >= _NESTED and largest[deepest] <= _SMALL_STEP)


def _lower(
    context: mlir.LoweringRuleContext,
    function: Callable[..., Sequence[Array]],
    operands: Sequence[mlir.ir.Value],
) -> Sequence[mlir.ir.Value]:
    """Each device sees plain arrays, whatever mesh they belong to."""
    inputs, outputs = ([*map(meshes.local_type, x)] for x in (context.avals_in, context.avals_out))
    with meshes.without_mesh(), jax.enable_x64(True):
        lower = mlir.lower_fun(function, multiple_results=True)
        return lower(context.replace(avals_in=inputs, avals_out=outputs), *operands)


def _lower_plainly(
    context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, **params: Unpack[_Params]
) -> Sequence[mlir.ir.Value]:
    return _lower(context, functools.partial(_Call.plain, **params), operands)


def _lower_for_cpu(
    context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, **params: Unpack[_Params]
) -> Sequence[mlir.ir.Value]:
    module, size, closed = context.module_context, params["size"], params["program"].jaxpr
    suited = (
        (size or _gains_alone(closed.jaxpr))
        and meshes.is_local(module.axis_context)
        and not module.lowering_parameters.for_export
        and not any(map(is_key, context.avals_out))
    )
    if not suited or not (kernel := admit(closed, params["batched"], params["kept"]).kernel):
        return _lower_plainly(context, *operands, **params)

    def by_kernel(*arrays: Array) -> list[Array]:
        return [x if size else x[0] for x in ffi.call(kernel, size or 1, arrays)]

    return _lower(context, by_kernel, operands)


_call = _Call("vectorised")
_call.def_impl(lambda *arrays, **params: jax.jit(functools.partial(_call.bind, **params))(*arrays))
_call.def_abstract_eval(_types)
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
partial_eval.dce_rules[_call] = _without_unused
batching.primitive_batchers[_call] = _batch
mlir.register_lowering(_call, _lower_plainly)
mlir.register_lowering(_call, _lower_for_cpu, platform="cpu")
