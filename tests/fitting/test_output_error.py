"""Refining a model with shifts agrees with SciPy's fit of the same free run."""

import numpy as np
import pytest
from scipy.optimize import curve_fit
from scipy.signal import cont2discrete, lfilter

import jid


def refined(data, formula, inputs=()):
    fit = jid.identify(data, formula, inputs=inputs)
    return jid.refine(fit, data)


def test_a_linear_law_with_noise_in_its_output():
    u, noise = np.random.default_rng(0).normal(size=(2, 600))

    def output(_, a, b, c, first, second):
        return lfilter([0, c], [1, -a, -b], u, zi=[first, second])[0]

    y = output(None, 1.5, -0.7, 1.0, 3.0, 0.0) + noise
    data = jid.Samples({"t": 0.5 * np.arange(600)}, {"y": y, "u": u})
    (equation,) = refined(data, "y(t + 0.5) ~ y + y(t - 0.5) + u", ["u"]).equations
    best, covariance = curve_fit(output, None, y, [1.5, -0.7, 1.0, 0.0, 0.0])
    errors = np.sqrt(np.diag(covariance))[:3]
    assert equation.refined and (abs(equation.coefficients - best[:3]) < 0.05 * errors).all()
    assert (abs(np.log(equation.standard_errors / errors)) < np.log(1.5)).all()


def test_a_chaotic_law_is_fitted_in_short_runs():
    z = [0.3]
    for _ in range(299):
        z.append(3.8 * z[-1] * (1 - z[-1]))
    noisy = z + 1e-3 * np.random.default_rng(0).normal(size=300)
    fit = refined(jid.Samples({"t": np.arange(300.0)}, {"z": noisy}), "z(t + 1) ~ z + z^2")
    (equation,) = fit.equations
    assert (abs(equation.coefficients - [3.8, -3.8]) < 4 * equation.standard_errors).all()
    assert equation.standard_errors.max() < 0.01 and "chaotic" in fit.advice[0]


@pytest.mark.parametrize(("rate", "count"), [(3.8, 3_000), (3.745, 200)])
def test_the_noise_in_a_chaotic_laws_starts_does_not_bias_it(rate, count):
    """At 3.74, which a short record's weak fit may give, the map has a stable cycle."""
    z, ratios = [0.3], []
    for _ in range(count - 1):
        z.append(rate * z[-1] * (1 - z[-1]))
    for noise in 0.03 * np.random.default_rng(0).normal(size=(8, count)):
        data = jid.Samples({"t": np.arange(1.0 * count)}, {"z": z + noise})
        (equation,) = refined(data, "z(t + 1) ~ z + z^2").equations
        ratios.append((equation.coefficients - [rate, -rate]) / equation.standard_errors)
    assert 0.5 < np.sqrt(np.mean(np.square(ratios))) < 2


def test_a_law_with_a_long_memory_starts_from_its_samples():
    u, noise = np.random.default_rng(0).normal(size=(2, 1_000))
    y = lfilter([0, 1.0], np.r_[1, -0.5, np.zeros(59), -0.3], u) + 0.01 * noise
    data = jid.Samples({"t": np.arange(1_000.0)}, {"y": y, "u": u})
    (equation,) = refined(data, "y(t + 1) ~ y + y(t - 60) + u", ["u"]).equations
    assert (abs(equation.coefficients - [0.5, 0.3, 1.0]) < 4 * equation.standard_errors).all()


def test_an_exact_output_does_not_make_a_noisy_one_certain():
    truth, states = np.array([[0.8, 0.3, 0.5], [-0.4, 0.7, 0.2]]), [np.ones(2)]
    u, noise = np.random.default_rng(0).normal(size=(2, 150))
    for level in u[:-1]:
        states.append(truth @ [*states[-1], level])
    x, y = np.transpose(states)
    data = jid.Samples({"t": np.arange(150.0)}, {"x": x + 0.05 * noise, "y": y, "u": u})
    fit = refined(data, "x(t + 1), y(t + 1) ~ x + y + u", ["u"])
    for equation, wanted in zip(fit.equations, truth, strict=True):
        assert (abs(equation.coefficients - wanted) < 4 * equation.standard_errors).all()
        assert equation.standard_errors.max() < 0.02


