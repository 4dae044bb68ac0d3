"""PDEs on grids, from exact solutions."""

import numpy as np
import pytest
from helpers import bounds, coefficients
from numpy.polynomial.hermite_e import hermegauss
from scipy.integrate import solve_ivp

import jid
from jid.formula.expression import Name, evaluate
from jid.formula.parsing import Vocabulary, parse_term
from jid.samples.unbiased import correction, variance_of

X, T = np.linspace(-4, 6, 200), np.linspace(0, 4, 100)
DICTIONARY = "dt(u) ~ 1 + " + " + ".join(
    f"dx({power}, {order})" if order else power
    for order in range(5)
    for power in ("u", "u^2", "u^3")
)


def burgers(noise=0.0, seed=0):
    """Cole and Hopf's solution for a viscosity of 0.2, from two humps."""
    x, t = np.meshgrid(X, T + 0.5, indexing="ij")
    humps = [
        (c, w * np.exp(-((x - c) ** 2) / (0.8 * t)) / np.sqrt(t)) for c, w in ((-1, 20), (3, 3))
    ]
    u = sum(hump * (x - c) / t for c, hump in humps) / (1 + sum(hump for _, hump in humps))
    u += noise * np.sqrt(np.mean(u**2)) * np.random.default_rng(seed).normal(size=u.shape)
    return jid.Samples({"x": X, "t": T}, {"u": u + 1e-12j})


def test_burgers_among_sixteen_terms():
    fit = jid.identify(burgers(), DICTIONARY)
    truth = [
        [{"dx(u^2, 1)": -0.5, "dx(u, 2)": 0.2}.get(term, 0)] for term in fit.equations[0].terms
    ]
    assert fit.certified
    assert (np.abs(coefficients(fit) - truth) <= np.minimum(bounds(fit), 1e-5)).all()


@pytest.mark.parametrize(("noise", "within"), [(0.0, 1e-5), (0.2, 0.05), (0.5, 0.15)])
def test_selection_under_noise(noise, within):
    fit = jid.identify(burgers(noise), DICTIONARY, select=True)
    assert fit.equations[0].terms == ("dx(u^2, 1)", "dx(u, 2)")
    np.testing.assert_allclose(coefficients(fit), [[-0.5], [0.2]], rtol=within)
    assert (np.abs(coefficients(fit) - [[-0.5], [0.2]]) <= bounds(fit)).all()


@pytest.mark.parametrize("term", ["u^5", "x*u^2*v^3/2", "(u - 2*v)^3 - sin(x)*u*u", "u*(1 - u)/x"])
def test_corrected_polynomials_have_no_bias(term):
    tree, variances = parse_term(term, Vocabulary(["x"], ["u", "v"])), {"u": 0.3, "v": 0.7}
    points, weights = hermegauss(6)
    exact = {Name("x"): 1.5, Name("u"): np.array(0.8), Name("v"): np.array(-1.1)}
    noisy = exact | {
        **{variance_of(name): np.array(size) for name, size in variances.items()},
        Name("u"): 0.8 + 0.3**0.5 * points[:, None],
        Name("v"): -1.1 + 0.7**0.5 * points,
    }
    values = sum(evaluate(part, noisy.get, {}, np) for part in (tree, correction(tree, ("u", "v"))))
    mean = weights @ np.broadcast_to(values, (6, 6)) @ weights / weights.sum() ** 2
    assert mean == pytest.approx(evaluate(tree, exact.get, {}, np), rel=1e-12)


def test_noise_leaves_a_reaction_term_unbiased():
    """Uncorrected, u² would carry the noise's variance, and the constant would come out as 0.09."""
    x, t = np.meshgrid(np.linspace(0, 6, 300), np.linspace(0, 6, 300), indexing="ij")
    u = 1 / (1 + np.exp(3 + 2 * np.sin(x) - t)) + 0.3 * np.random.default_rng(0).normal(
        size=x.shape
    )
    fit = jid.identify(jid.Samples({"x": x[:, 0], "t": t[0]}, {"u": u}), "dt(u) ~ 1 + (u - u^2)")
    np.testing.assert_allclose(coefficients(fit)[:, 0], [0, 1], atol=0.03)


@pytest.mark.parametrize("select", [False, True])
def test_a_travelling_wave_is_not_identifiable(select):
    u = 2 / np.cosh(X[:, None] - 4 * T / 4 + 1) ** 2
    data = jid.Samples({"x": X, "t": T / 4}, {"u": u})
    fit = jid.identify(data, "dt(u) ~ u + dx(u) + dx(u^2) + dx(u, 2) + dx(u, 3)", select=select)
    assert fit.equations[0].status == jid.Status.NOT_IDENTIFIABLE
    assert "dx(u) = 0.75*dx(u^2) + 0.25*dx(u, 3)" in str(fit)
    assert "travelling wave: dt(u) = -4*dx(u)" in " ".join(fit.advice)


@pytest.mark.parametrize(("sensors", "stated"), [(20, None), (50, None), (50, 0.01), (200, None)])
def test_more_sensors_along_a_beam_do_not_magnify_the_noise(sensors, stated):
    x, t, modes = np.linspace(0, 1, sensors), np.linspace(0, 10, 300), np.arange(1, 4)
    waves = np.cos(np.outer(t, 0.1 * (np.pi * modes) ** 2) + modes) / modes**2
    u = np.sin(np.pi * np.outer(x, modes)) @ waves.T
    data = jid.Samples({"x": x, "t": t}, {"u": np.random.default_rng(0).normal(u, 0.01)})
    fit = jid.identify(data, "dt(u, 2) ~ dx(u, 4)", noise=stated)
    assert fit.certified and coefficients(fit) == pytest.approx(-0.01, rel=0.05)


