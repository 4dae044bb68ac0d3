"""What happens to a state at an instant, and the numbers by which a record's rows direct it.

A *cue* is a number that each row holds exactly until the next, such as the amount of a dose.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple, Self

from jid.formula.expression import Call, Derivative, Expression, Name, Number
from jid.formula.logic import equal

# Dynamics with any cues have these two first. ROW is 2 at a run's first row, 1 at its others, and 0
# in padding. Where REST is not zero, the state settles before the next row. Its size is the least
# time to wait for that, and the clock runs meanwhile if it is positive.
ROW, REST = "#row", "#rest"


class Event(NamedTuple):
    """Under the `trigger`, each of these entries of the state takes a value, all at once."""

    trigger: Expression
    changes: tuple[tuple[int, Expression], ...]

    @property
    def expressions(self) -> list[Expression]:
        return [self.trigger, *(value for _, value in self.changes)]

    def mapped(self, rewrite: Callable[[Expression], Expression]) -> Self:
        changes = tuple((entry, rewrite(value)) for entry, value in self.changes)
        return type(self)(rewrite(self.trigger), changes)


class LookBack(NamedTuple):
    """In a sensor, `name` stands for the value that the `expression` had `lag` earlier."""

    name: str
    expression: Expression
    lag: float


def is_fleeting(trigger: Expression, moving: Collection[str], wanted: bool = True) -> bool:
    """Whether it waits for an equality that the `moving` names pass in an instant."""
    match trigger:
        case Call("-", (Number(1.0), part)):
            return is_fleeting(part, moving, not wanted)
        case Call("*", (Call("<=", sides), _)) if trigger == equal(*sides):
            passing = wanted and any(_glides(side, moving) for side in sides)
            return passing or any(is_fleeting(side, moving) for side in sides)
    return any(is_fleeting(part, moving, wanted) for part in getattr(trigger, "arguments", ()))


def _glides(part: Expression, moving: Collection[str]) -> bool:
    match part:
        case Name(name):
            return name in moving
        case Derivative(_, _, operand):
            return _glides(operand, moving)
        case Call(function, arguments) if function not in ("<", "<=", "floor", "sign"):
            return any(_glides(each, moving) for each in arguments)
    return False
