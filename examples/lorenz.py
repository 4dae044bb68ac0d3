"""Identify Lorenz from one SciPy trajectory, then see what a missing term looks like."""

import jax
import numpy as np
from scipy.integrate import solve_ivp

import jid

jax.config.update("jax_enable_x64", True)


def lorenz(t, state):
    x, y, z = state
    return [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]


t = np.linspace(0, 10, 5_001)
x, y, z = solve_ivp(lorenz, (0, 10), [1, 1, 1], "DOP853", t, rtol=1e-12, atol=1e-12).y
data = jid.Samples({"t": t}, {"x": x, "y": y, "z": z})

print(jid.identify(data, "dt(x), dt(y), dt(z) ~ poly(x, y, z, degree=2)"), end="\n\n")
print(jid.identify(data, "dt(y) ~ x + y + z"))
