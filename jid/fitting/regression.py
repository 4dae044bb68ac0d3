"""`Regression`: a formula and its system on some runs, with the means to try others on them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jid.fitting.assemble import Run, assemble, columns
from jid.formula.formula import Formula
from jid.solver.system import LinearSystem


class Regression(NamedTuple):
    """`options` are those of `assemble`."""

    runs: Sequence[Run]
    formula: str
    options: Mapping[str, Any]
    system: LinearSystem
    parsed: Formula

    @classmethod
    def of(cls, runs: Sequence[Run], formula: str, options: Mapping[str, Any]) -> "Regression":
        system = assemble(runs, formula, **options).with_readings(())
        assert system.formula is not None
        return cls(runs, formula, options, system, system.formula)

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
