"""`Attempt`: one way to run a trial, from its input to its certificate."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jid.montecarlo.inputs import Keyed
from jid.montecarlo.noise import add_noise
from jid.ode import lockstep
from jid.ode.experiment import ODEExperiment, recorded
from jid.ode.grid import EvenSteps, Grid
from jid.ode.sampled import sampled_system, sweep_for
from jid.ode.sampling import Sampling
from jid.runtime.arrays import changed
from jid.runtime.caching import jit
from jid.solver.experiment import Experiment, run_once
from jid.solver.noise import NoiseOption
from jid.solver.recover import Method, Recovery, recover
from jid.solver.system import LinearSystem

run_traced = jit(run_once)


class Outcome(NamedTuple):
    """The `defect` is the error that shared steps left, and the `sweep` what the trial needs."""

    recovery: Recovery
    accepted: Array
    defect: Array
    sweep: Array


class Attempt(eqx.Module):
    """By default it calls the experiment. A study of an ODE may share more between its trials.

    Attributes:
        steps: Shared steps: a `Grid`, or with a `sampling` the `EvenSteps`.
        limits: The largest defect and sweep of a trial that is accepted.
    """

    experiment: Experiment
    noise: NoiseOption
    method: Method = eqx.field(static=True)
    steps: Grid | EvenSteps | None = None
    sampling: Sampling | None = None
    limits: np.ndarray = eqx.field(default_factory=lambda: np.full(2, math.inf))

    def __call__(self, keyed: Keyed) -> Outcome:
        input, seed = keyed
        system, defect, sweep = self.system(input)
        if self.noise is not None:
            system = add_noise(system, self.noise, jax.random.wrap_key_data(seed))
        checks = jnp.array([defect, sweep], float)
        accepted = jnp.array(True) if self.steps is None else (checks <= self.limits).all()
        # A refused trial may look rank-deficient, which would slow down its whole vector.
        system = changed(system, valid=system.valid & accepted)
        return Outcome(recover(system, self.method), accepted, *checks)

    def system(self, input: PyTree) -> tuple[LinearSystem, ArrayLike, ArrayLike]:
        """Without noise, and with the defect and the sweep."""
        experiment, steps, sampling = self.experiment, self.steps, self.sampling
        if not isinstance(experiment, ODEExperiment) or (steps is None and sampling is None):
            return run_traced(experiment, input), 0.0, 0.0
        form, span, flow = experiment.form, experiment.span, experiment.flow(input)
        scheme, fixed = experiment.scheme, experiment.test_functions
        if isinstance(steps, Grid):
            integrals = lockstep.integrate(flow, scheme, form, span, steps)
            tests = form.tests(span, experiment.rows, steps.sweep)
            system = form.system(integrals, flow, span, tests, jnp.asarray(True))
            defect = jnp.where(system.valid, form.defect(integrals, tests), jnp.nan)
            rates = form.rates(integrals.weak)
            return system, defect, 0.0 if fixed else form.sweep(rates, integrals.statistics, tests)
        assert sampling is not None
        if steps is None:
            states, defect = recorded(experiment, flow, experiment.samples)[1], jnp.zeros(())
        else:
            states, defect = lockstep.record(flow, scheme, span, experiment.samples, steps)
        system = sampled_system(form, flow, span, states, sampling)
        return system, defect, 0.0 if fixed else sweep_for(form, span, states, sampling)
