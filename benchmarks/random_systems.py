"""Seeded polynomial ODEs, recorded in the many imperfect ways that users record them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.integrate import solve_ivp

# (states, degree of the dictionary)
DICTIONARIES = [(1, 1), (1, 3), (2, 1), (2, 2), (2, 3), (3, 1), (3, 2), (3, 3), (4, 2)]
SAMPLES = [40, 150, 512, 2001]
METHODS = ["RK23", "RK45", "DOP853", "LSODA", "Radau", "BDF"]
TOLERANCES = [1e-3, 1e-4, 1e-6, 1e-8, 1e-10, 1e-12]
NOISES = [0.0, 0.0, 0.0, 0.0, 1e-8, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1]
NOISE_KINDS = ["white", "white", "heavy-tailed", "proportional", "coloured"]
STORAGE = ["float64"] * 4 + ["float32", "6 digits", "4 digits"]


class Case(NamedTuple):
    times: np.ndarray
    states: np.ndarray
    degree: int
    truth: np.ndarray
    settings: dict


def exponents(states: int, degree: int) -> np.ndarray:
    """One row for each term of `poly(..., degree=degree)`, in its order."""
    factors = (
        itertools.combinations_with_replacement(range(states), total) for total in range(degree + 1)
    )
    return np.array([[each.count(i) for i in range(states)] for each in itertools.chain(*factors)])


def formula(states: int, degree: int) -> str:
    names = [f"x{index}" for index in range(states)]
    targets = ", ".join(f"dt({name})" for name in names)
    return f"{targets} ~ poly({', '.join(names)}, degree={degree})"


def cases(seed: int) -> Iterator[Case]:
    for index in itertools.count():
        case = attempt(np.random.default_rng([seed, index]))
        if case is not None:
            yield case


def coefficients(random: np.random.Generator, powers: np.ndarray) -> np.ndarray:
    """Dense or sparse, rotating or relaxing, conservative or damped, of any degree that fits."""
    states, degrees = powers.shape[1], powers.sum(axis=1)
    truth = random.normal(size=powers.shape) * (random.random(powers.shape) < random.uniform(0, 1))
    truth *= random.choice([0.0, 0.1, 0.5, 1.0]) * (degrees <= random.integers(1, 4))[:, None]
    linear = random.normal(size=(states, states))
    damping = random.choice([0.0, 0.01, 0.1, 1.0, -0.2]) * random.uniform(0.2, 1, states)
    truth[degrees == 1] += random.choice([0.3, 1, 2]) * (linear - linear.T) - np.diag(damping)
    if degrees.max() == 3 and random.random() < 0.7:
        truth -= (powers == 3) * random.uniform(0.1, 1, states)
    return truth


def attempt(random: np.random.Generator) -> Case | None:
    states, degree = DICTIONARIES[random.integers(len(DICTIONARIES))]
    powers = exponents(states, degree)
    truth = coefficients(random, powers)
    method, tolerance = random.choice(METHODS), random.choice(TOLERANCES)
    # Low orders would take minutes at the tightest tolerances.
    tolerance = max(tolerance, {"RK23": 1e-6, "Radau": 1e-8, "BDF": 1e-8}.get(method, 0.0))
    samples = int(random.choice([n for n in SAMPLES if n >= 3 * len(powers)]))
    times = np.linspace(0, random.choice([2.0, 5.0, 10.0, 30.0]), samples)
    jitter = random.random() < 0.15
    times[1:-1] += jitter * times[1] * random.uniform(-0.3, 0.3, samples - 2)

    def escapes(_: float, y: np.ndarray) -> float:
        return 50 - np.abs(y).max()

    escapes.terminal = True
    with np.errstate(all="ignore"):
        solution = solve_ivp(
            lambda _, y: np.prod(y**powers, axis=1) @ truth,
            (0, times[-1]),
            random.normal(size=states) * random.choice([0.5, 1.0, 2.0]),
            method=method,
            t_eval=times,
            events=escapes,
            rtol=tolerance,
            atol=tolerance * random.choice([1.0, 1e-3]),
        )
    if solution.status != 0 or not truth.any():
        return None
    # Nothing can tell a signal above the Nyquist rate from its alias: the promise excludes those.
    if times[1] * _fastest_turning(truth, powers, solution.y.T) > np.pi:
        return None
    noise, kind, storage = (random.choice(each) for each in (NOISES, NOISE_KINDS, STORAGE))
    measured = _stored(solution.y + noise * _noise(random, solution.y, kind), storage)
    settings = {
        "samples": samples,
        "method": str(method),
        "tolerance": float(tolerance),
        "noise": float(noise),
        "noise kind": str(kind) if noise else "none",
        "storage": str(storage),
        "jitter": bool(jitter),
    }
    return Case(times, measured, degree, truth, settings)


def _fastest_turning(truth: np.ndarray, powers: np.ndarray, states: np.ndarray) -> float:
    """The median over the record of the largest angular frequency in the field's Jacobian."""
    steps = 1e-20j * np.eye(states.shape[1])
    moved = np.prod((states[:, None] + steps)[:, :, None] ** powers, axis=3) @ truth
    return float(np.median(np.linalg.eigvals(moved.imag * 1e20).imag.max(axis=1)))


def _noise(random: np.random.Generator, states: np.ndarray, kind: str) -> np.ndarray:
    draws = random.standard_t(4 if kind == "heavy-tailed" else 1e9, size=states.shape)
    if kind == "coloured":
        for index in range(1, draws.shape[1]):
            draws[:, index] = 0.6 * draws[:, index - 1] + 0.8 * draws[:, index]
    return draws * (np.abs(states) if kind == "proportional" else states.std(axis=1, keepdims=True))


def _stored(values: np.ndarray, storage: str) -> np.ndarray:
    if storage.endswith("digits"):
        return np.char.mod(f"%.{storage[0]}g", values).astype(float)
    # The rounding is left to be found, as when a float32 record is read from text.
    return values.astype(storage).astype(float)
