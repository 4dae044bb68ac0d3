"""Five ODEs with known terms, and the Cramér–Rao bound for each, from SciPy alone."""

from typing import NamedTuple

import numpy as np
from scipy.integrate import solve_ivp


class System(NamedTuple):
    """Each side maps a monomial, such as "xxy", to its coefficient."""

    sides: list[dict[str, float]]
    start: list[float]
    end: float
    samples: int

    @property
    def names(self) -> str:
        return "xyz"[: len(self.start)]

    @property
    def formulas(self) -> list[str]:
        sides = (" + ".join("*".join(term) or "1" for term in side) for side in self.sides)
        return [f"dt({name}) ~ {side}" for name, side in zip(self.names, sides, strict=True)]

    @property
    def truth(self) -> np.ndarray:
        return np.array([value for side in self.sides for value in side.values()], float)

    @property
    def times(self) -> np.ndarray:
        return np.linspace(0, self.end, self.samples)

    def terms(self, side: dict[str, float], states: np.ndarray) -> np.ndarray:
        return np.array([np.prod(states[[self.names.index(n) for n in t]], axis=0) for t in side])

    def solve(self, unknowns: np.ndarray | None = None) -> np.ndarray:
        """The states, for the coefficients and then the start; by default the true ones."""
        unknowns = np.r_[self.truth, self.start] if unknowns is None else unknowns
        *parts, start = np.split(unknowns, np.cumsum([len(side) for side in self.sides]))

        def field(_: float, y: np.ndarray) -> list:
            return [c @ self.terms(side, y) for c, side in zip(parts, self.sides, strict=True)]

        return solve_ivp(
            field, (0, self.end), start, "DOP853", self.times, rtol=1e-11, atol=1e-12
        ).y

    def sensitivities(self) -> np.ndarray:
        """(all samples, unknowns), by complex steps."""
        point = np.r_[self.truth, self.start]
        return (
            np.array([self.solve(point + 1e-20j * e).imag.ravel() for e in np.eye(len(point))]).T
            * 1e20
        )


SYSTEMS = {
    "logistic": System([{"x": 1, "xx": -1}], [0.01], 10, 512),
    "Lotka–Volterra": System([{"x": 3, "xy": -1}, {"xy": 1, "y": -6}], [1, 1], 5, 1_024),
    "FitzHugh–Nagumo": System(
        [{"x": 3, "xxx": -3, "y": 3}, {"x": -1 / 3, "": 17 / 150, "y": 1 / 15}], [0, 0.1], 25, 1_024
    ),
    "Hindmarsh–Rose": System(
        [
            {"y": 10, "xxx": -10, "xx": 30, "z": -10},
            {"": 10, "xx": -50, "y": -10},
            {"x": 0.04, "": 0.0319, "z": -0.01},
        ],
        [-1.31, -7.6, -0.2],
        10,
        1_024,
    ),
    "Lorenz": System(
        [{"x": -10, "y": 10}, {"x": 28, "y": -1, "xz": -1}, {"xy": 1, "z": -8 / 3}],
        [-8, 10, 27],
        10,
        501,
    ),
}
