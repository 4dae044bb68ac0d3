"""`estimate`, against exact solutions and SciPy's least squares started at the truth."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special
from mechanisms import CASES
from scipy.integrate import solve_ivp
from scipy.optimize import brentq, least_squares
from scipy.signal import lfilter
from scipy.stats import t as student
from typer.testing import CliRunner

import jid
from jid.cli import app

EQUATIONS = ["dt(g) = -ka*g", "dt(c) = ka*g/V - ke*c"]
DOSE = jid.Mechanism(EQUATIONS, observe=["c"])
KNOWN, TRUTH = {"g(0)": 300, "c(0)": 0}, {"ka": 1.5, "V": 30.0, "ke": 0.2}
FAST = {"ka": (0.6, None)}
T = np.array([0, 0.25, 0.5, 1, 1.5, 2, 3, 5, 7, 9, 12, 18, 24])


def level(ka, V, ke, dose=300):
    return dose * ka / V / (ka - ke) * (np.exp(-ke * T) - np.exp(-ka * T))


def assay(seed=0, noise=0.05, **changes):
    errors = noise * np.random.default_rng(seed).normal(size=T.size)
    return jid.Samples({"t": T}, {"c": np.where(T > 0, level(**TRUTH | changes) + errors, np.nan)})


def by_scipy(residuals, start):
    best = least_squares(residuals, start, "3-point", x_scale=np.abs(start), ftol=1e-14)
    spare = len(best.fun) - len(start)
    variance = 2 * best.cost / spare * (student.ppf(0.975, spare) / student.ppf(0.975, np.inf)) ** 2
    return best, variance * np.linalg.inv(best.jac.T @ best.jac)


def holds(fit, truth):
    return all(abs(fit.values[name] - own) <= fit.error_bounds[name] for name, own in truth.items())


@pytest.fixture(scope="module")
def fit():
    return jid.estimate(DOSE, assay(), known=KNOWN, limits=FAST)


def misses(point):
    return (level(*point) - assay().variables["c"])[1:]


def test_a_short_assay_matches_scipy(fit):
    best, covariance = by_scipy(misses, [*TRUTH.values()])
    errors = np.sqrt(np.diag(covariance))
    assert fit.certified and fit.unknowns == tuple(TRUTH) and holds(fit, TRUTH)
    assert np.abs(([*fit.values.values()] - best.x) / errors).max() < 0.05
    np.testing.assert_allclose(fit.covariance, covariance, rtol=0.01)
    gradient = np.array([0, best.x[2], best.x[1]]) / 300
    expected = best.x[1] * best.x[2] / 300, np.sqrt(gradient @ covariance @ gradient)
    assert fit.derive("V*ke / g(0)") == pytest.approx(expected, rel=0.01)


def test_a_profile_matches_scipy(fit):
    best, _ = by_scipy(misses, [*TRUTH.values()])

    def excess(ka):
        held = least_squares(lambda rest: misses([ka, *rest]), best.x[1:])
        return 9 * (held.cost / best.cost - 1) - student.ppf(0.975, 9) ** 2

    ends = [brentq(excess, best.x[0], best.x[0] * factor) for factor in (0.7, 1.4)]
    profile = fit.profile("ka")
    np.testing.assert_allclose(profile.interval, ends, atol=0.02 * np.ptp(ends))
    assert "ka" in jid.plot_profile(profile, ax=figure().subplots()).get_title()


def figure():
    from matplotlib.figure import Figure

    return Figure()


@pytest.mark.parametrize("guess", [None, TRUTH])
@pytest.mark.parametrize(("seed", "noise"), [(0, 0.05), (1, 1e-3), (2, 1e-6), (3, 0.0)])
def test_two_rates_that_can_change_places_are_not_certified(seed, noise, guess):
    data, key = assay(seed, noise), jax.random.key(seed)
    found = jid.estimate(DOSE, data, known=KNOWN, guess=guess, key=key)
    assert found.status == jid.Status.NOT_IDENTIFIABLE and holds(found, TRUTH)
    (other,) = found.other_solutions
    assert holds(found, other)
    assert other["ka"] == pytest.approx(found.values["ke"], rel=0.01)
    assert "Another solution fits as well" in str(found)
    with pytest.warns(RuntimeWarning, match="Another solution"):
        found.derive("1/ke")


def test_unknowns_that_cannot_be_separated_leave_the_others_their_bounds():
    found = jid.estimate(DOSE, assay(), known={"c(0)": 0}, limits=FAST)
    assert (found.status, found.rank) == (jid.Status.NOT_IDENTIFIABLE, 3)
    assert [n for n, bound in found.error_bounds.items() if np.isinf(bound)] == ["V", "g(0)"]
    value, error = found.derive("g(0)/V")
    assert abs(value - 10) < 4 * error < 1 and np.isinf(found.derive("g(0)*V")[1])
    assert holds(found, TRUTH) and "V/g(0)" in str(found)


def test_an_unknown_that_no_sensor_sees_has_no_bound():
    found = jid.estimate(DOSE, assay(), known={"g(0)": 0}, guess={"ke": 0.1})
    assert np.isinf([found.error_bounds["ka"], found.standard_errors["V"]]).all()
    apart = jid.Mechanism([*EQUATIONS, "dt(y) = -k*y"], observe=["c"])
    found = jid.estimate(apart, assay(), known=KNOWN, limits=FAST)
    assert [n for n, bound in found.error_bounds.items() if np.isinf(bound)] == ["k", "y(0)"]


def test_runs_with_a_volume_and_a_dose_of_their_own():
    runs = [assay(1), assay(2, V=45.0, dose=600)]
    known = {"g(0)": [300, 600], "c(0)": 0}
    found = jid.estimate(DOSE, runs, known=known, per_run=["V"], limits=FAST)
    truth = {"ka": 1.5, "V[0]": 30, "V[1]": 45, "ke": 0.2}
    assert found.certified and found.values == pytest.approx(truth, rel=0.05)
    np.testing.assert_allclose(found.simulate(T, run=1)["c"], level(1.5, 45, 0.2, 600), atol=0.15)


def test_proportional_noise_is_found_and_matches_scipy():
    noisy = level(**TRUTH) * np.exp(0.05 * np.random.default_rng(0).normal(size=T.size))
    found = jid.estimate(DOSE, jid.Samples({"t": T}, {"c": noisy}), known=KNOWN, limits=FAST)
    best, covariance = by_scipy(lambda p: np.log(level(*p)[1:] / noisy[1:]), [*TRUTH.values()])
    assert [*found.values.values()] == pytest.approx(best.x, rel=2e-3)
    np.testing.assert_allclose(found.covariance, covariance, rtol=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_gains_that_absorb_the_mean_of_the_logarithms_are_no_misfit(seed):
    def rates(_, y):
        return [-5e-9 * y[0] * y[1], 5e-9 * y[0] * y[1] - 0.2 * y[1]]

    t, random, runs = np.linspace(0, 60, 25), np.random.default_rng(seed), []
    for gain, first in [(0.1, 100), (0.3, 1000), (0.05, 20)]:
        ill = solve_ivp(rates, (0, 60), [1e8, first], t_eval=t, rtol=1e-9).y[1]
        runs.append(jid.Samples({"t": t}, {"y": gain * ill * random.lognormal(0, 0.05, 25)}))
    model = jid.Mechanism(["dt(S) = -b*S*I", "dt(I) = b*S*I - g*I"], observe={"y": "r*I"})
    found = jid.estimate(model, runs, per_run=["r"], known={"S(0)": 1e8})
    assert found.certified and abs(found.values["g"] - 0.2) < 4 * found.standard_errors["g"] < 0.06


def test_intervals_cover():
    fits = [
        jid.estimate(DOSE, assay(seed), known=KNOWN, limits=FAST, noise=0.05) for seed in range(25)
    ]
    scores = [(f.values[n] - TRUTH[n]) / f.standard_errors[n] for f in fits for n in TRUTH]
    assert np.std(scores) == pytest.approx(1, abs=0.25) and all(holds(f, TRUTH) for f in fits)


def test_a_missing_compartment_is_a_misfit():
    t = np.linspace(0, 24, 200)
    values = 5 * np.exp(-t) + 5 * np.exp(-0.1 * t) - 10 * np.exp(-4 * t)
    data = jid.Samples({"t": t}, {"c": values + 0.02 * np.random.default_rng(0).normal(size=200)})
    found = jid.estimate(DOSE, data, known=KNOWN)
    assert found.status == jid.Status.MISFIT and np.isinf([*found.error_bounds.values()]).all()


def test_a_held_out_run_gets_its_own_hidden_start(fit):
    other = assay(5, noise=0.0, dose=100)
    assert fit.score(other)["c"] < 0.02
    assert fit.score(other, known=KNOWN)["c"] > 2
    np.testing.assert_allclose(fit.replay(other)[0]["c"], level(**TRUTH, dose=100), atol=0.05)
    assert len(jid.plot_fit(fit, other, figure=figure()).axes) == 1


@pytest.mark.parametrize("name", ["Robertson (stiff)", "Lorenz (chaotic)"])
def test_stiffness_and_chaos_need_no_guess(name):
    case = CASES[name]
    exact = case.simulator(1e-9)(np.array([*case.truth.values()]))
    data = case.samples(exact + np.random.default_rng(0).normal(size=exact.shape))
    found = jid.estimate(case.model, data, known=case.known)
    assert found.certified and holds(found, case.truth)
    for unknown, value in case.truth.items():
        assert (
            abs(found.values[unknown] - value) < 4 * found.standard_errors[unknown] < abs(value) / 5
        )


def test_a_flat_profile_into_stiffness_gives_no_bound():
    """Fast binding leaves only the ratio of its two rates, and the fit may pick slow ones."""
    model = jid.Mechanism(
        ["dt(s) = -k1*(1 - c)*s + km*c", "dt(c) = k1*(1 - c)*s - (km + k2)*c", "dt(p) = k2*c"],
        ["p"],
    )
    t = np.linspace(0, 25, 40)
    free = [brentq(lambda s, t=own: 5 * np.log(20 / s) + 20 - s - 2 * t, 1e-9, 20) for own in t]
    noise = 0.05 * np.random.default_rng(2).normal(size=40)
    data = jid.Samples({"t": t}, {"p": 20 - np.array(free) + noise})
    found = jid.estimate(model, data, known={"s(0)": 20, "c(0)": 0, "p(0)": 0})
    assert np.isinf([found.error_bounds["k1"], found.error_bounds["km"]]).all()


@pytest.mark.parametrize("seed", [0, 3, 9])
def test_a_record_at_rest_bounds_neither_the_rate_nor_the_level(seed):
    """Any rate fits if the level is one, and any level if the rate is zero."""
    x = 1 + 0.02 * np.random.default_rng(seed).normal(size=10)
    data = jid.Samples({"t": np.arange(10.0)}, {"x": x})
    found = jid.estimate(jid.Mechanism("dt(x) = -k*(x - B)"), data)
    assert np.isinf([found.error_bounds["k"], found.error_bounds["B"]]).all()
    assert holds(found, {"x(0)": 1})


@pytest.mark.parametrize(
    ("rate", "ends", "certified"),
    [(7.0, (0, None), False), (7.0, (20, 60), False), (7.0, (40, 60), True), (0.7, (0, 9), True)],
)
def test_an_alias_is_certified_only_if_limits_exclude_the_others(rate, ends, certified):
    t, model = np.arange(20.0), jid.Mechanism("dt(x, 2) = -k*x - c*dt(x)")
    x = np.exp(-0.05 * t) * np.cos(rate * t) + 0.01 * np.random.default_rng(1).normal(size=20)
    found = jid.estimate(model, jid.Samples({"t": t}, {"x": x}), limits={"k": ends})
    assert found.certified == certified and holds(found, {"k": rate**2 + 0.05**2, "c": 0.1})
    assert "resolve the motion" in " ".join(jid.Estimate.from_dict(found.to_dict()).advice)


def test_a_nonlinear_cycle_has_aliases_too():
    def rates(_, y):
        return [6 * y[0] - 0.3 * y[0] * y[1], 0.27 * y[0] * y[1] - 9 * y[1]]

    t, noise = np.arange(30.0), np.random.default_rng(0).normal(size=(2, 30))
    x, y = solve_ivp(rates, (0, 29), [33, 6], t_eval=t, rtol=1e-9).y + noise
    model = jid.Mechanism(["dt(x) = a*x - b*x*y", "dt(y) = c*x*y - d*y"])
    found = jid.estimate(model, jid.Samples({"t": t}, {"x": x, "y": y}))
    assert found.other_solutions and holds(found, {"a": 6, "b": 0.3, "c": 0.27, "d": 9})


def test_a_delay_between_samples_of_a_stepped_input():
    t, random = np.linspace(0, 30, 151), np.random.default_rng(0)
    jumps = {2.0: 1.0, 10.0: -1.5, 19.0: 2.0}

    def response(gain, tau, lag):
        return -gain * sum(
            j * np.expm1(-np.maximum(t - at - tau, 0) / lag) for at, j in jumps.items()
        )

    x = response(2, 1.33, 3) + 0.02 * random.normal(size=t.size)
    u = sum(jump * (t > at - 0.1) for at, jump in jumps.items())
    model = jid.Mechanism("dt(x) = (K*u(t - tau) - x)/lag", inputs=["u"])
    found = jid.estimate(model, jid.Samples({"t": t}, {"x": x, "u": u}), known={"x(0)": 0})
    best, covariance = by_scipy(lambda point: response(*point) - x, [2, 1.33, 3])
    assert found.certified and [*found.values.values()] == pytest.approx(best.x, rel=1e-3)
    np.testing.assert_allclose([*found.standard_errors.values()], np.diag(covariance) ** 0.5, 0.1)
    np.testing.assert_allclose(found.simulate(t, {"u": u})["x"], response(*best.x), atol=1e-3)


def test_friction_under_a_disturbance_is_fitted_in_pieces():
    t = np.arange(0, 12, 0.002)
    q, v, a = (
        np.sin(t + k * np.pi / 2) + 3.0**k / 5 * np.sin(3 * t + k * np.pi / 2) for k in range(3)
    )
    push = lfilter([0.01], [1, -0.98], np.random.default_rng(0).normal(size=t.size))
    data = jid.Samples({"t": t}, {"q": q, "f": 2 * a + 3 * v + np.sign(v) + push})
    found = jid.estimate(
        jid.Mechanism("f = M*dt(q, 2) + c*dt(q) + F*sign(dt(q))", inputs=["f"]), data
    )
    assert "short pieces" in str(found)
    for name, value in {"M": 2, "c": 3, "F": 1}.items():
        assert abs(found.values[name] - value) < 4 * found.standard_errors[name] < 0.1 * value


def test_a_function_that_has_no_vector_code_and_a_tank_that_empties():
    t = np.linspace(0, 20, 40)
    depth = np.maximum(2 - 0.15 * t, 0) ** 2
    reading = scipy.special.i0(depth / 2) + 0.002 * np.random.default_rng(0).normal(size=40)
    model = jid.Mechanism(
        "dt(h) = -k*sqrt(h)", {"y": "gauge(h/2)"}, [], {"gauge": jax.scipy.special.i0}
    )
    found = jid.estimate(model, jid.Samples({"t": t}, {"y": reading}))
    assert found.values == pytest.approx({"k": 0.3, "h(0)": 4}, rel=0.02)
    with pytest.raises(ValueError, match="give the function 'gauge'"):
        jid.Estimate.from_dict(found.to_dict())


def test_saving_pickling_and_exporting(fit, tmp_path):
    fit.save(tmp_path / "fit.json")
    for other in (jid.Estimate.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert (str(other), other.to_dict()) == (str(fit), fit.to_dict())
    assert float(fit.to_sympy()[0].rhs.as_coeff_Mul()[0]) == -fit.values["ka"]
    assert r"\mathrm{ka} &= 1." in fit.to_latex()


def test_the_stored_format_opens():
    path = Path(__file__).parents[1] / "stored" / "mechanism_1.json"
    stored, content = jid.Estimate.load(path), json.loads(path.read_text())
    assert stored.values == content["values"] and np.isinf(stored.standard_errors["V"])
    assert stored.derive("g(0)/V") == pytest.approx((10, 0.1), abs=0.2)
    for key in content.keys() - {"standard_errors"}:
        with pytest.raises(ValueError, match="saved estimate"):
            jid.Estimate.from_dict({name: own for name, own in content.items() if name != key})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"known": {"g": 1}}, r"Did you mean 'g\(0\)'"),
        ({"guess": {"kA": 1}}, "guess names 'kA'"),
        ({"limits": {"W": (0, 1)}}, "limits names 'W'"),
        ({"limits": {"V": (2, 1)}}, "in that order"),
        ({"limits": {"V": (2, 2)}}, "no room"),
        ({"limits": {"V": (0, 1)}, "guess": {"V": 2}}, "outside its limits"),
        ({"known": {"V": [1, 2]}}, "one for each of the 1 run"),
        ({"known": {"V": np.nan}}, "finite number"),
        ({"known": KNOWN | TRUTH}, "Everything is known"),
        ({"noise": "poisson"}, "standard deviation"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jid.estimate(DOSE, assay(), **options)


def test_the_command(fit, tmp_path):
    rows = zip(T, np.asarray(assay().variables["c"]).tolist(), strict=True)
    path = tmp_path / "assay.csv"
    path.write_text(
        "time (h),C (mg/l)\n" + "\n".join(f"{t},{c}".replace("nan", "") for t, c in rows)
    )
    command = ["estimate", str(path), "-e", EQUATIONS[0], "-e", EQUATIONS[1], "--observe", "c"]
    options = "--known g(0)=300 --known c(0)=0 --limit ka=0.6: --derive 1/ke --profile V --json"
    found = json.loads(CliRunner().invoke(app, [*command, *options.split()]).stdout)
    assert found["values"] == pytest.approx(fit.values)
    assert found["derived"]["1/ke"] == pytest.approx(fit.derive("1/ke"))
    assert found["profiles"]["V"][0] < fit.values["V"] < found["profiles"]["V"][1]
    refused = CliRunner().invoke(app, [*command, "--limit", "ka=1"])
    assert refused.exit_code == 1 and "NAME=LOW:HIGH" in refused.stderr


def pumped(rates, k=0.8):
    """A record of dt(c) = u/5 - k*c under a pump that holds each rate for one unit of time."""
    c = lfilter([0, (1 - np.exp(-k)) / 5 / k], [1, -np.exp(-k)], rates)
    noise = 0.002 * np.random.default_rng(0).normal(size=len(c))
    return jid.Samples({"t": np.arange(1.0 * len(c))}, {"c": c + noise, "u": rates})


PUMP = jid.Mechanism("dt(c) = u/V - k*c", inputs=["u"])


@pytest.mark.parametrize("k", [0.2, 2.0])
@pytest.mark.parametrize("rates", [10 * 0.8 ** np.arange(20), np.arange(1.0, 21)])
def test_bounds_cover_a_hold_that_the_data_cannot_rule_out(rates, k):
    fit = jid.estimate(PUMP, pumped(rates, k))
    assert fit.certified and holds(fit, {"V": 5, "k": k})


def test_a_hold_that_the_data_show_is_fitted_replayed_and_saved():
    data = pumped(3 + np.sin(0.5 * np.arange(60)) + np.sin(0.9 * np.arange(60)))
    fit = jid.Estimate.from_dict(jid.estimate(PUMP, data).to_dict())
    assert fit.certified and "hold each value" in fit.advice[0]
    assert [fit.values["V"], fit.values["k"]] == pytest.approx([5, 0.8], rel=0.01)
    again = fit.simulate(data.axes["t"], {"u": data.variables["u"]})["c"]
    assert np.abs(again - data.variables["c"]).max() < 0.01 and fit.score(data)["c"] < 0.02


@pytest.mark.parametrize(("on", "off"), [(3.03, 3.97), (3.17, 4.23)])
def test_bounds_cover_a_pulse_that_switches_between_samples(on, off):
    t = np.linspace(0, 20, 101)
    rises = 15 * (1 - np.exp(-0.1 * (t[:, None] - [on, off]).clip(min=0)))
    x = rises @ [1, -1] + 0.02 * np.random.default_rng(0).normal(size=t.size)
    data = jid.Samples({"t": t}, {"x": x, "u": 1.0 * ((t > on) & (t < off))})
    fit = jid.estimate(jid.Mechanism("dt(x) = b*u - a*x", inputs=["u"]), data)
    assert fit.certified and holds(fit, {"a": 0.1, "b": 1.5}) and fit.error_bounds["b"] < 0.75


def test_a_fit_with_proportional_noise_scores_a_record_that_starts_at_zero():
    c = level(**TRUTH) * (1 + 0.05 * np.random.default_rng(0).normal(size=T.size))
    data = jid.Samples({"t": T}, {"c": c})
    fit = jid.estimate(DOSE, data, known=KNOWN, limits=FAST, noise="proportional")
    assert fit.score(data)["c"] < 0.2


def test_standard_errors_of_a_short_record_allow_for_counting_noise():
    t, model = np.linspace(0, 12, 30), jid.Mechanism("dt(x) = -k*x")
    counts = np.random.default_rng(0).poisson(100 * np.exp(-0.5 * t), (20, 30))
    fits = [jid.estimate(model, jid.Samples({"t": t}, {"x": 1.0 * x})) for x in counts]
    assert sum(abs(f.values["x(0)"] - 100) < 1.96 * f.standard_errors["x(0)"] for f in fits) >= 16


def test_a_long_record_of_an_alias_is_not_certified():
    t = np.arange(150.0)
    q = np.cos(7.2 * t) + 0.02 * np.random.default_rng(0).normal(size=t.size)
    fit = jid.estimate(jid.Mechanism("dt(q, 2) = -k*q"), jid.Samples({"t": t}, {"q": q}))
    assert fit.status == "not_identifiable" and holds(fit, {"k": 7.2**2})


def test_rates_that_are_decades_apart_can_change_places_too():
    t, truth = np.array([0, 0.25, 0.5, 1, 2, 4, 8, 12, 24, 48, 96, 200]), {"ka": 3, "ke": 0.02}
    c = 30 / 2.98 * (np.exp(-0.02 * t) - np.exp(-3 * t))
    data = jid.Samples({"t": t}, {"c": c + 0.05 * np.random.default_rng(0).normal(size=t.size)})
    fit = jid.estimate(DOSE, data, known=KNOWN, guess=truth | {"V": 30})
    assert holds(fit, truth) and holds(fit, {"ka": 0.02, "ke": 3})


@pytest.mark.parametrize("seed", range(3))
def test_ten_samples_over_decades_show_proportional_noise(seed):
    t = np.arange(10.0)
    x = 100 * np.exp(-0.6 * t + 0.1 * np.random.default_rng(seed).normal(size=t.size))
    fit = jid.estimate(jid.Mechanism("dt(x) = -k*x"), jid.Samples({"t": t}, {"x": x}))
    assert fit.values["k"] == pytest.approx(-np.polyfit(t, np.log(x), 1)[0], rel=1e-3)


def test_rounding_in_a_long_record_lends_no_rank_to_an_unseen_state():
    t, model = np.linspace(0, 8, 600), jid.Mechanism(["dt(x) = -k*x", "dt(y) = a*x - b*y"], ["x"])
    x = 3 * np.exp(-0.6 * t) + 0.01 * np.random.default_rng(0).normal(size=t.size)
    assert jid.estimate(model, jid.Samples({"t": t}, {"x": x})).rank == 2


def test_a_first_case_that_is_far_below_the_noise_has_the_error_of_least_squares():
    t, random = np.linspace(0, 60, 300), np.random.default_rng(0)

    def logistic(point):
        rate, capacity, first = point
        return capacity / (1 + (capacity / first - 1) * np.exp(-rate * t))

    x = logistic([0.5, 1e6, 0.1]) + 2e3 * random.normal(size=t.size)
    fit = jid.estimate(jid.Mechanism("dt(x) = r*x*(1 - x/K)"), jid.Samples({"t": t}, {"x": x}))
    _, covariance = by_scipy(lambda point: logistic(point) - x, [0.5, 1e6, 0.1])
    np.testing.assert_allclose(list(fit.standard_errors.values()), np.diag(covariance) ** 0.5, 0.05)
