"""Saved fits: the JSON of `Fit.to_dict`, written atomically and checked when it is read."""

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from jid.io.atomic import write_atomically
from jid.solver.bounds import STANDARD_ERRORS
from jid.solver.certificate import Status

FORMAT = 1
MAX_BYTES = 100_000_000
# Where a file gives no bound, a coefficient is taken to scatter by this share of itself.
_LOOSEST = 0.1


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


def equation_fields(content: Any) -> list[dict[str, Any]]:
    """The arguments of each `Equation` in a stored fit."""
    version = content.get("format") if isinstance(content, dict) else None
    if version is None:
        raise ValueError('This is no saved model: it has no "format".')
    if version != FORMAT:
        raise ValueError(f"This model has format {version!r}, but this jid reads only {FORMAT}.")
    try:
        if fields := [_fields(each) for each in content["equations"]]:
            return fields
        raise ValueError("it has no equations")
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(f"This saved model is damaged: {reason}.") from None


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
    errors = errors and numbers("standard_errors", errors, math.inf)
    spread = np.where(np.isinf(bounds), _LOOSEST * np.abs(coefficients), bounds / STANDARD_ERRORS)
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
        "scatter": np.diag(spread if errors is None else errors),
        "standard_errors": errors,
    }
