"""The report's equation is the fitted one, and that of a misfit starts with what holds."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lsim

import jid
from jid.models.text import plus_minus

T = np.linspace(0, 3, 16)


def right_side(fit):
    return re.search(r"^dt\(T\) [=≈] (.*)", str(fit), re.MULTILINE)[1].replace("^", "**")


@pytest.mark.parametrize("offset", [0.0, 273.15, 1e4])
@pytest.mark.parametrize("terms", ["1 + T", "1 + T + T^2"])
def test_the_printed_rate_is_the_fitted_rate(offset, terms):
    """With an offset the terms cancel, so even the rounding of clear ones matters."""
    for seed in range(4):
        noise = 1.5 * np.random.default_rng(seed).normal(size=len(T))
        values = offset + np.round(55 - 36 * np.exp(-2.2 * T) + noise)
        fit = jid.identify(jid.Samples({"t": T}, {"T": values}), f"dt(T) ~ {terms}")
        fitted = np.polyval(fit.equations[0].coefficients[::-1], values)
        printed = eval(right_side(fit).replace("(undetermined)", "0"), {"T": values})
        assert np.linalg.norm(printed - fitted) < 0.1 * np.linalg.norm(fitted)
        assert "T" in fit.to_latex().split("&")[1]


def test_a_term_that_does_nothing_stays_hidden():
    t = np.linspace(0, 3, 300)
    values = np.exp(-2 * t) + 1e-3 * np.random.default_rng(0).normal(size=len(t))
    assert right_side(jid.identify(jid.Samples({"t": t}, {"T": values}), "dt(T) ~ 1 + T")) == "-2*T"


@given(st.floats(1e-12, 1e12), st.floats(1e-6, 1e12))
def test_an_error_never_rounds_its_value_away(value, share):
    text = plus_minus(value, share * value)
    scaled = re.fullmatch(r"\((\S+) ± (\S+)\)(e.+)", text)
    numbers = [scaled[1] + scaled[3], scaled[2] + scaled[3]] if scaled else text.split(" ± ")
    np.testing.assert_allclose(list(map(float, numbers)), [value, share * value], rtol=0.06)


def test_a_misfit_starts_with_what_holds():
    t = np.linspace(0, 60, 1500)
    u = np.sin(0.3 * t) + np.sin(1.1 * t) + np.sin(2.3 * t)
    y = lsim(([1.0], [0.15, 1.15, 1.0]), u, t)[1]
    fit = jid.identify(jid.Samples({"t": t}, {"u": u, "y": y}), "dt(y) ~ y + u", inputs=["u"])
    lead = " ".join(str(fit).partition("dt(y) ≈")[0].split())
    explained = float(re.search(r"explains (\S+) %", lead)[1])
    assert explained == pytest.approx(100 * (1 - fit.equations[0].residual ** 2), abs=0.5)
    assert "coefficients of y to" in lead and "adding dt(y, 2)" in lead
