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

from jid.fitting import simulation
from jid.fitting.fit import Fit
from jid.formula.dynamics import Dynamics, Forcings, forcing
from jid.formula.expression import Functions
from jid.io.read import as_runs
from jid.ode.experiment import ODEExperiment
from jid.ode.scheme import Scheme
from jid.runtime.arrays import require_key, require_x64, whole_number
from jid.runtime.serialisation import Picklable
from jid.solver.certificate import Status
from jid.solver.ensemble import Ensemble

Setup = Callable[[PyTree], tuple[PyTree, Forcings]]


class _Forcing(eqx.Module):
    name: str = eqx.field(static=True)

    def __call__(self, t: Array, state: PyTree, forcings: Forcings | None) -> Array:
        return forcing(forcings, self.name, t)


class Model(Picklable):
    """The ODE of a `Fit`, which has one equation for each variable that it governs.

    An equation governs the variable with the highest derivative in its target, or else in its
    terms; `states` names them instead. Every other variable is a forcing.
    """

    fit: Fit
    field: Dynamics

    def __init__(
        self, fit: Fit, functions: Functions | None = None, states: Sequence[str] | None = None
    ) -> None:
        require_x64()
        if not isinstance(fit, Fit):
            raise TypeError("A Model is made from the result of jid.identify.")
        if any(each.status == Status.INVALID for each in fit.equations):
            raise ValueError("An invalid fit has no coefficients to simulate.")
        self.fit, self.field = fit, Dynamics(fit.equations, functions, states)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> "Model":
        """A file holds no code, so any `functions` and `states` are given again."""
        return cls(Fit.load(path, options.get("functions")), **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        self.fit.save(path)

    @property
    def states(self) -> tuple[str, ...]:
        """The entries of the state, such as `("q", "dt(q)")`."""
        return self.field.states

    @property
    def forcings(self) -> tuple[str, ...]:
        return self.field.forcings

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
        """Each of `states` at `times`, from `start` at the first: a list, or a dict by state.

        Each forcing in `inputs` is a JAX function of time, a number, its values at `times`, or a
        pair (times, values). The `options` are `solver`, `rtol` and `max_steps`, as in diffrax.
        """
        scheme = Scheme(diffrax.Tsit5() if solver is None else solver, rtol)
        max_steps = whole_number(max_steps, "max_steps", 1, 10**9)
        return simulation.simulate(self.field, start, times, inputs or {}, scheme, max_steps)

    def replay(self, data: Any, horizon: float | None = None) -> list[dict[str, np.ndarray]]:
        """For each run, its times and the model's values there, under the measured forcings.

        The model starts from the samples, and again after each gap and each `horizon` of time.
        """
        return simulation.replay(self.field, as_runs(data, self.fit.variables), horizon)[0]

    def score(self, data: Any, horizon: float | None = None) -> dict[str, float]:
        """The RMS error of `replay` in each variable, over that variable's standard deviation."""
        return simulation.replay(self.field, as_runs(data, self.fit.variables), horizon)[1]

    def to_sympy(self) -> list[Any]:
        return self.fit.to_sympy()

    def to_latex(self) -> str:
        return self.fit.to_latex()

    def experiment(
        self,
        span: tuple[float, float],
        setup: Setup | None = None,
        *,
        formula: str | None = None,
        **options: Any,
    ) -> ODEExperiment:
        """An `ODEExperiment` on the fitted system.

        `setup(input)` returns the initial state, and each forcing by name as a function of time.
        The default `formula` fits every target to all the terms of the fit.
        """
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
            **options,
        )

    def ensemble(
        self,
        span: tuple[float, float],
        setup: Setup | None = None,
        *,
        key: Array,
        members: int = 4,
        **options: Any,
    ) -> Ensemble:
        """That experiment for the fitted coefficients, then for others that the data allow."""
        require_key(key)
        nominal = self.experiment(span, setup, **options)

        def member(key: Array) -> ODEExperiment:
            keys = jax.random.split(key, len(self.fit.equations))
            drawn = tuple(
                each.coefficients + each.scatter @ jax.random.normal(own, np.shape(each.terms))
                for each, own in zip(self.fit.equations, keys, strict=True)
            )
            return eqx.tree_at(lambda e: e.field.coefficients, nominal, drawn)

        keys = jax.random.split(key, whole_number(members, "members", 1, 4_096))
        return Ensemble([nominal, *map(member, keys[1:])])
