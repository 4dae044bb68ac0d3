"""`refine` and `estimate` are one fit, and tell noise from a wrong model in one way."""

import numpy as np
import pytest
from scipy.signal import lfilter
from trajectories import SYSTEMS, fitted, record

import jid

T = np.linspace(0, 8, 321)
DECAY, TRUTH = jid.Mechanism("dt(x) = a + b*x"), [1.8, -0.6]
EXACT = 3 + 6 * np.exp(-0.6 * T)


def noise(memory, seed=0):
    white = np.random.default_rng(seed).normal(size=T.size)
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], white)


def both(values, **options):
    """For each call: its result, and its values, standard errors and bounds."""
    data = jid.Samples({"t": T}, {"x": values})
    refined = jid.refine(jid.identify(data, "dt(x) ~ 1 + x", **options), data, **options)
    found = jid.estimate(DECAY, data, **options)
    equation, named = refined["dt(x)"], (found.values, found.standard_errors, found.error_bounds)
    return (
        (
            refined,
            np.array([equation.coefficients, equation.standard_errors, equation.error_bounds]),
        ),
        (found, np.array([[numbers[name] for name in "ab"] for numbers in named])),
    )


@pytest.mark.parametrize(
    ("values", "stated"),
    [
        (EXACT + 0.02 * noise(0.0), None),
        (EXACT + 0.02 * noise(0.7), None),
        (EXACT * (1 + 0.005 * noise(0.0)), None),
        (EXACT * (1 + 0.005 * noise(0.0)), "0.5 %"),
        (EXACT * (1 + 0.005 * noise(0.0)), {"x": "Proportional"}),
        (EXACT + 0.02 * noise(0.0), "constant"),
        (EXACT + 0.02 * noise(0.0), 0.02),
    ],
)
def test_both_give_the_same_certificate(values, stated):
    (refined, one), (estimated, other) = both(values, noise=stated)
    assert refined.status == estimated.status == "certified"
    assert (abs(one[0] - other[0]) < 0.05 * other[1]).all()
    np.testing.assert_allclose(one[1:], other[1:], rtol=0.02)
    assert (abs(one[0] - TRUTH) < one[2]).all()


def test_a_stated_share_gives_the_errors_of_weighted_least_squares():
    (_, (_, errors, _)), _ = both(EXACT * (1 + 0.01 * noise(0.0)), noise="1%")
    fall = np.exp(-0.6 * T)
    by_level, by_rate = 1 - fall, 6 * T * fall
    slopes = np.column_stack([by_level / 0.6, by_rate + by_level * 3 / 0.6, fall])
    slopes /= 0.01 * EXACT[:, None]
    np.testing.assert_allclose(errors, np.sqrt(np.diag(np.linalg.inv(slopes.T @ slopes)))[:2], 0.03)


def test_a_share_of_readings_that_change_sign_is_taken_too():
    values = (EXACT - 5) * (1 + 0.01 * noise(0.0))
    for fit, (found, _, bounds) in both(values, noise="1%"):
        assert fit.certified and (abs(found - [-1.2, -0.6]) < bounds).all()


def test_noise_far_louder_than_was_stated_is_a_misfit():
    data = jid.Samples({"t": T}, {"x": EXACT + 0.02 * noise(0.0)})
    assert jid.estimate(DECAY, data, noise=0.005).status == "misfit"


def test_the_memory_of_the_noise_is_found():
    def memory(correlation, seed):
        data = jid.Samples({"t": T}, {"x": EXACT + 0.02 * noise(correlation, seed)})
        return jid.estimate(DECAY, data).summary.sensors["x"].memory

    assert np.median([memory(0.0, seed) for seed in range(3)]) == 0
    found = np.median([memory(0.7, seed) for seed in range(5)])
    assert found == pytest.approx(-T[1] / np.log(0.7), rel=0.4)


@pytest.mark.parametrize("kind", ["correlated", "disturbance", "noisy input"])
def test_estimate_certifies_the_noise_that_refine_knows(kind):
    system, random = SYSTEMS["spring"], np.random.default_rng(0)
    fits = [fitted("estimate", system, record(system, kind, random)) for _ in range(4)]
    assert sum(certified for certified, _ in fits) >= 2
    assert all((abs(found - system.truth) < bounds).all() for _, (found, _, bounds) in fits)


@pytest.mark.parametrize("name", ["cooling", "tank"])
def test_a_missing_term_is_a_misfit_or_is_covered(name):
    system, random = SYSTEMS[name], np.random.default_rng(1)
    fits = [fitted("estimate", system, record(system, "wrong model", random)) for _ in range(8)]
    assert not all(certified for certified, _ in fits)
    assert all((abs(found - system.truth) < bounds).all() for _, (found, _, bounds) in fits)


