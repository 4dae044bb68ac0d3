import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import pytest
from helpers import APART, oscillator, samples, trajectory
from scipy.linalg import block_diag

import jid
from jid.experiment_design.linear_fit import criterion_of
from jid.runtime.devices import Devices

matplotlib.use("Agg")

KEY = jax.random.key(0)
BOX = jid.limit_box(-1.0, 1.0)


def quadratic(points):
    """Regression on 1, x and x², whose optimal designs are known exactly."""
    G = points[:, None] ** np.arange(3)
    return jid.LinearSystem(G, G @ np.array([1.0, 2.0, 3.0]), terms=["1", "x", "x^2"])


def assert_points(best, expected, scale=1.0):
    np.testing.assert_allclose(np.sort(np.ravel(best.input)) / scale, expected, atol=0.02)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"criterion": "D"}, [-1, 0, 1]),
        ({"criterion": "A"}, [-1, 0, 0, 1]),
        ({"criterion": "E"}, [-1, 0, 0, 0, 1]),
        ({"terms": ["x^2"], "noise": 0.1}, [-1, 0, 0, 1]),
        ({"criterion": lambda system: -(jid.phi(system) ** 2)}, [-1, 0, 1]),
        ({"criterion": "D", "optimizer": optax.sgd(0.2)}, [-1, 0, 1]),
    ],
    ids=["D", "A", "E", "one coefficient", "own criterion", "own optimiser"],
)
def test_classical_optimal_designs_are_found_from_a_degenerate_start(options, expected):
    best = jid.design(quadratic, np.zeros(len(expected)), project=BOX, key=KEY, **options)
    assert_points(best, expected)
    assert best.certificate.certified
    assert best.value == np.nanmin(best.history)
    if "noise" in options:
        assert best.predicted_error[2] == pytest.approx(0.1, rel=0.01)


def test_the_condition_number_is_the_certificates():
    best = jid.design(quadratic, np.zeros(4), project=BOX, key=KEY, criterion="condition")
    assert np.exp(best.value) == pytest.approx(best.certificate.condition, rel=1e-6)
    assert (
        best.certificate.condition
        < jid.recover(quadratic(np.linspace(-1, 1, 4))).certificate.condition
    )


def test_the_default_does_not_depend_on_units_even_from_one_start_at_zero():
    plain, tiny, huge = (
        jid.design(
            lambda x, scale=scale: quadratic(x / scale),
            np.zeros(3),
            project=jid.limit_amplitude(scale),
            key=KEY,
            starts=1,
        ).input
        / scale
        for scale in (1.0, 1e-9, 1e9)
    )
    np.testing.assert_allclose(np.sort(plain), [-1, 0, 1], atol=0.1)
    np.testing.assert_allclose([tiny, huge], [plain, plain], atol=0.01)


def test_a_start_that_determines_nothing_is_no_measure_of_the_gain():
    lone, several = (
        jid.design(quadratic, np.zeros(3), project=jid.limit_rms(1.0), key=KEY, starts=starts)
        for starts in (1, 8)
    )
    assert lone.certificate.certified and "times better" not in str(lone)
    gain = np.exp(np.median(several.history[0]) - several.value)
    assert 1 < gain < 1e3 and f"{gain:.3g} times better" in str(several)


def test_noise_may_be_a_share_of_the_reading_or_only_a_kind():
    options = {"project": jid.limit_box(0.0, 1.0), "key": KEY, "terms": ["x^2"]}
    sized, kind = (
        jid.design(quadratic, np.zeros(3), noise=noise, **options)
        for noise in ("2%", "proportional")
    )
    exact = quadratic(sized.input)
    expected = np.linalg.norm(np.linalg.inv(exact.G) * 0.02 * exact.b, axis=1)
    np.testing.assert_allclose(sized.predicted_error, expected, rtol=1e-4)
    np.testing.assert_allclose(np.sort(kind.input), np.sort(sized.input), atol=1e-3)
    assert kind.predicted_error is None


def test_shots_are_designed_together_or_to_complete_the_data_in_hand():
    options = {"project": BOX, "key": KEY, "criterion": "D"}
    assert_points(jid.design(quadratic, np.zeros(1), shots=3, **options), [-1, 0, 1])
    given = quadratic(np.array([-1.0, 1.0]))
    assert_points(jid.design(quadratic, np.ones(1), given=given, **options), [0])


def test_starts_that_blow_up_are_dropped():
    def fragile(points):
        return quadratic(jnp.where(points[0] > 0.2, jnp.nan, points))

    best = jid.design(fragile, np.full(3, 0.5), project=BOX, key=KEY, criterion="D")
    assert best.dropped == np.isnan(best.history[0]).sum() > 0
    assert_points(best, [-1, 0, 1])
    with pytest.raises(RuntimeError, match="Every start blew up"):
        jid.design(fragile, np.ones(3), project=jid.limit_box(0.5, 1.0), key=KEY, criterion="D")


def test_a_hopeless_dictionary_is_called_so():
    best = jid.design(quadratic, np.zeros(2), project=BOX, key=KEY, steps=5)
    assert best.verdict == jid.Verdict.NO_INPUT
    assert "No input identifies" in str(best)


