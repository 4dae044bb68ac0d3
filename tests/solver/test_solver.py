import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import jid
from jid import Status

seeds = st.integers(0, 2**32 - 1)
methods = pytest.mark.parametrize("method", ["qr", "svd"])


def of_rank(random, rows, terms, rank):
    return random.normal(size=(rows, rank)) @ random.normal(size=(rank, terms))


@methods
@pytest.mark.parametrize("rows", [6, 20])
@given(seed=seeds)
def test_full_rank_systems_are_certified_within_their_bounds(method, rows, seed):
    random = np.random.default_rng(seed)
    units = 10.0 ** random.uniform(-40, 40, 6)
    G, truth = random.normal(size=(rows, 6)) * units, random.normal(size=(6, 2)) / units[:, None]
    recovery = jid.recover(jid.LinearSystem(G, G @ truth), method)
    assert recovery.certificate.certified.all()
    assert recovery.certificate.rank == 6
    assert (np.abs(recovery.coefficients - truth) <= recovery.certificate.error_bounds).all()
    assert (recovery.certificate.error_bounds * units[:, None] < 1e-7).all()


@pytest.mark.parametrize("rows", [4, 20])
@given(seed=seeds, rank=st.integers(1, 4))
def test_deficient_systems_follow_each_method(rows, seed, rank):
    random = np.random.default_rng(seed)
    G = of_rank(random, rows, 6, rank)
    b = G @ random.normal(size=(6, 2))
    pivoted, shortest = (jid.recover(jid.LinearSystem(G, b), method) for method in ("qr", "svd"))
    for recovery in (pivoted, shortest):
        assert recovery.certificate.rank == rank
        assert (recovery.certificate.status == Status.NOT_IDENTIFIABLE).all()
        np.testing.assert_allclose(G @ recovery.coefficients, b, atol=1e-9)
    assert (np.count_nonzero(pivoted.coefficients, axis=0) == rank).all()
    np.testing.assert_allclose(shortest.coefficients, np.linalg.pinv(G, 1e-10) @ b, atol=1e-8)


def test_singular_values_are_those_of_unit_columns_and_a_wide_matrix_has_zeros():
    G = np.random.default_rng(0).normal(size=(4, 6)) * np.logspace(-3, 3, 6)
    certificate = jid.recover(jid.LinearSystem(G, np.ones((4, 2)))).certificate
    expected = scipy.linalg.svdvals(G / np.linalg.norm(G, axis=0))
    np.testing.assert_allclose(certificate.singular_values, np.r_[expected, 0, 0], atol=1e-14)


@methods
def test_only_the_dependent_coefficients_lose_their_bounds(method):
    G = np.random.default_rng(1).normal(size=(20, 6))
    G[:, 4] = 2 * G[:, 1]
    truth = np.arange(12.0).reshape(6, 2)
    recovery = jid.recover(jid.LinearSystem(G, G @ truth), method)
    determined = np.isfinite(recovery.certificate.error_bounds).all(axis=1)
    assert determined.tolist() == [True, False, True, True, False, True]
    np.testing.assert_allclose(recovery.coefficients[determined], truth[determined], atol=1e-12)


def test_an_inconsistent_target_is_a_misfit_with_least_squares_coefficients():
    random = np.random.default_rng(2)
    G = random.normal(size=(20, 6))
    b = np.column_stack([G @ np.ones(6), random.normal(size=20)])
    recovery = jid.recover(jid.LinearSystem(G, b))
    expected, squares, *_ = np.linalg.lstsq(G, b)
    assert recovery.certificate.status.tolist() == [Status.CERTIFIED, Status.MISFIT]
    assert np.isinf(recovery.certificate.error_bounds[:, 1]).all()
    np.testing.assert_allclose(recovery.coefficients, expected, atol=1e-13)
    relative = np.sqrt(squares[1]) / np.linalg.norm(b[:, 1])
    np.testing.assert_allclose(recovery.certificate.residual[1], relative)


@given(seed=seeds, digits=st.integers(2, 10))
def test_stated_errors_give_bounds_that_hold_in_the_worst_case(seed, digits):
    random = np.random.default_rng(seed)
    G, truth, error = random.normal(size=(20, 6)), random.normal(size=(6, 2)), 10.0**-digits
    # This error lies along the first coefficient's row of G⁺, so little of it shows as residual.
    push = error * np.sign(np.linalg.pinv(G)[0])[:, None]
    wrong = G - push * np.sign(truth[:, 0]), G @ truth + push
    recovery = jid.recover(jid.LinearSystem(*wrong, G_error=error, b_error=error))
    assert recovery.certificate.certified.all()
    assert (np.abs(recovery.coefficients - truth) <= recovery.certificate.error_bounds).all()


