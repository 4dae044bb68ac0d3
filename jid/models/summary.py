"""`Summary`: the numbers of an estimate, and their form in a saved file."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jid.formula.expression import Functions
from jid.models.mechanism import Mechanism
from jid.runtime.arrays import norm
from jid.shooting.problem import number
from jid.shooting.ties import Ties
from jid.solver.certificate import Status

FORMAT = "mechanism 1"


class Sensor(NamedTuple):
    """Its count of samples, the noise that was assumed, and the RMS of its residuals.

    If the noise is `proportional`, both are shares of the value.
    """

    samples: int
    noise: float
    residual: float
    proportional: bool


class Summary(NamedTuple):
    """Each array has an entry for each of the `unknowns`, or has rows that do.

    Attributes:
        factor: F such that F Fᵀ is the covariance, but for the `ties`.
        ties, scales: As in `Ties`.
        rivals: Other solutions that fit as well.
        disturbed: Whether the fit follows the record in short pieces, since no one run does.
        coarse: Whether it oscillates with few, even samples to a cycle.
        timing: What the inputs do between samples, if the data chose that.
        notes: What else was assumed, in sentences.
    """

    unknowns: tuple[str, ...]
    known: dict[str, float]
    runs: int
    status: Status
    rank: int
    point: np.ndarray
    bounds: np.ndarray
    factor: np.ndarray
    ties: np.ndarray
    scales: np.ndarray
    low: np.ndarray
    high: np.ndarray
    rivals: np.ndarray
    combinations: tuple[str, ...]
    sensors: dict[str, Sensor]
    disturbed: bool
    coarse: bool
    timing: int | None
    notes: tuple[str, ...]

    def named(self, values: np.ndarray) -> dict[str, float]:
        return dict(zip(self.unknowns, values.tolist(), strict=True))

    def errors(self, gradients: np.ndarray) -> np.ndarray:
        """The standard error of a quantity with each of these gradients."""
        tied = Ties(self.ties, self.scales).move(gradients)
        return np.where(tied, np.inf, norm(gradients @ self.factor, axis=1))


def to_dict(model: Mechanism, summary: Summary) -> dict[str, Any]:
    def named(values: np.ndarray) -> dict[str, float | None]:
        return {n: v if math.isfinite(v) else None for n, v in summary.named(values).items()}

    return {
        "format": FORMAT,
        "equations": list(model.equations),
        "observe": model.observe,
        "inputs": list(model.inputs),
        "functions": list(model.field.functions),
        "status": str(summary.status),
        "rank": summary.rank,
        "runs": summary.runs,
        "unknowns": list(summary.unknowns),
        "values": named(summary.point),
        "standard_errors": named(summary.errors(np.eye(len(summary.point)))),
        "error_bounds": named(summary.bounds),
        "known": dict(summary.known),
        "low": named(summary.low),
        "high": named(summary.high),
        "scales": named(summary.scales),
        "covariance_factor": summary.factor.T.tolist(),
        "ties": summary.ties.tolist(),
        "combinations": list(summary.combinations),
        "other_solutions": list(map(named, summary.rivals)),
        "sensors": {name: own._asdict() for name, own in summary.sensors.items()},
        "disturbed": summary.disturbed,
        "coarse": summary.coarse,
        "timing": summary.timing,
        "notes": list(summary.notes),
    }


def from_dict(content: Any, functions: Functions) -> tuple[Mechanism, Summary]:
    version = content.get("format") if isinstance(content, dict) else None
    if version != FORMAT:
        raise ValueError(
            f"This is no saved estimate: its format is {version!r}, and not {FORMAT!r}. "
            "jid.Model.load reads the result of identify."
        )
    try:
        missing = [name for name in content["functions"] if name not in functions]
        if not missing:
            model = Mechanism(
                content["equations"], content["observe"], content["inputs"], functions
            )
            return model, _summary(content, model)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(f"This saved estimate is damaged: {str(reason).rstrip('.')}.") from None
    raise ValueError(f"A file holds no code, so give the function {missing[0]!r} in functions=.")


def _summary(content: dict[str, Any], model: Mechanism) -> Summary:
    names, runs = tuple(content["unknowns"]), int(content["runs"])
    known = {name: number(value, name) for name, value in content["known"].items()}
    stems = [name.partition("[")[0] for name in (*names, *known)]
    if set(stems) != set(model.unknowns) or any(stems.count(n) not in (1, runs) for n in stems):
        raise ValueError("its unknowns are not those of its equations")

    def ordered(given: Mapping[str, Any], missing: float | None = None) -> np.ndarray:
        stands_in = [missing is not None and given[name] is None for name in names]
        pairs = zip(names, stands_in, strict=True)
        return np.array([missing if own else number(given[n], n) for n, own in pairs])

    def rows(given: list[Any]) -> np.ndarray:
        found = [ordered(dict(zip(names, own, strict=True))) for own in given]
        return np.reshape(found, (-1, len(names)))

    stored = ((name, content["sensors"][name]) for name in model.observe)
    return Summary(
        unknowns=names,
        known=known,
        runs=runs,
        status=Status[content["status"].upper()],
        rank=int(content["rank"]),
        point=ordered(content["values"]),
        bounds=ordered(content["error_bounds"], math.inf),
        factor=rows(content["covariance_factor"]).T,
        ties=rows(content["ties"]),
        scales=ordered(content["scales"]),
        low=ordered(content["low"], -math.inf),
        high=ordered(content["high"], math.inf),
        rivals=np.reshape(list(map(ordered, content["other_solutions"])), (-1, len(names))),
        combinations=tuple(map(str, content["combinations"])),
        sensors={
            name: Sensor(
                int(own["samples"]),
                number(own["noise"], "noise"),
                number(own["residual"], "residual"),
                bool(own["proportional"]),
            )
            for name, own in stored
        },
        disturbed=bool(content["disturbed"]),
        coarse=bool(content["coarse"]),
        timing={None: None, -1: -1, 0: 0, 1: 1}[content["timing"]],
        notes=tuple(map(str, content["notes"])),
    )
