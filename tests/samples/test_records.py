"""Records as they come: gaps, holes, clocks, many runs, switches, inner derivatives, length."""

import jax
import numpy as np
import pytest
from helpers import PREDATOR_PREY_TRUTH, QUADRATIC, bounds, coefficients, predator_prey, samples
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad, solve_ivp
from scipy.interpolate import BSpline

import jid
from jid.samples.families import SplineTests
from jid.samples.line import line_of
from jid.samples.plan import Scale
from jid.samples.quadrature import Quadrature

ORBIT = solve_ivp(
    predator_prey, (0, 20), [1, 1], "DOP853", dense_output=True, rtol=1e-13, atol=1e-13
).sol
T = np.linspace(0, 10, 2_001)


def assert_right(fit, truth, within):
    errors = np.abs(coefficients(fit) - truth)
    assert fit.certified
    assert (errors <= bounds(fit)).all()
    assert errors.max() < within


def test_tested_derivatives_are_integrals_against_scipys_splines():
    t = np.cumsum(np.random.default_rng(0).uniform(0.5, 1.5, 41)) / 20
    line = line_of(np.r_[t, t], np.repeat([0, 1], 41))
    tests = SplineTests(line, Scale(None, 10.0, None, 8, 82), order=2, of_field=False)
    found = tests.matrices(Quadrature(8), [2])[2] @ np.r_[np.exp(t), np.zeros(41)]
    knots = np.r_[[t[0]] * 4, t[::10], [t[-1]] * 4]
    each = (BSpline(knots, unit, 4) for unit in np.eye(8)[2:-2])
    each = (BSpline(knots, f.c / f.integrate(t[0], t[-1]), 4) for f in each)
    expected = [quad(lambda s, f=f: f(s) * np.exp(s), t[0], t[-1], points=t[::10])[0] for f in each]
    np.testing.assert_allclose(found, [*expected, 0, 0, 0, 0], atol=1e-9)


def poisson(noisy, random):
    t = np.sort(random.uniform(0, 10, len(T)))
    return samples(t, noisy(ORBIT(t)))


