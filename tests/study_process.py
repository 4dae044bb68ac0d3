"""One small study and design in a process of its own: `python study_process.py OUT [OPTION=…]`."""

import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jid

TRIALS = 1_003


def experiment(x):
    """Fails for some inputs and is degenerate for others, so that every count is in use."""
    t = jnp.linspace(0, 1, 12)
    G = jnp.column_stack([t, jnp.where(x[0] > 1.9, t, jnp.exp(x[0] * t)), jnp.sin(x[1] + t)])
    return jid.LinearSystem(G, G @ jnp.array([1.0, 2.0, x[1]]), valid=x[1] < 2)


def study(**options):
    sampler = jid.Gaussian(np.zeros(2))
    return jid.monte_carlo(
        experiment, sampler, TRIALS, key=jax.random.key(0), chunk_size=2, **options
    )


def decay():
    ode = jid.ODEExperiment(lambda t, x, _: -x * x, "dt(x) ~ x + x^2", ["x"], (0.0, 1.0))
    return jid.monte_carlo(ode, jid.Gaussian([1.0], 0.1), 37, key=jax.random.key(0), chunk_size=8)


def lorenz(t, state, rho):
    x, y, z = state
    return [10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z]


def chaotic(rho=28.0, end=40.0, **options):
    """Rounding alone sends each of its trajectories elsewhere."""
    formula = "dt(x), dt(y), dt(z) ~ poly(x, y, z, degree=2)"
    ode = jid.ODEExperiment(lorenz, formula, ["x", "y", "z"], (0.0, end), args=rho)
    sampler, key = jid.Gaussian(np.array([-8.0, 7.0, 27.0])), jax.random.key(0)
    return jid.monte_carlo(ode, sampler, 140, key=key, chunk_size=1, keep=2, **options)


def design():
    limit = jid.limit_amplitude(1.5)
    return jid.design(
        experiment,
        np.array([0.3, -0.2]),
        project=limit,
        criterion="D",
        starts=5,
        steps=4,
        key=jax.random.key(0),
    )


def die_in_write(count):
    """Leave half a file behind on the `count`-th write, as a power cut would."""
    savez, writes = np.savez, iter(range(1, count + 1))
    jid.montecarlo.checkpoint._WRITING_SHARE = 1e9

    def dying(file, **arrays):
        savez(file, **arrays)
        if next(writes) == count:
            file.truncate(file.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    np.savez = dying


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    out, options = sys.argv[1], dict(argument.split("=") for argument in sys.argv[2:])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(options.get("devices", 1)))
    if "port" in options:
        address = f"127.0.0.1:{options['port']}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(options["process"]),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    if "die" in options:
        die_in_write(int(options["die"]))
    found = study(checkpoint=options.get("checkpoint"), keep=3 if "die" in options else None)
    np.savez(
        out,
        inputs=found.inputs,
        coefficients=found.coefficients,
        verdict=str(found.verdict),
        device=found.device,
        decay=decay().coefficients,
        history=design().history,
    )
