"""For each constant of margins.py, a record on which the answer goes wrong without it."""

import functools
import sys

import error_kinds
import noisy_systems
import numpy as np
import pytest
from helpers import LORENZ, bounds, coefficients, samples, statuses
from scipy.integrate import odeint

import jid
from jid.solver import margins

T = np.linspace(0, 10, 1_001)


def white(seed, shape=T.shape):
    return np.random.default_rng(seed).normal(size=shape)


@functools.cache
def calibration_case(kind, index):
    return error_kinds.attempt(kind, 101, index)


def fitted(kind, index, **options):
    case = calibration_case(kind, index)
    data = jid.Samples(case.axes, case.variables)
    return jid.identify(data, case.formula, **case.options, **options), case.truth


def bounds_hold(kind, index):
    fit, truth = fitted(kind, index)
    return (abs(coefficients(fit) - truth) <= bounds(fit)).all()


def is_certified(kind, index):
    return fitted(kind, index)[0].certified and bounds_hold(kind, index)


def is_no_misfit(kind, index):
    return "misfit" not in statuses(fitted(kind, index)[0])


def is_useful(kind, index):
    fit, truth = fitted(kind, index)
    return bounds(fit).max() < abs(truth).max() / 10


def selects_the_true_terms(kind, index):
    (whole, truth), (fit, _) = fitted(kind, index), fitted(kind, index, select=True)
    terms = np.array(whole.equations[0].terms)
    return [list(e.terms) for e in fit.equations] == [list(terms[c != 0]) for c in truth.T]


def a_real_rest_is_kept():
    level, inflow = T.clip(max=4) + (T - 6).clip(min=0), 1.0 * ~((T >= 4) & (T < 6))
    fit = jid.identify(samples(T, [level, inflow], "xu"), "dt(x) ~ u")
    return fit.certified and not fit.outliers


def a_missing_saturation_is_covered():
    x = odeint(lambda x, t: np.sin(t) - x + 0.03 * np.tanh(x), 0.0, T, rtol=1e-11, atol=1e-12)
    fit = jid.identify(samples(T, [x[:, 0] + 1e-4 * white(0), np.sin(T)], "xu"), "dt(x) ~ x + u")
    return (abs(coefficients(fit) - [[-1], [1]]) <= bounds(fit)).all()


def a_held_input_is_found():
    u, x, decay = np.sin(3 * T) + np.cos(7.3 * T), np.zeros(len(T)), np.exp(-2 * T[1])
    for k in range(len(T) - 1):
        x[k + 1] = decay * x[k] + 1.5 * (1 - decay) * u[k]
    return jid.identify(samples(T, [x + 1e-3 * white(0), u], "xu"), "dt(x) ~ x + u").timing == 1


def circle(late, noise):
    states = [np.sin(T), np.cos(T - late * T[1])] + noise * white(0, (2, len(T)))
    return jid.identify(samples(T, states), "dt(x), dt(y) ~ x + y")


def a_lag_that_leaves_no_trace_is_covered():
    fit = circle(0.5, 1e-3)
    return (abs(coefficients(fit) - [[0, -1], [1, 0]]) <= bounds(fit)).all()


def computed_states_share_a_clock():
    return bounds(circle(0.0, 1e-9)).max() < 1e-4


def a_fit_that_explains_next_to_nothing_is_not_certified():
    u = np.sin(2 * T)
    data = samples(T, [0.3 * np.roll(u, 1) + white(0), u], "yu")
    return statuses(jid.identify(data, f"y ~ u(t - {T[1]})")) == ["not_identifiable"]


def standard_errors_are_steady():
    """Under noise of a known size, that of a gain is the noise over the norm of the input."""
    found = []
    for rate in range(1, 7):
        u = np.sin(rate * T)
        data = samples(T, [2 * u + 0.1 * white(rate), u], "yu")
        fit = jid.identify(data, "y ~ u", noise={"y": 0.1}, inputs=["u"])
        found.append(fit.equations[0].standard_errors[0] * np.linalg.norm(u) / 0.1)
    return min(found) > 0.7 and max(found) < 1.5


