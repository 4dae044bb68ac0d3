"""Delimited text and workbooks, as tables with a name for each column.

Each reader is imported where it is used, since together they take longer than a small fit.
"""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import charset_normalizer
import numpy as np
import pandas as pd

from jid.io.aligned import with_whole_rows
from jid.io.cells import EXACT, EXAMINED_ROWS, MOST_COLUMNS, table_in
from jid.io.labview import as_one_table, is_labview
from jid.runtime.messages import few
from jid.samples.line import MIN_SAMPLES

if TYPE_CHECKING:
    from openpyxl.cell import ReadOnlyCell
    from openpyxl.worksheet.worksheet import Worksheet

# A spreadsheet's errors, such as #REF!, are no comments.
_COMMENT = re.compile(r'^[ \t"]*(?:#(?!"[,;\t]|N/A|[A-Z/0]+[!?])|//|%)(.*)', re.MULTILINE)
# A title may open a quotation that nothing closes, which would swallow the table.
_STRAY_QUOTE = re.compile(r'^"(?=[^"\n]+$)(?![^"]*"[\s,;|"])', re.MULTILINE)
# A unit in brackets belongs to the name before it.
_BEFORE_UNIT = re.compile(r"[ \t]+(?=[(\[])|(?<=[^\W\d]) (?=[^\W\d]+[)\]])")
_RULE = re.compile(r"^[ \t+|]*[-=_]{3}[-=_ \t+|]*$", re.MULTILINE)
_SPLIT_CLOCK = re.compile(r"(?<=\d:\d\d:\d\d),(?=\d{3}(?![\d.]))")
_NUMBER = re.compile(r" *[-+]?(?P<whole>\d+)[.,]?(?P<decimals>\d*(?:[eE][-+]?\d*)?) *")
# Beside another separator, commas that stand alone between digits are decimal marks.
_SEPARATING = re.compile(r"\D,\S|,[^\d ]|[,:.][^\s;|]*,|,[^\s;|]*\.")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_NO_TEXT = (
    "This is no kind of file that jid knows by its suffix, nor text in UTF-8, UTF-16 or "
    "Windows-1252. If it is other text, name its encoding with --encoding."
)
_TOO_WIDE = f"A table may have {MOST_COLUMNS:,} columns: put each sample in a row."
# Whether a sheet is visible, and its rows by number.
Sheets = dict[str, tuple[bool, dict[int, dict[int, object]]]]


def text_table(content: bytes, decimal: str | None, encoding: str | None = None) -> pd.DataFrame:
    whole = io.StringIO(_decoded(content, encoding), newline=None).read()
    if is_labview(whole):
        whole, decimal = as_one_table(whole), "."
    text = _STRAY_QUOTE.sub("", _RULE.sub("", _COMMENT.sub("", whole)) + "\n")
    lines = [line for line in text[:1_000_000].split("\n")[:EXAMINED_ROWS] if line.strip()]
    if _has_split_clocks(lines):
        text, lines = _SPLIT_CLOCK.sub(".", text), [_SPLIT_CLOCK.sub(".", line) for line in lines]
    separator = _separator(lines)
    text = _without_cut_line(text[:-1], separator) + "\n"
    if separator == " ":
        text = with_whole_rows(_BEFORE_UNIT.sub("", text))
    gap = separator.strip(" ") or None
    width = max(map(len, (line.split(gap) for line in text.split("\n")))) or 1
    if width > MOST_COLUMNS:
        raise ValueError(_TOO_WIDE)

    def rows(first: int = 1, **options: object) -> pd.DataFrame:
        grid = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=gap or r"\s+",
            names=range(width),
            skiprows=first - 1,
            skipinitialspace=separator != "\t",
            skip_blank_lines=False,
            low_memory=False,
            **options,
        )
        return grid.set_axis(pd.RangeIndex(first, first + len(grid), name="Line"))

    def body(first: int, mark: str) -> pd.DataFrame:
        if mark == separator:
            return rows(first, dtype=object)
        grid = rows(first, decimal=mark)
        if long := [k for k, cells in grid.select_dtypes("number").items() if cells.max() > EXACT]:
            grid[long] = rows(first, dtype=object)[long]
        return grid

    above = whole[: whole.find(f"\n{lines[len(lines) // 2]}")] if lines else ""
    remarks = [c.lstrip('#/% \t"').rstrip('",;| \t') for c in _COMMENT.findall(above)[-2:]]
    headers = [remark.split(mark) for remark in remarks for mark in (separator, None)]
    return table_in(rows(nrows=EXAMINED_ROWS, dtype=object), decimal, separator, headers, body)


