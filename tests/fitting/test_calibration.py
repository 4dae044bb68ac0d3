"""A seeded slice of the calibration, and a record of each kind that once got a wrong answer."""

import itertools

import error_kinds
import numpy as np
import pytest
import random_systems
from helpers import QUADRATIC, bounds, coefficients, predator_prey, samples, statuses, trajectory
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


@pytest.mark.parametrize("kind", [k for k in error_kinds.KINDS if "missing term" not in k])
def test_bounds_hold_and_are_of_use_under_each_kind_of_error(kind):
    found = sliced(kind, 10)
    assert max(outcome.share for outcome in found) <= 1
    assert any(outcome.useful for outcome in found)


@pytest.mark.parametrize("kind", error_kinds.CORNERED)
def test_a_missing_term_does_not_hide_behind_the_corners_of_an_input(kind):
    assert max(outcome.share for outcome in sliced(kind, 12)) <= 1


def test_a_missing_term_that_leaves_a_trace_is_caught_or_covered():
    found = sliced("missing term", 30)
    assert max(outcome.share for outcome in found) <= 1
    # Under fainter noise, the residual may as well be an integrator's.
    assert np.mean([o.status == "misfit" for o in found if o.settings["noise"] >= 1e-4]) > 0.5


@pytest.mark.parametrize(
    ("kind", "seed", "index"),
    [
        ("missing term", 101, 60),
        ("filtered", 101, 25),
        ("fixed steps", 31, 313),
        ("mixed", 31, 100),
        ("mixed", 51, 348),
        ("mixed", 72, 217),
        ("quantised", 71, 39),
        ("mixed", 72, 953),
        ("feedthrough", 76, 40),
        ("running total", 73, 3),
        ("drift", 75, 92),
        ("missing term, pulses", 0, 47),
        ("missing term, pulses", 120, 16),
        ("missing term, pulses", 120, 37),
        ("missing term, switching", 0, 38),
        ("missing term, switching", 0, 194),
        ("missing term, kick", 110, 11),
        ("missing term, kick", 110, 38),
        ("missing term, ramps", 122, 72),
        ("missing term, switching", 122, 79),
        ("missing term, switching", 122, 83),
        ("missing term, kick", 122, 47),
        ("missing term, kick", 122, 94),
    ],
)
def test_errors_that_the_terms_hide_well_are_covered(kind, seed, index):
    case = error_kinds.attempt(kind, seed, index)
    assert max(outcome.share for outcome in outcomes(case, ("identify", "select"))) <= 1


@pytest.mark.parametrize(
    ("kind", "seed", "index"),
    [
        ("late channel", 51, 6),
        ("late channel", 52, 369),
        ("lagging sensor", 51, 39),
        ("late channel", 53, 1),
        ("feedthrough", 52, 76),
        ("fixed steps", 51, 21),
    ],
)
def test_errors_that_leave_no_trace_are_covered_after_refinement_too(kind, seed, index):
    found = outcomes(error_kinds.attempt(kind, seed, index), ("identify", "refine"))
    assert all(outcome.status == "certified" and outcome.share <= 1 for outcome in found)


@pytest.mark.parametrize(("curve", "status"), [(0.3, "misfit"), (0.0, "certified")])
def test_shuffled_rows_hide_no_curve_in_a_static_law(curve, status):
    random = np.random.default_rng(0)
    x = random.uniform(0, 3, 200)
    y = 1 + 2 * x + curve * x**2 + 0.01 * random.normal(size=200)
    fit = jid.identify(samples(np.arange(200.0), [x, y]), "y ~ 1 + x")
    assert fit.status == status and (abs(coefficients(fit) - [[1], [2]]) <= bounds(fit)).all()


@pytest.mark.parametrize(
    ("formula", "truth"), [("y ~ x + x*y", [4, -2]), ("x ~ y + x*y", [0.25, 0.5])]
)
def test_a_target_does_not_pass_for_a_missing_term(formula, truth):
    x = 1.2 + np.sin(T)
    y = 4 * x / (1 + 2 * x) + 1e-3 * np.random.default_rng(0).normal(size=len(T))
    fit = jid.identify(samples(T, [x, y]), formula)
    assert_right(fit, np.array(truth)[:, None], 0.01)
    assert (bounds(fit)[:, 0] < np.abs(truth)).all()


def test_a_missing_term_is_covered_in_forty_steps_of_a_discrete_law():
    for random in map(np.random.default_rng, range(10)):
        u, y = random.normal(size=40), np.zeros(40)
        for k in range(39):
            y[k + 1] = 0.8 * y[k] + 0.5 * u[k] - 0.02 * y[k] ** 3
        data = samples(np.arange(40.0), [y + 1e-3 * random.normal(size=40), u], "yu")
        fit = jid.identify(data, "y(t + 1) ~ y + u", inputs=["u"])
        assert (abs(coefficients(fit) - [[0.8], [0.5]]) <= bounds(fit)).all()


