import jax
import numpy as np
import pytest

import jid

KEYS = jax.random.split(jax.random.key(0), 20_000)


def test_a_gaussian_over_a_pytree_has_independent_entries_with_the_stated_moments():
    sampler = jid.Gaussian({"a": [1, 2], "b": {"c": 3.0, "d": 4.0}}, {"a": [0.0, 2.0], "b": 0.5})
    draws = np.column_stack(jax.tree.leaves(jax.vmap(jax.jit(sampler))(KEYS)))
    np.testing.assert_allclose(draws.mean(axis=0), [1, 2, 3, 4], atol=0.06)
    np.testing.assert_allclose(np.cov(draws.T), np.diag([0, 4, 0.25, 0.25]), rtol=0.05, atol=0.03)


def test_a_gaussian_process_has_the_squared_exponential_covariance():
    process = jid.gaussian_process((2.0, 7.0), length_scale=0.4, std=3.0, mean=1.0)
    t = np.linspace(2, 7, 30)
    kernel = 9 * np.exp(-(np.subtract.outer(t, t) ** 2) / (2 * 0.4**2))
    basis = jax.jacfwd(lambda series: series(t))(process.mean)
    factor = np.hstack([basis.cosines * process.std.cosines, basis.sines * process.std.sines])
    np.testing.assert_allclose(factor @ factor.T, kernel, atol=1e-12)
    draws = jax.vmap(lambda key: process(key)(t))(KEYS)
    np.testing.assert_allclose(draws.mean(axis=0), 1.0, atol=0.1)
    np.testing.assert_allclose(np.cov(draws.T), kernel, atol=0.4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jid.Gaussian(np.zeros(3), np.ones(2)), "does not fit"),
        (lambda: jid.Gaussian(0.0, -1.0), "negative"),
        (lambda: jid.Gaussian(np.nan), "finite"),
        (lambda: jid.gaussian_process((0, 1), 1e-9), "limit is 10,000"),
    ],
)
def test_bad_measures_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
