"""A study's progress in one `.npz` file, written atomically and tied to that study."""

import hashlib
import os
import re
import time
import zipfile
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.extend
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from jid.io.atomic import write_atomically
from jid.runtime.arrays import is_key
from jid.runtime.devices import Devices

FORMAT = 1
# Entries are named after the fields of the state, except where the format fixes another name.
_STORED_AS = {"state.summary.counts": "state.summary.tally"}
# Writing takes at most about this share of the time.
_WRITING_SHARE = 0.05
# Another device rounds otherwise.
_ALIKE = 1e-6


class Checkpoint:
    """A study is known by its `settings`, by a `sample` of what it computes, and by its `program`.

    The program's text changes with JAX and with jid, so it counts only where those are the same.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        settings: Any,
        sample: PyTree,
        program: Any,
        devices: Devices,
    ) -> None:
        self.path, self.devices, self.next_write = Path(path), devices, 0.0
        if not self.path.resolve().parent.is_dir():
            raise FileNotFoundError(f"Cannot write {path}: its folder does not exist.")
        leaves = (jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(sample))
        self.identity = {
            "format": np.asarray(FORMAT),
            "settings": np.asarray(repr(settings)),
            "versions": np.asarray(_versions()),
            "program": np.asarray(_digest(program)),
            "sample": np.concatenate([np.ravel(leaf).astype(float) for leaf in leaves]),
        }

    def read(self, like: PyTree) -> PyTree | None:
        """The saved state, which has the structure of `like`; None if nothing was saved yet."""
        state = self._read(like) if self.path.exists() else None
        if self.devices.several_hosts:
            done = np.asarray(0 if state is None else state.done)
            multihost_utils.assert_equal(done, "All hosts must see the same checkpoint file.")
        return state

    def write(self, state: Any, last: bool) -> None:
        """`state()` is called only if a write is due."""
        started = time.monotonic()
        if (last or started >= self.next_write) and not (
            self.devices.several_hosts and jax.process_index()
        ):
            arrays: dict[str, Any] = self.identity | _named(state())
            write_atomically(self.path, lambda file: np.savez(file, **arrays))
            self.next_write = started + (time.monotonic() - started) / _WRITING_SHARE

    def _read(self, like: PyTree) -> PyTree:
        try:
            with np.load(self.path, allow_pickle=False) as file:
                saved = dict(file)
            if saved["format"] != FORMAT:
                raise ValueError(f"it has format {saved['format']}")
            different = self._differences(saved)
            leaves = [] if different else [saved[name] for name in _named(like)]
        except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"{self.path} is no checkpoint that this jid reads ({error})."
            ) from None
        if different:
            raise ValueError(
                f"{self.path} is the checkpoint of another study: its {different} differ. "
                "Name another file, or delete this one."
            )
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    def _differences(self, saved: dict[str, np.ndarray]) -> str:
        own = self.identity
        if saved["settings"] != own["settings"]:
            return "key, trials, terms or options"
        alike = saved["sample"].shape == own["sample"].shape and np.allclose(
            saved["sample"], own["sample"], _ALIKE, 0.0, equal_nan=True
        )
        if not alike or (
            saved["versions"] == own["versions"] and saved["program"] != own["program"]
        ):
            return "inputs or experiment"
        return ""


def _named(state: PyTree) -> dict[str, np.ndarray]:
    pairs = jax.tree.leaves_with_path(state)
    named = {f"state{jax.tree_util.keystr(path)}": np.asarray(leaf) for path, leaf in pairs}
    return {_STORED_AS.get(name, name): leaf for name, leaf in named.items()}


def _versions() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    own = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{jax.__version__} {eqx.__version__} {own}"


def _digest(program: Any) -> str:
    """Of some traced functions with their constants, and the arrays that they are called with."""
    functions, arguments = program
    digest = hashlib.sha256(re.sub("0x[0-9a-f]+", "", "".join(map(str, functions))).encode())
    constants = list(map(_constants, functions))
    for leaf in jax.tree.leaves((constants, eqx.filter(arguments, eqx.is_array))):
        digest.update(np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf).tobytes())
    return digest.hexdigest()


def _constants(node: Any) -> list[Any]:
    """The values in a traced function, however deep: its text leaves out those of arrays."""
    if isinstance(node, list | tuple):
        return list(map(_constants, node))
    if isinstance(node, jax.extend.core.Literal):
        return [node.val]
    inner = getattr(node, "jaxpr", node)
    if not isinstance(inner, jax.extend.core.Jaxpr):
        return []
    parts = [(*each.invars, *each.params.values()) for each in inner.eqns]
    return [getattr(node, "consts", []), _constants(parts)]
