"""Maximum likelihood against SciPy's single shooting, started at the truth."""

import jax
import numpy as np
import pytest
from helpers import lorenz, predator_prey, samples, trajectory
from scipy.integrate import odeint
from scipy.optimize import least_squares
from scipy.signal import cont2discrete, lfilter

import jid

FORMULAS = ["dt(x) ~ x + x*y", "dt(y) ~ y + x*y"]
TRUTH = np.array([3.0, -1, -6, 1])
T, STATES = trajectory(predator_prey, [1, 1], 5, 400)


def joined(fit, name="coefficients"):
    return np.concatenate([getattr(equation, name) for equation in fit.equations])


def refined(data, formulas=FORMULAS, **options):
    return jid.refine(jid.identify(data, formulas, test_functions="compact"), data, **options)


def test_several_runs_with_holes_and_unequal_noise_match_scipy():
    def simulated(unknowns):
        a, b, c, d, *starts = unknowns
        field = lambda s, t: [a * s[0] + b * s[0] * s[1], c * s[1] + d * s[0] * s[1]]  # noqa: E731
        return np.array(
            [
                odeint(field, s, T[:200], rtol=1e-12, atol=1e-12).T
                for s in np.reshape(starts, (2, 2))
            ]
        )

    random, noise = np.random.default_rng(0), np.array([[0.5], [0.05]])
    start = np.r_[TRUTH, 1, 1, 4, 2]
    measured = simulated(start) + noise * random.normal(size=(2, 2, 200))
    measured[:, 1, 50::7] = np.nan
    best = least_squares(
        lambda z: np.nan_to_num((simulated(z) - measured) / noise).ravel(), start, "3-point"
    )
    covariance = np.linalg.inv(best.jac.T @ best.jac)[:4, :4]
    errors = np.sqrt(np.diag(covariance))
    runs = [samples(T[:200], run) for run in measured]
    stated, estimated = refined(runs, noise={"x": 0.5, "y": 0.05}), refined(runs)
    assert stated.refined and stated.certified
    assert np.abs((joined(stated) - best.x[:4]) / errors).max() < 0.05
    np.testing.assert_allclose(joined(stated, "standard_errors"), errors, rtol=0.01)
    assert np.abs((stated.covariance - covariance) / np.outer(errors, errors)).max() < 0.02
    assert np.abs((joined(estimated) - best.x[:4]) / errors).max() < 0.3
    np.testing.assert_allclose(joined(estimated, "standard_errors"), errors, rtol=0.1)


def test_a_long_chaotic_record():
    t, states = trajectory(lorenz, [-8, 10, 27], 40, 2_001, rtol=1e-10)
    data = samples(t, states + np.random.default_rng(0).normal(size=states.shape))
    fit = refined(data, ["dt(x) ~ x + y", "dt(y) ~ x + y + x*z", "dt(z) ~ z + x*y"])
    errors = np.abs(joined(fit) - [-10, 10, 28, -1, -1, -8 / 3, 1])
    assert (errors < 4 * joined(fit, "standard_errors")).all()
    # Scaling a variable keeps the form of the equations, and only the noise fixes that scale.
    floor = 28 * np.hypot.reduce(1 / np.linalg.norm(states[:2], axis=1))
    assert floor < fit["dt(y)"].standard_errors[0] < 1.5 * floor


def test_a_forced_second_order_equation_from_position_alone():
    def position(unknowns):
        m, c, k, cubic, *start = unknowns

        def field(t, s):
            return [s[1], (np.cos(4 * t) - c * s[1] - k * s[0] - cubic * s[0] ** 3) / m]

        return trajectory(field, start, 8, 400, rtol=1e-11)[1][0]

    t, truth = np.linspace(0, 8, 400), [2, 0.4, 20, 9, 1, 0]
    q = position(truth) + 0.02 * np.random.default_rng(0).normal(size=400)
    best = least_squares(lambda z: (position(z) - q) / 0.02, truth, diff_step=1e-6)
    errors = np.sqrt(np.diag(np.linalg.inv(best.jac.T @ best.jac)))[:4]
    fit = refined(samples(t, [q, np.cos(4 * t)], "qf"), "f ~ dt(q, 2) + dt(q) + q + q^3")
    assert np.abs((joined(fit) - best.x[:4]) / errors).max() < 0.05
    np.testing.assert_allclose(joined(fit, "standard_errors"), errors, rtol=0.1)
    assert jid.Fit.from_dict(fit.to_dict()).refined


