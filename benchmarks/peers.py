"""The same identification by other means. Each maker gives a map from starts to coefficients."""

import contextlib
import io
import math
import warnings

import numpy as np
import pysindy
import wias
from plain_diffrax import SAMPLES, sine_matrices
from random_systems import Case, exponents
from scipy.integrate import odeint, solve_ivp
from systems import System
from wias.linear_algebra import remove_dependent_columns


def _odeint(system: System, start: np.ndarray, times: np.ndarray, floats: bool) -> np.ndarray:
    def field(state: np.ndarray, t: float):
        return system.field(math, t, state.tolist()) if floats else system.field(np, t, state)

    return odeint(field, start, times, rtol=1e-12, atol=1e-12, mxstep=100_000)


def tuned_scipy(system: System, floats: bool = False):
    """`odeint` (LSODA) at 1e-12, 8,001 samples, and one product with precomputed test matrices.

    With `floats`, the field also computes in Python floats, which beat NumPy's scalars.
    """
    times = np.linspace(0, system.end, SAMPLES)
    values, slopes = sine_matrices(system, times)

    def one(start: np.ndarray) -> np.ndarray:
        states = _odeint(system, start, times, floats)
        return np.linalg.lstsq(values @ system.library(np, times, states), slopes @ states)[0]

    return lambda starts: np.array([one(start) for start in starts])


def with_pysindy(system: System):
    """`odeint` as above, then PySINDy's weak library with 50 test functions and no threshold."""
    times = np.linspace(0, system.end, SAMPLES)

    def one(start: np.ndarray) -> np.ndarray:
        np.random.seed(0)
        polynomials = pysindy.PolynomialLibrary(degree=system.degree)
        library = pysindy.WeakPDELibrary(polynomials, spatiotemporal_grid=times, K=50)
        model = pysindy.SINDy(pysindy.STLSQ(threshold=0, alpha=0), library)
        with warnings.catch_warnings(action="ignore"):
            return model.fit(_odeint(system, start, times, True), t=times).coefficients().T

    return lambda starts: np.array([one(start) for start in starts])


def with_wias(system: System):
    """The paper's settings: RK45 at 1e-10, a step of 0.001, and Simpson's rule."""
    times = np.linspace(0, system.end, round(1000 * system.end) + 1)

    def one(start: np.ndarray) -> np.ndarray:
        def field(t: float, state: np.ndarray):
            return system.field(np, t, state)

        states = solve_ivp(field, times[[0, -1]], start, t_eval=times, rtol=1e-10, atol=1e-12).y
        return wias_on(Case(times, states, system.degree, None, {}))[0]

    return lambda starts: np.array([one(start) for start in starts])


def wias_on(case: Case) -> tuple[np.ndarray, bool]:
    """The coefficients that wias finds, and whether it finds full rank."""
    powers = exponents(len(case.states), case.degree)

    def library(states: np.ndarray) -> tuple[np.ndarray, list[str]]:
        return np.prod(states[:, None] ** powers, axis=2), list(map(str, powers))

    basis, found = wias.make_test_basis(case.times, 50), []
    with contextlib.redirect_stdout(io.StringIO()):
        for index in range(len(case.states)):
            G, b = wias.build_weak_system([case.states.T], case.times, basis, library, index)[:2]
            found.append(wias.CPQR_solver(G, b))
        kept = remove_dependent_columns(G)[0]
    return np.column_stack(found), kept.shape[1] == len(powers)
