"""A grid of cells, from text or a worksheet: find its header and its data, and type its columns."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from jid.io.layout import header_of, is_value, layout_of, require_one_header
from jid.io.names import MONTH
from jid.io.steps import step_in
from jid.samples.line import MIN_SAMPLES

MOST_COLUMNS, EXAMINED_ROWS = 2_000, 600
# Floats hold whole numbers exactly up to here.
EXACT = 2**53
_TRUE, _FALSE = "true t on yes wahr vrai", "false f off no falsch faux"
_TRUTHS = dict.fromkeys(_TRUE.split(), 1.0) | dict.fromkeys(_FALSE.split(), 0.0)
MISSING = ("", "nan", "-nan", "na", "n/a", "n.a.", "#n/a", "null", "none", "nat", *"-—?.", "--")
_STAMPED = re.compile(rf"(?i)\d[:h]\d\d|\d[-/]\d\d?[-/]\d|\d\W*(?:{MONTH})")
_WITH_UNIT = r"^([$€£¥]?) ?([-+−]?[\d.,]*\d) ?((?![eEdD][-+\d])(?:[^\W\d]|[%°$€£])\S*)?$"
_SPREAD = r" ?(?:±|\+/?-) ?[\d.,]+(?:[eE][-+]?\d+)?(?: ?%|[a-e*]+\b)?|(?<=\d) ?\([-–\d.,]+\)"
_CENSORED = r"(?i)[<>≤≥] ?\w|(b?lo?[dq]|lloq|bql|n\.?d\.?)$"
_SUMMARY = re.compile(r"(?i)(grand )?(totals?|sum(me)?|gesamt|me(di)?an|average|avg|st?d|sem)\W*")


def table_in(
    grid: pd.DataFrame,
    decimal: str | None,
    separator: str = "",
    remarks: Sequence[list[str]] = (),
    rows_from: Callable[[int, str], pd.DataFrame] | None = None,
) -> pd.DataFrame:
    """Without a header the columns keep their numbers. One of the `remarks` may be the header.

    Of a text, the `grid` is only the top: `rows_from` parses it all, from a line and by a mark.
    """
    top = grid[:EXAMINED_ROWS].map(_plain).dropna(how="all")
    start, valued, beside = layout_of(top)
    settings, top = (top[:start], top[beside]), top.drop(columns=beside)
    lower = top[max(start, len(top) // 2) :]
    width = int(lower[lower.map(is_value).any(axis=1)].notna().any().sum())
    # Above the data, Na is sodium.
    above = top[:start].mask(grid.loc[top.index[:start]] == "Na", "Na")
    # Between spaces, fewer words than values make a title. But row numbers may have no name.
    firsts = list(top.iloc[start:, 0])
    numbered = any(firsts == [str(k + n) for n in range(len(firsts))] for k in (0, 1))
    least = valued.sum() - int(numbered) if separator == " " else 0
    header, first = header_of(above, width, least, remarks), top.index[start]
    mark = decimal or _decimal_mark(top[start:], separator)
    body = (rows_from(first, mark) if rows_from else grid.loc[first:]).drop(columns=beside)
    body = body.dropna(how="all")
    values = _above_summary(body, valued.idxmax(), mark)
    # A repeated header, or a remark below the table, holds no value at all.
    bare = body.loc[values.index[values.isna().all(axis=1)]]
    footer = (bare.count(axis=1) == 1) & (bare.index > values.last_valid_index())
    wordy = ~bare.map(is_value).any(axis=1)
    require_one_header(above, bare[wordy & (bare.index < values.last_valid_index())].map(_plain))
    values = values.drop(bare.index[footer | wordy])
    for place in values:
        values[place] = or_text(values[place], body[place], header.get(place, place + 1))
    values = values.dropna(axis=1, how="all")

    def number(word: str) -> float:
        """Where both marks would do, as in 2,000, the data must show which is meant."""
        found = {each: _numbers(pd.Series([word]), each)[0] for each in (mark, *".,")}
        shown = decimal or "," not in word or any(mark in str(x) for x in lower.to_numpy().flat)
        sizes = [size for size in found.values() if not math.isnan(size)]
        return sizes[0] if len(sizes) == 1 or (sizes and shown) else math.nan

    values.attrs["step"] = step_in(settings[0], number) or step_in(settings[1], number)
    if header.empty:
        return values
    if numbered and separator == " " and values.columns[-1] == len(header):
        header.index += 1
    if separator == " " and len(header) > (count := body.count().to_numpy().nonzero()[0][-1] + 1):
        raise ValueError(
            f"The header has {len(header)} words, but the rows have {count} values: "
            "join the words of each name, as in Sample_A."
        )
    beyond = values.loc[:, header.index[-1] + 1 :].select_dtypes(float).dropna(how="all")
    if separator and len(beyond):
        raise ValueError(
            f"Line {beyond.index[0]} has more values than the header has names. "
            "Decimal commas in a comma-separated file need quotation marks."
        )
    return values.loc[:, : header.index[-1]].rename(columns=lambda place: header.get(place, ""))


def or_text(values: pd.Series, cells: pd.Series, name: object) -> pd.Series:
    """The `values` that were read from the `cells`, unless those are mostly text."""
    known = values.notna()
    unread = cells[known.index[~known]].map(_plain).dropna()
    # Many readings beside a few kinds of mark, such as <LOQ, are still readings.
    marked = unread.nunique() < MIN_SAMPLES <= values.nunique()
    measured = unread[:20].astype(str).str.match(rf"(?i)[^\s:]*\d (?!{MONTH})\D+$").all()
    censored = known.any() and unread[:20].astype(str).str.match(_CENSORED).all()
    if len(unread) > known.sum() and not (marked or measured or censored):
        return (cells.map(_plain) if known.any() else unread).astype(object)
    if len(unread):
        raise ValueError(
            f"{cells.index.name} {unread.index[0]}, column {name!r}: "
            f"{str(unread.iloc[0])[:40]!r} is not a number."
        )
    return values


def _plain(cell: object) -> object:
    cell = unicodedata.normalize("NFC", " ".join(cell.split())) if isinstance(cell, str) else cell
    return None if str(cell).lower() in MISSING else cell


def _above_summary(body: pd.DataFrame, first: int, mark: str) -> pd.DataFrame:
    """The values, down to rows that start with a word of their own, or hold sums or means."""
    for _, row in body[len(body) // 2 + 1 :][:-20:-1].iterrows():
        place, word = next(row.map(_plain).dropna().astype(str).items(), (first, "blank"))
        # In the first column of values any word will do, unless it may be a reading.
        leads = place == first and word[0].isalpha() and word.lower() not in (*_TRUTHS, "inf")
        if not (leads or _SUMMARY.fullmatch(word)) or (body[place] == row[place]).sum() > 1:
            break
        body = body[:-1]
    body = body.dropna(axis=1, how="all")
    values, blank = body.apply(_values, mark=mark), body.iloc[:, 0].isna()
    numbers = values.select_dtypes(float).dropna(how="all")
    for end in range(max(len(numbers) - 3, MIN_SAMPLES), len(numbers)):
        row, line, gaps = numbers.iloc[end].dropna(), numbers.index[end], np.diff(numbers.index)
        above = numbers.iloc[:end][row.index]
        sums, means = (np.isclose(row, x, 0.005, 0) for x in (above.sum(), above.mean()))
        # A reading may be near a small sum or a mean by chance, so those need further signs.
        large = (sums & (row.abs() > 3 * above.abs().max())).any()
        apart = gaps[end - 1] > np.median(gaps) or (blank[line] and blank.idxmax() == line)
        summed = (large or means.all()) if apart else (large and sums.all() and len(row) > 1)
        if summed and len(row) == body.loc[line].map(_plain).count():
            return values.loc[: line - 1]
    return values


def _decimal_mark(rows: pd.DataFrame, separator: str) -> str:
    """The mark under which most of the numbers can be read."""
    cells = pd.Series(list(map(str, rows.to_numpy().flat)), dtype=object)
    if separator in ("", ",") and "," not in "".join(cells):
        return "."
    points, commas = (_numbers(cells, mark) for mark in ".,")
    if points.count() != commas.count():
        return "," if commas.count() > points.count() else "."
    doubtful = cells[(points - commas).abs() > 0]
    grouped = doubtful[doubtful.str.contains(",")]
    unsure = len(grouped) and (separator != ";" or len(grouped) < len(doubtful))
    # Fixed decimals would give 497.000 beside 1.204, so these points may group thousands.
    masks = [cells.isin(doubtful), cells.str.fullmatch(r"[1-9]\d\d")]
    dotted, bare = (mask.to_numpy().reshape(rows.shape).any(axis=0) for mask in masks)
    if unsure or (separator not in ("", ",") and not len(grouped) and (dotted & bare).any()):
        cell = (grouped if unsure else doubtful).iloc[0]
        raise ValueError(
            f"{cell!r} may hold a decimal {'comma' if unsure else 'point'} or thousands: say which "
            "mark is the decimal one, with --decimal."
        )
    return "," if len(grouped) else "."


def _values(cells: pd.Series, mark: str) -> pd.Series:
    """Floats or a worksheet's times, less any unit that all cells share; else NaN."""
    if cells.dtype.kind in "biuf":
        return cells.astype(float)
    cells = cells.astype(object)
    kinds, known = cells.map(type), cells.dropna()
    if all(isinstance(cell, str) and _STAMPED.search(cell) for cell in known[:EXAMINED_ROWS]):
        return pd.Series(math.nan, cells.index)
    if len(known) and re.fullmatch(r"\d{16,19}", str(known.iloc[0])) and int(known.iloc[0]) < 2**63:
        whole = known[known.astype(str).str.fullmatch(r"\d{1,18}|[1-8]\d{18}")]
        return whole.map(int).astype("Int64").reindex(cells.index)
    if (kinds == pd.Timedelta).any():
        return pd.to_timedelta(cells.where(kinds == pd.Timedelta))
    values = pd.to_numeric(cells if mark == "." else cells.mask(kinds.isin([str])), "coerce")
    words = cells[values.isna()].map(_plain).dropna().astype(str).astype(object)
    words = words.str.replace(_SPREAD, "", regex=True)
    parts = words.str.extract(_WITH_UNIT)
    if not values.count() and parts[1].notna().all() and len(parts[[0, 2]].drop_duplicates()) == 1:
        words = parts[1]
    truths = words.str.lower().map(_TRUTHS)
    return values.astype(float).fillna(truths if truths.notna().all() else _numbers(words, mark))


def _numbers(words: pd.Series, mark: str) -> pd.Series:
    # Wide digits are plain ones, but raised digits are not.
    words = words.astype(object).str.replace("[¹²³⁰-⁹]", "^", regex=True).str.normalize("NFKC")
    # Spreadsheets may write a negative number as (1.5) or 1.5-.
    words = words.str.replace(r"^\((\d[\d.,]*)\)$|^(\d[\d.,]*)-$", r"-\1\2", regex=True)
    words = words.str.replace(_SPREAD, "", regex=True)
    other = ".,".replace(mark, "")
    groups = rf"[{other} '’]"
    grouped = words.str.fullmatch(rf"[-+−]?[1-9]\d?\d?(?:{groups}\d{{3}})+(?:[{mark}]\d*)?")
    words = words.mask(grouped, words[grouped].str.replace(groups, "", regex=True))
    spelling = str.maketrans(f"{mark}{other}−dD", ".?-ee")
    return pd.to_numeric(words.str.translate(spelling), "coerce").astype(float)