def test_an_ode_with_a_late_input():
    u, fade = np.repeat([0, 1, -1, 0.5, 2, 0.0], 50), np.exp(-0.1)
    x = lfilter([0] * 5 + [3 * (1 - fade)], [1, -fade], u)
    x += 0.05 * np.random.default_rng(0).normal(size=300)
    data = jid.Samples({"t": np.arange(300.0)}, {"x": x, "u": u})
    (equation,) = refined(data, "dt(x) ~ x + u(t - 4)", ["u"]).equations
    assert (abs(equation.coefficients - [-0.1, 0.3]) < 4 * equation.standard_errors).all()
    assert equation.standard_errors.max() < 0.003


@pytest.mark.parametrize("controlled", [False, True])
@pytest.mark.parametrize("kept", [0.5, 0.95, 0.99])
def test_a_lasting_disturbance_is_in_the_bounds_and_the_errors(controlled, kept):
    scores = []
    for seed in range(4):
        random, y, u, total = np.random.default_rng(seed), [0.0], [], 0.0
        loads = lfilter([1], [1, -kept], 0.1 * random.normal(size=400))
        for target, load in zip(np.repeat(random.normal(size=10), 40), loads, strict=True):
            total += target - y[-1]
            u.append(1.5 * (target - y[-1]) + 0.2 * total if controlled else 2 * target)
            y.append(0.9 * y[-1] + 0.2 * u[-1] + load)
        data = jid.Samples({"t": np.arange(400.0)}, {"y": y[:-1], "u": u})
        weak = jid.identify(data, "y(t + 1) ~ y + u", inputs=["u"])
        for (equation,) in (weak.equations, jid.refine(weak, data).equations):
            errors = abs(equation.coefficients - [0.9, 0.2])
            assert (errors <= equation.error_bounds).all()
            scores.append(max(errors / equation.standard_errors))
    assert np.median(scores) < 2


@pytest.mark.parametrize("kept", [0.0, 0.9, 1.0])
def test_the_errors_match_the_scatter_under_a_load_that_the_fit_absorbs(kept):
    u, misses, errors = np.repeat([3.0, 4.0, 2.0, 3.5], 30), [], []
    for random in map(np.random.default_rng, range(12)):
        load = lfilter([1], [1, -kept], 0.01 * random.normal(size=u.size))
        y = lfilter([0, 1], [1, -0.95], 0.3 * u + load)
        data = jid.Samples({"t": np.arange(120.0)}, {"y": y, "u": u})
        (equation,) = refined(data, "y(t + 1) ~ y + u", ["u"]).equations
        misses.append(equation.coefficients - [0.95, 0.3])
        errors.append(equation.standard_errors)
    ratios = np.linalg.norm(misses, axis=0) / np.linalg.norm(errors, axis=0)
    assert (abs(np.log(ratios)) < np.log(2)).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_free_run_places_the_switches_that_the_weak_fit_could_not(seed):
    random, t = np.random.default_rng(seed), np.arange(600.0)
    u = np.repeat(random.uniform(-1, 1, 20), 30)
    top, bottom, _ = cont2discrete(([0.05], [8, 1, 0]), 1.0)
    y = lfilter(np.r_[0, 0, 0, top[0]], bottom, u)
    data = jid.Samples({"t": t}, {"y": y + 0.02 * y.std() * random.normal(size=600), "u": u})
    (fit,) = jid.refine(jid.identify(data, "dt(y, 2) ~ u(t - 3) + dt(y)"), data).equations
    assert (abs(fit.coefficients - [0.00625, -0.125]) < 3 * fit.standard_errors).all()
