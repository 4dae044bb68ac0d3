"""Trials per second beside the error, for jid and its peers, in one run.

python benchmarks/speed.py [STUDY ...]

A peer that uses one core is timed alone, and its rate is multiplied by the number of cores.
"""

import argparse
import functools
import time
from collections.abc import Callable, Iterator

import compiled_peers
import diffrax
import jax
import numpy as np
import peers
from plain_diffrax import vmapped_diffeqsolve
from systems import NOISE, NOISY, SAMPLES, STIFF, SWITCHED, SYSTEMS, System
from tables import show
from threadpoolctl import threadpool_limits

import jid
from jid.runtime.devices import Devices, cores

jax.config.update("jax_enable_x64", True)

REPEATS, WANTED_ERROR = 3, 1e-9
# How it was done, the trials a second, and the coefficients found.
Result = tuple[str, float, np.ndarray]


def rate_of(run: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    """The best of a few runs, so that compilation does not count."""
    seconds = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        found = run()
        seconds.append(time.perf_counter() - started)
    return len(found) / min(seconds), found


def error_of(system: System, found: np.ndarray) -> float:
    return np.nanmedian(np.abs(found - system.truth()).max(axis=(1, 2)))


def starts_of(system: System, count: int) -> np.ndarray:
    return np.random.default_rng(0).normal(system.mean, system.spread, (count, len(system.mean)))


def study(how: str, system: System, trials: int, noise: float | None = None, **options) -> Result:
    experiment, key = system.experiment(**options), jax.random.key(0)

    def run() -> np.ndarray:
        found = jid.monte_carlo(experiment, system.sampler, trials, key=key, noise=noise)
        outside = abs(found.coefficients - system.truth()) > found.certificate.error_bounds
        # The truth is itself a fit, and so is right only to rounding.
        outside &= abs(found.coefficients - system.truth()) > 1e-13 * abs(system.truth()).max()
        assert found.certified_share > 0.9 and not outside.any(), found
        return found.coefficients

    return how, *rate_of(run)


def batched(how: str, system: System, run: Callable, trials: int) -> Result:
    return how, *rate_of(functools.partial(run, starts_of(system, trials)))


def on_one_core(how: str, system: System, run: Callable, trials: int) -> Result:
    with threadpool_limits(1):
        _, rate, found = batched(how, system, run, trials)
    return how, cores() * rate, found


def accurate_enough(system: System, make: Callable) -> Callable:
    """A peer with the fewest nodes that reach the wanted error, or else with very many."""
    for nodes in (128 * 1.1 ** np.arange(40)).astype(int):
        run = make(system, nodes)
        with np.errstate(all="ignore"):
            if error_of(system, run(starts_of(system, 64))) <= WANTED_ERROR:
                break
    return run


def loosest_tolerance(system: System) -> float:
    """The same rule for jid, whose default is often far more accurate than is wanted."""
    for rtol in (1e-7, 3e-8, 1e-8, 3e-9, 1e-9, 3e-10, 1e-10, 3e-11, 1e-11, 3e-12, 1e-12):
        found = jid.monte_carlo(
            system.experiment(rtol=rtol), system.sampler, 256, key=jax.random.key(1)
        )
        if error_of(system, found.coefficients) <= WANTED_ERROR:
            break
    return rtol


def own_vmap(system: System, rtol: float) -> Callable:
    experiment = system.experiment(rtol=rtol)
    recoveries = jax.jit(jax.vmap(lambda start: jid.recover(experiment(start))))
    return lambda starts: np.array(recoveries(starts).coefficients)


def exact(name: str) -> Iterator[Result]:
    system = SYSTEMS[name]
    share = 4 if name == "lorenz96" else 1
    yield study("jid", system, 16_384 // share)
    if (rtol := loosest_tolerance(system)) > system.experiment().scheme.rtol:
        yield study(f"jid, rtol={rtol:g}", system, 16_384 // share, rtol=rtol)
    for how in ("heyoka", "Numba"):
        run = accurate_enough(system, getattr(compiled_peers, f"exact_{how.lower()}"))
        yield on_one_core(how, system, run, 1_024 // share)
    yield on_one_core("SciPy loop", system, peers.tuned_scipy(system, floats=True), 10)
    if name == "lorenz":
        for rtol in (1e-12, 1e-10):
            yield batched(
                f"jid, in your own vmap, rtol={rtol:g}", system, own_vmap(system, rtol), 2_048
            )
        yield batched("vmap of diffeqsolve", system, vmapped_diffeqsolve(system), 128)
        yield on_one_core("PySINDy", system, peers.with_pysindy(system), 3)
        yield on_one_core("wias", system, peers.with_wias(system), 1)


def noisy() -> Iterator[Result]:
    yield study("jid", NOISY, 16_384, NOISE, samples=SAMPLES)
    yield study("jid, 50 sines", NOISY, 16_384, NOISE, samples=SAMPLES, test_functions=50)
    yield study("jid, no noise", NOISY, 16_384, samples=SAMPLES)
    yield on_one_core("heyoka", NOISY, compiled_peers.noisy_heyoka(NOISY, SAMPLES, NOISE), 1_024)


def on_own_steps(system: System, solver: diffrax.AbstractSolver, trials: int) -> Iterator[Result]:
    yield study("jid", system, trials, solver=solver)
    yield on_one_core("LSODA loop", system, peers.tuned_scipy(system, floats=True), 10)
    tolerance = system.experiment(solver=solver).scheme.rtol
    yield batched("vmap of diffeqsolve", system, vmapped_diffeqsolve(system, solver, tolerance), 32)


STUDIES = {
    "noisy": (NOISY, noisy),
    **{name: (system, functools.partial(exact, name)) for name, system in SYSTEMS.items()},
    "stiff": (STIFF, lambda: on_own_steps(STIFF, diffrax.Kvaerno5(), 512)),
    "switched": (SWITCHED, lambda: on_own_steps(SWITCHED, diffrax.Dopri8(), 2_048)),
}


def compare(name: str) -> list[dict]:
    system, results = STUDIES[name][0], list(STUDIES[name][1]())
    best = max(rate for how, rate, _ in results if not how.startswith("jid"))
    return [
        {
            "study": name,
            "how": how,
            "trials/s": f"{rate:,.{0 if rate > 100 else 1}f}",
            "× best peer": f"{rate / best:.2g}",
            "median error": f"{error_of(system, found):.1e}",
        }
        for how, rate, found in results
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    for name in parser.parse_args().studies or STUDIES:
        show(f"jax {jax.__version__} on {Devices.chosen().name}", compare(name))
