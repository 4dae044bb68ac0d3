"""The peak memory of a whole process that runs one large Lorenz study.

python benchmarks/memory.py [--trials 100000]
"""

import argparse
import resource
import sys

import jax

import jid
from jid.edges.paper.odes import lorenz

jax.config.update("jax_enable_x64", True)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=100_000)
    experiment, sampler, _ = lorenz()
    print(jid.monte_carlo(experiment, sampler, parser.parse_args().trials, key=jax.random.key(0)))
    unit = 1 if sys.platform == "darwin" else 1024
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.2f} GB")
