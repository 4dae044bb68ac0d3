"""Does the certificate lie, and is it of use? On ODEBench beside wias, and on random systems.

python benchmarks/calibration.py --odebench odebench_odd.json --systems 2000
"""

import argparse
import itertools
import multiprocessing
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import odebench
import peers
import random_systems
from random_systems import Case
from tables import show

import jid
from jid.runtime.devices import cores

jax.config.update("jax_enable_x64", True)


class Outcome(NamedTuple):
    statuses: list[str]
    # For each equation: the largest error as a share of its bound, and the widest bound.
    shares: np.ndarray
    widest: np.ndarray
    errors: np.ndarray
    useful: bool
    settings: dict


def judge(case: Case, tests: str | None) -> Outcome:
    variables = {f"x{index}": values for index, values in enumerate(case.states)}
    formula = random_systems.formula(len(case.states), case.degree)
    system = jid.assemble(jid.Samples({"t": case.times}, variables), formula, test_functions=tests)
    recovery = jax.device_get(jid.recover(system))
    errors, bounds = np.abs(recovery.coefficients - case.truth), recovery.certificate.error_bounds
    useful = recovery.certificate.certified.all() and bounds.max() < np.abs(case.truth).max() / 10
    return Outcome(
        [str(jid.Status(status)) for status in recovery.certificate.status],
        np.divide(errors, bounds, out=np.zeros_like(errors), where=errors > 0).max(axis=0),
        bounds.max(axis=0),
        errors.max(axis=0),
        bool(useful),
        case.settings,
    )


def judge_all(cases: list[Case], tests: str | None) -> list[Outcome]:
    """Each shape compiles once, in a process that ends and frees it."""
    groups = defaultdict(list)
    for case in cases:
        groups[len(case.states), case.degree, tests or len(case.times)].append((case, tests))
    with multiprocessing.get_context("spawn").Pool(cores(), maxtasksperchild=1) as pool:
        return list(itertools.chain(*pool.imap(_judge_group, groups.values())))


def _judge_group(cases: list[tuple]) -> list[Outcome]:
    return list(itertools.starmap(judge, cases))


def of_status(outcomes: list[Outcome], field: str, status: str = "certified") -> np.ndarray:
    pairs = (zip(getattr(o, field), o.statuses, strict=True) for o in outcomes)
    return np.array([value for value, own in itertools.chain(*pairs) if own == status])


def on_odebench(path: Path, tests: str | None) -> None:
    rows = []
    for condition in odebench.CONDITIONS:
        cases = list(odebench.cases(path, condition))
        outcomes = judge_all(cases, tests)
        shares = of_status(outcomes, "shares")
        theirs = [peers.wias_on(case) for case in cases]
        wrong = [
            np.abs(found - case.truth).max() > np.abs(case.truth).max() / 10
            for case, (found, full_rank) in zip(cases, theirs, strict=True)
            if full_rank
        ]
        rows.append(
            {
                "data": f"{condition} ({len(cases)})",
                "jid useful": sum(outcome.useful for outcome in outcomes),
                "certified equations": len(shares),
                "false certificates": int(np.sum(shares > 1)),
                "largest error ÷ bound": f"{shares.max():.2f}",
                "wias full rank": len(wrong),
                "of those, over 10 % wrong": int(sum(wrong)),
            }
        )
    show("ODEBench, cubic dictionary", rows)


def on_random_systems(count: int, seed: int, tests: str | None) -> None:
    outcomes = judge_all(list(itertools.islice(random_systems.cases(seed), count)), tests)
    groups = {"all": outcomes}
    for setting in ("noise", "tolerance", "samples"):
        for value in sorted({outcome.settings[setting] for outcome in outcomes}):
            groups[f"{setting} {value:g}"] = [o for o in outcomes if o.settings[setting] == value]
    show(f"{count:,} random systems, seed {seed}", [_row(*group) for group in groups.items()])
    partial = of_status(outcomes, "shares", "not_identifiable")
    print(f"Bounds broken in equations that are not identifiable: {np.sum(partial > 1)}")
    for outcome in outcomes:
        if outcome.shares.max() > 1:
            print(f"Error ÷ bound {outcome.shares.max():.2f}: {outcome.settings}")


def _row(name: str, outcomes: list[Outcome]) -> dict:
    counts = Counter(status for outcome in outcomes for status in outcome.statuses)
    shares = of_status(outcomes, "shares")
    looseness = np.quantile(1 / np.maximum(shares, 1e-300), [0.01, 0.5, 0.9])
    return {
        "systems": name,
        **{status: counts[status] for status in ("certified", "not_identifiable", "misfit")},
        "bounds hold": f"{100 * np.mean(shares <= 1):.2f} %",
        "bound ÷ error: 1 %, median, 90 %": ", ".join(f"{value:.3g}" for value in looseness),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--odebench", type=Path, help="ODEBench's systems and solutions, as JSON")
    parser.add_argument("--systems", type=int, default=2_000, help="how many random systems")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tests", choices=["sines", "compact"], help="by default, as jid chooses")
    arguments = parser.parse_args()
    if arguments.odebench:
        on_odebench(arguments.odebench, arguments.tests)
    if arguments.systems:
        on_random_systems(arguments.systems, arguments.seed, arguments.tests)
