"""The few operations that NumPy and JAX spell differently.

With these and `namespace`, numerical code is written once. On known values it runs in NumPy, and
compiles nothing; on traced ones the same lines become a JAX program.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import TypeVar, cast

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree
from scipy.ndimage import correlate1d

from jid.runtime.arrays import NumArray, SameArray, is_traced, namespace
from jid.runtime.devices import one_blas_thread
from jid.runtime.vector.primitive import vectorised

Tree = TypeVar("Tree")
Function = TypeVar("Function", bound=Callable[..., object])

# Below this many entries, BLAS's threads only get in the way.
_THREADED_ENTRIES = 1_000_000


def on_host(tree: Tree) -> Tree:
    if namespace(*jax.tree.leaves(tree)) is np:
        return tree
    return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, Array) else leaf, tree)


def on_device(tree: Tree) -> Tree:
    """With JAX's arrays for NumPy's. Known values stay known, even under `jit`."""
    leaves, structure = jax.tree.flatten(tree)
    hosted = {k: leaf for k, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | np.generic)}
    with jax.ensure_compile_time_eval():
        moved = jax.device_put(hosted) if hosted else {}
    return jax.tree.unflatten(structure, [moved.get(k, leaf) for k, leaf in enumerate(leaves)])


def host_or_jit(function: Function) -> Function:
    """Run in NumPy if all arguments are known, and compiled otherwise."""
    compiled = eqx.filter_jit(vectorised(function))

    @functools.wraps(function)
    def call(*arguments: PyTree) -> PyTree:
        leaves = jax.tree.leaves(arguments)
        if is_traced(leaves):
            return compiled(*arguments)
        small = all(getattr(leaf, "size", 1) < _THREADED_ENTRIES for leaf in leaves)
        # As under `jit`, what is not finite ends as a status.
        with np.errstate(all="ignore"), one_blas_thread() if small else contextlib.nullcontext():
            return function(*on_host(arguments))

    return cast(Function, call)


def stop_gradient(tree: Tree) -> Tree:
    if not is_traced(tree):
        return tree
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def surely(condition: ArrayLike) -> bool:
    """Whether a condition is known to hold. It only ever skips work that would change nothing."""
    return not isinstance(condition, Array) and bool(condition)


def if_any(condition: ArrayLike, then: Callable[[], Tree], otherwise: Callable[[], Tree]) -> Tree:
    """A branch that stays one under `vmap`, where the whole batch takes it if any member does."""
    if isinstance(condition, Array):
        return jax.lax.cond(eqxi.unvmap_any(condition), then, otherwise)
    return then() if condition else otherwise()


def while_loop(
    going: Callable[[Tree], ArrayLike], step: Callable[[Tree], Tree], state: Tree
) -> Tree:
    """Traced if the first `state` holds any JAX array."""
    if namespace(*jax.tree.leaves(state)) is jnp:
        return jax.lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def repeated(step: Callable[[Tree], Tree], state: Tree, count: int) -> Tree:
    if count > 1 and is_traced(state):
        return jax.lax.fori_loop(0, count, lambda _, state: step(state), state)
    for _ in range(count):
        state = step(state)
    return state


def mapped(function: Callable[[SameArray], NumArray], items: SameArray) -> SameArray:
    """The stacked results for the rows of an array, one after another."""
    if isinstance(items, Array) and len(items) > 1:
        return jax.lax.map(jax.checkpoint(function), items)
    return namespace(items).stack(list(map(function, items)))


def each(function: Callable[..., Tree], items: Mapping[str, tuple[PyTree, ...]]) -> dict[str, Tree]:
    """The result for each name's arguments, which have like shapes, so that JAX traces it once."""
    if len(items) < 2 or not is_traced(items):
        return {name: function(*arguments) for name, arguments in items.items()}
    results = jax.vmap(function)(*jax.tree.map(lambda *leaves: jnp.stack(leaves), *items.values()))
    return {name: jax.tree.map(itemgetter(k), results) for k, name in enumerate(items)}


def totals(values: NumArray, places: NumArray, size: int) -> NumArray:
    """The sum of the `values` that go to each of `size` places."""
    if namespace(values, places) is np:
        return np.bincount(places.ravel(), values.ravel(), size)
    return jax.ops.segment_sum(values.ravel().astype(float), places.ravel(), size)


def correlate(values: NumArray, taps: np.ndarray) -> NumArray:
    """An odd number of taps, centred on each entry of the last axis, with zeros past its ends."""
    if namespace(values) is np:
        return correlate1d(values, taps, mode="constant")
    # A pad would be checked anew at every tap.
    margin = jnp.zeros((*values.shape[:-1], len(taps) // 2))
    padded = jnp.concatenate([margin, values, margin], axis=-1)
    if np.ptp(taps) == 0:
        ones = [1] * values.ndim
        window = [*ones[1:], len(taps)]
        return taps[0] * jax.lax.reduce_window(padded, 0.0, jax.lax.add, window, ones, "VALID")
    terms = (tap * padded[..., k : k + values.shape[-1]] for k, tap in enumerate(taps.tolist()))
    return functools.reduce(jnp.add, terms)
