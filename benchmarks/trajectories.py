"""Do a trajectory's bounds hold, and do `refine` and `estimate` agree, under each kind of error?

python benchmarks/trajectories.py [--draws 10] [--seed 0] [--calls refine estimate] [--kinds …]

A wrong model lacks one term, of a random size, under white or correlated noise. A late channel
is up to three quarters of a step late, and a lagging sensor has a time constant of up to one step.
"""

import argparse
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy.signal import lfilter
from tables import show

import jid

jax.config.update("jax_enable_x64", True)

KINDS = (
    *("white", "correlated", "long memory", "disturbance", "noisy input", "wrong model"),
    *("late channel", "lagging sensor", "outliers", "short", "short disturbance", "running total"),
)
_SAMPLES, _PARTS = 401, 4
# A short record keeps so many samples, at this stride.
_FEW, _STRIDE = 16, 8


class System(NamedTuple):
    """`rates(state, input, size)` has a further term of this size, which the model lacks."""

    formulas: list[str]
    equations: list[str]
    truth: list[float]
    start: list[float]
    end: float
    rates: Callable
    sensors: str
    drive: Callable | None = None


SYSTEMS = {
    "cooling": System(
        ["dt(x) ~ 1 + x"],
        ["dt(x) = a + b*x"],
        [1.0, -0.5],
        [7.0],
        10.0,
        lambda s, u, size: [1 - 0.5 * s[0] - 0.1 * size * s[0] ** 2],
        "x",
    ),
    "predation": System(
        ["dt(x) ~ x + x*y", "dt(y) ~ y + x*y"],
        ["dt(x) = a*x + b*x*y", "dt(y) = c*y + d*x*y"],
        [1.0, -0.5, -0.8, 0.25],
        [6.0, 1.0],
        20.0,
        lambda s, u, size: [
            s[0] * (1 - 0.5 * s[1] - 0.02 * size * s[0]),
            s[1] * (0.25 * s[0] - 0.8),
        ],
        "xy",
    ),
    # The missing part is a fast lag between the steps of the input and the tank.
    "tank": System(
        ["dt(x) ~ x + u"],
        ["dt(x) = a*x + b*u"],
        [-0.7, 2.0],
        [0.0, 0.0],
        40.0,
        lambda s, u, size: [2 * (u + size * (s[1] - u)) - 0.7 * s[0], 6 * (u - s[1])],
        "x",
        lambda t: np.sign(np.sin(0.5 * np.floor(t * 10 + 1e-6) / 10 + 0.3)),
    ),
    "spring": System(
        ["dt(x, 2) ~ x + dt(x) + u"],
        ["dt(x, 2) = a*x + b*dt(x) + c*u"],
        [-4.0, -0.4, 1.0],
        [1.0, 0.0],
        20.0,
        lambda s, u, size: [s[1], u - 4 * s[0] - 0.4 * s[1] - size * s[0] ** 3],
        "x",
        lambda t: np.sin(1.3 * t) + np.sin(2.9 * t),
    ),
}


