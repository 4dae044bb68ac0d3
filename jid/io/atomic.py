"""Writing files so that a failure loses nothing."""

import glob
import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from jaxtyping import PyTree


def write_atomically(path: str | os.PathLike[str], write: Callable[[BinaryIO], object]) -> None:
    """The file holds all of its old content or all of the new, whenever the process dies."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist.")
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: str | os.PathLike[str]) -> None:
    """Those that killed writers left. Only a file's one writer may call this."""
    target = Path(path).resolve()
    for draft in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 32}"):
        draft.unlink(missing_ok=True)


def write_arrays(path: str | os.PathLike[str], arrays: Mapping[str, PyTree]) -> None:
    write_atomically(path, lambda file: np.savez(file, **arrays))
