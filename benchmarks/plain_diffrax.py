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


def vmapped_diffeqsolve(system: System):
    times = np.linspace(0, system.end, SAMPLES)
    values, slopes = sine_matrices(system, times)
    term = diffrax.ODETerm(lambda t, state, _: jnp.asarray(system.field(jnp, t, state)))

    def one(start):
        states = diffrax.diffeqsolve(
            term,
            diffrax.Dopri8(),
            0.0,
            system.end,
            None,
            start,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=1e-12, atol=1e-12),
            max_steps=100_000,
        ).ys
        return jnp.linalg.lstsq(values @ system.library(jnp, times, states), slopes @ states)[0]

    batched = jax.jit(jax.vmap(one))
    return lambda starts: np.asarray(batched(starts))
