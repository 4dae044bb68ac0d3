"""What `identify` asks of measured data, whichever front end holds them."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from jid.base.system import LinearSystem


@runtime_checkable
class Record(Protocol):
    @property
    def assemble(self) -> Callable[..., LinearSystem]:
        """`assemble(formula, **options)`: the weak form of a formula on these data."""

    def scrambled(self) -> "Record":
        """Data of the same layout that obey no equation, so that only identities hold there."""

    def candidates(self) -> list[str]:
        """Terms to try when a dictionary falls short, simplest first."""
