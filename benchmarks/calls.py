"""Each public call and command, cold and warm, on a small and a large input, beside its peer.

python benchmarks/calls.py [CALL ...]

Every row has a fresh process. The first call includes any compilation, but not the import.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import scipy.linalg
from plain_diffrax import sine_matrices
from processes import in_fresh_processes
from scipy.integrate import odeint
from scipy.optimize import least_squares
from systems import SYSTEMS, System
from tables import show

import jid

# A call is not repeated once it has taken this long in all.
_LONG_SECONDS = 8


class Case(NamedTuple):
    input: str
    ours: Callable[[], object]
    peer: str = ""
    theirs: Callable[[], object] | None = None


def simulated(system: System, start, times: np.ndarray, tolerance: float = 1e-10) -> np.ndarray:
    def field(state, t):
        return system.field(np, t, state.tolist())

    return odeint(field, start, times, rtol=tolerance, atol=tolerance)


def record(count: int) -> pd.DataFrame:
    """Rössler's system, with 1 % noise."""
    system, times = SYSTEMS["rossler"], 0.02 * np.arange(count)
    states = simulated(system, [1.0, -6.0, 0.1], times)
    states += 0.01 * states.std(axis=0) * np.random.default_rng(0).normal(size=states.shape)
    return pd.DataFrame({"t": times, **dict(zip(system.names, states.T, strict=True))})


