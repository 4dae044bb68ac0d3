"""One engine: eager calls, `jit`, `vmap`, `grad` and `scan` against each other and the truth."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import PREDATOR_PREY_TRUTH, QUADRATIC, predator_prey, samples
from scipy.integrate import solve_ivp

import jid

ORBIT = solve_ivp(
    predator_prey, (0, 60), [1, 1], "DOP853", dense_output=True, rtol=1e-13, atol=1e-13
).sol
T = np.linspace(0, 3, 400)
LOGISTIC = "dt(x) ~ x + x^2"


def logistic(t):
    return 2 / (1 + 19 * np.exp(-2 * t))


def assert_alike(eager, traced, truth):
    bounds = np.asarray(traced.certificate.error_bounds)
    np.testing.assert_array_equal(traced.certificate.status, eager.certificate.status)
    assert traced.certificate.certified.all()
    assert (np.abs(traced.coefficients - truth) <= bounds).all()
    assert (np.abs(traced.coefficients - eager.coefficients) <= 1e-3 * bounds + 1e-11).all()
    np.testing.assert_allclose(bounds, eager.certificate.error_bounds, rtol=0.2)


def test_a_batch_of_every_kind_of_series_gets_the_eager_answers():
    random = np.random.default_rng(0)
    noise, gap = 1e-3 * random.normal(size=(2, len(T))), T + 0.7 * (T > 1.5)
    uneven = np.sort(random.uniform(0, 3, len(T)))
    lost = random.random(noise.shape) < 0.1
    clocks = np.arange(len(T)) % np.array([[2], [3]]) > 0
    records = [
        (T, ORBIT(T) + noise),
        (T, np.where(lost, np.nan, ORBIT(T) + noise)),
        (T, np.where([(T > 1) & (T < 1.3), T > 2.8], np.nan, ORBIT(T) + noise)),
        (T, np.where(clocks, np.nan, ORBIT(T) + noise)),
        (gap, ORBIT(gap + 5 * (T > 1.5)) + noise),
        (uneven, ORBIT(uneven) + noise),
        (T, np.full_like(noise, np.nan)),
    ]

    def solve(t, y):
        return jid.recover(jid.assemble(samples(t, y), QUADRATIC))

    batch = jax.jit(jax.vmap(solve))(*map(np.array, zip(*records, strict=True)))
    for lane, record in enumerate(records[:-1]):
        traced = jax.tree.map(lambda leaf, lane=lane: leaf[lane], batch)
        assert_alike(solve(*record), traced, PREDATOR_PREY_TRUTH)
    assert (batch.certificate.status[-1] == jid.Status.INVALID).all()


def test_many_runs_under_jit():
    random = np.random.default_rng(1)
    runs = [
        samples(T[:n], ORBIT(T[:n] + start) + 1e-4 * random.normal(size=(2, n)))
        for start, n in enumerate(range(20, 100, 13))
    ]

    def solve(runs):
        return jid.recover(jid.assemble(runs, QUADRATIC))

    assert_alike(solve(runs), jax.jit(solve)(runs), PREDATOR_PREY_TRUTH)


def test_a_field_with_a_hole_and_a_gap_under_jit():
    x, t = np.linspace(0, 3, 70), np.r_[np.linspace(0, 0.4, 30), np.linspace(0.7, 1, 25)]
    u = sum(np.outer(np.sin(k * x + k), np.exp(-(0.3 * k**2 + 1) * t)) for k in (1, 2, 3))
    u += 1e-4 * np.random.default_rng(0).normal(size=u.shape)
    u[30:34, 10:13] = np.nan

    def solve(u):
        data = jid.Samples({"x": x, "t": t}, {"u": u})
        return jid.recover(jid.assemble(data, "dt(u) ~ dx(u, 2) + u"))

    eager = solve(u)
    assert_alike(eager, jax.jit(solve)(u), np.array([[0.3], [-1]]))
    np.testing.assert_allclose(eager.coefficients[:, 0], [0.3, -1], atol=2e-3)


@pytest.mark.parametrize("tests", ["sines", 30])
def test_sines_serve_a_record_with_gaps(tests):
    kept = np.abs(T - 1.5) > 0.2
    y = ORBIT(T + 5 * (T > 1.5))
    y[0, 77] = np.nan
    fit = jid.identify(samples(T[kept], y[:, kept]), QUADRATIC, test_functions=tests)
    found = np.column_stack([equation.coefficients for equation in fit.equations])
    assert fit.certified
    np.testing.assert_allclose(found, PREDATOR_PREY_TRUTH, atol=1e-5)


def test_a_plan_carries_a_held_input_and_a_smoothed_slope_into_traced_code():
    random, step = np.random.default_rng(0), T[1]
    f, x = np.repeat(random.normal(size=len(T)), 20)[: len(T)], np.zeros(len(T))
    for k in range(len(T) - 1):
        x[k + 1] = np.exp(-2 * step) * x[k] - 1.5 * np.expm1(-2 * step) * f[k]
    y = np.sin(3 * T) + 1e-3 * random.normal(size=len(T))
    formula, data = "dt(x) ~ x + f + y*dt(y)", samples(T, [x, f, y], "xfy")
    plan = jid.plan(data, formula, inputs=["f"])
    assert (plan.switched, round(plan.timings[0].lag, 1), len(plan.smoothing)) == (("f",), -0.5, 1)

    def solve(data, plan=None):
        return jid.recover(jid.assemble(data, formula, inputs=["f"], plan=plan))

    free, traced = solve(data), jax.jit(solve)(data, plan)
    assert_alike(solve(data, plan), traced, np.array([[-2], [3], [0]]))
    np.testing.assert_allclose(traced.coefficients, free.coefficients, atol=1e-6)
    # Only without a plan may the residual show that the kinks of x are no noise.
    assert (free.certificate.error_bounds < traced.certificate.error_bounds).all()
    with pytest.raises(ValueError, match="another formula"):
        jid.assemble(data, "dt(x) ~ x", plan=plan)
    with pytest.raises(ValueError, match="no missing value"):
        solve(samples(T, [np.where(T[9] == T, np.nan, x), f, y], "xfy"), plan)
    with pytest.raises(TypeError, match="known values"):
        jax.jit(lambda data: jid.plan(data, formula))(data)


def test_derivatives_through_a_record_with_holes_match_finite_differences():
    random = np.random.default_rng(0)
    x, direction = logistic(T) + 0.01 * random.normal(size=len(T)), random.normal(size=len(T))
    x[[50, 200, 201, 202, 203, 204]] = np.nan

    def outputs(amount):
        found = jid.recover(jid.assemble(samples(T, [x + amount * direction]), LOGISTIC))
        checks = found.certificate
        return jnp.r_[found.coefficients[:, 0], checks.residual, checks.condition]

    slopes = (outputs(1e-8) - outputs(-1e-8)) / 2e-8
    np.testing.assert_allclose(jax.jit(jax.jacrev(outputs))(0.0), slopes, rtol=1e-4)


def test_compression_keeps_the_answer_and_its_first_two_derivatives():
    random = np.random.default_rng(0)
    G, b, change = random.normal(size=(3, 40, 3))

    def solve(amount, smaller):
        system = jid.LinearSystem(G + amount * change, b[:, 0], b_error=2.0)
        found = jid.recover(jid.compress(system) if smaller else system)
        return jnp.r_[found.coefficients, found.certificate.residual]

    plain = [solve(amount, False) for amount in (-1e-4, 0.0, 1e-4)]
    np.testing.assert_allclose(solve(0.0, True), plain[1], rtol=1e-12)
    second = jax.jit(jax.jacfwd(jax.jacfwd(lambda amount: solve(amount, True))))(0.0)
    np.testing.assert_allclose(second, (plain[0] - 2 * plain[1] + plain[2]) / 1e-8, atol=1e-6)


def test_what_has_no_derivative_refuses_one():
    G = np.random.default_rng(0).normal(size=(9, 2))

    def certificate(scale):
        return jid.recover(jid.LinearSystem(G, scale * G[:, 0], b_error=0.1)).certificate

    for name in ("error_bounds", "clearance"):
        with pytest.raises(RuntimeError, match=f"{name} has no derivative"):
            jax.grad(lambda scale, name=name: getattr(certificate(scale), name).sum())(1.0)
    assert np.isnan(jax.jvp(lambda s: certificate(s).error_bounds, (1.0,), (1.0,))[1]).all()


def test_a_compressed_system_is_the_carry_of_a_scan():
    times = 0.01 * np.arange(4_000).reshape(40, 100)
    chunks = ORBIT(times.ravel()) + 0.01 * np.random.default_rng(0).normal(size=(2, times.size))
    chunks = chunks.reshape(2, *times.shape).swapaxes(0, 1)
    plan = jid.plan(samples(times[0], chunks[0]), QUADRATIC)

    def system(t, y):
        return jid.assemble(samples(t, y), QUADRATIC, plan=plan)

    def step(seen, chunk):
        return jid.compress(jid.stack([seen, system(*chunk)])), None

    first = jid.compress(system(times[0], chunks[0]))
    online = jid.recover(jax.lax.scan(step, first, (times[1:], chunks[1:]))[0])
    whole = jid.recover(jid.stack(list(map(system, times, chunks))))
    assert_alike(whole, online, PREDATOR_PREY_TRUTH)


def test_a_float32_program_can_call_jid_inside_enable_x64():
    with jax.enable_x64(False):
        x = jnp.asarray(logistic(T))
        with pytest.raises(RuntimeError, match=r"with jax.enable_x64\(True\)"):
            samples(T, [x])
        with jax.enable_x64(True):
            found = jid.recover(jid.assemble(samples(T, [x]), LOGISTIC))
        assert x.dtype == np.float32
        assert (np.abs(np.asarray(found.coefficients)[:, 0] - [2, -1]) < 1e-5).all()
