"""A seeded slice of the calibration, and a record of each kind that once got a wrong answer."""

import itertools

import error_kinds
import numpy as np
import pytest
from helpers import bounds, coefficients, predator_prey, samples, statuses, trajectory
from outcomes import coverage, outcomes
from scipy import signal

import jid

T = np.linspace(0, 6, 1_501)
GROWTH = 2 / (1 + 19 * np.exp(-2 * T))
LOGISTIC, LOGISTIC_TRUTH = "dt(x) ~ x + x^2", np.array([[2], [-1]])


def sliced(kind, count):
    cases = itertools.islice(error_kinds.cases(kind, seed=0), count)
    return [outcome for case in cases for outcome in outcomes(case)]


def assert_right(fit, truth, within):
    errors = np.abs(coefficients(fit) - truth)
    assert fit.certified
    assert (errors <= bounds(fit)).all()
    assert (errors <= within * np.abs(truth).max()).all()


@pytest.mark.parametrize("kind", [k for k in error_kinds.KINDS if k != "missing term"])
def test_bounds_hold_and_are_of_use_under_each_kind_of_error(kind):
    found = sliced(kind, 10)
    assert max(outcome.share for outcome in found) <= 1
    assert any(outcome.useful for outcome in found)


def test_a_missing_term_that_leaves_a_trace_is_caught_or_covered():
    found = sliced("missing term", 15)
    assert max(outcome.share for outcome in found) <= 1
    assert np.mean([outcome.status == "misfit" for outcome in found]) > 0.5


@pytest.mark.parametrize("kind", ["white", "correlated"])
def test_intervals_cover_as_they_should(kind):
    assert 0.9 <= coverage(sliced(kind, 60)) <= 0.99


@pytest.mark.parametrize("shape", [T / 6, (T / 6) ** 2, np.sin(T / 2)])
def test_a_drift_under_the_noise_is_inside_the_bounds(shape):
    for random in map(np.random.default_rng, range(5)):
        x = GROWTH + 0.005 * (2 * shape + random.normal(size=len(T)))
        fit = jid.identify(samples(T, [x]), LOGISTIC)
        assert statuses(fit) == ["misfit"] or (np.isfinite(bounds(fit)).all() and fit.certified)
        assert (np.abs(coefficients(fit) - LOGISTIC_TRUTH) <= bounds(fit)).all()


@pytest.mark.parametrize("noise", [1e-5, 1e-4, 1e-3])
def test_a_small_missing_term_is_caught_or_covered_at_any_level_of_noise(noise):
    t, x = trajectory(lambda t, x: 2 * x - x**2 + 30 * noise * x**3, [0.1], 6, len(T))
    x += noise * np.random.default_rng(0).normal(size=x.shape)
    fit = jid.identify(samples(t, x), LOGISTIC)
    assert statuses(fit) == ["misfit"] or (np.isfinite(bounds(fit)).all() and fit.certified)
    assert (np.abs(coefficients(fit) - LOGISTIC_TRUTH) <= bounds(fit)).all()


@pytest.mark.parametrize(
    "smooth",
    [
        lambda x: signal.filtfilt(*signal.butter(4, 0.1), x),
        lambda x: signal.savgol_filter(x, 31, 3),
    ],
)
def test_a_smoothed_record_is_certified(smooth):
    x = smooth(GROWTH + 0.01 * np.random.default_rng(0).normal(size=len(T)))
    assert_right(jid.identify(samples(T, [x]), LOGISTIC), LOGISTIC_TRUTH, 0.02)


@pytest.mark.parametrize("levels", [4, 7, 16])
def test_a_sensor_with_a_few_levels(levels):
    x = np.round(levels * np.exp(-T / 2)) / levels
    assert_right(jid.identify(samples(T, [x]), "dt(x) ~ x"), [[-0.5]], 0.15)


@pytest.mark.parametrize("count", [8, 9, 10, 14])
def test_a_few_samples_at_growing_steps(count):
    t = np.r_[0, np.geomspace(0.2, 6, count - 1)]
    x = np.exp(-t / 2) + 0.005 * np.random.default_rng(count).normal(size=count)
    assert_right(jid.identify(samples(t, [x]), "dt(x) ~ x"), [[-0.5]], 0.1)


def test_an_exact_map_is_not_noise():
    path = [(0.1, 0.1)]
    for _ in range(400):
        x, y = path[-1]
        path.append((1 - 1.4 * x**2 + y, 0.3 * x))
    x, y = np.array(path).T
    data = samples(np.arange(400.0), [x[:-1], y[:-1], x[1:], y[1:]], "xyab")
    truth = np.array([[1, 0, 1, -1.4, 0, 0], [0, 0.3, 0, 0, 0, 0]]).T
    assert_right(jid.identify(data, "a, b ~ poly(x, y, degree=2)"), truth, 1e-10)


@pytest.mark.parametrize("inputs", [["u"], []])
def test_a_smooth_input_may_be_held_between_samples(inputs):
    u, x, decay = np.sin(3 * T) + np.cos(7.3 * T), np.zeros(len(T)), np.exp(-2 * T[1])
    for k in range(len(T) - 1):
        x[k + 1] = decay * x[k] + 1.5 * (1 - decay) * u[k]
    fit = jid.identify(samples(T, [x, u], "xu"), "dt(x) ~ x + u", inputs=inputs)
    assert_right(fit, [[-2], [3]], 1e-4)


def test_fixed_steps_and_a_default_tolerance_are_certified():
    def field(y, push):
        return np.array(predator_prey(0, y))

    truth = np.array([[3, 0, -1], [0, -6, 1]]).T
    stepped = error_kinds.stepped(field, np.array([2.0, 2.0]), 0.01, np.zeros((601, 2)))
    loose = trajectory(predator_prey, [2, 2], 6, len(T), rtol=1e-3, atol=1e-6, method="RK45")
    formula = "dt(x), dt(y) ~ x + y + x*y"
    assert_right(jid.identify(samples(0.01 * np.arange(601), stepped), formula), truth, 1e-5)
    assert_right(jid.identify(samples(*loose), formula), truth, 1e-2)


@pytest.mark.parametrize("options", [{"tolerance": 0.3}, {"noise": 3.0}])
def test_allowing_more_error_moves_no_estimate_to_zero(options):
    data = samples(T, [GROWTH + 1e-3 * np.random.default_rng(0).normal(size=len(T))])
    fit = jid.identify(data, "dt(x) ~ 1 + x + max(x, 0)^2", **options)
    np.testing.assert_allclose(coefficients(fit)[:, 0], [0, 2, -1], atol=0.02)


@pytest.mark.parametrize("option", [{"select": "no"}, {"inputs": None}, {"functions": [np.sin]}])
def test_an_option_of_the_wrong_kind_is_named(option):
    with pytest.raises(TypeError, match=f"^{next(iter(option))} "):
        jid.identify(samples(T, [GROWTH]), LOGISTIC, **option)
