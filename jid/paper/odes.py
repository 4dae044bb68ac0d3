"""The ODEs of Boullé et al. (arXiv 2607.15832), with their true coefficients."""

from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.montecarlo.samplers import Gaussian, Sampler
from jid.ode.experiment import ODEExperiment
from jid.solver.experiment import Experiment

Kind = TypeVar("Kind", bound=Experiment)

LORENZ_START = (1.0, 1.0, 1.0)


class Example(NamedTuple, Generic[Kind]):
    experiment: Kind
    sampler: Sampler
    truth: np.ndarray


def lorenz() -> Example[ODEExperiment]:
    """σ = 10, ρ = 28 and β = 8/3 over T = 40, with a quadratic dictionary."""
    formula = "dt(x), dt(y), dt(z) ~ poly(x, y, z, degree=2)"
    experiment = ODEExperiment(_lorenz, formula, ("x", "y", "z"), (0.0, 40.0))
    sides = [
        {"x": -10.0, "y": 10.0},
        {"x": 28.0, "y": -1.0, "x*z": -1.0},
        {"z": -8 / 3, "x*y": 1.0},
    ]
    return Example(experiment, Gaussian(np.zeros(3)), coefficients(experiment, sides))


def duffing() -> Example[ODEExperiment]:
    """u″ + 0.02 u′ + u + 5u³ = 8 cos(t/2) over T = 100, from rest at a random u."""
    formula = "cos(0.5*t) ~ dt(v) + poly(u, v, degree=3)"
    experiment = ODEExperiment(_duffing, formula, ("u", "v"), (0.0, 100.0))
    truth = coefficients(experiment, [{"dt(v)": 1, "v": 0.02, "u": 1, "u^3": 5}]) / 8
    return Example(experiment, Gaussian(np.zeros(2), np.array([1.0, 0.0])), truth)


def coefficients(experiment: ODEExperiment, sides: list[dict[str, float]]) -> np.ndarray:
    """The `(terms, targets)` array that has these entries by name, and zeros elsewhere."""
    return np.array([[side.get(term, 0.0) for side in sides] for term in experiment.terms])


def _lorenz(t: Array, state: Array, args: None) -> Array:
    x, y, z = state
    return jnp.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def _duffing(t: Array, state: Array, args: None) -> Array:
    u, v = state
    return jnp.array([v, 8 * jnp.cos(0.5 * t) - 0.02 * v - u - 5 * u**3])
