"""Every way to write `noise=`, through the calls that fit a formula or a matrix."""

import jax
import numpy as np
import pytest
import skfem
from helpers import bounds, coefficients, samples

import jid

T, FORMULA = np.linspace(0, 6, 601), "dt(x) ~ x + u"
U = np.sin(3 * T)
# It obeys dt(x) = -x + u, over two decades.
CLEAN = 50 * np.exp(-T) + (np.sin(3 * T) - 3 * np.cos(3 * T)) / 10
X = CLEAN * (1 + 0.02 * np.random.default_rng(0).normal(size=T.size))
HOLED = np.where(np.random.default_rng(1).random(T.size) < 0.05, np.nan, X)


def fitted(x, noise, **options):
    return jid.identify(samples(T, [x, U], "xu"), FORMULA, noise=noise, inputs=["u"], **options)


@pytest.mark.parametrize("x", [X, HOLED], ids=["whole", "with NaN"])
@pytest.mark.parametrize("select", [False, True])
@pytest.mark.parametrize("noise", ["2%", {"x": "2 %", "u": None}])
def test_a_share_is_a_deviation_for_each_sample(x, select, noise):
    fit = fitted(x, noise, select=select)
    spelled_out = fitted(x, {"x": 0.02 * abs(np.nan_to_num(x))}, select=select)
    np.testing.assert_allclose(bounds(fit), bounds(spelled_out), rtol=1e-12)
    np.testing.assert_allclose(fit.covariance, spelled_out.covariance, rtol=1e-9)
    assert fit.certified and (abs(coefficients(fit) - [[-1], [1]]) <= bounds(fit)).all()


def test_a_share_gives_the_scatter_of_such_noise():
    records = CLEAN * (1 + 0.02 * np.random.default_rng(2).normal(size=(40, T.size)))
    scatter = np.std([coefficients(fitted(x, "2%"))[:, 0] for x in records], axis=0)
    np.testing.assert_allclose(fitted(CLEAN, "2%").equations[0].standard_errors, scatter, rtol=0.35)


@pytest.mark.parametrize("noise", ["constant", "proportional", {"x": "proportional"}])
def test_a_kind_without_a_size_is_estimated(noise):
    fit, unstated = fitted(X, noise), fitted(X, None)
    np.testing.assert_array_equal(bounds(fit), bounds(unstated))
    np.testing.assert_array_equal(fit.covariance, unstated.covariance)


def test_a_share_follows_traced_readings_under_a_plan():
    options = {"noise": "5%", "inputs": ["u"]}
    plan = jid.plan(samples(T, [X, U], "xu"), FORMULA, **options)

    def bounds_for(x):
        system = jid.assemble(samples(T, [x, U], "xu"), FORMULA, plan=plan, **options)
        return jid.recover(system).certificate.error_bounds

    np.testing.assert_allclose(jax.jit(bounds_for)(2 * X), bounds_for(2 * X), rtol=1e-6)
    spelled_out = jid.assemble(
        samples(T, [X, U], "xu"), FORMULA, plan=plan, noise={"x": 0.05 * abs(X)}, inputs=["u"]
    )
    np.testing.assert_allclose(bounds_for(X), jid.recover(spelled_out).certificate.error_bounds)


def test_nodal_fields_take_a_share_and_refuse_noise_of_no_size():
    basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 40)), skfem.ElementLineP1())
    u = np.exp(3 * basis.doflocs[0])
    f = 2 * u * (1 + 0.01 * np.random.default_rng(0).normal(size=basis.N))
    data = jid.NodalFields(basis, {"u": u, "f": f})
    fit = jid.identify(data, "f ~ u", noise="1%", inputs=["u"])
    spelled_out = jid.identify(data, "f ~ u", noise={"f": 0.01 * f})
    np.testing.assert_allclose(bounds(fit), bounds(spelled_out), rtol=1e-12)
    assert fit.certified and abs(coefficients(fit) - 2) < bounds(fit) < 0.1
    with pytest.raises(ValueError, match="leaves the size to a fit"):
        jid.identify(data, "f ~ u", noise="constant")


def test_products_of_a_matrix_take_a_share():
    random, family = np.random.default_rng(0), jid.families.circulant(6)
    truth, probes = random.normal(size=6), random.normal(size=(6, 5))
    products = family.matrix(truth) @ probes * (1 + 0.01 * random.normal(size=(6, 5)))
    found = jid.recover_matrix(family, (probes, products), noise="1%")
    assert found.certificate.certified
    assert (abs(found.coefficients - truth) <= found.certificate.error_bounds).all()
    assert not jid.recover_matrix(family, (probes, products), noise="0.01%").certificate.certified


@pytest.mark.parametrize("noise", ["2 percent", "-2%", {"y": "2%"}, {"x": np.ones(3)}])
def test_noise_that_cannot_be_read_is_refused(noise):
    with pytest.raises(ValueError, match="noise"):
        fitted(X, noise)
