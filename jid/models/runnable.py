"""`Runnable`: what a `Fit` and a `Model` do alike, as equations whose parameters have values."""

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING

import diffrax
import numpy as np
from jax import Array

from jid.formula.dynamics import Dynamics
from jid.models.linear import linearised
from jid.models.replay import Replayed, columns_of, scores_of
from jid.models.simulation import MOST_STEPS, RTOL, Numbers, Signal, State, simulate
from jid.runtime.serialisation import Picklable

if TYPE_CHECKING:
    from scipy.signal import StateSpace


class Runnable(Picklable):
    @property
    @abc.abstractmethod
    def timing(self) -> int | None:
        """What sampled inputs do between samples, as `hold` in `cubics`, if the data chose that."""

    def simulate(
        self,
        start: State,
        times: Numbers,
        inputs: Mapping[str, Signal] | None = None,
        *,
        solver: diffrax.AbstractSolver | None = None,
        rtol: float = RTOL,
        max_steps: int = MOST_STEPS,
    ) -> dict[str, Array]:
        """Integrate the model. With functions as inputs, this works under `jit`, `vmap` and `grad`.

        Args:
            start: The state at the first time: a dict, or a list in the order of `states`. Where
                the model looks back on a state, a number is its whole past; a function of time or a
                pair (times, values) gives another.
            times: Two or more increasing times.
            inputs: Each forcing by name: a JAX function of time, a number, its values at `times`,
                or a pair (times, values). Samples are joined by a spline, or held if they jump.
            solver: Any diffrax solver for ODEs; `diffrax.Tsit5()` by default.
            rtol: The error to aim for, relative to the largest size that each state has had.
            max_steps: The run fails if it needs more steps than this.

        Returns:
            Each state and sensor at `times`. A failure raises an error or, if traced, gives NaN.
        """
        return simulate(
            self._dynamics(), start, times, inputs, solver, rtol, max_steps, self.timing
        )

    def replay(self, data: object, horizon: float | None = None) -> list[dict[str, np.ndarray]]:
        """Run the model along a record, from its smoothed samples and under its forcings.

        Args:
            data: As in `identify`. The model starts again after each gap and each jump.
            horizon: Also start again after each stretch of this duration, as chaos requires.

        Returns:
            For each run, its times and the model's value of each governed variable, by name.
        """
        return columns_of(field := self._dynamics(), self._replayed(field, data, horizon))

    def score(self, data: object, horizon: float | None = None) -> dict[str, float]:
        """Say how well the model predicts a record.

        Args:
            data, horizon: As in `replay`.

        Returns:
            Each variable's RMS error over its standard deviation: 0 is perfect, 1 is the mean's.
        """
        return scores_of(field := self._dynamics(), self._replayed(field, data, horizon))

    def linearise(
        self, state: Mapping[str, float] | None = None, inputs: Mapping[str, float] | None = None
    ) -> "StateSpace":
        """Give the model's linearisation about an operating point, at time zero.

        Args:
            state, inputs: The operating point, by name. Whatever is not named is zero.

        Returns:
            A `scipy.signal.StateSpace` for deviations from that point, with the inputs in the order
            of `Model.forcings` and the sensors as outputs. A law in discrete time gives a discrete
            one. In an ODE, each delay becomes a Padé approximant of fourth order.
        """
        # SciPy's signal processing takes half a second to import.
        from scipy.signal import StateSpace

        *matrices, step = linearised(self._dynamics(), state or {}, inputs or {})
        return StateSpace(*matrices, dt=step) if step else StateSpace(*matrices)

    @abc.abstractmethod
    def _dynamics(self) -> Dynamics: ...

    @abc.abstractmethod
    def _replayed(self, field: Dynamics, data: object, horizon: float | None) -> list[Replayed]: ...
