"""The names that fitted formulas use, and how much of that their text alone tells."""

import re
from collections.abc import Collection, Sequence

from jid.formula.expression import BINARY, BUILT_IN, Call, Number, nodes, shift_of
from jid.formula.parsing import MAX_ORDER, NAME, Vocabulary, names_in, parse_term, vocabulary_of
from jid.models.equation import Equation

_USUAL_AXIS = r"[^\W\d]\d?|time|tau|eta|theta|phi|xi"


def names_of(equations: Sequence[Equation]) -> dict[str, list[str]]:
    """The axes, variables and functions that some equations use, without their shifts."""
    words = vocabulary_of(equations)
    shifts = list(map(shift_of, words.variables))
    found = {
        "axes": [*words.axes, *(shift.axis for shift in shifts if shift.by)],
        "variables": [shift.variable for shift in shifts],
        "functions": list(words.functions),
    }
    return {key: list(dict.fromkeys(names)) for key, names in found.items()}


def guessed(texts: Sequence[str], functions: Collection[str]) -> Vocabulary:
    """A call such as dt(x) or dtime(x, 2) is a derivative, unless it is among the `functions`."""
    whole = " + ".join(texts)
    called = list(dict.fromkeys(re.findall(rf"({NAME})\s*\(", whole)))
    # With every call read as a function, one with the wrong arguments shows as the user's own.
    lenient, users = Vocabulary((), names_in(whole), called), set(functions)
    for text in dict.fromkeys(texts):
        for node in nodes(parse_term(re.sub(r"\border\s*=", "", text), lenient)):
            match node:
                case Call(name, arguments) if name in BUILT_IN:
                    if len(arguments) != (2 if name in BINARY else 1):
                        users.add(name)
                case Call(_, (_, Number(order))) if order in range(1, MAX_ORDER + 1):
                    pass
                case Call(name, arguments) if len(arguments) != 1:
                    users.add(name)
    possible = [name[1:] for name in called if name not in users and re.fullmatch(f"d{NAME}", name)]
    axes = [axis for axis in possible if re.fullmatch(_USUAL_AXIS, axis)] or possible[:1]
    known = {*BUILT_IN, *(f"d{axis}" for axis in axes)} - users
    variables = tuple(name for name in lenient.variables if name not in (*axes, "pi"))
    return Vocabulary(tuple(axes), variables, tuple(name for name in called if name not in known))
