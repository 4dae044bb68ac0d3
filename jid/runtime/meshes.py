"""Arrays on a mesh of devices. jid's programs know of none: each device runs them on its part."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax._src.config import _check_vma
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """A context in which to trace what one device does with its own arrays."""
    # A user's function may still close over an array that varies under `shard_map`.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), _check_vma(False):
        yield


def involved(tree: PyTree) -> bool:
    meshes = (
        jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)
    )
    return not all(mesh.empty for mesh in (jax.sharding.get_abstract_mesh(), *meshes))


def local_type(array: Array | jax.core.AbstractValue) -> ShapedArray:
    aval = array if isinstance(array, ShapedArray) else jax.typeof(array)
    return ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)


def local_shape(array: Array) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def alike(arrays: Sequence[Array]) -> list[Array]:
    """Whole on each device, and under `shard_map` all varying over the same axes."""
    avals = [jax.typeof(array) for array in arrays]
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    found = []
    for array, aval in zip(arrays, avals, strict=True):
        if any(aval.sharding.spec):
            array = jax.sharding.reshard(array, NamedSharding(aval.sharding.mesh, PartitionSpec()))
        if missing := varying - aval.manual_axis_type.varying:
            array = jax.lax.pcast(array, tuple(missing), to="varying")
        found.append(array)
    return found


def type_beside(
    operands: Sequence[ShapedArray], shape: Sequence[int], like: ShapedArray
) -> ShapedArray:
    """The type of a result of operands that are `alike`."""
    found = ShapedArray(shape, like.dtype, weak_type=like.weak_type)
    for operand in operands:
        if not (mesh := operand.sharding.mesh).empty:
            whole = NamedSharding(mesh, PartitionSpec())
            return found.update(sharding=whole, manual_axis_type=operand.manual_axis_type)
    return found


def on_batch_shards(
    function: Callable[..., list[Array]], arrays: Sequence[Array], axes: Sequence[int | None]
) -> list[Array]:
    """`function` takes a batch along these `axes`, and returns one along the first."""
    shardings = [jax.typeof(array).sharding for array in arrays]
    spread = [(s.mesh, s.spec[k]) for s, k in zip(shardings, axes, strict=True) if k is not None]
    mesh, names = max(spread, key=lambda pair: bool(pair[1]))
    if not names:
        return function(*arrays)
    specs = [PartitionSpec() if k is None else PartitionSpec(*[None] * k, names) for k in axes]

    with jax.sharding.use_abstract_mesh(mesh):
        pairs = zip(arrays, specs, strict=True)
        placed = [jax.sharding.reshard(x, spec) if x.size else x for x, spec in pairs]
        return on_shards(function, mesh, placed, specs, PartitionSpec(names))


def on_shards(
    function: Callable[..., PyTree],
    mesh: Mesh | AbstractMesh,
    arguments: Sequence[PyTree],
    specs: Sequence[PartitionSpec],
    result: PartitionSpec,
    check_vma: bool = True,
) -> PyTree:
    """`shard_map` for any pytrees. An empty array would crash jax 0.11, so it is made inside."""
    filled, rest = eqx.partition(tuple(arguments), lambda x: eqx.is_array(x) and x.size > 0)

    def blank(spec: PartitionSpec, leaf: PyTree) -> PyTree:
        if not eqx.is_array(leaf):
            return leaf
        return jnp.zeros(NamedSharding(mesh, spec).shard_shape(leaf.shape), leaf.dtype)

    def on_shard(*parts: PyTree) -> PyTree:
        pairs = zip(specs, rest, strict=True)
        blanks = tuple(jax.tree.map(functools.partial(blank, spec), tree) for spec, tree in pairs)
        return function(*eqx.combine(parts, blanks))

    return jax.shard_map(
        on_shard, mesh=mesh, in_specs=tuple(specs), out_specs=result, check_vma=check_vma
    )(*filled)


def is_local(context: mlir.AxisContext) -> bool:
    """Whether XLA leaves what is lowered here on one device, or on each."""
    if isinstance(context, mlir.SPMDAxisContext):
        return context.manual_axes == set(context.mesh.axis_names)
    return getattr(context, "num_devices", None) == 1
