"""The plain way in JAX: `vmap` of `diffeqsolve`, then one product with the test functions."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from systems import System

SAMPLES = 8_001
# Gregory's rule of order 8: these weights replace the first and last seven ones.
_GREGORY = np.array([36799, 176648, 54851, 177984, 89437, 130936, 119585]) / 120960


def sine_matrices(system: System, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    terms = system.library(np, times[:1], np.zeros((1, len(system.mean)))).shape[1]
    rates = np.arange(1, max(50, 2 * terms + 10) + 1)[:, None] * np.pi / system.end
    weights = times[1] * np.r_[_GREGORY, np.ones(len(times) - 14), _GREGORY[::-1]]
    return np.sin(rates * times) * weights, -rates * np.cos(rates * times) * weights


def vmapped_diffeqsolve(system: System, solver=None, tolerance: float = 1e-12):
    times = np.linspace(0, system.end, SAMPLES)
    values, slopes = sine_matrices(system, times)
    term = diffrax.ODETerm(lambda t, state, _: jnp.asarray(system.field(jnp, t, state)))

    def one(start):
        states = diffrax.diffeqsolve(
            term,
            solver or diffrax.Dopri8(),
            0.0,
            system.end,
            None,
            start,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=tolerance, atol=tolerance),
            max_steps=100_000,
        ).ys
        return jnp.hstack([values @ system.library(jnp, times, states), slopes @ states])

    @jax.jit
    def batched(starts):
        # One QR for the whole batch: `lstsq` would take an SVD of each matrix in turn on a GPU.
        upper = jnp.triu(jnp.linalg.qr(jax.vmap(one)(starts), mode="raw")[0].mT)
        terms = upper.shape[-1] - len(system.mean)
        return jax.scipy.linalg.solve_triangular(upper[:, :terms, :terms], upper[:, :terms, terms:])

    return lambda starts: np.asarray(batched(starts))