def test_the_trend_is_followed_under_exploding_gradients():
    def rugged(x):
        size = jnp.exp(-jnp.sum((x - 0.5) ** 2) + 1e-3 * jnp.sin(1e12 * x).sum())
        return jid.LinearSystem(size * jnp.ones((1, 1)), np.ones(1))

    best = jid.design(rugged, -np.ones(4), project=BOX, key=KEY, criterion="D")
    assert best.chaotic
    np.testing.assert_allclose(best.input, 0.5, atol=0.1)


def test_an_ensemble_is_served_on_average():
    def shifted(centre, x):
        return jid.LinearSystem(jnp.exp(-((x - centre) ** 2))[None], np.ones(1))

    members = [jax.tree_util.Partial(shifted, np.array(centre)) for centre in (-0.2, 0.3, 0.8)]
    best = jid.design(jid.Ensemble(members), np.ones(1), project=BOX, key=KEY, criterion="D")
    assert_points(best, [0.3])


def test_a_forcing_keeps_its_limits_and_its_predicted_error_comes_true():
    def duffing(t, state, force):
        return [state[1], force(t) - 0.2 * state[1] - state[0] - state[0] ** 3]

    experiment = jid.ODEExperiment(
        duffing,
        "(dt(v) - f) ~ poly(u, v, degree=3)",
        ("u", "v"),
        (0, 10),
        setup=lambda force: (jnp.zeros(2), force),
        signals={"f": lambda t, state, force: force(t)},
        samples=301,
    )
    rest = jid.FourierSeries(np.zeros(6), np.zeros(6), 10.0)
    options = {"project": jid.limit_amplitude(0.5), "limits": {"u": (-0.6, 0.7)}, "noise": 1e-4}
    best = jid.design(experiment, rest, key=KEY, steps=50, **options)
    push = jax.jit(lambda t: best.input(t))
    t, (u, _) = trajectory(lambda t, s: duffing(t, s, push), [0, 0], 10, 20_001, 1e-10)
    assert -0.6 <= u.min() < -0.55
    assert 0.65 < u.max() <= 0.7
    assert np.abs(best.input(t)).max() <= 0.5

    (readings,) = (exact := experiment(best.input)).readings
    weights, random = np.asarray(exact.uncertainty.weights)[:, None], np.random.default_rng(0)
    noisy = {name: readings.values[name] + 1e-4 * random.normal(size=(2_000, 301)) for name in "uv"}
    columns = weights * np.asarray(jax.jit(jax.vmap(lambda v: readings.columns(v)))(noisy))
    found = np.array([np.linalg.lstsq(each[:, :-1], each[:, -1:])[0] for each in columns])
    np.testing.assert_allclose(found.std(axis=0), best.predicted_error, rtol=0.07)


def test_the_criteria_of_several_dictionaries_are_those_of_the_block_diagonal():
    t = np.linspace(0, 4, 201)
    data = samples(t, [2 * np.sin(t), 2 * np.cos(t)])
    parts = [jid.assemble(data, formula, test_functions=20) for formula in APART]
    values = np.linalg.svd(block_diag(*(part.G for part in parts)), compute_uv=False)
    system = jid.assemble(data, APART, test_functions=20).with_readings(())
    weighted = block_diag(*(system.uncertainty.weights[:, None] * part.G for part in parts))
    expected = {
        "D": -np.log(values).mean(),
        "A": np.log(np.linalg.norm(1 / values)),
        "E": -np.log(values.min()),
        "condition": np.log(np.linalg.cond(weighted / np.linalg.norm(weighted, axis=0))),
    }
    found = jax.jit(lambda system: {name: criterion_of(name, system) for name in expected})(system)
    assert jax.tree.map(float, found) == pytest.approx(expected, rel=1e-8)


def test_a_design_for_several_dictionaries_predicts_each_ones_errors():
    experiment = jid.ODEExperiment(oscillator, APART, ("x", "y"), (0, 10), samples=201)
    best = jid.design(experiment, np.zeros(2), project=BOX, key=KEY, noise=1e-4, steps=15)
    assert best.certificate.certified.all()
    # Against a fixed noise, the widest orbit is best.
    np.testing.assert_allclose(np.abs(best.input), 1.0, atol=0.02)

    (readings,) = (exact := experiment(best.input)).readings
    weights, random = np.asarray(exact.uncertainty.weights)[:, None], np.random.default_rng(0)
    noisy = {name: readings.values[name] + 1e-4 * random.normal(size=(2_000, 201)) for name in "xy"}
    columns = weights * np.asarray(jax.jit(jax.vmap(lambda v: readings.columns(v)))(noisy))
    spread = np.zeros((5, 2))
    for target, terms in enumerate([[0, 1, 2], [1, 3, 4]]):
        found = [np.linalg.lstsq(each[:, terms], each[:, 5 + target])[0] for each in columns]
        spread[terms, target] = np.std(found, axis=0)
    np.testing.assert_allclose(best.predicted_error, spread, rtol=0.07)


