"""φ and the coefficients, and their derivatives against finite differences."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import jid

STEP = 1e-4


def differences(function, point):
    """Central differences of fourth order, with the input as the last axis."""
    shifts = STEP * np.array([-2, -1, 1, 2])[:, None, None] * np.eye(len(point))
    values = np.array([[function(point + shift) for shift in row] for row in shifts])
    return np.moveaxis(np.tensordot(np.array([1, -8, 8, -1]) / (12 * STEP), values, 1), 0, -1)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6 * np.abs(expected).max())


@given(seed=st.integers(0, 2**32 - 1), rows=st.sampled_from([4, 9]))
def test_phi_is_the_determinant_or_the_volume(seed, rows):
    G = np.random.default_rng(seed).normal(size=(rows, 4))
    expected = scipy.linalg.det(G) if rows == 4 else scipy.linalg.svdvals(G).prod()
    assert jid.phi(jid.LinearSystem(G)) == pytest.approx(expected, rel=1e-10)
    huge = jid.log_phi(jid.LinearSystem(1e200 * G))
    assert huge == pytest.approx(np.log(abs(expected)) + 800 * np.log(10), abs=1e-9)


def test_singular_and_failed_systems():
    G = np.array([[1.0, 2.0], [2.0, 4.0]])
    assert jid.phi(jid.LinearSystem(G[:1])) == 0
    assert jid.log_phi(jid.LinearSystem(np.zeros((3, 2)))) == -np.inf
    assert np.isnan(jid.phi(jid.LinearSystem(G, valid=False)))
    cofactors = jax.grad(lambda G: jid.phi(jid.LinearSystem(G)))(G)
    np.testing.assert_allclose(cofactors, [[4, -2], [-2, 1]], atol=1e-14)
    assert np.isfinite(jax.grad(lambda G: jid.log_phi(jid.LinearSystem(G)))(G)).all()


def test_the_papers_level_sets_have_their_closed_forms():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "level_sets.py"))
    points = np.random.default_rng(0).uniform(-2, 2, (200, 3))
    a, b, c = points.T
    planar, spatial = (
        jax.vmap(lambda f, name=name: jid.phi(example[name](f)))(points)
        for name in ("planar", "spatial")
    )
    expected = np.cos((2 * a) ** 2) * np.cos(2 * a) - np.sin(2 * b) * np.sin(2 * b + 1)
    np.testing.assert_allclose(planar, expected, atol=1e-13)
    expected = (1 - 0.2 * c**2) * np.sin(3 * a**3) * np.cos(c / 2) ** 2 * (3 - c) - 2 * b**2
    np.testing.assert_allclose(spatial, expected, atol=1e-13)


def forced(t, state, push):
    return push * jnp.sin(t) - state**3


def own_simulation(input):
    t = jnp.linspace(0, 3, 101)
    x = input[0] * jnp.exp(-t) + jnp.sin(input[1] * t)
    return jid.assemble(jid.Samples({"t": t}, {"x": x}), "x^3 ~ dt(x) + x + t", test_functions=20)


EXPERIMENTS = {
    "integrated": lambda: jid.ODEExperiment(
        forced, "x^3 ~ dt(x) + x + t", ["x"], (0, 3), setup=lambda input: (input[0], input[1])
    ),
    "own simulation": lambda: own_simulation,
}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_mode_of_differentiation_agrees_with_differences(name):
    experiment, points = EXPERIMENTS[name](), np.array([[0.8, 1.3], [-0.4, 2.0]])

    def value(input):
        return jid.phi(experiment(input))

    gradient = jax.jit(jax.grad(value))
    plain = jax.jit(value)
    slopes = np.array([differences(plain, point) for point in points])
    assert_close(gradient(points[0]), slopes[0])
    assert_close(jax.jit(jax.vmap(jax.jacfwd(value)))(points), slopes)
    assert_close(jax.grad(lambda batch: jax.jit(jax.vmap(value))(batch).sum())(points), slopes)
    assert_close(jax.jit(jax.hessian(value))(points[0]), differences(gradient, points[0]))


def test_coefficients_are_differentiable_in_the_data_and_inside_terms():
    t = np.linspace(0, 3, 101)

    @jax.jit
    def coefficients(input):
        data = jid.Samples({"t": t}, {"x": jnp.exp(-t) + input[0] * jnp.sin(t)})
        functions = {"bend": lambda x: jnp.tanh(input[1] * x)}
        system = jid.assemble(
            data, "dt(x) ~ x + bend(x) + 1", functions=functions, test_functions=20
        )
        return jnp.stack([jid.recover(system, method).coefficients for method in ("qr", "svd")])

    point = np.array([0.3, 2.0])
    assert_close(jax.jacrev(coefficients)(point), differences(coefficients, point))


def test_gradients_exist_at_repeated_singular_values():
    def total(G):
        system = jid.LinearSystem(G.reshape(4, 2), np.arange(4.0))
        return jid.log_phi(system) + jid.recover(system, "svd").coefficients.sum()

    point = np.eye(4, 2).ravel()
    assert_close(jax.jit(jax.grad(total))(point), differences(jax.jit(total), point))
