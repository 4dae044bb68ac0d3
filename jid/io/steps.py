"""The time between rows, from an instrument's settings."""

import math
import re
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from jid.io.names import short_names

_SAMPLING = r"t_?interval|sampl(e|ing)_?(interval|period|(?P<rate>rate|freq|frequency))|(?P<fs>fs)"
_NAME = re.compile(
    rf"(?i)(delta_?[xt]|dt|[xt]?_?inc(rement)?|h_?resolution|time_?step|{_SAMPLING})"
    r"(_(in_)?(?P<unit>.+))?"
)
_VALUE = re.compile(r'[ "]*\+?([\d.,]*\d(?: \d{3})*(?:[eE][-+]?\d+)?)[ ",;]*(\D*)')
# The case of a prefix tells milli from mega. A capital S counts samples only in a rate.
_UNIT = re.compile(
    r"(?P<prefix>[pnuµμmkKMG]?)(?:(?P<rate>(?i:hz|sps)|(?i:1|sa?|samples|pts|points)?/(?P<per>\w+))"
    r"|(?i:s|sec|second)s?)"
)
_PREFIXES = dict(zip("pnuµμmkKMG", (-12, -9, -6, -6, -6, -3, 3, 3, 6, 9), strict=True))
_SECONDS = {r"milli\w+": 1e-3, r"micro\w+": 1e-6, "min(ute)?s?": 60, "h(r|our)?s?": 3_600}
_SECONDS |= {"d|days?": 86_400, "s(ec|econd)?s?": 1}


def names_step(cell: str) -> re.Match[str] | None:
    return _NAME.fullmatch(short_names([cell])[0])


def step_in(settings: pd.DataFrame, number: Callable[[str], float]) -> float | None:
    """From a setting whose value is next to or under its name, if its size and unit are sure."""
    cells = np.where(settings.isna(), "", settings.to_numpy(str))
    cells = np.pad(cells, ((0, 1), (0, 4)), constant_values="")
    for (row, column), cell in np.ndenumerate(cells):
        name, *inline = re.split("[=:,;]", cell, maxsplit=1)
        if not (setting := names_step(name)):
            continue
        beside = [*filter(str.strip, inline), *cells[row, column + 1 :]]
        for text, after, last, *_ in (beside, [cells[row + 1, column], "", ""]):
            if not (value := _VALUE.fullmatch(text)):
                continue
            # A further number is another channel's step, and a word with a value is no unit.
            if other := _VALUE.fullmatch(after):
                if other[0] != text:
                    return None
            elif not _VALUE.fullmatch(last) and not re.search(r"\d", after):
                name += f"({after})"
            units = [value[2], setting["unit"] or "", *re.findall(r"[(\[](.*?)[)\]]", name)]
            unit = next(filter(None, (unit.strip(' ,;"()[]') for unit in units)), "")
            # FS alone may be the full scale, and a name that goes on may be another setting's.
            known = (unit or not setting["fs"]) and _step(1, setting["unit"], setting)
            if known and (step := _step(number(value[1]), unit, setting)):
                return step
    return None


def step_among(numbers: Mapping[str, np.ndarray]) -> float | None:
    """Beside arrays, a dt may be a solver's step, so only a name for the sampling counts."""
    named = ((re.fullmatch(_SAMPLING, name, re.I), size) for name, size in numbers.items())
    steps = {_step(float(size), "", setting) for setting, size in named if setting}
    return steps.pop() if len(steps) == 1 else None


def _step(size: float, unit: str, setting: re.Match[str]) -> float | None:
    """In seconds, if there is a unit. That also tells a rate from a step, whatever the name."""
    if not 0 < size < math.inf:
        return None
    if not unit:
        return 1 / size if setting["rate"] or setting["fs"] else size
    parts = _UNIT.fullmatch(unit.replace(" per ", "/"))
    base = (parts["per"] or "s") if parts else unit
    seconds = next((x for name, x in _SECONDS.items() if re.fullmatch(name, base, re.I)), None)
    power = _PREFIXES.get(parts["prefix"], 0) if parts else 0
    # Nobody waits for a kilosecond: kS and MS are a rate's thousands and millions of samples.
    if seconds is None or (parts and power > 0 and not parts["rate"]):
        return None
    scaled = size * 10.0**power
    return seconds / scaled if parts and parts["rate"] else seconds * scaled
