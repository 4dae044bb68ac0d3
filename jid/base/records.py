"""What `identify` asks of measured data, whichever front end holds them."""

from typing import Any, Protocol, runtime_checkable

from jid.base.system import LinearSystem


@runtime_checkable
class Record(Protocol):
    def assemble(self, formula: str, **options: Any) -> LinearSystem:
        """The weak form of `formula` on these data."""

    def scrambled(self) -> "Record":
        """Data of the same layout that obey no equation, so that only identities hold there."""

    def candidates(self) -> list[str]:
        """Terms to try when a dictionary falls short, simplest first."""
