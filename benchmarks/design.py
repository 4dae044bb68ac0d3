"""What `design_run` gains over conventional runs, how near it comes to the best, and its time.

python benchmarks/design.py [errors times search loop] [--rigs resonator …] [--draws 40]
"""

import argparse
import runpy
import time
from pathlib import Path

import jax
import numpy as np
import rigs
from design_rivals import Bench, conventional, direct_search, hand_written
from processes import in_fresh_processes
from tables import show

import jid

jax.config.update("jax_enable_x64", True)

SEEDS = 5


def designed(model, rig, values, seed=0):
    return jid.design_run(model, rig, values=values, key=jax.random.key(seed), progress=False)


def plans_of(case, seeds):
    found = (designed(*case[:3], seed) for seed in range(seeds))
    return [(best.inputs.get("u", np.zeros_like), best.sample_times) for best in found]


def real_error(bench, plan, draws):
    """The RMS relative error of `estimate`, over records with fresh noise."""
    case, (u, times), random = bench.case, plan, np.random.default_rng(1)
    known = dict(zip(case.model.starts, bench.start, strict=True))
    t = np.union1d(0.0, times)
    inputs = {name: np.asarray(u(t)) for name in case.model.inputs}
    exact = case.model.simulate(case.values | known, t, inputs)
    errors = []
    for _ in range(draws):
        noise = float(case.rig.noise.size) * random.normal(size=(len(case.read), len(t)))
        noise[:, ~np.isin(t, times)] = np.nan
        read = {
            name: exact[name] + row for name, row in zip(case.model.observe, noise, strict=True)
        }
        data = jid.Samples({"t": t}, read | inputs)
        fit = jid.estimate(
            case.model,
            data,
            known=known,
            guess=case.values,
            noise=case.rig.noise,
            limits=dict.fromkeys(case.values, (0, None)),
        )
        errors.append([fit.values[name] / value - 1 for name, value in case.values.items()])
    return np.sqrt(np.mean(np.square(errors)))


def best_conventional(bench):
    rivals = conventional(bench, np.random.default_rng(0))
    errors = bench.errors(list(rivals.values()))[0]
    return *list(rivals.items())[errors.argmin()], errors.min()


def errors(name, draws):
    bench = Bench(case := rigs.cases()[name])
    (plan,), (kind, rival, bound) = plans_of(case, 1), best_conventional(bench)
    (expected,), (excess,) = bench.errors([plan])
    real, other = (real_error(bench, each, draws) for each in (plan, rival))
    return {
        "rig": name,
        "designed: real error": f"{real:.2e}",
        "expected": f"{expected:.2e}",
        "limits kept": "yes" if excess <= 0 else f"no, by {excess:.1e}",
        "best conventional": kind,
        "its real error ÷ designed": f"{other / real:.2f}",
        "expected ratio": f"{bound / expected:.2f}",
    }


def search(name):
    bench, random = Bench(case := rigs.cases()[name]), np.random.default_rng(0)
    by_hand = bench.plan(hand_written(bench)(random.uniform(-0.5, 0.5, case.knots))[0])
    by_key = bench.errors(plans := plans_of(case, SEEDS))[0]
    (least, hand), _ = bench.errors([direct_search(bench, random, plans), by_hand])
    return {
        "rig": name,
        "best conventional ÷ direct search": f"{best_conventional(bench)[2] / least:.2f}",
        f"designed ÷ direct search, median of {SEEDS} keys": f"{np.median(by_key) / least:.3f}",
        "worst key": f"{by_key.max() / least:.3f}",
        "hand-written ÷ designed": f"{hand / np.median(by_key):.2f}",
    }


def seconds(call):
    started = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - started


def times(name):
    jax.config.update("jax_enable_compilation_cache", False)
    case = rigs.emps() if name == "emps" else rigs.cases()[name]
    cold, *warm = (seconds(lambda: designed(*case[:3])) for _ in range(4))
    row = {"rig": name, "with compilation": f"{cold:.1f} s", "compiled": f"{min(warm):.2f} s"}
    if name == "emps":
        return row | {"hand-written, compiled": ""}
    start = np.random.default_rng(0).uniform(-0.5, 0.5, case.knots)
    by_hand = hand_written(Bench(case)).lower(start).compile()
    return row | {"hand-written, compiled": f"{seconds(lambda: by_hand(start)):.2f} s"}


def loop():
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "closed_loop.py"))
    return [
        {
            "next run": kind,
            "runs needed, by seed": [
                example["runs_needed"](example[kind], seed) for seed in range(3)
            ],
        }
        for kind in ("designed", "at_random")
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["errors"])
    parser.add_argument("--rigs", nargs="*", default=list(rigs.cases()))
    parser.add_argument("--draws", type=int, default=40)
    options = parser.parse_args()
    if "errors" in options.parts:
        show("RMS relative errors", [errors(name, options.draws) for name in options.rigs])
    if "search" in options.parts:
        show("Expected errors beside other searches", [search(name) for name in options.rigs])
    if "times" in options.parts:
        show("Times", in_fresh_processes(times, [(name,) for name in [*options.rigs, "emps"]]))
    if "loop" in options.parts:
        show("Runs until every coefficient is precise enough", loop())
