"""Fitted equations in SymPy and LaTeX. Trees are built node by node: no text is evaluated."""

import math
import re
from collections.abc import Sequence
from typing import Any

import sympy
from sympy.printing.latex import greek_letters_set

from jid.formula.expression import OPERATORS, Call, Derivative, Expression, Name, Number, shift_of
from jid.formula.parsing import Vocabulary
from jid.models.equation import MOST_DIGITS, Equation, rounded, shown_terms, with_error
from jid.models.storage import names_of
from jid.solver.certificate import Status

_SPECIAL = {
    "abs": sympy.Abs,
    "max": sympy.Max,
    "min": sympy.Min,
    "expm1": lambda x: sympy.exp(x) - 1,
    "log1p": lambda x: sympy.log(1 + x),
    "log2": lambda x: sympy.log(x, 2),
    "log10": lambda x: sympy.log(x, 10),
    "cbrt": lambda x: sympy.sign(x) * sympy.cbrt(sympy.Abs(x)),
}


def to_sympy(equations: Sequence[Equation]) -> list[sympy.Eq]:
    found = []
    for equation, (target, *terms) in zip(equations, _sides(equations, True), strict=True):
        pairs = zip(equation.coefficients, terms, strict=True)
        total = sympy.Add(*(sympy.Float(float(value), 17) * term for value, term in pairs if value))
        found.append(sympy.Eq(target, total, evaluate=False))
    return found


def to_latex(equations: Sequence[Equation]) -> str:
    """What the report shows, with the standard errors that are large enough to read."""
    lines = []
    for equation, (target, *terms) in zip(equations, _sides(equations, False), strict=True):
        shown = shown_terms(equation)
        parts = [_part(equation, place, terms[place]) for place in shown.places]
        if shown.incomplete or equation.status == Status.INVALID:
            parts.append(r"+ \cdots")
        right = " ".join(parts).removeprefix("+ ") or "0"
        sign = r"\approx" if shown.approximate else "="
        lines.append(f"{latex(target)} &{sign} {right}")
    return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"


def _part(equation: Equation, place: int, term: Any) -> str:
    value, error = equation.coefficients[place], equation.standard_errors[place]
    sign, power = "-" if value < 0 else "+", 0
    if error > abs(value) * 10.0**-MOST_DIGITS:
        digits, size, power = with_error(abs(value), error)
        number = rf"({digits} \pm {size})"
    else:
        number, _, exponent = rounded(equation, place).lstrip("-").partition("e")
        power = int(exponent or 0)
    number += rf" \times 10^{{{power}}}" * bool(power)
    if term == 1:
        return f"{sign} {number}"
    text = latex(term)
    if term.is_Add or not (text[0].isalpha() or text[0] == "\\"):
        text = rf"\left({text}\right)"
    return f"{sign} {text}" if number == "1" else rf"{sign} {number}\, {text}"


def latex(expression: Any) -> str:
    """A word is set upright and as it is written, unless it is a Greek letter."""
    names = {
        symbol: r"\mathrm{" + symbol.name.replace("_", r"\_") + "}"
        for symbol in expression.free_symbols
        if not re.fullmatch(r"[^\W_]\d*", symbol.name) and symbol.name not in greek_letters_set
    }
    return sympy.latex(expression, symbol_names=names, mul_symbol=r"\,")


def _sides(equations: Sequence[Equation], as_functions: bool) -> list[list[Any]]:
    axes = list(map(sympy.Symbol, names_of(equations)["axes"])) if as_functions else None
    return [[built(part, e.vocabulary, axes) for part in e.expressions] for e in equations]


def built(expression: Expression, words: Vocabulary, axes: list[Any] | None) -> Any:
    """Variables are functions of the `axes`, or plain symbols for LaTeX if those are None."""
    match expression:
        case Number(value):
            exact = value.is_integer() and abs(value) <= 1e6
            return (
                sympy.pi
                if value == math.pi
                else int(value) * sympy.S.One
                if exact
                else sympy.Float(value)
            )
        case Name(name) if (shift := shift_of(name)).by:
            when = sympy.Symbol(shift.axis) + built(Number(shift.by), words, axes)
            return sympy.Function(shift.variable if axes else shift.variable.replace("_", ""))(when)
        case Name(name):
            if axes and name not in words.axes:
                return sympy.Function(name)(*axes)
            return sympy.Symbol(name)
        case Derivative(axis, order, operand):
            along = sympy.Symbol(words.axes[axis])
            return sympy.Derivative(built(operand, words, axes), (along, order))
        case Call(name, arguments):
            if name in words.functions:
                # Outside SymPy's own, a name would be set with subscripts, and badly.
                label = name.replace("_", "") if axes is None else name
                function = sympy.Function(label)
            else:
                function = OPERATORS.get(name) or _SPECIAL.get(name)
                function = function or getattr(sympy, name.replace("arc", "a"))
            return function(*(built(argument, words, axes) for argument in arguments))
