"""Doses, events, steady states, groups and many runs, against closed forms and SciPy."""

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.optimize import least_squares
from scipy.stats import t as student

import jid

DRUG = jid.Mechanism("dt(A) = -k*A", observe={"DV": "A/V"})
DECAY = jid.Mechanism("dt(x) = -k*x")
TURNOVER = jid.Mechanism("dt(x) = s*(1 + e*u) - k*x", inputs=["u"])
DOSED = {"known": {"A(0)": 0}, "doses": {"A": "AMT"}}
WHEN, READ = 12.0 * np.arange(5), np.array([1, 4, 12, 13, 26, 36, 50, 54, 60, 72.0])


def noise(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


def level(k, V, t=READ):
    return (100 * np.exp(-k * (t[:, None] - WHEN)) * (t[:, None] > WHEN)).sum(axis=1) / V


def event_table(readings):
    doses = pd.DataFrame({"TIME": WHEN, "AMT": 100.0, "DV": np.nan})
    both = pd.concat([pd.DataFrame({"TIME": READ, "AMT": 0.0, "DV": readings}), doses])
    return both.sort_values("TIME", kind="stable")


def assert_as_scipy(fits, course, records, truth):
    """Errors are compared by their median, since a short record may look disturbed by chance."""
    ratios = []
    for fit, record in zip(fits, records, strict=True):
        best = least_squares(
            lambda p, y=record: np.ravel(course(*p) - y),
            [*truth.values()],
            x_scale="jac",
            ftol=1e-14,
        )
        spare = len(best.fun) - len(truth)
        errors = np.sqrt(2 * best.cost / spare * np.diag(np.linalg.inv(best.jac.T @ best.jac)))
        errors *= student.ppf(0.975, spare) / 1.96
        assert np.abs(([fit.values[name] for name in truth] - best.x) / errors).max() < 0.05
        ratios.append([fit.standard_errors[name] for name in truth] / errors)
    np.testing.assert_allclose(np.median(ratios, axis=0), 1, rtol=0.1)


def assert_calibrated(fits, truth):
    misses = np.array([[fit.values[name] - truth[name] for name in truth] for fit in fits])
    bounds = [[fit.error_bounds[name] for name in truth] for fit in fits]
    errors = [[fit.standard_errors[name] for name in truth] for fit in fits]
    assert np.all(abs(misses) <= bounds) and np.mean([fit.certified for fit in fits]) > 0.8
    assert 0.5 < np.sqrt(np.mean((misses / errors) ** 2)) < 1.4


def test_doses_are_calibrated_and_so_is_their_band():
    records = level(0.1, 20) + 0.1 * noise((10, 10))
    fits = [jid.estimate(DRUG, event_table(y), **DOSED, noise="constant") for y in records]
    assert_as_scipy(fits, level, records, {"k": 0.1, "V": 20})
    assert_calibrated(fits, {"k": 0.1, "V": 20})
    t = np.array([6.0, 48, 90])
    low, high = np.swapaxes([fit.band(t, 0.8)["DV"] for fit in fits], 0, 1)
    assert 0.6 < np.mean((low < level(0.1, 20, t)) & (level(0.1, 20, t) < high)) < 0.97


def test_a_dosed_fit_is_simulated_scored_drawn_and_saved():
    table = event_table(level(0.1, 20))
    fit = jid.estimate(DRUG, table, **DOSED)
    np.testing.assert_allclose(fit.simulate(READ)["DV"], level(0.1, 20), rtol=1e-5)
    assert fit.score(table)["DV"] < 1e-4
    assert len(jid.plot_fit(fit, table, figure=Figure()).axes[0].collections) == 1
    saved = jid.Estimate.from_dict(fit.to_dict())
    assert str(saved) == str(fit) and saved.aic == fit.aic
    once = saved.simulate([0, 10], doses={"A": ([0], [40])})["DV"]
    np.testing.assert_allclose(once, [0, 2 / np.e], rtol=1e-5)
    with pytest.raises(ValueError, match="give the doses of A"):
        saved.simulate(READ)


def test_the_usual_columns_of_an_event_table_are_followed_or_refused():
    table = pd.DataFrame({"TIME": [0, *READ], "DV": [0, *level(0.1, 20)], "AMT": 0.0})
    table.loc[0, ["AMT", "ADDL", "II"]] = 100, 4, 12
    assert jid.estimate(DRUG, table, **DOSED).values == pytest.approx({"k": 0.1, "V": 20}, 1e-5)
    with pytest.raises(ValueError, match="column RATE"):
        jid.estimate(DRUG, table.assign(RATE=table["AMT"] / 2), **DOSED)


@pytest.mark.parametrize(
    ("column", "at_doses", "at_readings", "message"),
    [
        ("DUR", 2, 0, "column DUR"),
        ("tinf", 2, 0, "column TINF"),
        ("EVID", 0, 0, "whose EVID is 0"),
        ("EVID", 1, [0] * 9 + [3], "EVID above 2"),
        ("CENS", 0, [0] * 9 + [1], "column CENS"),
        ("BLQ", 0, [0] * 9 + [1], "column BLQ"),
        ("DVID", 0, [1, 2] * 5, "several values of DVID"),
        ("CMT", 1, [2, 3] * 5, "several values of CMT"),
    ],
)
def test_what_an_event_table_says_is_never_ignored(column, at_doses, at_readings, message):
    table = event_table(level(0.1, 20)).assign(**{column: at_doses})
    table.loc[table["AMT"] == 0, column] = at_readings
    with pytest.raises(ValueError, match=message):
        jid.estimate(DRUG, table, **DOSED)


def test_marks_of_readings_count_without_doses_too():
    t = np.arange(8.0)
    table = pd.DataFrame({"t": t, "x": np.exp(-0.3 * t).clip(0.2), "CENS": 1 * (t > 5), "DVID": 2})
    with pytest.raises(ValueError, match="column CENS"):
        jid.estimate(DECAY, table)
    assert jid.estimate(DECAY, table.assign(MDV=table["CENS"])).values["k"] == pytest.approx(0.3)


def test_rounding_puts_no_dose_before_a_trough():
    times = np.round(6.01 + np.r_[0, READ], 2)
    assert 6.01 + 12 < 18.01
    table = pd.DataFrame({"TIME": times, "DV": [np.nan, *level(0.1, 20)], "AMT": 0.0})
    table.loc[0, ["AMT", "ADDL", "II"]] = 100, 4, 12
    fit = jid.estimate(DRUG, table, **DOSED)
    assert fit.values == pytest.approx({"k": 0.1, "V": 20}, 1e-5)
    found = fit.simulate(times, doses={"A": (6.01 + WHEN, 100)})["DV"]
    np.testing.assert_allclose(found[1:], level(0.1, 20), rtol=1e-5)


@pytest.mark.parametrize("trigger", ["t == 2.5", "x == 1 or t > 9", "not 2*t != lag"])
def test_a_trigger_that_holds_for_an_instant_is_refused(trigger):
    model = jid.Mechanism(["dt(x) = -x", f"when {trigger}: x = x + 5"])
    with pytest.raises(ValueError, match="in place of =="):
        model.simulate(dict.fromkeys(model.unknowns, 3.0), [0, 4])


def test_an_equality_that_lasts_is_a_trigger():
    events = ["when floor(t) == 2: n = 1", "when n == 1 and t != 7: x = x + 5"]
    run = jid.Mechanism(["dt(x) = -x", "dt(n) = 0", *events]).simulate(
        {"x(0)": 0, "n(0)": 0}, [0, 4]
    )
    assert run["x"][-1] == pytest.approx(5 * np.exp(-2))


@pytest.mark.parametrize(
    "rate",
    [
        "k*x + 1e-5*k*x",
        "k*x*(1 + 1e-11*x)",
        "k*max(x, 1e-12)",
        "k*min(x, 1e12)",
        pytest.param(" + ".join(f"k*x*{n / 45150}" for n in range(1, 301)), id="300 fluxes"),
    ],
)
def test_small_terms_do_not_mislead_the_search(rate):
    t = np.arange(10.0)
    data = jid.Samples({"t": t}, {"x": (x := 10 * np.exp(-0.3 * t) + 0.05 * noise(10, 2))})
    fit = jid.estimate(jid.Mechanism(f"dt(x) = -({rate})"), data)
    assert_as_scipy([fit], lambda k, first: first * np.exp(-k * t), [x], {"k": 0.3, "x(0)": 10})


@pytest.mark.parametrize("trigger", ["t > lag", "x < 2*exp(-k*lag)"])
def test_an_event_at_an_unknown_moment(trigger):
    t = np.linspace(0, 4, 17)
    model = jid.Mechanism(
        ["dt(x) = -k*x", "dt(y) = -y", f"when {trigger}: y = y + D"], {"z": "x + y"}
    )
    z = 2 * np.exp(-0.5 * t) + np.exp(2.1 - t) * (t > 2.1) + 0.005 * noise(17)
    known = {"x(0)": 2, "y(0)": 0, "D": 1}
    fit = jid.estimate(model, jid.Samples({"t": t}, {"z": z}), known=known, guess={"lag": 2.2})

    def course(k, lag):
        return 2 * np.exp(-k * t) + np.exp(lag - t) * (t > lag)

    assert_as_scipy([fit], course, [z], {"k": 0.5, "lag": 2.1})


def test_events_repeat_and_piecewise_takes_its_side_of_an_equality():
    saw = jid.Mechanism(
        ["dt(x) = piecewise(1, t < 3 or t >= 5, 0)", "when x >= 1: x = x - 1"],
        {"x": "x", "late": "piecewise(1, t > 4, 2, t >= 4, 3)"},
    )
    run = saw.simulate({"x(0)": 0.25}, [0, 0.5, 1, 2.9, 4, 6.5])
    np.testing.assert_allclose(run["x"], [0.25, 0.75, 0.25, 0.15, 0.25, 0.75], atol=1e-7)
    assert run["late"].tolist() == [3, 3, 3, 3, 2, 1]


def response(s, e, k, t, u=1.0):
    return s / k * (1 - e * u * np.expm1(-k * t))


@pytest.mark.parametrize("how", [{"known": {"x(0)": "s/k"}}, {"steady": {"u": 0}}])
def test_a_steady_start_is_calibrated(how):
    t, truth = np.linspace(0, 10, 21), {"s": 1, "e": 2, "k": 0.5}
    records = response(1, 2, 0.5, t) + 0.03 * noise((7, 21))
    fits = [
        jid.estimate(TURNOVER, jid.Samples({"t": t}, {"x": x, "u": 1.0}), **how) for x in records
    ]
    assert_as_scipy(fits, lambda *p: response(*p, t), records, truth)
    assert_calibrated(fits, truth)
    assert fits[0].of_run()["x(0)"] == pytest.approx(fits[0].derive("s/k")[0])
    doubled = fits[0].simulate(t, {"u": 1.0}, values={"s": 2 * fits[0].values["s"]})["x"]
    np.testing.assert_allclose(doubled, response(2, 2, 0.5, t), rtol=0.03)


@pytest.mark.parametrize("how", [{"known": {"x(0)": 2}}, {"steady": {"u": 0}}])
def test_a_late_first_row_needs_a_start_time_which_the_fit_keeps(how):
    t = np.arange(1.0, 11)
    runs = [pd.DataFrame({"t": t, "u": u, "x": response(1, 2, 0.5, t, u)}) for u in (1.0, 3.0)]
    for start_time in (None, [0, None]):
        with pytest.raises(ValueError, match="give start_time=0"):
            jid.estimate(TURNOVER, runs, start_time=start_time, **how)
    fit = jid.estimate(TURNOVER, runs, start_time=0, **how)
    assert fit.values == pytest.approx({"s": 1, "e": 2, "k": 0.5}, rel=1e-4)
    for each in (fit, jid.Estimate.from_dict(fit.to_dict())):
        masked = np.ma.masked_equal(1.0 + (t == 4), 2.0)
        for u in (1.0, np.ones(10), (t, np.ones(10)), masked):
            np.testing.assert_allclose(each.simulate(t, {"u": u})["x"], runs[0]["x"], rtol=1e-4)
        assert each.score(runs[1], how.get("known"))["x"] < 1e-3
        with pytest.raises(ValueError, match="from the run's start at 0"):
            each.simulate([-1, 1], {"u": 1.0})


def test_only_a_start_time_that_was_given_is_kept():
    t = np.arange(1.0, 11)
    table = pd.DataFrame({"t": t, "x": 10 * np.exp(-0.3 * t)})
    fit = jid.estimate(DECAY, table, start_time=0)
    for times in (t, t - 1):
        found = jax.jit(lambda times: fit.simulate(times)["x"])(times)
        np.testing.assert_allclose(found, 10 * np.exp(-0.3 * times), rtol=1e-5)
    assert fit.score(table.assign(t=t - 5))["x"] < 1e-4
    assert jid.estimate(DECAY, table).simulate([5, 6])["x"][0] == pytest.approx(table["x"][0])


def test_readings_at_steady_states():
    u = np.array([1.0, 1, 1, 1, 0, 2, 4])
    t = np.array([0, 1, 3, np.inf, np.inf, np.inf, np.inf])
    table = pd.DataFrame({"time": t, "u": u, "x": response(1, 2, 0.5, t, u)})
    fit = jid.estimate(TURNOVER, table, steady={"u": 0})
    assert fit.values == pytest.approx({"s": 1, "e": 2, "k": 0.5}, rel=1e-4)


def test_a_conserved_total_must_be_given():
    model = jid.Mechanism(["dt(a) = b - k*u*a", "dt(b) = k*u*a - b"], ["b"], ["u"])
    t = np.linspace(0, 3, 12)
    data = jid.Samples({"t": t}, {"b": 4 - np.exp(-3 * t) + 1e-3 * noise(12), "u": 2.0})
    with pytest.raises(ValueError, match=r"depends on a\(0\), b\(0\)"):
        jid.estimate(model, data, steady={"u": 1})
    fit = jid.estimate(model, data, steady={"u": 1}, known={"a(0)": "total", "b(0)": 0})
    assert fit.values == pytest.approx({"k": 1, "total": 6}, rel=0.02)


def test_totals_over_windows_that_overlap():
    def totals(k, first):
        return first * (np.exp(-k * np.maximum(t - 2.5, 0)) - np.exp(-k * t))

    t, model = np.arange(1.0, 13), jid.Mechanism("dt(x) = -k*x", {"y": "x(t - 2.5) - x"})
    records = totals(0.3, 5) + 0.01 * noise((5, 12))
    runs = [jid.Samples({"t": t}, {"y": y}) for y in records]
    with pytest.raises(ValueError, match="looks back to t = -1"):
        jid.estimate(model, runs[0])
    fits = [jid.estimate(model, run, start_time=0) for run in runs]
    assert_as_scipy(fits, totals, records, {"k": 0.3, "x(0)": 5})
    assert jid.identifiability(model).rank == 2


def test_groups_columns_and_runs_of_one_row():
    rows = [(n, n % 2, 1 + n, 0.5 + n / 4) for n in range(8)]
    table = pd.DataFrame(rows, columns=["ID", "sex", "dose", "time"])
    table["x"] = table["dose"] * np.exp(-np.where(table["sex"], 0.3, 0.6) * table["time"])
    options = {"start_time": 0, "noise": 1e-3, "run": "ID"}
    fit = jid.estimate(DECAY, table, known={"x(0)": "dose"}, per_run={"k": "sex"}, **options)
    assert fit.values == pytest.approx({"k[0]": 0.6, "k[1]": 0.3}, rel=1e-4)
    assert fit.of_run(3) == pytest.approx({"k": 0.3, "x(0)": 4}, rel=1e-4)
    fit = jid.estimate(DECAY, table, known={"x(0)": "dose", "k": ["a", "a*r"] * 4}, **options)
    assert fit.values == pytest.approx({"a": 0.6, "r": 0.5}, rel=1e-4)


def test_many_runs_have_the_errors_of_one_dense_fit():
    t, firsts = np.linspace(0, 8, 9), 5 + np.arange(70) / 20
    records = firsts[:, None] * np.exp(-0.3 * t) + 0.05 * noise((70, 9))
    fit = jid.estimate(DECAY, [jid.Samples({"t": t}, {"x": x}) for x in records])
    truth = {"k": 0.3} | {f"x(0)[{run}]": first for run, first in enumerate(firsts)}
    assert_as_scipy([fit], lambda k, *x: np.outer(x, np.exp(-k * t)), [records], truth)
    assert fit.certified and abs(fit.values["k"] - 0.3) < fit.error_bounds["k"] < 0.03
    assert "64 more of the runs' own" in str(fit)


def test_a_second_condition_separates_what_one_cannot():
    model = jid.Mechanism("dt(x) = -(a + b*T)*x")
    assert jid.identifiability(model, known={"T": 1}).combinations == ("a + b",)
    assert jid.identifiability(model, known={"T": [1, 2]}).rank == 4


def test_a_thousand_names_fit():
    flows = [f"v{k} = k{k}*x" for k in range(600)]
    model = jid.Mechanism([*flows, "dt(x) = " + " - ".join(["0", *(f"v{k}" for k in range(600))])])
    assert len(model.parameters) == 600 and model.states == ("x",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"doses": {"B": "AMT"}}, "the states are A"),
        ({"doses": {"A": "amount"}}, "no column of doses"),
        ({"steady": {"k": 0}}, "not among the model's inputs"),
        ({"known": {"k": "2*k"}}, "defined by itself"),
        ({"known": {"k": "A"}}, "cannot depend on a state"),
        ({"known": {"V": "AMT"}}, "one value for each run"),
        ({"known": {"k": "2*q"}, "limits": {"k": (0, 1)}}, "is an expression"),
        ({"effort": 0}, "effort must be positive"),
    ],
)
def test_bad_conditions_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jid.estimate(DRUG, event_table(level(0.1, 20)), **options)


def test_a_flag_of_censoring_in_words_is_refused():
    t = np.arange(10.0)
    table = pd.DataFrame({"t": t, "x": np.exp(-t).clip(0.01), "BLQ": np.where(t > 4, "Y", "N")})
    with pytest.raises(ValueError, match="BLQ holds text"):
        jid.estimate(jid.Mechanism("dt(x) = -k*x"), table)
