"""A design that several benchmarks share."""

import jax
import jax.numpy as jnp
import numpy as np

import jid


def _duffing(t, state, force):
    u, v = state
    return jnp.array([v, force(t) - 0.2 * v - u - u**3])


def _at_rest(force):
    return jnp.zeros(2), force


def _force(t, state, force):
    return force(t)


def duffing_design(starts: int, steps: int, seed: int = 0) -> jid.Design:
    formula, options = (
        "dt(v) ~ f + poly(u, v, degree=3)",
        {"signals": {"f": _force}, "samples": 501},
    )
    experiment = jid.ODEExperiment(
        _duffing, formula, ("u", "v"), (0, 10), setup=_at_rest, **options
    )
    start, key = jid.FourierSeries(np.full(9, 0.05), np.full(9, 0.05), 10.0), jax.random.key(seed)
    return jid.design(
        experiment,
        start,
        project=jid.limit_rms(0.3),
        starts=starts,
        steps=steps,
        key=key,
        progress=False,
    )
