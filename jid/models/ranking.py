"""`Ranking`: how the search for a formula chose, for the report and the saved file."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jid.models.text import Json, json_numbers, wrapped

# An error above this is about that of the record's mean, which is 1.
USELESS = 0.95


class Contender(NamedTuple):
    """A formula for each output, and their free-run error on held-out samples, as in `score`."""

    formulas: tuple[str, ...]
    error: float


class Ranking(NamedTuple):
    """The chosen formulas, and then the runners-up.

    Attributes:
        tried: How many candidates got a free run.
        horizon: How long each run lasted; infinite if it went through the whole record.
        inputs: The variables that got no equation.
        diverges: Whether the chosen model runs away along its own record.
    """

    contenders: tuple[Contender, ...]
    tried: int
    horizon: float
    inputs: tuple[str, ...]
    diverges: bool

    @property
    def warnings(self) -> list[str]:
        found = []
        if not self.contenders[0].error < USELESS:
            found.append("No formula that was tried predicts the record better than its mean.")
        if self.diverges:
            found.append("This model diverges when it runs freely along its own record.")
        return found

    def text(self, refined: bool, part: Sequence[str] = ()) -> str:
        """`part` has the options that picked the part of a file that was searched."""
        runs = "free runs" if math.isinf(self.horizon) else f"runs of {self.horizon:.3g} in t"
        lead = (
            f"Of {self.tried} candidates, the first below is the simplest that predicts nearly "
            f"best and reliably. Each has the error of its {runs} on held-out samples; the mean's "
            "would be 1."
        )
        lines = [wrapped(lead, "")]
        for formulas, error in self.contenders:
            label = f"{error:#.2g}".rstrip(".") if math.isfinite(error) else "diverges"
            for formula in formulas:
                lines.append(wrapped(formula, f"  {label:9}"))
                label = ""
        options = [f'-e "{formula}"' for formula in self.contenders[0].formulas]
        options += [f"--input {name}" for name in self.inputs] + ["--refine"] * refined
        return "\n".join([*lines, f"To fit it again: {' '.join([*options, *part])}"])

    def to_dict(self) -> Json:
        contenders = [
            {"formulas": list(formulas), "error": json_numbers([error])[0]}
            for formulas, error in self.contenders
        ]
        horizon, inputs = json_numbers([self.horizon])[0], list(self.inputs)
        return self._asdict() | {"contenders": contenders, "horizon": horizon, "inputs": inputs}

    @classmethod
    def from_dict(cls, content: Json) -> "Ranking":
        def number(value: float | None) -> float:
            return math.inf if value is None else float(value)

        first, *others = (
            Contender(tuple(map(str, each["formulas"])), number(each["error"]))
            for each in content["contenders"]
        )
        tried, inputs = int(content["tried"]), tuple(map(str, content["inputs"]))
        horizon, diverges = number(content["horizon"]), bool(content["diverges"])
        return cls((first, *others), tried, horizon, inputs, diverges)