def test_float32_rounding_does_not_pass_for_rank():
    G = of_rank(np.random.default_rng(3), 20, 6, 5)
    system = jid.LinearSystem(G.astype(np.float32), (G @ np.ones((6, 2))).astype(np.float32))
    assert jid.recover(system).certificate.rank == 5


@methods
def test_a_homogeneous_system_yields_its_null_vector(method):
    random = np.random.default_rng(4)
    G = of_rank(random, 12, 4, 3)
    (null,) = scipy.linalg.null_space(G).T
    recovery = jid.recover(jid.LinearSystem(G), method)
    assert recovery.coefficients.shape == (4,)
    assert recovery.certificate.certified
    error = np.abs(recovery.coefficients - null * np.sign(null @ recovery.coefficients))
    assert (error <= recovery.certificate.error_bounds + 1e-15).all()
    assert error.max() < 1e-13
    for rank, status in [(4, Status.MISFIT), (2, Status.NOT_IDENTIFIABLE)]:
        other = jid.LinearSystem(of_rank(random, 12, 4, rank))
        assert jid.recover(other, method).certificate.status == status


def test_stacked_shots_identify_what_one_cannot():
    random = np.random.default_rng(5)
    shots, truth = random.normal(size=(5, 4, 6)), random.normal(size=(6, 2))
    listed = jid.stack([jid.LinearSystem(G, G @ truth) for G in shots])
    mapped = jid.stack(jax.vmap(lambda G: jid.LinearSystem(G, G @ truth))(shots))
    np.testing.assert_array_equal(listed.G, mapped.G)
    np.testing.assert_allclose(jid.recover(mapped).coefficients, truth, atol=1e-13)
    assert jid.recover(listed).certificate.certified.all()


@methods
def test_a_batch_gives_each_system_its_own_status(method):
    random = np.random.default_rng(6)
    # Enough lanes for jaxlib 0.10 to spread a factorisation over its threads.
    G = random.normal(size=(2_000, 20, 6))
    G[1, :, 0], G[2], G[3, 5, 2] = G[1, :, 1], 0.0, np.nan

    def solve(G):
        return jid.recover(jid.LinearSystem(G, G @ jnp.ones((6, 2))), method)

    batch = jax.jit(jax.vmap(solve))(G)
    assert batch.certificate.status[:4, 0].tolist() == [0, 1, 1, 3]
    assert batch.certificate.certified[4:].all()
    assert np.isfinite(np.delete(batch.coefficients, 3, axis=0)).all()
    for lane in range(3):
        np.testing.assert_allclose(
            batch.coefficients[lane], solve(G[lane]).coefficients, atol=1e-12
        )


def test_relations_are_sparse_and_span_the_null_space():
    G = np.random.default_rng(7).normal(size=(20, 6))
    G[:, 3], G[:, 5] = G[:, 0] - 3 * G[:, 2], 1e6 * G[:, 4]
    found = jid.relations(jid.LinearSystem(G, np.ones((20, 2))))
    np.testing.assert_allclose(found, [[1, 0, -3, -1, 0, 0], [0, 0, 0, 0, 1, -1e-6]], rtol=1e-10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(3), np.ones(3)), "G must have the shape"),
        ((np.ones((3, 2)), np.ones(4)), "b must have the shape"),
        ((np.full((3, 2), np.inf), np.ones(3)), "G must be finite"),
        ((np.ones((3, 2)) * 1j, np.ones(3)), "real numbers"),
    ],
)
def test_bad_systems_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jid.LinearSystem(*arguments)


def test_systems_with_other_terms_do_not_stack():
    first, second = (
        jid.LinearSystem(np.eye(2), np.ones(2), terms=t) for t in (["a", "b"], ["b", "a"])
    )
    with pytest.raises(ValueError, match="share their terms"):
        jid.stack([first, second])


def test_a_status_equals_its_name_and_its_number():
    status = jid.Status.MISFIT
    assert status == "misfit" and status != "certified" and status == 2 and {2: "a"}[status] == "a"
    assert (status == np.array([0, 2])).tolist() == [False, True]
