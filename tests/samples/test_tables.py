"""Traced records under a plan for even times, against the same records as known values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jid
from jid.samples.families import SplineTests
from jid.samples.line import line_of
from jid.samples.plan import Scale
from jid.samples.quadrature import QUADRATURES

FORMULA = "dt(x) ~ x + y + x*y"


def record(t, noise=0.0):
    """x = 2 + sin t and y = cos t / x solve dt(x) = x y."""
    x = 2 + jnp.sin(t)
    errors = noise * np.random.default_rng(0).normal(size=(2, len(t)))
    return jid.Samples({"t": t}, {"x": x + errors[0], "y": jnp.cos(t) / x + errors[1]})


def parts(system):
    errors = system.uncertainty
    return (
        system.G,
        system.b,
        errors.draws,
        errors.slow,
        errors.bound,
        errors.weights,
        errors.jacobian,
    )


def assert_alike(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6 * abs(other).max())


@pytest.mark.parametrize("tests", ["sines", "compact"])
def test_a_batch_may_hold_other_steps_and_uneven_times(tests):
    t = np.linspace(0, 12, 301)
    plan = jid.plan(record(t, 0.01), FORMULA, test_functions=tests)
    assert plan.even
    uneven = t + 0.01 * np.sin(50 * t)

    def assembled(data, plan):
        return parts(jid.assemble(data, FORMULA, plan=plan))

    batched = jax.jit(jax.vmap(assembled, (0, None)))
    for clocks in ([t, 5 + 1.1 * t], [t, uneven]):
        records = [record(clock, 0.01) for clock in clocks]
        found = batched(jax.tree.map(lambda *leaves: np.stack(leaves), *records), plan)
        for place, data in enumerate(records):
            assert_alike([each[place] for each in found], assembled(data, plan))


def test_known_times_may_be_more_than_the_plan_had():
    plan = jid.plan(record(np.linspace(0, 12, 301), 0.01), FORMULA, test_functions="compact")
    t = np.linspace(0, 16, 400)

    def assembled(variables):
        return parts(jid.assemble(jid.Samples({"t": t}, variables), FORMULA, plan=plan))

    variables = record(t, 0.01).variables
    assert_alike(jax.jit(assembled)(variables), assembled(variables))


def test_even_times_keep_their_derivative():
    t = np.linspace(0, 12, 101)
    data, bump = record(t), np.sin(np.pi * t / 12) ** 2
    plan = jid.plan(data, FORMULA)

    def tested(size):
        moved = jid.Samples({"t": t + size * bump}, data.variables)
        return jid.assemble(moved, FORMULA, plan=plan).G[1, 0]

    expected = (tested(1e-5) - tested(-1e-5)) / 2e-5
    assert plan.even and abs(expected) > 0.01
    np.testing.assert_allclose(jax.jit(jax.grad(tested))(0.0), expected, rtol=1e-5)


@pytest.mark.parametrize(("stride", "order"), [(2.0, 0), (3.4, 1), (7.7, 2), (30.1, 1)])
@pytest.mark.parametrize("rows", [15, 200])
def test_splines_on_even_steps_are_those_of_any_steps(stride, order, rows):
    times = np.r_[np.arange(211) / 8, 40 + np.arange(9) / 2, 50 + np.arange(95) / 4]
    labels = np.repeat([0, 1, 2], [211, 9, 95])
    line = line_of(times, labels, kept=np.arange(len(times)) < 310)
    assert line.even
    scale, rule = Scale(1.0, stride, None, rows, len(times)), QUADRATURES["high-order"]
    fast, plain = (
        SplineTests(each, scale, order, False) for each in (line, line._replace(even=False))
    )
    found, expected = (tests.matrices(rule, [order])[order].toarray() for tests in (fast, plain))
    np.testing.assert_allclose(found, expected, atol=1e-12 * abs(expected).max())
    np.testing.assert_allclose(fast.rounding, plain.rounding, rtol=1e-10)
