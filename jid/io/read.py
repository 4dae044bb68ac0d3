"""`read`, and the runs in a user's data: `Samples`, `NodalFields`, DataFrames or files."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jid.fem.nodal import NodalFields
from jid.formula.parsing import names_in, shifted_names_in
from jid.io.names import matching
from jid.runtime.arrays import require_x64
from jid.samples.samples import Samples

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import DataArray, Dataset

# By name, since pandas and xarray are imported only when needed.
_TABLES = "DataFrame", "Dataset", "DataArray"


def read(
    source: "str | os.PathLike[str] | DataFrame | Dataset | DataArray",
    *,
    time: str | None = None,
    dt: float | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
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
        decimal: "." or ",". This and the rest are needed only where an error asks for them.
        day_first: Whether the date 01/02 is the first of February.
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
    # pandas takes a third of a second to import.
    from jid.io import formats

    require_x64()
    if time is not None and dt is not None:
        raise ValueError("Give the time column or the step dt, not both.")
    if dt is not None and not 0 < dt < math.inf:
        raise ValueError(f"The step dt must be a positive number, not {dt!r}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"The decimal mark is '.' or ',', not {decimal!r}.")
    if not _is_readable(source):
        raise TypeError(
            f"read takes a path, a DataFrame or an xarray object, not {type(source).__name__}."
        )
    labels = (run,) if isinstance(run, str) else tuple(run or ())
    roles = formats.Roles(time, dt and float(dt), day_first, labels, names, values)
    if isinstance(source, str | os.PathLike):
        runs = formats.from_file(Path(source), roles, decimal, sheet, axes)
    else:
        runs = formats.from_object(source, roles)
    return runs if len(runs) > 1 else runs[0]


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
    found = [listed(read(item, time=time, dt=dt)) if _is_readable(item) else [] for item in sources]
    tables = iter(respelled(listed(found), texts))
    pairs = zip(sources, found, strict=True)
    runs = listed([[next(tables) for _ in parts] or source for source, parts in pairs])
    if not runs or not all(isinstance(run, Samples | NodalFields) for run in runs):
        raise TypeError(
            "Data must be jid.Samples(axes, variables), jid.NodalFields, a DataFrame or a file's "
            "path, or a list of them."
        )
    return runs


def listed(data: object) -> list[Any]:
    """One run, or the runs in lists of any depth, as one list."""
    if isinstance(data, list | tuple):
        return [run for item in data for run in listed(item)]
    return [data]


def respelled(runs: Sequence[Samples], texts: Sequence[object]) -> list[Samples]:
    """Names follow the letter case of the formulas among the `texts`, then of the first run."""
    whole = " ".join(text for text in texts if isinstance(text, str))
    wanted = [*names_in(whole), *shifted_names_in(whole)]
    first = [_renamed(run, wanted) for run in runs[:1]]
    return first + [_renamed(run, first[0].variable_names) for run in runs[1:]]


def _renamed(run: Samples, wanted: Sequence[str]) -> Samples:
    """A file's only field also takes the only unknown name."""
    spare = [name for name in run.variable_names if name not in wanted]
    unknown = [name for name in wanted if name not in (*run.variable_names, *run.axis_names, "pi")]
    new = {matching(name, spare): name for name in unknown}
    fields = [name for name, values in run.variables.items() if values.ndim > 1]
    if len(fields) == len(unknown) == 1 and fields[0] in spare:
        new = {fields[0]: unknown[0]}
    return Samples(run.axes, {new.get(name, name): array for name, array in run.variables.items()})
