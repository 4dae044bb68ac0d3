"""Fitted equations in SymPy and LaTeX. Trees are built node by node: no text is evaluated."""

import math
import re
from collections.abc import Mapping, Sequence

import sympy
from sympy.printing.latex import greek_letters_set

from jid.formula.dynamics import Dynamics
from jid.formula.expression import OPERATORS, Call, Derivative, Expression, Name, Number, shift_of
from jid.formula.parsing import Vocabulary
from jid.models.equation import MOST_DIGITS, Equation, shown_terms, undetermined_terms
from jid.models.text import with_error
from jid.models.vocabulary import names_of
from jid.solver.certificate import Status

_SPECIAL = {
    "abs": sympy.Abs,
    "max": sympy.Max,
    "min": sympy.Min,
    "<": lambda a, b: sympy.Heaviside(b - a, 0),
    "<=": lambda a, b: sympy.Heaviside(b - a, 1),
    "if": lambda c, a, b: sympy.Piecewise((a, c > 0), (b, True)),
    "expm1": lambda x: sympy.exp(x) - 1,
    "log1p": lambda x: sympy.log(1 + x),
    "log2": lambda x: sympy.log(x, 2),
    "log10": lambda x: sympy.log(x, 10),
    "cbrt": lambda x: sympy.sign(x) * sympy.cbrt(sympy.Abs(x)),
}


def formulas_to_sympy(equations: Sequence[Equation]) -> list[sympy.Eq]:
    found, axes = [], list(map(sympy.Symbol, names_of(equations)["axes"]))
    for equation in equations:
        target, *terms = (_built(part, equation.vocabulary, axes) for part in equation.expressions)
        pairs = zip(equation.coefficients, terms, strict=True)
        total = sympy.Add(*(sympy.Float(float(value), 17) * term for value, term in pairs if value))
        found.append(sympy.Eq(target, total, evaluate=False))
    return found


def mechanism_to_sympy(field: Dynamics, values: Mapping[str, float]) -> list[sympy.Eq]:
    if field.events:
        raise ValueError("SymPy's equations cannot hold this model's events.")
    numbers = {sympy.Symbol(name): sympy.Float(value, 17) for name, value in values.items()}
    sides = (
        [side.xreplace(numbers) for side in pair] for pair in _sides(field, [sympy.Symbol("t")])
    )
    return [sympy.Eq(*pair, evaluate=False) for pair in sides]


def formulas_to_latex(equations: Sequence[Equation]) -> str:
    """What the report shows, with the standard errors that are large enough to read."""
    lines = []
    for equation in equations:
        target, *terms = (_built(part, equation.vocabulary, []) for part in equation.expressions)
        shown = shown_terms(equation)
        parts = [_part(equation, place, text, terms[place]) for place, text in shown.items()]
        if undetermined_terms(equation, shown) or equation.status == Status.INVALID:
            parts.append(r"+ \cdots")
        right = " ".join(parts).removeprefix("+ ") or "0"
        sign = r"\approx" if equation.status == Status.MISFIT else "="
        lines.append(f"{_latex(target)} &{sign} {right}")
    return _aligned(lines)


def mechanism_to_latex(
    field: Dynamics, values: Mapping[str, float], errors: Mapping[str, float]
) -> str:
    lines = [f"{_latex(left)} &= {_latex(right)}" for left, right in _sides(field, [])]
    words = Vocabulary(("t",), (), tuple(field.functions))
    for trigger, changes in field.events:
        when = _latex(_built(trigger, words, []))
        for entry, new in changes:
            state, given = (_latex(_built(x, words, [])) for x in (field.entries[entry], new))
            lines.append(rf"{state} &\leftarrow {given} \quad \text{{when }} {when} = 1")
    for name, value in values.items():
        number = r"\text{undetermined}"
        if math.isfinite(errors[name]):
            digits, size, power = with_error(value, errors[name])
            number = rf"{_number(digits)} \pm {_number(size)}"
            number = _scaled(f"({number})", power) if power else number
        lines.append(f"{_latex(sympy.Symbol(name))} &= {number}")
    return _aligned(lines)


