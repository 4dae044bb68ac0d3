"""Tables whose cells stand between spaces, which alone do not say which cell is which."""

import io
import re

import numpy as np
import pandas as pd

from jid.io.cells import EXAMINED_ROWS, MISSING

# A word that starts a cell: a number, or the mark of a missing one.
_MARKS = "|".join(map(re.escape, filter(None, MISSING)))
_VALUE = re.compile(rf"(?i)(?<!\S)(?:[-+−.\"]{{0,2}}\d|(?:{_MARKS})(?!\S))")
# A cell of several words: a date with a clock, or a number with AM or a unit.
_JOINED = re.compile(r"(?<!\S)[-+.]?\d\S*(?: \d\d?:\d\d\S*)?(?: [°%]\S*| [^\W\d]{1,2}\b\S*)?")
_AFTER_CLOCK = re.compile(r"(\d:\d\d[\d:.]*) ([AP]M|UTC|[A-Z]{2,3}T)\b")


def with_whole_rows(text: str) -> str:
    """With one word for each cell, even if it is blank or has several."""
    lines = text.split("\n")
    counts = np.array([len(_VALUE.findall(x)) if re.search(r"\d", x) else 0 for x in lines])
    filled = [k for k, line in enumerate(lines[:EXAMINED_ROWS]) if line.strip()]
    top = [k for k in filled[: len(filled) // 2 + 1] if not counts[k]]
    rows = [k for k in np.flatnonzero(counts).tolist() if k > max(top, default=-1)]
    if not rows:
        return text
    words = np.array([len(lines[k].split()) for k in rows]) - counts[rows]
    # A remark below the table has more words than its rows do.
    while words[len(rows) - 1] > np.quantile(words, 0.9, method="lower"):
        rows.pop()
    if np.ptp(counts[rows]):
        _fill_blanks(lines, rows, counts)
    middle = rows[len(rows) // 2]
    if top and len(lines[top[-1]].split()) < len(lines[middle].split()):
        for k in rows if _AFTER_CLOCK.search(lines[middle]) else ():
            lines[k] = _AFTER_CLOCK.sub(r"\1\2", lines[k])
    row = lines[middle]
    width, joined = len(row.split()), len(_JOINED.sub("0", row).split())
    for k in top:
        names = re.split(r"\s{2,}", lines[k].strip())
        if len(names) in (width, joined) and len(lines[k].split()) != width:
            lines[k] = " ".join(name.replace(" ", "_") for name in names)
    if joined < width and top and len(lines[top[-1]].split()) == joined:
        for k in rows:
            lines[k] = _JOINED.sub(r'"\g<0>"', lines[k])
    return "\n".join(lines)


def _fill_blanks(lines: list[str], rows: list[int], counts: np.ndarray) -> None:
    """Columns that line up show which cell is blank, and so do gaps that are all alike."""
    table = io.StringIO("\n".join(lines[k].expandtabs() for k in rows))
    cells = pd.read_fwf(table, header=None, dtype=str, infer_nrows=len(rows), na_filter=False)
    if not any(" " in cell and _VALUE.search(cell) for cell in cells.to_numpy().flat):
        for k, row in zip(rows, cells.to_numpy(), strict=True):
            lines[k] = " ".join("_".join(cell.split()) or "NaN" for cell in row)
        return
    usual = np.quantile(counts[rows], 0.9, method="higher")
    full = next(lines[k] for k in rows if counts[k] == usual)
    gap = min(re.findall(r"\s+", full.strip()), key=len, default=" ")
    for k in (k for k in rows if counts[k] < usual):
        if len(parts := lines[k].split(gap)) == len(full.split(gap)) == len(full.split()):
            lines[k] = " ".join(cell or "NaN" for cell in parts)
        # A last line may just be cut short.
        elif k != rows[-1]:
            raise ValueError(
                f"Line {k + 1} lacks a value, and the columns do not line up to show which: "
                "write NaN in its place."
            )
