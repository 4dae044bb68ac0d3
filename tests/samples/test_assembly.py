import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import LORENZ, LORENZ_TRUTH, bounds, coefficients, lorenz, samples, trajectory
from scipy.integrate import quad, simpson

import jid
from jid.samples.line import line_of
from jid.samples.quadrature import Quadrature, gauss
from jid.samples.sines import Sines
from jid.samples.smoothing import Stencils


def uneven(count, end=1.0):
    return end * (np.linspace(0, 1, count) + 0.1 * np.sin(np.pi * np.linspace(0, 1, count)))


def test_quadrature_and_derivatives_have_order_eight_on_uneven_grids():
    t = uneven(12)
    stencils, weights = line_of(t).integrals(Quadrature(8), *gauss(5))
    integrals = [np.sum(weights * t[stencils] ** power) - 1 / (power + 1) for power in range(9)]
    slope = Stencils(line_of(t))
    slopes = [slope(t**power, 0, 1) - power * t ** (power - 1) for power in range(1, 10)]
    for errors in (np.abs(np.array(integrals)), np.abs(np.array(slopes)).max(axis=1)):
        assert errors[:-1].max() < 1e-12
        assert errors[-1] > 1e-7


@pytest.mark.parametrize("sweep", [0.0, 300.0])
def test_test_functions_vanish_to_their_order_and_know_their_derivatives(sweep):
    tests = Sines(jnp.asarray(2.0), jnp.asarray(sweep), 50, 3)
    at, step = jnp.array([0.0, 2.0, 0.7]), 1e-6
    here, ahead, behind = (np.array(tests.tested(at + shift)) for shift in (0, step, -step))
    sizes = np.abs(here[..., 2]).max(axis=1)[:, None, None]
    assert np.abs(here / sizes)[:3, :, :2].max() < 1e-12
    assert np.abs((here[1:] - (behind - ahead)[:3] / (2 * step)) / sizes[1:]).max() < 1e-6


def test_entries_are_the_papers_integrals():
    t = uneven(401, end=3.0)
    system = jid.assemble(jid.Samples({"t": t}, {"x": np.exp(np.sin(t))}), "dt(x) ~ x^2 + t*dt(x)")
    integrands = [
        lambda s: np.exp(2 * np.sin(s)),
        lambda s: s * np.cos(s) * np.exp(np.sin(s)),
        lambda s: np.cos(s) * np.exp(np.sin(s)),
    ]
    expected = [
        [quad(f, 0, 3, weight="sin", wvar=k * np.pi / 3, epsabs=1e-13)[0] for f in integrands]
        for k in range(1, 51)
    ]
    np.testing.assert_allclose(np.column_stack([system.G, system.b]), expected, atol=1e-11)


def test_simpsons_rule_is_scipys():
    t = np.linspace(0, 3, 101)
    data = jid.Samples({"t": t}, {"x": np.exp(t)})
    system = jid.assemble(data, "1 ~ x", quadrature="simpson", test_functions=7)
    expected = simpson(np.exp(t) * np.sin(np.arange(1, 8)[:, None] * np.pi * t / 3), x=t)
    np.testing.assert_allclose(system.G[:, 0], expected, rtol=1e-12)


def test_lorenz_at_the_papers_settings():
    data = samples(*trajectory(lorenz, [1, 1, 1], 40, 40_001))
    fit = jid.identify(data, LORENZ)
    assert jid.assemble(data, LORENZ).G.shape == (50, 10)
    assert fit.certified
    assert np.abs(coefficients(fit) - LORENZ_TRUTH).max() <= 1e-10
    assert (np.abs(coefficients(fit) - LORENZ_TRUTH) <= bounds(fit)).all()
    assert bounds(fit).max() < 1e-6


def test_duffing_at_the_papers_settings():
    def duffing(t, state):
        u, v = state
        return [v, 8 * np.cos(0.5 * t) - 0.02 * v - u - 5 * u**3]

    data = samples(*trajectory(duffing, [0.5, 0], 100, 100_001), names="uv")
    system = jid.assemble(data, "cos(0.5*t) ~ dt(v) + poly(u, v, degree=3)")
    recovery = jid.recover(system)
    truth = [{"dt(v)": 1, "v": 0.02, "u": 1, "u^3": 5}.get(term, 0) for term in system.terms]
    found = np.r_[recovery.coefficients[:, 0], 1.0] / recovery.coefficients[0, 0]
    assert system.G.shape == (50, 11)
    assert recovery.certificate.certified
    assert np.abs(found - np.r_[truth, 8]).max() <= 1.1e-10


