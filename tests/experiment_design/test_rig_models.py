"""Designs for models with a past, for correlated noise, and for models that are hard to step."""

import jax
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.signal import lfilter

import jid
from jid.experiment_design.rig.grid import Schedule, around

KEY = jax.random.key(0)
LAG = jid.Mechanism("dt(x) = b*u - k*x", inputs=["u"])


def plan(model, rig, values=None, **options):
    return jid.design_run(
        model, rig, values=values, key=KEY, **{"starts": 4, "steps": 15} | options
    )


def slopes_of(run, point, share=1e-5):
    """By central differences."""
    point = np.array(point, float)
    moves = np.diag(share * np.where(point, abs(point), 1.0))
    return np.array([(run(point + d) - run(point - d)) / (2 * d.sum()) for d in moves]).T


def assert_errors(best, G, noise, correlations=None, rtol=0.01):
    """Those of least squares. Any starts come last."""
    gains = np.linalg.pinv(G)
    covariance = gains @ (np.eye(len(G)) if correlations is None else correlations) @ gains.T
    expected = noise * np.sqrt(np.diag(covariance))[: len(best.aims)]
    np.testing.assert_allclose(best.predicted_error, expected, rtol=rtol)


def first_order(signal, times, gain, rate, start=0.0, lag=0.0, felt=lambda u: u):
    """The exact run of x' = gain * felt(u(t - lag)) - rate * x under held levels."""
    levels = felt(np.asarray(signal.levels))
    begins = np.r_[0.0, lag + signal.hold * np.arange(1, len(levels))]
    rises = 1 - np.exp(-rate * (times[:, None] - begins).clip(min=0))
    return start * np.exp(-rate * times) + gain / rate * rises @ np.diff(levels, prepend=0)


def test_an_unknown_lag_of_held_levels_that_act_nonlinearly():
    model = jid.Mechanism("dt(x) = b*u(t - lag)/(0.1 + u(t - lag)) - k*x", inputs=["u"])
    values = {"b": 2.0, "lag": 0.63, "k": 0.5}
    best = plan(
        model, jid.Rig(12, {"u": (0, 1)}, start={"x": 0}, hold=1, samples=61, noise=0.02), values
    )

    def run(point):
        felt = lambda u: u / (0.1 + u)  # noqa: E731
        b, lag, k = point
        return first_order(best.inputs["u"], best.sample_times, b, k, lag=lag, felt=felt)

    assert best.aims == tuple(values) and best.status == "certified"
    assert_errors(best, slopes_of(run, [*values.values()]), 0.02)
    np.testing.assert_allclose(best.run["x"], run(values.values()), atol=1e-6)


def test_a_multisine_that_acts_at_once_and_after_two_lags():
    model = jid.Mechanism("dt(x) = u - b*u(t - 0.4) + u(t - lag) - x", inputs=["u"])
    rig = jid.Rig(
        6, {"u": (-1, 1), "x": (-1, 1)}, start={"x": 0}, band=(0, 1), samples=61, noise=0.1
    )
    best, t = plan(model, rig, {"b": 0.5, "lag": 1.25}), np.linspace(0, 6, 6_001)
    u = np.asarray(best.inputs["u"](t))

    def run(point):
        drive = u - point[0] * np.interp(t - 0.4, t, u) + np.interp(t - point[1], t, u)
        return lfilter([5e-4], [1, -np.exp(-1e-3)], np.r_[0, drive[1:] + drive[:-1]])

    assert_errors(best, slopes_of(run, [0.5, 1.25])[::100], 0.1)
    assert 0.95 < abs(run([0.5, 1.25])).max() <= 1


def by_euler(u, gain, rate, start):
    """x' = gain * u(t - 0.5) - rate * x(t - 1), in steps of 0.001."""
    late, x = np.r_[np.full(500, u[0]), u], np.full(1_001, start)
    for first in range(0, len(u) - 1, 1_000):
        rates = gain * late[first : first + 1_000] - rate * (x[-1_001:-1] + x[-1_000:]) / 2
        x = np.r_[x, x[-1] + 1e-3 * np.cumsum(rates)]
    return x[1_000:]


def test_a_formula_with_a_delayed_state_and_a_delayed_input():
    t = np.linspace(0, 12, 12_001)
    u = np.sin(t**2 / 6)
    data = jid.Samples({"t": t[::20]}, {"x": by_euler(u, 2.0, 0.8, 0.0)[::20], "u": u[::20]})
    fit = jid.identify(data, "dt(x) ~ u(t - 0.5) + x(t - 1)")
    rig = jid.Rig(12, {"u": (-1, 1), "x": (-3, 3)}, start={"x": 1}, hold=1, samples=121, noise=0.01)
    best, (gain, rate) = plan(fit, rig), fit.equations[0].coefficients
    played = np.asarray(best.inputs["u"](t))
    assert_errors(best, slopes_of(lambda p: by_euler(played, *p)[::100], [gain, -rate, 1.0]), 0.01)
    x = by_euler(played, gain, -rate, 1.0)
    np.testing.assert_allclose(best.run["x"], x[::100], atol=1e-4)
    assert 2.9 < abs(x).max() <= 3


