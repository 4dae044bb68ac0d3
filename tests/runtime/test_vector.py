"""Vector code against XLA, which runs the same traced functions."""

import diffrax
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jid
from jid.montecarlo.attempt import Attempt
from jid.montecarlo.inputs import Inputs
from jid.montecarlo.trials import Trials
from jid.runtime.batched import Batched
from jid.runtime.devices import Devices
from jid.runtime.vector.kernel import Kernel
from jid.runtime.vector.primitive import vectorised

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Vector code is for a CPU.")

TRIALS = 11
RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(23, 5))


def run(function, *batch):
    closed = jax.make_jaxpr(function)(*(own[0] for own in batch))
    return Kernel(closed, [True] * len(batch))(len(batch[0]), *batch)


def index(x):
    return (4 * x.ravel()[0]).astype(int)


def collatz(x):
    def step(state):
        n, count, seen = state
        return jnp.where(n % 2, 3 * n + 1, n // 2), count + 1, seen.at[count % 9].add(n)

    return lax.while_loop(lambda s: s[0] > 1, step, (abs(index(x)) + 1, 0, jnp.zeros(9, int)))


def swapping_scan(x):
    def step(carry, row):
        first, second = carry
        return (second, first[::-1] + row.sum()), first[:2] * row[0]

    return lax.scan(step, (x, 2 * x), x, reverse=True)


def patching_loop(x):
    """Its carries are written in place: one in part, one entry by entry, and one from another."""

    def step(state):
        k, rows, total, mirror = state
        rows = lax.dynamic_update_index_in_dim(rows, rows[k - 1] + total[0], k, 0)
        return k + 1, rows, total * 0.5 + x, mirror[::-1] + total

    return lax.while_loop(lambda s: s[0] < abs(index(x)), step, (0, x, 2 * x, 3 * x))


def stages(x):
    def step(sums, share):
        return jnp.roll(sums, -1, 0) + share * jnp.sin(sums[index(x)]), None

    return lax.scan(step, x, np.linspace(0.0, 1.0, 5))[0]


def draws(x):
    key = jax.random.fold_in(jax.random.key(3), abs(index(x)))
    first, second = jax.random.split(key)
    again = jax.random.wrap_key_data(jax.random.key_data(second))
    return jax.random.normal(first, (40, 7)), jax.random.bits(again, (9,), jnp.uint32)


FUNCTIONS = {
    "loops by row": jax.vmap(lambda x: lax.while_loop(lambda y: y @ y < 9, lambda y: 1.5 * y, x)),
    "fourier": lambda x: (jnp.fft.rfft(x.ravel()).real, jnp.fft.rfft(x, axis=0).imag),
    "ties": lambda x: (jnp.argsort(x.round().ravel()), jnp.sort(jnp.where(x > 1, np.nan, x), 0)),
    "window": lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 1), "VALID"),
    "moves": lambda x: (
        x.T,
        x[::-1, 1::2],
        x.reshape(-1, 1)[3:],
        jnp.roll(x, 2, 0),
        jnp.tile(x, 2),
    ),
    "joins": lambda x: (
        jnp.stack([x, 2 * x], 1),
        jnp.vstack([x[:0], x, x[:1]]),
        *jnp.split(x, [1]),
    ),
    "pads": lambda x: (lax.pad(x, 7.0, [(-1, 2, 1), (2, 0, 0)]), jnp.pad(x[:0], 1), jnp.triu(x)),
    "own indices": lambda x: (
        x[index(x)],
        jnp.asarray(TABLE)[jnp.array([1, 5]) * index(x)],
        x.at[index(x)].get(mode="fill", fill_value=3.0),
        x.at[index(x), 1].set(9.0),
        x.at[jnp.array([0, 1, 0]) * index(x)].add(1.0),
        lax.dynamic_update_slice(x, x[:1, :2], (index(x), 1)),
        jnp.take_along_axis(x, jnp.argsort(x, 1), 1),
    ),
    "reductions": lambda x: (
        *(x.sum(0), x.max(), x.min(1), x.prod(1), (x > 0).any(0), (x > -1).all(1), x[:0].sum(0)),
        *(x.argmax(0), x.argmin(1), x.cumsum(0), lax.cummax(x, 1, reverse=True), jnp.sort(x, 0)),
    ),
    "products": lambda x: (
        *(x.T @ x, x[0] @ x[1], TABLE[:, :1] @ x[:1], jnp.einsum("ij,ik->ijk", x, x)),
        jnp.einsum("ab,cb,cd->adb", x, x, jnp.tile(x, 5)) @ jnp.tile(x.T, 3),
        jnp.tile(TABLE.T, 9)[:, : 9 * len(x)] @ jnp.tile(x, (9, 4)),
    ),
    "arithmetic": lambda x: (
        *(x**3, x**-2, abs(x) ** x, jnp.sign(x), jnp.round(3 * x), jnp.floor(x), x % 0.3),
        *(jnp.clip(x, -0.5, 0.2), jnp.tanh(x), jax.nn.sigmoid(x), jnp.arctan2(x, x[0])),
        *(
            jnp.hypot(x, 1.0),
            jnp.log1p(x * x),
            jnp.log2(x * x),
            jnp.log10(x * x),
            jnp.exp2(x),
            x.astype(jnp.float32).astype(float),
            *jnp.frexp(x),
        ),
    ),
    "integers": lambda x: (
        *((n := (4 * x).astype(int)) // index(x), n % index(x), n << abs(n), n >> 70, ~n ^ 5),
        *(n.astype(jnp.uint8) >> 2, (x * 1e300).astype(jnp.int32), n.astype(bool)),
    ),
    "not finite": lambda x: (
        *(jnp.maximum(y := jnp.log(x), 0.0), y.max(0), y.argmin(1), jnp.sort(y, 1), y.astype(int)),
        *(jnp.nan_to_num(y), jnp.isfinite(1 / jnp.floor(x)), jnp.exp(y), jnp.sin(y)),
    ),
    "searches": lambda x: (
        jnp.interp(x, np.sort(TABLE[:, 0]), TABLE[:, 1]),
        jnp.searchsorted(jnp.sort(jnp.log(x[:, 0])), jnp.log(x[0]), "left"),
        jnp.searchsorted(jnp.sort(jnp.log(x[:, 0])), jnp.log(x[0]), "right"),
    ),
    "complex": lambda x: (z := jnp.exp(1j * x) * (x + 2j) ** 2, jnp.exp(0.1 * z).imag),
    "branches": lambda x: (
        lax.switch(index(x), [jnp.sin, lambda x: x, lambda x: x @ x.T @ x], x),
        lax.cond(eqxi.unvmap_any(x[0, 0] > 9), lambda: 2 * x, lambda: x),
    ),
    "loops": lambda x: (collatz(x), swapping_scan(x), patching_loop(x), stages(x)),
    "random": draws,
    "factorisations": lambda x: (
        *jnp.linalg.qr(x),
        *jnp.linalg.qr(x.T),
        jnp.linalg.svdvals(square := x[: x.shape[1]]),
        abs(jnp.linalg.svd(square)[2]),
        jnp.linalg.solve(square, x.T),
        jax.scipy.linalg.solve_triangular(square + 5, x.T, trans="T"),
        lax.linalg.triangular_solve(square, x, lower=True, unit_diagonal=True),
    ),
}