def test_a_model_simulates_the_fit_and_scatters_like_it():
    t, exact = trajectory(lambda t, x: np.sin(t) - 2 * x, [1.0], 6, 301)
    draws = 1e-2 * np.random.default_rng(0).normal(size=(60, 301))
    fits = [
        jid.identify(samples(t, [exact[0] + e, np.sin(t)], "xf"), "dt(x) ~ x + f") for e in draws
    ]
    actual = np.std([fit.equations[0].coefficients for fit in fits], axis=0)
    ensemble = jid.Model(fits[0]).ensemble(
        (0, 6), lambda x: (x, {"f": jnp.sin}), key=KEY, members=60
    )
    drawn = np.std([member.field.values for member in ensemble.members], axis=0)
    assert (np.abs(np.log(drawn / actual)) < np.log(3)).all()
    simulated = ensemble.members[0].simulate(1.0, samples=301).variables["x"]
    np.testing.assert_allclose(simulated, exact[0], atol=0.02)


def test_projections_cap_what_they_name():
    series = jid.FourierSeries(*np.random.default_rng(0).normal(size=(2, 7)), period=3.0)
    t = np.linspace(0, 3, 30_000, endpoint=False)
    assert np.sqrt(np.mean(jid.limit_rms(0.3)(series)(t) ** 2)) == pytest.approx(0.3)
    assert 0.299 < np.abs(jid.limit_amplitude(0.3)(series)(t)).max() <= 0.3
    np.testing.assert_array_equal(jid.limit_rms(99.0)(series).sines, series.sines)
    boxed = jid.limit_box({"a": 0.0, "b": [-1, 2]}, 3.0)({"a": -4.0, "b": np.array([9.0, 0.0])})
    assert (boxed["a"], boxed["b"].tolist()) == (0, [3, 2])


@pytest.mark.parametrize("held", [False, True])
def test_projections_hold_together_in_any_order(held):
    numbers, t = np.random.default_rng(0).normal(size=(2, 7)), np.linspace(0, 3, 30_001)
    signal = jid.HeldLevels(numbers[0], 0.4, 0.2) if held else jid.FourierSeries(*numbers, 3.0)
    limits = jid.limit_amplitude(0.3), jid.limit_rms(0.2), jid.limit_slew(1.0), jid.at_rest()
    u = np.asarray(jax.jit(lambda signal: jid.limit_all(*limits)(signal)(t))(signal))
    assert abs(u).max() <= 0.3 and np.mean(u**2) <= 0.04 and abs(u[[0, -1]]).max() < 1e-12
    assert abs(np.diff(u)).max() / t[1] == pytest.approx(1.0, rel=2e-3)


def test_many_starts_go_in_chunks_under_xla(monkeypatch):
    monkeypatch.setenv("JID_VECTOR_CODE", "0")
    options = {"project": BOX, "key": KEY, "criterion": "D", "starts": 40, "steps": 3}
    whole, sizes, run = jid.design(quadratic, np.zeros(3), **options), [], Devices.run

    def counted(self, function, shared, batch, options):
        sizes.append(len(jax.tree.leaves(batch)[0]))
        return run(self, function, shared, batch, options)

    monkeypatch.setattr("jid.runtime.batched._CPU_LANES", 8)
    monkeypatch.setattr(Devices, "run", counted)
    np.testing.assert_allclose(jid.design(quadratic, np.zeros(3), **options).history, whole.history)
    assert set(sizes) == {8}


def test_plots_show_the_results():
    best = jid.design(quadratic, np.zeros(3), project=BOX, key=KEY, criterion="D", steps=10)
    assert jid.plot_design(best).lines[-1].get_ydata()[-1] == pytest.approx(1)
    study = jid.monte_carlo(quadratic, jid.Gaussian(np.zeros(3)), 50, key=KEY)
    assert len(jid.plot_study(study).lines[-1].get_xdata()) == study.certified.sum()
    spectrum = jid.plot_spectrum(jid.recover(quadratic(np.array([1.0, 1.0, 2.0]))).certificate)
    assert [len(line.get_xdata()) for line in spectrum.lines] == [2, 1]
    # Four points at x, x, y and 0.31 are degenerate where two of the three values meet.
    tall = jid.plot_phi(quadratic, (-1, 1), (-1, 1.1), lambda x, y: jnp.array([x, x, y, 0.31]))
    x, y = tall.lines[0].get_data()
    assert len(x) > 200
    assert np.abs([x - y, x - 0.31, y - 0.31]).min(axis=0).max() < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "Z"}, "one of error, A, D, E, condition"),
        ({"terms": ["y"]}, "some of 1, x, x\\^2"),
        ({"limits": {"u": (1, 0)}}, "in that order"),
        ({"limits": {"u": (0, 1)}}, "readings are none"),
        ({"project": lambda x: x[:1]}, "shapes"),
        ({"start": np.full(3, np.nan)}, "finite"),
    ],
)
def test_bad_designs_get_a_clear_error(options, message):
    with pytest.raises(ValueError, match=message):
        jid.design(**{"experiment": quadratic, "start": np.ones(3), "key": KEY} | options)