def scores_of(records, formulas, truth, **options):
    """Errors over standard errors, once every bound is seen to hold."""
    fits = [refined(data, formulas, **options) for data in records]
    errors = np.array([joined(fit) - truth for fit in fits])
    assert (np.abs(errors) <= [joined(fit, "error_bounds") for fit in fits]).all()
    return errors / [joined(fit, "standard_errors") for fit in fits]


NOISES = {
    "white": lambda white: white,
    "correlated": lambda white: lfilter([0.3], [1, -0.8], white),
    "shared by the sensors": lambda white: 0.5 * (white[0] + 0.3 * white),
    "in a burst": lambda white: white * np.where(T < 0.5, 1.0, 0.1),
}


@pytest.mark.parametrize("kind", NOISES)
def test_intervals_cover_and_bounds_hold(kind):
    whites = np.random.default_rng(0).normal(size=(30, *STATES.shape))
    records = [samples(T, STATES + 0.3 * NOISES[kind](white)) for white in whites]
    assert np.std(scores_of(records, FORMULAS, TRUTH)) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    ("input_noise", "disturbance", "stated"), [(0.3, 0, None), (0.3, 0, {"u": 0.3}), (0, 0.3, None)]
)
def test_a_noisy_input_or_a_disturbance_counts(input_noise, disturbance, stated):
    t, random = np.arange(4_000) * 0.01, np.random.default_rng(0)
    u, tank = np.sin(t) + np.sin(0.37 * t), cont2discrete(([2.0], [1, 0.7]), 0.01, "foh")

    def record():
        x = lfilter(tank[0][0], tank[1], u + disturbance * random.normal(size=t.size))[::8]
        errors = [[0.05], [input_noise]] * random.normal(size=(2, x.size))
        return samples(t[::8], np.array([x, u[::8]]) + errors, "xu")

    scores = scores_of([record() for _ in range(25)], "dt(x) ~ x + u", [-0.7, 2], noise=stated)
    assert np.std(scores) == pytest.approx(1, abs=0.3)


def test_correlated_noise_widens_the_bounds_beyond_what_it_does_to_the_errors():
    """Such a residual may also come from a missing term."""
    white, margins = np.random.default_rng(0).normal(size=STATES.shape), {}
    for kind in ("white", "correlated"):
        data = samples(T, STATES + 0.1 * NOISES[kind](white))
        fit = jid.refine(jid.identify(data, FORMULAS), data)
        assert fit.certified and fit.refined
        margins[kind] = joined(fit, "error_bounds") / joined(fit, "standard_errors")
    assert (margins["correlated"] > 2 * margins["white"]).all()


def test_a_pruned_fit_earns_no_bounds_that_assume_its_terms():
    data = samples(T, STATES + 0.1 * np.random.default_rng(0).normal(size=STATES.shape))
    weak = jid.identify(data, "dt(x), dt(y) ~ poly(x, y, degree=2)", select=True)
    fit = jid.refine(weak, data)
    assert fit.refined and [e.status for e in fit.equations] == [e.status for e in weak.equations]
    assert (joined(fit, "error_bounds") >= joined(weak, "error_bounds")).all()


def test_bounds_cover_a_drift_of_many_standard_errors():
    t, random = np.linspace(0, 10, 4_000), np.random.default_rng(0)
    drifts = 2 * (t / 10) ** np.tile([[1], [2]], (4, 1))
    errors = 0.01 * (drifts + random.normal(size=drifts.shape))
    records = [samples(t, [1 / (1 + 99 * np.exp(-t)) + error], "x") for error in errors]
    assert np.abs(scores_of(records, "dt(x) ~ x + x^2", [1, -1])).max() > 6


def test_records_of_sixteen_levels_whose_steps_do_not_overlap():
    t = np.linspace(0, 10, 1_501)
    data = samples(t, np.round(15 * np.exp([-t, t / 2 - 5])))
    fit = refined(data, ["dt(x) ~ x", "dt(y) ~ y"])
    assert fit.refined and joined(fit) == pytest.approx([-1, 0.5], rel=0.02)


@pytest.mark.filterwarnings("ignore:The refinement did not converge")
def test_a_limit_cycle_is_never_certified():
    t = np.linspace(0, 20, 400)
    for seed in range(4):
        noise = 0.02 * np.random.default_rng(seed).normal(size=(2, 400))
        data = samples(t, np.array([np.sin(t), np.cos(t)]) + noise)
        fit = refined(data, ["dt(x) ~ y + x + x*(x^2 + y^2)", "dt(y) ~ x"])
        assert fit.equations[0].status == jid.Status.NOT_IDENTIFIABLE


