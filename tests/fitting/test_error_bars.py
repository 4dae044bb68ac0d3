"""Standard errors against the scatter of repeated records, and statuses that match their use."""

import numpy as np
import pytest
from helpers import samples
from scipy.signal import lfilter

import jid


def repeats(record, formula, count, **options):
    records = (record(np.random.default_rng(seed)) for seed in range(count))
    return [jid.identify(data, formula, **options).equations[0] for data in records]


def assert_like_the_scatter(equations, truth, covered):
    errors = abs(np.array([each.coefficients for each in equations]) - truth)
    stated = np.array([each.standard_errors for each in equations])
    scatter = np.sqrt(np.mean(errors**2, axis=0))
    assert (abs(np.log(np.median(stated, axis=0) / scatter)) < np.log(2)).all()
    assert np.mean(errors <= 1.96 * stated) >= covered
    assert (errors <= [each.error_bounds for each in equations]).all()


def test_a_broadband_record_with_three_samples_to_a_cycle():
    def record(random):
        rates = 2 * np.pi * np.fft.rfftfreq(1_024)
        force = np.exp(2j * np.pi * random.random(rates.size)) * (rates < 2.1)
        clean = np.fft.irfft([force / (0.4 - rates**2 + 0.1j * rates), force])
        return samples(np.arange(1_024.0), clean + 1e-4 * random.normal(size=clean.shape), "yu")

    equations = repeats(record, "dt(y, 2) ~ u + y + dt(y)", 16)
    assert_like_the_scatter(equations, [1, -0.4, -0.1], 0.85)
    assert all(each.error_bounds.max() < 0.05 for each in equations)


def test_a_running_total_of_counts():
    t = np.linspace(0, 10, 200)
    means = np.diff(1e4 / (1 + 99 * np.exp(-t)))

    def record(random):
        return samples(t, [(100 + np.r_[0, random.poisson(means).cumsum()]) / 1e4])

    assert_like_the_scatter(repeats(record, "dt(x) ~ x + x^2", 30), [1, -1], 0.85)


def test_process_noise():
    t, rates = 0.05 * np.arange(1_000), np.array([0.7, 1.9])
    waves = np.exp(1j * np.outer(t, rates))
    x, u = (waves / (0.5 + 1j * rates)).imag.sum(axis=1), waves.imag.sum(axis=1)

    def record(random):
        kicks, noise = random.normal(size=(2, len(t)))
        return samples(
            t, [x + lfilter([0.01], [1, -np.exp(-0.025)], kicks) + 1e-3 * noise, u], "xu"
        )

    assert_like_the_scatter(repeats(record, "dt(x) ~ x + u", 24), [-0.5, 1], 0.85)


@pytest.mark.parametrize("count", [8, 14])
def test_short_records_have_students_tails(count):
    t = np.linspace(0, 5, count)

    def record(random):
        return samples(t, [2 + 5 * np.exp(-t / 2) + 0.05 * random.normal(size=count)])

    assert_like_the_scatter(repeats(record, "dt(x) ~ 1 + x", 60), [1, -0.5], 0.92)


@pytest.mark.parametrize("error", ["rounding", "correlated"])
def test_more_samples_make_no_worse_a_fit(error):
    t = np.linspace(0, 10, 20_000)
    x, white = np.exp(-0.05 * t) * np.cos(3 * t), np.random.default_rng(0).normal(size=t.size)
    # The encoder chatters between two levels now and then.
    rounded = np.round(300 * x + 0.02 * white) / 300
    x = rounded if error == "rounding" else x + lfilter([3e-3], [1, -0.9], white)
    dense, sparse = (
        jid.identify(samples(t[::k], [x[::k]]), "dt(x, 2) ~ x + dt(x)").equations[0]
        for k in (1, 20)
    )
    assert dense.residual < 0.05 and (dense.standard_errors < 1.5 * sparse.standard_errors).all()
    assert (abs(dense.coefficients - [-9.0025, -0.1]) < dense.error_bounds).all()


def test_splines_do_not_follow_a_vibration():
    t = np.linspace(0, 10, 5_000)
    x = np.exp(-0.05 * t) * np.cos(3 * t) + 0.15 * np.sin(70 * t)
    fit = jid.identify(samples(t, [x]), "dt(x, 2) ~ x + dt(x)", test_functions="compact")
    (found,) = fit.equations
    assert found.residual < 0.1
    np.testing.assert_allclose(found.coefficients, [-9.0025, -0.1], atol=0.03)


@pytest.mark.parametrize(("disturbance", "noise"), [(0.0, 0.3), (0.3, 0.0), (1.0, 0.0), (0.3, 0.3)])
def test_an_arx_model_is_certified(disturbance, noise):
    def record(random):
        u, (kicks, errors) = random.choice([-1.0, 1.0], 1_000), random.normal(size=(2, 1_000))
        x = lfilter([0, 1], [1, -0.8], u + disturbance * kicks) + noise * errors
        return samples(np.arange(1_000.0), [x, u], "xu")

    equations = repeats(record, "x(t + 1) ~ x + u", 12, inputs=["u"])
    assert all(each.status == "certified" for each in equations)
    assert_like_the_scatter(equations, [0.8, 1], 0.85)


@pytest.mark.parametrize("count", [41, 1_001])
@pytest.mark.parametrize("level", [1e-5, 1e-2])
def test_a_fit_that_contradicts_the_stated_noise_is_a_misfit(count, level):
    t = np.linspace(0, 10, count)
    x = np.exp(-0.3 * t) + 5 * level * np.random.default_rng(0).normal(size=count)
    statuses = [
        jid.identify(samples(t, [x]), "dt(x) ~ x", noise=stated * level).status
        for stated in (1, 3, 5)
    ]
    assert statuses == ["misfit", "certified", "certified"]


def test_an_undriven_disturbance_is_not_taken_for_the_state():
    y = lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=3_000))
    fit = jid.identify(samples(np.arange(3_000.0), [y], "y"), "y(t + 1) ~ y")
    (equation,) = fit.equations
    assert fit.certified and abs(equation.coefficients - 0.8) < 2 * equation.standard_errors < 0.12
    assert not any("timing" in text for text in fit.advice)


def test_noise_alone_determines_nothing_but_keeps_its_bounds():
    t = np.linspace(0, 10, 501)
    x = 5 + 0.1 * np.random.default_rng(0).normal(size=t.size)
    (found,) = jid.identify(samples(t, [x, np.sin(t)]), "dt(x) ~ 1 + y").equations
    assert found.status == "not_identifiable" and found.rank == 2
    assert (abs(found.coefficients) < found.error_bounds).all() and found.error_bounds.max() < 0.5
