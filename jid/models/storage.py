"""Saved fits: the JSON of `Fit.to_dict`, written atomically and checked when it is read."""

import json
import math
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jid.formula.expression import BINARY, BUILT_IN, Call, Number, nodes, shift_of
from jid.formula.formula import check_names
from jid.formula.parsing import MAX_ORDER, NAME, Vocabulary, names_in, parse_term, vocabulary_of
from jid.io.atomic import write_atomically
from jid.models.equation import Equation, with_factor
from jid.solver.certificate import Status

FORMAT = 1
MAX_BYTES = 100_000_000
_USUAL_AXIS = r"[^\W\d]\d?|time|tau|eta|theta|phi|xi"


def write_json(path: str | os.PathLike[str], content: Any) -> None:
    text = json.dumps(content, indent=1, allow_nan=False) + "\n"
    write_atomically(path, lambda file: file.write(text.encode()))


def read_json(path: str | os.PathLike[str]) -> Any:
    if Path(path).stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is no saved model: it has over {MAX_BYTES:,} bytes.")
    try:
        return json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is no saved model: it is not valid JSON ({error}).") from None


def names_of(equations: Sequence[Equation]) -> dict[str, list[str]]:
    """The axes, variables and functions that some equations use, without their shifts."""
    words = vocabulary_of(equations)
    shifts = list(map(shift_of, words.variables))
    found = {
        "axes": [*words.axes, *(shift.axis for shift in shifts if shift.by)],
        "variables": [shift.variable for shift in shifts],
        "functions": list(words.functions),
    }
    return {key: list(dict.fromkeys(names)) for key, names in found.items()}


def to_dict(equations: Sequence[Equation]) -> dict[str, Any]:
    """The vocabulary is written only where the text of the terms does not tell it."""
    used = names_of(equations)
    guess = _guessed([text for each in equations for text in (each.target, *each.terms)], ())
    plain = all(set(names) == set(vars(guess)[key]) for key, names in used.items())
    stated = {} if plain else used
    return {"format": FORMAT, **stated, "equations": list(map(_stored, equations))}


def _stored(equation: Equation) -> dict[str, Any]:
    arrays = {"covariance_factor": equation.factor, "scales": equation.scales}
    known = all(np.isfinite(array).all() for array in arrays.values())
    return equation.to_dict() | {name: array.tolist() for name, array in arrays.items() if known}


def from_dict(content: Any, functions: Collection[str]) -> list[Equation]:
    version = content.get("format") if isinstance(content, dict) else None
    if version is None:
        raise ValueError('This is no saved model: it has no "format".')
    if version != FORMAT:
        raise ValueError(f"This model has format {version!r}, but this jid reads only {FORMAT}.")
    try:
        if not (fields := [_fields(each) for each in content["equations"]]):
            raise ValueError("it has no equations")
        sides = [(own["target"], *own["terms"]) for own in fields]
        if "axes" in content:
            axes, variables, own = (_names(content, k) for k in ("axes", "variables", "functions"))
            words = Vocabulary(axes, variables, own, shifts=len(axes) == 1)
        else:
            words = _guessed([text for side in sides for text in side], functions)
        parsed = [tuple(parse_term(text, words) for text in side) for side in sides]
        pairs = zip(fields, parsed, strict=True)
        found = [Equation(**own, expressions=side, vocabulary=words) for own, side in pairs]
        if any("covariance_factor" in each for each in content["equations"]):
            return found
        # An older file has no correlations, and has standard errors only if it was refined.
        errors = np.concatenate([each.standard_errors for each in found])
        return found if np.isnan(errors).all() else with_factor(found, np.diag(errors))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(f"This saved model is damaged: {reason}.") from None


def _names(content: dict[str, Any], key: str) -> tuple[str, ...]:
    if not isinstance(content[key], list):
        raise ValueError(f"{key} is not a list of names")
    check_names(content[key])
    return tuple(content[key])


def _guessed(texts: Sequence[str], functions: Collection[str]) -> Vocabulary:
    """A call such as dt(x) or dtime(x, 2) is a derivative, unless it is among the `functions`."""
    whole = " + ".join(texts)
    called = list(dict.fromkeys(re.findall(rf"({NAME})\s*\(", whole)))
    # With every call read as a function, one with the wrong arguments shows as the user's own.
    lenient, own = Vocabulary((), names_in(whole), called), set(functions)
    for text in dict.fromkeys(texts):
        for node in nodes(parse_term(re.sub(r"\border\s*=", "", text), lenient)):
            match node:
                case Call(name, arguments) if name in BUILT_IN:
                    own |= {name} if len(arguments) != 1 + (name in BINARY) else set()
                case Call(_, (_, Number(order))) if order in range(1, MAX_ORDER + 1):
                    pass
                case Call(name, arguments) if len(arguments) != 1:
                    own.add(name)
    possible = [name[1:] for name in called if name not in own and re.fullmatch(f"d{NAME}", name)]
    axes = [axis for axis in possible if re.fullmatch(_USUAL_AXIS, axis)] or possible[:1]
    known = {*BUILT_IN, *(f"d{axis}" for axis in axes)} - own
    variables = tuple(name for name in lenient.variables if name not in (*axes, "pi"))
    return Vocabulary(tuple(axes), variables, tuple(name for name in called if name not in known))


def _fields(stored: dict[str, Any]) -> dict[str, Any]:
    target, terms = stored["target"], stored["terms"]
    if not isinstance(terms, list) or not all(isinstance(text, str) for text in [target, *terms]):
        raise ValueError("a target or a term is not text")

    def numbers(name: str, values: list[Any], missing: float) -> np.ndarray:
        plain = all(value is None or type(value) in (int, float) for value in values)
        if not plain or len(values) != len(terms) or not terms:
            raise ValueError(f"{target[:40]!r} needs {name} with one number for each term")
        return np.array([missing if value is None else value for value in values], float)

    status, residual = Status[stored["status"].upper()], stored["residual"]
    coefficients = numbers("coefficients", stored["coefficients"], math.nan)
    bounds = numbers("error_bounds", stored["error_bounds"], math.inf)
    if status != Status.INVALID and not (np.isfinite(coefficients).all() and (bounds >= 0).all()):
        raise ValueError(f"{target[:40]!r} has a coefficient or a bound that is no number")
    errors = stored.get("standard_errors")
    factor = numbers("standard_errors", errors or [None] * len(terms), math.nan)[:, None]
    scales = np.abs(coefficients)
    if "covariance_factor" in stored:
        columns = zip(*stored["covariance_factor"], strict=True)
        factor = np.column_stack([numbers("covariance_factor", [*c], math.nan) for c in columns])
        scales = numbers("scales", stored["scales"], math.nan)
    relations = [numbers("relations", row, math.nan) for row in stored["relations"]]
    return {
        "target": target,
        "terms": tuple(terms),
        "coefficients": coefficients,
        "error_bounds": bounds,
        "rank": int(stored["rank"]),
        "status": status,
        "relations": np.reshape(relations, (-1, len(terms))),
        "residual": math.nan if residual is None else float(residual),
        "factor": factor,
        "scales": scales,
        "pruned": bool(stored.get("pruned")),
        "refined": bool(stored.get("refined", errors is not None)),
    }
