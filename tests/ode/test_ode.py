import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    LORENZ,
    LORENZ_TRUTH,
    PREDATOR_PREY_TRUTH,
    QUADRATIC,
    lorenz,
    oscillator,
    predator_prey,
    trajectory,
)
from scipy.integrate import quad

import jid
from jid.integrate.scalarize import scalarized

XY = ("x", "y")


def spring(t, state, cubic):
    return [state[1], -state[0] - cubic * state[0] ** 3]


def checked_error(system, truth):
    recovery = jid.recover(system)
    error = np.abs(recovery.coefficients - truth)
    assert recovery.certificate.certified.all()
    assert (error <= recovery.certificate.error_bounds).all()
    return error.max()


def test_lorenz_at_the_papers_settings():
    system = jid.ODEExperiment(lorenz, LORENZ, ("x", "y", "z"), (0.0, 40.0))([1, 1, 1])
    assert system.G.shape == (50, 10)
    assert checked_error(system, LORENZ_TRUTH) <= 1e-10


def test_entries_are_the_integrals_along_the_exact_solution():
    formula = "dt(x) ~ x^2 + x*dt(y) + t"
    system = jid.ODEExperiment(oscillator, formula, XY, (1.0, 4.0))((np.sin(1), np.cos(1)))
    integrands = [lambda t: np.sin(t) ** 2, lambda t: -(np.sin(t) ** 2), lambda t: t, np.cos]
    expected = [
        [
            quad(lambda s, f=f: f(s + 1), 0, 3, weight="sin", wvar=k * np.pi / 3)[0]
            for f in integrands
        ]
        for k in range(1, 51)
    ]
    np.testing.assert_allclose(np.column_stack([system.G, system.b]), expected, atol=1e-11)


def test_the_span_differentiates():
    def entry(span):
        decay = jid.ODEExperiment(lambda t, x, _: -x, "dt(x) ~ x", ["x"], span, test_functions=2)
        return decay(1.0).b[0, 0]

    def exact(span):
        length = span[1] - span[0]
        return -np.pi * length * (1 + jnp.exp(-length)) / (length**2 + np.pi**2)

    span = jnp.array([0.5, 2.0])
    np.testing.assert_allclose(jax.jacfwd(entry)(span), jax.grad(exact)(span), rtol=1e-9)


def test_simulated_samples_match_scipy():
    data = jid.ODEExperiment(predator_prey, QUADRATIC, XY, (0, 5)).simulate([1, 1], samples=333)
    t, states = trajectory(predator_prey, [1, 1], 5, 333)
    np.testing.assert_allclose(data.axes["t"], t)
    np.testing.assert_allclose(list(data.variables.values()), states, rtol=1e-9)


