"""What a user may say about a file, where the file itself leaves it open."""

import codecs
import dataclasses
import math
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The options of `read`. With `any_order`, rows are sorted even if no label marks the runs."""

    time: str | None = None
    dt: float | None = None
    time_format: str | None = None
    day_first: bool | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    axes: Sequence[str] | None = None
    run: str | Sequence[str] | None = ()
    names: str | None = None
    values: str | None = None
    year: int | None = None
    any_order: bool = False

    def __post_init__(self) -> None:
        if self.time is not None and self.dt is not None:
            raise ValueError("Give the time column or the step dt, not both.")
        if self.dt is not None and not 0 < self.dt < math.inf:
            raise ValueError(f"The step dt must be a positive number, not {self.dt!r}.")
        if self.year is not None and self.year not in range(1_000, 10_000):
            raise ValueError(f"The year must have four digits, not {self.year!r}.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"The decimal mark is '.' or ',', not {self.decimal!r}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"There is no encoding {self.encoding!r}.") from None

    @property
    def run_columns(self) -> list[str]:
        return [self.run] if isinstance(self.run, str) else list(self.run or ())
