"""Rewrite a function of a short vector as one of separate scalars.

A user's field slices, rolls and stacks its state. Batched over trials, each of those moves whole
arrays and keeps a GPU from fusing a Runge–Kutta step into one kernel. Here they happen
once, while tracing, on arrays of indices; only arithmetic is left. Whatever has no rule here is
stacked and run as it was written, so the result is always the same function.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jaxtyping import PyTree

from jid.runtime.arrays import NumArray
from jid.runtime.traces import bind, interpret, type_of
from jid.runtime.vector.elementwise import ELEMENTWISE

# The fraction that tells a label from a value filled in out of bounds.
_MARK = 0.5 + 2**-30

# Operations that only move entries, with the number of operands that are data and not indices.
_MOVES: dict[str, int | None] = {
    **dict.fromkeys(["broadcast_in_dim", "reshape", "rev", "slice", "split", "squeeze"], 1),
    **dict.fromkeys(["tile", "transpose", "unstack", "dynamic_slice", "gather"], 1),
    **dict.fromkeys(["concatenate", "stack"], None),
    **dict.fromkeys(["pad", "dynamic_update_slice"], 2),
}
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}


def scalarized(function: Callable[[Array], PyTree], entries: Sequence[Array]) -> list[Array]:
    """The entries of every output of `function(jnp.stack(entries))`, in order."""
    closed = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((len(entries),), entries[0].dtype))
    outputs = _interpret(closed, [_boxed(entries, (len(entries),))])
    return [entry for output in outputs for entry in _apart(output).flat]


def _interpret(closed: ClosedJaxpr, arguments: Sequence[NumArray]) -> list[NumArray]:
    """Evaluate a jaxpr whose values are arrays, or object arrays of scalars."""
    return interpret(closed.jaxpr, [*closed.consts, *arguments], _apply)


def _apply(equation: JaxprEqn, operands: list[NumArray]) -> Sequence[NumArray]:
    name = equation.primitive.name
    if name in _CALLS:
        return _interpret(equation.params[_CALLS[name]], operands)
    filled = all(type_of(v).size for v in [*equation.invars, *equation.outvars])
    if filled and any(map(_is_apart, operands)):
        results = _by_entry(equation, operands)
        if results is not None:
            return results
    operands = [_together(operand) for operand in operands]
    if any(isinstance(operand, jax.core.Tracer) for operand in operands) or equation.effects:
        return bind(equation, operands)
    # Indices must be known in order to be followed.
    with jax.ensure_compile_time_eval():
        return bind(equation, operands)


def _by_entry(equation: JaxprEqn, operands: list[NumArray]) -> Sequence[NumArray] | None:
    name, shape = equation.primitive.name, type_of(equation.outvars[0]).shape
    if name in ELEMENTWISE or name in ("copy", "stop_gradient"):
        columns = [np.broadcast_to(_apart(operand), shape).flat for operand in operands]
        return [_boxed([bind(equation, row)[0] for row in zip(*columns, strict=True)], shape)]
    if name in _MOVES:
        return _move(equation, operands, range(len(operands))[: _MOVES[name]])
    if name == "scatter":
        return _move(equation, operands, [0, 2])
    if name == "reduce_sum":
        return [_sum(_apart(operands[0]), equation.params["axes"], shape)]
    if name == "dot_general":
        return _contract(equation, *map(_apart, operands))
    return None


def _move(
    equation: JaxprEqn, operands: list[NumArray], data: Sequence[int]
) -> list[NumArray] | None:
    """Run the operation on the positions of the entries, and look the entries up."""
    indices = [operand for place, operand in enumerate(operands) if place not in data]
    if any(_is_apart(index) or isinstance(index, jax.core.Tracer) for index in indices):
        return None
    pool: list[Array] = []
    labelled = list(operands)
    for place in data:
        entries = _apart(operands[place])
        labelled[place] = len(pool) + _MARK + np.arange(entries.size).reshape(entries.shape)
        pool += entries.flat
    if type_of(equation.outvars[0]).dtype != np.float64:
        return None
    with jax.ensure_compile_time_eval():
        moved = [np.asarray(labels) for labels in bind(equation, labelled)]
    if not all((labels % 1 == _MARK).all() for labels in moved):
        return None
    return [_boxed([pool[int(label)] for label in labels.flat], labels.shape) for labels in moved]


def _contract(equation: JaxprEqn, left: np.ndarray, right: np.ndarray) -> list[NumArray] | None:
    (left_axes, right_axes), batch = equation.params["dimension_numbers"]
    out = type_of(equation.outvars[0])
    mixed = any(type_of(variable).dtype != out.dtype for variable in equation.invars)
    if batch[0] or mixed:
        return None
    rows, columns = _last(left, left_axes), _last(right, right_axes)
    pairs = itertools.product(rows, columns)
    return [_boxed([_total(map(operator.mul, row, column)) for row, column in pairs], out.shape)]


def _sum(entries: np.ndarray, axes: Sequence[int], shape: tuple[int, ...]) -> np.ndarray:
    return _boxed([_total(row) for row in _last(entries, axes)], shape)


def _last(entries: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """A matrix whose rows run over `axes`."""
    moved = np.moveaxis(entries, axes, range(entries.ndim - len(axes), entries.ndim))
    return moved.reshape(-1, int(np.prod([entries.shape[axis] for axis in axes])))


_total = functools.partial(functools.reduce, operator.add)


def _boxed(entries: Sequence[NumArray], shape: tuple[int, ...]) -> np.ndarray:
    box = np.empty(len(entries), dtype=object)
    for index, entry in enumerate(entries):
        box[index] = entry
    return box.reshape(shape)


def _is_apart(value: NumArray) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _apart(value: NumArray) -> np.ndarray:
    if not isinstance(value, jax.core.Tracer):
        known = np.asarray(value)
        return _boxed(list(known.flat), known.shape)
    return _boxed([value[index] for index in np.ndindex(value.shape)], value.shape)


def _together(value: NumArray) -> NumArray:
    if not _is_apart(value):
        return value
    return jnp.stack(list(np.ravel(value))).reshape(value.shape) if value.ndim else value.item()