def slow_errors_are_counted():
    u, scores = np.sin(2 * T) + np.sin(0.7 * T), []
    for seed in range(6):
        rates, phases = np.random.default_rng(seed).uniform(0, 7, (2, 30))
        slow = 0.02 * np.sin(np.outer(T, rates) + phases).sum(axis=1)
        data = samples(np.arange(len(T)), [2 * np.roll(u, 1) + slow + 0.1 * white(seed), u], "yu")
        (found,) = jid.identify(data, "y ~ u(t - 1)").equations
        scores.append((found.coefficients[0] - 2) / found.standard_errors[0])
    return np.sqrt(np.mean(np.square(scores))) < 2


def ten_samples_are_of_use():
    t = np.linspace(0, 6, 10)
    fit = jid.identify(samples(t, [np.exp(-t / 2) + 0.005 * white(0, 10)]), "dt(x) ~ x")
    return abs(coefficients(fit) + 0.5) < bounds(fit) < 0.5


def the_bias_of_a_square_is_removed():
    x = 2 * np.sin(T)
    data = samples(T, [x + 0.2 * white(0), x**2])
    return abs(coefficients(jid.identify(data, "y ~ 1 + x^2"))[0, 0]) < 0.02


def a_sensors_noise_is_no_integrators():
    data = samples(T, [np.exp(-T / 2) + 0.005 * white(0)])
    return bounds(jid.identify(data, "dt(x) ~ x")).max() < 0.01


def a_constant_has_no_slope():
    t = np.linspace(0, 10, 20_001)
    data = samples(t, [np.full(t.size, 0.3)])
    return jid.identify(data, "dt(x) ~ 1", test_functions="compact").certified


def an_unseen_share_in_a_relation_is_covered():
    first, second = white(0, (2, 30))
    G, truth = np.c_[first, second, second + 1e-6 * first], np.array([1.0, -8.0, 9.0])
    found = jid.recover(jid.LinearSystem(G, G @ truth, G_error=1e-6))
    return abs(found.coefficients[0] - 1) <= found.certificate.error_bounds[0] < np.inf


def a_relation_is_not_pruned_away():
    data = samples(T, [np.cos(T), -np.sin(T)])
    fit = jid.identify(data, "dt(x) ~ 1 + y + x^2 + y^2", select=True)
    return statuses(fit) == ["not_identifiable"]


def a_broken_relation_is_not_reported():
    data = samples(T, [300 + np.sin(T), np.cos(T)])
    return not len(jid.identify(data, "dt(y) ~ 1 + x", noise={"x": 30.0}).equations[0].relations)


def a_map_is_a_misfit(step, terms):
    x = [0.1, 0.2]
    for _ in range(300):
        x.append(step(x[-1], x[-2]))
    fit = jid.identify(samples(np.arange(len(x)), [x]), f"x(t + 1) ~ {terms}")
    return statuses(fit) == ["misfit"]


def a_solvers_small_error_is_no_misfit():
    x, t = np.linspace(0, 6, 600), np.linspace(0, 1, 100)
    u = np.exp(-t) * np.sin(x[:, None]) + 2e-7 * t * np.sin(2 * x[:, None])
    return jid.identify(jid.Samples({"x": x, "t": t}, {"u": u}), "dt(u) ~ u").certified


def a_noisy_soliton_is_not_identifiable():
    x, t = np.linspace(-15, 15, 200), np.linspace(-3, 3, 100)
    u = 0.5 / np.cosh((x[:, None] - t) / 2) ** 2
    data = jid.Samples({"x": x, "t": t}, {"u": u + u.std() * white(0, u.shape)})
    fit = jid.identify(data, "dt(u) ~ u + dx(u) + dx(u^2) + dx(u, 2) + dx(u, 3)", select=True)
    return statuses(fit) == ["not_identifiable"]


@functools.cache
def noisy_lorenz():
    system = noisy_systems.SYSTEMS["Lorenz"]._replace(samples=10_001)
    clean = system.solve()
    noise = 0.1 * np.sqrt(np.mean(clean**2)) * white(1, (11, *clean.shape))[-1]
    return samples(system.times, clean + noise)