def law(u, a, b, c, start):
    z = [start, start]
    for level in u[:-1]:
        z.append(a * z[-1] + b * z[-2] + c * level)
    return np.array(z[1:])


@pytest.mark.parametrize("options", [{}, {"band": (0, 0.45), "samples": 31}, {"sample_times": 6}])
def test_a_law_in_discrete_time(options):
    u = np.random.default_rng(0).normal(size=100)
    data = jid.Samples({"t": np.arange(100) / 2}, {"z": law(u, 1.2, -0.6, 0.5, 0.0), "u": u})
    fit = jid.identify(data, "z(t + 0.5) ~ z + z(t - 0.5) + u")
    limits = {"u": (-1, 1), "z": (-2, 2)}
    best = plan(fit, jid.Rig(30, limits, start={"z": 0.5}, noise=0.1, **options))
    np.testing.assert_allclose(best.run["t"], np.arange(61) / 2)
    played, rows = np.asarray(best.inputs["u"](best.run["t"])), (2 * best.sample_times).astype(int)
    G = slopes_of(lambda point: law(played, *point)[rows], [1.2, -0.6, 0.5, 0.5])
    assert_errors(best, G[:, :3] if "sample_times" in options else G, 0.1, rtol=1e-4)
    assert 1.95 < abs(law(played, 1.2, -0.6, 0.5, 0.5)).max() <= 2 + 1e-5
    with pytest.raises(ValueError, match=r"steps of 0\.5"):
        plan(fit, jid.Rig(30.2, limits))


def test_the_next_fit_may_have_a_term_with_a_longer_delay():
    u = np.random.default_rng(0).normal(size=100)
    data = jid.Samples({"t": np.arange(100.0)}, {"z": law(u, 0.7, 0.0, 0.5, 0.0), "u": u})
    rig = jid.Rig(30, {"u": (-1, 1)}, start={"z": 0}, noise=0.1)
    best = plan(jid.identify(data, "z(t + 1) ~ z + u"), rig, formula="z(t + 1) ~ z + u + z(t - 1)")
    G = slopes_of(lambda point: law(best.run["u"], *point), [0.7, 0.0, 0.5, 0.0])
    assert_errors(best, G[:, [0, 2, 1, 3]], 0.1, rtol=1e-4)


@pytest.fixture(scope="module")
def coloured():
    t, u = np.linspace(0, 20, 1_001), jid.HeldLevels(np.array([1.0, 0.0, 1.0, 0.0]), 5.0)
    noise = lfilter([0.01], [1, -0.9], np.random.default_rng(0).normal(size=1_001))
    data = jid.Samples({"t": t}, {"x": first_order(u, t, 2.0, 1.0) + noise, "u": u(t)})
    return jid.estimate(LAG, data, known={"x(0)": 0}, guess={"b": 2, "k": 1}, noise="constant")


@pytest.mark.parametrize("options", [{"samples": 1_001}, {"sample_times": 6, "noise": "constant"}])
def test_the_noise_stays_as_correlated_as_the_fit_found_it(coloured, options):
    best = plan(coloured, jid.Rig(8, {"u": (0, 1)}, start={"x": 0}, hold=1, **options))
    t, sensor = best.sample_times, jid.Model(coloured).findings.sensors["x"]
    assert sensor.memory == pytest.approx(-0.02 / np.log(0.9), rel=0.3)
    G = slopes_of(lambda point: first_order(best.inputs["u"], t, *point), best.aim_values)
    assert_errors(best, G, sensor.noise, np.exp(-abs(t - t[:, None]) / sensor.memory))
    # A reading that is repeated at once would only repeat its error.
    assert "samples" in options or np.diff(t).min() > sensor.memory / 2


@pytest.mark.parametrize("memory", [0.0, 0.004, 0.05, 2.0])
def test_few_nodes_stand_for_many_correlated_samples(memory):
    nodes, t, none = np.linspace(0, 10, 201), np.linspace(0, 10, 1_001), np.zeros(0)
    schedule = Schedule(nodes, t, np.array([memory, 1.0]))
    slopes = np.sin(nodes)[:, None, None].repeat(2, axis=1)
    found = schedule.moments(slopes, none, around(nodes, none))[0].ravel()
    correlations = np.exp(-abs(t - t[:, None]) / (memory or 1e-9))
    expected = np.sin(t) @ np.sin(t), np.sin(t) @ correlations @ np.sin(t)
    np.testing.assert_allclose(found, expected, rtol=0.01)


