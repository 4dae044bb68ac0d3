"""Saved fits and estimates: JSON that is written atomically, and checked when it is read."""

import contextlib
import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jid.formula.expression import Functions
from jid.formula.formula import check_names
from jid.formula.parsing import Vocabulary, parse_term
from jid.io.atomic import write_atomically
from jid.models.circumstances import Circumstances
from jid.models.equation import Equation, with_factor
from jid.models.findings import Sensor
from jid.models.mechanism import Mechanism
from jid.models.ranking import Ranking
from jid.models.summary import EstimateSummary
from jid.models.text import Json, json_numbers
from jid.models.vocabulary import guessed, names_of
from jid.samples.outliers import Outlier
from jid.shooting.conditions import number
from jid.solver.certificate import Status
from jid.solver.nonlinear import Ties

FORMULAS, MECHANISM = 1, "mechanism 1"
MAX_BYTES, MAX_RUNS = 100_000_000, 100_000

FilePath = str | os.PathLike[str]


def write(path: FilePath, content: Json) -> None:
    text = json.dumps(content, indent=1, allow_nan=False) + "\n"
    write_atomically(path, lambda file: file.write(text.encode()))


def read(path: FilePath) -> Json:
    if Path(path).stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is no saved model: it has over {MAX_BYTES:,} bytes.")
    try:
        content = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is no saved model: it is not valid JSON ({error}).") from None
    return content if isinstance(content, dict) else {}


def formulas_to_json(
    equations: Sequence[Equation],
    sensors: Mapping[str, Sensor],
    timing: int | None,
    outliers: Sequence[Outlier],
) -> Json:
    content: Json = {"format": FORMULAS}
    # The vocabulary is written only where the text of the terms does not tell it.
    used = names_of(equations)
    guess = guessed([text for each in equations for text in (each.target, *each.terms)], ())
    if any(set(names) != set(vars(guess)[key]) for key, names in used.items()):
        content |= used
    content["equations"] = [equation.to_dict() for equation in equations]
    for stored, equation in zip(content["equations"], equations, strict=True):
        if np.isfinite(equation.factor).all() and np.isfinite(equation.scales).all():
            stored |= {
                "covariance_factor": equation.factor.tolist(),
                "scales": equation.scales.tolist(),
            }
    if sensors or timing is not None:
        content |= _sampling_to_json(sensors, timing)
    return content | _outliers_to_json(outliers)


def formulas_from_json(
    content: Json, functions: Collection[str]
) -> tuple[list[Equation], dict[str, Sensor], int | None, tuple[Outlier, ...]]:
    with _checked(content, FORMULAS, "model"):
        if not (stored := content["equations"]):
            raise ValueError("it has no equations")
        texts = [text for each in stored for text in (each["target"], *_list(each, "terms"))]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("a target or a term is not text")
        if "axes" in content:
            axes, variables, called = (
                _list(content, k) for k in ("axes", "variables", "functions")
            )
            for names in (axes, variables, called):
                check_names(list(names))
            words = Vocabulary(axes, variables, called, shifts=len(axes) == 1)
        else:
            words = guessed(texts, functions)
        equations = [_equation(each, words) for each in stored]
        # An older file has no correlations, and has standard errors only if it was refined.
        errors = np.concatenate([each.standard_errors for each in equations])
        if not any("covariance_factor" in each for each in stored) and not np.isnan(errors).all():
            equations = with_factor(equations, np.diag(errors))
        sensors, timing = _sampling({"sensors": {}, "timing": None} | content)
        return equations, sensors, timing, _outliers(content)


def ranking_from_json(content: Json) -> Ranking | None:
    with _checked(content, FORMULAS, "model"):
        return Ranking.from_dict(content["search"]) if "search" in content else None


