"""`MachineCode`: LLVM's text, compiled for this processor."""

import functools
import hashlib
import threading
import weakref
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llvmlite.binding import TargetMachine

# At zero, LLVM takes a seventh of the time, but keeps nothing in registers.
OPTIMISATION = 1

_loaded: weakref.WeakValueDictionary[int, "MachineCode"] = weakref.WeakValueDictionary()
_compiling = threading.Lock()


class MachineCode:
    """The function `run` of some text. It stays at its `address` for as long as this object lives.

    The `digest` names the text, and is the same in every process.
    """

    def __init__(self, text: str, digest: int) -> None:
        llvm = _llvm()
        module, target = (
            llvm.parse_assembly(text, llvm.create_context()),
            _shared_target(OPTIMISATION),
        )
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
        # The text is already in its final shape, so a few passes do what a whole pipeline would.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_aggressive_dce_pass()
        passes.run(module, llvm.create_pass_builder(target, llvm.PipelineTuningOptions(1)))
        # The engine gets the finished code alone, since the module is ten times its size.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target(OPTIMISATION))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(target.emit_object(module)))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("run")
        self.digest = digest


def machine_code(text: str) -> MachineCode:
    """The same text is compiled once."""
    digest = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)
    with _compiling:
        code = _loaded[digest] = _loaded.get(digest) or MachineCode(text, digest)
    return code


@functools.cache
def _llvm() -> ModuleType:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def _target(level: int) -> "TargetMachine":
    llvm = _llvm()
    name, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(name, features, opt=level, jit=True)


_shared_target = functools.cache(_target)
