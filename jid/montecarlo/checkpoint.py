"""A study's progress in one `.npz` file, written atomically and tied to that study."""

import os
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from jid.io.atomic import remove_drafts, write_arrays
from jid.montecarlo.identity import differences, identity_of
from jid.montecarlo.results import Results
from jid.montecarlo.trials import Trials

FORMAT = 2
# Entries are named after the fields of the state, except where the format fixes another name.
_STORED_AS = {"state.summary.counts": "state.summary.tally"}
# Writing takes at most about this share of the time.
_WRITING_SHARE = 0.05


class Checkpoint:
    def __init__(
        self, path: str | os.PathLike[str], runner: Trials, count: int, keep: int | None
    ) -> None:
        self.path, self.runner, self.devices = Path(path), runner, runner.devices
        if not self.path.resolve().parent.is_dir():
            raise FileNotFoundError(f"Cannot write {path}: its folder does not exist.")
        self.identity = {"format": np.asarray(FORMAT), **identity_of(runner, count, keep)}
        self.next_write = 0.0
        self.writer = not self.devices.several_hosts or jax.process_index() == 0

    def read(self) -> Results | None:
        """The saved results; None if nothing was saved yet."""
        state = self._read() if self.path.exists() else None
        if self.writer:
            remove_drafts(self.path)
        if self.devices.several_hosts:
            done = np.asarray(0 if state is None else state.done)
            multihost_utils.assert_equal(done, "All hosts must see the same checkpoint file.")
        return state

    def write(self, state: Callable[[], Results], last: bool) -> None:
        """`state()` is called only if a write is due."""
        started = time.monotonic()
        if self.writer and (last or started >= self.next_write):
            write_arrays(self.path, self.identity | _named(state()))
            self.next_write = started + (time.monotonic() - started) / _WRITING_SHARE

    def _read(self) -> Results:
        like = self.runner.run(np.arange(1), None, lambda _: None)
        try:
            with np.load(self.path, allow_pickle=False) as file:
                saved = dict(file)
            if saved["format"] not in range(1, FORMAT + 1):
                raise ValueError(f"it has format {saved['format']}")
            state = jax.tree.unflatten(jax.tree.structure(like), [saved[n] for n in _named(like)])
            different = differences(self.identity, saved, state, self.runner)
        except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"{self.path} is no checkpoint that this jid reads ({error})."
            ) from None
        if different:
            raise ValueError(
                f"{self.path} is the checkpoint of another study: its {different} differ. "
                "Name another file for this study."
            )
        return state


def _named(state: PyTree) -> dict[str, np.ndarray]:
    pairs = jax.tree.leaves_with_path(state)
    named = {f"state{jax.tree_util.keystr(path)}": np.asarray(leaf) for path, leaf in pairs}
    return {_STORED_AS.get(name, name): leaf for name, leaf in named.items()}