def test_coupled_fields_on_three_space_axes():
    axes = {
        name: np.linspace(0, 1, size) for name, size in zip("xyzt", (20, 18, 16, 14), strict=True)
    }
    x, y, z, t = np.meshgrid(*axes.values(), indexing="ij")
    waves = np.random.default_rng(0).uniform(-2, 2, (6, 3))
    w = sum(
        np.exp(1j * (a * x + b * y + c * z + t * (0.5 * a * a + b * b - c))) for a, b, c in waves
    )
    with pytest.raises(TypeError, match="real and imaginary"):
        jid.Samples(axes, {"w": w})
    data = jid.Samples(axes, {"u": w.real, "v": w.imag})
    fit = jid.identify(data, "dt(u) ~ dx(v, 2) + dy(v, 2) + dz(v, 2) + dz(u)")
    assert fit.certified
    assert (
        np.abs(coefficients(fit)[:, 0] - [0.5, 1, 0, -1]) <= np.minimum(bounds(fit)[:, 0], 1e-5)
    ).all()


def test_a_steady_field_with_a_coefficient_that_varies():
    x, y = np.linspace(-3, 3, 400), np.linspace(0, 1, 300) ** 1.2
    modes = [np.ones_like(x), x, 2 * x**2 - 1]
    u = sum(
        np.outer(h * np.exp(-(x**2) / 2), np.exp(-np.sqrt(2 * n + 1) * y))
        for n, h in enumerate(modes)
    )
    u += 1e-3 * np.random.default_rng(0).normal(size=u.shape)
    fit = jid.identify(
        jid.Samples({"x": x, "y": y}, {"u": u}), "dy(u, 2) ~ dx(u, 2) + x^2*u + u*dx(u)"
    )
    assert fit.certified
    assert (
        np.abs(coefficients(fit)[:, 0] - [-1, 1, 0]) <= np.minimum(bounds(fit)[:, 0], 0.02)
    ).all()


def test_a_coarse_solvers_error_is_a_misfit_unless_it_is_allowed_for():
    x, t = np.linspace(0, 2 * np.pi, 128, endpoint=False), np.linspace(0, 2, 101)

    def differences(t, u):
        ahead, behind = np.roll(u, -1), np.roll(u, 1)
        return 0.1 * (ahead - 2 * u + behind) / x[1] ** 2 - (ahead**2 - behind**2) / 4 / x[1]

    start = np.sin(x) + 0.5 * np.cos(2 * x + 1)
    u = solve_ivp(differences, (0, 2), start, t_eval=t, rtol=1e-10, atol=1e-10).y
    formula, noise = "dt(u) ~ u + dx(u^2) + dx(u, 2)", np.random.default_rng(0).normal(size=u.shape)
    clean, noisy = (jid.Samples({"x": x, "t": t}, {"u": u + s * noise}) for s in (0, 1e-3))
    assert jid.identify(clean, formula).equations[0].status == jid.Status.MISFIT
    for fit in (jid.identify(clean, formula, tolerance=0.01), jid.identify(noisy, formula)):
        assert fit.certified
        assert (np.abs(coefficients(fit) - [[0], [-0.5], [0.1]]) <= bounds(fit)).all()


def waves(noise, shape=(40, 40, 24)):
    """A solution of dt(u) = -dx(u) + 0.1*(dx(u, 2) + dy(u, 2))."""
    random = np.random.default_rng(0)
    axes = dict(zip("xyt", map(np.linspace, (-3, -3, 0), (3, 3, 1), shape), strict=True))
    x, y, t = np.meshgrid(*axes.values(), indexing="ij")
    modes = random.uniform(-2.5, 2.5, (6, 2))
    u = sum(np.exp(-0.1 * (p * p + q * q) * t) * np.sin(p * (x - t) + q * y + p) for p, q in modes)
    return axes, x**2 + y**2, u + noise * random.normal(size=shape)


@pytest.mark.parametrize(
    ("mask", "noise", "within"),
    [
        ("scattered", 0.0, 1e-6),
        ("scattered", 0.02, 0.005),
        ("dead pixels", 0.0, 1e-5),
        ("lost frames", 0.02, 0.005),
        ("obstacle", 0.0, 1e-5),
        ("pipe", 0.02, 0.05),
    ],
)
def test_fields_with_holes(mask, noise, within):
    (axes, radii, u), random = waves(noise), np.random.default_rng(1)
    holes = {
        "scattered": random.random(u.shape) < 0.1,
        "dead pixels": random.random((40, 40, 1)) < 0.03,
        "lost frames": np.isin(np.arange(24), [7, 15]),
        "obstacle": radii < 1,
        "pipe": radii > 8,
    }
    data = jid.Samples(axes, {"u": np.where(holes[mask], np.nan, u)})
    fit = jid.identify(data, "dt(u) ~ dx(u) + dx(u, 2) + dy(u, 2)")
    assert fit.certified
    errors = np.abs(coefficients(fit)[:, 0] - [-1, 0.1, 0.1])
    assert (errors <= np.minimum(bounds(fit)[:, 0], within)).all()
