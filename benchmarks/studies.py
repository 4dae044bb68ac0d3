"""What the benchmarks for a GPU share."""

import jax
import jax.numpy as jnp
import numpy as np

import jid
from jid.montecarlo.attempt import Attempt
from jid.montecarlo.inputs import Inputs
from jid.montecarlo.trials import Trials
from jid.runtime.devices import Devices


def first_attempt(experiment, sampler, noise: float | None = None) -> tuple[Attempt, Trials]:
    """The way in which a study of a million trials would run most of them, and that study."""
    plain = Attempt(experiment, noise and np.asarray(noise), "qr")
    runner = Trials(plain, Inputs(sampler, jax.random.key(0)), Devices.chosen(), None, 10**6)
    return runner.attempts[0], runner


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