def test_a_kind_of_noise_without_a_size_weighs_the_readings_but_predicts_no_errors():
    decay, rig = jid.Mechanism("dt(x) = -k*x"), {"start": {"x": 1}, "sample_times": 1}
    constant, shared, sized = (
        plan(decay, jid.Rig(6, **rig, noise=noise), {"k": 0.5})
        for noise in ("constant", "proportional", {"x": "2%"})
    )
    assert constant.standard_errors is None and shared.standard_errors is None
    np.testing.assert_allclose([*constant.sample_times, *shared.sample_times], [2, 6], rtol=0.01)
    assert sized.standard_errors["k"] == pytest.approx(0.02 / 6, rel=0.01)


def test_a_tank_may_run_dry():
    tank = jid.Mechanism("dt(x) = -k*sqrt(x)")
    rig = jid.Rig(6, {"x": (0, 2)}, start={"x": (0.5, 1)}, samples=61, noise=0.01)
    best = plan(tank, rig, {"k": 0.5})
    run = lambda k: (1 - k * best.sample_times / 2).clip(min=0) ** 2  # noqa: E731
    assert best.start["x"] == 1
    assert_errors(best, slopes_of(run, [0.5]), 0.01)


@pytest.mark.parametrize(("start", "drains"), [(0.0, (0.05, 0.06)), (1.0, (0.15, 0.2))])
def test_the_slope_of_a_root_at_zero_is_neither_information_nor_a_tie(start, drains):
    tanks = ["dt(x) = b*u - j*sqrt(x)", "dt(y) = j*sqrt(x) - k*sqrt(y)"]
    rig = jid.Rig(
        600, {"u": (0, 10)}, start={"x": start, "y": start}, hold=60, samples=121, noise=1
    )
    best = plan(
        jid.Mechanism(tanks, ["y"], ["u"]), rig, {"b": 0.03, "j": drains[0], "k": drains[1]}
    )

    def run(point):
        (b, j, k), x, y = point.tolist(), start, [start]
        for u in np.repeat(best.inputs["u"].levels, 3_000).tolist():
            flow = j * max(x, 0) ** 0.5
            x += 0.02 * (b * u - flow)
            y.append(y[-1] + 0.02 * (flow - k * max(y[-1], 0) ** 0.5))
        return np.array(y[::250])

    assert_errors(best, slopes_of(run, best.aim_values, share=0.01), 1.0, rtol=0.05)


@pytest.mark.parametrize("spread", [0.0, 0.2])
def test_a_design_stays_away_from_a_blow_up(spread):
    model = jid.Mechanism("dt(x) = u - k*x + a*x^2", inputs=["u"])
    rig = jid.Rig(10, {"u": (0, 2)}, start={"x": 0}, hold=1)
    best = plan(model, rig, {"k": 1, "a": 1}, spread=spread)
    (note,), u = best.notes, best.inputs["u"].levels
    assert "keeps its states moderate" in note and best.status == "certified"
    run = solve_ivp(lambda t, x: u[min(int(t), 9)] - x + x**2, (0, 10), [0], max_step=0.005)
    assert run.success and run.y.max() == pytest.approx(best.run["x"].max(), rel=0.1)


def test_a_model_that_is_stiff_only_after_its_start():
    model = jid.Mechanism(["dt(x) = -k*x", "dt(y) = k*x - 1e9*y^2"], observe=["x"])
    best = plan(model, jid.Rig(10, start={"x": 1, "y": 0}, sample_times=1), {"k": 0.5})
    assert best.sample_times == pytest.approx(2, rel=0.01)
    assert best.run["y"][-1] == pytest.approx(np.sqrt(0.5 * np.exp(-5) / 1e9), rel=0.01)


def test_a_parameter_that_cancels_is_undetermined():
    model = jid.Mechanism("dt(x) = m*u/m - k*x", inputs=["u"])
    rig = jid.Rig(8, {"u": (0, 0.7)}, start={"x": 0}, hold=1, noise=0.01)
    errors = plan(model, rig, {"m": 0.37, "k": 1}).standard_errors
    assert errors["m"] == np.inf and errors["k"] < 0.01


def test_rounding_a_switch_off_does_not_settle_the_scale_of_a_hidden_state():
    model = jid.Mechanism("dt(v) = b*u - v - f*sign(v)", {"y": "g*v"}, ["u"])
    rig = jid.Rig(4, {"u": (-1, 1)}, start={"v": 0}, hold=1, noise=0.01)
    best = plan(model, rig, {"b": 2, "f": 0.4, "g": 1}, aim=["g", "b*g"])
    assert best.standard_errors["g"] == np.inf and best.standard_errors["b*g"] < 0.01


def test_a_chaotic_run_is_called_so():
    lorenz = ["dt(x) = 10*(y - x)", "dt(y) = x*(r - z) - y", "dt(z) = x*y - b*z"]
    rig = jid.Rig(25, start={"x": (1, 9), "y": 1, "z": 20}, noise=0.1)
    best = plan(jid.Mechanism(lorenz), rig, {"r": 28, "b": 8 / 3}, steps=2)
    assert best.chaotic and "chaotic" in str(best)
    assert all(1e-5 < error < 0.1 for error in best.standard_errors.values())
