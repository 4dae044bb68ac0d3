"""The systems of the speed benchmark, each written once as a user would write it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from random_systems import exponents


class System(NamedTuple):
    """`field(xp, t, state)` takes NumPy or JAX as `xp`. A forcing is one more dictionary term."""

    field: Callable
    mean: list[float]
    end: float
    degree: int = 2
    forcing: tuple[str, Callable] | None = None

    @property
    def names(self) -> list[str]:
        return [f"x{index}" for index in range(len(self.mean))]

    @property
    def formula(self) -> str:
        targets = ", ".join(f"dt({name})" for name in self.names)
        extra = f" + {self.forcing[0]}" if self.forcing else ""
        return f"{targets} ~ poly({', '.join(self.names)}, degree={self.degree}){extra}"

    def library(self, xp, t, states):
        """The dictionary at `states` of shape (samples, states), by plain products."""
        columns = {(0,) * len(self.mean): xp.ones_like(t)}
        for powers in exponents(len(self.mean), self.degree)[1:]:
            last = np.flatnonzero(powers)[-1]
            lower = tuple(powers - (np.arange(len(powers)) == last))
            columns[tuple(powers)] = columns[lower] * states[:, last]
        extra = [self.forcing[1](xp, t)] if self.forcing else []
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
    following, last = state[np.array([1, 2, 0])], state[np.array([2, 0, 1])]
    return -1.4 * state - 4 * (following + last) - following**2


def duffing(xp, t, state):
    u, v = state
    return [v, 8 * xp.cos(0.5 * t) - 0.02 * v - u - 5 * u**3]


def lorenz96(xp, t, state):
    ahead, behind, further = (state[(np.arange(10) + shift) % 10] for shift in (1, -1, -2))
    return (ahead - further) * behind - state + 8


SYSTEMS = {
    "lorenz": System(lorenz, [0.0] * 3, 40.0),
    "rossler": System(rossler, [0.0] * 3, 100.0),
    "chen": System(chen, [0.0] * 3, 20.0),
    "halvorsen": System(halvorsen, [-3.0, 0.0, 0.0], 40.0),
    "duffing": System(duffing, [0.0] * 2, 100.0, 3, ("cos(0.5*t)", lambda xp, t: xp.cos(0.5 * t))),
    "lorenz96": System(lorenz96, [8.0] * 10, 20.0),
}
