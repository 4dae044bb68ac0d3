"""States that jump: doses, resets and impacts."""

import re

import numpy as np
import pytest
from helpers import bounds, coefficients, samples
from hypothesis import given, settings
from hypothesis import strategies as st

import jid
from jid.samples.jumps import jump_times

T = 0.1 * np.arange(480)
DOSES = np.array([8.05, 16.05, 19.35, 32.05, 40.05])


def dosed(t, noise=0.0, seed=0, doses=DOSES):
    ages = t[:, None] - np.r_[0, doses]
    level = (5 * np.exp(-0.3 * ages) * (ages >= 0)).sum(axis=1)
    return level + noise * np.random.default_rng(seed).normal(size=len(t))


def reported(fit):
    (note,) = (text for text in fit.advice if "meant to jump" in text)
    return re.search(r"near t = (.*)\. The", note)[1].split(", ")


def assert_right(fit, truth, within):
    assert fit.certified
    errors = np.abs(coefficients(fit)[:, 0] - truth)
    assert (errors <= np.minimum(bounds(fit)[:, 0], within)).all()


@pytest.mark.parametrize(("noise", "within"), [(0.0, 1e-10), (0.02, 0.003), (0.3, 0.03)])
def test_doses_are_found_and_reported(noise, within):
    fit = jid.identify(samples(T, [dosed(T, noise)]), "dt(x) ~ x")
    assert_right(fit, -0.3, within)
    np.testing.assert_allclose(np.array(reported(fit), float), DOSES)


@settings(max_examples=15)
@given(seed=st.integers(0, 2**32 - 1), noise=st.sampled_from([0, 1e-3, 0.1, 1.0]))
def test_bounds_hold_wherever_the_doses_fall(seed, noise):
    random = np.random.default_rng(seed)
    t = np.cumsum(random.uniform(0.05, 0.15, 480))
    x = dosed(t, noise, seed, random.uniform(0, 48, 5))
    fit = jid.identify(samples(t, [np.where(random.random(480) < 0.05, np.nan, x)]), "dt(x) ~ x")
    assert abs(coefficients(fit) + 0.3) <= bounds(fit)


def test_a_bouncing_ball_from_its_height_alone():
    t, h, start, speed = T / 10, np.zeros(480), -1.003, 9.81
    while start < t[-1]:
        age = t[t >= start] - start
        h[t >= start] = speed * age - 9.81 / 2 * age**2
        start, speed = start + 2 * speed / 9.81, 0.85 * speed
    noisy = h + 1e-3 * np.random.default_rng(0).normal(size=480)
    fit = jid.identify(samples(t, [noisy]), "dt(x, 2) ~ 1 + dt(x)")
    assert_right(fit, [-9.81, 0], 0.01)
    np.testing.assert_allclose(np.array(reported(fit), float), [0.997, 2.697, 4.142], atol=0.005)


def test_a_train_of_pulses_explains_its_own_jumps():
    pulses = 50.0 * np.isin(np.arange(480), (10 * DOSES).astype(int))
    fit = jid.identify(samples(T, [dosed(T), pulses], "xq"), "dt(x) ~ x + q", inputs=["q"])
    assert_right(fit, [-0.3, 1], 0.02)


def test_a_plan_and_a_model_follow_another_records_jumps():
    runs = [samples(T, [dosed(T)]), samples(T, [dosed(T, doses=[11.15, 30.25])])]
    plan = jid.plan(runs[0], "dt(x) ~ x")
    found = jid.recover(jid.assemble(runs[1], "dt(x) ~ x", plan=plan)).coefficients
    np.testing.assert_allclose(found, -0.3, rtol=1e-10)
    fit = jid.identify(runs, "dt(x) ~ x")
    assert reported(fit)[-2:] == ["11.15 in run 2", "30.25 in run 2"]
    assert jid.Model(fit).score(runs)["x"] < 1e-6


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(0).normal(size=480),
        abs(T - 20.03),
        np.tanh(3 * (T - 20)),
        np.round(9 * np.sin(T / 5)),
        np.sin(T) + 5 * (T == 20),
    ],
    ids=["noise", "kink", "front", "quantised", "outlier"],
)
def test_what_is_no_jump(values):
    assert np.isnan(jump_times(T, None, values, 1)).all()


ROUNDINGS = {
    "four digits": lambda x: np.char.mod("%.4g", x).astype(float),
    "six digits, in other units": lambda x: 9.81 * np.char.mod("%g", x).astype(float),
    "four decimals": lambda x: x.round(4),
    "single precision": lambda x: x.astype(np.float32).astype(float),
}


@pytest.mark.parametrize("rounded", ROUNDINGS.values(), ids=ROUNDINGS)
@pytest.mark.parametrize("count", [2_000, 20_000])
def test_rounding_makes_no_jump_and_hides_none(rounded, count):
    t = np.linspace(0, 40, count)
    x = np.sin(t) + 0.7 * np.sin(0.37 * t)
    assert np.isnan(jump_times(t, None, rounded(x), 2)).all()
    found = jump_times(t, None, rounded(x + 0.05 * (t > 13)), 2)
    np.testing.assert_allclose(found[found == found], [13], atol=t[1])


def test_doses_may_follow_each_other_closely():
    t = np.arange(48.0)
    fit = jid.identify(samples(t, [dosed(t, 0.01, doses=np.arange(8, 48, 8))]), "dt(x) ~ x")
    assert_right(fit, -0.3, 0.003)


def test_a_term_that_jumps_is_not_integrated_across_either():
    """A drug is swallowed, and passes from the gut g to the blood c."""
    t = np.arange(0, 72, 0.25)
    ages = (t[:, None] - np.arange(0, 72, 12)).T
    gut, slow = ((np.exp(-rate * ages) * (ages >= 0)).sum(axis=0) for rate in (1.2, 0.2))
    fit = jid.identify(samples(t, [gut, 1.2 * (slow - gut)], "gc"), "dt(c) ~ g + c")
    assert_right(fit, [1.2, -0.2], 1e-6)


def test_refine_starts_anew_after_each_jump():
    data = samples(T, [dosed(T, 0.02)])
    fit = jid.refine(jid.identify(data, "dt(x) ~ x"), data)
    assert fit.refined
    assert_right(fit, -0.3, 0.001)