def weak_sindy(table: pd.DataFrame, threshold: float, degree: int = 2) -> object:
    import pysindy

    times, polynomials = table["t"].to_numpy(), pysindy.PolynomialLibrary(degree=degree)
    # Each test function spans 200 samples, and together they cover the record twice.
    options = {"K": max(len(times) // 100, 50), "H_xt": 100 * times[1]}
    library = pysindy.WeakPDELibrary(polynomials, spatiotemporal_grid=times, **options)
    with warnings.catch_warnings(action="ignore"):
        model = pysindy.SINDy(pysindy.STLSQ(threshold, alpha=0), library)
        return model.fit(table.iloc[:, 1:].to_numpy(), t=times)


def identify(large: bool, select: bool = False, degree: int = 2) -> Case:
    table = record(100_000 if large else 1_500)
    formula = SYSTEMS["rossler"].formula.replace("degree=2", f"degree={degree}")
    return Case(
        f"{len(table):,} samples",
        lambda: jid.identify(table, formula, select=select),
        "PySINDy",
        lambda: weak_sindy(table, 0.1 * select, degree),
    )


def refine(large: bool) -> Case:
    times = 0.05 * np.arange(10_000 if large else 600)

    def solved(unknowns: np.ndarray) -> np.ndarray:
        a, b, c, d, *start = unknowns

        def field(y, _):
            u, v = y.tolist()
            return [a * v, b * u + c * v + d * u * u * v]

        return odeint(field, start, times, rtol=1e-9, atol=1e-9)

    noise = 0.05 * np.random.default_rng(0).normal(size=(len(times), 2))
    states = solved(np.array([1.0, -1.0, 1.5, -1.5, 1.0, 0.0])) + noise
    data = jid.Samples({"t": times}, dict(zip("uv", states.T, strict=True)))
    fit = jid.identify(data, ["dt(u) ~ v", "dt(v) ~ u + v + u^2*v"])
    guess = np.concatenate([*(equation.coefficients for equation in fit.equations), states[0]])
    return Case(
        f"{len(times):,} samples",
        lambda: jid.refine(fit, data),
        "`least_squares` over `odeint`",
        lambda: least_squares(lambda own: (solved(own) - states).ravel(), guess),
    )


def design(large: bool) -> Case:
    import rigs
    from design import designed
    from design_rivals import Bench, hand_written

    name = list(rigs.cases())[3 if large else 0]
    case = rigs.cases()[name]
    start = np.random.default_rng(0).uniform(-0.5, 0.5, case.knots)
    by_hand = hand_written(Bench(case))
    return Case(name, lambda: designed(*case[:3]), "diffrax and optax", lambda: by_hand(start))


def fewest_shots(large: bool) -> Case:
    system = SYSTEMS["lorenz96" if large else "halvorsen"]._replace(end=0.05)
    experiment, key = system.experiment(), jax.random.key(0)

    def by_hand() -> list[int]:

        times = np.linspace(0, system.end, 1_001)
        values, random = sine_matrices(system, times)[0], np.random.default_rng(0)

        def count() -> int:
            rows = []
            while not rows or np.linalg.matrix_rank(np.vstack(rows)) < rows[0].shape[1]:
                states = simulated(system, random.normal(system.mean), times, 1e-12)
                rows.append(values @ system.library(np, times, states))
            return len(rows)

        return [count() for _ in range(5)]

    return Case(
        f"{len(experiment.terms)} terms",
        lambda: jid.fewest_shots(experiment, system.sampler, key=key),
        "`odeint` and `matrix_rank`",
        by_hand,
    )


def simulate(large: bool) -> Case:
    system, times = SYSTEMS["rossler"], 0.02 * np.arange(200_000 if large else 500)
    model, start = jid.Model(jid.identify(record(3_000), system.formula, select=True)), [1, -6, 0.1]
    return Case(
        f"{len(times):,} times",
        lambda: model.simulate(start, times),
        "`odeint`",
        lambda: simulated(system, start, times),
    )


def recover_matrix(large: bool) -> Case:
    size, random = 1_000 if large else 60, np.random.default_rng(0)
    family, probes = jid.families.hankel(size), random.normal(size=(size, 2))
    products = scipy.linalg.hankel(*np.split(random.normal(size=2 * size), 2)) @ probes

    def by_hand() -> object:
        rows = [scipy.linalg.convolution_matrix(own, size).T for own in probes.T]
        return np.linalg.lstsq(np.vstack(rows), products.T.ravel())

    return Case(
        f"Hankel, n = {size:,}",
        lambda: jid.recover_matrix(family, (probes, products)),
        "`numpy.linalg.lstsq`",
        by_hand,
    )


def finite_elements(large: bool) -> Case:
    from finite_elements import plain

    from jid.paper.allen_cahn import allen_cahn, unit_square

    cells = 120 if large else 24
    (experiment, sampler, _), basis = allen_cahn(cells), unit_square(cells)
    forcing = np.asarray(sampler(jax.random.key(0)))
    return Case(
        f"{cells} × {cells} mesh",
        lambda: jid.recover(experiment(forcing)),
        "scikit-fem",
        lambda: plain(basis, forcing),
    )


def command(*arguments: str) -> Callable[[], object]:
    """It starts with an empty cache of compiled programs, and includes the import."""
    cache = tempfile.TemporaryDirectory()
    return lambda: subprocess.run(
        [sys.executable, *arguments],
        check=True,
        capture_output=True,
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache.name},
    )


def identify_command(large: bool, *options: str) -> Case:
    table, path = record(100_000 if large else 1_500), Path("record.csv")
    table.to_csv(path, index=False)
    script = (
        "import pandas, pysindy; table = pandas.read_csv('record.csv').to_numpy(); "
        "pysindy.SINDy().fit(table[:, 1:], t=table[:, 0]).print()"
    )
    ours = command("-m", "jid", "identify", str(path), *options)
    return Case(f"{len(table):,} rows", ours, "a PySINDy script", command("-c", script))


def reproduce_command(large: bool) -> Case:
    chosen = [] if large else ["lorenz"]
    return Case(" ".join(chosen) or "all seven", command("-m", "jid", "reproduce", *chosen))


CALLS = {
    "identify": identify,
    "select": lambda large: identify(large, select=True),
    "select, cubic": lambda large: identify(large, select=True, degree=3),
    "refine": refine,
    "design": design,
    "fewest_shots": fewest_shots,
    "Model.simulate": simulate,
    "recover_matrix": recover_matrix,
    "FiniteElementExperiment": finite_elements,
    "jid identify -e": lambda large: identify_command(large, "-e", SYSTEMS["rossler"].formula),
    "jid identify": identify_command,
    "jid reproduce": reproduce_command,
}


def cold_and_warm(call: Callable[[], object], least: int) -> tuple[float, float]:
    seconds = []
    while len(seconds) < least or (len(seconds) < 4 and sum(seconds) < _LONG_SECONDS):
        started = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - started)
    return seconds[0], min(seconds)


def measure(name: str, large: bool) -> dict:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        case = CALLS[name](large)
        cold, warm = cold_and_warm(case.ours, 2)
        peer = case.theirs and cold_and_warm(case.theirs, 1 + (name == "design"))[1]
    print(name, case.input, cold, warm, peer, file=sys.stderr)
    return {
        "call": f"`{name}`",
        "input": case.input,
        "first, s": f"{cold:.3g}",
        "again, s": f"{warm:.3g}",
        "peer": case.peer,
        "peer again, s": f"{peer:.3g}" if peer else "",
        "peer ÷ jid": f"{peer / warm:.2g}" if peer else "",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("calls", nargs="*", metavar="CALL", help=", ".join(CALLS))
    cases = [
        (name, large) for name in parser.parse_args().calls or CALLS for large in (False, True)
    ]
    show("Public calls and commands", in_fresh_processes(measure, cases))
