"""What a designed input gains over random ones of equal energy, and what the search costs.

python benchmarks/weak_design.py [duffing van-der-pol pendulum gradients chaos]
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from tables import show

import jid
from jid.experiment_design.design import for_search
from jid.paper.odes import lorenz

jax.config.update("jax_enable_x64", True)

END, SAMPLES, RMS, NOISE = 10.0, 501, 0.3, 1e-3
RANDOM_INPUTS, SCREENING_DRAWS, FINALISTS, FRESH_DRAWS = 4_096, 16, 32, 1_000
TIMES = np.linspace(0, END, SAMPLES)
# Each system's acceleration without the forcing, and its dictionary.
CUBIC = "poly(u, v, degree=3)"
SYSTEMS = {
    "duffing": (lambda u, v: -0.2 * v - u - u**3, CUBIC),
    "van-der-pol": (lambda u, v: 0.5 * (1 - u**2) * v - 2 * u, CUBIC),
    "pendulum": (lambda u, v: -0.1 * v - 2 * jnp.sin(u), "1 + u + v + sin(u) + u*v + v^3"),
}


def harmonics(amplitudes):
    """Eight harmonics of the span, as cosines and then sines."""
    return jid.FourierSeries(jnp.r_[0.0, amplitudes[:8]], jnp.r_[0.0, amplitudes[8:]], END)


def to_energy(amplitudes):
    return amplitudes * RMS * np.sqrt(2) / jnp.linalg.norm(amplitudes)


def chirp(amplitude):
    """From zero up to the eighth harmonic."""
    return lambda t: amplitude[0] * jnp.sin(8 * np.pi * (t / END) ** 2)


def binary(levels):
    """Sixteen levels, with edges a few samples wide so that the record resolves them."""
    edges = END * np.arange(1, 16) / 16

    def signal(t):
        rises = (1 + jnp.tanh((jnp.asarray(t)[..., None] - edges) / 0.05)) / 2
        return levels[0] + rises @ jnp.diff(levels)

    return signal


def at_energy(forcing, inputs):
    return np.array(
        [input * RMS / np.sqrt(np.mean(forcing(input)(TIMES) ** 2)) for input in inputs]
    )


def experiment_of(name, forcing, end=END, samples=SAMPLES):
    acceleration, dictionary = SYSTEMS[name]
    return jid.ODEExperiment(
        lambda t, state, input: jnp.array([state[1], acceleration(*state) + forcing(input)(t)]),
        f"(dt(v) - f) ~ {dictionary}",
        ("u", "v"),
        (0.0, end),
        setup=lambda input: (jnp.zeros(2), input),
        signals={"f": lambda t, state, input: forcing(input)(t)},
        samples=samples,
    )


def errors_of(experiment, inputs, draws, seed, noise=NOISE):
    """Each input's RMS coefficient error over noisy records, by least squares on every column."""

    @jax.jit
    @jax.vmap
    def columns(input, key):
        system = experiment(input)
        (readings,) = system.readings
        shape = len(readings.sensors), draws + 1, experiment.samples
        errors = noise * jax.random.normal(key, shape).at[:, 0].set(0.0)
        noisy = {n: readings.values[n] + e for n, e in zip(readings.sensors, errors, strict=True)}
        return system.uncertainty.weights[:, None] * jax.vmap(lambda v: readings.columns(v))(noisy)

    size, terms, found = min(max(2_048 // draws, 1), len(inputs)), len(experiment.terms), []
    for first in range(0, len(inputs), size):
        chunk = np.resize(inputs[first:], (size, *inputs.shape[1:]))
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), first), size)
        factor = np.linalg.qr(np.asarray(columns(chunk, keys)), mode="r")[..., :terms, :]
        fits = np.linalg.solve(factor[..., :terms], factor[..., terms:])
        found += list(np.sqrt(np.mean((fits[:, 1:] - fits[:, :1]) ** 2, axis=(1, 2, 3))))
    return np.array(found[: len(inputs)])