def test_a_fast_signal_does_not_defeat_the_default_eagerly_or_under_jit():
    t = np.linspace(0, 600, 30_001)
    x = np.sin(7 * t) + 0.5 * np.cos(11.3 * t)

    def solve(x):
        return jid.recover(jid.assemble(jid.Samples({"t": t}, {"x": x}), "dt(x, 4) ~ x + dt(x, 2)"))

    truth = np.array([[-49 * 11.3**2], [-49 - 11.3**2]])
    for recovery in (solve(x), jax.jit(solve)(x)):
        assert recovery.certificate.certified
        np.testing.assert_allclose(recovery.coefficients, truth, rtol=1e-7)
        assert (np.abs(recovery.coefficients - truth) <= recovery.certificate.error_bounds).all()


def test_several_axes_and_the_callers_functions():
    x, t = np.linspace(0, 1, 60), np.linspace(0, 0.5, 50)
    u = sum(np.outer(np.sin(k * x + k), np.exp(-(0.3 * k**2 + 1) * t)) for k in (1, 3, 4))
    data = jid.Samples({"x": x, "t": t}, {"u": u})
    fit = jid.identify(
        data, "dt(u) ~ dx(u, 2) + half(u) + u*dx(u)", functions={"half": lambda u: u / 2}
    )
    assert fit.certified
    np.testing.assert_allclose(coefficients(fit)[:, 0], [0.3, -2, 0], atol=1e-7)


T = np.arange(20.0)


@pytest.mark.parametrize(
    ("axes", "variables", "message"),
    [
        ({"t": T}, {"x": T[1:]}, r"'x' has the shape \(19,\).*\(20,\)"),
        ({"t": T[::-1]}, {"x": T}, "must increase"),
        ({"t": np.r_[0, T[:-1]]}, {"x": T}, "must increase.*index 1"),
        ({"t": T[:3]}, {"x": T[:3]}, "Too few samples"),
        ({"t": T}, {"x": np.where(T == 4, np.inf, T)}, "must be finite.*index 4"),
        ({"t": T}, {"x": ["a"] * 20}, "real numbers"),
        ({"t": T}, {"t": T}, "used twice"),
        ({"t": T}, {"a b": T}, "no usable name"),
    ],
)
def test_bad_samples_get_one_clear_line(axes, variables, message):
    with pytest.raises((ValueError, TypeError), match=message) as error:
        jid.Samples(axes, variables)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": -1}, "negative"),
        ({"noise": {"w": 1}}, "names that exist are x"),
        ({"test_functions": 50}, "Too few samples"),
        ({"quadrature": "gauss"}, "high-order, simpson"),
        ({"method": "lu"}, "'qr' or 'svd'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jid.identify(jid.Samples({"t": T}, {"x": T}), "dt(x) ~ x", **options)


def test_calls_without_x64_name_the_fix():
    with jax.enable_x64(False), pytest.raises(RuntimeError, match="jax_enable_x64"):
        jid.Samples({"t": T}, {"x": T})


def test_samples_keep_their_values_when_the_buffer_is_reused():
    """JAX shares the memory of some NumPy arrays, by their alignment, so every one is tried."""
    t, pool = np.arange(100.0), np.zeros(108)
    for start in range(8):
        pool[:] = 1.0
        data = jax.block_until_ready(jid.Samples({"t": t}, {"x": pool[start : start + 100]}))
        pool[:] = 2.0
        np.testing.assert_array_equal(data.variables["x"], 1.0)


@pytest.mark.parametrize("call", [jid.identify, jid.assemble, jid.plan])
@pytest.mark.parametrize("options", [{"inputs": 3}, {"functions": [abs]}, {"functions": {"f": 1}}])
def test_options_of_the_wrong_type_are_named(call, options):
    data = jid.Samples({"t": np.arange(20.0)}, {"x": np.arange(20.0)})
    with pytest.raises(TypeError, match=f"^{next(iter(options))} "):
        call(data, "dt(x) ~ x", **options)
