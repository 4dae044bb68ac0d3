import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import APART, APART_TRUTH, PREDATOR_PREY_TRUTH, QUADRATIC, oscillator, predator_prey
from scipy.stats import binomtest

import jid
from jid import Verdict
from jid.paper.odes import lorenz
from jid.runtime.vector import kernel

KEY = jax.random.key(0)
TRUTH = np.array([1.0, -2.0, 0.5])


def probe(input):
    """A cubic without its constant, sampled at the points of the input."""
    G = input[:, None] ** np.arange(1, 4)
    return jid.LinearSystem(G, G @ TRUTH)


def assert_honest(study, truth):
    holds = np.abs(study.coefficients - truth) <= study.certificate.error_bounds
    assert holds[~study.failed].all()


@pytest.fixture(scope="module")
def lorenz_study():
    experiment, sampler, _ = lorenz()
    return jid.monte_carlo(experiment, sampler, 600, key=KEY)


def test_almost_every_start_identifies_lorenz(lorenz_study):
    truth = lorenz().truth
    assert lorenz_study.coefficients.shape == (600, 10, 3)
    assert lorenz_study.verdict == Verdict.ALMOST_EVERY_INPUT
    assert lorenz_study.certified.all()
    assert np.median(np.abs(lorenz_study.coefficients - truth).max(axis=(1, 2))) <= 1e-9
    assert_honest(lorenz_study, truth)


