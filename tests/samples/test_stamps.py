"""Times that only approach the even clock by which the samples were taken."""

import jax
import numpy as np
import pytest
from helpers import bounds, coefficients

import jid

FORMULA, TRUTH = "dt(x) ~ x + x^2", np.array([0.9, -0.09])
T = np.linspace(0, 10, 1000)
RANDOM = np.random.default_rng(0)
STAMPS = {
    "rounded to a tenth of a step": T.round(3),
    "rounded to a step": T.round(2),
    "jittered": T + T[1] * RANDOM.uniform(-0.3, 0.3, len(T)),
    "late now and then": T + T[1] / 2 * (RANDOM.random(len(T)) < 0.02),
}


def growth(t):
    return 10 / (1 + 20 * np.exp(-0.9 * t))


@pytest.mark.parametrize("stamps", STAMPS.values(), ids=STAMPS)
@pytest.mark.parametrize("lost", [[], [200, 201, 202, 640, 641]], ids=["whole", "with lost rows"])
def test_stamps_give_no_false_jumps_and_honest_errors(stamps, lost):
    data = jid.Samples({"t": np.delete(stamps, lost)}, {"x": np.delete(growth(T), lost)})
    fit = jid.identify(data, FORMULA)
    errors = abs(coefficients(fit)[:, 0] - TRUTH)
    assert fit.certified and not any("jump" in text for text in fit.advice)
    assert (errors <= np.minimum(bounds(fit)[:, 0], 4 * fit["dt(x)"].standard_errors)).all()
    assert (bounds(fit)[:, 0] < 0.02 * abs(TRUTH)).all()


@pytest.mark.parametrize("times", [*STAMPS.values(), np.delete(T, 300), T + 0.003 * np.sin(T)])
def test_times_that_are_right_stay(times):
    fit = jid.identify(jid.Samples({"t": times}, {"x": growth(times)}), FORMULA)
    np.testing.assert_allclose(coefficients(fit)[:, 0], TRUTH, rtol=1e-9)


def test_samples_that_were_stamped_in_packets():
    stamps = T[3::4].repeat(4) + 1e-5 * (np.arange(len(T)) % 4)
    fit = jid.identify(jid.Samples({"t": stamps}, {"x": growth(T)}), FORMULA)
    assert (abs(coefficients(fit)[:, 0] - TRUTH) < np.minimum(bounds(fit)[:, 0], 1e-4)).all()


def test_one_slip_that_may_be_a_lost_row_is_covered_by_every_fit():
    t = 0.25 * np.arange(40) * 1.024
    x = growth(1.2 * t) + 5e-4 * np.random.default_rng(0).normal(size=len(t))
    data = jid.Samples({"t": np.floor(4 * t + 0.2) / 4}, {"x": x})
    weak = jid.identify(data, FORMULA)
    for fit in (weak, jid.refine(weak, data)):
        assert (abs(coefficients(fit)[:, 0] - 1.2 * TRUTH) < bounds(fit)[:, 0]).all()
        assert (bounds(fit)[:, 0] < 0.3 * abs(TRUTH)).all()
    stated = jid.estimate(jid.Mechanism("dt(x) = r*x - b*x^2"), data, noise="lognormal")
    assert abs(stated.values["r"] - 1.2 * TRUTH[0]) < stated.error_bounds["r"] < 0.3 * TRUTH[0]


def test_a_field_whose_coordinates_were_printed_with_two_decimals():
    x, t = np.linspace(0, 2 * np.pi, 128), np.linspace(0, 2, 60)
    u = sum(np.exp(-0.1 * k**2 * t) * np.sin(k * x[:, None] + k) for k in (1, 2, 4))
    fit = jid.identify(
        jid.Samples({"x": x.round(2), "t": t.round(2)}, {"u": u}), "dt(u) ~ dx(u, 2)"
    )
    assert fit.certified and abs(coefficients(fit) - 0.1) < min(bounds(fit), 1e-4)


def test_a_plan_carries_the_clock_into_traced_code():
    data = jid.Samples({"t": T.round(3)}, {"x": growth(T)})
    plan = jid.plan(data, FORMULA)
    found = jax.jit(lambda data: jid.assemble(data, FORMULA, plan=plan).G)(data)
    np.testing.assert_allclose(found, jid.assemble(data, FORMULA).G, atol=1e-9)
