"""jid as a part of other people's JAX programs, and a study of a field that it cannot run."""

import _thread
import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jid
from jid.runtime.caching import KEPT_TRACES, jit
from jid.runtime.vector.kernel import Kernel
from jid.runtime.vector.primitive import vectorised

PRELUDE = """
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 2)
import jid
import jid.runtime.vector.machine
jid.runtime.vector.machine.OPTIMISATION = 0
t = np.linspace(0, 2, 101)
"""


def output_of(program, **variables):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | variables
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert done.returncode == 0, done.stderr[-2_000:]
    return done.stdout.split()


def test_meshes_work_with_their_defaults():
    output_of("""
        jax.config.update("jax_enable_x64", True)

        def rate(start):
            field = lambda t, y, args: -jnp.where(start > 0, start, 0) * y
            experiment = jid.ODEExperiment(field, "dt(x) ~ x", ["x"], (0, 1), test_functions=4)
            system = experiment(start)
            return jid.recover(system).coefficients[0, 0] + 0 * jid.log_phi(system)

        mesh, starts = jax.make_mesh((2,), ("i",)), np.arange(1.0, 5.0)[:, None]
        spread = jax.device_put(starts, NamedSharding(mesh, P("i")))
        both = jax.vmap(jax.value_and_grad(rate))
        for program in (both, jax.shard_map(both, mesh=mesh, in_specs=P("i"), out_specs=P("i"))):
            rates, slopes = jax.jit(program)(spread)
            np.testing.assert_allclose(rates, -starts[:, 0])
            np.testing.assert_allclose(slopes, -1)
            assert rates.sharding.spec == P("i")
    """)


def test_a_program_is_cached_and_runs_on_pending_floats_after_the_main_thread(tmp_path):
    program = """
        import threading
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
        slope = lambda b: jid.recover(jid.LinearSystem(t[:, None], b)).coefficients
        line, lines = jax.jit(jax.vmap(slope)), np.float32(np.outer(range(20), t))
        upstream = jax.jit(lambda a: lines + 0 * jnp.tanh(a @ a).mean())

        def late():
            threading.main_thread().join()
            for _ in range(2):
                pending = upstream(np.eye(1_000, dtype="float32"))
                hits.clear()
                with jax.enable_x64(True):
                    print(round(float(line(pending)[-1, 0]), 4), any(hits))

        threading.Thread(target=late).start()
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    cache |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert output_of(program, **cache) == ["19.0", "False", "19.0", "False"]
    assert output_of(program, **cache) == ["19.0", "True", "19.0", "False"]


def test_a_failed_check_raises_inside_a_users_program():
    roots = jax.jit(jax.vmap(vectorised(lambda x: eqx.error_if(x, x < 0, "Negative.") ** 0.5)))
    np.testing.assert_allclose(roots(np.arange(20.0) ** 2), np.arange(20))
    with pytest.raises(Exception, match=r"error_if failed|Negative"):
        roots(np.arange(20.0) - 1).block_until_ready()


def test_ctrl_c_ends_a_kernel_that_would_run_for_ever(request):
    def endless(x):
        return jax.lax.while_loop(lambda x: x > 0, lambda x: x * x, x)

    kernel = Kernel(jax.make_jaxpr(endless)(1.0), [True])
    # A job in the background ignores the signal, and would wait here for ever.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        kernel(64, np.ones(64))
    # Every worker is free again.
    assert not kernel(64, np.zeros(64))[0].any()


def test_old_closures_are_let_go():
    apply, references = jit(lambda function, x: function(x)), []
    for shift in range(KEPT_TRACES + 3):
        references.append(weakref.ref(closure := lambda x, shift=shift: x + shift))
        assert apply(closure, np.zeros(())) == shift
    gc.collect()
    assert sum(reference() is not None for reference in references) == KEPT_TRACES


def study(field, formula, **options):
    experiment = jid.ODEExperiment(field, formula, ("x", "v"), (0.0, 10.0), **options)
    return jid.monte_carlo(experiment, jid.Gaussian([2.0, 0.0], 0.3), 16, key=jax.random.key(0))


def test_a_field_with_a_custom_vjp_has_derivatives_of_both_kinds():
    @jax.custom_vjp
    def spring(x):
        return x**3

    spring.defvjp(lambda x: (spring(x), x), lambda x, seed: (3 * x**2 * seed,))

    def experiment(cube):
        def field(t, y, args):
            return jnp.array([y[1], -0.2 * y[1] - cube(y[0])])

        formula = "dt(dt(dt(x))) ~ dt(v) + x^2*v"
        return jid.ODEExperiment(field, formula, ("x", "v"), (0, 3), test_functions=8)

    def outcome(start, cube):
        system = experiment(cube)(start)
        return jid.log_phi(system), jid.recover(system).coefficients

    found, expected = (
        jax.grad(outcome, has_aux=True)(jnp.array([2.0, 0.0]), cube)
        for cube in (spring, lambda x: x**3)
    )
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-8)
    np.testing.assert_allclose(found[1].ravel(), [-0.2, -3], rtol=1e-8)


def test_a_field_that_computes_in_float32_is_certified_to_that_precision():
    def field(t, y, args):
        x, v = y.astype("float32")
        return jnp.array([v, -0.2 * v - 1.1 * jnp.sin(x)])

    found = study(field, "dt(v) ~ v + sin(x)")
    bounds = found.certificate.error_bounds[..., 0]
    assert found.certified.all() and bounds.max() < 1e-3
    assert (abs(found.coefficients[..., 0] - [-0.2, -1.1]) <= bounds).all()


@pytest.mark.parametrize(
    ("field", "formula", "options", "cause"),
    [
        (lambda t, y, _: jnp.log(y - 9), "dt(v) ~ v", {}, "not finite at the initial state"),
        (lambda t, y, _: y**2, "dt(v) ~ v", {}, "cannot pass t = 0."),
        (lambda t, y, _: -1e6 * y, "dt(v) ~ v", {"max_steps": 800}, "max_steps=800 reach only"),
        (lambda t, y, _: -y, "dt(v) ~ v + log(x - 9)", {}, "values of log(x - 9) are not"),
    ],
    ids=["start", "blow-up", "stiff", "term"],
)
def test_a_study_whose_trials_all_fail_says_why(field, formula, options, cause):
    assert cause in study(field, formula, **options).reason