@pytest.mark.parametrize("shape", [(3, 2), (13, 5)], ids=["registers", "memory"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_operation_agrees_with_xla(name, shape):
    batch = np.random.default_rng(1).normal(size=(TRIALS, *shape))
    wanted = jax.tree.leaves(jax.jit(jax.vmap(FUNCTIONS[name]))(batch))
    for place, (found, expected) in enumerate(
        zip(run(FUNCTIONS[name], batch), wanted, strict=True)
    ):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-12, err_msg=str(place))


@pytest.mark.parametrize(
    ("name", "points", "roundings"),
    [
        ("sin", np.sinh(np.linspace(-30, 30, 20_001)), 2),
        ("cos", np.sinh(np.linspace(-30, 30, 20_001)), 2),
        ("exp", np.linspace(-705, 709, 20_001), 2),
        ("log", np.exp(np.sinh(np.linspace(-7.28, 7.25, 20_001))), 3),
    ],
    ids=["sin", "cos", "exp", "log"],
)
def test_the_commonest_functions_are_right_over_their_whole_range(name, points, roundings):
    found, expected = run(getattr(jnp, name), points)[0], getattr(np, name)(points)
    np.testing.assert_allclose(found, expected, roundings * np.finfo(float).eps)


@pytest.mark.parametrize("shape", [(30, 17), (9, 22), (12, 12)])
def test_a_triangle_keeps_the_products_of_columns_even_if_some_repeat_or_vanish(shape):
    matrices = np.random.default_rng(0).normal(size=(TRIALS, *shape))
    matrices[1, :, 5], matrices[2, :, 6] = 0.0, matrices[2, :, 1]
    (upper,) = run(lambda x: jnp.linalg.qr(x, mode="r"), matrices)
    assert not np.tril(upper, -1).any()
    np.testing.assert_allclose(upper.mT @ upper, matrices.mT @ matrices, atol=1e-12)


@pytest.mark.parametrize("size", [1, 10, 40])
def test_singular_values_span_many_decades_and_a_bad_lane_harms_no_other(size):
    random = np.random.default_rng(size)
    turns = np.linalg.qr(random.normal(size=(2, TRIALS, size, size)))[0]
    matrices = turns[0] * np.logspace(0, -14, size) @ turns[1]
    matrices[1], matrices[2, :, -1] = 0.0, matrices[2, :, 0]
    expected = np.linalg.svdvals(matrices)
    matrices[3] = expected[3] = np.nan
    (found,) = run(jnp.linalg.svdvals, matrices)
    np.testing.assert_allclose(found, expected, rtol=1e-13, atol=2e-15)
    np.testing.assert_array_equal(run(jnp.linalg.svdvals, matrices[5:6])[0], found[5:6])


def test_shared_arguments_have_no_batch_axis():
    closed = jax.make_jaxpr(lambda table, x: (jnp.cos(table) @ x, table.sum()))(TABLE, TABLE[0])
    products, total = Kernel(closed, [False, True])(len(TABLE), TABLE, TABLE)
    np.testing.assert_allclose(products, TABLE @ np.cos(TABLE).T, atol=1e-13)
    np.testing.assert_allclose(total, TABLE.sum())


def uses_vector_code(function, *arguments):
    return "jid_vector_code" in jax.jit(function).lower(*arguments).as_text()


@jax.jit
@vectorised
def polynomial(x, y):
    return jnp.sin(x) @ y**2


def test_a_batch_of_batches_is_vector_code_and_a_single_call_is_not():
    xs, ys = RANDOM.normal(size=(2, 5, 3))
    table = jax.vmap(jax.vmap(polynomial, (None, 0)), (0, None))
    np.testing.assert_allclose(jax.jit(table)(xs, ys), np.sin(xs) @ ys.T**2)
    assert uses_vector_code(table, xs, ys) and not uses_vector_code(polynomial, xs[0], ys[0])


def test_gradients_reach_arguments_and_what_the_function_closes_over():
    xs = RANDOM.normal(size=(5, 3))

    def total(xs, y):
        return jax.vmap(vectorised(lambda x: jnp.sin(x) @ y**2))(xs).sum()

    by_x, by_y = jax.jit(jax.grad(total, (0, 1)))(xs, xs[0])
    np.testing.assert_allclose(by_x, np.cos(xs) * xs[0] ** 2)
    np.testing.assert_allclose(by_y, np.sin(xs).sum(0) * 2 * xs[0])


def test_an_exported_batch_needs_no_callback():
    xs = RANDOM.normal(size=(5, 3))
    exported = jax.export.export(jax.jit(jax.vmap(polynomial)))(xs, xs)
    again = jax.export.deserialize(exported.serialize())
    np.testing.assert_allclose(again.call(xs, xs), (np.sin(xs) * xs**2).sum(1))


def test_the_weak_form_of_a_field_is_vector_code():
    t, x = np.linspace(0, 1, 20), np.linspace(0, 6, 24)

    def heat(rate):
        return jid.Samples({"t": t, "x": x}, {"u": jnp.exp(-rate * t)[:, None] * np.sin(x)})

    plan = jid.plan(heat(1.0), formula := "dt(u) ~ dx(u, 2)")
    closed = jax.make_jaxpr(lambda rate: jid.assemble(heat(rate), formula, plan=plan).G)(1.0)
    (found,) = Kernel(closed, [True])(2, np.array([1.0, 0.5]))
    np.testing.assert_allclose(found[1], jid.assemble(heat(0.5), formula, plan=plan).G, atol=1e-10)


@pytest.mark.parametrize(
    "options",
    [{}, {"samples": 101}, {"solver": diffrax.Kvaerno5()}],
    ids=["exact", "sampled", "stiff"],
)
def test_every_kind_of_study_is_vector_code(options):
    def pendulum(t, y, args):
        return [y[1], jnp.where(t < 1, jnp.cos(t), 0.0) - jnp.sin(y[0])]

    experiment = jid.ODEExperiment(pendulum, "dt(v) ~ sin(x) + v", ("x", "v"), (0, 1), **options)
    noise = np.asarray(0.01) if experiment.samples else None
    inputs = Inputs(jid.Gaussian(np.zeros(2)), jax.random.key(0))
    runner = Trials(Attempt(experiment, noise, "qr"), inputs, Devices.chosen(), None, 10)
    member = jax.tree.map(lambda leaf: leaf[0], runner.pilot)
    assert all(Batched(own, member, runner.devices).kernel for own in runner.attempts)


def test_a_result_that_a_batch_shares_stays_shared_and_keeps_its_derivative():
    def pair(end, x):
        times = jnp.linspace(0.0, end, 3)
        return jax.jit(lambda: (times**2, x * times))()

    def total(function, end, batch):
        shared, own = jax.vmap(function, (None, 0), (None, 0))(end, batch)
        return shared.sum() + jnp.sin(own).sum()

    found, expected = (
        jax.jit(jax.value_and_grad(total, (1, 2)), static_argnums=0)(f, 2.0, TABLE[:, 0])
        for f in (vectorised(pair), pair)
    )
    jax.tree.map(np.testing.assert_allclose, found, expected)