def record(system: System, kind: str, random: np.random.Generator) -> jid.Samples:
    """By the classical Runge–Kutta method, on several steps to a sample."""
    times = np.linspace(0, system.end, _SAMPLES)
    step, level = times[1] / _PARTS, 10 ** random.uniform(-3, -1.7)
    size = 10 ** random.uniform(-2.5, 0) if kind == "wrong model" else 0.0
    kicks = np.zeros((_SAMPLES * _PARTS, len(system.start)))
    if kind.endswith("disturbance"):
        kicks[:, -1 if system.sensors == "x" and "2)" in system.formulas[0] else 0] = (
            (1 if kind == "disturbance" else 5)
            * level
            * random.normal(size=len(kicks))
            / np.sqrt(step)
        )
    drive, path = system.drive or np.zeros_like, [np.array(system.start)]

    def rate(t: float, state: np.ndarray, kick: np.ndarray) -> np.ndarray:
        return np.array(system.rates(state, drive(t), size)) + kick

    for place, kick in enumerate(kicks[:-_PARTS]):
        t, y = place * step, path[-1]
        a = rate(t, y, kick)
        b = rate(t + step / 2, y + step / 2 * a, kick)
        c = rate(t + step / 2, y + step / 2 * b, kick)
        path.append(y + step / 6 * (a + 2 * b + 2 * c + rate(t + step - 1e-6, y + step * c, kick)))
    fine = np.array(path)[:, : len(system.sensors)].T
    if kind == "late channel":
        fine[-1] = np.roll(fine[-1], random.integers(1, _PARTS))
    if kind == "lagging sensor":
        kept = np.exp(-1 / random.uniform(0.5, _PARTS))
        fine[-1] = fine[-1, 0] + lfilter([1 - kept], [1, -kept], fine[-1] - fine[-1, 0])
    clean = fine[:, ::_PARTS]
    memory = {
        "correlated": random.choice([0.5, 0.8]),
        "long memory": 0.97,
        "wrong model": random.choice([0.0, 0.8]),
    }.get(kind, 0.0)
    white = random.normal(size=(len(clean), 2 * _SAMPLES))
    noise = lfilter([np.sqrt(1 - memory**2)], [1, -memory], white)[:, _SAMPLES:]
    variables = dict(
        zip(system.sensors, clean + level * clean.std(axis=1)[:, None] * noise, strict=True)
    )
    if system.drive:
        blur = 3 * level if kind == "noisy input" else 0.0
        variables["u"] = drive(times) + blur * random.normal(size=_SAMPLES)
    if kind == "outliers":
        for values in variables.values():
            values[random.choice(_SAMPLES, 4)] = random.choice([-999.0, 0.0, 50.0], 4)
    if kind == "running total":
        size, x = 1 / level, variables["x"]
        x[:] = clean[0, 0] - np.r_[0, random.poisson(-size * np.diff(clean[0])).cumsum()] / size
    rows = slice(None)
    if kind.startswith("short") or (kind == "running total" and random.random() < 0.5):
        rows = slice(0, _FEW * _STRIDE, _STRIDE)
    elif kind in ("late channel", "lagging sensor"):
        rows = slice(5, None)
    return jid.Samples({"t": times[rows]}, {name: each[rows] for name, each in variables.items()})


def suits(system: System, kind: str) -> bool:
    channels = len(system.sensors) + bool(system.drive)
    return {
        "noisy input": bool(system.drive),
        "late channel": channels > 1,
        "lagging sensor": channels > 1,
        "running total": channels == 1,
        # Few samples of an input do not say what it did.
        "short": not system.drive,
        "short disturbance": not system.drive,
    }.get(kind, True)


def fitted(call: str, system: System, data: jid.Samples) -> tuple[bool, np.ndarray]:
    """Whether it is certified; and the values, their standard errors and their bounds."""
    inputs = ["u"] if system.drive else []
    if call == "estimate":
        fit = jid.estimate(jid.Mechanism(system.equations, inputs=inputs), data)
        parts = fit.values, fit.standard_errors, fit.error_bounds
        return fit.certified, np.array([[p[n] for n in fit.model.parameters] for p in parts])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        fit = jid.refine(jid.identify(data, system.formulas, inputs=inputs), data)
    parts = [[e.coefficients, e.standard_errors, e.error_bounds] for e in fit.equations]
    return fit.certified, np.hstack(parts)


def main(draws: int, seed: int, calls: list[str], kinds: list[str]) -> None:
    rows = []
    for kind in kinds:
        found, alike = defaultdict(list), []
        for (place, system), draw in itertools.product(enumerate(SYSTEMS.values()), range(draws)):
            if not suits(system, kind):
                continue
            random = np.random.default_rng([seed, KINDS.index(kind), place, draw])
            data, results = record(system, kind, random), []
            for call in calls:
                certified, (values, errors, bounds) = fitted(call, system, data)
                misses = abs(values - system.truth)
                found[call].append((certified, (misses / bounds).max(), misses / errors))
                results.append(certified)
            alike.append(len(set(results)) == 1)
        for call, fits in found.items():
            certified, shares, scores = zip(*fits, strict=True)
            rows.append(
                {
                    "error": kind,
                    "call": call,
                    "fits": len(fits),
                    "certified": sum(certified),
                    "same verdict": sum(alike),
                    "bounds broken": sum(share > 1 for share in shares),
                    "largest error ÷ bound": f"{max(shares):.2f}",
                    "median bound ÷ error": f"{1 / np.median(np.compress(certified, shares)):.0f}",
                    "95 % intervals cover": f"{100 * np.mean(np.concatenate(scores) < 1.96):.0f} %",
                }
            )
    show(f"Trajectories, seed {seed}", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=10, help="for each system and kind of error")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", nargs="+", default=["refine", "estimate"])
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    arguments = parser.parse_args()
    main(arguments.draws, arguments.seed, arguments.calls, arguments.kinds)
