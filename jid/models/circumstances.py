"""`Circumstances`: what set the runs of a fit apart, as needed to run one of them again."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from jid.formula.expression import Derivative, Name, evaluate
from jid.shooting.optimum import Optimum


class Circumstances(NamedTuple):
    """As in `Arrangement`, but in plain JSON values. A list has an entry for each run.

    Attributes:
        derived: By label, the values that follow from formulas or from a steady state.
        doses: As in `estimate`.
        given_starts: The `start_time` that each run was given, or None; empty if none was.
    """

    formulas: Mapping[str, str] = {}
    derived: Mapping[str, float] = {}
    groups: Mapping[str, list[str]] = {}
    columns: tuple[str, ...] = ()
    doses: Mapping[str, str] = {}
    amounts: Mapping[str, str] = {}
    held: tuple[str, ...] = ()
    steady: tuple[dict[str, float] | None, ...] = ()
    start_times: tuple[float, ...] = ()
    given_starts: tuple[float | None, ...] = ()

    @classmethod
    def of(cls, optimum: Optimum) -> Self:
        problem, found, track = optimum.problem, optimum.problem.arrangement, optimum.best.track
        given = [
            None if np.isnan(x) else x for x in problem.conditions.start_times(len(found.steady))
        ]
        setting = cls(
            formulas=found.formulas,
            groups=found.groups,
            columns=found.columns,
            doses=dict(problem.conditions.doses or {}),
            amounts=found.amounts,
            held=problem.conditions.held,
            steady=tuple(found.steady) if any(x is not None for x in found.steady) else (),
            start_times=tuple(track.times[track.firsts].tolist()),
            given_starts=tuple(given) if any(x is not None for x in given) else (),
        )
        if not setting.formulas and not setting.steady:
            return setting
        return setting._replace(derived=setting._derived(optimum))

    def label(self, name: str, run: int, labels: Mapping[str, object]) -> str | None:
        """Which of these `labels` holds the value of a plain name in one run."""
        groups = self.groups[name][run : run + 1] if name in self.groups else []
        options = [name, *(f"{name}[{mark}]" for mark in (*groups, run))]
        return next((label for label in options if label in labels), None)

    def start_times_for(self, firsts: Sequence[float]) -> list[float | None] | None:
        """The given ones, if they suit a record whose runs have these first times."""
        given = list(self.given_starts)
        given = given[:1] * len(firsts) if len(set(given)) == 1 else given
        pairs = zip(given, firsts, strict=False)
        suited = len(given) == len(firsts) and all(x is None or x <= first for x, first in pairs)
        return given if suited else None

    def _derived(self, optimum: Optimum) -> dict[str, float]:
        problem, best, model = optimum.problem, optimum.best, optimum.problem.arrangement.named
        given, field, track, found = problem.arrangement.given, problem.field, best.track, {}
        numbers = problem.arrangement.known | dict(zip(problem.names, best.point, strict=True))
        starts = dict(zip(model.entries, model.starts, strict=True))

        def value(name: str, run: int) -> float:
            row = track.firsts[run]
            if name in model.starts and self.steady and self.steady[run] is not None:
                return float(best.states[row + 1, model.starts.index(name)])
            if label := self.label(name, run, numbers):
                return float(numbers[label])
            if name not in given:
                names = field.axis, *field.forcings, *field.cues
                there = np.r_[track.times[row], track.forcings[row, :, 0], track.cues[row]]
                return float(there[names.index(name)])

            def leaf(node: Name | Derivative) -> np.ndarray:
                return np.asarray(value(starts.get(node) or getattr(node, "name", ""), run))

            return float(evaluate(given[name][run], leaf, field.functions, np))  # type: ignore[arg-type]

        for run in range(len(track.firsts)):
            settled = model.starts if self.steady and self.steady[run] is not None else ()
            for name in model.unknowns:
                if name in settled or self.label(name, run, self.formulas):
                    found[f"{name}[{run}]" if len(track.firsts) > 1 else name] = value(name, run)
        return found
