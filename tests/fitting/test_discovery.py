"""`identify` with no formula finds laws that SciPy simulated, and says when it finds none."""

import numpy as np
import plants
import pytest
from scipy.integrate import odeint
from scipy.interpolate import CubicSpline
from scipy.signal import lfilter, lsim

import jid
from jid.fitting.discovery.candidate import Candidate, Factor, Term
from jid.fitting.discovery.excerpt import Excerpt
from jid.fitting.discovery.free_run import FreeRun
from jid.fitting.discovery.roles import tied_inputs
from jid.fitting.discovery.simulator import simulated
from jid.models.ranking import Contender, Ranking
from jid.shooting.track import Recording

T = np.linspace(0, 40, 600)
FORCE = CubicSpline(np.linspace(0, 40, 50), np.random.default_rng(1).normal(size=50))
LEVELS = np.repeat(np.random.default_rng(2).uniform(-1, 1, 12), 50)


def record(t, noise, exact=None, **outputs):
    random = np.random.default_rng(0)
    noisy = {name: y + noise * y.std() * random.normal(size=len(y)) for name, y in outputs.items()}
    return jid.Samples({"t": t}, noisy | (exact or {}))


def spring(state, t):
    return [state[1], 2 * FORCE(t) - 0.4 * state[1] - 2 * state[0] - state[0] ** 3]


def assert_law(fit, target, law):
    """The terms are these, and the coefficients lie within four standard errors and 1 %."""
    equation = fit[target]
    assert set(equation.terms) == set(law)
    truth = np.array([law[term] for term in equation.terms])
    errors = abs(equation.coefficients - truth)
    assert (errors < 4 * equation.standard_errors + 0.01 * abs(truth)).all()
    assert (errors < np.minimum(0.1 * abs(truth), equation.error_bounds)).all()


def test_the_order_the_terms_and_an_input_that_was_not_named(tmp_path):
    data = record(
        T, 0.02, {"u": FORCE(T), "n": np.arange(600.0)}, x=odeint(spring, [1, 0], T)[:, 0]
    )
    fit = jid.identify(data)
    assert_law(fit, "dt(x, 2)", {"u": 2, "dt(x)": -0.4, "x": -2, "x^3": -1})
    assert fit.status == "selected" and "u behaves like an input" in fit.advice[0]
    assert fit.ranking.contenders[0].error == pytest.approx(0.02, rel=0.2)
    assert f'-e "{fit.equations[0].formula}" --input u' in str(fit)
    fit.save(tmp_path / "model.json")
    assert jid.load(tmp_path / "model.json").ranking == fit.ranking


def test_a_delay_and_an_offset_in_spite_of_holes_and_wild_readings():
    t, fade = 1e9 + np.arange(600.0), np.exp(-0.05)
    late = np.r_[np.full(9, LEVELS[0]), LEVELS[:-9]]
    y = 300 + 2 * LEVELS[0] + 2 * lfilter([0, 1 - fade], [1, -fade], late - LEVELS[0])
    clean = record(t, 0.01, {"u": LEVELS}, y=y)
    y, u = np.array(clean.variables["y"]), LEVELS.copy()
    y[[100, 400]], y[200:220], u[0] = -999.0, np.nan, np.nan
    fit = jid.identify(jid.Samples({"t": t}, {"y": y, "u": u}), inputs=["u"])
    assert_law(fit, "dt(y)", {"1": 15, "y": -0.05, "u(t - 9)": 0.1})
    assert len(fit.outliers) == 2 and fit.score(clean)["y"] < 0.015


@pytest.mark.parametrize("u", [LEVELS, 1.0 * (np.arange(600) >= 4)], ids=["levels", "one step"])
def test_a_long_delay_whatever_the_input_was_before_the_record(u):
    fade = np.exp(-1 / 15)
    y = lfilter([0, 1 - fade], [1, -fade], np.r_[np.zeros(40), u[:-40]])
    fit = jid.identify(record(np.arange(600.0), 0.01, {"u": u}, y=y), inputs=["u"])
    assert_law(fit, "dt(y)", {"y": -1 / 15, "u(t - 40)": 1 / 15})


def test_a_pendulum_that_is_held_before_its_release():
    swing = odeint(lambda y, _: [y[1], -0.15 * y[1] - 4 * np.sin(y[0])], [2.2, 0], T[:500])[:, 0]
    x = np.array(record(T[:500], 0.01, x=swing).variables["x"])
    fit = jid.identify(jid.Samples({"t": T}, {"x": np.r_[np.full(100, x[0]), x]}))
    assert_law(fit, "dt(x, 2)", {"sin(x)": -4, "dt(x)": -0.15})


