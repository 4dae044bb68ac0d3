"""`Fit`: identified equations, as values that can be read, printed and stored."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import equinox as eqx
import numpy as np
import scipy.linalg

from jid.formula.dynamics import Dynamics
from jid.formula.equations import dynamics_of_formulas
from jid.formula.expression import Functions
from jid.io.read import as_runs
from jid.models import storage
from jid.models.equation import Equation, clear_terms, plausible_factor, shown_terms, what_holds
from jid.models.findings import Findings, Sensor
from jid.models.linear import is_linear, response
from jid.models.ranking import Ranking
from jid.models.replay import Replayed, along_samples, between_jumps
from jid.models.runnable import Runnable
from jid.models.text import Json, left_out, relation, wrapped
from jid.models.vocabulary import names_of
from jid.runtime.arrays import require_x64
from jid.runtime.messages import few
from jid.samples.outliers import Outlier
from jid.shooting.rivals import on_host
from jid.solver.certificate import Status

if TYPE_CHECKING:
    import sympy

_MOST_RELATIONS = 6
_BEST_FIRST = (
    Status.CERTIFIED,
    Status.SELECTED,
    Status.NOT_IDENTIFIABLE,
    Status.MISFIT,
    Status.INVALID,
)


@dataclasses.dataclass(eq=False)
class _Circumstances:
    """What a fit holds besides its numbers. All of these are equal, so fits share their structure.

    Advice may assemble further systems, so it waits until it is read or pickled.
    """

    equations: Sequence[Equation]
    advisor: Callable[[], list[str]]
    functions: Functions
    sensors: dict[str, Sensor]
    timing: int | None
    outliers: tuple[Outlier, ...]
    ranking: Ranking | None

    @functools.cached_property
    def advice(self) -> list[str]:
        return self.advisor()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"advisor": functools.partial(list, self.advice)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Circumstances)

    def __hash__(self) -> int:
        return 0


class Fit(Runnable):
    """The result of `identify` and `refine`. Print it for a report.

    Args:
        equations: An `Equation` for each target. `fit["dt(x)"]` is the one for that target.
        advisor: A function that writes the `advice`. It is called once, when that is needed.
        functions: Your own functions in the formulas, which `simulate` needs.
        sensors, timing: What `refine` found of each variable's noise, and of the inputs.
        outliers: The wild readings that were left out.
        ranking: How the formula was chosen, if `identify` searched for it.

    Example:
        >>> t = np.linspace(0, 5, 201)
        >>> fit = jid.identify(jid.Samples({"t": t}, {"x": np.exp(-t)}), "dt(x) ~ x^2")
        >>> str(fit["dt(x)"].status), fit.advice[0].partition(":")[0]
        ('misfit', 'Add x to the terms of dt(x)')
    """

    equations: tuple[Equation, ...]
    _circumstances: _Circumstances = eqx.field(repr=False, static=True)

    def __init__(
        self,
        equations: Sequence[Equation],
        advisor: Callable[[], list[str]] = list,
        functions: Functions | None = None,
        sensors: Mapping[str, Sensor] | None = None,
        timing: int | None = None,
        outliers: Sequence[Outlier] = (),
        ranking: Ranking | None = None,
    ) -> None:
        self.equations = tuple(equations)
        self._circumstances = _Circumstances(
            self.equations,
            advisor,
            dict(functions or {}),
            dict(sensors or {}),
            timing,
            tuple(outliers),
            ranking,
        )

    @property
    def status(self) -> Status:
        """The worst among the equations."""
        return max((equation.status for equation in self.equations), key=_BEST_FIRST.index)

    @property
    def certified(self) -> bool:
        """Whether every equation is certified. One that is only `selected` is not."""
        return self.status == Status.CERTIFIED

    @property
    def refined(self) -> bool:
        """Whether these are maximum-likelihood estimates, from `refine`."""
        return all(equation.refined for equation in self.equations)

    @property
    def covariance(self) -> np.ndarray:
        """That of all the equations' coefficients, in order. Shared data correlate them."""
        factor = _stacked([each.factor for each in self.equations])
        return factor @ factor.T

    @property
    def variables(self) -> list[str]:
        """The variables that the equations mention."""
        return list(names_of(self.equations)["variables"])

    @property
    def advice(self) -> list[str]:
        """What to do next, in sentences; empty if nothing needs doing."""
        # Advice is no leaf, so it stays when other numbers are put in, as by deserialising.
        now, then = ([e.to_dict() for e in held.equations] for held in (self, self._circumstances))
        return list(self._circumstances.advice) if now == then else []

    @property
    def timing(self) -> int | None:
        return self._circumstances.timing

    @property
    def outliers(self) -> tuple[Outlier, ...]:
        """The wild readings that were left out, each with its variable, run, time and value."""
        return self._circumstances.outliers

    @property
    def ranking(self) -> Ranking | None:
        """After a search for the formula: its held-out error, and the runners-up with theirs."""
        return self._circumstances.ranking

    def __getitem__(self, target: str) -> Equation:
        for equation in self.equations:
            if equation.target.replace(" ", "") == str(target).replace(" ", ""):
                return equation
        targets = few(equation.target for equation in self.equations)
        raise KeyError(f"No equation for {target!r}; the targets are {targets}.")

    def to_dict(self) -> Json:
        """Returns plain JSON values, in which a number that does not exist is None."""
        sensors = self._circumstances.sensors
        content = storage.formulas_to_json(self.equations, sensors, self.timing, self.outliers)
        return content | ({"search": self.ranking.to_dict()} if self.ranking else {})

    @classmethod
    def from_dict(
        cls, content: Json, functions: Functions | Collection[str] | None = None
    ) -> "Fit":
        """Returns the fit whose `to_dict` is `content`. `functions` is as in `load`."""
        equations, sensors, timing, outliers = storage.formulas_from_json(content, functions or ())
        code = functions if isinstance(functions, Mapping) else None
        return cls(
            equations, list, code, sensors, timing, outliers, storage.ranking_from_json(content)
        )

    def save(self, path: storage.FilePath) -> None:
        """Write `to_dict` as JSON to `path`. A failure leaves any file of that name as it was."""
        storage.write(path, self.to_dict())

    @classmethod
    def load(
        cls, path: storage.FilePath, functions: Functions | Collection[str] | None = None
    ) -> "Fit":
        """Returns the fit that `save` wrote to `path`. `functions` is as in `jid.load`."""
        return cls.from_dict(storage.read(path), functions)

    def to_sympy(self) -> list["sympy.Eq"]:
        """Returns a `sympy.Eq` for each equation, whose variables are functions of the axes."""
        # SymPy takes half a second to import.
        from jid.models import symbolic

        return symbolic.formulas_to_sympy(self.equations)

    def to_latex(self) -> str:
        """Returns an `aligned` environment with the terms that the report shows."""
        from jid.models import symbolic

        return symbolic.formulas_to_latex(self.equations)

    def _dynamics(
        self, functions: Functions | None = None, states: Sequence[str] | None = None
    ) -> Dynamics:
        require_x64()
        if any(each.status == Status.INVALID for each in self.equations):
            raise ValueError("An invalid fit has no coefficients to simulate or refine.")
        functions = {**self._circumstances.functions, **(functions or {})}
        return dynamics_of_formulas(self.equations, functions, states)

    def _findings(self, field: Dynamics) -> Findings:
        starts, units, covariance = len(field.starts), [], self.covariance
        for each in self.equations:
            # A term that may be zero is measured against the size at which it would matter.
            units.append(np.where(clear_terms(each), abs(each.coefficients), each.scales))
        carried = scipy.linalg.block_diag(np.diag([np.inf] * starts), covariance)
        return Findings(
            values=np.r_[[np.nan] * starts, np.asarray(field.values)],
            estimated=np.arange(len(field.unknowns)) >= starts,
            units=np.pad(np.nan_to_num(np.concatenate(units), posinf=0.0), (starts, 0)),
            plausible=_stacked([np.zeros((starts, 0)), *map(plausible_factor, self.equations)]),
            covariance=None if np.isnan(covariance).any() else carried,
            sensors=self._circumstances.sensors,
        )

    def _replayed(self, field: Dynamics, data: object, horizon: float | None) -> list[Replayed]:
        with on_host("replay"):
            runs = between_jumps(as_runs(data, self.variables), self.equations, field)
            return along_samples(field, runs, horizon, self.timing)

    def __str__(self) -> str:
        return self.report()

    def report(self, part: Sequence[str] = ()) -> str:
        """Returns the printed text. The command in it gains `part`, such as `["--to 9"]`."""
        parts, ranking = ["\n".join(map(str, self.equations))], self.ranking
        found = [relation(row, each.terms) for each in self.equations for row in each.relations]
        if found := list(dict.fromkeys(found)):
            lines = ["Relations that hold on these data, to within their error:"]
            lines += [wrapped(text, "  ") for text in found[:_MOST_RELATIONS]]
            if len(found) > _MOST_RELATIONS:
                lines.append(f"  and {len(found) - _MOST_RELATIONS} more")
            parts.append("\n".join(lines))
        parts.append(self._response())
        parts.append(ranking.text(self.refined, part) if ranking else "")
        parts.append(left_out(self.outliers) if self.outliers else "")
        advice = [wrapped(text, "  - ") for text in self.advice]
        if ranking and ranking.warnings:
            parts.insert(0, wrapped(" ".join(ranking.warnings), ""))
        elif misfits := [each for each in self.equations if each.status == Status.MISFIT]:
            lead = ["The model is approximate. What holds:"]
            if ranking:
                share = 100 * (1 - ranking.contenders[0].error ** 2)
                lead.append(
                    f"  - Its runs explain {share:.4g} % of the held-out samples' variance."
                )
            lead += [wrapped(what_holds(each), "  - ") for each in misfits]
            lead += ["What the residual points to, and what to do next:", *advice] if advice else []
            return "\n\n".join(filter(None, ["\n".join(lead), *parts]))
        parts.append("\n".join(["What to do next:", *advice]) if advice else "")
        return "\n\n".join(filter(None, parts))

    def _response(self) -> str:
        """Poles, time constants and gains, if the terms that matter are linear and determined."""
        shown = [shown_terms(each) for each in self.equations]
        for each, places in zip(self.equations, shown, strict=True):
            parts = [each.expressions[0], *(each.expressions[1 + place] for place in places)]
            if each.rank < len(each.terms) or not all(map(is_linear, parts)):
                return ""
        try:
            field = self._dynamics()
        except ValueError:
            # A PDE, or a relation with no derivative, has no poles.
            return ""
        pairs = zip(self.equations, shown, strict=True)
        kept = [place in places for each, places in pairs for place in range(len(each.terms))]
        return response(field.with_values(np.asarray(field.values) * kept))


def _stacked(factors: Sequence[np.ndarray]) -> np.ndarray:
    width = max(factor.shape[1] for factor in factors)
    return np.vstack([np.pad(factor, ((0, 0), (0, width - factor.shape[1]))) for factor in factors])
