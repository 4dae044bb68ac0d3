"""Delimited text: find its separator, its header and its first row of data, then read it."""

import collections
import csv
import io
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jid.io import cells

_SEPARATORS = ("\t", ";", ",", "|", " ")
_COMMENTS = ("#", "//", "%")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_EXAMINED_LINES, _MOST_COLUMNS = 300, 2_000
_UNIT = re.compile(
    r"[(\[].*[)\]]|.*[/^°%].*|[-1]|[mµunkM]?(s|m|V|A|N|g|W|J|Hz|Pa|K|C|T|[lL]|mol)"
    r"|sec|min|h|d|days?|years?|deg|rad|rpm|bar|cm|Nm|a\.?u\.?"
)
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
# A quoted cell with a line break in it.
_BROKEN_CELL = re.compile(
    r'(?<![^,;\t|\n])"(?![,;\t|\r\n])[^"\n]{0,500}\n(?:[^"]|""){0,500}"(?![^,;\t|\r\n])'
)
Row = list[str]


def read_table(text: str, decimal: str | None) -> pd.DataFrame:
    """Columns of floats, or of text where they hold none, indexed by line number."""
    text = text if text.isascii() else text.translate(_FULL_WIDTH)
    text = _BROKEN_CELL.sub(lambda cell: " ".join(cell[0].split()), text) if '"' in text else text
    lines = re.split(r"\r\n|\r|\n", text)
    stripped = (line.lstrip(' \t"') for line in lines)
    numbers = [
        k for k, line in enumerate(stripped) if line.strip(' \t,;|"') and not _is_comment(line)
    ]
    separator, rows = _split_best([lines[k] for k in numbers[:_EXAMINED_LINES]])
    start, width = _first_data_row(rows)
    comments = [line for line in lines[: numbers[start]] if _is_comment(line.lstrip(' \t"'))]
    header = _header(rows[:start], comments, separator, width)
    mark = decimal or cells.decimal_mark((c for row in rows[start:] for c in row), separator)

    body = [lines[k] for k in numbers[start:]]
    most = max(line.count(separator) for line in body) + 1 if separator != " " else 2 * width + 8
    if most > _MOST_COLUMNS:
        raise ValueError(f"A table may have {_MOST_COLUMNS:,} columns: put each sample in a row.")
    table = pd.read_csv(
        io.BytesIO("\n".join(body).encode()),
        sep=r"\s+" if separator == " " else separator,
        decimal=mark if mark != separator else ".",
        header=None,
        names=range(max(most, len(header or ()))),
        skipinitialspace=separator != "\t",
        low_memory=False,
    )
    if len(table) != len(body):
        raise ValueError("A quotation mark is not closed.")
    table.index = np.array(numbers[start:]) + 1
    return _named(_typed(table, mark, header), header)


def _is_comment(line: str) -> bool:
    return line.startswith(_COMMENTS) and not _SPREADSHEET_ERROR.match(line)


