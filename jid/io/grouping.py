"""Several runs in one table, and the long format, which has a row for each value."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from jid.io.cells import MOST_COLUMNS
from jid.io.columns import Columns, known, median, splits
from jid.io.names import RUN
from jid.io.timestamps import holds_times

# These may also change in the course of one run.
_GROUP = re.compile(r"(?i)(condition|treatment|group|series|sample|strain)_?(id|no|nr|num|number)?")
_NAMES = re.compile(
    r"(?i)(var|variable|channel|signal|tag|parameter|quantity|analyte|species|metric|sensor|probe"
    r"|detector|thermocouple|instrument)s?_?(id|name)?"
)
_VALUES = re.compile(r"(?i)_?(value|val|reading)s?")


class Grouping(NamedTuple):
    """The columns that label runs, and in the long format, those that name and hold each value."""

    keys: list[str]
    names: str | None
    values: str | None


def subjects_in(table: Columns, times: np.ndarray, stamped: bool) -> list[str]:
    """The columns that label runs even if each has one row. A plural is a count, not a label."""
    labels = filter(RUN.fullmatch, table.headers)
    found = [name for name in labels if name[-1] not in "sS" and table[name].nunique() > 1]
    paces = known(np.diff(times)) / median(np.diff(times))
    logged = stamped or ((abs(paces - 1) < 0.2).sum() > 0.8 * len(paces) and paces.min() >= 0)
    # A bare ID may just number the rows of a logger, or those that have other labels.
    numbering = logged or len(found) > 1 or any(map(_NAMES.fullmatch, table.headers))
    return [name for name in found if name.lower() != "id" or not numbering]


def grouping_of(
    table: Columns, times: np.ndarray | None, given: Grouping, subjects: list[str]
) -> Grouping:
    """Whatever is not `given` follows from the names of the columns, and from their labels."""
    (run, names, values), length = given, len(table.rows)
    # Where the times start again, a run may be as short as one row.
    restarts = times is not None and (np.diff(times) <= 0).any() and (np.diff(times) >= 0).any()

    def is_label(name: str) -> bool:
        if name in (names, values) or (name in table.numbers and splits(table.numbers[name])):
            return False
        most = length - 1 if restarts and RUN.fullmatch(name) else length / 4
        return name in subjects or 1 < table[name].nunique() <= most

    keys = run or [name for name in table.headers if RUN.fullmatch(name) and is_label(name)]
    groups = [n for n in table.headers if _GROUP.fullmatch(n) and not run and is_label(n)]
    numbers = [name for name in table.numbers if name not in (*keys, *groups, names)]
    texts = [name for name in table.others if name not in (*keys, *groups) and is_label(name)]
    texts = [name for name in texts if not holds_times(table[name])]
    valued = [name for name in numbers if _VALUES.fullmatch(name)]
    if valued or len(numbers) == 1:
        words = [*texts, *(table.others if valued else ())]
        names = names or next((n for n in words if _NAMES.fullmatch(n) and n not in keys), None)
    for name in (*groups, *texts):
        settled = [*keys, *filter(None, [names])]
        if times is None or name == names or not _separates(table, times, settled, name, numbers):
            continue
        if name in groups:
            keys = [*keys, name]
        elif names is None and (values or (len(numbers) == 1 and valued)):
            names = name
        elif not run:
            if names is None and len(numbers) == 1:
                raise ValueError(
                    f"The column {name!r} may label runs or name variables: say which, with "
                    f"--run {name} or --names {name}."
                )
            keys = [*keys, name]
    if names is None:
        return Grouping(keys, None, None)
    if times is None:
        raise ValueError("A table with a row for each value needs its time column, not --dt.")
    if values is None and len(valued or numbers) != 1:
        raise ValueError(f"Say which column holds the values of {names!r}, with --values.")
    if table[names].nunique() > MOST_COLUMNS:
        raise ValueError(f"The column {names!r} names over {MOST_COLUMNS:,} variables.")
    return Grouping(keys, names, values or (valued or numbers)[0])


def runs_in(table: Columns, keys: list[str]) -> dict[str, np.ndarray]:
    """The places of each run's rows, under its label."""
    if not keys:
        return {"": np.arange(len(table.rows))}
    # A label that stands only in its run's first row goes on below.
    labels = [table[key].ffill() for key in keys]
    runs = pd.Series(range(len(table.rows))).groupby(labels, dropna=False, observed=True)
    return {", ".join(str(x).removesuffix(".0") for x in key): rows.values for key, rows in runs}


def blocks_in(table: Columns, given: list[str | None]) -> np.ndarray:
    """A count that rises where a run or a variable follows another, unless they take turns."""
    labels = [n for n in table.headers if n in given or RUN.fullmatch(n) or _NAMES.fullmatch(n)]
    changes = [np.diff(pd.factorize(table[name].ffill())[0]) != 0 for name in labels]
    rare = [each for each in changes if each.sum() < len(each) / 4]
    return np.r_[0, sum(rare, np.zeros(len(table.rows) - 1)).cumsum()]


def _separates(
    table: Columns, times: np.ndarray, settled: list[str], name: str, numbers: list[str]
) -> bool:
    """Whether a label tells apart rows of one time, or series whose rows take turns."""
    before, after = (["_all", *settled, *more] for more in ([], [name]))
    rows = pd.DataFrame({"_time": times, "_all": 0} | {n: table[n] for n in (*after[1:], *numbers)})
    rows = rows.sort_values("_time", kind="stable")
    counts = [len(rows.drop_duplicates([*keys, "_time"])) for keys in (before, after)]
    steps = [rows.groupby(keys, observed=True)[numbers].diff().abs() for keys in (before, after)]
    return counts[1] > 1.25 * counts[0] or (steps[1].median() < steps[0].median() / 3).any()
