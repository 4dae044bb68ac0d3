"""Stated likelihoods, priors and bands, against SciPy's densities and its optimiser."""

import numpy as np
import pandas as pd
import pytest
import trajectories
from scipy import stats
from scipy.optimize import minimize

import jid

DECAY = jid.Mechanism("dt(x) = -k*x")
T = np.linspace(0, 8, 40)
MEAN, RANDOM = 50 * np.exp(-0.4 * T), np.random.default_rng(0)
X, SD = MEAN * np.exp(0.1 * RANDOM.normal(size=40)) + 0.5 * RANDOM.normal(size=40), 0.5 + MEAN / 10
COUNTS = 1.0 * RANDOM.poisson(MEAN)
# Each noise, with its readings, its own unknowns, and its distribution around a mean.
LAWS = {
    "counts": (COUNTS, {}, stats.poisson),
    "SD": (X, {}, lambda mean: stats.norm(mean, SD)),
    "sqrt(a^2 + (b*y)^2)": (
        X,
        {"a": 0.5, "b": 0.1},
        lambda m, a, b: stats.norm(m, np.hypot(a, b * m)),
    ),
    "laplace": (X, {"scale_x": 1.0}, stats.laplace),
    "lognormal(s)": (X, {"s": 0.1}, lambda mean, s: stats.lognorm(s, scale=mean)),
}


def likeliest(x, law, start, prior=lambda point: 0.0):
    def density(point):
        found = law(point[1] * np.exp(-point[0] * T), *point[2:])
        return np.sum(found.logpmf(x) if law is stats.poisson else found.logpdf(x))

    options = {"xatol": 1e-7, "fatol": 1e-7}
    best = minimize(lambda p: -density(p) - prior(p), start, method="Nelder-Mead", options=options)
    return best, density


@pytest.mark.parametrize("noise", LAWS)
def test_the_fit_is_the_optimum_of_the_stated_likelihood(noise):
    x, own, law = LAWS[noise]
    fit = jid.estimate(DECAY, pd.DataFrame({"t": T, "x": x, "SD": SD}), noise=noise)
    best, density = likeliest(x, law, [0.4, 50, *own.values()])
    found = density([fit.values[name] for name in ("k", "x(0)", *own)])
    assert fit.log_likelihood == pytest.approx(found, abs=1e-4) and found > -best.fun - 0.02
    assert fit.aic == pytest.approx(2 * (2 + len(own) - found), abs=1e-3)
    assert abs(fit.values["k"] - 0.4) < min(4 * fit.standard_errors["k"], fit.error_bounds["k"])


@pytest.mark.parametrize(("noise", "logged"), [("constant", False), ("lognormal", True)])
def test_an_unknown_level_takes_its_likeliest_value(noise, logged):
    fit = jid.estimate(DECAY, jid.Samples({"t": T}, {"x": X}), noise=noise)
    best, _ = likeliest(X, LAWS["lognormal(s)"][2] if logged else stats.norm, [0.4, 50, 0.5])
    assert [fit.log_likelihood, fit.aic] == pytest.approx([-best.fun, 6 + 2 * best.fun], abs=0.01)


def test_a_stated_likelihood_keeps_a_wild_reading_and_says_so():
    table = pd.DataFrame({"t": T, "x": np.where(T[20] == T, 99.0, X), "SD": SD})
    fit = jid.estimate(DECAY, table, noise="SD")
    assert not fit.outliers and fit.status == "misfit" and "x = 99" in " ".join(fit.advice)


@pytest.mark.parametrize("name", ["predation", "spring"])
def test_laplace_noise_forgives_wild_readings_in_the_search_and_in_an_input(name):
    system = trajectories.SYSTEMS[name]
    data = trajectories.record(system, "outliers", np.random.default_rng(0))
    model = jid.Mechanism(system.equations, inputs=["u"] if system.drive else [])
    fit = jid.estimate(model, data, noise="laplace")
    np.testing.assert_allclose([fit.values[k] for k in model.parameters], system.truth, rtol=0.02)
    assert {each.variable for each in fit.outliers} <= {"u"}


