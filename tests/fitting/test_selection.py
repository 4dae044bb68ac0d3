import numpy as np
import pytest
from helpers import (
    LORENZ,
    QUADRATIC,
    lorenz,
    oscillator,
    predator_prey,
    samples,
    statuses,
    trajectory,
)

import jid

CUBIC = LORENZ.replace("degree=2", "degree=3")


def terms(fit):
    return [equation.terms for equation in fit.equations]


@pytest.mark.parametrize("noise", [0.0, 0.03])
def test_lorenz_keeps_its_seven_terms_whatever_the_units(noise):
    t, states = trajectory(lorenz, [-8, 10, 27], 10, 5_001, rtol=1e-8)
    states += (
        noise * np.sqrt(np.mean(states**2)) * np.random.default_rng(0).normal(size=states.shape)
    )
    for time, units in ((1.0, 1.0), (1e6, np.array([[1e-9], [3.0], [1e7]]))):
        fit = jid.identify(samples(time * t, units * states), CUBIC, select=True)
        assert terms(fit) == [("x", "y"), ("x", "y", "x*z"), ("z", "x*y")]
        assert set(statuses(fit)) == {"selected" if noise else "certified"}


def test_a_tiny_term_is_kept_if_the_data_show_it():
    def perturbed(t, state):
        return np.add(predator_prey(t, state), [1e-6 * state[1] ** 2, 0])

    fit = jid.identify(samples(*trajectory(perturbed, [1, 1], 5, 2_001)), QUADRATIC, select=True)
    assert terms(fit) == [("x", "x*y", "y^2"), ("y", "x*y")]


def test_a_relation_is_not_pruned_away():
    """On its limit cycle, a self-excited oscillator looks exactly like this linear one."""
    data = samples(*trajectory(oscillator, [1, 0], 20, 2_001))
    fit = jid.identify(data, "dt(x) ~ x + y + x^3 + x*y^2 + y^2", select=True)
    assert terms(fit) == [("x", "y", "x^3", "x*y^2")]
    assert fit.equations[0].status == jid.Status.NOT_IDENTIFIABLE


def test_terms_that_noise_leaves_inseparable_both_stay():
    t, states = trajectory(lambda t, s: [s[1], -np.sin(s[0])], [0.1, 0], 20, 2_001)
    states += 0.003 * np.random.default_rng(0).normal(size=states.shape)
    fit = jid.identify(samples(t, states), "dt(y) ~ 1 + x + y + sin(x) + y^2", select=True)
    assert terms(fit) == [("x", "sin(x)")]
    assert (np.abs(fit.equations[0].coefficients - [0, -1]) <= fit.equations[0].error_bounds).all()


def test_a_choice_among_terms_that_noise_drowns_is_not_certified():
    random = np.random.default_rng(0)
    starts = random.uniform(2, 7, (60, 2))
    paths = [trajectory(predator_prey, start, 0.08, 8, rtol=1e-8) for start in starts]
    runs = [samples(t, states + 0.3 * random.normal(size=states.shape)) for t, states in paths]
    fit = jid.identify(runs, QUADRATIC, select=True)
    assert not any(equation.status == jid.Status.CERTIFIED for equation in fit.equations)


@pytest.mark.parametrize("noise", [1e-4, 1e-2])
def test_noise_does_not_make_a_travelling_wave_identifiable(noise):
    """Ablowitz and Zeppetella's front solves u_t = u_xx + u − u², and u_t = −c u_x as well."""
    x, t = np.linspace(-15, 15, 200), np.linspace(-1, 1, 100)
    u = (1 + np.exp(x[:, None] / np.sqrt(6) - 5 * t / 6)) ** -2
    u += noise * np.random.default_rng(0).normal(size=u.shape)
    data = jid.Samples({"x": x, "t": t}, {"u": u})
    fit = jid.identify(data, "dt(u) ~ u + u^2 + u^3 + dx(u) + dx(u, 2)", select=True)
    assert fit.equations[0].status == jid.Status.NOT_IDENTIFIABLE
    assert {"u", "u^2", "dx(u, 2)"} <= set(fit.equations[0].terms)


def test_a_dropped_weak_term_breaks_no_bound():
    """A weak quadratic drag that the noise hides still moves the linear one."""

    def field(t, s):
        return [s[1], -4 * s[0] - 0.2 * s[1] - 0.002 * s[1] ** 3]

    t, states = trajectory(field, [1, 0], 20, 2_001, rtol=1e-10)
    truth, dropped = {"x": -4, "y": -0.2, "y^3": -0.002}, 0
    for random in map(np.random.default_rng, range(8)):
        data = samples(t, states + 0.02 * random.normal(size=states.shape))
        (found,) = jid.identify(data, "dt(y) ~ x + y + x^3 + y^3", select=True).equations
        (whole,) = jid.identify(
            data, "dt(y) ~ x + y + x^3 + y^3", test_functions="compact"
        ).equations
        errors = np.abs(found.coefficients - [truth.get(term, 0) for term in found.terms])
        assert found.status == jid.Status.CERTIFIED and found.pruned
        assert (errors <= found.error_bounds).all()
        assert (found.error_bounds[:2] >= whole.error_bounds[:2]).all()
        dropped += "y^3" not in found.terms
    assert dropped


def test_a_selected_fit_has_errors_but_no_bounds_even_when_refined_or_saved():
    t, states = trajectory(lambda t, x: 2 - x, [0], 6, 601)
    data = samples(t, states + 0.06 * np.random.default_rng(0).normal(size=states.shape))
    fit = jid.identify(data, "dt(x) ~ poly(x, degree=3)", select=True)
    for each in (fit, jid.refine(jid.Fit.from_dict(fit.to_dict()), data)):
        (found,) = each.equations
        assert (found.terms, str(found.status), each.certified) == (("1", "x"), "selected", False)
        assert np.isinf(found.error_bounds).all()
        assert (np.abs(found.coefficients - [2, -1]) < 4 * found.standard_errors).all()
        assert (found.standard_errors < 0.1).all()
    assert "may be real" in fit.advice[0]


def test_selection_hides_no_misfit():
    data = samples(*trajectory(predator_prey, [1, 1], 5, 1_001))
    assert statuses(jid.identify(data, "dt(x) ~ 1 + x + y + x^2", select=True)) == ["misfit"]


@pytest.mark.parametrize("method", ["RK45", "LSODA"])
def test_a_solver_at_its_default_tolerance_neither_costs_nor_adds_a_term(method):
    def rossler(t, s):
        return [-s[1] - s[2], s[0] + 0.2 * s[1], 0.2 + s[2] * (s[0] - 5.7)]

    data = samples(*trajectory(rossler, [3, 5, 0], 50, 2_001, 1e-3, 1e-6, method))
    fit = jid.identify(data, LORENZ, select=True)
    assert terms(fit) == [("y", "z"), ("x", "y"), ("1", "z", "x*z")]


def test_intervals_allow_for_a_weak_term_that_was_dropped():
    t, x = trajectory(lambda t, x: 1 - 0.5 * x - 0.01 * x**2, [7.0], 10, 501)
    covered = []
    for random in map(np.random.default_rng, range(20)):
        data = samples(t, x + 0.04 * x.std() * random.normal(size=x.shape))
        (found,) = jid.identify(data, "dt(x) ~ 1 + x + x^2", select=True).equations
        if found.terms == ("1", "x"):
            covered.append(abs(found.coefficients - [1, -0.5]) < 1.96 * found.standard_errors)
    assert len(covered) >= 5 and np.mean(covered) >= 0.8