def estimate_to_json(model: Mechanism, summary: EstimateSummary) -> Json:
    def named(values: np.ndarray) -> Json:
        return dict(zip(summary.unknowns, json_numbers(values), strict=True))

    return {
        "format": MECHANISM,
        "equations": list(model.equations),
        "observe": model.observe,
        "inputs": list(model.inputs),
        "functions": list(model.field.functions),
        "status": str(summary.status),
        "rank": summary.rank,
        "runs": summary.runs,
        "unknowns": list(summary.unknowns),
        "values": named(summary.point),
        "standard_errors": named(summary.standard_errors),
        "error_bounds": named(summary.bounds),
        "known": dict(summary.known),
        "low": named(summary.low),
        "high": named(summary.high),
        "scales": named(summary.ties.scales),
        "covariance_factor": summary.factor.T.tolist(),
        "ties": summary.ties.changes.tolist(),
        "combinations": list(summary.combinations),
        "other_solutions": list(map(named, summary.rivals)),
        **_sampling_to_json(summary.sensors, summary.timing),
        "disturbed": summary.disturbed,
        "coarse": summary.coarse,
        "notes": list(summary.notes),
        **_outliers_to_json(summary.outliers),
        "log_likelihood": json_numbers([summary.log_likelihood])[0],
        "aic": json_numbers([summary.aic])[0],
        "fitted": summary.fitted,
        "freedom": json_numbers([summary.freedom])[0],
        "starts": list(summary.starts),
        "own": summary.own,
        "laws": dict(summary.laws),
        "setting": json.loads(json.dumps(summary.setting._asdict())),
    }


def estimate_from_json(content: Json, functions: Functions) -> tuple[Mechanism, EstimateSummary]:
    with _checked(content, MECHANISM, "estimate"):
        missing = [name for name in content["functions"] if name not in functions]
        if not missing:
            model = Mechanism(
                content["equations"], content["observe"], content["inputs"], functions
            )
            return model, _summary(content, model)
    raise ValueError(f"A file holds no code, so give the function {missing[0]!r} in functions=.")


@contextlib.contextmanager
def _checked(content: Json, expected: int | str, kind: str) -> Iterator[None]:
    version = content.get("format") if isinstance(content, dict) else None
    if version is None:
        raise ValueError(f'This is no saved {kind}: it has no "format".')
    if version not in (FORMULAS, MECHANISM):
        raise ValueError(
            f"This {kind} has format {version!r}, but this jid reads only {FORMULAS} and "
            f"{MECHANISM!r}."
        )
    if version != expected:
        raise ValueError(f"This is no saved {kind}, but another kind of fit: use jid.load.")
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"This saved {kind} is damaged: {reason.rstrip('.')}.") from None


def _list(content: Json, key: str) -> tuple[str, ...]:
    if not isinstance(content[key], list):
        raise ValueError(f"{key} is not a list")
    return tuple(content[key])


def _numbers(
    stored: Iterable[object], what: str, count: int, missing: float | None = None
) -> np.ndarray:
    """`missing` takes the place of null. Without it, each must be a finite number."""
    values = [missing if value is None else value for value in stored]
    whole = 0 < count == len(values) and all(type(value) in (int, float) for value in values)
    if whole and (missing is not None or np.isfinite(np.array(values, float)).all()):
        return np.array(values, float)
    raise ValueError(f"{what} needs one number for each term or unknown")


def _sampling_to_json(sensors: Mapping[str, Sensor], timing: int | None) -> Json:
    return {
        "sensors": {name: sensor._asdict() for name, sensor in sensors.items()},
        "timing": timing,
    }


def _sampling(content: Json) -> tuple[dict[str, Sensor], int | None]:
    sensors = {}
    for name, stored in content["sensors"].items():
        noise, residual, memory = (
            number(({"memory": 0.0} | stored)[key], key) for key in ("noise", "residual", "memory")
        )
        proportional = bool(stored["proportional"])
        if (explained := stored.get("explained")) is not None:
            explained = number(explained, "explained")
        count = int(stored["samples"])
        sensors[name] = Sensor(count, noise, residual, proportional, memory, explained)
    return sensors, {None: None, -1: -1, 0: 0, 1: 1}[content["timing"]]


def _outliers_to_json(outliers: Sequence[Outlier]) -> Json:
    return {"outliers": [each._asdict() for each in outliers]} if outliers else {}


def _outliers(content: Json) -> tuple[Outlier, ...]:
    return tuple(
        Outlier(
            str(each["variable"]),
            int(each["run"]),
            number(each["time"], "time"),
            number(each["value"], "value"),
        )
        for each in content.get("outliers", ())
    )


