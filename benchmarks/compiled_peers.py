"""What an expert would write in place of jid: heyoka's Taylor method, or a Numba loop, with BLAS.

Each works on batches of trials that fill the processor's vectors, on one core, and gives no
certificate. A maker returns a map from starts to coefficients.
"""

import functools
import math

import heyoka
import numba
import numpy as np
import sympy
from random_systems import exponents
from scipy.integrate import DOP853
from systems import System

from jid.ode.grid import graded

BATCH = 16


def _compiled(lines: list[str]):
    scope = {"sin": math.sin, "cos": math.cos, "empty": np.empty}
    exec("\n".join(lines), scope)
    return numba.njit(scope["run"], fastmath=True, error_model="numpy")


@functools.cache
def _dictionary(system: System):
    """It makes `(nodes, terms, batch)` from the times and the `(nodes, states, batch)` path."""
    terms = [
        "*".join(np.repeat(system.names, powers)) or "1.0"
        for powers in exponents(len(system.names), system.degree)
    ]
    terms += [text for text, _ in system.extra]
    return len(terms), _compiled(
        [
            "def run(times, path):",
            f" out = empty((len(times), {len(terms)}, path.shape[2]))",
            " for node in range(len(times)):",
            "  t = times[node]",
            "  for j in range(path.shape[2]):",
            *(f"   {name} = path[node, {k}, j]" for k, name in enumerate(system.names)),
            *(f"   out[node, {k}, j] = {term}" for k, term in enumerate(terms)),
            " return out",
        ]
    )


def _least_squares(system: System, simulate, times: np.ndarray, weights: np.ndarray):
    (terms, library), states = _dictionary(system), len(system.names)
    rates = np.arange(1, max(50, 2 * terms + 10) + 1)[:, None] * np.pi / system.end
    values, slopes = weights * np.sin(rates * times), -weights * rates * np.cos(rates * times)

    def run(starts: np.ndarray) -> np.ndarray:
        tested = np.empty((len(starts) // BATCH, len(rates), (terms + states) * BATCH))
        for rows, batch in zip(tested, starts.reshape(-1, BATCH, states), strict=True):
            path = simulate(batch.T.copy())
            rows[:, : terms * BATCH] = values @ library(times, path).reshape(len(times), -1)
            rows[:, terms * BATCH :] = slopes @ path.reshape(len(times), -1)
        matrices = np.moveaxis(tested.reshape(*tested.shape[:2], -1, BATCH), 3, 1)
        upper = np.linalg.qr(matrices.reshape(len(starts), len(rates), -1), mode="r")[:, :terms]
        return np.linalg.solve(upper[..., :terms], upper[..., terms:])

    return run


def _taylor(system: System, times: np.ndarray, tolerance: float):
    names = heyoka.make_vars(*system.names)
    equations = list(zip(names, system.field(heyoka, heyoka.time, names), strict=True))
    blank = np.zeros((len(names), BATCH))
    stepper = heyoka.taylor_adaptive_batch(equations, blank, tol=tolerance, fast_math=True)
    # Graded times coincide at the ends, and heyoka wants them to rise.
    rising = np.maximum.accumulate(times - times[0])
    grid = np.tile((rising + np.arange(len(times)) * np.spacing(rising))[:, None], BATCH)

    def simulate(starts: np.ndarray) -> np.ndarray:
        stepper.state[:] = starts
        stepper.set_time(0.0)
        return stepper.propagate_grid(grid)[-1]

    return simulate


@functools.cache
def _runge_kutta(system: System):
    """Fills the rest of a path by DOP853, with the stages written out and two steps to a node."""
    count = range(len(system.names))
    rates = system.field(sympy, sympy.Symbol("t"), sympy.symbols(system.names))

    def moved(weights: np.ndarray, k: int) -> str:
        terms = [f"{float(w)!r} * k{stage}_{k}" for stage, w in enumerate(weights) if w]
        return f"y{k} + h * ({' + '.join(terms) or 0.0})"

    lines = ["def run(before, after, start, h):", " for j in range(before.shape[1]):"]
    lines += [f"  y{k} = before[{k}, j]" for k in count]
    for stage, (weights, fraction) in enumerate(zip(DOP853.A, DOP853.C, strict=True)):
        lines += [f"  t = start + {float(fraction)!r} * h"]
        lines += [f"  {system.names[k]} = {moved(weights, k)}" for k in count]
        lines += [f"  k{stage}_{k} = {sympy.sstr(rates[k], full_prec=False)}" for k in count]
    step = _compiled([*lines, *(f"  after[{k}, j] = {moved(DOP853.B, k)}" for k in count)])

    @numba.njit
    def march(path, times):
        middle = np.empty_like(path[0])
        for node in range(len(path) - 1):
            first, second, third = times[2 * node : 2 * node + 3]
            step(path[node], middle, first, second - first)
            step(middle, path[node + 1], second, third - second)

    return march


def _grid(system: System, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """The times of the steps, and the weights of every other one. They are jid's own."""
    fractions, slopes = graded(np.arange(2 * nodes - 1) / 2, nodes - 1)
    return system.end * fractions, slopes[::2]


def exact_heyoka(system: System, nodes: int):
    times, weights = _grid(system, nodes)
    return _least_squares(system, _taylor(system, times[::2], 1e-14), times[::2], weights)


def exact_numba(system: System, nodes: int):
    (times, weights), march = _grid(system, nodes), _runge_kutta(system)
    path = np.empty((nodes, len(system.names), BATCH))

    def simulate(starts: np.ndarray) -> np.ndarray:
        path[0] = starts
        march(path, times)
        return path

    return _least_squares(system, simulate, times[::2], weights)


def noisy_heyoka(system: System, samples: int, noise: float):
    times, random = np.linspace(0, system.end, samples), np.random.default_rng(0)
    clean, weights = _taylor(system, times, 1e-9), np.r_[0.5, np.ones(samples - 2), 0.5]

    def simulate(starts: np.ndarray) -> np.ndarray:
        return clean(starts) + noise * random.standard_normal((samples, *starts.shape))

    return _least_squares(system, simulate, times, weights)
