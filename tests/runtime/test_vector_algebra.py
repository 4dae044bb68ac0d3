"""Folds, products and factorisations in vector code, against XLA and LAPACK."""

import inspect
import itertools

import jax
import jax.numpy as jnp
import jax.scipy.linalg as linalg
import numpy as np
import pytest
from jax import lax

from jid.runtime.vector import bidiagonal, factorisations, reductions, reflections, singular, tiles
from jid.runtime.vector.kernel import Kernel
from jid.runtime.vector.scalars import Untranslatable

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Vector code is for a CPU.")

TRIALS = 11


def run(function, batch):
    return Kernel(jax.make_jaxpr(function)(batch[0]), [True])(len(batch), batch)


def plainly(function, batch):
    """One trial at a time, since batches of LAPACK's calls may deadlock."""
    compiled = jax.jit(function)
    trials = [jax.tree.leaves(compiled(x)) for x in batch]
    return [np.stack(leaves) for leaves in zip(*trials, strict=True)]


def compare(function, batch, rtol=1e-10, atol=1e-11):
    pairs = zip(run(function, batch), plainly(function, batch), strict=True)
    for place, (found, expected) in enumerate(pairs):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol, atol, err_msg=str(place))


def normal(*shape):
    return np.random.default_rng(shape).normal(size=(TRIALS, *shape))


def mass(x):
    return x @ x.mT + jnp.eye(x.shape[-1])


def solves(x):
    force = jnp.sin(x[0])
    return (
        *(jnp.linalg.solve(x, force), jnp.linalg.inv(x), jnp.linalg.det(x), *jnp.linalg.slogdet(x)),
        *(jnp.linalg.cholesky(mass(x)), linalg.cho_solve(linalg.cho_factor(mass(x)), force)),
        *(linalg.solve(mass(x), x, assume_a="pos"), linalg.lu_solve(linalg.lu_factor(x), force, 1)),
    )


def triangular_solves(x):
    names = "left_side", "lower", "transpose_a", "unit_diagonal"
    return [
        lax.linalg.triangular_solve(mass(x), x, **dict(zip(names, flags, strict=True)))
        for flags in itertools.product([False, True], repeat=4)
    ]


def derivatives(x):
    def acceleration(y):
        matrix = mass(x * y)
        return jnp.linalg.solve(matrix, y) + linalg.cho_solve(linalg.cho_factor(matrix), y)

    return jax.jacfwd(acceleration)(x[0]), jax.grad(lambda y: acceleration(y) @ y)(x[0])


def batches(x):
    stack = jnp.stack([x, x**2, jnp.cos(x)])[:, None]
    return (
        *(*jnp.linalg.qr(stack), *lax.linalg.lu(stack), jnp.linalg.cholesky(mass(stack))),
        *(jnp.linalg.svdvals(stack), abs(jnp.linalg.svd(stack)[2]), jnp.linalg.inv(mass(stack))),
    )


def spectra(x):
    """Among them equal eigenvalues, those of opposite signs, and a matrix of zeros."""
    signs = jnp.diag((-1.0) ** np.arange(len(x)))
    stack = jnp.stack([x + x.T, mass(x), x[0, 0] * signs, jnp.outer(x[0], x[0]), 0 * x])
    values, vectors = jnp.linalg.eigh(stack)
    upper = jnp.linalg.eigh(x, "U", symmetrize_input=False)[0]
    slopes = jax.grad(lambda y: jnp.linalg.eigvalsh(mass(y))[-1])(x)
    return values, vectors.mT @ vectors, vectors * values[:, None] @ vectors.mT, upper, slopes


def oblongs(x):
    tall = jnp.vstack([x, jnp.sin(x[:3])])
    return (
        *(*lax.linalg.lu(tall), *lax.linalg.lu(tall.T), *jnp.linalg.qr(tall, "complete")),
        *(jnp.linalg.svdvals(tall), jnp.linalg.svdvals(tall.T), abs(jnp.linalg.svd(tall)[2])),
    )


def products(x):
    z, counts, narrow = x + 1j * x**2, (9 * x).astype(jnp.int8), x.astype(jnp.float32)
    return (
        *(z @ z, z @ x, np.exp(1j * np.arange(len(x))) @ x, z.sum(0), z.cumsum(1)),
        *(counts @ counts, jnp.dot(counts, counts, preferred_element_type=int), (x > 0) @ (x > 1)),
        *(lax.dot(narrow, narrow, preferred_element_type=float), counts @ x, x[:, :0] @ x[:0]),
    )


