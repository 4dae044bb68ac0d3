"""An experiment is any pure function from an input to a `LinearSystem`. Some offer more."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, PyTree

from jid.base.system import LinearSystem

Experiment = Callable[[PyTree], LinearSystem]


class Stage(NamedTuple):
    """A way to run `lanes` trials at once. Those that it does not accept go to the next stage."""

    run: Callable[[PyTree], tuple[LinearSystem, Bool[Array, " lanes"]]]
    lanes: int


@runtime_checkable
class Plannable(Protocol):
    """An experiment that can be fitted to the kind of input that a study will give it."""

    def stages(self, pilot: PyTree, lanes: int | None) -> list[Stage]:
        """Ways to run trials like the `pilot` batch, fastest first. The last accepts every trial."""

    def sampled(self, pilot: PyTree) -> Experiment:
        """The same experiment with readings that noise can be added to."""


def run_once(experiment: Experiment, input: PyTree) -> LinearSystem:
    system = experiment(input)
    if not isinstance(system, LinearSystem):
        raise TypeError(f"An experiment returns a jid.LinearSystem, not {type(system).__name__}.")
    if system.G.ndim != 2:
        raise ValueError("The experiment returns a batch of systems: join them with jid.stack.")
    return system


@eqx.filter_jit
def run_each(experiment: Experiment, inputs: PyTree) -> tuple[LinearSystem, Bool[Array, " lanes"]]:
    """The stage that suits any experiment."""
    systems = jax.vmap(lambda input: run_once(experiment, input).with_readings(()))(inputs)
    return systems, jnp.ones_like(systems.valid)
