"""PEtab's test suite, and published problems: their likelihoods, and fits with no guess.

python benchmarks/petab_problems.py FOLDER [--suite] [--nominal] [--fit] [--only Boehm,Bruno]

FOLDER holds `suite/v1` and `suite/v2`, the SBML cases of github.com/PEtab-dev/petab_test_suite, and
`problems`, from github.com/Benchmarking-Initiative/Benchmark-Models-PEtab.
"""

import argparse
import time
from pathlib import Path

import jax
import yaml
from tables import show

import jid

# Negative log-likelihoods: AMICI's at the nominal values, and the best that pyPESTO 0.7 with AMICI
# 1.0.1 and Fides reached from random starts in about a minute of one core, without its compiling.
REFERENCES = {
    "Armistead": (-301.92, -301.92),
    "Bachmann": (-418.41, 370.80),
    "Blasi": (-642.83, -1090.56),
    "Boehm": (138.22, 138.22),
    "Brannmark": (141.89, 148.84),
    "Bruno": (-46.69, -46.69),
    "Crauste": (190.97, 276.29),
    "Elowitz": (-63.20, -43.88),
    "Fiedler": (-58.58, -48.80),
    "Fujita": (-53.08, 3076.47),
    "Liu": (918.74, 751.65),
    "Oliveira": (9_623_407.11, 7905.02),
    "Schwen": (944.00, 941.51),
    "Sneyd": (-319.79, -319.79),
    "Zheng": (-278.33, -279.87),
}


def case(folder: Path) -> dict:
    solution = yaml.safe_load((folder / f"_{folder.name}_solution.yaml").read_text())
    try:
        problem = jid.read_petab(folder / f"_{folder.name}.yaml")
        found = problem.log_likelihood(problem.nominal)
    except (ValueError, RuntimeError) as error:
        return {"case": folder.name, "miss": str(error)[-100:]}
    right = abs(found - solution["llh"]) <= solution["tol_llh"]
    return {"case": folder.name, "miss": "" if right else f"{found:.4f} for {solution['llh']:.4f}"}


def nominal(name: str, path: Path) -> dict:
    problem = jid.read_petab(path)
    found, reference = -problem.log_likelihood(problem.nominal), REFERENCES.get(name, ["?"])[0]
    return {"problem": name, "jid": f"{found:.2f}", "AMICI": reference}


def fitted(name: str, path: Path, seed: int, effort: float) -> dict:
    start, problem = time.process_time(), jid.read_petab(path)
    fit = jid.estimate(problem, key=jax.random.key(seed), effort=effort)
    seconds, references = time.process_time() - start, REFERENCES.get(name, ["?"])
    return {
        "problem": name,
        # A new run at the fitted values, so that the figure does not rest on the search's own.
        "jid": f"{-problem.log_likelihood(fit.values):.2f}",
        "best known": min(references),
        "pyPESTO": references[-1],
        "CPU s": f"{seconds:.0f}",
        "starts": "{} of {}".format(*fit.summary.starts),
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    for part in ("suite", "nominal", "fit"):
        parser.add_argument(f"--{part}", action="store_true")
    parser.add_argument("--only", default="", help="Parts of problems' names, with commas.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--effort", type=float, default=1.0)
    options = parser.parse_args()
    every = not (options.suite or options.nominal or options.fit)
    for version in ("v1", "v2") if options.suite or every else ():
        cases = list(map(case, sorted((options.folder / "suite" / version).glob("0*"))))
        misses = [row for row in cases if row["miss"]]
        print(f"Version {version[1]}: {len(cases) - len(misses)} of {len(cases)} cases are right.")
        if misses:
            show("Misses", misses)
    paths = {
        path.stem.partition("_")[0]: path
        for part in options.only.split(",")
        for path in sorted(options.folder.glob(f"problems/*/*{part}*.yaml".replace("**", "*")))
    }
    if options.nominal or every:
        show("At the nominal values", [nominal(*pair) for pair in paths.items()])
    if options.fit or every:
        rows = [fitted(*pair, options.seed, options.effort) for pair in paths.items()]
        show("Fitted with no guess; the time includes reading and compiling", rows)
