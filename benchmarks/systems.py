"""The systems of the speed benchmark, each written once as a user would write it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from random_systems import exponents

import jid


class System(NamedTuple):
    """`field(xp, t, state)` takes NumPy or JAX as `xp`. `extra` terms join the polynomials."""

    field: Callable
    mean: tuple[float, ...]
    end: float
    degree: int = 2
    extra: tuple[tuple[str, Callable], ...] = ()
    spread: float = 1.0

    @property
    def names(self) -> list[str]:
        return [f"x{index}" for index in range(len(self.mean))]

    @property
    def formula(self) -> str:
        targets = ", ".join(f"dt({name})" for name in self.names)
        extra = "".join(f" + {text}" for text, _ in self.extra)
        return f"{targets} ~ poly({', '.join(self.names)}, degree={self.degree}){extra}"

    @property
    def sampler(self) -> jid.Gaussian:
        return jid.Gaussian(np.array(self.mean), self.spread)

    def experiment(self, **options) -> jid.ODEExperiment:
        def field(t, state, args):
            return jnp.asarray(self.field(jnp, t, state))

        return jid.ODEExperiment(field, self.formula, self.names, (0.0, self.end), **options)

    def library(self, xp, t, states):
        """The dictionary at `states` of shape (samples, states), by plain products."""
        columns = {(0,) * len(self.mean): xp.ones_like(t)}
        for powers in exponents(len(self.mean), self.degree)[1:]:
            last = np.flatnonzero(powers)[-1]
            lower = tuple(powers - (np.arange(len(powers)) == last))
            columns[tuple(powers)] = columns[lower] * states[:, last]
        extra = [term(xp, t, states) for _, term in self.extra]
        return xp.stack([*columns.values(), *extra]).T

    def truth(self) -> np.ndarray:
        random = np.random.default_rng(0)
        t, states = random.uniform(0, 20, 500), random.normal(size=(500, len(self.mean)))
        rates = jax.vmap(lambda t, state: jnp.asarray(self.field(jnp, t, state)))(t, states)
        return np.linalg.lstsq(self.library(np, t, states), np.asarray(rates))[0]


def lorenz(xp, t, state):
    x, y, z = state
    return [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]


def rossler(xp, t, state):
    x, y, z = state
    return [-y - z, x + 0.2 * y, 0.2 + z * (x - 5.7)]


def chen(xp, t, state):
    x, y, z = state
    return [35 * (y - x), -7 * x - x * z + 28 * y, x * y - 3 * z]


def halvorsen(xp, t, state):
    x, y, z = state
    return [-1.4 * a - 4 * (b + c) - b * b for a, b, c in ((x, y, z), (y, z, x), (z, x, y))]


def thomas(xp, t, state):
    x, y, z = state
    return [xp.sin(y) - 0.19 * x, xp.sin(z) - 0.19 * y, xp.sin(x) - 0.19 * z]


def duffing(xp, t, state):
    u, v = state
    return [v, 8 * xp.cos(0.5 * t) - 0.02 * v - u - 5 * u**3]


def lorenz96(xp, t, state):
    return [(state[i - 9] - state[i - 2]) * state[i - 1] - state[i] + 8 for i in range(10)]


def stiff(xp, t, state):
    """Van der Pol's oscillator, through several of its sudden jumps."""
    u, v = state
    return [v, 100 * (1 - u * u) * v - u]


def switched(xp, t, state):
    """A damped spring under a square wave."""
    u, v = state
    return [v, 2.0 * (xp.sin(t) > 0) - 1 - 0.2 * v - 3 * u - u**3]


_SQUARE_WAVE = (("sign(sin(t))", lambda xp, t, x: xp.sign(xp.sin(t))),)
_SINES = tuple((f"sin(x{i})", lambda xp, t, x, i=i: xp.sin(x[:, i])) for i in range(3))
_FORCING = (("cos(0.5*t)", lambda xp, t, x: xp.cos(0.5 * t)),)

SYSTEMS = {
    "lorenz": System(lorenz, (0.0,) * 3, 40.0),
    "rossler": System(rossler, (0.0,) * 3, 100.0),
    "chen": System(chen, (0.0,) * 3, 20.0),
    "halvorsen": System(halvorsen, (-3.0, 0.0, 0.0), 40.0),
    "thomas": System(thomas, (0.0,) * 3, 200.0, 1, _SINES),
    "duffing": System(duffing, (0.0,) * 2, 100.0, 3, _FORCING),
    "lorenz96": System(lorenz96, (8.0,) * 10, 20.0),
}
NOISY = System(lorenz, (-8.0, 7.0, 27.0), 10.0)
NOISE, SAMPLES = 0.1, 1_001
STIFF = System(stiff, (2.0, 0.0), 200.0, 3, spread=0.1)
SWITCHED = System(switched, (0.0, 0.0), 20.0, 3, _SQUARE_WAVE)
