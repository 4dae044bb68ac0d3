"""The peak memory of a whole process that runs one Lorenz study, as the study grows."""

import argparse

import jax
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=int, default=1_000_000)
    most = parser.parse_args().most
    cases = [(most // 100, 10), (most // 10, 10), (most, 10), (most // 10, None)]
    show("Lorenz, with compilation", in_fresh_processes(measure, cases))
