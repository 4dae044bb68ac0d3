"""The command's cache of compiled programs, which JAX writes without guarding against a crash."""

import contextlib
import os
from pathlib import Path

import filelock
import jax
import platformdirs

_LARGEST = 500_000_000
_PATIENCE_SECONDS = 2


def use_cache() -> None:
    """JAX's own variables, such as JAX_ENABLE_COMPILATION_CACHE=false, take precedence."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("jid")
        # A cache that is busy or cannot be changed is no reason to stop.
        with contextlib.suppress(OSError):
            drop_unfinished(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _LARGEST)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def drop_unfinished(folder: Path) -> None:
    """JAX writes an entry and then its time of use, and fails on any entry that has none."""
    with filelock.FileLock(folder / ".lockfile", _PATIENCE_SECONDS):
        for entry in folder.glob("*-cache"):
            if not entry.with_name(f"{entry.name.removesuffix('-cache')}-atime").exists():
                entry.unlink()
