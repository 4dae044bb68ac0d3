"""`read_petab`: a published problem as a mechanism, its runs, and its likelihood."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jid.formula.dynamics import Dynamics
from jid.io.series import Series
from jid.models.mechanism import Mechanism
from jid.runtime.messages import few
from jid.shooting.conditions import ByRun, Conditions, Stated, number, stem
from jid.shooting.laws import log_densities
from jid.shooting.priors import Prior, distribution_of
from jid.shooting.problem import Limits, Priors, Problem
from jid.shooting.rivals import on_host
from jid.shooting.schedule import Table
from jid.shooting.segments import Segments

if TYPE_CHECKING:
    from jid.io.petab import Parameter
    from jid.io.petab_model import Translated

_RTOL = 1e-10


def read_petab(path: str | os.PathLike[str]) -> "PetabProblem":
    """Read a PEtab problem of version 1 or 2 with an SBML model. This needs `jid[petab]`.

    Args:
        path: Its YAML file.

    Returns:
        A `PetabProblem`, for `estimate`. A feature that jid lacks raises a `ValueError` by name.
    """
    try:
        from jid.io.petab import read_petab_files
        from jid.io.petab_model import translated

        files = read_petab_files(Path(path))
        return PetabProblem(translated(files), files.parameters)
    except ModuleNotFoundError as error:
        raise ValueError(f"PEtab needs {error.name}: pip install 'jid[petab]'.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


class PetabProblem:
    """The result of `read_petab`. All values are on the linear scale.

    Attributes:
        model: The `Mechanism`.
        runs: The times and the columns of each experiment, with its `label`.
        nominal: The nominal value of each parameter in the table; NaN where it has none.
        limits: `(low, high)` for each parameter that is estimated, and that anything depends on.
    """

    def __init__(self, parts: "Translated", parameters: Mapping[str, "Parameter"]) -> None:
        self.model = Mechanism(parts.equations, parts.observe, parts.inputs)
        self.runs: list[Series] = parts.runs
        self.nominal = {name: each.nominal for name, each in parameters.items()}
        self._parts = parts
        # With every parameter of the table unknown.
        self._open = Problem.of(*self._given({}), noise=parts.noise)
        used = self._open.names
        if undefined := [label for label in used if label not in parameters]:
            raise ValueError(
                f"Nothing gives a value to {few(dict.fromkeys(map(stem, undefined)))}."
            )
        estimated = {n: each for n, each in parameters.items() if each.estimated and n in used}
        self.limits = {name: each.limits for name, each in estimated.items()}
        self._priors = {
            name: Prior(distribution_of(*each.prior[:2]), each.prior[2])
            for name, each in estimated.items()
            if each.prior
        }

    def log_likelihood(self, values: Mapping[str, float]) -> float:
        """Evaluate the likelihood of all the measurements, as PEtab defines it.

        Args:
            values: By name. A parameter that is left out has its nominal value.

        Returns:
            Its logarithm, without priors. A run that fails raises a `RuntimeError`.
        """
        if stray := [name for name in values if name not in self.nominal]:
            raise ValueError(f"values names {few(stray)}; the parameters are {few(self.nominal)}.")
        problem, every = self._open, self.nominal | dict(values)
        point, track = np.array([number(every[n], n) for n in problem.names]), problem.track
        with on_host("log_likelihood"):
            segments = Segments(track, problem.field, track.lengths.max())
            found = segments.closely(problem.unknowns.of_runs(point), _RTOL).sensors[..., 0]
            means, deviations = np.hsplit(found[segments.inside], 2)
            if np.isnan((means + deviations)[read := ~np.isnan(track.observed)]).any():
                raise RuntimeError("A run blew up, left the domain of a term, or never settled.")
            logged = np.isin(np.arange(means.shape[1]), problem.proportional())
            observed, means = (
                np.where(logged, np.log(x.clip(0)), x) for x in (track.observed, means)
            )
            families = np.array(track.laws and track.laws.families)
            each = log_densities(families, observed, means, abs(deviations)) - logged * observed
        return float(np.sum(each[read]))

    def _given(self, known: Mapping[str, Stated]) -> tuple[Dynamics, list[Table], Conditions]:
        parts, tables = self._parts, [Table(run.times, run.columns) for run in self.runs]
        starts = [run.times[0] for run in self.runs]
        spare = {**parts.known, **known}
        return (
            self.model.field,
            tables,
            Conditions(None, (), parts.steady, None, starts, parts.inputs, spare),
        )

    def _problem(
        self,
        known: Mapping[str, Stated] | None,
        guess: Mapping[str, ByRun] | None,
        limits: Limits | None,
        priors: Priors | None,
    ) -> Problem:
        """The user's options replace the table's."""
        known, limits, priors = dict(known or {}), dict(limits or {}), dict(priors or {})
        if stray := [
            n for n in (*known, *limits, *priors, *(guess or ())) if n not in self.nominal
        ]:
            raise ValueError(f"There is no {few(stray)}; the parameters are {few(self.nominal)}.")
        free = {*self.limits, *limits, *priors} - set(known)
        fixed = {n: self.nominal[n] for n in self._open.names if n not in free}
        used = set(self._open.names)
        return Problem.of(
            *self._given({**fixed, **known}),
            guess={name: value for name, value in (guess or {}).items() if name in free & used},
            limits={n: ends for n, ends in {**self.limits, **limits}.items() if n in free & used},
            priors={
                n: prior for n, prior in {**self._priors, **priors}.items() if n in free & used
            },
            noise=self._parts.noise,
        )

    def __repr__(self) -> str:
        count = int(np.sum(~np.isnan(self._open.track.observed)))
        return (
            f"PetabProblem({len(self.model.states)} states, {len(self.limits)} unknowns, "
            f"{len(self.runs)} runs, {count} measurements)"
        )
