"""What a GPU would run, read from the programs lowered for CUDA; and its own factorisations."""

import functools
import math
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import PREDATOR_PREY_TRUTH, QUADRATIC, predator_prey

import jid
from jid.experiment_design import search
from jid.montecarlo import trials
from jid.montecarlo.planning import in_lockstep
from jid.paper.allen_cahn import allen_cahn
from jid.runtime import accelerated, devices, linalg

RANDOM = np.random.default_rng(0)
BATCH = 8
CALL = re.compile(r"custom_call @(\w+)\(.*?: \((?:tensor<((?:\d+x)*))?")


def gpu(gigabytes=80):
    memory = {"bytes_limit": gigabytes << 30}
    return SimpleNamespace(platform="gpu", process_index=0, memory_stats=lambda: memory)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "default_device", gpu)
    jax.clear_caches()
    yield
    jax.clear_caches()


def faults(function, *arguments):
    """The calls that leave the device, or that jaxlib runs once for each matrix of a batch."""
    arrays, rest = eqx.partition(arguments, eqx.is_array)
    traced = jax.jit(lambda arrays: function(*eqx.combine(arrays, rest))).trace(arrays)
    calls = CALL.findall(traced.lower(lowering_platforms=("cuda",)).as_text())
    assert calls

    def is_batched(name, shape):
        *batch, rows, columns = map(int, shape.split("x")[:-1])
        limit = {
            "cusolver_geqrf_ffi": 129 * math.prod(batch) - 1,
            "cusolver_getrf_ffi": 129 * math.prod(batch) - 1,
            "cusolver_gesvdj_ffi": 32,
        }.get(name, 0)
        return max(rows, columns) <= limit or (name.startswith("cusolver") and not batch)

    return {name for name, shape in calls if shape.count("x") < 2 or not is_batched(name, shape)}


def test_the_reading_of_programs_finds_each_kind_of_fault():
    batch = np.ones((BATCH, 66, 66))
    assert faults(jnp.linalg.qr, batch) == {"cusolver_orgqr_ffi"}
    assert faults(jnp.linalg.svdvals, batch) == {"cusolver_gesvdj_ffi"}
    assert faults(functools.partial(jnp.linalg.qr, mode="raw"), np.ones((2, 999, 3)))
    assert "hybrid" in str(faults(functools.partial(jax.lax.linalg.qr, pivoting=True), batch))
    with pytest.raises(ValueError, match="different from the lowering platform"):
        faults(lambda x: jax.pure_callback(np.sin, jax.typeof(x), x), batch)