def _split(line: str, separator: str) -> Row:
    if separator == " ":
        line = " ".join(line.split())
    try:
        row = [
            cell.strip()
            for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
    except csv.Error:
        raise ValueError(
            "This is not a text table: it holds binary data or an endless line."
        ) from None
    while row and not row[-1]:
        row.pop()
    return row


def _split_best(lines: Sequence[str]) -> tuple[str, list[Row]]:
    """The separator that leaves the least text in the lower lines, and of those the first."""

    def merit(separator: str) -> tuple[bool, float, bool, bool]:
        lower = [_split(line, separator) for line in lines[len(lines) // 2 :]]
        values = sum(cells.is_value(cell) for row in lower for cell in row)
        # Text that still holds a separator between digits was split at the wrong one.
        wrong = sum(
            cells.is_text(cell)
            and not cells.has_unit(cell)
            and bool(re.search(r"\d[\s;,|]|[\s;,|][-+.]?\d", cell))
            for row in lower
            for cell in row
        )
        # A header of as many names settles whether 1,5 is one number or two.
        width = max(map(len, lower), default=0)
        upper = (_split(line, separator) for line in lines[: len(lines) // 2])
        named = any(len(row) == width and not any(map(cells.is_value, row)) for row in upper)
        share = values / max(values + wrong, 1)
        return named and width > 1 and share > 0.6, round(share, 1), named, width > 1

    separator = max(_SEPARATORS, key=merit)
    return separator, [_split(line, separator) for line in lines]


def _first_data_row(rows: Sequence[Row]) -> tuple[int, int]:
    """Its place, and the table's width. Settings above the header may look like data, too."""
    lower = [row for row in rows[len(rows) // 2 :] if any(map(cells.is_value, row))]
    if not lower and any(re.match(r"\W?\d", cell) for row in rows[1:] for cell in row):
        raise ValueError("No cell holds a plain number: move any units into the header.")
    if not lower:
        raise ValueError("There is no table of numbers in this file.")
    counts = collections.Counter(k for row in lower for k, c in enumerate(row) if cells.is_value(c))
    texts = collections.Counter(k for row in lower for k, c in enumerate(row) if cells.is_text(c))
    valued = [column for column in counts if counts[column] > texts[column]]

    def is_data(row: Row) -> bool:
        own = [row[column] for column in valued if column < len(row)]
        return any(map(cells.is_value, own)) and sum(map(cells.is_text, own)) < len(valued) / 2

    runs = "".join("d" if is_data(row) else "-" for row in rows)
    start = runs.find("d" * min(3, max(map(len, runs.split("-")))))
    # Rows just above that hold a number are damaged data, which must not pass for a header.
    while start and len(rows[start - 1]) > max(valued, default=0):
        if 2 * sum(map(cells.is_value, rows[start - 1])) < max(len(valued), 1):
            break
        start -= 1
    return start, max(map(len, lower))


def _header(
    above: Sequence[Row], comments: Sequence[str], separator: str, width: int
) -> Row | None:
    """The last row of names, which may stand above a row of units, or in a comment."""
    remarks = [
        _split(line.lstrip('#/% \t"'), own) for line in comments[-1:] for own in (separator, " ")
    ]
    full = [row for row in above if sum(map(bool, row)) > 1 or width == 1]
    if len(full) > 1 and len(full[-2]) >= max(width, len(full[-1])):
        units = sum(bool(_UNIT.fullmatch(cell)) or not cell for cell in full[-1])
        if units >= 0.6 * len(full[-1]):
            return full[-2]
    if full and (len(full[-1]) >= width or separator != " "):
        row = full[-1]
        # Split at spaces, a unit in brackets belongs to the name before it.
        return (
            re.findall(r"\S+(?: [(\[].*?[)\]])?", " ".join(row))
            if len(row) > width and separator == " "
            else row
        )
    return next((row for row in remarks if len(row) == width), None)


def _typed(table: pd.DataFrame, mark: str, header: Row | None) -> pd.DataFrame:
    """Convert what pandas left as text, and name the line of any cell that is no number."""
    text = {
        k: table[k].astype("string").str.strip() for k in table if table[k].dtype.kind not in "iuf"
    }
    text = {k: column.mask(column.str.lower().isin(cells.MISSING)) for k, column in text.items()}
    values = {
        k: cells.numbers(text[k], mark) if k in text else table[k].astype(float) for k in table
    }
    # A repeated header, or a remark below the table, holds no value at all.
    empty = table.index[pd.DataFrame(values).isna().all(axis=1)]
    kept = table.index.difference(
        [k for k in empty if not any(cells.is_time(str(column[k])) for column in text.values())]
    )
    for column, words in text.items():
        present = words[kept].dropna()
        unread = present[values[column][present.index].isna()]
        with_units = len(unread) and unread[:20].map(lambda c: cells.has_unit(c) and " " in c).all()
        if len(unread) > len(present) / 2 and not with_units:
            values[column] = words.replace({pd.NA: None}).astype(object)
        elif len(unread):
            name = header[column] if header and column < len(header) else column + 1
            raise ValueError(
                f"Line {unread.index[0]}, column {name!r}: {unread.iloc[0][:40]!r} is not a number."
            )
    return pd.DataFrame(values).loc[kept]


def _named(table: pd.DataFrame, header: Row | None) -> pd.DataFrame:
    """Without a header the columns keep their numbers. Empty ones go."""
    if header is None:
        return table.dropna(axis=1, how="all")
    beyond = (
        table.iloc[:, len(header) :]
        .dropna(axis=1, how="all")
        .select_dtypes(float)
        .dropna(how="all")
    )
    if len(beyond):
        raise ValueError(
            f"Line {beyond.index[0]} has more values than the header has names ({len(header)}). "
            "Decimal commas in a comma-separated file need quotation marks."
        )
    return table.iloc[:, : len(header)].set_axis(header, axis=1).dropna(axis=1, how="all")
