"""From a path or a DataFrame to `Samples`, by the kind of file."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd
import scipy.io

from jid.io.arrays import samples_in
from jid.io.table import Clock, samples_of
from jid.io.text import read_table
from jid.samples.line import MIN_SAMPLES
from jid.samples.samples import Samples

MAX_BYTES = 2_000_000_000
_WORKBOOKS = (".xlsx", ".xlsm", ".xls")


def from_frame(frame: pd.DataFrame, clock: Clock) -> Samples:
    """An index of times, or one with a name, counts as a column."""
    if frame.index.name is not None or frame.index.dtype.kind in "fmM":
        frame = frame.reset_index(names=frame.index.name or "time", allow_duplicates=True)
    return samples_of(frame.reset_index(drop=True).infer_objects(), clock, "Row")


def from_file(
    path: Path, clock: Clock, decimal: str | None, sheet: str | None, axes: Sequence[str] | None
) -> Samples:
    if decimal not in (None, ".", ","):
        raise ValueError(f"The decimal mark is '.' or ',', not {decimal!r}.")
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such file.")
    kind = path.suffix.lower()
    try:
        content = _content(path, kind)
        if kind in (".npz", ".mat"):
            return samples_in(content, clock, axes)
        if kind in _WORKBOOKS:
            return samples_of(_sheet(content, sheet, decimal), clock, "Row")
        return samples_of(read_table(content, decimal), clock, "Line")
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def _content(path: Path, kind: str) -> Any:
    _require_size(path.stat().st_size)
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _require_size(sum(member.file_size for member in archive.infolist()))
        if kind == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return dict(arrays)
        if kind == ".mat":
            return scipy.io.loadmat(path)
        if kind in _WORKBOOKS:
            return pd.read_excel(path, sheet_name=None, header=None, dtype=object)
        text = charset_normalizer.from_path(path).best()
    # Each library has errors of its own for a damaged file.
    except Exception as error:
        raise ValueError(f"This cannot be read as a {kind} file ({error}).") from None
    if text is None:
        raise ValueError("This is neither text nor a .xlsx, .npz or .mat file.")
    return str(text)


def _require_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"It holds {size:,} bytes; the limit is {MAX_BYTES:,}.")


def _sheet(
    sheets: dict[str, pd.DataFrame], wanted: str | None, decimal: str | None
) -> pd.DataFrame:
    """The one sheet with a table on it, read as its text would be."""
    if wanted is not None and wanted not in sheets:
        raise ValueError(f"There is no sheet {wanted!r}; there are {', '.join(sheets)}.")
    tables, errors = {}, []
    for name in sheets if wanted is None else [wanted]:
        plain = sheets[name].replace(r"\s+", " ", regex=True)
        try:
            tables[name] = read_table(plain.to_csv(sep="\t", header=False, index=False), decimal)
        except ValueError as error:
            errors.append((len(plain), error))
    long = [name for name, table in tables.items() if len(table) >= MIN_SAMPLES] or list(tables)
    longest_failure, failure = max(errors, key=lambda pair: pair[0], default=(0, None))
    if failure and longest_failure >= max((len(tables[name]) for name in long), default=0):
        raise failure
    if len(long) > 1:
        raise ValueError(
            f"Several sheets hold a table ({', '.join(long)}): choose one with --sheet."
        )
    return tables[long[0]]
