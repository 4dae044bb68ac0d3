"""`Kernel`: a traced function of one trial, compiled by LLVM and run over a batch on all cores."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jax.extend.core import ClosedJaxpr

from jid.runtime.arrays import NumArray
from jid.runtime.devices import awaited, cores
from jid.runtime.traces import without_collecting
from jid.runtime.vector.arrays import ALIGNMENT
from jid.runtime.vector.graph import as_numbers, graph_of
from jid.runtime.vector.machine import machine_code
from jid.runtime.vector.scalars import LANES, Untranslatable
from jid.runtime.vector.translate import ALARM, STATUS, translate

SWITCH = "JID_VECTOR_CODE"
# Past these, a vector of trials no longer fits any cache, or XLA compiles as fast.
_LARGEST_WORKSPACE, _LONGEST_TEXT = 256 << 20, 20 << 20
_HUGE_PAGE = 2 << 20
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)
_INTERRUPTED = ALARM + 1

_thread = threading.local()


class Interruption:
    """As a context, an exception in it ends the kernels that other threads have called with it."""

    def __init__(self) -> None:
        self._jobs: dict[int, np.ndarray] = {}
        self._status = 0

    def __enter__(self) -> None:
        self._status = 0

    def __exit__(self, exception: type[BaseException] | None, *_: object) -> None:
        self._status = _INTERRUPTED if exception else 0
        for job in self._jobs.copy().values():
            job[STATUS] = job[STATUS] or self._status

    @contextlib.contextmanager
    def job(self, count: int) -> Iterator[np.ndarray]:
        """An exception in the calling thread, as after Ctrl-C, ends the job too."""
        job = np.array([0, count, 0], np.int64)
        self._jobs[id(job)] = job
        job[STATUS] = self._status
        try:
            yield job
        finally:
            self._jobs.pop(id(job))[STATUS] = _INTERRUPTED


class Kernel:
    """Call it with the count of trials and the arguments. Those `batched` have a row for each.

    It returns the results that are `kept`, by default all.
    """

    def __init__(
        self, closed: ClosedJaxpr, batched: Sequence[bool], kept: Sequence[int] | None = None
    ) -> None:
        # The workspace is handed out as arrays die, so the collector would make the text vary.
        with without_collecting():
            graph = graph_of(closed, batched, kept)
            text, self.constants, workspace, alarms = translate(graph)
        if workspace > _LARGEST_WORKSPACE or len(text) > _LONGEST_TEXT:
            raise Untranslatable("so large a trial")
        self.workspace = workspace + -workspace % ALIGNMENT
        self.alarm = (
            f"A check by equinox.error_if failed, at {' or '.join(alarms)}. "
            f"For its own message, run again with the environment variable {SWITCH}=0."
        )
        self._inputs = list(zip((value.kind for value in graph.inputs), batched, strict=True))
        self.outputs = [value.kind for value in graph.outputs]
        self.code = machine_code(text)

    def __call__(
        self, count: int, *arguments: NumArray, interruption: Interruption | None = None
    ) -> list[np.ndarray]:
        inputs = []
        for argument, (kind, batched) in zip(arguments, self._inputs, strict=True):
            # The code reads through bare pointers, so nothing else may reach it.
            inputs.append(as_numbers(argument).astype(kind.dtype, copy=False))
            assert inputs[-1].shape == ((count, *kind.shape) if batched else kind.shape)
        results = [np.empty((count, *kind.shape), kind.dtype) for kind in self.outputs]
        arrays = [*results, *inputs, *self.constants]
        with (interruption or Interruption()).job(count) as job:
            work, threads = functools.partial(self._work, arrays, job), threads_for(count)
            if threads == 1 and interruption is None:
                work()
            else:
                # A thread that only waits can hear Ctrl-C.
                for task in [_pool().submit(work) for _ in range(threads)]:
                    awaited(task)
            if job[STATUS]:
                raise RuntimeError(self.alarm if job[STATUS] == ALARM else "It was interrupted.")
        return results

    def _work(self, arrays: list[np.ndarray], job: np.ndarray) -> None:
        pointers = np.array([array.ctypes.data for array in arrays], np.uintp)
        run = _SIGNATURE(self.code.address)
        run(pointers.ctypes.data, _workspace(self.workspace), job.ctypes.data)


def threads_for(count: int) -> int:
    return max(min(cores(), -(-count // LANES)), 1)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores())


def _workspace(size: int) -> int:
    """The address of this thread's own memory, which it keeps so that no page is new."""
    # NumPy asks for huge pages for an array of two. Whole ones spread evenly over the cache.
    room = size + -size % _HUGE_PAGE + _HUGE_PAGE
    if len(getattr(_thread, "memory", ())) < room:
        _thread.memory = np.empty(room, np.uint8)
    address = _thread.memory.ctypes.data
    return address + -address % _HUGE_PAGE
