"""Several runs in one table, and the long format, which has a row for each value."""

import re

import pandas as pd

from jid.io.cells import MOST_COLUMNS
from jid.io.timestamps import holds_times

RUN = re.compile(
    r"(?i)((bio|tech)\w*?)?(run|rep|replicate|repeat|trial|subject|subj|patient|participant|animal"
    r"|individual|id|experiment|exp|batch|well|trajectory|traj|series|condition|treatment|group)"
    r"_?(id|no|nr|num|number)?"
)
_NAMES = re.compile(r"(?i)(var|variable|channel|signal|tag|parameter|quantity|analyte|species)s?")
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
        return whole and 1 < column.nunique() <= len(column) / 4 and not holds_times(column)

    def distinct(keys: list[str]) -> int:
        return len(table[keys].assign(_=times).drop_duplicates())

    keys = run or [
        n for n in table if RUN.fullmatch(n) and n not in (names, values) and is_label(n)
    ]
    numbers = [n for n in table.select_dtypes("floating") if n not in (*keys, names)]
    texts = [n for n in table.select_dtypes(exclude="floating") if n not in keys and is_label(n)]
    valued = [name for name in numbers if _VALUES.fullmatch(name)]
    named = [name for name in texts if _NAMES.fullmatch(name) and (valued or len(numbers) == 1)]
    names = names or next(
        iter(named or texts[: bool(valued or values) and len(numbers) == 1]), None
    )
    keys_of = [*keys, *filter(None, [names])]
    if times is not None and not run:
        # Text that tells apart most rows of one time labels the runs.
        for name in (name for name in texts if name != names):
            if distinct([*keys_of, name]) > 1.25 * distinct(keys_of):
                if names is None and len(numbers) == 1:
                    raise ValueError(
                        f"The column {name!r} may label runs or name variables: say which, with "
                        f"--run {name} or --names {name}."
                    )
                keys, keys_of = [*keys, name], [*keys_of, name]
    if names is not None:
        table = table[keys].join(_widened(table, names, values, valued or numbers, times))
    if times is not None and keys_of:
        table = table.loc[times.sort_values(kind="stable").index]
    if not keys:
        return {"": table}
    # A label that stands only in its run's first row goes on below.
    labels = table[keys].sort_index().ffill()
    groups = table.drop(columns=keys).groupby(
        [labels[k] for k in keys], dropna=False, observed=True
    )
    labels = (", ".join(str(part).removesuffix(".0") for part in label) for label, _ in groups)
    return {f"In the run {label}: ": own[1] for label, own in zip(labels, groups, strict=True)}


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
