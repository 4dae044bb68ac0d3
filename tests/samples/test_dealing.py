"""Draws of the noise from samples that are dealt out, against the exact linear response."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse.linalg import aslinearoperator

import jid
from jid.runtime.sparse import Mirrored, along, dense, sparse
from jid.samples.dealing import DEALS, Deal


@pytest.mark.parametrize(("size", "hands"), [(37, 4), (64, 8), (101, 16)])
def test_every_kind_of_matrix_is_dealt_alike(size, hands):
    random, deal = np.random.default_rng(size), Deal(size, hands)
    blocks = random.normal(size=(2, 3, size))
    parts = blocks, random.integers(9, size=(2, size)), random.integers(size, size=(3, size))
    matrix, values = dense(*parts, (9, size)), random.normal(size=(2, DEALS, size))
    holders = deal.draws(np.arange(size))
    held = holders == np.arange(DEALS * hands)[:, None, None]
    expected = np.einsum("rn,dan,kan->kdr", matrix, held, values).reshape(2, -1)
    known = matrix, sparse(*parts, (9, size)), aslinearoperator(matrix)
    traced = jnp.asarray(matrix), sparse(*map(jnp.asarray, parts), (9, size))
    for xp, matrices in ((np, known), (jnp, traced)):
        for each in matrices:
            found = along(deal.of(each), xp.asarray(values.reshape(2, -1)), -1)
            np.testing.assert_allclose(found, expected, atol=1e-12)
    assert sorted(deal.order) == list(range(DEALS * hands))
    assert len(set(holders[0, :hands])) == hands


@pytest.mark.parametrize("size", [37, 64])
@pytest.mark.parametrize("order", [0, 1])
def test_a_mirrored_matrix_is_dealt_as_the_whole_one(size, order):
    random, deal = np.random.default_rng(size), Deal(size, 4)
    matrix, values = random.normal(size=(9, size)), jnp.asarray(random.normal(size=(2, 2 * size)))
    matrix += (-1.0) ** (order + np.arange(9)[:, None]) * matrix[:, ::-1]
    found, expected = (along(deal.of(m), values, -1) for m in (Mirrored.of(matrix, order), matrix))
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("tests", ["sines", "compact"])
@pytest.mark.parametrize("count", [1_000, 9_000])
def test_draws_have_the_variance_of_real_noise(tests, count):
    t, random = np.linspace(0, 20, count), np.random.default_rng(0)
    x, y, formula = 2 + np.sin(t), np.cos(1.3 * t), "dt(x) ~ y + x*y + exp(x)"
    noise = {"x": 0.01 * (1 + t / 10), "y": 0.02}
    clean = jid.Samples({"t": t}, {"x": x, "y": y})
    options = {"noise": noise, "plan": jid.plan(clean, formula, noise=noise, test_functions=tests)}

    def columns(size):
        moved = {
            n: v + size * noise[n] * random.normal(size=count) for n, v in clean.variables.items()
        }
        system = jid.assemble(jid.Samples({"t": t}, moved), formula, **options)
        return np.column_stack([system.G, system.b]), np.asarray(system.uncertainty.draws)

    exact, draws = columns(0.0)
    errors = np.array([columns(1.0)[0] - exact for _ in range(12)])
    np.testing.assert_allclose(*(np.mean(e**2, (0, 1)) ** 0.5 for e in (draws, errors)), rtol=0.15)


def test_a_formula_with_a_kink_sees_the_same_noise_as_one_without():
    t = np.linspace(0, 20, 1_000)
    data = jid.Samples({"t": t}, {"x": np.sin(t), "y": np.cos(t)})
    smooth, kinked = (
        jid.assemble(data, f"dt(x) ~ y + x*y + {term}", noise=0.01, test_functions=50).uncertainty
        for term in ("x^2", "abs(x)")
    )
    for name in ("draws", "slow"):
        first, second = (np.delete(getattr(each, name), 2, axis=-1) for each in (smooth, kinked))
        np.testing.assert_allclose(first, second, atol=1e-6 * abs(first).max())
