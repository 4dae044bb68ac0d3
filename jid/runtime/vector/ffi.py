"""A kernel as a step of an XLA program, through XLA's foreign function interface (FFI).

One handler, itself machine code, serves all kernels. It finds each by the digest of its text, so a
program holds no address and can go into JAX's persistent cache. It runs on XLA's own threads, and
never enters Python. The places below count 64-bit words in the structures of `xla/ffi/api/c_api.h`.
"""

import ctypes
import functools
import mmap
import threading
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from jid.runtime.arrays import key_data
from jid.runtime.vector.arrays import ALIGNMENT
from jid.runtime.vector.code import Code
from jid.runtime.vector.kernel import Kernel, threads_for
from jid.runtime.vector.machine import MachineCode, machine_code
from jid.runtime.vector.scalars import INT, Place, Scalar, Variable
from jid.runtime.vector.translate import COUNT, NEXT, STATUS

TARGET = "jid_vector_code"

# XLA_FFI_CallFrame.
_EXTENSION, _API, _CONTEXT, _OPERAND_COUNT, _OPERANDS = 1, 2, 3, 7, 9
_RESULT_COUNT, _RESULTS, _FUTURE = 12, 14, 21
# XLA_FFI_Api, XLA_FFI_Buffer, and the version of them both that this follows, 0.3.
_CREATE_ERROR, _DESTROY_ERROR, _SCHEDULE, _CREATE_FUTURE, _FINISH, _FAIL = 6, 8, 17, 19, 20, 21
_DATA, _VERSION, _FAILED_PRECONDITION = 3, 3 << 32, 9
# The first operand, which ends with each result's bytes. Then the job at the start of the last
# result, which ends with the arrays' addresses.
_DIGEST, _TRIALS, _THREADS, _STRIDE, _FIRST_WORKSPACE, _SIZES = range(6)
_STARTED, _ENDED, _HEADER, _ENTRY, _ITS_API, _ITS_FUTURE, _ARRAYS = range(STATUS + 1, STATUS + 8)
# An entry in the list of kernels, which goes on after its digest.
_CODE, _ALARM, _EARLIER = range(1, 4)

# An array of this many bytes holds a huge page.
_HUGE = 4 << 20

_MISSING = ctypes.create_string_buffer(
    b"This program holds vector code of jid that was compiled in another process. "
    b"Use jax.export to store a program."
)
# A program may still be queued when its Python object dies, so its code is never freed.
_entries: dict[int, tuple[MachineCode, ctypes.Array[ctypes.c_char], np.ndarray]] = {}
_latest, _listing = np.zeros(1, np.int64), threading.Lock()


def call(kernel: Kernel, count: int, operands: Sequence[Array]) -> Sequence[Array]:
    """The traced counterpart of `kernel(count, *operands)`."""
    with _listing:
        _handler()
        if (code := kernel.code).digest not in _entries:
            alarm = ctypes.create_string_buffer(kernel.alarm.encode())
            entry = np.array([code.digest, code.address, ctypes.addressof(alarm), _latest[0]])
            _entries[code.digest], _latest[0] = (code, alarm, entry), entry.ctypes.data
    threads = threads_for(count)
    arrays = len(operands) + len(kernel.outputs) + len(kernel.constants)
    first = 8 * (_ARRAYS + arrays) + ALIGNMENT
    shapes = [jax.ShapeDtypeStruct((count, *kind.shape), kind.dtype) for kind in kernel.outputs]
    memory = jax.ShapeDtypeStruct((first + threads * kernel.workspace,), np.uint8)
    sizes = (shape.size * shape.dtype.itemsize for shape in (*shapes, memory))
    header = np.array([code.digest, count, threads, kernel.workspace, first, *sizes], np.int64)
    numbers = map(key_data, operands)
    return jax.ffi.ffi_call(TARGET, [*shapes, memory])(header, *numbers, *kernel.constants)[:-1]


@functools.cache
def _handler() -> MachineCode:
    handler, task = _Native(), _Native()
    _write_handler(handler)
    _write_task(task)
    code = machine_code(f"{handler.function('run')}\n{task.function('task')}")
    capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(code.address))
    jax.ffi.register_ffi_target(TARGET, capsule, platform="cpu")
    return code


