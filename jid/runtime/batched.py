"""`Batched`: a function of one trial, run in the chunks and the code that suit a device."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
from jaxtyping import PyTree

from jid.runtime.arrays import is_key
from jid.runtime.batches import batch_size
from jid.runtime.caching import jit
from jid.runtime.devices import Devices, cores, power_within
from jid.runtime.traces import equations, type_of, without_collecting
from jid.runtime.vector.admission import admit
from jid.runtime.vector.kernel import Interruption

OnBatch = Callable[[PyTree, PyTree], PyTree]

# Vector code: the trials in a chunk for each core, and the bytes of their inputs and results.
_PER_CORE, _CHUNK_BYTES = 512, 64 << 20
# XLA on a CPU: the most trials in a chunk, and the bytes of its largest array.
_CPU_LANES, _CPU_BYTES = 64, 32 << 20
# An accelerator: enough trials to fill a large one several times over, and few enough to be quick.
_MOST_LANES = 1 << 18
# A chunk that costs it little, and is wide enough to show the memory that a trial takes.
NARROW_LANES = 1 << 10
# Two chunks are in flight at a time, and the allocator needs room.
_MEMORY_SHARE = 0.3
# Before anything is compiled, this many arrays like the largest are taken to live at once.
_COPIES = 12
_LAPACK = frozenset(
    {"cholesky", "eig", "eigh", "lu", "qr", "schur", "svd", "triangular_solve", "tridiagonal_solve"}
)


class Batched:
    """`function(member)` for members like this one. Its arrays are arguments, not constants.

    With a `kernel`, a chunk may have any size. Otherwise each size compiles, and the `refusal` may
    say why there is none.
    """

    @without_collecting()
    def __init__(self, function: PyTree, member: PyTree, devices: Devices) -> None:
        self.function, self.member = function, member
        self._arrays = jax.tree.leaves(eqx.filter(function, eqx.is_array))
        traced = _called.trace(function, member)
        self._results, self.kernel, self.refusal = traced.out_info[0], None, ""
        self.interruption = Interruption()
        if devices.lone_cpu and not any(map(is_key, jax.tree.leaves(self._results))):
            batched = [False] * len(self._arrays) + [True] * len(jax.tree.leaves(member))
            self.kernel, self.refusal = admit(traced.jaxpr, batched)
        # jaxlib 0.10 deadlocks if batches of the user's own factorisations overlap.
        names = (equation.primitive.name for equation in equations(traced.jaxpr.jaxpr))
        risky = not self.kernel and devices.cpu and jax.__version_info__ < (0, 11)
        self.alone = risky and not _LAPACK.isdisjoint(names)
        lone = self.alone and not devices.several_hosts
        self.devices = Devices(devices.members[:1]) if lone else devices

    def lanes(self, count: int) -> int:
        """The members in each device's chunk, for a study of this `count`."""
        if not self.kernel:
            return chunk_size(each, self.function, self.member, self.devices, count)
        return vector_lanes((self.member, self._results))

    @property
    def workers(self) -> int:
        """How many chunks should be under way at once."""
        if self.alone or self.devices.several_hosts:
            return 1
        # One XLA computation keeps about one core busy. Else the host works on the chunk before.
        plain = self.devices.cpu and not self.kernel
        return max(cores() // self.devices.size, 1) if plain else 2

    def __call__(self, batch: PyTree) -> PyTree:
        if not self.kernel:
            return self.devices.run(each, self.function, batch)
        arrays = *self._arrays, *jax.tree.leaves(batch)
        results = self.kernel(batch_size(batch), *arrays, interruption=self.interruption)
        return jax.tree.unflatten(jax.tree.structure(self._results), results)


def each(function: PyTree, batch: PyTree) -> PyTree:
    return jax.vmap(functools.partial(_called, function))(batch)


def vector_lanes(arrays: PyTree) -> int:
    """The members in a chunk of vector code, of which each has such `arrays`."""
    entries = sum(leaf.size for leaf in jax.tree.leaves(arrays))
    return power_within(min(_PER_CORE * cores(), _CHUNK_BYTES / (8 * entries)))


def chunk_size(
    function: OnBatch, shared: PyTree, member: PyTree, devices: Devices, count: int
) -> int:
    """For XLA. A CPU's chunk fits its cache, and an accelerator's its memory, once compiled."""

    def batch(lanes: int) -> PyTree:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((lanes, *x.shape), x.dtype), member)

    lanes = _CPU_LANES if devices.cpu else NARROW_LANES
    traced = eqx.filter_make_jaxpr(function)(shared, batch(lanes))[0]
    sizes = (type_of(x).size for equation in equations(traced.jaxpr) for x in equation.outvars)
    # An array that all members share does not grow with the chunk.
    largest = 8 * max((size for size in sizes if size and size % lanes == 0), default=1)
    room = _CPU_BYTES * _COPIES if devices.cpu else _MEMORY_SHARE * devices.memory
    guess = power_within(lanes * room / (_COPIES * largest))
    narrow = min(lanes, guess)
    if devices.cpu:
        return narrow
    # Powers of two, and past a narrow chunk of four, so that like studies share compiled code.
    needed = 1
    while needed * devices.size < count and needed < _MOST_LANES:
        needed *= 2 if needed < NARROW_LANES else 4
    if needed <= narrow:
        return needed
    # Measure a program that runs anyway: the study's own if it is likely to fit, or its pilot's.
    measured = needed if needed <= guess else narrow
    footprint = devices.footprint(function, shared, batch(measured))
    return min(power_within(measured * room / footprint), needed)


@jit
def _called(function: PyTree, member: PyTree) -> PyTree:
    return function(member)