def test_a_slow_sensor_whose_readings_the_logger_repeats():
    x = np.array(record(T, 0.003, x=odeint(spring, [1, 0], T)[:, 0]).variables["x"])
    data = jid.Samples({"t": T}, {"x": x[::3].repeat(3), "u": FORCE(T)})
    assert_law(
        jid.identify(data, inputs=["u"]), "dt(x, 2)", {"u": 2, "dt(x)": -0.4, "x": -2, "x^3": -1}
    )


def test_dry_friction():
    def block(state, t):
        return [state[1], 3 * FORCE(t) - state[1] - 2 * state[0] - 0.4 * np.tanh(1e3 * state[1])]

    data = record(T, 0.005, {"u": FORCE(T)}, x=odeint(block, [0, 0], T, mxstep=5_000)[:, 0])
    law = {"u": 3, "dt(x)": -1, "x": -2, "sign(dt(x))": -0.4}
    assert_law(jid.identify(data, inputs=["u"]), "dt(x, 2)", law)


def test_feedthrough():
    y = lsim(([0.5, 1.5], [1, 1]), FORCE(T), T)[1]
    fit = jid.identify(record(T, 0.01, {"u": FORCE(T)}, y=y), inputs=["u"])
    assert_law(fit, "dt(y)", {"y": -1, "u": 1.5, "dt(u)": 0.5})


def test_the_error_of_feedthrough_counts_when_the_input_switches():
    y = lsim(([0.5, 1.5], [1, 1]), LEVELS, T, interp=False)[1]
    (equation,) = jid.identify(record(T, 0.002, {"u": LEVELS}, y=y), inputs=["u"]).equations
    truth = [{"y": -1, "u": 1.5, "dt(u)": 0.5}[term] for term in equation.terms]
    assert (abs(equation.coefficients - truth) < 3 * equation.standard_errors).all()
    assert equation.standard_errors[-1] == pytest.approx(T[1] / 2, rel=0.1)


def stepped_modes(seed, feedthrough, modes):
    """Each mode has a gain and a time constant."""
    u = np.repeat(np.random.default_rng(seed).uniform(-1, 1, 16), 60)
    fades = [(gain, np.exp(-1 / lag)) for gain, lag in modes]
    y = feedthrough * u + sum(gain * lfilter([0, 1 - fade], [1, -fade], u) for gain, fade in fades)
    return record(np.arange(960.0), 0.005, {"u": u}, y=y)


def test_two_lags_and_feedthrough_under_exact_steps_give_an_ode():
    fit = jid.identify(stepped_modes(0, 0.5, [(1, 8), (2, 120)]), inputs=["u"])
    assert fit.equations[0].target == "dt(y, 2)"
    np.testing.assert_allclose(np.sort(-1 / fit.linearise().poles), [8, 120], rtol=0.05)


@pytest.mark.parametrize(
    ("plant", "worst"), [(plants.thick_wall, 0.03), (plants.drifting_load, 0.2)]
)
def test_no_fitted_start_hides_a_mode_that_grows_or_follows_a_drift(plant, worst):
    tables = (plant(np.random.default_rng([402, run])) for run in (0, 1))
    fitted, other = (jid.Samples({"t": x.t}, {"y": x.y, "u": x.u}) for x in tables)
    assert jid.identify(fitted, inputs=["u"]).score(other)["y"] < worst


def test_a_speed_that_is_braked_beyond_a_limit():
    def braked(state, t):
        return [state[1], 2 * FORCE(t) - 2 * state[0] - 0.4 * state[1] - 3 * max(state[1] - 0.5, 0)]

    fit = jid.identify(
        record(T, 0.01, {"u": FORCE(T)}, x=odeint(braked, [0, 0], T)[:, 0]), inputs=["u"]
    )
    assert_law(fit, "dt(x, 2)", {"u": 2, "x": -2, "dt(x)": -3.4, "min(dt(x), 0.5)": 3})


def test_a_law_with_no_memory(tmp_path):
    data = record(T, 0.01, {"u": FORCE(T)}, y=2 * FORCE(T) + 1)
    fit = jid.identify(data, inputs=["u"])
    assert_law(fit, "y", {"1": 1, "u": 2})
    assert fit.score(data)["y"] == pytest.approx(0.01, rel=0.1)
    fit.save(tmp_path / "law.json")
    assert jid.load(tmp_path / "law.json").score(data) == fit.score(data)