def restarted(noisy, random):
    """After each gap the record goes on from another phase, which no integral may bridge."""
    kept = T % 2 < 1.9
    return samples(T[kept], noisy(ORBIT(T[kept] + 1.3 * (T[kept] // 2))))


def holes(noisy, random):
    lost = (random.random((2, len(T))) < 0.15) | [(T > 3) & (T < 4), T > 9]
    return samples(T, np.where(lost, np.nan, noisy(ORBIT(T))))


def clocks(noisy, random):
    clocks = {"x": T, "y": np.arange(0.0123, 9.5, 0.0071)}
    pairs = {name: (t, noisy(ORBIT(t)[k])) for k, (name, t) in enumerate(clocks.items())}
    return jid.Samples.from_channels(pairs)


def lengths(noisy, random):
    return [samples(T[:n], noisy(ORBIT(T[:n] + random.uniform(0, 5)))) for n in range(8, 300, 23)]


def tens(noisy, random):
    return [samples(2 * T[:10], noisy(ORBIT(2 * T[:10] + start))) for start in T[::10]]


@pytest.mark.parametrize("record", [poisson, restarted, holes, clocks, lengths, tens])
@pytest.mark.parametrize(("noise", "within"), [(0.0, 1e-5), (1e-3, 0.1)])
def test_irregular_records(record, noise, within):
    random = np.random.default_rng(0)
    data = record(lambda y: y + noise * random.normal(size=y.shape), random)
    assert_right(jid.identify(data, QUADRATIC), PREDATOR_PREY_TRUTH, within)


@given(
    seed=st.integers(0, 2**32 - 1),
    noise=st.sampled_from([0, 1e-5, 1e-2, 0.3]),
    lost=st.floats(0, 0.5),
)
def test_bounds_hold_whatever_is_missing(seed, noise, lost):
    random = np.random.default_rng(seed)
    t = np.cumsum(random.uniform(0.002, 0.012, 600))
    y = ORBIT(t) + noise * random.normal(size=(2, 600))
    fit = jid.identify(
        samples(t, np.where(random.random(y.shape) < lost, np.nan, y)),
        QUADRATIC,
        test_functions="compact",
    )
    assert (np.abs(coefficients(fit) - PREDATOR_PREY_TRUTH) <= bounds(fit)).all()
    assert "misfit" not in str(fit.to_dict())


def test_units_and_a_distant_clock_change_nothing():
    y = ORBIT(T) + 1e-3 * np.random.default_rng(0).normal(size=(2, len(T)))
    y[0, 500:600] = np.nan
    plain = jid.identify(samples(T, y), "dt(x) ~ x + x*y")
    moved = jid.identify(samples(1.7e9 + 1e3 * T, y * [[1e-20], [1e9]]), "dt(x) ~ x + x*y")
    units = np.array([[1e3], [1e12]])
    np.testing.assert_allclose(coefficients(moved) * units, coefficients(plain), rtol=1e-8)
    np.testing.assert_allclose(bounds(moved) * units, bounds(plain), rtol=1e-3)


def test_an_outlier_costs_only_the_rows_over_it():
    y = ORBIT(T)
    y[0, 777] += 5
    fit = jid.identify(samples(T, y), QUADRATIC, test_functions="compact")
    assert_right(fit, PREDATOR_PREY_TRUTH, 1e-8)


@pytest.mark.parametrize(("noise", "within"), [(0.0, 1e-3), (1e-3, 0.02)])
def test_inner_derivatives_come_from_positions_alone(noise, within):
    def cart(t, state):
        push = -2.25 * np.sin(1.5 * t) - 4.8 * np.sin(4 * t)
        a, rate = state
        return [
            rate,
            -9 * np.sin(a) - 0.9 * np.cos(a) * push - 0.1 * np.tanh(1e4 * rate) - 0.05 * rate**3,
        ]

    t, random = np.linspace(0, 30, 3_001), np.random.default_rng(0)
    a = solve_ivp(cart, (0, 30), [1, 0], "LSODA", t, rtol=1e-10, atol=1e-10).y[0]
    both = np.array([a, np.sin(1.5 * t) + 0.3 * np.sin(4 * t)]) + noise * random.normal(
        size=(2, len(t))
    )
    formula = "dt(a, 2) ~ sin(a) + cos(a)*dt(b, 2) + sign(dt(a)) + dt(a)^3"
    fit = jid.identify(samples(t, both, "ab"), formula)
    assert_right(fit, [[-9], [-0.9], [-0.1], [-0.05]], within)


def test_noise_in_the_terms_alone_does_not_cost_rank():
    def duffing(t, state):
        return [state[1], np.cos(1.3 * t) - 0.2 * state[1] - state[0] - state[0] ** 3]

    q = solve_ivp(duffing, (0, 20), [1, 0], t_eval=2 * T, rtol=1e-10, atol=1e-10).y[0]
    data = samples(
        2 * T, [q + 1e-3 * np.random.default_rng(0).normal(size=len(T)), np.cos(2.6 * T)], "qf"
    )
    fit = jid.identify(data, "f ~ dt(q, 2) + dt(q) + q + q^3", test_functions="compact")
    assert_right(fit, [[1], [0.2], [1], [1]], 0.01)


@pytest.mark.parametrize(("hold", "lag"), [(100, 0), (5, 0), (5, 1), (1, 0)])
def test_a_held_input_is_timed_from_the_data(hold, lag):
    f, x = np.repeat(np.random.default_rng(0).normal(size=len(T) + 1), hold), np.zeros(len(T))
    for k in range(len(T) - 1):
        x[k + 1] = np.exp(-0.01) * x[k] - 1.5 * np.expm1(-0.01) * f[k + lag]
    fit = jid.identify(samples(T, [x, f[: len(T)]], "xf"), "dt(x) ~ x + f", inputs=["f"])
    assert_right(fit, [[-2], [3]], 0.03 / hold)


def test_a_long_record_uses_all_of_its_samples():
    """Ten thousand cycles, in several batches; the error is that of least squares on them all."""
    t = 0.3 * np.arange(200_000)
    x = np.sin(t) + 0.01 * np.random.default_rng(0).normal(size=len(t))
    fit = jid.identify(samples(t, [x]), "dt(x, 2) ~ 1 + x")
    assert_right(fit, [[0], [-1]], 1e-4)


def test_a_slow_drift_over_many_batches_is_no_rank():
    t = 0.1 * np.arange(200_000)
    radius = 2 * np.exp(-1e-10 * t)
    y = np.round(radius * np.array([np.sin(t), np.cos(t)]), 6)
    assert jid.identify(samples(t, y), QUADRATIC).equations[0].rank == 5


def test_noise_can_be_added_to_compact_systems():
    runs = lengths(lambda y: y, np.random.default_rng(0))
    system = jid.add_noise(jid.assemble(runs, QUADRATIC), {"y": 1e-3}, jax.random.key(0))
    recovery = jid.recover(system)
    errors = np.abs(recovery.coefficients - PREDATOR_PREY_TRUTH)
    assert errors.max() > 1e-5
    assert (errors <= recovery.certificate.error_bounds).all()


def test_records_that_cannot_be_used_say_why():
    x = np.where(T < 5, T, np.nan)
    with pytest.raises(ValueError, match="nowhere do x, y have 8 values in a row"):
        jid.identify(samples(T, [x, x[::-1]]), QUADRATIC)
    fit = jid.identify(samples(T, [x - 1]), "dt(x) ~ log(x)")
    assert fit.equations[0].status == jid.Status.INVALID


@pytest.mark.parametrize("formula", [QUADRATIC, "dt(x) ~ poly(x, y, degree=2)"])
def test_a_slow_channel_that_the_logger_repeats_has_no_delay(formula):
    x, y = ORBIT(T)
    fit = jid.identify(samples(T, [x, y[np.arange(len(T)) // 5 * 5]]), formula)
    assert_right(fit, PREDATOR_PREY_TRUTH[:, : len(fit.equations)], 1e-3)


def test_a_slow_controller_keeps_its_delay():
    f, x = np.sin(3 * T[np.arange(len(T)) // 5 * 5]), np.zeros(len(T))
    for k in range(len(T) - 1):
        x[k + 1] = np.exp(-0.01) * x[k] - 1.5 * np.expm1(-0.01) * f[k]
    assert_right(jid.identify(samples(T, [x, f], "xf"), "dt(x) ~ x + f"), [[-2], [3]], 1e-3)


@pytest.mark.parametrize("level", [0.01, 0.1, 0.5])
def test_a_coarsely_quantised_decay(level):
    x = level * np.round(5 * np.exp(-T / 2) / level)
    assert_right(jid.identify(samples(T, [x]), "dt(x) ~ 1 + x"), [[0], [-0.5]], level / 10)


def test_known_records_may_be_assembled_inside_a_transformation():
    y = ORBIT(T)
    broken = samples(T, np.where((T > 3) & (T < 4), np.nan, y))
    found = jax.jit(lambda: jid.recover(jid.assemble(broken, QUADRATIC)).coefficients)()
    np.testing.assert_allclose(found, PREDATOR_PREY_TRUTH, atol=1e-8)
    short = samples(T[:30], y[:, :30])

    def rate(scale):
        system = jid.assemble(short, "dt(x) ~ own(x) + x*y", functions={"own": lambda x: scale * x})
        return jid.recover(system).coefficients[0, 0]

    assert jax.jit(jax.grad(rate))(2.0) == pytest.approx(-3 / 4, rel=1e-6)
