"""A fitted mechanism in SymPy and LaTeX."""

import math
from collections.abc import Mapping
from typing import Any

import sympy

from jid.formula.parsing import Vocabulary
from jid.models.equation import with_error
from jid.models.mechanism import Mechanism
from jid.models.symbolic import built, latex


def to_sympy(model: Mechanism, values: Mapping[str, float]) -> list[sympy.Eq]:
    t = sympy.Symbol("t")
    numbers = {
        sympy.Function(name)(t): sympy.Float(values[name], 17)
        if name in values
        else sympy.Symbol(name)
        for name in model.parameters
    }
    sides = ([side.xreplace(numbers) for side in pair] for pair in _sides(model, [t]))
    return [sympy.Eq(*pair, evaluate=False) for pair in sides]


def to_latex(model: Mechanism, values: Mapping[str, float], errors: Mapping[str, float]) -> str:
    lines = [f"{latex(left)} &= {latex(right)}" for left, right in _sides(model, None)]
    for name, value in values.items():
        number = r"\text{undetermined}"
        if math.isfinite(errors[name]):
            digits, size, power = with_error(value, errors[name])
            number = rf"{digits} \pm {size}"
            number = rf"({number}) \times 10^{{{power}}}" if power else number
        lines.append(f"{latex(sympy.Symbol(name))} &= {number}")
    return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"


def _sides(model: Mechanism, axes: list[Any] | None) -> list[list[Any]]:
    words = Vocabulary(("t",), (), (*model.field.functions, *model.inputs))
    return [[built(side, words, axes) for side in pair] for pair in model.field.written]