def lorenz_keeps_its_simple_terms():
    fit = jid.identify(noisy_lorenz(), LORENZ.replace("degree=2", "degree=3"), select=True)
    return [e.terms for e in fit.equations] == [("x", "y"), ("x", "y", "x*z"), ("z", "x*y")]


# The value that takes a constant out, and a check with its arguments. The checks run in NumPy,
# since a compiled program would keep the value that it was traced with.
CHECKS = {
    "CLEARLY_WORSE": (1e3, a_held_input_is_found),
    "LATE": (0.0, a_lag_that_leaves_no_trace_is_covered),
    "COMPUTED": (1e-30, computed_states_share_a_clock),
    "LOST": (np.inf, a_fit_that_explains_next_to_nothing_is_not_certified),
    "CHANCE": (1.0, bounds_hold, "drift", 17),
    "SAFETY": (1.0, bounds_hold, "feedthrough", 36),
    "ALIKE": (1.0, is_certified, "correlated", 1),
    "NOISE_ERROR": (1e-9, the_bias_of_a_square_is_removed),
    "FEWEST": (1, ten_samples_are_of_use),
    "DRAWS": (4, standard_errors_are_steady),
    "STRETCHES": (10**6, slow_errors_are_counted),
    "ROUNDINGS": (0.0, a_constant_has_no_slope),
    "HIDDEN": (1.0, is_certified, "default tolerance", 3),
    "DRIFT": (0.0, bounds_hold, "drift", 76),
    "MIMICRY": (1.0, a_missing_saturation_is_covered),
    "WELL_HIDDEN": (np.inf, is_useful, "mixed", 249),
    "UNDETERMINED_SIZE": (0.0, an_unseen_share_in_a_relation_is_covered),
    "GAP": (np.inf, a_relation_is_not_pruned_away),
    "VISIBLE": (np.inf, a_broken_relation_is_not_reported),
    "EXPLAINED": (0.0, a_real_rest_is_kept),
    "ORDER": (2, is_useful, "fixed steps", 233),
    "RIPPLE_GROWTH": (0.0, is_certified, "default tolerance", 2),
    "SHELF_GROWTH": (0.0, is_certified, "correlated", 1),
    "LARGEST_RIPPLE": (np.inf, is_certified, "mixed", 82),
    "LARGEST_SHELF": (np.inf, is_certified, "white", 4),
    "RICHER_DEGREE": (0, a_map_is_a_misfit, lambda x, _: 16 * x**5 - 20 * x**3 + 5 * x, "x + x^3"),
    "RICHER_PAST": (0, a_map_is_a_misfit, lambda x, y: 1 - 1.4 * x**2 + 0.3 * y, "1 + x^2"),
    "LOOSEST": (np.inf, a_sensors_noise_is_no_integrators),
    "FADE": (np.inf, is_no_misfit, "mixed", 412),
    "ALWAYS_HIDDEN": (0.0, bounds_hold, "mixed", 80),
    "SOLVER_TOLERANCE": (0.0, a_solvers_small_error_is_no_misfit),
    "FALSE_ALARM": (1.0, selects_the_true_terms, "white", 0),
    "PENALTY": (0.0, lorenz_keeps_its_simple_terms),
    "ABSORBED": (0.0, selects_the_true_terms, "fixed steps", 24),
    "MOST_SUBSTITUTES": (30, selects_the_true_terms, "mixed", 23),
    "CLOSE_ALONE": (margins.VISIBLE, a_noisy_soliton_is_not_identifiable),
}


@pytest.mark.parametrize("name", [name for name in vars(margins) if name.isupper()])
def test_the_answer_goes_wrong_without(name, monkeypatch):
    neutral, check, *arguments = CHECKS[name]
    assert check(*arguments)
    value = getattr(margins, name)
    for path, module in list(sys.modules.items()):
        if path.startswith("jid.") and vars(module).get(name) is value:
            monkeypatch.setattr(module, name, neutral)
    assert not check(*arguments)
