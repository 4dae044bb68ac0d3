"""`jit` for calls that take the user's own functions, which come and go."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

import equinox as eqx
import equinox.internal as eqxi
import jax
from jax import Array
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

Result = TypeVar("Result")
# For each leaf of the arguments, its type and its value, or None for an array.
Fixed = tuple[tuple[object, object] | None, ...]

# JAX itself would keep thousands of traces, at megabytes each, and every new closure makes one.
KEPT_TRACES = 16


class jit(Generic[Result]):
    """Like `equinox.filter_jit`, but it keeps only what it compiled for its latest arguments.

    It traces the arrays among the arguments. All the rest says which program to run.
    """

    def __init__(
        self, function: Callable[..., Result], options: Mapping[str, object] | None = None
    ) -> None:
        functools.update_wrapper(self, function, updated=())

        @functools.lru_cache(KEPT_TRACES)
        def program(fixed: Fixed, structure: PyTreeDef) -> jax.stages.Wrapped:
            def call(*arrays: Array) -> tuple[PyTree, eqxi.Static]:
                given = iter(arrays)
                leaves = (next(given) if leaf is None else leaf[1] for leaf in fixed)
                found, rest = eqx.partition(function(*structure.unflatten(leaves)), eqx.is_array)
                return found, eqxi.Static(rest)

            call.__name__ = call.__qualname__ = function.__name__
            return jax.jit(call, compiler_options=dict(options or {}) or None)

        self._program = program

    def __call__(self, *arguments: PyTree) -> Result:
        program, arrays = self._split(arguments)
        found, rest = program(*arrays)
        return eqx.combine(found, rest.value)

    def trace(self, *arguments: PyTree) -> jax.stages.Traced:
        """Shapes may stand for arrays. The first part of its result holds the function's arrays."""
        program, arrays = self._split(arguments)
        return program.trace(*arrays)

    def _split(self, arguments: Sequence[PyTree]) -> tuple[jax.stages.Wrapped, list[Array]]:
        leaves, structure = jax.tree.flatten(arguments)
        # With its type, 1 is not mistaken for 1.0.
        fixed: Fixed = tuple(None if _is_array(x) else (type(x), x) for x in leaves)
        return self._program(fixed, structure), list(filter(_is_array, leaves))


def _is_array(leaf: object) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
