"""`read`, and the runs in a user's data: `Samples`, `NodalFields`, DataFrames or files."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from jid.fem.nodal import NodalFields
from jid.formula.parsing import names_in, shifted_names_in
from jid.io.names import matching
from jid.io.options import ReadOptions
from jid.io.series import Series
from jid.runtime.arrays import SameArray, require_x64
from jid.samples.samples import Samples

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import DataArray, Dataset

# By name, since pandas and xarray are imported only when needed.
_TABLES = "DataFrame", "Dataset", "DataArray"
Run = TypeVar("Run", Series, Samples)


def read(
    source: "str | os.PathLike[str] | DataFrame | Dataset | DataArray",
    *,
    time: str | None = None,
    dt: float | None = None,
    time_format: str | None = None,
    day_first: bool | None = None,
    year: int | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    axes: Sequence[str] | None = None,
    run: str | Sequence[str] = (),
    names: str | None = None,
    values: str | None = None,
) -> Any:
    """Read a record from a file, a DataFrame or an xarray object.

    Args:
        source: The object, or the path of a delimited text, Excel, Parquet, NumPy, MATLAB, HDF5
            or NetCDF file.
        time, dt: The time column, or the step between rows. By default a column's name tells.
        time_format: "number", or how times are spelled, such as "mm.ss", "yyyyww" or "%y/%m/%d".
            This and the rest are needed only where an error asks for them.
        day_first: Whether the date 01/02 is the first of February.
        year: That of the earliest date, if the dates have none.
        decimal: "." or ",".
        encoding: That of a text which is not in UTF-8, UTF-16 or Windows-1252, such as "cp1251".
        sheet: The name of a workbook's sheet.
        axes: The names of a field's axes, in the order of its dimensions.
        run: The column, or columns, that say which run each row belongs to.
        names, values: In a table with a row for each value, the columns that name and hold it.

    Returns:
        `Samples` with the time axis `t`, and each header shortened to a name for formulas. A table
        of several runs gives a list of them, in the order of their labels.

    Example:
        >>> import pandas as pd
        >>> frame = pd.DataFrame({"time": np.arange(20.0), "level (m)": np.sqrt(np.arange(20))})
        >>> jid.read(frame).variable_names
        ('level',)
    """
    options = ReadOptions(
        time, dt, time_format, day_first, decimal, encoding, sheet, axes, run, names, values, year
    )
    runs = read_samples(source, options)
    return runs if len(runs) > 1 else runs[0]


def read_samples(source: object, options: ReadOptions) -> list[Samples]:
    """As `read`, but always a list."""
    return _runs(source, options, lambda run: run.samples() if isinstance(run, Series) else run)


def read_series(
    data: object, texts: Sequence[object] = (), options: ReadOptions | None = None
) -> list[Series]:
    """Each run's rows as they are, from files, DataFrames, `Samples` or lists of them.

    Names that were read follow the letter case of the `texts`: formulas or names.
    """
    options = dataclasses.replace(options or ReadOptions(), any_order=True)
    found: list[Series] = []
    for source in listed(data):
        if isinstance(source, Series | Samples):
            found.append(_as_series(source))
            continue
        runs = _runs(source, options, _as_series)
        wanted = [*_names_among(texts), *(found[0].columns if found else ())]
        found += [run._replace(columns=_renamed(run.columns, ["t"], wanted)) for run in runs]
    return found


def _runs(
    source: object, options: ReadOptions, convert: Callable[[Series | Samples], Run]
) -> list[Run]:
    # pandas takes a third of a second to import.
    from jid.io import formats

    require_x64()
    if not _is_readable(source):
        raise TypeError(
            f"read takes a path, a DataFrame or an xarray object, not {type(source).__name__}."
        )
    if not isinstance(source, str | os.PathLike):
        return list(map(convert, formats.from_object(source, options)))
    try:
        return list(map(convert, formats.from_file(Path(source), options)))
    except MemoryError:
        raise ValueError(f"{source}: It does not fit in memory. Save a part of it.") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{source}: {error}") from None


def _as_series(run: Series | Samples) -> Series:
    if isinstance(run, Series):
        return run
    if len(run.shape) > 1:
        raise ValueError(f"This needs records in time, not fields on {len(run.shape)} axes.")
    columns = {name: np.asarray(values) for name, values in run.variables.items()}
    return Series(np.asarray(run.coordinates[0]), columns)


def _is_readable(source: object) -> bool:
    kinds = {kind.__name__ for kind in type(source).__mro__}
    return isinstance(source, str | os.PathLike) or not kinds.isdisjoint(_TABLES)


def as_runs(
    data: object, texts: Sequence[object], time: str | None = None, dt: float | None = None
) -> list[Any]:
    """Whatever has to be read is `respelled` to suit the `texts`: formulas or names."""
    sources = listed(data)
    if not any(map(_is_readable, sources)) and (time is not None or dt is not None):
        raise ValueError("time and dt are for files and DataFrames; Samples have their own axes.")
    options = ReadOptions(time, dt)
    found = [read_samples(item, options) if _is_readable(item) else [] for item in sources]
    tables = iter(respelled([run for parts in found for run in parts], texts))
    pairs = zip(sources, found, strict=True)
    runs = listed([[next(tables) for _ in parts] or source for source, parts in pairs])
    if not runs or not all(isinstance(run, Samples | NodalFields) for run in runs):
        raise TypeError(
            "Data must be jid.Samples(axes, variables), jid.NodalFields, a DataFrame or a file's "
            "path, or a list of them."
        )
    return runs


def listed(data: object) -> list[object]:
    """One run, or the runs in lists of any depth, as one list."""
    if isinstance(data, list | tuple) and not isinstance(data, Series):
        return [run for item in data for run in listed(item)]
    return [data]


def respelled(runs: Sequence[Samples], texts: Sequence[object]) -> list[Samples]:
    """Names follow the letter case of the formulas among the `texts`, then of the first run."""
    found: list[Samples] = []
    for run in runs:
        wanted = found[0].variable_names if found else _names_among(texts)
        variables = _renamed(run.variables, run.axis_names, wanted)
        found.append(run if (*variables,) == run.variable_names else Samples(run.axes, variables))
    return found


def _names_among(texts: Sequence[object]) -> list[str]:
    whole = " ".join(text for text in texts if isinstance(text, str))
    return [*names_in(whole), *shifted_names_in(whole)]


def _renamed(
    variables: Mapping[str, SameArray], axes: Sequence[str], wanted: Sequence[str]
) -> dict[str, SameArray]:
    """A file's only field also takes the only unknown name."""
    spare = [name for name in variables if name not in wanted]
    unknown = [name for name in wanted if name not in (*variables, *axes, "pi")]
    new = {matching(name, spare): name for name in unknown}
    fields = [name for name, values in variables.items() if values.ndim > 1]
    if len(fields) == len(unknown) == 1 and fields[0] in spare:
        new = {fields[0]: unknown[0]}
    return {new.get(name, name): array for name, array in variables.items()}
