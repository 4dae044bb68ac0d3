"""Six simulated mechanisms with hidden states or inner parameters, and SciPy's view of each."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.integrate import odeint

import jid


class Case(NamedTuple):
    """`rates(state, parameters)` repeats the equations for other programs.

    `seen` are the places of the sensors in the state.
    """

    equations: list[str]
    rates: Callable
    seen: list[int]
    truth: dict[str, float]
    known: dict[str, float]
    times: np.ndarray
    noise: list[float]
    proportional: bool = False

    @property
    def model(self) -> jid.Mechanism:
        states = jid.Mechanism(self.equations).states
        return jid.Mechanism(self.equations, [states[place] for place in self.seen])

    def simulator(self, rtol: float = 1e-11) -> Callable[[np.ndarray], np.ndarray]:
        """From the unknowns to the sensors, in the units in which the noise is one."""
        model = self.model

        def simulated(point: np.ndarray) -> np.ndarray:
            every = self.known | dict(zip(self.truth, point.tolist(), strict=True))
            start, values = ([every[n] for n in own] for own in (model.starts, model.parameters))
            states = odeint(
                lambda y, _: self.rates(y, values),
                start,
                self.times,
                rtol=rtol,
                atol=rtol * 1e-3,
                mxstep=5_000,
            )[:, self.seen]
            return (np.log(states) if self.proportional else states) / self.noise

        return simulated

    def samples(self, scaled: np.ndarray) -> jid.Samples:
        values = np.exp(scaled * self.noise) if self.proportional else scaled * self.noise
        return jid.Samples({"t": self.times}, dict(zip(self.model.observe, values.T, strict=True)))


CASES = {
    "epidemic": Case(
        ["dt(S) = -b*S*I", "dt(I) = b*S*I - g*I"],
        lambda y, p: [-p[0] * y[0] * y[1], p[0] * y[0] * y[1] - p[1] * y[1]],
        [1],
        {"b": 0.0022, "g": 0.45, "I(0)": 3.0},
        {"S(0)": 760.0},
        np.arange(0.0, 15.0, 0.5),
        [0.08],
        proportional=True,
    ),
    "enzyme": Case(
        ["dt(s) = -V*s/(K + s)", "dt(p) = V*s/(K + s) - k*p"],
        lambda y, p: [-p[0] * y[0] / (p[1] + y[0]), p[0] * y[0] / (p[1] + y[0]) - p[2] * y[1]],
        [1],
        {"V": 4.0, "K": 6.0, "k": 0.3},
        {"s(0)": 20.0, "p(0)": 0.0},
        np.linspace(0, 20, 41),
        [0.05],
    ),
    "predators unseen": Case(
        ["dt(x) = a*x - b*x*y", "dt(y) = c*x*y - d*y"],
        lambda y, p: [p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]],
        [0],
        {"a": 0.55, "b": 0.028, "c": 0.024, "d": 0.8, "x(0)": 33.0},
        {"y(0)": 6.0},
        np.linspace(0, 40, 161),
        [1.5],
    ),
    "neuron": Case(
        ["dt(v) = c*(v - v^3/3 + w)", "dt(w) = -(v - a + b*w)/c"],
        lambda y, p: [p[0] * (y[0] - y[0] ** 3 / 3 + y[1]), -(y[0] - p[1] + p[2] * y[1]) / p[0]],
        [0],
        {"c": 3.0, "a": 0.2, "b": 0.2, "v(0)": -1.0, "w(0)": 1.0},
        {},
        np.linspace(0, 20, 201),
        [0.1],
    ),
    "Robertson (stiff)": Case(
        ["dt(x) = -a*x + c*y*z", "dt(y) = a*x - c*y*z - b*y^2", "dt(z) = b*y^2"],
        lambda y, p: [
            -p[0] * y[0] + p[1] * y[1] * y[2],
            p[0] * y[0] - p[1] * y[1] * y[2] - p[2] * y[1] ** 2,
            p[2] * y[1] ** 2,
        ],
        [0, 1],
        {"a": 0.04, "c": 1e4, "b": 3e7},
        {"x(0)": 1.0, "y(0)": 0.0, "z(0)": 0.0},
        np.r_[0, np.geomspace(0.01, 1e3, 40)],
        [0.005, 3e-7],
    ),
    "Lorenz (chaotic)": Case(
        ["dt(x) = s*(y - x)", "dt(y) = x*(r - z) - y", "dt(z) = x*y - b*z"],
        lambda y, p: [p[0] * (y[1] - y[0]), y[0] * (p[1] - y[2]) - y[1], y[0] * y[1] - p[2] * y[2]],
        [0],
        {"s": 10.0, "r": 28.0, "b": 8 / 3, "x(0)": -8.0, "y(0)": 7.0, "z(0)": 27.0},
        {},
        np.linspace(0, 10, 501),
        [0.3],
    ),
}