def _decoded(content: bytes, encoding: str | None) -> str:
    if encoding is not None:
        return content.decode(encoding).removeprefix("\ufeff")
    found = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=np.inf)
    if not found:
        raise ValueError(_NO_TEXT)
    # A table has too few words for the library to rank them by language.
    return str(min(found, key=lambda match: _ENCODINGS.index(match.encoding)))


def _has_split_clocks(lines: list[str]) -> bool:
    """Whether the comma in 13:24:48,075 stands before milliseconds, and not before a reading."""
    rows = [line for line in lines if _SPLIT_CLOCK.search(line)]
    if not rows or len(rows) < len(lines) // 2:
        return False
    header = lines[: lines.index(rows[0])][-1:]
    if header and "," in header[0]:
        return header[0].rstrip(",").count(",") < rows[0].rstrip(",").count(",")
    return any(re.search(r":\d\d,0\d\d|:\d\d,\d{3}[ \t;|]+\S", row) for row in rows)


def _without_cut_line(text: str, separator: str) -> str:
    """A last line that stops short of those above it was cut off while it was being written."""
    *above, last = text.removesuffix("\n").rsplit("\n", 40)[-40:]
    gap, ended = separator.strip(" ") or None, text.endswith("\n")
    rows, cells = [line.split(gap) for line in above if re.search(r"\d", line)], last.split(gap)
    widths = {len(row) for row in rows[-8:]}
    if len(widths) != 1 or not 0 < len(cells) <= min(widths):
        return text
    fewer = len(cells) < min(widths)
    # Between spaces, a line as long as the others just has a blank cell.
    if (ended and not fewer) or (fewer and gap is None and len(last) >= len(above[-1])):
        return text
    column = [row[len(cells) - 1] for row in rows if len(row) in widths]
    cut = (fewer and not ended) or _lacks_digits(cells[-1], column)
    return text[: text.removesuffix("\n").rfind("\n")] if cut else text


def _lacks_digits(cell: str, above: list[str]) -> bool:
    numbers = [match for match in map(_NUMBER.fullmatch, above) if match]
    if len(numbers) < 8 or not (last := _NUMBER.fullmatch(cell)):
        return False
    if not any(number["decimals"] for number in numbers):
        return len(last["whole"]) + 2 <= min(len(number["whole"]) for number in numbers[-8:])
    # In a fixed format all cells have as many decimals. Others leave out zeros at the end.
    tails = [number["decimals"] for number in numbers]
    fixed = len({*map(len, tails)}) == 1 and any(re.search("0$|[eE]", tail) for tail in tails)
    return len(last["decimals"]) + (1 if fixed else 3) <= min(map(len, tails[-8:]))


