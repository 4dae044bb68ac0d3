"""`Code`: the body of a function, with its counted loops and its workspace."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jid.runtime.vector.scalars import BOOL, INT, Arithmetic, Index, Place, Variable

# An array of up to this many entries lives in registers, and its loops are written out.
UNROLLED = 12


class Code(Arithmetic):
    """It notes how many bytes of `workspace` its arrays take at most."""

    def __init__(self) -> None:
        super().__init__()
        self.workspace = 0
        # While this is a list, it notes each place in memory that is read.
        self.reads: list[tuple[object, str]] | None = None
        self._taken: dict[int, int] = {}

    def range(self, start: Place, stop: Place, step: int = 1) -> Iterator[Place]:
        """A `for` over this writes its body once."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        known = isinstance(start, int) and isinstance(stop, int)
        counter = Variable(self, start, INT, varying=False)
        with self.repeat() as require:
            index = counter.value
            if not known:
                # `freeze` keeps LLVM from working out the count, which takes it seconds in all.
                require(self.pure(f"freeze {index < stop}", BOOL, False))
            yield index
            counter.value = index + step
            if known:
                require(index + step < stop)

    def indices(self, shape: Sequence[int], unroll: bool = True) -> Iterator[Index]:
        if math.prod(shape) <= (UNROLLED if unroll else 1):
            yield from np.ndindex(*shape)
            return
        for first in self.range(0, shape[0]):
            for rest in self.indices(shape[1:], unroll=False):
                yield (first, *rest)

    def reserve(self, size: int) -> int:
        """The offset of `size` bytes of the workspace: the first gap that holds them."""
        offset = 0
        for start, end in sorted(self._taken.copy().items()):
            if start - offset >= size:
                break
            offset = end
        self._taken[offset] = offset + size
        self.workspace = max(self.workspace, offset + size)
        return offset

    def release(self, offset: int) -> None:
        del self._taken[offset]
