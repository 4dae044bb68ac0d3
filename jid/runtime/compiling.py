"""`jit` for calls that are usually made once, where compiling takes far longer than running."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.extend
from jaxtyping import PyTree

from jid.runtime.caching import jit
from jid.runtime.devices import on_cpu

Function = TypeVar("Function", bound=Callable[..., object])

# Unoptimised code compiles three times as fast and runs half as fast: a gain up to about this size.
_SMALL_ENTRIES = 1_000_000
_PLAIN_EMITTERS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}

with jax.core.eval_context():
    _UNTRANSFORMED = jax.extend.core.get_opaque_trace_state()


def is_outermost() -> bool:
    """Whether no `jit`, `vmap` or `grad` is under way."""
    return jax.extend.core.get_opaque_trace_state() == _UNTRANSFORMED


def fast_compile_options(level: int) -> dict[str, int | bool]:
    return {"xla_backend_optimization_level": level, **_PLAIN_EMITTERS}


def fast_compile_jit(function: Function, level: int = 0) -> Function:
    """`jit`, with less optimisation for a small, outermost call on a CPU."""
    options = fast_compile_options(level)
    careful = jit(function)
    fast = jit(function, options)

    @functools.wraps(function)
    def call(*arguments: PyTree) -> PyTree:
        entries = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(arguments))
        small = is_outermost() and entries < _SMALL_ENTRIES and on_cpu()
        return (fast if small else careful)(*arguments)

    return cast(Function, call)
