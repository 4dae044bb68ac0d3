"""`Mechanism` and `identifiability`, against exact solutions and answers worked by hand."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jid
from jid.integrate.forcing import expanded, ramped

CHAIN = jid.Mechanism(["dt(x) = -lambda*x + I*y", "dt(y) = -c*y"], observe={"seen": "x"})
VALUES = {"lambda": 2.0, "I": 3.0, "c": 0.5, "x(0)": 1.0, "y(0)": 0.7}
T = np.linspace(0, 2, 5)


def exact(values, t=T):
    a, b, c, x, y = (values[name] for name in CHAIN.unknowns)
    return x * jnp.exp(-a * t) + b * y * (jnp.exp(-c * t) - jnp.exp(-a * t)) / (a - c)


def test_a_simulation_and_its_gradient_are_exact_in_a_batch():
    def last(run, c):
        return run(VALUES | {"c": c})[-1]

    def both(run):
        return jax.vmap(jax.value_and_grad(lambda c: last(run, c)))(jnp.array([0.5, 4.0]))

    found = jax.jit(lambda: both(lambda values: CHAIN.simulate(values, T)["seen"]))()
    np.testing.assert_allclose(found, both(exact), rtol=1e-7)


def test_an_experiment_holds_the_sensitivities():
    system = CHAIN.experiment(VALUES, T, known=["I"], noise=0.5)({})
    slopes = jax.jacfwd(exact)(VALUES)
    assert system.terms == ("lambda", "c", "x(0)", "y(0)")
    expected = np.column_stack([slopes[name][1:] / 0.5 for name in system.terms])
    np.testing.assert_allclose(system.G, expected, atol=1e-8)
    assert jid.recover(system).certificate.certified


HAND = {
    "a hidden scale": (CHAIN, {}, 4, {"lambda", "c", "x(0)"}),
    "a known start": (CHAIN, {"y(0)": 2.0}, 4, {"lambda", "I", "c", "x(0)"}),
    "a start of zero": (CHAIN, {"y(0)": 0.0}, 2, {"lambda", "x(0)"}),
    "runs that blow up": (jid.Mechanism("dt(x) = a*b*x^3 + c"), {}, 3, {"c", "x(0)"}),
    "a population of millions": (
        jid.Mechanism(["dt(S) = -b*S*I/1e7", "dt(I) = b*S*I/1e7 - g*I"], {"cases": "r*I"}),
        {"S(0)": 1e7},
        4,
        {"b", "g", "r", "I(0)"},
    ),
    # With z = x + d u, only b + a d, c + d and z(0) act.
    "an input and its slope": (
        jid.Mechanism("dt(x) = -a*x + b*u + c*dt(u)", {"z": "x + d*u"}, ["u"]),
        {},
        4,
        {"a"},
    ),
}


@pytest.mark.parametrize("name", HAND)
def test_identifiability_worked_by_hand(name):
    model, known, rank, identifiable = HAND[name]
    report = jid.identifiability(model, known=known, key=jax.random.key(1))
    assert (report.rank, set(report.identifiable), report.decided) == (rank, identifiable, True)


def test_the_report_names_the_product_and_the_remedies():
    text = str(pickle.loads(pickle.dumps(jid.identifiability(CHAIN))))
    for part in ("States:     x, y", "I*y(0)", "Knowing", "sensor, on y, would settle", "local"):
        assert part in text


@given(st.lists(st.integers(-3, 3), min_size=2, max_size=8), st.floats(0.1, 10))
def test_ramps_keep_a_held_signal_and_its_integral(levels, step):
    knots = step * np.arange(len(levels))
    times, cubics = ramped(knots, np.outer(levels, [1.0, 0, 0, 0]))
    spans = np.diff(times, append=knots[-1] + step)
    ends = expanded(cubics, spans)[:, 0]
    np.testing.assert_allclose(ends[:-1], cubics[1:, 0], atol=1e-8)
    assert spans @ (ends + cubics[:, 0]) / 2 == pytest.approx(
        step * (sum(levels) + levels[0]), abs=1e-8
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dt(x) ~ x"], "with '='"),
        ([["dt(x) = -v", "2*v = k*x"]], "derivative of a state of its own"),
        ([["dt(x) = -v", "v = k*w", "w = v"]], "defined by itself"),
        ([["dt(x) = -k*x", "x = 2"]], "already has a meaning"),
        ([["dt(x) = -k*x", "when t > 1: k = 2"]], "new values to states"),
        ([["dt(x) = a0", *(f"a{k} = a{k + 1}*a{k + 1}" for k in range(40))]], "operations"),
        (["dt(x) = piecewise(1, t > 2)"], "value otherwise"),
        (["dt(x) = -k*x", {"y": "x(t - lag)"}], "by a number"),
        (["dt(x) = " + "k*x + " * 9_000 + "1"], "begins 'dt"),
        (["dt(x) = -k*x(t - 1)"], "only an input can have a delay"),
        (["dt(x) = u(t - x)", None, ["u"]], "number or a parameter"),
        (["dt(x) = u(t + 1)", None, ["u"]], "number or a parameter"),
        (["dt(x) = -k*x", None, ["u"]], "appears in no equation"),
        (["dt(x) = dt(k)"], "needs an equation"),
        (["dt(x) = __import__('os')"], "not part of the formula language"),
        (["dt(x) = -x", {"y": "dt(x, 2)"}], "no higher derivative"),
    ],
)
def test_a_bad_mechanism_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        jid.Mechanism(*arguments)
