"""Several runs in one table, and the long format, which has a row for each value."""

import re
from typing import NamedTuple

import pandas as pd

from jid.io.cells import MOST_COLUMNS
from jid.io.timestamps import holds_times

RUN = re.compile(
    r"((bio|tech)\w*?)?(run|rep|replicate|repeat|trial|subject|subj|patient|participant|animal"
    r"|mouse|individual|id|experiment|exp|batch|well|trajectory|traj)s?_?(id|no|nr|num|number)?",
    re.IGNORECASE,
)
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


def subjects_in(table: pd.DataFrame, times: pd.Series, stamped: bool) -> list[str]:
    """The columns that label runs even if each has one row. A plural is a count, not a label."""
    found = [n for n in table if RUN.fullmatch(n) and n[-1] not in "sS" and table[n].nunique() > 1]
    paces = times.diff().dropna() / times.diff().median()
    logged = stamped or ((abs(paces - 1) < 0.2).mean() > 0.8 and paces.min() >= 0)
    # A bare ID may just number the rows of a logger, or those that have other labels.
    numbering = logged or len(found) > 1 or any(map(_NAMES.fullmatch, table))
    return [name for name in found if name.lower() != "id" or not numbering]


def grouping_of(
    table: pd.DataFrame, times: pd.Series | None, given: Grouping, subjects: list[str]
) -> Grouping:
    """Whatever is not `given` follows from the names of the columns, and from their labels."""
    run, names, values = given
    # Where the times start again, a run may be as short as one row.
    restarts = times is not None and (times.diff() <= 0).any() and (times.diff() >= 0).any()

    def is_label(name: str) -> bool:
        column = table[name]
        whole = column.dtype.kind != "f" or not (column % 1).any()
        most = len(column) - 1 if restarts and RUN.fullmatch(name) else len(column) / 4
        repeats = name in subjects or 1 < column.nunique() <= most
        return whole and repeats and name not in (names, values)

    labels = list(filter(is_label, table))
    keys = run or [name for name in labels if RUN.fullmatch(name)]
    groups = [name for name in labels if _GROUP.fullmatch(name) and not run]
    numbers = [n for n in table.select_dtypes("floating") if n not in (*keys, *groups, names)]
    texts = [n for n in labels if n not in (*keys, *groups, *numbers) and not holds_times(table[n])]
    valued = [name for name in numbers if _VALUES.fullmatch(name)]
    if valued or len(numbers) == 1:
        words = texts + list(table.select_dtypes(exclude="number") if valued else ())
        names = names or next((n for n in words if _NAMES.fullmatch(n) and n not in keys), None)
    for name in (*groups, *texts) if times is not None else ():
        known = [*keys, *filter(None, [names])]
        if name == names or not _separates(table, times, known, name, numbers):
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


def runs_in(table: pd.DataFrame, keys: list[str]) -> dict[str, pd.DataFrame]:
    """Each run's rows, under its label."""
    if not keys:
        return {"": table}
    # A label that stands only in its run's first row goes on below.
    filled = table[keys].ffill()
    runs = table.drop(columns=keys).groupby([filled[k] for k in keys], dropna=False, observed=True)
    return {", ".join(str(part).removesuffix(".0") for part in label): rows for label, rows in runs}


def _separates(
    table: pd.DataFrame, times: pd.Series, known: list[str], name: str, numbers: list[str]
) -> bool:
    """Whether a label tells apart rows of one time, or series whose rows take turns."""
    table = table.assign(_time=times, _all=0).sort_values("_time", kind="stable")
    before, after = (["_all", *known, *more] for more in ([], [name]))
    counts = [len(table.drop_duplicates([*keys, "_time"])) for keys in (before, after)]
    steps = [table.groupby(keys, observed=True)[numbers].diff().abs() for keys in (before, after)]
    return counts[1] > 1.25 * counts[0] or (steps[1].median() < steps[0].median() / 3).any()
