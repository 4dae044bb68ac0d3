"""What `identify` asks of measured data, whichever front end holds them."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from jid.base.system import LinearSystem, stack


@runtime_checkable
class Record(Protocol):
    @property
    def assemble(self) -> Callable[..., LinearSystem]:
        """`assemble(formula, **options)`: the weak form of a formula on these data."""

    def scrambled(self) -> "Record":
        """Data of the same layout that obey no equation, so that only identities hold there."""

    def candidates(self) -> list[str]:
        """Terms to try when a dictionary falls short, simplest first."""


def runs_of(data: Record | Sequence[Record], caller: str) -> list[Record]:
    runs: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
    if not runs or not all(isinstance(run, Record) for run in runs):
        raise TypeError(
            f"{caller} needs jid.Samples(axes, variables) or jid.NodalFields, or a list of them."
        )
    return runs


def assemble(data: Record | Sequence[Record], formula: str, **options: Any) -> LinearSystem:
    """The weak form of `formula` on one run, or on several stacked. See `Samples.assemble`."""
    return stack([run.assemble(formula, **options) for run in runs_of(data, "assemble")])
