"""What the gradient of an experiment's worth costs, against that worth alone, both under `vmap`.

python benchmarks/gradients.py [CASE ...]

The times are those of the processor, summed over its cores, for one input of a batch.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from cliffs import microseconds
from systems import SYSTEMS
from tables import show

import jid
from jid.experiment_design.linear_fit import criterion_of, predicted_variance

BATCH = 128


def duffing(t, y, force):
    return jnp.array([y[1], force(t) - 0.2 * y[1] - y[0] - y[0] ** 3])


def driven(force_of, **options) -> jid.ODEExperiment:
    return jid.ODEExperiment(
        duffing,
        "dt(v) ~ f + poly(x, v, degree=3)",
        ("x", "v"),
        (0.0, 10.0),
        setup=lambda input: (jnp.zeros(2), force_of(input)),
        signals={"f": lambda t, y, force: force(t)},
        **options,
    )


def multisine(input):
    return jid.FourierSeries(input[:5], input[5:], 10.0)


def coefficients(system):
    return jnp.sum(jid.recover(system).coefficients ** 2)


def error(system):
    return jnp.log(predicted_variance(system, 0.01, {}).sum())


SINES, SAMPLED = driven(multisine), driven(multisine, samples=501)
# An experiment with ten inputs, their mean, and its worth.
CASES = {
    "multisine": (SINES, 0.0, jid.log_phi),
    "levels": (driven(lambda input: jid.HeldLevels(input, 1.0)), 0.0, jid.log_phi),
    "lorenz96": (SYSTEMS["lorenz96"]._replace(end=4.0).experiment(), 8.0, jid.log_phi),
    "samples": (SAMPLED, 0.0, jid.log_phi),
    "coefficients": (SINES, 0.0, coefficients),
    **{name: (SINES, 0.0, partial(criterion_of, name)) for name in ("A", "E", "condition")},
    "error": (SAMPLED, 0.0, error),
}


def compare(name: str) -> dict:
    experiment, mean, worth_of = CASES[name]
    inputs = np.random.default_rng(0).normal(mean, 0.5, (BATCH, 10))

    def worth(input):
        return worth_of(experiment(input))

    def time_of(function) -> float:
        batched = jax.jit(jax.vmap(function))
        assert np.isfinite(batched(inputs)).all()
        return microseconds(lambda: batched(inputs).block_until_ready(), BATCH)

    value, gradient = time_of(worth), time_of(jax.grad(worth))
    times = {"value, µs": f"{value:.0f}", "gradient, µs": f"{gradient:.0f}"}
    return {"case": name, **times, "ratio": f"{gradient / value:.1f}"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    show("Gradients", [compare(name) for name in parser.parse_args().cases or CASES])
