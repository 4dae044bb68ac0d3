"""Numbers, sums, relations and lists as text."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jid.formula.formula import is_product
from jid.samples.outliers import Outlier

_WIDTH = 100
MOST_LISTED = 12
_LONGEST_RELATION = 8
# Lines break between terms only: this stands for the spaces inside one until they are wrapped.
_GLUE = "\0"

# What a JSON object holds is known only once it has been checked.
Json = dict[str, Any]


def json_numbers(values: Iterable[float]) -> list[float | None]:
    return [float(value) if math.isfinite(value) else None for value in values]


def exponent(value: float) -> int:
    return math.floor(math.log10(abs(value))) if value else 0


def with_error(value: float, error: float) -> tuple[str, str, int]:
    """Both to the second digit of the error, in units of a power of ten, and that power.

    A value that this would round away keeps three digits, and each then has its own exponent.
    """
    if value and exponent(value) < exponent(error):
        return f"{value:.3g}", f"{error:.2g}", 0
    power = exponent(max(abs(value), error))
    power = 0 if -4 <= power < 5 and error < 100 else power
    decimals = min(max(power + 1 - exponent(error), 0), 17)
    return f"{value / 10.0**power:z.{decimals}f}", f"{error / 10.0**power:.{decimals}f}", power


def plus_minus(value: float, error: float) -> str:
    if not np.isfinite(value + error):
        return f"{value:.4g} (undetermined)"
    if not error:
        return f"{value:.4g}"
    digits, size, power = with_error(value, error)
    return f"({digits} ± {size})e{power}" if power else f"{digits} ± {size}"


def relation(vector: np.ndarray, terms: Sequence[str]) -> str:
    """Such as `S + I + R = 1`: a constant goes to the right, or else the negative terms do."""
    used = [(terms[index], vector[index]) for index in np.flatnonzero(vector).tolist()]
    if len(used) > _LONGEST_RELATION:
        return f"a relation among {len(used)} terms"
    constant = {"1"} < {term for term, _ in used}
    moves = [term == "1" if constant else value < 0 for term, value in used]
    sides = list(zip(used, moves, strict=True))
    left = [product(f"{value:.3g}", term) for (term, value), moved in sides if not moved]
    right = [product(f"{-value:.3g}", term) for (term, value), moved in sides if moved]
    return f"{summed(left)} = {summed(right)}".replace(_GLUE, " ")


def listed(items: Sequence[str]) -> str:
    rest = len(items) - MOST_LISTED
    return ", ".join(items[:MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def left_out(outliers: Sequence[Outlier]) -> str:
    several_runs, readings = any(each.run for each in outliers), []
    for (variable, run, value), same in itertools.groupby(outliers, lambda x: (*x[:2], x.value)):
        times = [each.time for each in same]
        where = f" in run {run + 1}" if several_runs else ""
        if len(times) > MOST_LISTED:
            span = f"between {min(times):.10g} and {max(times):.10g}"
            readings.append(
                f"{variable} stuck at {value:.6g} for {len(times):,} readings {span}{where}"
            )
        else:
            readings += [f"{variable} = {value:.6g} at {time:.10g}{where}" for time in times]
    count = f"{len(outliers):,} outliers were" if len(outliers) > 1 else "One outlier was"
    return wrapped(f"{count} left out: {listed(readings)}.", "")


def product(number: str, term: str) -> str:
    factor = term if is_product(term) else f"({term})"
    if term == "1":
        return number
    return number.removesuffix("1") + factor if number in ("1", "-1") else f"{number}*{factor}"


def summed(parts: Sequence[str]) -> str:
    signed = [f"-{_GLUE}{p[1:]}" if p[0] == "-" else f"+{_GLUE}{p}" for p in parts[1:]]
    return " ".join([*parts[:1], *signed]) or "0"


def wrapped(text: str, lead: str) -> str:
    lines = textwrap.fill(
        text,
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * (len(lead) if lead.strip() else len(lead) + 2),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines.replace(_GLUE, " ")
