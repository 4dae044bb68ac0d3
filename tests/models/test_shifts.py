"""Delays and laws in discrete time: fitted, traced, simulated, scored and saved."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import sympy
from helpers import bounds, coefficients, samples
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter
from scipy.special import lambertw

import jid

T = 0.1 * np.arange(600)
LEVELS = np.random.default_rng(0).normal(size=20)
HENON = ["x(t + 1) ~ 1 + x^2 + y", "y(t + 1) ~ x"]


def assert_right(fit, truth, within):
    errors = np.abs(coefficients(fit)[:, 0] - truth)
    assert fit.certified
    assert (errors <= np.minimum(bounds(fit)[:, 0], within)).all()


def heated(delay):
    """dt(x) = 1.5*q(t - delay) - x, for a held q that was zero at first."""
    ages = (T[:, None] - 3 * np.arange(1, 20) - delay).clip(min=0)
    q = LEVELS - LEVELS[0]
    return samples(T, [-1.5 * np.expm1(-ages) @ np.diff(q), np.repeat(q, 30)], "xq")


def ringing(t):
    """Two modes of dt(x) = -1.4*x(t - 1)."""
    return sum(size * jnp.exp(lambertw(-1.4, k) * t).real for k, size in ((0, 1.0), (1, 0.3)))


def henon(count=300):
    states = [(0.1, 0.1)]
    for _ in range(count - 1):
        x, y = states[-1]
        states.append((1 - 1.4 * x**2 + y, 0.3 * x))
    return np.array(states).T


@settings(max_examples=10)
@given(delay=st.floats(0.01, 5), noise=st.sampled_from([0, 0.02]))
def test_a_held_input_may_be_late_by_any_time(delay, noise):
    x, q = heated(delay).values
    data = samples(T, [x + noise * np.random.default_rng(0).normal(size=len(T)), q], "xq")
    fit = jid.identify(data, f"dt(x) ~ x + q(t - {delay!r})", inputs=["q"])
    assert_right(fit, [-1, 1.5], 0.02)


def test_a_wrong_delay_is_a_misfit():
    fit = jid.identify(heated(0.6), "dt(x) ~ x + q(t - 1.2)", inputs=["q"])
    assert fit.equations[0].status == jid.Status.MISFIT


@pytest.mark.parametrize(("noise", "within"), [(0.0, 1e-5), (0.01, 0.02)])
def test_a_delayed_state_in_uneven_runs_with_gaps(noise, within):
    random = np.random.default_rng(0)
    t = np.cumsum(random.uniform(0.01, 0.03, 900))
    x = np.where((t > 6) & (t < 7), np.nan, ringing(t) + noise * random.normal(size=900))
    runs = [samples(t[:600], [x[:600]]), samples(t[600:] - 50, [x[600:]])]
    assert_right(jid.identify(runs, "dt(x) ~ x + x(t - 1)"), [0, -1.4], within)


@pytest.mark.parametrize(("noise", "within"), [(0.0, 1e-12), (1e-3, 2e-3)])
@pytest.mark.parametrize("lost", ["values", "rows"])
def test_a_chaotic_map_is_never_interpolated(noise, within, lost):
    random = np.random.default_rng(0)
    x, kept = henon()[0] + noise * random.normal(size=300), random.random(300) > 0.1
    t = 1e4 + 0.1 * np.arange(300)
    data = (
        samples(t[kept], [x[kept]]) if lost == "rows" else samples(t, [np.where(kept, x, np.nan)])
    )
    fit = jid.identify(data, "x(t + 0.1) ~ 1 + x^2 + x(t - 0.1)")
    assert_right(fit, [1, -1.4, 0.3], within)


@pytest.mark.parametrize("terms", ["1 + x^2", "1 + x^4 + x(t - 1)"])
def test_a_missing_term_of_a_chaotic_map_is_not_taken_for_noise(terms):
    fit = jid.identify(samples(np.arange(300), henon()), f"x(t + 1) ~ {terms}")
    assert fit.equations[0].status == jid.Status.MISFIT


def test_a_disturbed_map_gets_the_estimate_of_least_squares():
    (u, w), y = np.random.default_rng(0).normal(size=(2, 500)), [0.0]
    for k in range(499):
        y.append(0.5 * y[k] + u[k] + 0.1 * w[k])
    fit = jid.identify(samples(np.arange(500), [y, u], "yu"), "y(t + 1) ~ y + u", inputs=["u"])
    assert_right(fit, [0.5, 1], 0.02)
    plain = np.linalg.lstsq(np.c_[y, u][:-1], y[1:])[0]
    np.testing.assert_allclose(coefficients(fit)[:, 0], plain, atol=1e-3)


def test_traced_shifts_give_the_known_answer():
    t, formula = T[:200], "dt(x) ~ x + x(t - 1)"
    x = ringing(t) + 1e-3 * np.random.default_rng(0).normal(size=200)

    def fitted(x):
        found = jid.recover(jid.assemble(jid.Samples({"t": t}, {"x": x}), formula))
        return found.coefficients, found.certificate.error_bounds

    (known, bound), (traced, traced_bound) = fitted(x), jax.jit(fitted)(x)
    np.testing.assert_allclose(traced, known, atol=1e-9)
    np.testing.assert_allclose(traced_bound, bound, rtol=0.3)


def test_a_plan_for_shifts_serves_a_batch_but_no_record_with_a_hole():
    t, formula = T[:200], "dt(x) ~ x + x(t - 1)"
    xs = np.array(ringing(t)) + 1e-3 * np.random.default_rng(0).normal(size=(3, 200))
    plan, xs[2, 50] = jid.plan(jid.Samples({"t": t}, {"x": xs[0]}), formula), np.nan

    def fitted(x):
        return jid.recover(jid.assemble(jid.Samples({"t": t}, {"x": x}), formula, plan=plan))

    found = jax.jit(jax.vmap(fitted))(xs)
    np.testing.assert_allclose(found.coefficients[1], fitted(xs[1]).coefficients, atol=1e-9)
    assert np.isnan(found.coefficients[2]).all()
    with pytest.raises(ValueError, match="no missing value"):
        fitted(xs[2])


def test_a_model_with_a_late_input(tmp_path):
    data = heated(0.64)
    frame = pd.DataFrame({"time": T, "X": data.values[0], "Q": data.values[1]})
    jid.identify(frame, "dt(x) ~ x + q(t - 0.64)").save(tmp_path / "model.json")
    model = jid.Model.load(tmp_path / "model.json")
    assert (model.states, model.forcings) == (("x",), ("q",))
    run = model.simulate([0.0], T, {"q": data.variables["q"]})
    np.testing.assert_allclose(run["x"], data.variables["x"], atol=5e-3)
    assert model.score(frame)["x"] < 5e-3
    t = sympy.Symbol("t")
    assert model.to_sympy()[0].has(sympy.Function("q")(t - 0.64))
    assert r"q{\left(t - 0.64 \right)}" in model.to_latex()
    with pytest.raises(ValueError, match="shifts in time"):
        model.experiment((0, 1))
    assert jid.refine(model.fit, data).score(frame)["x"] < 5e-3


def test_a_model_with_a_delayed_state():
    data = samples(T / 4, [ringing(T / 4)])
    model = jid.Model(jid.identify(data, "dt(x) ~ x(t - 1)"))
    np.testing.assert_allclose(model.simulate([ringing], T[:99])["x"], ringing(T[:99]), atol=1e-7)
    # From a constant past, the method of steps gives 1 − 1.4 t + 0.98 (t − 1)².
    slope = jax.grad(lambda x: model.simulate({"x": x}, [0.0, 2.0])["x"][-1])(1.0)
    assert slope == pytest.approx(1 - 2.8 + 0.98, rel=1e-7)
    assert model.score(data, horizon=5)["x"] < 1e-5
    other = samples(T / 4, [np.sin(T / 4)])
    assert model.score(other)["x"] > 0.5


def test_a_model_in_discrete_time(tmp_path):
    (x, y), t = henon(), np.arange(300.0)
    jid.identify(samples(t, [x, y]), HENON).save(tmp_path / "model.json")
    model = jid.Model.load(tmp_path / "model.json")
    run = jax.jit(lambda start: model.simulate(start, t[:20]))(jnp.array([0.1, 0.1]))
    np.testing.assert_allclose([run["x"], run["y"]], [x[:20], y[:20]], atol=1e-9)
    holed = samples(t, [np.where(t == 150, np.nan, x), y])
    assert max(model.score(holed, horizon=5).values()) < 1e-10
    # Chaos makes a free run leave a record that differs by a trifle.
    assert model.score(samples(t, [x + 1e-9, y]))["x"] > 0.1
    with pytest.raises(ValueError, match="does not divide"):
        model.simulate([0.1, 0.1], 2 * t)
    with pytest.raises(RuntimeError, match="blew up"):
        model.simulate([9.0, 0.1], t)


@pytest.mark.parametrize("horizon", [None, 300])
def test_noise_in_the_first_samples_does_not_excite_the_slow_modes_of_a_law(horizon):
    t, random = np.arange(900.0), np.random.default_rng(0)
    u = np.repeat(random.uniform(-1, 1, 15), 60)
    y = lfilter([0, 1e-3], np.poly([0.99, 0.9, 0.5]), u)
    formula = "y(t + 1) ~ y + y(t - 1) + y(t - 2) + u"
    fit = jid.identify(jid.Samples({"t": t}, {"y": y, "u": u}), formula)
    for noise in 0.01 * y.std() * random.normal(size=(5, 900)):
        assert fit.score(jid.Samples({"t": t}, {"y": y + noise, "u": u}), horizon)["y"] < 0.02


def test_a_map_with_a_longer_memory_and_an_input():
    t, u, y = np.arange(60.0), np.random.default_rng(0).normal(size=60), [1.0, 2.0]
    for k in range(2, 60):
        y.append(y[k - 1] - 0.5 * y[k - 2] + 2 * u[k - 1] + 0.01 * (k - 1))
    data = samples(t, [y, u], "yu")
    model = jid.Model(jid.identify(data, "y(t + 1) ~ y + y(t - 1) + u + t", inputs=["u"]))
    run = model.simulate({"y": (t[:2], y[:2])}, t[1:], {"u": u[1:]})
    np.testing.assert_allclose(run["y"], y[1:], atol=1e-6)
    assert model.score(data)["y"] < 1e-10


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("dt(x) ~ x(2*t)", "a shift is by a number"),
        ("dt(x) ~ x(t - q)", "a shift is by a number"),
        ("dt(x) ~ x(t - 1e999)", "a shift is by a number"),
        ("dt(x) ~ x(t - 99)", "under these shifts"),
        ("dt(x) ~ x(t + 1)", "no state may be read later"),
        ("x ~ x(t + 1)", "from its earlier values"),
    ],
)
def test_shifts_that_cannot_be_used_say_why(formula, message):
    with pytest.raises(ValueError, match=message):
        jid.Model(jid.identify(heated(1.0), formula))


def test_a_shift_that_falls_short_of_the_next_row_is_refused():
    dates = pd.date_range("1970-01-01", periods=48, freq="YS")
    table = pd.DataFrame({"date": dates, "N": 100 * 1.05 ** np.arange(48)})
    with pytest.raises(ValueError, match="a shift of 1 does not reach the next"):
        jid.identify(table, "N(t + 1) ~ N")
    fit = jid.identify(table, "N(t + 1) ~ N", dt=1)
    assert fit.certified and fit.equations[0].coefficients == pytest.approx([1.05])
