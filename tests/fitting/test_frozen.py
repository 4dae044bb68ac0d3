"""Sensors that saturate or hang."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import jid
from jid.samples.frozen import frozen

T = np.linspace(0, 20, 400)
CLEAN = np.exp(-0.1 * T) * np.cos(np.sqrt(3.99) * T)
X = CLEAN + 0.003 * np.random.default_rng(0).normal(size=len(T))
FORMULA, TRUTH = "dt(x, 2) ~ x + dt(x)", np.array([-4.0, -0.2])
SPOILT = {
    "saturated": X.clip(-0.5, 0.5),
    "hung": np.where((T > 5) & (T < 7), X[99], X),
    "started early": np.where(T < 2, X[40], X),
    "padded": np.where(T > 16, X[319], X),
    "filled forward": pd.Series(X).mask(np.arange(len(T)) % 20 > 17).ffill().to_numpy(),
}


@pytest.mark.parametrize("x", SPOILT.values(), ids=SPOILT)
def test_frozen_readings_are_left_out_of_both_fits(x):
    data = jid.Samples({"t": T}, {"x": x})
    weak = jid.identify(data, FORMULA)
    for fit in (weak, jid.refine(weak, data)):
        (equation,), wrong = fit.equations, T[abs(x - CLEAN) > 0.05]
        errors = abs(equation.coefficients - TRUTH)
        assert fit.certified and (errors <= np.minimum(equation.error_bounds, 0.01)).all()
        assert set(wrong) <= {each.time for each in fit.outliers}


def test_a_mechanism_leaves_them_out_too():
    data = jid.Samples({"t": T}, {"x": (5 * np.exp(-0.2 * T) + X - CLEAN).clip(max=3)})
    fit = jid.estimate(jid.Mechanism("dt(x) = -k*x"), data)
    assert abs(fit.values["k"] - 0.2) < min(fit.error_bounds["k"], 1e-3)
    assert {each.value for each in fit.outliers} == {3}


def test_a_camera_that_saturates_and_has_a_dead_pixel():
    x, t = np.linspace(0, 2 * np.pi, 128), np.linspace(0, 2, 60)
    u = sum(np.exp(-0.1 * k**2 * t) * np.sin(k * x[:, None] + k) for k in (1, 2, 4))
    u = (u + 0.003 * np.random.default_rng(0).normal(size=u.shape)).clip(max=1.5)
    u[40] = 0.0
    (equation,) = jid.identify(
        jid.Samples({"x": x, "t": t}, {"u": u}), "dt(u) ~ dx(u, 2)"
    ).equations
    assert abs(equation.coefficients - 0.1) < min(equation.error_bounds, 5e-4)


@pytest.mark.parametrize("pole", [0.5, 0.8])
def test_a_rounded_step_response_that_settles_is_neither_frozen_nor_a_misfit(pole):
    u = np.repeat(np.random.default_rng(0).uniform(-1, 1, 20), 40)
    x = lfilter([0, 1 - pole], [1, -pole], u).round(2)
    assert not frozen(x, driven=True).any()
    data = jid.Samples({"t": np.arange(800.0)}, {"x": x, "u": u})
    assert jid.identify(data, "dt(x) ~ x + u").certified


def test_a_glitch_beside_a_rounded_rest_freezes_nothing():
    x = np.round(40 * np.sin(np.linspace(0, 6, 600)))
    x[155] -= 8
    assert not frozen(x).any()


@pytest.mark.parametrize("noise", [0.0, 0.3, 1.0, 3.0])
def test_rounding_freezes_nothing(noise):
    t = np.linspace(0, 60, 5_000)
    x = 500 * np.exp(-0.2 * t) * np.cos(t) + noise * np.random.default_rng(0).normal(size=len(t))
    assert not frozen(x.round()).any()
