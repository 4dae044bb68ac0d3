"""Check a GPU against the CPU, then time its ceilings, each stage of a study, and whole studies.

python benchmarks/gpu.py

It needs no network, no data and no installation of jid. Without a GPU it runs small, on the CPU.
A part that would start after `--minutes` is left out, and said to be.
"""

import argparse
import importlib.util
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from plain_diffrax import vmapped_diffeqsolve
from studies import duffing_design, first_attempt
from systems import NOISE, NOISY, SAMPLES, SYSTEMS
from tables import show

import jid
from jid.montecarlo.noise import add_noise
from jid.montecarlo.results import results_of
from jid.runtime.devices import Devices, on_cpu

# The system, its samples and noise, and the trials a second that an H100 should reach.
STUDIES = {
    "exact": (SYSTEMS["lorenz"], None, None, 1_000_000),
    "noisy": (NOISY, SAMPLES, NOISE, 500_000),
}


def best_time(run: Callable[[], object], repeats: int = 3) -> float:
    jax.block_until_ready(run())
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        jax.block_until_ready(run())
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def lorenz_study(name: str) -> Callable[..., jid.Study]:
    system, samples, noise, _ = STUDIES[name]
    experiment, key = system.experiment(samples=samples), jax.random.key(0)
    return lambda trials, **options: jid.monte_carlo(
        experiment, system.sampler, trials, key=key, noise=noise, progress=False, **options
    )


def agreement() -> list[dict]:
    """Both studies, and systems with 10 and 66 terms of which some lack rank or do not fit."""

    def solved(terms: int) -> jid.Recovery:
        random = np.random.default_rng(0)
        G = random.normal(size=(8, 150, terms))
        G[::2, :, 1] = G[::2, :, 0]
        b = G @ np.ones(terms) + (np.arange(8) == 7)[:, None] * random.normal(size=150)
        solve = jax.jit(jax.vmap(lambda G, b: jid.recover(jid.LinearSystem(G, b), "svd")))
        return jax.device_get(solve(G, b))

    # Rounding parts two chaotic trajectories, which moves a noisy fit by a little.
    cases = {
        "exact study": (lambda: lorenz_study("exact")(64), 1e-8),
        "noisy study": (lambda: lorenz_study("noisy")(64), 1e-4),
        "10 terms": (lambda: solved(10), 1e-8),
        "66 terms": (lambda: solved(66), 1e-8),
    }
    rows = []
    for name, (run, tolerance) in cases.items():
        found = run()
        with jax.default_device(jax.devices("cpu")[0]):
            expected = run()
        difference = np.abs(found.coefficients - expected.coefficients).max()
        ours, theirs = found.certificate, expected.certificate
        same = np.array_equal(ours.status, theirs.status) and np.array_equal(ours.rank, theirs.rank)
        if not (same and difference <= tolerance):
            sys.exit(f"{name}: this device disagrees with the CPU (by {difference:.1e}).")
        if "study" in name and (abs(found.coefficients - NOISY.truth()) > ours.error_bounds).any():
            sys.exit(f"{name}: a coefficient lies outside its bound on this device.")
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


def stages(name: str) -> list[dict]:
    """Each compiled apart. A study fuses them, and overlaps the host's with the next chunk."""
    system, samples, noise, _ = STUDIES[name]
    attempt, runner = first_attempt(system.experiment(samples=samples), system.sampler, noise)
    indices, seconds = np.arange(runner.width), {}

    def timed(stage: str, function: Callable, *arguments):
        seconds[stage] = best_time(lambda: function(*arguments))
        return function(*arguments)

    def on_each(function: Callable) -> Callable:
        batched = eqx.filter_jit(eqx.filter_vmap(function, in_axes=(None, 0)))
        return lambda batch: batched(attempt, batch)

    def noisy(own, pair):
        system = add_noise(own.system(pair[0])[0], own.noise, jax.random.wrap_key_data(pair[1]))
        return system.with_readings(())

    alone = Devices.chosen(runner.devices.members[:1])
    keyed = timed("draw the inputs", runner.inputs.on, alone, indices)
    systems = timed(
        "step and test", on_each(lambda own, x: own.system(x)[0].with_readings(())), keyed[0]
    )
    if noise:
        systems = timed("add noise, and test again", on_each(noisy), keyed)
        seconds["add noise, and test again"] -= seconds["step and test"]
    recovery = timed("solve and certify", on_each(lambda _, own: jid.recover(own)), systems)
    summarise = jax.jit(lambda chunk: results_of((False, 10), chunk))
    timed("summarise, with keep", summarise, (indices, indices >= 0, recovery))
    timed("fetch all, without keep", lambda: jax.device_get(jax.tree.map(jnp.copy, recovery)))
    return [
        {"stage": stage, f"ms for {len(indices):,}": f"{1e3 * own:,.1f}"}
        for stage, own in seconds.items()
    ]


def studies(name: str) -> list[dict]:
    (system, *_, target), run = STUDIES[name], lorenz_study(name)
    trials = 4_096 if on_cpu() else 1 << 20
    ways = {"default": (trials, {}), "keep=10": (trials, {"keep": 10})}
    if not on_cpu():
        ways["chunk_size=4096"] = trials // 8, {"chunk_size": 4_096}
    rows = []

    def row(how: str, count: int, seconds: float, found: np.ndarray | None) -> dict:
        errors = None if found is None else np.abs(found - system.truth()).max(axis=(1, 2))
        return {
            "how": how,
            "trials": f"{count:,}",
            "trials/s": f"{count / seconds:,.0f}",
            "of the target": f"{count / seconds / target:.1%}",
            "median error": "" if errors is None else f"{np.nanmedian(errors):.1e}",
        }

    for how, (count, options) in ways.items():
        run(count, **options)
        study = run(count, **options)
        rows.append(row(how, count, study.seconds, None if "keep" in how else study.coefficients))
    if name == "exact":
        plain = vmapped_diffeqsolve(system)
        starts = np.random.default_rng(0).normal(size=(32 if on_cpu() else 4_096, 3))
        seconds = best_time(lambda: plain(starts), 1)
        rows.append(row("vmap of diffeqsolve", len(starts), seconds, plain(starts)))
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
    starts, steps, seconds = 4 if on_cpu() else 256, 10, []
    for seed in (0, 1):
        started = time.perf_counter()
        best = duffing_design(starts, steps, seed)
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
    "Exact Lorenz studies": lambda: studies("exact"),
    "Noisy Lorenz studies": lambda: studies("noisy"),
    "The stages of an exact chunk": lambda: stages("exact"),
    "The stages of a noisy chunk": lambda: stages("noisy"),
    "Duffing design": design,
    "Allen–Cahn studies": allen_cahn,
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
