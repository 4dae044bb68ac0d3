import gc
import os
import shutil
import tempfile

import jax
import pytest
from hypothesis import settings

from jid.runtime.compiling import fast_compile_options
from jid.runtime.vector import machine

jax.config.update("jax_enable_x64", True)
# Tracing and compiling take most of the time: collect garbage less often, and optimise less.
gc.set_threshold(100_000, 20, 100)
OPTIMISED = os.environ.get("XLA_FLAGS") == ""
flags = (f"--{name}={value}".lower() for name, value in fast_compile_options(0).items())
os.environ.setdefault("XLA_FLAGS", " ".join([*flags, "--xla_cpu_parallel_codegen_split_count=1"]))
# Recording where each operation came from is a good part of tracing and lowering.
os.environ.setdefault("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "false")
jax.config.update("jax_include_full_tracebacks_in_locations", False)
# Each worker has one core, on which a second BLAS thread would only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# On a GPU, the first worker would take most of the memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Folders, files and tests whose vector code takes longer to optimise than to run.
BRIEF_RUNS = {"integrate", "matrices", "samples", "solver", "test_accelerators", "test_design"}
BRIEF_RUNS |= {"test_in_jax_programs", "test_monte_carlo"}
BRIEF_RUNS |= {"test_shifts", "test_the_readme", "test_docstrings"}
BRIEF_RUNS |= {
    f"test_examples[{name}.py]" for name in ("allen_cahn", "burgers", "online", "pipeline")
}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """All processes of one run share a fresh compilation cache."""
    if not hasattr(config, "workerinput"):
        folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="module", autouse=True)
def free_compiled_code():
    """Thousands of kernels would otherwise pile up in one process."""
    yield
    jax.clear_caches()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """This also covers the fixtures that the test sets up."""
    with pytest.MonkeyPatch.context() as patch:
        if BRIEF_RUNS & {item.path.parent.name, item.path.stem, item.name} and not OPTIMISED:
            patch.setattr(machine, "OPTIMISATION", 0)
        return (yield)
