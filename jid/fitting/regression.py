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
from jid.samples.assembly import record_of, requested
from jid.samples.known import known_system
from jid.samples.plan import Plan, Timing
from jid.samples.record import Record
from jid.samples.scales import moving_names
from jid.samples.switching import is_staircase
from jid.solver.lags import with_shared_lags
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
    """The system holds NumPy's arrays. The `plan` says what is known of the channels' timing."""

    runs: Sequence[Run]
    formula: str
    options: Options
    system: LinearSystem
    parsed: Formula
    plan: Plan

    @classmethod
    def of(
        cls, runs: Sequence[Run], formula: str, options: Options, beside: Plan | None = None
    ) -> "Regression":
        """It starts from the `states` and `timings` of the other formulas `beside` it."""
        record, beside = _record(runs, formula, options), beside or Plan()
        if record is None or record.traced:
            system, plan = on_host(assemble(runs, formula, **options).with_readings(())), beside
        else:
            timings = tuple(each for each in beside.timings if each.name in record.formula.spelled)
            plan = changed(record.plan, states=beside.states, timings=timings)
            system, plans = known_system(changed(record, plan=plan))
            plan = max(plans, key=lambda each: len(each.timings))
        assert system.formula is not None
        return cls(runs, formula, options, system, system.formula, plan)

    @classmethod
    def together(
        cls, runs: Sequence[Run], formulas: Sequence[str], options: Options
    ) -> list["Regression"]:
        """A lag that one formula shows, or rules out, holds for the others too."""
        records = (_record(runs, text, options) for text in formulas if len(formulas) > 1)
        states = {name for each in records if each for name in moving_names(each.formula)}
        timings: dict[str, Timing] = {}

        def of(formula: str) -> "Regression":
            beside = Plan(states=tuple(sorted(states)), timings=tuple(timings.values()))
            found = cls.of(runs, formula, options, beside)
            timings.update((each.name, each) for each in found.plan.timings)
            return found

        found = list(map(of, formulas))
        for place, each in enumerate(found):
            missed = timings.keys() - {timing.name for timing in each.plan.timings}
            if len(each.parsed.spelled) > 1 and missed.intersection(each.parsed.spelled):
                found[place] = of(each.formula)
        fitted = [name for name, timing in timings.items() if not timing.held]
        if len(found) == 1 and not fitted:
            return found
        systems = with_shared_lags([each.system for each in found], fitted)
        return [each._replace(system=system) for each, system in zip(found, systems, strict=True)]

    def narrowed(self, terms: Sequence[int], target: int) -> "Regression":
        """That of one target on some of the terms."""
        parsed = self.parsed.part(terms, [target])
        formula = f"{parsed.targets[0]} ~ {' + '.join(parsed.terms)}"
        if not self._tests_suit(parsed):
            return self.of(self.runs, formula, self.options, self.plan)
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


def _record(runs: Sequence[Run], formula: str, options: Options) -> Record | None:
    """None unless the runs and options are those of samples."""
    grids = sampled(runs)
    if not grids or options["test"] is not None:
        return None
    plan = requested(options["test_functions"], options["quadrature"], len(grids[0].shape))
    given = options["functions"], options["noise"], options["inputs"], options["tolerance"]
    return record_of(grids, formula, plan, *given)