def test_a_pure_delay_is_a_static_law_and_not_its_derivative():
    data = record(np.arange(600.0), 0.02, {"u": LEVELS}, y=2 * np.roll(LEVELS, 3))
    assert_law(jid.identify(data, inputs=["u"]), "y", {"u(t - 3)": 2.0})


def test_a_rare_reading_counts_once_and_a_delay_may_fill_a_sixth_of_the_record():
    t, kept = np.arange(600.0), np.exp(-1 / 20)
    y = lfilter(np.r_[np.zeros(101), 2 * (1 - kept)], [1, -kept], LEVELS)
    data = record(t, 0.0, {"u": LEVELS}, y=y + 0.01 * np.random.default_rng(0).normal(size=600))
    rare = np.where(t % 8 == 0, data.variables["y"], np.nan)
    fit = jid.identify(jid.Samples({"t": t}, {"y": rare, "u": LEVELS}), inputs=["u"])
    assert_law(fit, "dt(y)", {"y": -0.05, "u(t - 100)": 0.1})


def test_inputs_that_move_together_are_named():
    series = {"u": LEVELS, "v": 1 + LEVELS / 2, "w": FORCE(T), "fixed": np.ones(600)}
    assert tied_inputs([Recording(T, series, [])], list(series)) == ["u", "v"]
    y = lfilter([0, 0.1], [1, -0.9], LEVELS)
    fit = jid.identify(record(T, 0.01, {"u": LEVELS, "v": series["v"]}, y=y), inputs=["u", "v"])
    assert "The inputs u, v move together" in " ".join(fit.advice)


def test_a_root_and_a_saturation_hold_beyond_the_record():
    def tank(gain):
        def rate(level, t):
            return np.minimum(2 + gain * FORCE(t), 2.6) - np.sqrt(level)

        return record(T, 0.005, {"u": 2 + gain * FORCE(T)}, h=odeint(rate, 1.0, T)[:, 0])

    fit = jid.identify(tank(0.8), inputs=["u"])
    assert_law(fit, "dt(h)", {"min(u, 2.6)": 1, "sqrt(max(h, 0))": -1})
    assert fit.score(tank(-1.1))["h"] < 0.01


@pytest.mark.parametrize(("early", "timing"), [(0.5, 0), (1.0, -1)])
def test_a_harvest_that_switches_between_samples_and_could_run_away_if_stronger(early, timing):
    harvest = 0.4 * (LEVELS / LEVELS.max()).clip(min=0) ** 2

    def growth(x, t):
        return x - x**2 - harvest[min(int(t / T[1] + early), len(T) - 1)]

    data = record(T, 0.003, {"u": harvest}, x=odeint(growth, 1, T, hmax=T[1])[:, 0])
    fit = jid.identify(data, inputs=["u"])
    assert_law(fit, "dt(x)", {"x": 1, "x^2": -1, "u": -1})
    assert fit.timing == timing and fit.score(data)["x"] < 0.004


def test_no_terms_make_up_for_a_delay_of_half_a_step():
    def pendulum(state, t):
        return [state[1], FORCE(t - T[1] / 2) / 2 - 0.3 * state[1] - 2 * np.sin(state[0])]

    angle = odeint(pendulum, [1.5, 0], T)[:, 0]
    fit = jid.identify(record(T, 0.003, {"u": FORCE(T)}, x=angle), inputs=["u"])
    assert_law(fit, "dt(x, 2)", {"u(t - 0.033)": 0.5, "dt(x)": -0.3, "sin(x)": -2})


def test_a_noisy_first_sample_does_not_bias_a_slow_law_in_discrete_time():
    t, y = np.arange(600.0), lfilter([0, 0.1], [1, -0.995], LEVELS)
    y[7] += 0.1 * y.std()
    excerpt = Excerpt([Recording(t, {"y": y, "u": LEVELS}, [np.arange(600)])], "y", "u", 600, True)
    terms = Term(0, (Factor(0, 0),)), Term(0, (Factor(1, 1),))
    candidate, cuts = Candidate(True, (1,), (0.0,), terms), excerpt.cuts(np.inf)
    assert excerpt.times[0] == 7
    run = FreeRun.of(excerpt, candidate, np.array([0.99, 0.2]), cuts).descended(12)
    np.testing.assert_allclose(run.values, [0.995, 0.1], atol=1e-4)