def test_a_failure_is_said_and_keeps_the_weak_fit():
    data = samples(T, STATES + 0.1 * np.random.default_rng(0).normal(size=STATES.shape))
    weak = jid.identify(data, ["dt(x) ~ x*y + y*x", FORMULAS[1]], test_functions="compact")
    with pytest.warns(RuntimeWarning, match="did not converge"):
        fit = jid.refine(weak, data)
    assert not fit.refined
    assert fit.to_dict() == weak.to_dict()
    assert "did not converge" in str(fit)


@pytest.mark.parametrize("on_samples", [True, False])
def test_an_input_that_switches(on_samples):
    t, random = np.arange(0, 60, 0.02), np.random.default_rng(0)
    for _ in range(4):
        times, levels = np.sort(random.uniform(0, 59, 15)), random.normal(size=16)
        times = t[np.searchsorted(t, times)] if on_samples else times
        pairs = zip(np.diff(levels, prepend=0), np.r_[0, times], strict=True)
        x = sum(-1.5 * jump * np.expm1(-2 * np.maximum(t - at, 0)) for jump, at in pairs)
        u = levels[np.searchsorted(times, t, side="right")]
        fit = refined(samples(t, [x + 0.04 * random.normal(size=len(t)), u], "xu"), "dt(x) ~ x + u")
        errors = np.abs(joined(fit) - [-2, 3])
        assert (errors <= np.minimum(joined(fit, "error_bounds"), 0.05)).all()


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacrev])
def test_a_traced_call_is_refused(transform):
    weak = jid.identify(samples(T, STATES), FORMULAS)
    with pytest.raises(TypeError, match="outside jit, vmap and grad"):
        transform(lambda gain: jid.refine(weak, samples(T, gain * STATES)))(np.ones(1))


@pytest.mark.parametrize(("rate", "samples", "floor"), [(8, 101, 0), (20, 301, 1e-3), (1, 301, 0)])
def test_noise_that_grows_with_the_reading_counts_in_a_brief_transient(rate, samples, floor):
    t, truth, scores = np.linspace(0, 10, samples), np.array([-rate, -3.0]), []
    x = rate / ((rate / 2 + 3) * np.exp(rate * t) - 3)
    for noise in np.random.default_rng(0).normal(size=(12, samples)):
        data = jid.Samples({"t": t}, {"x": x + (0.02 * x + floor) * noise})
        fit = jid.refine(jid.identify(data, "dt(x) ~ x + x^2"), data)["dt(x)"]
        assert np.all(abs(fit.coefficients - truth) <= fit.error_bounds)
        scores.append((fit.coefficients - truth) / fit.standard_errors)
    # The median size of a standard normal is 0.67.
    assert 0.25 < np.median(np.abs(scores)) < 1.5


@pytest.mark.parametrize("wave", [0.05, 0.9], ids=["cannot rule out", "show"])
def test_bounds_cover_a_hold_of_a_smooth_input_that_the_data(wave):
    t, decay = np.arange(200.0), np.exp(-0.3)
    u = 3 + np.sin(wave * t) + np.sin(0.57 * wave * t)
    x = lfilter([0, (1 - decay) / 0.3], [1, -decay], u, zi=[10.0])[0]
    data = samples(t, [x + 0.002 * np.random.default_rng(0).normal(size=t.size), u], "xu")
    fit = jid.refine(jid.identify(data, "dt(x) ~ x + u", inputs=["u"]), data)["dt(x)"]
    assert fit.refined and np.all(abs(fit.coefficients - [-0.3, 1]) < fit.error_bounds)
    assert fit.error_bounds.max() < 0.5


@pytest.mark.parametrize(
    ("updates", "integral", "noise"),
    [(20, 1, 1e-3), (20, 1, 1e-4), (2, 1, 1e-4), (1, 0, 1e-8)],
    ids=["fast", "fast and precise", "twice a sample", "held and exact"],
)
def test_bounds_hold_under_a_controller_whose_setpoint_jumps(updates, integral, noise):
    random, step = np.random.default_rng(3), 0.05 / updates
    x, total, log = 0.0, 0.0, []
    for setpoint in np.repeat(random.normal(size=6), 100 * updates):
        reading = x + noise * random.normal()
        total += step * (setpoint - reading)
        log.append((reading, u := setpoint - reading + integral * total))
        x += (1 - np.exp(-step)) * (2 * u - x)
    data = samples(0.05 * np.arange(600), np.transpose(log[::updates]), "xu")
    weak = jid.identify(data, "dt(x) ~ x + u", inputs=["u"])
    for fit in (weak["dt(x)"], jid.refine(weak, data)["dt(x)"]):
        assert np.all(abs(fit.coefficients - [-1, 2]) < fit.error_bounds)
        assert fit.error_bounds.max() < 1
