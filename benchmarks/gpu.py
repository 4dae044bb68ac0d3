"""Check a GPU against the CPU, then time it: Monte Carlo, design and Allen–Cahn, and its ceilings.

python benchmarks/gpu.py

It needs no network and no data. Without a GPU it runs small, on the CPU. A part that would start
after `--minutes` is left out, and said to be.
"""

import argparse
import importlib.util
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from plain_diffrax import vmapped_diffeqsolve
from systems import SYSTEMS
from tables import show

import jid
from jid.paper.odes import lorenz
from jid.runtime.devices import Devices, on_cpu

TARGET_RATE, TARGET_ERROR = 200_000, 1e-9


def best_time(run: Callable[[], object], repeats: int = 3) -> float:
    jax.block_until_ready(run())
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        jax.block_until_ready(run())
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def agreement() -> list[dict]:
    """A study's first trials, and systems with 10 and 66 terms, against single calls on the CPU."""
    experiment, sampler, truth = lorenz()
    study = jid.monte_carlo(experiment, sampler, 1_000, key=jax.random.key(0), progress=False)
    random, cases = np.random.default_rng(0), {}
    with jax.default_device(jax.devices("cpu")[0]):
        alone = jax.jit(lambda start: jid.recover(lorenz().experiment(start)))
        host = [alone(start) for start in study.inputs[:8]]
    first = jax.tree.map(lambda leaf: leaf[:8], jid.Recovery(study.coefficients, study.certificate))
    cases["Lorenz"] = first, host
    if not np.all(np.abs(study.coefficients - truth) <= study.certificate.error_bounds):
        sys.exit("A Lorenz coefficient lies outside its bound on this device.")
    for terms in (10, 66):
        G = random.normal(size=(8, 150, terms))
        G[::2, :, 1] = G[::2, :, 0]
        b = G @ np.ones(terms) + (np.arange(8) == 7)[:, None] * random.normal(size=150)
        solve = jax.jit(lambda G, b: jid.recover(jid.LinearSystem(G, b), "svd"))
        found = jax.device_get(jax.jit(jax.vmap(solve))(G, b))
        with jax.default_device(jax.devices("cpu")[0]):
            cases[f"{terms} terms"] = found, [solve(*pair) for pair in zip(G, b, strict=True)]
    rows = []
    for name, (found, host) in cases.items():
        expected = jax.tree.map(lambda *leaves: np.stack(leaves), *host)
        difference = np.abs(found.coefficients - expected.coefficients).max()
        ours, theirs = found.certificate, expected.certificate
        same = np.array_equal(ours.status, theirs.status) and np.array_equal(ours.rank, theirs.rank)
        if not (same and difference <= 1e-8):
            sys.exit(f"{name}: this device disagrees with the CPU (by {difference:.1e}).")
        rows.append(
            {"case": name, "statuses and ranks": "equal", "largest difference": f"{difference:.1e}"}
        )
    return rows


def ceilings() -> list[dict]:
    side, entries = (1_024, 1 << 24) if on_cpu() else (8_192, 1 << 28)
    matrix, vector = jnp.ones((side, side)), jnp.ones(entries)
    product, stream = jax.jit(lambda a: a @ a), jax.jit(lambda v: 2 * v)
    flops = 2 * side**3 / best_time(lambda: product(matrix))
    traffic = 16 * entries / best_time(lambda: stream(vector))
    return [{"float64 TFLOP/s": f"{flops / 1e12:.3g}", "memory GB/s": f"{traffic / 1e9:,.0f}"}]


def monte_carlo() -> list[dict]:
    experiment, sampler, truth = lorenz()
    sizes = [(256, 2_048)] if on_cpu() else [(None, 1 << 20), (4_096, 1 << 15), (32_768, 1 << 18)]
    rows = []

    def row(how: str, count: int, seconds: float, found: np.ndarray) -> None:
        rate, error = count / seconds, np.nanmedian(np.abs(found - truth).max(axis=(1, 2)))
        met = "yes" if rate >= TARGET_RATE and error <= TARGET_ERROR else "no"
        rows.append(
            {
                "how": how,
                "trials": f"{count:,}",
                "trials/s": f"{rate:,.0f}",
                "median error": f"{error:.1e}",
                f"{TARGET_RATE:,}/s": met,
            }
        )

    for chunk, trials in sizes:
        for seed in (0, 1):
            study = jid.monte_carlo(
                experiment,
                sampler,
                trials,
                key=jax.random.key(seed),
                chunk_size=chunk,
                progress=False,
            )
        row(
            f"jid, chunks of {chunk or 'the default size'}",
            trials,
            study.seconds,
            study.coefficients,
        )
    plain, starts = (
        vmapped_diffeqsolve(SYSTEMS["lorenz"]),
        study.inputs[: 64 if on_cpu() else 4_096],
    )
    row("vmap of diffeqsolve", len(starts), best_time(lambda: plain(starts), 1), plain(starts))
    return rows


def allen_cahn() -> list[dict]:
    if importlib.util.find_spec("skfem") is None:
        return [{"left out": "scikit-fem is not installed"}]
    from jid.paper.allen_cahn import allen_cahn

    cells, trials = (30, 64) if on_cpu() else (100, 4_096)
    experiment, sampler, truth = allen_cahn(cells)
    for seed in (0, 1):
        study = jid.monte_carlo(
            experiment, sampler, trials, key=jax.random.key(seed), progress=False
        )
    error = np.nanmedian(np.abs(study.coefficients - truth).max(axis=(1, 2)))
    return [
        {
            "mesh": f"{cells} × {cells}",
            "trials/s": f"{trials / study.seconds:,.0f}",
            "median error": f"{error:.1e}",
        }
    ]


def design() -> list[dict]:
    def duffing(t, state, force):
        u, v = state
        return jnp.array([v, force(t) - 0.2 * v - u - u**3])

    experiment = jid.ODEExperiment(
        duffing,
        "dt(v) ~ f + poly(u, v, degree=3)",
        ("u", "v"),
        (0.0, 10.0),
        setup=lambda force: (jnp.zeros(2), force),
        signals={"f": lambda t, state, force: force(t)},
        samples=501,
    )
    start = jid.FourierSeries(np.full(9, 0.05), np.full(9, 0.05), 10.0)
    starts, steps, limit, seconds = 4 if on_cpu() else 256, 10, jid.limit_rms(0.3), []
    for seed in (0, 1):
        started = time.perf_counter()
        best = jid.design(
            experiment,
            start,
            project=limit,
            starts=starts,
            steps=steps,
            key=jax.random.key(seed),
            progress=False,
        )
        seconds.append(time.perf_counter() - started)
    return [
        {
            "starts": starts,
            "steps": steps,
            "first call": f"{seconds[0]:.1f} s",
            "second": f"{seconds[1]:.1f} s",
            "certified": bool(best.certificate.certified.all()),
        }
    ]


PARTS = {
    "Against the CPU": agreement,
    "Ceilings": ceilings,
    "Lorenz Monte Carlo": monte_carlo,
    "Allen–Cahn Monte Carlo": allen_cahn,
    "Duffing design": design,
}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=6.0)
    began, minutes = time.perf_counter(), parser.parse_args().minutes
    print(f"{Devices.chosen().name}, jax {jax.__version__}" + ": no GPU, so small sizes" * on_cpu())
    for title, part in PARTS.items():
        late = time.perf_counter() - began > 60 * minutes
        show(title, [{"left out": "no time was left"}] if late else part())
    print(f"In all: {time.perf_counter() - began:.0f} s")