def windows(x):
    images, taps = jnp.stack([x, x**2])[None], jnp.stack([x, -x, x**3, x + 1])[:, None, :2, :2]
    return (
        lax.reduce_window(x, 0.0, lax.add, (2, 3), (1, 2), [(1, 0), (2, 2)], (2, 1), (1, 2)),
        lax.reduce_window(x, -np.inf, lax.max, (2, 2), (2, 1), "SAME"),
        lax.reduce_window(x, np.inf, lax.min, (1, 2), (1, 1), [(0, 0), (1, 0)]),
        *(jnp.convolve(x[0], x[1, :2], mode) for mode in ("full", "same", "valid")),
        jax.vmap(jnp.correlate)(x, x[:, :2]),
        jax.grad(lambda y: jnp.sin(jnp.convolve(y[0], y[1])).sum())(x),
        lax.conv_general_dilated(images, taps, (2, 1), [(2, 1), (-1, 3)], (1, 2), (2, 1), None, 2),
    )


def orders(x):
    coarse = jnp.where(x > 1, np.nan, x.round())
    return (
        *(jnp.lexsort(coarse), *lax.sort((coarse, x[::-1].round(), x), 0, num_keys=2)),
        *(coarse.argmax(0), coarse.argmin(1), (x > 0).argmax(0), lax.reduce_xor(x > 0, (0,))),
    )


@pytest.mark.parametrize("size", [2, 4, 9])
@pytest.mark.parametrize(
    "function",
    [solves, triangular_solves, derivatives, batches, spectra, oblongs, products, windows, orders],
)
def test_algebra_agrees_with_xla_in_registers_and_in_memory(function, size):
    compare(function, normal(size, size))


@pytest.mark.parametrize("processor", [(16, 2), (32, 1), (32, 4)], ids=["AVX2", "AVX-512", "Arm"])
def test_large_matrices_are_right_in_the_tiles_of_every_processor(processor, monkeypatch):
    for module in (tiles, reflections, bidiagonal):
        monkeypatch.setattr(module, "registers", lambda: processor)
    table = normal(301, 13)[0]

    def large(x):
        ridged = jnp.vstack([x[2], jnp.eye(17), jnp.zeros((2, 17))])
        return (
            *(*jnp.linalg.qr(ridged), *jnp.linalg.qr(x[0].T), jnp.linalg.svdvals(x[1])),
            *(x[0].T @ x[1, :, :5], x[0] @ x[1, :7].T, table.T @ jnp.sin(x[0]), x[1].T @ table),
            *(
                jnp.einsum("dri,drj->ij", x, x[..., :3] ** 2),
                jnp.cos(x).mT @ x,
                x[0].T @ x[1, :, 0],
            ),
        )

    compare(large, normal(3, 301, 17))


def test_float32_keeps_its_type():
    def factors(x):
        matrix = x @ x.T + jnp.eye(3, dtype=x.dtype)
        found = jnp.linalg.inv(matrix), jnp.linalg.cholesky(matrix), jnp.linalg.svdvals(x)
        return *found, *jnp.linalg.qr(x), abs(jnp.linalg.svd(matrix)[2])

    compare(factors, normal(3, 3).astype(np.float32), 1e-4, 1e-5)


@pytest.mark.parametrize("length", [1, 2, 50])
def test_sums_and_sorts_give_zeros_the_signs_that_xla_gives(length):
    def zeros(x):
        return x.sum(), x.cumsum(), x @ abs(x), jnp.outer(x, abs(x)), x.prod(), jnp.sort(x)

    batch = 0.0 * normal(length)
    batch[0] = -0.0
    for found, expected in zip(run(zeros, batch), plainly(zeros, batch), strict=True):
        np.testing.assert_array_equal(np.signbit(found), np.signbit(expected))


def test_a_qr_is_right_at_every_scale_of_each_column():
    scales = 10.0 ** np.random.default_rng(0).choice([-290, -170, 0, 170, 290], (TRIALS, 1, 6))
    scales[0], scales[1], scales[2] = 1.0, 1e170, 1e-170
    matrices = normal(9, 6)
    q, r = run(jnp.linalg.qr, scales * matrices)
    np.testing.assert_allclose(q, np.linalg.qr(matrices)[0], atol=1e-13)
    np.testing.assert_allclose(r / scales, np.linalg.qr(matrices)[1], atol=1e-13)
    compare(jnp.linalg.qr, np.array([[[1, 1], [0, 1e-170], [0, 1e-170]]]), 1e-14, 0)


@pytest.mark.parametrize("scale", [1e-290, 1e-170, 1e170, 1e300])
def test_an_svd_is_right_at_every_scale(scale):
    def spectrum(x):
        return jnp.linalg.svdvals(x), *jnp.linalg.svd(x)[1:]

    matrices = normal(5, 5)
    alone, values, vectors = run(spectrum, scale * matrices)
    np.testing.assert_allclose([alone / scale, values / scale], [np.linalg.svdvals(matrices)] * 2)
    np.testing.assert_allclose(abs(vectors), abs(np.linalg.svd(matrices)[2]), atol=1e-12)


