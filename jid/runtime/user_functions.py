"""Calling a user's function, so that it is traced once and has both modes of derivative."""

import functools
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jid.runtime import meshes
from jid.runtime.caching import jit
from jid.runtime.traces import PLACEMENTS, bind, equations, interpret


@jit
def call(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    return _call(function, *arguments)


def _call(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """A `custom_vjp` has no forward derivative, so it gets the transpose of its reverse one."""
    arrays, rest = eqx.partition((function, arguments), eqx.is_array)

    def of_arrays(arrays: PyTree) -> PyTree:
        function, arguments = eqx.combine(arrays, rest)
        return function(*arguments)

    closed, shapes = jax.make_jaxpr(of_arrays, return_shape=True)(arrays)
    run: Callable[..., PyTree] = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
    if any(equation.primitive.name == "custom_vjp_call" for equation in equations(closed.jaxpr)):
        plain, run = run, jax.custom_jvp(run)
        run.defjvp(functools.partial(_call, functools.partial(_transposed_pullback, plain)))
    results = run(closed.consts, *jax.tree.leaves(arrays))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _transposed_pullback(
    function: Callable[..., PyTree], primals: PyTree, tangents: PyTree
) -> tuple[PyTree, PyTree]:
    moving, fixed = eqx.partition(primals, eqx.is_inexact_array)
    results, pull = jax.vjp(lambda moved: function(*eqx.combine(moved, fixed)), moving)
    _, push = jax.vjp(pull, jax.tree.map(jnp.zeros_like, results))
    return results, push((eqx.filter(tangents, eqx.is_inexact_array),))[0]


class _Opened(eqx.Module):
    """A traced function, with what it closed over as arrays of its own."""

    constants: list[Array]
    jaxpr: core.Jaxpr = eqx.field(static=True)
    structure: PyTreeDef = eqx.field(static=True)

    def __call__(self, *arguments: PyTree) -> PyTree:
        arrays = jax.tree.leaves(eqx.filter(arguments, eqx.is_array))
        return self.structure.unflatten(_inlined(self.jaxpr, [*self.constants, *arrays]))


def off_mesh(function: Callable[..., PyTree], *example: PyTree) -> Callable[..., PyTree]:
    """One that closes over no array on a mesh, since jid's programs know of none."""
    arrays, rest = eqx.partition(example, eqx.is_array)
    with meshes.without_mesh():
        trace = jax.make_jaxpr(lambda x: function(*eqx.combine(x, rest)), return_shape=True)
        closed, shapes = trace(jax.tree.map(meshes.local_shape, arrays))
        if not meshes.involved(closed.consts):
            return function
    return _Opened(closed.consts, closed.jaxpr, jax.tree.structure(shapes))


def _inlined(jaxpr: core.Jaxpr, arrays: Sequence[Array]) -> list[Array]:
    """An inner `jit`, or a stated sharding, would keep the mesh that it was traced with."""

    def apply(equation: core.JaxprEqn, operands: list[Array]) -> list[Array]:
        if equation.primitive.name != "jit":
            placed = dict.fromkeys(PLACEMENTS & equation.params.keys())
            return bind(equation.replace(params=equation.params | placed), operands)
        inner = equation.params["jaxpr"]
        return _inlined(inner.jaxpr, [*inner.consts, *operands])

    return interpret(jaxpr, arrays, apply)
