"""`Model`: a fit's equations with their values, to simulate, score, export and design for."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import diffrax
import equinox as eqx
import jax
from jax import Array
from jaxtyping import PyTree

from jid.formula.dynamics import Dynamics, Forcings, forcing
from jid.formula.expression import Functions
from jid.models import storage
from jid.models.estimate import Estimate
from jid.models.findings import Findings
from jid.models.fit import Fit
from jid.models.replay import Replayed
from jid.models.runnable import Runnable
from jid.ode.experiment import MAX_STEPS, ODEExperiment
from jid.runtime.arrays import require_key, whole_number
from jid.solver.certificate import Status
from jid.solver.ensemble import Ensemble

if TYPE_CHECKING:
    import sympy

Setup = Callable[[PyTree], tuple[PyTree, Forcings]]


def load(path: storage.FilePath, functions: Functions | None = None) -> Fit | Estimate:
    """Read any fit, model or estimate that was saved.

    Args:
        path: The JSON file.
        functions: Your own functions in its equations. A file holds no code, so give them again.

    Returns:
        A `Fit`, without its advice; or an `Estimate`, which does all but `profile`.
    """
    content = storage.read(path)
    kind = Estimate if content.get("format") == storage.MECHANISM else Fit
    return kind.from_dict(content, functions)


class _Forcing(eqx.Module):
    name: str = eqx.field(static=True)

    def __call__(self, t: Array, state: PyTree, forcings: Forcings | None) -> Array:
        return forcing(forcings, self.name, t)


class Model(Runnable):
    """The dynamics of any fit, to simulate, score, export, save and design experiments for.

    Equations may be of any order, and implicit, if they are linear in the highest derivatives.
    They may have delays, or be laws in discrete time. All coefficients count, whatever the status.

    Args:
        fit: From `identify` or `refine`, with one equation for each variable that it governs; or
            from `estimate`, whose first run gives the values.
        functions: Your own functions in the formulas, by name, if the fit was read from a file.
        states: The governed variables; the others are forcings. By default each equation governs
            the variable with the highest derivative in its target, or else in its terms.

    Example:
        >>> t = np.linspace(0.0, 3.0, 200)
        >>> fit = jid.identify(jid.Samples({"t": t}, {"x": np.exp(-2 * t)}), "dt(x) ~ x")
        >>> run = jid.Model(fit).simulate({"x": 5.0}, times=[0.0, 1.0])
        >>> round(float(run["x"][-1]), 3)
        0.677
    """

    fit: Fit | Estimate
    field: Dynamics

    def __init__(
        self,
        fit: Fit | Estimate,
        functions: Functions | None = None,
        states: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(fit, Fit | Estimate):
            raise TypeError("A Model is made from the result of jid.identify or jid.estimate.")
        self.fit, self.field = fit, fit._dynamics(functions, states)

    @classmethod
    def load(
        cls,
        path: storage.FilePath,
        *,
        functions: Functions | None = None,
        states: Sequence[str] | None = None,
    ) -> "Model":
        """Returns the model saved at `path`. `Model` explains `functions` and `states`."""
        return cls(load(path, functions), states=states)

    def save(self, path: storage.FilePath) -> None:
        """Write the fit as JSON to `path`. A failure leaves any file of that name as it was."""
        self.fit.save(path)

    @property
    def status(self) -> Status:
        return self.fit.status

    @property
    def states(self) -> tuple[str, ...]:
        """The entries of the state, such as `("q", "dt(q)")`."""
        return self.field.states

    @property
    def forcings(self) -> tuple[str, ...]:
        """The variables that no equation governs, which a simulation must be given."""
        return self.field.inputs

    @property
    def timing(self) -> int | None:
        return self.fit.timing

    @property
    def findings(self) -> Findings:
        """Its values, their covariance and the sensors' noise, alike for every kind of fit."""
        return self.fit._findings(self.field)

    def to_sympy(self) -> list["sympy.Eq"]:
        """Returns a `sympy.Eq` for each equation, with every term."""
        return self.fit.to_sympy()

    def to_latex(self) -> str:
        """Returns an `aligned` environment with what the report shows."""
        return self.fit.to_latex()

    def _dynamics(self) -> Dynamics:
        return self.field

    def _replayed(self, field: Dynamics, data: object, horizon: float | None) -> list[Replayed]:
        return self.fit._replayed(field, data, horizon)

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
        if self.field.shifted:
            raise ValueError("An experiment needs an ODE, but this model has shifts in time.")
        if self.field.axis != "t":
            raise ValueError(f"An experiment runs in time, t, but this model in {self.field.axis}.")
        if not formula:
            if isinstance(self.fit, Estimate):
                raise ValueError("An estimate has no terms: give a formula of some.")
            terms = dict.fromkeys(term for each in self.fit.equations for term in each.terms)
            targets = ", ".join(each.target for each in self.fit.equations)
            formula = f"{targets} ~ {' + '.join(terms)}"
        return ODEExperiment(
            self.field,
            formula,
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
        factor = self.findings.plausible[len(self.states) :]

        def member(key: Array) -> ODEExperiment:
            drawn = self.field.values + factor @ jax.random.normal(key, factor.shape[1:])
            return eqx.tree_at(lambda experiment: experiment.field.values, nominal, drawn)

        keys = jax.random.split(key, whole_number(members, "members", 1, 4_096))
        return Ensemble([nominal, *map(member, keys[1:])])