@pytest.mark.parametrize("size", [2, 7, 33])
def test_singular_values_are_found_in_clusters_and_across_splits(size):
    random, shape = np.random.default_rng(size), (40, size)
    turns, unit, beside = np.linalg.qr(normal(size, size)[:2])[0], np.eye(size), np.eye(size, k=1)

    def decades(least, *shape):
        return 10 ** random.uniform(least, 0, shape)

    spectra = [
        1 + decades(-16, 40, 1) * random.normal(size=shape),
        random.choice([0, 1e-8, 2], shape),
    ]
    matrices = [
        *(turns[0] * spectrum[:, None] @ turns[1] for spectrum in spectra),
        random.integers(-1, 2, (*shape, size)) * (random.random((*shape, size)) < 2 / size),
        random.normal(size=(*shape, size)) * decades(-300, *shape, size),
        unit * decades(-12, *shape, 1) + beside * decades(-12, *shape, 1),
        unit * (np.arange(size) % 3 + 1)
        + beside * np.where(np.arange(size) % 3, 1, decades(-17, 40, 1, 1)),
        unit * (abs(np.arange(size) - size // 2) + 1) + beside * decades(-3, 40, 1, 1),
    ]
    matrices = random.permutation(np.concatenate(matrices))
    (found,), expected = run(jnp.linalg.svdvals, matrices), np.linalg.svdvals(matrices)
    # LAPACK itself stops at a hundred roundings.
    assert (abs(found - expected) <= 150 * np.finfo(float).eps * expected[:, :1]).all()
    np.testing.assert_array_equal(run(jnp.linalg.svdvals, matrices[3:])[0], found[3:])


def test_small_singular_values_of_graded_columns_keep_their_digits():
    matrices = normal(4, 4) * 10.0 ** np.array([100, 80, 60, 40])
    # So far apart, they are the diagonal of R.
    expected = abs(np.linalg.qr(matrices)[1].diagonal(axis1=1, axis2=2))
    for found in run(lambda x: (jnp.linalg.svdvals(x), jnp.linalg.svd(x)[1]), matrices):
        np.testing.assert_allclose(found, expected, 1e-11)


@pytest.mark.parametrize("size", [3, 10])
def test_a_bad_matrix_fails_as_in_xla_and_harms_no_other(size):
    def factors(x):
        return jnp.linalg.cholesky(x), jnp.linalg.solve(x, x[0]), jnp.linalg.svdvals(x), x

    matrices = np.array(mass(normal(size, size)))
    matrices[0, 1, 1], matrices[1, 1, 1], matrices[2, 0, 1] = np.nan, -1.0, np.inf
    matrices[3], matrices[4, 2], matrices[4, :, 2] = 0.0, 0.0, 0.0
    for found, expected in zip(run(factors, matrices), plainly(factors, matrices), strict=True):
        finite = np.isfinite(expected).reshape(TRIALS, -1).all(axis=1)
        np.testing.assert_array_equal(np.isfinite(found).reshape(TRIALS, -1).all(axis=1), finite)
        np.testing.assert_allclose(found[finite], expected[finite], atol=1e-12)


def test_a_triangle_of_right_sides_is_solved_whatever_the_other_lanes_hold():
    def inverses(x):
        upper = jnp.triu(x) + 9 * jnp.eye(len(x))
        return (
            linalg.solve_triangular(upper, jnp.eye(len(x))),
            linalg.solve_triangular(upper, jnp.triu(x).T ** 2, trans="T"),
        )

    matrices = normal(23, 23)
    compare(inverses, matrices)
    matrices[0, 5, 5], matrices[1, 2, 9] = -9.0, np.nan
    for together, alone in zip(run(inverses, matrices), run(inverses, matrices[2:]), strict=True):
        assert not np.isfinite(together[:2]).all(axis=(1, 2)).any()
        np.testing.assert_array_equal(together[2:], alone)


def test_no_rule_takes_a_parameter_that_it_does_not_name():
    for rule in (factorisations.RULES | reductions.RULES | singular.RULES).values():
        kinds = [parameter.kind for parameter in inspect.signature(rule).parameters.values()]
        assert inspect.Parameter.VAR_KEYWORD not in kinds


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.dot(x, x, precision=lax.DotAlgorithmPreset.F32_F32_F32),
        lambda x: linalg.qr(x, pivoting=True),
        lambda x: jnp.linalg.inv(x + 1j),
        lambda x: (x + 1j).prod(),
    ],
)
def test_what_a_rule_does_not_implement_is_refused(function):
    with pytest.raises(Untranslatable):
        run(function, normal(3, 3))
