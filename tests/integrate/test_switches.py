"""Mechanisms whose field jumps at an unknown time or threshold, against exact solutions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.optimize import least_squares

import jid
from jid.integrate.stepping import FLOOR, Control, Steps, march

T = np.linspace(0, 3, 61)
FUNCTIONS = {"step": lambda x: jnp.where(x > 0, 1.0, 0.0), "H": lambda x: jnp.heaviside(x, 0.5)}


def driven(k, edges, rises):
    """dt(x) = -k*x + u from x = 1, where u starts at zero and rises by so much at the edges."""
    since = (T[:, None] - edges).clip(min=0)
    return np.exp(-k * T) - np.expm1(-k * since) @ np.resize(rises, since.shape[1]) / k


def step(k, a):
    return driven(k, [a], 1)


def pulse(k, a, w):
    return driven(k, [a, a + w], [1, -1])


def square(k, w):
    return driven(k, np.pi / w * np.arange(60), np.r_[1, np.resize([-2, 2], 59)])


def stairs(k, P):
    return driven(k, P * np.arange(1, 60), 1)


def threshold(k, c, boost=1.0):
    """The decay is faster above c."""
    fast = k * (1 + boost)
    reached = -np.log(c) / fast
    return np.where(reached > T, np.exp(-fast * T), c * np.exp(-k * (T - reached)))


def mechanism(term):
    return jid.Mechanism(f"dt(x) = -k*x + {term}", functions=FUNCTIONS)


def differences(exact, point, by=1e-6):
    moves = by * np.eye(len(point))
    return np.transpose([exact(*point + move) - exact(*point - move) for move in moves]) / (2 * by)


def marched(model, point, method="explicit", rtol=1e-9):
    """The state at T, and then its derivatives by the parameters."""
    blank = np.zeros((1, len(T), 0, 4)), np.full((1, len(T), 1), np.nan)
    steps = Steps(T[None], np.diff(T, append=T[-1])[None], *blank)
    control = Control(rtol, np.full(1, FLOOR * rtol), method, 300.0, 8.0)
    run = march(model.field, steps, np.zeros(1, int), np.ones((1, 1)), np.array([point]), control)
    return run.sensors[0, :, 0, 0], run.sensors[0, :, 0, 2:]


SPELLINGS = {
    "(1 + sign(t - a))/2": (step, [0.7, 1.53]),
    "step(t - a)": (step, [0.7, 1.53]),
    "(1 + abs(t - a)/(t - a))/2": (step, [0.7, 1.53]),
    "max(t - a, 0)/(t - a)": (step, [0.7, 1.53]),
    "dt(max(t - a, 0))": (step, [0.7, 1.53]),
    "1e-4*step(t - a)": (lambda k, a: driven(k, [a], 1e-4), [0.7, 1.53]),
    "H(t - a)*H(a + w - t)": (pulse, [0.7, 0.83, 1.1]),
    "(1 + sign((t - a)*(a + w - t)))/2": (pulse, [0.7, 0.811, 0.002]),
    "sign(sin(w*t))": (square, [0.7, 11.0]),
    "floor(t/P)": (stairs, [0.7, 0.413]),
    "(0 - k)*x*(1 + sign(x - c))/2": (threshold, [0.7, 0.4]),
    "(0 - k)*x*step(x - c)/1000": (lambda k, c: threshold(k, c, 1e-3), [0.7, 0.4]),
}


@pytest.mark.parametrize(
    ("term", "method"),
    [
        *((term, "explicit") for term in SPELLINGS),
        ("sign(sin(w*t))", "stiff"),
        ("(0 - k)*x*(1 + sign(x - c))/2", "accurate"),
    ],
)
def test_each_spelling_of_a_jump_has_its_sensitivity(term, method):
    exact, point = SPELLINGS[term]
    states, slopes = marched(mechanism(term), point, method)
    np.testing.assert_allclose(states, exact(*point), atol=1e-8)
    expected = differences(exact, np.array(point))
    sizes = abs(expected).max(axis=0)
    np.testing.assert_allclose(slopes / sizes, expected / sizes, atol=1e-5)


@pytest.mark.parametrize("term", ["sign(sin(w*t))", "(0 - k)*x*(1 + sign(x - c))/2"])
def test_an_experiment_holds_the_derivatives_by_a_switch(term):
    model, (exact, point) = mechanism(term), SPELLINGS[term]
    values = dict(zip(model.unknowns, [*point, 1.0], strict=True))
    system = model.experiment(values, T, known=["x(0)"])({})
    expected = differences(exact, np.array(point))[1:]
    assert system.valid
    assert np.all(abs(system.G - expected) < 1e-5 * abs(expected).max(axis=0))


PULSE = mechanism("(sign(t - a) - sign(t - a - w))/2")


@given(st.floats(0.01, 2.0), st.floats(1e-4, 0.9))
@example(T[10], T[5])
@example(T[31], 0.123)
def test_a_switch_counts_once_wherever_it_falls(a, w):
    states, slopes = marched(PULSE, [0.7, a, w])
    np.testing.assert_allclose(states, pulse(0.7, a, w), atol=1e-8)
    expected = differences(pulse, np.array([0.7, a, w]))
    np.testing.assert_allclose(slopes[-1], expected[-1], atol=1e-6)


def test_a_state_that_sticks_to_a_switch_follows_its_threshold():
    states, slopes = marched(mechanism("sign(c - x)"), [0.1, 0.4], "stiff", 1e-8)
    np.testing.assert_allclose(states[20:], 0.4, atol=1e-5)
    np.testing.assert_allclose(slopes[20:], np.tile([0, 1], (41, 1)), atol=1e-4)


@pytest.mark.parametrize(
    ("term", "identifiable", "combinations"),
    [
        ("x*sign(t - lag)", ("k", "lag"), ()),
        ("sign(x - c)*x*k/2", ("k", "c"), ()),
        ("sign(t - a - b)", ("k",), ("a + b",)),
        ("sign(t + abs(past))", ("k",), ()),
    ],
)
def test_a_switching_time_is_identifiable_if_it_acts(term, identifiable, combinations):
    report = jid.identifiability(mechanism(term), known={"x(0)": 1.0})
    assert (report.identifiable, report.combinations) == (identifiable, combinations)
    assert report.decided


def fitted(term, x, **options):
    data = jid.Samples({"t": T}, {"x": x})
    return jid.estimate(mechanism(term), data, known={"x(0)": 1.0}, **options)


def noisy(x, seed, noise=0.01):
    return x + noise * np.random.default_rng(seed).normal(size=len(T))


@pytest.mark.parametrize(
    "term",
    [
        "(1 + sign(t - a))/2",
        "H(t - a)*H(a + w - t)",
        "sign(sin(w*t))",
        "floor(t/P)",
        "(0 - k)*x*(1 + sign(x - c))/2",
    ],
)
def test_a_switch_is_estimated_with_the_errors_of_least_squares(term):
    exact, truth = SPELLINGS[term]
    ratios, scores = [], []
    for seed in range(8):
        x = noisy(exact(*truth), seed)
        found, best = fitted(term, x), least_squares(lambda p, x=x: exact(*p) - x, truth)
        values, errors, bounds = (
            np.array([*named.values()])
            for named in (found.values, found.standard_errors, found.error_bounds)
        )
        assert found.certified and np.all(abs(values - truth) < bounds)
        # The likelihood has a kink wherever a switch passes a sample, so χ² is what must agree.
        assert np.sum((exact(*values) - x) ** 2) < 2 * best.cost + 0.01**2
        slopes = differences(exact, best.x)
        ratios.append(
            errors / np.sqrt(np.var(best.fun) * np.diag(np.linalg.inv(slopes.T @ slopes)))
        )
        scores.append((values - truth) / errors)
    # Some draws look disturbed, and get wider errors.
    np.testing.assert_allclose(np.median(ratios, axis=0), 1, rtol=0.1)
    assert 0.5 < np.sqrt(np.mean(np.square(scores))) < 1.6


@pytest.mark.parametrize("noise", [1e-2, 1e-4, 1e-5])
@pytest.mark.parametrize(
    ("term", "time"), [("step(t - a)", -1.0), ("step(t - a)", 5.0), ("max(t - a, 0)", 5.0)]
)
def test_a_time_outside_the_record_is_not_determined(term, time, noise):
    """A switch just inside the record can always absorb the noise at that end."""
    for seed in range(6):
        found = fitted(term, noisy(step(0.7, max(time, 0)), seed, noise))
        assert not found.certified and found.error_bounds["a"] == np.inf
        assert abs(found.values["k"] - 0.7) < found.error_bounds["k"] < np.inf


@pytest.mark.parametrize("origin", [-10.0, 2_000.0])
def test_a_switching_time_is_found_wherever_the_clock_began(origin):
    data = jid.Samples({"t": origin + T}, {"x": noisy(step(0.7, 1.53), 0)})
    found = jid.estimate(mechanism("b*step(t - a)"), data)
    assert found.certified and abs(found.values["a"] - origin - 1.53) < found.error_bounds["a"] < 1


def test_exact_data_give_the_exact_time():
    found = fitted("step(t - a)", step(0.7, 1.53))
    assert found.certified and abs(found.values["a"] - 1.53) < found.error_bounds["a"] < 1e-4


@pytest.mark.parametrize("term", ["(1 + sign(t - a))/2", "floor((t + 9)/(a + 9))"])
def test_a_rig_knows_how_well_it_will_find_a_switching_time(term):
    rig = jid.Rig(3.0, start={"x": (0.0, 1.0)}, samples=len(T), noise=0.01)
    options = {"values": {"k": 0.7, "a": 1.53}, "starts": 2, "steps": 10, "progress": False}
    best = jid.design_run(mechanism(term), rig, key=jax.random.key(0), **options)
    assert best.start["x"] == pytest.approx(1.0)
    slopes = differences(step, np.array([0.7, 1.53]))
    errors = 0.01 * np.diag(np.linalg.inv(slopes.T @ slopes)) ** 0.5
    np.testing.assert_allclose([best.standard_errors[name] for name in "ka"], errors, rtol=0.05)
