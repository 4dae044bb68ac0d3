"""Several runs in one table, and the long format, which has a row for each value."""

import re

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


def runs_in(
    table: pd.DataFrame,
    times: pd.Series | None,
    run: list[str],
    names: str | None,
    values: str | None,
) -> dict[str, pd.DataFrame]:
    """Each run's rows, with a column for each variable, under its label for messages."""

    def is_label(name: str) -> bool:
        column = table[name]
        whole = column.dtype.kind != "f" or not (column % 1).any()
        return whole and 1 < column.nunique() <= len(column) / 4 and name not in (names, values)

    labels = list(filter(is_label, table))
    keys = run or [name for name in labels if RUN.fullmatch(name)]
    groups = [name for name in labels if _GROUP.fullmatch(name) and not run]
    numbers = [n for n in table.select_dtypes("floating") if n not in (*keys, *groups, names)]
    texts = [n for n in labels if n not in (*keys, *groups, *numbers) and not holds_times(table[n])]
    valued = [name for name in numbers if _VALUES.fullmatch(name)]
    if valued or len(numbers) == 1:
        names = names or next(filter(_NAMES.fullmatch, texts), None)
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
    if names is not None:
        table = table[keys].join(_widened(table, names, values, valued or numbers, times))
    if times is not None and (keys or names):
        table = table.loc[times.sort_values(kind="stable").index]
    if not keys:
        return {"": table}
    # A label that stands only in its run's first row goes on below.
    filled = table[keys].sort_index().ffill()
    runs = table.drop(columns=keys).groupby([filled[k] for k in keys], dropna=False, observed=True)
    return {
        f"In the run {', '.join(str(part).removesuffix('.0') for part in label)}: ": rows
        for label, rows in runs
    }


def _separates(
    table: pd.DataFrame, times: pd.Series, known: list[str], name: str, numbers: list[str]
) -> bool:
    """Whether a label tells apart rows of one time, or series whose rows take turns."""
    table = table.assign(_time=times, _all=0).sort_values("_time", kind="stable")
    before, after = (["_all", *known, *more] for more in ([], [name]))
    counts = [len(table.drop_duplicates([*keys, "_time"])) for keys in (before, after)]
    steps = [table.groupby(keys, observed=True)[numbers].diff().abs() for keys in (before, after)]
    return counts[1] > 1.25 * counts[0] or (steps[1].median() < steps[0].median() / 3).any()


def _widened(
    table: pd.DataFrame, names: str, values: str | None, numbers: list[str], times: pd.Series | None
) -> pd.DataFrame:
    if times is None:
        raise ValueError("A table with a row for each value needs its time column, not --dt.")
    if values is None and len(numbers) != 1:
        raise ValueError(f"Say which column holds the values of {names!r}, with --values.")
    labels = table[names].astype("string").str.removesuffix(".0")
    if labels.nunique() > MOST_COLUMNS:
        raise ValueError(f"The column {names!r} names over {MOST_COLUMNS:,} variables.")
    held = table[values or numbers[0]]
    return pd.DataFrame({name: held.where(labels == name) for name in labels.dropna().unique()})
