"""A whole formula, `targets ~ terms`, and the integrals that its weak form needs."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from jid.formula.expression import (
    Call,
    Derivative,
    Expression,
    Name,
    Number,
    Piece,
    Shift,
    leaves,
    shift_of,
    weak_pieces,
)
from jid.formula.orders import derivatives_in
from jid.formula.parsing import MAX_ORDER, NAME, NUMBER, Vocabulary, parse_term
from jid.formula.substitution import names_of
from jid.runtime.arrays import SameArray, namespace

MAX_TERMS = 1_000
MAX_LENGTH = 50_000

# The places of the terms and of the targets in each of several formulas.
Blocks = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


@dataclass(frozen=True)
class Formula:
    """A parsed formula. Its columns are the terms, then the targets."""

    terms: tuple[str, ...]
    targets: tuple[str, ...]
    columns: tuple[Expression, ...]
    axes: tuple[str, ...]
    blocks: Blocks = ()

    def part(self, terms: Sequence[int], targets: Sequence[int]) -> "Formula":
        """The formula with only some of the terms and targets."""
        places = [*terms, *(len(self.terms) + target for target in targets)]
        return Formula(
            tuple(self.terms[term] for term in terms),
            tuple(self.targets[target] for target in targets),
            tuple(self.columns[place] for place in places),
            self.axes,
        )

    @property
    def homogeneous(self) -> bool:
        return self.columns[-1] == Number(0.0)

    @property
    def names(self) -> set[str]:
        """The variables and axes that the formula mentions, shifted or not."""
        return {shift_of(name).variable for name in self.spelled}

    @cached_property
    def spelled(self) -> tuple[str, ...]:
        """The same with their shifts."""
        return tuple(sorted(names_of(self.columns)))

    @cached_property
    def explanatory(self) -> tuple[Name | Derivative, ...]:
        """What a further term may be made of. A target with no derivative would explain itself."""
        targets = self.part([], range(len(self.targets))).pieces
        plain = {leaf for p in targets if not any(p.orders) for leaf in leaves(p.integrand)}
        every = dict.fromkeys(leaf for piece in self.pieces for leaf in leaves(piece.integrand))
        return tuple(leaf for leaf in every if leaf not in plain)

    @cached_property
    def shifts(self) -> dict[str, Shift]:
        return {name: shift for name in self.spelled if (shift := shift_of(name)).by}

    @property
    def discrete(self) -> bool:
        """Whether this is a law in discrete time, which has shifts and no derivative."""
        return bool(self.shifts) and self.pointwise

    @cached_property
    def pointwise(self) -> bool:
        """Whether it has no derivative, and so holds at each sample."""
        return not derivatives_in(self.columns)

    @cached_property
    def curved(self) -> tuple[Piece, ...]:
        """The `pieces` whose mean an error in the variables may move."""
        return tuple(p for p in self.pieces if not isinstance(p.integrand, Name | Number))

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        """The distinct integrals that the columns are made of."""
        parts = (weak_pieces(column, len(self.axes)) for column in self.columns)
        return tuple(dict.fromkeys(piece for part in parts for _, piece in part))

    @cached_property
    def mixing(self) -> np.ndarray:
        """The matrix M with columns = pieces @ M."""
        position = {piece: index for index, piece in enumerate(self.pieces)}
        matrix = np.zeros((len(self.pieces), len(self.columns)))
        for index, column in enumerate(self.columns):
            for factor, piece in weak_pieces(column, len(self.axes)):
                matrix[position[piece], index] += factor
        return matrix

    def mix(self, pieces: SameArray, absolute: bool = False) -> SameArray:
        """pieces @ mixing, in which a piece that is not finite spoils only its own columns."""
        mixing = np.abs(self.mixing) if absolute else self.mixing
        if np.array_equal(mixing, np.eye(len(mixing))):
            return cast(SameArray, pieces[..., : len(mixing)])
        used = max(np.count_nonzero(mixing, axis=0).max(), 1)
        places = np.argsort(mixing == 0, axis=0, kind="stable")[:used]
        factors = np.take_along_axis(mixing, places, axis=0)
        places = np.where(factors == 0, places[0], places)
        return namespace(pieces).sum(pieces[..., places] * factors, axis=-2)

    @property
    def orders(self) -> tuple[int, ...]:
        """The highest derivative that the test functions take along each axis."""
        return tuple(map(max, zip(*(piece.orders for piece in self.pieces), strict=True)))


def parse(text: str | Sequence[str], vocabulary: Vocabulary) -> Formula:
    """Several formulas become one, with every term that any of them has."""
    texts = text if isinstance(text, list | tuple) and text else [text]
    _check_size(len(texts))
    formulas = [_parse_one(each, vocabulary) for each in texts]
    if len(formulas) == 1:
        return formulas[0]
    if any(formula.homogeneous for formula in formulas):
        raise ValueError("A formula '0 ~ …' cannot share a system with others; pass it alone.")
    terms: dict[tuple[Expression, int], tuple[int, str]] = {}
    targets: list[tuple[str, Expression]] = []
    blocks = []
    for formula in formulas:
        columns = formula.columns[: len(formula.terms)]
        # A term that one formula lists twice stays two terms.
        keys = [(column, columns[:place].count(column)) for place, column in enumerate(columns)]
        pairs = zip(keys, formula.terms, strict=True)
        places = tuple(terms.setdefault(key, (len(terms), name))[0] for key, name in pairs)
        blocks.append((places, tuple(len(targets) + k for k in range(len(formula.targets)))))
        targets += zip(formula.targets, formula.columns[len(columns) :], strict=True)
        _check_size(max(len(terms), len(targets)))
    return Formula(
        tuple(name for _, name in terms.values()),
        tuple(name for name, _ in targets),
        (*(column for column, _ in terms), *(column for _, column in targets)),
        formulas[0].axes,
        tuple(blocks),
    )


def _parse_one(text: object, vocabulary: Vocabulary) -> Formula:
    if not isinstance(text, str):
        raise TypeError(f"A formula is text such as 'dt(x) ~ x + y', not {type(text).__name__}.")
    if len(text) > MAX_LENGTH:
        raise ValueError(f"A formula may have at most {MAX_LENGTH:,} characters.")
    if text.count("~") != 1:
        raise ValueError("A formula has one '~' between targets and terms: 'dt(x) ~ x + y'.")
    left, right = " ".join(text.split()).split("~")
    targets = _split(left, ",")
    terms: list[str] = []
    for part in _split(right, "+"):
        terms += expand(part)
        _check_size(max(len(terms), len(targets)))
    columns = tuple(parse_term(part, vocabulary) for part in [*terms, *targets])
    if len(targets) > 1 and Number(0.0) in columns[len(terms) :]:
        raise ValueError("The target 0 must stand alone; give it a formula of its own.")
    if any(_nested_order(node, node.axis) > MAX_ORDER for node in derivatives_in(columns)):
        raise ValueError(f"Derivatives along one axis may reach order {MAX_ORDER} at most.")
    return Formula(tuple(terms), tuple(targets), columns, tuple(vocabulary.axes))


def parse_equation(text: str, vocabulary: Vocabulary) -> Expression:
    """`left = right`, with its numbers written out, as the expression left − right."""
    sides = _split(text, "=") if isinstance(text, str) and len(text) <= MAX_LENGTH else []
    if len(sides) != 2:
        raise ValueError("An equation is text with one '=', such as 'dx(u, 2) - u^3 = f'.")
    return Call("-", tuple(parse_term(" ".join(side.split()), vocabulary) for side in sides))


def check_names(names: list[str]) -> None:
    """Refuse axis and variable names that a formula could not tell apart or spell."""
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(NAME, name):
            raise ValueError(f"{name!r} is no usable name: use letters, digits and underscores.")
        if names.count(name) > 1:
            raise ValueError(f"The name {name!r} is used twice.")


def _check_size(count: int) -> None:
    if count > MAX_TERMS:
        raise ValueError(f"A formula may have at most {MAX_TERMS:,} terms, not {count:,}.")


def _split(text: str, separator: str) -> list[str]:
    """Cut at each separator outside all parentheses; the + of 1e+3 belongs to its number."""
    parts, depth = [""], 0
    for token in re.findall(f"{NAME}|{NUMBER}|.", text):
        depth += (token == "(") - (token == ")")
        if depth < 0:
            break
        if token == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    if depth != 0:
        raise ValueError(f"The parentheses do not match in {text.strip()[:80]!r}.")
    if not all(part.strip() for part in parts):
        raise ValueError(f"A term or target is missing in {text.strip()[:80]!r}.")
    return [part.strip() for part in parts]


def expand(term: str) -> list[str]:
    """The monomials of `poly(...)`, by degree; any other term as it is."""
    if not re.match(r"poly ?\(", term):
        return [term]
    call = re.fullmatch(r"poly ?\((.+), ?degree ?= ?(\d{1,4}) ?\)", term)
    if call is None:
        raise ValueError(f"Write poly(x, y, degree=2), alone between + signs, not {term[:80]!r}.")
    bases = [base if _is_atom(base) else f"({base})" for base in _split(call[1], ",")]
    degree = int(call[2])
    _check_size(len(bases))
    _check_size(min(math.comb(len(bases) + degree, degree), 10**18))
    return [
        "*".join(
            bases[index] + (f"^{power}" if power > 1 else "")
            for index, power in Counter(factors).items()
        )
        or "1"
        for total in range(degree + 1)
        for factors in itertools.combinations_with_replacement(range(len(bases)), total)
    ]


def is_product(text: str) -> bool:
    """Whether `2*text` doubles all of it."""
    return "-" not in re.sub(NUMBER, "", _outside_parentheses(text))


def _is_atom(text: str) -> bool:
    """Whether `text` is a name, or one call or parenthesis, so that `text^2` squares all of it."""
    return re.fullmatch(rf"(?:{NAME})?\)?", _outside_parentheses(text)) is not None


def _outside_parentheses(text: str) -> str:
    depths = itertools.accumulate((char == "(") - (char == ")") for char in text)
    return "".join(char for char, depth in zip(text, depths, strict=True) if depth == 0)


def _nested_order(expression: Expression, axis: int) -> int:
    if isinstance(expression, Derivative):
        order = expression.order if expression.axis == axis else 0
        return order + _nested_order(expression.operand, axis)
    arguments = getattr(expression, "arguments", ())
    return max((_nested_order(argument, axis) for argument in arguments), default=0)
