"""The mathematics of SBML and PEtab as text in jid's own language. Nothing is evaluated."""

import math
import re
from collections.abc import Mapping

import libsbml

from jid.formula.expression import BUILT_IN
from jid.formula.logic import WORDS
from jid.formula.parsing import MAX_DEPTH, MAX_SIDE_LENGTH

_TAKEN = ("t", "dt", "pi", "piecewise", "when", *WORDS)
_JOINED = {
    **{libsbml.AST_PLUS: "+", libsbml.AST_MINUS: "-", libsbml.AST_TIMES: "*"},
    **{libsbml.AST_DIVIDE: "/", libsbml.AST_POWER: "^", libsbml.AST_FUNCTION_POWER: "^"},
    **{libsbml.AST_RELATIONAL_EQ: "==", libsbml.AST_RELATIONAL_NEQ: "!="},
    **{libsbml.AST_RELATIONAL_LT: "<", libsbml.AST_RELATIONAL_LEQ: "<="},
    **{libsbml.AST_RELATIONAL_GT: ">", libsbml.AST_RELATIONAL_GEQ: ">="},
    **{libsbml.AST_LOGICAL_AND: "and", libsbml.AST_LOGICAL_OR: "or"},
}
_CONSTANTS = {
    **{libsbml.AST_NAME_TIME: "t", libsbml.AST_NAME_AVOGADRO: "6.02214179e23"},
    **{libsbml.AST_CONSTANT_PI: "pi", libsbml.AST_CONSTANT_E: repr(math.e)},
    **{libsbml.AST_CONSTANT_TRUE: "1", libsbml.AST_CONSTANT_FALSE: "0"},
}
# By a function's name and its count of arguments.
_SPELLED = {
    **{("ln", 1): "log({0})", ("log", 2): "(log({1})/log({0}))", ("root", 2): "({1}^(1/{0}))"},
    **{("root", 1): "sqrt({0})", ("ceiling", 1): "(-floor(-{0}))", ("ceil", 1): "(-floor(-{0}))"},
    **{("sec", 1): "(1/cos({0}))", ("csc", 1): "(1/sin({0}))", ("coth", 1): "(1/tanh({0}))"},
    **{("sech", 1): "(1/cosh({0}))", ("csch", 1): "(1/sinh({0}))", ("not", 1): "(not {0})"},
    ("xor", 2): "((not {0}) != (not {1}))",
}


def unsupported(feature: str) -> ValueError:
    return ValueError(f"jid does not support {feature}.")


def spelled(identifier: str, meanings: Mapping[str, str] = {}) -> str:
    """As among the `meanings`. One that means something else in jid gains an underscore."""
    if identifier in meanings:
        return meanings[identifier]
    if not re.fullmatch(r"[A-Za-z_]\w*", identifier, re.ASCII):
        raise ValueError(f"{identifier[:40]!r} is no valid identifier.")
    return f"{identifier}_" if identifier in _TAKEN else identifier


def number_text(value: float) -> str:
    if math.isnan(value):
        raise ValueError("A value is missing, or is not a number.")
    text = repr(float(value)).replace("inf", "1e999")
    return f"({text})" if value < 0 else text


def petab_text(formula: str, meanings: Mapping[str, str] | None = None) -> str:
    """From a formula in a PEtab table. `meanings` gives the text of some identifiers."""
    if len(formula) > MAX_SIDE_LENGTH or re.search(r"\^[\s\w.-]*\^", formula):
        raise unsupported(
            f"so long a formula, or a power of a power without brackets: {formula[:40]!r}"
        )
    settings = libsbml.L3ParserSettings()
    settings.setParseLog(libsbml.L3P_PARSE_LOG_AS_LN)
    settings.setParseUnits(False)
    settings.setParseAvogadroCsymbol(False)
    settings.setComparisonCaseSensitivity(True)
    # In PEtab, pi is an identifier like any other, and a logarithm's base comes second.
    source = re.sub(r"\bpi\b", spelled("pi"), formula.replace("**", "^"))
    tree = libsbml.parseL3FormulaWithSettings(re.sub(r"\blog\s*\(", "petab_log(", source), settings)
    if tree is None:
        raise ValueError(f"Cannot read the formula {formula[:80]!r}.")
    return text_of(tree, meanings or {}, {})


def text_of(
    node: libsbml.ASTNode,
    meanings: Mapping[str, str],
    functions: Mapping[str, libsbml.FunctionDefinition],
    depth: int = 0,
) -> str:
    """A name, a number, a call or a bracket, so that it can stand anywhere."""
    if node is None or depth > 2 * MAX_DEPTH:
        raise unsupported("mathematics that is missing, or nested this deeply")
    kind, name = node.getType(), node.getName() or ""
    if kind in _CONSTANTS:
        return _CONSTANTS[kind]
    if node.isNumber():
        return number_text(node.getValue())
    if kind == libsbml.AST_NAME:
        return spelled(name, meanings)
    parts = [text_of(child, meanings, functions, depth + 1) for child in _operands(node)]
    if kind == libsbml.AST_FUNCTION and name in functions:
        function = functions[name]
        names = [function.getArgument(k).getName() for k in range(function.getNumArguments())]
        arguments = dict(zip(names, parts, strict=True))
        text = text_of(function.getBody(), arguments, functions, depth + 1)
    elif kind == libsbml.AST_MINUS and len(parts) == 1:
        text = f"(-{parts[0]})"
    elif kind in _JOINED:
        empty = "1" if _JOINED[kind] in ("*", "and") else "0"
        text = f"({f' {_JOINED[kind]} '.join(parts) or empty})"
    else:
        text = _call(name, parts)
    if len(text) > MAX_SIDE_LENGTH:
        raise unsupported(f"an expression of over {MAX_SIDE_LENGTH:,} characters")
    return text


def _operands(node: libsbml.ASTNode) -> list[libsbml.ASTNode]:
    """A long sum or product comes as a deep tree, and leaves as one list."""
    kind, found = node.getType(), list[libsbml.ASTNode]()
    while True:
        children = [node.getChild(k) for k in range(node.getNumChildren())]
        chained = kind in (libsbml.AST_PLUS, libsbml.AST_TIMES)
        if not (chained and children and children[0].getType() == kind):
            return children + found
        node, found = children[0], children[1:] + found


def _call(name: str, parts: list[str]) -> str:
    if name == "petab_log":
        name, parts = "log", parts[::-1]
    if name in ("root", "sqrt") and parts[:-1] == ["2.0"]:
        name, parts = "sqrt", parts[1:]
    if name == "log10":
        parts = parts[-1:]
    if (name, len(parts)) in _SPELLED:
        return _SPELLED[name, len(parts)].format(*parts)
    if name in ("piecewise", "min", "max") and len(parts) == 1:
        return parts[0]
    if name == "piecewise" and parts:
        return f"piecewise({', '.join(parts + ['0'] * (1 - len(parts) % 2))})"
    if name in ("min", "max") and parts:
        return f"{name}({parts[0]}, {_call(name, parts[1:])})"
    if name not in BUILT_IN:
        raise unsupported(f"the function {name!r}")
    return f"{name}({', '.join(parts)})"
