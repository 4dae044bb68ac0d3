"""Work with no batch to share out runs on the CPU: on a GPU it is a long chain of tiny kernels."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jid.runtime.arrays import is_key, is_traced
from jid.runtime.compiling import is_outermost
from jid.runtime.devices import default_device

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@contextlib.contextmanager
def serially() -> Iterator[None]:
    """Make the host's CPU the default device. Under `jit`, `vmap` or `grad` nothing changes.

    The arrays made here are committed to no device, so they mix with those on any other.
    """
    with contextlib.ExitStack() as stack:
        if is_outermost() and (cpu := _host_cpu()) and cpu != default_device():
            stack.enter_context(jax.default_device(cpu))
        yield


def serial(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Call a function of pytrees `serially`, even if their arrays are committed elsewhere."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        leaves, structure = jax.tree.flatten((arguments, options))
        if is_traced(leaves) or not is_outermost():
            return function(*arguments, **options)
        with serially():
            if any(map(_is_committed, leaves)):
                arguments, options = jax.tree.unflatten(structure, map(_released, leaves))
            return function(*arguments, **options)

    return call


@functools.cache
def _host_cpu() -> jax.Device | None:
    try:
        return jax.local_devices(backend="cpu")[0]
    # JAX_PLATFORMS may leave the CPU out.
    except RuntimeError:
        return None


def _is_committed(leaf: PyTree) -> bool:
    return isinstance(leaf, Array) and leaf.committed


def _released(leaf: PyTree) -> PyTree:
    """A copy that follows the default device. `device_put` to the CPU would commit the results."""
    if not _is_committed(leaf):
        return leaf
    if is_key(leaf):
        data = _released(jax.random.key_data(leaf))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return jax.device_put(np.asarray(leaf))