@pytest.mark.parametrize("steps", [4, 37])
def test_the_advice_on_a_misfit_names_a_delay(steps):
    y = lsim(([1.5], [1, 1]), FORCE((T - steps * T[1]).clip(min=0)), T)[1]
    fit = jid.identify(record(T, 0.003, {"u": FORCE(T)}, y=y), "dt(y) ~ y + u")
    assert fit.status == "misfit" and f"u(t - {steps * T[1]:.4g})" in fit.advice[0]


def test_a_chaotic_map_is_judged_over_a_horizon():
    x = [0.1, 0.1]
    for _ in range(300):
        x.append(1 - 1.4 * x[-1] ** 2 + 0.3 * x[-2])
    fit = jid.identify(record(np.arange(302.0), 0.002, x=np.array(x)))
    assert_law(fit, "x(t + 1)", {"1": 1, "x^2": -1.4, "x(t - 1)": 0.3})
    assert fit.ranking.horizon < 30


def test_a_chaotic_flow_is_judged_over_a_horizon():
    def lorenz(state, _):
        x, y, z = state
        return [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]

    x, y, z = odeint(lorenz, [-8, 7, 27], T / 3).T
    fit = jid.identify(record(T / 3, 0.01, x=x, y=y, z=z))
    assert_law(fit, "dt(x)", {"x": -10, "y": 10})
    assert_law(fit, "dt(y)", {"x": 28, "y": -1, "x*z": -1})
    assert_law(fit, "dt(z)", {"z": -8 / 3, "x*y": 1})
    assert fit.ranking.horizon < 5 and not fit.ranking.diverges


def test_a_growth_that_its_own_record_cannot_start_is_said_to_diverge():
    t = np.linspace(0, 14, 120)
    with pytest.warns(RuntimeWarning, match="diverges"):
        fit = jid.identify(data := record(t, 0.01, x=np.exp(t)))
    assert fit.score(data)["x"] > 3 and "diverges" in str(fit).splitlines()[0]


def test_exact_cubics_are_certified_without_a_search():
    def van_der_pol(state, _):
        return [state[1], (1 - state[0] ** 2) * state[1] - state[0]]

    x, v = odeint(van_der_pol, [0.1, 0], T / 2, rtol=1e-12, atol=1e-13).T
    fit = jid.identify(record(T / 2, 0.0, x=x, v=v))
    found = dict(zip(fit["dt(v)"].terms, fit["dt(v)"].coefficients.round(4), strict=True))
    assert fit.certified and fit.ranking is None
    assert {term: value for term, value in found.items() if value} == {"x": -1, "v": 1, "x^2*v": -1}


def test_noise_alone_gives_no_model():
    y, u = np.random.default_rng(0).normal(size=(2, 100))
    with pytest.warns(RuntimeWarning, match="better than its mean"):
        fit = jid.identify(jid.Samples({"t": T[:100]}, {"y": y, "u": u}), inputs=["u"])
    assert fit.status == "misfit" and str(fit).startswith("No formula")


def test_a_saved_model_that_diverges_says_so_first():
    weak = jid.identify(record(T, 0.0, x=np.exp(-T / 9)), "dt(x) ~ x")
    ranking = Ranking((Contender(("dt(x) ~ x",), 0.1),), 1, 2.0, (), diverges=True)
    again = jid.Fit.from_dict(jid.Fit(weak.equations, ranking=ranking).to_dict())
    assert str(again).startswith("This model diverges")


@pytest.mark.parametrize("vector_code", ["1", "0"])
def test_the_shared_program_runs_a_candidate_as_scipy_does(vector_code, monkeypatch):
    monkeypatch.setenv("JID_VECTOR_CODE", vector_code)
    t = T[: 500 + int(vector_code)]
    x = odeint(spring, [1, 0], t, rtol=1e-10, atol=1e-10)[:, 0]
    excerpt = Excerpt([Recording(t, {"x": x, "u": FORCE(t)}, [np.arange(len(t))])], "x", "u", 3_000)
    position, speed, force = Factor(0, 0), Factor(1, 0), Factor(0, 1)
    terms = [Term(0, factors) for factors in [(force,), (speed,), (position,), (position,) * 3]]
    candidate, values = Candidate(False, (2,), (0.0,), tuple(terms)), np.array([[2, -0.4, -2, -1]])
    run = simulated(excerpt, candidate, excerpt.cuts(np.inf), values, np.eye(1, 4)[None], 2)
    np.testing.assert_allclose(run[0, :, 0], x, atol=1e-3)
