"""Trials per second beside the error, for jid and its peers, in one run.

python benchmarks/speed.py [SYSTEM ...]
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import peers
from plain_diffrax import vmapped_diffeqsolve
from systems import SYSTEMS, System
from tables import show

import jid
from jid.runtime.devices import Devices

jax.config.update("jax_enable_x64", True)

REPEATS = 3
BASELINE = "tuned SciPy loop"


def timed(run: Callable[[], np.ndarray], repeats: int) -> tuple[np.ndarray, float]:
    """The result, and the median time."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - started)
    return result, float(np.median(seconds))


def compare(name: str, system: System, trials: int) -> list[dict]:
    experiment = jid.ODEExperiment(
        lambda t, state, args: jnp.asarray(system.field(jnp, t, state)),
        system.formula,
        system.names,
        (0.0, system.end),
    )
    sampler, key = jid.Gaussian(system.mean, 1.0), jax.random.key(0)

    def study(count: int) -> jid.Study:
        return jid.monte_carlo(experiment, sampler, count, key=key, progress=False)

    first = study(256)
    compiling = first.seconds - study(256).seconds
    whole, seconds = timed(lambda: study(trials), REPEATS)
    results = {"jid": (whole.coefficients, seconds, compiling)}
    print(f"{name}: {whole.counts}", file=sys.stderr)

    makers = {
        BASELINE: (peers.tuned_scipy, 20),
        "the same in Python floats": (functools.partial(peers.tuned_scipy, floats=True), 20),
        "vmap of diffeqsolve": (vmapped_diffeqsolve, 128),
    }
    if name == "lorenz":
        makers |= {"PySINDy": (peers.with_pysindy, 5), "wias": (peers.with_wias, 2)}
    for label, (make, count) in makers.items():
        run, starts = make(system), first.inputs[~first.failed][:count]
        _, cold = timed(lambda run=run, starts=starts: run(starts), 1)
        found, seconds = timed(lambda run=run, starts=starts: run(starts), REPEATS)
        results[label] = found, seconds, cold - seconds if "vmap" in label else 0.0

    rates = {label: len(found) / seconds for label, (found, seconds, _) in results.items()}
    return [
        {
            "system": name,
            "how": label,
            "trials/s": f"{rates[label]:,.{0 if rates[label] > 100 else 1}f}",
            "× SciPy": f"{rates[label] / rates[BASELINE]:.3g}",
            "median error": f"{np.nanmedian(np.abs(found - system.truth()).max(axis=(1, 2))):.1e}",
            "compilation": f"{compiling:.1f} s" if compiling else "",
        }
        for label, (found, _, compiling) in results.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("systems", nargs="*", metavar="SYSTEM", help=", ".join(SYSTEMS))
    parser.add_argument("--trials", type=int, default=20_000)
    arguments = parser.parse_args()
    rows = [
        row
        for name in arguments.systems or SYSTEMS
        for row in compare(
            name, SYSTEMS[name], arguments.trials // (4 if name == "lorenz96" else 1)
        )
    ]
    show(f"jax {jax.__version__} on {Devices.chosen().name}", rows)
