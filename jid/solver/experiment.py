"""An experiment is any pure function from an input to a `LinearSystem`. Some offer more."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jid.runtime.devices import Devices
from jid.solver.system import LinearSystem

Experiment = Callable[[PyTree], LinearSystem]


class Stage(NamedTuple):
    """A way to run `lanes` trials on each device at once. Those it refuses go to the next stage."""

    run: Callable[[PyTree], tuple[LinearSystem, np.ndarray]]
    lanes: int


@runtime_checkable
class Plannable(Protocol):
    """An experiment that can be fitted to the kind of input that a study will give it."""

    def stages(
        self, pilot: PyTree, lanes: int | None, devices: Devices, trials: int
    ) -> list[Stage]:
        """Shortcuts for `trials` like the `pilot` batch, fastest first. There may be none."""

    def sampled(self, pilot: PyTree) -> Experiment:
        """The same experiment with readings that noise can be added to."""

    def for_search(self, start: PyTree, measured: bool) -> Experiment:
        """The same, tuned for many rough gradients; with readings if it is to be `measured`."""


def run_once(experiment: Experiment, input: PyTree) -> LinearSystem:
    system = experiment(input)
    if not isinstance(system, LinearSystem):
        raise TypeError(f"An experiment returns a jid.LinearSystem, not {type(system).__name__}.")
    if system.G.ndim != 2:
        raise ValueError("The experiment returns a batch of systems: join them with jid.stack.")
    return system


@eqx.filter_jit
def run_each(experiment: Experiment, inputs: PyTree) -> LinearSystem:
    return jax.vmap(lambda input: run_once(experiment, input).with_readings(()))(inputs)
