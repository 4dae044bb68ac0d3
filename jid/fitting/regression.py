"""`Regression`: a formula and its system on some runs, with the means to try others on them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypedDict

import numpy as np

from jid.fitting.assemble import Run, assemble, columns, sampled
from jid.formula.expression import Functions
from jid.formula.formula import Formula
from jid.runtime.arrays import changed
from jid.runtime.backend import on_host
from jid.samples.scales import moving_names
from jid.samples.switching import is_staircase
from jid.solver.noise import NoiseOption
from jid.solver.system import LinearSystem


class Options(TypedDict):
    """Those of `assemble`."""

    noise: NoiseOption
    inputs: Sequence[str]
    functions: Functions | None
    tolerance: float | None
    test_functions: int | Sequence[int] | str | None
    quadrature: str | None
    test: str | None


class Regression(NamedTuple):
    """The system holds NumPy's arrays."""

    runs: Sequence[Run]
    formula: str
    options: Options
    system: LinearSystem
    parsed: Formula

    @classmethod
    def of(cls, runs: Sequence[Run], formula: str, options: Options) -> "Regression":
        system = on_host(assemble(runs, formula, **options).with_readings(()))
        assert system.formula is not None
        return cls(runs, formula, options, system, system.formula)

    def narrowed(self, terms: Sequence[int], target: int) -> "Regression":
        """That of one target on some of the terms."""
        parsed = self.parsed.part(terms, [target])
        formula = f"{parsed.targets[0]} ~ {' + '.join(parsed.terms)}"
        if not self._tests_suit(parsed):
            return self.of(self.runs, formula, self.options)
        chosen = replace(self.parsed, blocks=((tuple(terms), (target,)),))
        (system,) = changed(self.system, formula=chosen).parts()
        return self._replace(formula=formula, system=system, parsed=parsed)

    def _tests_suit(self, narrower: Formula) -> bool:
        """Not if a term that is gone cost rows or accuracy: by its derivative, its shift, its
        missing or repeated values, or the timing of its forcing."""
        parsed, series = self.parsed, sampled(self.runs)
        if not series or len(parsed.axes) > 1 or parsed.shifts or parsed.orders != narrower.orders:
            return False
        gone = parsed.names - narrower.names - set(parsed.axes)
        arrays = (np.atleast_1d(run.variables[name]) for run in series for name in gone)
        missing = any(np.isnan(values).any() or is_staircase(values) for values in arrays)
        return not missing and gone <= moving_names(parsed)

    def extended(self, terms: Sequence[str]) -> list[np.ndarray]:
        """G and b with more terms."""
        found = self._columns(self.runs, " + ".join([self.formula, *terms]))
        return np.split(found, [len(self.system.terms) + len(terms)], axis=1)

    def scrambled(self) -> np.ndarray:
        """G on data that obey no equation."""
        return self._columns([self.runs[0].scrambled()], self.formula)[:, : len(self.system.terms)]

    def _columns(self, runs: Sequence[Run], formula: str) -> np.ndarray:
        options = self.options
        return columns(runs, formula, functions=options["functions"], test=options["test"])
