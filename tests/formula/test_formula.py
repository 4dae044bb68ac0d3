import math

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jid.formula.expression import evaluate
from jid.formula.formula import parse
from jid.formula.parsing import Vocabulary

WORDS = Vocabulary(["t"], ["x", "y", "lambda"], ["own"])
POINT = {"t": 0.3, "x": 1.7, "y": -0.4, "lambda": 2.0}


def values(text):
    formula = parse(text, WORDS)
    functions = {"own": lambda a, b: a - 2 * b}
    terms = formula.columns[: len(formula.terms)]
    return [
        float(evaluate(term, lambda n: jnp.asarray(POINT[n.name]), functions)) for term in terms
    ]


def test_poly_lists_monomials_by_degree():
    assert parse("dt(x) ~ poly(x, y, degree=2)", WORDS).terms == (
        "1",
        "x",
        "y",
        "x^2",
        "x*y",
        "y^2",
    )
    assert values("0 ~ poly(x - y, degree=2)") == pytest.approx([1, 2.1, 2.1**2])


def test_only_an_outer_plus_separates_terms_and_none_are_merged():
    formula = parse("dt(x), y ~ (x + y) + x - y + 1e+3*x + x + x", WORDS)
    assert formula.terms == ("(x + y)", "x - y", "1e+3*x", "x", "x")
    assert formula.targets == ("dt(x)", "y")


def test_terms_mean_what_python_means():
    t, x, y = 0.3, 1.7, -0.4
    found = values("0 ~ -x^2 + x**y/t + 2^-1*sin(pi*t) + lambda*sign(y) + own(x, y) + y^3")
    expected = [-(x**2), x**y / t, math.sin(math.pi * t) / 2, -2, x - 2 * y, y**3]
    assert found == pytest.approx(expected)


def test_outer_derivatives_move_onto_the_test_function():
    formula = parse("dt(dt(x), 2) ~ (2*dt(x) - y) + x*dt(y)", WORDS)
    assert [piece.orders for piece in formula.pieces] == [(1,), (0,), (0,), (3,)]
    np.testing.assert_array_equal(formula.mixing, [[2, 0, 0], [-1, 0, 0], [0, 1, 0], [0, 0, 1]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dt(x) ~ w", "Unknown name 'w'.*x, y, lambda, t"),
        ("dz(x) ~ x", "Unknown function 'dz'.*dt"),
        ("dt(x) = x", "one '~'"),
        ("dt(x) ~ x + ", "missing"),
        ("dt(x) ~ (x", "parentheses"),
        ("dt(x) ~ 2x", "need a \\*"),
        ("dt(x, 1.5) ~ x", "whole number"),
        ("dt(dt(x, 4), 4) ~ x", "order 6"),
        ("dt(x) ~ poly(x, y, degree=9999)", "at most 1,000 terms"),
        ("dt(x) ~ " + "x + " * 1000 + "x", "at most 1,000 terms"),
        ("dt(x) ~ " + "sin(" * 100 + "x" + ")" * 100, "64 operations"),
        ("dt(x) ~ __import__('os')", "not part of the formula language"),
        ("dt(x) ~ x.real", "arithmetic on names"),
        ("dt(x) ~ exec(x)", "Unknown function"),
        ("0, x ~ y", "must stand alone"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_formulas_get_one_clear_line(text, message):
    with pytest.raises(ValueError, match=message) as error:
        parse(text, WORDS)
    assert "\n" not in str(error.value)


TOKENS = ["x", "y", "dt", "poly", "degree", "sin", "9", "1e999", ".", " ", *"()^*/+-=,"]


@given(st.lists(st.lists(st.sampled_from(TOKENS), max_size=8).map("".join), min_size=20))
def test_any_text_parses_or_is_refused_as_a_value(texts):
    for text in texts:
        try:
            formula = parse(f"dt(x) ~ {text}", WORDS)
        except ValueError as error:
            assert str(error)
        else:
            assert len(formula.columns) == len(formula.terms) + 1
