"""Named arrays from NumPy, MATLAB and HDF5 files, as a series or as fields on a grid."""

import dataclasses
import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from numbers import Number

import numpy as np
import pandas as pd

from jid.io.columns import real_parts
from jid.io.names import RUN, TIME_NAMES, matching, names_time, short_names
from jid.io.options import ReadOptions
from jid.io.series import Series
from jid.io.steps import step_among
from jid.io.table import series_of
from jid.runtime.messages import few
from jid.samples.samples import MAX_AXES, Samples

_AXIS = re.compile(r"([xyzt])\1?|(t)(?:ime|out)", re.IGNORECASE)
_RUN_GROUP = re.compile(rf"(.*/)?({RUN.pattern})?_?\d+/", re.IGNORECASE)
MOST_NUMBERED = 64


def runs_among(stored: Mapping[str, object], options: ReadOptions) -> list[Series | Samples]:
    """Single numbers become parameters. Whatever is not numbers, or fits no axis, is left out."""
    found = {n: np.asarray(a) for n, a in stored.items() if isinstance(a, np.ndarray | Number)}
    found = {path: a for path, a in found.items() if a.dtype.kind in "biufcmM" and a.size}
    # Groups such as run1 and run2, and the elements of an array of structures, are runs.
    runs = {path: match[0] for path in found if (match := _RUN_GROUP.match(path))}
    timed = [group for path, group in runs.items() if np.squeeze(found[path]).ndim]
    padded = {group: re.sub(r"\d+", lambda number: number[0].zfill(20), group) for group in timed}
    if len(groups := sorted(padded, key=padded.__getitem__)) > 1:
        parts = ({p: a for p, a in found.items() if runs.get(p, run) == run} for run in groups)
        return [run for part in parts for run in runs_among(part, options)]
    # An array in a group or a structure goes by its own name, unless another has that too.
    counts = Counter(posixpath.basename(path) for path in found)
    names = short_names([p if counts[n := posixpath.basename(p)] > 1 else n for p in found])
    arrays: dict[str, np.ndarray] = {}
    for name, array in zip(names, map(np.squeeze, found.values()), strict=True):
        if array.dtype.kind in "mM":
            array = (array - array.min()) / np.timedelta64(1, "s")
            if array.ndim == 1 and not (options.time or options.dt):
                options = dataclasses.replace(options, time=name, time_format="number")
        arrays |= real_parts(name, array)
    singles = {n: a for n, a in arrays.items() if not a.ndim and n != "t" and np.isfinite(a)}
    parameters = {n: a if a.dtype.kind == "f" else a.astype(float) for n, a in singles.items()}
    if fields := _fields(arrays, options):
        numbers = {name: x for name, x in parameters.items() if name not in fields.axes}
        return [Samples(fields.axes, fields.variables | numbers)]
    table = _table(arrays, options)
    if not any(map(names_time, table)):
        table.attrs["step"] = step_among(parameters)
    return [run._replace(columns=run.columns | parameters) for run in series_of(table, options)]