@pytest.mark.parametrize(
    "extra",
    [0.05 * np.sin(40 * T) + 0.01 * noise(0.0), 1e-4 * np.exp(-3 * T)],
    ids=["hum", "exact"],
)
def test_a_residual_that_no_noise_leaves_is_a_misfit(extra):
    assert jid.estimate(DECAY, jid.Samples({"t": T}, {"x": EXACT + extra})).status == "misfit"


def test_many_short_runs_leave_their_starts_to_the_samples():
    t, random = np.linspace(0, 3, 30), np.random.default_rng(0)
    starts, fall = random.uniform(4, 9, (40, 1)), np.exp(-0.6 * t)
    values = 3 + (starts - 3) * fall + 0.02 * random.normal(size=(40, 30))
    runs = [jid.Samples({"t": t}, {"x": x}) for x in values]
    equation = jid.refine(jid.identify(runs, "dt(x) ~ 1 + x"), runs)["dt(x)"]
    shared = [np.tile((1 - fall) / 0.6, 40), ((starts - 3) * t * fall + 5 * (1 - fall)).ravel()]
    slopes = np.column_stack([*shared, np.kron(np.eye(40), fall[:, None])]) / 0.02
    errors = np.sqrt(np.diag(np.linalg.inv(slopes.T @ slopes)))[:2]
    assert equation.status == "certified"
    np.testing.assert_allclose(equation.standard_errors, errors, rtol=0.1)


def test_both_use_every_sample_of_a_record_with_short_gaps():
    random = np.random.default_rng(0)
    t = np.sort(random.uniform(0, 8, 300))
    x = 3 + 6 * np.exp(-0.6 * t) + 0.02 * random.normal(size=t.size)
    data = jid.Samples({"t": t}, {"x": np.where(random.random(t.size) < 0.2, np.nan, x)})
    refined = jid.refine(jid.identify(data, "dt(x) ~ 1 + x"), data)["dt(x)"]
    errors = jid.estimate(DECAY, data).standard_errors
    np.testing.assert_allclose(refined.standard_errors, [errors["a"], errors["b"]], rtol=0.1)


def test_doses_that_the_model_lacks_do_not_pass_for_correlated_noise():
    x = np.exp(-0.6 * (T % 2.1)) + 0.005 * noise(0.0)
    fit = jid.estimate(jid.Mechanism("dt(x) = b*x"), jid.Samples({"t": T}, {"x": x}))
    assert fit.status == "misfit"


@pytest.mark.parametrize("seed", range(3))
def test_a_sensor_that_sees_the_steps_of_its_input_breaks_no_bound(seed):
    """refine cuts the record at those steps, and so never sees what is wrong."""
    u, kept = np.sign(np.sin(2.5 * T + 0.1)), np.exp(-2 * T[1])
    x = lfilter([0, 2 * (1 - kept)], [1, -kept], u) + 0.2 * u + 0.005 * noise(0.9, seed)
    data = jid.Samples({"t": T}, {"x": x, "u": u})
    weak = jid.identify(data, "dt(x) ~ x + u", inputs=["u"])
    refined = jid.refine(weak, data)["dt(x)"]
    assert (refined.error_bounds >= weak["dt(x)"].error_bounds).all()
    assert jid.estimate(jid.Mechanism("dt(x) = a*x + b*u", inputs=["u"]), data).status == "misfit"


def test_a_share_that_is_far_too_small_is_a_misfit_whatever_the_sign():
    data = jid.Samples({"t": T}, {"x": (EXACT - 5) * (1 + 0.01 * noise(0.0))})
    assert jid.estimate(DECAY, data, noise="0.1%").status == "misfit"


@pytest.mark.parametrize("decades", [3, 7])
def test_a_decay_over_decades_has_the_errors_of_a_line_through_its_logarithms(decades):
    rate = decades * np.log(10) / T[-1]
    data = jid.Samples({"t": T}, {"x": 5 * np.exp(-rate * T + 0.02 * noise(0.0))})
    (slope, _), covariance = np.polyfit(T, np.log(data.variables["x"]), 1, cov=True)
    refined = jid.refine(jid.identify(data, "dt(x) ~ x"), data)["dt(x)"]
    estimated = jid.estimate(jid.Mechanism("dt(x) = b*x"), data)
    error = covariance[0, 0] ** 0.5
    assert [*refined.coefficients, estimated.values["b"]] == pytest.approx(
        [slope] * 2, abs=error / 10
    )
    assert [*refined.standard_errors, estimated.standard_errors["b"]] == pytest.approx(
        [error] * 2, rel=0.05
    )