def _equation(stored: Json, words: Vocabulary) -> Equation:
    target, terms = stored["target"], tuple(stored["terms"])

    def numbers(name: str, values: Iterable[object], missing: float = math.nan) -> np.ndarray:
        return _numbers(values, f"{name} in {target[:40]!r}", len(terms), missing)

    status, residual = Status[stored["status"].upper()], stored["residual"]
    coefficients = numbers("coefficients", stored["coefficients"])
    bounds = numbers("error_bounds", stored["error_bounds"], math.inf)
    if status != Status.INVALID and not (np.isfinite(coefficients).all() and (bounds >= 0).all()):
        raise ValueError(f"{target[:40]!r} has a coefficient or a bound that is no number")
    errors = stored.get("standard_errors")
    factor = numbers("standard_errors", errors or [None] * len(terms))[:, None]
    scales = np.abs(coefficients)
    if "covariance_factor" in stored:
        columns = zip(*stored["covariance_factor"], strict=True)
        factor = np.column_stack([numbers("covariance_factor", column) for column in columns])
        scales = numbers("scales", stored["scales"])
    relations = [numbers("relations", row) for row in stored["relations"]]
    return Equation(
        target=target,
        terms=terms,
        expressions=tuple(parse_term(text, words) for text in (target, *terms)),
        vocabulary=words,
        coefficients=coefficients,
        error_bounds=bounds,
        rank=int(stored["rank"]),
        status=status,
        relations=np.reshape(relations, (-1, len(terms))),
        residual=math.nan if residual is None else float(residual),
        factor=factor,
        scales=scales,
        pruned=bool(stored.get("pruned")),
        refined=bool(stored.get("refined", errors is not None)),
    )


def _summary(content: Json, model: Mechanism) -> EstimateSummary:
    names, runs, known = tuple(content["unknowns"]), int(content["runs"]), content["known"]
    setting = _setting(content.get("setting", {}), runs)
    labels = dict.fromkeys([*names, *known, *setting.derived])
    if not all(setting.label(name, run, labels) for run in range(runs) for name in model.unknowns):
        raise ValueError("its unknowns are not those of its equations")
    sensors, timing = _sampling(content)

    def entry(key: str, missing: float | None = None) -> np.ndarray:
        return _numbers([content[key][name] for name in names], key, len(names), missing)

    def rows(key: str, stored: Iterable[Iterable[object]]) -> np.ndarray:
        return np.reshape([_numbers(row, key, len(names)) for row in stored], (-1, len(names)))

    reached, tried = content.get("starts", (0, 0))
    rivals = [[rival[name] for name in names] for rival in content["other_solutions"]]
    return EstimateSummary(
        unknowns=names,
        known={name: number(value, name) for name, value in known.items()},
        runs=runs,
        status=Status[content["status"].upper()],
        rank=int(content["rank"]),
        point=entry("values"),
        bounds=entry("error_bounds", math.inf),
        factor=rows("covariance_factor", content["covariance_factor"]).T,
        ties=Ties(rows("ties", content["ties"]), entry("scales")),
        low=entry("low", -math.inf),
        high=entry("high", math.inf),
        rivals=rows("other_solutions", rivals),
        combinations=tuple(map(str, content["combinations"])),
        sensors={name: sensors[name] for name in model.observe},
        disturbed=bool(content["disturbed"]),
        coarse=bool(content["coarse"]),
        timing=timing,
        notes=tuple(map(str, content["notes"])),
        outliers=_outliers(content),
        log_likelihood=_number_or(content, "log_likelihood", math.nan),
        fitted=int(content.get("fitted", 0)),
        freedom=_number_or(content, "freedom", math.inf),
        starts=(int(reached), int(tried)),
        own=min(max(int(content.get("own", 0)), 0), len(names)),
        laws=_texts(content.get("laws", {})),
        setting=setting,
    )


def _number_or(content: Json, key: str, missing: float) -> float:
    return missing if content.get(key) is None else number(content[key], key)


def _texts(stored: Json) -> dict[str, str]:
    return {name: str(text) for name, text in stored.items()}


def _setting(stored: Json, runs: int) -> Circumstances:
    def numbers(by_name: Json) -> dict[str, float]:
        return {name: number(value, name) for name, value in by_name.items()}

    given = Circumstances(**stored)
    optional = given.steady, given.start_times, given.given_starts
    lists = [*given.groups.values(), *filter(None, optional)]
    if not 0 < runs <= MAX_RUNS or any(len(each) != runs for each in lists):
        raise ValueError("its runs do not match their conditions")
    return Circumstances(
        formulas=_texts(dict(given.formulas)),
        derived=numbers(dict(given.derived)),
        groups={name: list(map(str, marks)) for name, marks in given.groups.items()},
        columns=tuple(map(str, given.columns)),
        doses=_texts(dict(given.doses)),
        amounts=_texts(dict(given.amounts)),
        held=tuple(map(str, given.held)),
        steady=tuple(None if inputs is None else numbers(inputs) for inputs in given.steady),
        start_times=tuple(number(time, "a start time") for time in given.start_times),
        given_starts=tuple(
            None if x is None else number(x, "a start time") for x in given.given_starts
        ),
    )
