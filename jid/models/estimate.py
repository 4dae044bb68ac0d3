"""`Estimate`: a fitted mechanism, to read, derive from, simulate, score, export and save."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jid.formula.dynamics import Dynamics
from jid.formula.expression import Functions
from jid.models import report, rerun, storage
from jid.models.band import band_of, checked_radius, intervals_of
from jid.models.derived import expression_of
from jid.models.findings import Findings
from jid.models.mechanism import Mechanism
from jid.models.prediction import Doses, held_since
from jid.models.replay import Replayed, columns_of, scores_of
from jid.models.simulation import MOST_STEPS, RTOL, Numbers, Signal, at_values, from_start, simulate
from jid.models.summary import EstimateSummary
from jid.models.text import Json
from jid.runtime.arrays import whole_number
from jid.runtime.messages import few
from jid.runtime.serial import serially
from jid.runtime.serialisation import Picklable
from jid.samples.outliers import Outlier
from jid.shooting.conditions import ByRun, Stated
from jid.shooting.optimum import Optimum
from jid.shooting.profile import Profile, profile
from jid.shooting.rivals import on_host
from jid.shooting.schedule import Table
from jid.solver.certificate import Status

if TYPE_CHECKING:
    import sympy


class Estimate(Picklable):
    """The result of `estimate`. Print it for a report.

    With several runs, `k[1]` and `S(0)[1]` name the second run's own parameter and start.

    Attributes:
        model: The `Mechanism`.
        summary: The numbers behind the other attributes.
    """

    model: Mechanism
    summary: EstimateSummary
    _optimum: Optimum | None = None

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
        return self.summary.named(self.summary.standard_errors)

    @property
    def error_bounds(self) -> dict[str, float]:
        """Each true value lies within its bound. It is infinite where the data give none."""
        return self.summary.named(self.summary.bounds)

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """Of 95 %, within the limits, and on a logarithmic scale where those span decades."""
        ends = intervals_of(self.summary, 0.95).tolist()
        return {name: (low, high) for name, (low, high) in zip(self.unknowns, ends, strict=True)}

    @property
    def log_likelihood(self) -> float:
        """With all constants, and without priors. NaN if the record was fitted in pieces."""
        return self.summary.log_likelihood

    @property
    def aic(self) -> float:
        """Akaike's criterion. Of rival models for the same data, the lowest predicts best."""
        return self.summary.aic

    @property
    def covariance(self) -> np.ndarray:
        """An unknown that cannot be separated has an infinite variance, and no correlations."""
        tied = np.isinf(self.summary.standard_errors)
        factor = self.summary.factor * ~tied[:, None]
        return factor @ factor.T + np.diag(np.where(tied, np.inf, 0.0))

    @property
    def other_solutions(self) -> list[dict[str, float]]:
        """Those that were found to fit about as well."""
        return list(map(self.summary.named, self.summary.rivals))

    @property
    def timing(self) -> int | None:
        return self.summary.timing

    @property
    def outliers(self) -> tuple[Outlier, ...]:
        """The wild readings that were left out, each with its variable, run, time and value."""
        return self.summary.outliers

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
        if apart := [other for other in others if abs(other - value) > report.APART * error]:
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
        if self._optimum is None:
            raise ValueError("A saved estimate holds no data, so call jid.estimate again first.")
        spelt = [unknown.replace(" ", "") for unknown in self.unknowns]
        if str(name).replace(" ", "") not in spelt:
            raise ValueError(f"{name!r} is not among the unknowns, {few(self.unknowns)}.")
        radius = checked_radius(self.summary, level)
        name = self.unknowns[place := spelt.index(name.replace(" ", ""))]
        with on_host("profile"):
            return profile(self._optimum, name, place, self.standard_errors[name], radius)

    def of_run(self, run: int = 0) -> dict[str, float]:
        """Returns every parameter and start of one `run`, known or estimated, by its plain name."""
        run = whole_number(run, "run", 0, self.summary.runs - 1)
        return rerun.values_of(self.summary, self.model.unknowns, run)

    @serially()
    def simulate(
        self,
        times: Numbers,
        inputs: Mapping[str, Signal] | None = None,
        *,
        values: Mapping[str, ArrayLike] | None = None,
        run: int = 0,
        doses: Doses | None = None,
        solver: diffrax.AbstractSolver | None = None,
        rtol: float = RTOL,
        max_steps: int = MOST_STEPS,
    ) -> dict[str, Array]:
        """Integrate the fitted mechanism.

        Args:
            times, inputs: As for `Model.simulate`. The starts hold at the fit's `start_time`, if
                it was given one, and else at the first time.
            values: Any parameters or starts to change.
            run: The run whose starts and own parameters are used.
            doses: `(times, amounts)` by state. By default they are the run's own, on its clock.
            solver, rtol, max_steps: As for `Model.simulate`.

        Returns:
            Each state and each sensor at `times`.
        """
        field, setting = self.model.field, self.summary.setting
        run = whole_number(run, "run", 0, self.summary.runs - 1)
        start = setting.given_starts[run] if setting.given_starts else None
        if start is not None:
            inputs = {n: held_since(start, times, n, x) for n, x in (inputs or {}).items()}
        if not (setting.formulas or setting.steady or setting.doses or setting.held or doses):
            valued = at_values(field, {**self.of_run(run), **field.by_name(values, "values")})
            clock, asked = from_start(start, times)
            courses = simulate(*valued, clock, inputs, solver, rtol, max_steps, self.timing)
            return {name: course[asked] for name, course in courses.items()}
        with on_host("A run with doses, a steady start or expressions in known"):
            record = self._record(run) if (setting.doses and not doses) or setting.held else None
            if start is None and not record:
                start = float(np.ravel(np.asarray(times, float))[0])
            given = self.summary, run, times, inputs, doses, record, start, values
            prediction, places = rerun.prediction_of(field, *given)
            found = prediction.run(self.summary.point[places], rtol)
        return {name: jnp.asarray(course) for name, course in found.items()}

    def band(
        self,
        times: Numbers,
        level: float = 0.95,
        *,
        inputs: Mapping[str, Signal] | None = None,
        doses: Doses | None = None,
        run: int = 0,
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Say between which values the true course lies, as far as the standard errors hold.

        Args:
            times: In order, on the clock of the record. They may go beyond its end.
            level: The chance that the band holds the truth at any one time. It is not for new
                readings, which have noise as well.
            inputs, doses: As for `simulate`. By default they are the run's own.
            run: The run whose starts and own parameters are used.

        Returns:
            `(low, high)` for each state and each sensor; infinite where that is undetermined.
        """
        return self._course(times, level, inputs, doses, run)[1]

    def replay(
        self,
        data: object,
        known: Mapping[str, Stated] | None = None,
        start_time: ByRun | None = None,
    ) -> list[dict[str, np.ndarray]]:
        """Run the fitted mechanism along a record, from the start that suits the record best.

        Args:
            data: As in `estimate`. A parameter that differed between runs is fitted anew too.
            known: The starts, and such parameters, that are known for this record.
            start_time: As in `estimate`. By default it is the one that the fit was given, if the
                record does not begin before that.

        Returns:
            For each run, its times and the model's value of each sensor, by name.
        """
        field = self._dynamics()
        return columns_of(field, self._replayed(field, data, known=known, start_time=start_time))

    def score(
        self,
        data: object,
        known: Mapping[str, Stated] | None = None,
        start_time: ByRun | None = None,
    ) -> dict[str, float]:
        """Say how well the fitted mechanism predicts a record.

        Args:
            data, known, start_time: As in `replay`.

        Returns:
            Each sensor's RMS error over its standard deviation: 0 is perfect, 1 is the mean's.
            It is infinite if the mechanism blows up from every start.
        """
        field = self._dynamics()
        return scores_of(field, self._replayed(field, data, known=known, start_time=start_time))

    def to_sympy(self) -> list["sympy.Eq"]:
        """Returns a `sympy.Eq` for each equation, with the values that all runs share put in."""
        # SymPy takes half a second to import.
        from jid.models import symbolic

        derived = self.summary.setting.derived
        return symbolic.mechanism_to_sympy(
            self.model.field, {**derived, **self.known, **self.values}
        )

    def to_latex(self) -> str:
        """Returns an `aligned` environment with the equations, and then the estimates."""
        from jid.models import symbolic

        return symbolic.mechanism_to_latex(self.model.field, self.values, self.standard_errors)

    def to_dict(self) -> Json:
        """Returns plain JSON values, in which a number that does not exist is None."""
        return storage.estimate_to_json(self.model, self.summary)

    @classmethod
    def from_dict(cls, content: Json, functions: Functions | None = None) -> "Estimate":
        """Returns the estimate whose `to_dict` is `content`. `functions` is as in `jid.load`."""
        return cls(*storage.estimate_from_json(content, functions or {}))

    def save(self, path: storage.FilePath) -> None:
        """Write `to_dict` as JSON to `path`. A failure leaves any file of that name as it was."""
        storage.write(path, self.to_dict())

    @classmethod
    def load(cls, path: storage.FilePath, functions: Functions | None = None) -> "Estimate":
        """Returns the estimate that `save` wrote to `path`. `functions` is as in `jid.load`."""
        return cls.from_dict(storage.read(path), functions)

    @serially()
    def _derived(self, expression: str) -> tuple[float, float, list[float]]:
        summary, functions = self.summary, self.model.field.functions
        function = expression_of(expression, [*summary.unknowns, *summary.known], functions)

        def at(point: list[float]) -> Array:
            return function(summary.known | dict(zip(summary.unknowns, point, strict=True)))

        value, gradient = jax.value_and_grad(at)(list(summary.point))
        error = summary.ties.errors(np.array([gradient]), summary.factor)[0]
        return float(value), float(error), [float(at(rival)) for rival in summary.rivals]

    def _dynamics(self, functions: Functions | None = None, states: object = None) -> Dynamics:
        if functions or states:
            raise ValueError("An estimate's mechanism already has its functions and its states.")
        values = self.of_run()
        return self.model.field.with_values(np.array([values[n] for n in self.model.parameters]))

    def _course(
        self,
        times: Numbers,
        level: float,
        inputs: Mapping[str, Signal] | None,
        doses: Doses | None,
        run: int,
    ) -> tuple[dict[str, np.ndarray], dict[str, tuple[np.ndarray, np.ndarray]]]:
        """The fitted values, and their band."""
        with on_host("band"):
            given = self.summary, run, times, inputs, doses, self._record(run)
            prediction, places = rerun.prediction_of(self.model.field, *given)
            values, low, high = band_of(self.summary, places, prediction, level)
        names = prediction.outputs
        ends = zip(low.T, high.T, strict=True)
        return dict(zip(names, values.T, strict=True)), dict(zip(names, ends, strict=True))

    def _number_of(self, table: Table) -> int | None:
        """That of the run which holds these readings, if the fit followed it in one piece."""

        def readings(run: Table) -> np.ndarray:
            found = [np.nan_to_num(run.times) + 1j * run.column(n) for n in self.model.observe]
            return np.concatenate([each[~np.isnan(each)] for each in found])

        if self._optimum is None or not self._optimum.best.rigid:
            return None
        runs = enumerate(map(readings, self._optimum.problem.tables))
        return next(
            (k for k, own in runs if len(own) and np.isin(own, readings(table)).all()), None
        )

    def _record(self, run: int) -> Table | None:
        run = whole_number(run, "run", 0, self.summary.runs - 1)
        return None if self._optimum is None else self._optimum.problem.tables[run]

    def _findings(self, field: Dynamics) -> Findings:
        return rerun.findings_of(field, self.summary)

    def _replayed(
        self,
        field: Dynamics,
        data: object,
        horizon: float | None = None,
        known: Mapping[str, Stated] | None = None,
        start_time: ByRun | None = None,
    ) -> list[Replayed]:
        if horizon is not None:
            raise ValueError("An Estimate finds its own starts, so it takes no horizon.")
        with on_host("replay") as random:
            return rerun.replayed(field, self.summary, data, known, start_time, random)

    def __str__(self) -> str:
        return report.report(self.model, self.summary, lambda text: self._derived(text)[:2])

    def __repr__(self) -> str:
        return f"Estimate({self.status}, {self.values})"
