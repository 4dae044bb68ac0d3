"""`Model`: identified ODEs, as a system to simulate, score, export and design for."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import diffrax
import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jid.formula.dynamics import Dynamics, Forcings, forcing
from jid.formula.expression import Derivative, Functions, nodes, shift_of
from jid.formula.parsing import vocabulary_of
from jid.integrate.delays import state_delays
from jid.integrate.discrete import Map
from jid.integrate.scheme import Scheme
from jid.io.read import as_runs
from jid.models import replay, simulation
from jid.models.equation import plausible_factor
from jid.models.fit import Fit
from jid.ode.experiment import MAX_STEPS, ODEExperiment
from jid.runtime.arrays import require_key, require_x64, whole_number
from jid.runtime.serial import serially
from jid.runtime.serialisation import Picklable
from jid.solver.certificate import Status
from jid.solver.ensemble import Ensemble

Setup = Callable[[PyTree], tuple[PyTree, Forcings]]


class _Forcing(eqx.Module):
    name: str = eqx.field(static=True)

    def __call__(self, t: Array, state: PyTree, forcings: Forcings | None) -> Array:
        return forcing(forcings, self.name, t)


class Model(Picklable):
    """The dynamics of a `Fit`, to simulate, score, export, save and design experiments for.

    Equations may be of any order, and implicit, if they are linear in the highest derivatives.
    They may have delays, or be laws in discrete time. All coefficients count, whatever the status.

    Args:
        fit: From `identify` or `refine`, with one equation for each variable that it governs.
        functions: Your own functions in the formulas, by name.
        states: The governed variables; the others are forcings. By default each equation governs
            the variable with the highest derivative in its target, or else in its terms.

    Example:
        >>> t = np.linspace(0.0, 3.0, 200)
        >>> fit = jid.identify(jid.Samples({"t": t}, {"x": np.exp(-2 * t)}), "dt(x) ~ x")
        >>> run = jid.Model(fit).simulate({"x": 5.0}, times=[0.0, 1.0])
        >>> round(float(run["x"][-1]), 3)
        0.677
    """

    fit: Fit
    field: Any

    def __init__(
        self, fit: Fit, functions: Functions | None = None, states: Sequence[str] | None = None
    ) -> None:
        require_x64()
        if not isinstance(fit, Fit):
            raise TypeError("A Model is made from the result of jid.identify.")
        if any(each.status == Status.INVALID for each in fit.equations):
            raise ValueError("An invalid fit has no coefficients to simulate.")
        self.fit, found = (
            fit,
            [n for e in fit.equations for part in e.expressions for n in nodes(part)],
        )
        if self._shifted and not any(isinstance(node, Derivative) for node in found):
            self.field = Map(fit.equations, functions)
            return
        self.field = Dynamics(fit.equations, functions, states)
        ahead = any(shift_of(name).by for name, _ in self.field.orders)
        if ahead or min(state_delays(self.field), default=1.0) <= 0:
            raise ValueError(
                "To be simulated, an equation must give a derivative at t itself, as "
                "dt(x) ~ x(t - 1) does, and no state may be read later than that."
            )

    @property
    def _shifted(self) -> bool:
        return any(shift_of(name).by for name in vocabulary_of(self.fit.equations).variables)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        functions: Functions | None = None,
        states: Sequence[str] | None = None,
    ) -> "Model":
        """Read a file that `save` wrote.

        Args:
            path: The JSON file.
            functions, states: As for `Model`. A file holds no code, so give them again.

        Returns:
            The model, with its certificate and covariance.
        """
        return cls(Fit.load(path, functions), functions, states)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit as JSON to `path`. A failure leaves any file of that name as it was."""
        self.fit.save(path)

    @property
    def states(self) -> tuple[str, ...]:
        """The entries of the state, such as `("q", "dt(q)")`."""
        return self.field.states

    @property
    def forcings(self) -> tuple[str, ...]:
        """The variables that no equation governs, which a simulation must be given."""
        return simulation.forcings_of(self.field)

    def simulate(
        self,
        start: Any,
        times: Any,
        inputs: Mapping[str, Any] | None = None,
        *,
        solver: diffrax.AbstractSolver | None = None,
        rtol: float = 1e-10,
        max_steps: int = 2**21,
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
            Each of `states` at `times`. A failure raises an error or, if traced, gives NaN.
        """
        scheme = Scheme(diffrax.Tsit5() if solver is None else solver, rtol)
        max_steps = whole_number(max_steps, "max_steps", 1, 10**9)
        return simulation.simulate(self.field, start, times, inputs or {}, scheme, max_steps)

    def replay(self, data: Any, horizon: float | None = None) -> list[dict[str, np.ndarray]]:
        """Run the model along a record, from its smoothed samples and under its forcings.

        Args:
            data: As in `identify`. The model starts again after each gap and each jump.
            horizon: Also start again after each stretch of this duration, as chaos requires.

        Returns:
            For each run, its times and the model's value of each governed variable, by name.
        """
        return self._replayed(data, horizon)[0]

    def score(self, data: Any, horizon: float | None = None) -> dict[str, float]:
        """Say how well the model predicts a record.

        Args:
            data, horizon: As in `replay`.

        Returns:
            Each variable's RMS error over its standard deviation: 0 is perfect, 1 is the mean's.
        """
        return self._replayed(data, horizon)[1]

    @serially()
    def _replayed(self, data: Any, horizon: float | None) -> tuple[Any, dict[str, float]]:
        runs = as_runs(data, self.fit.variables)
        replay.check(self.field, runs, horizon)
        return replay.replay(self.fit, self.field, runs, horizon)

    def to_sympy(self) -> list[Any]:
        """Returns a `sympy.Eq` for each equation, with every term."""
        return self.fit.to_sympy()

    def to_latex(self) -> str:
        """Returns an `aligned` environment with the terms that the report shows."""
        return self.fit.to_latex()

    def experiment(
        self,
        span: tuple[float, float],
        setup: Setup | None = None,
        *,
        formula: str | Sequence[str] | None = None,
        args: Forcings | None = None,
        solver: diffrax.AbstractSolver | None = None,
        rtol: float | None = None,
        max_steps: int = MAX_STEPS,
        samples: int | None = None,
        test_functions: int | None = None,
    ) -> ODEExperiment:
        """Make an experiment on the fitted system, for `monte_carlo` or `design`.

        Args:
            span: The start and end times.
            setup: `setup(input)` returns the initial state, and each forcing by name as a function
                of time. Without it, the input is the initial state.
            formula: One formula or a list. By default, every target against all the fit's terms.
            args: The forcings, when there is no `setup`.
            solver, rtol, max_steps, samples, test_functions: As for `ODEExperiment`.

        Returns:
            An `ODEExperiment`, whose signals are the forcings.
        """
        if self._shifted:
            raise ValueError("An experiment needs an ODE, but this model has shifts in time.")
        if self.field.axis != "t":
            raise ValueError(f"An experiment runs in time, t, but this model in {self.field.axis}.")
        equations = self.fit.equations
        terms = dict.fromkeys(term for each in equations for term in each.terms)
        targets = ", ".join(each.target for each in equations)
        return ODEExperiment(
            self.field,
            formula or f"{targets} ~ {' + '.join(terms)}",
            self.field.names,
            span,
            setup=setup,
            signals={name: _Forcing(name) for name in self.forcings},
            functions=self.field.functions,
            args=args,
            solver=solver,
            rtol=rtol,
            max_steps=max_steps,
            samples=samples,
            test_functions=test_functions,
        )

    def ensemble(
        self,
        span: tuple[float, float],
        setup: Setup | None = None,
        *,
        key: Array,
        members: int = 4,
        formula: str | Sequence[str] | None = None,
        args: Forcings | None = None,
        solver: diffrax.AbstractSolver | None = None,
        rtol: float | None = None,
        max_steps: int = MAX_STEPS,
        samples: int | None = None,
        test_functions: int | None = None,
    ) -> Ensemble:
        """Make experiments on several systems that the data allow, for `design` to average over.

        Args:
            key: A JAX random key for the coefficients.
            members: How many systems. The first has the fitted coefficients.
            span, setup, formula, args: As in `experiment`.
            solver, rtol, max_steps, samples, test_functions: As for `ODEExperiment`.

        Returns:
            An `Ensemble` of `ODEExperiment`s.
        """
        require_key(key)
        nominal = self.experiment(
            span,
            setup,
            formula=formula,
            args=args,
            solver=solver,
            rtol=rtol,
            max_steps=max_steps,
            samples=samples,
            test_functions=test_functions,
        )

        factors = [plausible_factor(each) for each in self.fit.equations]

        def member(key: Array) -> ODEExperiment:
            errors = jax.random.normal(key, (max(own.shape[1] for own in factors),))
            drawn = tuple(
                each.coefficients + own @ errors[: own.shape[1]]
                for each, own in zip(self.fit.equations, factors, strict=True)
            )
            return eqx.tree_at(lambda e: e.field.coefficients, nominal, drawn)

        keys = jax.random.split(key, whole_number(members, "members", 1, 4_096))
        return Ensemble([nominal, *map(member, keys[1:])])
