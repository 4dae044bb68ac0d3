"""Fields that jump or have kinks in time: shared steps onto those, and derivatives by them."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jid
from jid.integrate.switches import Switches
from jid.montecarlo.attempt import Attempt
from jid.montecarlo.inputs import Inputs
from jid.montecarlo.trials import Trials
from jid.ode.experiment import survey
from jid.ode.grid import block_steps, grid_of
from jid.runtime.devices import Devices

RANDOM = np.random.default_rng(0)
KNOTS = np.r_[-1.0, np.sort(RANDOM.uniform(-1, 5, 11)), 5.0]
LEVELS = RANDOM.normal(size=len(KNOTS))
SPLINE = diffrax.CubicInterpolation(
    jnp.array(KNOTS), diffrax.backward_hermite_coefficients(jnp.array(KNOTS), jnp.array(LEVELS))
)
FORCINGS = {
    "interp": (lambda t: jnp.interp(t, KNOTS, LEVELS), KNOTS[1:-1]),
    "cubic": (lambda t: SPLINE.evaluate(t), KNOTS[1:-1]),
    "held": (jid.HeldLevels(LEVELS[:3], 1.5), [0.0, 1.5, 3.0, 4.5]),
    "square": (lambda t: jnp.sign(jnp.sin(2 * t)), np.pi / 2 * np.arange(4)),
    "sawtooth": (lambda t: (t + 1.2) % 2, [0.8, 2.8, 4.8]),
    "pulse": (lambda t: 100.0 * ((t > 2) & (t < 2.001)), [2, 2.001]),
    "ramp": (lambda t: jax.lax.cond(t > 1, lambda: abs(t - 3), lambda: 0 * t), [1, 3]),
    "phase": (lambda t: jnp.arctan2(jnp.sin(t), jnp.cos(t)), [0, np.pi]),
    "choice": (lambda t: 1.0 * jnp.argmin(jnp.array([t, 1.0, 4 - t])), [1, 3]),
    "copysign": (lambda t: jnp.copysign(1.0, t - 2), [2]),
    "smooth": (jnp.sin, []),
}


def driven(force, **options):
    def field(t, y, args):
        return jnp.array([y[1], force(t) - 0.2 * y[1] - y[0] ** 3])

    signals = {"f": lambda t, y, args: force(t)}
    formula = "dt(v) ~ f + v + x^3"
    return jid.ODEExperiment(field, formula, ("x", "v"), (-1, 5), signals=signals, **options)


@pytest.mark.parametrize("name", FORCINGS)
def test_the_switches_of_a_forcing_are_found(name):
    force, expected = FORCINGS[name]
    experiment = driven(force)
    switches = Switches(experiment.flow([1.0, 0.0]))
    assert switches.exist() == bool(len(expected))
    found = np.asarray(jax.jit(lambda: switches.within(experiment.span, 32))())
    np.testing.assert_allclose(np.unique(found[found < np.inf].round(12)), expected, atol=1e-8)


def test_a_threshold_on_the_state_is_no_switch_in_time():
    experiment = jid.ODEExperiment(lambda t, y, _: -abs(y - t), "dt(x) ~ x", ["x"], (0, 1))
    assert not Switches(experiment.flow([1.0])).exist()


@pytest.mark.parametrize(
    ("name", "samples"), [("interp", None), ("held", None), ("sawtooth", None), ("cubic", 2_001)]
)
def test_a_study_shares_steps_that_end_at_the_switches(name, samples):
    experiment = driven(FORCINGS[name][0], samples=samples)
    inputs = Inputs(jid.Gaussian(np.zeros(2)), jax.random.key(0))
    runner = Trials(Attempt(experiment, None, "qr"), inputs, Devices.chosen(), None, 64)
    outcome = runner.outcomes(runner.attempts[0])
    assert runner.attempts[0].steps.knots is not None and outcome.accepted.mean() > 0.8
    recovery = jax.tree.map(lambda x: x[outcome.accepted], outcome.recovery)
    errors = abs(recovery.coefficients[..., 0] - [1, -0.2, -1])
    assert (errors <= recovery.certificate.error_bounds[..., 0]).all()
    assert np.median(errors) < (1e-5 if samples else 1e-10)


@pytest.mark.parametrize("knots", [(0.3,), (0.5, 1.0, 1.5), (1e-9, 0.7, 0.70001), (2 / 3, 4 / 3)])
def test_a_grid_integrates_across_its_knots_and_knows_its_symmetry(knots):
    grid = grid_of(2.0, 5, 1, 4, block_steps(), 0.0, knots)
    times, weights = grid.starts[:4, :, 0].ravel(), grid.weights[:4].ravel()
    steps = np.searchsorted(knots, times) * np.exp(times)
    np.testing.assert_allclose(weights @ steps, np.sum(np.exp(2) - np.exp(knots)), rtol=1e-14)
    assert np.isin(knots, grid.starts[:4]).all() and (grid.lengths >= -1e-15).all()
    assert grid.mirrored == np.allclose(np.add(knots, knots[::-1]), 2)


def test_a_state_and_an_integral_move_with_a_switching_time():
    """Each state has a switch of its own, in another spelling."""

    def field(t, y, lags):
        gates = [
            t > lags[0],
            (1 + jnp.sign(t**2 - lags[1] ** 2)) / 2,
            jnp.floor(t / lags[2]),
            jnp.searchsorted(jnp.array([lags[3], 9.0]), t),
        ]
        return -0.7 * y * jnp.array(gates)

    lags, options = np.array([1.53, 1.71, 1.94, 2.2]), {"test_functions": 4}
    experiment = jid.ODEExperiment(
        field,
        "dt(a) ~ a + b + c + d",
        list("abcd"),
        (0, 3),
        setup=lambda x: (jnp.ones(4), x),
        **options,
    )

    def results(lags):
        states = experiment.simulate(lags, 31).variables
        return jnp.array([states[name][-1] for name in "abcd"]), experiment(lags).G[0]

    states, integrals = jax.jacrev(results)(lags)
    close = {"rtol": 1e-9, "atol": 1e-10}
    np.testing.assert_allclose(states, np.diag(0.7 * np.exp(-0.7 * (3 - lags))), **close)
    nodes, weights = np.polynomial.legendre.leggauss(20)
    since = np.outer((nodes + 1) / 2, 3 - lags)
    exact = weights @ (np.sin(np.pi * (lags + since) / 3) * 0.7 * np.exp(-0.7 * since))
    np.testing.assert_allclose(integrals, np.diag(exact * (3 - lags) / 2), **close)


def test_a_mechanism_moves_with_its_switching_time_in_both_modes():
    model, t = jid.Mechanism("dt(x) = -k*x*(1 + sign(t - lag))/2"), np.linspace(0, 3, 31)

    def path(lag):
        return model.simulate({"k": 0.7, "lag": lag, "x(0)": 1.0}, t)["x"]

    exact = (t > 1.53) * 0.7 * np.exp(-0.7 * (t - 1.53))
    np.testing.assert_allclose(jax.jacfwd(path)(1.53), exact, atol=1e-7)
    np.testing.assert_allclose(jax.grad(lambda lag: path(lag)[-1])(1.53), exact[-1], rtol=1e-7)


def test_more_knots_than_blocks_are_passed_over_where_they_hardly_matter():
    times = np.linspace(0, 3, 100_001)
    experiment = jid.ODEExperiment(
        lambda t, y, _: jnp.interp(t, times, np.cos(times)) + 0 * y,
        "dt(x) ~ x",
        ["x"],
        (0, 3),
        rtol=1e-6,
    )
    found = experiment.simulate([0.0], 11).variables["x"]
    np.testing.assert_allclose(found, np.sin(times[::10_000]), atol=1e-6)


def test_a_state_and_an_integral_move_with_a_threshold_on_the_state():
    """The level falls at a rate of one down to the threshold, and then at three."""
    experiment = jid.ODEExperiment(
        lambda t, y, threshold: jnp.where(y > threshold, -1.0, -3.0),
        "dt(x) ~ f",
        ["x"],
        (0, 2),
        setup=lambda input: (input[:1], input[1]),
        signals={"f": lambda t, y, threshold: y[0] > threshold},
        test_functions=3,
    )

    def results(input):
        return experiment.simulate(input, 11).variables["x"][-1], experiment(input).G[0, 0]

    state, integral = jax.jacrev(results)(np.array([1.0, 0.27]))
    np.testing.assert_allclose(state, [3, -2], rtol=1e-9)
    np.testing.assert_allclose(integral, np.sin(np.pi * 0.73 / 2) * np.array([1, -1]), rtol=1e-9)


@pytest.mark.parametrize("pull", [jnp.sign, lambda x: jnp.clip(9 * x, -1, 1)], ids=["jump", "kink"])
def test_a_threshold_takes_few_blocks_and_keeps_the_energy(pull):
    experiment = jid.ODEExperiment(
        lambda t, y, _: [y[1], -pull(y[0])], "dt(x) ~ v", ["x", "v"], (0, 60)
    )
    last, _ = survey(experiment, np.array([1.0, 0.0]), 1e-12)
    x, v = last.y
    width = 0 if pull is jnp.sign else 1 / 9
    energy = v**2 / 2 + (abs(x) - width / 2 if abs(x) > width else x**2 / 2 / width)
    np.testing.assert_allclose(energy, 1 - width / 2, rtol=1e-10)
    # It passes zero 21 times. Closing in by refusals alone takes over 40 blocks for each.
    assert last.attempts < 100 + 21 * 16
