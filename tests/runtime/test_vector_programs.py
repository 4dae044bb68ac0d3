"""Vector code is never wrong: random programs, edge values, and what it must leave to XLA."""

import inspect
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.special
from jax import lax

import jid
from jid.runtime.vector import elementary, elementwise, translate
from jid.runtime.vector.admission import admit
from jid.runtime.vector.kernel import Kernel

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Vector code is for a CPU.")

EDGES = np.array([0.0, 1.0, 0.5, 2.0, 3.0, 2.5, 1e-30, 1e30, 750.0, np.inf])
EDGES = np.r_[EDGES, -EDGES, np.nan]


def run(function, *batch):
    closed = jax.make_jaxpr(function)(*(rows[0] for rows in batch))
    return Kernel(closed, [True] * len(batch))(len(batch[0]), *batch)


def place(x):
    return (3 * x[0, 0]).astype(int)


def while_small(x, y):
    def step(state):
        return state[0] + 1, 0.5 * state[1][::-1] + y

    return lax.while_loop(lambda state: state[0] < abs(place(x)) % 5, step, (0, x))[1]


# Each takes two matrices of one shape, and a whole number that is known, and returns a third.
STEPS = [
    lambda x, y, k: x * y - 0.3 * k,
    lambda x, y, k: x / (1 + y * y),
    lambda x, y, k: jnp.where(x > y, jnp.sin(x), jnp.tanh(y)),
    lambda x, y, k: jnp.maximum(x, y) + jnp.clip(y, -0.4, 0.6),
    lambda x, y, k: (abs(x) + 0.1) ** (0.5 * k - 1) + (1 + y * y) ** -x,
    lambda x, y, k: jnp.arctan2(x, y + 0.01) + jnp.log1p(x * x) + jnp.expm1(-abs(y)),
    lambda x, y, k: jax.nn.softmax(x, k % 2) + jax.nn.softplus(y) + jax.nn.gelu(x),
    lambda x, y, k: (x + 0.01) % 0.7 + jnp.floor(2 * y + 0.01),
    lambda x, y, k: jnp.roll(x, k, k % 2) + y[::-1],
    lambda x, y, k: x.T.reshape(x.shape) + y.ravel()[::-1].reshape(y.shape),
    lambda x, y, k: jnp.concatenate([x, y])[k % 2 :: 2] + jnp.pad(y[1:], ((1, 0), (0, 0)), "edge"),
    lambda x, y, k: x.at[k % 2].apply(jnp.sin),
    lambda x, y, k: x.at[place(y)].set(y[0]).at[:, place(x)].add(y[:, 1]),
    lambda x, y, k: x.at[np.array([0, 1, 0])].multiply(y[0]).at[1].min(y[0]).at[0].max(y[1]),
    lambda x, y, k: x.at[place(y)].get(mode=("fill", "clip")[k % 2], fill_value=2.0) + y,
    lambda x, y, k: lax.dynamic_update_slice(x, y[:2, :1], (place(y), k)),
    lambda x, y, k: x - y.mean(k % 2, keepdims=True) + x.max() + y.argmin(),
    lambda x, y, k: jnp.cumsum(x, k % 2) + jnp.sort(y, k % 2),
    lambda x, y, k: x @ (y.T @ x) / len(x),
    lambda x, y, k: jnp.linalg.solve(x.T @ x + np.eye(x.shape[1]), y.T).T,
    lambda x, y, k: jnp.linalg.pinv(jnp.vstack([x, np.eye(x.shape[1])]))[:, : len(x)].T * y,
    lambda x, y, k: jnp.interp(x, np.linspace(-2, 2, y.size), y.ravel()),
    lambda x, y, k: abs((x + 1j * y) / (2 + 1j * x)) + jnp.exp(1j * x - y).conj().imag,
    lambda x, y, k: jnp.fft.irfft(jnp.fft.rfft(x, axis=0) * (0.2 + 0.1j * k), len(x), 0) + y,
    lambda x, y, k: jnp.fft.ifft2(jnp.fft.fft2(x) * y).real,
    lambda x, y, k: ((3 * x + 0.01).astype("int8") * 77 // (k + 1)).astype(float) / 50 + y,
    lambda x, y, k: lax.cond(x[0, 0] > y[0, 1], lambda: x + y, lambda: jnp.cos(x)),
    lambda x, y, k: lax.scan(lambda c, row: (0.5 * c + row, c), y[0], x, reverse=k % 2 == 1)[1],
    lambda x, y, k: lax.fori_loop(0, 7 * k, lambda i, z: z.at[i % 2].add(0.1 * y[0] * i), x),
    lambda x, y, k: while_small(x, y),
    lambda x, y, k: jax.grad(lambda z: jnp.sum(jnp.sin(z[::2]) * z[place(y)] * y[::2]))(x),
    lambda x, y, k: jax.vmap(jnp.polyval, (None, 0))(y[0], x),
]


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_agrees_with_xla(seed):
    random = np.random.default_rng(seed)
    shape = (3, 2) if seed % 2 else (5, 4)
    plan = [
        (random.choice(STEPS), *random.integers(3 + k, size=2), random.integers(4))
        for k in range(9)
    ]

    def program(shared, x):
        values = [jnp.asarray(shared), x, jnp.asarray(np.cos(np.arange(x.size)).reshape(shape))]
        for step, first, second, known in plan:
            values.append(2 * jnp.arctan(step(values[first], values[second], int(known)) / 2))
        return values[-4:]

    shared, batch = random.normal(size=shape), random.normal(size=(11, *shape))
    kernel = Kernel(jax.make_jaxpr(program)(shared, batch[0]), [False, True])
    expected = jax.jit(lambda: lax.map(lambda x: program(shared, x), batch))()
    np.testing.assert_allclose(kernel(11, shared, batch), expected, rtol=1e-9, atol=1e-9)


def same_to_the_sign(found, expected, roundings):
    assert found.dtype == expected.dtype
    tiny = np.finfo(found.dtype).tiny
    np.testing.assert_allclose(found, expected, roundings * np.finfo(found.dtype).eps, tiny)
    np.testing.assert_array_equal(*(np.signbit(x[expected == expected]) for x in (found, expected)))


UNARY = "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh exp exp2 expm1"
UNARY += " log log1p cbrt sqrt floor ceil rint negative abs square"


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", UNARY.split())
def test_a_function_of_one_number_is_right_to_rounding_and_keeps_the_sign_of_zero(name, dtype):
    sizes = np.exp(np.linspace(-40, 16, 3_001))
    points = np.r_[EDGES, sizes, -sizes, np.linspace(-1, 1, 2_001), 1 - sizes[:2_000]].astype(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(points.astype(float)).astype(dtype)
    same_to_the_sign(run(getattr(jnp, name), points)[0], expected, 3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (lax.pow, np.power),
        (lax.atan2, np.arctan2),
        (lax.rem, np.fmod),
        (lax.nextafter, np.nextafter),
        (lambda x, y: abs(lax.complex(x, y)), np.hypot),
        (lax.max, lambda x, y: np.where(x == y, np.where(np.signbit(x), y, x), np.maximum(x, y))),
        (lax.min, lambda x, y: np.where(x == y, np.where(np.signbit(x), x, y), np.minimum(x, y))),
    ],
    ids=["pow", "atan2", "rem", "nextafter", "abs", "max", "min"],
)
def test_a_function_of_two_numbers_is_too(function, exact, dtype):
    pairs = [*itertools.product(EDGES, EDGES), *np.random.default_rng(0).normal(0, 2, (3_000, 2))]
    x, y = np.array(pairs, dtype).T
    with np.errstate(all="ignore"):
        same_to_the_sign(run(function, x, y)[0], exact(x, y), 4 * (exact is not np.nextafter))


@pytest.mark.parametrize("exponent", [0.5, 2.5, -1.5, 3.0, -2.0, 1.0, 0.0, 0.3, 40.0])
def test_a_known_exponent_gives_the_same_power(exponent):
    points = np.r_[EDGES, np.linspace(-3, 3, 601)]
    with np.errstate(all="ignore"):
        expected = np.power(points, np.full_like(points, exponent))
    same_to_the_sign(run(lambda x: x**exponent, points)[0], expected, 3 + abs(exponent) / 2)


def test_whole_exponents_may_be_an_array():
    x, counts = (
        np.array(rows) for rows in zip(*itertools.product(EDGES, range(-5, 9)), strict=True)
    )
    with np.errstate(all="ignore"):
        same_to_the_sign(run(lax.pow, x, counts)[0], x**counts, 8)


@pytest.mark.parametrize("dtype", [np.complex128, np.complex64])
def test_functions_of_complex_numbers_agree_with_numpy_and_on_their_cuts_with_xla(dtype):
    def functions(xp, z):
        names = ["exp", "log", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
        return [*(getattr(xp, name)(z) for name in names), z**0.7, z ** (z / 30)]

    sizes = np.geomspace(1e-9, 25, 600) * np.exp(1j * np.arange(1, 601))
    points, atol = sizes.astype(dtype), 40 * np.finfo(dtype).eps
    found = run(lambda z: functions(jnp, z), points)
    np.testing.assert_allclose(found, functions(np, points.astype(complex)), atol)
    found = run(lambda z: (jnp.expm1(z), jnp.log1p(z)), points)
    wanted = (f(points.astype(complex)) for f in (scipy.special.expm1, scipy.special.log1p))
    np.testing.assert_allclose(found, list(wanted), atol)
    edges = np.array([complex(a, b) for a in (-2.0, 0.0, 2.0) for b in (-0.0, 0.0)], dtype)
    found = run(lambda z: functions(jnp, z), edges)
    np.testing.assert_allclose(found, functions(jnp, jnp.asarray(edges)), atol, atol)


def test_digamma_is_right_to_rounding():
    points = np.r_[np.geomspace(1e-20, 1e20, 500), np.linspace(-20.01, 20, 500)]
    exact = [*(float(mpmath.digamma(x)) for x in points), np.nan, np.inf]
    np.testing.assert_allclose(run(lax.digamma, np.r_[points, -3, np.inf])[0], exact, 1e-14, 1e-14)


def test_a_branch_cut_is_met_from_the_same_side():
    def angles(x):
        z = x.astype(complex)
        return jnp.angle(-z), jnp.angle(z * z * z), jnp.angle(jnp.conj(z)), jnp.angle(1j * z)

    points = np.array([2.0, -2.0])
    np.testing.assert_allclose(run(angles, points), angles(jnp.asarray(points)))


@pytest.mark.parametrize("size", [1, 7, 16, 60, 63, 128])
def test_every_fourier_transform_agrees_with_numpy(size):
    def transforms(xp, x):
        z, fft = x[0] + 1j * x[1], xp.fft
        return (
            fft.fft(z),
            fft.ifft(z),
            fft.rfft2(x),
            fft.irfft(z, size + 1),
            fft.irfft2(x * z, x.shape),
        )

    batch = np.random.default_rng(size).normal(size=(3, 2, size))
    expected = zip(*(transforms(np, x) for x in batch), strict=True)
    for found, wanted in zip(run(lambda x: transforms(jnp, x), batch), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-12)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("shape", [(2, 2), (7, 3), (4, 9)])
def test_singular_vectors_are_orthonormal_even_at_a_zero_value(shape, full):
    batch = np.random.default_rng(0).normal(size=(4, *shape))
    batch[1], batch[2, 0], batch[3] = 0.0, 0.0, np.outer(batch[3, :, 0], batch[3, 0])
    left, values, right = run(lambda x: jnp.linalg.svd(x, full), batch)
    rank = min(shape)
    np.testing.assert_allclose(
        left[..., :rank] * values[:, None] @ right[:, :rank], batch, atol=1e-14
    )
    for gram in (left.mT @ left, right @ right.mT):
        np.testing.assert_allclose(gram - np.eye(len(gram[0])), 0, atol=1e-14)


def test_the_inverse_error_function_is_right_in_its_tails():
    points = np.r_[np.tanh(np.linspace(-18, 18, 20_001)), EDGES]
    found, expected = run(lax.erf_inv, points)[0], scipy.special.erfinv(points)
    np.testing.assert_allclose(found, expected, 100 * np.finfo(float).eps)


def test_no_rule_accepts_a_parameter_that_it_does_not_name():
    rules = translate.RULES | elementwise.ELEMENTWISE
    for name, rule in [*rules.items(), *elementwise.ON_COMPLEX.items()]:
        with pytest.raises(Exception, match="parameters unheard_of") as refusal:
            elementwise.apply_rule(rule, {"unheard_of": 1})
        assert refusal.typename == "Untranslatable", name


def this_line():
    return f"line {inspect.currentframe().f_back.f_lineno}"


@pytest.mark.parametrize(
    ("function", "line", "operation"),
    [
        (lambda x: lax.mul(x, x, out_dtype=np.float32), this_line(), "mul"),
        (lambda x: lax.reduce_precision(x, 5, 10), this_line(), "reduce_precision"),
        (lambda x: jnp.linalg.eigvals(jnp.outer(x, x)), this_line(), "eig"),
        (lambda x: jnp.arctan(x + 2j), this_line(), "atan"),
        (lambda x: lax.linalg.qr(jnp.outer(x, x), pivoting=True), this_line(), "qr"),
        (lambda x: (jax.debug.print("{}", x), x), this_line(), "debug_"),
    ],
)
def test_what_has_no_translation_is_refused_by_name_and_line(function, line, operation):
    kernel, refusal = admit(jax.make_jaxpr(function)(np.ones(4)), [True])
    assert kernel is None
    assert f"`{operation}" in refusal and f"{__file__}, {line}," in refusal


def pendulum_study(pull):
    def field(t, y, args):
        return jnp.array([y[1], -0.2 * y[1] - 5 * pull(y)[0]])

    experiment = jid.ODEExperiment(field, "dt(v) ~ v + sin(x)", ("x", "v"), (0.0, 10.0))
    study = jid.monte_carlo(experiment, jid.Gaussian([2.0, 0.0], 0.3), 16, key=jax.random.key(0))
    np.testing.assert_allclose(study.mean.ravel(), [-0.2, -5], atol=1e-7)
    return study


def test_a_function_applied_in_place_stays_on_the_fast_path():
    assert not pendulum_study(lambda y: y.at[0].apply(jnp.sin)).fallback


def test_a_wrong_translation_of_a_users_line_is_noticed(monkeypatch):
    monkeypatch.setitem(elementwise.ELEMENTWISE, "tan", elementary.sin)
    with pytest.warns(RuntimeWarning, match="disagrees with JAX"):
        study = pendulum_study(lambda y: 2 * (half := jnp.tan(y / 2)) / (1 + half**2))
    assert __file__ in study.fallback and study.fallback in str(study)


def test_a_sound_translation_raises_no_alarm_at_points_that_the_program_never_meets():
    def function(x):
        branches = [jnp.sin, jnp.cos, lambda x: jnp.linalg.lstsq(jnp.vander(x, 2), x)[0][1] + x]
        return jax.vmap(lambda y: lax.switch(jnp.sum(x > 0), branches, y))(jnp.outer(x, x))

    assert admit(jax.make_jaxpr(jax.jacrev(function))(np.ones(3)), [True]).kernel


def test_a_fault_in_the_translator_warns(monkeypatch):
    monkeypatch.setitem(elementwise.ELEMENTWISE, "tan", lambda x: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        assert admit(jax.make_jaxpr(jnp.tan)(1.0), [True]).kernel is None


def test_one_switch_turns_vector_code_off(monkeypatch):
    monkeypatch.setenv("JID_VECTOR_CODE", "0")
    kernel, refusal = admit(jax.make_jaxpr(jnp.tan)(1.0), [True])
    assert kernel is None and "JID_VECTOR_CODE" in refusal


def test_a_check_in_the_users_function_stays_a_check():
    def root(x):
        return jnp.sqrt(eqx.error_if(x, x < 0, "It is negative."))

    kernel = admit(jax.make_jaxpr(root)(1.0), [True]).kernel
    np.testing.assert_allclose(kernel(2, np.array([4.0, 9.0]))[0], [2, 3])
    with pytest.raises(RuntimeError, match=r"error_if failed.*in root"):
        kernel(2, np.array([4.0, -9.0]))
