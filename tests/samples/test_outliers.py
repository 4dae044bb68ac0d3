"""Wild readings are found, and nothing else is."""

import numpy as np
import pytest

import jid
from jid.samples.outliers import tamed, wild


def cooling(count, random):
    t = (
        np.sort(random.uniform(0, 10, count))
        if random.random() < 0.5
        else np.linspace(0, 10, count)
    )
    return t, 20 + 60 * np.exp(-0.3 * t) + 0.3 * random.normal(size=count)


@pytest.mark.parametrize("count", [30, 200, 3_000])
@pytest.mark.parametrize("length", [1, 2, 5])
def test_exactly_the_wild_readings_are_found(count, length):
    random = np.random.default_rng(0)
    for _ in range(10):
        (t, x), spoilt = cooling(count, random), np.zeros(count, bool)
        for first in random.choice(np.arange(0, count - length, 15), max(count // 100, 1), False):
            spoilt[first : first + length] = True
        np.testing.assert_array_equal(wild(t, np.where(spoilt, -999, x)), spoilt)


@pytest.mark.parametrize(
    "signal",
    [
        lambda t, z: np.sin(t) + 0.1 * z,
        lambda t, z: np.round(3 * np.sin(t) + 0.2 * z),
        lambda t, z: (t > 4.3) + np.sin(t) + 1e-3 * z,
        lambda t, z: abs(t - 6.1) + 1e-4 * z,
        lambda t, z: np.exp(-9 * t),
        lambda t, z: 1 / np.cosh(30 * (t - 5)) + 1e-5 * z,
        lambda t, z: 1.0 * (z > 2),
        lambda t, z: (t - t[150]) ** 2,
        lambda t, z: np.round(2 + z).clip(min=0),
    ],
    ids=["noise", "rounding", "jump", "kink", "transient", "spike", "pulses", "touch", "counts"],
)
def test_a_signal_has_none(signal):
    t, draws = np.linspace(0, 10, 400), np.random.default_rng(0).normal(size=(10, 400))
    assert not any(wild(t, signal(t, z)).any() for z in draws)


def test_a_fit_lists_and_saves_them_by_run():
    t, random = np.linspace(0, 10, 201), np.random.default_rng(0)
    x = 20 + np.array([[60], [30]]) * np.exp(-0.3 * t) + 0.3 * random.normal(size=(2, 201))
    x[1, 40], x[1, 100] = 0, 9999
    runs = [jid.Samples({"t": t}, {"x": each}) for each in x]
    weak = jid.identify(runs, "dt(x) ~ 1 + x")
    found = jid.estimate(jid.Mechanism("dt(x) = a + b*x"), runs)
    for fit in (weak, jid.refine(weak, runs), found):
        again = type(fit).from_dict(fit.to_dict())
        assert again.outliers == (("x", 1, 2.0, 0.0), ("x", 1, 5.0, 9999.0))
        assert fit.certified and "2 outliers were left out: x = 0 at 2 in run 2" in str(fit)
    assert [weak["dt(x)"].coefficients[1], found.values["b"]] == pytest.approx([-0.3] * 2, rel=0.02)


def test_a_wild_point_of_a_field():
    t, x = np.linspace(0, 1, 41), np.linspace(0, 2 * np.pi, 64)
    u = sum(np.exp(-0.3 * k**2 * t[:, None]) * np.sin(k * x) for k in (1, 2))
    u[20, 30] = -999
    fit = jid.identify(jid.Samples({"t": t, "x": x}, {"u": u}), "dt(u) ~ dx(u, 2)")
    assert len(fit.outliers) == 1 and fit["dt(u)"].coefficients == pytest.approx([0.3], rel=1e-3)


def test_the_step_from_one_line_of_a_field_to_the_next_makes_nothing_wild():
    x, t = np.linspace(-1, 1, 41), np.linspace(0, 2, 101)
    u = np.outer(x, np.exp(t))
    # On the node, a solver's rounding grows from zero.
    u[20, 4:] = 1e-15 * np.random.default_rng(0).normal(size=97)
    assert not tamed([jid.Samples({"x": x, "t": t}, {"u": u})], ["u"])[1]
    u[7, 0] = -999
    assert [each.value for each in tamed([jid.Samples({"x": x, "t": t}, {"u": u})], ["u"])[1]] == [
        -999
    ]


def test_a_dropout_in_a_decay_over_decades_leaves_it_its_logarithms():
    t = np.linspace(0, 12, 25)
    x, kept = 1e6 * np.exp(-t + 0.15 * np.random.default_rng(0).normal(size=25)), t != 9
    fit = jid.estimate(jid.Mechanism("dt(x) = b*x"), jid.Samples({"t": t}, {"x": x * kept}))
    assert fit.outliers == (("x", 0, 9.0, 0.0),)
    assert fit.values["b"] == pytest.approx(np.polyfit(t[kept], np.log(x[kept]), 1)[0], rel=1e-3)
