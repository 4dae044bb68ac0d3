"""Standard errors against known truth, and the report and advice that rest on them."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import oscillator, predator_prey, samples, trajectory
from scipy.signal import butter, filtfilt, lfilter

import jid

STORED = Path(__file__).parents[1] / "stored"
APART, TRUTH = ["dt(x) ~ x + x*y", "dt(y) ~ y + x*y"], [3, -1, -6, 1]
T, STATES = trajectory(predator_prey, [4, 2], 6, 801)


def joined(fit, name="coefficients"):
    return np.concatenate([getattr(equation, name) for equation in fit.equations])


def noisy(count, memory=0.0, size=0.02):
    white = np.random.default_rng(0).normal(size=(count, 2, len(T) + 200))
    noise = lfilter([size * np.sqrt(1 - memory**2)], [1, -memory], white)[..., 200:]
    return [samples(T, STATES + each) for each in noise]


@pytest.mark.parametrize("memory", [0, 0.9])
def test_intervals_cover_the_truth_and_are_no_wider_than_needed(memory):
    fits = [jid.identify(data, APART) for data in noisy(50, memory)]
    errors = np.array([joined(fit) - TRUTH for fit in fits])
    stated = np.array([joined(fit, "standard_errors") for fit in fits])
    assert np.mean(np.abs(errors) < 1.96 * stated) >= 0.9
    assert (np.median(stated, axis=0) < 2 * errors.std(axis=0)).all()


def test_equations_that_share_a_noisy_variable_are_correlated():
    """Both targets are exact multiples of u, so its noise alone moves both, and in step."""
    u = np.sin(2 * T) + np.cos(5 * T)
    measured = u + 0.05 * np.random.default_rng(0).normal(size=T.size)
    fit = jid.identify(samples(T, [2 * u, -3 * u, measured], "abu"), ["a ~ u", "b ~ u"])
    errors = joined(fit, "standard_errors")
    np.testing.assert_allclose(np.diag(fit.covariance), errors**2)
    assert fit.covariance[0, 1] / errors.prod() < -0.5 and not fit.refined


@pytest.mark.parametrize("count", [3_001, 40_001])
def test_a_disturbed_model_gets_errors_like_the_scatter_between_records(count):
    """The slow disturbance is no noise that the samples show. Long records are compressed."""
    t, random, fits = np.linspace(0, 300, count), np.random.default_rng(0), []
    u = np.sin(0.5 * t) + np.sin(0.13 * t) + 1e-3 * np.sin(count / 2_000 * t)
    for _ in range(12):
        slow = np.sin(np.outer(t, random.uniform(0, 1.5, 60)) + random.uniform(0, 7, 60)).sum(1)
        data = samples(t, [2 * u + 0.02 * slow + 1e-4 * random.normal(size=count), u], "yu")
        fits.append(jid.identify(data, "y ~ u", test_functions="compact").equations[0])
    actual = np.sqrt(np.mean([(each.coefficients - 2) ** 2 for each in fits]))
    assert 0.5 < np.sqrt(np.mean([each.covariance for each in fits])) / actual < 2


@pytest.mark.parametrize(
    ("formula", "truth"),
    [("dt(x) ~ x + y", [0, 1]), ("0 ~ 1 + x^2 + y^2", np.array([1, -1, -1]) / np.sqrt(3))],
)
@pytest.mark.parametrize("noise", [0, 1e-3])
def test_exact_data_and_homogeneous_equations_have_errors_too(formula, truth, noise):
    states = [np.sin(T), np.cos(T)] + noise * np.random.default_rng(0).normal(size=(2, len(T)))
    (found,) = jid.identify(samples(T, states), formula).equations
    assert (np.abs(found.coefficients - truth) < 5 * found.standard_errors).all()
    assert (found.standard_errors < noise + 1e-9).all()


def test_an_exact_dependency_frees_its_own_terms_only_and_drawn_models_keep_it():
    data = samples(*trajectory(oscillator, [1, 0], 20, 1_001))
    fit = jid.identify(data, ["dt(x) ~ 1 + x^2 + y^2 + y", "dt(y) ~ x"])
    errors = fit["dt(x)"].standard_errors
    assert (errors[:3] > 0.1).all() and errors[3] < 1e-9
    ensemble = jid.Model(fit).ensemble((0, 1), key=jax.random.key(0), members=20)
    drawn = np.array([member.field.values[:4] for member in ensemble.members])
    assert 0.01 < drawn[:, 0].std() < 0.2
    np.testing.assert_allclose(drawn[:, 1:] + drawn[:, :1] * [1, 1, 0] - [0, 0, 1], 0, atol=1e-8)


def test_a_saved_fit_keeps_its_covariance_and_is_not_taken_for_refined(tmp_path):
    fit = jid.identify(noisy(1)[0], APART)
    fit.save(tmp_path / "fit.json")
    loaded = jid.Fit.load(tmp_path / "fit.json")
    np.testing.assert_allclose(loaded.covariance, fit.covariance, rtol=1e-12)
    assert not loaded.refined and loaded.to_dict() == fit.to_dict()


@pytest.mark.parametrize("name", ["format_1_refined.json", "format_1_selected.json"])
def test_stored_files_load_whole(name):
    content, fit = json.loads((STORED / name).read_text()), jid.Fit.load(STORED / name)
    assert fit.refined == ("refined" in name)
    for old, new in zip(content["equations"], fit.to_dict()["equations"], strict=True):
        assert np.allclose(old.pop("standard_errors"), new["standard_errors"], 1e-12, 0)
        assert old.items() <= new.items()


def test_the_report_shows_a_term_far_from_zero_whatever_its_bound():
    t, states = trajectory(lambda t, s: [s[1], -9 * s[0] - 0.0123 * s[1]], [1, 0], 20, 2_001)
    data = samples(t, states + 0.01 * np.random.default_rng(0).normal(size=states.shape))
    fit = jid.identify(data, "dt(y) ~ x + y + x^2", tolerance=0.01)
    (found,), lines = fit.equations, str(fit).splitlines()
    assert found.error_bounds[1] > abs(found.coefficients[1])
    assert re.fullmatch(r"dt\(y\) . -9\*x - 0\.01\d*\*y", lines[0])
    value, error = re.search(r"(\S+) ± (\S+)", lines[3]).groups()
    assert float(error) == pytest.approx(found.standard_errors[1], rel=0.06)
    assert len(value.split(".")[1]) == len(error.split(".")[1])
    assert rf"- ({value[1:]} \pm {error})\, y" in fit.to_latex()


def test_a_relation_that_the_data_break_is_not_reported():
    """Noise that is stated far too high costs the rank, but x is still no constant."""
    data = samples(T, [300 + np.sin(T), np.cos(T)])
    fit = jid.identify(data, "dt(y) ~ 1 + x", noise={"x": 30.0})
    assert fit.equations[0].rank < 2
    assert not len(fit.equations[0].relations) and "Relations" not in str(fit)


def tank(cause):
    def drive(t):
        return np.sin(0.7 * t) + 0.6 * np.sin(1.9 * t + 1) + 0.4 * np.sin(3.1 * t)

    def field(t, x):
        kick = 30 * np.exp(-(((t - 12) / 0.05) ** 2)) * (cause == "jump")
        return drive(t - 0.1 * (cause == "timing")) - x + 0.2 * x**2 * (cause == "Add") + kick

    t, (x,) = trajectory(field, [1], 30, 3_001, rtol=1e-10, method="RK45")
    noise = np.random.default_rng(0).normal(size=t.size)
    x += 1e-4 * noise + 0.3 * t / 30 * (cause == "drift")
    x += filtfilt(*butter(4, 0.03), noise) * (cause == "filtered")
    return samples(t, [x, drive(t)], "xu")


@pytest.mark.parametrize("cause", ["Add", "drift", "timing", "jump"])
def test_advice_names_the_cause_of_a_misfit(cause):
    advice = jid.identify(tank(cause), "dt(x) ~ x + u").advice
    first = next(text for text in advice if "residual" in text)
    assert cause in first and "white noise" not in first
    assert cause != "jump" or abs(float(re.search(r"t = ([\d.]+)", first)[1]) - 12) < 0.5


def test_advice_adds_no_term_for_filtered_noise():
    advice = " ".join(jid.identify(tank("filtered"), "dt(x) ~ x + u").advice)
    assert "filtered" in advice and "Add" not in advice