def test_a_start_on_the_axis_is_unlucky(lorenz_study):
    assert lorenz_study.diagnose(np.array([0.0, 0.0, 1.0])) == "unlucky"
    assert lorenz_study.diagnose(np.array([1.0, 0.0, 1.0])) == "identifies"


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows with each program that XLA compiles, and with each of vector code."""
    events, translate = [], kernel.translate

    def listen(name, *_, **__):
        events.extend([name] * ("backend_compile" in name))

    monkeypatch.setattr(
        kernel, "translate", lambda graph: events.append("LLVM") or translate(graph)
    )
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_a_second_study_compiles_nothing(lorenz_study, compilations):
    first, sampler, key = lorenz().experiment, jid.Gaussian(np.ones(3), 5.0), jax.random.key(1)
    longer = jid.ODEExperiment(first.field, first.formula, ("x", "y", "z"), (1.0, 56.0))
    compilations.clear()
    for experiment in (first, longer):
        assert jid.monte_carlo(experiment, sampler, 300, key=key).certified.all()
    assert compilations == []


def test_a_noisy_study_is_calibrated_and_a_sweep_compiles_once(compilations):
    exact, _, truth = lorenz()
    sampler, keys = jid.Gaussian([-8.0, 7.0, 27.0]), list(jax.random.split(KEY, 3))
    cases = [(10.0, 0.1), (10.0, 0.001), (13.0, 0.05)]
    for key, (end, noise) in zip(keys, cases, strict=True):
        options = exact.field, exact.formula, ("x", "y", "z"), (0.0, end)
        experiment = jid.ODEExperiment(*options, samples=1_001)
        compilations.clear()
        study = jid.monte_carlo(experiment, sampler, 500, key=key, noise=noise)
        assert bool(compilations) == (key is keys[0])
        used = abs(study.coefficients - truth) / study.certificate.error_bounds
        assert study.certified.all() and used.max() < 1 and np.median(used) > 0.02


@pytest.mark.parametrize("end", [5.0, 60.0], ids=["throughout", "in a brief transient"])
def test_the_draws_of_a_noisy_trial_scatter_as_fresh_noise_does(end):
    def logistic(t, x, _):
        return x - x**2

    experiment = jid.ODEExperiment(logistic, "dt(x) ~ x + x^2", ("x",), (0, end), samples=1_001)
    clean = experiment(jnp.array([0.05]))
    noisy = jax.jit(jax.vmap(lambda key: jid.add_noise(clean, 1e-4, key).with_readings(())))
    systems, truth = noisy(jax.random.split(KEY, 400)), np.array([1.0, -1.0, -1.0])
    real = np.concatenate([systems.G, systems.b], axis=-1) @ truth
    drawn = np.asarray(systems.uncertainty.draws[0]) @ truth
    assert np.mean(drawn**2) == pytest.approx(np.mean(real**2), rel=0.15)
    # Sixteen draws give a standard error to about 18 %.
    moves = [np.linalg.norm(own @ np.linalg.pinv(clean.G).T, axis=0) for own in (drawn, real)]
    np.testing.assert_allclose(moves[0] / np.sqrt(len(drawn)), moves[1] / np.sqrt(400), rtol=0.5)


def test_a_share_of_b_scatters_the_coefficients_by_the_exact_variance(compilations, tmp_path):
    points = np.array([0.2, 0.5, 1.0, 2.0, 4.0, -3.0])
    system, fixed = probe(points), jid.Gaussian(points, 0.0)
    for share in (2, 5):
        compilations.clear()
        study = jid.monte_carlo(probe, fixed, 4_000, key=KEY, noise=f"{share}%")
        assert bool(compilations) == (share == 2)
        exact = np.linalg.norm(np.linalg.pinv(system.G) * system.b * share / 100, axis=1)
        np.testing.assert_allclose(study.std.ravel(), exact, rtol=0.05)
        assert_honest(study, TRUTH)
    options = {"key": KEY, "checkpoint": tmp_path / "study.npz"}
    jid.monte_carlo(probe, fixed, 8, noise="2%", **options)
    assert jid.monte_carlo(probe, fixed, 8, noise="2%", **options).resumed == 8
    with pytest.raises(ValueError, match="checkpoint of another study"):
        jid.monte_carlo(probe, fixed, 8, noise=0.02, **options)


def test_a_share_of_each_reading_has_that_variance_and_bounds_that_hold():
    experiment = jid.ODEExperiment(
        lambda t, x, _: -x * jnp.array([1.0, 0.5]),
        "dt(x), dt(y) ~ x + y",
        ("x", "y"),
        (0, 6),
        samples=1_001,
    )
    clean, noise = experiment(jnp.array([50.0, 2.0])), {"x": "2%", "y": 0.01}
    noisy = jid.add_noise(clean, noise, KEY)
    before, after = (system.readings[0].values for system in (clean, noisy))
    for name, deviation in {"x": 0.02 * before["x"], "y": 0.01}.items():
        assert np.std((after[name] - before[name]) / deviation) == pytest.approx(1, rel=0.1)
    study = jid.monte_carlo(experiment, jid.Gaussian([50.0, 2.0], 0.1), 200, key=KEY, noise=noise)
    assert study.certified.mean() > 0.95
    assert_honest(study, np.diag([-1.0, -0.5]))


@pytest.mark.parametrize("noise", ["constant", {"x": "proportional"}])
def test_noise_without_a_size_cannot_be_drawn(noise):
    with pytest.raises(ValueError, match="leaves the size to a fit"):
        jid.monte_carlo(probe, jid.Gaussian(np.zeros(5)), 8, key=KEY, noise=noise)
    with pytest.raises(ValueError, match="leaves the size to a fit"):
        jid.add_noise(probe(np.arange(5.0)), noise, KEY)


def test_a_sampled_trial_has_the_columns_of_its_record():
    experiment = jid.ODEExperiment(predator_prey, QUADRATIC, ("x", "y"), (0, 5), samples=401)
    study = jid.monte_carlo(experiment, jid.Gaussian([1.0, 1.0], 0.1), 2, key=KEY)
    system = jid.assemble(experiment.simulate(study.inputs[0]), QUADRATIC, test_functions="sines")
    np.testing.assert_allclose(experiment(study.inputs[0]).G, system.G, atol=1e-11)
    np.testing.assert_allclose(study.coefficients[0], jid.recover(system).coefficients, atol=1e-7)


def test_inputs_and_results_do_not_depend_on_the_chunks():
    sampler = jid.Gaussian(np.zeros(5))
    studies = [
        jid.monte_carlo(probe, sampler, trials, key=KEY, chunk_size=size, noise=1e-3)
        for trials, size in [(50, 7), (90, None)]
    ]
    np.testing.assert_array_equal(studies[0].inputs, studies[1].inputs[:50])
    np.testing.assert_allclose(studies[0].inputs[17], sampler(jax.random.fold_in(KEY, 17)))
    np.testing.assert_allclose(studies[0].coefficients, studies[1].coefficients[:50], atol=1e-10)


def test_an_input_may_be_a_key_of_either_style():
    def experiment(key):
        return probe(jax.random.normal(key, (5,)))

    for key in (KEY, jax.random.PRNGKey(0)):
        study = jid.monte_carlo(experiment, lambda key: key, 70, key=key)
        np.testing.assert_allclose(study.coefficients, np.tile(TRUTH, (70, 1)), rtol=1e-9)


def test_noise_on_b_gives_the_variance_of_least_squares():
    points = np.linspace(1, 2, 30)
    study = jid.monte_carlo(probe, jid.Gaussian(points, 0.0), 2_000, key=KEY, noise=1e-3)
    expected = 1e-3 * np.linalg.norm(np.linalg.pinv(probe(points).G), axis=1)
    np.testing.assert_allclose(study.coefficients.std(axis=0), expected, rtol=0.06)
    assert study.certified_share > 0.99
    assert_honest(study, TRUTH)


def test_blow_ups_are_counted_apart_and_hard_trials_stay_accurate():
    # x′ = x² − x blows up before T exactly when x₀ > 1/(1 − e⁻ᵀ).
    experiment = jid.ODEExperiment(lambda t, x, _: x**2 - x, "dt(x) ~ x + x^2", ["x"], (0, 3))

    def heavy_tailed(key):
        return 0.5 + jax.random.t(key, 1.0)

    study = jid.monte_carlo(experiment, heavy_tailed, 500, key=KEY)
    np.testing.assert_array_equal(study.failed, study.inputs > 1 / (1 - np.exp(-3)))
    assert 50 < study.failed.sum() == study.counts["invalid"]
    assert study.certified_share == 1
    assert study.verdict == Verdict.ALMOST_EVERY_INPUT
    assert np.abs(study.coefficients[~study.failed] - [[-1], [1]]).max() < 1e-7
    assert_honest(study, [[-1], [1]])


def test_random_forcings_and_parameters_come_from_a_tree_of_samplers():
    experiment = jid.ODEExperiment(
        lambda t, x, args: args["force"](t) - args["rate"] * x,
        "dt(x) ~ x + f",
        ["x"],
        (0, 5),
        setup=lambda input: (0.0, input),
        signals={"f": lambda t, x, args: args["force"](t)},
    )
    samplers = {"force": jid.gaussian_process((0, 5), 0.5), "rate": jid.Gaussian(2.0, 0.3)}
    study = jid.monte_carlo(experiment, samplers, 70, key=KEY, chunk_size=32)
    np.testing.assert_allclose(study.coefficients[:, 0, 0], -study.inputs["rate"], rtol=1e-9)
    np.testing.assert_allclose(study.coefficients[:, 1, 0], 1.0, rtol=1e-9)


def test_no_single_run_identifies_an_oscillator_but_two_do():
    experiment = jid.ODEExperiment(oscillator, QUADRATIC, ("x", "y"), (0, 200))
    sampler = jid.Gaussian(np.zeros(2))
    study = jid.monte_carlo(experiment, sampler, 100, key=KEY)
    assert study.verdict == Verdict.NO_INPUT
    assert (study.certificate.rank == 5).all()
    shots = jid.fewest_shots(experiment, sampler, key=KEY)
    assert (shots.count, shots.ranks) == (2, (5, 6))


def test_each_equation_may_have_a_dictionary_of_its_own():
    experiment = jid.ODEExperiment(oscillator, APART, ("x", "y"), (0, 10))
    sampler = jid.Gaussian(np.ones(2), 0.2)
    for noise, accuracy in ((None, 1e-11), (1e-4, 1e-4)):
        study = jid.monte_carlo(experiment, sampler, 16, key=KEY, noise=noise, chunk_size=16)
        assert study.certified.all() and study.verdict == Verdict.ALMOST_EVERY_INPUT
        assert_honest(study, APART_TRUTH)
        np.testing.assert_allclose(study.mean, APART_TRUTH, atol=accuracy)
    table = study.to_dataframe().filter(like="coefficient")
    assert table.shape == (16, 6) and "coefficient[dt(x) ~ x]" not in table
    np.testing.assert_allclose(table["coefficient[dt(y) ~ x]"], -1, atol=1e-3)


def test_one_dependent_dictionary_decides_the_verdict_and_the_shots():
    formulas = ["dt(x) ~ 1 + y + x^2 + y^2", "dt(y) ~ x + y"]
    experiment = jid.ODEExperiment(oscillator, formulas, ("x", "y"), (0, 10))
    sampler = jid.Gaussian(np.zeros(2))
    study = jid.monte_carlo(experiment, sampler, 16, key=KEY, chunk_size=16)
    assert study.verdict == Verdict.NO_INPUT
    assert (study.certificate.certified == [False, True]).all()
    shots = jid.fewest_shots(experiment, sampler, key=KEY)
    assert (shots.count, shots.ranks) == (2, (5, 6))


def test_measurement_noise_goes_on_the_states():
    experiment = jid.ODEExperiment(predator_prey, QUADRATIC, ("x", "y"), (0, 3), samples=301)
    sampler = jid.Gaussian([2.0, 2.0], 0.1)
    errors = []
    for noise in (1e-4, 1e-2):
        study = jid.monte_carlo(experiment, sampler, 64, key=KEY, noise=noise)
        assert study.verdict == Verdict.ALMOST_EVERY_INPUT
        assert_honest(study, PREDATOR_PREY_TRUTH)
        errors.append(np.median(np.abs(study.coefficients - PREDATOR_PREY_TRUTH)))
    assert errors[1] / errors[0] == pytest.approx(100, rel=0.2)


@pytest.mark.parametrize(
    ("experiment", "noise", "verdict"),
    [
        (lambda x: probe(x[:2]), None, Verdict.NO_INPUT),
        (lambda x: probe(x[:2]), 1e-3, Verdict.NO_INPUT),
        (lambda x: probe(1 + 1e-8 * x), None, Verdict.ILL_CONDITIONED),
        (lambda x: probe(jnp.maximum(x, 0)), None, Verdict.INCONCLUSIVE),
        (lambda x: probe(x * jnp.nan), None, Verdict.INCONCLUSIVE),
        (lambda x: jid.LinearSystem(probe(x).G, jnp.ones(5)), None, Verdict.INCONCLUSIVE),
    ],
    ids=["too few", "too few, noisy", "nearly equal", "not analytic", "failing", "misfit"],
)
def test_verdicts(experiment, noise, verdict):
    study = jid.monte_carlo(experiment, jid.Gaussian(np.zeros(5)), 100, key=KEY, noise=noise)
    assert study.verdict == verdict
    assert f"Verdict: {verdict}" in str(study)
    if not study.failed.all():
        exact = binomtest(int(study.certified.sum()), 100).proportion_ci(0.9)
        assert study.confidence_interval(0.9) == pytest.approx(tuple(exact))


def test_the_search_for_shots_counts_them_or_stops_at_a_true_dependency():
    def symmetric(vector):
        rows, columns = np.triu_indices(5)
        basis = np.zeros((15, 5, 5))
        basis[np.arange(15), rows, columns] = basis[np.arange(15), columns, rows] = 1
        return jid.LinearSystem((basis @ vector).T, basis.sum(axis=0) @ vector)

    def repeated(x):
        return jid.LinearSystem(probe(x[:1]).G[:, [0, 1, 1]], x[:1])

    sampler = jid.Gaussian(np.zeros(5))
    assert jid.fewest_shots(symmetric, sampler, key=KEY).ranks == (5, 9, 12, 14, 15)
    stalled = jid.fewest_shots(repeated, sampler, key=KEY)
    assert (stalled.count, stalled.ranks, stalled.stalled) == (None, (1, 2, 2), True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "trials must be a whole number"),
        ({"key": 0}, "jax.random.key"),
        ({"sampler": np.zeros(3)}, "A sampler is a function"),
        ({"experiment": lambda x: x}, "returns a jid.LinearSystem"),
        ({"noise": -1.0}, "negative"),
    ],
)
def test_bad_studies_get_a_clear_error(options, message):
    usual = {"experiment": probe, "sampler": jid.Gaussian(np.zeros(5)), "key": KEY}
    with pytest.raises((ValueError, TypeError), match=message):
        jid.monte_carlo(**usual | options)


def test_a_run_that_only_settles_early_is_no_exact_dependency():
    def spring(t, state, args):
        return [state[1], -4 * (state[0] - 1) - 3 * state[1]]

    # Swept sines would see enough of the start.
    experiment = jid.ODEExperiment(
        spring, "dt(v) ~ 1 + x + v", ("x", "v"), (0, 10_000), test_functions=50
    )
    study = jid.monte_carlo(experiment, jid.Gaussian([2.0, 0.0], 0.3), 8, key=KEY)
    assert study.verdict == "ill_conditioned" and "Shorten the span" in study.reason


def test_noise_passes_through_a_derivative_inside_a_term():
    def drag(t, state, args):
        return [state[1], -4 * state[0] - 0.3 * state[1] * abs(state[1])]

    formula = "dt(x, 2) ~ x + dt(x)*abs(dt(x))"
    experiment = jid.ODEExperiment(drag, formula, ("x", "v"), (0, 10), samples=200)
    study = jid.monte_carlo(experiment, jid.Gaussian([2.0, 0.0], 0.3), 64, key=KEY, noise=0.003)
    assert study.certified.all()
    bounds = study.certificate.error_bounds
    assert (abs(study.coefficients - [[-4], [-0.3]]) < bounds).all() and bounds.max() < 0.3


def test_a_study_whose_every_trial_noise_spoils_is_inconclusive():
    def field(t, x, _):
        return 0.1 - jnp.sqrt(x)

    experiment = jid.ODEExperiment(field, "dt(x) ~ 1 + sqrt(x)", ("x",), (0, 5), samples=201)
    study = jid.monte_carlo(experiment, jid.Gaussian([1.0], 0.05), 16, key=KEY, noise=0.2)
    assert study.verdict == "inconclusive" and "domain" in study.reason


def test_noise_under_vmap_keeps_its_bounds_whether_or_not_the_sines_are_swept():
    def setup(rate):
        return jnp.array([1.0, 0.0]), rate

    def field(t, y, rate):
        return rate * jnp.array([y[1], -y[0]])

    spring = jid.ODEExperiment(
        field, "dt(x) ~ x + v", ("x", "v"), (0, 10), setup=setup, samples=801
    )
    run = jax.jit(jax.vmap(lambda w, key: jid.recover(jid.add_noise(spring(w), 1e-3, key))))
    for rates in (np.array([1.0, 2.0]), np.array([1.0, 40.0])):
        found = run(rates, jax.random.split(KEY))
        errors = abs(found.coefficients.reshape(2, 2) - np.outer(rates, [0, 1]))
        bounds = found.certificate.error_bounds.reshape(2, 2)
        assert (errors <= bounds).all() and (bounds < 0.05 * rates[:, None]).all()


def test_a_key_gives_several_shots_the_same_noise_and_slope_traced_or_not():
    cubic = jid.ODEExperiment(lambda t, x, _: -(x**3), "dt(x) ~ x^3", ("x",), (0, 2), samples=41)

    def rate(start):
        shots = jid.stack([cubic(start[None]), cubic(-0.5 * start[None])])
        return jid.recover(jid.add_noise(shots, "10%", KEY)).coefficients.sum()

    value, slope = jax.jit(lambda x: jax.jvp(rate, (x,), (1.0,)))(1.0)
    below, above = (rate(np.asarray(1.0 + step)) for step in (-1e-6, 1e-6))
    np.testing.assert_allclose([value, slope], [(below + above) / 2, (above - below) / 2e-6], 1e-5)


def test_the_order_of_a_records_columns_does_not_change_its_noise():
    t = np.linspace(0, 5, 100)
    columns = {"y": np.sin(t), "x": np.cos(t)}
    first, second = (
        jid.add_noise(jid.assemble(jid.Samples({"t": t}, x), "dt(y) ~ x"), 0.01, KEY)
        for x in (columns, dict(sorted(columns.items())))
    )
    np.testing.assert_array_equal(first.b, second.b)
    with pytest.raises(ValueError, match="batch of systems"):
        jid.add_noise(jax.tree.map(lambda x: x[None], probe(np.arange(5.0))), 0.01, KEY)
