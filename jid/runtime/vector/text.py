"""`Text`: the lines of one function in LLVM's language, with its branches and loops."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Protocol

# A list among them is filled in later.
Lines = list["str | Lines"]


class Condition(Protocol):
    def any(self) -> object:
        """The operand that says whether it holds in some lane."""


class Text:
    """It names each result, and writes an instruction without side effects only once."""

    def __init__(self) -> None:
        self.lines: Lines = []
        self.entry: list[str] = []
        self.declarations: dict[str, None] = {}
        self._known: list[dict[str, str]] = [{}]
        self._names = itertools.count()

    def name(self) -> str:
        return f"v{next(self._names)}"

    def write(self, instruction: str) -> str:
        name = f"%{self.name()}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def once(self, instruction: str) -> str:
        """The result of an instruction without side effects, from an earlier one if possible."""
        for known in self._known:
            if instruction in known:
                return known[instruction]
        name = self._known[-1][instruction] = self.write(instruction)
        return name

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Lines whose results later lines must not rely on."""
        self._known.append({})
        yield
        self._known.pop()

    @contextlib.contextmanager
    def elsewhere(self, lines: Lines) -> Iterator[None]:
        """Write at an earlier place, where nothing is taken as known."""
        saved, self.lines, self._known = (self.lines, self._known), lines, [{}]
        yield
        self.lines, self._known = saved

    @contextlib.contextmanager
    def when(self, condition: Condition, rare: bool = False) -> Iterator[None]:
        """Lines that run if the condition holds in any lane. `rare` ones get no registers."""
        name = self.name()
        odds = ', !prof !{!"branch_weights", i32 1, i32 9999}' if rare else ""
        self.lines.append(f"br {condition.any()}, label %{name}.then, label %{name}.end{odds}")
        self.lines.append(f"{name}.then:")
        with self.scope():
            yield
        self.lines += [f"br label %{name}.end", f"{name}.end:"]

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Callable[[Condition], None]]:
        """An endless loop. It yields `require(condition)`, which ends it unless some lane holds."""
        name = self.name()

        def require(condition: Condition) -> None:
            rest = self.name()
            self.lines += [f"br {condition.any()}, label %{rest}, label %{name}.end", f"{rest}:"]

        self.lines += [f"br label %{name}", f"{name}:"]
        with self.scope():
            yield require
        self.lines += [f"br label %{name}", f"{name}.end:"]

    def leave_if(self, condition: Condition) -> None:
        with self.when(condition, rare=True):
            self.lines += ["ret void", f"{self.name()}:"]

    def text(self) -> str:
        return _joined([*self.entry, *self.lines])


def _joined(lines: Lines) -> str:
    return "\n".join(line if isinstance(line, str) else _joined(line) for line in lines)
