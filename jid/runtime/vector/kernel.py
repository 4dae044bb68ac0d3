"""`Kernel`: a traced function of one trial, compiled by LLVM and run over a batch on all cores."""

import ctypes
import functools
import logging
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jid.runtime.devices import cores
from jid.runtime.vector.arrays import ALIGNMENT
from jid.runtime.vector.code import LANES, Untranslatable
from jid.runtime.vector.graph import as_numbers, graph_of
from jid.runtime.vector.translate import translate

# Past these, a vector of trials no longer fits any cache, or XLA compiles as fast.
_LARGEST_WORKSPACE, _LONGEST_TEXT = 256 << 20, 20 << 20
# Each core gets a few pieces of a batch, since trials differ in their work.
_PIECES_PER_CORE = 2
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2)

_kernels: weakref.WeakKeyDictionary[Any, dict[Any, "Kernel | None"]] = weakref.WeakKeyDictionary()
_compiling, _own = threading.Lock(), threading.local()


def kernel_of(closed: Any, batched: Sequence[bool]) -> "Kernel | None":
    """That of a closed jaxpr, kept as long as the jaxpr is. None if it must be left to XLA."""
    with _compiling:
        known = _kernels.setdefault(closed, {})
        if (key := tuple(batched)) not in known:
            try:
                known[key] = Kernel(closed, batched)
            # JAX's operations are an open set, and XLA can run whatever surprises us here.
            except Exception as reason:
                logging.getLogger("jid").info("No vector code, so XLA runs it: %r", reason)
                known[key] = None
        return known[key]


class Kernel:
    """Call it with the count of trials and the arguments. Those `batched` have a row for each."""

    def __init__(self, closed: Any, batched: Sequence[bool]) -> None:
        if closed.effects:
            raise Untranslatable("a side effect")
        graph = graph_of(closed, batched)
        text, self._constants, self.workspace = translate(graph)
        if self.workspace > _LARGEST_WORKSPACE or len(text) > _LONGEST_TEXT:
            raise Untranslatable("so large a trial")
        self._inputs = [
            (v.shape, v.dtype, own) for v, own in zip(graph.inputs, batched, strict=True)
        ]
        self._outputs = [value.kind for value in graph.outputs]
        self._engine = _compiled(text)
        self._run = _SIGNATURE(self._engine.get_function_address("run"))

    def __call__(self, count: int, *arguments: Any) -> list[np.ndarray]:
        inputs = []
        for argument, (shape, dtype, batched) in zip(arguments, self._inputs, strict=True):
            # The code reads through bare pointers, so nothing else may reach it.
            inputs.append(as_numbers(argument).astype(dtype, copy=False))
            assert inputs[-1].shape == (count,) * batched + shape
        results = [np.empty((count, *kind.shape), kind.dtype) for kind in self._outputs]
        arrays = [*inputs, *results, *self._constants]
        pointers = np.array([array.ctypes.data for array in arrays], np.uintp)
        size = LANES * max(-(-count // (LANES * _PIECES_PER_CORE * cores())), 1)

        def piece(start: int, _keep_alive: Any = arrays) -> None:
            self._run(
                pointers.ctypes.data, _workspace(self.workspace), start, min(start + size, count)
            )

        list((_pool().map if count > size else map)(piece, range(0, count, size)))
        return results


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores())


def _workspace(size: int) -> int:
    """The address of this thread's own memory, which it keeps so that no page is new."""
    if len(getattr(_own, "memory", ())) < size + ALIGNMENT:
        _own.memory = np.empty(size + ALIGNMENT, np.uint8)
    address = _own.memory.ctypes.data
    return address + -address % ALIGNMENT


def _compiled(text: str) -> Any:
    from llvmlite import binding  # type: ignore[import-untyped]

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=1, jit=True
    )
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The text is already in its final shape, so a few passes do what a whole pipeline would.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_aggressive_dce_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions(1)))
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine
