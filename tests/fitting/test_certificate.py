"""The certificate on data whose right answer is known, and the report that goes with it."""

import json

import numpy as np
import pytest
from helpers import (
    LORENZ,
    LORENZ_TRUTH,
    OSCILLATOR_TRUTH,
    PREDATOR_PREY_TRUTH,
    QUADRATIC,
    bounds,
    coefficients,
    lorenz,
    oscillator,
    predator_prey,
    samples,
    statuses,
    trajectory,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import odeint
from scipy.signal import lfilter

import jid
from jid.solver.margins import LOOSEST

COUNT = 2_001


def circle(radius, rtol, noise, method, end=20):
    t, states = trajectory(oscillator, [radius, 0], end, COUNT, rtol, method=method)
    return samples(t, states + noise * np.random.default_rng(radius).normal(size=states.shape))


def assert_honest(fit, truth):
    assert (np.abs(coefficients(fit) - truth) <= bounds(fit)).all()


@pytest.mark.parametrize("method", ["RK45", "DOP853", "LSODA"])
@pytest.mark.parametrize(("rtol", "noise"), [(1e-12, 0), (1e-6, 0), (1e-3, 0), (1e-12, 1e-3)])
def test_one_circle_hides_its_radius_and_two_reveal_it(method, rtol, noise):
    runs = [circle(radius, rtol, noise, method) for radius in (2, 3)]
    one, two = jid.identify(runs[0], QUADRATIC), jid.identify(runs, QUADRATIC)
    assert statuses(one) == ["not_identifiable"] * 2
    assert one.equations[0].rank == 5
    np.testing.assert_allclose(one.equations[0].relations, [[-4, 0, 0, 1, 0, 1]], rtol=0.05)
    assert np.isinf(bounds(one)[:, 0]).tolist() == [True, False, False, True, False, True]
    assert two.certified
    assert_honest(one, OSCILLATOR_TRUTH)
    assert_honest(two, OSCILLATOR_TRUTH)


@pytest.mark.parametrize("rtol", [1e-3, 1e-6])
def test_numerical_damping_is_neither_rank_nor_outside_the_bounds(rtol):
    fit = jid.identify(circle(1, rtol, 0, "RK23", end=100), QUADRATIC)
    assert_honest(fit, OSCILLATOR_TRUTH)
    assert fit.equations[0].rank == 5


@pytest.mark.parametrize("tests", [None, "compact"])
def test_a_loose_integrator_on_few_samples_is_not_taken_for_a_sensor(tests):
    for rate in np.linspace(2.2, 2.4, 21):
        A = np.array([[-0.09, -rate], [rate, 0.01]])
        run = trajectory(lambda t, s, A=A: A @ s, [-0.07, -0.58], 5, 40, 1e-3, method="RK23")
        fit = jid.identify(samples(*run), "dt(x), dt(y) ~ x + y", test_functions=tests)
        assert_honest(fit, A.T)


def test_a_bias_that_the_dictionary_absorbs_whole_is_inside_the_bounds():
    run = trajectory(lambda t, x: -0.008 * x - 1.87 * x**2, [0.96], 10, 2_001, 1e-6, 1e-9, "RK23")
    fit = jid.identify(samples(*run), "dt(x) ~ poly(x, degree=3)")
    assert fit.certified
    assert_honest(fit, np.array([[0, -0.008, -1.87, 0]]).T)


def test_the_report_names_the_relation_and_the_next_step():
    text = str(jid.identify(circle(2, 1e-12, 0, "DOP853"), QUADRATIC))
    assert "dt(x) = y + (undetermined)" in text
    assert "x^2 + y^2 = 4" in text
    assert "Change the input, and run at least 1 more experiment" in text


def test_a_conservation_law_is_named():
    def epidemic(t, state):
        S, I, _ = state  # noqa: E741
        return [-0.5 * S * I, 0.5 * S * I - 0.1 * I, 0.1 * I]

    data = samples(*trajectory(epidemic, [0.99, 0.01, 0], 100, COUNT, 1e-10), names="SIR")
    fit = jid.identify(data, "dt(S), dt(I), dt(R) ~ poly(S, I, R, degree=2)")
    assert [equation.rank for equation in fit.equations] == [6] * 3
    assert np.count_nonzero(fit.equations[0].relations, axis=1).tolist() == [4] * 4
    assert "S + I + R = 1" in str(fit)


def test_a_constant_input_leaves_the_other_coefficients_their_bounds():
    t, states = trajectory(lambda t, s: [s[1], 1 - 2 * s[0] - 0.3 * s[1]], [0, 0], 20, COUNT, 1e-9)
    data = samples(t, [*states, np.ones(COUNT)], names="xvu")
    equation = jid.identify(data, ["dt(x) ~ v", "dt(v) ~ 1 + u + u^2 + x + v"])["dt(v)"]
    assert equation.to_dict()["error_bounds"][:3] == [None] * 3
    assert (np.abs(equation.coefficients[3:] - [-2, -0.3]) <= equation.error_bounds[3:]).all()
    assert equation.error_bounds[3:].max() < 1e-3


@given(
    powers=st.lists(st.integers(-30, 30), min_size=3, max_size=3), noise=st.sampled_from([0, 1e-3])
)
def test_units_change_nothing(powers, noise):
    t, states = trajectory(predator_prey, [1, 1], 5, COUNT, 1e-7)
    states = states + noise * np.random.default_rng(0).normal(size=states.shape)
    a, b, c = 10.0 ** np.array(powers)
    plain = jid.identify(samples(t, states), QUADRATIC)
    scaled = jid.identify(samples(c * t, states * [[a], [b]]), QUADRATIC)
    units = np.array([a, b]) / c / np.array([1, a, b, a * a, a * b, b * b])[:, None]
    assert plain.certified
    assert scaled.certified
    np.testing.assert_allclose(coefficients(scaled) / units, coefficients(plain), atol=1e-9)
    np.testing.assert_allclose(bounds(scaled) / units, bounds(plain), rtol=1e-2)


@given(
    seed=st.integers(0, 2**32 - 1),
    rtol=st.sampled_from([1e-3, 1e-5, 1e-8, 1e-12]),
    method=st.sampled_from(["RK45", "DOP853", "LSODA"]),
    noise=st.sampled_from([0, 1e-6, 1e-3, 3e-2]),
    digits=st.sampled_from([3, 6, 17]),
)
def test_bounds_hold_whatever_spoiled_the_data(seed, rtol, method, noise, digits):
    random = np.random.default_rng(seed)
    start = random.uniform(1, 2.5, 2)
    t, states = trajectory(predator_prey, start, 5, COUNT, rtol, method=method)
    error = abs(states - trajectory(predator_prey, start, 5, COUNT)[1]).max() / abs(states).max()
    states = states + noise * random.normal(size=states.shape)
    fit = jid.identify(samples(t, np.char.mod(f"%.{digits}g", states).astype(float)), QUADRATIC)
    assert_honest(fit, PREDATOR_PREY_TRUTH)
    # DOP853 may err by a hundred times its tolerance, so the tolerance does not say what is loose.
    assert fit.certified or (rtol >= 1e-5 and error > LOOSEST)


def test_float32_samples_count_their_rounding():
    t, states = trajectory(oscillator, [1, 0], 20, COUNT)
    fit = jid.identify(samples(t.astype(np.float32), states.astype(np.float32)), QUADRATIC)
    assert fit.equations[0].rank == 5
    assert statuses(fit) == ["not_identifiable"] * 2
    assert_honest(fit, OSCILLATOR_TRUTH)


def test_stated_noise_widens_bounds_but_cannot_hide_what_the_samples_show():
    t, states = trajectory(predator_prey, [1, 1], 5, COUNT)
    noisy = samples(t, states + 1e-2 * np.random.default_rng(0).normal(size=states.shape))
    found, stated, understated = (
        bounds(jid.identify(noisy, QUADRATIC, noise=level)) for level in (None, 1e-2, 1e-9)
    )
    np.testing.assert_allclose(stated, found, rtol=0.3)
    assert np.isinf(understated).all()
    small, large = (
        bounds(jid.identify(samples(t, states), QUADRATIC, noise=level)) for level in (1e-4, 1e-3)
    )
    np.testing.assert_allclose(large, 10 * small, rtol=0.05)


def test_lorenz_on_its_axis_is_not_identifiable():
    fit = jid.identify(samples(*trajectory(lorenz, [0, 0, 1], 10, COUNT)), LORENZ)
    assert statuses(fit) == ["not_identifiable"] * 3
    assert "x = 0" in str(fit)
    assert_honest(fit, LORENZ_TRUTH)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_missing_term_is_a_misfit_of_its_own_equation_and_is_found(noise):
    t, states = trajectory(lorenz, [1, 1, 1], 5, COUNT, 1e-8)
    data = samples(t, states + noise * np.random.default_rng(0).normal(size=states.shape))
    fit = jid.identify(data, "dt(x), dt(y), dt(z) ~ 1 + x + y + z + x^2 + x*y + y^2 + y*z + z^2")
    assert statuses(fit) == ["certified", "misfit", "certified"]
    assert np.isinf(fit["dt(y)"].error_bounds).all()
    assert any(advice.startswith("Add x*z to the terms of dt(y)") for advice in fit.advice)


def test_a_small_missing_term_shows_in_accurate_data():
    def perturbed(t, state):
        return np.add(predator_prey(t, state), [1e-6 * state[0] ** 3, 0])

    fit = jid.identify(samples(*trajectory(perturbed, [1, 1], 5, COUNT)), QUADRATIC)
    assert statuses(fit) == ["misfit", "certified"]


@pytest.mark.parametrize("point", [(0.0, 0.0), (6.0, 3.0)])
def test_zeros_and_equilibria_are_not_identifiable(point):
    fit = jid.identify(
        samples(np.linspace(0, 5, COUNT), np.outer(point, np.ones(COUNT))), QUADRATIC
    )
    assert statuses(fit) == ["not_identifiable"] * 2
    assert fit.equations[0].rank == 1
    assert np.isfinite(coefficients(fit)).all()
    assert "nan" not in str(fit) + json.dumps(fit.to_dict(), allow_nan=False)
    assert_honest(fit, PREDATOR_PREY_TRUTH)


def test_a_term_listed_twice_is_to_be_dropped():
    fit = jid.identify(
        samples(*trajectory(predator_prey, [1, 1], 5, COUNT)), "dt(x) ~ x + x*y + y*x"
    )
    assert statuses(fit) == ["not_identifiable"]
    assert fit.advice == ["Drop the term y*x: x*y = y*x holds whatever the data."]


def test_a_term_outside_its_domain_is_invalid():
    fit = jid.identify(circle(1, 1e-8, 0, "RK45"), "dt(x) ~ y + log(x)")
    (equation,) = json.loads(json.dumps(fit.to_dict(), allow_nan=False))["equations"]
    assert equation["status"] == "invalid"
    assert equation["coefficients"] == equation["error_bounds"] == [None, None]
    assert "Check log(x):" in str(fit)


def test_several_formulas_give_the_documented_json():
    data = samples(*trajectory(predator_prey, [1, 1], 5, COUNT))
    stored = jid.identify(data, ["dt(x) ~ x + x*y", "dt(y) ~ y + x*y"]).to_dict()
    assert stored["format"] == 1
    assert stored["equations"][1] == {
        "target": "dt(y)",
        "terms": ["y", "x*y"],
        "coefficients": pytest.approx([-6, 1], rel=1e-11),
        "error_bounds": pytest.approx([0, 0], abs=1e-7),
        "rank": 2,
        "status": "certified",
        "relations": [],
        "residual": pytest.approx(0, abs=1e-11),
        "standard_errors": pytest.approx([0, 0], abs=1e-9),
        "refined": False,
        "covariance_factor": pytest.approx(np.zeros((2, 4)), abs=1e-9),
        "scales": pytest.approx([5, 0.6], rel=0.5),
    }


def test_a_homogeneous_formula_finds_the_invariant():
    (equation,) = jid.identify(circle(2, 1e-8, 0, "RK45"), "0 ~ poly(x, y, degree=2)").equations
    assert str(equation.status) == "certified"
    expected = np.array([4, 0, 0, -1, 0, -1]) / np.sqrt(18)
    assert (np.abs(equation.coefficients - expected) <= equation.error_bounds).all()
    assert equation.error_bounds.max() < 1e-4


def driven_duffing(start, error=lambda t: 0.0):
    def field(y, t):
        return [y[1], 0.8 * np.cos(1.3 * t) - 2 * y[0] - 0.3 * y[1] - 0.5 * y[0] ** 3]

    t = np.linspace(0, 20, 1_000)
    x = odeint(field, start, t, rtol=1e-12, atol=1e-12)[:, 0] + error(t)
    record = jid.Samples({"t": t}, {"x": x, "u": np.cos(1.3 * t)})
    (fit,) = jid.identify(record, "dt(x,2) ~ x + dt(x) + x^3 + u").equations
    assert np.all(abs(fit.coefficients - [-2, -0.3, -0.5, 0.8]) < fit.error_bounds)
    return fit.error_bounds.max()


def test_the_harmonics_of_an_exact_signal_do_not_pass_for_hum():
    starts = np.random.default_rng(0).normal([1.0, 0.0], 0.4, (8, 2))
    assert max(map(driven_duffing, starts)) < 1e-3


@pytest.mark.parametrize("rate", [3.0, 7.0, 12.0, 60.0])
def test_real_hum_counts_inside_the_band_of_the_tests_and_outside_it(rate):
    assert driven_duffing([1.0, 0.0], lambda t: 0.03 * np.sin(rate * t)) > 3 * 0.5 * 0.03**2 / 2


@pytest.mark.parametrize("white", [0.0, 0.002])
@pytest.mark.parametrize("cycles", [1 / 12, 0.25, 1 / 3, 0.4, 0.49])
def test_hum_keeps_its_bias_in_the_bound_whatever_its_period_in_samples(cycles, white):
    t = np.linspace(0, 30, 4_000)
    x = odeint(lambda y, _: [y[1], -4 * np.sin(y[0])], [2.0, 0.0], t, rtol=1e-12, atol=1e-12)[:, 0]
    x += 0.15 * np.sin(2 * np.pi * cycles * np.arange(len(t)) + 1)
    x += white * np.random.default_rng(0).normal(size=len(t))
    (fit,) = jid.identify(jid.Samples({"t": t}, {"x": x}), "dt(x,2) ~ sin(x)").equations
    assert abs(fit.coefficients[0] + 4) < fit.error_bounds[0] < 1


@pytest.mark.parametrize("kind", ["hum", "correlated"])
def test_a_derivative_inside_a_term_does_not_follow_noise_that_is_not_white(kind):
    def force(t):
        return np.sin(1.1 * t) + 0.7 * np.sin(1.7 * t + 1)

    def field(y, t):
        return [y[1], force(t) - 0.2 * y[1] * abs(y[1]) - 2 * y[0]]

    t, white = np.linspace(0, 40, 10_000), np.random.default_rng(0).normal(size=10_000)
    x = odeint(field, [1.0, 0.0], t, rtol=1e-11, atol=1e-11)[:, 0]
    hum = 0.07 * np.sin(0.52 * np.arange(len(t))) + 0.005 * white
    noisy = x + x.std() * (hum if kind == "hum" else lfilter([0.01], [1, -0.9], white))
    record = jid.Samples({"t": t}, {"x": noisy, "u": force(t)})
    (fit,) = jid.identify(record, "dt(x,2) ~ dt(x)*abs(dt(x)) + x + u").equations
    assert np.all(abs(fit.coefficients - [-0.2, -2, 1]) < np.minimum(fit.error_bounds, 0.005))


@pytest.mark.parametrize("hertz", [50, 150])
def test_bounds_cover_the_bias_that_hum_puts_into_a_nonlinear_term(hertz):
    t = np.linspace(0, 20, 20_001)
    x = odeint(lambda x, _: 0.15 - 0.6 * x / (0.3 + x), 3.0, t, rtol=1e-11, atol=1e-12)[:, 0]
    x += 0.05 * np.sin(2 * np.pi * hertz * t) + 0.005 * np.random.default_rng(0).normal(size=t.size)
    fit = jid.identify(jid.Samples({"t": t}, {"x": x}), "dt(x) ~ 1 + x/(0.3 + x)")["dt(x)"]
    assert np.all(abs(fit.coefficients - [0.15, -0.6]) < fit.error_bounds)
    assert fit.error_bounds.max() < 0.05