def _separator(lines: list[str]) -> str:
    """The one that gives the header as many cells as a row, or else the library's choice."""
    upper, lower = lines[: len(lines) // 2], lines[len(lines) // 2 :]
    if "\0" in "".join(lower):
        raise ValueError(_NO_TEXT)
    for header in [line for line in upper if not re.search(r"(^|[\s,;|])[-+.]?\d", line)][-1:]:
        row, names = lower[0], len(_BEFORE_UNIT.sub("", header).split())
        fitting = [mark for mark in "\t;|," if header.count(mark) == row.count(mark) > 0]
        mixed = re.fullmatch(r"[-+.\deE\s]+", row) and names > row.count("\t") + 1
        marked = re.search("[\t;|,]", header) or _SEPARATING.search(row)
        if names == len(row.split()) > 1 and (mixed or not marked):
            return " "
        if len(fitting) == 1:
            return fitting[0]
    sample = re.sub(" +", " ", "\n".join(line.strip(" ") for line in lower))
    commas = _SEPARATING.search("\n".join(lines))
    allowed = list("\t;|")
    if commas or ", " in sample or not re.search("[ \t;|]", sample):
        allowed.append(",")
    import clevercsv

    dialect = clevercsv.Detector().detect(sample[:10_000].replace(" ", ""), allowed)
    return getattr(dialect, "delimiter", "") or (" " if " " in sample else "\t")


def sheet_table(sheets: Sheets, wanted: str | None, decimal: str | None) -> pd.DataFrame:
    """From the sheet that is wanted, or else from the one visible sheet with a table on it."""
    if wanted is not None and wanted not in sheets:
        raise ValueError(f"There is no sheet {wanted!r}; there are {few(sheets)}.")
    tables, failures = {}, {}
    for name in [wanted] if wanted else [name for name in sheets if sheets[name][0]]:
        rows = sheets[name][1]
        grid = pd.DataFrame(list(rows.values()), pd.Index(rows, name="Row"), dtype=object)
        try:
            tables[name] = table_in(grid.sort_index(axis=1), decimal)
        except ValueError as error:
            failures[len(rows)] = error
    long = [name for name, table in tables.items() if len(table) >= MIN_SAMPLES] or list(tables)
    if failures and max(failures) >= max((len(tables[name]) for name in long), default=0):
        raise failures[max(failures)]
    if len(long) != 1:
        raise ValueError(f"Choose one of the sheets {few(long or sheets)} with --sheet.")
    return tables[long[0]]


def xls_sheets(path: Path) -> Sheets:
    import xlrd

    def values(row: list[xlrd.sheet.Cell]) -> dict[int, object]:
        cells = [(k, cell) for k, cell in enumerate(row) if cell.ctype != xlrd.XL_CELL_ERROR]
        return {k: _days(c.value) if c.ctype == xlrd.XL_CELL_DATE else c.value for k, c in cells}

    book = xlrd.open_workbook(path, logfile=io.StringIO())
    return {s.name: (not s.visibility, dict(enumerate(map(values, s.get_rows()), 1))) for s in book}


def xlsx_sheets(path: Path) -> Sheets:
    sheets: Sheets = {}
    blank = set()
    for sheet, cell in _cells(path, stored=True):
        rows = sheets.setdefault(sheet.title, (sheet.sheet_state == "visible", {}))[1]
        if cell.value is None and cell.data_type == "n":
            blank.add((sheet.title, cell.coordinate))
        elif cell.column > MOST_COLUMNS:
            raise ValueError(f"Cell {cell.coordinate} is too far out. {_TOO_WIDE}")
        elif cell.data_type != "e":
            value = _days(cell.value) if cell.data_type == "n" and cell.is_date else cell.value
            rows.setdefault(cell.row, {})[cell.column - 1] = value
    for sheet, cell in _cells(path, stored=False) if blank else ():
        if cell.data_type == "f" and (sheet.title, cell.coordinate) in blank:
            raise ValueError(
                f"The formula in {sheet.title}!{cell.coordinate} has no stored value: open the "
                "workbook in a spreadsheet program, and save it again."
            )
    return sheets or {"": (True, {})}


def _cells(path: Path, stored: bool) -> Iterator[tuple["Worksheet", "ReadOnlyCell"]]:
    import openpyxl

    with contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=stored)) as book:
        # Times stay numbers of days, which openpyxl would round to milliseconds.
        book._date_formats = set()
        for sheet in book.worksheets:
            sheet.reset_dimensions()
            yield from ((sheet, cell) for row in sheet.rows for cell in row if hasattr(cell, "row"))


def _days(serial: float) -> pd.Timedelta:
    """A whole millisecond, if that is within the 15 digits that a spreadsheet keeps."""
    exact = 86_400e6 * serial
    near = round(exact, -3)
    return pd.Timedelta(round(near if abs(near - exact) < 2e-15 * exact else exact), "us")
