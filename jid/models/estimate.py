"""`Estimate`: a fitted mechanism, to read, derive from, simulate, score, export and save."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import diffrax
import jax
import numpy as np
from jax import Array

from jid.formula.expression import Functions
from jid.models import report, storage
from jid.models import summary as saved
from jid.models.derived import expression_of
from jid.models.mechanism import Mechanism, signals_of
from jid.models.simulation import increasing
from jid.runtime.arrays import whole_number
from jid.runtime.serial import serially
from jid.runtime.serialisation import Picklable
from jid.shooting.problem import CONSTANT, PROPORTIONAL, Problem, runs_in
from jid.shooting.profile import Profile, profile
from jid.shooting.solve import Solved, on_host, simulated
from jid.solver.certificate import Status


class Estimate(Picklable):
    """The result of `estimate`. Print it for a report.

    With several runs, `k[1]` and `S(0)[1]` name the second run's own parameter and start.

    Attributes:
        model: The `Mechanism`.
        summary: The numbers behind the other attributes.
    """

    model: Mechanism
    summary: saved.Summary
    _solved: Solved | None = None

    @property
    def status(self) -> Status:
        return self.summary.status

    @property
    def certified(self) -> bool:
        return self.status == Status.CERTIFIED

    @property
    def rank(self) -> int:
        """How many directions among the unknowns stand clear of the data's error."""
        return self.summary.rank

    @property
    def unknowns(self) -> tuple[str, ...]:
        """What was estimated, in the order of the `covariance`."""
        return self.summary.unknowns

    @property
    def known(self) -> dict[str, float]:
        return dict(self.summary.known)

    @property
    def values(self) -> dict[str, float]:
        return self.summary.named(self.summary.point)

    @property
    def standard_errors(self) -> dict[str, float]:
        """Infinite for an unknown that cannot be separated from others."""
        return self.summary.named(self.summary.errors(np.eye(len(self.unknowns))))

    @property
    def error_bounds(self) -> dict[str, float]:
        """Each true value lies within its bound. It is infinite where the data give none."""
        return self.summary.named(self.summary.bounds)

    @property
    def covariance(self) -> np.ndarray:
        """An unknown that cannot be separated has an infinite variance, and no correlations."""
        tied = np.isinf(list(self.standard_errors.values()))
        factor = self.summary.factor * ~tied[:, None]
        return factor @ factor.T + np.diag(np.where(tied, np.inf, 0.0))

    @property
    def other_solutions(self) -> list[dict[str, float]]:
        """Those that were found to fit about as well."""
        return list(map(self.summary.named, self.summary.rivals))

    @property
    def advice(self) -> list[str]:
        """What to do next, in sentences; empty if nothing needs doing."""
        return report.advice(self.summary)

    def derive(self, expression: str) -> tuple[float, float]:
        """Evaluate an `expression` of the unknowns and the known values, such as `"b*S(0)/g"`.

        Returns:
            Its value and standard error. The error is infinite if the data leave it undetermined,
            and a warning tells if another solution gives another value.
        """
        value, error, others = self._derived(expression)
        if apart := [own for own in others if abs(own - value) > report.APART * error]:
            note = f"Another solution fits as well, and has {expression} = {apart[0]:.4g}."
            warnings.warn(note, RuntimeWarning, stacklevel=2)
        return value, error

    def profile(self, name: str, level: float = 0.95) -> Profile:
        """Find an interval that holds where the model is far from linear in an unknown.

        Args:
            name: The unknown.
            level: The chance that the interval holds the truth.

        Returns:
            A `Profile`, with the `interval`. `jid.plot_profile` draws it.
        """
        if self._solved is None:
            raise ValueError("A saved estimate holds no data, so call jid.estimate again first.")
        spelt = [own.replace(" ", "") for own in self.unknowns]
        if str(name).replace(" ", "") not in spelt:
            raise ValueError(f"{name!r} is not among the unknowns, {', '.join(self.unknowns)}.")
        if not 0 < level < 1:
            raise ValueError(f"level is a chance between 0 and 1, not {level!r}.")
        name = self.unknowns[place := spelt.index(name.replace(" ", ""))]
        with on_host("profile"):
            return profile(self._solved, name, place, self.standard_errors[name], level)

    def of_run(self, run: int = 0) -> dict[str, float]:
        """Returns every parameter and start of one `run`, known or estimated, by its plain name."""
        run, every = whole_number(run, "run", 0, self.summary.runs - 1), self.known | self.values
        return {n: every[n if n in every else f"{n}[{run}]"] for n in self.model.unknowns}

    @serially()
    def simulate(
        self,
        times: Any,
        inputs: Mapping[str, Any] | None = None,
        *,
        values: Mapping[str, Any] | None = None,
        run: int = 0,
        solver: diffrax.AbstractSolver | None = None,
        rtol: float = 1e-10,
        max_steps: int = 2**21,
    ) -> dict[str, Array]:
        """Integrate the fitted mechanism.

        Args:
            times, inputs: As for `Model.simulate`. The starts hold at the first time.
            values: Any parameters or starts to change.
            run: The run whose starts and own parameters are used.
            solver, rtol, max_steps: As for `Model.simulate`.

        Returns:
            Each state and each sensor at `times`.
        """
        every = self.of_run(run) | self.model.by_name(values, "values")
        if inputs:
            inputs = signals_of(self.model, inputs, increasing(times, "times"), self.summary.timing)
        return self.model.simulate(
            every, times, inputs, solver=solver, rtol=rtol, max_steps=max_steps
        )

    def replay(
        self, data: Any, known: Mapping[str, Any] | None = None
    ) -> list[dict[str, np.ndarray]]:
        """Run the fitted mechanism along a record, from the start that suits the record best.

        Args:
            data: As in `estimate`. A parameter that differed between runs is fitted anew too.
            known: The starts, and such parameters, that are known for this record.

        Returns:
            For each run, its times and the model's value of each sensor, by name.
        """
        problem, found = self._replayed(data, known)
        table = np.column_stack([problem.track.times, found])
        runs = np.split(table, np.cumsum(problem.track.lengths)[:-1])
        return [dict(zip(["t", *self.model.observe], own.T, strict=True)) for own in runs]

    def score(self, data: Any, known: Mapping[str, Any] | None = None) -> dict[str, float]:
        """Say how well the fitted mechanism predicts a record.

        Args:
            data, known: As in `replay`.

        Returns:
            Each sensor's RMS error over its standard deviation: 0 is perfect, 1 is the mean's.
            It is infinite if the mechanism blows up from every start.
        """
        problem, found = self._replayed(data, known)
        observed, found = problem.track.observed, np.nan_to_num(found, nan=np.inf, posinf=np.inf)
        errors = np.sqrt(np.nanmean((found - observed) ** 2, axis=0) / np.nanvar(observed, 0))
        return dict(zip(self.model.observe, errors.tolist(), strict=True))

    def to_sympy(self) -> list[Any]:
        """Returns a `sympy.Eq` for each equation, with the values that all runs share put in."""
        # SymPy takes half a second to import.
        from jid.models import symbolic2 as symbolic

        return symbolic.to_sympy(self.model, self.known | self.values)

    def to_latex(self) -> str:
        """Returns an `aligned` environment with the equations, and then the estimates."""
        from jid.models import symbolic2 as symbolic

        return symbolic.to_latex(self.model, self.values, self.standard_errors)

    def to_dict(self) -> dict[str, Any]:
        """Returns plain JSON values, in which a number that does not exist is None."""
        return saved.to_dict(self.model, self.summary)

    @classmethod
    def from_dict(cls, content: Any, functions: Functions | None = None) -> "Estimate":
        """Returns the estimate whose `to_dict` is `content`. `functions` is as in `load`."""
        return cls(*saved.from_dict(content, functions or {}))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict` as JSON to `path`. A failure leaves any file of that name as it was."""
        storage.write_json(path, self.to_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str], functions: Functions | None = None) -> "Estimate":
        """Read a file that `save` wrote.

        Args:
            path: The JSON file.
            functions: As for `Mechanism`. A file holds no code, so give them again.

        Returns:
            The estimate. It does all that the first did but `profile`, which needs the data.
        """
        return cls.from_dict(storage.read_json(path), functions)

    @serially()
    def _derived(self, expression: str) -> tuple[float, float, list[float]]:
        own, functions = self.summary, self.model.field.functions
        function = expression_of(expression, [*own.unknowns, *own.known], functions)

        def at(point: Any) -> Any:
            return function(own.known | dict(zip(own.unknowns, point, strict=True))) * 1.0

        value, gradient = jax.value_and_grad(at)(list(own.point))
        error = own.errors(np.array([gradient]))[0]
        return float(value), float(error), [float(at(rival)) for rival in own.rivals]

    def _replayed(self, data: Any, known: Mapping[str, Any] | None) -> tuple[Problem, np.ndarray]:
        model, own = self.model, self.summary
        shared = {n: v for n, v in (own.known | self.values).items() if n in model.parameters}
        ends = zip(own.unknowns, own.low, own.high, strict=True)
        given = shared | model.by_name(known, "known")
        limits = {name.partition("[")[0]: (low, high) for name, low, high in ends}
        limits = {name: ends for name, ends in limits.items() if name not in given}
        noise = {n: PROPORTIONAL if s.proportional else CONSTANT for n, s in own.sensors.items()}
        apart = [name for name in model.parameters if name not in given]
        with on_host("replay") as random:
            problem = Problem.of(model, runs_in(model, data), given, None, limits, apart, noise)
            positive = zip(problem.kinds, np.nanmin(problem.track.observed, 0) > 0, strict=True)
            kinds = tuple(kind if allowed else CONSTANT for kind, allowed in positive)
            problem = problem.retimed(own.timing)._replace(hints=self.of_run(), kinds=kinds)
            return problem, simulated(problem, random)

    def __str__(self) -> str:
        return report.report(self.model, self.summary, lambda text: self._derived(text)[:2])

    def __repr__(self) -> str:
        return f"Estimate({self.status}, {self.values})"
