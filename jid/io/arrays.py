"""Named arrays from NumPy, MATLAB and HDF5 files, as a series or as fields on a grid."""

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Number

import numpy as np
import pandas as pd

from jid.io.grouping import RUN
from jid.io.names import matching, short_names
from jid.io.table import Roles, samples_of
from jid.runtime.arrays import real_array
from jid.samples.samples import Samples

_AXIS = re.compile(r"([xyzt])\1?|(t)ime", re.IGNORECASE)
_RUN_GROUP = re.compile(rf"(.*/)?({RUN.pattern})?_?\d+/", re.IGNORECASE)
_MOST_COLUMNS = 64


def samples_in(
    stored: Mapping[str, object], roles: Roles, axes: Sequence[str] | None
) -> list[Samples]:
    """Single numbers become parameters. Whatever is not numbers, or fits no axis, is left out."""
    found = {n: np.asarray(a) for n, a in stored.items() if isinstance(a, np.ndarray | Number)}
    found = {path: a for path, a in found.items() if a.dtype.kind in "biufcmM" and a.size}
    stamps = [path for path, array in found.items() if array.dtype.kind in "mM"]
    found |= {path: (found[path] - found[path].min()) / np.timedelta64(1, "s") for path in stamps}
    # Groups such as run1 and run2, and the elements of an array of structures, are runs.
    runs = {path: match[0] for path in found if (match := _RUN_GROUP.match(path))}
    if len(groups := list(dict.fromkeys(runs.values()))) > 1:
        parts = ({p: a for p, a in found.items() if runs.get(p, run) == run} for run in groups)
        return [run for part in parts for run in samples_in(part, roles, axes)]
    if len(stamps) == 1 and not (roles.time or roles.dt):
        roles = roles._replace(time=short_names([posixpath.basename(stamps[0])])[0])
    # An array in a group or a structure goes by its own name, unless another has that too.
    counts = Counter(posixpath.basename(path) for path in found)
    numeric = {p if counts[n := posixpath.basename(p)] > 1 else n: a for p, a in found.items()}
    squeezed = (np.asarray(real_array(np.squeeze(a), f"Array {n!r}")) for n, a in numeric.items())
    arrays = dict(zip(short_names(list(numeric)), squeezed, strict=True))
    parameters = {
        name: array
        for name, array in arrays.items()
        if not array.ndim and name != "t" and np.isfinite(array)
    }
    fields = _fields(arrays, roles, axes)
    return [
        Samples(
            run.axes, run.variables | {n: v for n, v in parameters.items() if n not in run.axes}
        )
        for run in ([fields] if fields else samples_of(_table(arrays, roles), roles))
    ]


def _fields(
    arrays: dict[str, np.ndarray], roles: Roles, axes: Sequence[str] | None
) -> Samples | None:
    def label(name: str) -> str:
        plain = _AXIS.fullmatch(name)
        return "t" if name == roles.time else (plain[1] or plain[2]).lower() if plain else name

    def is_axis(name: str) -> bool:
        return bool(matching(name, axes or ()) or _AXIS.fullmatch(name) or name == roles.time)

    arrays = {n: _unmeshed(a) if is_axis(n) else a for n, a in arrays.items()}
    vectors = [n for n, a in arrays.items() if a.ndim == 1 and _runs_one_way(a)]
    labels = {label(n): n for n in vectors if axes or is_axis(n)}
    largest = max(arrays.values(), key=np.size, default=np.zeros(()))
    coordinates = {axis: arrays[name] for axis, name in labels.items()}
    if axes:
        orders = [tuple(label(matching(axis, vectors) or axis) for axis in axes)]
        if tuple(len(coordinates.get(axis, ())) for axis in orders[0]) != largest.shape:
            raise ValueError(
                f"The axes {', '.join(axes)} do not fit the shape {largest.shape}; the monotonic "
                f"vectors are {', '.join(f'{name} ({len(arrays[name])})' for name in vectors)}."
            )
    else:
        choices = itertools.permutations(coordinates, largest.ndim)
        orders = [
            o for o in choices if tuple(len(coordinates[axis]) for axis in o) == largest.shape
        ]
        if len(orders) > 1 and largest.ndim > 1:
            raise ValueError(
                f"Axes of equal length leave the order of {largest.shape} open: give it, as in "
                f"--axes {','.join(sorted(orders[0], key='xyzt'.find))}."
            )
        if largest.ndim > 2 and not orders:
            raise ValueError(
                f"No vectors x, y, z and t fit the shape {largest.shape}: name them with --axes."
            )
    if largest.ndim < 2 or not orders:
        return None
    grid = {axis: coordinates[axis] for axis in orders[0]}
    ways = tuple(slice(None, None, 1 if a[0] < a[-1] else -1) for a in grid.values())
    used = {labels[axis] for axis in grid}
    spread = {n: _spread(a, largest.shape) for n, a in arrays.items() if n not in used}
    return Samples(
        {axis: np.sort(values) for axis, values in grid.items()},
        {name: field[ways] for name, field in spread.items() if field is not None},
    )


def _runs_one_way(vector: np.ndarray) -> bool:
    return bool((np.diff(vector) > 0).all() or (np.diff(vector) < 0).all())


def _unmeshed(array: np.ndarray) -> np.ndarray:
    """The vector behind one of `meshgrid`'s results."""
    varying = [k for k in range(array.ndim) if np.ptp(array, axis=k).any()]
    return (
        np.moveaxis(array, varying[0], -1)[(0,) * (array.ndim - 1)] if len(varying) == 1 else array
    )


def _spread(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """The array as a field, if its sides fit the axes in one way only, as k(x) does."""
    choices = itertools.combinations(range(len(shape)), array.ndim)
    fitting = [axes for axes in choices if tuple(shape[k] for k in axes) == array.shape]
    if len(fitting) != 1 or not array.ndim:
        return None
    return np.broadcast_to(
        np.expand_dims(array, tuple({*range(len(shape))} - {*fitting[0]})), shape
    )


def _table(arrays: dict[str, np.ndarray], roles: Roles) -> pd.DataFrame:
    """The vectors of the commonest length, and each matrix with such a side as numbered columns."""
    lengths = Counter(max(array.shape) for array in arrays.values() if 1 <= array.ndim <= 2)
    if not lengths:
        raise ValueError("There are no vectors or matrices of numbers in this file.")
    named = arrays.get(matching(roles.time or "t", list(arrays)) or "", np.zeros(()))
    length = named.size if named.ndim == 1 else max(lengths, key=lambda size: (lengths[size], size))
    columns = {}
    for name, array in arrays.items():
        if array.shape == (length,):
            columns[name] = array
        elif array.ndim == 2 and length in array.shape:
            rows = array if array.shape[1] == length else array.T
            if len(rows) > _MOST_COLUMNS:
                raise ValueError(
                    f"{name!r} looks like a field, but the file has no axis x to fit it."
                )
            columns |= {f"{name}{k + 1}": row for k, row in enumerate(rows)}
    return pd.DataFrame(columns).rename_axis("Sample")