class _Native(Code):
    """A function from one address to another. Addresses are whole numbers here."""

    def __init__(self) -> None:
        super().__init__()
        self.argument = Scalar(self, "%argument", INT, False)

    def function(self, name: str) -> str:
        body = f"define i64 @{name}({self.argument}) nounwind {{\n{self.text()}\nret i64 0\n}}"
        return "\n".join([body, *self.declarations])

    def number(self, instruction: str) -> Scalar:
        return Scalar(self, self.write(instruction), INT, False)

    def pointer(self, address: Place, word: Place = 0) -> str:
        (place,) = self.alike([address + 8 * word], INT)
        return f"ptr {self.write(f'inttoptr {place} to ptr')}"

    def load(self, address: Place, word: Place) -> Scalar:
        return self.number(f"load i64, {self.pointer(address, word)}")

    def store(self, address: Scalar, word: Place, value: Place) -> None:
        self.lines.append(f"store {self.alike([value], INT)[0]}, {self.pointer(address, word)}")

    def count_up(self, address: Scalar, word: int) -> Scalar:
        return self.number(f"atomicrmw add {self.pointer(address, word)}, i64 1 acq_rel")

    def invoke(self, function: Scalar, *arguments: Scalar) -> Scalar:
        return self.number(
            f"call i64 {self.pointer(function)[4:]}({', '.join(map(str, arguments))})"
        )

    def ask(self, api: Scalar, place: int, *fields: Place) -> tuple[Scalar, Scalar]:
        """Call XLA with a structure of these fields. Returns its answer, and the last field."""
        name, words = f"%{self.name()}", [8 * (2 + len(fields)), 0, *fields]
        self.entry.append(f"{name} = alloca [{len(words)} x i64]")
        structure = self.number(f"ptrtoint ptr {name} to i64")
        for word, value in enumerate(words):
            self.store(structure, word, value)
        return self.invoke(self.load(api, place), structure), self.load(structure, len(words) - 1)

    def ask_for_huge_pages(self, address: Scalar, size: Scalar) -> None:
        """XLA's large arrays are new memory each time. Small pages of it take long to map."""
        if advice := getattr(mmap, "MADV_HUGEPAGE", 0):
            self.declarations["declare i32 @madvise(i64, i64, i32)"] = None
            with self.when(size >= _HUGE):
                start = (address + mmap.PAGESIZE) & -mmap.PAGESIZE
                self.write(f"call i32 @madvise({start}, {size - mmap.PAGESIZE}, i32 {advice})")

    def error(self, api: Scalar, message: Place) -> Scalar:
        return self.ask(api, _CREATE_ERROR, message, _FAILED_PRECONDITION)[0]

    def finish(self, result: Place) -> None:
        self.lines += [f"ret {self.alike([result], INT)[0]}", f"{self.name()}:"]


def _write_handler(code: _Native) -> None:
    frame = code.argument
    with code.when((extension := code.load(frame, _EXTENSION)) != 0):
        # The first kind of extension asks for the handler's version and traits, and for no run.
        kind = code.load(extension, 1).astype(np.int32)
        with code.when(kind == 1):
            for word, value in enumerate([24, 0, _VERSION, 0, 0], start=1):
                code.store(code.load(extension, 3), word, value)
            code.finish(0)
    api, context = code.load(frame, _API), code.load(frame, _CONTEXT)
    operands, results = code.load(frame, _OPERAND_COUNT), code.load(frame, _RESULT_COUNT)

    def data(place: int, index: Place) -> Scalar:
        return code.load(code.load(code.load(frame, place), index), _DATA)

    header, job = data(_OPERANDS, 0), data(_RESULTS, results - 1)
    entry = Variable(code, code.load(_latest.ctypes.data, 0), INT, varying=False)
    with code.repeat() as require:
        with code.when(entry.value == 0):
            code.finish(code.error(api, ctypes.addressof(_MISSING)))
        require(code.load(entry.value, _DIGEST) != code.load(header, _DIGEST))
        entry.value = code.load(entry.value, _EARLIER)
    for index in code.range(0, results):
        code.ask_for_huge_pages(data(_RESULTS, index), code.load(header, _SIZES + index))
    for index in code.range(0, results - 1):
        code.store(job, _ARRAYS + index, data(_RESULTS, index))
    for index in code.range(1, operands):
        code.store(job, _ARRAYS + (results - 2) + index, data(_OPERANDS, index))
    future = code.ask(api, _CREATE_FUTURE, 0)[1]
    code.store(frame, _FUTURE, future)
    fields: dict[int, Place] = {
        NEXT: 0,
        COUNT: code.load(header, _TRIALS),
        STATUS: 0,
        _STARTED: 0,
        _ENDED: 0,
    }
    fields |= {_HEADER: header, _ENTRY: entry.value, _ITS_API: api, _ITS_FUTURE: future}
    for word, field in fields.items():
        code.store(job, word, field)
    task = code.number("ptrtoint ptr @task to i64")
    for _ in code.range(1, code.load(header, _THREADS)):
        # Without a pool of threads, this one does it all.
        with code.when((refusal := code.ask(api, _SCHEDULE, context, task, job)[0]) != 0):
            code.ask(api, _DESTROY_ERROR, refusal)
            code.invoke(task, job)
    code.invoke(task, job)


def _write_task(code: _Native) -> None:
    """Each thread runs the kernel in its own workspace. The last to end tells XLA."""
    job = code.argument
    header, entry, api, future = (
        code.load(job, k) for k in (_HEADER, _ENTRY, _ITS_API, _ITS_FUTURE)
    )
    threads = code.load(header, _THREADS)
    first = (job + code.load(header, _FIRST_WORKSPACE)) & -ALIGNMENT
    workspace = first + code.count_up(job, _STARTED) * code.load(header, _STRIDE)
    code.invoke(code.load(entry, _CODE), job + 8 * _ARRAYS, workspace, job)
    with code.when(code.count_up(job, _ENDED) == threads - 1):
        with code.when(code.load(job, STATUS) != 0):
            code.ask(api, _FAIL, future, code.error(api, code.load(entry, _ALARM)))
            code.finish(0)
        code.ask(api, _FINISH, future)
