"""Trajectories from SciPy, which shares no code with jid's integrators."""

import numpy as np
from scipy.integrate import solve_ivp

import jid

LORENZ = "dt(x), dt(y), dt(z) ~ poly(x, y, z, degree=2)"
QUADRATIC = "dt(x), dt(y) ~ poly(x, y, degree=2)"
# Along an `oscillator`, x² + y² is constant: the terms are dependent together, but not apart.
APART = ["dt(x) ~ 1 + y + x^2", "dt(y) ~ x + y^2 + y"]


def lorenz(t, state, args=None):
    x, y, z = state
    return [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]


def oscillator(t, state, args=None):
    return [state[1], -state[0]]


def predator_prey(t, state, args=None):
    x, y = state
    return [3 * x - x * y, x * y - 6 * y]


def table(terms, *sides):
    return np.array([[side.get(term, 0.0) for side in sides] for term in terms])


_PLANE = ["1", "x", "y", "x^2", "x*y", "y^2"]
_SPACE = ["1", "x", "y", "z", "x^2", "x*y", "x*z", "y^2", "y*z", "z^2"]
LORENZ_TRUTH = table(
    _SPACE, {"x": -10, "y": 10}, {"x": 28, "y": -1, "x*z": -1}, {"z": -8 / 3, "x*y": 1}
)
OSCILLATOR_TRUTH = table(_PLANE, {"y": 1}, {"x": -1})
APART_TRUTH = table(["1", "y", "x^2", "x", "y^2"], {"y": 1}, {"x": -1})
PREDATOR_PREY_TRUTH = table(_PLANE, {"x": 3, "x*y": -1}, {"x*y": 1, "y": -6})


def trajectory(field, start, end, count, rtol=1e-13, atol=None, method="DOP853"):
    t = np.linspace(0, end, count)
    return t, solve_ivp(field, (0, end), start, method, t, rtol=rtol, atol=atol or rtol).y


def samples(t, states, names="xyz"):
    return jid.Samples({"t": t}, dict(zip(names, states, strict=False)))


def coefficients(fit):
    return np.column_stack([equation.coefficients for equation in fit.equations])


def bounds(fit):
    return np.column_stack([equation.error_bounds for equation in fit.equations])


def statuses(fit):
    return [str(equation.status) for equation in fit.equations]