@pytest.mark.parametrize("noise", ["counts", "laplace", "sqrt(a^2 + (b*y)^2)"])
def test_errors_and_bounds_hold(noise):
    random, mean = np.random.default_rng(1), 50 * np.exp(-0.8 * T)
    draws = {"counts": lambda: 1.0 * random.poisson(mean), "laplace": lambda: random.laplace(mean)}
    draw = draws.get(noise, lambda: random.normal(mean, np.hypot(0.3, 0.1 * mean)))
    fits = [
        jid.estimate(DECAY, jid.Samples({"t": T}, {"x": draw()}), noise=noise) for _ in range(10)
    ]
    truth = {"k": 0.8, "x(0)": 50}
    misses, errors, bounds = np.transpose(
        [
            (f.values[n] - x, f.standard_errors[n], f.error_bounds[n])
            for f in fits
            for n, x in truth.items()
        ]
    )
    assert np.all(abs(misses) < bounds) and np.mean(np.isfinite(bounds)) > 0.8
    assert 0.5 < np.sqrt(np.mean((misses / errors) ** 2)) < 1.4


def test_counts_that_scatter_too_much_are_a_misfit():
    x = 1.0 * np.random.default_rng(0).poisson(20 * X.clip(min=0))
    assert (
        jid.estimate(DECAY, jid.Samples({"t": T}, {"x": 3 * x}), noise="counts").status == "misfit"
    )


@pytest.mark.parametrize("prior", ["lognormal(-1, 0.02)", stats.lognorm(0.02, scale=1 / np.e)])
def test_a_prior_moves_the_fit_to_the_mode_of_the_posterior(prior):
    table, belief = pd.DataFrame({"t": T, "x": X, "SD": SD}), stats.lognorm(0.02, scale=1 / np.e)
    fit, plain = (jid.estimate(DECAY, table, noise="SD", priors=p) for p in ({"k": prior}, None))
    best, density = likeliest(X, LAWS["SD"][2], [0.4, 50], lambda point: belief.logpdf(point[0]))
    assert [*fit.values.values()] == pytest.approx(best.x, rel=1e-3)
    assert fit.log_likelihood == pytest.approx(density([*fit.values.values()]), abs=1e-4)
    expected = (plain.standard_errors["k"] ** -2 + belief.std() ** -2) ** -0.5
    assert fit.standard_errors["k"] == pytest.approx(expected, rel=0.15)


def test_a_band_and_an_interval_keep_the_limits():
    data = jid.Samples(
        {"t": T}, {"x": 1 - 0.004 * T + 0.1 * np.random.default_rng(3).normal(size=40)}
    )
    free, held = (
        jid.estimate(DECAY, data, known={"x(0)": 1}, limits=x) for x in (None, {"k": (0, 9)})
    )
    assert free.intervals["k"][0] < 0 and held.intervals["k"][0] == 0
    for fit in (free, held):
        ends = np.ravel(fit.band([100.0])["x"])
        np.testing.assert_allclose(ends, np.exp(-100 * np.array(fit.intervals["k"][::-1])), 1e-5)


def test_limits_that_span_decades_give_an_interval_in_factors():
    fit = jid.estimate(DECAY, jid.Samples({"t": T}, {"x": X}), limits={"k": (1e-6, 1e6)})
    assert np.prod(fit.intervals["k"]) == pytest.approx(fit.values["k"] ** 2, rel=1e-9)
    assert "starts reached the best fit" in str(fit) and "95 %" in str(fit)


def test_a_hidden_state_of_undetermined_scale_has_no_band():
    model = jid.Mechanism("dt(x) = -k*x", {"y": "g*x"})
    band = jid.estimate(model, jid.Samples({"t": T}, {"y": X})).band([1.0, 2.0])
    assert np.isinf(band["x"]).all() and np.isfinite(band["y"]).all()


def test_the_weak_fit_and_its_refinement_take_counts():
    data = jid.Samples({"t": T}, {"x": COUNTS})
    refined = jid.refine(jid.identify(data, "dt(x) ~ x", noise="counts"), data, noise="counts")
    best, _ = likeliest(COUNTS, stats.poisson, [0.4, 50])
    assert refined["dt(x)"].coefficients == pytest.approx([-best.x[0]], rel=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "counts"}, "whole numbers"),
        ({"noise": "lognormal"}, "positive readings"),
        ({"noise": "gap"}, "positive value beside each x"),
        ({"noise": "a + __import__('os')"}, "not part of the formula language"),
        ({"priors": {"k": "normal(1, -1)"}}, "A prior is text"),
        ({"priors": {"k": "normal(1, 1)"}, "known": {"k": 1}}, "not estimated"),
    ],
)
def test_bad_noise_and_priors_are_refused(options, message):
    table = pd.DataFrame({"t": T, "x": X - 5, "gap": np.where(T > 1, SD, np.nan)})
    with pytest.raises(ValueError, match=message):
        jid.estimate(DECAY, table, **options)
