"""What a GPU would run, read from the programs lowered for CUDA; and its own factorisations."""

import functools
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import PREDATOR_PREY_TRUTH, QUADRATIC, predator_prey

import jid
from jid.experiment_design.lanes import Lanes
from jid.montecarlo.attempt import Attempt
from jid.montecarlo.results import results_of
from jid.ode.grid import EvenSteps, block_steps, grid_of
from jid.ode.sampling import tabulated
from jid.paper.allen_cahn import allen_cahn
from jid.runtime import accelerated, devices, linalg, serial
from jid.runtime.batched import chunk_size, each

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
    # An array whose entries are not set yet is made on the device.
    calls = [call for call in calls if call[0] != "AllocateBuffer"]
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


def attempts(states):
    """Each way in which a study runs an ODE."""
    exact, sampled, noise = ring(states), ring(states, samples=501), np.asarray(0.1)
    grid, sampling = (
        grid_of(2.0, exact.rows, 1, 3, block_steps(), 0.0),
        tabulated(501, exact.rows, 1, 0.0),
    )
    return {
        "exact": Attempt(exact, None, "svd", grid),
        "noisy": Attempt(sampled, noise, "qr", EvenSteps(np.asarray(2), None), sampling),
        "own steps": Attempt(exact, None, "qr"),
        "noisy, own steps": Attempt(sampled, noise, "qr", None, sampling),
    }


def keyed(inputs):
    return inputs, np.zeros((len(inputs), 2), np.uint32)


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("states", [3, 10])
def test_every_path_of_an_ode_study_stays_on_the_device(states):
    def summed(attempt, batch):
        outcome = each(attempt, batch)
        return results_of((False, 2), (jnp.arange(BATCH), outcome.accepted, outcome.recovery))

    for attempt in attempts(states).values():
        assert not faults(summed, attempt, keyed(np.ones((BATCH, states))))


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("samples", [None, 201])
def test_steps_in_a_gpus_layout_recover_the_equation(samples):
    options = {"samples": samples, "test_functions": 30}
    experiment = jid.ODEExperiment(predator_prey, QUADRATIC, ("x", "y"), (0.0, 2.0), **options)
    shared = (
        (EvenSteps(np.asarray(2), None), tabulated(samples, 30, 1, 0.0))
        if samples
        else [grid_of(2.0, 30, 1, 1, block_steps(), 0.0)]
    )
    attempt = Attempt(experiment, None, "qr", *shared)
    systems = eqx.filter_jit(jax.vmap(lambda start: attempt.system(start)[0]))(
        np.array([[1.0, 1.0], [4.0, 2.0]])
    )
    for G, b in zip(systems.G, systems.b, strict=True):
        np.testing.assert_allclose(np.linalg.lstsq(G, b)[0], PREDATOR_PREY_TRUTH, atol=1e-8)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_matrix_and_finite_element_studies_stay_on_the_device():
    for size in (10, 66):
        experiment = jid.MatrixExperiment(jid.families.circulant(size), np.eye(size))
        assert not faults(each, Attempt(experiment, None, "qr"), keyed(np.ones((BATCH, size))))
    attempt = Attempt(allen_cahn(cells=40).experiment, None, "qr")
    assert not faults(each, attempt, keyed(np.ones((BATCH, 41**2))))


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(("states", "criterion"), [(3, "error"), (10, "error"), (10, "condition")])
def test_a_design_step_stays_on_the_device(states, criterion, monkeypatch):
    class Seen(Exception):
        pass

    def seen(self, batch):
        raise Seen(self.function, batch)

    monkeypatch.setattr(Lanes, "__call__", seen)
    monkeypatch.setattr("jid.experiment_design.design._certificate", lambda *_: None)
    monkeypatch.setattr("jid.experiment_design.design.worker_pool", lambda _: ThreadPoolExecutor(1))
    monkeypatch.setattr(devices.Devices, "chosen", lambda _: None)
    with pytest.raises(Seen) as step:
        jid.design(
            ring(states, samples=501), np.ones(states), criterion=criterion, key=jax.random.key(0)
        )
    assert not faults(each, *step.value.args)


def lanes(function, member, gigabytes=80, trials=10**6, count=1):
    return chunk_size(each, function, member, devices.Devices((gpu(gigabytes),) * count), trials)