def ring(states, **options):
    """Lorenz-96, whose quadratic dictionary has 10 terms for 3 states and 66 for 10."""
    names = [f"x{k}" for k in range(states)]
    formula = f"dt(x0), dt(x1) ~ poly({', '.join(names)}, degree=2)"

    def field(t, x, args):
        return (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + 8

    return jid.ODEExperiment(field, formula, names, (0.0, 2.0), **options)


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("states", [3, 10])
def test_every_path_of_an_ode_study_stays_on_the_device(states):
    starts, sampled = np.ones((BATCH, states)), ring(states, samples=501)

    def shared_steps(experiment, starts):
        systems = in_lockstep((experiment, jnp.asarray(3), jnp.zeros(())), starts).systems
        return [trials.solve_each(method, systems) for method in ("qr", "svd")]

    assert not faults(shared_steps, ring(states), starts)
    assert not faults(trials.run_and_solve, (ring(states), "qr"), starts)
    assert not faults(trials.run_and_solve, (sampled, "qr"), starts)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_steps_in_a_gpus_layout_recover_the_equation():
    experiment = jid.ODEExperiment(predator_prey, QUADRATIC, ("x", "y"), (0.0, 2.0))
    shared = experiment, jnp.asarray(4), jnp.zeros(())
    systems = eqx.filter_jit(in_lockstep)(shared, np.array([[1.0, 1.0], [4.0, 2.0]])).systems
    for G, b in zip(systems.G, systems.b, strict=True):
        np.testing.assert_allclose(np.linalg.lstsq(G, b)[0], PREDATOR_PREY_TRUTH, atol=1e-8)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_matrix_and_finite_element_studies_stay_on_the_device():
    for size in (10, 66):
        experiment = jid.MatrixExperiment(jid.families.circulant(size), np.eye(size))
        assert not faults(trials.run_and_solve, (experiment, "qr"), np.ones((BATCH, size)))
    experiment = allen_cahn(cells=40).experiment
    assert not faults(trials.run_and_solve, (experiment, "qr"), np.ones((BATCH, 41**2)))


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(("states", "criterion"), [(3, "error"), (10, "error"), (10, "condition")])
def test_a_design_step_stays_on_the_device(states, criterion, monkeypatch):
    class Seen(Exception):
        pass

    def seen(self, vectors, reference):
        raise Seen((self.objective, self.scale, reference), vectors)

    monkeypatch.setattr(search.Search, "_evaluate", seen)
    monkeypatch.setattr("jid.experiment_design.design._certificate", lambda *_: None)
    monkeypatch.setattr("jid.experiment_design.design.worker_pool", lambda _: ThreadPoolExecutor(1))
    monkeypatch.setattr(devices.Devices, "chosen", lambda _: None)
    with pytest.raises(Seen) as step:
        jid.design(
            ring(states, samples=501), np.ones(states), criterion=criterion, key=jax.random.key(0)
        )
    assert not faults(search.evaluate_each, *step.value.args)


def test_chunks_follow_the_device_its_memory_and_the_study():
    def lanes(gigabytes, trials, count=1):
        return devices.Devices((gpu(gigabytes),) * count).lanes(256, 1 << 30, 120_000, trials)

    assert [lanes(80, 10**6), lanes(8, 10**6), lanes(80, 100)] == [131_072, 8_192, 1_024]
    assert lanes(80, 10**5, count=8) == 16_384


def graded(rows, columns, decades):
    left, right = (np.linalg.qr(RANDOM.normal(size=(n, columns)))[0] for n in (rows, columns))
    values = np.logspace(0, -decades, columns)
    return left * values @ right.T, values


@pytest.mark.parametrize("size", [33, 66])
def test_jacobi_agrees_with_lapack(size):
    matrix, _ = graded(size, size, 18)
    twice = np.c_[matrix[:, 1:], matrix[:, 1]]
    batch = np.array([matrix, 1e200 * np.triu(twice), twice, 0 * matrix, np.eye(size)])
    values = jax.vmap(lambda one: accelerated.singular_values(one, len(batch)))(batch)
    vectors = jax.vmap(lambda one: accelerated.right_vectors(one, len(batch)))(batch)
    for one, found, basis in zip(batch, values, vectors, strict=True):
        scale = np.abs(one).max() or 1.0
        expected = np.linalg.svd(one / scale, compute_uv=False)
        np.testing.assert_allclose(found / scale, expected, atol=1e-13 * size)
        np.testing.assert_allclose(
            np.linalg.norm(one / scale @ basis, axis=0), expected, atol=1e-13 * size
        )
        np.testing.assert_allclose(basis.T @ basis, np.eye(size), atol=1e-13)


def test_a_tall_ill_conditioned_matrix_needs_no_q():
    matrix, values = graded(3_000, 7, 12)
    factor = accelerated.triangle(matrix, batch=2)
    np.testing.assert_allclose(np.linalg.svd(factor, compute_uv=False), values, atol=1e-15)
    inverse = np.asarray(accelerated.left_inverse(matrix, batch=2))
    np.testing.assert_allclose(inverse @ matrix, np.eye(7), atol=1e-3)
    np.testing.assert_allclose(
        np.linalg.svd(inverse, compute_uv=False)[:3], 1 / values[:-4:-1], rtol=1e-3
    )


def test_the_solver_gives_the_same_certificates_with_them(monkeypatch):
    """One system at a time: a batch of LAPACK calls may deadlock a CPU."""
    G, c = RANDOM.normal(size=(3, 64, 34)), RANDOM.normal(size=34)
    G[1, :, 7] = G[1, :, 3] - G[1, :, 5]
    b = G @ c + [[0], [0], [1]] * RANDOM.normal(size=64)

    def solve():
        jax.clear_caches()
        traced = jax.jit(lambda *pair: jid.recover(jid.LinearSystem(*pair), "svd"))
        return list(map(traced, G, b))

    expected = solve()
    for name in ("singular_values", "right_vectors", "left_inverse"):
        own = functools.partial(getattr(accelerated, name), batch=BATCH)
        monkeypatch.setattr(linalg, name.replace("left_inverse", "_inverse_by_qr"), own)
    found = solve()
    jax.clear_caches()
    assert [each.certificate.status for each in found] == [0, 1, 2]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.coefficients, theirs.coefficients, atol=1e-12)
        unknown = (np.isinf(each.certificate.error_bounds) for each in (ours, theirs))
        np.testing.assert_array_equal(*unknown)
