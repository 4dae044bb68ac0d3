"""What `identify` asks of measured data, whichever front end holds them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from jid.solver.system import LinearSystem


@runtime_checkable
class Record(Protocol):
    @property
    def variables(self) -> Mapping[str, Any]: ...

    @property
    def assemble_runs(self) -> Callable[..., LinearSystem]:
        """`assemble_runs(runs, formula, **options)`: the weak form on runs of this kind."""

    @property
    def columns(self) -> Callable[..., np.ndarray]:
        """`columns(runs, formula, **options)`: such a [G | b], without the cost of its errors."""

    def scrambled(self) -> "Record":
        """Data of the same layout that obey no equation, so that only identities hold there."""

    def candidates(self) -> list[str]:
        """Terms to try when a dictionary falls short, simplest first."""


def runs_of(data: Record | Sequence[Record], caller: str) -> list[Record]:
    runs: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
    if not runs or len(set(map(type, runs))) > 1 or not isinstance(runs[0], Record):
        raise TypeError(
            f"{caller} needs jid.Samples(axes, variables) or jid.NodalFields, or a list of them."
        )
    return runs


def assemble(data: Record | Sequence[Record], formula: str, **options: Any) -> LinearSystem:
    """The weak form of `formula` on one run, or on several stacked. Options are the record's."""
    runs = runs_of(data, "assemble")
    return runs[0].assemble_runs(runs, formula, **options)
