"""The files of a PEtab problem, of version 1 or 2, in one form.

The tables are read as text. The `petab` package gives the schemas, but is not imported: that takes
seconds, and its readers hand the formulas to SymPy, which evaluates them.
"""

import importlib.util
import math
import re
from pathlib import Path
from typing import NamedTuple

import jsonschema
import pandas as pd
import yaml

from jid.io.mathml import petab_text, spelled, unsupported
from jid.io.sbml import SbmlModel, read_sbml

_MAX_YAML_BYTES = 1_000_000
_BASES = {"lin": 0.0, "log": math.e, "log10": 10.0}
_FAMILIES = ("normal", "laplace", "lognormal", "loglaplace")
# Columns that would change the problem, and the values under which they would not.
_CENSORING = "censoringType censoringBounds measurementCategory measurementType"
_STEPS_OF_VERSION_1 = "preequilibrationConditionId simulationConditionId"
_OF_VERSION_1 = f"{_STEPS_OF_VERSION_1} observableTransformation objectivePriorType"
_OF_VERSION_1 += " objectivePriorParameters"
_OF_VERSION_2 = "priorDistribution targetId"
_HARMLESS = {"measurementType": ("quantitative", "relative"), "observableTransformation": ("lin",)}


class _Row(dict[str, str]):
    def __missing__(self, column: str) -> str:
        return ""

    def number(self, column: str, default: float | None = None) -> float:
        try:
            return default if default is not None and not self[column] else float(self[column])
        except ValueError:
            cell = self[column][:40]
            raise ValueError(f"The column {column} holds {cell!r}, not a number.") from None


class Parameter(NamedTuple):
    """A `prior` is a family with its numbers, and the base of the logarithm that it is of, or 0."""

    nominal: float
    limits: tuple[float, float]
    estimated: bool
    prior: tuple[str, list[float], float] | None


class Observable(NamedTuple):
    """The formulas are as the table has them. The deviation is `unit` times the `noise`."""

    formula: str
    noise: str
    family: str
    unit: float


class Period(NamedTuple):
    """From this time on, with these values by name. An empty one restores a parameter's own."""

    time: float
    changes: dict[str, str]


class Measurement(NamedTuple):
    observable: str
    time: float
    value: float
    overrides: dict[str, str]


class PetabRun(NamedTuple):
    label: str
    periods: list[Period]
    measurements: list[Measurement]


class PetabFiles(NamedTuple):
    """`aliases` gives the model's name for some identifiers of the tables."""

    model: SbmlModel
    parameters: dict[str, Parameter]
    observables: dict[str, Observable]
    runs: list[PetabRun]
    aliases: dict[str, str]


def read_petab_files(path: Path) -> PetabFiles:
    index, first = _index(path)

    def located(name: str) -> Path:
        if "://" in name:
            raise unsupported(f"files at a URL, such as {name[:80]}: download them first")
        return path.parent / name

    def rows(kind: str) -> list[_Row]:
        found = [row for name in index.get(f"{kind}_files") or () for row in _rows(located(name))]
        for column in f"{_CENSORING} {_OF_VERSION_2 if first else _OF_VERSION_1}".split():
            if any(row[column] not in ("", *_HARMLESS.get(column, ())) for row in found):
                raise unsupported(f"the column {column} in a problem of version {2 - first}")
        return found

    if len(index["models"]) != 1:
        raise unsupported("a problem with several models")
    pairs = ((row["petabEntityId"], row["modelEntityId"]) for row in rows("mapping"))
    aliases = {name: spelled(meant) for name, meant in pairs if meant and meant != name}
    listed = {spelled(row["parameterId"], aliases): row for row in rows("parameter")}
    parameters = {name: _parameter(row, first) for name, row in listed.items()}
    observables = {row["observableId"]: row for row in rows("observable")}
    conditions = _conditions(rows("condition"), first, aliases)
    runs: dict[tuple[str, ...], PetabRun] = {}
    experiments = rows("experiment")
    columns = _STEPS_OF_VERSION_1.split() if first else ["experimentId"]
    for row in rows("measurement"):
        if (key := tuple(row[column] for column in columns)) not in runs:
            steps = _steps(key, experiments, first)
            runs[key] = PetabRun(" then ".join(filter(None, key)), _periods(steps, conditions), [])
        runs[key].measurements.append(_measurement(row, observables, first, aliases))
    if not runs:
        raise ValueError("The problem has no measurements.")
    described = {name: _observable(row) for name, row in observables.items()}
    model = read_sbml(located(index["models"][0]))
    return PetabFiles(model, parameters, described, list(runs.values()), aliases)