def test_an_inputs_noise_is_no_proof_that_it_has_no_effect():
    found = outcomes(error_kinds.attempt("noisy input", 73, 11), ("identify", "refine"))
    assert all(outcome.share <= 1 for outcome in found)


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


@pytest.mark.parametrize("rest", np.linspace(-0.49, 0.49, 6))
@pytest.mark.parametrize("levels", [16, 64])
def test_a_coarse_converter_may_misread_where_a_decay_comes_to_rest(rest, levels):
    t = np.linspace(0, 30, 301)
    fit = jid.identify(samples(t, [np.round(rest + levels * np.exp(-t))]), "dt(x) ~ 1 + x")
    assert (abs(coefficients(fit)[:, 0] - [rest, -1]) <= bounds(fit)[:, 0]).all()
    assert bounds(fit)[0, 0] < levels / 2


@pytest.mark.parametrize("noise", [1e-4, 1e-2])
def test_a_static_law_under_a_step_has_the_errors_of_least_squares(noise):
    u = np.repeat([0.0, 1.0, 3.0], 200)
    x = 20 + 2 * u + noise * np.random.default_rng(0).normal(size=600)
    fit = jid.identify(samples(np.arange(600.0), [x, u], "xu"), "x ~ 1 + u", inputs=["u"])
    exact = np.sqrt(np.diag(np.polyfit(u, x, 1, cov=True)[1]))[::-1]
    assert_right(fit, [[20], [2]], noise)
    assert (abs(np.log(fit.equations[0].standard_errors / exact)) < np.log(2)).all()
    assert bounds(fit).max() < 10 * noise


@pytest.mark.parametrize("seed", range(3))
def test_correlated_noise_on_a_step_response_is_no_misfit(seed):
    u, fade = np.repeat([0.0, 1.0, -0.5], 600), np.exp(-0.01)
    noise = signal.lfilter([0.003], [1, -0.95], np.random.default_rng(seed).normal(size=u.size))
    x = signal.lfilter([0, 1 - fade], [1, -fade], u) + noise
    fit = jid.identify(samples(0.01 * np.arange(u.size), [x, u], "xu"), "dt(x) ~ x + u")
    assert_right(fit, [[-1], [1]], 0.05)
    assert bounds(fit).max() < 0.5


@pytest.mark.parametrize("kept", [0.9, 0.99])
def test_a_slow_load_may_pass_for_the_plant_in_a_loop_at_rest(kept):
    for random in map(np.random.default_rng, range(8)):
        loads = signal.lfilter([1], [1, -kept], random.normal(size=1_000))
        state, total, rows = 1.0, 0.0, []
        for load in 0.1 * loads / loads.std():
            read = state + 0.01 * random.normal()
            total += 1 - read
            rows.append([read, 1 - read + 0.1 * total])
            state = 0.7 * state + 0.35 * rows[-1][1] + load
        fit = jid.identify(samples(np.arange(1e3), np.transpose(rows), "xu"), "x(t + 1) ~ x + u")
        assert (abs(coefficients(fit) - [[0.7], [0.35]]) <= bounds(fit)).all()


@pytest.mark.parametrize("noise", [1e-3, 1e-2, 3e-2])
def test_a_ramp_of_twice_the_noise_on_cycles_is_certified_and_a_larger_one_is_named(noise):
    _, states = trajectory(predator_prey, [2, 2], 6, len(T))
    white, sizes = np.random.default_rng(0).normal(size=states.shape), noise * states.std(axis=1)
    formula, truth = "dt(x), dt(y) ~ x + y + x*y", np.array([[3, 0, -1], [0, -6, 1]]).T
    slight, plain = (
        jid.identify(samples(T, states + sizes[:, None] * (ramp * T / 6 + white)), formula)
        for ramp in (2, 8)
    )
    assert_right(slight, truth, noise)
    assert bounds(slight).max() < 200 * noise
    assert statuses(plain) == ["misfit"] * 2 and "for drift" in plain.advice[0]


@pytest.mark.parametrize("end", [0.3, 1.5, 6, 20, 80])
@pytest.mark.parametrize(
    ("formula", "truth", "field"),
    [
        ("dt(x) ~ x", [-0.5], lambda t, x: -0.5 * x - 0.01 * x**2),
        ("dt(x) ~ 1 + x", [1, -0.5], lambda t, x: 1 - 0.5 * x - 1e-4 * x**4),
        (LOGISTIC, [2, -1], lambda t, x: 2 * x - x**2 + 0.003 * x**3),
    ],
)
def test_a_missing_term_is_caught_or_covered_however_well_it_is_mimicked(
    formula, truth, field, end
):
    """The noise rises until the term is within three times its residual."""
    t, x = trajectory(field, [3.0], end, len(T))
    white, seen = x.std() * np.random.default_rng(0).normal(size=x.shape), []
    trace = jid.identify(samples(t, x), formula, test_functions=50).equations[0].residual
    for noise in np.geomspace(1e-9, 0.1, 13):
        (found,) = jid.identify(samples(t, x + noise * white), formula, test_functions=50).equations
        if found.residual > 1.1 * trace:
            break
        seen.append(found.status)
        assert (np.abs(found.coefficients - truth) <= found.error_bounds).all()
    assert jid.Status.MISFIT in seen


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


