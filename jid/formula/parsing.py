"""The text of one term to its tree. Text is data: only whitelisted syntax gets through."""

import ast
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from jid.formula import logic
from jid.formula.expression import (
    BINARY,
    BUILT_IN,
    Call,
    Derivative,
    Expression,
    Name,
    Number,
    Shift,
    nodes,
)
from jid.formula.substitution import operated
from jid.runtime.arrays import whole_number
from jid.runtime.messages import few

MAX_DEPTH = 64
MAX_ORDER = 6
MAX_TERM_LENGTH, MAX_SIDE_LENGTH = 1_000, 50_000
# A longer sum is read as a balanced tree, so that it does not count as nested.
_LONG_SUM = 16

NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
NAME = r"[^\W\d]\w*"
_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "^"}


@dataclass(frozen=True)
class Vocabulary:
    """The names that a formula may use, and whether it may shift them, as in `q(t - 6)`.

    The `whole_sides` of a mechanism's equations may be long, and may hold conditions.
    """

    axes: Sequence[str]
    variables: Sequence[str]
    functions: Collection[str] = ()
    shifts: bool = False
    whole_sides: bool = False


class Spelled(Protocol):
    """Some expressions, with the vocabulary that they were read in."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def expressions(self) -> Sequence[Expression]: ...


def names_in(text: str) -> list[str]:
    """The variables and axes that a term mentions: names that are not called, nor keywords."""
    tokens = re.findall(rf"{NUMBER}|({NAME})\b(?!\s*[(=])|{NAME}", text)
    return [name for name in dict.fromkeys(tokens) if name]


def shifted_names_in(text: str) -> list[str]:
    """The names that are called as a shifted variable would be."""
    return [n for n in re.findall(rf"({NAME})\s*\(\s*t\s*[-+)]", text) if n not in BUILT_IN]


def vocabulary_of(equations: Sequence[Spelled]) -> Vocabulary:
    """The part of their vocabularies that some fitted equations use, in the order of first use.

    A shifted variable counts as one of its own.
    """
    axes: list[str] = []
    variables: list[str] = []
    functions: list[str] = []
    for equation in equations:
        words = equation.vocabulary
        for node in (node for part in equation.expressions for node in nodes(part)):
            match node:
                case Derivative(axis):
                    axes.append(words.axes[axis])
                case Name(name):
                    (axes if name in words.axes else variables).append(name)
                case Call(name) if name in words.functions:
                    functions.append(name)
    used = [tuple(dict.fromkeys(names)) for names in (axes, variables, functions)]
    return Vocabulary(used[0], used[1], used[2])


def parse_term(text: str, vocabulary: Vocabulary) -> Expression:
    whole, shown = vocabulary.whole_sides, text if len(text) <= 200 else f"{text[:200]}…"
    if len(text) > (longest := MAX_SIDE_LENGTH if whole else MAX_TERM_LENGTH):
        raise ValueError(f"A term may have at most {longest:,} characters.")
    if stray := re.search(r"[^\w\s.,()^*/+=<>!-]" if whole else r"[^\w\s.,()^*/+=-]", text):
        raise ValueError(
            f"Cannot read {shown!r}: {stray[0]!r} is not part of the formula language."
        )
    # A prefix lets a variable be called `lambda`; Python would also rewrite letters such as µ.
    names: dict[str, str] = {}

    def disguise(token: re.Match[str]) -> str:
        if re.fullmatch(NUMBER, token[0]) or (whole and token[0] in logic.WORDS):
            return token[0]
        names[f"n{len(names)}"] = token[0]
        return f" n{len(names) - 1} "

    source = re.sub(f"{NUMBER}|{NAME}", disguise, text).replace("^", "**")
    try:
        tree = ast.parse(source.strip(), mode="eval")
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(
            f"Cannot read {shown!r}: check its operators and parentheses (products need a *)."
        ) from None
    return _Reader(shown, names, vocabulary).read(tree.body, depth=0)


@dataclass(frozen=True)
class _Reader:
    text: str
    names: dict[str, str]
    vocabulary: Vocabulary

    def read(self, node: ast.expr, depth: int) -> Expression:
        if depth > MAX_DEPTH:
            raise ValueError(f"A term may nest at most {MAX_DEPTH} operations deep.")
        match node:
            case ast.Constant(int() | float() as value):
                return Number(float(str(value)))
            case ast.Name(disguised):
                return self.name(self.names[disguised])
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.read(operand, depth + 1)
            case ast.UnaryOp(ast.USub(), operand):
                return operated("*", Number(-1.0), self.read(operand, depth + 1))
            case ast.BinOp() if self.vocabulary.whole_sides and len(_summands(node)) > _LONG_SUM:
                return _total([(sign, self.read(x, depth + 1)) for sign, x in _summands(node)])
            case ast.Compare(first, signs, others) if self.vocabulary.whole_sides:
                return logic.compared([self.read(x, depth + 1) for x in (first, *others)], signs)
            case ast.BoolOp(word, parts) if self.vocabulary.whole_sides:
                return logic.joined(word, [self.read(part, depth + 1) for part in parts])
            case ast.UnaryOp(ast.Not(), operand) if self.vocabulary.whole_sides:
                return logic.negated(logic.truth(self.read(operand, depth + 1)))
            case ast.BinOp(left, symbol, right) if type(symbol) in _SYMBOLS:
                operands = self.read(left, depth + 1), self.read(right, depth + 1)
                return operated(_SYMBOLS[type(symbol)], *operands)
            case ast.Call(ast.Name(disguised), positional, keywords):
                arguments = [self.read(argument, depth + 1) for argument in positional]
                options = {
                    self.names.get(keyword.arg or "", ""): self.read(keyword.value, depth + 1)
                    for keyword in keywords
                }
                return self.call(self.names[disguised], arguments, options)
        raise ValueError(f"Cannot read {self.text!r}: a term is arithmetic on names and numbers.")

    def name(self, name: str) -> Expression:
        known = [*self.vocabulary.variables, *self.vocabulary.axes]
        if name in known:
            return Name(name)
        if name == "pi":
            return Number(math.pi)
        raise ValueError(
            f"Unknown name {name!r} in {self.text!r}; the names that exist are {few(known)}."
        )

    def call(
        self, name: str, arguments: list[Expression], options: dict[str, Expression]
    ) -> Expression:
        derivatives = [f"d{axis}" for axis in self.vocabulary.axes]
        if name in derivatives:
            return self.derivative(derivatives.index(name), arguments, options)
        if name == "piecewise" and self.vocabulary.whole_sides and not options:
            return logic.piecewise(arguments)
        if name == "poly":
            raise ValueError(f"In {self.text!r}, poly(...) must stand alone between + signs.")
        known = [*derivatives, *self.vocabulary.functions, *BUILT_IN]
        if name not in known and name in self.vocabulary.variables and not options:
            return self.shifted(name, arguments)
        if name not in known:
            raise ValueError(
                f"Unknown function {name!r} in {self.text!r}; "
                f"the functions that exist are {', '.join(known)}."
            )
        if options:
            raise ValueError(f"In {self.text!r}, {name} takes no keyword arguments.")
        count = 2 if name in BINARY else 1
        if name not in self.vocabulary.functions and len(arguments) != count:
            raise ValueError(f"In {self.text!r}, {name} takes {count} argument(s).")
        return Call(name, tuple(arguments))

    def shifted(self, name: str, arguments: list[Expression]) -> Expression:
        if not self.vocabulary.shifts:
            raise ValueError(
                f"In {self.text!r}, {name} is no function: products need a *, and only a measured "
                "series can be shifted in time."
            )
        (axis,) = self.vocabulary.axes
        match arguments:
            case [Name(along)] if along == axis:
                return Name(name)
            case [
                Call("+" | "-" as sign, (Name(along), Number(by)))
                | Call("+" as sign, (Number(by), Name(along)))
            ] if along == axis and math.isfinite(by):
                return Name(str(Shift(name, axis, by if sign == "+" else -by)) if by else name)
        raise ValueError(
            f"In {self.text!r}, {name} is no function: products need a *, and a shift is by a "
            f"number, as in {name}({axis} - 1.5)."
        )

    def derivative(
        self, axis: int, arguments: list[Expression], options: dict[str, Expression]
    ) -> Expression:
        match [*arguments, *options.values()]:
            case [operand] if arguments:
                return Derivative(axis, 1, operand)
            case [operand, Number(value)] if arguments and set(options) <= {"order"}:
                order = int(value) if value.is_integer() else value
                return Derivative(axis, whole_number(order, "An order", 1, MAX_ORDER), operand)
        name = f"d{self.vocabulary.axes[axis]}"
        raise ValueError(f"In {self.text!r}, write {name}(expression) or {name}(expression, 2).")


def _summands(node: ast.expr) -> list[tuple[str, ast.expr]]:
    """Each with its sign, from the last to the first."""
    found = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        found.append((_SYMBOLS[type(node.op)], node.right))
        node = node.left
    return [*found, ("+", node)]


def _total(summands: list[tuple[str, Expression]]) -> Expression:
    if len(summands) == 1:
        ((sign, part),) = summands
        return part if sign == "+" else operated("*", Number(-1.0), part)
    half = len(summands) // 2
    return operated("+", _total(summands[half:]), _total(summands[:half]))
