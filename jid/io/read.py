"""`read`, and the runs in a user's data: `Samples`, `NodalFields`, DataFrames or files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jid.fem.nodal import NodalFields
from jid.formula.parsing import names_in
from jid.io.names import matching
from jid.runtime.arrays import require_x64
from jid.samples.samples import Samples


def read(
    source: Any,
    *,
    time: str | None = None,
    dt: float | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    sheet: str | None = None,
    axes: Sequence[str] | None = None,
) -> Samples:
    """Read one run from a DataFrame, or from a delimited text, Excel, `.npz` or `.mat` file.

    Args:
        source: The DataFrame, or the file's path.
        time, dt: The time column, or the step between rows. By default a column's name tells.
        decimal: "." or ",". This and the rest are needed only where an error asks for them.
        day_first: Whether the date 01/02 is the first of February.
        sheet: The name of a workbook's sheet.
        axes: The names of a field's axes, in the order of its dimensions.

    Returns:
        `Samples` with the time axis `t`, and each header shortened to a name for formulas.

    Example:
        >>> import pandas as pd
        >>> frame = pd.DataFrame({"time": np.arange(20.0), "level (m)": np.sqrt(np.arange(20))})
        >>> jid.read(frame).variable_names
        ('level',)
    """
    # pandas takes a third of a second to import.
    import pandas as pd

    from jid.io import formats

    require_x64()
    clock = formats.Clock(time, dt, day_first)
    if isinstance(source, pd.DataFrame):
        return formats.from_frame(source, clock)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"read takes a path or a DataFrame, not {type(source).__name__}.")
    return formats.from_file(Path(source), clock, decimal, sheet, axes)


def as_runs(
    data: Any, texts: Sequence[Any], time: str | None = None, dt: float | None = None
) -> list[Any]:
    """Whatever has to be read is `respelled` to suit the `texts`: formulas or names."""
    sources = data if isinstance(data, list | tuple) else [data]
    readable = [isinstance(each, str | os.PathLike) or hasattr(each, "iloc") for each in sources]
    if not any(readable) and (time is not None or dt is not None):
        raise ValueError("time and dt are for files and DataFrames; Samples have their own axes.")
    pairs = list(zip(sources, readable, strict=True))
    tables = iter(respelled([read(each, time=time, dt=dt) for each, own in pairs if own], texts))
    runs = [next(tables) if own else each for each, own in pairs]
    if not runs or not all(isinstance(run, Samples | NodalFields) for run in runs):
        raise TypeError(
            "Data must be jid.Samples(axes, variables), jid.NodalFields, a DataFrame or a file's "
            "path, or a list of them."
        )
    return runs


def respelled(runs: Sequence[Samples], texts: Sequence[Any]) -> list[Samples]:
    """Names follow the letter case of the formulas among the `texts`, then of the first run."""
    wanted = names_in(" ".join(text for text in texts if isinstance(text, str)))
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
    return Samples(run.axes, {new.get(name, name): own for name, own in run.variables.items()})
