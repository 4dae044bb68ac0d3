"""Where the parts of a table stand in a grid of cells: its header, its data and its settings."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jid.io.names import names_time, short_names
from jid.io.steps import names_step
from jid.runtime.messages import few
from jid.samples.line import MIN_SAMPLES

_UNITS = re.compile(
    r"[(\[].*[)\]]|.*[/^°%:].*|[-+\d.eE]*|[mµunkM]?(s|m|V|A|N|g|W|J|Hz|Pa|K|C|T|M|[lL]|mol)"
    r"|sec|min|h|d|days?|years?|rad|rpm|bar|cm|Nm|ppm|a\.?u\.?"
    r"|(?i:deg ?[CF]?|celsius|kelvin|volts?|amps?|second|(met|lit)(er|re)s?|percent)"
)
_OF_ONE = re.compile(r"[(\[]?(1(\.0)?|1/\D.*|10\^.*)[)\]]?")


def is_value(cell: object) -> bool:
    return bool(re.match(r"\W{0,3}\d", str(cell)))


def layout_of(rows: pd.DataFrame) -> tuple[int, pd.Series, list[int]]:
    """The first row of data, whether each column holds values, and the columns of settings.

    No row is blank, and the lower half shows what data look like.
    """
    text = rows.notna() & ~rows.map(is_value)
    values, lower = rows.notna() & ~text, slice(len(rows) // 2, None)
    valued, unused = values[lower].sum() > text[lower].sum(), rows[lower].isna().all()
    if not valued.any():
        raise ValueError("There is no table of numbers in this file.")
    found, wrong = (mask.loc[:, valued].sum(axis=1).to_numpy() for mask in (values, text))
    runs = "".join(np.where((found > 0) & (wrong == 0), "d", "-"))
    block = "d" * min(3, max(map(len, runs.split("-"))))
    start = runs.find(block)
    # Settings pass for data, until a header follows that they do not fit.
    keyed = text.loc[:, unused & (valued.cumsum() == 0)].any(axis=1).to_numpy()
    for place in np.flatnonzero((wrong > 0) & (found + wrong == valued.sum())):
        if place < start or block not in runs[place:] or rows[: place + 1].duplicated().iloc[-1]:
            continue
        timed = any(_names_time(row) for _, row in rows[:start][-2:].iterrows())
        if timed and "d" * MIN_SAMPLES in runs[start:place] and not keyed[start:place].any():
            # What stands above is a whole table, which must not be lost.
            break
        unlike = keyed[start:place].any() or found[start:place].max() < np.median(found[place:])
        # With no other header, a few rows of numbers above the first row of words are settings too.
        unlike |= (wrong[:start] < valued.sum()).all() and 4 * (place - start) < len(rows) - place
        if (unlike and not found[place]) or _names_time(rows.iloc[place]):
            start = runs.find(block, place)
    # Rows just above that are mostly numbers are damaged data, which must not pass for a header.
    while start > 1 and 2 * found[start - 1] >= valued.sum() and wrong[: start - 1].max() > 0:
        if keyed[start - 1] or _names_time(row := rows.iloc[start - 1]) or _is_units(row):
            break
        start -= 1
    return start, valued, _beside(text[start:], unused, rows[start:].notna().any())


def _beside(text: pd.DataFrame, unused: pd.Series, filled: pd.Series) -> list[int]:
    """Neighbouring columns that end early, at the left edge or past a blank one, and list names."""
    found: list[int] = []
    for _, panel in unused[unused].groupby((~unused).cumsum()):
        apart = panel.index[0] == unused.index[0] or not filled[panel.index[0]]
        if apart and filled[panel.index].sum() > 1 and text[panel.index].sum().max() > 1:
            found += list(panel.index)
    return found


def header_of(
    above: pd.DataFrame, width: int, least: int, remarks: Sequence[list[str]]
) -> pd.Series:
    """The last row of names, which may stand above rows of units. A remark may be that row."""
    rows = [row.dropna().astype(str).str.removesuffix(".0") for _, row in above.iterrows()]
    full = [row for row in rows if len(row) > 1 or (len(row) >= width - 1 <= row.index[0])]
    full = [row for row in full if not (names_step(row.iloc[0]) and row.map(is_value).any())]
    full = full if any(len(row) >= least for row in full) else []
    spoken = dict.fromkeys(tuple(row) for row in remarks if len(row) == width)
    full = full or [pd.Series(row).str.strip(' "') for row in spoken]
    header = full[-1] if full else pd.Series()
    for upper in reversed(full[-4:-1]):
        units = header.reindex(upper.index, fill_value="").map(_UNITS.fullmatch).notna().mean()
        timed = _names_time(upper) and not upper.map(is_value).any()
        whole = len(upper) >= max(width, len(header)) and not _is_setting(upper)
        # The unit of a time may be its layout, such as mm:ss, which then stays with its name.
        if whole and int(timed) + int(units >= 0.6) > _names_time(header):
            layouts = header[header.str.match(r"(?i)[\[(]?(hh?|mm?):[ms]")]
            header = (upper + " (" + layouts.str.strip("[]()") + ")").fillna(upper)[upper.index]
    return header


def require_one_header(above: pd.DataFrame, wordy: pd.DataFrame) -> None:
    """A `wordy` row among the data that names the time must repeat a row from `above` them."""

    def words(row: pd.Series) -> list[str]:
        return ["".join(str(cell).split()).casefold() for cell in row.dropna()]

    seen = [words(row) for _, row in above.iterrows()]
    for line, row in wordy[wordy.count(axis=1) > 1].drop_duplicates().iterrows():
        if seen and words(row) not in seen and (_names_time(row) or {*words(row)} & {*seen[-1]}):
            raise ValueError(
                f"{wordy.index.name} {line} starts another table, with the header "
                f"{few(row.dropna().astype(str))}: save each table in a file of its own."
            )


def _is_units(row: pd.Series) -> bool:
    """A quantity with no dimension has the unit 1. A spreadsheet's #DIV/0! is none."""
    words = [cell for cell in row.dropna().astype(str) if not _OF_ONE.fullmatch(cell)]
    return all(_UNITS.fullmatch(word) and word[0] != "#" and not is_value(word) for word in words)


def _is_setting(row: pd.Series) -> bool:
    """A name and a number, which may have a unit."""
    numbers = [bool(re.match(r"[-+.]*\d[-+.,\deE]*( |$)", cell)) for cell in row]
    return numbers in ([False, True], [False, True, False]) and not _names_time(row)


def _names_time(row: pd.Series) -> bool:
    """By more than a unit such as seconds."""
    names = short_names([cell for cell in row if isinstance(cell, str)])
    dated = bool(re.match("(?i)y+ mm dd", " ".join(names)))
    return dated or any(names_time(name, ranks=4) for name in names)
