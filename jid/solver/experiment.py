"""An experiment is any pure function from an input to a `LinearSystem`."""

from collections.abc import Callable

import jax
from jaxtyping import PyTree

from jid.runtime.caching import jit
from jid.solver.system import LinearSystem

Experiment = Callable[[PyTree], LinearSystem]


def run_once(experiment: Experiment, input: PyTree) -> LinearSystem:
    system = experiment(input)
    if not isinstance(system, LinearSystem):
        raise TypeError(f"An experiment returns a jid.LinearSystem, not {type(system).__name__}.")
    if system.G.ndim != 2:
        raise ValueError("The experiment returns a batch of systems: join them with jid.stack.")
    return system


@jit
def run_each(experiment: Experiment, inputs: PyTree) -> LinearSystem:
    return jax.vmap(lambda input: run_once(experiment, input).with_readings(()))(inputs)
