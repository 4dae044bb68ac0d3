"""The reversible loop and the derivatives of vector code, against plain JAX and differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jid
from jid.runtime import loops
from jid.runtime.loops import Stages, run_stages
from jid.runtime.vector import tape
from jid.runtime.vector.kernel import Kernel
from jid.runtime.vector.primitive import vectorised

COUNTS = np.array([0, 1, 5, 11, 3])


def advance(x, rate):
    return x + 0.1 * jnp.sin(rate * x[::-1])


def by_stages(x, rate, count, most=50):
    """Three stages of `count` steps, each of which adds the squares to a row."""

    def step(state):
        stage, taken, x = state
        return stage, taken + (taken < count), jnp.where(taken < count, advance(x, rate), x)

    def close(state):
        return (state[0] + 1, 0, state[2]), state[0] // 2, [rate * state[2] ** 2]

    stages = Stages(lambda state: state[0] < 3, lambda state: state[1] < count, step, close)
    (_, _, x), (totals,) = run_stages(stages, (0, 0, x), 2, most)
    return x.prod() + jnp.sum(np.array([1, 3]) @ totals)


def by_scan(x, rate, count):
    total = 0.0
    for weight in (1, 1, 3):
        x = jax.lax.fori_loop(0, 11, lambda k, x: jnp.where(k < count, advance(x, rate), x), x)
        total += weight * rate * jnp.sum(x**2)
    return x.prod() + total


TRANSFORMS = {
    "value": lambda f: f,
    "reverse": lambda f: jax.grad(f, (0, 1)),
    "forward": lambda f: jax.jacfwd(f, (0, 1)),
    "forward over reverse": jax.hessian,
    "reverse twice": lambda f: jax.jacrev(jax.grad(f), 1),
    "reverse over forward": lambda f: jax.grad(jax.jacfwd(f, 1)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_derivative_of_a_batch_is_that_of_a_scan(name, monkeypatch):
    monkeypatch.setattr(loops, "_LAP", 4)
    starts = np.random.default_rng(0).normal(size=(len(COUNTS), 2))
    found, expected = (
        jax.jit(jax.vmap(TRANSFORMS[name](f), (0, None, 0)))(starts, 1.3, COUNTS)
        for f in (vectorised(by_stages), by_scan)
    )
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-11)


def test_a_gradient_past_the_limit_is_not_a_number():
    slope = jax.jit(jax.grad(lambda x, count: by_stages(x, 1.3, count, most=12)))
    assert np.isfinite(slope(jnp.ones(2), 3)).all() and np.isnan(slope(jnp.ones(2), 4)).all()


def duffing(t, y, force):
    return jnp.array([y[1], force(t) - 0.2 * y[1] - y[0] - y[0] ** 3])


@pytest.mark.parametrize("samples", [None, 101])
def test_the_gradient_of_an_experiment_is_vector_code_and_agrees_with_differences(samples):
    experiment = jid.ODEExperiment(
        duffing,
        "dt(v) ~ x + v + x^3",
        ("x", "v"),
        (0, 4),
        setup=lambda input: (input[:2], jid.HeldLevels(input[2:], 1.0)),
        samples=samples,
        test_functions=12,
    )

    def worth(input):
        system = experiment(input)
        return jid.log_phi(system) + jid.recover(system).coefficients.sum()

    inputs, direction = np.split(np.random.default_rng(0).normal(size=(4, 6)), [3])
    lowered = jax.jit(jax.vmap(jax.value_and_grad(worth))).lower(inputs)
    if jax.default_backend() == "cpu":
        assert "jid_vector_code" in lowered.as_text()
    both = lowered.compile()
    ahead, behind = (both(inputs + step * direction)[0] for step in (1e-5, -1e-5))
    np.testing.assert_allclose(both(inputs)[1] @ direction[0], (ahead - behind) / 2e-5, rtol=1e-5)


@pytest.mark.parametrize("length", [tape.LENGTH, 1_024], ids=["whole", "overflowing"])
def test_work_that_trials_share_is_the_same_from_the_tape(length, monkeypatch):
    monkeypatch.setattr(tape, "LENGTH", length)

    def function(count, rates, x):
        def outer(k, x):
            def inner(x, t):
                return 0.9 * x + jnp.cos(rates * (t + k)) @ x + jnp.interp(t, rates, rates**2), None

            x = jax.lax.scan(inner, x, np.linspace(0, 1, 20))[0] * jnp.exp(-0.1 * k)
            # Only one of this loop's results is needed, though another loop is given both.
            pair = jax.lax.fori_loop(0, k, lambda _, z: (jnp.cos(z[0]), z[1] + 1), (0.5, 0.0))
            x = jax.lax.fori_loop(0, k, lambda _, z: (z[0] + pair[0], z[1] + 1), (x, pair[1]))[0]
            return jax.lax.cond(x[0] > 0, lambda: x * jnp.sin(1.0 * k), lambda: x)

        return jax.lax.fori_loop(0, count, outer, x)

    rates, batch = np.array([0.1, 0.5, 0.9]), np.random.default_rng(0).normal(size=(70, 3))
    kernel = Kernel(jax.make_jaxpr(function)(5, rates, batch[0]), [False, False, True])
    assert kernel.workspace >= length
    expected = jax.vmap(function, (None, None, 0))(5, rates, batch)
    np.testing.assert_allclose(kernel(70, 5, rates, batch)[0], expected, rtol=1e-11)