def gains(name):
    experiment, random = experiment_of(name, harmonics), np.random.default_rng(0)
    start = to_energy(random.normal(size=16))
    started = time.perf_counter()
    best = jid.design(experiment, start, project=to_energy, key=jax.random.key(0))
    seconds = time.perf_counter() - started

    inputs = jax.vmap(to_energy)(random.normal(size=(RANDOM_INPUTS, 16)))
    screened = errors_of(experiment, inputs, SCREENING_DRAWS, seed=1)
    # The screening flatters its winners, so they meet fresh noise beside the design.
    finalists = jnp.vstack([best.input, inputs[np.argsort(screened)[:FINALISTS]]])
    designed, *others = errors_of(experiment, finalists, FRESH_DRAWS, seed=2)
    swept = errors_of(
        experiment_of(name, chirp), at_energy(chirp, np.ones((1, 1))), FRESH_DRAWS, seed=2
    )[0]
    signs = at_energy(binary, random.choice([-1.0, 1.0], (64, 16)))
    switched = np.median(errors_of(experiment_of(name, binary), signs, 64, seed=2))
    rivals = {"median random": np.median(screened), f"best of {RANDOM_INPUTS:,}": min(others)}
    rivals |= {"chirp": swept, "median binary": switched}
    return {
        "system": name,
        "designed error": f"{designed:.1e}",
        **{label: f"{error / designed:.3g}×" for label, error in rivals.items()},
        "time, with compilation": f"{seconds:.1f} s",
    }


def cost(function, input):
    compiled = jax.jit(function).lower(input).compile()
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        jax.block_until_ready(compiled(input))
        seconds.append(time.perf_counter() - started)
    return np.median(seconds), compiled.memory_analysis().temp_size_in_bytes


def gradients():
    inputs, rows = jax.vmap(to_energy)(np.random.default_rng(0).normal(size=(8, 16))), []
    for end, samples in [(10, SAMPLES), (30, None), (300, None)]:
        plain = experiment_of("duffing", harmonics, float(end), samples)
        for label, experiment in [
            ("design", for_search(plain, inputs[0], False)),
            ("jax.grad", plain),
        ]:

            def value(input, experiment=experiment):
                return jid.log_phi(experiment(input))

            forward, _ = cost(jax.vmap(value), inputs)
            backward, memory = cost(jax.vmap(jax.grad(value)), inputs)
            rows.append(
                {
                    "T": end,
                    "samples": samples or "none",
                    "as run by": label,
                    "forward": f"{1e3 * forward:.1f} ms",
                    "gradient ÷ forward": f"{backward / forward:.1f}",
                    "gradient's memory": f"{memory / 1e6:.1f} MB",
                }
            )
    show("The gradient of log φ for 8 Duffing inputs", rows)


def chaos():
    """Lorenz's initial state, within a box."""
    paper, box, rows = lorenz().experiment, jid.limit_box(-30.0, 30.0), []
    inputs = np.random.default_rng(0).uniform(-30, 30, (256, 3))
    for end in (2.0, 10.0, 40.0):
        experiment = jid.ODEExperiment(
            paper.field, paper.formula, ("x", "y", "z"), (0.0, end), samples=int(100 * end) + 1
        )
        slope = jax.jit(jax.vmap(jax.grad(lambda start, e=experiment: jid.log_phi(e(start)))))
        best = jid.design(experiment, np.ones(3), project=box, key=jax.random.key(0), noise=1e-2)
        # A real start is never exact, so a design must not rest on the luck of one trajectory.
        nearby = best.input + 1e-3 * np.random.default_rng(1).normal(size=(32, 3))
        errors = errors_of(experiment, np.vstack([nearby, inputs]), 16, seed=1, noise=1e-2)
        gain = np.median(errors[32:]) / np.median(errors[:32])
        rows.append(
            {
                "T": f"{end:g}",
                "median ‖∇ log φ‖": f"{np.median(np.linalg.norm(slope(inputs[:16]), axis=1)):.0e}",
                "search": "evolution" if best.chaotic else "gradient",
                "median random ÷ designed": f"{gain:.2g}×",
            }
        )
    show("Lorenz over growing horizons", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=[*SYSTEMS, "gradients", "chaos"])
    parts = parser.parse_args().parts
    if rows := [gains(name) for name in parts if name in SYSTEMS]:
        show("RMS coefficient error of other inputs, as a multiple of the design's", rows)
    if "gradients" in parts:
        gradients()
    if "chaos" in parts:
        chaos()
