"""Driven laws that lie inside the search's dictionary, as a logger would record them."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from plants import held, levels, smooth

# The integrator's steps between two samples, and the samples of the input before the record.
PARTS, BEFORE = 8, 10


class Law(NamedTuple):
    """The rates of its states under an input, their start, and the terms of each equation."""

    rates: Callable
    start: list[float]
    terms: list[set[str]]


def plain(terms: Iterable[str]) -> set[str]:
    """Without delays, and with their factors in order."""
    prompt = (re.sub(r"u\(t - [\d.]+\)", "u", term) for term in terms)
    return {"*".join(sorted(term.split("*"))) for term in prompt}


def _law(rates: Callable, start: list[float], *equations: str) -> Law:
    return Law(rates, start, [plain(text.split(" + ")) for text in equations])


LAWS = {
    "lag": _law(lambda y, u: [1 + u - y / 2], [2], "1 + y + u"),
    "spring": _law(lambda y, v, u: [v, u - y - 0.3 * v], [0, 0], "y + u + dt(y)"),
    "two lags": _law(lambda y, v, u: [v, u - 0.3 * y - 1.5 * v], [0, 0], "y + u + dt(y)"),
    "third order": _law(
        lambda y, v, a, u: [v, a, u - y / 2 - 1.4 * v - 1.2 * a],
        [0, 0, 0],
        "y + u + dt(y) + dt(y, 2)",
    ),
    "servo": _law(lambda y, v, u: [v, u - 0.8 * v], [0, 0], "u + dt(y)"),
    "Duffing": _law(lambda y, v, u: [v, u - y - 0.3 * v - y**3], [0, 0], "y + u + dt(y) + y^3"),
    "van der Pol": _law(
        lambda y, v, u: [v, u - y + v - y**2 * v], [1, 0], "y + u + dt(y) + y^2*dt(y)"
    ),
    "drag": _law(lambda y, u: [u - y * abs(y) / 2], [0], "u + abs(y)*y"),
    "tank": _law(lambda y, u: [1.2 + u - np.sqrt(max(y, 0))], [1], "1 + u + sqrt(max(y, 0))"),
    "friction": _law(
        lambda y, v, u: [v, 2 * u - y - 0.2 * v - 0.2 * np.tanh(60 * v)],
        [0, 0],
        "y + u + dt(y) + sign(dt(y))",
    ),
    "heater": _law(lambda y, u: [(u + 1) ** 2 - y / 2], [2], "1 + y + u + u^2"),
    "two rooms": _law(lambda y, z, u: [u - y + z / 2, 0.4 * (y - z)], [0, 0], "y + z + u", "y + z"),
    "predators": _law(
        lambda y, z, u: [y * (1 - z - 0.2 * y + 0.3 * u), z * (y - 1)],
        [1, 1],
        "y + y*z + y^2 + y*u",
        "z + y*z",
    ),
}


def record(law: Law, random: np.random.Generator) -> tuple[pd.DataFrame, dict]:
    """The input is smooth, or switches at a sample, midway, a step before one or at any time."""
    count, step = int(random.choice([300, 800, 2_000])), float(random.choice([0.1, 0.25]))
    delay, noise = int(random.choice([0, 0, 0, 3, 7])), float(random.choice([0.002, 0.01, 0.05]))
    kind = str(random.choice(["smooth", "held", "midway", "early", "at any time"]))
    total, hold = count + 2 * BEFORE, int(4 / step)
    if kind == "smooth":
        signal = smooth(random, total * PARTS, 0.4 * step / PARTS) / 2
    elif kind == "at any time":
        signal = levels(random, total * PARTS, hold * PARTS, -1, 1)
    else:
        signal = levels(random, total, hold, -1, 1).repeat(PARTS)
    means = (signal[:-1] + signal[1:]) / 2 if kind == "smooth" else signal
    first = int(PARTS * (BEFORE - delay + {"midway": 0.5, "early": 1}.get(kind, 0)))
    states = held(law.rates, law.start, means[first:][: count * PARTS], step / PARTS)[:, ::PARTS]
    frame = pd.DataFrame({"t": step * np.arange(count), "u": signal[::PARTS][BEFORE:][:count]})
    for name, state in zip("yz"[: len(law.terms)], states, strict=False):
        frame[name] = state + noise * state.std() * random.normal(size=count)
    return frame, {"samples": count, "step": step, "delay": delay, "noise": noise, "input": kind}
