"""Tables that are spaced out to line up. There, spaces alone do not say which cell is which."""

import collections
import io
import re

import pandas as pd

from jid.io.cells import EXAMINED_ROWS

_NUMBERS = re.compile(r"\s*[-+.]?\d[-+.,:/\deE\s]*")


def with_whole_rows(text: str) -> str:
    """With one word for each name that has several, and for each cell that is blank."""
    lines = text.split("\n")
    counts = {k: len(line.split()) for k, line in enumerate(lines) if _NUMBERS.fullmatch(line)}
    shares = collections.Counter(counts.values())
    width = max((n for n in shares if 10 * shares[n] >= len(counts)), default=0)
    if not (full := [k for k in counts if counts[k] == width]):
        return text
    for k, line in enumerate(lines[: full[0]]):
        if len(names := re.split(r"\s{2,}", line.strip())) == width:
            lines[k] = " ".join(name.replace(" ", "_") for name in names)
    if short := [k for k in counts if counts[k] < width and full[0] < k < full[-1]]:
        chosen = "\n".join(lines[k] for k in short + full[:: len(full) // EXAMINED_ROWS + 1])
        cells = pd.read_fwf(io.StringIO(chosen), header=None, dtype=str, infer_nrows=len(lines))
        for k, row in zip(short, cells.fillna("NaN").to_numpy(), strict=False):
            if len(row) != width or len(" ".join(row).split()) != width:
                raise ValueError(
                    f"Line {k + 1} lacks a value, and the columns do not line up to show which: "
                    "write NaN in its place."
                )
            lines[k] = " ".join(row)
    return "\n".join(lines)