@pytest.mark.parametrize("kind", [np.float64, np.float32])
def test_a_slow_decay_that_rounding_makes_straight(kind):
    """It loses about the same number of levels in each step, or takes the same steps for each."""
    for rate, levels in itertools.product([0.003, 0.03], [1 / 17, 1 / 5.02, 0.98, 1, 2.5, 4.1]):
        x = 2.3 * np.exp(-rate * T)
        step = np.ptp(x) / (levels * len(T))
        fit = jid.identify(samples(T, [(step * np.round(x / step)).astype(kind)]), "dt(x) ~ 1 + x")
        assert (np.abs(coefficients(fit) - [[0], [-rate]]) <= bounds(fit)).all(), (rate, levels)
        assert statuses(fit) != ["misfit"], (rate, levels)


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


@pytest.mark.parametrize("count", [601, 1_001, 1_501])
def test_fixed_steps_err_within_the_bounds_where_the_terms_are_alike(count):
    """The states settle along one curve, so the terms mimic the steps' error almost exactly."""
    truth = np.array(
        [
            [0.6943, -0.3347, -0.8509, -0.4394, 0.0292, 0],
            [-0.4094, -0.2889, -0.65, -0.2852, 0.2988, 0.8027],
        ]
    ).T
    t, powers = np.linspace(0, 30, count), random_systems.exponents(2, 2)

    def field(y, push):
        return np.prod(y**powers, axis=1) @ truth

    states = error_kinds.stepped(field, np.array([2.7507, -2.3365]), t[1], np.zeros(count))
    fit = jid.identify(samples(t, states), QUADRATIC)
    assert fit.certified and (np.abs(coefficients(fit) - truth) <= bounds(fit)).all()


@pytest.mark.parametrize("count", [32, 40, 50])
def test_a_transient_that_few_samples_barely_resolve(count):
    truth = np.array([[0, -0.8724, 0, -0.5713]]).T
    for start in (3.0, 4.0, 5.075, 6.0):
        run = trajectory(lambda t, x: truth[1] * x + truth[3] * x**3, [start], 5, count)
        fit = jid.identify(samples(*run), "dt(x) ~ poly(x, degree=3)")
        assert (np.abs(coefficients(fit) - truth) <= bounds(fit)).all()
        assert fit.certified or start > 3


@pytest.mark.parametrize("levels", [6, 12, 24])
def test_a_noiseless_field_with_a_few_levels(levels):
    x, t = np.linspace(0, 2 * np.pi, 128)[:, None], np.linspace(0, 2, 80)
    u = sum(np.exp(-0.1 * k**2 * t) * np.sin(k * (x - 0.7 * t) + k**2) / k for k in (1, 2, 3))
    step, truth = np.ptp(u) / levels, np.array([[0, -0.7, 0.1, 0]]).T
    data = jid.Samples({"x": x[:, 0], "t": t}, {"u": step * np.round(u / step)})
    fit = jid.identify(data, "dt(u) ~ u + dx(u) + dx(u, 2) + dx(u^2)")
    assert_right(fit, truth, 2 / levels)
    # Once a field fades to a level or two, rounding is a bias, which only the bounds count.
    scores = abs(coefficients(fit) - truth)[:, 0] / fit.equations[0].standard_errors
    assert levels < 10 or scores.max() < 3


@pytest.mark.parametrize("options", [{"tolerance": 0.3}, {"noise": 3.0}])
def test_allowing_more_error_moves_no_estimate_to_zero(options):
    data = samples(T, [GROWTH + 1e-3 * np.random.default_rng(0).normal(size=len(T))])
    fit = jid.identify(data, "dt(x) ~ 1 + x + max(x, 0)^2", **options)
    np.testing.assert_allclose(coefficients(fit)[:, 0], [0, 2, -1], atol=0.02)


@pytest.mark.parametrize("option", [{"select": "no"}, {"inputs": None}, {"functions": [np.sin]}])
def test_an_option_of_the_wrong_kind_is_named(option):
    with pytest.raises(TypeError, match=f"^{next(iter(option))} "):
        jid.identify(samples(T, [GROWTH]), LOGISTIC, **option)
