"""Late channels, wild readings, running totals, short records and twins, in a trajectory's fit."""

import numpy as np
import pytest
from scipy.linalg import expm
from scipy.optimize import least_squares
from scipy.signal import lfilter
from scipy.stats import t as student

import jid

DECAY = jid.Mechanism("dt(x) = -k*x")
TANK = jid.Mechanism("dt(x) = a*x + b*u", inputs=["u"])
DOSE = jid.Mechanism(["dt(gut) = -ka*gut", "dt(A) = ka*gut - CL/V*A"], observe={"c": "A/V"})
HOURS = np.array([0, 0.25, 0.5, 1, 2, 3, 5, 7, 9, 12, 18, 24, 36, 48])


def noise(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


def holds(fit, truth):
    return all(
        abs(fit.values[name] - value) <= fit.error_bounds[name] for name, value in truth.items()
    )


def level(ka, CL, V):
    return 100 * ka / (V * ka - CL) * (np.exp(-CL / V * HOURS) - np.exp(-ka * HOURS))


def test_a_sensor_that_is_late_is_put_right():
    t, rate = 0.1 * np.arange(200), -0.15 + 1j * np.sqrt(4 - 0.15**2)
    x, v = np.exp(rate * t).real, (rate * np.exp(rate * (t - 0.04))).real
    data = jid.Samples({"t": t}, {"x": x + 1e-3 * noise(200), "v": v + 1e-3 * noise(200, 1)})
    fit = jid.refine(jid.identify(data, ["dt(x) ~ v", "dt(v) ~ x + v"]), data)
    equation, errors = fit["dt(v)"], abs(fit["dt(v)"].coefficients - [-4, -0.3])
    assert "v seems to be read 0.4 steps late" in " ".join(fit.advice)
    assert (errors < np.minimum(4 * equation.standard_errors, equation.error_bounds)).all()
    assert (errors < 2e-3).all()


def test_a_missing_term_that_passes_for_a_late_sensor_breaks_no_bound():
    t, (rates, modes) = 0.1 * np.arange(200), np.linalg.eig([[-0.2, 1], [-4, -0.1]])
    x, v = (modes @ np.exp(np.outer(rates, t))).real + 1e-3 * noise((2, 200))
    model = jid.Mechanism(["dt(x) = a*v", "dt(v) = b*x + c*v"])
    fit = jid.estimate(model, jid.Samples({"t": t}, {"x": x, "v": v}))
    assert holds(fit, {"a": 1, "b": -4, "c": -0.1})


def test_bounds_cover_a_lateness_that_leaves_no_trace():
    """Half a step changes only the scale of a decay."""
    t, model = np.arange(60.0), jid.Mechanism(["dt(x) = -k*x", "dt(y) = b*x - y"])
    x, y = np.exp(-0.1 * t), 2 / 0.9 * np.exp(-0.1 * (t - 0.5))
    data = jid.Samples({"t": t}, {"x": x + 1e-5 * noise(60), "y": y + 1e-5 * noise(60, 1)})
    fit = jid.estimate(model, data)
    assert fit.certified and holds(fit, {"k": 0.1, "b": 2}) and fit.error_bounds["k"] < 1e-3


def tank(u, late=0.0):
    """dt(x) = 2*u - 0.3*x, under an input that is held, and acts so much of a step late."""
    kept, early = np.exp(-0.3), np.exp(-0.3 * (1 - late))
    return lfilter(np.array([0, 1 - early, early - kept]) * 2 / 0.3, [1, -kept], u)


def test_an_input_that_acts_a_little_late():
    u = np.repeat(noise(20), 10)
    data = jid.Samples({"t": np.arange(200.0)}, {"x": tank(u, 0.3) + 0.01 * noise(200), "u": u})
    fit = jid.estimate(TANK, data)
    assert holds(fit, {"a": -0.3, "b": 2}) and "u seems to act 0.27 steps late" in " ".join(
        fit.advice
    )
    assert [fit.values["a"], fit.values["b"]] == pytest.approx([-0.3, 2], rel=2e-3)


@pytest.mark.parametrize("real", [True, False], ids=["pulse", "glitch"])
def test_the_fit_tells_an_inputs_pulse_from_its_glitch(real):
    steps = np.repeat(noise(20), 10)
    logged = np.where(np.arange(200) == 75, 40.0, steps)
    x = tank(logged if real else steps) + 0.01 * noise(200)
    fit = jid.estimate(TANK, jid.Samples({"t": np.arange(200.0)}, {"x": x, "u": logged}))
    assert fit.outliers == (() if real else (("u", 0, 75.0, 40.0),))
    assert fit.certified and fit.values["b"] == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize(("place", "value"), [(5, 0.0), (9, 0.0), (3, -999.0), (13, 99.0)])
def test_one_wild_reading_in_a_short_assay(place, value):
    truth, known = {"ka": 1.5, "CL": 2, "V": 30}, {"gut(0)": 100, "A(0)": 0}
    c = level(**truth) + 0.02 * noise(14)
    c[place] = value
    data = jid.Samples({"t": HOURS}, {"c": c})
    fit = jid.estimate(DOSE, data, known=known, limits={"ka": (0.5, None)})
    assert fit.outliers == (("c", 0, HOURS[place], value),)
    assert fit.certified and fit.values == pytest.approx(truth, rel=0.05)


def test_a_first_reading_that_alone_shows_a_fast_phase_is_kept():
    t, model = np.arange(12.0), jid.Mechanism("dt(x) = -k*(x - B)")
    data = jid.Samples({"t": t}, {"x": 1 + 500 * np.exp(-6 * t) + 0.02 * noise(12)})
    fit = jid.estimate(model, data)
    assert not fit.outliers and fit.values["k"] == pytest.approx(6, rel=0.02)


def scores(model, records, name, truth, **options):
    fits = [jid.estimate(model, data, **options) for data in records]
    assert all(holds(fit, {name: truth}) for fit in fits)
    return np.array([(fit.values[name] - truth) / fit.standard_errors[name] for fit in fits])


@pytest.mark.parametrize("count", [20, 80])
def test_error_bars_of_a_running_total_match_its_scatter(count):
    t, model = np.linspace(0, 10, count), jid.Mechanism("dt(x) = k*(N - x)")
    expected = np.diff(5000 * (1 - np.exp(-0.3 * t)), prepend=0)
    totals = np.random.default_rng(0).poisson(expected, (16, count)).cumsum(axis=1)
    records = [jid.Samples({"t": t}, {"x": 1.0 * x}) for x in totals]
    assert 0.5 < np.std(scores(model, records, "N", 5000, known={"x(0)": 0})) < 2


def test_eight_rows_have_students_interval():
    t, ratios = np.arange(8.0), []
    for x in 5 * np.exp(-0.1 * t) + 0.2 * noise((9, 8)):
        best = least_squares(lambda point, x=x: point[1] * np.exp(-point[0] * t) - x, [0.1, 5])
        error = np.sqrt(2 * best.cost / 6 * np.linalg.inv(best.jac.T @ best.jac)[0, 0])
        fit = jid.estimate(DECAY, jid.Samples({"t": t}, {"x": x}))
        ratios.append(1.96 * fit.standard_errors["k"] / (student.ppf(0.975, 6) * error))
    assert [min(ratios), np.median(ratios)] == pytest.approx([1, 1], rel=0.01)


def test_each_sensor_has_its_own_noise_unless_they_share_a_name():
    t, model = np.linspace(0, 5, 60), jid.Mechanism("dt(x) = -k*x", {"a": "x", "b": "x"})
    a, b = np.exp(-t) + np.array([[0.010], [0.013]]) * noise((2, 60))
    data = jid.Samples({"t": t}, {"a": a, "b": b})
    apart, pooled = (jid.estimate(model, data, noise=n).summary.sensors for n in (None, "sigma"))
    assert [s.noise for s in apart.values()] == pytest.approx(
        [s.residual for s in apart.values()], 0.02
    )
    assert apart["b"].noise > 1.2 * apart["a"].noise and pooled["a"].noise == pooled["b"].noise


def test_a_sensor_with_two_samples_and_a_gain_of_its_own_is_not_taken_as_exact():
    t, model = np.linspace(0, 5, 40), jid.Mechanism("dt(x) = -k*x", {"a": "x", "b": "g*x"})
    seen = np.isin(np.arange(40), [2, 12])
    records = [
        jid.Samples({"t": t}, {"a": a, "b": np.where(seen, b, np.nan)})
        for a, b in np.exp(-0.5 * t) + 0.02 * noise((12, 2, 40))
    ]
    assert 0.4 < np.std(scores(model, records, "k", 0.5)) < 1.6


@pytest.mark.parametrize("count", [25, 150])
def test_a_decay_over_decades_is_fitted_in_logarithms(count):
    t = np.linspace(0, 12, count)
    for x in 1e6 * np.exp(-t + 0.15 * noise((5, count))):
        data, slope = jid.Samples({"t": t}, {"x": x}), np.polyfit(t, np.log(x), 1)[0]
        refined = jid.refine(jid.identify(data, "dt(x) ~ x"), data)["dt(x)"].coefficients[0]
        found = [-jid.estimate(DECAY, data).values["k"], refined]
        assert found == pytest.approx([slope] * 2, rel=1e-3)


@pytest.mark.parametrize("ka", [0.6, 3.5, 8.0])
@pytest.mark.parametrize("spread", [0.0, 0.3], ids=["fits", "misfit"])
def test_a_twin_whose_rate_is_a_quotient(ka, spread):
    runs = [level(ka, 0.75, 30) * (1 + k * spread) + 0.02 * noise(14, k + 1) for k in (-1, 0, 1)]
    runs = [jid.Samples({"t": HOURS}, {"c": c}) for c in runs]
    fit = jid.estimate(DOSE, runs, known={"gut(0)": 100, "A(0)": 0})
    (twin,) = fit.other_solutions
    assert twin["ka"] == pytest.approx(fit.values["CL"] / fit.values["V"], rel=0.02)
    assert fit.status == ("misfit" if spread else "not_identifiable")
    assert ("try per_run" in str(fit)) == ("The model explains" in str(fit)) == bool(spread)


def test_a_known_start_before_the_first_row_needs_its_time():
    t, model = np.arange(1.0, 25), jid.Mechanism("dt(A) = -k*A", {"c": "A/V"})
    data = jid.Samples({"t": t}, {"c": 10 * np.exp(-0.2 * t) + 0.01 * noise(24)})
    with pytest.raises(ValueError, match="start_time=0, or start_time=1"):
        jid.estimate(model, data, known={"A(0)": 100})
    with pytest.raises(ValueError, match="begins before that"):
        jid.estimate(model, data, known={"A(0)": 100}, start_time=2)
    for start, volume in [(1, 10 * np.exp(0.2)), (0, 10)]:
        fit = jid.estimate(model, data, known={"A(0)": 100}, start_time=start)
        assert fit.values["V"] == pytest.approx(volume, rel=0.01)
    assert fit.score(data, known={"A(0)": 100}, start_time=0)["c"] < 0.01
    years = jid.Samples({"t": 1900 + t}, data.variables)
    assert jid.estimate(model, years, known={"A(0)": 100}).values["V"] > 12


def test_a_tail_that_is_rounded_to_zero_is_not_taken_for_exact():
    t = np.linspace(0, 10, 301)
    readings = np.round(5 * np.exp(-2 * t) * (1 + 0.02 * noise(t.size)), 2)
    fit = jid.estimate(DECAY, jid.Samples({"t": t}, {"x": readings}))
    assert fit.certified and holds(fit, {"k": 2.0, "x(0)": 5.0})


def test_a_short_record_that_contradicts_its_stated_noise():
    t = np.linspace(0, 10, 21)
    data = jid.Samples({"t": t}, {"x": 100 * np.exp(-0.3 * t) + 5 * noise(21)})
    weak = jid.identify(data, "dt(x) ~ x")
    for fit in (jid.estimate(DECAY, data, noise=1.0), jid.refine(weak, data, noise=1.0)):
        assert fit.status == "misfit" and "times its stated noise" in fit.advice[0]
    assert jid.estimate(DECAY, data, noise=5.0).certified


def test_a_better_fit_outside_the_weak_bounds_is_returned():
    t = np.linspace(0, 10, 101)
    data, other = (
        jid.Samples({"t": t}, {"x": np.exp(-k * t) + 1e-3 * noise(101)}) for k in (0.3, 0.4)
    )
    fit = jid.refine(jid.identify(other, "dt(x) ~ x"), data)
    assert fit.refined and fit["dt(x)"].coefficients == pytest.approx([-0.3], rel=0.01)
    assert "outside the weak fit's bounds" in str(fit)


@pytest.mark.parametrize("first", [1e-3, 0.02, -0.04])
def test_a_start_that_one_small_reading_tells_has_that_readings_error(first):
    t, model = np.linspace(0, 40, 20), jid.Mechanism("dt(v) = (V - v)/tau")
    for seed in range(3):
        v = np.r_[first, np.random.default_rng(seed).normal(5 - 5 * np.exp(-t[1:]), 0.05)]
        fit = jid.estimate(model, jid.Samples({"t": t}, {"v": v}))
        assert 0.025 < fit.standard_errors["v(0)"] < 0.1


@pytest.mark.parametrize("noise", [None, "lognormal"])
def test_a_fast_first_phase_is_no_outlier(noise):
    t = np.array([0.08, 0.25, 0.5, 1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24])
    x = np.array([10 * expm(np.array([[-5.2, 5], [5, -5]]) * time)[0, 0] for time in t])
    data = jid.Samples({"t": t}, {"x": x * np.random.default_rng(0).normal(1, 0.01, len(t))})
    fit = jid.estimate(jid.Mechanism("dt(x) = -k*x"), data, start_time=0, noise=noise)
    assert not fit.outliers and "The 14 samples" in str(fit)
    assert abs(fit.values["k"] - 0.2) < fit.error_bounds["k"]
    assert abs(fit.values["x(0)"] - 10) < fit.error_bounds["x(0)"]


def test_lognormal_noise_keeps_a_wild_reading():
    t = np.linspace(0, 24, 25)
    x = np.exp(np.random.default_rng(0).normal(-0.1 * t, 0.02) + 2.0 * (t == 12))
    fit = jid.estimate(
        jid.Mechanism("dt(x) = -k*x"), jid.Samples({"t": t}, {"x": x}), noise="lognormal"
    )
    slope, start = np.polyfit(t, np.log(x), 1)
    assert [fit.values["k"], fit.values["x(0)"]] == pytest.approx([-slope, np.exp(start)], rel=1e-3)


@pytest.mark.parametrize("power", ["n", "0.5"])
def test_a_reactant_of_fractional_order_may_run_out(power):
    t = np.linspace(0, 10, 40)
    x = np.random.default_rng(0).normal(np.maximum(0, 2 - 0.3 * t) ** 2, 0.03)
    fit = jid.estimate(jid.Mechanism(f"dt(x) = -k*x^{power}"), jid.Samples({"t": t}, {"x": x}))
    assert fit.certified
    assert [fit.values["k"], fit.values.get("n", 0.5)] == pytest.approx([0.6, 0.5], rel=0.06)
