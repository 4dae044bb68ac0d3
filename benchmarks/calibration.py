"""Does the certificate lie, and is it of use? On ODEBench beside wias, and on random systems.

python benchmarks/calibration.py --odebench odebench_odd.json --seed 22
"""

import argparse
import itertools
import multiprocessing
from collections import Counter
from pathlib import Path

import error_kinds
import jax
import numpy as np
import odebench
import peers
from outcomes import ROUTES, Outcome, coverage, outcomes
from tables import show

from jid.runtime.devices import cores

jax.config.update("jax_enable_x64", True)


def on_odebench(path: Path) -> None:
    rows = []
    for condition in odebench.CONDITIONS:
        cases = list(odebench.cases(path, condition))
        each = [outcomes(error_kinds.from_mixed(case)) for case in cases]
        shares = np.array([o.share for found in each for o in found if o.status == "certified"])
        theirs = [peers.wias_on(case) for case in cases]
        wrong = [
            np.abs(found - case.truth).max() > np.abs(case.truth).max() / 10
            for case, (found, full_rank) in zip(cases, theirs, strict=True)
            if full_rank
        ]
        rows.append(
            {
                "data": f"{condition} ({len(cases)})",
                "jid useful": sum(all(o.useful for o in found) for found in each),
                "certified equations": len(shares),
                "false certificates": int(np.sum(shares > 1)),
                "largest error ÷ bound": f"{shares.max():.2f}",
                "wias full rank": len(wrong),
                "of those, over 10 % wrong": int(sum(wrong)),
            }
        )
    show("ODEBench, cubic dictionary", rows)


def of_kind(job: tuple[str, int, int, int, int]) -> list[Outcome]:
    """There is a count of systems for each route, and the first systems take them all."""
    kind, seed, *counts = job
    found = []
    for k, case in enumerate(itertools.islice(error_kinds.cases(kind, seed), counts[0])):
        found += outcomes(case, tuple(itertools.compress(ROUTES, [k < n for n in counts])))
    return found


def on_random_systems(mixed: int, each: int, selected: int, refined: int, seed: int) -> None:
    jobs = [("mixed", seed, mixed, 0, 0)]
    jobs += [(kind, seed, each, selected, refined) for kind in error_kinds.KINDS[1:]]
    with multiprocessing.get_context("spawn").Pool(cores()) as pool:
        found = list(itertools.chain(*pool.imap(of_kind, jobs)))
    weak = [o for o in found if o.route == "identify"]
    rows = [_row(kind, [o for o in weak if o.kind == kind]) for kind in error_kinds.KINDS]
    later = (*error_kinds.TIMINGS, *error_kinds.OTHERS, *error_kinds.LOGGED)
    rows.append(_row("mixed to fields", [o for o in weak if o.kind not in later]))
    rows += [_row(f"all, {r}", [o for o in found if o.route == r]) for r in ROUTES]
    plain = [o for o in found if o.kind in ("white", "correlated", "pink", "counts")]
    rows += [_row(f"noise alone, {r}", [o for o in plain if o.route == r]) for r in ROUTES]
    show(f"Random systems, seed {seed}", [row for row in rows if row["equations"]])
    for outcome in found:
        if outcome.share > 1:
            where = f"{outcome.kind}, {outcome.route}, {outcome.status}"
            print(f"Error ÷ bound {outcome.share:.2f}: {where}, {outcome.settings}")


def _row(name: str, found: list[Outcome]) -> dict:
    counts = Counter(outcome.status for outcome in found)
    shares = [outcome.share for outcome in found if outcome.status == "certified"] or [np.nan]
    return {
        "error": name,
        "equations": len(found),
        **{status: counts[status] for status in ("certified", "not_identifiable", "misfit")},
        "bounds broken": sum(outcome.share > 1 for outcome in found),
        "median bound ÷ error": f"{1 / np.median(shares):.0f}",
        "95 % intervals cover": f"{100 * coverage(found):.0f} %",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--odebench", type=Path, help="ODEBench's systems and solutions, as JSON")
    parser.add_argument("--systems", type=int, default=2_000, help="systems with mixed errors")
    parser.add_argument("--each", type=int, default=150, help="systems with each kind of error")
    parser.add_argument("--selected", type=int, default=25, help="of those, how many to select")
    parser.add_argument("--refined", type=int, default=4, help="of those, how many to refine")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.odebench:
        on_odebench(arguments.odebench)
    if arguments.systems or arguments.each:
        counts = arguments.systems, arguments.each, arguments.selected, arguments.refined
        on_random_systems(*counts, arguments.seed)