def test_chunks_follow_the_device_its_memory_and_the_study():
    table = np.ones((3_001, 3_001))

    def trial(x):
        """Its result takes 200 kB, and the table that all trials share 72 MB."""
        return jnp.outer((jnp.cos(table) @ jnp.resize(x, 3_001))[:250], x)

    member = np.ones(100)
    assert [lanes(trial, member, size) for size in (80, 8)] == [65_536, 8_192]
    assert [lanes(trial, member, trials=n) for n in (100, 1_000, 1_025)] == [128, 1_024, 4_096]
    assert lanes(trial, member, trials=10**5, count=8) == 16_384


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(
    ("kind", "least"), [("exact", 2**17), ("noisy", 2**15), ("own steps", 2**17)]
)
def test_each_kind_of_study_fills_a_large_gpu(kind, least):
    assert lanes(attempts(3)[kind], (np.ones(3), np.zeros(2, np.uint32))) >= least


@pytest.fixture
def compiled():
    """The names of the programs that are compiled, or read from the persistent cache."""
    names = []

    def listen(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def chunks(monkeypatch):
    """Studies are cut up as for an accelerator. This lists the sizes of their chunks."""
    sizes, run = [], devices.Devices.run

    def counted(self, function, shared, batch, options=None):
        if function is each:
            sizes.append(len(batch[1]))
        return run(self, function, shared, batch, options)

    monkeypatch.setattr(devices.Devices, "cpu", False)
    monkeypatch.setattr(devices.Devices, "run", counted)
    jax.clear_caches()
    return sizes


def line(points):
    return jid.LinearSystem(jnp.vander(points, 2), 3 * points + 1)


DECAY = jid.ODEExperiment(lambda t, x, _: -x, "dt(x) ~ x", ("x",), (0.0, 1.0), test_functions=4)


@pytest.mark.parametrize(
    ("experiment", "size", "trials", "widths"),
    [
        (line, 4, 1_500, {4_096}),
        (DECAY, 1, 100, {128}),
        (DECAY, 1, 1_500, {1_024, 4_096}),
    ],
)
def test_a_study_compiles_only_what_it_runs_and_only_once(
    experiment, size, trials, widths, chunks, compiled
):
    sampler = jid.Gaussian(np.ones(size), 0.1)
    jid.monte_carlo(experiment, sampler, trials, key=jax.random.key(0))
    assert set(chunks) == widths
    # The sampler has two programs: one for the pilot, and one for the chunks.
    assert sum("_on_each" in name for name in compiled) == len(widths) + 2
    compiled.clear()
    study = jid.monte_carlo(experiment, sampler, trials, key=jax.random.key(0))
    assert not compiled
    assert study.certified.all()


def test_a_study_too_large_for_the_memory_measures_its_pilots_program(compiled, monkeypatch):
    monkeypatch.setattr(devices.Devices, "cpu", False)
    here, pilot = devices.Devices.chosen(jax.devices()[:1]), np.ones((1_024, 1_000))
    here.run(each, jnp.sort, pilot)
    compiled.clear()
    assert 1_024 < chunk_size(each, jnp.sort, pilot[0], here, 10**6) < 2**18
    assert not compiled


def test_serial_work_runs_on_the_hosts_cpu():
    subprocess.run([sys.executable, Path(__file__).with_name("serial_process.py")], check=True)


def test_serial_work_runs_where_it_can_if_jax_has_no_cpu(monkeypatch):
    def without_cpu(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu.")
        return jax.devices()

    monkeypatch.setattr(jax, "local_devices", without_cpu)
    monkeypatch.setattr(serial, "_host_cpu", serial._host_cpu.__wrapped__)
    assert serial.serial(jnp.negative)(jax.device_put(2.0, jax.devices()[0])) == -2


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


@pytest.mark.parametrize("size", [1, 7, 20])
def test_written_out_triangular_solves_agree_with_numpy(size):
    upper, other = (
        np.triu(RANDOM.normal(size=(size, size))) + 4 * np.eye(size),
        RANDOM.normal(size=(size, 3)),
    )
    inverse = np.linalg.inv(upper)
    np.testing.assert_allclose(accelerated.solve_upper(upper, other, BATCH), inverse @ other)
    np.testing.assert_allclose(
        accelerated.divide_by_upper(other.T, upper, BATCH), other.T @ inverse
    )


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


@pytest.mark.parametrize("decades", [4, 13])
def test_a_large_matrix_keeps_its_small_singular_values(decades):
    matrix, values = graded(320, 320, decades)
    np.testing.assert_allclose(linalg.singular_values(matrix), values, rtol=1e-6, atol=1e-15)
