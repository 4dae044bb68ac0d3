"""Channels that are early or late by a fraction of a step, against exact solutions."""

import jax
import numpy as np
import pytest
from helpers import bounds, coefficients, predator_prey, samples
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.signal import lfilter

import jid

T, STEP = 0.1 * np.arange(200), 0.1
SPRING, POLE = ["dt(x) ~ v", "dt(v) ~ x + v"], -0.15 + 1j * np.sqrt(4 - 0.0225)
ORBIT = solve_ivp(
    predator_prey, (-1, 11), [4, 2], "DOP853", dense_output=True, rtol=1e-12, atol=1e-12
).sol


def white(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def assert_right(equation, truth, within=np.inf):
    errors = abs(equation.coefficients - truth)
    assert equation.status == "certified"
    assert (errors <= np.minimum(equation.error_bounds, within)).all()


def closed_loop(targets, gain=2.0, integral_gain=1.0):
    """It obeys dt(x) = -0.5*x + u, under a controller that holds its output."""
    x, integral, rows, decay = 1.0, 0.0, [], np.exp(-0.5 * STEP)
    for target in np.repeat(targets, len(T) // len(targets)):
        integral += integral_gain * STEP * (target - x)
        rows.append((x, u := gain * (target - x) + integral))
        x = decay * x + 2 * (1 - decay) * u
    return np.array(rows).T


@pytest.mark.parametrize("inputs", [[], ["u"]])
def test_a_controllers_output_is_found_to_be_held_and_simulated_so(inputs):
    data = samples(T, closed_loop([0.6, -0.3, 0.9, -0.8]).round(5), "xu")
    fit = jid.identify(data, "dt(x) ~ x + u", inputs=inputs)
    assert_right(fit["dt(x)"], [-0.5, 1], 0.01)
    assert fit.timing == 1 and fit.score(data)["x"] < 0.01


@pytest.mark.parametrize("noise", [0.0, 1e-3])
def test_a_hold_that_leaves_no_trace_is_covered(noise):
    x, u = closed_loop([0.0], integral_gain=3.0)
    fit = jid.identify(samples(T, [x + noise * white(len(T)), u], "xu"), "dt(x) ~ x + u")
    assert_right(fit["dt(x)"], [-0.5, 1])


@pytest.mark.parametrize(
    "response",
    [(1 - np.exp(-POLE * STEP)) / STEP, POLE / (1 + 0.7 * STEP * POLE), POLE * np.exp(0.04 * POLE)],
    ids=["backward difference", "lagging sensor", "early"],
)
def test_a_lag_that_one_formula_shows_is_undone_in_the_other(response):
    states = np.real([np.exp(POLE * T), response * np.exp(POLE * T)]) + 1e-3 * white((2, len(T)))
    fit = jid.identify(samples(T, states, "xv"), SPRING)
    assert_right(fit["dt(v)"], [-4, -0.3], [0.06, 0.01])
    assert any(text.startswith("Check the timing of") for text in fit.advice)


def test_a_lag_that_one_formula_rules_out_does_not_widen_the_other():
    states = np.real([np.exp(POLE * T), POLE * np.exp(POLE * T)]) + 1e-3 * white((2, len(T)))
    both, alone = (jid.identify(samples(T, states, "xv"), text) for text in (SPRING, SPRING[1]))
    assert both["dt(v)"].error_bounds[1] < alone["dt(v)"].error_bounds[1] / 5
    assert both.timing is None and not both.advice


@settings(max_examples=12)
@given(
    late=st.floats(-1, 1), noise=st.sampled_from([0, 1e-4, 1e-2]), seed=st.integers(0, 2**32 - 1)
)
def test_bounds_hold_however_late_a_channel_is(late, noise, seed):
    t = np.linspace(0, 10, 401)
    states = [ORBIT(t)[0], ORBIT(t - late * t[1])[1]] + noise * white((2, len(t)), seed)
    states[np.random.default_rng(seed).random(states.shape) < 0.03 * (seed % 2)] = np.nan
    fit = jid.identify(samples(t, states), "dt(x), dt(y) ~ x + y + x*y")
    errors = abs(coefficients(fit) - np.array([[3, 0, -1], [0, -6, 1]]).T)
    assert (errors <= bounds(fit)).all() and errors.max() < 0.01 + 10 * noise


def test_standard_errors_count_a_fitted_lag():
    fits, rates = [], np.array([0.9, 1.3])
    waves = np.exp(1j * np.outer(T, rates))
    x, u = (waves / (0.5 + 1j * rates)).imag.sum(1), (waves * np.exp(-0.08j * rates)).imag.sum(1)
    for seed in range(20):
        data = samples(T, [x + 2e-3 * white(len(T), seed), u], "xu")
        fits.append(jid.identify(data, "dt(x) ~ x + u")["dt(x)"])
    scatter = np.sqrt(np.mean([(each.coefficients - [-0.5, 1]) ** 2 for each in fits], axis=0))
    stated = np.median([each.standard_errors for each in fits], axis=0)
    assert (abs(np.log(stated / scatter)) < np.log(2)).all()


def test_a_delay_that_is_a_little_wrong():
    rates = np.array([0.7, 1.9, 3.1])
    waves = np.exp(1j * np.outer(T, rates))
    x = (waves * np.exp(-0.57j * rates) / (1 + 1j * rates)).imag.sum(axis=1)
    data = samples(T, [x + 1e-4 * white(len(T)), waves.imag.sum(axis=1)], "xu")
    assert_right(jid.identify(data, "dt(x) ~ x + u(t - 0.5)")["dt(x)"], [-1, 1], 2e-3)


@pytest.mark.parametrize("share", [0.02, 0.2])
def test_a_sensor_that_also_sees_its_input(share):
    u, decay = np.floor(T / 4 + 1e-9) % 2, np.exp(-0.5 * STEP)
    x = lfilter([0, 2 * (1 - decay)], [1, -decay], u) + share * u + 1e-3 * white(len(T))
    (found,) = jid.identify(samples(T, [x, u], "xu"), "dt(x) ~ x + u").equations
    assert (abs(found.coefficients - [-0.5, 1]) <= found.error_bounds).all()


def test_traced_code_covers_a_lag_too():
    late = POLE * np.exp(POLE * (T - STEP / 2))
    data = samples(T, np.real([np.exp(POLE * T), late]) + 1e-3 * white((2, len(T))), "xv")
    plan = jid.plan(data, SPRING[1])
    found = jax.jit(lambda data: jid.recover(jid.assemble(data, SPRING[1], plan=plan)))(data)
    errors = abs(found.coefficients[:, 0] - np.array([-4, -0.3]))
    assert errors.max() > 0.1 and (errors <= found.certificate.error_bounds[:, 0]).all()
    assert found.certificate.certified


@pytest.mark.parametrize("size", [0.0, 1e-4])
@pytest.mark.parametrize("delay", [0, 5])
def test_the_kinks_of_a_precise_step_response_hide_no_missing_term(size, delay):
    t, x, u = 0.1 * np.arange(304), [10.0], np.repeat([1.0, 2.0] * 4, 38)
    for level in np.r_[np.ones(delay), u][: len(t) - 1]:
        step = solve_ivp(lambda _, y, u=level: u - 0.1 * y - size * y**2, t[:2], x[-1:], rtol=1e-11)
        x.append(step.y[0, -1])
    data = jid.Samples({"t": t}, {"x": x + 1e-6 * white(len(t)), "u": u})
    (equation,) = jid.identify(data, f"dt(x) ~ 1 + x + u(t - {delay / 10})").equations
    assert (abs(equation.coefficients - [0, -0.1, 1]) <= equation.error_bounds).all()
    assert size or equation.status == "certified"


def test_the_corners_of_an_inputs_ramps_are_no_correlated_noise():
    t, knots = np.linspace(0, 30, 1001), (np.linspace(0, 30, 5), [0.0, 2.0, 0.5, 3.0, 1.0])
    run = solve_ivp(
        lambda t, x: np.interp(t, *knots) - 0.5 * x - 0.1 * x**2,
        (0, 30),
        [0.0],
        t_eval=t,
        rtol=1e-9,
    )
    data = jid.Samples({"t": t}, {"x": run.y[0] + 1e-3 * white(len(t)), "u": np.interp(t, *knots)})
    assert jid.identify(data, "dt(x) ~ 1 + x + x^2 + u").certified
    assert jid.identify(data, "dt(x) ~ 1 + x + u").status == "misfit"
