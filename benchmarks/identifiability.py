"""`identifiability` on models from the literature, against their exact answers.

python benchmarks/identifiability.py FOLDER

FOLDER holds identifiability.json: for each model its equations, observe, inputs, rank and
identifiable unknowns.
"""

import argparse
import json
import time
from pathlib import Path

import jax
from tables import show

import jid


def judged(case: dict, seed: int) -> dict:
    start = time.perf_counter()
    model = jid.Mechanism(case["equations"], case["observe"], case["inputs"])
    report = jid.identifiability(model, key=jax.random.key(seed))
    found, true = set(report.identifiable), set(case["identifiable"])
    return {
        "model": case["name"],
        "rank": f"{report.rank} of {len(report.unknowns)}",
        "right": report.rank == case["rank"] and found == true,
        "false": len(found - true),
        "decided": report.decided,
        "seconds": f"{time.perf_counter() - start:.1f}",
        "combinations": ", ".join(report.combinations),
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    cases = json.loads((options.folder / "identifiability.json").read_text())
    rows = [judged(case, seed) for case in cases for seed in range(options.seeds)]
    show("Identifiability", rows)
    right, false = (sum(row[name] for row in rows) for name in ("right", "false"))
    print(f"{right} of {len(rows)} right; {false} unknowns falsely called identifiable")
