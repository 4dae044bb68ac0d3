"""The polynomial trajectories of ODEBench (d'Ascoli et al., MIT licence)."""

import json
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from random_systems import Case, exponents
from scipy.integrate import solve_ivp

from jid.formula.expression import evaluate
from jid.formula.parsing import Vocabulary, parse_term

DEGREE = 3
CONDITIONS = ("tight", "stored", "noisy")


def cases(path: Path, condition: str, seed: int = 0) -> Iterator[Case]:
    """`tight` integrates again, at 2,001 samples; `noisy` adds 0.1 % of each state's spread."""
    random = np.random.default_rng(seed)
    for system in json.loads(path.read_text()):
        powers = exponents(system["dim"], DEGREE)
        truth = _polynomial(system["substituted"][0], powers)
        if truth is None:
            continue
        for start, stored in zip(system["init"], system["solutions"][0], strict=True):
            times, states = np.array(stored["t"]), np.array(stored["y"])
            if condition == "tight":
                times = np.linspace(times[0], times[-1], 2001)
                states = _integrate(truth, powers, start, times)
            if condition == "noisy":
                states += (
                    1e-3 * states.std(axis=1, keepdims=True) * random.normal(size=states.shape)
                )
            yield Case(times, states, DEGREE, truth, {"system": system["id"], "start": start})


def _integrate(truth: np.ndarray, powers: np.ndarray, start: list, times: np.ndarray) -> np.ndarray:
    def field(_: float, y: np.ndarray) -> np.ndarray:
        return np.prod(y**powers, axis=1) @ truth

    return solve_ivp(field, times[[0, -1]], start, "DOP853", times, rtol=1e-13, atol=1e-14).y


def _polynomial(sides: list[str], powers: np.ndarray) -> np.ndarray | None:
    """The coefficients of the right-hand sides, or None unless they are polynomials that fit."""
    names = [f"x_{index}" for index in range(powers.shape[1])]
    points = np.random.default_rng(0).normal(size=(4 * len(powers), len(names)))
    columns = dict(zip(names, points.T, strict=True))
    trees = [parse_term(side.replace("Abs", "abs"), Vocabulary([], names)) for side in sides]
    values = [evaluate(tree, lambda leaf: jnp.asarray(columns[leaf.name]), {}) for tree in trees]
    values = np.column_stack(np.broadcast_arrays(*jax.device_get(values), points[:, 0])[:-1])
    if not np.isfinite(values).all():
        return None
    monomials = np.prod(points[:, None] ** powers, axis=2)
    truth = np.linalg.lstsq(monomials, values)[0]
    if np.abs(monomials @ truth - values).max() > 1e-11 * np.abs(values).max():
        return None
    # The file's coefficients have few digits, so rounding recovers them exactly.
    truth[np.abs(truth) < 1e-12 * np.abs(truth).max()] = 0.0
    return np.char.mod("%.14g", truth).astype(float)
