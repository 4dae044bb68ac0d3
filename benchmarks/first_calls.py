"""What a first call costs, on known values and under `jit`.

python benchmarks/first_calls.py
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from processes import in_fresh_processes
from scipy.integrate import solve_ivp
from systems import NOISE, NOISY, SAMPLES, SYSTEMS
from tables import show

import jid

jax.config.update("jax_enable_x64", True)

FORMULA = "dt(x), dt(y), dt(z) ~ poly(x, y, z, degree=2)"


def lorenz(t: float, state: np.ndarray) -> list[float]:
    x, y, z = state
    return [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]


def record(count: int, noise: float = 0.0, jitter: float = 0.0) -> jid.Samples:
    t = np.linspace(0, 10, count)
    t[1:-1] += jitter * t[1] * np.random.default_rng(1).uniform(-1, 1, count - 2)
    states = solve_ivp(lorenz, (0, 10), [1, 1, 1], "DOP853", t, rtol=1e-11, atol=1e-11).y
    states += noise * np.random.default_rng(0).normal(size=states.shape)
    return jid.Samples({"t": t}, dict(zip("xyz", states, strict=True)))


def twice(name: str, call, data) -> dict:
    row = {"call": name}
    for column in ("first, s", "again, s"):
        start = time.perf_counter()
        jax.block_until_ready(call(data))
        row[column] = f"{time.perf_counter() - start:.3f}"
    return row


def traced(plan: jid.Plan | None):
    return jax.jit(lambda data: jid.recover(jid.assemble(data, FORMULA, plan=plan)))


def known(data: jid.Samples) -> jid.Fit:
    return jid.identify(data, FORMULA)


def batch_rate(noise: float, size: int, times: str) -> dict:
    """The `times` are "shared" by the batch, "stacked" with each record's values, or "uneven"."""
    data = record(2_001, noise, jitter=0.2 * (times == "uneven"))
    plan, t = jid.plan(data, FORMULA), np.asarray(data.axes["t"])

    def recovered(t: np.ndarray, variables: dict) -> jid.Recovery:
        return jid.recover(jid.assemble(jid.Samples({"t": t}, variables), FORMULA, plan=plan))

    batch = jax.tree.map(lambda leaf: jnp.stack([leaf] * size), (t, data.variables))
    if times == "shared":
        call = jax.jit(jax.vmap(lambda _, variables: recovered(t, variables)))
    else:
        call = jax.jit(jax.vmap(recovered))
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(call(*batch))
        seconds.append(time.perf_counter() - start)
    return {
        "noise": noise,
        "records": f"{size:,}",
        "times": times,
        "first, s": f"{seconds[0]:.1f}",
        "records a second": f"{size / min(seconds):,.0f}",
    }


def first_study(name: str) -> dict:
    system = NOISY if name == "noisy" else SYSTEMS["lorenz"]
    experiment = system.experiment(samples=SAMPLES if name == "noisy" else None)
    sampler, trials, noise = system.sampler, 1_000, NOISE if name == "noisy" else None
    if name == "Kuramoto":
        experiment, sampler, trials = kuramoto(20), jid.Gaussian(np.zeros(20)), 8

    def study(key) -> np.ndarray:
        return jid.monte_carlo(experiment, sampler, trials, key=key, noise=noise).coefficients

    return twice(f"`monte_carlo`, {name}, just after import", study, jax.random.key(0))


def kuramoto(count: int) -> jid.ODEExperiment:
    random = np.random.default_rng(0)
    coupling, rates = random.uniform(size=(count, count)) / count, random.normal(size=count)

    def field(t, angles, args):
        return rates + (coupling * jnp.sin(angles[None] - angles[:, None])).sum(1)

    names = [f"s{k}" for k in range(count)]
    formula = "dt(s0) ~ 1 + " + " + ".join(f"sin({name} - s0)" for name in names[1:])
    return jid.ODEExperiment(field, formula, names, (0.0, 20.0))


if __name__ == "__main__":
    data = record(2_001)
    planned = traced(jid.plan(data, FORMULA))
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 64), data)
    rows = [
        twice("`identify`, 2,001 samples, just after import", known, data),
        twice("`identify`, 1,777 samples", known, record(1_777)),
        twice("`identify`, 3,001 noisy samples", known, record(3_001, noise=0.1)),
        twice("`jit`, 2,001 samples, with a plan", planned, data),
        twice("`jit`, 2,001 samples, without", traced(None), data),
        twice("`vmap` over 64 such records, with a plan", jax.jit(jax.vmap(planned)), batch),
    ]
    rows += in_fresh_processes(first_study, [("exact",), ("noisy",), ("Kuramoto",)])
    show("First calls", rows)
    batches = [(64, "stacked"), (1_024, "stacked"), (1_024, "shared"), (64, "uneven")]
    cases = [(noise, *batch) for noise in (0.0, 0.1) for batch in batches]
    show("`vmap` with a plan, on records of 2,001 samples", in_fresh_processes(batch_rate, cases))