def _fields(arrays: dict[str, np.ndarray], options: ReadOptions) -> Samples | None:
    """On the grid of the largest array that the axes fit, if there is one."""
    axes = options.axes or ()

    def label(name: str) -> str:
        plain = _AXIS.fullmatch(name)
        return "t" if name == options.time else (plain[1] or plain[2]).lower() if plain else name

    def is_axis(name: str) -> bool:
        return bool(matching(name, axes) or _AXIS.fullmatch(name) or name == options.time)

    arrays = {n: _unmeshed(a) if is_axis(n) else a for n, a in arrays.items()}
    pairs = {name: (a[:-1], a[1:]) for name, a in arrays.items() if a.ndim == 1}
    vectors = [name for name, (a, b) in pairs.items() if (a < b).all() or (a > b).all()]
    labels = {label(n): n for n in vectors if axes or is_axis(n)}
    lengths = {axis: len(arrays[name]) for axis, name in labels.items()}
    if axes:
        orders = [tuple(label(matching(axis, vectors) or axis) for axis in axes)]
    else:
        counts = range(2, MAX_AXES + 1)
        orders = [order for count in counts for order in itertools.permutations(labels, count)]
    shapes = {order: tuple(lengths.get(axis, 0) for axis in order) for order in orders}
    fitting = [array for array in arrays.values() if array.shape in shapes.values()]
    if axes and not fitting:
        raise ValueError(
            f"The axes {few(axes)} fit no array. The largest has the shape "
            f"{max(arrays.values(), key=np.size, default=np.zeros(())).shape}, and the monotonic "
            f"vectors are {few(f'{name} ({len(arrays[name])})' for name in vectors)}."
        )
    if not fitting or (shape := max(fitting, key=np.size).shape)[1:] == ():
        return None
    order, *others = (order for order in orders if shapes[order] == shape)
    if others:
        raise ValueError(
            f"Axes of equal length leave the order of {shape} open: give it, as in "
            f"--axes {','.join(sorted(order, key='xyzt'.find))}."
        )
    grid = {axis: arrays[labels[axis]] for axis in order}
    ways = tuple(slice(None, None, 1 if a[0] < a[-1] else -1) for a in grid.values())
    spread = {n: _spread(a, shape) for n, a in arrays.items() if n not in map(labels.get, grid)}
    fields = {name: field[ways] for name, field in spread.items() if field is not None}
    return Samples({axis: np.sort(values) for axis, values in grid.items()}, fields)


def _unmeshed(array: np.ndarray) -> np.ndarray:
    """The vector behind one of `meshgrid`'s results."""
    varying = [k for k in range(array.ndim) if (array != array.take([0], k)).any()]
    along = tuple(slice(None) if k in varying else 0 for k in range(array.ndim))
    return array[along] if len(varying) == 1 else array


def _spread(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """The array as a field, if its sides fit the axes in one way only, as k(x) does."""
    choices = itertools.combinations(range(len(shape)), array.ndim)
    fitting = [axes for axes in choices if tuple(shape[k] for k in axes) == array.shape]
    if len(fitting) != 1 or not array.ndim:
        return None
    sides = [length if k in fitting[0] else 1 for k, length in enumerate(shape)]
    return np.broadcast_to(array.reshape(sides), shape)


def _table(arrays: dict[str, np.ndarray], options: ReadOptions) -> pd.DataFrame:
    """The vectors as long as the time, and each matrix with such a side as numbered columns."""
    lengths = Counter(max(array.shape) for array in arrays.values() if 1 <= array.ndim <= 2)
    vectors = [name for name, array in arrays.items() if array.ndim == 1]
    clocks = [name for pattern in TIME_NAMES for name in vectors if pattern.fullmatch(name)]
    if time := matching(options.time, vectors) if options.time else next(iter(clocks), None):
        length = len(arrays[time])
    else:
        length = max(lengths, key=lambda size: (lengths[size], size), default=0)
    columns, fields = {}, []
    for name, array in arrays.items():
        if array.shape == (length,):
            columns[name] = array
        elif array.ndim == 2 and length in array.shape and array.size <= MOST_NUMBERED * length:
            rows = array if array.shape[1] == length else array.T
            columns |= {f"{name}{k + 1}": row for k, row in enumerate(rows)}
        elif array.ndim > 1 and (length in array.shape or not time):
            fields.append(name)
    if fields and len(columns) < 2:
        raise ValueError(
            f"{fields[0]!r} looks like a field, but no vectors x, y, z and t fit its shape "
            f"{arrays[fields[0]].shape}: name its axes with --axes."
        )
    if not columns:
        raise ValueError("There are no vectors or matrices of numbers in this file.")
    return pd.DataFrame(columns).rename_axis("Sample")