def _aligned(lines: Sequence[str]) -> str:
    return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"


def _scaled(number: str, power: int) -> str:
    return rf"{number} \times 10^{{{power}}}" if power else number


def _number(text: str) -> str:
    digits, _, power = text.partition("e")
    return _scaled(digits, int(power or 0))


def _part(equation: Equation, place: int, rounded: str, term: sympy.Expr) -> str:
    value, error = equation.coefficients[place], equation.standard_errors[place]
    sign, number = "-" if value < 0 else "+", _number(rounded.lstrip("-"))
    if error > abs(value) * 10.0**-MOST_DIGITS:
        digits, size, power = with_error(abs(value), error)
        # The equation may need more digits than the error would leave.
        needed = abs(float(rounded)) / 10.0**power
        if abs(needed - abs(value) / 10.0**power) < abs(float(digits) - abs(value) / 10.0**power):
            digits = f"{needed:.{MOST_DIGITS}g}"
        number = _scaled(rf"({_number(digits)} \pm {_number(size)})", power)
    if term == 1:
        return f"{sign} {number}"
    text = _latex(term)
    if term.is_Add or not (text[0].isalpha() or text[0] == "\\"):
        text = rf"\left({text}\right)"
    return f"{sign} {text}" if number == "1" else rf"{sign} {number}\, {text}"


def _latex(expression: sympy.Expr) -> str:
    """A word is set upright and as it is written, unless it is a Greek letter."""
    names = {
        symbol: r"\mathrm{" + symbol.name.replace("_", r"\_") + "}"
        for symbol in expression.free_symbols
        if not re.fullmatch(r"[^\W_]\d*", symbol.name) and symbol.name not in greek_letters_set
    }
    return sympy.latex(expression, symbol_names=names, mul_symbol=r"\,")


def _sides(field: Dynamics, axes: list[sympy.Symbol]) -> list[list[sympy.Expr]]:
    words, t = Vocabulary(("t",), (), tuple(field.functions)), Name("t")
    meanings = {_built(Name(name), words, axes): sympy.Symbol(name) for name in field.parameters}
    for name, (variable, lag) in zip(field.forcings, field.sources, strict=True):
        if lag:
            late = sympy.Symbol(lag) if isinstance(lag, str) else _built(Number(lag), words, axes)
            meanings[_built(Name(name), words, axes)] = _called(variable, axes)(
                _built(t, words, axes) - late
            )
    pairs = zip(field.targets, field.terms, strict=True)
    return [
        [_built(side, words, axes).xreplace(meanings) for side in (left, *right)]
        for left, right in pairs
    ]


def _called(name: str, axes: list[sympy.Symbol]) -> sympy.FunctionClass:
    """In LaTeX, such a name would be set with subscripts, and badly."""
    return sympy.Function(name if axes else name.replace("_", ""))


def _built(expression: Expression, words: Vocabulary, axes: list[sympy.Symbol]) -> sympy.Expr:
    """Variables are functions of the `axes`, or plain symbols for LaTeX if there are none."""
    match expression:
        case Number(math.pi):
            return sympy.pi
        case Number(value):
            whole = value.is_integer() and abs(value) <= 1e6
            return sympy.Integer(int(value)) if whole else sympy.Float(value)
        case Name(name) if (shift := shift_of(name)).by:
            when = sympy.Symbol(shift.axis) + _built(Number(shift.by), words, axes)
            return _called(shift.variable, axes)(when)
        case Name(name):
            if axes and name not in words.axes:
                return sympy.Function(name)(*axes)
            return sympy.Symbol(name)
        case Derivative(axis, order, operand):
            along = sympy.Symbol(words.axes[axis])
            return sympy.Derivative(_built(operand, words, axes), (along, order))
        case Call(name, arguments):
            if name in words.functions:
                function = _called(name, axes)
            else:
                function = OPERATORS.get(name) or _SPECIAL.get(name)
                function = function or getattr(sympy, name.replace("arc", "a"))
            return function(*(_built(argument, words, axes) for argument in arguments))
