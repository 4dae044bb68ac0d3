"""Matrix families against SciPy's constructors, and the exact generic ranks at n = 8."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jid
from jid import families

RANDOM = np.random.default_rng(0)

# Ranks with 1, 2 and 3 right probes and with one on each side; the dimension; the probes needed.
RANKS = {
    "toeplitz": (families.toeplitz(8), [8, 15, 15, 15], 15, 2),
    "hankel": (families.hankel(8), [8, 15, 15, 15], 15, 2),
    "symmetric tridiagonal": (families.symmetric(8, bandwidth=1), [8, 15, 15, 15], 15, 2),
    "circulant": (families.circulant(8), [8, 8, 8, 8], 8, 1),
    "diagonal": (families.diagonal(8), [8, 8, 8, 8], 8, 1),
    "tridiagonal": (families.banded(8, 1), [8, 16, 22, 15], 22, 3),
    "symmetric": (families.symmetric(8), [8, 15, 21, 15], 36, 8),
    "skew-symmetric": (families.skew_symmetric(8), [7, 13, 18, 13], 28, 7),
    "dense": (families.dense(8), [8, 16, 24, 15], 64, 8),
    "toeplitz + hankel": (families.toeplitz(8) + families.hankel(8), [8, 16, 24, 15], 28, 4),
}


def rank_of(G):
    """Padded with zeros, so that the whole table needs one compilation."""
    padded = np.pad(G, [(0, 72 - size) for size in G.shape])
    return jid.recover(jid.LinearSystem(padded, padded.sum(axis=1))).certificate.rank


@pytest.mark.parametrize("name", RANKS)
def test_the_rank_table(name):
    family, ranks, dimension, needed = RANKS[name]
    X, y = RANDOM.normal(size=(8, 8)), RANDOM.normal(size=8)
    G = np.asarray(family.assemble(right=(X, 0 * X), left=(y, 0 * y)).G)
    assert [rank_of(G[:8]), rank_of(G[:16]), rank_of(G[:24]), rank_of(G[np.r_[:8, 64:72]])] == ranks
    assert rank_of(G[: 8 * needed]) == rank_of(G) == dimension
    assert needed == 1 or rank_of(G[: 8 * needed - 8]) < dimension


def filled(mask, c):
    matrix = np.zeros(mask.shape)
    matrix[mask] = c
    return matrix


BASIS = RANDOM.normal(size=(4, 3, 5))
UPPER = np.triu(np.ones((5, 5), bool), 1)
MEMBERS = {
    "circulant": (families.circulant(5), scipy.linalg.circulant),
    "hankel": (families.hankel((3, 5)), lambda c: scipy.linalg.hankel(c[:3], c[2:])),
    "toeplitz": (families.toeplitz((5, 3)), lambda c: scipy.linalg.toeplitz(c[2:], c[2::-1])),
    "banded": (
        families.banded((6, 3), 2, 1),
        lambda c: filled(np.triu(np.tril(np.ones((6, 3), bool), 1), -2), c),
    ),
    "skew": (families.skew_symmetric(5), lambda c: filled(UPPER, c) - filled(UPPER, c).T),
    "span": (families.span(list(BASIS)), lambda c: np.einsum("k,kij", c, BASIS)),
    "sum": (
        families.linear(lambda c: jnp.outer(c, jnp.arange(4.0)), 2) + families.diagonal((2, 4)),
        lambda c: np.outer(c[:2], np.arange(4)) + np.eye(2, 4) * c[2:, None],
    ),
}


@pytest.mark.parametrize("name", MEMBERS)
def test_members_and_their_products(name):
    family, build = MEMBERS[name]
    c = RANDOM.normal(size=family.size)
    A = build(c)
    np.testing.assert_allclose(family.matrix(c), A, atol=1e-14)
    x, y = RANDOM.normal(size=A.shape[1]), RANDOM.normal(size=A.shape[0])
    system = family.assemble(right=(x, A @ x), left=(y, lambda v: np.dot(v, A)))
    np.testing.assert_allclose(system.G @ c, np.r_[A @ x, A.T @ y], atol=1e-13)
    np.testing.assert_allclose(system.b, np.r_[A @ x, A.T @ y], atol=1e-13)
    if "c[0]" not in family.terms:
        named = [A[tuple(map(int, term[:-1].split("[")[1].split(",")))] for term in family.terms]
        np.testing.assert_array_equal(named, c)


def circulant_products(noise=0.0, probes=2, dtype=float):
    c, X = RANDOM.normal(size=24), RANDOM.normal(size=(24, probes)).astype(dtype)
    A = scipy.linalg.circulant(c).astype(dtype)
    right, left = (M @ X + (noise * RANDOM.normal(size=X.shape)).astype(dtype) for M in (A, A.T))
    return c, {"right": (X, right), "left": (X, left)}


def both_ways(sides, **options):
    family = families.circulant(24)
    dense = jid.recover(family.assemble(**sides, **options))
    return jid.recover_matrix(family, **sides, **options), dense


@pytest.mark.parametrize(
    ("noise", "dtype", "widest"),
    [(0.0, float, 1e-12), (0.0, np.float32, 1e-4), (1e-3, float, 1e-2)],
)
def test_the_fft_agrees_with_the_dense_solver(noise, dtype, widest):
    for _ in range(20):
        c, sides = circulant_products(noise, dtype=dtype)
        fast, dense = both_ways(sides, noise=noise)
        np.testing.assert_allclose(fast.coefficients, dense.coefficients, atol=1e-12)
        singular = [recovery.certificate.singular_values for recovery in (fast, dense)]
        np.testing.assert_allclose(*singular, rtol=1e-10)
        for recovery in (fast, dense):
            assert recovery.certificate.certified
            assert np.all(np.abs(recovery.coefficients - c) <= recovery.certificate.error_bounds)
            assert recovery.certificate.error_bounds.max() < widest


def test_neither_way_certifies_what_it_should_not():
    _, sides = circulant_products()
    X, other = sides["right"][0], RANDOM.normal(size=(24, 24))
    for recovery in both_ways({"right": (X, other @ X), "left": (X, other.T @ X)}, noise=0.0):
        assert recovery.certificate.status == jid.Status.MISFIT
    # Probes of mean zero never see the constant mode.
    X, A = X - X.mean(axis=0), scipy.linalg.circulant(other[0])
    for recovery in both_ways({"right": (X, A @ X), "left": (X, A.T @ X)}, noise=0.0):
        assert recovery.certificate.status == jid.Status.NOT_IDENTIFIABLE
        assert recovery.certificate.rank == 23
        assert np.isinf(recovery.certificate.error_bounds).all()


def test_a_circulant_matrix_too_large_to_store():
    c, x = RANDOM.normal(size=(2, 200_000))
    recovery = jid.recover_matrix(
        families.circulant(len(c)), (x, lambda v: np.fft.irfft(np.fft.rfft(c) * np.fft.rfft(v)))
    )
    assert recovery.certificate.certified
    assert np.abs(recovery.coefficients - c).max() <= recovery.certificate.error_bounds[0] < 1e-7


STRUCTURED = {
    "dense": (families.dense((5, 4)), {"right": 5}),
    "dense from both sides": (families.dense((5, 4)), {"right": 2, "left": 6}),
    "symmetric": (families.symmetric(5), {"right": 3, "left": 2}),
    "skew": (families.skew_symmetric(5), {"left": 4}),
    "banded": (families.banded((7, 4), 2, 1), {"right": 5}),
    "banded from the left": (families.banded((4, 7), 1, 2), {"left": 5}),
}


def probed(A, counts, noise=0.0):
    sides = {}
    for side, count in counts.items():
        M = A.T if side == "left" else A
        X = RANDOM.normal(size=(M.shape[1], count))
        sides[side] = X, M @ X + noise * RANDOM.normal(size=(len(M), count))
    return sides


@pytest.mark.parametrize("name", STRUCTURED)
def test_structure_gives_least_squares_and_bounds_that_hold(name):
    family, counts = STRUCTURED[name]
    for noise, unit in [(0.0, 1.0), (0.0, 1e-120), *[(1e-4, 1e6)] * 20]:
        c = unit * RANDOM.normal(size=family.size)
        sides = probed(np.asarray(family.matrix(c)), counts, noise * unit)
        found, system = (
            jid.recover_matrix(family, **sides, noise=noise * unit),
            family.assemble(**sides),
        )
        inverse, bounds = np.linalg.pinv(system.G), found.certificate.error_bounds
        np.testing.assert_allclose(found.coefficients, inverse @ system.b, atol=1e-11 * unit)
        assert found.certificate.certified and found.certificate.rank == family.size
        assert np.all(np.abs(found.coefficients - c) <= bounds)
        errors = unit * np.linalg.norm(inverse, axis=1)
        assert np.all((6 * noise * errors <= bounds) & (bounds < (100 * noise + 1e-11) * errors))


@pytest.mark.parametrize("name", STRUCTURED)
def test_structure_refuses_what_the_probes_do_not_show(name):
    family, counts = STRUCTURED[name]
    c = RANDOM.normal(size=family.size)
    A = np.asarray(family.matrix(c))
    # Each side repeats one vector of the standard basis and one random one.
    few = {}
    for side, (X, _) in probed(A, counts).items():
        X = np.column_stack([np.eye(len(X))[0], X[:, 0]])[:, np.arange(X.shape[1]) % 2]
        few[side] = X, (A.T if side == "left" else A) @ X
    found, G = jid.recover_matrix(family, **few, noise=0.0), family.assemble(**few).G
    free = np.abs(scipy.linalg.null_space(G)).max(axis=1) > 1e-9
    assert found.certificate.status == jid.Status.NOT_IDENTIFIABLE
    assert found.certificate.rank == np.linalg.matrix_rank(G)
    np.testing.assert_array_equal(np.isinf(found.certificate.error_bounds), free)
    assert np.all(np.abs(found.coefficients - c) <= found.certificate.error_bounds)
    wrong = jid.recover_matrix(family, **probed(A, counts, noise=1e-8), noise=0.0).certificate
    assert wrong.status == jid.Status.MISFIT and np.isinf(wrong.error_bounds).all()


@pytest.mark.parametrize("name", ["dense from both sides", "banded from the left"])
def test_structured_derivatives_at_repeated_singular_values(name):
    family, counts = STRUCTURED[name]
    sides = probed(RANDOM.normal(size=family.shape), counts)
    Y, products = sides["left"]
    Y, change = np.linalg.qr(Y.T)[0].T, RANDOM.normal(size=Y.shape)

    def total(step):
        moved = sides | {"left": (Y + step * change, products)}
        return jid.recover_matrix(family, **moved, noise=0.0).coefficients.sum()

    np.testing.assert_allclose(jax.grad(total)(0.0), (total(1e-6) - total(-1e-6)) / 2e-6, rtol=1e-6)


def test_a_symmetric_matrix_whose_system_is_too_large_to_store():
    family = families.symmetric(300)
    c = RANDOM.normal(size=family.size)
    found = jid.recover_matrix(family, **probed(np.asarray(family.matrix(c)), {"right": 300}))
    assert found.certificate.certified
    assert np.abs(found.coefficients - c).max() <= found.certificate.error_bounds.min() < 1e-7


def test_a_black_box_may_reuse_its_buffer_and_probes_may_have_any_size():
    A, buffer = RANDOM.normal(size=(5, 4)), np.zeros(5)
    X = RANDOM.normal(size=(4, 5)) * np.logspace(-20, 20, 5)
    found = jid.recover_matrix(families.dense((5, 4)), (X, lambda x: np.dot(A, x, out=buffer)))
    assert found.certificate.certified
    np.testing.assert_allclose(found.coefficients, A.ravel(), atol=1e-11)


def test_rounding_that_a_fast_product_spreads_is_counted():
    c, X = np.logspace(0, -9, 32), RANDOM.normal(size=(32, 2))
    products = np.fft.irfft(np.fft.rfft(c[:, None] * X, axis=0), axis=0)
    found = jid.recover_matrix(families.diagonal(32), (X, products))
    assert found.certificate.certified
    assert np.all(np.abs(found.coefficients - c) <= found.certificate.error_bounds)


def test_the_rounding_of_a_narrow_basis_is_counted():
    basis, c = BASIS.astype(np.float32), RANDOM.normal(size=4).astype(np.float32)
    X = RANDOM.normal(size=(5, 3))
    found = jid.recover_matrix(families.span(basis), (X, np.einsum("k,kij", c, basis) @ X))
    assert found.certificate.certified
    assert np.all(np.abs(found.coefficients - c) <= found.certificate.error_bounds)


def test_probes_are_inputs_like_any_other():
    family, key = families.hankel(4), jax.random.key(0)
    c = RANDOM.normal(size=7)
    A = family.matrix(c)
    experiment = jid.MatrixExperiment(family, lambda x: A @ x)
    probe = jid.Gaussian(np.zeros(4))
    assert jid.fewest_shots(experiment, probe, key=key).ranks == (4, 7)
    study = jid.monte_carlo(experiment, {"right": probe, "left": probe}, 20, key=key)
    assert study.verdict == "almost_every_input"
    np.testing.assert_allclose(study.coefficients, np.tile(c, (20, 1)), atol=1e-9)


def test_design_finds_the_flat_spectrum_that_is_best_for_a_circulant():
    experiment = jid.MatrixExperiment(families.circulant(6), np.eye(6))
    best = jid.design(
        experiment, np.ones(6), project=jid.limit_rms(1.0), noise=0.1, key=jax.random.key(0)
    )
    np.testing.assert_allclose(np.abs(np.fft.fft(best.input)), np.sqrt(6), rtol=0.02)
    np.testing.assert_allclose(best.predicted_error, 0.1 / np.sqrt(6), rtol=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: families.hankel(4).assemble(), "Give right"),
        (lambda: families.hankel(4).assemble((np.ones((2, 4)),) * 2), r"shape \(4,\), or"),
        (lambda: families.hankel(4).assemble((np.ones((4, 2)), np.ones(4))), "2 right probes, but"),
        (lambda: families.hankel(4).assemble((np.ones(4), [1, 2, np.nan, 4])), "must be finite"),
        (lambda: families.hankel(4) + families.hankel(5), "cannot be added"),
        (lambda: families.symmetric(1000).assemble((np.ones(1000),) * 2), "the limit is 5,000"),
        (lambda: families.linear(lambda c: jnp.diag(c) + 1, 3), "must be linear"),
        (lambda: families.linear(lambda c: jnp.outer(c, c), 3), "must be linear"),
        (lambda: families.linear(np.diag, 3), "written with jax.numpy"),
        (lambda: families.circulant(2.5), "whole number"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