def _index(path: Path) -> tuple[dict[str, list[str]], bool]:
    """The files of each kind, and whether this is the first version of the format."""
    if path.stat().st_size > _MAX_YAML_BYTES:
        raise ValueError("This is too large to be the YAML file of a PEtab problem.")
    package = importlib.util.find_spec("petab")
    if package is None or package.origin is None:
        raise ModuleNotFoundError(name="petab")
    try:
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(path.read_bytes())):
            raise unsupported("aliases in the YAML file")
        index = yaml.safe_load(path.read_bytes())
        stated = index.get("format_version") if isinstance(index, dict) else None
        if (version := str(stated).split(".")[0]) not in ("1", "2"):
            raise ValueError("This is no PEtab problem of version 1 or 2.")
        schema = Path(package.origin).with_name("schemas") / f"petab_schema.v{version}.0.0.yaml"
        jsonschema.Draft7Validator(yaml.safe_load(schema.read_bytes())).validate(index)
    except (yaml.YAMLError, RecursionError, jsonschema.ValidationError) as error:
        cause = str(error).splitlines()[0][:200]
        raise ValueError(f"This is no valid PEtab problem: {cause}") from None
    for extension in index.get("extensions") or ():
        raise unsupported(f"the PEtab extension {str(extension)[:40]!r}")
    if version == "2":
        models = list(index["model_files"].values())
        if others := [model["language"] for model in models if model["language"] != "sbml"]:
            raise unsupported(f"models in the language {others[0]!r}")
        return index | {"models": [model["location"] for model in models]}, False
    if len(index["problems"]) != 1:
        raise unsupported("a problem with several models")
    (files,), tables = index["problems"], index["parameter_file"]
    tables = [tables] if isinstance(tables, str) else tables
    return files | {"models": files["sbml_files"], "parameter_files": tables}, True


def _rows(path: Path) -> list[_Row]:
    table = pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False, index_col=False)
    table = table.fillna("").rename(columns=str.strip).map(str.strip)
    table = table[(table != "").any(axis=1)].replace("(?i)^nan$", "", regex=True)
    return list(map(_Row, table.to_dict("records")))


def _parameter(row: _Row, first: bool) -> Parameter:
    limits = row.number("lowerBound", -math.inf), row.number("upperBound", math.inf)
    if (estimated := row["estimate"].lower().removesuffix(".0")) not in ("0", "1", "true", "false"):
        raise ValueError(f"It is not plain whether {row['parameterId']} is to be estimated.")
    family = row["objectivePriorType" if first else "priorDistribution"]
    given = row["objectivePriorParameters" if first else "priorParameters"]
    prior, family = None, family or "parameterScaleUniform" * bool(first and given)
    # With no numbers, a uniform prior only repeats the limits.
    if family and (given or not family.lower().endswith("uniform")):
        base = _BASES.get(row["parameterScale"], 0.0) * family.startswith("parameterScale")
        prior = family.removeprefix("parameterScale"), list(map(float, given.split(";"))), base
    nominal = row.number("nominalValue", math.nan)
    return Parameter(nominal, limits, estimated in ("1", "true"), prior)


def _observable(row: _Row) -> Observable:
    scale, family = row["observableTransformation"] or "lin", row["noiseDistribution"] or "normal"
    family = "log" * (scale != "lin") + family.replace("-", "")
    if family not in _FAMILIES or scale not in _BASES:
        raise unsupported(f"the noise {row['noiseDistribution']!r} on the scale {scale!r}")
    unit = math.log(10) if scale == "log10" else 1.0
    return Observable(row["observableFormula"], row["noiseFormula"], family, unit)


def _conditions(
    rows: list[_Row], first: bool, aliases: dict[str, str]
) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {}
    for row in rows:
        cells = dict(row) if first else {row["targetId"]: row["targetValue"]}
        for target, value in cells.items():
            changes = found.setdefault(row["conditionId"], {})
            if target not in ("conditionId", "conditionName"):
                changes[spelled(target, aliases)] = value and petab_text(value, aliases)
    return found


def _steps(key: tuple[str, ...], experiments: list[_Row], first: bool) -> list[tuple[float, str]]:
    """The times of a run's conditions, and their identifiers."""
    if first:
        return [(-math.inf, key[0]), (0.0, key[1])][not key[0] :]
    rows = [row for row in experiments if row["experimentId"] == key[0]]
    if key[0] and not rows:
        raise ValueError(f"The experiment {key[0]!r} is not defined.")
    return sorted((row.number("time"), row["conditionId"]) for row in rows)


def _periods(steps: list[tuple[float, str]], conditions: dict[str, dict[str, str]]) -> list[Period]:
    by_time: dict[float, dict[str, str]] = {}
    for time, condition in steps:
        if condition and condition not in conditions:
            raise ValueError(f"The condition {condition!r} is not defined.")
        by_time.setdefault(time, {}).update(conditions.get(condition, {}))
    if not any(map(math.isfinite, by_time)):
        by_time[0.0] = {}
    return [Period(*pair) for pair in by_time.items()]


def _measurement(
    row: _Row, observables: dict[str, _Row], first: bool, aliases: dict[str, str]
) -> Measurement:
    if (name := row["observableId"]) not in observables:
        raise ValueError(f"The observable {name!r} is not defined.")
    overrides: dict[str, str] = {}
    for kind in ("observable", "noise"):
        cells = row[f"{kind}Parameters"], observables[name][f"{kind}Placeholders"]
        values, places = ([x.strip() for x in cell.split(";") if x.strip()] for cell in cells)
        if first:
            pattern = rf"\b{kind}Parameter(\d{{1,3}})_{re.escape(name)}\b"
            numbers = map(int, re.findall(pattern, observables[name][f"{kind}Formula"]))
            places = [f"{kind}Parameter{k + 1}_{name}" for k in range(max(numbers, default=0))]
        if len(values) != len(places):
            raise ValueError(
                f"A measurement of {name} has {len(values)} {kind}Parameters for {len(places)}."
            )
        overrides |= {n: petab_text(x, aliases) for n, x in zip(places, values, strict=True)}
    return Measurement(name, row.number("time"), row.number("measurement"), overrides)
