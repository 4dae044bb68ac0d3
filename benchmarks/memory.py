"""The peak memory of a whole process that runs one Lorenz study, as the study grows.

Then the same for a process that runs small studies of ever new Python functions.
"""

import argparse

import jax
import numpy as np
from processes import in_fresh_processes, peak_gigabytes
from tables import show

import jid
from jid.paper.odes import lorenz


def measure(trials, keep):
    experiment, sampler, _ = lorenz()
    study = jid.monte_carlo(experiment, sampler, trials, key=jax.random.key(0), keep=keep)
    return {
        "trials": f"{trials:,}",
        "keep": keep or "all",
        "certified": f"{study.counts['certified']:,}",
        "seconds": f"{study.seconds:.0f}",
        "peak GB": peak_gigabytes(),
    }


def with_closures(count):
    for rate in np.linspace(1.0, 2.0, count).tolist():
        experiment = jid.ODEExperiment(lambda t, x, _, k=rate: -k * x, "dt(x) ~ x", ["x"], (0, 1))
        jid.monte_carlo(experiment, jid.Gaussian([1.0]), 16, key=jax.random.key(0))
    return {"closures": count, "peak GB": peak_gigabytes()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=int, default=1_000_000)
    most = parser.parse_args().most
    cases = [(most // 100, 10), (most // 10, 10), (most, 10), (most // 10, None)]
    show("Lorenz, with compilation", in_fresh_processes(measure, cases))
    show("A study for each closure", in_fresh_processes(with_closures, [(20,), (200,)]))
