"""`vectorised`: a function that runs as vector code when a CPU meets it under `vmap`.

Called alone, it is translated too where XLA would spend its time compiling, or between operations.
Otherwise it is the same function as before: on a GPU, on several devices, when it is differentiated
or exported, and when it holds something that has no translation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jid.runtime.arrays import is_key, is_traced
from jid.runtime.devices import on_cpu
from jid.runtime.traces import nested_equations
from jid.runtime.vector.kernel import kernel_of

Function = TypeVar("Function", bound=Callable[..., Any])

# With no batch to fill a vector, XLA is faster on arrays of more entries than this.
_SMALL_STEP = 512
# Blocks, their steps, and a step's stages.
_NESTED = 3
# XLA takes seconds to compile so many operations, and gains little below so many entries.
_LONG, _LARGE = 2_000, 1 << 23


def vectorised(function: Function) -> Function:
    """Put it inside `jit`, which keeps the trace and so the compiled code."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if not (is_traced(arguments) and on_cpu() and jax.sharding.get_abstract_mesh().empty):
            return function(*arguments)
        closed, shapes, static = eqx.filter_make_jaxpr(function)(*arguments)
        arrays = jax.tree.leaves(eqx.filter(arguments, eqx.is_array))
        if is_traced(closed.consts):
            # What the function closes over may be part of the batch, too.
            opened = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, closed.jaxpr))
            closed, arrays = opened(closed.consts, *arrays), [*closed.consts, *arrays]
        if closed.effects:
            results = core.jaxpr_as_fun(closed)(*arrays)
        else:
            results = _call.bind(*arrays, jaxpr=closed, batched=(False,) * len(arrays), size=0)
        return eqx.combine(jax.tree.unflatten(jax.tree.structure(shapes), results), static)

    return cast(Function, call)


class _Call(core.Primitive):
    """With a `size`, the `batched` operands and all results have that many rows."""

    multiple_results = True

    def is_high(self, *_: Any, **__: Any) -> bool:
        """JAX need not expand the composite operations inside: both lowerings do."""
        return False

    @staticmethod
    def plain(*operands: Any, jaxpr: Any, batched: Sequence[bool], size: int) -> Any:
        function = core.jaxpr_as_fun(jaxpr)
        axes = tuple(0 if own else None for own in batched)
        return (jax.vmap(function, axes) if size else function)(*operands)


def _shapes(*_: Any, jaxpr: Any, batched: Sequence[bool], size: int) -> list[Any]:
    if not size:
        return list(jaxpr.out_avals)
    return [
        jax.core.ShapedArray((size, *own.shape), own.dtype, weak_type=own.weak_type)
        for own in jaxpr.out_avals
    ]


def _derivative(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = {k: own for k, own in enumerate(tangents) if not isinstance(own, ad.Zero)}

    def of(moved: dict[int, Any]) -> Any:
        return _Call.plain(*(moved.get(k, own) for k, own in enumerate(primals)), **params)

    results, changes = jax.jvp(of, ({k: primals[k] for k in moving},), (moving,))
    whole = (own.dtype == jax.dtypes.float0 for own in changes)
    return results, [ad.Zero(jax.typeof(own)) if next(whole) else own for own in changes]


def _batch(operands: Any, axes: Any, *, jaxpr: Any, batched: Sequence[bool], size: int) -> Any:
    """A batch of batches is one longer batch."""
    count = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    outer = (count, size) if size else (count,)

    def merged(x: Any, axis: int | None, inner: bool) -> Any:
        if axis is None and not inner:
            return x
        x = x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        x = x[:, None] if size and not inner else x
        rest = x.shape[len(outer) :]
        return jnp.broadcast_to(x, outer + rest).reshape(np.prod(outer), *rest)

    if not count:
        plain = functools.partial(_Call.plain, jaxpr=jaxpr, batched=batched, size=size)
        return jax.vmap(plain, tuple(axes))(*operands), [0] * len(jaxpr.out_avals)
    flags = tuple(own or axis is not None for own, axis in zip(batched, axes, strict=True))
    longer = map(merged, operands, axes, batched)
    results = _call.bind(*longer, jaxpr=jaxpr, batched=flags, size=int(np.prod(outer)))
    return [own.reshape(*outer, *own.shape[1:]) for own in results], [0] * len(results)


def _gains_alone(jaxpr: Any) -> bool:
    """Whether it nests loops of small steps, as an integrator does, or is long and not large."""
    largest: dict[int, int] = {}
    for equation, depth in (equations := list(nested_equations(jaxpr))):
        if not any(core.jaxprs_in_params(equation.params)):
            sizes = (getattr(own.aval, "size", 1) for own in (*equation.invars, *equation.outvars))
            largest[depth] = max([largest.get(depth, 0), *sizes])
    deepest = max(largest, default=0)
    long = len(equations) > _LONG and max(largest.values()) <= _LARGE
    return long or (deepest >= _NESTED and largest[deepest] <= _SMALL_STEP)


_lower_plainly = mlir.lower_fun(_Call.plain, multiple_results=True)


def _lower_for_cpu(context: Any, *operands: Any, **params: Any) -> Any:
    module, avals = context.module_context, [*context.avals_in, *context.avals_out]
    size = params["size"]
    suited = (
        (size or _gains_alone(params["jaxpr"].jaxpr))
        and getattr(module.axis_context, "num_devices", None) == 1
        and not module.lowering_parameters.for_export
        and not any(map(is_key, avals))
    )
    if not suited or not (kernel := kernel_of(params["jaxpr"], params["batched"])):
        return _lower_plainly(context, *operands, **params)
    return mlir.emit_python_callback(
        context,
        lambda *arrays: tuple(x if size else x[0, ...] for x in kernel(size or 1, *arrays)),
        None,
        operands,
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
        returns_token=False,
    )[0]


_call = _Call("vectorised")
_call.def_impl(_Call.plain)
_call.def_abstract_eval(_shapes)
ad.primitive_jvps[_call] = _derivative
batching.primitive_batchers[_call] = _batch
mlir.register_lowering(_call, _lower_plainly)
mlir.register_lowering(_call, _lower_for_cpu, platform="cpu", cacheable=False)