@pytest.mark.parametrize(
    ("solver", "accuracy"),
    [
        (diffrax.Tsit5(), 1e-8),
        (diffrax.Heun(), 1e-2),
        (diffrax.KenCarp4(), 1e-6),
        (diffrax.HalfSolver(diffrax.Euler()), 1e-1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_solver_gives_bounds_that_hold(solver, accuracy):
    experiment = jid.ODEExperiment(predator_prey, QUADRATIC, XY, (0, 3), solver=solver)
    assert checked_error(experiment([3.0, 1.0]), PREDATOR_PREY_TRUTH) < accuracy


def test_a_stiff_system_needs_an_implicit_solver_and_says_so():
    def robertson(t, state, args):
        a, b, c = state
        return [-0.04 * a + 1e4 * b * c, 0.04 * a - 1e4 * b * c - 3e7 * b**2, 3e7 * b**2]

    setting = robertson, "dt(c) ~ a + b^2", ("a", "b", "c"), (0, 1e3)
    implicit = jid.ODEExperiment(*setting, solver=diffrax.Kvaerno5(), max_steps=20_000)
    assert checked_error(implicit([1, 0, 0]), np.array([[0], [3e7]])) < 3e7 * 1e-6
    with pytest.raises(RuntimeError, match="Kvaerno5"):
        jid.ODEExperiment(*setting, max_steps=20_000).simulate([1, 0, 0])


def test_terms_that_nearly_cancel_in_a_stiff_system_are_no_exact_dependency():
    def enzyme(t, state, args):
        s, c = state
        return [-1e4 * s * (1 - c) + 1e4 * c, 1e4 * s * (1 - c) - 10_000.01 * c]

    experiment = jid.ODEExperiment(
        enzyme, "dt(c) ~ s + c + s*c", ("s", "c"), (0, 500), solver=diffrax.Kvaerno5()
    )
    study = jid.monte_carlo(
        experiment, jid.Gaussian(np.array([3.0, 0]), 0.1), 4, key=jax.random.key(0)
    )
    errors = np.abs(study.coefficients[..., 0] - [1e4, -10_000.01, -1e4])
    assert study.certified.all()
    assert (errors <= study.certificate.error_bounds[..., 0]).all()


@pytest.mark.parametrize(("cubic", "verdict"), [(0.0, "no_input"), (1e-6, "ill_conditioned")])
def test_a_loose_tolerance_makes_no_dependency_exact(cubic, verdict):
    experiment = jid.ODEExperiment(
        spring,
        "dt(x) ~ y + 1 + x^2 + y^2",
        XY,
        (0, 9),
        args=cubic,
        solver=diffrax.Heun(),
        rtol=1e-3,
    )
    study = jid.monte_carlo(experiment, jid.Gaussian(np.ones(2), 0.1), 4, key=jax.random.key(0))
    assert not study.certified.any() and study.verdict == verdict


def test_samples_that_miss_a_relaxations_jumps_give_no_false_bound():
    def field(t, state, args):
        x, y = state
        return [y, 800 * (1 - x * x) * y - x]

    formula, solver = "dt(y) ~ poly(x, y, degree=3)", diffrax.Kvaerno5()
    experiment = jid.ODEExperiment(field, formula, XY, (0, 1_500), solver=solver)
    truth = [{"y": 800, "x^2*y": -800, "x": -1}.get(term, 0) for term in experiment.terms]
    for start in (1.8, 1.9, 2.0, 2.1):
        (found,) = jid.identify(experiment.simulate([start, 0.0], 4_097), formula).equations
        assert (np.abs(found.coefficients - truth) <= found.error_bounds).all()


def test_a_stiff_pull_to_a_circle_is_an_exact_dependency():
    def field(t, state, args):
        x, y = state
        return [y + 1e4 * x * (1 - x * x - y * y), -x + 1e4 * y * (1 - x * x - y * y)]

    experiment = jid.ODEExperiment(field, QUADRATIC, XY, (0, 20), solver=diffrax.Kvaerno5())
    assert jid.recover(experiment([1.0, 0.0])).certificate.rank == 5


def test_the_input_may_mix_state_forcing_and_parameters():
    def field(t, state, args):
        force = args["force"](t) - args["stiffness"] * state["u"] - state["u"] ** 3
        return {"v": force - 0.2 * state["v"], "u": state["v"]}

    experiment = jid.ODEExperiment(
        field,
        "f ~ dt(u, 2) + dt(u) + u + u^3",
        states=("v", "u"),
        span=(0, 10),
        setup=lambda input: ({"u": input["start"], "v": 0.0}, input),
        signals={"f": lambda t, state, args: args["force"](t)},
    )
    force = jid.gaussian_process((0, 10), length_scale=1.0)(jax.random.key(0))
    system = jax.jit(experiment)({"start": 0.3, "force": force, "stiffness": 1.7})
    assert checked_error(system, np.array([[1], [0.2], [1.7], [1]])) < 1e-11


def test_fast_signals_jumps_and_blow_ups_each_get_their_due_in_one_batch():
    def field(t, state, args):
        x, y = state
        return [y, args[0] * jnp.sign(t - 1.234) - args[1] * x + args[2] * x**3 - 0.01 * y]

    experiment = jid.ODEExperiment(
        field, "dt(y) ~ sign(t - 1.234) + x + x^3 + y", XY, (0, 10), setup=lambda p: ([1, 0], p)
    )
    inputs = np.array([[0, 1e4, -1e3], [2, 1, -1], [0, 0, 1]])
    batch = jax.vmap(lambda input: jid.recover(experiment(input)))(inputs)
    truth = np.c_[inputs * [1, -1, 1], [-0.01] * 3][..., None]
    assert batch.certificate.status.ravel().tolist() == [0, 0, 3]
    assert (np.abs(batch.coefficients - truth) <= batch.certificate.error_bounds)[:2].all()
    assert batch.certificate.error_bounds[:2].max() < 1e-4


@pytest.mark.parametrize("units", [(1.0, 1.0), (1e-9, 1e9)])
def test_a_conserved_quantity_costs_a_rank_in_any_units(units):
    def field(t, state, units):
        return [state[1] * units[0] / units[1], -state[0] * units[1] / units[0]]

    system = jid.ODEExperiment(field, QUADRATIC, XY, (0, 300), args=units)([units[0], 0.0])
    certificate = jid.recover(system).certificate
    assert certificate.rank == 5
    assert (certificate.status == jid.Status.NOT_IDENTIFIABLE).all()


MATRIX = np.arange(16.0).reshape(4, 4) - 5


@pytest.mark.parametrize(
    "function",
    [
        lambda y: (jnp.roll(y, -1) - jnp.roll(y, 2)) * jnp.roll(y, 1) - y + 8,
        lambda y: MATRIX @ jnp.tanh(y) + y @ MATRIX - jnp.outer(y, y).sum(axis=0),
        lambda y: jnp.zeros(4).at[1].set(y[0]).at[2:].add(y[::-1][:2]),
        lambda y: jnp.where(y > 0, y[np.array([3, 3, 0, 1])], jnp.pad(jnp.diff(y), (1, 0))),
        lambda y: y[jnp.argmax(y)] * jnp.sort(y) + jnp.cumsum(y),
        lambda y: jnp.take(y, np.array([0, 9]), mode="fill", fill_value=0.0),
        lambda y: jnp.linalg.solve(MATRIX + 9 * np.eye(4), jax.nn.softplus(y)),
        lambda y: jax.lax.cond(y[0] > 0, jnp.sin, jnp.cos, y.reshape(2, 2).T) + y.mean(),
        lambda y: jax.grad(lambda q: jnp.linalg.norm(q[:2] - q[2:]) ** -1)(y),
        lambda y: jnp.interp(y, np.arange(-3.0, 4), np.arange(7.0) ** 2) + (y > 0).sum(),
    ],
)
def test_a_scalarized_field_is_the_same_function(function):
    points = np.random.default_rng(0).normal(size=(5, 4))
    found = jax.jit(jax.vmap(lambda y: jnp.array(scalarized(function, list(y)))))(points)
    np.testing.assert_allclose(found, jax.vmap(function)(points).reshape(5, -1), rtol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"span": (1, 0)}, "increasing"),
        ({"states": "xy"}, "sequence of names"),
        ({"states": ("x", "y", "z")}, "initial state has 2 entries, but states names 3"),
        ({"field": lambda t, y, args: y[:1]}, "vector field has 1 entries"),
        ({"formula": "dt(x) ~ q"}, "names that exist are x, y, t"),
        ({"solver": diffrax.Tsit5}, "must be a diffrax solver"),
        ({"solver": diffrax.SemiImplicitEuler()}, "one vector field"),
        ({"setup": lambda input: input[0]}, "return a pair"),
        ({"rtol": 0}, "rtol"),
    ],
)
def test_bad_experiments_get_a_clear_error(options, message):
    usual = {"field": oscillator, "formula": QUADRATIC, "states": XY, "span": (0, 1)}
    with pytest.raises((ValueError, TypeError), match=message):
        jid.ODEExperiment(**usual | options)(np.ones(2))
